"""What a model costs: parameters, arithmetic and activation memory."""

from collections import Counter
from statistics import mean

from torch import Tensor, nn

from isotron.config import Architecture
from isotron.config.layout import ParallelDims
from isotron.errors import counted
from isotron.model.blocked import KEEP_UP_TO
from isotron.model.decoder import Decoder, parameter_roles, weighted_modules
from isotron.model.layers import Table
from isotron.model.moe import Stack
from isotron.roles import Role


def parameter_counts(model: Decoder) -> Counter[Role]:
    roles = parameter_roles(model)
    counts: Counter[Role] = Counter()
    for name, parameter in model.named_parameters():
        counts[roles[name]] += parameter.numel()
    return counts


def active_parameters(model: Decoder) -> int:
    """Those that one token uses."""
    unused = model.arch.num_experts - model.arch.num_experts_per_tok
    stacks = [module for module in model.modules() if isinstance(module, Stack)]
    return parameter_counts(model).total() - unused * sum(stack.weight[0].numel() for stack in stacks)


def describe_model(model: Decoder) -> list[str]:
    arch, counts = model.arch, parameter_counts(model)
    tables = counts[Role.EMBEDDING] + counts[Role.POSITION] + counts[Role.HEAD]
    keys = f"latent, {arch.kv_lora_rank} wide" if arch.latent else f"{arch.num_key_value_heads} for keys"
    mlp = f"MLP {arch.intermediate_size}, " if len(model.routers()) < arch.num_hidden_layers else ""
    tied = "tied " if arch.tie_word_embeddings else ""
    lines = [
        f"{arch.family}, {counts.total():,} parameters ({tables:,} in {tied}embeddings)",
        f"{counted(arch.num_hidden_layers, 'layer')} of width {arch.hidden_size}, "
        f"{counted(arch.num_attention_heads, 'head')} of {arch.query_size} ({keys}), {mlp}vocabulary "
        f"{arch.vocab_size:,}",
    ]
    if arch.num_experts:
        shared = f", and {arch.num_shared_experts} shared" if arch.num_shared_experts else ""
        lines.append(
            f"{arch.num_experts_per_tok} of {arch.num_experts} experts of width {arch.moe_intermediate_size}"
            f"{shared}; a token uses {active_parameters(model):,} parameters"
        )
    if adapters := counts[Role.LORA]:
        lines.append(f"{adapters:,} of them are LoRA's, and the rest are frozen")
    if arch.parts.looped:
        drawn = f" (in training, one of {', '.join(map(str, arch.loop_counts))})" if arch.loop_counts else ""
        lines.append(
            f"layer {arch.prelude_layers} runs {arch.max_loop_iters} times{drawn}, "
            f"{'with' if arch.halting else 'without'} halting"
        )
    return lines


def flops_per_token(model: Decoder, length: int, loops: float | None = None) -> int:
    """Forward and backward, by default at the mean of training's loop counts.

    Causal attention is counted once, where many published figures count it twice.
    """
    return round(sum(layer_flops(model, length, loops)) + 6 * _cost(model.head))


def layer_flops(model: Decoder, length: int, loops: float | None = None) -> list[float]:
    arch, found = model.arch, []
    loops = loops or mean(arch.loop_counts or [arch.max_loop_iters])
    for key, layer in model.layers.items():
        window = min(arch.window(int(key)) or length, length)
        keys = window - window**2 / (2 * length)
        attention = arch.num_attention_heads * (arch.query_size + arch.value_size) * keys
        found.append(6 * (_matmuls(layer, arch) + attention) * (loops if arch.is_looped(int(key)) else 1))
    return found


def _cost(weight: Tensor) -> float:
    """A frozen matrix takes part in two of training's three matmuls."""
    return weight.numel() * (1 if weight.requires_grad else 2 / 3)


def _matmuls(layer: nn.Module, arch: Architecture) -> float:
    """The multiplications of one token by a layer's matrices."""
    return sum(
        _cost(module.weight)
        * (arch.num_experts_per_tok / len(module.weight) if isinstance(module, Stack) else 1)
        for module in weighted_modules(layer).values()
        if module.weight.ndim > 1 and not isinstance(module, Table)
    )


def activation_bytes(
    arch: Architecture,
    layer: int,
    size: int,
    stream_size: int,
    blocked_length: int,
    layout: ParallelDims,
    kernels: bool = False,
) -> dict[str, float]:
    """What one layer keeps of one token for the backward pass, under each kind of checkpointing, and the
    `working` memory of its own backward pass. The sizes are the bytes of an element in a matmul, and in the
    residual stream."""
    width = arch.hidden_size
    heads = arch.num_attention_heads
    looped = arch.is_looped(layer)
    key_heads = arch.num_key_value_heads or heads
    attention = (heads + key_heads) * (arch.query_size + arch.value_size)
    inner, rows = arch.intermediate_size, 0
    if arch.has_experts(layer):
        inner = arch.num_experts_per_tok * arch.moe_intermediate_size
        inner += arch.num_shared_experts * arch.shared_expert_intermediate_size
        rows = arch.num_experts_per_tok * width * size + 8 * arch.num_experts
    stream = (4 if looped else stream_size) * width / (layout.tp if layout.sequence_parallel else 1)
    latents = (4 + size) * (arch.q_lora_rank + arch.kv_lora_rank)
    head_norms = 4 * (heads + key_heads) * arch.query_size * arch.parts.qk_norm
    probabilities = size * heads * blocked_length / 2 if blocked_length <= KEEP_UP_TO else 0
    gated = 3 if kernels else 4  # Our SwiGLU does not keep the activation.
    shared = size * (attention + (gated if arch.parts.gated_mlp else 2) * inner) + head_norms + probabilities
    whole = (6 if looped else 2) * stream + 2 * size * width + rows + latents + shared / layout.tp
    matmuls = stream + size * (2 * width + (attention + 2 * inner) / layout.tp) + rows
    runs = max(arch.loop_counts or [arch.max_loop_iters]) if looped else 1
    return {"none": runs * whole, "selective": runs * matmuls, "block": runs * stream, "working": whole}
