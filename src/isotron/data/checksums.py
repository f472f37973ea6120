"""Checksums of the cache's large files, by which damage is noticed without reading them all at each start.

Beside a file lies `NAME.sums`: the file's size and two timestamps, and then a CRC-32 for each block. A start
compares the timestamps, and a read compares the blocks that it touches.
"""

import struct
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from isotron import atomic

BLOCK_BYTES = 2**14
HEADER = struct.Struct("<qqq")
ALWAYS_CHECKED_BYTES = 2**24
"""A file up to this size is read whole at every start."""
_BYTES_A_READ = 2**10 * BLOCK_BYTES


def beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.sums")


def of_blocks(content: bytes) -> bytes:
    view = memoryview(content)
    sums = [zlib.crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)]
    return np.array(sums, "<u4").tobytes()


def record(path: Path) -> None:
    """Store the checksums of a complete file."""
    _write(path, _header(path) + _of_file(path))


def is_intact(path: Path) -> bool:
    """Return whether a file is as it was recorded. One that was copied or touched is read whole, once."""
    try:
        header = _header(path)
        with beside(path).open("rb") as file:
            recorded = file.read(HEADER.size)
            if recorded == header and path.stat().st_size > ALWAYS_CHECKED_BYTES:
                return True
            sums = file.read()
        if recorded[:8] != header[:8] or sums != _of_file(path):
            return False
    except OSError:
        return False
    if recorded != header:
        with suppress(OSError):  # The cache may be read-only.
            _write(path, header + sums)
    return True


def mark_damaged(path: Path) -> None:
    """Make `is_intact` fail from now on, so that the next start rebuilds the file."""
    with suppress(OSError):
        _write(path, b"")


def _header(path: Path) -> bytes:
    stat = path.stat()
    return HEADER.pack(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _of_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return b"".join(map(of_blocks, iter(lambda: file.read(_BYTES_A_READ), b"")))


def _write(path: Path, content: bytes) -> None:
    with atomic.new_file(beside(path)) as scratch:
        scratch.write_bytes(content)
