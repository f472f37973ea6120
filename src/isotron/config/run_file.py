"""A run's own `config.yaml`: every key with its derived value, and a record of how they were derived."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from isotron.charsets import encoding_of
from isotron.config.resume import execution_keys, given_keys, settings_hash
from isotron.config.schema import Config
from isotron.config.syntax import dump_yaml, parse_override
from isotron.errors import InputError

RUN_CONFIG = "config.yaml"
FORMAT_VERSION = 2
_RECORD = "isotron_run"
_FORMAT_1_HEADER = "# isotron run config, format 1."
_MOST_BYTES = 2**22


class RunRecord(BaseModel, frozen=True):
    """The metadata that a run's `config.yaml` holds beside the config's keys."""

    format_version: int = FORMAT_VERSION
    auto_gave: list[str] = []
    """These `system` values were derived for the hardware. They are derived again on other hardware."""
    timed_for: str | None = None
    """This hashes the settings for which `train.minutes` was turned into a model shape and a length."""
    overridden: list[str] | None = None
    """These are the execution settings that the last command set. The others had their defaults."""


def run_file_text(config: Config, given: Config) -> str:
    """Return the YAML text of a resolved config. `given` is the config that it was derived from."""
    values = config.model_dump(mode="json")
    derived = {key: values["system"][key] for key, value in given.system if value == "auto"}
    usual, asked, named = Config().flat(), given.flat(), given_keys(given)
    record = RunRecord(
        overridden=[key for key in execution_keys(given) if key in named and asked[key] != usual[key]],
        auto_gave=[
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in derived.items()
            if value != "auto"
        ],
        timed_for=settings_hash(given) if given.train.minutes else None,
    )
    document = {_RECORD: record.model_dump(exclude_none=True)} | values
    return f"# `isotron train` with this file resumes the run.\n{dump_yaml(document)}"


def is_run_folder(folder: Path) -> bool:
    try:
        with (folder / RUN_CONFIG).open("rb") as file:
            data = file.read(_MOST_BYTES)
    except OSError:
        return False
    text = data.decode(encoding_of(data), "replace").removeprefix("\ufeff")
    return text.startswith(_FORMAT_1_HEADER) or f"\n{_RECORD}:" in f"\n{text}"


def split_record(
    values: dict[str, Any], text: str, origin: object
) -> tuple[dict[str, Any], RunRecord | None]:
    """Split a parsed file into the config's values and the `RunRecord`, which only a run's file has."""
    if _RECORD in values:
        try:
            record = RunRecord.model_validate(values[_RECORD])
        except ValidationError:
            raise InputError(
                f"{origin}: its section {_RECORD} is damaged. isotron writes that itself."
            ) from None
        if record.format_version > FORMAT_VERSION:
            raise InputError(
                f"{origin} has config format {record.format_version}, "
                f"and this isotron reads up to {FORMAT_VERSION}. Upgrade isotron."
            )
        return as_stored({name: section for name, section in values.items() if name != _RECORD}), record
    if text.startswith(_FORMAT_1_HEADER):
        return as_stored(values), _format_1_record(text)
    return values, None


def _format_1_record(text: str) -> RunRecord:
    """Read the record from a file of format 1, which keeps it in comments."""
    derived = re.findall(r"(?m)^  (\w+): .+  # auto gave (.*\S)", text)
    timed = re.search(r"(?m)^# Timed for the settings (\w+)", text)
    return RunRecord(
        format_version=1,
        auto_gave=[f"{key}={value}" for key, value in derived],
        timed_for=timed and timed[1],
    )


def as_stored(values: dict[str, Any]) -> dict[str, Any]:
    """Fill in keys that an older stored config lacks, with the values that its run used."""
    older = {
        "optimizer": {"muon_iterations": 5},
        "data": {"read_version": 1},
        "tokenizer": {"add_bos": False},
    }
    return values | {
        name: keys | values[name] for name, keys in older.items() if isinstance(values.get(name), dict)
    }


def reset_to_auto(values: dict[str, Any], record: RunRecord | None) -> dict[str, Any]:
    """Reset the `system` values that were derived to `auto`, unless the user has edited them since."""
    if not record or not isinstance(system := values.get("system"), dict):
        return values
    unedited = [key for key, value in map(parse_override, record.auto_gave) if system.get(key) == value]
    return values | {"system": system | dict.fromkeys(unedited, "auto")}
