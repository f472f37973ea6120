"""JSON Lines and JSON arrays, a record at a time."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from isotron.config.sources import Source
from isotron.data.readers.columns import NumberedRows, Selection, find_column
from isotron.data.readers.decoding import first_text, text_blocks, text_lines
from isotron.data.readers.reading import RECORD_LIMIT, Part, Reading, too_large
from isotron.data.sources.file import File
from isotron.errors import InputError

_SAMPLED_RECORDS = 100
_MOST_LAYOUTS = 256
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)


def is_by_lines(file: File, source: Source) -> bool:
    """Return whether a file is JSON Lines, by content: `.json` often holds lines, and `.jsonl` may not."""
    return not re.match(r"\s*(\[|\{\s*[\r\n])", first_text(file, source))


def read_json(part: Part, reading: Reading, selection: Selection) -> NumberedRows:
    by_lines = part.start or is_by_lines(part.file, reading.source)
    records = _as_objects((_lines if by_lines else _values)(part, reading), part, reading)
    if selection.takes_whole_records:
        yield from ((line, [record]) for line, record in records)
    else:
        yield from selected(records, selection)


def selected(records: Iterator[tuple[int, Any]], selection: Selection) -> NumberedRows:
    """Choose the columns from the first records' keys, and yield every record's values of them."""
    sample = list(islice(records, _SAMPLED_RECORDS))
    if not sample:
        return
    columns: dict[str, bool] = {}
    for _, record in sample:
        for name, value in record.items():
            columns[name] = columns.get(name, False) or isinstance(value, str)
    names = selection.choose(columns, sampled=True)

    @lru_cache(_MOST_LAYOUTS)
    def layout(keys: tuple[str, ...]) -> tuple[list[str | None], tuple[str, ...]]:
        """Return a record's own spelling of each selected column, and the tally's keys for its others."""
        if not columns.keys() >= set(keys):
            selection.refuse_pairs(dict.fromkeys(keys, True) | columns)
        own = [find_column(name, keys) for name in names]
        return own, tuple(f"unused:{key}" for key in keys if key not in own)

    for line, record in chain(sample, records):
        own, selection.unused = layout(tuple(record))
        yield line, list(map(record.get, own))


def _as_objects(values: Iterator[tuple[int, Any]], part: Part, reading: Reading) -> Iterator[tuple[int, Any]]:
    for line, value in values:
        if isinstance(value, dict):
            yield line, value
        elif isinstance(value, str):
            yield line, {"text": value}
        elif value is None:
            reading.tally["empty"] += 1
        else:
            reading.broken(part.place("line", line), "the record is neither an object nor a string")


def _lines(part: Part, reading: Reading) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text_lines(part, reading), 1):
        if line.isspace():
            continue
        try:
            value = _DECODER.decode(line.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            reading.broken(part.place("line", number), f"not valid JSON ({_reason(error)})")
        else:
            yield number, value


def _values(part: Part, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Yield the items of an array, or consecutive multi-line objects, each with its line number."""
    blocks = text_blocks(part, reading)
    buffer, at, line, in_array = "", 0, 1, False

    def extend() -> bool:
        """Read enough to at least double the buffer, so that a long record is not parsed repeatedly."""
        nonlocal buffer, at
        more = list(islice(blocks, 1 + (len(buffer) - at) // 2**20))
        buffer, at = "".join([buffer[at:], *more]), 0
        return bool(more)

    while True:
        start = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if at == len(buffer):
            if extend():
                continue
            if in_array:
                raise InputError(f"{part.place('line', line)}: the file ends before its array does.")
            return
        if buffer[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            position = getattr(error, "pos", at)
            place = part.place("line", line + buffer.count("\n", at, position))
            may_go_on = position > len(buffer) - 16 or str(error).startswith("Unterminated")
            if may_go_on and len(buffer) - at > RECORD_LIMIT:
                raise too_large(part.place("line", line)) from None
            if may_go_on and extend():
                continue
            raise InputError(f"{place}: not valid JSON ({_reason(error)}).") from None
        yield line, value
        line, at = line + buffer.count("\n", at, end), end


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting")
    return "too deep or too large"
