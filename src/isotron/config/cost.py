"""The cost model: a model's parameters, FLOPs and activation memory, computed from its config.

It serves `plan`, `model.size`, `train.minutes`, the pipeline's cuts and MFU. A plugin's attention or MLP is
counted as the built-in one.
"""

import math
from statistics import mean
from typing import NamedTuple

from isotron.config.architecture import Architecture
from isotron.config.lora import is_target
from isotron.config.schema import Config, LoraConfig
from isotron.roles import BLOCK_MATRICES, Role

_NO_LORA = LoraConfig()


class Matrices(NamedTuple):
    """A group of weight matrices that have the same role and shape."""

    role: Role
    outputs: int
    inputs: int
    name: str = ""
    copies: int = 1
    top_k: int = 0
    """This is how many of the matrices a token is routed to, or 0 if they are not routed experts."""

    @property
    def per_token(self) -> int:
        """Return the number of weights that one token is multiplied by."""
        return self.outputs * self.inputs * (self.top_k or self.copies)


def layer_matrices(arch: Architecture, layer: int) -> list[Matrices]:
    width = arch.hidden_size

    def mlp(inner: int, gated: bool, count: int = 1, top_k: int = 0) -> list[Matrices]:
        return [
            *(
                Matrices(Role.HIDDEN, inner, width, name, count, top_k)
                for name in ("up_proj", "gate_proj")[: 1 + gated]
            ),
            Matrices(Role.OUTPUT, width, inner, "down_proj", count, top_k),
        ]

    found = _linear_attention(arch) if arch.is_linear(layer) else _attention(arch, layer)
    if arch.has_experts(layer):
        found.append(Matrices(Role.ROUTER, arch.num_experts + arch.shared_expert_gate, width))
        found += mlp(arch.moe_intermediate_size, True, arch.num_experts, arch.num_experts_per_tok)
        found += mlp(arch.shared_expert_intermediate_size, True, arch.num_shared_experts)
    if arch.has_dense_mlp(layer):
        found += mlp(arch.mlp_size(layer), arch.gated_mlp)
    if size := arch.hidden_size_per_layer_input:
        found += [
            Matrices(Role.OTHER, size, width),  # This is the layer's part of a projection before the blocks.
            Matrices(Role.LATENT, size, width, "per_layer_input_gate"),
            Matrices(Role.LATENT, width, size, "per_layer_projection"),
        ]
    if arch.is_looped(layer):
        found += [
            Matrices(Role.ADAPTER, arch.loop_lora_rank, width, copies=2),
            Matrices(Role.ROUTER, 1, width, copies=arch.halting),
        ]
    return found


def _attention(arch: Architecture, layer: int) -> list[Matrices]:
    width, heads = arch.hidden_size, arch.num_attention_heads
    if arch.latent:
        rank, start = arch.q_lora_rank or width, "q_up" if arch.q_lora_rank else "q"
        return [
            *[Matrices(Role.LATENT, rank, width, "q_down")] * bool(arch.q_lora_rank),
            Matrices(Role.HIDDEN, heads * arch.qk_nope_head_dim, rank, f"{start}_nope"),
            Matrices(Role.HIDDEN, heads * arch.qk_rope_head_dim, rank, f"{start}_rope"),
            Matrices(Role.LATENT, arch.kv_lora_rank + arch.qk_rope_head_dim, width, "kv_down"),
            Matrices(
                Role.HIDDEN, heads * (arch.qk_nope_head_dim + arch.v_head_dim), arch.kv_lora_rank, "kv_up"
            ),
            Matrices(Role.OUTPUT, width, heads * arch.v_head_dim, "o_proj"),
        ]
    size, count = (
        arch.head_size(layer),
        0 if arch.kv_source(layer) is not None else 2 - arch.keys_are_values(layer),
    )
    return [
        *(
            Matrices(Role.HIDDEN, heads * size, width, name)
            for name in ("q_proj", "q_gate")[: 1 + arch.attention_gate]
        ),
        *(
            Matrices(Role.HIDDEN, arch.kv_heads(layer) * size, width, name)
            for name in ("k_proj", "v_proj")[:count]
        ),
        Matrices(Role.OUTPUT, width, heads * size, "o_proj"),
    ]


