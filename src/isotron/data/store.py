"""The token cache. One process writes a source's entry once, and an interrupted write resumes.

An entry is a folder with `ids` (unsigned, little-endian), `ends` (int64, one per document), an optional loss
mask `counted` (one byte per token), optional `notes` (a line of text per prompt), and `state.json`, which
says how much of them is valid and whether the entry is complete. A complete entry's files have checksums.
"""

import json
import os
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from isotron import atomic
from isotron.data import cache, checksums
from isotron.data.arrays import mapped, sliced
from isotron.data.encoding import TokenBlock
from isotron.data.tokens import TokenArray
from isotron.errors import log, notice

SECONDS_BETWEEN_COMMITS = 2.0
_TIMESTAMP_SECONDS = 1.0  # A copy of an entry may have its files written in any order.


@dataclass
class _State:
    token_bytes: int
    with_mask: bool
    runs: int = 0
    """This counts the blocks that have been written. `state.json` stores it under this name."""
    tokens: int = 0
    documents: int = 0
    complete: bool = False
    tally: dict[str, int] = field(default_factory=dict)
    crc32: dict[str, int] = field(default_factory=dict)
    """While the entry is incomplete, this has the checksum of each file's valid part."""
    note_bytes: int | None = None

    def sizes(self) -> dict[str, int]:
        sizes = {"ids": self.tokens * self.token_bytes, "ends": self.documents * 8}
        sizes |= {} if self.note_bytes is None else {"notes": self.note_bytes}
        return sizes | ({"counted": self.tokens} if self.with_mask else {})


def token_width(vocab_size: int) -> int:
    """Return the number of bytes that one stored token id takes."""
    if vocab_size <= 2**8:
        return 1
    return 2 if vocab_size <= 2**16 else 4


def stored(
    key: object,
    name: str,
    blocks_after: Callable[[int], Iterator[TokenBlock]],
    tally: dict[str, int],
    token_bytes: int,
    with_mask: bool = False,
    earlier_key: object = None,
    with_notes: bool = False,
) -> tuple[TokenArray, dict[str, int]]:
    """Return the cached tokens for `key` and their tally, after writing whatever the entry still lacks.

    `blocks_after(n)` yields all the blocks but the first n, and fills `tally` as it reads.
    `earlier_key` is the same source's key under `data.read_version=1`. That entry is reused if its files were
    all valid Unicode, since both versions then read the same text.
    """
    earlier = _read_state(cache.entry("tokens", earlier_key), locked=False) if earlier_key else None
    is_reusable = earlier and not any(map(earlier.tally.get, ("cp1252", "broken", "cut character")))
    folder = cache.entry("tokens", earlier_key if is_reusable else key)
    state = _read_state(folder, locked=False)
    if not state:
        with cache.building(folder):
            state = _read_state(folder, locked=True) or _State(
                token_bytes, with_mask, note_bytes=0 if with_notes else None
            )
            if not state.complete:
                if state.tokens:
                    log.info("Resuming %s after %s tokens", name, f"{state.tokens:,}")
                _write(folder, state, blocks_after(state.runs), tally)
    ids = sliced(folder / "ids", f"<u{state.token_bytes}", state.tokens)
    loss_mask = sliced(folder / "counted", "?", state.tokens) if state.with_mask else None
    ends = mapped(folder / "ends", "<i8", state.documents)
    notes = mapped(folder / "notes", "u1", state.note_bytes) if state.note_bytes else None
    return TokenArray(name, state.tokens, ids, ends, loss_mask, notes), state.tally


def _read_state(folder: Path, locked: bool) -> _State | None:
    """Return the entry's state if its files are intact. Only the lock's holder checks an incomplete one."""
    try:
        state = _State(**json.loads((folder / "state.json").read_bytes()))
        if not (locked or state.complete):
            return None
        if all(_is_intact(folder / name, size, state) for name, size in state.sizes().items()):
            return state
    except (OSError, ValueError, TypeError):
        pass
    if locked:
        if (folder / "state.json").exists():
            notice(f"The cache entry {folder} is damaged, and will be rebuilt.")
        # The files are unlinked and not emptied, since another run may be reading them.
        for path in (folder / "state.json", *folder.glob("*")):
            path.unlink(missing_ok=True)
    return None


def _is_intact(path: Path, size: int, state: _State) -> bool:
    stat = path.stat()
    if state.complete and checksums.beside(path).exists():
        return stat.st_size == size and checksums.is_intact(path)
    if state.complete:
        # Cache version 1 had no checksums at first. Such a file is trusted unless it was written to since.
        written = path.with_name("state.json").stat().st_mtime
        if untouched := stat.st_size == size and stat.st_mtime <= written + _TIMESTAMP_SECONDS:
            with suppress(OSError):  # The cache may be read-only.
                checksums.record(path)
        return untouched
    crc = 0
    with path.open("rb") as file:
        for start in range(0, size, 2**24):
            crc = zlib.crc32(file.read(min(2**24, size - start)), crc)
    return stat.st_size >= size and state.crc32.setdefault(path.name, crc) == crc


def _write(folder: Path, state: _State, blocks: Iterator[TokenBlock], tally: dict[str, int]) -> None:
    folder.mkdir(exist_ok=True)
    with atomic.naming(folder), ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("ab")) for name in state.sizes()}
        for name, size in state.sizes().items():
            files[name].truncate(size)

        def append(name: str, array: np.ndarray) -> None:
            files[name].write(array.data)
            state.crc32[name] = zlib.crc32(array.data, state.crc32.get(name, 0))

        def commit() -> float:
            for name, file in files.items():
                file.flush()
                os.fsync(file.fileno())
                if state.complete:
                    checksums.record(folder / name)
            fields = {key: value for key, value in asdict(state).items() if value is not None}
            if state.complete:
                del fields["crc32"]
            atomic.write_text(folder / "state.json", json.dumps(fields))
            return time.monotonic()

        committed = time.monotonic()
        for block in blocks:
            append("ids", block.ids.astype(f"<u{state.token_bytes}"))
            append("ends", (block.ends + state.tokens).astype("<i8"))
            if state.with_mask:
                mask = block.loss_mask
                append("counted", np.ones(len(block.ids), bool) if mask is None else mask)
            if state.note_bytes is not None:
                append("notes", np.frombuffer(block.notes, np.uint8))
                state.note_bytes += len(block.notes)
            state.tally = dict(Counter(state.tally) + Counter(block.tally))
            state.runs += 1
            state.tokens += len(block.ids)
            state.documents += len(block.ends)
            if time.monotonic() - committed > SECONDS_BETWEEN_COMMITS:
                committed = commit()
        state.complete, state.tally = True, dict(Counter(state.tally) + Counter(tally))
        commit()
