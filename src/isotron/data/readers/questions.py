"""Reads a multiple-choice file: a question, its choices, and which of them is right."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotron.charsets import decode
from isotron.config.sources import Source
from isotron.data.readers.columns import Selection, first_column, plain_name
from isotron.data.readers.decoding import undecoded
from isotron.data.readers.documents import records
from isotron.data.readers.reading import Part, Reading
from isotron.data.sources.file import File
from isotron.data.sources.listing import list_files
from isotron.errors import InputError, some

_QUERIES = (
    "query",
    "question",
    "ctx",
    "prompt",
    "goal",
    "sentence",
    "question_stem",
    "input",
    "context",
    "premise",
)
_CHOICES = ("choices", "endings", "options", "answers", "candidates", "multiple_choice_targets")
_GOLDS = ("gold", "label", "answer", "answerKey", "answer_index", "answer_idx", "correct", "cop", "target")
_PASSAGES = ("context", "passage", "article", "premise")
_ONE_CHOICE = re.compile(r"(sol|solution|option|op|choice|answer|ending|hyp|)[ _-]?(\d|[a-j])")
"""This matches the name of a column that holds one choice, such as `sol1`, `answerA` or `B`."""
_COUNTED_FROM_1 = ("option1", "answera", "hyp1")
"""WinoGrande, Social IQa and aNLI count their answers from 1, and PIQA and COPA from 0."""
_LABEL_FILES = ("-labels.lst", "_labels.lst", "-labels.txt", "_labels.txt", ".labels")
_WHOLE = re.compile(r"\d{1,9}(\.0*)?([eE]\+?0+)?")


@dataclass(frozen=True)
class Question:
    """A multiple-choice question, in which `gold` is the index of the right choice."""

    query: str
    choices: list[str]
    gold: int


class _Columns(Selection):
    """The question's columns: its query, its passage and its answer if it has those, and its choices."""

    def __init__(self, source: Source, file: File, has_label_file: bool) -> None:
        super().__init__(source, file)
        self._has_label_file = has_label_file
        self.choices: list[str] = []

    @property
    def header_names(self) -> tuple[str, ...]:
        return (*_CHOICES, *_GOLDS)

    def choose(self, columns: dict[str, bool], sampled: bool = False) -> list[str]:
        listed, gold = first_column(_CHOICES, columns), first_column(_GOLDS, columns)
        self.choices = [listed] if listed else _choice_columns(columns)
        query = first_column(_QUERIES, columns)
        found = {_QUERIES: query, _CHOICES: self.choices, _GOLDS: gold or self._has_label_file}
        if missing := next((names for names in found if not found[names]), None):
            other = {
                _CHOICES: ", nor one for each choice",
                _GOLDS: f", nor a file NAME{_LABEL_FILES[0]} beside it",
            }
            raise InputError(
                f"{self.file} is not a multiple-choice file, since it has no column {' or '.join(missing)}"
                f"{other.get(missing, '')}. Its columns are: {some(columns, 12)}."
            )
        passage = first_column(_PASSAGES, [name for name in columns if name != query])
        named = {"query": query, "passage": passage, "gold": None if self._has_label_file else gold}
        self._fields = {key: index for index, key in enumerate(key for key in named if named[key])}
        self.names = [*filter(None, named.values()), *self.choices]
        return self.names

    def record(self, values: list[Any]) -> dict[str, Any]:
        choices = values[-len(self.choices) :]
        while len(choices) > 2 and choices[-1] in (None, ""):  # This question has fewer than others.
            choices.pop()
        record = super().record(values)
        before, blank, after = str(record["query"]).partition(" _")
        if blank and plain_name(self.names[0]) == "sentence" and len(choices) > 1:  # WinoGrande has a blank.
            return record | {"query": before, "choices": [f"{choice}{after}" for choice in choices]}
        return record | {"choices": choices if len(choices) > 1 else choices[0]}


def _choice_columns(columns: Iterable[str]) -> list[str]:
    """Return the largest series of columns that hold one choice each, in order."""
    series = defaultdict(list)
    for name in sorted(columns, key=plain_name):
        if found := _ONE_CHOICE.fullmatch(plain_name(name)):
            series[found[1]].append(name)
    return max((names for names in series.values() if len(names) > 1), key=len, default=[])


def _labels_beside(file: File) -> list[str] | None:
    """Return the lines of a local file's label file, as PIQA and Social IQa are published."""
    stem = file.path.name.partition(".")[0]
    paths = () if file.fetch else (Path(file.location).with_name(stem + end) for end in _LABEL_FILES)
    return next((decode(path.read_bytes(), path).split() for path in paths if path.is_file()), None)


def _records(source: Source, file: File) -> list[tuple[str, dict[str, Any]]]:
    """Return each question's place and its fields. Answers that count from 1 are made to count from 0."""
    part, labels = Part(file), _labels_beside(file)
    columns = _Columns(source, file, labels is not None)
    rows = records(part, Reading(source), columns)
    found = [(part.place(unit, number), columns.record(values)) for unit, number, values in rows]
    if labels is not None:
        if len(labels) != len(found):
            raise InputError(
                f"{file} has {len(found):,} questions, but its label file has {len(labels):,} labels."
            )
        for (_, record), label in zip(found, labels, strict=True):
            record["gold"] = label
    golds = [str(record["gold"]).strip() for _, record in found]
    count = len(columns.choices)
    if count > 1 and set(golds) <= set(map(str, range(count + 1))):
        from_1 = "0" not in golds and (
            str(count) in golds or plain_name(columns.choices[0]) in _COUNTED_FROM_1
        )
        is_text = all(
            gold in map(str, record["choices"]) for gold, (_, record) in zip(golds, found, strict=True)
        )
        if not is_text:
            for gold, (_, record) in zip(golds, found, strict=True):
                record["gold"] = int(gold) - from_1
    return found


def read_questions(path: str) -> list[Question]:
    """Read the questions at `path`.

    An answer may be an index, a letter, a label or a choice's text. A form that fits every record is
    preferred.
    """
    source, found = Source(path=path), []
    for file in list_files(source, "validation").files:
        if file.path.name.endswith(_LABEL_FILES):
            continue
        for place, record in _records(source, file):
            try:
                found.append((place, *_question(**record)))
            except ValueError as error:
                raise InputError(f"{place}: {error}.") from None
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
