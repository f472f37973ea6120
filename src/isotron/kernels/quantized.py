"""Frozen weights in NF4 or int8, with bitsandbytes' values, and the matmuls that expand them as they go.

NF4 cuts a flattened matrix into blocks of 64. Each block has its largest magnitude as its scale, and each
weight is the nearest of 16 quantiles of a normal distribution. int8 has one scale for each row. An expanded
matrix lives only for one matmul, and is expanded again for the backward pass.
"""

import math
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.kernels import matmul, native, ops
from isotron.shards import Region, whole_region, within

NF4_BLOCK = 64
# From Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs", appendix E.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
_AT_ONCE = 2**18  # So many weights stay in a CPU's cache between the passes over them.
_buffers = threading.local()


@dataclass
class QuantizedWeight:
    """A rank's region of a frozen matrix, or of a stack of experts' matrices."""

    codes: Tensor
    """These are int8, or for NF4 uint8 with two codes in each byte, the first in the high half."""
    scales: Tensor
    """Each scales an equal number of consecutive weights. They are fp32."""
    shape: tuple[int, ...]

    @classmethod
    def of(cls, whole: Tensor, kind: str, region: Region | None = None) -> "QuantizedWeight":
        """Quantise a whole matrix and keep a region, whose values then do not depend on how it is sharded."""
        part = within(region or whole_region(whole.shape), whole_region(whole.shape))
        shape = tuple(whole[part].shape)
        if kind == "int8":
            codes, scales = _int8(whole.flatten(0, -2))
            scales = scales.view(whole.shape[:-1])[part[:-1]]
            return cls(codes.view(whole.shape)[part].flatten().clone(), scales.flatten().clone(), shape)
        # Where a region's rows cut through blocks, each piece of a block gets a copy of its scale.
        group = math.gcd(NF4_BLOCK, whole.shape[-1], shape[-1], part[-1].start)
        each = [_nf4(matrix.flatten(), group) for matrix in whole.view(-1, *whole.shape[-2:])]
        codes, scales = (torch.stack(one).view(*whole.shape[:-1], -1) for one in zip(*each, strict=True))
        scales = scales[(*part[:-1], slice(part[-1].start // group, part[-1].stop // group))]
        codes = F.pad(codes[part].flatten(), (0, math.prod(shape) % 2))
        return cls(codes[::2] * 16 + codes[1::2], scales.flatten().clone(), shape)

    def expanded(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return _expand(self.codes, self.scales, self.codes.new_empty(self.shape, dtype=dtype))

    def matmul(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """Apply the matrix as a linear layer does. For experts, `ends` says where each one's rows end."""
        y = _Matmul.apply(x.reshape(-1, x.shape[-1]), self.codes, self.scales, list(self.shape), ends)
        return y.view(*x.shape[:-1], self.shape[-2])


def bytes_a_weight(kind: str) -> float:
    return 1 / 2 + 4 / NF4_BLOCK if kind == "nf4" else 1.0


def _int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    codes, peaks = torch.empty_like(rows, dtype=torch.int8), rows.new_empty(len(rows), 1)
    size = _piece(rows) // rows.shape[1] + 1
    for values, code, peak in zip(rows.split(size), codes.split(size), peaks.split(size), strict=True):
        torch.amax(values.abs(), 1, keepdim=True, out=peak)
        code.copy_((values * (127 / peak.clamp(min=1e-30))).round_())
    return codes, peaks / 127


def _nf4(flat: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Return a code for each weight, and a scale for each `group` of them."""
    padding = -len(flat) % NF4_BLOCK
    blocks = (F.pad(flat, (0, padding)) if padding else flat).view(-1, NF4_BLOCK)
    codes, peaks = torch.empty_like(blocks, dtype=torch.uint8), flat.new_empty(len(blocks), 1)
    levels, size = torch.tensor(_NF4, device=flat.device), _piece(flat) // NF4_BLOCK
    midpoints = (levels[:-1] + levels[1:]) / 2
    for values, code, peak in zip(blocks.split(size), codes.split(size), peaks.split(size), strict=True):
        torch.amax(values.abs(), 1, keepdim=True, out=peak)
        code.copy_(torch.bucketize(values * (1 / peak.clamp(min=1e-38)), midpoints, out_int32=True))
    return codes.flatten()[: len(flat)], peaks.expand(-1, NF4_BLOCK // group).flatten()[: len(flat) // group]


def _piece(like: Tensor) -> int:
    return _AT_ONCE if like.is_cpu else 64 * _AT_ONCE


@cache
def _pairs(device: torch.device) -> Tensor:
    """Return the two NF4 values that each byte stands for."""
    levels = torch.tensor(_NF4, device=device)
    return torch.cartesian_prod(levels, levels)


def _expand(codes: Tensor, scales: Tensor, matrix: Tensor) -> Tensor:
    out, is_nf4 = matrix.view(len(scales), -1), codes.dtype == torch.uint8
    if native.accepts(out):
        native.call("dequantize", codes, scales[:, None], _pairs(codes.device) if is_nf4 else None, out)
    else:
        values = F.embedding(codes.int(), _pairs(codes.device)).flatten()[: out.numel()] if is_nf4 else codes
        torch.mul(values.view_as(out), scales[:, None], out=out)
    return matrix


def _scratch(like: Tensor, shape: list[int]) -> Tensor:
    """Return room for an expanded matrix. A CPU reuses one buffer, since activations would fill its gaps."""
    if not like.is_cpu:
        return like.new_empty(shape)
    size = math.prod(shape) * like.itemsize
    if len(getattr(_buffers, "bytes", ())) < size:
        with torch.inference_mode(False):
            _buffers.bytes = torch.empty(size, dtype=torch.uint8)
    return _buffers.bytes[:size].view(like.dtype).view(shape)


def _matmul(
    x: Tensor, codes: Tensor, scales: Tensor, shape: list[int], ends: Tensor | None, backward: bool
) -> Tensor:
    weight = _expand(codes, scales, _scratch(x, shape))
    if ends is not None:
        with torch.no_grad():
            return ops.grouped_linear(x.contiguous(), weight.mT.contiguous() if backward else weight, ends)
    if backward:
        return matmul.multiply(x, weight)
    return matmul.multiply(
        x, weight.T, native.activation((len(x), len(weight)), x.dtype) if x.is_cpu else None
    )


def _room(
    x: Tensor, codes: Tensor, scales: Tensor, shape: list[int], ends: Tensor | None, backward: bool
) -> Tensor:
    return x.new_empty(len(x), shape[-1 if backward else -2])


# As one operator, so that the compiler cannot keep the expanded matrix for the backward pass.
native.register("isotron::quantized_matmul", _matmul, _room)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, shape: list[int], ends: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(codes, scales, ends)
        ctx.shape = shape
        return torch.ops.isotron.quantized_matmul(x, codes, scales, shape, ends, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales, ends = ctx.saved_tensors
        return torch.ops.isotron.quantized_matmul(grad, codes, scales, ctx.shape, ends, True), *[None] * 4
