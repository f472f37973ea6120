"""GEMVs: a few rows times a large matrix, as in generation. Their time is that of reading the matrix."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

Gemv = Callable[[Tensor], Tensor]
"""It multiplies a tensor of (..., inputs) by its matrix, without gradients."""

_FEW_ROWS, _LARGE = 32, 2**16


def sliced(weight: Tensor, bias: Tensor | None = None) -> Gemv:
    """A CPU's BLAS would copy the matrix, or read it with one thread. As a batch of slices, one for each
    thread, it is read once and at the full rate of the memory."""
    if not _is_large_on_a_cpu(weight):
        return partial(F.linear, weight=weight, bias=bias)
    (outputs, inputs), threads = weight.shape, torch.get_num_threads()
    even = outputs - outputs % threads
    slices = weight[:even].view(threads, even // threads, inputs)

    def matmul(x: Tensor) -> Tensor:
        if (rows := x.numel() // inputs) > _FEW_ROWS:
            return F.linear(x, weight, bias)
        result = torch.bmm(slices, x.reshape(rows, inputs).T.expand(threads, inputs, rows))
        result = (result if rows == 1 else result.view(even, rows).T.contiguous()).view(*x.shape[:-1], even)
        if even < outputs:
            result = torch.cat([result, x @ weight[even:].T], -1)
        return result if bias is None else result.add_(bias)

    return matmul


def halved(weight: Tensor, bias: Tensor | None = None) -> Gemv:
    """Weights that were published in 16 bits are read from a 16-bit copy, and still multiplied in fp32.

    The copy is made at the first call, and does not follow later changes.
    """

    @cache
    def chosen() -> Gemv:
        usable = _is_large_on_a_cpu(weight) and torch.backends.quantized.engine in ("x86", "fbgemm")
        if not (usable and hasattr(torch.ops.quantized, "linear_prepack_fp16") and _fits_fp16(weight)):
            return sliced(weight, bias)
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        multiply = torch.ops.quantized.linear_dynamic_fp16
        return lambda x: multiply(x, packed)

    return lambda x: chosen()(x)


def _is_large_on_a_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LARGE


def _fits_fp16(weight: Tensor) -> bool:
    """bf16 does, but for the last bits of its tiniest numbers, which fp32 sums lose anyway."""
    return all((part - part.half()).abs().max() <= 2**-22 * part.abs().max() for part in weight.split(1024))