def _linear_attention(arch: Architecture) -> list[Matrices]:
    width = values = arch.hidden_size
    outputs = dict.fromkeys(("in_gate", "out_gate", "in_value"), width)
    if arch.linear_attention == "gated_delta":
        heads = arch.linear_num_value_heads
        keys, values = (
            arch.linear_num_key_heads * arch.linear_key_head_dim,
            heads * arch.linear_value_head_dim,
        )
        outputs = {"in_q": keys, "in_k": keys, "in_v": values, "in_proj_z": values}
        outputs |= {"in_proj_b": heads, "in_proj_a": heads}
    inputs = [Matrices(Role.HIDDEN, size, width, name) for name, size in outputs.items()]
    return [*inputs, Matrices(Role.OUTPUT, width, values, "out_proj")]


def adaptable(arch: Architecture, layer: int) -> list[Matrices]:
    """Return a layer's matrices that can have adapters. Routed experts cannot."""
    return [
        one
        for one in layer_matrices(arch, layer)
        if one.role in BLOCK_MATRICES and one.copies and not one.top_k
    ]


def adapted(arch: Architecture, layer: int, lora: LoraConfig) -> list[Matrices]:
    every = adaptable(arch, layer) if lora.rank else []
    return [one for one in every if is_target(lora.targets, one.name, one.role, arch.family)]


def matrix_parameters(arch: Architecture) -> int:
    """Count the parameters that `model.size` aims at: all but the vectors and a looped block's adapters."""
    every = (one for layer in range(arch.num_hidden_layers) for one in layer_matrices(arch, layer))
    blocks = sum(one.outputs * one.inputs * one.copies for one in every if one.role != Role.ADAPTER)
    rows = arch.vocab_size * (2 - arch.tie_word_embeddings) + arch.max_position_embeddings * (not arch.rotary)
    per_layer = arch.vocab_size * arch.num_hidden_layers * arch.hidden_size_per_layer_input
    return blocks + rows * arch.hidden_size + per_layer


def block_weights_per_token(arch: Architecture) -> float:
    """Count the block weights that one token is multiplied by, with a looped block once per loop."""
    layers = range(arch.num_hidden_layers)
    return sum(runs(arch, layer) * one.per_token for layer in layers for one in layer_matrices(arch, layer))


def runs(arch: Architecture, layer: int, loops: float | None = None) -> float:
    """Return how often a layer runs per token. A looped one defaults to training's mean loop count."""
    return (loops or mean(arch.loop_counts or [arch.max_loop_iters])) if arch.is_looped(layer) else 1


def flops_per_token(
    arch: Architecture, length: int, lora: LoraConfig = _NO_LORA, loops: float | None = None
) -> int:
    """Count the FLOPs per token of the forward and backward passes.

    Attention counts only its causal half, whereas many published figures count the full square.
    """
    return round(sum(layer_flops(arch, length, lora, loops)) + head_flops(arch, lora))


def token_flops(config: Config) -> int:
    """Return the training FLOPs per token, for a config whose model shape is resolved."""
    assert config.data.sequence_length != "auto"
    return flops_per_token(Architecture.of(config.model), config.data.sequence_length, config.lora)


def head_flops(arch: Architecture, lora: LoraConfig = _NO_LORA) -> int:
    return _flops_per_weight(lora) * arch.vocab_size * arch.hidden_size


