"""Builds each step's global batch from the stage's blend of sources, as a function of one small cursor."""

import math
from collections import ChainMap
from collections.abc import Generator, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isotron.config import SizedConfig
from isotron.config.stages import at_step, shape_starts
from isotron.data.corpus import Corpus
from isotron.data.datasets import Dataset, training_dataset, whole_held_out
from isotron.data.groups import Group, Groups, Packing, Rows
from isotron.data.readers.reading import tally_sentences
from isotron.data.sources.listed import source_id
from isotron.data.stream import Stream
from isotron.data.tokens import IGNORED, Sequences
from isotron.data.windows import Epochs, HeldOut, ReadPosition, blend_counts
from isotron.errors import InputError, collected_notices
from isotron.shards import even_part

_MOST_STEP_TOKENS = 2**27


@dataclass(frozen=True)
class Cursor:
    """The position in the data after a step. It is the same on every rank."""

    step: int = 0
    blended: int = 0
    """This counts the sequences since the stage began."""
    sources: dict[str, ReadPosition] = field(default_factory=dict)
    """Positions are keyed by fingerprint, so a source resumes even if it is moved or listed elsewhere."""

    def taken(self, key: str) -> int:
        """Return how many sequences have been read from the dataset with this key."""
        return self.sources.get(key, {}).get("taken", 0)


@dataclass(frozen=True)
class Batch:
    """A batch of input ids and their targets. Each array is (rows, length)."""

    ids: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64] | None
    """Positions restart at each document. They are None if each row is one sequence, counted from 0."""
    sources: list[str]
    """This names each row's source."""
    groups: tuple[Group, ...] = ()
    """These are the batch's pairs or prompts. A batch of text or examples has none."""
    values: NDArray[np.float32] | None = None
    """An objective may give each token some numbers of its own, as (rows, length, count)."""
    tokens: int = 0
    """This is the number of tokens that a step on this batch adds to the count of tokens seen."""

    @classmethod
    def packed(cls, rows: Rows, values: NDArray[Any] | None = None) -> "Batch":
        floats = None if values is None else values.astype(np.float32)
        return cls(rows.ids, rows.targets, rows.positions, [""] * len(rows.ids), (), floats, rows.tokens)

    @classmethod
    def of(cls, rows: Sequences, sources: list[str], mask_first_tokens: bool = False) -> "Batch":
        """Shift sequences into inputs and targets. A target outside the loss mask becomes `IGNORED`."""
        positions = None
        if rows.starts is not None:
            if mask_first_tokens:
                rows.loss_mask[rows.starts] = False
            columns = np.arange(rows.ids.shape[1] - 1)
            positions = columns - np.maximum.accumulate(rows.starts[:, :-1] * columns, axis=1)
        targets = np.where(rows.loss_mask[:, 1:], rows.ids[:, 1:], IGNORED)
        return cls(rows.ids[:, :-1].copy(), targets, positions, sources, tokens=targets.size)

    def part(self, index: int, parts: int, rows: int) -> "Batch":
        """Return shard `index` of `parts` even shards, padded to `rows` with rows that have no target."""
        span = even_part(len(self.ids), parts, index)
        ours = slice(span.start, span.stop)

        def cut(array: NDArray[Any], filler: int) -> NDArray[Any]:
            widths = [(0, rows - len(span))] + [(0, 0)] * (array.ndim - 1)
            return np.pad(array[ours], widths, constant_values=filler)

        positions, values = (x if x is None else cut(x, 0) for x in (self.positions, self.values))
        return Batch(cut(self.ids, 0), cut(self.targets, IGNORED), positions, self.sources[ours], (), values)


@dataclass(frozen=True)
class Blend:
    """One stage's datasets, and the integer weights by which they are mixed."""

    name: str | None
    start_step: int
    datasets: list[Dataset]
    weights: list[int]
    length: int
    batch_size: int


