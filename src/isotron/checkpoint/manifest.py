"""A checkpoint's manifest, the integrity checks of its files, and the rules for which checkpoints to keep."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from isotron.config import Config
from isotron.config.run_file import as_stored
from isotron.config.validation import validate
from isotron.errors import InputError, refuse_lfs_file

FORMAT_VERSION = 3
"""Version 1 has no checksums, and none of the fields that have a default."""
MANIFEST = "manifest.json"
_SEAL = "manifest_sha256"


class DamagedError(InputError):
    """A checkpoint is incomplete or corrupt."""


class Manifest(BaseModel, frozen=True):
    """Everything in a checkpoint that is not a tensor, with the sizes and checksums of its files."""

    format_version: int = FORMAT_VERSION
    step: int
    tokens_seen: int
    config: dict[str, Any]
    """This is the resolved config."""
    hardware: str
    cursor: dict[str, Any]
    fingerprints: dict[str, Any]
    """These are the fingerprints of the data and the tokenizer, by config key."""
    val_loss: float | None
    """This is None if the step was not validated."""
    only_as_best: bool
    """If true, it was saved only for its validation loss, and does not count towards `keep_last`."""
    run_id: str | None = None
    permanent: bool = False
    doubtful: bool = False
    """If true, its last step was skipped or diverged, so it never displaces an earlier checkpoint."""
    transient: bool = False
    """If true, a sweep has only paused here. A resume may use it, but a rollback or `keep_last` does not."""
    assessed: bool = True
    """This is false if the run stopped during this step's evaluation, which a resume then runs."""
    detours: list[dict[str, Any]] = []
    """These hold the data cursor at a branch's start and after each rollback. A rollback has a `number`."""
    files: dict[str, int] = {}
    """This maps each file's name to its size in bytes."""
    sha256: dict[str, str] = {}

    @property
    def rollbacks(self) -> int:
        return count_rollbacks(self.detours)

    def sealed(self) -> str:
        """Return the manifest as JSON, with a checksum of its own content."""
        values = self.model_dump(mode="json")
        return json.dumps(values | {_SEAL: _seal(values)}, indent=1)

    @classmethod
    def parse(cls, text: bytes, place: object) -> "Manifest":
        """Parse a manifest and verify its checksum. `place` names the checkpoint in error messages."""
        try:
            values = json.loads(text)
            seal, version = values.pop(_SEAL, None), values["format_version"]
            if seal != _seal(values) and (seal or 1 < version <= FORMAT_VERSION):
                raise DamagedError(f"{place} is damaged: {MANIFEST} does not match its checksum.")
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{place} has checkpoint format {version}, "
                    f"and this isotron reads up to {FORMAT_VERSION}. Upgrade isotron."
                )
            manifest = cls.model_validate(values)
            if any(Path(name).is_absolute() or ".." in Path(name).parts for name in manifest.files):
                raise ValueError
        except (ValidationError, ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError(f"{place} is damaged: {MANIFEST} cannot be read.") from None
        return manifest


def count_rollbacks(detours: list[dict[str, Any]]) -> int:
    return sum("number" in detour for detour in detours)


def _seal(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    """A local checkpoint folder, with its manifest."""

    folder: Path
    manifest: Manifest

    @cached_property
    def config(self) -> Config:
        return validate(as_stored(self.manifest.config))

    @classmethod
    def read(cls, folder: Path, verify: bool = True) -> "Checkpoint":
        """Open a checkpoint, or raise DamagedError. Without `verify`, only the files' sizes are checked."""
        try:
            manifest = Manifest.parse((folder / MANIFEST).read_bytes(), folder)
            check_files(folder, manifest, verify, folder)
        except OSError as error:
            raise DamagedError(
                f"{folder} is damaged: {Path(error.filename or '').name}: {error.strerror}."
            ) from None
        return cls(folder, manifest)


def check_files(folder: Path, manifest: Manifest, verify: bool, place: object) -> None:
    """Raise DamagedError if a file has the wrong size or, with `verify`, the wrong checksum."""
    for name, size in manifest.files.items():
        if (found := (folder / name).stat().st_size) != size:
            refuse_lfs_file(folder / name)
            raise DamagedError(f"{place} is damaged: {name} has {found:,} bytes of {size:,}.")
    if not verify:
        return
    for name, expected in manifest.sha256.items():
        if checksum(folder / name) != expected:
            raise DamagedError(f"{place} is damaged: {name} does not match its checksum.")


def folder_name(step: int) -> str:
    return f"step_{step:09d}"


def best_first(manifests: list[Manifest]) -> list[Manifest]:
    """Rank by validation loss. Checkpoints from before the last change of length or RoPE are left out."""
    validated = [manifest for manifest in manifests if manifest.val_loss is not None]
    if newest := max(validated, key=lambda manifest: manifest.step, default=None):
        stages = newest.config.get("data", {}).get("stages") or ()
        changes = (
            one["start_step"]
            for one in stages
            if one.keys() & {"sequence_length", "rope_theta", "rope_scaling"}
        )
        since = max((start for start in changes if start <= newest.step), default=0)
        validated = [manifest for manifest in validated if manifest.step >= since]
    return sorted(validated, key=lambda manifest: (manifest.val_loss or 0, manifest.step))


def current(manifests: list[Manifest]) -> list[Manifest]:
    """Return the manifests in step order, without those that a rollback has undone."""
    detours = max(manifests, key=lambda manifest: manifest.rollbacks).detours if manifests else []

    def is_undone(manifest: Manifest) -> bool:
        later = (detour for detour in detours if detour.get("number", 0) > manifest.rollbacks)
        return any(detour["cursor"]["step"] < manifest.step for detour in later)

    return sorted((one for one in manifests if not is_undone(one)), key=lambda manifest: manifest.step)


def retained(
    manifests: list[Manifest], keep_last: int | str, keep_best: int, last_good_step: float = math.inf
) -> set[int]:
    """Return the steps to keep: the last and the best ones, the permanent ones, and two to resume from.

    Those two are the newest, and the newest that is not `doubtful` and no later than `last_good_step`.
    """
    newest = current(manifests)[-1:]
    manifests = [manifest for manifest in current(manifests) if not manifest.transient]
    regular = [manifest for manifest in manifests if not (manifest.only_as_best or manifest.doubtful)]
    last = regular[-keep_last:] if isinstance(keep_last, int) else manifests
    best = best_first(manifests)[:keep_best]
    permanent = [manifest for manifest in manifests if manifest.permanent]
    sound = [manifest for manifest in manifests if not manifest.doubtful and manifest.step <= last_good_step]
    return {manifest.step for manifest in (*last, *best, *permanent, *newest, *manifests[-1:], *sound[-1:])}
