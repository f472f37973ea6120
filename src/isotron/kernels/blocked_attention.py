"""Causal attention as matmuls over blocks of queries, skipping the keys that a block cannot see.

On a CPU this is much faster than torch's kernel. It is a custom operator, so that the compiler treats it
as one call and neither unrolls it nor minds that the work depends on where documents start.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from isotron.kernels.native import register

_BLOCK = 64
# Up to this length the probabilities are kept for the backward pass. Beyond it they are computed
# again, so that memory grows with the length and not with its square.
KEEP_UP_TO = 1024


def blocked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_keys: Tensor | None,
    dropout: float,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    gaps: Tensor | None = None,
) -> Tensor:
    """Compute causal attention, one block of queries at a time.

    q: (batch, length, heads, size); k, v: (batch, length, kv_heads, size). v's head size may differ.
    first_keys: (batch, length), the earliest key that each query may see; None is the row's start.
    gaps: (batch, length, 2), the start and the end of the keys that each query skips. It needs `first_keys`.
    """
    batch, length, heads, size = q.shape
    kv_heads = k.shape[2]
    # The heads that share a KV head become rows of one matrix: (batch x kv_heads, length, group, size).
    q = q.view(batch, length, kv_heads, heads // kv_heads, size).transpose(1, 2).flatten(0, 1).contiguous()
    k, v = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (k, v))
    seed = torch.randint(2**62, (), device="cpu") if dropout else None
    ends = [(start, min(start + _BLOCK, length)) for start in range(0, length, _BLOCK)]
    scores = batch * heads * sum([(end - start) * end for start, end in ends])
    keep = scores if torch.is_grad_enabled() and length <= KEEP_UP_TO and not soft_cap else 0
    if sinks is not None:
        sinks = sinks.view(kv_heads, 1, -1, 1).repeat(batch, 1, 1, 1)
    out = _Attention.apply(q, k, v, first_keys, gaps, sinks, soft_cap, dropout, seed, keep)
    return out.unflatten(0, (batch, kv_heads)).transpose(1, 2).reshape(batch, length, heads, -1)


@cache
def _future(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((_BLOCK, _BLOCK), -torch.inf, dtype=dtype, device=device).triu(1)[:, None]


def _write_matmul(out: Tensor, left: Tensor, right: Tensor, scale: float = 1.0, add: bool = False) -> None:
    """Write or add a scaled batched matmul to `out`. Into a slice, `baddbmm_` would loop over the batch."""
    if out.is_contiguous() and out.dtype == left.dtype:
        out.baddbmm_(left, right, beta=add, alpha=scale)
    elif add:
        out.add_(left @ right, alpha=scale)
    else:
        torch.mul(left @ right, scale, out=out)


class _Blocks:
    """The walk over query blocks that the forward and backward passes share."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        first_keys: Tensor | None,
        gaps: Tensor | None,
        dropout: float,
        seed: Tensor | None,
    ):
        self.q, self.k, self.first_keys, self.gaps, self.dropout = q, k, first_keys, gaps, dropout
        self.scale = q.shape[-1] ** -0.5
        self.generator = None if seed is None else torch.Generator(q.device).manual_seed(int(seed))
        self.future = _future(q.dtype, q.device)

    def walk(self, kept: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield each block's queries, the keys that it sees, and a buffer for its probabilities."""
        matrices, length, group, _ = self.q.shape
        earliest = [0] * length
        if self.first_keys is not None and self.first_keys.is_cpu:  # Elsewhere, reading them would stall.
            earliest = self.first_keys.amin(0).tolist()
        offset = 0
        for start in range(0, length, _BLOCK):
            end = min(start + _BLOCK, length)
            first = min(earliest[start:end])
            shape = (matrices, (end - start) * group, end - first)
            count = shape[0] * shape[1] * shape[2]
            room = kept[offset : offset + count].view(shape) if kept.numel() else self.q.new_empty(shape)
            offset += count
            yield slice(start, end), slice(first, end), room

    def fill_probabilities(
        self, rows: slice, keys: slice, room: Tensor, sinks: Tensor | None, soft_cap: float
    ) -> Tensor | None:
        """Fill `room`, and return tanh(score / cap) if there is a cap. sinks: (matrices, 1, group, 1)."""
        count, group = rows.stop - rows.start, self.q.shape[2]
        room.baddbmm_(self.q[:, rows].flatten(1, 2), self.k[:, keys].mT, beta=0, alpha=self.scale)
        squashed = (room / soft_cap).tanh_() if soft_cap else None
        if squashed is not None:
            torch.mul(squashed, soft_cap, out=room)
        room.view(-1, count, group, room.shape[-1])[..., -count:] += self.future[:count, :, :count]
        if self.first_keys is not None:
            columns = torch.arange(keys.start, keys.stop, device=room.device)
            hidden = columns < self.first_keys[:, rows, None]
            if self.gaps is not None:
                hidden |= (columns >= self.gaps[:, rows, :1]) & (columns < self.gaps[:, rows, 1:])
            bias = room.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            room.view(len(hidden), -1, count, group, room.shape[-1]).add_(bias[:, None, :, None])
        by_head = room.view(-1, count, group, room.shape[-1])
        share = None if sinks is None else (by_head.float().logsumexp(-1, keepdim=True) - sinks).sigmoid_()
        torch.softmax(room, -1, out=room)
        if share is not None:
            by_head.mul_(share)
        return squashed

    def dropout_factor(self, like: Tensor) -> Tensor:
        draws = torch.rand(like.shape, device=like.device, generator=self.generator)
        return draws.ge_(self.dropout).div_(1 - self.dropout).to(like.dtype)


def _allocate(q: Tensor, v: Tensor, keep: int) -> tuple[Tensor, Tensor]:
    """Allocate the output, and a buffer for the probabilities that are kept for the backward pass."""
    return q.new_empty(*q.shape[:3], v.shape[2]), q.new_empty(keep)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_keys: Tensor | None,
    gaps: Tensor | None,
    sinks: Tensor | None,
    soft_cap: float,
    dropout: float,
    seed: Tensor | None,
    keep: int,
) -> tuple[Tensor, Tensor]:
    out, kept = _allocate(q, v, keep)
    blocks = _Blocks(q, k, first_keys, gaps, dropout, seed)
    for rows, keys, probabilities in blocks.walk(kept):
        blocks.fill_probabilities(rows, keys, probabilities, sinks, soft_cap)
        weights = probabilities * blocks.dropout_factor(probabilities) if dropout else probabilities
        _write_matmul(out[:, rows].flatten(1, 2), weights, v[:, keys])
    return out, kept


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_keys: Tensor | None,
    gaps: Tensor | None,
    sinks: Tensor | None,
    seed: Tensor | None,
    kept: Tensor,
    soft_cap: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_sinks = _sink_room(q).zero_()
    grad_q, sums = torch.empty_like(q), q.shape[1] > _BLOCK
    grad_k, grad_v = (
        torch.zeros_like(x, dtype=torch.float32) if sums else torch.empty_like(x) for x in (k, v)
    )
    blocks = _Blocks(q, k, first_keys, gaps, dropout, seed)
    for rows, keys, probabilities in blocks.walk(kept):
        squashed = None
        if not kept.numel():
            squashed = blocks.fill_probabilities(rows, keys, probabilities, sinks, soft_cap)
        grad_out = grad[:, rows].flatten(1, 2)
        weights, grad_weights = probabilities, grad_out @ v[:, keys].mT
        if dropout:
            factor = blocks.dropout_factor(probabilities)
            weights = probabilities * factor
            grad_weights *= factor
        grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, probabilities, -1, q.dtype)
        if sinks is not None:  # The gradients of a softmax's logits add up to 0.
            by_query = grad_scores.sum(-1, dtype=torch.float32)
            grad_sinks -= by_query.view(len(q), -1, q.shape[2], 1).sum(1, keepdim=True)
        if squashed is not None:
            grad_scores.addcmul_(grad_scores, squashed.square_(), value=-1)
        _write_matmul(grad_v[:, keys], weights.mT, grad_out, add=sums)
        _write_matmul(grad_k[:, keys], grad_scores.mT, q[:, rows].flatten(1, 2), blocks.scale, sums)
        _write_matmul(grad_q[:, rows].flatten(1, 2), grad_scores, k[:, keys], blocks.scale)
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), grad_sinks


def _sink_room(q: Tensor) -> Tensor:
    return q.new_empty(len(q), 1, q.shape[2], 1, dtype=torch.float32)


register("isotron::attention", _forward, lambda q, _, v, *rest: _allocate(q, v, rest[-1]))
register(
    "isotron::attention_backward",
    _backward,
    lambda _, q, k, v, *__: (*map(torch.empty_like, (q, k, v)), _sink_room(q)),
)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        first_keys: Tensor | None,
        gaps: Tensor | None,
        sinks: Tensor | None,
        soft_cap: float,
        dropout: float,
        seed: Tensor | None,
        keep: int,
    ) -> Tensor:
        out, kept = torch.ops.isotron.attention(
            q, k, v, first_keys, gaps, sinks, soft_cap, dropout, seed, keep
        )
        ctx.save_for_backward(q, k, v, first_keys, gaps, sinks, seed, kept)
        ctx.settings, ctx.has_sinks = (soft_cap, dropout), sinks is not None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *grads, sinks = torch.ops.isotron.attention_backward(
            grad.contiguous(), *ctx.saved_tensors, *ctx.settings
        )
        return *grads, None, None, sinks if ctx.has_sinks else None, None, None, None, None
