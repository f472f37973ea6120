"""Passes a source's records through a plugin's transform, before any column is chosen."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from isotron import plugins
from isotron.data.readers.columns import NumberedRows, Selection
from isotron.data.readers.json_records import selected
from isotron.data.readers.plain import read_plain
from isotron.data.readers.reading import Part, Reading
from isotron.errors import InputError, IsotronError

Reader = Callable[[Part, Reading, Selection], NumberedRows]


class AllColumns(Selection):
    """A selection of whole records."""

    takes_whole_records = True

    def choose(self, columns: dict[str, bool], sampled: bool = False) -> list[str]:
        self.names = list(columns)
        return self.names


def read_documents(part: Part, reading: Reading, selection: Selection) -> NumberedRows:
    """Read plain text as records whose one field, `text`, is a whole document."""
    fragments, number = [], 0
    for fragment, last in read_plain(part, reading):
        fragments.append(fragment)
        if last:
            if (text := "".join(fragments)).strip():
                yield (number := number + 1), [{"text": text}]
            fragments = []


def read_transformed(
    read: Reader, unit: str, part: Part, reading: Reading, selection: Selection
) -> NumberedRows:
    """Read a file as if it held the records that the transform returns."""
    return selected(_transformed(read, unit, part, reading), selection)


def _transformed(
    read: Reader, unit: str, part: Part, reading: Reading
) -> Iterator[tuple[int, dict[str, Any]]]:
    name = reading.source.transform or ""
    transform, columns = plugins.get("transform", name), AllColumns(reading.source, part.file)
    for number, values in read(part, reading, columns):
        record = dict(zip(columns.names, values, strict=True)) if columns.names else values[0]
        try:
            result = transform(record)
        except Exception as error:
            raise IsotronError(f"{part.place(unit, number)}: {plugins.explained(error)}") from error
        results = [] if result is None else result if isinstance(result, list) else [result]
        if not results:
            reading.tally["transform"] += 1
        for one in results:
            if not isinstance(one, str | Mapping):
                raise InputError(
                    f"{part.place(unit, number)}: the transform {name} returned a {type(one).__name__}. "
                    "It must return a dictionary, text, a list of those, or None to drop the record."
                )
            yield number, {"text": one} if isinstance(one, str) else dict(one)
