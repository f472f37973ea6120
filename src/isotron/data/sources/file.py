"""One data file, on this machine or elsewhere, and seekable access to its bytes."""

import hashlib
import io
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from isotron import atomic
from isotron.data import cache, checksums
from isotron.data.sources.blocks import BlockCache, Fetch
from isotron.errors import ChangedFileError, InputError, notice
from isotron.progress import progress

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_BYTES_A_REQUEST = 2**24


@dataclass(frozen=True)
class File:
    """A local or remote data file that can be read at any offset."""

    location: str
    """This is the path or URL, as messages show it."""
    size: int
    version: str = ""
    """This changes when the file does. It is a timestamp or a server's tag, such as an ETag."""
    fetch: Fetch | None = field(default=None, compare=False)
    """This reads a remote file's bytes. It is None for a local file."""
    blocks: BlockCache | None = field(default=None, compare=False)
    tag: str = ""
    """This is the part of `version` that best identifies the content: an ETag, a hash or the write time."""

    @classmethod
    def local(cls, path: Path) -> "File":
        stat = path.stat()
        return cls(
            str(path), stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}", tag=str(stat.st_mtime_ns)
        )

    def __str__(self) -> str:
        return self.location

    @cached_property
    def path(self) -> PurePosixPath:
        if self.location.startswith(("http://", "https://")):
            return PurePosixPath(unquote(urlsplit(self.location).path))
        return PurePosixPath(self.location if self.fetch else Path(self.location).as_posix())

    @cached_property
    def suffix(self) -> str:
        """Return the suffix in lower case, ignoring a compression suffix such as `.gz`."""
        name = PurePosixPath(self.path.name.lower())
        return PurePosixPath(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix

    def open(self, start: int = 0, end: int | None = None) -> IO[bytes]:
        """Open the file, or a byte range of it as a file of its own."""
        if self.fetch or start or end is not None:
            return _ByteRange(self, start, self.size if end is None else end)  # type: ignore[return-value]
        try:
            return io.BufferedReader(_Unchanging(self))
        except OSError as error:
            raise InputError(f"{self} cannot be read: {error.strerror}.") from None

    def read(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        if start >= end:
            return b""
        if self.fetch and self.blocks and self.version:
            return self.blocks.read(self.identity(), self.size, self.fetch, start, end)
        if self.fetch:
            return self.fetch(start, end)
        with self.open() as handle:
            handle.seek(start)
            return handle.read(end - start)

    def identity(self) -> str:
        """Hash the content. For a remote file, hash its location, size and version, to save a download."""
        if self.fetch:
            return cache.digest(self.location, self.size, self.version or self.read(0, 2**16).hex())

        def content_hash() -> str:
            with self.open() as handle:
                return hashlib.file_digest(handle, "sha256").hexdigest()  # type: ignore[call-overload]

        return cache.remembered(Path(self.location), "sha256", content_hash)

    def on_disk(self) -> Path:
        """Return a local path to the file. A remote file is first downloaded into the cache."""
        if not self.fetch:
            return Path(self.location)
        path = cache.entry("downloads", self.identity())
        with cache.building(path):
            if path.exists() and not checksums.beside(path).exists() and path.stat().st_size == self.size:
                checksums.record(path)  # Cache version 1 had no checksums at first.
            if not checksums.is_intact(path):
                if path.exists():
                    notice(f"The cached copy of {self} is damaged, and is downloaded again.")
                self._download(self.fetch, path)
        return path

    def _download(self, fetch: Fetch, path: Path) -> None:
        with (
            progress(f"Downloading {self}", self.size) as report,
            atomic.new_file(path) as scratch,
            scratch.open("wb") as copy,
        ):
            for start in range(0, self.size, _BYTES_A_REQUEST):
                copy.write(fetch(start, min(self.size, start + _BYTES_A_REQUEST)))
                report(start)
        checksums.record(path)


def exactly(data: bytes, start: int, end: int) -> bytes:
    """Return `data`, or raise an error that is worth a retry if it is not as long as the requested range."""
    if len(data) != end - start:
        raise ConnectionError(f"{len(data):,} bytes came where {end - start:,} were asked for")
    return data


class _Unchanging(io.FileIO):
    """A local file whose reads fail once it is not the file that was listed."""

    def __init__(self, file: File) -> None:
        super().__init__(file.location)
        self._file = file

    def readinto(self, room: Any) -> int | None:
        count = super().readinto(room)
        self._check()
        return count

    def readall(self) -> bytes:
        content = super().readall()
        self._check()
        return content

    def _check(self) -> None:
        stat, file = os.fstat(self.fileno()), self._file
        if file.tag and (stat.st_size, str(stat.st_mtime_ns)) != (file.size, file.tag):
            raise ChangedFileError.of(file)


class _ByteRange(io.RawIOBase):
    """A range of a file's bytes, as a file. Sequential remote reads grow, since hubs limit requests."""

    def __init__(self, file: File, start: int, end: int) -> None:
        self._file, self._start, self._size = file, start, end - start
        self._position = 0
        self._reads_ahead = bool(file.fetch)
        self._ahead = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position:
            # A reader that jumps, as Parquet's does, knows which bytes it needs.
            self._position, self._ahead, self._reads_ahead = position, memoryview(b""), False
        return position

    def readinto(self, room: Any) -> int:
        wanted = max(0, min(len(room), self._size - self._position))
        if (lacking := wanted - len(self._ahead)) > 0:
            start = self._position + len(self._ahead)
            more = min(_BYTES_A_REQUEST, 7 * self._position) if self._reads_ahead else 0
            end = min(self._size, start + max(lacking, more))
            self._ahead = memoryview(
                bytes(self._ahead) + self._file.read(self._start + start, self._start + end)
            )
        count = min(wanted, len(self._ahead))
        room[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        self._position += count
        return count
