"""Atomic writes of files and folders: a crash leaves the result either complete or absent."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make a write error in the block name `path`. Otherwise it names no file, or only a scratch file."""
    try:
        yield
    except OSError as error:
        written = error.filename2 or error.filename  # A failed copy has its source first.
        if error.errno in _OF_THE_DISK and (not written or PARTIAL in str(written)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which replaces `path` when the block ends without an error."""
    scratch = _beside(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with naming(path):
            yield scratch
            sync(scratch)
            scratch.replace(path)
            sync(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with new_file(path) as scratch:
        scratch.write_bytes(text.encode("utf-8", "backslashreplace"))


@contextmanager
def new_folder(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a scratch folder, which becomes `path` when the block ends without an error."""
    scratch = scratch or _beside(path)
    try:
        with naming(path):
            scratch.mkdir(parents=True, exist_ok=True)
            yield scratch
            for item in [*scratch.rglob("*"), scratch]:
                sync(item)
            scratch.rename(path)
            sync(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a half-deleted folder never has its own name."""
    shutil.rmtree(path.rename(_beside(path)), ignore_errors=True)
