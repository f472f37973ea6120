"""Turns data that a Python program passes, such as a list of records, into a file that a config can name.

The file lies in the cache under a hash of its content, so every process and every later start finds the same.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from isotron import atomic
from isotron.cache_folder import cache_root
from isotron.config.sources import Source
from isotron.errors import InputError

_SOURCE_KEYS = ("data.train", "data.val", "data.test")
_CONTENT = {"text", "content", "code", "messages", "conversations", "instruction", "prompt", "input_ids"}
"""A dictionary with one of these is a record, even if it has a `path` as a source does."""


def with_records_as_files(key: str, value: Any) -> Any:
    """Return an override's value, with a file's path in place of any data that is held in memory."""
    if key == "data.stages" and isinstance(value, list | tuple):
        return [
            {**stage, "train": _sources(key, stage["train"])}
            if isinstance(stage, Mapping) and "train" in stage
            else stage
            for stage in value
        ]
    return _sources(key, value) if key in _SOURCE_KEYS else value


def _sources(key: str, value: Any) -> Any:
    if value is None or isinstance(value, str | os.PathLike | bool | int | float):
        return value
    if isinstance(value, Mapping):
        if "path" in value:
            return {**value, "path": _sources(key, value["path"])}
        if any(map(_is_table, value.values())):
            raise InputError(f"{key}: the dataset has the splits {', '.join(value)}. Pass one of them.")
        if value and all(isinstance(column, list) for column in value.values()):
            raise InputError(f"{key}: found a dictionary of columns. Pass datasets.Dataset.from_dict of it.")
        return value
    if isinstance(value, list | tuple) and not any(map(_is_record, value)):
        if key == "data.train" and any(isinstance(item, str) and "\n" in item for item in value):
            raise InputError(f"{key}: a list of texts is a list of paths. Pass documents as {{'text': ...}}.")
        return [_sources(key, item) for item in value]
    if isinstance(value, list | tuple) or _is_table(value):
        return str(_stored(key, value))
    if hasattr(value, "tolist"):
        return _sources(key, value.tolist())
    raise InputError(
        f"{key}: found a {type(value).__name__}, but data must be a path, a list of records, "
        "a datasets.Dataset or a DataFrame. A run reads its data again when it resumes, so make it a list."
    )


def _is_record(item: Any) -> bool:
    if not isinstance(item, Mapping) or item.keys() <= Source.model_fields.keys():
        return False
    return "path" not in item or bool(_CONTENT & item.keys())


def _is_table(value: Any) -> bool:
    is_dataset = hasattr(value, "num_rows") and hasattr(value, "column_names")
    return (is_dataset or hasattr(value, "columns")) and not isinstance(value, Mapping)


def _stored(key: str, data: Any) -> Path:
    """Write the data to the cache, and return its path. Arrow's tables stay Arrow, with their types."""
    root, is_arrow = cache_root() / "records", hasattr(data, "num_rows")
    with atomic.naming(root):
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as folder:
            scratch = Path(folder, "records.arrow" if is_arrow else "records.jsonl")
            with scratch.open("w+b") as file:
                if is_arrow:
                    _write_arrow(data, file)
                else:
                    _write_lines(key, _rows(data), file)
                file.flush()
                os.fsync(file.fileno())
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
            path = root.absolute() / digest / scratch.name
            if not path.is_file() or path.stat().st_size != scratch.stat().st_size:
                path.parent.mkdir(exist_ok=True)
                scratch.replace(path)
    return path


def _write_arrow(data: Any, file: IO[bytes]) -> None:
    """Write a `datasets.Dataset` in the order that its shuffles and filters give, or an Arrow table."""
    import pyarrow as pa

    is_table = isinstance(data, pa.Table)
    tables = [data] if is_table else data.with_format("arrow").iter(1024)
    with pa.ipc.new_stream(file, data.schema if is_table else data.features.arrow_schema) as writer:
        for table in tables:
            writer.write_table(table.combine_chunks())


def _rows(data: Any) -> Iterable[Any]:
    if hasattr(data, "notna"):  # pandas has NaN, NA and NaT for an empty cell.
        return data.astype(object).where(data.notna(), None).to_dict("records")
    return data.to_dicts() if hasattr(data, "to_dicts") else data


def _write_lines(key: str, records: Iterable[Any], file: IO[bytes]) -> None:
    for number, record in enumerate(records, 1):
        try:
            if not isinstance(record, Mapping):
                raise TypeError(f"it is a {type(record).__name__}, not a dictionary")
            file.write(json.dumps(dict(record), default=_plain).encode() + b"\n")
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{key}: record {number:,} cannot be stored as JSON: {error}.") from None


def _plain(value: Any) -> Any:
    """Convert arrays, dates and paths to what JSON has."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat") or isinstance(value, os.PathLike):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")
