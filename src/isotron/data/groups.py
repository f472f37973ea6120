"""Reads preference pairs and prompts, and packs a step's texts into rows. The batch size counts records.

In the token cache, a record has two documents, of which one may be empty: a chosen and a rejected chat, or a
prompt and the chat with its answer.
"""

import heapq
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotron.config import SizedConfig
from isotron.config.layout import ParallelDims
from isotron.data.chat.packing import Numbers, best_fit, example_lengths
from isotron.data.sources.listed import ListedSource
from isotron.data.tokens import IGNORED, Sequences, Tokens

_RAGGED_TOKENS = 1024
_RAGGED_STEP = 16  # A CPU's matmul library compiles code for each new shape.


class Text(NamedTuple):
    """The ids of a prompt with one answer, and the loss mask of that answer."""

    ids: NDArray[Any]
    loss_mask: NDArray[np.bool_]

    @classmethod
    def of(cls, prompt: Sequence[int], answer: Sequence[int]) -> "Text":
        return cls(
            np.array([*prompt, *answer], np.int64), np.arange(len(prompt) + len(answer)) >= len(prompt)
        )

    @property
    def inputs(self) -> int:
        """Return how many of the ids the model reads: those before the last target, or else all."""
        targets = np.flatnonzero(self.loss_mask)
        return int(targets[-1]) if len(targets) else len(self.ids)


class Group(NamedTuple):
    """One record of a source: a pair, a labelled answer or a prompt."""

    origin: "Groups"
    number: int
    """This is the record's index among all of the source's records, held-out ones included."""
    texts: tuple[Text | None, Text | None]

    @property
    def prompt(self) -> list[int]:
        assert self.texts[0]
        return self.texts[0].ids.tolist()

    @property
    def example_texts(self) -> list[Text]:
        """Return a pair's texts, or else one text: the prompt with its answer if it has one, or without."""
        present = [text for text in self.texts if text]
        return present if self.origin.unit == "pairs" else present[-1:]


