"""The bridge to the C++ CPU kernels: turning them on, passing tensors, and registering torch operators."""

import ctypes
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from isotron.kernels import build

in_use = SimpleNamespace(kernels=False, integers=False, threads=1)
"""These settings apply to the whole process, like torch's own switch for TF32."""

_DTYPES = (torch.float32, torch.bfloat16)
MATRIX_FIELDS = 6
Matrix = ctypes.c_int64 * MATRIX_FIELDS
"""The C struct of `vectors.h` that describes a matrix: its address, shape, strides and dtype."""
_MISSING = Matrix()
_SPARE = 256
_ForC = ctypes.Array | ctypes.Structure


@contextmanager
def using(kernels: bool, integers: bool = False) -> Iterator[None]:
    """Turn the CPU kernels on or off for the block. With `integers`, large fp32 matmuls run in int16."""
    before = dict(vars(in_use))
    in_use.kernels, in_use.integers = kernels, kernels and integers
    in_use.threads = torch.get_num_threads()  # Compiled code cannot call this itself.
    try:
        yield
    finally:
        vars(in_use).update(before)


def accepts(x: Tensor) -> bool:
    return in_use.kernels and x.is_cpu and x.dtype in _DTYPES and x.numel() > 0


def activation(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a slightly oversized tensor, for an activation that is kept while much else is allocated.

    glibc cannot put an aligned block into a hole of exactly its size, so without the spare elements no tensor
    of the same shape could reuse the memory.
    """
    return torch.empty(math.prod(shape) + _SPARE, dtype=dtype, device="cpu").resize_(shape)


def prefer_huge_pages(x: Tensor) -> None:
    """Ask Linux for huge pages under a new tensor, since the CPU's prefetching stops at a page's end."""
    start = x.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(x.nbytes), mmap.MADV_HUGEPAGE)


def as_rows(x: Tensor, width: int) -> Tensor:
    """Reshape to a matrix of `width` columns with unit stride. A slice of a wider matrix needs no copy."""
    x = x.reshape(-1, width)
    return x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)


def fields(x: Tensor) -> tuple[int, ...]:
    """Return the values of the `Matrix` struct that describes a tensor."""
    assert x.is_cpu and x.ndim == 2 and x.dtype in _DTYPES, "the kernels take CPU matrices in fp32 or bf16"
    return x.data_ptr(), *x.shape, *x.stride(), x.dtype == torch.bfloat16


def call(name: str, *arguments: Tensor | _ForC | int | float | None) -> int:
    """Call a C++ kernel by name, and return its number if it gives one.

    A float tensor is passed as a `Matrix`, an integer tensor as a plain array, and None as a null matrix.
    """
    function = getattr(build.library(), name)
    function.restype = ctypes.c_int64
    return function(torch.get_num_threads(), *map(_converted, arguments))


def _converted(argument: Tensor | _ForC | int | float | None) -> object:
    if isinstance(argument, Tensor):
        if argument.is_floating_point():
            return Matrix(*fields(argument))
        assert argument.is_cpu and argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if isinstance(argument, ctypes.Structure):
        return ctypes.byref(argument)
    return _MISSING if argument is None else argument


def register(name: str, function: Any, shapes: Any) -> None:
    """Register a custom torch operator. `shapes` takes the same arguments and returns empty results."""
    # torch.library.custom_op would import the compiler, a second's work, also in runs that never compile.
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, shapes)
