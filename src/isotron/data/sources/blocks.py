"""Keeps the first bytes that are read from a remote source, so that they are downloaded only once.

A start reads the heads and footers of files several times, and a new tokenizer reads all the text twice. With
those bytes on disk, a prepared source needs no network.
"""

import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from isotron.data import cache

Fetch = Callable[[int, int], bytes]
"""This takes a start and an end offset, and returns exactly those bytes."""

BLOCK_BYTES = 2**18
KEPT_BYTES, KEPT_BYTES_OF_A_STREAM = 2**31, 2**24


class BlockCache:
    """One source's blocks. Each is a file that starts with its CRC-32, so that a damaged one is refetched."""

    def __init__(self, streamed: bool) -> None:
        self._room = KEPT_BYTES_OF_A_STREAM if streamed else KEPT_BYTES
        self._kept: set[Path] = set()
        self._lock = threading.Lock()

    def read(self, identity: str, size: int, fetch: Fetch, start: int, end: int) -> bytes:
        """Return a range of the file with this identity. Adjacent missing blocks take one request."""
        entry = cache.entry("blocks", identity, BLOCK_BYTES)
        indexes = range(start // BLOCK_BYTES, -(-end // BLOCK_BYTES))
        found = {index: self._load(entry.with_suffix(f".{index}")) for index in indexes}
        if self._room <= 0 and not any(found.values()):
            return fetch(start, end)
        for is_there, group in groupby(indexes, lambda index: bool(found[index])):
            if not is_there:
                missing = list(group)
                content = fetch(missing[0] * BLOCK_BYTES, min(size, (missing[-1] + 1) * BLOCK_BYTES))
                for number, index in enumerate(missing):
                    found[index] = content[number * BLOCK_BYTES : (number + 1) * BLOCK_BYTES]
                    self._store(entry.with_suffix(f".{index}"), found[index])
        skipped = indexes[0] * BLOCK_BYTES
        return b"".join(found.values())[start - skipped : end - skipped]

    def _load(self, path: Path) -> bytes:
        with suppress(OSError):
            stored = path.read_bytes()
            if (block := stored[4:]) and stored[:4] == _checksum(block):
                self._count(path, block)
                return block
        return b""

    def _store(self, path: Path, block: bytes) -> None:
        if self._room > 0:
            self._count(path, block)
            with suppress(OSError):  # The block is then fetched again when it is needed.
                path.write_bytes(_checksum(block) + block)

    def _count(self, path: Path, block: bytes) -> None:
        with self._lock:
            if path not in self._kept:
                self._kept.add(path)
                self._room -= len(block)


def _checksum(block: bytes) -> bytes:
    return zlib.crc32(block).to_bytes(4, "little")
