"""The `data` section of the schema, and how a source of text or tokens is written in it."""

import os
from collections.abc import Callable
from fractions import Fraction
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PrivateAttr, model_serializer, model_validator

from isotron import plugins
from isotron.config.fields import (
    AsNumber,
    Auto,
    Count,
    Escaped,
    Positive,
    Section,
    Share,
    Text,
    Texts,
    Whole,
    as_list,
    either,
)
from isotron.config.model import RopeScaling

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "tokens"]
Records = Literal["pairs", "prompts", "answered prompts"]
"""DPO, GRPO and on-policy distillation read a source as one of these, and not as text or chats."""
READ_VERSION = 2
"""This versions the rules by which files become tokens and loss masks. docs/formats.md compares them."""


class Source(Section):
    """One source of text or tokens, and how to read it."""

    path: Text
    """A file, a folder, a glob, a URL, a hub dataset's name, `python-stdlib` or `random`."""
    name: Text | None = None
    """The source's name in reports. By default, the last part of its path."""
    weight: Positive | None = None
    """The source's share of the sequences, relative to the other weights. By default, its size."""
    format: Format | Auto = "auto"
    """The file format. Needed only if the file's name and first bytes do not show it."""
    text_key: Text | None = None
    """The text column. By default `text`, `content`, `clean_content`, or the only text column."""
    shape: Literal["auto", "messages", "sharegpt", "dolly", "alpaca", "completion"] = "auto"
    """The dataset format of instructions or chats. Needed only with a text column too, or JSON-text chats."""
    prompt_key: Text | None = None
    """The column of prompts, for records in no known dataset format."""
    answer_key: Text | None = None
    """The column of answers that goes with `prompt_key`. For DPO, it has the chosen ones."""
    rejected_key: Text | None = None
    """For DPO, the column of rejected answers, if its name does not show that."""
    where: dict[str, Texts] = Field(default={})
    """Keep only the records whose column holds this value, or one of these values."""
    transform: Text | None = None
    """The name of a registered function that rewrites or drops each record, before any column is chosen."""
    fraction: Share = 1.0
    """Keep this fraction: evenly spaced documents of text, or the first tokens of token files."""
    first: Count | Annotated[Share, Field(lt=1)] | None = None
    """Keep only the first N documents or examples, or tokens of token files. Below 1, it is a fraction."""
    delimiter: Escaped | None = None
    """Separates documents in a plain file, or cells in a CSV file. `\\n` and `\\t` need no quotes."""
    encoding: Text | None = None
    """A Python codec name. By default UTF-8, or else a guess, which the summary names."""
    parse_special: bool = False
    """Read special tokens that a document spells, such as `<|im_start|>`, as tokens and not letters."""
    skip_broken: bool = False
    """Skip and count broken records, instead of stopping at the first."""
    stream: bool = False
    """Read and tokenize while training, instead of beforehand."""
    subset: Text | None = None
    """A hub dataset's subset (config name). By default, its default one."""
    split: Text | None = None
    """The split of a hub dataset or a folder. By default `train`, or `validation` under `data.val`."""
    revision: Text | None = None
    """A hub dataset's branch, tag or commit."""
    token_bytes: Annotated[Literal[1, 2, 4, 8], AsNumber] | None = None
    """Bytes per token id, for a token file that does not record it. By default 2."""
    _read_version: int = PrivateAttr(READ_VERSION)
    _records: Records | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if sum(map(bool, (self.text_key, self.prompt_key, self.shape != "auto"))) > 1:
            raise ValueError(
                f"data: text_key, shape and prompt_key each choose the columns of {self.path}. Keep one."
            )
        return self

    def kept(self, count: int) -> int:
        """Return how many of `count` items the `first` key keeps."""
        first = Fraction(str(self.first or count))
        return min(count, int(first if first >= 1 else count * first))

    @property
    def read_version(self) -> int:
        return self._read_version

    @property
    def records(self) -> Records | None:
        return self._records

    def read_as(self, version: int | Auto, records: Records | None = None) -> Self:
        """Return a copy that is read by the rules of this `data.read_version`, and perhaps as records."""
        copy = self.model_copy()
        copy._read_version, copy._records = either(version, READ_VERSION), records
        return copy

    def code_hash(self) -> list[str]:
        """Return the parts of a cache key that identify the code which reads and transforms the source."""
        rules = [f"read_version {self.read_version}"] * (self.read_version > 1)
        return rules + ([plugins.code_hash("transform", self.transform)] if self.transform else [])

    def reading(self) -> str:
        """Return, as JSON, the settings that decide what is read from the source's files."""
        return self.model_dump_json(exclude={"path", "name", "weight"}, exclude_defaults=True)


def _read_sources(value: Any) -> Any:
    items = as_list(value)
    return [{"path": os.fspath(item)} if isinstance(item, str | os.PathLike) else item for item in items]


def _read_validation(value: Any) -> Any:
    return [] if value is False or value in ("false", "False", "FALSE") else _read_sources(value)


def _write_sources(sources: tuple[Source, ...]) -> Any:
    items = [source.model_dump(mode="json", exclude_defaults=True) for source in sources]
    short = [item["path"] if len(item) == 1 else item for item in items]
    if len(short) == 1 and isinstance(short[0], str):
        return short[0]
    return short or False


