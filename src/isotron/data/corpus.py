"""Opens all of a config's data: the tokenizer, and each source as tokens or as a stream."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from isotron.config import Config, either
from isotron.config.derive import with_vocabulary
from isotron.config.loading import user_path
from isotron.config.sources import READ_VERSION, Source
from isotron.data.arrays import DamagedCacheError
from isotron.data.chat.examples import examples_summary, tokenized_examples
from isotron.data.chat.packing import example_lengths
from isotron.data.chat.records import tokenized_records
from isotron.data.chat.template import Chat, for_chats
from isotron.data.chunks import Chunks
from isotron.data.encoding import DocumentEncoder
from isotron.data.readers.decoding import undecoded
from isotron.data.readers.reading import tally_sentences
from isotron.data.readers.token_files import llmc_format, open_shard
from isotron.data.readers.token_rows import open_rows
from isotron.data.sources.listed import ListedSource, list_sources
from isotron.data.sources.listing import is_local
from isotron.data.spelling import byte_scale, check_unknown
from isotron.data.stream import stream_fingerprint
from isotron.data.texts import tokenized
from isotron.data.tokenizer import Tokenizer
from isotron.data.tokenizer_choice import choose_tokenizer, stated_vocabulary
from isotron.data.tokens import RandomIds, TokenArray, Tokens, TokenSummary
from isotron.data.vocabulary import BUILT_IN
from isotron.errors import InputError, collected_notices, notice

IN_MEMORY_TOKENS = 2**23
"""A source up to this size is kept in memory, since training on it has steps too short to hide reads."""
_RANDOM_TOKENS = 2**44
_RANDOM_VOCABULARY = 8192


@dataclass(frozen=True)
class OpenSource:
    """A source that is ready to read, as tokens or as a stream's chunks."""

    listed: ListedSource
    content: Tokens | Chunks
    summary: TokenSummary
    validation: "OpenSource | None" = None
    """This is the validation split that came with the source, if any."""
    tally: dict[str, int] = field(default_factory=dict)
    """This counts what was left out of the source, or of a stream's first chunk."""

    @property
    def count(self) -> int | None:
        """Return the number of tokens, or None for a stream or random data."""
        if isinstance(self.content, Tokens) and self.listed.kind != "random":
            return self.content.count
        return None

    @property
    def examples(self) -> int:
        """Return the number of examples, pairs or prompts that the source keeps."""
        assert isinstance(self.content, Tokens)
        source = self.listed.source
        return source.kept(len(example_lengths(self.content)) // (2 if source.records else 1))


@dataclass(frozen=True)
class Corpus:
    """All of a run's open sources, with its tokenizer."""

    config: Config
    """This config has the vocabulary size, the separator and absolute paths resolved."""
    tokenizer: Tokenizer | None
    train: dict[str, OpenSource]
    """The training sources are keyed by `source_id`."""
    val: list[OpenSource]
    test: list[OpenSource] = field(default_factory=list)
    resumed: bool = False
    """This is true for a resumed run, for which characters that the tokenizer lacks are no error."""

    def byte_scales(self, split: str) -> dict[str, float]:
        """Return the ratio of the text's bytes to the decoded tokens' bytes, for each source of a split."""
        trained = {o.listed.name: (split == "val" and o.validation) or o for o in self.train.values()}
        held = {o.listed.name: o for o in {"val": self.val, "test": self.test}.get(split, [])}
        return {
            name: byte_scale(o.tally) for name, o in (trained | held).items() if o.listed.kind != "examples"
        }

    @property
    def has_examples(self) -> bool:
        return any(
            opened.listed.kind == "examples" for opened in (*self.train.values(), *self.val, *self.test)
        )

    @property
    def example_length(self) -> int | None:
        """Return the 98th percentile of the training examples' lengths, or None if there are no examples."""
        tokens = [opened.content for opened in self.train.values() if opened.listed.kind == "examples"]
        lengths = np.concatenate([[], *(example_lengths(one) for one in tokens if isinstance(one, Tokens))])
        if records := self.config.objective.records:
            lengths = lengths.reshape(-1, 2).max(1) if records == "pairs" else lengths[::2]
        return int(np.quantile(lengths, 0.98)) if len(lengths) else None

    @property
    def records(self) -> int | None:
        """Return the number of pairs or prompts in the training sources, or None for other data."""
        counts = [opened.examples for opened in self.train.values() if opened.listed.source.records]
        return sum(counts) if counts else None

    @property
    def count(self) -> int | None:
        counts = [opened.count for opened in self.train.values()]
        return None if None in counts else sum(filter(None, counts))


def open_corpus(config: Config, tokenizer: Tokenizer | None = None, resumed: bool = False) -> Corpus:
    """List and open every source, and choose the tokenizer. A resumed run passes its own tokenizer."""
    config = with_absolute_paths(config)
    if config.tokenizer.name == "auto" and not tokenizer:
        config = config.updated({"tokenizer.name": "bpe"})
    config = config.updated({"data.read_version": either(config.data.read_version, READ_VERSION)})
    train, val = list_sources(config.data, config.objective.records)
    all_listed = [*train.values(), *val]
    _check_length(config, list(train.values()))
    stated = stated_vocabulary(all_listed)
    tokenizer = tokenizer or choose_tokenizer(config, list(train.values()), val, stated)
    if tokenizer:
        config = with_vocabulary(config, tokenizer.size).updated({"tokenizer.separator": tokenizer.separator})
        config, tokenizer = _with_bos(config, tokenizer)
        if any(listed.kind == "examples" for listed in train.values() or val):
            config, tokenizer = _for_examples(_for_records(config, tokenizer, all_listed), tokenizer)
    elif config.model.vocab_size is None and isinstance(stated, int):
        config = with_vocabulary(config, stated)
    elif config.model.vocab_size is None and any(listed.kind == "random" for listed in all_listed):
        size = config.tokenizer.vocab_size
        config = with_vocabulary(config, _RANDOM_VOCABULARY if size == "auto" else size)
    opened = {key: _open(listed, config, tokenizer) for key, listed in train.items()}
    held = [_open(listed, config, _for_held_out(listed, config, tokenizer)) for listed in val]
    every = [*opened.values(), *held, *(o.validation for o in opened.values() if o.validation)]
    if not resumed:
        for one in every:
            check_unknown(f"{one.listed.key}: {one.listed.name}", one.tally, config.tokenizer.max_unknown)
    if config.model.vocab_size is None:
        if not all(o.summary.whole for o in every):
            raise InputError(
                "model.vocab_size is needed, since the token files do not record it. Or name their tokenizer."
            )
        config = with_vocabulary(config, 1 + max(o.summary.highest for o in every))
        notice(
            "The vocabulary is taken to end at the highest id, "
            f"so model.vocab_size is {config.model.vocab_size:,}."
        )
    validation, test = ([o for o in held if o.listed.key == key] for key in ("data.val", "data.test"))
    return Corpus(config, tokenizer, opened, validation, test, resumed)


def _with_bos(config: Config, tokenizer: Tokenizer) -> tuple[Config, Tokenizer]:
    """Resolve `tokenizer.add_bos`. A BOS that is also the separator stands between the documents already."""
    expected = tokenizer.start_ids not in ([], [tokenizer.separator_id]) and config.data.read_version != 1
    adds = either(config.tokenizer.add_bos, expected)
    return config.updated({"tokenizer.add_bos": adds}), tokenizer.with_bos() if adds else tokenizer


def _for_records(config: Config, tokenizer: Tokenizer, all_listed: list[ListedSource]) -> Config:
    """Resolve what the columns of pairs or prompts decide: DPO's loss, and whether they get a template."""
    selections = {listed.name: listed.selection for listed in all_listed if listed.selection}
    is_bare = selections and all(selection.is_plain for selection in selections.values())
    if is_bare and config.tokenizer.chat_template == "auto" and not tokenizer.chat_template:
        config = config.updated({"tokenizer.chat_template": "plain"})
    if labelled := next((name for name, one in selections.items() if one.shape == "labelled"), None):
        if (loss := either(config.objective.loss, "apo_zero")) != "apo_zero":
            raise InputError(
                f"objective.loss: {loss} compares two answers, and {labelled} has single ones with a label. "
                "Those need objective.loss=apo_zero."
            )
        if config.objective.loss == "auto" and any(one.shape == "pairs" for one in selections.values()):
            notice(f"{labelled} has single answers with a label, so the pairs get the loss apo_zero too.")
        return config.updated({"objective.loss": loss})
    return config


def _for_examples(config: Config, tokenizer: Tokenizer) -> tuple[Config, Tokenizer]:
    config, tokenizer = for_chats(config, tokenizer)
    if tokenizer.size > (size := config.model.vocab_size or 0):
        config = config.updated({"model.vocab_size": tokenizer.size})
        if config.model.init_from:
            notice(f"The embeddings grow from {size:,} rows to {tokenizer.size:,}.")
    return config.updated({"data.packing": either(config.data.packing, "whole")}), tokenizer


def _for_held_out(listed: ListedSource, config: Config, tokenizer: Tokenizer | None) -> Tokenizer | None:
    """Return a held-out source's tokenizer. Its chats must not change a plain-text run's vocabulary."""
    if not tokenizer or listed.kind != "examples" or config.data.has_examples:
        return tokenizer
    with collected_notices(logging.WARNING):
        chatting = for_chats(config, tokenizer)[1]
    if chatting.size > tokenizer.size:
        raise InputError(
            f"{listed.key}: {listed.name} holds chats, whose template has tokens "
            "that this run on plain text never learns. tokenizer.chat_template=instruction needs none."
        )
    return chatting


def with_absolute_paths(config: Config) -> Config:
    """Make the data and tokenizer paths absolute, so that a stored config works from any folder."""

    def absolute(sources: tuple[Source, ...] | None) -> tuple[Source, ...] | None:
        return sources and tuple(
            s.model_copy(update={"path": str(user_path(s.path).absolute())}) if is_local(s) else s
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


def _check_length(config: Config, all_listed: list[ListedSource]) -> None:
    endless = next((listed for listed in all_listed if listed.kind in ("stream", "random")), None)
    length_is_derived = (config.model.size_to_derive or config.train.minutes) and not config.train.epochs
    if endless and not (config.train.steps or config.train.tokens or config.train.flops or length_is_derived):
        raise InputError(
            f"{endless.key}: the size of {endless.name} is not known in advance, "
            "so epochs cannot be counted. Give the run's length as train.steps or train.tokens."
        )


def _open(listed: ListedSource, config: Config, tokenizer: Tokenizer | None) -> OpenSource:
    try:
        opened = _open_tokens(listed, config, tokenizer)
    except DamagedCacheError:  # The scan found damage and marked the entry, so a retry rebuilds it.
        opened = _open_tokens(listed, config, tokenizer)
    own = listed.validation if config.data.val is None else None
    return replace(opened, validation=_open(own, config, tokenizer)) if own else opened


def _open_tokens(listed: ListedSource, config: Config, tokenizer: Tokenizer | None) -> OpenSource:
    source, vocab_size = listed.source, config.model.vocab_size
    separator = tokenizer.separator_id if tokenizer else _separator_id(listed, config)
    if listed.kind == "random":
        ids = RandomIds(tokenizer.size if tokenizer else vocab_size or _RANDOM_VOCABULARY)
        random = Tokens([TokenArray(listed.name, _RANDOM_TOKENS, lambda: ids)], separator or 0)
        return OpenSource(listed, random, TokenSummary("random", 0, True))
    if listed.kind == "stream":
        assert tokenizer
        chunks = Chunks(listed.files, source, _encoder(listed, config, tokenizer))
        summary = TokenSummary(stream_fingerprint(chunks), 0, False)
        first = chunks.get([(0, 0, 0)])[0].tally if chunks.parts(0).count else {}
        return OpenSource(listed, chunks, summary, tally=first)
    if listed.kind in ("text", "examples"):
        assert tokenizer
        if listed.kind == "text":
            shard, tally = tokenized(listed, _encoder(listed, config, tokenizer))
        else:
            read = tokenized_records if source.records else tokenized_examples
            shard, tally = read(listed, Chat.of(config, tokenizer))
        if shard.count <= IN_MEMORY_TOKENS:
            shard = replace(shard, ids=partial(np.asarray, shard.ids()[:]))
        tokens = Tokens([shard], separator)
    else:
        shards, tally = _pretokenized_shards(listed)
        tokens = Tokens(shards, separator, source.fraction)
    for sentence in tally_sentences(listed.name, tally).values():
        notice(sentence)
    if source.first and listed.kind in ("text", "examples") and shard.ends:
        ends = [0, *shard.ends().tolist()][:: 2 if source.records else 1]
        tokens.count = ends[source.kept(len(ends) - 1)]
    else:
        tokens.count = source.kept(tokens.count)
    tokens.vocab_size = vocab_size
    summary = examples_summary(tokens) if listed.kind == "examples" else tokens.summary()
    knows_documents = tokens.is_indexed or summary.has_separator
    if config.data.mask_documents and listed.is_trained and not knows_documents:
        raise InputError(
            f"data.mask_documents: {listed.name} does not record where its documents end, and no "
            "separator occurs in it. Name its tokenizer, or give the separator's id as tokenizer.separator."
        )
    return OpenSource(listed, tokens, summary, tally=tally)


def _encoder(listed: ListedSource, config: Config, tokenizer: Tokenizer) -> DocumentEncoder:
    return DocumentEncoder(tokenizer, config.tokenizer.add_bos is True, listed.source.parse_special)


def _pretokenized_shards(listed: ListedSource) -> tuple[list[TokenArray], dict[str, int]]:
    """Return a pre-tokenized source's shards, and the tally of what is left out."""
    if listed.kind == "tokens":
        return [open_shard(file, listed.source, listed.listing) for file in listed.files], {}
    shards: list[TokenArray] = []
    tally: Counter[str] = Counter()
    for file in listed.files:
        more, counts = open_rows(file, listed.source)
        shards += more
        tally.update(counts)
    return shards, tally


def _separator_id(listed: ListedSource, config: Config) -> int | None:
    """Return the separator's id for tokens that come without a tokenizer."""
    given = config.tokenizer.separator
    if given == "auto":
        llmc = llmc_format(listed.files[0]) if listed.kind == "tokens" else None
        return llmc.separator if llmc else None
    if given is not None and not given.isdecimal():
        raise InputError(f"tokenizer.separator: with no tokenizer it must be an id, not {given}.")
    return None if given is None else int(given)
