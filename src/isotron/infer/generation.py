"""Generates token ids for a batch of prompts, with a KV cache, and holds the sampling settings."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron import hardware
from isotron.errors import InputError, IsotronError
from isotron.model import Decoder
from isotron.model.context import KVCache


@dataclass(frozen=True)
class Sampling:
    """The settings of generation."""

    tokens: int = 200
    """The most tokens to generate for each text."""
    temperature: float = 0.8
    """A temperature of 0 means greedy decoding."""
    top_k: int = 40
    """Sample from the k likeliest tokens. 0 turns this off."""
    top_p: float = 1.0
    seed: int = 0
    samples: int = 1
    """The number of texts for each prompt."""
    stop: str | Sequence[str] = ()
    """A text ends before the first of these strings."""
    stop_tokens: Sequence[int | str] = ()
    """Tokens or ids that end a text, in addition to the model's own stop tokens."""
    ignore_eos: bool = False
    """Continue past the model's own stop tokens."""
    loops: int | None = None
    """How often a recurrent model runs its looped block. The default is its `max_loop_iters`."""
    cache: bool = True
    """Use a KV cache. Without it, each token is computed from the whole text again."""
    batch_size: int = 32
    """The most texts that are generated together."""
    repetition_penalty: float = 1.0
    """Above 1, tokens that the prompt or the text holds become less likely, as in transformers."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if isinstance(self.stop_tokens, int | str):
            object.__setattr__(self, "stop_tokens", (self.stop_tokens,))
        rules = {
            "tokens must be 1 or more": self.tokens >= 1,
            "temperature must be 0 or more": 0 <= self.temperature < math.inf,
            "top-k must be 0 or more": self.top_k >= 0,
            "top-p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "the repetition penalty must be above 0": 0 < self.repetition_penalty < math.inf,
            "seed must be from 0 to 2^63 - 1": 0 <= self.seed < 2**63,
            "samples must be 1 or more": self.samples >= 1,
            "a stop string cannot be empty": all(self.stop),
            "loops must be 0 or more": (self.loops or 0) >= 0,
            "batch size must be 1 or more": self.batch_size >= 1,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise InputError(f"Sampling: {'; '.join(broken)}.")


@contextmanager
def evaluating(model: Decoder) -> Iterator[None]:
    """Put the model in eval mode, with gradients off, for the block."""
    if training := model.training:
        model.train(False)
    try:
        with torch.no_grad():
            yield
    finally:
        if training:
            model.train(True)


class Row:
    """One sequence of the batch. It has its own random generator, so the other rows do not affect it."""

    def __init__(self, prompt: list[int], seed: int) -> None:
        self.ids = list(prompt)
        self.generator = torch.Generator().manual_seed(seed)
        self.start = 0
        """The index of the first id that is inside the model's context window."""
        self.done = False
        """The caller of `generate_ids` sets this to end the sequence."""


def generate_ids(
    model: Decoder, rows: list[Row], sampling: Sampling, context: int, usable: int
) -> Iterator[tuple[Row, int]]:
    """Yield each new token with its row. The model sees `context` tokens, and samples ids below `usable`."""
    for active, on_device in decoding_steps(model, rows, sampling, context):
        logits = on_device.cpu()[:, :usable]
        if sampling.repetition_penalty != 1:
            logits = _penalised(logits, active, sampling.repetition_penalty)
        for row, token in zip(active, draw(logits, sampling, [row.generator for row in active]), strict=True):
            row.ids.append(token)
            if not row.done:
                yield row, token


