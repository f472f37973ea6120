"""Requests for a run to save and stop, from a signal, the stop file, the time limit or a lost launcher."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from isotron.config import Config
from isotron.config.loading import user_path
from isotron.process import STOP_SIGNALS, announce_save, handling, when_orphaned
from isotron.training.folder import STOPPING

# A launcher may pass on the signal that the terminal or the scheduler has already sent.
_SECONDS_OF_ONE_PRESS = 1.0


class Interrupted(Exception):
    """A stop request has cut an evaluation short. All ranks raise this at the same point."""


def stop_file(config: Config) -> Path:
    return Path(config.run.dir) / user_path(config.system.stop_file)


class Stop:
    """Tracks whether the run has been asked to stop, and why."""

    def __init__(self, config: Config, started: float, pause_after: int | None = None) -> None:
        """`started` is when the command began, by the wall clock. A sweep may pause the run after a step."""
        self.pause_after = pause_after
        self.requested, self.reason = threading.Event(), ""
        self._file, self._mark = stop_file(config), Path(config.run.dir, STOPPING)
        self._limit = config.system.time_limit
        self._started = started
        self.repeated = threading.Event()
        """A second signal sets this, after which the run does not wait for its uploads."""
        self.seconds_to_leave = 0.0
        """One more step and a save are expected to take this long."""
        self.has_progressed = False
        """The time limit applies only after one step, or a slow-starting run would be requeued forever."""

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.requested.set()

    def __call__(self) -> bool:
        """Check the stop file and the time limit, and return whether anything has requested a stop."""
        if os.path.lexists(self._file):
            self.request(f"the file {self._file}")
        elif self._limit and self.has_progressed:
            seconds_left = self._started + self._limit - time.time()
            if seconds_left < self.seconds_to_leave:
                self.request(f"the time limit of {timedelta(seconds=round(self._limit))}")
        return self.requested.is_set()

    @contextmanager
    def on_signals(self, is_main: bool) -> Iterator[None]:
        """Turn stop signals, and the launcher's end, into a request to stop. The main rank says so."""
        first = None

        def leave(reason: str) -> None:
            self.request(reason)
            if is_main:  # A restart may come before the save has ended.
                with suppress(OSError):
                    self._mark.touch()

        def handle(number: int, frame: object) -> None:
            nonlocal first
            if first is None:
                first = time.monotonic()
                leave(signal.Signals(number).name)
                if is_main:
                    announce_save(number)
            elif time.monotonic() - first > _SECONDS_OF_ONE_PRESS:
                self.repeated.set()
                if number == signal.SIGINT:
                    raise KeyboardInterrupt

        with handling(STOP_SIGNALS, handle), when_orphaned(lambda: leave("the end of its launcher")):
            yield
