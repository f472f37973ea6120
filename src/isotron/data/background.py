"""Runs work ahead of its consumer, on other threads."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def overlapped(function: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """`map`, with so many calls at work while the next item is fetched."""
    with ThreadPoolExecutor(workers) as pool:
        working: deque[Future[R]] = deque()
        for item in items:
            working.append(pool.submit(function, item))
            if len(working) > workers:
                yield working.popleft().result()
        while working:
            yield working.popleft().result()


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
