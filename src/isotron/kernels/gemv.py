"""GEMVs: a few rows times a large matrix, as in generation. Their time is that of reading the matrix."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

Gemv = Callable[[Tensor], Tensor]
"""A function that multiplies a tensor of (..., inputs) by a fixed weight matrix, without gradients."""

_FEW_ROWS, _LARGE = 32, 2**16


def sliced(weight: Tensor, bias: Tensor | None = None) -> Gemv:
    """Return a GEMV that, on a CPU, multiplies by the matrix as a batch of slices, one for each thread.

    The matrix is then read once, at full memory bandwidth. BLAS would copy it, or read it with one thread.
    """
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
    """Return a GEMV that reads an fp16 copy of weights that fit in 16 bits, and still multiplies in fp32.

    The copy is made at the first call, and does not follow later changes.
    """

    @cache
    def chosen() -> Gemv:
        usable = _is_large_on_a_cpu(weight) and torch.backends.quantized.engine in ("x86", "fbgemm")
        if not (usable and hasattr(torch.ops.quantized, "linear_prepack_fp16") and _fits_fp16(weight)):
            return sliced(weight, bias)
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        # The operator's Python wrapper would search its arguments for fake objects at every call.
        operator = torch.ops.quantized.linear_dynamic_fp16
        multiply = getattr(operator, "_op", operator)
        return lambda x: multiply(x, packed)

    return lambda x: chosen()(x)


def prepacked(weight: Tensor, bias: Tensor | None, rows: int) -> Gemv:
    """Return a CPU's GEMV on a copy of the weights in oneDNN's layout, which a matmul would make anew."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def _is_large_on_a_cpu(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LARGE


def _fits_fp16(weight: Tensor) -> bool:
    """Say whether fp16 holds the weights. bf16 weights lose only tiny bits, which fp32 sums lose anyway."""
    return all((part - part.half()).abs().max() <= 2**-22 * part.abs().max() for part in weight.split(1024))
