"""RMSNorm, rotary positions and cached attention in plain torch operators, with few passes over memory."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

_QUERIES_AT_ONCE = 128


class RMSNorm(torch.autograd.Function):
    """RMSNorm for the CPU, where torch has no fused one and autograd makes twice the passes over memory."""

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
    """Normalise one new token on a CPU, where each operator's overhead costs more than its FLOPs."""
    root, floor, zero = _norm_constants(x.shape[-1], eps)
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).hypot_(floor)
    return torch.addcdiv(zero, x, length, value=root).mul_(norm_weight)


@cache
def _norm_constants(size: int, eps: float) -> tuple[float, Tensor, Tensor]:
    return size**0.5, torch.tensor((size * eps) ** 0.5), torch.zeros(())


def half_split(x: Tensor, dim: int = -1) -> Tensor:
    """Reorder interleaved rotary features into two halves: the even features first, and then the odd ones."""
    return x.movedim(dim, -1).unflatten(-1, (-1, 2)).mT.flatten(-2).movedim(-1, dim)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Apply rotary positions to x: (batch, length, heads, size), and return fp32 in half-split order.

    Interleaved features are not put back, since attention scores are the same in any order that q and k
    share. The features that have no angles stay as they are.
    """
    if (size := 2 * cos.shape[3]) < x.shape[3]:
        turning, still = x.split([size, x.shape[3] - size], -1)
        return torch.cat([rotate(turning, cos, sin, interleaved), still.float()], -1)
    if interleaved:
        x = half_split(x)
    if not torch.is_grad_enabled():
        return _rotate(x.float(), cos, sin)
    if not torch.compiler.is_compiling():
        return _Rotation.apply(x.float(), cos, sin)
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = x * torch.cat([cos, cos], dim=-1)
    a, b = x.chunk(2, dim=-1)
    turned_a, turned_b = turned.chunk(2, dim=-1)
    turned_a.addcmul_(b, sin, value=-1)
    turned_b.addcmul_(a, sin)
    return turned


class _Rotation(torch.autograd.Function):
    """A rotation whose backward pass is the opposite rotation, so that it saves no copy of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, -sin), None, None


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, soft_cap: float, sinks: Tensor | None
) -> Tensor:
    """Attend to a KV cache with a soft cap or sinks. Without a mask, the queries are the last positions."""
    (batch, length, heads, size), count = q.shape, k.shape[1]
    if mask is None:
        mask = torch.ones(length, count, dtype=torch.bool, device=q.device).tril(count - length)[None, None]
    keys, values, parts = k.permute(0, 2, 3, 1), v.transpose(1, 2), []
    for queries, visible in zip(q.split(_QUERIES_AT_ONCE, 1), mask.split(_QUERIES_AT_ONCE, 2), strict=True):
        by_group = queries.transpose(1, 2).reshape(batch, k.shape[2], -1, size)
        scores = (by_group @ keys).view(batch, heads, -1, count).float() * size**-0.5
        if soft_cap:
            scores = (scores / soft_cap).tanh() * soft_cap
        weights = (scores := scores.masked_fill(~visible, -torch.inf)).softmax(-1)
        if sinks is not None:
            weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
        mixed = weights.to(v.dtype).view(*by_group.shape[:3], count) @ values
        parts.append(mixed.view(batch, heads, -1, v.shape[3]).transpose(1, 2))
    return torch.cat(parts, 1)