_Written = str | Source | list[str | Source]
Sources = Annotated[
    tuple[Source, ...],
    Field(min_length=1),
    BeforeValidator(_read_sources, json_schema_input_type=_Written),
    PlainSerializer(_write_sources),
]
ValidationSources = Annotated[
    tuple[Source, ...],
    BeforeValidator(_read_validation, json_schema_input_type=_Written | Literal[False]),
    PlainSerializer(_write_sources),
]


_OF_A_SHAPE = ("sequence_length", "batch_size", "rope_theta", "rope_scaling")


class Stage(Section):
    """A blend of sources, or a sequence length with its RoPE, that takes over training at a given step."""

    name: Text | None = None
    """The stage's name in reports."""
    start_step: Count
    """The first step that trains on this stage."""
    train: Sources = ()
    """A source, or a list of sources to blend. By default the blend stays."""
    sequence_length: Count | None = None
    """The tokens in a sequence from here on."""
    batch_size: Count | None = None
    """The sequences in a step from here on. By default as many as keep a step's tokens."""
    rope_theta: Annotated[Positive, Field(gt=1)] | None = None
    """RoPE's base from here on."""
    rope_scaling: RopeScaling | None = None
    """RoPE's scaling from here on, as in `model.rope_scaling`. It extends the context before it."""

    @property
    def shape(self) -> dict[str, Any]:
        """Return the sequence length, batch size and RoPE keys that the stage sets."""
        return {key: value for key in _OF_A_SHAPE if (value := getattr(self, key)) is not None}

    @model_serializer(mode="wrap")
    def _without_unset_keys(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value or key == "name"}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.train or self.shape):
            raise ValueError(f"data.stages: a stage needs train, or one of {', '.join(_OF_A_SHAPE)}.")
        if self.start_step == 1 and self.shape:
            raise ValueError(
                f"data.stages: the first step's {next(iter(self.shape))} is set by data.sequence_length, "
                "train.batch_size or the model's keys, and not by a stage."
            )
        return self


class DataConfig(Section):
    train: Sources | None = None
    """A source, or a list of sources to blend."""
    val: ValidationSources | None = None
    """Validation sources. null holds out a part of each training source; false turns validation off."""
    val_fraction: Annotated[Share, Field(lt=1)] | Auto = "auto"
    """The fraction held out for validation. auto is 5%, up to a million tokens per source."""
    val_from: Literal["spread", "end"] = "spread"
    """Hold out up to 16 stretches across the source, or one at its end."""
    test: Sources | None = None
    """Test sources, scored at the end of the run. They never choose the best checkpoint."""
    test_size: Whole | Annotated[Share, Field(lt=1)] = 0
    """Examples or sequences held out of each training source as a test set. Below 1, it is a fraction."""
    sequence_length: Count | Auto = "auto"
    """Tokens in one training sequence. For pairs and prompts, the most in a prompt with one answer."""
    mask_documents: bool = False
    """Positions restart at each document, and attention stays inside it."""
    mask_first_tokens: bool = False
    """With `mask_documents`, a document's first token has no loss, since it has no context."""
    seed: Whole | None = None
    """Fixes the data's order and its split. By default `run.seed`."""
    stages: tuple[Stage, ...] = ()
    """Blends or sequence lengths that take over at later steps."""
    loss_on: Literal["answers", "all"] = "answers"
    """The loss mask of instructions and chats: the answers and their end-of-turn tokens, or all tokens."""
    packing: Literal["auto", "whole", "concatenate", "none"] = "auto"
    """auto is whole, which packs uncut examples that cannot see each other. concatenate cuts anywhere."""
    long_examples: Literal["cut", "drop"] = "cut"
    """cut truncates an example that is longer than a sequence, and drops it if no answer is left."""
    read_version: Annotated[Literal[1, 2], AsNumber] | Auto = "auto"
    """The version of the rules by which files become tokens. auto is the newest, or a resumed run's own."""

    @property
    def has_examples(self) -> bool:
        """Return whether the run trains on instructions or chats. Opening such data resolves `packing`."""
        return self.packing != "auto"

    @property
    def has_bounds(self) -> bool:
        """Return whether attention is masked at the document or example boundaries inside a sequence."""
        return self.mask_documents or self.packing == "whole"

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        starts = [stage.start_step for stage in self.timeline() or self.stages]
        if self.timeline() and starts[0] != 1:
            raise ValueError(f"data.stages: nothing is trained on before step {starts[0]}. Set data.train.")
        if starts != sorted(set(starts)):
            raise ValueError(
                f"data.stages: the start steps must rise, but they are {starts} (data.train starts at 1)."
            )
        for stage in self.timeline():
            if len({source.weight is None for source in stage.train}) > 1:
                key = "data.train" if stage.train is self.train else "data.stages"
                raise ValueError(f"{key}: give a weight to every source of a blend, or to none.")
        return self

    def sources(self) -> list[Source]:
        """Return the sources of every stage, of validation and of the test."""
        trained = (source for stage in self.timeline() for source in stage.train)
        return [*trained, *(self.val or ()), *(self.test or ())]

    def timeline(self) -> tuple[Stage, ...]:
        """Return every stage in order, with `train` as the first."""
        if not (self.train or any(stage.train for stage in self.stages)):
            return ()  # A branch or a resume takes its data from the stored run.
        first = (Stage.model_construct(name=None, start_step=1, train=self.train),) if self.train else ()
        return tuple(accumulate(first + self.stages, _with_a_blend))


def _with_a_blend(before: Stage, stage: Stage) -> Stage:
    return stage if stage.train else stage.model_copy(update={"train": before.train})
