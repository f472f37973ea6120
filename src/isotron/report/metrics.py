"""A run's two logs in JSON Lines: `metrics.jsonl` and `events.jsonl`."""

import json
import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Self

from isotron import atomic
from isotron.errors import DivergedError, IsotronError, in_words, log

METRICS, DISCARDED = "metrics.jsonl", "metrics.discarded.jsonl"
EVENTS = "events.jsonl"
SAMPLE_KINDS = ("sample", "completion")
"""Lines of these kinds hold a prompt, and a text that the model has written."""


def as_json(value: Any, readable: bool = False) -> str:
    """Return strict JSON, with null for a number that is not finite. Unless `readable`, it is ASCII."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), ensure_ascii=not readable)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Read a JSON Lines log. A broken line, as from a kill or a write in progress, is skipped."""
    return parse_lines(path.read_bytes()) if path.exists() else []


def parse_lines(content: bytes) -> list[dict[str, Any]]:
    return list(filter(None, map(_parsed, content.splitlines())))


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
        return line if isinstance(line["step"], int) and isinstance(line["kind"], str) else None
    except (ValueError, KeyError, TypeError):
        return None


class MetricsFile:
    """The writer of `metrics.jsonl`. Of the lines already there, it keeps those that `is_kept` accepts."""

    def __init__(self, run_dir: Path, is_kept: Callable[[dict[str, Any]], bool]) -> None:
        self._path = run_dir / METRICS
        self._file: BinaryIO | None = None
        self.keep(is_kept)

    def keep(self, is_kept: Callable[[dict[str, Any]], bool]) -> None:
        """Keep the lines that `is_kept` accepts. The rest, whose steps run again, move to `DISCARDED`."""
        self.close()
        kept, discarded = list[bytes](), list[bytes]()
        for text in self._path.read_bytes().splitlines() if self._path.exists() else []:
            (kept if (line := _parsed(text)) and is_kept(line) else discarded).append(text + b"\n")
        with self._explained():
            if discarded:
                with self._path.with_name(DISCARDED).open("ab") as file:
                    file.writelines(discarded)
            with atomic.new_file(self._path) as scratch:
                scratch.write_bytes(b"".join(kept))
            self._file = self._path.open("ab")

    def write(self, line: dict[str, Any]) -> None:
        assert self._file
        with self._explained():
            self._file.write(as_json(line).encode() + b"\n")
            self._file.flush()

    def sync(self) -> None:
        assert self._file
        with self._explained():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # `write` has already reported the failure.
                self._file.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise IsotronError(
                f"{self._path} could not be written: {error.strerror}. The checkpoints are whole."
            ) from None


class Events:
    """The writer of `events.jsonl`, which also records notices and a failure while it is entered.

    Events that come before `open` are buffered until the run's folder is known.
    """

    def __init__(self) -> None:
        self._waiting: list[dict[str, Any]] = []
        self._path: Path | None = None
        self._step: Callable[[], int] = lambda: 0

    def __enter__(self) -> Self:
        log.filters.insert(0, self._record_notice)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        log.removeFilter(self._record_notice)
        if isinstance(error, Exception):
            details = {"diverged": True, "cause": error.cause} if isinstance(error, DivergedError) else {}
            self.add("failed", reason=in_words(error) or type(error).__name__, **details)

    def open(self, run_dir: Path, step: Callable[[], int]) -> None:
        self._path, self._step = run_dir / EVENTS, step
        with suppress(OSError), self._path.open("r+b") as file:  # A full disk may have cut the last line.
            file.seek(-1, os.SEEK_END)
            file.write(b"\n" * (file.read(1) != b"\n"))

    def add(self, kind: str, **facts: Any) -> None:
        self._waiting.append({"kind": kind, "time": datetime.now(UTC).isoformat(timespec="seconds"), **facts})
        if not self._path:
            return
        lines, self._waiting = self._waiting, []
        # A full disk is reported elsewhere.
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps({"step": self._step()} | line) + "\n" for line in lines))

    def _record_notice(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            self.add("note", text=record.getMessage())
        return True
