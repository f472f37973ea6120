"""Matmuls, which run in 16-bit integers on a CPU when the precision is int16. See `matmul.cc`."""

import ctypes
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.kernels.native import MATRIX_FIELDS, activation, call, fields, in_use, register

SHORTEST_SIDE = 48  # Below it, the conversion costs more than the integers save.


def in_integers(like: Tensor, *sides: int) -> bool:
    """Say whether a matmul with these dimensions, on tensors such as `like`, runs in int16."""
    return in_use.integers and like.is_cpu and like.dtype == torch.float32 and min(sides) >= SHORTEST_SIDE


def integer_matmuls(
    triples: Iterable[tuple[Tensor, Tensor, Tensor]], alpha: float = 1.0, beta: float = 0.0
) -> None:
    """Set out = beta * out + alpha * left @ right in int16, for each triple of (batched) matrices."""
    kept, described = [], list[int]()
    for left, right, out in triples:
        *stack, rows, terms = left.shape
        assert right.shape[:-1] == (*stack, terms) and out.shape == (*stack, rows, right.shape[-1])
        assert left.dtype == right.dtype == out.dtype == torch.float32 and out.stride(-1) == 1
        assert terms and out.numel()
        kept.append(triple := (_with_a_unit_step(left), _with_a_unit_step(right), out))
        # Splitting a batch into tensors would cost more than a small matmul.
        layouts = [(fields(x[0]), 4 * x.stride(0)) if stack else (fields(x), 0) for x in triple]
        for index in range(*stack or [1]):
            for (address, *rest), step in layouts:
                described += [address + index * step, *rest]
    matrices = (ctypes.c_int64 * len(described))(*described)
    call("matmuls", matrices, len(described) // (3 * MATRIX_FIELDS), float(alpha), float(beta))


def _with_a_unit_step(x: Tensor) -> Tensor:
    return x if 1 in x.stride()[-2:] else x.clone(memory_format=torch.contiguous_format)


def multiply(
    left: Tensor, right: Tensor, out: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """Write beta * out + alpha * left @ right to `out`, for matrices or batches, without gradients."""
    if out is None:
        out = left.new_empty(*left.shape[:-1], right.shape[-1])
    if not in_integers(left, *left.shape[-2:], right.shape[-1]):
        if (alpha, beta) == (1, 0):
            return torch.matmul(left, right, out=out)
        return (out.addmm_ if out.ndim == 2 else out.baddbmm_)(left, right, beta=beta, alpha=alpha)
    integer_matmuls([(left, right, out)], alpha, beta)
    return out


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not in_integers(x, x.numel() // x.shape[-1], *weight.shape):
        return F.linear(x, weight, bias)
    y = _Linear.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias


def _room(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    is_forward = right.stride(1) != 1  # The weight is transposed only in the forward pass.
    out = activation((left.shape[0], right.shape[1]), left.dtype) if is_forward else _room(left, right)
    integer_matmuls([(left, right, out)])
    return out


register("isotron::matmul", _matmul, _room)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return torch.ops.isotron.matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), matmul = ctx.saved_tensors, torch.ops.isotron.matmul
        for_x, for_weight = ctx.needs_input_grad
        return matmul(grad, weight) if for_x else None, matmul(grad.T, x) if for_weight else None
