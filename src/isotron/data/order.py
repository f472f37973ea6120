"""The order of samples, as arithmetic: any position is found directly, and no table grows with the run."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from isotron.data.tokens import scrambled

_ROUNDS = 6
_BLOCK = 2048


def shuffled(index: int, size: int, seed: int) -> int:
    """Where a seeded permutation of range(size) sends `index`."""
    return _shuffled_block(index // _BLOCK, size, seed)[index % _BLOCK]


@lru_cache(256)
def _shuffled_block(block: int, size: int, seed: int) -> list[int]:
    """A Feistel network permutes the next power of 4, and is applied again to what falls outside `size`."""
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = scrambled(np.arange(_ROUNDS, dtype=np.uint64) + np.uint64(seed))
    values = np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK), dtype=np.uint64)
    outside = np.ones(len(values), bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for key in keys:
            left, right = right, left ^ (scrambled(right ^ key) & mask)
        values[outside] = (left << half) | right
        outside = values >= size
    return values.tolist()


def blend_counts(weights: Sequence[int], samples: int) -> list[int]:
    """How many of the first `samples` come from each source.

    The sources are halved again and again, and each half gets its share, rounded. So a count never falls
    as `samples` rises, and is within log2(sources) of its exact share.
    """
    if len(weights) == 1:
        return [samples]
    middle, total = len(weights) // 2, sum(weights)
    left = (2 * samples * sum(weights[:middle]) + total) // (2 * total)
    return blend_counts(weights[:middle], left) + blend_counts(weights[middle:], samples - left)
