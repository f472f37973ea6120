"""Reads a multiple-choice file: a question, its choices, and which of them is right."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from isotron.config.sources import Source
from isotron.data.readers.columns import Selection, first_column
from isotron.data.readers.decoding import undecoded
from isotron.data.readers.documents import records
from isotron.data.readers.reading import Part, Reading
from isotron.data.sources.listing import list_files
from isotron.errors import InputError, some

_QUERIES = ("query", "question", "ctx", "prompt", "context")
_CHOICES = ("choices", "endings", "options")
_GOLDS = ("gold", "label", "answer", "answerKey")
_PASSAGES = ("context", "passage", "article")
_WHOLE = re.compile(r"\d{1,9}(\.0*)?([eE]\+?0+)?")


@dataclass(frozen=True)
class Question:
    """A multiple-choice question, in which `gold` is the index of the right choice."""

    query: str
    choices: list[str]
    gold: int


class _Columns(Selection):
    @property
    def header_names(self) -> tuple[str, ...]:
        return _CHOICES

    def choose(self, columns: dict[str, bool], sampled: bool = False) -> list[str]:
        self.names = []
        for names in (_QUERIES, _CHOICES, _GOLDS):
            if not (found := first_column(names, columns)):
                raise InputError(
                    f"{self.file} is not a multiple-choice file, "
                    f"since it has no column {' or '.join(names)}. Its columns are: {some(columns, 12)}."
                )
            self.names.append(found)
        if (passage := first_column(_PASSAGES, columns)) and passage != self.names[0]:
            self.names.append(passage)
        return self.names


def read_questions(path: str) -> list[Question]:
    """Read the questions at `path`.

    An answer may be an index, a letter, a label or a choice's text. A form that fits every record is
    preferred.
    """
    source, found = Source(path=path), []
    for file in list_files(source, "validation").files:
        part = Part(file)
        for unit, number, values in records(part, Reading(source), _Columns(source, file)):
            try:
                found.append((part.place(unit, number), *_question(*values)))
            except ValueError as error:
                raise InputError(f"{part.place(unit, number)}: {error}.") from None
    if not found:
        raise InputError(f"{path} holds no questions.")
    shared = set.intersection(*(set(readings) for *_, readings in found))
    questions = []
    for place, query, choices, readings in found:
        golds = {readings[way] for way in shared or readings}
        if len(golds) > 1:
            raise InputError(
                f"{place}: its answer could be a choice's place or a choice's text. "
                "Give places as numbers without quotes, or as letters."
            )
        questions.append(Question(query, choices, *golds))
    return questions


def _question(
    query: Any, choices: Any, gold: Any, passage: Any = None
) -> tuple[str, list[str], dict[str, int]]:
    """Return the query, the choices, and the right choice's index under each possible reading of `gold`."""
    if isinstance(passage, str) and passage.strip() and isinstance(query, str):
        query = f"{passage}\n{query}"
    if isinstance(choices, str):
        with suppress(ValueError, RecursionError):
            choices = json.loads(choices)
    labels = None
    if isinstance(choices, dict):  # As ARC is published.
        labels, choices = choices.get("label"), choices.get("text")
    if (
        not isinstance(choices, list)
        or len(choices) < 2
        or not all(type(c) in (str, int, float) for c in choices)
    ):
        raise ValueError("its choices are not a list of two or more texts")
    may_be_text = isinstance(gold, str) or not isinstance(choices[0], str)
    choices = list(map(str, choices))
    if not isinstance(query, str) or not all(map(str.strip, choices)) or undecoded(query + "".join(choices)):
        raise ValueError("its question or one of its choices is empty, or is not UTF-8 text")
    numbers = range(len(choices))
    ways = {"number": list(map(str, numbers)), "letter": [chr(ord("A") + number) for number in numbers]}
    named = str(int(gold) if isinstance(gold, float) and gold.is_integer() else gold).strip()
    if named not in choices and _WHOLE.fullmatch(named):  # A table may spell 1 as 1.0.
        named = str(int(float(named)))
    if isinstance(labels, list) and named in labels:
        ways = {"label": labels[: len(choices)]}
    elif may_be_text or named not in ways["number"]:
        ways["text"] = choices
    if not (readings := {way: names.index(named) for way, names in ways.items() if named in names}):
        raise ValueError(
            f"its answer {named[:40]!r} is not a number from 0 to {len(choices) - 1}, a letter or a choice"
        )
    return query, choices, readings
