"""One data file, on this machine or elsewhere, and seekable access to its bytes."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from isotron import atomic
from isotron.data import cache
from isotron.errors import InputError
from isotron.progress import progress

Fetch = Callable[[int, int], bytes]
"""This takes a start and an end offset, and returns exactly those bytes."""

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_COPY_BYTES = 2**24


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

    @classmethod
    def local(cls, path: Path) -> "File":
        stat = path.stat()
        return cls(str(path), stat.st_size, f"{stat.st_mtime_ns} {stat.st_ctime_ns}")

    def __str__(self) -> str:
        return self.location

    @property
    def path(self) -> PurePosixPath:
        if self.location.startswith(("http://", "https://")):
            return PurePosixPath(unquote(urlsplit(self.location).path))
        return PurePosixPath(self.location if self.fetch else Path(self.location).as_posix())

    @property
    def suffix(self) -> str:
        """Return the suffix in lower case, ignoring a compression suffix such as `.gz`."""
        name = PurePosixPath(self.path.name.lower())
        return PurePosixPath(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix

    def open(self, start: int = 0, end: int | None = None) -> IO[bytes]:
        """Open the file, or a byte range of it as a file of its own. Each remote read is one request."""
        if self.fetch or start or end is not None:
            return _ByteRange(self.read, start, self.size if end is None else end)  # type: ignore[return-value]
        try:
            return Path(self.location).open("rb")
        except OSError as error:
            raise InputError(f"{self} cannot be read: {error.strerror}.") from None

    def read(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        if start >= end:
            return b""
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
            if not path.exists():
                with (
                    progress(f"Downloading {self}", self.size) as report,
                    atomic.new_file(path) as scratch,
                    scratch.open("wb") as copy,
                ):
                    for start in range(0, self.size, _COPY_BYTES):
                        copy.write(self.read(start, start + _COPY_BYTES))
                        report(start)
        return path


class _ByteRange(io.RawIOBase):
    def __init__(self, fetch: Fetch, start: int, end: int) -> None:
        self._fetch = fetch
        self._start = start
        self._size = end - start
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, room: Any) -> int:
        end = min(self._size, self._position + len(room))
        data = self._fetch(self._start + self._position, self._start + end)
        room[: len(data)] = data
        self._position += len(data)
        return len(data)
