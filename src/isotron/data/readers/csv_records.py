"""CSV and TSV files, with the delimiter and the header found from their first rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from isotron.data.readers.columns import NumberedRows, Selection, first_column
from isotron.data.readers.decoding import text_lines
from isotron.data.readers.reading import RECORD_LIMIT, Part, Reading, too_large
from isotron.errors import InputError

_SAMPLED_LINES = 2000
_SAMPLED_CHARACTERS = 2**23
_MOST_TITLE_ROWS = 10
_NOT_TEXT = re.compile(r"[\d\s.,:/+eET%-]*|true|false|null|nan", re.IGNORECASE)
_SENTENCE = re.compile(r"(\S+\s+){5}|.*\s.*[.!?]$", re.DOTALL)


class _LongRowError(csv.Error):
    """A row is longer than a record may be."""


class _DialectScore(NamedTuple):
    """A score for how well a dialect parses a table. Fields are compared in order."""

    has_known_column: bool
    is_table: bool
    """Any text parses as one regular column, so several columns win, even with some broken rows."""
    even_share: float
    """This is the fraction of rows that are as wide as the header."""
    width: int
    table_rows: int


@dataclass(frozen=True)
class _Layout:
    dialect: dict[str, Any]
    rows: list[list[str]]
    header: int
    """This is the header's index among the rows that are not blank."""
    score: _DialectScore


def read_csv(part: Part, reading: Reading, selection: Selection) -> NumberedRows:
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    source, lines = reading.source, text_lines(part, reading)
    sample: list[str] = []
    size = 0
    while not _is_full(len(sample), size) and (text := next(lines, "")):
        sample.append(text)
        size += len(text)
    if not "".join(sample).strip():
        return
    if len(source.delimiter or ",") != 1:
        raise InputError(f"{part.file}: a table's delimiter must be one character, not {source.delimiter!r}.")
    tabs_first = source.format == "tsv" or part.file.suffix == ".tsv"
    dialects: list[dict[str, Any]] = [
        {"delimiter": d} for d in source.delimiter or ("\t,;" if tabs_first else ",;\t|")
    ]
    for dialect in dialects if source.read_version > 1 else ():
        dialect["skipinitialspace"] = not dialect["delimiter"].isspace()
    if tabs_first:  # Many TSV writers quote nothing, so a quotation mark there may be only text.
        dialects.insert(1, dialects[0] | {"quoting": csv.QUOTE_NONE})
    wanted = selection.header_names
    layout = max((_layout(sample, dialect, wanted) for dialect in dialects), key=lambda layout: layout.score)
    header, *body = layout.rows[layout.header :] or [[]]
    if not layout.score.has_known_column and any(map(_SENTENCE.match, header)):
        raise InputError(f"{part.file} seems to have no header. Add a first line that names its columns.")
    cells = {name: [row[index] for row in body if index < len(row)] for index, name in enumerate(header)}
    names = selection.choose({name: not all(map(_NOT_TEXT.fullmatch, cells[name])) for name in cells})
    if header.count(names[0]) > 1:
        raise InputError(f"{part.file} has more than one column named {names[0]}. Rename the others.")
    indices = [header.index(name) for name in names]
    reading.tally["title"] += layout.header
    as_written = _layout(sample, layout.dialect | {"skipinitialspace": False}, wanted)
    reading.tally["blanks"] += as_written.rows != layout.rows
    for line, row in islice(_rows(chain(sample, lines), layout.dialect), layout.header + 1, None):
        if isinstance(row, csv.Error):
            if isinstance(row, _LongRowError):
                raise too_large(part.place("line", line))
            reading.broken(part.place("line", line), f"the quotation marks do not pair up ({row})")
        elif len(row) < len(header) or any(row[len(header) :]):
            reading.broken(part.place("line", line), f"it has {len(row)} cells, and the header {len(header)}")
        else:
            yield line, [row[index] for index in indices]


def _is_full(lines: int, characters: int) -> bool:
    return lines == _SAMPLED_LINES or (characters > _SAMPLED_CHARACTERS and lines > 1)


def _rows(lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yield each row that is not blank, or its parse error, with the line on which it starts."""
    first, size = "", 0

    def measured() -> Iterator[str]:
        nonlocal first, size
        for text in lines:
            first, size = first if size else text, size + len(text)
            if size > RECORD_LIMIT:
                raise _LongRowError
            yield text

    reader = csv.reader(measured(), strict=True, **dialect)
    while True:
        line, size = reader.line_num + 1, 0
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, error
        else:
            if any(cell and not cell.isspace() for cell in row):
                # The reader also skips the blanks that start a row, though they follow no delimiter.
                indent = len(first) - len(first.lstrip(" "))
                if indent and not first.startswith('"', indent):
                    row[0] = " " * indent + row[0].lstrip(" ")
                yield line, row


def _names_a_column(row: list[str], wanted: tuple[str, ...], later: list[list[str]] | None) -> bool:
    """Return whether a row is a header that names a wanted column.

    Below the first row, a name such as `text` is taken for a cell's value if it stands beside numbers or
    prose, or if it recurs in the `later` rows.
    """
    name = first_column(wanted, row)
    if name is None or later is None:
        return name is not None
    column = row.index(name)
    like_data = any(_SENTENCE.match(cell) or cell.strip().isdigit() for cell in row)
    return not like_data and not any(other[column : column + 1] == [name] for other in later)


def _layout(sample: list[str], dialect: dict[str, Any], wanted: tuple[str, ...]) -> _Layout:
    """Parse and score the sample in one dialect. The right one finds a known name and rows of one width."""
    rows = [[] if isinstance(row, csv.Error) else row for _, row in _rows(sample, dialect)]
    if _is_full(len(sample), sum(map(len, sample))) and len(rows) > 1:
        rows.pop()  # The sample may end inside it.
    top = list(enumerate(rows[:_MOST_TITLE_ROWS]))
    width = Counter(map(len, rows[::-1])).most_common(1)[0][0] if rows else 0
    named = [
        index for index, row in top if _names_a_column(row, wanted, rows[index + 1 :] if index else None)
    ]
    # A spreadsheet pads a title to the table's width, and pandas leaves its index column unnamed.
    full = [index for index, row in top if len(row) == width and all(row[1:])]
    header = next(chain((index for index in named if index in full), named, full), 0)
    width = len(rows[header]) if rows else 0
    even = sum(len(row) == width for row in rows[header:]) / max(1, len(rows) - header)
    is_wide = width > 1
    score = _DialectScore(bool(named), is_wide and even > 0.5, even, width, len(rows) if is_wide else 0)
    return _Layout(dialect, rows, header, score)
