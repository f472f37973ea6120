"""Runs an iterator ahead of its consumer, on a thread of its own."""

import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def prefetched(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """The same items, and the same error at the same place. Closing the generator ends the thread."""
    ready: queue.Queue[tuple[bool, Any]] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        failure = None
        try:
            for item in items:
                ready.put((True, item))
                if closed.is_set():
                    return
        except BaseException as error:
            failure = error
        if not closed.is_set():
            ready.put((False, failure))

    # A daemon, so that a stalled download never keeps a stopped run from exiting.
    threading.Thread(target=produce, name="isotron-prefetch", daemon=True).start()
    try:
        while True:
            is_item, value = ready.get()
            if is_item:
                yield value
            elif value is None:
                return
            else:
                raise value
    finally:
        closed.set()
        while not ready.empty():
            ready.get_nowait()
