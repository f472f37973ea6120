"""The CPU kernels for Muon's update in int16, each one call for all matrices. See `muon.cc`."""

import ctypes
from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from isotron.kernels.native import call, fields, in_use

_LONGEST_SIDE = 384  # The threads share each matmul of a larger matrix, which would not stay in one's cache.


def accepts(tensors: Iterable[Tensor]) -> bool:
    return in_use.integers and all(
        x.is_cpu and x.dtype == torch.float32 and x.is_contiguous() for x in tensors
    )


def can_orthogonalise(matrix: Tensor) -> bool:
    return accepts([matrix]) and 0 < min(matrix.shape) <= _LONGEST_SIDE


def orthogonalise(matrices: list[Tensor], polynomials: Sequence[Sequence[float]]) -> None:
    """Orthogonalise the matrices in place, and scale each tall one by sqrt(rows / columns)."""
    largest_first = sorted(matrices, key=Tensor.numel, reverse=True)
    call("orthogonalise_each", _described(largest_first), len(matrices), torch.tensor(polynomials))


def nesterov(grads: list[Tensor], buffers: list[Tensor], divisor: float, momentum: float) -> None:
    """Update the momentum buffers, and overwrite the gradients with what is to be orthogonalised."""
    call("nesterov", _pairs(grads, buffers), len(grads), divisor, float(momentum))


def descend(weights: list[Tensor], directions: list[Tensor], kept: float, lr: float) -> None:
    call("descend", _pairs(weights, directions), len(weights), kept, lr)


def _pairs(firsts: list[Tensor], seconds: list[Tensor]) -> ctypes.Array:
    assert [x.shape for x in firsts] == [x.shape for x in seconds]
    return _described([x.flatten(0, -2) for pair in zip(firsts, seconds, strict=True) for x in pair])


def _described(matrices: list[Tensor]) -> ctypes.Array:
    values = list(chain.from_iterable(map(fields, matrices)))
    return (ctypes.c_int64 * len(values))(*values)
