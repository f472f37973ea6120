"""Arrays that lie in files. A file that changes or is damaged while a run reads it raises an error."""

import mmap
import os
import threading
import weakref
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotron.cache_folder import cache_root
from isotron.data import cache, checksums
from isotron.errors import ChangedFileError, IsotronError, UnavailableError

_Stamp = tuple[int, int]
"""This is a file's size and the time of its last write."""


class DamagedCacheError(UnavailableError):
    """A cached file is not what was written. The same command rebuilds it."""


class FileArray:
    """An array whose slices are read from a file. A memory map would crash the process if the file shrank."""

    def __init__(self, path: Path, dtype: str, count: int, offset: int = 0) -> None:
        self.path, self.dtype, self.count, self.offset = path, np.dtype(dtype), count, offset
        self._stamp = _stamp(path.stat())

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, span: slice) -> NDArray[Any]:
        low, high, _ = span.indices(self.count)
        start, end = (self.offset + index * self.dtype.itemsize for index in (low, max(low, high)))
        return np.frombuffer(_opened(self.path, self._stamp).read(start, end), self.dtype)

    def mapped(self) -> NDArray[Any]:
        """Return the whole array as a memory map, for searching. Call this again for each use."""
        file = _opened(self.path, self._stamp)
        file.check()
        return np.frombuffer(
            file.memory if self.count else b"", self.dtype, self.count, self.offset * (self.count > 0)
        )


def sliced(path: Path, dtype: str, count: int, offset: int = 0) -> Callable[[], FileArray]:
    """Return a function that gives an array to take slices of."""
    array = FileArray(path, dtype, count, offset)
    return lambda: array


def mapped(path: Path, dtype: str, count: int, offset: int = 0) -> Callable[[], NDArray[Any]]:
    """Return a function that gives a whole array, memory-mapped."""
    return FileArray(path, dtype, count, offset).mapped


def watching(path: Path) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Return a guard for arrays that another library has memory-mapped: it raises if the file changed."""
    stamp = _stamp(path.stat())

    def checked(array: NDArray[Any]) -> NDArray[Any]:
        _opened(path, stamp).check()
        return array

    return checked


class _OpenFile:
    """An open file that verifies its reads. It keeps reading the original if that is deleted or replaced."""

    def __init__(self, path: Path, stamp: _Stamp) -> None:
        self._path, self._stamp, self._lock = path, stamp, threading.Lock()
        self._is_cached = path.is_relative_to(cache_root() / f"v{cache.VERSION}")
        self._data = self._open(path)
        has_sums = self._is_cached and checksums.beside(path).exists()
        self._sums = self._open(checksums.beside(path)) if has_sums else None

    def _open(self, path: Path) -> int:
        try:
            descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        except FileNotFoundError:
            raise self._fault() from None
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    @cached_property
    def memory(self) -> mmap.mmap:
        return mmap.mmap(self._data, 0, access=mmap.ACCESS_READ)

    def check(self) -> None:
        if _stamp(os.fstat(self._data)) != self._stamp:
            raise self._fault()

    def read(self, start: int, end: int) -> bytes:
        if self._sums is None:
            content = self._read(self._data, start, end)
            self.check()
            return content
        block = checksums.BLOCK_BYTES
        first, last = start // block, -(-end // block)
        content = self._read(self._data, first * block, last * block)
        sums = self._read(self._sums, checksums.HEADER.size + 4 * first, checksums.HEADER.size + 4 * last)
        if checksums.of_blocks(content) != sums or len(content) < end - first * block:
            checksums.mark_damaged(self._path)
            raise self._fault()
        return content[start - first * block : end - first * block]

    def _read(self, descriptor: int, start: int, end: int) -> bytes:
        pieces = []
        with self._lock:
            os.lseek(descriptor, start, os.SEEK_SET)
            while start < end and (piece := os.read(descriptor, end - start)):
                pieces.append(piece)
                start += len(piece)
        return b"".join(pieces)

    def _fault(self) -> IsotronError:
        if self._is_cached:
            return DamagedCacheError(
                f"The cached file {self._path} is damaged or gone. The same command rebuilds it."
            )
        return ChangedFileError.of(self._path)


# Only recent files stay open, since each holds up to three descriptors.
_opened = lru_cache(128)(_OpenFile)


def _stamp(stat: os.stat_result) -> _Stamp:
    return stat.st_size, stat.st_mtime_ns
