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
ReadRecord = Callable[[dict[str, Any], str], T | None]
"""This converts a record, given its place, such as "0 line 7" in the first file. None means no answer."""

_EXAMPLES_PER_BLOCK = 512
_SAMPLED_EXAMPLES = 100


def tokenized_examples(listed: ListedSource, chat: Chat) -> tuple[TokenArray, dict[str, int]]:
    """Return a source's cached tokens and its tally. Each example is a document, with no separator."""
    reading = Reading(listed.source)
    read = _example_reader(listed, partial(rendered_example, chat, reading))
    return stored_records(listed, chat, reading, read, chat.encode, _EXAMPLES_PER_BLOCK)


def stored_records(
    listed: ListedSource,
    chat: Chat,
    reading: Reading,
    read: ReadRecord[T],
    encode: Callable[[list[T]], TokenBlock],
    per_block: int,
) -> tuple[TokenArray, dict[str, int]]:
    """Return the cached tokens and the tally of a source of examples, pairs or prompts.

    What the cache lacks is rendered by `read`, and tokenized by `encode`, `per_block` records at a time.
    """

    def blocks_after(done: int) -> Iterator[TokenBlock]:
        with progress(f"Tokenizing {listed.name}", listed.size) as report:
            every = each_record(listed, reading, read, report)
            batches = iter(lambda: list(islice(every, per_block)), [])
            yield from overlapped(encode, islice(batches, done, None), 1)

    kind = listed.source.records or "examples"
    key = (kind, listed.identity, chat.fingerprint, per_block)
    width, has_prompts = token_width(chat.tokenizer.size), kind not in ("examples", "pairs")
    return stored(
        key, listed.name, blocks_after, reading.tally, width, with_mask=True, with_notes=has_prompts
    )


def rendered_example(chat: Chat, reading: Reading, one: Conversation) -> tuple[str, list[Span]]:
    """Return a chat's text and the spans of its answers, and add its warnings to the tally."""
    text, spans, left_out = chat.spans(one)
    if why := unusable_text(chat.tokenizer, text):
        raise RecordError(why)
    if not spans:
        raise RecordError("the chat template leaves out its answers")
    reading.count(one.notes | left_out | _warnings(one, chat.tokenizer))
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


def _warnings(chat: Conversation, tokenizer: Tokenizer) -> set[str]:
    """Return the warnings that apply to an example that is kept, as their keys in the tally."""
    applies = {
        "spelled": any(tokenizer.controls.search(turn["content"]) for turn in chat.messages),
        "unasked": any(turn["role"] == "user" and not turn["content"].strip() for turn in chat.messages),
    }
    return {key for key in applies if applies[key]}


def example_texts(listed: ListedSource, settings: TokenizerConfig) -> Iterator[str]:
    """Yield rendered examples to train a tokenizer on. It does not exist yet, so BOS and EOS are empty."""
    render = Renderer(template_source(settings), {"bos_token": "", "eos_token": ""})
    return each_record(listed, Reading(listed.source), _example_reader(listed, render))


def _example_reader(listed: ListedSource, convert: Callable[[Conversation], T]) -> ReadRecord[T]:
    as_conversation = conversation if listed.source.read_version > 1 else conversation_version_1

    def read(record: dict[str, Any], place: str) -> T | None:
        return convert(one) if (one := as_conversation(record)).answers else None

    return read


def each_record(
    listed: ListedSource,
    reading: Reading,
    read: ReadRecord[T],
    report: Callable[[int], None] = lambda done: None,
) -> Iterator[T]:
    """Yield what `read` makes of each record. Records with no answer are only counted."""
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
            if seen % _EXAMPLES_PER_BLOCK == 0 and reading.position:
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


def _is_usable(record: dict[str, Any], read: ReadRecord[Any]) -> bool:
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
