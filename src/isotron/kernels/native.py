"""Whether the CPU kernels are in use, how a tensor reaches them, and how one becomes a torch operator."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from isotron.kernels import build

in_use = SimpleNamespace(kernels=False, integers=False, threads=1)
"""Settings of the process, like torch's own for TF32."""

_DTYPES = (torch.float32, torch.bfloat16)
MATRIX_FIELDS = 6
Matrix = ctypes.c_int64 * MATRIX_FIELDS
"""As in `vectors.h`."""
_MISSING = Matrix()
_SPARE = 256


@contextmanager
def using(kernels: bool, integers: bool = False) -> Iterator[None]:
    """With `integers`, large fp32 matmuls are taken in 16-bit integers."""
    before = dict(vars(in_use))
    in_use.kernels, in_use.integers = kernels, kernels and integers
    in_use.threads = torch.get_num_threads()  # A compiled block cannot ask for them.
    try:
        yield
    finally:
        vars(in_use).update(before)


def accepts(x: Tensor) -> bool:
    return in_use.kernels and x.is_cpu and x.dtype in _DTYPES and x.numel() > 0


def activation(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Room with a little to spare, for what is kept while much else is allocated.

    glibc cannot put an aligned block into a hole of just its size, so no tensor like it could take its place.
    """
    return torch.empty(math.prod(shape) + _SPARE, dtype=dtype, device="cpu").resize_(shape)


def as_rows(x: Tensor, width: int) -> Tensor:
    """Two dimensions, with adjacent columns. A slice of a wider matrix needs no copy."""
    x = x.reshape(-1, width)
    return x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)


def fields(x: Tensor) -> tuple[int, ...]:
    assert x.is_cpu and x.ndim == 2 and x.dtype in _DTYPES, "the kernels take CPU matrices in fp32 or bf16"
    return x.data_ptr(), *x.shape, *x.stride(), x.dtype == torch.bfloat16


def call(name: str, *arguments: Tensor | ctypes.Array | int | float | None) -> None:
    """A float tensor goes as a matrix, and one of int64 as a plain array. None is a missing matrix."""
    getattr(build.library(), name)(torch.get_num_threads(), *map(_converted, arguments))


def _converted(argument: Tensor | ctypes.Array | int | float | None) -> object:
    if isinstance(argument, Tensor):
        if argument.dtype != torch.int64:
            return Matrix(*fields(argument))
        assert argument.is_cpu and argument.is_contiguous()
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return _MISSING if argument is None else argument


def register(name: str, function: Any, shapes: Any) -> None:
    """`shapes` takes the same arguments, and returns empty results."""
    # torch.library.custom_op would import the compiler, a second's work, also in runs that never compile.
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(name, "default", function)
    torch.library.register_fake(name, shapes)
