"""Runs work ahead of its consumer, on other threads."""

import atexit
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_SECONDS_TO_WAIT_AT_EXIT = 10
_closers: dict[threading.Thread, Callable[[], None]] = {}


def overlapped(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Map `function` over `items` in order, on `workers` threads, while the next item is fetched."""
    with ThreadPoolExecutor(workers) as pool:
        working: deque[Future[R]] = deque()
        for item in items:
            working.append(pool.submit(function, item))
            if len(working) > workers:
                yield working.popleft().result()
        while working:
            yield working.popleft().result()


def prefetched(
    items: Iterable[T], depth: int, stop: threading.Event | None = None
) -> Generator[T, None, None]:
    """Yield `items` from a background thread that runs up to `depth` items ahead.

    An error is raised at its place among the items. Closing the generator ends the thread. Setting `stop`
    ends the iteration, even while it waits for an item.
    """
    ready: queue.Queue[tuple[bool, Any]] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        failure = None
        try:
            for item in items:
                ready.put((True, item))
                if closed.is_set():
                    break
        except BaseException as error:
            failure = error
        if not closed.is_set():
            ready.put((False, failure))
        del _closers[thread]

    def close() -> None:
        closed.set()
        with suppress(queue.Empty):
            while True:
                ready.get_nowait()

    # A daemon, so that a stalled download never keeps a stopped run from exiting.
    thread = threading.Thread(target=produce, name="isotron-prefetch", daemon=True)
    _closers[thread] = close
    thread.start()
    try:
        while not (stop and stop.is_set()):
            try:
                is_item, value = ready.get(timeout=0.2)
            except queue.Empty:
                continue
            if is_item:
                yield value
            elif value is None:
                return
            else:
                raise value
    finally:
        close()


@atexit.register
def _wait_for_threads() -> None:
    """Stop the prefetch threads, since one still in native code at shutdown can abort the process."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT_AT_EXIT
    closers = _closers.copy()
    for close in closers.values():
        close()
    for thread in closers:
        thread.join(max(0, deadline - time.monotonic()))
