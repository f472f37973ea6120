"""Grouped matmuls: consecutive groups of rows, each times a matrix of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from isotron import hardware
from isotron.kernels import mkl
from isotron.kernels.matmul import in_integers, integer_matmuls
from isotron.kernels.native import register

_SMALL_MATMUL = 2**23  # Multiplications per thread. A larger matmul is faster split among the threads.


def by_grouped_mm(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply with torch's `grouped_mm`, and make sure that an empty group gets a zero gradient."""
    if weights.requires_grad and not hardware.capabilities(weights.device).zeroes_empty_groups:
        weights = _ZeroEmptyGroups.apply(weights, ends)
    return F.grouped_mm(rows, weights.mT, offs=ends)


def by_fallback(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Loop over the groups on a CPU, and use a batched matmul over padded tiles elsewhere."""
    if not torch.is_grad_enabled():
        return (_matmul if rows.is_cpu else _tiled_matmul)(rows, weights.mT, ends)
    return _GroupedLinear.apply(rows, weights, ends)


def _sizes(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))


class _ZeroEmptyGroups(torch.autograd.Function):
    """An identity on the weights, whose backward pass zeroes the gradient of each group without rows."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(ends)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(_sizes(*ctx.saved_tensors)[:, None, None] > 0, grad, 0), None


class _Tiles:
    """The rows in tiles of one size, each of one group and padded with zeros, for a batched matmul.

    No shape depends on the groups' sizes, so the host never reads them. It costs twice the FLOPs.
    """

    def __init__(self, count: int, ends: Tensor) -> None:
        groups, ends = len(ends), ends.long()
        self.size = size = max(1, -(-count // groups))
        self.count = min(count, count // size + groups)
        sizes = _sizes(ends)
        tiles = (sizes + size - 1) // size
        tile_ends = tiles.cumsum(0)
        numbers, rows = (torch.arange(n, device=ends.device) for n in (self.count, count))
        self.groups = (numbers[:, None] >= tile_ends[:-1]).sum(1)
        """Each tile's group. The spare tiles, which hold only zeros, count as the last group's."""
        shifts = (tile_ends - tiles) * size - (ends - sizes)
        self.places = rows + shifts[(rows[:, None] >= ends[:-1]).sum(1)]

    def of(self, rows: Tensor) -> Tensor:
        room = rows.new_zeros(self.count * self.size, rows.shape[1])
        return room.index_copy_(0, self.places, rows).view(self.count, self.size, rows.shape[1])


def _tiled_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    tiles = _Tiles(len(rows), ends)
    return (
        (tiles.of(rows) @ matrices.index_select(0, tiles.groups)).flatten(0, 1).index_select(0, tiles.places)
    )


def _tiled_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    tiles = _Tiles(len(left), ends)
    by_tile = tiles.of(left).mT @ tiles.of(right)
    # A matmul adds up each group's tiles in a fixed order, which a scatter on a GPU does not.
    members = torch.arange(len(ends), device=ends.device)[:, None] == tiles.groups
    return (members.to(left.dtype) @ by_tile.flatten(1)).view(len(ends), *by_tile.shape[1:])


def _groups(ends: Tensor) -> tuple[mkl.Numbers, mkl.Numbers, mkl.Numbers]:
    """Return the indices of the groups that have rows, their first rows, and their sizes."""
    bounds = np.array([0, *ends.tolist()], np.int64)
    groups = np.flatnonzero(np.diff(bounds))
    return groups, bounds[groups], np.diff(bounds)[groups]


def _are_small(sizes: mkl.Numbers, matrix: Tensor) -> bool:
    threads = torch.get_num_threads()
    return len(sizes) >= threads and sizes.mean() * matrix.numel() <= _SMALL_MATMUL * threads


def _matmul_room(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


def _matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    result = _matmul_room(rows, matrices, ends)
    groups, starts, sizes = _groups(ends)
    _, inputs, outputs = matrices.shape
    if in_integers(rows, len(rows) // len(matrices), inputs, outputs):
        pieces = zip(rows.split(sizes.tolist()), groups, result.split(sizes.tolist()), strict=True)
        integer_matmuls((part, matrices[group], out) for part, group, out in pieces)
        return result
    if rows.is_contiguous() and mkl.accepts(rows, matrices) and _are_small(sizes, matrices[0]):
        places = (rows, starts * inputs), (matrices, groups * inputs * outputs), (result, starts * outputs)
        mkl.multiply(len(groups), (sizes, outputs, inputs), *places)
        return result
    for group, start, end in zip(groups, starts, starts + sizes, strict=True):
        torch.mm(rows[start:end], matrices[group], out=result[start:end])
    return result


def _outer_room(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Return `left.T @ right` over each group's rows, which is the gradient of the weights."""
    result = _outer_room(left, right, ends)
    groups, starts, sizes = _groups(ends)
    count, height, width = result.shape
    for empty in np.setdiff1d(range(count), groups):
        result[empty].zero_()
    if in_integers(left, len(left) // count, height, width):
        pieces = zip(left.split(sizes.tolist()), right.split(sizes.tolist()), groups, strict=True)
        integer_matmuls((one.T, other, result[group]) for one, other, group in pieces)
        return result
    if mkl.accepts(left, right) and _are_small(sizes, result[0]):
        left, right = left.contiguous(), right.contiguous()
        places = (left.T, starts * height), (right, starts * width), (result, groups * height * width)
        mkl.multiply(len(groups), (height, width, sizes), *places)
        return result
    for group, start, end in zip(groups, starts, starts + sizes, strict=True):
        torch.mm(left[start:end].T, right[start:end], out=result[group])
    return result


register("isotron::grouped_matmul", _matmul, _matmul_room)
register("isotron::grouped_outer", _outer, _outer_room)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights, ends)
        return _operators(rows)[0](rows, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weights, ends = ctx.saved_tensors
        matmul, outer = _operators(rows)
        return (
            matmul(grad, weights, ends),
            outer(grad, rows, ends) if ctx.needs_input_grad[1] else None,
            None,
        )


def _operators(rows: Tensor) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Return the grouped matmul and the grouped outer product for the rows' device.

    The CPU's loops read the groups' sizes, so they are custom operators that the compiler does not trace.
    """
    if rows.is_cpu:
        return torch.ops.isotron.grouped_matmul, torch.ops.isotron.grouped_outer
    return _tiled_matmul, _tiled_outer
