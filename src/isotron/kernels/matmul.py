"""Matmuls, which run in 16-bit integers on a CPU when the precision is int16. See `matmul.cc`."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.kernels.native import MATRIX_FIELDS, activation, as_rows, call, fields, in_use, register

SHORTEST_SIDE = 48  # Below it, the conversion costs more than the integers save.


def in_integers(like: Tensor, *sides: int) -> bool:
    """Say whether a matmul with these dimensions, on tensors such as `like`, runs in int16."""
    return in_use.integers and like.is_cpu and like.dtype == torch.float32 and min(sides) >= SHORTEST_SIDE


def integer_matmuls(
    triples: Iterable[tuple[Tensor, Tensor, Tensor]],
    alpha: float = 1.0,
    beta: float = 0.0,
    bias: Tensor | None = None,
    is_symmetric: bool = False,
    dithers: bool = False,
) -> None:
    """Set out = beta * out + alpha * left @ right in int16, for each triple of (batched) matrices.

    A `bias` is added to each row in place of `beta * out`. Of a symmetric result, only one half is computed.
    `dithers` suits a `left` whose rows have one large value and many small ones of one sign, as a softmax
    has. Plain rounding would turn all of those to zero.
    """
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
    call(
        "matmuls",
        matrices,
        len(described) // (3 * MATRIX_FIELDS),
        float(alpha),
        float(beta),
        None if bias is None else as_rows(bias, len(bias)),
        int(is_symmetric),
        int(dithers),
    )


def _with_a_unit_step(x: Tensor) -> Tensor:
    return x if 1 in x.stride()[-2:] else x.clone(memory_format=torch.contiguous_format)


def multiply(
    left: Tensor,
    right: Tensor,
    out: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    dithers: bool = False,
) -> Tensor:
    """Write beta * out + alpha * left @ right to `out`, for matrices or batches, without gradients."""
    if out is None:
        out = left.new_empty(*left.shape[:-1], right.shape[-1])
    if not in_integers(left, *left.shape[-2:], right.shape[-1]):
        if (alpha, beta) == (1, 0):
            return torch.matmul(left, right, out=out)
        return (out.addmm_ if out.ndim == 2 else out.baddbmm_)(left, right, beta=beta, alpha=alpha)
    integer_matmuls([(left, right, out)], alpha, beta, dithers=dithers)
    return out


class Factors(NamedTuple):
    """A linear layer's tensors. With LoRA it computes x W^T + bias + scale (x down^T) up^T."""

    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 0.0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not in_integers(x, x.numel() // x.shape[-1], *weight.shape):
        return F.linear(x, weight, bias)
    return linears(x, [Factors(weight, bias)])[0]


def linears(x: Tensor, layers: Sequence[Factors]) -> list[Tensor]:
    """Apply layers that read one input in int16. Their biases, adapters and gradients are added in place."""
    tensors = (tensor for layer in layers for tensor in layer[:4])
    outputs = _Linears.apply(x.reshape(-1, x.shape[-1]), [layer.scale for layer in layers], *tensors)
    return [y.view(*x.shape[:-1], -1) for y in outputs]


def _room(left: Tensor, right: Tensor, *_: Any) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


def _matmul(
    left: Tensor, right: Tensor, bias: Tensor | None, narrow: Tensor | None, wide: Tensor | None
) -> Tensor:
    is_forward = right.stride(1) != 1  # The weight is transposed only in the forward pass.
    out = activation((left.shape[0], right.shape[1]), left.dtype) if is_forward else _room(left, right)
    integer_matmuls([(left, right, out)], bias=bias)
    return out if narrow is None or wide is None else out.addmm_(narrow, wide)


register("isotron::matmul", _matmul, _room)


def _added(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add a matmul to a sum that may not exist yet. A compiler can trace only the operator."""
    if torch.compiler.is_compiling():
        term = torch.ops.isotron.matmul(left, right, None, None, None)
        return term if total is None else total + term
    return multiply(left, right, total, beta=float(total is not None))


def _thin(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in fp32 by a matrix of few columns, at which BLAS reaches half of its rate."""
    if torch.compiler.is_compiling() or right.shape[1] % call("thin_multiple"):
        return left @ right
    call("thin_matmul", _with_a_unit_step(left), right.contiguous(), out := _room(left, right))
    return out


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: list[float], *tensors: Any) -> tuple[Tensor, ...]:
        outputs, saved = [], []
        for index, scale in enumerate(scales):
            weight, bias, down, up = tensors[4 * index : 4 * index + 4]
            narrow, wide = (None, None) if down is None else (_thin(x, down.T) * scale, up.T)
            outputs.append(torch.ops.isotron.matmul(x, weight.T, bias, narrow, wide))
            saved += [weight, narrow, down, up]
        reads_x = any(one is not None and one.requires_grad for one in (*tensors[::4], *tensors[2::4]))
        ctx.save_for_backward(x if reads_x else None, *saved)
        ctx.scales = scales
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *saved), (for_x, _, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        grad_x: Tensor | None = None
        found: list[Tensor | None] = []
        for index, grad in enumerate(grads):
            weight, narrow, down, up = saved[4 * index : 4 * index + 4]
            grad_x = _added(grad_x, grad, weight) if for_x else None
            found.append(_added(None, grad.T, x) if needs[4 * index] else None)
            found.append(grad.sum(0) if needs[4 * index + 1] else None)
            if down is None:
                found += [None, None]
                continue
            grad_narrow = _thin(grad, up) * ctx.scales[index]
            grad_x = None if grad_x is None else grad_x.addmm_(grad_narrow, down)
            found += [
                _thin(x.T, grad_narrow).T.contiguous() if x is not None else None,
                _thin(grad.T, narrow),
            ]
        return grad_x, None, *found
