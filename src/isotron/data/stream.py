"""Streams a source, which is tokenized while it is trained on.

A fixed number of readers, called lanes, each read a seeded sequence of shares. A share is a file, or some of
its parts. A round takes chunks from all the lanes, cuts them into sequences and shuffles those. The state is
the lanes' positions at the start of the round, the tokens left over from the round before, and how many of
the round's sequences have been taken.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from isotron.config.sources import DataConfig
from isotron.data import cache
from isotron.data.background import prefetched
from isotron.data.chunks import Address, Chunks
from isotron.data.encoding import TokenBlock
from isotron.data.tokens import Sequences, TokenArray, Tokens
from isotron.data.windows import AUTO_MOST_TOKENS, AUTO_SHARE, ReadPosition, shuffled, window_count
from isotron.errors import InputError
from isotron.seeds import derive_seed

LANES = 4
ROUND_TOKENS = 2**19
_MOST_TURNS = 64
_MOST_HELD_CHUNKS = 16
_BYTES_A_TOKEN = 4
_FINGERPRINT_TOKENS = 256


@dataclass(frozen=True)
class _Round:
    start: dict[str, Any]
    after: dict[str, Any]
    """This is the state at the start of the next round."""
    tokens: Tokens
    size: int
    """This is the number of sequences in the round."""


def _first_start() -> dict[str, Any]:
    """Return the state at the start of the first round. Checkpoints store it, so it is plain JSON."""
    return {
        "number": 0,
        "pass": 0,
        "dealt": 0,  # Shares given to lanes in this pass.
        "lanes": [],
        "ids": [],  # Tokens left over from the round before.
        "ends": [],
        "tally": {},
        "tokens": 0,  # Tokens read in the first pass.
    }


def stream_fingerprint(chunks: Chunks) -> str:
    """Return a stream's fingerprint, as two hashes joined by a colon.

    The first covers what a position in the stream depends on. The second covers the file sizes, which reveal
    edits. So a stream resumes where it was after a broken record is skipped or fixed.
    """
    first = (
        chunks.get([(0, 0, 0)])[0].block.ids[:_FINGERPRINT_TOKENS].tolist() if chunks.parts(0).count else []
    )
    reading = chunks.source.model_copy(update={"skip_broken": False, "revision": None}).reading()
    sizes = [file.size for file in chunks.files]
    return f"{cache.digest(len(sizes), reading, first)[:16]}:{cache.digest(sizes)[:16]}"


class Stream:
    """A streamed source's training sequences, repeated without end and shuffled within each round."""

    def __init__(
        self,
        name: str,
        chunks: Chunks,
        length: int,
        seed: int,
        hold_out_config: DataConfig | None,
        first_length: int | None = None,
    ) -> None:
        """Validation tokens are held out if there is a `hold_out_config`.

        `first_length` is the sequence length of the run's first stage, if this is a later one's stream.
        """
        self._first_length = first_length or length
        self.name, self.chunks, self.length, self.seed = name, chunks, length, seed
        # With fewer files than lanes, each file's parts are dealt into several shares.
        self._shares_a_file = -(-LANES // len(chunks.files))
        self._held: dict[Address, int] = {}
        self.held_out = self._hold_out(hold_out_config) if hold_out_config else None
        self._round: _Round | None = None
        self._rounds: Generator[_Round, None, None] | None = None

    def take(self, state: ReadPosition, count: int, rows: Sequences | None, first_row: int) -> ReadPosition:
        """Write the next `count` sequences into `rows`, or skip them if it is None. Return the new state."""
        if count == 0:
            return state
        start = state.get("round") or _first_start()
        used, current = state.get("used", 0), self._round_at(start)
        if used and state.get("length", self._first_length) != self.length:
            used = current.size  # Skip the rest of a round begun at another length, so that none repeats.
        for row in range(first_row, first_row + count):
            while used >= current.size:
                used, current = 0, self._round_at(current.after)
            if rows:
                seed = derive_seed(self.seed, "round", current.start["number"])
                current.tokens.fill(rows, row, shuffled(used, current.size, seed) * self.length)
            used += 1
        facts = {"pass": current.after["pass"], "tally": current.after["tally"]}
        facts |= {"length": self.length} if self.length != self._first_length else {}
        return {"taken": state.get("taken", 0) + count, "round": current.start, "used": used} | facts

    def close(self) -> None:
        if self._rounds:
            self._rounds.close()
        self._round = self._rounds = None

    def _round_at(self, start: dict[str, Any]) -> _Round:
        if self._round and self._round.start == start:
            return self._round
        if not (self._round and self._rounds and self._round.after == start):
            self.close()
            self._rounds = prefetched(self._rounds_from(start), 1)
        self._round = next(self._rounds)
        return self._round

    def _rounds_from(self, start: dict[str, Any]) -> Iterator[_Round]:
        while True:
            state: dict[str, Any] = start | {"number": start["number"] + 1, "tally": Counter(start["tally"])}
            blocks = [TokenBlock(np.array(start["ids"], np.uint32), np.array(start["ends"], np.int64))]
            for turn in range(_MOST_TURNS):
                if not self._deal(state):
                    if turn:
                        break  # A round never holds two passes.
                    self._check_size(state)
                    state |= {"pass": state["pass"] + 1, "dealt": 0}
                    self._deal(state)
                blocks += self._turn(state)
                if sum(len(block.ids) for block in blocks) >= ROUND_TOKENS:
                    break
            # A chunk may end inside a long document, which must not run into the next lane's chunk.
            closed = [TokenBlock(block.ids, np.append(block.ends, len(block.ids))) for block in blocks[1:]]
            ids, ends = _joined([blocks[0], *closed])
            size = window_count(len(ids), self.length)
            rest = size * self.length
            state |= {
                "ids": ids[rest:].tolist(),
                "ends": (ends[ends > rest] - rest).tolist(),
                "tally": dict(state["tally"]),
            }
            yield _Round(start, state, self._tokens(ids, ends), size)
            start = state

    def _deal(self, state: dict[str, Any]) -> bool:
        """Give free lanes the pass's next shares, and return whether any lane has something to read.

        A lane is [share, index of the part in the share, index of the chunk in the part].
        """
        lanes = [lane for lane in state["lanes"] if self._address(state["pass"], lane)]
        while len(lanes) < LANES and state["dealt"] < len(self.chunks.files) * self._shares_a_file:
            if self._address(state["pass"], lane := [state["dealt"], 0, 0]):
                lanes.append(lane)
            state["dealt"] += 1
        state["lanes"] = lanes
        return bool(lanes)

    def _address(self, current_pass: int, lane: list[int]) -> Address | None:
        """Return the address of a lane's next chunk, or None once it has read all of its share."""
        share, rank, chunk = lane
        files = len(self.chunks.files)
        file = shuffled(share % files, files, derive_seed(self.seed, "files", current_pass))
        position = rank * self._shares_a_file + share // files
        parts = self.chunks.parts(file).count
        if position >= parts:
            return None
        return file, shuffled(position, parts, derive_seed(self.seed, "parts", current_pass, file)), chunk

    def _turn(self, state: dict[str, Any]) -> list[TokenBlock]:
        """Read one chunk from each lane, without its held-out tokens, and advance the lanes in `state`."""
        addresses: list[Any] = [self._address(state["pass"], lane) for lane in state["lanes"]]
        lanes, blocks = [], []
        for (share, rank, number), address, chunk in zip(
            state["lanes"], addresses, self.chunks.get(addresses), strict=True
        ):
            lanes.append([share, rank + 1, 0] if chunk.last else [share, rank, number + 1])
            held = self._held.get(address, 0)
            blocks.append(
                TokenBlock(chunk.block.ids[held:], chunk.block.ends[chunk.block.ends > held] - held)
            )
            if state["pass"] == 0:
                state["tally"].update(chunk.tally)
                state["tokens"] += len(blocks[-1].ids)
        state["lanes"] = lanes
        return blocks

    def _check_size(self, state: dict[str, Any]) -> None:
        if state["tokens"] <= self.length:
            raise InputError(
                f"{self.name} holds {state['tokens']:,} tokens for training, "
                f"but one sequence needs {self.length + 1:,}. Add text or lower data.sequence_length."
            )

    def _hold_out(self, config: DataConfig) -> Tokens:
        """Hold out the first documents of the first parts, at most half of each chunk, for validation."""
        files = self.chunks.files
        expected = sum(file.size for file in files) * self.chunks.source.fraction / _BYTES_A_TOKEN
        share = config.val_fraction
        amount = min(expected * AUTO_SHARE, AUTO_MOST_TOKENS / 4) if share == "auto" else expected * share
        wanted = max(self._first_length + 1, round(amount))
        count = min(len(files), _MOST_HELD_CHUNKS)
        spread = [index * len(files) // count for index in range(count)]
        addresses = (
            (file, part, 0)
            for part in range(_MOST_HELD_CHUNKS)
            for file in spread
            if part < self.chunks.parts(file).count
        )
        blocks = [TokenBlock(np.empty(0, np.uint32), np.empty(0, np.int64))]
        for address in islice(addresses, _MOST_HELD_CHUNKS):
            ids, ends, *_ = self.chunks.get([address])[0].block
            most = min(wanted, len(ids) // 2)
            # Prefer whole documents within `most`, then one longer document, then a part of one.
            choices = [*ends[ends <= most][-1:], *ends[ends <= len(ids) // 2][:1], most]
            self._held[address] = taken = int(choices[0])
            blocks.append(TokenBlock(ids[:taken], np.append(ends[ends < taken], taken)))
            wanted -= taken
            if wanted <= self._first_length or taken < most < len(ids) // 2:
                break
        return self._tokens(*_joined(blocks))

    def _tokens(self, ids: np.ndarray, ends: np.ndarray) -> Tokens:
        return Tokens(
            [TokenArray(self.name, len(ids), lambda: ids, lambda: ends)], self.chunks.tokenizer.separator_id
        )


def _joined(blocks: list[TokenBlock]) -> tuple[np.ndarray, np.ndarray]:
    offsets = np.cumsum([0, *(len(block.ids) for block in blocks)])
    ends = [block.ends + offset for block, offset in zip(blocks, offsets, strict=False)]
    return np.concatenate([block.ids for block in blocks]), np.unique(np.concatenate(ends))
