"""RMSNorm and rotary positions in plain torch operators, with fewer passes over memory than autograd's."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


class RMSNorm(torch.autograd.Function):
    """torch has no fused RMSNorm on the CPU, and autograd's version makes twice these passes over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = torch.rsqrt(length.square() / x.shape[-1] + eps)
        unit = x * scale
        ctx.save_for_backward(unit, scale, norm_weight)
        return unit * norm_weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, norm_weight = ctx.saved_tensors
        weighted = (grad * unit).reshape(-1, norm_weight.numel())
        along = (weighted @ norm_weight).view(scale.shape)
        grad_x = (grad * norm_weight).addcmul_(unit, along, value=-1 / norm_weight.numel()).mul_(scale)
        return grad_x, weighted.sum(0), None


def rms_norm_in_few_calls(x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    """Normalise one new token on a CPU, where each call costs more than its arithmetic."""
    root, floor, zero = _norm_constants(x.shape[-1], eps)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).hypot_(floor)
    return torch.addcdiv(zero, x, length, value=root).mul_(norm_weight)


@cache
def _norm_constants(size: int, eps: float) -> tuple[float, Tensor, Tensor]:
    return size**0.5, torch.tensor((size * eps) ** 0.5), torch.zeros(())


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
        return _Rotation.apply(x.float(), cos, sin)
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = x * torch.cat([cos, cos], dim=-1)
    a, b = x.chunk(2, dim=-1)
    turned_a, turned_b = turned.chunk(2, dim=-1)
    turned_a.addcmul_(b, sin, value=-1)
    turned_b.addcmul_(a, sin)
    return turned


class _Rotation(torch.autograd.Function):
    """A rotation's gradient is the opposite rotation, which needs no copy of the input or its halves."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, -sin), None, None
