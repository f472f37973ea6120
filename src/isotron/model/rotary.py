"""Rotary positions and their scaling. Angles are computed from the positions, always in fp32."""

import math
from typing import Any

import torch
from torch import Tensor

from isotron.config import Architecture, settled


def rotary_angles(positions: Tensor, arch: Architecture) -> tuple[Tensor, Tensor]:
    """positions: (batch or 1, length). Returns cos and sin, each (batch or 1, length, 1, pairs)."""
    plain, scaling = frequencies(arch, positions.device), arch.rope_scaling
    angles = positions[..., None, None].float() * scaled(plain, arch)
    if scaling.rope_type != "yarn":
        return angles.cos(), angles.sin()
    length = scaling.attention_factor or 1 + math.log(scaling.factor) / 10
    return angles.cos() * length, angles.sin() * length


def frequencies(arch: Architecture, device: torch.device) -> Tensor:
    """Radians a position, for each pair."""
    size = arch.qk_rope_head_dim if arch.latent else arch.head_dim
    return 1.0 / arch.rope_theta ** (torch.arange(0, size, 2, device=device, dtype=torch.float32) / size)


def scaled(plain: Tensor, arch: Architecture) -> Tensor:
    """Linear scaling slows every pair. The others spare those that turn often in the original length."""
    scaling, pairs = arch.rope_scaling, len(plain)
    if scaling.rope_type in ("default", "linear"):
        return plain / scaling.factor
    circles = settled(scaling.original_max_position_embeddings) / (2 * math.pi)
    if scaling.rope_type == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        slowed = (high - plain * circles) / (high - low)
    else:  # YaRN's ramp is over the pairs' numbers, between those that make beta_fast and beta_slow turns.
        low, high = (
            pairs * math.log(circles / n, arch.rope_theta) for n in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        slowed = (torch.arange(pairs, device=plain.device) - low) / (high - low or 0.001)
    return plain.lerp(plain / scaling.factor, slowed.clamp(0, 1))


def half_split(x: Tensor, dim: int = -1) -> Tensor:
    """Neighbouring features move to the same place in the two halves."""
    return x.movedim(dim, -1).unflatten(-1, (-1, 2)).mT.flatten(-2).movedim(-1, dim)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x: (batch, length, heads, size). Returns fp32, in halves: scores are the same in any shared order."""
    if interleaved:
        x = half_split(x)
    if not torch.is_grad_enabled():
        return _turn(x.float(), cos, sin)
    if not torch.compiler.is_compiling():
        return _EagerRotation.apply(x.float(), cos, sin)
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = x * torch.cat([cos, cos], dim=-1)
    a, b = x.chunk(2, dim=-1)
    turned_a, turned_b = turned.chunk(2, dim=-1)
    turned_a.addcmul_(b, sin, value=-1)
    turned_b.addcmul_(a, sin)
    return turned


class _EagerRotation(torch.autograd.Function):
    """A rotation's gradient is the opposite rotation, which needs no copy of the input or its halves."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, -sin), None, None
