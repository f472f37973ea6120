"""Computes the log-likelihoods of many continuations. A context that several share is computed once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron import hardware
from isotron.data import Tokenizer
from isotron.data.tokens import IGNORED
from isotron.errors import InputError, notice
from isotron.infer.generation import evaluating
from isotron.infer.text import prompt_ids
from isotron.model import Decoder
from isotron.model.context import KVCache
from isotron.parallel.groups import ProcessGroups
from isotron.progress import progress

Pair = tuple[list[int], list[int]]
"""The token ids of a context and of its continuation."""
_SCORED_AT_ONCE = 512
_Group = tuple[tuple[int, ...], list[tuple[int, list[int]]]]
"""A context, and its continuations, each with its index among all the pairs."""


def split(tokenizer: Tokenizer, most: int, context: str, continuation: str) -> Pair:
    """Tokenize a pair as lm-evaluation-harness does: the context's trailing spaces join the continuation.

    Where a token would span the joint, the harness loses text. Here the continuation is then encoded apart.
    """
    if context.strip():
        ids = prompt_ids(tokenizer, context.rstrip())
        whole = prompt_ids(tokenizer, context + continuation)
        following = whole[len(ids) :]
        if whole[: len(ids)] != ids or not following:
            following = tokenizer.encode_continuation(context[len(context.rstrip()) :] + continuation)
    else:
        ids = prompt_ids(tokenizer, "")
        following = tokenizer.encode(context + continuation)
    if not following:
        raise InputError(f"The continuation {continuation!r} has no tokens, so it cannot be scored.")
    if len(following) > most:
        raise InputError(f"A continuation has {len(following):,} tokens, and the model sees {most:,}.")
    return ids, following


@dataclass(frozen=True)
class Splitter:
    """Tokenizes the texts of tasks as they are opened, and counts what the tokenizer cannot spell."""

    tokenizer: Tokenizer
    context: int
    resumed: bool = False
    """This is true for a resumed run, whose tasks are adapted to fit and not refused."""
    tally: Counter[str] = field(default_factory=Counter)

    def __call__(self, context: str, continuation: str) -> Pair:
        ids, following = split(self.tokenizer, self.context, context, continuation)
        self.tally.update(self.tokenizer.tally([context, continuation], ids + following))
        return ids, following

    def prompt(self, text: str) -> None:
        self.tally.update(self.tokenizer.tally([text], prompt_ids(self.tokenizer, text)))


@dataclass(frozen=True)
class EvalModel:
    """A model under evaluation. All ranks of its process groups must make the same calls."""

    model: Decoder
    tokenizer: Tokenizer
    context: int
    groups: ProcessGroups

    def pair(self, context: str, continuation: str) -> Pair:
        return split(self.tokenizer, self.context, context, continuation)

    def likelihoods(self, pairs: Sequence[Pair], label: str = "Scoring") -> list[tuple[float, bool]]:
        """Return each continuation's log-probability, and whether greedy decoding would give it."""
        by_context, groups = defaultdict(list), self.groups
        for number, (context, continuation) in enumerate(pairs):
            by_context[tuple(context[len(continuation) - self.context - 1 :])].append((number, continuation))
        if cut := sum(len(a) + len(b) > self.context + 1 for a, b in pairs):
            notice(
                f"{label}: {cut:,} texts are longer than the model's {self.context:,} tokens, "
                "and lose their start."
            )
        ordered = sorted(by_context.items(), key=lambda group: (len(group[0]) // 8, _longest(group)))
        batches = list(_batches(ordered, hardware.backend(groups.device).scoring_tokens))
        replicas = groups.layout.replicas
        # So that no replica idles, one-token batches fill the last round. Their scores go to a spare row.
        found = torch.zeros(len(pairs) + 1, 2, device=groups.device)
        filler: _Group = (0,), [(len(pairs), [0])]
        batches += [[filler]] * (-len(batches) % replicas)
        with evaluating(self.model), progress(label, len(batches)) as report:
            for index in range(groups.place.replica, len(batches), replicas):
                groups.pulse()
                numbers = [number for _, members in batches[index] for number, _ in members]
                found[numbers] = self._scored(batches[index])
                report(index)
        # All ranks of a replica hold the same scores, so only one of them adds to the all-reduce.
        if groups.place.pp_rank or groups.place.tp_rank:
            found.zero_()
        groups.all_reduce(found)
        return [(total, not misses) for total, misses in found[:-1].tolist()]

    def _scored(self, batch: list[_Group]) -> Tensor:
        """Score a batch: fill the KV cache with each context once, and then run all the continuations.

        Padding lies at position 0, where each token is a document of its own.
        """

        def as_tensor(rows: list[list[int]], filler: int, on_left: bool = False) -> Tensor:
            width = max(1, *map(len, rows))
            gaps = ([filler] * (width - len(row)) for row in rows)
            padded = [gap + row if on_left else row + gap for gap, row in zip(gaps, rows, strict=True)]
            return torch.tensor(padded, device=self.groups.device)

        prefixes = as_tensor([list(context[:-1]) for context, _ in batch], 0, on_left=True)
        cache = KVCache(prefixes.shape[1] + max(1, *map(_longest, batch)))
        places = as_tensor([list(range(len(context) - 1)) for context, _ in batch], 0, on_left=True)
        _target_scores(self.model, prefixes, None, places, cache)
        cache.keep_rows([row for row, (_, members) in enumerate(batch) for _ in members])
        rows = [(context, tail) for context, members in batch for _, tail in members]
        return _target_scores(
            self.model,
            as_tensor([[context[-1], *tail][: len(tail)] for context, tail in rows], 0),
            as_tensor([tail for _, tail in rows], IGNORED),
            as_tensor([[len(context) - 1 + n for n in range(len(tail))] for context, tail in rows], 0),
            cache,
        )


def _target_scores(
    model: Decoder, ids: Tensor, targets: Tensor | None, positions: Tensor, cache: KVCache
) -> Tensor:
    """Return each row's summed log-probability, and how many of its targets are not the likeliest token.

    The result is (batch, 2), on every pipeline stage. Without targets, this only fills the cache.
    """
    with hardware.changing_attention_shapes(ids.device):
        hidden = model(ids, positions, cache).hidden.flatten(0, 1)
    scores = torch.zeros(ids.numel(), 2, device=ids.device)
    if targets is not None and model.pipeline_links.last:
        targets, scored = targets.flatten(), torch.arange(ids.numel(), device=ids.device)
        if not hardware.backend(ids.device).static_shapes:
            scored = scored[targets != IGNORED]
        for places in scored.split(_SCORED_AT_ONCE) if len(scored) else ():
            logits, wanted = model.logits(hidden[places]), targets[places]
            losses = F.cross_entropy(logits, wanted, reduction="none")
            scores[places] = torch.stack([-losses, (logits.argmax(1) != wanted) & (wanted != IGNORED)], 1)
    return model.pipeline_links.from_last(scores.view(*ids.shape, 2).sum(1))


Task = Callable[[EvalModel], dict[str, dict[str, Any]]]
"""A task returns its metrics by task name. A group of the harness has several names."""


def _longest(group: _Group) -> int:
    return max(len(continuation) for _, continuation in group[1])


def _batches(groups: list[_Group], most: int) -> Iterator[list[_Group]]:
    """Yield batches whose KV cache holds at most `most` tokens, unless one context alone needs more."""
    batch, rows, longest_context, longest_tail = list[_Group](), 0, 0, 0
    for group in groups:
        own = len(group[1]), len(group[0]), _longest(group)
        grown = rows + own[0], max(longest_context, own[1]), max(longest_tail, own[2])
        # A much shorter continuation starts a new batch too, or it would be mostly padding.
        if batch and (grown[0] * (grown[1] + grown[2]) > most or own[2] < longest_tail // 2):
            yield batch
            batch, grown = [], own
        batch.append(group)
        rows, longest_context, longest_tail = grown
    if batch:
        yield batch