class Groups:
    """A split of a source's pairs or prompts, read like `Tokens`, with one record for each sequence."""

    def __init__(
        self, listed: ListedSource, tokens: Tokens, key: str, chosen: Numbers, config: SizedConfig
    ) -> None:
        """`chosen` holds the records' numbers. `key` is the source's fingerprint."""
        (self._shard,) = tokens.shards
        self.listed, self._length = listed, config.data.sequence_length
        self.key = f"{key}-{self._length}"
        self.unit = "pairs" if config.objective.records == "pairs" else "prompts"
        self._sizes = example_lengths(tokens).reshape(-1, 2)
        self._starts = (np.cumsum(self._sizes) - self._sizes.ravel()).reshape(-1, 2)
        self.total = len(self._sizes)
        sizes = self._sizes[chosen]
        self.labelled = int((sizes.min(1) == 0).sum()) if self.unit == "pairs" else 0
        is_long = sizes.max(1) > self._length
        self.too_long = np.zeros(len(chosen), bool)
        self.equal = np.zeros(len(chosen), bool)
        if self.unit == "prompts":
            self.too_long = sizes[:, 0] + config.objective.max_new_tokens > self._length
        self.too_long |= is_long & (config.data.long_examples == "drop")
        may_be_equal = np.ptp(np.minimum(sizes, self._length), axis=1) == 0
        to_check = (is_long | may_be_equal) & ~self.too_long & (self.unit == "pairs")
        for at in np.flatnonzero(to_check):
            texts = [text for text in self.group(chosen[at]).texts if text]
            self.too_long[at] = not all(text.loss_mask.any() for text in texts)
            is_equal = len(texts) == 2 and np.array_equal(texts[0].ids, texts[1].ids)
            self.equal[at] = is_equal and not self.too_long[at]
        is_kept = ~(self.too_long | self.equal)
        self.numbers, self.cut = chosen[is_kept], int((is_long & is_kept).sum())
        self.rows = self.kept = len(self.numbers)
        self.count = self.rows * self._length + 1

    def group(self, number: int) -> Group:
        assert self._shard.loss_mask
        ids, mask = self._shard.ids(), self._shard.loss_mask()
        ends = self._starts[number] + np.minimum(self._sizes[number], self._length)
        first, second = (
            Text(ids[low:high], mask[low:high]) if high > low else None
            for low, high in zip(self._starts[number].tolist(), ends.tolist(), strict=True)
        )
        return Group(self, int(number), (first, second))

    def fill(self, rows: Sequences, row: int, start: int) -> None:
        rows.groups.append(self.group(self.numbers[start // self._length]))

    def record(self, number: int) -> tuple[str, dict[str, Any]]:
        """Return where a prompt stands in its file, and the `prompt` and `columns` that rewards get."""
        assert self._shard.notes
        low, high = self._note_starts[number : number + 2].tolist()
        place, _, record = self._shard.notes()[low:high].tobytes().partition(b"\t")
        file, _, within = place.decode().partition(" ")
        return f"{self.listed.files[int(file)]}, {within}", json.loads(record)

    @cached_property
    def _note_starts(self) -> Numbers:
        assert self._shard.notes
        return np.concatenate([[0], 1 + np.flatnonzero(self._shard.notes() == ord("\n"))])

    def answers(self) -> Iterator[list[tuple[list[int], list[int]]]]:
        """Yield the good answer of each record that has one, as (the ids before it, its ids)."""
        for number in self.numbers:
            if (text := self.group(number).texts[self.unit == "prompts"]) and text.loss_mask.any():
                begin, end = np.flatnonzero(np.diff(text.loss_mask, prepend=False, append=False))[-2:]
                yield [(text.ids[:begin].tolist(), text.ids[begin:end].tolist())]


class Rows(NamedTuple):
    """Packed texts. Each array is (rows, length)."""

    ids: Numbers
    targets: Numbers
    positions: Numbers
    texts: Numbers
    """This gives each target the index of its text, counted through all the bundles. It is -1 elsewhere."""
    bundles: list[list[int]]
    """These are the numbers of each row's bundles."""
    tokens: int
    """This is the number of ids that are not padding."""


@dataclass(frozen=True)
class Packing:
    """The way in which bundles, which are the texts of one prompt, are laid out in rows."""

    row_length: int
    shares_prompts: bool
    """If true, a bundle holds its prompt once, and each answer's positions continue from the prompt's end."""
    ragged_tokens: int = 0
    """If set, a row has about this many tokens, and is computed alone, without its padding."""
    replicas: int = 1
    multiple: int = 0
    """A ragged row's length is rounded up to a multiple of this."""

    @classmethod
    def of(
        cls, config: SizedConfig, layout: ParallelDims, micro_batch_size: int, any_shape: bool
    ) -> "Packing":
        """Choose ragged rows if a device takes `any_shape` at no cost, and rows cannot affect the result.

        Rows do affect it with MoE, whose expert load counts padding, and with RoPE scaled by a row's length.
        """
        packing = cls(config.row_length, config.shares_prompts)
        matters = config.model.num_experts or config.rope_by_length
        if not (config.objective.records and any_shape) or layout.pp > 1 or matters:
            return packing
        tokens = min(_RAGGED_TOKENS, micro_batch_size * config.row_length)
        return replace(
            packing,
            ragged_tokens=tokens,
            replicas=layout.dp,
            multiple=math.lcm(_RAGGED_STEP, layout.tp * layout.cp),
        )

    def split(self, texts: list[Text]) -> list[list[Text]]:
        """Divide one prompt's texts into bundles that each fit a row."""
        shared, room = self._shared(texts), min(self.row_length, self.ragged_tokens or self.row_length)
        bundles, used = list[list[Text]](), room
        for text in texts:
            if (used := used + text.inputs - shared) > room or not bundles:
                bundles.append([])
                used = text.inputs
            bundles[-1].append(text)
        return bundles

    def pack(self, bundles: list[list[Text]]) -> Rows:
        """Lay the bundles out, each in one row. With none, there is one row of padding."""
        shared = list(map(self._shared, bundles))
        sizes = [
            sum(text.inputs for text in texts) - common * (len(texts) - 1)
            for texts, common in zip(bundles, shared, strict=True)
        ]
        by_row = self._balanced(sizes) if self.ragged_tokens else self._fitted(sizes)
        longest = max(1, *(sum(sizes[number] for number in row) for row in by_row))
        length = -(-longest // self.multiple) * self.multiple if self.ragged_tokens else self.row_length
        ids, targets, positions, numbers = (np.full((len(by_row), length), x) for x in (0, IGNORED, 0, -1))
        firsts = np.cumsum([0, *map(len, bundles)])
        for row, own in enumerate(by_row):
            end = 0
            for bundle in own:
                for index, text in enumerate(bundles[bundle]):
                    low, high = shared[bundle] * bool(index), text.inputs
                    start, end = end, end + high - low
                    ids[row, start:end], positions[row, start:end] = text.ids[low:high], np.arange(low, high)
                    (learned,) = np.nonzero(text.loss_mask[low + 1 : high + 1])
                    targets[row, start + learned] = text.ids[low + 1 + learned]
                    numbers[row, start + learned] = firsts[bundle] + index
        return Rows(ids, targets, positions, numbers, by_row, sum(sizes))

    def _shared(self, texts: list[Text]) -> int:
        """Count the inputs that all the texts have in common, and that predict no target."""
        if not self.shares_prompts or len(texts) < 2:
            return 0
        most = min(int(text.loss_mask.argmax()) for text in texts) - 1
        differ = np.any([text.ids[:most] != texts[0].ids[:most] for text in texts], axis=0)
        return int(differ.argmax()) if differ.any() else most

    def _fitted(self, sizes: list[int]) -> list[list[int]]:
        places = best_fit(np.array(sizes, np.int64), self.row_length)
        rows: list[list[int]] = [[] for _ in range(1 + places.max(initial=0) // self.row_length)]
        for number, place in enumerate(places.tolist()):
            rows[place // self.row_length].append(number)
        return rows

    def _balanced(self, sizes: list[int]) -> list[list[int]]:
        """Make equally many rows for each replica. Bundles go, longest first, into the emptiest row."""
        count = self.replicas * -(-sum(sizes) // (self.replicas * self.ragged_tokens))
        rows: list[tuple[int, int, list[int]]] = [
            (0, row, []) for row in range(max(1, min(count, len(sizes))))
        ]
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            size, row, own = rows[0]
            heapq.heapreplace(rows, (size + sizes[number], row, [*own, number]))
        return [sorted(own) for *_, own in sorted(rows, reverse=True)]
