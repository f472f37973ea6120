"""The run folder: whether it may be used, its lock, and the check that all nodes share it."""

import json
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from isotron import atomic
from isotron.checkpoint.store import LOCK, Store
from isotron.config.run_file import RUN_CONFIG, is_run_folder
from isotron.errors import InputError, log
from isotron.report.metrics import METRICS

STOPPING = ".stopping"
"""This file says that the process which holds the lock is saving, and will exit."""
_OUR_NAMES = (RUN_CONFIG, METRICS, "tokenizer", "checkpoints")
_SECONDS_TO_DIE = 1  # A run that has just been killed may hold the lock for so long.
_SECONDS_TO_STOP = 600
_SECONDS_TO_SHOW = 60  # A network file system may cache for so long that a file was missing.


def check_folder(folder: Path) -> None:
    """Refuse a run folder that cannot be written, or in which other files would be overwritten."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(
            f"run.dir: {folder} cannot be made, since {nearest} is not a folder that can be written."
        )
    if not is_run_folder(folder) and not Store(folder).folders():
        for name in _OUR_NAMES:
            if (folder / name).exists():
                raise InputError(
                    f"run.dir: {folder} holds a {name} that is not a run's, and would be written over. "
                    "Choose another folder."
                )


@contextmanager
def claimed(folder: Path, writes: bool = True) -> Iterator[None]:
    """Lock the run folder. The operating system holds the lock, so a killed run never blocks its restart.

    A command that is refused, or only reads, leaves neither the lock's file nor an empty folder behind.
    """
    lock = FileLock(path := folder / LOCK)
    made = list(takewhile(lambda place: not place.exists(), [path, *path.parents]))
    try:
        _acquire(lock, folder)
    except OSError as error:
        raise InputError(f"run.dir: {folder} cannot be written: {error.strerror}.") from None
    has_failed = True
    try:
        yield
        has_failed = False
    finally:
        with suppress(OSError):
            (folder / STOPPING).unlink(missing_ok=True)
            if made and (has_failed or not writes):
                path.unlink()
        lock.release()
        with suppress(OSError):
            for place in made[1:]:
                place.rmdir()


def _acquire(lock: FileLock, folder: Path) -> None:
    """Take the lock. A run that is already stopping is waited for."""
    for second in range(_SECONDS_TO_STOP):
        was_stopping = (folder / STOPPING).exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=_SECONDS_TO_DIE)
            (folder / STOPPING).unlink(missing_ok=True)
            return
        except FileNotFoundError:  # A command that was refused has removed the folder that it made.
            continue
        except Timeout:
            if not (was_stopping or (folder / STOPPING).exists()):
                break
        if second == 0:
            log.info("Waiting for the last run in %s to finish its save", folder)
    raise InputError(f"run.dir: another process is training in {folder}.")


@contextmanager
def marked(folder: Path, listings: dict[str, Any]) -> Iterator[str]:
    """Create a marker file that other nodes can look for, with the remote data's listings. Yield its name."""
    for left in folder.glob(".shared-*"):  # A killed run may have left some.
        left.unlink()
    mark = folder / f".shared-{uuid.uuid4().hex}"
    atomic.write_text(mark, json.dumps(listings))
    try:
        yield mark.name
    finally:
        mark.unlink()


def check_shared(folder: Path, mark: str) -> dict[str, Any]:
    """Return the listings in the main rank's marker file, and raise if this node never sees that."""
    deadline = time.monotonic() + _SECONDS_TO_SHOW
    while not (folder / mark).exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"run.dir: {folder.absolute()} on {socket.gethostname()} is not the folder that rank 0 has. "
                "All nodes must share it, as on a network file system."
            )
        time.sleep(0.2)
    return json.loads((folder / mark).read_bytes())
