"""Keeps freed memory in the process. It is process-wide, so only the command does it, never an import."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_heap() -> None:
    """glibc hands each large tensor back to the kernel, and the page faults that follow take half a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
