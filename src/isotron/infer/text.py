"""Streams generated text. A piece never holds half a character, or any part of a stop string."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from isotron.config.fields import unescaped
from isotron.data import Tokenizer
from isotron.errors import InputError
from isotron.infer.generation import Row, Sampling, generate_ids
from isotron.model import Decoder
from isotron.seeds import derive_seed

_REPLACEMENT = "\ufffd"


@dataclass
class Completion:
    """One generated text, with its prompt. It is filled in as generation proceeds."""

    prompt: str
    sample: int
    """The index of this sample among those of its prompt, from 0."""
    text: str = ""
    ids: list[int] = field(default_factory=list)
    """The generated token ids, without the stop token."""
    finish_reason: Literal["stop", "length"] | None = None


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Encode a prompt. An empty one becomes the document separator, or else a newline."""
    try:
        ids = tokenizer.encode_prompt(prompt.encode().decode())
    except UnicodeError:
        raise InputError("The prompt is not valid UTF-8.") from None
    if ids:
        return ids
    if tokenizer.separator_id is not None:
        return [tokenizer.separator_id]
    line_ends = [tokenizer.vocabulary[token] for token in ("\n", "Ċ") if token in tokenizer.vocabulary]
    return line_ends[:1] or [0]


class IncrementalDecoder:
    """An incremental decoder, which turns one text's tokens into pieces that later tokens cannot change."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        # A token's text may depend on the one before it, so a few earlier tokens are decoded with it.
        self._lead, self._pending, self._held = prompt[-4:], list[int](), ""
        for count in range(5, 9):  # They must not begin inside a character.
            if self._decode(self._lead).startswith(_REPLACEMENT):
                self._lead = prompt[-count:]
        self.stopped = False

    def add(self, token: int) -> str:
        """Take the next token, and return the text that is now final, which may be empty."""
        self._pending.append(token)
        text = self._unreleased()
        if text.endswith(_REPLACEMENT) and not any(stop in text for stop in self._stops):
            return ""
        self._lead, self._pending = self._pending, []
        return self._release(text, last=False)

    def finish(self) -> str:
        """Return the text that was held back. An incomplete last character is dropped."""
        return "" if self.stopped else self._release(self._unreleased().rstrip(_REPLACEMENT), last=True)

    def _unreleased(self) -> str:
        return self._held + self._decode(self._lead + self._pending)[len(self._decode(self._lead)) :]

    def _release(self, text: str, last: bool) -> str:
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        open_ends = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        end = len(text) if last else next(open_ends, len(text))
        self._held = text[end:]
        return text[:end]


def generate_texts(
    model: Decoder,
    tokenizer: Tokenizer,
    completions: list[Completion],
    sampling: Sampling,
    context: int,
    eos_ids: Collection[int] = (),
    encoded: dict[str, list[int]] | None = None,
) -> Iterator[tuple[Completion, str]]:
    """Fill in the completions, and yield each new piece of text with its completion.

    A completion's last piece, which may be empty, comes with its `finish_reason` set. `encoded` maps the
    prompts to their ids, if those are known already.
    """
    stop_ids = {_token_id(tokenizer, token) for token in sampling.stop_tokens}
    stop_ids |= set(() if sampling.ignore_eos else eos_ids)
    prompts = encoded or {
        completion.prompt: prompt_ids(tokenizer, completion.prompt) for completion in completions
    }

    def batch(some: list[Completion]) -> Iterator[tuple[Completion, str]]:
        rows = {}
        for completion in some:
            ids = prompts[completion.prompt]
            row = Row(ids, derive_seed(sampling.seed, completion.sample))
            rows[row] = completion, IncrementalDecoder(tokenizer, ids, sampling.stop)
        for row, token in generate_ids(model, list(rows), sampling, context, tokenizer.size):
            completion, decoder = rows[row]
            piece = ""
            if token not in stop_ids:
                completion.ids.append(token)
                piece = decoder.add(token)
            if token in stop_ids or decoder.stopped or len(completion.ids) == sampling.tokens:
                piece += decoder.finish()
                completion.finish_reason = "stop" if token in stop_ids or decoder.stopped else "length"
                row.done = True
            completion.text += piece
            if piece or row.done:
                yield completion, piece

    size = sampling.batch_size
    batches = (batch(completions[start : start + size]) for start in range(0, len(completions), size))
    return chain.from_iterable(batches)


def _token_id(tokenizer: Tokenizer, token: int | str) -> int:
    if isinstance(token, int):
        ids = [token]
    else:
        ids = [tokenizer.vocabulary[token]] if token in tokenizer.vocabulary else []
        ids = ids or tokenizer.encode_continuation(unescaped(token))
    if len(ids) != 1 or not 0 <= ids[0] < tokenizer.size:
        raise InputError(
            f"The stop token {token!r} is not one of the tokenizer's {tokenizer.size:,} tokens. "
            "For any text, use a stop string."
        )
    return ids[0]
