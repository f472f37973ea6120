"""Reads a source's records and documents in any format, and cuts documents into pieces for the tokenizer."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from isotron.config.sources import Source
from isotron.data.chat.formats import CHAT_AS_TEXT
from isotron.data.readers.arrow_records import read_arrow, read_parquet
from isotron.data.readers.columns import NumberedRows, Selection
from isotron.data.readers.csv_records import read_csv
from isotron.data.readers.decoding import detect_format, undecoded
from isotron.data.readers.json_records import read_json
from isotron.data.readers.plain import Fragment, read_plain
from isotron.data.readers.reading import RECORD_LIMIT, BrokenRecordError, Part, Reading, too_large
from isotron.data.readers.record_columns import selection_for
from isotron.data.readers.transforms import AllColumns, Reader, read_documents, read_transformed
from isotron.errors import InputError, some

PIECE_CHARACTERS = 2**15
CONTEXT_CHARACTERS = 128
_CUT_TRIES = 16
_SAMPLED_RECORDS = 20
_LABEL = re.compile(r"[!-~]{0,64}")
_WORD_END = re.compile(r"(?<=\S)\s")
_READERS: dict[str, tuple[Reader, str]] = {
    "jsonl": (read_json, "line"),
    "json": (read_json, "line"),
    "csv": (read_csv, "line"),
    "tsv": (read_csv, "line"),
    "parquet": (read_parquet, "row"),
    "arrow": (read_arrow, "row"),
}

Encode = Callable[[str], list[int]]


class Piece(NamedTuple):
    """A document, or a section of a long one, that is tokenized in one call."""

    text: str
    skip: int
    """This many leading tokens repeat the previous piece as context, and are dropped after encoding."""
    last: bool
    """This is true if the document ends with this piece."""
    first: bool = False
    """This is true if the document starts with this piece."""


def records(
    part: Part, reading: Reading, selection: Selection, as_text: bool = False
) -> Iterator[tuple[str, int, list[Any]]]:
    """Yield (unit such as "line", number, selected values) for each record that passes the filters."""
    if not (reader := _reader(part, reading.source)):
        raise InputError(
            f"{part.file} has no records, unlike the source's first file. Make it a source of its own."
        )
    read, unit = reader
    rows = _counting_unused(read(part, reading, selection), reading, selection)
    sample = list(islice(rows, _SAMPLED_RECORDS))
    if (
        as_text
        and not (selection.shape or reading.source.skip_broken)
        and sample
        and all(isinstance(values[0], list | dict) for _, values in sample)
    ):
        raise InputError(
            f"{part.file}: {selection.names[0]} holds lists or objects, not text. text_key names another "
            "column, and a transform can rewrite records in a format that isotron does not read."
        )
    if selection.guessed and sample:
        if all(_LABEL.fullmatch(str(values[0])) for _, values in sample):
            raise InputError(
                f"{part.file}: its only text column, {selection.names[0]}, "
                f"holds labels such as {sample[0][1][0]!r}, not documents. "
                f"Its columns are: {some(selection.offered, 12)}. text_key names one."
            )
        if all(CHAT_AS_TEXT.match(str(values[0])) for _, values in sample):
            raise InputError(
                f"{part.file}: {selection.names[0]} holds chats as JSON text. "
                "Give the source shape: messages or shape: sharegpt, or text_key to train on the JSON itself."
            )
        reading.tally[f"guessed:{selection.names[0]}"] += 1
    for number, values in chain(sample, rows):
        if not selection.passes(values):
            reading.tally["filtered"] += 1
        elif not selection.has_quality_flags:
            yield unit, number, values
        elif bad := selection.marked_bad(values):
            reading.tally[bad] += 1
        else:
            reading.count(selection.ignored_flags(values))
            yield unit, number, values


def _counting_unused(rows: NumberedRows, reading: Reading, selection: Selection) -> NumberedRows:
    for row in rows:
        reading.count(selection.unused)
        yield row


def first_selection(part: Part, reading: Reading) -> Selection:
    """Return the columns that are selected from a file's first records. Plain text has none."""
    selection = selection_for(reading.source, part.file)
    if reader := _reader(part, reading.source):
        next(reader[0](part, reading, selection), None)
    return selection


def _reader(part: Part, source: Source) -> tuple[Reader, str] | None:
    """Return what reads a file's records, and the unit in which it counts them. Plain text has none."""
    kind = detect_format(part.file, source)
    if source.transform and (kind == "text" or kind in _READERS):
        read, unit = _READERS.get(kind or "", (read_documents, "document"))
        return partial(read_transformed, partial(_in_its_format, read), unit), unit
    if kind not in _READERS:
        return None
    read, unit = _READERS[kind]
    return partial(_in_its_format, read), unit


