"""Lays examples out in rows: packed whole, one to a row, or concatenated across rows."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from isotron.config.sources import DataConfig
from isotron.data.tokens import Sequences, Tokens, scrambled

Numbers = NDArray[np.int64]


def permutation(count: int, seed: int) -> Numbers:
    """Return a seeded permutation of range(count) that is the same under every version of numpy."""
    return np.argsort(scrambled(np.arange(count, dtype=np.uint64) + np.uint64(seed)), kind="stable")


def example_lengths(tokens: Tokens) -> Numbers:
    ends = [shard.ends() for shard in tokens.shards if shard.ends]
    return np.diff(ends[0], prepend=0) if ends else np.empty(0, np.int64)


class Packed:
    """Some of a source's examples, read like one array of tokens with a row at each multiple of `length`."""

    def __init__(self, tokens: Tokens, chosen: Numbers, length: int, config: DataConfig) -> None:
        """`chosen` holds the examples' indices, already shuffled."""
        (shard,) = tokens.shards
        assert shard.loss_mask
        self._ids, self._answers = shard.ids, shard.loss_mask
        self._filler = tokens.separator or 0
        self._on_all = config.loss_on == "all"
        self._joined = config.packing == "concatenate"
        self._apart = config.mask_documents or not self._joined
        every = example_lengths(tokens)
        starts, whole = (np.cumsum(every) - every)[chosen], every[chosen]
        self._examples = np.stack([starts, starts + whole], 1)
        sizes = whole.copy() if self._joined else np.minimum(whole, length)
        for index in np.flatnonzero(sizes < whole):
            has_answer = self._on_all or self._answers()[starts[index] : starts[index] + length].any()
            if not has_answer or config.long_examples == "drop":
                sizes[index] = 0
        self.cut = int(((sizes > 0) & (sizes < whole)).sum())
        self.dropped = int((sizes == 0).sum())
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        self.kept, self.tokens = len(sizes), int(sizes.sum())
        if self._joined:
            places = np.cumsum(sizes) - sizes
        elif config.packing == "none":
            places = np.arange(len(sizes)) * length
        else:
            places = best_fit(sizes, length)
        order = np.argsort(places)
        self._places = places[order]
        self._starts = starts[order]
        self._sizes = sizes[order]
        end = int((places + sizes).max(initial=0))
        inputs = end - 1 if self._joined else end  # If joined, the last token is only a target.
        self.rows = -(-inputs // length) if self.kept else 0
        self.count = self.rows * length + 1
        self.padding = max(0.0, 1 - self.tokens / max(1, self.rows * length))
        """This is the fraction of all rows' positions that is padding."""

    def fill(self, rows: Sequences, row: int, start: int) -> None:
        room, ids, answers = rows.ids.shape[1], self._ids(), self._answers()
        rows.ids[row] = self._filler
        rows.loss_mask[row] = False
        # If examples are joined, a row's last target may be the next example's first token.
        reach = start + room if self._joined else start + room - 1
        first, last = self._places.searchsorted([start + 1, reach])
        inside = slice(max(0, first - 1), last)
        places, sources, sizes = (
            array[inside].tolist() for array in (self._places, self._starts, self._sizes)
        )
        end = 0
        for place, source, size in zip(places, sources, sizes, strict=True):
            at, end = max(0, place - start), min(room, place + size - start)
            ours = slice(source + at + start - place, source + end + start - place)
            rows.ids[row, at:end] = ids[ours]
            rows.loss_mask[row, at:end] = self._on_all or answers[ours]
            if self._apart and place >= start:
                rows.loss_mask[row, at] = False  # It would be predicted from another example.
                if rows.starts is not None:
                    rows.starts[row, at] = True
        if self._apart and rows.starts is not None and end < room:
            rows.starts[row, end] = True

    def last_turns(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield the last of each example's `answers`."""
        return (answers[-1] for answers in self.answers())

    def answers(self) -> Iterator[list[tuple[list[int], list[int]]]]:
        """Yield each example's answers as (the ids before it, its ids), ignoring the length limit."""
        for start, end in self._examples.tolist():
            ids = self._ids()[start:end].tolist()
            edges = np.flatnonzero(np.diff(self._answers()[start:end], prepend=False, append=False))
            if len(edges):
                yield [(ids[:begin], ids[begin:stop]) for begin, stop in edges.reshape(-1, 2).tolist()]


def best_fit(sizes: Numbers, length: int) -> Numbers:
    """Return each example's offset. From the longest down, each goes into the fullest row that fits it."""
    places, rows = np.empty_like(sizes), 0
    gaps: list[int] = []  # The distinct amounts of free space in the rows, sorted.
    rows_by_gap: dict[int, list[int]] = defaultdict(list)
    order = np.argsort(-sizes, kind="stable")
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (at := bisect_left(gaps, size)) == len(gaps):
            row, gap, rows = rows, length, rows + 1
        else:
            gap = gaps[at]
            row = rows_by_gap[gap].pop()
            if not rows_by_gap[gap]:
                del gaps[at]
        places[index] = (row + 1) * length - gap
        if not rows_by_gap[gap - size]:
            insort(gaps, gap - size)
        rows_by_gap[gap - size].append(row)
    return places
