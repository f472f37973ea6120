"""Process-wide settings: allocators, OpenMP, garbage collection and signals. No import changes them."""

import ctypes
import gc
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
)
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
    STOP_SIGNALS += (signal.SIGHUP,)
STOPPED_EARLY = 75
QUIET_STOP = "ISOTRON_QUIET_STOP"
"""A sweep sets this environment variable for its workers and their ranks, and announces a stop for all."""
_STEPS_BETWEEN_COLLECTIONS = 1000
_FIRST_PARENT = os.getppid()
_SECONDS_BETWEEN_LOOKS = 0.2


def tune_process(frugal: bool = False) -> None:
    """Tune OpenMP and the allocators. Call it before torch is imported. `frugal` puts memory before speed."""
    # An idle OpenMP thread spins 300,000 times before it sleeps, which makes a run several times slower
    # as soon as another program wants a core. This many still bridges the gaps between operators.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if sys.platform == "linux" and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        # A GPU's allocator then grows its segments, and leaves no gaps between blocks of odd sizes.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    tune_heap(frugal)


def tune_heap(frugal: bool) -> None:
    """Keep freed memory for reuse, or if `frugal`, hand each large block back at once."""
    # By default glibc unmaps each large tensor, and the page faults that follow take half a step's time.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # `frugal` keeps mmap on: the heap reuses the holes of sharded weights so badly that ZeRO would
        # save nothing.
        libc.mallopt(_M_MMAP_MAX, 2**16 if frugal else 0)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**19)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Pause garbage collection while torch is imported, and exempt its objects from later collections.

    Scanning them, during the import and at exit, would take a second in all.
    """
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
def scheduled_gc() -> Iterator[Callable[[int], None]]:
    """Run Python's full garbage collections only at fixed steps. Yield a function to call with each step.

    A collection takes tenths of a second. If each rank chose its own moment, all would wait for each one.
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
    """Install a signal handler for the block. Only the main thread can, so in others this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _say_on_signal(text: str) -> None:
    if QUIET_STOP not in os.environ:
        with suppress(OSError):  # Not print: the interrupted code may be inside it.
            os.write(2, text.encode())


def announce_save(number: int) -> None:
    """Say that this stop signal makes the run save after its current step."""
    again = " Ctrl-C again stops without saving." if number == signal.SIGINT else ""
    _say_on_signal(f"\nSaving after this step.{again}\n")


def _leave() -> None:
    _say_on_signal("Stopped with nothing to save. The same command resumes.\n")
    os._exit(STOPPED_EARLY)


@contextmanager
def exiting_on_signal() -> Iterator[None]:
    """Exit at once on a scheduler's stop signal, since there is nothing to save before training begins."""
    with handling(set(STOP_SIGNALS) - {signal.SIGINT}, lambda number, frame: _leave()):
        yield


is_orphaned = threading.Event()
"""This is set once the launcher of this rank has gone."""
_when_orphaned: list[Callable[[], None]] = [_leave]


def watch_launcher(wait_for_its_end: Callable[[], object]) -> None:
    """Exit once the launcher has gone, or do what `when_orphaned` has arranged."""

    def watch() -> None:
        wait_for_its_end()
        is_orphaned.set()
        _when_orphaned[-1]()

    threading.Thread(target=watch, name="isotron-launcher", daemon=True).start()


def wait_for_parent() -> None:
    """Return once the process that started this one has ended, and another has adopted this one."""
    while os.getppid() == _FIRST_PARENT:
        time.sleep(_SECONDS_BETWEEN_LOOKS)


@contextmanager
def when_orphaned(action: Callable[[], None]) -> Iterator[None]:
    _when_orphaned.append(action)
    try:
        yield
    finally:
        _when_orphaned.pop()
