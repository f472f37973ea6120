"""Opens all of a config's data: the tokenizer, and each source as tokens or as a stream."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from isotron.config import Config, either, settled
from isotron.config.derive import with_vocabulary
from isotron.config.loading import user_path
from isotron.config.sources import Source
from isotron.data.chat.examples import examples_survey, tokenized_examples
from isotron.data.chat.packing import example_lengths
from isotron.data.chat.template import Chat, for_chats
from isotron.data.chunks import Chunks
from isotron.data.origins import Origin, find_origins
from isotron.data.readers.decoding import undecoded
from isotron.data.readers.reading import tally_sentences
from isotron.data.readers.token_files import llmc_flavour, open_shard
from isotron.data.readers.token_rows import open_rows
from isotron.data.sources.listing import is_local
from isotron.data.stream import stream_fingerprint
from isotron.data.texts import tokenized
from isotron.data.tokenizer import Tokenizer
from isotron.data.tokenizer_choice import choose_tokenizer, stated_vocabulary
from isotron.data.tokens import RandomIds, Shard, Survey, Tokens
from isotron.data.vocabulary import BUILT_IN
from isotron.errors import InputError, collected_notices, notice

_RANDOM_TOKENS = 2**44
_RANDOM_VOCABULARY = 8192


@dataclass(frozen=True)
class Opened:
    origin: Origin
    content: Tokens | Chunks
    survey: Survey
    validation: "Opened | None" = None
    """What came with the source as its validation part."""

    @property
    def count(self) -> int | None:
        """Tokens, where they have an end that is known."""
        if isinstance(self.content, Tokens) and self.origin.kind != "random":
            return self.content.count
        return None


@dataclass(frozen=True)
class Corpus:
    config: Config
    """With the vocabulary, the separator and absolute paths filled in."""
    tokenizer: Tokenizer | None
    train: dict[str, Opened]
    """By `source_id`."""
    val: list[Opened]
    test: list[Opened] = field(default_factory=list)

    @property
    def has_examples(self) -> bool:
        return any(
            opened.origin.kind == "examples" for opened in (*self.train.values(), *self.val, *self.test)
        )

    @property
    def example_length(self) -> int | None:
        """One that only 2% of the instructions or chats exceed, if any are trained on."""
        tokens = [opened.content for opened in self.train.values() if opened.origin.kind == "examples"]
        lengths = np.concatenate([[], *(example_lengths(one) for one in tokens if isinstance(one, Tokens))])
        return int(np.quantile(lengths, 0.98)) if len(lengths) else None

    @property
    def count(self) -> int | None:
        counts = [opened.count for opened in self.train.values()]
        return None if None in counts else sum(filter(None, counts))


def open_corpus(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    """A resumed run passes its own tokenizer."""
    config = with_absolute_paths(config)
    if config.tokenizer.name == "auto" and not tokenizer:
        config = config.updated({"tokenizer.name": "bpe"})
    train, val = find_origins(config.data)
    origins = [*train.values(), *val]
    _check_length(config, list(train.values()))
    stated = stated_vocabulary(origins)
    tokenizer = tokenizer or choose_tokenizer(config, list(train.values()), val, stated)
    if tokenizer:
        config = with_vocabulary(config, tokenizer.size).updated({"tokenizer.separator": tokenizer.separator})
        if any(origin.kind == "examples" for origin in train.values() or val):
            config, tokenizer = _for_examples(config, tokenizer)
    elif config.model.vocab_size is None and isinstance(stated, int):
        config = with_vocabulary(config, stated)
    elif config.model.vocab_size is None and any(origin.kind == "random" for origin in origins):
        size = config.tokenizer.vocab_size
        config = with_vocabulary(config, _RANDOM_VOCABULARY if size == "auto" else size)
    opened = {key: _open(origin, config, tokenizer) for key, origin in train.items()}
    held = [_open(origin, config, _for_held_out(origin, config, tokenizer)) for origin in val]
    if config.model.vocab_size is None:
        every = [*opened.values(), *held, *(o.validation for o in opened.values() if o.validation)]
        if not all(o.survey.whole for o in every):
            raise InputError(
                "model.vocab_size is needed, since the token files do not record it. Or name their tokenizer."
            )
        config = with_vocabulary(config, 1 + max(o.survey.highest for o in every))
        notice(
            "The vocabulary is taken to end at the highest id, "
            f"so model.vocab_size is {config.model.vocab_size:,}."
        )
    validation, test = ([o for o in held if o.origin.key == key] for key in ("data.val", "data.test"))
    return Corpus(config, tokenizer, opened, validation, test)


def _for_examples(config: Config, tokenizer: Tokenizer) -> tuple[Config, Tokenizer]:
    config, tokenizer = for_chats(config, tokenizer)
    if tokenizer.size > (size := config.model.vocab_size or 0):
        config = config.updated({"model.vocab_size": tokenizer.size})
        if config.model.init_from:
            notice(f"The embeddings grow from {size:,} rows to {tokenizer.size:,}.")
    return config.updated({"data.packing": either(config.data.packing, "whole")}), tokenizer


def _for_held_out(origin: Origin, config: Config, tokenizer: Tokenizer | None) -> Tokenizer | None:
    """Chats that are only measured must not change the tokenizer or the model of a run on plain text."""
    if not tokenizer or origin.kind != "examples" or config.data.packing != "auto":
        return tokenizer
    with collected_notices(logging.WARNING):
        chatting = for_chats(config, tokenizer)[1]
    if chatting.size > tokenizer.size:
        raise InputError(
            f"{origin.key}: {origin.name} holds chats, whose template has tokens "
            "that this run on plain text never learns. tokenizer.chat_template=instruction needs none."
        )
    return chatting


def with_absolute_paths(config: Config) -> Config:
    """So that a stored config works from any folder."""

    def absolute(sources: tuple[Source, ...] | None) -> tuple[Source, ...] | None:
        return sources and tuple(
            s.model_copy(update={"path": str(user_path(s.path).absolute())}) if is_local(s.path) else s
            for s in sources
        )

    data, name = config.data, config.tokenizer.name
    stages = tuple(stage.model_copy(update={"train": absolute(stage.train)}) for stage in data.stages)
    if name not in (*BUILT_IN, "auto") and user_path(name).exists():
        name = str(user_path(name).absolute())
    paths = {
        "data.train": absolute(data.train),
        "data.val": absolute(data.val),
        "data.stages": stages,
        "data.test": absolute(data.test),
    }
    if undecoded(here := str(Path.cwd())):
        raise InputError(
            f"The name of the current folder, {here}, is not UTF-8, so its paths cannot be stored. Rename it."
        )
    return config.updated(paths | {"tokenizer.name": name})


def _check_length(config: Config, origins: list[Origin]) -> None:
    endless = next((origin for origin in origins if origin.kind in ("stream", "random")), None)
    has_dial = (config.model.open_size or config.train.minutes) and not config.train.epochs
    if endless and not (config.train.steps or config.train.tokens or has_dial):
        raise InputError(
            f"{endless.key}: the size of {endless.name} is not known in advance, "
            "so epochs cannot be counted. Give the run's length as train.steps or train.tokens."
        )


def _open(origin: Origin, config: Config, tokenizer: Tokenizer | None) -> Opened:
    source, vocab_size = origin.source, config.model.vocab_size
    separator = tokenizer.separator_id if tokenizer else _separator_id(origin, config)
    if origin.kind == "random":
        ids = RandomIds(tokenizer.size if tokenizer else vocab_size or _RANDOM_VOCABULARY)
        random = Tokens([Shard(origin.name, _RANDOM_TOKENS, lambda: ids)], separator or 0)
        return Opened(origin, random, Survey("random", 0, True))
    if origin.kind == "stream":
        assert tokenizer
        chunks = Chunks(origin.files, source, tokenizer)
        return Opened(origin, chunks, Survey(stream_fingerprint(chunks), 0, False))
    if origin.kind in ("text", "examples"):
        assert tokenizer
        if origin.kind == "text":
            shard, tally = tokenized(origin, tokenizer)
        else:
            shard, tally = tokenized_examples(origin, Chat.of(config, tokenizer))
        tokens = Tokens([shard], separator)
    else:
        shards, tally = _ready_shards(origin)
        tokens = Tokens(shards, separator, source.fraction)
    for sentence in tally_sentences(origin.name, tally).values():
        notice(sentence)
    if source.first and origin.kind in ("text", "examples"):
        ends = [0, *settled(shard.ends)().tolist()]
        tokens.count = ends[source.kept(len(ends) - 1)]
    else:
        tokens.count = source.kept(tokens.count)
    tokens.vocab_size = vocab_size
    survey = examples_survey(tokens) if origin.kind == "examples" else tokens.survey()
    knows_documents = tokens.is_indexed or survey.has_separator
    if config.data.mask_documents and origin.is_trained and not knows_documents:
        raise InputError(
            f"data.mask_documents: {origin.name} does not record where its documents end, and no "
            "separator occurs in it. Name its tokenizer, or give the separator's id as tokenizer.separator."
        )
    own = origin.validation if config.data.val is None else None
    return Opened(origin, tokens, survey, _open(own, config, tokenizer) if own else None)


def _ready_shards(origin: Origin) -> tuple[list[Shard], dict[str, int]]:
    """Of a source that holds tokens already, with the tally of what is left out."""
    if origin.kind == "tokens":
        return [open_shard(file, origin.source, origin.listing) for file in origin.files], {}
    shards: list[Shard] = []
    tally: Counter[str] = Counter()
    for file in origin.files:
        more, counts = open_rows(file, origin.source)
        shards += more
        tally.update(counts)
    return shards, tally


def _separator_id(origin: Origin, config: Config) -> int | None:
    """For tokens that come without a tokenizer."""
    given = config.tokenizer.separator
    if given == "auto":
        flavour = llmc_flavour(origin.files[0]) if origin.kind == "tokens" else None
        return flavour.separator if flavour else None
    if given is not None and not given.isdecimal():
        raise InputError(f"tokenizer.separator: with no tokenizer it must be an id, not {given}.")
    return None if given is None else int(given)
