"""What an H100 would refuse, or run far below its speed, and torch's meta kernels let pass.

The meta kernels check the rest as a step runs: shapes, devices, and the strides and scales that
`_grouped_mm` and `_scaled_mm` need.
"""

from collections.abc import Iterable, Iterator

import torch

from rehearsal.costs import MATMULS
from rehearsal.trace import Op

_HALVES = (torch.bfloat16, torch.float16)
_ALIGNMENT = 16  # Bytes, for tensor cores and for TMA.
_LARGEST_HEAD = 256
_NARROW = 128  # A matmul with so short a side, such as a router's, is bound by memory in any dtype.


def faults(ops: Iterable[Op]) -> list[str]:
    """Each distinct fault, with the operator and the line that called it."""
    return list(dict.fromkeys(f"{op.source}: {op.name} {fault}" for op in ops for fault in _faults(op)))


def _faults(op: Op) -> Iterator[str]:
    if op.kind == "host read":
        yield "makes the host wait for the device"
    elif op.kind == "matmul":
        yield from _matmul_faults(op)
    elif op.kind == "attention" and op.arguments:
        yield from _attention_faults(op)
    elif op.kind == "collective" and "reduce" in op.name:
        yield from (f"sums {x} in fewer than 32 bits" for x in op.operands if x.dtype in _HALVES)
    elif op.name.startswith("_fused_adam"):
        lists = (op.arguments[key] for key in ("self", "grads", "exp_avgs", "exp_avg_sqs"))
        for tensors in zip(*lists, strict=True):
            if len({(x.shape, x.strides, x.dtype) for x in tensors}) > 1:
                yield f"needs one dtype and layout for the weight {tensors[0]}, its gradient and its moments"


def _matmul_faults(op: Op) -> Iterator[str]:
    left, right = (op.arguments[key] for key in MATMULS[op.name])
    sides = [*left.shape[-2:], right.shape[-1]]
    if left.dtype.itemsize > 2 and left.dtype == right.dtype:
        if min(sides) > _NARROW:
            yield f"multiplies {left} by {right} in more than 16 bits"
        return
    if left.dtype != right.dtype and "scaled" not in op.name:
        yield f"multiplies {left} by {right}, whose dtypes differ"
    if left.dtype == right.dtype == torch.float8_e5m2:
        yield "multiplies two e5m2 matrices, which cuBLAS does not"
    if op.arguments.get("offs"):
        # A group may have any size, so no group but the first would start aligned along a contiguous side.
        is_inner = len(left.shape) == len(right.shape)
        del sides[is_inner]
        if 1 in ((left.strides[1], right.strides[0]) if is_inner else (left.strides[0],)):
            yield f"cuts {left} or {right} into groups along a contiguous side"
    if any(side * left.dtype.itemsize % _ALIGNMENT for side in sides):
        yield f"multiplies {left} by {right}, with a side that is not a multiple of {_ALIGNMENT} bytes"
    for matrix in filter(None, (left, right, op.arguments.get("out"))):
        shorter, longer = sorted(matrix.strides[-2:])
        starts = longer, matrix.offset, *matrix.strides[:-2]
        if shorter != 1 or any(start * matrix.dtype.itemsize % _ALIGNMENT for start in starts):
            yield f"has {matrix} with unaligned rows: strides {matrix.strides}, offset {matrix.offset}"


def _attention_faults(op: Op) -> Iterator[str]:
    heads = [op.arguments[key] for key in ("query", "key", "value")]
    if any(x.dtype not in _HALVES or x.dtype != heads[0].dtype for x in heads):
        yield f"needs one 16-bit dtype for a fused kernel, and has {', '.join(map(str, heads))}"
    for x in heads:
        if x.shape[-1] % 8 or x.shape[-1] > _LARGEST_HEAD or x.strides[-1] != 1:
            yield f"needs contiguous heads of a multiple of 8 up to {_LARGEST_HEAD}, and has {x}"
    if mask := op.arguments.get("attn_bias"):
        yield f"has the dense mask {mask}, so it skips no block"
