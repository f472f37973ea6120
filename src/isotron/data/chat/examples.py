"""Reads a source of instructions or chats into the token cache, with a loss mask for their answers."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from isotron.config.schema import TokenizerConfig
from isotron.data import cache
from isotron.data.background import overlapped
from isotron.data.chat.formats import Conversation, conversation
from isotron.data.chat.rendering import Renderer
from isotron.data.chat.template import Chat, template_source
from isotron.data.chat.turns import RecordError, Span
from isotron.data.chat.version1 import conversation_version_1
from isotron.data.encoding import TokenBlock
from isotron.data.readers.decoding import undecoded
from isotron.data.readers.documents import records
from isotron.data.readers.reading import RECORD_LIMIT, Part, Reading
from isotron.data.readers.record_columns import selection_for
from isotron.data.sources.listed import ListedSource
from isotron.data.store import stored, token_width
from isotron.data.tokenizer import Tokenizer
from isotron.data.tokens import TokenArray, Tokens, TokenSummary
from isotron.errors import InputError
from isotron.progress import progress

T = TypeVar("T")
_EXAMPLES_A_RUN = 512
_SAMPLED_EXAMPLES = 100


def tokenized_examples(listed: ListedSource, chat: Chat) -> tuple[TokenArray, dict[str, int]]:
    """Return a source's cached tokens and its tally. Each example is a document, with no separator."""
    reading, tokenizer = Reading(listed.source), chat.tokenizer

    def runs_after(done: int) -> Iterator[TokenBlock]:
        with progress(f"Tokenizing {listed.name}", sum(file.size for file in listed.files)) as report:
            every = _each(listed, reading, partial(rendered_example, chat, reading), report)
            batches = iter(lambda: list(islice(every, _EXAMPLES_A_RUN)), [])
            yield from overlapped(chat.encode, islice(batches, done, None), 1)

    key = ("examples", listed.identity, chat.fingerprint, _EXAMPLES_A_RUN)
    width = token_width(tokenizer.size)
    return stored(key, listed.name, runs_after, reading.tally, width, with_mask=True)


def rendered_example(chat: Chat, reading: Reading, one: Conversation) -> tuple[str, list[Span]]:
    """Return a chat's text and the spans of its answers, and count what is odd about it."""
    text, spans, left_out = chat.spans(one)
    if why := unusable_text(chat.tokenizer, text):
        raise RecordError(why)
    if not spans:
        raise RecordError("the chat template leaves out its answers")
    reading.count(one.notes | left_out | _oddities(one, chat.tokenizer))
    return text, spans


def unusable_text(tokenizer: Tokenizer, text: str) -> str | None:
    """Say why a record's rendered text cannot be tokenized, if it cannot."""
    if undecoded(text):
        return "its text is not valid UTF-8 (is the encoding another?)"
    if len(text) > RECORD_LIMIT:
        return f"it is longer than the limit of {RECORD_LIMIT:,} characters"
    for character in set(tokenizer.controls.sub("", text)) if tokenizer.is_characters else ():
        if not tokenizer.can_spell(character):
            return f"the character {character!r} is not in the tokenizer's alphabet"
    return None


def _oddities(chat: Conversation, tokenizer: Tokenizer) -> set[str]:
    """Return the warnings that apply to an example that is kept, as their keys in the tally."""
    applies = {
        "spelled": any(tokenizer.controls.search(turn["content"]) for turn in chat.messages),
        "unasked": any(turn["role"] == "user" and not turn["content"].strip() for turn in chat.messages),
    }
    return {key for key in applies if applies[key]}


def example_texts(listed: ListedSource, settings: TokenizerConfig) -> Iterator[str]:
    """Yield rendered examples to train a tokenizer on. It does not exist yet, so BOS and EOS are empty."""
    render = Renderer(template_source(settings), {"bos_token": "", "eos_token": ""})
    return _each(listed, Reading(listed.source), render, lambda done: None)


def _each(
    listed: ListedSource,
    reading: Reading,
    convert: Callable[[Conversation], T],
    report: Callable[[int], None],
) -> Iterator[T]:
    as_conversation = conversation if listed.source.read_version > 1 else conversation_version_1

    def read(record: dict[str, Any], place: str) -> T | None:
        return convert(one) if (one := as_conversation(record)).answers else None

    return each_record(listed, reading, read, report)


def each_record(
    listed: ListedSource,
    reading: Reading,
    read: Callable[[dict[str, Any], str], T | None],
    report: Callable[[int], None],
) -> Iterator[T]:
    """Yield what `read` makes of each record and its place, such as "0 line 7" in the first file.

    It returns None for a record with no answer, which is counted.
    """
    fraction, seen, done = listed.source.fraction, 0, 0
    for index, file in enumerate(listed.files):
        part, selection = Part(file), selection_for(listed.source, file)
        rows, has_good = records(part, reading, selection), False
        for unit, number, values in rows:
            if not selection.shape:
                raise InputError(
                    f"{file} holds no instructions or chats, unlike the source's first file. "
                    "Make it a source of its own."
                )
            seen += 1
            if seen % _EXAMPLES_A_RUN == 0 and reading.position:
                report(done + reading.position)
            if math.floor(seen * fraction + 0.5) == math.floor((seen - 1) * fraction + 0.5):
                reading.tally["fraction"] += 1
                continue
            try:
                if (one := read(selection.record(values), f"{index} {unit} {number}")) is not None:
                    yield one
                else:
                    reading.tally["unanswered"] += 1
                has_good = True
            except RecordError as error:
                if not (has_good or listed.source.skip_broken):
                    following = (selection.record(row) for *_, row in islice(rows, _SAMPLED_EXAMPLES))
                    if not any(_is_usable(record, read) for record in following):
                        raise InputError(
                            f"{part.place(unit, number)}: {error}. None of the file's first records can be "
                            "used, so they need another tokenizer.chat_template, or a transform to a "
                            "dataset format that isotron reads."
                        ) from None
                reading.broken(part.place(unit, number), str(error))
        done += file.size


def _is_usable(record: dict[str, Any], read: Callable[[dict[str, Any], str], object]) -> bool:
    try:
        read(record, "")
    except RecordError:
        return False
    return True


def examples_summary(tokens: Tokens) -> TokenSummary:
    """Summarize tokenized examples. The fingerprint also covers their boundaries, loss mask and columns."""
    summary, hashed = tokens.summary(), hashlib.sha256()
    for shard in tokens.shards:
        for part in filter(None, (shard.ends, shard.loss_mask)):
            for start in range(0, len(part()), 2**24):
                hashed.update(part()[start : start + 2**24].data)
        for line in shard.notes().tobytes().splitlines() if shard.notes else ():
            hashed.update(line.partition(b"\t")[2])
    return replace(summary, fingerprint=cache.digest(summary.fingerprint, hashed.hexdigest())[:16])
