"""Runs the model in training without gradients, on any layout: it samples completions and scores tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from isotron import hardware
from isotron.config import SizedConfig
from isotron.data import Batch, Tokenizer
from isotron.data.groups import Packing
from isotron.infer.generation import Row, Sampling, decoding_steps, evaluating
from isotron.model import Decoder
from isotron.model.build import ready_to_sample
from isotron.objectives import DeviceBatch
from isotron.objectives.rewards import RewardError
from isotron.parallel.estimate import sampled_at_once
from isotron.parallel.groups import ProcessGroups
from isotron.shards import even_part

T = TypeVar("T")
_BLOCK = 256


@dataclass
class Policy:
    """The model as an objective sees it between steps. All ranks make the same calls, with one result."""

    model: Decoder
    groups: ProcessGroups
    config: SizedConfig
    own_tokenizer: Tokenizer | None
    packing: Packing
    micro_batch_size: int
    as_reference: Callable[[], AbstractContextManager[None]] = nullcontext
    """Inside this context, the model has the weights that it started with."""

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.own_tokenizer, "pairs and prompts are text"
        return self.own_tokenizer

    def by_token(
        self, batch: Batch, score: Callable[[Decoder, Tensor, DeviceBatch], Tensor]
    ) -> NDArray[np.float32]:
        """Return `score` of the hidden states, as (rows, length). Each replica computes its own rows."""
        groups, model, size = self.groups, self.model, self.micro_batch_size
        span = even_part(len(batch.ids), groups.layout.dp, groups.place.dp_rank)
        rows = groups.layout.rows(len(batch.ids))
        ours = DeviceBatch.pinned(batch.part(groups.place.dp_rank, groups.layout.dp, rows), groups.device)
        ours, scores = ours.on(groups.device), torch.zeros(rows, batch.ids.shape[1], device=groups.device)
        with evaluating(model):
            for start in range(0, rows, size):
                part = ours.rows(slice(start, start + size), self.packing.multiple)
                shares = self.packing.shares_prompts
                hidden = model(part.inputs, part.positions, shares_prompts=shares, split=True).hidden
                if model.pipeline_links.last:
                    ours_from = model.cp.rank * hidden.shape[1]
                    found = score(model, hidden, part.own(model.cp))
                    scores[start : start + size, ours_from : ours_from + hidden.shape[1]] = found
        whole = scores.new_zeros(batch.ids.shape)
        if not groups.place.tp_rank:
            whole[span.start : span.stop] = scores[: len(span)]
        return groups.all_reduce(whole).cpu().numpy()

    def sample(
        self, prompts: list[list[int]], seeds: list[list[int]], temperature: float
    ) -> list[list[list[int]]]:
        """Return a completion of each prompt for each of its seeds, with the stop token if it came to one."""
        groups, layout = self.groups, self.groups.layout
        span = even_part(len(prompts), layout.replicas, groups.place.replica)
        ours = [[Row(prompts[index], seed) for seed in seeds[index]] for index in span]
        # Prompts of like lengths share a batch, since all are padded to the longest.
        rows = list(chain(*sorted(ours, key=lambda own: len(own[0].ids))))
        most = sampled_at_once(
            self.config, self.model.compute_dtype.itemsize, hardware.total_memory(groups.device)
        )
        passes = chain.from_iterable(
            self._passes(rows[start : start + most], temperature) for start in range(0, len(rows), most)
        )
        is_sharded = layout.replicas > 1
        with (
            evaluating(self.model),
            nullcontext() if is_sharded or not rows else ready_to_sample(self.model, min(most, len(rows))),
        ):
            while True:
                is_busy = not all(row.done for row in rows)
                if not (groups.any(is_busy)[0] if is_sharded else is_busy):
                    break
                # FSDP's all-gathers need every replica in every forward pass, so an idle one runs a dummy.
                next(passes if is_busy else self._passes([Row([0], 0)], 0))
        completions = [
            [row.ids[len(prompts[index]) :] for row in own] for index, own in zip(span, ours, strict=True)
        ]
        is_first = not (groups.place.tp_rank or groups.place.pp_rank)
        return list(chain(*groups.all_gather(completions if is_first else [])))

    def mapped(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Divide rewards' work among the ranks. If one fails, all raise the first task's error."""
        results: list[Any] = []
        try:
            for index in even_part(len(tasks), self.groups.layout.size, self.groups.rank):
                results.append(tasks[index]())
        except RewardError as error:
            results.append(error)
        results = list(chain(*self.groups.all_gather(results)))
        if failure := next((result for result in results if isinstance(result, RewardError)), None):
            raise failure
        return results

    def _passes(self, rows: list[Row], temperature: float) -> Iterator[None]:
        """Complete the rows, and yield after each forward pass."""
        most, stops = self.config.objective.max_new_tokens, set(self.tokenizer.stop_ids)
        uniforms = {row: torch.rand(most, 2, dtype=torch.float64, generator=row.generator) for row in rows}
        steps = decoding_steps(self.model, rows, Sampling(most), self.config.data.sequence_length)
        for count, (active, logits) in enumerate(steps):
            draws = torch.stack([uniforms[row][count] for row in active])
            tokens = sample_with_uniforms(logits[:, : self.tokenizer.size], temperature, draws)
            for row, token in zip(active, tokens, strict=True):
                if row.done:  # It stays in the batch on a device with static shapes.
                    continue
                row.ids.append(token)
                row.done = token in stops or count + 1 == most
            yield


def sample_with_uniforms(logits: Tensor, temperature: float, uniforms: Tensor) -> list[int]:
    """Sample from logits of (rows, vocabulary), with two uniform numbers for each row.

    One picks a block of tokens and the other a token in it, so rounding moves few boundaries past a draw.
    """
    if not temperature:
        return logits.argmax(1).tolist()
    probabilities = (logits if temperature == 1 else logits / temperature).softmax(1)
    padding = -logits.shape[1] % _BLOCK
    blocks = (F.pad(probabilities, (0, padding)) if padding else probabilities).unflatten(1, (-1, _BLOCK))

    def picked(weights: Tensor, uniform: Tensor) -> Tensor:
        ends = weights.cpu().double().cumsum(1)
        return (ends[:, :-1] <= uniform[:, None] * ends[:, -1:]).sum(1)

    block = picked(blocks.sum(2), uniforms[:, 0])
    inside = blocks.gather(1, block.to(blocks.device)[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return (block * _BLOCK + picked(inside, uniforms[:, 1])).tolist()
