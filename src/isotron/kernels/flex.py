"""Attention inside documents and windows on a GPU, through FlexAttention, with a mask built by blocks."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.hardware import Backend, backend, missing_compiler

_BLOCK = 128
_SMALLEST_HEAD, LARGEST_HEAD = 16, 256


@cache
def obstacle(head_size: int, has_dropout: bool, device: torch.device) -> str | None:
    """Say why FlexAttention cannot serve such attention on this machine, if it cannot."""
    return unsuited(head_size, has_dropout, backend(device)) or missing_compiler(device)


def unsuited(head_size: int, has_dropout: bool, kind: Backend) -> str | None:
    """Say why FlexAttention cannot serve such attention on any device of this type, if it cannot."""
    if not kind.has_triton:
        return "FlexAttention needs Triton"
    if has_dropout:
        return "FlexAttention has no dropout"
    if head_size < _SMALLEST_HEAD:
        return f"FlexAttention needs a head size of {_SMALLEST_HEAD} or more"
    if head_size > LARGEST_HEAD:
        return f"FlexAttention has no tuned kernel for a head size above {LARGEST_HEAD}"
    return None


def within_bounds(first_keys: Tensor, gaps: Tensor | None = None) -> Callable[..., Tensor]:
    """Build the block mask for the bounds of `ops.Visibility`, and return a function that attends with it.

    The function takes q, k and v as (batch, length, heads, size), and then any soft cap and sinks.
    """
    from torch.nn.attention.flex_attention import BlockMask

    length = first_keys.shape[1]
    padded = F.pad(first_keys, (0, -length % _BLOCK), value=length - 1)
    blocks = torch.arange(padded.shape[1] // _BLOCK, device=first_keys.device)
    low, high = blocks * _BLOCK, (blocks + 1) * _BLOCK

    def extremes(bounds: Tensor) -> tuple[Tensor, Tensor]:
        return bounds.unflatten(1, (-1, _BLOCK)).aminmax(dim=2, keepdim=True)

    # These are (batch, query block, key block).
    earliest, latest = extremes(padded)
    touched = (blocks <= blocks[:, None]) & (high > earliest)
    whole = (blocks < blocks[:, None]) & (low >= latest)

    def in_bounds(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key >= padded[row, query])

    def outside_gaps(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return in_bounds(row, head, query, key) & ((key < starts[row, query]) | (key >= ends[row, query]))

    if gaps is not None:
        starts, ends = (F.pad(side, (0, -length % _BLOCK)).contiguous() for side in gaps.unbind(2))
        touched = touched & ((low < extremes(starts)[1]) | (high > extremes(ends)[0]))
        first_skipped = extremes(starts.masked_fill(starts == ends, length))[0]
        whole = whole & ((high <= first_skipped) | (low >= extremes(ends)[1]))

    mask = BlockMask.from_kv_blocks(
        *_listed(touched & ~whole),
        *_listed(whole),
        BLOCK_SIZE=_BLOCK,
        mask_mod=in_bounds if gaps is None else outside_gaps,
        seq_lengths=(length, length),
    )
    return partial(_attend, mask)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return each query block's count of chosen key blocks, and the key block indices with those first."""
    flags = chosen[:, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _kernels() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)  # Uncompiled, it would hold every score.


def _attend(
    mask: Any, q: Tensor, k: Tensor, v: Tensor, soft_cap: float = 0.0, sinks: Tensor | None = None
) -> Tensor:
    module = torch.nn.attention.flex_attention
    attend: Any = module.flex_attention if torch.compiler.is_compiling() else _kernels()
    options: dict[str, Any] = {"block_mask": mask, "enable_gqa": True}
    if soft_cap:
        options["score_mod"] = lambda score, row, head, query, key: (score / soft_cap).tanh() * soft_cap
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if sinks is None:
        return attend(q, k, v, **options).transpose(1, 2)
    mixed, extras = attend(q, k, v, return_aux=module.AuxRequest(lse=True), **options)
    return (mixed * (extras.lse - sinks[:, None]).sigmoid()[..., None]).to(q.dtype).transpose(1, 2)
