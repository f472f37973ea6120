"""The cache folder: its entries' names, their locks, and facts remembered about large files."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from isotron import atomic
from isotron.cache_folder import cache_root
from isotron.errors import InputError, log

VERSION = 1
"""This versions the layout of every entry, and the rules by which text becomes tokens."""

_WORTH_REMEMBERING_BYTES = 2**26
_SIGNATURE = "Signature: 8a477f597d28d172789f06886806bc55\n"  # Backup tools skip a folder with this tag.


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def entry(kind: str, *key: object) -> Path:
    """Return the path of the cache entry for `key`, and create its parent folder."""
    folder = cache_root() / f"v{VERSION}" / kind
    if not folder.is_dir():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            atomic.write_text(folder.parent / "CACHEDIR.TAG", _SIGNATURE)
        except OSError as error:
            raise InputError(
                f"The cache folder {cache_root()} cannot be written: {error.strerror}. "
                "Set ISOTRON_CACHE to a folder that can."
            ) from None
    return folder / digest(*key)


@contextmanager
def building(path: Path) -> Iterator[None]:
    """Hold an entry's lock, so that only this process builds it. A killed process releases its lock."""
    lock = FileLock(f"{path}.lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process that is preparing the same data")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def remembered(path: Path, fact: str, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, a JSON value about a file. A large file's is cached until the file changes."""
    stat = path.stat()
    if stat.st_size < _WORTH_REMEMBERING_BYTES:
        return compute()
    key = fact, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return remembered_by(stat.st_size, key, compute)


def remembered_by(size: int, key: tuple[object, ...], compute: Callable[[], Any]) -> Any:
    """Return `compute()`, a JSON value about `size` bytes. If those are many, it is cached under `key`."""
    if size < _WORTH_REMEMBERING_BYTES:
        return compute()
    note = entry("facts", *key)
    try:
        return json.loads(note.read_bytes())
    except (OSError, ValueError):
        atomic.write_text(note, json.dumps(value := compute()))
        return value
