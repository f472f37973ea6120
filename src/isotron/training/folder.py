"""The run folder: one run at a time in it, and nothing of the user's written over."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from isotron import atomic
from isotron.checkpoint import Checkpoint, Store
from isotron.config import Config
from isotron.config.loading import RUN_CONFIG, is_run_folder, run_config_text
from isotron.config.resume import timing_mark
from isotron.data import Tokenizer
from isotron.errors import InputError
from isotron.report.metrics import METRICS

_OUR_NAMES = (RUN_CONFIG, METRICS, "tokenizer", "checkpoints")
_SECONDS_TO_DIE = 1  # For a run that has just been killed.
_SECONDS_TO_SHOW = 60  # A network's file system may remember for so long that a folder was missing.


def check_folder(folder: Path) -> None:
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
def claimed(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so a killed run's never blocks its restart."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_SECONDS_TO_DIE)
    except Timeout:
        raise InputError(f"run.dir: another process is training in {folder}.") from None
    except OSError as error:
        raise InputError(f"run.dir: {folder} cannot be written: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def marked(folder: Path) -> Iterator[str]:
    """A file that other nodes can look for."""
    for left in folder.glob(".shared-*"):  # By a run that was killed.
        left.unlink()
    mark = folder / f".shared-{uuid.uuid4().hex}"
    mark.touch()
    try:
        yield mark.name
    finally:
        mark.unlink()


def check_shared(folder: Path, mark: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_SHOW
    while not (folder / mark).exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"run.dir: {folder.absolute()} on {socket.gethostname()} is not the folder that rank 0 has. "
                "All nodes must share it, as on a network file system."
            )
        time.sleep(0.2)


def describe_run(config: Config, given: Config, tokenizer: Tokenizer | None) -> None:
    folder = Path(config.run.dir)
    mark = timing_mark(given) if given.train.minutes else ""
    atomic.write_text(folder / RUN_CONFIG, run_config_text(config, given) + mark)
    if tokenizer:
        tokenizer.save(folder / "tokenizer")


def run_id(folder: Path, checkpoint: Checkpoint | None) -> str:
    """It stays the same over all starts, also those before the first checkpoint."""
    path = folder / ".id"
    known = path.read_text("ascii", "ignore").strip() if path.exists() else None
    identity = (checkpoint and checkpoint.manifest.run_id) or known or uuid.uuid4().hex[:12]
    if identity != known:
        atomic.write_text(path, identity)
    return identity
