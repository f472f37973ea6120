"""Chooses a run's tokenizer, from its settings and from what its sources hold."""

from isotron.config import Config
from isotron.config.schema import TokenizerConfig
from isotron.config.size import max_vocab_size
from isotron.data.readers.token_files import llmc_format, nanogpt_alphabet
from isotron.data.sources.listed import ListedSource
from isotron.data.spelling import byte_symbols
from isotron.data.texts import STREAM_SAMPLE_CHARACTERS, sample_texts
from isotron.data.tokenizer import Tokenizer
from isotron.data.vocabulary import (
    LEARNED,
    character_tokenizer,
    fixed_tokenizer,
    has_marks,
    learned_tokenizer,
)
from isotron.errors import InputError, notice


def stated_vocabulary(all_listed: list[ListedSource]) -> list[str] | int | None:
    """Return the vocabulary that the token files record, if any: nanoGPT's characters, or a size."""
    found = []
    for listed in (listed for listed in all_listed if listed.kind == "tokens"):
        llmc = llmc_format(listed.files[0])
        found.append(llmc.vocab_size if llmc else nanogpt_alphabet(listed.files[0], listed.listing))
    alphabets = [item for item in found if isinstance(item, list)]
    if any(alphabet != alphabets[0] for alphabet in alphabets):
        raise InputError("data: the meta.pkl files of two sources give their ids different characters.")
    return alphabets[0] if alphabets else max((item for item in found if isinstance(item, int)), default=None)


def choose_tokenizer(
    config: Config, train: list[ListedSource], val: list[ListedSource], stated: list[str] | int | None
) -> Tokenizer | None:
    """Load or train the run's tokenizer. Return None if none is named and there is no text to train one."""
    settings = config.tokenizer
    only_bytes = config.model.vocab_size == 256 and settings.separator == "auto"
    has_text = any(listed.kind in ("text", "stream") for listed in train)
    if only_bytes and has_text and settings.name in ("bpe", "bytes"):
        notice("model.vocab_size is 256, which holds only the bytes. The zero byte ends each document.")
        settings = settings.model_copy(update={"name": "bytes", "separator": byte_symbols()[0]})
    if settings.name not in LEARNED:
        fixed = fixed_tokenizer(settings)
        return fixed if config.model.init_from else fixed.without_additions()
    if isinstance(stated, list):
        return character_tokenizer(stated, settings.separator)
    texts = [listed for listed in train + val if listed.kind in ("text", "stream", "examples")]
    if not texts:
        asked = settings.name != "bpe" or settings.vocab_size != "auto"
        if asked and any(listed.kind != "random" for listed in train):
            notice(
                "tokenizer.name and tokenizer.vocab_size have no effect, "
                "since there is no text to train a tokenizer on."
            )
        return None
    _check_can_learn(config, texts, train + val)
    return _learned(config, settings, texts)


def _check_can_learn(config: Config, texts: list[ListedSource], every: list[ListedSource]) -> None:
    name = config.tokenizer.name
    if config.model.init_from:
        raise InputError(
            f"tokenizer.name: {config.model.init_from} has no tokenizer.json, "
            "and a new tokenizer would not match its ids. Name the one that it was trained with."
        )
    if ready := next((listed for listed in every if listed.kind in ("tokens", "rows")), None):
        raise InputError(
            f"tokenizer.name: {ready.name} holds tokens and {texts[0].name} holds text, "
            f"so a new {name} tokenizer would give ids two meanings. Name the tokenizer that made the tokens."
        )
    if name == "chars" and any(listed.kind == "stream" for listed in texts):
        raise InputError(
            "tokenizer.name: chars must see all the text first, which a stream prevents. Use bytes."
        )


def _learned(config: Config, settings: TokenizerConfig, texts: list[ListedSource]) -> Tokenizer:
    streamed_bytes = sum(listed.size for listed in texts if listed.kind == "stream")
    if settings.name == "bpe":
        texts = [listed for listed in texts if listed.is_trained] or texts
    else:  # The alphabet must cover the validation text too.
        texts = texts + [listed.validation for listed in texts if listed.validation]
    key: list[object] = list(map(_identity, texts))
    if any(listed.kind == "examples" for listed in texts):
        key.append([settings.chat_template])
    tokenizer = learned_tokenizer(
        settings,
        lambda: sample_texts(texts, settings),
        key,
        most=config.model.vocab_size or (config.model.size_to_derive and max_vocab_size(config)),
        scale=max(1, streamed_bytes / STREAM_SAMPLE_CHARACTERS),
        as_qwen=config.model.family == "qwen2",
    )
    if config.model.family == "qwen2" and settings.name == "bpe" and has_marks(tokenizer):
        notice(
            "model.family: transformers makes a qwen2 model's tokenizer split words at vowel marks and "
            "accents, so this text takes more tokens than it would in another family, such as qwen3."
        )
    wanted = settings.vocab_size
    if settings.name == "bpe" and isinstance(wanted, int) and tokenizer.size < wanted:
        notice(f"tokenizer.vocab_size: the text has only enough pairs for {tokenizer.size:,} tokens.")
    return tokenizer


def _identity(listed: ListedSource) -> list[object]:
    """Return a source's cache key. A stream's uses file versions, since a hash would read all of it."""
    if listed.kind == "stream":
        return [
            listed.source.reading(),
            *listed.source.code_hash(),
            *((file.location, file.size, file.version) for file in listed.files),
        ]
    return listed.identity + [listed.source.records] * bool(listed.source.records)
