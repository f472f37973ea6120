"""One-pass CPU kernels for norms, RoPE, activations and the loss's softmax. See `rows.cc`."""

from typing import Any

import torch
from torch import Tensor

from isotron.kernels import native
from isotron.kernels.native import activation, as_rows, call

_ROWS_IN_A_SUM = 32
SILU, GELU_TANH, CLAMPED_SILU, GELU = range(4)
"""These number the activations, as `rows.h` does."""


def accepts(x: Tensor) -> bool:
    """Say whether these kernels apply. Compiled code gets torch's operators, which the compiler can fuse."""
    return not torch.compiler.is_compiling() and native.accepts(x)


def rms_norm(x: Tensor, norm_weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return _NormAndRotate.apply(x, norm_weight, None, None, eps, x.shape[-1], dtype)


def norm_and_rotate(x: Tensor, norm_weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RMSNorm to each head if there is a norm weight, and then rotary positions in half-split order.

    x: (batch, length, heads, size); cos, sin: (batch or 1, length, 1, size / 2 or fewer).
    """
    batch, length, heads, size = x.shape
    assert cos.shape == sin.shape and cos.shape[1:3] == (length, 1) and len(cos) in (1, batch)
    assert 2 * cos.shape[3] <= size
    angles = (as_rows(part.float(), cos.shape[3]) for part in (cos, sin))
    return _NormAndRotate.apply(x, norm_weight, *angles, eps, heads * size, x.dtype)


class _NormAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_weight: Tensor | None,
        cos: Tensor | None,
        sin: Tensor | None,
        eps: float,
        width: int,
        dtype: torch.dtype,
    ) -> Tensor:
        rows, out = as_rows(x, width), activation(x.shape, dtype)
        if norm_weight is not None:
            assert norm_weight.shape == x.shape[-1:] and norm_weight.dtype == torch.float32
            norm_weight = as_rows(norm_weight, len(norm_weight))
        ctx.settings = x.shape[-1], float(eps)
        call("norm_and_turn", rows, norm_weight, cos, sin, out.view(-1, width), *ctx.settings)
        ctx.save_for_backward(None if norm_weight is None else rows, norm_weight, cos, sin)
        ctx.width, ctx.dtype = width, x.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, norm_weight, cos, sin = ctx.saved_tensors
        grads = as_rows(grad, ctx.width)
        grad_x = grad.new_empty(grad.shape, dtype=ctx.dtype)
        sums = grad.new_zeros(-(-len(grads) // _ROWS_IN_A_SUM), grad.shape[-1], dtype=torch.float32)
        inputs = grads, grads if rows is None else rows, norm_weight, cos, sin
        call("norm_and_turn_backward", *inputs, grad_x.view(grads.shape), sums, *ctx.settings)
        return grad_x, None if norm_weight is None else sums.sum(0), None, None, None, None, None


def layer_norm(x: Tensor, norm_weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    return _LayerNorm.apply(x, norm_weight, bias, float(eps), dtype)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm_weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
    ) -> Tensor:
        assert norm_weight.shape == x.shape[-1:] and norm_weight.dtype == torch.float32
        width, out = x.shape[-1], activation(x.shape, dtype)
        rows, norm_weight = as_rows(x, width), as_rows(norm_weight, width)
        call(
            "layer_norm",
            rows,
            norm_weight,
            None if bias is None else as_rows(bias, width),
            out.view(-1, width),
            eps,
        )
        ctx.save_for_backward(rows, norm_weight)
        ctx.eps, ctx.has_bias = eps, bias is not None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, norm_weight = ctx.saved_tensors
        count, width = rows.shape
        grad_x, sums = (
            rows.new_empty(rows.shape),
            norm_weight.new_zeros(-(-count // _ROWS_IN_A_SUM), 2 * width),
        )
        call("layer_norm_backward", as_rows(grad, width), rows, norm_weight, grad_x, sums, ctx.eps)
        grad_weight, grad_bias = sums.sum(0).split(width)
        return (
            grad_x.view(grad.shape),
            grad_weight.clone(),
            grad_bias.clone() if ctx.has_bias else None,
            None,
            None,
        )


def activate(kind: int, gate: Tensor, up: Tensor | None = None, limit: float = 0.0) -> Tensor:
    """Apply one of the activations above to `gate`, and multiply that by `up` if there is one."""
    return _Gated.apply(gate, up, kind, float(limit))


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, kind: int, limit: float) -> Tensor:
        assert up is None or gate.shape == up.shape
        ctx.settings = kind, limit
        width, out = gate.shape[-1], activation(gate.shape, gate.dtype)
        gate, up = as_rows(gate, width), None if up is None else as_rows(up, width)
        call("gated", gate, up, out.view(-1, width), kind, limit)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
        call("gated_backward", as_rows(grad, gate.shape[1]), gate, up, grad_gate, grad_up, *ctx.settings)
        return grad_gate.view(grad.shape), None if grad_up is None else grad_up.view(grad.shape), None, None


def log_probabilities(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return each target's log-probability.

    logits: (tokens, vocabulary). The targets, the weights and the result are (tokens, 1).
    With weights, each row of logits is overwritten with its softmax times its weight.
    """
    assert logits.stride(1) == 1 and targets.shape == (len(logits), 1) and targets.dtype == torch.int64
    assert weights is None or (weights.shape == targets.shape and weights.dtype == torch.float32)
    chosen = logits.new_empty(targets.shape, dtype=torch.float32)
    call("softmax", logits, targets.clamp(0, logits.shape[1] - 1), weights, chosen)
    return chosen
