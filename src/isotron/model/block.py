"""A transformer block, and the building of its parts from the registry."""

from collections.abc import Iterator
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
from isotron.model.layers import normalise
from isotron.model.moe import MoE

Extras = dict[str, Tensor]
"""These are a layer's statistics. They are returned, so activation checkpointing counts them once."""
_REBUILD = "_isotron_rebuild"


class Block(nn.Module):
    """Pre-norm attention, and then a pre-norm dense MLP or MoE. Training and generation both run this."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.dropout = arch.dropout
        self.input_layernorm = build_norm(arch)
        self.self_attn = build_part("attention", arch.attn_type, arch, layer)
        self.post_attention_layernorm = build_norm(arch)
        self.mlp = MoE(arch) if arch.has_experts(layer) else build_part("mlp", arch.mlp_type, arch, layer)
        self.autocast_attention = hasattr(self.self_attn, _REBUILD)
        self.autocast_mlp = hasattr(self.mlp, _REBUILD)

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> tuple[Tensor, Extras]:
        """x: (batch, length, width) is the residual stream, which keeps its dtype."""
        enter, leave, dtype = context.tp.enter, context.tp.leave, context.dtype
        normed = enter(normalise(self.input_layernorm, x, dtype))
        x = x + self._dropped(leave(_call(self.self_attn, self.autocast_attention, normed, context, cache)))
        normed = enter(normalise(self.post_attention_layernorm, x, dtype))
        result = _call(self.mlp, self.autocast_mlp, normed)
        mixed, extras = result if isinstance(result, tuple) else (result, {})
        return x + self._dropped(leave(mixed)), extras

    def _dropped(self, branch: Tensor) -> Tensor:
        return F.dropout(branch, self.dropout) if self.dropout and self.training else branch


def _call(part: nn.Module, autocast: bool, x: Tensor, *arguments: Any) -> Any:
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
