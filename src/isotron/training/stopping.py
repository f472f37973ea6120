"""Turns Ctrl-C and SIGTERM into a request to save and stop after the current step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# A launcher may pass on the Ctrl-C that the terminal has already sent.
_SECONDS_OF_ONE_PRESS = 1.0


@contextmanager
def stop_requests(speaks: bool = True) -> Iterator[threading.Event]:
    requested, first = threading.Event(), 0.0

    def handle(number: int, frame: object) -> None:
        nonlocal first
        if not requested.is_set():
            first = time.monotonic()
            requested.set()
            with suppress(OSError):  # Not print: the interrupted code may be inside it.
                os.write(2, b"\nSaving after this step. Ctrl-C again stops without saving.\n" * speaks)
        elif number == signal.SIGINT and time.monotonic() - first > _SECONDS_OF_ONE_PRESS:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
