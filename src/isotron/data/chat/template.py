"""Chooses a tokenizer's chat template, and encodes chats as ids with a loss mask."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from isotron.config import Config, SizedConfig, either
from isotron.config.schema import TEMPLATES, TokenizerConfig
from isotron.config.sources import READ_VERSION
from isotron.data import cache
from isotron.data.chat.formats import Conversation, conversation
from isotron.data.chat.rendering import Renderer
from isotron.data.chat.spans import Spans
from isotron.data.chat.turns import RecordError, Span
from isotron.data.chat.version1 import SpansVersion1
from isotron.data.encoding import TokenBlock
from isotron.data.readers.documents import Piece, overlapping_pieces
from isotron.data.tokenizer import GENERATION, SETTINGS, TEMPLATE, Tokenizer
from isotron.errors import InputError, notice, some

_BATCH_CHARACTERS = 2**18
_MARKER = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c\w[\w\u2581]*\uff5c>|<(?:start|end)_of_\w+>")


def template_source(settings: TokenizerConfig, own: str | None = None) -> str:
    """Return the Jinja text that `tokenizer.chat_template` selects. `own` is the tokenizer's template."""
    name = settings.chat_template
    if name == "auto":
        return own or built_in_template("chatml")
    return built_in_template(name) if name in TEMPLATES else name


def built_in_template(name: str) -> str:
    return (Path(__file__).parent / "templates" / f"{name}.jinja").read_text("utf-8")


def for_chats(config: Config, tokenizer: Tokenizer) -> tuple[Config, Tokenizer]:
    """Give the tokenizer its chat template, special tokens and stop tokens, and resolve the config to match.

    Applying this twice changes nothing.
    """
    settings, own = config.tokenizer, tokenizer.chat_template
    source = template_source(settings, own)
    built_in = settings.chat_template in ("auto", *TEMPLATES) and source != own
    if built_in and tokenizer.start_ids and "bos_token" in tokenizer.named_tokens:
        source = "{{ bos_token }}" + source
    if settings.chat_template == "auto" and not own:
        notice(
            "The tokenizer has no chat template, so it gets ChatML. tokenizer.chat_template names another."
        )
    in_template = _MARKER.findall(source) if source != own else []
    markers = either(settings.add_tokens, tuple(dict.fromkeys(in_template)))
    if new := [token for token in markers if token not in tokenizer.special_tokens]:
        notice(f"The tokenizer gets the special tokens {some(new, 8)}.")
    values: dict[str, object] = {"tokenizer.add_tokens": markers}
    if "strftime_now" in source:  # Or the same chats would give other tokens tomorrow.
        values["tokenizer.chat_date"] = either(settings.chat_date, date.today())
    tokenizer = tokenizer.with_tokens(new)
    if "eos_token" in source and "eos_token" not in tokenizer.named_tokens:
        raise InputError(
            "tokenizer.chat_template: it needs an eos_token, and the tokenizer has none. Use chatml."
        )
    if source != own:
        kept = {key: value for key, value in tokenizer.settings.items() if key != "chat_template"}
        tokenizer = tokenizer.with_files({TEMPLATE: source, SETTINGS: json.dumps(kept, indent=2)})
    stops = Chat.of(config, tokenizer).stop_ids
    if config.lora.rank:
        values["lora.tokens"] = either(config.lora.tokens, _untrained_ids(tokenizer, markers, stops))
    return config.updated(values), _with_stops(tokenizer, markers, stops)


def _untrained_ids(tokenizer: Tokenizer, markers: Sequence[str], stops: list[int]) -> tuple[int, ...]:
    """Return the ids of the template's tokens whose embeddings the base model has not learned.

    A base model that does not stop at its own template's end of turn has never been trained on that template.
    """
    tokens, ids = set(markers), set[int]()
    if stops[0] not in tokenizer.stop_ids:
        tokens |= {token for token in tokenizer.special_tokens if token in (tokenizer.chat_template or "")}
        ids = set(stops)
    ids |= {tokenizer.vocabulary[token] for token in tokens if token.strip()}
    return tuple(sorted(ids - {tokenizer.separator_id, *tokenizer.start_ids}))