class Loader:
    """The data loader, which yields the training batches and those for evaluation."""

    def __init__(self, corpus: Corpus, config: SizedConfig) -> None:
        """Open the datasets once for each stage that changes the sequences' shape, such as their length.

        This loader has the first stage's attributes. Later stages have shallow copies, which `at` returns.
        """
        self.blends: list[Blend] = []
        self._by_start: dict[int, Loader] = {}
        starts, timeline = shape_starts(config.written), config.data.timeline()
        for start, end in zip(starts, [*starts[1:], math.inf], strict=True):
            view = self._by_start[start] = self if start == 1 else copy(self)
            used = {
                source_id(one) for stage in timeline if start <= stage.start_step < end for one in stage.train
            }
            view._open(corpus, at_step(config, start), used)
        opened = ChainMap(*(view._by_id for view in self._by_start.values()))
        for view in self._by_start.values():
            view.datasets = [view._by_id.get(name) or opened[name] for name in corpus.train]
        for stage in timeline:
            view = self.at(stage.start_step)
            blended = [view._by_id[source_id(source)] for source in stage.train]
            if short := next((dataset for dataset in blended if dataset.size == 0), None):
                raise InputError(
                    f"data.stages: {short.name} has too few tokens to train on for one sequence of "
                    f"{view.length:,}, from step {stage.start_step:,}. Add text, or lower its "
                    "sequence_length."
                )
            weights = _integer_weights([source.weight for source in stage.train], blended)
            self.blends.append(
                Blend(stage.name, stage.start_step, blended, weights, view.length, view.batch_size)
            )

    def _open(self, corpus: Corpus, config: SizedConfig, used: set[str]) -> None:
        self.config, self.length = config, config.data.sequence_length
        self.batch_size: int = config.batch_size
        if self.batch_size * self.length > _MOST_STEP_TOKENS:
            raise InputError(
                f"train.batch_size: {self.batch_size:,} sequences of {self.length:,} are more "
                f"than {_MOST_STEP_TOKENS:,} tokens a step. The batch counts sequences, not tokens."
            )
        self._by_id: dict[str, Dataset] = {}
        keys: list[str] = []
        for name, opened in corpus.train.items():
            keys.append(key := opened.summary.fingerprint.partition(":")[0])
            # Sources with the same tokens each need a read position of their own.
            key += "+" * (keys.count(key) - 1)
            if name in used:
                self._by_id[name] = training_dataset(opened, key, config)
            else:  # These stages only validate on this source, and skip it if it is too short for them.
                with suppress(InputError), collected_notices():
                    self._by_id[name] = training_dataset(opened, key, config)
        self.datasets = list(self._by_id.values())
        self.validation = [whole_held_out(opened, config) for opened in corpus.val]
        self.validation += [dataset.validation for dataset in self.datasets if dataset.validation]
        self.test = [whole_held_out(opened, config) for opened in corpus.test]
        self.test += [dataset.test for dataset in self.datasets if dataset.test]

    def at(self, step: int) -> "Loader":
        """Return the loader whose length, batch size and held-out sequences are those of a step's stage."""
        return self._by_start[max(start for start in self._by_start if start <= max(1, step))]

    def tokens_taken(self, cursor: Cursor, last_step: int) -> list[int]:
        """Return how many tokens each of `datasets` has given by the last step, at whatever lengths."""
        totals = []
        for alike in zip(*(view.datasets for view in self._by_start.values()), strict=True):
            lengths = {one.key: one.sequences.length for one in reversed(alike)}
            totals.append(sum(cursor.taken(key) * n for key, n in lengths.items()))
        for end in sorted({last_step, *(start - 1 for start in self._by_start if start <= last_step)}):
            before, cursor, view = cursor, self.seek(cursor, end, streams=False), self.at(end)
            for index, dataset in enumerate(view.datasets):
                totals[index] += (cursor.taken(dataset.key) - before.taken(dataset.key)) * view.length
        return totals

    def blend_at(self, step: int) -> Blend:
        return next(blend for blend in reversed(self.blends) if blend.start_step <= step)

    def batches(self, cursor: Cursor, last_step: int) -> Generator[tuple[Batch, Cursor], None, None]:
        """Yield the global batch of each step after the cursor, with the cursor that follows it."""
        try:
            while cursor.step < last_step:
                blend = self.blend_at(cursor.step + 1)
                rows = Sequences.blank(blend.batch_size, blend.length, self.config.data.has_bounds)
                sources, cursor = self._advance(cursor, 1, rows)
                yield self._batch(rows, sources), cursor
        finally:
            self.close()

    def seek(self, cursor: Cursor, step: int, streams: bool = True) -> Cursor:
        """Return the cursor after a later step. This is instant, except that streams are read up to there.

        With `streams=False`, a stream's sequences are only counted, so the cursor cannot resume it.
        """
        while cursor.step < step:
            until = min([step, *(b.start_step - 1 for b in self.blends if b.start_step - 1 > cursor.step)])
            cursor = self._advance(cursor, until - cursor.step, None, streams)[1]
        return cursor

    @cached_property
    def trained_on(self) -> list[HeldOut]:
        """Return the training data to evaluate on. Streams have no fixed sequences, and are left out."""
        sized = [(s.name, s.sequences) for s in self.datasets if isinstance(s.sequences, Epochs) and s.size]
        return [HeldOut(name, epochs.tokens, epochs.windows) for name, epochs in sized]

    def starts(self, held: HeldOut) -> list[int]:
        """Return the token offsets of the sequences to score.

        A test set is scored whole. Otherwise `eval.sequences` is the limit, and for training data "all" means
        as many as the largest validation set has.
        """
        most = self.config.eval.sequences
        if any(held is other for other in self.test):
            most = "all"
        elif most == "all" and not any(held is other for other in self.validation):
            most = max(len(self.starts(other)) for other in self.validation)
        return held.starts(self.length, most)

    def held_out_batches(self, held: HeldOut, size: int) -> Iterator[Batch]:
        starts = self.starts(held)
        for first in range(0, len(starts), size):
            group = starts[first : first + size]
            rows = Sequences.blank(len(group), self.length, self.config.data.has_bounds)
            for row, start in enumerate(group):
                held.tokens.fill(self._as_seen_by(rows, bool(held.examples)), row, start)
            yield self._batch(rows, [held.name] * len(group))

    def records_until(self, cursor: Cursor, last_step: int) -> list[tuple[Groups, list[int]]]:
        """Return the numbers of the pairs or prompts that the steps after the cursor train on, by source."""
        end, found = self.seek(cursor, last_step), []
        for dataset in self.datasets:
            if isinstance(epochs := dataset.sequences, Epochs) and isinstance(epochs.tokens, Groups):
                low, high = cursor.taken(dataset.key), end.taken(dataset.key)
                places = set(epochs.order(low, min(high, low + 2 * epochs.size)))
                found.append((epochs.tokens, epochs.tokens.numbers[sorted(places)].tolist()))
        return found

    def held_out_records(self) -> list[tuple[Groups, list[int]]]:
        """Return the numbers of the pairs or prompts that evaluations score, by source."""
        every = [
            *self.validation,
            *self.test,
            *(self.trained_on if self.config.eval.train and self.validation else ()),
        ]
        return [
            (held.tokens, [int(held.tokens.numbers[start // self.length]) for start in self.starts(held)])
            for held in every
            if isinstance(held.tokens, Groups)
        ]

    def stream_notices(self, cursor: Cursor) -> dict[str, str]:
        """Return notices of the streams' tallies and repeats so far, keyed by labels that omit the counts."""
        sentences: dict[str, str] = {}
        for dataset in self.datasets:
            state = cursor.sources.get(dataset.key, {})
            sentences |= tally_sentences(dataset.name, state.get("tally", {}))
            if state.get("pass"):
                sentences[f"{dataset.name} pass"] = (
                    f"{dataset.name} has been read to its end, and repeats: this is pass {state['pass'] + 1}."
                )
        return sentences

    def close(self) -> None:
        for dataset in (dataset for view in self._by_start.values() for dataset in view.datasets):
            if isinstance(dataset.sequences, Stream):
                dataset.sequences.close()

    def _batch(self, rows: Sequences, sources: list[str]) -> Batch:
        """Make the batch. Pairs and prompts are packed as the data has them, and the objective repacks."""
        if not rows.groups:
            return Batch.of(rows, sources, self.config.data.mask_first_tokens)
        packing = Packing(self.config.row_length, self.config.shares_prompts)
        packed = packing.pack([group.example_texts for group in rows.groups])
        names = [", ".join(dict.fromkeys(sources[number] for number in row)) for row in packed.bundles]
        return replace(Batch.packed(packed), sources=names, groups=tuple(rows.groups))

    def _as_seen_by(self, rows: Sequences, examples: bool) -> Sequences:
        """Hide `starts` from plain text unless `mask_documents` is set, even in a blend with examples."""
        return rows if examples or self.config.data.mask_documents else replace(rows, starts=None)

    def _advance(
        self, cursor: Cursor, steps: int, rows: Sequences | None, streams: bool = True
    ) -> tuple[list[str], Cursor]:
        """Advance by `steps` steps within one stage. Return each filled row's source, and the new cursor."""
        blend = self.blend_at(cursor.step + 1)
        before = 0 if blend.start_step == cursor.step + 1 else cursor.blended
        after = before + steps * blend.batch_size
        states = dict(cursor.sources)
        sources: list[str] = []
        had = blend_counts(blend.weights, before)
        due = blend_counts(blend.weights, after)
        for dataset, low, high in zip(blend.datasets, had, due, strict=True):
            state = states.get(dataset.key, {})
            if streams or isinstance(dataset.sequences, Epochs):
                seen = rows and self._as_seen_by(rows, bool(dataset.examples))
                states[dataset.key] = dataset.sequences.take(state, high - low, seen, len(sources))
            else:
                states[dataset.key] = {"taken": state.get("taken", 0) + high - low}
            if rows:
                sources += [dataset.name] * (high - low)
        return sources, Cursor(cursor.step + steps, after, states)


def _integer_weights(given: list[float | None], datasets: list[Dataset]) -> list[int]:
    if len(given) == 1:
        return [1]
    if given[0] is None:
        if endless := next((dataset for dataset in datasets if dataset.size is None), None):
            raise InputError(
                f"data: the size of {endless.name} is not known, so its blend needs a weight for each source."
            )
        return [dataset.size or 0 for dataset in datasets]
    fractions = [Fraction(str(weight)) for weight in given]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]
