"""A run's local checkpoints: saving one atomically, finding the newest intact one, and retention."""

import math
import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from isotron import atomic
from isotron.checkpoint.manifest import (
    MANIFEST,
    Checkpoint,
    DamagedError,
    Manifest,
    best_first,
    checksum,
    folder_name,
    retained,
)
from isotron.config.run_file import RUN_CONFIG
from isotron.errors import InputError, IsotronError, notice

LOCK, RUN_ID = ".lock", ".id"
"""The process that trains in a run folder locks the first of these files. The second holds the run's id."""


class Store:
    """The `checkpoints` folder of a run."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "checkpoints"

    def folders(self) -> list[Path]:
        """Return the checkpoint folders, from the oldest to the newest."""
        return sorted(path for path in self.folder.glob("step_*") if re.fullmatch(r"step_\d{9,}", path.name))

    def whole(self) -> list[Checkpoint]:
        """Return the checkpoints whose files have the right sizes. Checksums are not verified."""
        found = []
        for folder in self.folders():
            with suppress(DamagedError):
                found.append(Checkpoint.read(folder, verify=False))
        return found

    def latest(self, verify: bool = True) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None if none was saved. Raise if all are damaged."""
        return self.chosen(*self.newest(verify))

    def newest(self, verify: bool = True) -> tuple[Checkpoint | None, list[str]]:
        """Return the newest intact checkpoint, and a message for each damaged one after it."""
        faults: list[str] = []
        for folder in reversed(self.folders()):
            try:
                return Checkpoint.read(folder, verify), faults
            except DamagedError as fault:
                faults.append(str(fault))
        return None, faults

    @staticmethod
    def chosen(checkpoint: Checkpoint | None, faults: list[str]) -> Checkpoint | None:
        """Return `checkpoint`, and report the damaged ones that were skipped. Raise if all are damaged."""
        if faults and not checkpoint:
            raise InputError(
                "\n".join([*faults, "No checkpoint is whole. Restore one, or set another run.dir."])
            )
        if faults and checkpoint:
            notice(f"{' '.join(faults)} Using {checkpoint.folder.name} instead.")
        return checkpoint

    def best(self) -> list[Checkpoint]:
        """Return the checkpoints that have a validation loss, from the lowest loss up."""
        whole = {found.manifest.step: found for found in self.whole()}
        return [whole[manifest.step] for manifest in best_first([found.manifest for found in whole.values()])]

    def set_aside(self, folder: Path) -> None:
        """Rename a checkpoint folder out of the way, if it exists. A damaged one is never deleted."""
        if folder.exists():
            folder.rename(f"{folder}.damaged-{time.time_ns()}")

    def save(self, manifest: Manifest, write: Callable[[Path], object], scratch: Path | None = None) -> Path:
        """Save a checkpoint, whose folder gets its name only once it is complete and flushed to disk.

        `write` fills a temporary folder, and may return the checksums of some files. `scratch` names that
        folder, if other processes write there too.
        """
        folder = self.folder / folder_name(manifest.step)
        try:
            for leftover in set(self.folder.glob(f".step_*{atomic.PARTIAL}")) - {scratch}:
                shutil.rmtree(leftover, ignore_errors=True)
            self.set_aside(folder)
            with atomic.new_folder(folder, scratch) as scratch:
                written = write(scratch)
                known = written if isinstance(written, dict) else {}
                files = [path for path in sorted(scratch.rglob("*")) if path.is_file()]
                paths = {path.relative_to(scratch).as_posix(): path for path in files}
                sizes = {name: path.stat().st_size for name, path in paths.items()}
                sums = {name: known.get(name) or checksum(path) for name, path in paths.items()}
                sealed = manifest.model_copy(update={"files": sizes, "sha256": sums}).sealed()
                (scratch / MANIFEST).write_text(sealed, "utf-8")
        except OSError as error:
            raise self.failure(manifest.step, error) from None
        return folder

    def failure(self, step: int, error: Exception) -> IsotronError:
        """Build the error that reports a failed save."""
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        advice = " Free some space, or keep fewer checkpoints." if re.search("space|quota", reason) else ""
        return IsotronError(
            f"{self.folder / folder_name(step)} could not be saved: {reason}. "
            f"The earlier checkpoints are whole.{advice}"
        )

    def amend(self, step: int, changes: dict[str, Any]) -> None:
        """Change fields in the manifest of a checkpoint that is already saved."""
        found = Checkpoint.read(self.folder / folder_name(step), verify=False)
        atomic.write_text(found.folder / MANIFEST, found.manifest.model_copy(update=changes).sealed())

    def prune(
        self, keep_last: int | str, keep_best: int, spare: int | None = None, last_good_step: float = math.inf
    ) -> None:
        """Delete the checkpoints that `retained` does not keep, except for step `spare`, which is in use."""
        whole = self.whole()
        kept = retained([found.manifest for found in whole], keep_last, keep_best, last_good_step) | {spare}
        for found in whole:
            if found.manifest.step not in kept:
                atomic.remove_folder(found.folder)


def find_checkpoint(path: Path, best: bool = False) -> Checkpoint:
    """Return the checkpoint at `path`, or the newest or best one if `path` is a run folder."""
    if (path / MANIFEST).exists() or re.fullmatch(r"step_\d+", path.name):
        if not path.is_dir():
            raise InputError(f"{path} does not exist.")
        return Checkpoint.read(path)
    store = Store(path.parent if path.name == "checkpoints" and not (path / RUN_CONFIG).exists() else path)
    if best:
        for found in store.best():
            try:
                return Checkpoint.read(found.folder)
            except DamagedError as fault:
                notice(f"{fault} Using the next best.")
    if not (latest := store.latest()):
        raise InputError(
            f"{path} holds neither an isotron checkpoint nor a config.json. "
            "Give a run folder, one of its checkpoints, a Hugging Face folder or a hub id."
        )
    if best:
        raise InputError(f"No checkpoint of {path} was validated, so none is the best.")
    return latest