def _in_its_format(read: Reader, part: Part, reading: Reading, selection: Selection) -> NumberedRows:
    """Read a file. If most of its first records are broken, the error suggests another format."""
    try:
        yield from read(part, reading, selection)
    except BrokenRecordError as error:
        trial, good = _Trial(reading.source), 0
        with suppress(InputError):
            for _ in islice(read(part, trial, AllColumns(reading.source, part.file)), _SAMPLED_RECORDS):
                good += 1
        if good and trial.tally["broken"] < _SAMPLED_RECORDS:
            raise
        kind = detect_format(part.file, reading.source)
        raise InputError(
            f"{error.args[0]}. Hardly any of the file can be read as {kind}. "
            "If it is in another format, name that in the source, as in format: csv, jsonl, parquet or text."
        ) from None


class _Trial(Reading):
    """A pass over a file that gives up after a few broken records."""

    def broken(self, place: str, why: str) -> None:
        self.tally["broken"] += 1
        if self.tally["broken"] == _SAMPLED_RECORDS:
            raise BrokenRecordError(place)


def pieces(
    parts: Iterable[Part], reading: Reading, encode: Encode | None, phase: float = 0.5
) -> Iterator[Piece]:
    """Yield the documents of `parts`, with long ones cut into pieces.

    With `encode`, a cut is placed where it changes no token. `phase` shifts which pieces `fraction` keeps.
    """
    every = _cut((fragment for part in parts for fragment in _fragments(part, reading)), encode)
    fraction = reading.source.fraction
    if fraction == 1:
        yield from every
        return
    for index, piece in enumerate(every):
        if math.floor((index + 1) * fraction + phase) > math.floor(index * fraction + phase):
            yield piece._replace(last=True, first=True)
        else:
            reading.tally["fraction"] += 1


def _fragments(part: Part, reading: Reading) -> Iterator[Fragment]:
    if detect_format(part.file, reading.source) == "text" and not reading.source.transform:
        if reading.source.where:
            raise InputError(f"{part.file} is plain text, which has no columns for `where` to filter by.")
        yield from read_plain(part, reading)
        return
    selection = Selection(reading.source, part.file)
    for unit, number, (text, *_) in records(part, reading, selection, as_text=True):
        if selection.shape:
            raise InputError(
                f"{part.file} holds instructions or chats, unlike the source's first file. "
                "Make it a source of its own."
            )
        if not isinstance(text, str | None):
            kind = {"list": "a list", "dict": "an object"}.get(type(text).__name__, repr(text)[:40])
            reading.broken(part.place(unit, number), f"{selection.names[0]} holds {kind}, not text")
        elif not text or text.isspace():
            reading.tally["empty"] += 1
        elif len(text) > RECORD_LIMIT:
            raise too_large(part.place(unit, number))
        elif undecoded(text):
            reading.broken(part.place(unit, number), "its text is not valid UTF-8 (is the encoding another?)")
        else:
            yield text, True


def _cut(fragments: Iterable[Fragment], encode: Encode | None) -> Iterator[Piece]:
    """Cut documents into pieces, at places that depend on the text alone and not on its fragments."""
    text, skip, begun = "", 0, False
    for fragment, last in fragments:
        text, start = text + fragment, 0
        while len(text) - start > 2 * PIECE_CHARACTERS:
            end, context = _cut_point(text, start + PIECE_CHARACTERS, encode)
            yield Piece(text[start:end], skip, False, not begun)
            start = end - CONTEXT_CHARACTERS if context else end
            skip, begun = context, True
        text = text[start:]
        if last:
            if begun or (text and not text.isspace()):
                yield Piece(text, skip, True, not begun)
            text, skip, begun = "", 0, False


def overlapping_pieces(text: str, encode: Encode) -> Iterator[tuple[int, Piece]]:
    """Cut one text where that changes no token, and yield each piece with its offset in the text."""
    end = 0
    for piece in _cut([(text, True)], encode):
        start = end - CONTEXT_CHARACTERS if piece.skip else end
        end = start + len(piece.text)
        yield start, piece


def _cut_point(text: str, earliest: int, encode: Encode | None) -> tuple[int, int]:
    """Return an offset that no token spans, and the number of tokens in the context before it."""
    word_ends = _WORD_END.finditer(text, earliest, earliest + PIECE_CHARACTERS // 2)
    places = [match.start() for match in islice(word_ends, _CUT_TRIES)]
    for place in [*places, *range(earliest, earliest + _CUT_TRIES)]:
        if encode is None:
            return place, 0
        before = encode(text[place - CONTEXT_CHARACTERS : place])
        if encode(text[place - CONTEXT_CHARACTERS : place + CONTEXT_CHARACTERS])[: len(before)] == before:
            return place, len(before)
    return earliest, 0
