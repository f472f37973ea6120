"""The optional operations of an H100, computed on the CPU, with the argument checks of CUDA's kernels."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rehearsal.simulated_trace import record_operation, record_wait

aten = torch.ops.aten
_16_BITS = (torch.bfloat16, torch.float16)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def _matmul_to_dtype(
    matmul: Callable[..., Tensor], *args: Any, out: Tensor | None = None, **scalars: Any
) -> Tensor:
    """Compute a matmul with `out_dtype`, which accumulates 16-bit inputs in fp32."""
    *addend, left, right, out_dtype = args
    _require(left.dtype == right.dtype, f"The matrices have two dtypes, {left.dtype} and {right.dtype}.")
    widens = out_dtype == torch.float32 and left.dtype in _16_BITS
    _require(
        widens or out_dtype == left.dtype, "out_dtype must be the inputs' dtype, or fp32 for 16-bit inputs."
    )
    _require(all(x.dtype in (out_dtype, left.dtype) for x in addend), "The addend has a third dtype.")
    _require(out is None or out.dtype == out_dtype, "The dtype of out must be out_dtype.")
    result = matmul(*(x.float() for x in (*addend, left, right)), **scalars).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _scaled_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """Multiply fp8 matrices that have one scale each, or one for each row and each column."""
    _require(left.dtype in _FP8 and right.dtype in _FP8, "_scaled_mm takes fp8 matrices.")
    _require(
        torch.float8_e4m3fn in (left.dtype, right.dtype), "_scaled_mm cannot multiply two e5m2 matrices."
    )
    _require(left.stride(1) == 1 and right.stride(0) == 1, "_scaled_mm takes row-major times column-major.")
    _require(not any(size % 16 for size in right.shape), f"{tuple(right.shape)} must be multiples of 16.")
    _require(left_scale.dtype == right_scale.dtype == torch.float32, "The scales must be fp32.")
    by_row = (left_scale.shape, right_scale.shape) == ((len(left), 1), (1, right.shape[1]))
    _require(by_row or left_scale.numel() == right_scale.numel() == 1, "The scales have the wrong shapes.")
    result = (left.float() @ right.float()) * left_scale * right_scale
    return (result if bias is None else result + bias).to(out_dtype or left.dtype)


def _grouped_mm(left: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Use the CPU's kernel, which checks alignment as CUDA's does."""
    if left.dtype != torch.bfloat16:  # CUDA has one kernel only for bf16, and otherwise loops on the host.
        record_wait("host read", "aten._grouped_mm.default")
    return aten._grouped_mm.default(left, *args, **kwargs)


H100: dict[Any, Callable[..., Any]] = {
    **{
        getattr(packet, overload): partial(_matmul_to_dtype, packet.default)
        for packet in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
        for overload in ("dtype", "dtype_out")
    },
    aten._scaled_mm.default: _scaled_mm,
    aten._grouped_mm.default: _grouped_mm,
    **{op: op for op in (aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr)},
}
"""The kernel for each operator that an H100 has and a plain back end lacks. It takes CPU tensors."""


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    block_mask: Any,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel_options: dict[str, Any] | None = None,
    score_mod: Callable[..., Tensor] = lambda score, *place: score,
    return_aux: Any = None,
) -> Any:
    """Attend as FlexAttention's kernel does: to all of a full block, and by `mask_mod` in a partial one.

    query: (batch, heads, length, size). Unlike the others, this takes device tensors and is differentiable.
    """
    _require(min(query.shape[3], value.shape[3]) >= 16, "FlexAttention needs a head size of 16 or more.")
    _require(block_mask.shape[-2:] == (query.shape[2], key.shape[2]), "The block mask has other lengths.")
    record_operation("flex_attention", [query, key, value])
    sizes = *query.shape[:3], key.shape[2]
    rows, heads, queries, keys = (
        torch.arange(size, device=query.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes)
    )
    query_blocks, key_blocks = queries // block_mask.BLOCK_SIZE[0], keys // block_mask.BLOCK_SIZE[1]

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        used = torch.arange(indices.shape[3], device=query.device) < counts[..., None]
        by_key = (used[..., None] & (indices[..., None] == key_blocks)).any(3)
        return by_key.index_select(2, query_blocks.flatten())

    visible = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    visible = visible & block_mask.mask_mod(rows, heads, queries, keys)
    if block_mask.full_kv_num_blocks is not None:
        visible = visible | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.float() @ key.float().mT * (scale or query.shape[3] ** -0.5)
    scores = score_mod(scores, rows, heads, queries, keys).masked_fill(~visible, -torch.inf)
    mixed = (scores.softmax(3) @ value.float()).to(query.dtype)
    return (mixed, SimpleNamespace(lse=scores.logsumexp(3))) if return_aux else mixed
