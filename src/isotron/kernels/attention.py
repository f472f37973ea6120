"""The CPU kernel for causal attention, whose memory is linear in the length. See `attention.cc`."""

from typing import Any

import torch
from torch import Tensor

from isotron.kernels import native
from isotron.kernels.native import as_rows, call, register

_SHORTEST_HALVED = 256


def accepts(k: Tensor, dropout: float) -> bool:
    """Say whether the kernel applies. A thread takes a whole KV head, so too few leave threads unused."""
    return native.accepts(k) and not dropout and 2 * k.shape[0] * k.shape[2] >= native.in_use.threads


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_keys: Tensor | None,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    gaps: Tensor | None = None,
) -> Tensor:
    """Compute causal attention with the C++ kernel.

    q: (batch, length, heads, size); k, v: (batch, length, kv_heads, size). v's head size may differ.
    first_keys: (batch, length), the earliest key that each query may see; None is the row's start.
    gaps: (batch, length, 2), the start and the end of the keys that each query skips.
    """
    return _Attention.apply(q, k, v, first_keys, gaps, soft_cap, sinks)


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [as_rows(x, x.shape[2] * x.shape[3]) for x in tensors]


def _bounds(q: Tensor, *given: Tensor | None) -> list[Tensor | int]:
    """Return `first_keys` and `gaps` in the form that the kernel takes. A missing one is a null pointer."""
    return [0 if x is None else x.long().expand(*q.shape[:2], *x.shape[2:]).contiguous() for x in given]


def _parts(k: Tensor) -> int:
    """Halve a few KV heads that two threads cannot share evenly. That moves bits, so only shapes decide."""
    return 2 if k.shape[0] * k.shape[2] in (1, 3, 5, 7) and k.shape[1] >= _SHORTEST_HALVED else 1


def _room(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _ = q.shape
    log_sums = q.new_empty(batch * length, heads, dtype=torch.float32)
    return q.new_empty(batch, length, heads, v.shape[3]), log_sums


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_keys: Tensor | None,
    gaps: Tensor | None,
    soft_cap: float,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    batch, length, heads, size = q.shape
    assert k.shape == (batch, length, v.shape[2], size) and v.shape[:2] == (batch, length)
    assert heads % k.shape[2] == 0
    out, log_sums = _room(q, k, v)
    inputs = *_by_token(q, k, v), *_bounds(q, first_keys, gaps), None if sinks is None else sinks[None]
    call("attention", *inputs, *_by_token(out), log_sums, length, size, _parts(k), float(soft_cap))
    return out, log_sums


def _gradient_room(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first_keys: Tensor | None,
    gaps: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    soft_cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    parts = _parts(k)
    grad_q, *by_part = q.new_empty(q.shape), *(x.new_empty(parts * len(x), *x.shape[1:]) for x in (k, v))
    inputs = *_by_token(grad, q, k, v), *_bounds(q, first_keys, gaps), *_by_token(out), log_sums
    call("attention_backward", *inputs, *_by_token(grad_q, *by_part), *q.shape[1::2], parts, float(soft_cap))
    grad_k, grad_v = (x if parts == 1 else torch.add(*x.chunk(2)) for x in by_part)
    return grad_q, grad_k, grad_v


register("isotron::causal_attention", _forward, _room)
register("isotron::causal_attention_backward", _backward, _gradient_room)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        first_keys: Tensor | None,
        gaps: Tensor | None,
        soft_cap: float,
        sinks: Tensor | None,
    ) -> Tensor:
        out, log_sums = torch.ops.isotron.causal_attention(q, k, v, first_keys, gaps, soft_cap, sinks)
        ctx.save_for_backward(q, k, v, first_keys, gaps, out, log_sums, sinks)
        ctx.soft_cap = soft_cap
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, out, log_sums, sinks = ctx.saved_tensors
        grads = torch.ops.isotron.causal_attention_backward(grad, *saved, out, log_sums, ctx.soft_cap)
        if sinks is None:
            return *grads, None, None, None, None
        # A sink is a key whose value is 0, and the log-sums count it, so the kernel need not know of it.
        along = (grad.float() * out).sum(-1).view(log_sums.shape)
        return *grads, None, None, None, -((sinks - log_sums).exp() * along).sum(0)
