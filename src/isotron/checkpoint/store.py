"""A run's checkpoints: publishing one by a rename, finding the newest whole one, and retention."""

import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from isotron import atomic
from isotron.checkpoint.manifest import MANIFEST, Checkpoint, DamagedError, Manifest
from isotron.errors import InputError, IsotronError, notice


class Store:
    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def folders(self) -> list[Path]:
        """From the oldest to the newest."""
        return sorted(path for path in self.folder.glob("step_*") if re.fullmatch(r"step_\d{9,}", path.name))

    def whole(self) -> list[Checkpoint]:
        found = []
        for folder in self.folders():
            with suppress(DamagedError):
                found.append(Checkpoint.read(folder))
        return found

    def latest(self) -> Checkpoint | None:
        faults = []
        for folder in reversed(self.folders()):
            try:
                checkpoint = Checkpoint.read(folder)
            except DamagedError as fault:
                faults.append(str(fault))
                continue
            if faults:
                notice(f"{' '.join(faults)} Using {folder.name} instead.")
            return checkpoint
        if faults:
            raise InputError(
                "\n".join([*faults, "No checkpoint is whole. Restore one, or set another run.dir."])
            )
        return None

    def best(self) -> list[Checkpoint]:
        """The validated ones, from the lowest loss up."""
        validated = [found for found in self.whole() if found.manifest.val_loss is not None]
        return sorted(validated, key=lambda found: found.manifest.val_loss or 0)

    def save(self, manifest: Manifest, write: Callable[[Path], None]) -> Path:
        """`write` fills a folder, which appears under its name only when it is complete and on the disk."""
        folder = self.folder / f"step_{manifest.step:09d}"
        try:
            for leftover in self.folder.glob(f".step_*{atomic.PARTIAL}"):
                shutil.rmtree(leftover)
            if folder.exists():  # A damaged one, which the resume passed over.
                folder.rename(f"{folder}.damaged-{time.time_ns()}")
            with atomic.new_folder(folder) as scratch:
                write(scratch)
                paths = sorted(path for path in scratch.rglob("*") if path.is_file())
                sizes = {path.relative_to(scratch).as_posix(): path.stat().st_size for path in paths}
                (scratch / MANIFEST).write_text(
                    manifest.model_copy(update={"files": sizes}).model_dump_json(indent=1), "utf-8"
                )
        except OSError as error:
            raise IsotronError(
                f"{folder} could not be saved: {error.strerror or error}. The earlier checkpoints are whole."
            ) from None
        return folder

    def prune(self, keep_last: int, keep_best: int) -> None:
        whole = self.whole()
        regular = [found for found in whole if not found.manifest.only_as_best]
        kept = {found.folder for found in whole[-1:] + regular[-keep_last:] + self.best()[:keep_best]}
        for found in whole:
            if found.folder not in kept:
                atomic.remove_folder(found.folder)


def find_checkpoint(path: Path, best: bool = False) -> Checkpoint:
    """From a checkpoint's folder, or a run's."""
    if (path / MANIFEST).exists() or re.fullmatch(r"step_\d+", path.name):
        if not path.is_dir():
            raise InputError(f"{path} does not exist.")
        return Checkpoint.read(path)
    store = Store(path.parent if path.name == "checkpoints" and not (path / "config.yaml").exists() else path)
    if not (latest := store.latest()):
        raise InputError(
            f"{path} holds neither an isotron checkpoint nor a config.json. Give a run folder, one of its "
            "checkpoints, a Hugging Face folder or a hub id."
        )
    if best and not store.best():
        raise InputError(f"No checkpoint of {path} was validated, so none is the best.")
    return store.best()[0] if best else latest
