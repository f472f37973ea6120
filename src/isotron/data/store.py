"""The token cache. One process writes a source's entry once, and an interrupted write resumes.

An entry is a folder with `ids` (unsigned, little-endian), `ends` (int64, one per document), an optional loss
mask `counted` (one byte per token), and `state.json`, which says how much of them is valid and whether the
entry is complete.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from isotron import atomic
from isotron.data import cache
from isotron.data.encoding import TokenBlock
from isotron.data.tokens import TokenArray, mapped
from isotron.errors import log, notice

SECONDS_BETWEEN_COMMITS = 2.0


@dataclass
class _State:
    token_bytes: int
    with_mask: bool
    runs: int = 0
    tokens: int = 0
    documents: int = 0
    complete: bool = False
    tally: dict[str, int] = field(default_factory=dict)

    def sizes(self) -> dict[str, int]:
        sizes = {"ids": self.tokens * self.token_bytes, "ends": self.documents * 8}
        return sizes | ({"counted": self.tokens} if self.with_mask else {})


def token_width(vocab_size: int) -> int:
    """Return the number of bytes that one stored token id takes."""
    if vocab_size <= 2**8:
        return 1
    return 2 if vocab_size <= 2**16 else 4


def stored(
    key: object,
    listed: str,
    runs_after: Callable[[int], Iterator[TokenBlock]],
    tally: dict[str, int],
    token_bytes: int,
    with_mask: bool = False,
) -> tuple[TokenArray, dict[str, int]]:
    """Return the cached tokens for `key` and their tally, after writing whatever the entry still lacks.

    `runs_after(n)` yields all the blocks but the first n, and fills `tally` as it reads.
    """
    folder = cache.entry("tokens", key)
    state = _read_state(folder, quiet=True)
    if not (state and state.complete):
        with cache.building(folder):
            state = _read_state(folder, quiet=False) or _State(token_bytes, with_mask)
            if not state.complete:
                if state.tokens:
                    log.info("Resuming %s after %s tokens", listed, f"{state.tokens:,}")
                _write(folder, state, runs_after(state.runs), tally)
    ids = mapped(folder / "ids", f"<u{state.token_bytes}", state.tokens)
    loss_mask = mapped(folder / "counted", "?", state.tokens) if state.with_mask else None
    ends = mapped(folder / "ends", "<i8", state.documents)
    return TokenArray(listed, state.tokens, ids, ends, loss_mask), state.tally


def _read_state(folder: Path, quiet: bool) -> _State | None:
    if not (folder / "state.json").exists():
        return None
    try:
        state = _State(**json.loads((folder / "state.json").read_bytes()))
        if all((folder / name).stat().st_size >= size for name, size in state.sizes().items()):
            return state
    except (OSError, ValueError, TypeError):
        pass
    if not quiet:
        notice(f"The cache entry {folder} is damaged, and will be rebuilt.")
        (folder / "state.json").unlink()
    return None


def _write(folder: Path, state: _State, runs: Iterator[TokenBlock], tally: dict[str, int]) -> None:
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("ab")) for name in state.sizes()}
        for name, size in state.sizes().items():
            files[name].truncate(size)

        def commit() -> float:
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            atomic.write_text(folder / "state.json", json.dumps(asdict(state)))
            return time.monotonic()

        committed = time.monotonic()
        for run in runs:
            files["ids"].write(run.ids.astype(f"<u{state.token_bytes}").data)
            files["ends"].write((run.ends + state.tokens).astype("<i8").data)
            if state.with_mask:
                loss_mask = np.ones(len(run.ids), bool) if run.loss_mask is None else run.loss_mask
                files["counted"].write(loss_mask.data)
            state.tally = dict(Counter(state.tally) + Counter(run.tally))
            state.runs += 1
            state.tokens += len(run.ids)
            state.documents += len(run.ends)
            if time.monotonic() - committed > SECONDS_BETWEEN_COMMITS:
                committed = commit()
        state.complete, state.tally = True, dict(Counter(state.tally) + Counter(tally))
        commit()
