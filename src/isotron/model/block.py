"""A transformer block, and the building of its parts from the registry."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron import plugins
from isotron.config import Architecture
from isotron.errors import InputError
from isotron.model import attention  # noqa: F401  It registers the built-in kinds.
from isotron.model.context import Context, LayerCache
from isotron.model.layers import is_new_token, normalise
from isotron.model.linear_attention import LINEAR_ATTENTION
from isotron.model.moe import MoE, SideExperts
from isotron.model.per_layer_inputs import PerLayerBranch

Extras = dict[str, Tensor]
"""These are a layer's statistics, and any keys and values that it shares.

They are returned, so activation checkpointing counts them once.
"""
_REBUILD = "_isotron_rebuild"
"""A plugin's module keeps its factory in this attribute, which also marks it as a plugin's."""


class Block(nn.Module):
    """Attention or linear attention, and then a dense MLP or MoE. Training and generation both run this."""

    layer_scalar: Tensor | None
    fused: Callable[[Tensor, Context, LayerCache], Tensor | None] | None = None
    """In generation on a CPU, one kernel may stand in for the whole block."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.dropout, self.multiplier = arch.dropout, arch.residual_multiplier
        self.is_parallel = arch.use_parallel_residual
        before, after = arch.norm_placement != "after", arch.norm_placement != "before"
        is_linear, is_dense = arch.is_linear(layer), arch.has_dense_mlp(layer)
        self.input_layernorm = build_norm(arch) if before else None
        self.self_attn = None if is_linear else build_part("attention", arch.attn_type, arch, layer)
        self.linear_attn = LINEAR_ATTENTION[str(arch.linear_attention)](arch) if is_linear else None
        self.attention_output_norm = build_norm(arch) if after else None
        self.post_attention_layernorm = build_norm(arch) if before else None
        self.mlp = build_part("mlp", arch.mlp_type, arch, layer) if is_dense else MoE(arch)
        self.side_experts = SideExperts(arch) if is_dense and arch.has_experts(layer) else None
        self.mlp_output_norm = build_norm(arch) if after else None
        self.per_layer = PerLayerBranch(arch) if arch.hidden_size_per_layer_input else None
        self.register_buffer("layer_scalar", torch.empty(1, device="meta") if arch.layer_scalar else None)
        self.autocast_attention = hasattr(self.self_attn, _REBUILD)
        self.autocast_mlp = hasattr(self.mlp, _REBUILD)

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> tuple[Tensor, Extras]:
        """x: (batch, length, width) is the residual stream, which keeps its dtype."""
        if cache and self.fused and is_new_token(x) and (out := self.fused(x, context, cache)) is not None:
            return out, {}
        mixer = self.linear_attn if self.self_attn is None else self.self_attn
        normed = _branch_input(self.input_layernorm, x, context)
        branch, shared = _with_extras(_call(mixer, self.autocast_attention, normed, context, cache))
        attended = self._added(x, self.attention_output_norm, context.tp.leave(branch))

        x = x if self.is_parallel else attended
        normed = _branch_input(self.post_attention_layernorm, x, context)
        branch, extras = _with_extras(_call(self.mlp, self.autocast_mlp, normed))
        branch = context.tp.leave(branch)
        if self.side_experts:
            branch, extras = self.side_experts(x, branch, context)
        x = self._added(attended, self.mlp_output_norm, branch)

        if self.per_layer:
            x = x + self.per_layer(x, context)
        return x if self.layer_scalar is None else x * self.layer_scalar.to(x.dtype), {**shared, **extras}

    def _added(self, x: Tensor, norm: nn.Module | None, branch: Tensor) -> Tensor:
        if norm is not None:
            branch = normalise(norm, branch, x.dtype)
        if self.dropout and self.training:
            branch = F.dropout(branch, self.dropout)
        return x + branch if self.multiplier == 1 else x.add(branch, alpha=self.multiplier)


def _branch_input(norm: nn.Module | None, x: Tensor, context: Context) -> Tensor:
    return context.tp.enter(x.to(context.dtype) if norm is None else normalise(norm, x, context.dtype))


def _with_extras(result: Tensor | tuple[Tensor, Extras]) -> tuple[Tensor, Extras]:
    return result if isinstance(result, tuple) else (result, {})


def _call(part: Any, autocast: bool, x: Tensor, *arguments: Any) -> Any:
    """Call a block's attention or MLP. A plugin's runs under autocast, as torch's modules do not cast."""
    if not autocast:
        return part(x, *arguments)
    with nullcontext() if x.dtype == torch.float32 else torch.autocast(x.device.type, x.dtype):
        result = part(x, *arguments)
    if not isinstance(result, Tensor) or result.shape != x.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise InputError(f"{type(part).__name__} returned {found}, and not a tensor of {tuple(x.shape)}.")
    return result.to(x.dtype)


def build_norm(arch: Architecture) -> nn.Module:
    return build_part("norm", arch.norm_type, arch.hidden_size, arch)


def build_part(kind: str, name: str, *arguments: Any) -> nn.Module:
    """Build a registered part on the meta device. A plugin's keeps its factory, for `initial_tensors`."""
    factory = partial(plugins.get(kind, name), *arguments)
    if not plugins.is_plugin(kind, name):
        return factory()
    with torch.device("meta"):
        part = factory()
    if not isinstance(part, nn.Module):
        raise InputError(f"The {kind} {name} must give a torch.nn.Module, not {type(part).__name__}.")
    if len(list(part.named_parameters(remove_duplicate=False))) > len(list(part.parameters())):
        raise InputError(f"The {kind} {name} holds one parameter under two names. Keep one of the names.")
    for module in part.modules():
        for key, value in vars(module).items():
            if isinstance(value, Tensor):
                raise InputError(
                    f"The {kind} {name} keeps a tensor in its attribute {key}, which would not move to the "
                    f'device. Use torch.nn.Parameter or self.register_buffer("{key}", ...).'
                )
        for key, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:  # Only LoRA's base is frozen, and checkpoints leave that out.
                delattr(module, key)
                module.register_buffer(key, parameter.data)
    setattr(part, _REBUILD, factory)
    return part


def plugin_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((path, module) for path, module in model.named_modules() if hasattr(module, _REBUILD))


def initial_tensors(part: nn.Module, seed: int) -> dict[str, Tensor]:
    """Build a plugin's part again on the CPU, and return what its own code has initialised."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        built = getattr(part, _REBUILD)()
    tensors = dict(built.named_parameters()) | dict(built.named_buffers())
    return {name: tensor.detach() for name, tensor in tensors.items() if not tensor.is_meta}
