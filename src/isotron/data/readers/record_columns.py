"""Chooses the columns of preference pairs, labelled answers and prompts."""

from typing import Any

from isotron.config.sources import Source
from isotron.data.chat.formats import AROUND_A_QUESTION, DATASET_FORMATS, IN_ANY_FORMAT, OTHER_CHAT_COLUMN
from isotron.data.readers.columns import (
    LABELS,
    PROMPTS,
    Selection,
    evident_format,
    first_column,
    pair_columns,
    plain_name,
)
from isotron.data.sources.file import File
from isotron.errors import InputError, some

_AROUND = (*AROUND_A_QUESTION, *IN_ANY_FORMAT)
_QUESTIONS = (*(name for name in PROMPTS if name != "input"), "problem", "input")
_ANSWERS = ("completion", "response", "output", "answer", "solution")


class OtherDataError(InputError):
    """A source does not hold the pairs or prompts that the objective needs."""


def selection_for(source: Source, file: File) -> Selection:
    if not source.records:
        return Selection(source, file)
    return (PairSelection if source.records == "pairs" else PromptSelection)(source, file)


def needs_records(source: Source, found: str) -> OtherDataError:
    """Return the error for data of another kind. `found` says what it is."""
    if source.records == "pairs":
        return OtherDataError(
            f"{found} DPO needs a prompt with a chosen and a rejected answer, or answers with a "
            "label of true or "
            "false. prompt_key, answer_key and rejected_key can name the columns. For supervised tuning, "
            "leave objective.name out."
        )
    return OtherDataError(
        f"{found} Sampling needs records with a prompt, in a column such as prompt, question or messages. "
        "prompt_key can name it."
    )


class _RecordSelection(Selection):
    @property
    def header_names(self) -> tuple[str, ...]:
        named = self.source.prompt_key or self.source.rejected_key
        return (named,) if named else (*PROMPTS, "chosen", "problem")

    def refuse_pairs(self, columns: dict[str, bool]) -> None:
        """Refuse nothing, since DPO and sampling may read preference data."""

    def _column(self, key: str, usual: str | None) -> str | None:
        """Return the column that a source's key names, or else the usual one."""
        return self._named(named, key) if (named := getattr(self.source, key)) else usual

    def _take(self, fields: dict[str, str], sampled: bool, more: tuple[str, ...] = ()) -> list[str]:
        around = self._others(_AROUND, [*fields.values()], sampled)
        self.is_plain = (
            plain_name(fields.get("prompt", "prompt")) == "prompt"
            and all(self.offered[name] for key, name in fields.items() if key in ("prompt", "chosen"))
            and not self.offered.keys() & around.values()
        )
        fields |= around
        first, *rest = dict.fromkeys([*fields.values(), *more])
        self.names = [first, *(self._named(name, "where") for name in self.source.where), *rest]
        self._fields = {key: self.names.index(name) for key, name in fields.items()}
        self.unused = tuple(f"unused:{name}" for name in self.offered if name not in self.names)
        return self.names

    def _lacking(self) -> OtherDataError:
        return needs_records(self.source, f"{self.file} has the columns {some(self.offered, 12) or 'none'}.")


class PairSelection(_RecordSelection):
    """Reads `chosen` with `rejected` or a `label`, and the `prompt` unless the answers are whole chats."""

    def choose(self, columns: dict[str, bool], sampled: bool = False) -> list[str]:
        self.offered = columns
        better, worse = (next(iter(names), None) for names in pair_columns(columns))
        prompt = self._column("prompt_key", first_column(PROMPTS, columns))
        chosen, rejected = self._column("answer_key", better), self._column("rejected_key", worse)
        if chosen and rejected:
            self.shape, fields = "pairs", {"chosen": chosen, "rejected": rejected}
            return self._take(fields | ({"prompt": prompt} if prompt else {}), sampled)
        label, shape = first_column(LABELS, columns), evident_format(columns)
        if shape and not chosen:
            needed = DATASET_FORMATS[shape].needed
            chosen = first_column((needed[-1], OTHER_CHAT_COLUMN), columns)
            prompt = prompt if len(needed) > 1 else None
        chosen = chosen or first_column(_ANSWERS, columns)
        if not (label and chosen):
            raise self._lacking()
        self.shape, fields = "labelled", {"chosen": chosen, "label": label}
        return self._take(fields | ({"prompt": prompt} if prompt else {}), sampled)


class PromptSelection(_RecordSelection):
    """Reads the `prompt` and any `completion`, and keeps every column for the rewards."""

    def choose(self, columns: dict[str, bool], sampled: bool = False) -> list[str]:
        self.offered, self.shape = columns, "prompts"
        usual = first_column((*_QUESTIONS, *pair_columns(columns)[0]), columns)
        if not (prompt := self._column("prompt_key", usual)):
            raise self._lacking()
        answer = self._column("answer_key", first_column(_ANSWERS, columns))
        return self._take(
            {"prompt": prompt} | ({"completion": answer} if answer else {}), sampled, (*columns,)
        )

    def record(self, values: list[Any]) -> dict[str, Any]:
        columns = {
            name: value for name, value in zip(self.names, values, strict=True) if name in self.offered
        }
        return super().record(values) | {"columns": columns}
