"""Weight matrices that are rounded to integers once, for a CPU's matmuls in generation. See `packed.h`."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from isotron.kernels import native
from isotron.kernels.native import as_rows, call

SMALLEST = 2**12
"""A matrix with fewer weights stays in fp32, in which it costs next to nothing."""


class PackedFields(ctypes.Structure):
    """The C struct that describes a packed matrix."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("data", "bias")),
        *((name, ctypes.c_int64) for name in ("outputs", "inputs", "is_int8")),
    )


class Packed:
    """A linear layer's weight in 16 or 8 bits, with its bias. It does not follow later changes to them."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, is_int8: bool = False) -> None:
        assert weight.stride()[1] == 1 or (weight.stride(0) == 1 and not is_int8)
        assert weight.dtype == torch.float32
        self.bias = None if bias is None else bias.detach().float().clone()
        self.fields = PackedFields(
            None, None if self.bias is None else self.bias.data_ptr(), *weight.shape, is_int8
        )
        self.words = torch.empty(call("packed_words", self.fields), dtype=torch.int32, device="cpu")
        self.fields.data = self.words.data_ptr()
        native.prefer_huge_pages(self.words)
        call("pack", weight.detach(), self.fields)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It never changes, and its pointers cannot be copied.

    def __call__(self, x: Tensor) -> Tensor:
        """Multiply a tensor of (..., inputs) in fp32 by the matrix, without gradients."""
        assert x.dtype == torch.float32
        rows = as_rows(x, self.fields.inputs)
        out = x.new_empty(len(rows), self.fields.outputs)
        if len(rows):
            call("packed_matmul", rows, self.fields, out, 0)
        return out.view(*x.shape[:-1], self.fields.outputs)


class NormFields(ctypes.Structure):
    """The C struct that describes a norm. One without a weight is left out."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "bias")),
        ("is_centred", ctypes.c_int64),
        ("eps", ctypes.c_double),
    )


class BlockFields(ctypes.Structure):
    """The C struct that describes a transformer block to `decode.cc`."""

    _fields_ = (
        *((name, PackedFields) for name in ("qkv", "output", "up", "down")),
        *((name, NormFields) for name in ("before_attention", "after_attention", "before_mlp", "after_mlp")),
        *((name, NormFields) for name in ("of_queries", "of_keys")),
        *((name, ctypes.c_int64) for name in ("heads", "key_heads", "size", "activation")),
        *((name, ctypes.c_double) for name in ("score_scale", "multiplier")),
    )


class DecodeStep(NamedTuple):
    """What one block needs for one new token of each text."""

    block: BlockFields
    angles: tuple[Tensor, Tensor] | None
    """The rotary cosines and sines, each (texts or 1, 1, 1, pairs)."""
    first_keys: Tensor | None
    cached: list[Tensor]
    """The keys and the values, each (texts, capacity, KV heads, size). The new ones go to `length` - 1."""
    length: int


def decode(x: Tensor, steps: Sequence[DecodeStep]) -> Tensor:
    """Run the blocks one after another on x, (texts, 1, width), and return the residual stream after them."""
    assert x.dtype == torch.float32
    stream, texts = x.clone(memory_format=torch.contiguous_format), len(x)
    # `described` gets the fields of each `Step` in `decode.cc`. `kept` holds its tensors until the call ends.
    kept, described = [], list[int]()
    for block, angles, first_keys, (keys, values), length in steps:
        capacity = keys.shape[1]
        assert keys.shape == values.shape == (texts, capacity, block.key_heads, block.size)
        assert (
            keys.stride(1) == values.stride(1) == block.size and keys.dtype == x.dtype and length <= capacity
        )
        cos, sin = (angles[0].contiguous(), angles[1].contiguous()) if angles else (None, None)
        bounds = None if first_keys is None else first_keys.expand(texts, 1).contiguous()
        kept.append(tensors := (cos, sin, keys, values, bounds))
        described += [ctypes.addressof(block), *[0 if one is None else one.data_ptr() for one in tensors]]
        described += [*((0, 0) if cos is None else cos.shape[::3]), capacity, length]
    call("decode", stream[:, 0], (ctypes.c_int64 * len(described))(*described), len(steps))
    return stream
