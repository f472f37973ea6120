"""The run folder: one run at a time in it, and nothing of the user's written over."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from isotron import atomic
from isotron.checkpoint import Store
from isotron.config import Config
from isotron.config.loading import RUN_CONFIG, is_run_folder, run_config_text
from isotron.data import Tokenizer
from isotron.errors import InputError
from isotron.report.metrics import METRICS

_OUR_NAMES = (RUN_CONFIG, METRICS, "tokenizer", "checkpoints")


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
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"run.dir: another process is training in {folder}.") from None
    except OSError as error:
        raise InputError(f"run.dir: {folder} cannot be written: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def describe_run(config: Config, given: Config, tokenizer: Tokenizer | None) -> None:
    folder = Path(config.run.dir)
    atomic.write_text(folder / RUN_CONFIG, run_config_text(config, given))
    if tokenizer:
        tokenizer.save(folder / "tokenizer")
