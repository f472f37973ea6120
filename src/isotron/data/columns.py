"""Chooses the columns to read from a table or from records, whatever their letter case."""

from collections.abc import Iterable, Iterator
from typing import Any

from isotron.config.sources import Source
from isotron.data.file import File
from isotron.errors import InputError, some, suggestion

Rows = Iterator[tuple[int, list[Any]]]
"""What a reader yields: a line or row number, and the values of the selected columns."""

USUAL_NAMES = ("text", "content", "clean_content")
TOKENS = "input_ids"
_BESIDE_TOKENS = ("attention_mask", "labels")


def plain_name(name: str) -> str:
    return name.strip().casefold()


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    alike = [name for name in names if plain_name(name) == plain_name(wanted)]
    return wanted if wanted in alike else next(iter(alike), None)


class Selection:
    """A reader calls `choose` with the columns that it finds, and then reads only the answer."""

    def __init__(self, source: Source, file: File) -> None:
        self.source, self.file = source, file
        self.names: list[str] = []
        """The text or the tokens, then the filters' columns, then any masks of the tokens."""
        self.offered: list[str] = []
        self.guessed = False
        """Whether the text column was taken only because it is the one that holds text."""
        self._allowed = [{*values, *map(_number, values)} for values in source.where.values()]

    @property
    def is_tokens(self) -> bool:
        return bool(self.names) and plain_name(self.names[0]) == TOKENS

    def choose(self, columns: dict[str, bool]) -> list[str]:
        """columns: whether each holds text, by its name."""
        self.offered = list(columns)
        filters = [self._named(name, "where") for name in self.source.where]
        self.names = [self._main(columns, filters), *filters]
        if self.is_tokens:
            self.names += [name for name in _BESIDE_TOKENS if name in columns]
        return self.names

    def passes(self, values: list[Any]) -> bool:
        """Filter values are text in the config, so 3 and true also match a number and a boolean."""
        for value, allowed in zip(values[1:], self._allowed, strict=False):
            text = str(value)
            spellings = {text, text.lower(), text.title()} if text.lower() in ("true", "false") else {text}
            if not spellings & allowed and not (type(value) in (int, float) and value in allowed):
                return False
        return True

    def _main(self, columns: dict[str, bool], filters: list[str]) -> str:
        if self.source.text_key:
            return self._named(self.source.text_key, "text_key")
        if usual := next(filter(None, (find_column(name, columns) for name in (*USUAL_NAMES, TOKENS))), None):
            return usual
        texts = [name for name in columns if columns[name] and name not in filters]
        if len(texts) == 1:
            self.guessed = True
            return texts[0]
        if texts:
            raise InputError(
                f"{self.file} has several text columns: {some(texts, 12)}. "
                f"Name one, as in {{path: {self.source.path}, text_key: {texts[-1]}}}, or leave the file out "
                "with a glob."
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
