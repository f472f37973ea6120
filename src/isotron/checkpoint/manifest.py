"""A checkpoint's manifest: everything about the run that is not a tensor."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from isotron.config import Config
from isotron.config.validation import validate
from isotron.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Manifest(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    step: int
    tokens_seen: int
    config: dict[str, Any]
    """Resolved."""
    hardware: str
    cursor: dict[str, Any]
    fingerprints: dict[str, Any]
    """Of the data and the tokenizer, by config key."""
    val_loss: float | None
    """If this step was validated."""
    only_as_best: bool
    """Saved only for its validation loss, so that it is not one of the last N."""
    files: dict[str, int] = {}
    """Sizes in bytes."""


class DamagedError(InputError):
    """A checkpoint that is not whole."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @cached_property
    def config(self) -> Config:
        return validate(self.manifest.config)

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        try:
            values = json.loads((folder / MANIFEST).read_bytes())
            if values["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has checkpoint format {values['format_version']}, and this isotron "
                    "reads up to "
                    f"{FORMAT_VERSION}. Upgrade isotron."
                )
            manifest = Manifest.model_validate(values)
            for name, size in manifest.files.items():
                if (found := (folder / name).stat().st_size) != size:
                    raise DamagedError(f"{folder} is damaged: {name} has {found:,} bytes of {size:,}.")
        except OSError as error:
            raise DamagedError(
                f"{folder} is damaged: {Path(error.filename).name}: {error.strerror}."
            ) from None
        except (ValidationError, ValueError, KeyError, TypeError):
            raise DamagedError(f"{folder} is damaged: {MANIFEST} cannot be read.") from None
        return cls(folder, manifest)
