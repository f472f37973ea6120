"""A model's parameters: the role of each, their counts, and their initial values.

An initial value is a function of the seed and of the parameter's name, shape and role.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, nn

from isotron.config import Architecture
from isotron.errors import counted
from isotron.model.block import initial_tensors, plugin_modules
from isotron.model.decoder import Decoder
from isotron.model.layers import Embedding, Weighted
from isotron.model.moe import ExpertLinear
from isotron.roles import Role
from isotron.seeds import derive_seed
from isotron.shards import Region, Shard, whole_region

_LARGEST_UNTILED, _TILE = 2**21, (64, 2048)
_TRUNCATION_SIGMAS = 3


def weighted_modules(model: nn.Module) -> dict[str, Weighted]:
    return {path: module for path, module in model.named_modules() if isinstance(module, Weighted)}


def whole_shards(model: nn.Module) -> dict[str, Shard]:
    return {name: Shard.whole(tensor) for name, tensor in model.state_dict().items()}


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    """Return each parameter's role. Our modules declare it, and a stock module's follows from its kind."""
    roles = {}
    for path, module in model.named_modules():
        in_a_branch = not {"self_attn", "mlp"}.isdisjoint(path.split("."))
        for kind, parameter in module.named_parameters(recurse=False):
            if isinstance(module, Weighted) and kind == "weight":
                role = module.role
            elif isinstance(module, nn.Linear) and kind == "weight" and in_a_branch:
                role = Role.HIDDEN
            else:
                role = Role.BIAS if kind == "bias" else Role.NORM_WEIGHT if parameter.ndim < 2 else Role.OTHER
            roles[f"{path}.{kind}"] = role
    return roles


def parameter_counts(model: Decoder) -> Counter[Role]:
    roles = parameter_roles(model)
    counts: Counter[Role] = Counter()
    for name, parameter in model.named_parameters():
        counts[roles[name]] += parameter.numel()
    return counts


def active_parameters(model: Decoder) -> int:
    """Count the parameters that one token uses."""
    unused = model.arch.num_experts - model.arch.num_experts_per_tok
    stacks = [module for module in model.modules() if isinstance(module, ExpertLinear)]
    return parameter_counts(model).total() - unused * sum(
        one[0].numel() for stack in stacks for one in stack.parameters()
    )


def describe_model(model: Decoder) -> list[str]:
    arch, counts = model.arch, parameter_counts(model)
    embeddings = counts[Role.EMBEDDING] + counts[Role.POSITION] + counts[Role.HEAD]
    keys = f"latent, {arch.kv_lora_rank} wide" if arch.latent else f"{arch.num_key_value_heads} KV"
    mlp = f"MLP {arch.intermediate_size}, " * any(map(arch.has_dense_mlp, range(arch.num_hidden_layers)))
    tied = "tied " if arch.tie_word_embeddings else ""
    lines = [
        f"{arch.family}, {counts.total():,} parameters ({embeddings:,} in {tied}embeddings)",
        f"{counted(arch.num_hidden_layers, 'layer')} of width {arch.hidden_size}, "
        f"{counted(arch.num_attention_heads, 'head')} of {arch.query_size} ({keys}), {mlp}vocabulary "
        f"{arch.vocab_size:,}",
    ]
    if count := len(arch.linear_attention_layers):
        kind = "Gated DeltaNet" if arch.linear_attention == "gated_delta" else "a short convolution"
        lines.append(f"{kind} in place of attention in {counted(count, 'layer')}")
    if arch.num_experts:
        shared = f", and {arch.num_shared_experts} shared" if arch.num_shared_experts else ""
        lines.append(
            f"{arch.num_experts_per_tok} of {arch.num_experts} experts of width {arch.moe_intermediate_size}"
            f"{shared}; a token uses {active_parameters(model):,} parameters"
        )
    if arch.router_aux_loss_coef:
        lines.append(f"the experts' balance loss has a weight of {arch.router_aux_loss_coef:g}")
    if arch.plugin_parts:
        lines.append("from plugins: " + ", ".join(f"{key}={name}" for key, name in arch.plugin_parts.items()))
    if adapters := counts[Role.LORA]:
        lines.append(f"{adapters:,} of them are LoRA's, and the rest are frozen")
    if arch.looped:
        drawn = f" (in training, one of {', '.join(map(str, arch.loop_counts))})" if arch.loop_counts else ""
        lines.append(
            f"layer {arch.prelude_layers} runs {arch.max_loop_iters} times{drawn}, "
            f"{'with' if arch.halting else 'without'} halting"
        )
    return lines


def initialise(model: Decoder, seed: int, shards: dict[str, Shard] | None = None) -> None:
    """Initialise the model, or only the given shards of it. The values do not depend on the sharding."""
    modules = weighted_modules(model)
    shards = dict(whole_shards(model) if shards is None else shards)
    for path, part in plugin_modules(model):
        if any(name.startswith(f"{path}.") for name in shards):
            for name, values in initial_tensors(part, derive_seed(seed, "init", path)).items():
                if shard := shards.pop(f"{path}.{name}", None):
                    shard.fill(values, whole_region(values.shape))
    for name, shard in shards.items():
        path, _, kind = name.rpartition(".")
        if kind == "layer_scalar":
            shard.tensor.fill_(1)
            continue
        if (module := modules[path]).role == Role.LORA:
            shard.fill(_adapter(module, name, seed), whole_region(shard.shape))
        elif kind != "weight":
            shard.tensor.fill_({"bias": module.bias_start, "choice_bias": 0, "load": 1}[kind])
        else:
            # A device gets its shard in one copy.
            on_host = shard if shard.tensor.is_cpu else replace(shard, tensor=torch.empty(shard.tensor.shape))
            for numbers, tile in _tiles(shard):
                drawn = _draw(module, model.arch, derive_seed(seed, "init", name, *numbers), tile[-2:])
                on_host.fill(drawn.view(tuple(map(len, tile))), tile)
            shard.tensor.copy_(on_host.tensor)


def _tiles(shard: Shard) -> Iterator[tuple[tuple[int, ...], Region]]:
    """Yield the numbers and regions of the separately drawn pieces that a shard overlaps.

    Each expert is one. A large matrix has many, so that a rank draws little more than what it holds.
    """
    is_large = len(shard.shape) > 1 and math.prod(shard.shape[-2:]) > _LARGEST_UNTILED
    experts = shard.shape[:-2]
    sides = (*(1 for _ in experts), *(_TILE if is_large else shard.shape[-2:]))
    ranges = (
        range(own.start // side, -(-own.stop // side)) for own, side in zip(shard.region, sides, strict=True)
    )
    for numbers in product(*ranges) if shard.tensor.numel() else ():
        edges = zip(numbers, sides, shard.shape, strict=True)
        tile = tuple(range(number * side, min(size, (number + 1) * side)) for number, side, size in edges)
        yield numbers if is_large else numbers[: len(experts)], tile


def _adapter(module: Weighted, name: str, seed: int) -> Tensor:
    """Initialise a LoRA matrix as PEFT does. B is zero, so the model starts as the frozen one."""
    values, bound = torch.zeros(module.weight.shape), module.weight.shape[1] ** -0.5
    generator = torch.Generator().manual_seed(derive_seed(seed, "init", name))
    return values.uniform_(-bound, bound, generator=generator) if module.start else values


def lr_multipliers(model: Decoder) -> dict[str, float]:
    """Return muP's learning rate multiplier for each matrix, which is its fan-out over its fan-in."""
    modules = weighted_modules(model) if model.arch.mup else {}
    return {f"{path}.weight": _fan_ratio(module) for path, module in modules.items() if _is_matrix(module)}