def layer_flops(
    arch: Architecture, length: int, lora: LoraConfig = _NO_LORA, loops: float | None = None
) -> list[float]:
    """Return each layer's FLOPs per token, for the forward and backward passes."""
    found = []
    for layer in range(arch.num_hidden_layers):
        window = min(arch.window(layer) or length, length)
        keys = window - window**2 / (2 * length)
        flops = 6 * arch.num_attention_heads * _key_and_value_size(arch, layer) * keys
        if arch.is_linear(layer):  # The delta rule reads its state twice, and writes it once.
            flops = 18 * arch.linear_num_value_heads * arch.linear_key_head_dim * arch.linear_value_head_dim
        flops += _flops_per_weight(lora) * sum(one.per_token for one in layer_matrices(arch, layer))
        flops += (
            6 * lora.rank * sum((one.outputs + one.inputs) * one.copies for one in adapted(arch, layer, lora))
        )
        found.append(flops * runs(arch, layer, loops))
    return found


def exchanged_features(arch: Architecture, layer: int, tp: int, cp: int) -> int:
    """Count the features per token of the q, k, v and output that a context-parallel rank exchanges.

    If there are too few KV heads to split among the ranks, they are repeated, and the copies count.
    """
    heads = arch.num_attention_heads // tp
    kv_heads = heads if arch.latent else math.lcm(arch.kv_heads(layer) // tp, cp)
    return (heads + kv_heads) * _key_and_value_size(arch, layer)


def _key_and_value_size(arch: Architecture, layer: int) -> int:
    return arch.query_size + arch.value_size if arch.latent else 2 * arch.head_size(layer)


def _flops_per_weight(lora: LoraConfig) -> int:
    """Return the FLOPs per weight and token. A frozen matrix needs only two of training's three matmuls."""
    return 4 if lora.rank else 6


def activation_bytes(
    arch: Architecture,
    layer: int,
    size: int,
    stream_size: int,
    scores_length: int,
    tp: int,
    sequence_parallel: bool,
    kernels: bool,
) -> dict[str, float]:
    """Return a layer's saved bytes per token for each `system.recompute` mode, and its `working` bytes.

    `size` and `stream_size` are the bytes of an element in a matmul and in the residual stream.
    `scores_length` is the sequence length if attention saves its scores for the backward pass, or else 0.
    """
    width = arch.hidden_size
    heads = arch.num_attention_heads
    looped = arch.is_looped(layer)
    kv_heads = arch.kv_heads(layer) if arch.kv_source(layer) is None else 0
    attention = (heads * (1 + arch.attention_gate) + kv_heads) * _key_and_value_size(arch, layer)
    inner, rows = arch.mlp_size(layer) * arch.has_dense_mlp(layer), 0
    if arch.has_experts(layer):
        inner += arch.num_experts_per_tok * arch.moe_intermediate_size
        inner += arch.num_shared_experts * arch.shared_expert_intermediate_size
        rows = arch.num_experts_per_tok * width * size + 8 * arch.num_experts
    stream = (4 if looped else stream_size) * width / (tp if sequence_parallel else 1)
    latents = (4 + size) * (arch.q_lora_rank + arch.kv_lora_rank)
    head_norms = 4 * (heads + kv_heads) * arch.head_size(layer) * arch.qk_norm
    probabilities = size * heads * scores_length / 2
    if arch.is_linear(layer):  # Each projection's output is kept before and after its convolution and norm.
        attention = sum(one.outputs for one in _linear_attention(arch)[:-1])
        head_norms, probabilities = (2 if arch.linear_attention == "gated_delta" else 1) * size * attention, 0
    # A norm after a branch keeps that branch's output, and per-layer inputs are one more branch.
    branches = (
        2 * (arch.norm_placement == "both") + 2 * bool(arch.hidden_size_per_layer_input) + arch.layer_scalar
    )
    gated = 3 if kernels else 4  # Our SwiGLU does not keep the activation.
    shared = size * (attention + (gated if arch.gated_mlp else 2) * inner) + head_norms + probabilities
    whole = ((6 if looped else 2) + branches) * stream + 2 * size * width + rows + latents + shared / tp
    matmuls = stream + size * (2 * width + (attention + 2 * inner) / tp) + rows
    loops = max(arch.loop_counts or [arch.max_loop_iters]) if looped else 1
    return {"none": loops * whole, "selective": loops * matmuls, "block": loops * stream, "working": whole}
