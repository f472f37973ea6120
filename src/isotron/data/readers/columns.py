"""Chooses the columns to read from a table or from records, whatever their letter case."""

from collections.abc import Iterable, Iterator
from typing import Any

from isotron.config.sources import Source
from isotron.data.chat.formats import DATASET_FORMATS, IN_ANY_FORMAT, OTHER_CHAT_COLUMN
from isotron.data.sources.file import File
from isotron.errors import InputError, some, suggestion

Records = Iterator[tuple[int, list[Any]]]
"""A reader yields these: a line or row number, and the values of the selected columns."""

USUAL_NAMES = ("text", "content", "clean_content")
TOKENS = "input_ids"
_BESIDE_TOKENS = ("attention_mask", "labels")


def plain_name(name: str) -> str:
    return name.strip().casefold()


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    alike = [name for name in names if plain_name(name) == plain_name(wanted)]
    return wanted if wanted in alike else next(iter(alike), None)


def first_column(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    """Return the first of the wanted columns that is among `names`, or None."""
    return next(filter(None, (find_column(name, names) for name in wanted)), None)


def evident_format(columns: dict[str, bool]) -> str | None:
    """Return the dataset format that the columns match. One text column is no chat, whatever its name."""
    for name, shape in DATASET_FORMATS.items():
        found = [column for key in shape.needed if (column := find_column(key, columns))]
        if len(found) == len(shape.needed) and (len(found) > 1 or not columns[found[0]]):
            return name
    other = find_column(OTHER_CHAT_COLUMN, columns)
    return "messages" if other and not columns[other] else None


class Selection:
    """The columns to read from a file. A reader passes those it finds to `choose`, and reads the result."""

    takes_whole_records = False
    """If this is true, a reader whose records differ in their keys yields each record as one value."""

    def __init__(self, source: Source, file: File) -> None:
        self.source, self.file = source, file
        self.names: list[str] = []
        """The order is the main column, the filters' columns, then token masks or an example's others."""
        self.offered: dict[str, bool] = {}
        self.guessed = False
        """This is true if the text column was chosen only because no other column holds text."""
        self.shape: str | None = None
        """This is the dataset format, if the records are instructions or chats."""
        self._fields: dict[str, int] = {}
        self._allowed = [{*values, *map(_number, values)} for values in source.where.values()]

    @property
    def is_tokens(self) -> bool:
        return bool(self.names) and plain_name(self.names[0]) == TOKENS

    @property
    def header_names(self) -> tuple[str, ...]:
        """Return the column names by which a table's header row is recognized."""
        source = self.source
        if named := source.text_key or source.prompt_key:
            return (named,)
        return (*USUAL_NAMES, *(shape.needed[0] for shape in DATASET_FORMATS.values()), OTHER_CHAT_COLUMN)

    def choose(self, columns: dict[str, bool], sampled: bool = False) -> list[str]:
        """Return the names of the columns to read.

        `columns` says whether each holds text. If they are `sampled`, later records may have more.
        """
        self.offered = columns
        filters = [self._named(name, "where") for name in self.source.where]
        if needed := self._example_columns(columns):
            own = () if self.source.prompt_key else DATASET_FORMATS[self.shape or ""].optional
            optional = {key: find_column(key, columns) for key in (*own, *IN_ANY_FORMAT)}
            fields = needed | {key: name or key for key, name in optional.items() if name or sampled}
            first, *rest = fields.values()
            self.names = [first, *filters, *rest]
            self._fields = {key: self.names.index(name) for key, name in fields.items()}
            return self.names
        self.names = [self._main(columns, filters), *filters]
        if self.is_tokens:
            self.names += [name for name in _BESIDE_TOKENS if name in columns]
        return self.names

    def record(self, values: list[Any]) -> dict[str, Any]:
        """Return an example's values, keyed by its dataset format's column names."""
        return {key: values[index] for key, index in self._fields.items()}

    def passes(self, values: list[Any]) -> bool:
        """Return whether a record passes `where`. The texts 3 and true also match a number and a boolean."""
        for value, allowed in zip(values[1:], self._allowed, strict=False):
            text = str(value)
            spellings = {text, text.lower(), text.title()} if text.lower() in ("true", "false") else {text}
            if not spellings & allowed and not (type(value) in (int, float) and value in allowed):
                return False
        return True

    def _example_columns(self, columns: dict[str, bool]) -> dict[str, str]:
        """Detect the dataset format and return its columns. A text column wins, unless a format is named."""
        source = self.source
        if source.prompt_key and source.answer_key:
            self.shape = "completion"
            return {
                "prompt": self._named(source.prompt_key, "prompt_key"),
                "completion": self._named(source.answer_key, "answer_key"),
            }
        if source.shape != "auto":
            self.shape = source.shape
        elif source.text_key or first_column((*USUAL_NAMES, TOKENS), columns):
            self.shape = None
        else:
            self.shape = evident_format(columns)
        if not self.shape:
            return {}
        needed = DATASET_FORMATS[self.shape].needed
        if len(needed) == 1 and (chat := first_column((*needed, OTHER_CHAT_COLUMN), columns)):
            return {needed[0]: chat}
        return {key: self._named(key, f"the shape {self.shape}") for key in needed}

    def _main(self, columns: dict[str, bool], filters: list[str]) -> str:
        if self.source.text_key:
            return self._named(self.source.text_key, "text_key")
        if usual := first_column((*USUAL_NAMES, TOKENS), columns):
            return usual
        texts = [name for name in columns if columns[name] and name not in filters]
        if len(texts) == 1:
            self.guessed = True
            return texts[0]
        if texts:
            raise InputError(
                f"{self.file} has several text columns: {some(texts, 12)}. "
                f"Name one, as in {{path: {self.source.path}, text_key: {texts[-1]}}}, or leave the file out "
                "with a glob. For questions and answers, give prompt_key and answer_key, and for chats, "
                "shape. format: text reads it as plain text."
            )
        raise InputError(
            f"{self.file} has no text column. Its columns are: {some(columns, 12) or 'none'}. "
            "To read it as plain text, give the source format: text."
        )

    def _named(self, wanted: str, setting: str) -> str:
        if (name := find_column(wanted, self.offered)) is None:
            hint = suggestion(wanted, self.offered) or f" Its columns are: {some(self.offered, 12)}."
            raise InputError(f"{self.file} has no column {wanted}, which {setting} names.{hint}")
        return name


def _number(text: str) -> float | str:
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        return text