def _with_stops(tokenizer: Tokenizer, markers: Sequence[str], stops: list[int]) -> Tokenizer:
    """Make the generation config stop at the template's end of turn, and suppress no template token."""
    generation = tokenizer.generation_settings()
    generation["eos_token_id"] = list(dict.fromkeys(stops + tokenizer.stop_ids))
    if suppressed := generation.get("suppress_tokens"):  # An export suppresses unused embedding rows.
        used = {*generation["eos_token_id"], *(tokenizer.vocabulary[token] for token in markers)}
        generation["suppress_tokens"] = [token for token in suppressed if token not in used] or None
    return tokenizer.with_files({GENERATION: json.dumps(generation)})


class Chat:
    """A tokenizer with its chat template, which encodes prompts and training examples."""

    def __init__(
        self, tokenizer: Tokenizer, day: date | None = None, read_version: int = READ_VERSION
    ) -> None:
        assert tokenizer.chat_template
        self.tokenizer = tokenizer
        today = datetime(day.year, day.month, day.day) if day else None
        self._render = Renderer(
            tokenizer.chat_template, tokenizer.named_tokens, today, adapts=read_version > 1
        )
        self.spans = (Spans if read_version > 1 else SpansVersion1)(self._render, tokenizer.special_tokens)
        self.stop_ids = [tokenizer.vocabulary[token] for token in self.spans.stops]
        self.fingerprint = cache.digest(
            tokenizer.cache_key, tokenizer.chat_template, tokenizer.named_tokens, str(day)
        )

    @classmethod
    def of(cls, config: Config | SizedConfig, tokenizer: Tokenizer) -> "Chat":
        day = config.tokenizer.chat_date
        return cls(
            tokenizer, day if isinstance(day, date) else None, either(config.data.read_version, READ_VERSION)
        )

    def prompt_ids(self, messages: Sequence[dict], tools: list | None = None) -> list[int]:
        """Return the ids of a chat, followed by the generation prompt."""
        return self.tokenizer.encode_rendered([self.prompt_text(messages, tools)])[0].ids

    def prompt_text(self, messages: Sequence[dict], tools: list | None = None) -> str:
        try:
            text = self.prompting(conversation({"messages": list(messages), "tools": tools}))
            return text.encode().decode()
        except (RecordError, UnicodeError) as error:
            raise InputError(f"The chat cannot be used: {error}.") from None

    def prompting(self, chat: Conversation) -> str:
        """Render a chat with the generation prompt, or raise RecordError."""
        return self._render(chat, prompting=True)

    def encode(self, rendered: list[tuple[str, list[Span]]]) -> TokenBlock:
        """Encode rendered chats. The loss covers each token that overlaps an answer, except a first token."""
        tokens: list[list[NDArray[np.uint32]]] = [[] for _ in rendered]
        masks: list[list[NDArray[np.bool_]]] = [[] for _ in rendered]
        for batch in self._batches([text for text, _ in rendered]):
            encodings = self.tokenizer.encode_rendered([piece.text for *_, piece in batch])
            for (index, offset, piece), encoding in zip(batch, encodings, strict=True):
                starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2)[piece.skip :].T + offset
                mask, spans = np.zeros(len(starts), bool), rendered[index][1]
                for low, high in islice(spans, bisect_left(spans, offset, key=itemgetter(1)), None):
                    if low > offset + len(piece.text):
                        break
                    mask[ends.searchsorted(low, "right") : starts.searchsorted(high)] = True
                mask[:1] &= offset > 0
                tokens[index].append(np.array(encoding.ids, np.uint32)[piece.skip :])
                masks[index].append(mask)
        ids = np.concatenate(list(chain(*tokens)))
        tally = self.tokenizer.tally([text for text, _ in rendered], ids)
        lengths = [sum(map(len, pieces)) for pieces in tokens]
        return TokenBlock(ids, np.cumsum(lengths), np.concatenate(list(chain(*masks))), tally)

    def _batches(self, texts: list[str]) -> Iterator[list[tuple[int, int, Piece]]]:
        """Yield (a text's index, an offset, the piece there) in lists that take little memory to encode."""

        def encode(text: str) -> list[int]:
            return self.tokenizer.encode_rendered([text])[0].ids

        batch, size = [], 0
        for index, text in enumerate(texts):
            is_long = len(text) > _BATCH_CHARACTERS
            for offset, piece in overlapping_pieces(text, encode) if is_long else [(0, Piece(text, 0, True))]:
                batch.append((index, offset, piece))
                if (size := size + len(piece.text)) >= _BATCH_CHARACTERS:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch
