"""Grouped matrix products: consecutive groups of rows, each times a matrix of its own."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.model.operators import register


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """rows: (count, inputs); weights: (groups, outputs, inputs); ends: (groups,), int32, the last `count`."""
    if has_kernel(weights):
        return F.grouped_mm(rows, weights.mT, offs=ends)
    if not torch.is_grad_enabled():
        return _product(rows, weights.mT, ends)
    return _GroupedLinear.apply(rows, weights, ends)


def has_kernel(weights: Tensor) -> bool:
    """torch's kernel does not wait for the device, as a loop over groups must."""
    aligned = weights.shape[1] % 8 == 0 and weights.shape[2] % 8 == 0
    fits = weights.is_cuda and weights.dtype == torch.bfloat16 and aligned
    return fits and torch.cuda.get_device_capability(weights.device)[0] in (9, 10)


def _groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Those that have rows."""
    start = 0
    for group, end in enumerate(ends.tolist()):
        if end > start:
            yield group, slice(start, end)
        start = end


def _product_room(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


def _product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    result = _product_room(rows, matrices, ends)
    for group, part in _groups(ends):
        torch.mm(rows[part], matrices[group], out=result[part])
    return result


def _outer_room(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    result, idle = _outer_room(left, right, ends), set(range(len(ends)))
    for group, part in _groups(ends):
        torch.mm(left[part].T, right[part], out=result[group])
        idle.remove(group)
    for group in idle:
        result[group].zero_()
    return result


register("isotron::grouped_product", _product, _product_room)
register("isotron::grouped_outer", _outer, _outer_room)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)
        return torch.ops.isotron.grouped_product(rows, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weights, ends = ctx.saved_tensors
        operators = torch.ops.isotron
        return operators.grouped_product(grad, weights, ends), operators.grouped_outer(grad, rows, ends), None
