"""The causal depthwise convolution within documents, as a CPU kernel and in plain torch operators.

x: (batch, length, channels); weight: (channels, taps); positions: (batch or 1, length). See `convolution.cc`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.kernels.native import activation, as_rows, call

_ROWS_IN_A_SUM = 64


def by_shifts(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    """Add up shifted copies of x, which a compiler fuses into one pass. The result is fp32."""
    taps, length = weight.float().unbind(1), x.shape[1]
    mixed = x * taps[-1] if bias is None else torch.addcmul(bias.float(), x, taps[-1])
    for back in range(1, len(taps)):
        earlier = torch.where(positions[..., None] >= back, F.pad(x, (0, 0, back, 0))[:, :length], 0)
        mixed = mixed.addcmul(earlier, taps[-1 - back])
    return mixed


def by_kernel(x: Tensor, weight: Tensor, positions: Tensor, with_silu: bool) -> Tensor:
    """Convolve in one pass, which may apply SiLU too. Only x is kept for the backward pass."""
    reach = positions.minimum(torch.arange(x.shape[1], device=x.device)).expand(x.shape[:2]).contiguous()
    return _Convolution.apply(x, weight.T.contiguous(), reach, int(with_silu))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, reach: Tensor, with_silu: int) -> Tensor:
        assert taps.shape[1] == x.shape[2] and taps.dtype == torch.float32 and reach.dtype == torch.int64
        rows, out = as_rows(x, x.shape[2]), activation(x.shape, x.dtype)
        call("convolve", rows, taps, reach, out.view(rows.shape), with_silu)
        ctx.save_for_backward(rows, taps, reach)
        ctx.with_silu = with_silu
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, taps, reach = ctx.saved_tensors
        grad_x = rows.new_empty(rows.shape)
        sums = taps.new_zeros(-(-len(rows) // _ROWS_IN_A_SUM), taps.numel())
        call(
            "convolve_backward", as_rows(grad, rows.shape[1]), rows, taps, reach, grad_x, sums, ctx.with_silu
        )
        return grad_x.view(grad.shape), sums.sum(0).view(taps.shape), None, None
