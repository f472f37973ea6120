"""The bytes and FLOPs of an eager operator, if it reads each input once and writes each output once."""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch._ops import OpOverload

from rehearsal.trace import Op, Operand

MATMULS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "addmm_": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "baddbmm_": ("batch1", "batch2"),
    "_grouped_mm": ("self", "mat2"),
    "_scaled_mm": ("self", "mat2"),
    "_scaled_mm_v2": ("self", "mat2"),
    "_scaled_grouped_mm": ("self", "mat2"),
}
"""The names of each one's left and right matrix."""

_NO_KERNEL = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "unsafe_split", "_reinterpret_tensor", "resize_storage_bytes_", "record_stream"),
    *("is_pinned", "is_same_size", "_has_compatible_shallow_copy_type"),
}
_SELF_IS_NOT_READ = {
    *("copy_", "fill_", "zero_", "normal_", "uniform_", "_foreach_copy_", "_foreach_zero_"),
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
}
_GATHERS = {"embedding": "weight", "gather": "self", "index": "self", "index_select": "self"}
_SCATTERS = {"scatter_", "scatter_add_", "index_add_", "index_copy_", "index_put_", "_index_put_impl_"}


def launches(operator: OpOverload, arguments: dict[str, Any], results: list[torch.Tensor]) -> Iterator[Op]:
    """The kernels of one call. `arguments` has its tensors and other values by their names in the schema."""
    name, schema = operator.overloadpacket.__name__, operator._schema
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _NO_KERNEL:
        return
    described = {key: describe(value) for key, value in arguments.items()}
    sizes = {key: _bytes(value) for key, value in arguments.items()}
    outs = {argument.name for argument in schema.arguments if argument.is_out}
    changed = {argument.name for argument in schema.arguments if argument.is_write}
    written = sum(sizes.get(key, 0) for key in changed) if changed else _bytes(results)
    reads = {key: size for key, size in sizes.items() if key not in outs}
    if name in _SELF_IS_NOT_READ or (name in MATMULS and arguments.get("beta") == 0):
        reads["self"] = 0
    elif name in _GATHERS:
        reads[_GATHERS[name]] = min(reads[_GATHERS[name]], written)
    elif name in _SCATTERS:
        reads["self"] = written = min(written, sum(reads.values()) - reads["self"])
    elif name.startswith("_fused_adam") and arguments.get("grad_scale") is None:
        written -= sizes["grads"]  # It stores the gradients only when it has unscaled them.
    elif name == "all_gather_copy_in":
        reads["all_gather_output"], written = 0, sizes["all_gather_inputs"]
    if not written:
        return
    moved = sum(reads.values()) + written
    if name in MATMULS:
        if _copies_addend(name, arguments, results[0]):
            yield Op(f"copy for {name}", "other", sizes["self"] + written)
        left, right = (described[key] for key in MATMULS[name])
        yield Op(name, "matmul", moved, _matmul_flops(left, right), described)
    elif name.startswith("_scaled_dot_product"):
        yield Op(name, "attention", moved, _attention_flops(name, described), described)
    else:
        yield Op(name, "other", moved, 0, described)


def describe(value: Any) -> Any:
    """An argument as a trace keeps it: a tensor's layout, a plain value, or None for any other object."""
    if isinstance(value, torch.Tensor):
        return Operand.of(value)
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    return value if isinstance(value, bool | int | float | torch.dtype) else None


def _bytes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    return Operand.of(value).bytes if isinstance(value, torch.Tensor) and not value.is_cpu else 0


def _copies_addend(name: str, arguments: dict[str, Any], result: torch.Tensor) -> bool:
    """cuBLAS accumulates into its output, so torch first copies the addend there, unless it is a bias."""
    if name not in ("addmm", "baddbmm") or arguments.get("beta") == 0:
        return False
    addend = arguments["self"]
    return addend.ndim > 1 and addend.untyped_storage() is not result.untyped_storage()


def _matmul_flops(left: Operand, right: Operand) -> int:
    """In a grouped matmul too, each element of the left matrix meets one row of a right matrix."""
    rows = left.shape[-2] if len(left.shape) > len(right.shape) else prod(left.shape[:-1])
    return 2 * rows * left.shape[-1] * right.shape[-1]


def _attention_flops(name: str, arguments: dict[str, Any]) -> int:
    """Two matmuls forward and five backward, where the scores are recomputed. A causal mask halves them."""
    query, key = arguments["query"], arguments["key"]
    matmul = 2 * prod(query.shape) * key.shape[-2]
    return (5 if name.endswith("backward") else 2) * matmul // (2 if arguments.get("is_causal") else 1)
