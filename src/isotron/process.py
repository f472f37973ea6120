"""Settings of the whole process. Only our own processes make them, never an import."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def tune_process(frugal: bool = False) -> None:
    """Call it before torch is imported. `frugal` puts memory before speed."""
    # An idle OpenMP thread spins 300,000 times before it sleeps, which makes a run several times slower
    # as soon as another program wants a core. This many still bridges the gaps between operators.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # glibc hands each large tensor back to the kernel, and the page faults that follow take half a step.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # But it reuses the holes that sharded weights leave so badly that ZeRO would save nothing.
        libc.mallopt(_M_MMAP_MAX, 2**16 if frugal else 0)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**19)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
