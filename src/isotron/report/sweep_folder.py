"""A sweep's folder: `sweep.json`, which lists its points, and `results.csv`, which has a row for each."""

import csv
import io
import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from isotron import atomic
from isotron.errors import InputError

RECORD, RESULTS, REPORT = "sweep.json", "results.csv", "report.html"
FORMAT_VERSION = 1
Value = bool | int | float | str | None
"""A swept value is a number, a truth value or null, or else it is shown as text."""


class StoredPoint(BaseModel):
    """One run of a sweep."""

    name: str
    """This names its run folder."""
    values: dict[str, Value]
    given: dict[str, Any]
    """These are all of the settings that it was given, by section."""


class SweepRecord(BaseModel):
    """Every point that a folder's commands have asked for."""

    format_version: int = FORMAT_VERSION
    keys: list[str] = []
    """These keys have been swept."""
    base: dict[str, Any] = {}
    """These are the settings that the points share, by section."""
    points: list[StoredPoint] = []


def is_number(value: Value) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_sweep_folder(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def read_record(folder: Path) -> SweepRecord:
    if not is_sweep_folder(folder):
        return SweepRecord()
    try:
        values = json.loads((folder / RECORD).read_bytes())
        if (version := values["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{folder} has sweep format {version}, and this isotron reads up to {FORMAT_VERSION}. "
                "Upgrade isotron."
            )
        record = SweepRecord.model_validate(values)
        if any(Path(point.name).name != point.name or point.name == ".." for point in record.points):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder / RECORD} is damaged, or is not the file that isotron wrote.") from None
    return record


def write_record(folder: Path, record: SweepRecord) -> None:
    atomic.write_text(folder / RECORD, json.dumps(record.model_dump(), indent=1))


def write_table(folder: Path, rows: list[dict[str, Value]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(column for row in rows for column in row)))
    writer.writerow({column: as_cell(column) for column in writer.fieldnames})
    writer.writerows({column: as_cell(value) for column, value in row.items()} for row in rows)
    atomic.write_text(folder / RESULTS, text.getvalue())


def as_cell(value: Value) -> Value:
    """Put a quote before text that a spreadsheet would take for a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return str(value).lower() if isinstance(value, bool) else value
