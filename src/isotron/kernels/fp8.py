"""A linear layer whose three training matmuls are in FP8, with one scale for each tensor.

The input and the weight are e4m3. The output's gradient, which has a wider range, is e5m2.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Formats = tuple[torch.dtype, torch.dtype]
"""A device's e4m3 and e5m2 dtypes."""
SHORTEST_SIDE = 128  # Below it, the casts cost more than the matmul saves.
MULTIPLE = 16  # The kernel needs the inner and the output dimension to be multiples of this.


def accepts(shape: Sequence[int]) -> bool:
    return all(side >= SHORTEST_SIDE and side % MULTIPLE == 0 for side in shape)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, formats: Formats) -> Tensor:
    rows = x.flatten(0, -2)
    count = len(rows)
    if padding := -count % MULTIPLE:  # The tokens are the inner dimension of the weight's gradient.
        rows = F.pad(rows, (0, 0, 0, padding))
    y = _Linear.apply(rows, weight, formats)
    y = (y[:count] if padding else y).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias


def _quantise(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scale `x` so that its largest value fills the format's range. Return it cast, and the inverse scale."""
    largest = torch.finfo(dtype).max
    # In fp64, the compiled division rounds as the eager one does.
    scale = (largest / x.abs().amax().double().clamp(min=1e-12)).float()
    return (x.float() * scale).clamp(-largest, largest).to(dtype), scale.reciprocal()


def _matmul(left: Tensor, right: Tensor, scales: Sequence[Tensor], dtype: torch.dtype, fast: bool) -> Tensor:
    """Multiply in FP8, with a row-major left and a column-major right. `fast` accumulates with fewer bits."""
    return torch._scaled_mm(
        left.contiguous(), right.T.contiguous().T, scales[0], scales[1], out_dtype=dtype, use_fast_accum=fast
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, formats: Formats) -> Tensor:
        (x8, x_scale), (weight8, weight_scale) = _quantise(x, formats[0]), _quantise(weight, formats[0])
        ctx.save_for_backward(x8 if weight.requires_grad else None, x_scale, weight8, weight_scale)
        ctx.grad_format = formats[1]
        return _matmul(x8, weight8.T, (x_scale, weight_scale), x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x8, x_scale, weight8, weight_scale = ctx.saved_tensors
        grad8, scale = _quantise(grad, ctx.grad_format)
        grad_x = _matmul(grad8, weight8, (scale, weight_scale), grad.dtype, fast=False)
        if x8 is None:
            return grad_x, None, None
        return grad_x, _matmul(grad8.T, x8, (scale, x_scale), grad.dtype, fast=False), None
