"""`events.jsonl`: each start, stop, note and failure of a run, with its time. Nothing is ever taken back."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from isotron.errors import log

EVENTS = "events.jsonl"


class Events:
    """What comes before the folder is open is kept until then."""

    def __init__(self) -> None:
        self._waiting: list[dict[str, Any]] = []
        self._path: Path | None = None
        self._step: Callable[[], int] = lambda: 0

    def __enter__(self) -> Self:
        log.filters.insert(0, self._heard)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        log.removeFilter(self._heard)
        if isinstance(error, Exception):
            self.add("failed", reason=str(error) or type(error).__name__)

    def open(self, run_dir: Path, step: Callable[[], int]) -> None:
        self._path, self._step = run_dir / EVENTS, step

    def add(self, kind: str, **facts: Any) -> None:
        self._waiting.append({"kind": kind, "time": datetime.now(UTC).isoformat(timespec="seconds"), **facts})
        if not self._path:
            return
        lines, self._waiting = self._waiting, []
        # A full disk is reported elsewhere.
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps({"step": self._step()} | line) + "\n" for line in lines))

    def _heard(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            self.add("note", text=record.getMessage())
        return True
