"""Settings of the whole process. Only the command makes them, never an import."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process() -> None:
    """Call it before torch is imported."""
    # An idle OpenMP thread spins 300,000 times before it sleeps, which makes a run several times slower
    # as soon as another program wants a core. This many still bridges the gaps between operators.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # glibc hands each large tensor back to the kernel, and the page faults that follow take half a step.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
