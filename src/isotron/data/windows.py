"""Cuts tokens into sequences, holds some out, reshuffles the rest each epoch, and apportions a blend.

A window is a sequence's place in its source: window i holds the tokens from i * length to (i + 1) * length.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from isotron.config.sources import DataConfig
from isotron.data.chat.packing import Packed
from isotron.data.groups import Groups
from isotron.data.tokens import Sequences, Tokens, scrambled
from isotron.seeds import derive_seed
from isotron.shards import even_part

_ROUNDS = 6
_BLOCK = 2048
AUTO_SHARE, AUTO_MOST_TOKENS = 0.05, 1_000_000
_MOST_RANGES = 16
_FEWEST_IN_A_RANGE = 4

ReadPosition = dict[str, Any]
"""This is a source's read position, as JSON. `taken` counts the sequences read so far."""


def shuffled(index: int, size: int, seed: int) -> int:
    """Return element `index` of a seeded permutation of range(size)."""
    return _shuffled_block(index // _BLOCK, size, seed)[index % _BLOCK]


@lru_cache(256)
def _shuffled_block(block: int, size: int, seed: int) -> list[int]:
    """Return one block of the permutation.

    A Feistel network permutes up to the next power of 4, and is applied again to values outside `size`.
    """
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
    """Return how many of the first `samples` sequences come from each source.

    The sources are halved recursively, and each half gets its share, rounded. So a count never falls as
    `samples` rises, and is within log2(sources) of its exact share.
    """
    if len(weights) == 1:
        return [samples]
    middle, total = len(weights) // 2, sum(weights)
    left = (2 * samples * sum(weights[:middle]) + total) // (2 * total)
    return blend_counts(weights[:middle], left) + blend_counts(weights[middle:], samples - left)


def window_count(tokens: int, length: int) -> int:
    """Count the sequences. They overlap by one token, so every token but the first is a target once."""
    return max(0, (tokens - 1) // length)


def held_out(windows: int, length: int, config: DataConfig) -> list[range]:
    """Choose the validation windows. They form contiguous ranges, since neighbours share documents."""
    if config.val_fraction == "auto":
        wanted = min(round(windows * AUTO_SHARE), AUTO_MOST_TOKENS // length)
    else:
        wanted = round(windows * config.val_fraction)
    held = min(max(1, wanted), windows - 1)
    trained = windows - held
    count = 1
    if config.val_from == "spread":
        count = max(1, min(_MOST_RANGES, held // _FEWEST_IN_A_RANGE, trained))
    stretches, end = [], 0
    for index in range(count):
        start = end + len(even_part(trained, count, index))
        end = start + len(even_part(held, count, index))
        stretches.append(range(start, end))
    return stretches


class Spliced:
    """Some windows of a source's tokens, joined so that they can be cut into sequences of another length."""

    def __init__(self, tokens: Tokens, windows: list[range], length: int) -> None:
        self.tokens, self._spans = tokens, [range(w.start * length, w.stop * length) for w in windows if w]
        self._spans[-1] = range(self._spans[-1].start, min(tokens.count, self._spans[-1].stop + 1))
        self._offsets = [0, *accumulate(map(len, self._spans))]
        self.count = self._offsets[-1]

    def fill(self, rows: Sequences, row: int, start: int) -> None:
        """Fill a row as `Tokens.fill` does. A seam starts a document, whose first token has no loss."""
        end = start + rows.ids.shape[1]
        for span, offset in zip(self._spans, self._offsets, strict=False):
            if (low := max(start, offset)) < (high := min(end, offset + len(span))):
                part = np.s_[:, low - start : high - start]
                starts = None if rows.starts is None else rows.starts[part]
                self.tokens.fill(
                    Sequences(rows.ids[part], rows.loss_mask[part], starts), row, span[low - offset]
                )
                if low > start:
                    rows.loss_mask[row, low - start] = False
                if low > start and starts is not None:
                    starts[row, 0] = True
        rows.loss_mask[row, self.count - start :] = False


@dataclass(frozen=True)
class HeldOut:
    """A fixed set of one source's sequences, for evaluation."""

    name: str
    tokens: Tokens | Spliced | Packed | Groups
    windows: list[range]

    @classmethod
    def whole(cls, name: str, tokens: Tokens | Spliced, length: int) -> "HeldOut":
        """Hold out all of these tokens, with a padded last sequence."""
        return cls(name, tokens, [range(-(-(tokens.count - 1) // length))])

    @property
    def examples(self) -> Packed | Groups | None:
        return self.tokens if isinstance(self.tokens, Packed | Groups) else None

    def starts(self, length: int, most: int | str) -> list[int]:
        """Return the token offsets of the sequences to score: all, or up to `most`, evenly spaced."""
        before = [0, *accumulate(map(len, self.windows))]
        count = min(most, before[-1]) if isinstance(most, int) else before[-1]
        starts = []
        for index in range(count):
            at = index * before[-1] // count
            stretch = bisect_right(before, at) - 1
            starts.append(self.windows[stretch][at - before[stretch]] * length)
        return starts


class Epochs:
    """One source's training sequences, repeated without end and reshuffled each epoch."""

    def __init__(
        self, tokens: Tokens | Spliced | Packed | Groups, length: int, held: list[range], seed: int
    ) -> None:
        self.tokens, self.length, self.seed = tokens, length, seed
        self._held_before = [0, *accumulate(map(len, held))]
        self._gaps_at = [
            stretch.start - before for stretch, before in zip(held, self._held_before, strict=False)
        ]
        """For each held-out range, this counts the training windows before it."""
        total = window_count(tokens.count, length)
        bounds = [0, *(end for stretch in held for end in (stretch.start, stretch.stop)), total]
        self.windows = list(map(range, bounds[::2], bounds[1::2]))
        self.size = total - self._held_before[-1]

    def take(self, state: ReadPosition, count: int, rows: Sequences | None, first_row: int) -> ReadPosition:
        """Write the next `count` sequences into `rows`, or skip them if it is None. Return the new state."""
        taken = state.get("taken", 0)
        if rows is not None:
            for offset, window in enumerate(self.order(taken, taken + count)):
                self.tokens.fill(rows, first_row + offset, window * self.length)
        return {"taken": taken + count}

    def order(self, start: int, end: int) -> Iterator[int]:
        """Yield the window index of each training sequence from number `start` up to number `end`."""
        seeds = {}
        for taken in range(start, end):
            epoch, position = divmod(taken, self.size)
            if epoch not in seeds:
                seeds[epoch] = derive_seed(self.seed, "epoch", epoch)
            index = shuffled(position, self.size, seeds[epoch])
            yield index + self._held_before[bisect_right(self._gaps_at, index)]
