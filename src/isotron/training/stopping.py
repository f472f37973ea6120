"""What asks a run to save and stop: a signal, a file, or the clock."""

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
from isotron.process import STOP_SIGNALS, handling

# A launcher may pass on the signal that the terminal or the scheduler has already sent.
_SECONDS_OF_ONE_PRESS = 1.0


class Interrupted(Exception):
    """All ranks raise it at the same point of an evaluation."""


def stop_file(config: Config) -> Path:
    return Path(config.run.dir) / user_path(config.system.stop_file)


class Stop:
    def __init__(self, config: Config, started: float) -> None:
        """`started` is when the command began, by the wall clock."""
        self.requested, self.reason = threading.Event(), ""
        self._file = stop_file(config)
        self._limit = config.system.time_limit
        self._started = started
        self.repeated = threading.Event()
        """Set by a second signal, after which the run does not wait for its uploads."""
        self.seconds_to_leave = 0.0
        """What one more step and a save are expected to take."""
        self.has_progressed = False
        """The time limit waits for one step, or a run that starts slowly would be requeued without end."""

    def request(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.requested.set()

    def __call__(self) -> bool:
        """Look at the file and the clock. Returns whether a stop has been requested, in any way."""
        if os.path.lexists(self._file):
            self.request(f"the file {self._file}")
        elif self._limit and self.has_progressed:
            seconds_left = self._started + self._limit - time.time()
            if seconds_left < self.seconds_to_leave:
                self.request(f"the time limit of {timedelta(seconds=round(self._limit))}")
        return self.requested.is_set()

    @contextmanager
    def on_signals(self, speaks: bool) -> Iterator[None]:
        first = None

        def handle(number: int, frame: object) -> None:
            nonlocal first
            if first is None:
                first = time.monotonic()
                self.request(signal.Signals(number).name)
                again = b" Ctrl-C again stops without saving." if number == signal.SIGINT else b""
                if speaks:
                    with suppress(OSError):  # Not print: the interrupted code may be inside it.
                        os.write(2, b"\nSaving after this step." + again + b"\n")
            elif time.monotonic() - first > _SECONDS_OF_ONE_PRESS:
                self.repeated.set()
                if number == signal.SIGINT:
                    raise KeyboardInterrupt

        with handling(STOP_SIGNALS, handle):
            yield
