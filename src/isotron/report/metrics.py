"""`metrics.jsonl`: one JSON object a line, in which each step stands once however often the run restarts."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from isotron import atomic
from isotron.errors import IsotronError

METRICS, DISCARDED = "metrics.jsonl", "metrics.discarded.jsonl"


def as_json(value: Any, readable: bool = False) -> str:
    """Strict JSON, with null for a number that is not finite. Unless `readable`, it is ASCII."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), ensure_ascii=not readable)


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Of a file of JSON lines that a kill may have cut, or that is being written."""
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
    def __init__(self, run_dir: Path, stands: Callable[[dict[str, Any]], bool]) -> None:
        self._path = run_dir / METRICS
        self._file: BinaryIO | None = None
        self.keep(stands)

    def keep(self, stands: Callable[[dict[str, Any]], bool]) -> None:
        """The other lines tell of steps that will run again. They move to a file of their own."""
        self.close()
        kept, discarded = list[bytes](), list[bytes]()
        for text in self._path.read_bytes().splitlines() if self._path.exists() else []:
            (kept if (line := _parsed(text)) and stands(line) else discarded).append(text + b"\n")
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
            with suppress(OSError):  # The write has reported it.
                self._file.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise IsotronError(
                f"{self._path} could not be written: {error.strerror}. The checkpoints are whole."
            ) from None
