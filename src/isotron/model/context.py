"""What a block needs to know about one batch: its positions, and which keys each query may see."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron import hardware
from isotron.config import Architecture
from isotron.model.flex import flex_obstacle, flex_within_documents
from isotron.model.kv_cache import Cache
from isotron.model.rotary import rotary_angles
from isotron.model.split import Split


@dataclass(frozen=True)
class Context:
    dtype: torch.dtype
    """Of matmuls."""
    split: Split
    rotary: tuple[Tensor, Tensor] | None
    first_keys: Tensor | None = None
    """(batch, length): the earliest key that each token sees, if a document or a window bounds it."""
    flex: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """Attention within those bounds, where a kernel for that exists."""
    mask: Tensor | None = None
    """(batch, 1, length, keys), with a cache. None where the plain causal rule holds."""


def layer_contexts(
    arch: Architecture,
    dtype: torch.dtype,
    split: Split,
    ids: Tensor,
    positions: Tensor | None,
    cache: Cache | None,
) -> list[Context]:
    """Return one for each layer. Of `ids`, only the shape counts. They follow what the cache holds."""
    start, length = cache.length if cache else 0, ids.shape[1]
    static = hardware.backend(ids.device).static_shapes
    columns = torch.arange(start, start + length, device=ids.device)[None]
    rotary = rotary_angles(columns if positions is None else positions, arch) if arch.parts.rotary else None

    def bounds(window: int) -> tuple:
        first_keys = None if positions is None else columns - positions
        if 0 < window < (cache.capacity if cache and static else start + length):
            nearest = (columns - window + 1).clamp(min=0).expand(ids.shape)
            first_keys = nearest.contiguous() if first_keys is None else first_keys.maximum(nearest)
        if cache is None:
            fast = first_keys is not None and not flex_obstacle(arch, ids.device)
            return first_keys, flex_within_documents(first_keys) if fast and first_keys is not None else None
        if first_keys is None and (start == 0 or length == 1) and not static:
            return ()
        keys = torch.arange(cache.capacity if static else start + length, device=ids.device)
        mask = keys <= columns[:, None, :, None]
        return None, None, mask if first_keys is None else mask & (keys >= first_keys[:, None, :, None])

    layers = range(arch.num_hidden_layers)
    by_window = {window: bounds(window) for window in set(map(arch.window, layers))}
    return [
        Context(dtype, split, rotary if arch.has_rope(i) else None, *by_window[arch.window(i)])
        for i in layers
    ]
