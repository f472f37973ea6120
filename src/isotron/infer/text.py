"""Text from a model as it comes: whole characters only, and nothing of a stop string."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from isotron.data import Tokenizer
from isotron.errors import InputError
from isotron.infer.generation import Row, Sampling, generate_ids
from isotron.model import Decoder
from isotron.seeds import derive_seed

_REPLACEMENT = "\ufffd"


@dataclass
class Completion:
    prompt: str
    sample: int
    """Counted from 0 for each prompt."""
    text: str = ""
    ids: list[int] = field(default_factory=list)
    """Without a stop token."""
    finish_reason: Literal["stop", "length"] | None = None


def prompt_ids(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """An empty prompt is the start of a document, or else of a line."""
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


class Writer:
    """Turns one text's tokens into pieces that will never have to be taken back."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        # A token's text may depend on the one before it, so a few that are already out are decoded with it.
        self._lead, self._pending, self._held = prompt[-4:], list[int](), ""
        for count in range(5, 9):  # They must not begin inside a character.
            if self._decode(self._lead).startswith(_REPLACEMENT):
                self._lead = prompt[-count:]
        self.stopped = False

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._unsaid()
        if text.endswith(_REPLACEMENT) and not any(stop in text for stop in self._stops):
            return ""
        self._lead, self._pending = self._pending, []
        return self._release(text, last=False)

    def finish(self) -> str:
        """The first bytes of a character whose rest never came are dropped."""
        return "" if self.stopped else self._release(self._unsaid().rstrip(_REPLACEMENT), last=True)

    def _unsaid(self) -> str:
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
    """Fills the completions in. Yields each piece, and one more for a text when it has its finish reason.

    `encoded` has the prompts' ids, if they are known already.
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
            rows[row] = completion, Writer(tokenizer, ids, sampling.stop)
        for row, token in generate_ids(model, list(rows), sampling, context, tokenizer.size):
            completion, writer = rows[row]
            piece = ""
            if token not in stop_ids:
                completion.ids.append(token)
                piece = writer.add(token)
            if token in stop_ids or writer.stopped or len(completion.ids) == sampling.tokens:
                piece += writer.finish()
                completion.finish_reason = "stop" if token in stop_ids or writer.stopped else "length"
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
        ids = [tokenizer.vocabulary[token]] if token in tokenizer.vocabulary else tokenizer.encode(token)
    if len(ids) != 1 or not 0 <= ids[0] < tokenizer.size:
        raise InputError(
            f"The stop token {token!r} is not one of the tokenizer's {tokenizer.size:,} tokens. "
            "For any text, use a stop string."
        )
    return ids[0]
