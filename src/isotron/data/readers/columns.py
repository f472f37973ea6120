"""Chooses the columns to read from a table or from records, whatever their letter case."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from isotron.config.sources import Source
from isotron.data.chat.formats import DATASET_FORMATS, IN_ANY_FORMAT, OTHER_CHAT_COLUMN
from isotron.data.chat.turns import says_no
from isotron.data.sources.file import File
from isotron.errors import InputError, some, suggestion

NumberedRows = Iterator[tuple[int, list[Any]]]
"""A reader yields these: a line or row number, and the values of the selected columns."""

USUAL_NAMES = ("text", "content", "clean_content")
TOKENS = "input_ids"
_TOKEN_MASKS = ("attention_mask", "labels")
LOSS_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask")
LABELS = ("label", "kto_tag", "correct", "is_correct", "desirable", "is_desirable", "is_good")
_QUALITY_FLAGS = (*LABELS, "weight", "loss_weight", "loss", "train")
"""An example is never learned if one of these columns is false or zero."""
_OF_AN_ANSWER = r"([_ -]?(response|answer|output|completion|message|conversation|text|input_id)s?)?"
_CHOSEN = re.compile(
    rf"((response|answer|text)_)?(chosen|preferred|accepted|winner|winning){_OF_AN_ANSWER}|response_j"
)
_REJECTED = re.compile(
    rf"((response|answer|text)_)?(rejected|non_?preferred|dispreferred|loser|losing){_OF_AN_ANSWER}|response_k"
)
_BETTER, _WORSE = (
    re.compile(f"({words}){_OF_AN_ANSWER}")
    for words in ("good|better|positive|pos|correct", "bad|worse|negative|neg|wrong|incorrect")
)
"""These words mean a pair only if both name a text, in records of no dataset format."""
PROMPTS = (
    "prompt",
    "instruction",
    "question",
    "query",
    "conversations",
    "messages",
    "conversation",
    "input",
)
_IN_ANY_FORMAT_OF_VERSION_1 = ("system", "tools", "chat_template_kwargs")


def plain_name(name: str) -> str:
    return name.strip().casefold()


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    alike = [name for name in names if plain_name(name) == plain_name(wanted)]
    return wanted if wanted in alike else next(iter(alike), None)


def first_column(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    """Return the first of the wanted columns that is among `names`, or None."""
    return next(filter(None, (find_column(name, names) for name in wanted)), None)


def evident_format(columns: dict[str, bool]) -> str | None:
    """Return the dataset format that the columns match. A column of strings is never taken for a chat."""
    for name, shape in DATASET_FORMATS.items():
        found = [column for key in shape.needed if (column := find_column(key, columns))]
        if len(found) == len(shape.needed) and (len(found) > 1 or not columns[found[0]]):
            return name
    other = find_column(OTHER_CHAT_COLUMN, columns)
    return "messages" if other and not columns[other] else None


def pair_columns(columns: dict[str, bool]) -> tuple[list[str], list[str]]:
    """Return the columns of chosen answers, and those of rejected ones."""
    chosen, rejected = (
        [n for n in columns if kind.fullmatch(plain_name(n))] for kind in (_CHOSEN, _REJECTED)
    )
    if rejected or evident_format(columns):
        return chosen, rejected
    texts = [name for name in columns if columns[name]]
    better, worse = ([n for n in texts if kind.fullmatch(plain_name(n))] for kind in (_BETTER, _WORSE))
    return better, worse if better else []


class Selection:
    """The columns to read from a file. A reader passes those it finds to `choose`, and reads the result."""

    takes_whole_records = False
    """If this is true, a reader whose records differ in their keys yields each record as one value."""

    is_plain = False
    """This is true for pairs or prompts of bare text, which need no chat template."""

    def __init__(self, source: Source, file: File) -> None:
        self.source, self.file = source, file
        self.names: list[str] = []
        """The order is the main column, the filters' columns, then token masks or an example's others."""
        self.offered: dict[str, bool] = {}
        self.guessed = False
        """This is true if the text column was chosen only because no other column holds text."""
        self.shape: str | None = None
        """This is the dataset format, if the records are instructions or chats."""
        self.unused: tuple[str, ...] = ()
        """These are the tally's keys for the fields of the latest record that are not read."""
        self._fields: dict[str, int] = {}
        self._quality_flags: list[int] = []
        """These are the indices in `names` of the labels and weights that can mark an answer as bad."""
        self._has_classes = False
        self._allowed = [{*values, *map(_number, values)} for values in source.where.values()]

    @property
    def is_tokens(self) -> bool:
        return bool(self.names) and plain_name(self.names[0]) == TOKENS

    @property
    def preference_columns(self) -> list[str]:
        """Return the columns that mark an answer as bad or as rejected."""
        return [
            n for n in self.offered if plain_name(n) in _QUALITY_FLAGS or _REJECTED.fullmatch(plain_name(n))
        ]

    @property
    def has_quality_flags(self) -> bool:
        return bool(self._quality_flags)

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
        self.refuse_pairs(columns)
        is_latest = self.source.read_version > 1
        if needed := self._example_columns(columns):
            own = (
                DATASET_FORMATS[self.shape or ""].optional if is_latest or not self.source.prompt_key else ()
            )
            keys = (*own, *(IN_ANY_FORMAT if is_latest else _IN_ANY_FORMAT_OF_VERSION_1))
            optional = self._others(keys, [*needed.values()] * is_latest, sampled)
            fields = needed | optional
            first, *rest = fields.values()
            self.names = [first, *filters, *rest]
            self._fields = {key: self.names.index(name) for key, name in fields.items()}
        else:
            self.names = [self._main(columns, filters), *filters]
        if self.is_tokens:
            self.names += [name for name in _TOKEN_MASKS if name in columns]
            self.names += self._others(LOSS_MASKS * is_latest, []).values()
        if is_latest and (self.shape or evident_format(columns)):
            taken = [*needed.values()] or self.names[:1]
            flags = self._others(_QUALITY_FLAGS, taken, sampled).values()
            self._quality_flags = list(range(len(self.names), len(self.names) + len(flags)))
            self.names += flags
            self._has_classes = bool(self.source.prompt_key) and not evident_format(columns)
        self.unused = tuple(f"unused:{name}" for name in columns if name not in self.names)
        return self.names

    def _others(self, keys: Iterable[str], taken: list[str], sampled: bool = False) -> dict[str, str]:
        """Return the columns that these keys name, except those `taken`. If `sampled`, keep absent ones."""
        found = {key: find_column(key, self.offered) for key in keys}
        return {key: name or key for key, name in found.items() if (name or sampled) and name not in taken}

    def refuse_pairs(self, columns: dict[str, bool]) -> None:
        """Refuse preference data, unless the source selects a column other than the rejected answers."""
        source = self.source
        chosen, rejected = pair_columns(columns)
        if not rejected or source.read_version == 1:
            return
        if named := source.answer_key or source.text_key:
            if not find_column(named, rejected):
                return
        elif source.shape != "auto" or first_column((*USUAL_NAMES, TOKENS), columns):
            return
        shape, prompt = evident_format(columns), first_column(PROMPTS, columns)
        if chosen and prompt:
            keys = f"prompt_key: {prompt}, answer_key: {chosen[0]}"
        elif chosen:
            keys = f"text_key: {chosen[0]}" if columns[chosen[0]] else "shape: messages"
        elif shape:
            keys = f"shape: {shape}"
        else:
            return
        raise InputError(
            f"{self.file} is preference data, with {some([*chosen, *rejected])}. "
            "That is for DPO: set objective.name=dpo. "
            f"To learn only the preferred answers, give {{path: {source.path}, {keys}}}."
        )

    def marked_bad(self, values: list[Any]) -> str | None:
        """Return the tally's key if a record's answer is marked as bad, or else None."""
        for at in self._quality_flags:
            # Beside columns in no known format, a label of 0 is a class, as in a classification set.
            is_class = self._has_classes and plain_name(self.names[at]) == "label"
            if str(values[at]).lower() == "false" if is_class else says_no(values[at]):
                return f"bad:{self.names[at]}"
        return None

    def ignored_flags(self, values: list[Any]) -> list[str]:
        """Return the tally's keys for labels and weights that say neither yes nor no, and have no effect."""
        effective = ("none", "", "true", *(() if self._has_classes else ("1", "1.0")))
        filters = self.names[1 : 1 + len(self._allowed)]
        names = (self.names[at] for at in self._quality_flags if str(values[at]).lower() not in effective)
        return [f"unused:{name}" for name in names if name not in filters]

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
        chosen = [name for name in columns if _CHOSEN.fullmatch(plain_name(name))]
        if len(needed) == 1 and (chat := first_column((*needed, OTHER_CHAT_COLUMN, *chosen), columns)):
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