def _is_matrix(module: Weighted) -> bool:
    return module.weight.ndim > 1 and not (
        isinstance(module, Embedding) or module.by_head or module.role == Role.LORA
    )


def _fan_ratio(module: Weighted) -> float:
    return (module.fan_out or module.weight.shape[-2]) / module.weight.shape[-1]


def _draw(module: Weighted, arch: Architecture, seed: int, tile: Region) -> Tensor:
    """Draw some of a weight's initial values on the CPU, as each device has its own random numbers."""
    shape, role = tuple(map(len, tile)), module.role
    generator = torch.Generator().manual_seed(seed)
    if module.draw:
        return module.draw(torch.empty(shape), generator)
    if len(shape) == 1 or (role == Role.OUTPUT and arch.init_output == "zero"):
        return torch.full(shape, module.start)
    std = arch.initializer_range
    if arch.mup:  # Yang, Simon and Bernstein, "A Spectral Condition for Feature Learning".
        std = math.sqrt(min(1, _fan_ratio(module)) / module.weight.shape[-1]) if _is_matrix(module) else 1.0
    if role == Role.OUTPUT and arch.init_output == "scaled":
        std /= math.sqrt(2 * arch.num_hidden_layers)
    if arch.init == "truncated_normal":
        bound = _TRUNCATION_SIGMAS * std
        return torch.nn.init.trunc_normal_(torch.empty(shape), 0, std, -bound, bound, generator)
    return torch.empty(shape).normal_(0, std, generator=generator)
