"""A stream's chunks: a megabyte of text each, tokenized once for all the processes that share a cache."""

import io
import json
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from isotron import atomic
from isotron.config.sources import Source
from isotron.data import cache
from isotron.data.encoding import DocumentEncoder, TokenBlock, batched, encode_pieces
from isotron.data.readers.documents import Piece, pieces
from isotron.data.readers.parts import FileParts
from isotron.data.readers.reading import Reading
from isotron.data.sources.file import File
from isotron.seeds import derive_seed

CHUNK_CHARACTERS = 2**20
KEPT_CHUNKS = 64
_LOCKS = 64
_OPEN_PARTS = 8

Address = tuple[int, int, int]
"""This is a chunk's file index, its part's index in the file, and its own index in the part."""
_Walk = Iterator[tuple[int, list[Piece], bool, Counter[str]]]
"""This yields a part's untokenized chunks, as (index, pieces, whether it is the last, tally)."""


@dataclass(frozen=True)
class Chunk:
    """About a megabyte of a stream's text, tokenized."""

    block: TokenBlock
    last: bool
    """This is true for the last chunk of a part."""
    tally: dict[str, int]


def _array_bytes(archive: zipfile.ZipFile, name: str) -> bytes:
    """Return an array's bytes, which follow its header's line.

    `np.load` would parse that header with `ast`, which in Python 3.11 fails if two threads use it at once.
    """
    data = archive.read(f"{name}.npy")
    return data[data.index(b"\n", 10) + 1 :]


class Chunks:
    """A stream's chunks, tokenized on demand. The newest are cached on disk for other processes."""

    def __init__(self, files: list[File], source: Source, encoder: DocumentEncoder) -> None:
        self.files, self.source, self.encoder = files, source, encoder
        self.tokenizer = encoder.tokenizer
        self.parts = lru_cache(4 * _OPEN_PARTS)(lambda number: FileParts(files[number], source))
        versions = [(file.location, file.size, file.version or file.identity()) for file in files]
        self.folder = cache.entry(
            "streams",
            versions,
            source.reading(),
            encoder.cache_key,
            CHUNK_CHARACTERS,
            *source.code_hash(),
        )
        self.folder.mkdir(exist_ok=True)
        self._walks: dict[tuple[int, int], tuple[int, _Walk]] = {}
        """For each part being read, this holds the next chunk's index and an iterator from there."""

    def get(self, addresses: list[Address]) -> list[Chunk]:
        """Load or tokenize these chunks. Unlocked ones come first, so that processes share the work."""
        found: dict[Address, Chunk] = {}
        for timeout in (0, -1):  # The first pass skips locked chunks, and the second waits for them.
            for address in addresses:
                # A fixed set of locks, since a lock file can never be removed safely.
                lock = FileLock(self.folder / f"{derive_seed(0, *address) % _LOCKS}.lock")
                if address not in found:
                    with suppress(Timeout), lock.acquire(timeout=timeout):
                        found[address] = self._load(address) or self._make(address)
        return [found[address] for address in addresses]

    def _path(self, address: Address) -> Path:
        return self.folder / "{}-{}-{}.npz".format(*address)

    def _load(self, address: Address) -> Chunk | None:
        try:
            with zipfile.ZipFile(io.BytesIO(self._path(address).read_bytes())) as archive:
                ids, ends, facts = (_array_bytes(archive, name) for name in ("ids", "ends", "facts"))
            block = TokenBlock(np.frombuffer(ids, np.uint32), np.frombuffer(ends, np.int64))
            return Chunk(block, *json.loads(facts.decode("utf-32")))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None

    def _make(self, address: Address) -> Chunk:
        place, number = address[:2], address[2]
        reached, walk = self._walks.pop(place, (0, None))
        if walk is None or reached > number:
            walk = self._walk(*place)
        _, batch, last, tally = next((item for item in walk if item[0] == number), (0, [], True, Counter()))
        if not last:
            self._walks[place] = number + 1, walk
            if len(self._walks) > _OPEN_PARTS:
                del self._walks[next(iter(self._walks))]
        block = encode_pieces(batch, self.encoder)
        chunk = Chunk(block, last, {**tally, **block.tally})
        with atomic.new_file(self._path(address)) as scratch, scratch.open("wb") as file:
            ids, ends = block.ids.astype(np.uint32), block.ends.astype(np.int64)
            np.savez(file, ids=ids, ends=ends, facts=json.dumps([last, chunk.tally]))
        self._prune()
        return chunk

    def _walk(self, file: int, part: int) -> _Walk:
        reading = Reading(self.source)
        # Each part has a phase of its own, or `fraction` would keep nothing of parts with few documents.
        phase = derive_seed(0, "fraction", file, part) / 2**63
        batches = batched(
            pieces([self.parts(file)[part]], reading, self.encoder.encode, phase), CHUNK_CHARACTERS
        )
        number, batch = 0, next(batches, [])
        while True:
            following = next(batches, None)
            yield number, batch, following is None, reading.tally.copy()
            reading.tally.clear()
            if following is None:
                return
            number, batch = number + 1, following

    def _prune(self) -> None:
        with suppress(FileNotFoundError):  # Another process is pruning too.
            # The pattern also finds partly written chunks that killed processes left.
            by_age = sorted(self.folder.glob("*.npz*"), key=lambda path: path.stat().st_mtime_ns)
            for path in by_age[:-KEPT_CHUNKS]:
                path.unlink()
