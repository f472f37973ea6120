"""Settings of the whole process. Only our own processes make them, never an import."""

import ctypes
import gc
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
)
STOPPED_EARLY = 75
_STEPS_BETWEEN_COLLECTIONS = 1000


def tune_process(frugal: bool = False) -> None:
    """Call it before torch is imported. `frugal` puts memory before speed."""
    # An idle OpenMP thread spins 300,000 times before it sleeps, which makes a run several times slower
    # as soon as another program wants a core. This many still bridges the gaps between operators.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if sys.platform == "linux" and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        # A GPU's allocator then grows its segments, and leaves no gaps between blocks of odd sizes.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    # glibc hands each large tensor back to the kernel, and the page faults that follow take half a step.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # But it reuses the holes that sharded weights leave so badly that ZeRO would save nothing.
        libc.mallopt(_M_MMAP_MAX, 2**16 if frugal else 0)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**19)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Python would search torch's objects for garbage, now and at the exit, for a second in all."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def collecting_in_step() -> Iterator[Callable[[int], None]]:
    """Put off Python's full garbage collections to fixed steps. Yields what to call with each step's number.

    One takes tenths of a second, and ranks that each chose their own moment would all wait for each.
    """

    def after(step: int) -> None:
        if step % _STEPS_BETWEEN_COLLECTIONS == 0 and gc.isenabled():
            gc.collect()

    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield after
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Only the main thread can, so in another nothing changes."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def leaving_on_request() -> Iterator[None]:
    """Until training begins there is nothing to save, and a scheduler's signal ends the process at once."""

    def leave(number: int, frame: object) -> None:
        with suppress(OSError):
            os.write(2, b"Stopped with nothing to save. The same command goes on.\n")
        os._exit(STOPPED_EARLY)

    with handling(set(STOP_SIGNALS) - {signal.SIGINT}, leave):
        yield