def decoding_steps(
    model: Decoder, rows: list[Row], sampling: Sampling, context: int
) -> Iterator[tuple[list[Row], Tensor]]:
    """Yield the rows that are in the batch with their next logits, after one forward pass each time.

    The caller appends a token to each of those rows. Rows with the same prompt share its computation.
    """
    cache, static = None, hardware.backend(model.device).static_shapes
    for row in rows:
        row.start = max(0, len(row.ids) - context)
    for left in range(sampling.tokens, 0, -1):
        for row in rows:
            if len(row.ids) - row.start > context:
                # Cached keys hold their positions, so the window moves by starting again from its newer half.
                row.start, cache = len(row.ids) - max(1, context // 2), None
        lengths = [len(row.ids) - row.start for row in rows]
        if model.arch.rope_scaling.rope_type == "longrope" and model.arch.unscaled_length + 1 in lengths:
            cache = None  # From this length on, every position has other angles.
        if cache and cache.length < cache.capacity:
            positions = [[length - 1] for length in lengths] if min(lengths) <= cache.length else None
            logits = _next_logits(model, [row.ids[-1:] for row in rows], positions, cache, sampling.loops)
        else:
            # Refilling a full cache would change the angles that dynamic RoPE has given its keys.
            ahead = left if model.arch.rope_scaling.rope_type == "dynamic" else max(256, *lengths)
            room = min(context, max(lengths) + min(left, ahead))
            cache = KVCache(room) if sampling.cache else None
            logits = _prefilled(model, [tuple(row.ids[row.start :]) for row in rows], cache, sampling.loops)
        yield rows, logits
        active = [index for index, row in enumerate(rows) if not row.done]
        if not active:
            return
        if static or len(active) == len(rows):  # With static shapes, finished rows stay.
            continue
        if cache:
            with _generating(model):
                cache.keep_rows(active)
        rows = [rows[index] for index in active]


@contextmanager
def _generating(model: Decoder) -> Iterator[None]:
    # A model in training may all-gather its weights here. They need gradients later, so no inference mode.
    with evaluating(model), torch.inference_mode(model.head_gemv is not None), torch.no_grad():
        yield


def _prefilled(
    model: Decoder, texts: list[tuple[int, ...]], cache: KVCache | None, loops: int | None
) -> Tensor:
    """Fill the cache with the texts, and return their next logits. Equal texts are computed once."""
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    # Padding goes on the left, at position 0, where each token is a document of its own.
    gaps = [[0] * (max(map(len, places)) - len(text)) for text in places]
    ids = [[*gap, *text] for gap, text in zip(gaps, places, strict=True)]
    positions = [[*gap, *range(len(text))] for gap, text in zip(gaps, places, strict=True)]
    logits = _next_logits(model, ids, positions if any(gaps) else None, cache, loops)
    if len(places) == len(texts):
        return logits
    copies = [places[text] for text in texts]
    with _generating(model):
        if cache:
            cache.keep_rows(copies)
        return logits[copies]


def _next_logits(
    model: Decoder,
    ids: list[list[int]],
    positions: list[list[int]] | None,
    cache: KVCache | None,
    loops: int | None,
) -> Tensor:
    device = model.device
    with _generating(model):
        places = None if positions is None else torch.tensor(positions, device=device)
        with hardware.changing_attention_shapes(device):
            hidden = model(torch.tensor(ids, device=device), places, cache, loops).hidden[:, -1]
        if model.pipeline_links.last:
            return model.pipeline_links.from_last(model.logits(hidden))
        return model.pipeline_links.from_last(torch.empty(len(ids), model.arch.vocab_size, device=device))


def _penalised(logits: Tensor, rows: list[Row], penalty: float) -> Tensor:
    """Apply the repetition penalty of CTRL (Keskar et al., 2019) to the logits of each row's own tokens."""
    seen = torch.zeros(logits.shape, dtype=torch.bool)
    for marks, row in zip(seen, rows, strict=True):
        marks[row.ids] = True
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def draw(logits: Tensor, sampling: Sampling, generators: list[torch.Generator]) -> list[int]:
    """Sample a token for each row of logits: (rows, vocabulary).

    The logits are on the CPU, so that a seed gives the same draws on every device.
    """
    if not math.isfinite(logits.sum()):
        raise IsotronError(
            "The model's outputs are not finite, so it has diverged. Lower the learning rates."
        )
    if sampling.temperature == 0:
        return logits.argmax(1).tolist()
    values, ids = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    probabilities = ((values - values[:, :1]).double() / sampling.temperature).softmax(1)
    probabilities[probabilities.cumsum(1) - probabilities >= sampling.top_p] = 0
    return [
        int(choices[torch.multinomial(odds, 1, generator=generator)])
        for choices, odds, generator in zip(ids, probabilities, generators, strict=True)
    ]
