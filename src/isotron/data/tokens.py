"""Token ids that lie in one or more files, read as one long array."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotron.errors import InputError

Lazy = Callable[[], NDArray[Any]]

IGNORED = -100
"""This is the target of a token that has no loss."""
_SCAN_CHUNK = 2**16
_SCANNED_CHUNKS = 2048


@dataclass(frozen=True)
class TokenArray:
    """One shard of token ids, such as a file, whose arrays are loaded on demand."""

    name: str
    """This is the file or source that messages about these ids name."""
    count: int
    ids: Callable[[], Any]
    """This returns the ids, as an object whose slices are arrays."""
    ends: Lazy | None = None
    """This returns the offset at which each document ends, if those are recorded."""
    loss_mask: Callable[[], Any] | None = None
    """This returns the loss mask, likewise to be sliced. It is None if every token enters the loss."""
    notes: Lazy | None = None
    """This returns the bytes of a line for each prompt, with its place in its file and its other columns."""


@dataclass(frozen=True)
class Sequences:
    """Sequences of length + 1 tokens, with their loss mask. Each array is (rows, length + 1)."""

    ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]
    starts: NDArray[np.bool_] | None
    """This is true where a document starts. It is None if document boundaries are not needed."""
    groups: list[Any] = field(default_factory=list)
    """A source of pairs or prompts adds each `Group` here, and leaves the arrays alone."""

    @classmethod
    def blank(cls, rows: int, length: int, with_starts: bool) -> "Sequences":
        shape = (rows, length + 1)
        return cls(
            np.zeros(shape, np.int64), np.ones(shape, bool), np.zeros(shape, bool) if with_starts else None
        )


@dataclass(frozen=True)
class TokenSummary:
    """What a scan of a source's ids found: their fingerprint, the highest id, and any separator."""

    fingerprint: str
    highest: int
    whole: bool
    """This is true if every id was scanned. Above 134 million ids, evenly spaced ranges are sampled."""
    has_separator: bool = True


class Tokens:
    """A source's shards, read as one array of token ids."""

    def __init__(self, shards: Sequence[TokenArray], separator: int | None, fraction: float = 1.0) -> None:
        self.shards = [shard for shard in shards if shard.count]
        self.separator = separator
        self.vocab_size: int | None = None
        """Once this is set, reading an id outside the vocabulary is an error."""
        self._offsets = [0, *accumulate(shard.count for shard in self.shards)]
        self.count = round(self._offsets[-1] * fraction)

    @property
    def is_indexed(self) -> bool:
        """Return whether every shard records where its documents end."""
        return all(shard.ends for shard in self.shards)

    def fill(self, rows: Sequences, row: int, start: int) -> None:
        """Fill a row with the tokens from `start` on. Positions past the last token get no loss."""
        room = rows.ids.shape[1]
        for shard, low, high, at in self._spans(start, start + room):
            to = at + high - low
            rows.ids[row, at:to] = self._checked(shard, low, high)
            if shard.loss_mask:
                rows.loss_mask[row, at:to] = shard.loss_mask()[low:high]
            if rows.starts is not None and shard.ends:
                ends = shard.ends()
                first, last = ends.searchsorted(np.array([low, high], ends.dtype), "right")
                inside = ends[first:last].astype(np.int64) + (at - low)
                rows.starts[row, inside[inside < room]] = True
            elif rows.starts is not None:
                following = rows.starts[row, at + 1 : to + 1]
                following |= rows.ids[row, at : at + len(following)] == self.separator
        rows.loss_mask[row, self.count - start :] = False

    def summary(self) -> TokenSummary:
        """Scan the ids. Their fingerprint does not depend on the file format or on how they are sharded."""
        chunks = -(-self.count // _SCAN_CHUNK)
        looks = min(chunks, _SCANNED_CHUNKS)
        hashed, highest = hashlib.sha256(str(self.count).encode()), 0
        has_separator = False
        for look in range(looks):
            start = look * chunks // looks * _SCAN_CHUNK
            for shard, low, high, _ in self._spans(start, start + _SCAN_CHUNK):
                ids = self._checked(shard, low, high)
                highest = max(highest, int(ids.max()))
                has_separator = has_separator or (self.separator is not None and self.separator in ids)
                hashed.update(ids.astype("<u4").data)
        return TokenSummary(hashed.hexdigest()[:16], highest, looks == chunks, has_separator)

    def _spans(self, start: int, end: int) -> Iterator[tuple[TokenArray, int, int, int]]:
        """Yield each shard that overlaps a range, the overlap's bounds in it, and its offset in the range."""
        position, end = start, min(end, self.count)
        index = bisect_right(self._offsets, start) - 1
        while position < end:
            offset = self._offsets[index]
            until = min(end, self._offsets[index + 1])
            yield self.shards[index], position - offset, until - offset, position - start
            position, index = until, index + 1

    def _checked(self, shard: TokenArray, low: int, high: int) -> NDArray[Any]:
        ids = shard.ids()[low:high]
        limit = self.vocab_size or 2**31
        if ids.max() >= limit or (ids.dtype.kind == "i" and ids.min() < 0):
            at = int(np.flatnonzero((ids.astype(np.int64) >= limit) | (ids < 0))[0])
            size = f" of {self.vocab_size:,}" if self.vocab_size else ""
            raise InputError(
                f"{shard.name}: token {low + at:,} has the id {ids[at]:,}, which is outside the "
                f"vocabulary{size}. Check model.vocab_size, the tokenizer, and the source's token_bytes."
            )
        return ids


class RandomIds:
    """Uniform ids that are a function of their position, and take no memory."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size

    def __getitem__(self, span: slice) -> NDArray[np.uint64]:
        return scrambled(np.arange(span.start, span.stop, dtype=np.uint64)) % np.uint64(self.vocab_size)


def scrambled(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply SplitMix64's output function, in which every output bit depends on every input bit."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
