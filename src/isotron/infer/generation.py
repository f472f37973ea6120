"""Text from a model, a token at a time, with a cache of keys and values."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron.data import Tokenizer
from isotron.errors import InputError, IsotronError
from isotron.model import Decoder


@dataclass(frozen=True)
class Sampling:
    tokens: int = 200
    """The most to generate."""
    temperature: float = 0.8
    """0 is greedy."""
    top_k: int = 40
    """0 is off."""
    top_p: float = 1.0
    seed: int = 0
    stop: bool = True
    """Whether the end of a document ends the text."""

    def __post_init__(self) -> None:
        rules = {
            "tokens must be 1 or more": self.tokens >= 1,
            "temperature must be 0 or more": 0 <= self.temperature < math.inf,
            "top-k must be 0 or more": self.top_k >= 0,
            "top-p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "seed must be from 0 to 2^63 - 1": 0 <= self.seed < 2**63,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise InputError(f"Sampling: {'; '.join(broken)}.")


@contextmanager
def evaluating(model: Decoder) -> Iterator[None]:
    training = model.training
    model.train(False)
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(training)


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """An empty prompt is the start of a document, or else of a line."""
    try:
        ids = tokenizer.encode(prompt.encode().decode())
    except UnicodeError:
        raise InputError("The prompt is not valid UTF-8.") from None
    if ids or tokenizer.separator_id is not None:
        return ids or [tokenizer.separator_id or 0]
    return [
        next((tokenizer.vocabulary[line_end] for line_end in "\nĊ" if line_end in tokenizer.vocabulary), 0)
    ]


def generate_ids(
    model: Decoder, prompt: list[int], sampling: Sampling, context: int, usable: int, stop_id: int | None
) -> Iterator[int]:
    """The model sees at most `context` tokens, and only ids below `usable` are drawn."""
    generator, ids = torch.Generator().manual_seed(sampling.seed), list(prompt)
    capacity = min(context, len(ids) + sampling.tokens)
    caches, unseen, seen = model.new_caches(capacity), ids[-context:], 0
    for _ in range(sampling.tokens):
        if seen + len(unseen) > context:
            # Cached keys hold their positions, so the window moves by starting again from its newer half.
            caches, unseen, seen = model.new_caches(capacity), ids[-max(1, context // 2) :], 0
        with evaluating(model):
            hidden = model.hidden_states(torch.tensor([unseen], device=model.head.device), caches=caches)
            token = draw(model.logits(hidden[0, -1])[:usable].cpu(), sampling, generator)
        if sampling.stop and token == stop_id:
            return
        yield token
        ids.append(token)
        seen, unseen = seen + len(unseen), [token]


def draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """logits: (vocabulary,), on the CPU, so that a seed means the same on every device."""
    if not logits.isfinite().all():
        raise IsotronError(
            "The model's outputs are not finite, so it has diverged. Lower the learning rates."
        )
    if sampling.temperature == 0:
        return int(logits.argmax())
    values, ids = logits.double().topk(min(sampling.top_k or len(logits), len(logits)))
    probabilities = ((values - values[0]) / sampling.temperature).softmax(0)
    probabilities[probabilities.cumsum(0) - probabilities >= sampling.top_p] = 0
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])


def generate_text(
    model: Decoder, tokenizer: Tokenizer, prompt: str, sampling: Sampling, context: int
) -> Iterator[str]:
    """The continuation, in pieces as they come. A character that spans tokens comes whole."""
    start = prompt_ids(tokenizer, prompt)
    # A token's text may depend on the one before it, so a few that are already out are decoded with it.
    lead, pending = start[-4:], []
    for token in generate_ids(model, start, sampling, context, tokenizer.size, tokenizer.separator_id):
        pending.append(token)
        text = tokenizer.decode(lead + pending)
        if not text.endswith("\ufffd"):
            yield text[len(tokenizer.decode(lead)) :]
            lead, pending = pending, []
    yield tokenizer.decode(lead + pending)[len(tokenizer.decode(lead)) :]
