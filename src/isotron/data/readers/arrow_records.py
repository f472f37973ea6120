"""Parquet and Arrow files, of which only the selected columns are read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from isotron.data.readers.columns import NumberedRows, Selection
from isotron.data.readers.decoding import is_compressed, unpacked
from isotron.data.readers.reading import Part, Reading
from isotron.data.sources.file import File
from isotron.errors import InputError

_BATCH_ROWS = 256
_JSON = "arrow.json"
_BUFFER_BYTES = 2**22


@contextmanager
def arrow_errors(file: File) -> Iterator[None]:
    """Turn errors from reading an Arrow or Parquet file into an InputError that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, EOFError, UnicodeDecodeError) as error:
        reason = str(error).split("\n")[0].rstrip(".")
        raise InputError(f"{file} is cut short, damaged or in another format: {reason}.") from None


def row_groups(file: File) -> int:
    with arrow_errors(file), file.open() as handle:
        return parquet.ParquetFile(handle).num_row_groups


def read_parquet(part: Part, reading: Reading, selection: Selection) -> NumberedRows:
    with arrow_errors(part.file), reading.open(part) as handle:
        table = parquet.ParquetFile(handle, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        names = selection.choose(_columns(table.schema_arrow))
        groups = range(table.num_row_groups) if part.row_group is None else [part.row_group]
        before = sum(table.metadata.row_group(group).num_rows for group in range(part.row_group or 0))
        batches = (
            batch
            for group in groups
            for batch in table.iter_batches(
                _BATCH_ROWS, [group], list(dict.fromkeys(names)), use_threads=False
            )
        )
        yield from enumerate(_values(batches, names, selection), before + 1)


def read_arrow(part: Part, reading: Reading, selection: Selection) -> NumberedRows:
    with arrow_errors(part.file), reading.open(part) as handle:
        if is_compressed(part.file.read(0, 8)):
            handle = unpacked(handle)
        elif not part.file.fetch:
            handle = pa.memory_map(part.file.location)  # Other columns' pages are then never touched.
        schema, batches = arrow_batches(part.file, handle)
        yield from enumerate(_values(batches, selection.choose(_columns(schema)), selection), 1)


def arrow_batches(file: File, handle: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Return the schema and record batches of an Arrow file, in the IPC file or stream format."""
    if file.read(0, 6) == b"ARROW1":
        reader = pa.ipc.open_file(handle)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    stream = pa.ipc.open_stream(handle)
    return stream.schema, iter(stream)


def _columns(schema: pa.Schema) -> dict[str, bool]:
    """Return whether each column holds text, by its name."""
    kinds = {f.name: f.type.value_type if pa.types.is_dictionary(f.type) else f.type for f in schema}
    return {name: kind in (pa.string(), pa.large_string(), pa.string_view()) for name, kind in kinds.items()}


def _values(batches: Iterator[pa.RecordBatch], names: list[str], selection: Selection) -> Iterator[list[Any]]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            columns = [_column(batch[name].slice(start, _BATCH_ROWS), selection) for name in names]
            yield from map(list, zip(*columns, strict=True))


def _column(array: pa.Array, selection: Selection) -> list[Any]:
    values = array.to_pylist()
    if selection.shape:
        values = _without_nulls(values)
    if selection.source.read_version > 1 and _JSON in str(array.type):
        values = [_decoded(value, array.type) for value in values]
    return values


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """Parse the JSON text in which `datasets` stores values of uneven types, however deep they lie."""
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == _JSON:
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _without_nulls(value: Any) -> Any:
    """Drop null fields recursively, since Arrow gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
