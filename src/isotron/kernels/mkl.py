"""Many small fp32 matmuls of unequal sizes in one call, through the MKL that torch bundles on x86 Linux.

Each thread takes whole matmuls, where torch would split each one among the threads and wait for them all.
torch calls this routine itself for `bmm`, but only with equal sizes.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112
Numbers = NDArray[np.int64]


@cache
def _routine() -> Any:
    try:
        return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")).cblas_sgemm_batch
    except (OSError, AttributeError):
        return None


def accepts(*tensors: Tensor) -> bool:
    return bool(_routine()) and all(
        t.is_cpu and t.dtype == torch.float32 and (t.is_contiguous() or t.mT.is_contiguous()) for t in tensors
    )


def multiply(
    count: int,
    sizes: tuple[int | Numbers, int | Numbers, int | Numbers],
    left: tuple[Tensor, Numbers],
    right: tuple[Tensor, Numbers],
    result: tuple[Tensor, Numbers],
) -> None:
    """Run `count` matmuls in one call. `sizes` are their M, N and K: rows, columns and inner dimension.

    Each operand is a tensor, which gives its matrices' layout, and the offset of each matrix, in elements.
    The matrices must lie inside the tensor, and the result must be contiguous.
    """

    def each(value: Any, dtype: type = np.int32) -> NDArray:
        return np.full(count, value, dtype)

    def placed(tensor: Tensor, offsets: Numbers) -> list[NDArray]:
        stride = tensor.shape[-1 if tensor.is_contiguous() else -2]
        return [each(tensor.data_ptr() + 4 * offsets, np.int64), each(stride)]

    arrays = [each(_AS_IS if tensor.is_contiguous() else _TRANSPOSED) for tensor, _ in (left, right)]
    arrays += [*map(each, sizes), each(1, np.float32), *placed(*left), *placed(*right)]
    arrays += [each(0, np.float32), *placed(*result), each(1)]
    *described, group_sizes = (ctypes.c_void_p(array.ctypes.data) for array in arrays)
    _routine()(_ROW_MAJOR, *described, count, group_sizes)
