"""Which tokenizer a run gets, from its settings and from what its sources hold."""

from isotron.config import Config
from isotron.config.schema import TokenizerConfig
from isotron.config.size import most_vocabulary
from isotron.data.origins import Origin
from isotron.data.readers.token_files import llmc_flavour, nanogpt_alphabet
from isotron.data.texts import STREAM_SAMPLE_CHARACTERS, sample_texts
from isotron.data.tokenizer import Tokenizer, byte_symbols
from isotron.data.vocabulary import LEARNED, character_tokenizer, fixed_tokenizer, learned_tokenizer
from isotron.errors import InputError, notice


def stated_vocabulary(origins: list[Origin]) -> list[str] | int | None:
    """What token files say of it: nanoGPT's characters, or a size."""
    found = []
    for origin in (origin for origin in origins if origin.kind == "tokens"):
        flavour = llmc_flavour(origin.files[0])
        found.append(flavour.vocab_size if flavour else nanogpt_alphabet(origin.files[0], origin.listing))
    alphabets = [item for item in found if isinstance(item, list)]
    if any(alphabet != alphabets[0] for alphabet in alphabets):
        raise InputError("data: the meta.pkl files of two sources give their ids different characters.")
    return alphabets[0] if alphabets else max((item for item in found if isinstance(item, int)), default=None)


def choose_tokenizer(
    config: Config, train: list[Origin], val: list[Origin], stated: list[str] | int | None
) -> Tokenizer | None:
    """None if no tokenizer is named and there is no text to learn one from."""
    settings = config.tokenizer
    only_bytes = config.model.vocab_size == 256 and settings.separator == "auto"
    has_text = any(origin.kind in ("text", "stream") for origin in train)
    if only_bytes and has_text and settings.name in ("bpe", "bytes"):
        notice("model.vocab_size is 256, which holds only the bytes. The zero byte ends each document.")
        settings = settings.model_copy(update={"name": "bytes", "separator": byte_symbols()[0]})
    if settings.name not in LEARNED:
        fixed = fixed_tokenizer(settings)
        return fixed if config.model.init_from else fixed.without_additions()
    if isinstance(stated, list):
        return character_tokenizer(stated, settings.separator)
    texts = [origin for origin in train + val if origin.kind in ("text", "stream", "examples")]
    if not texts:
        asked = settings.name != "bpe" or settings.vocab_size != "auto"
        if asked and any(origin.kind != "random" for origin in train):
            notice(
                "tokenizer.name and tokenizer.vocab_size have no effect, "
                "since there is no text to learn from."
            )
        return None
    _check_can_learn(config, texts, train + val)
    return _learned(config, settings, texts)


def _check_can_learn(config: Config, texts: list[Origin], every: list[Origin]) -> None:
    name = config.tokenizer.name
    if config.model.init_from:
        raise InputError(
            f"tokenizer.name: {config.model.init_from} has no tokenizer.json, "
            "and a new tokenizer would not match its ids. Name the one that it was trained with."
        )
    if ready := next((origin for origin in every if origin.kind in ("tokens", "rows")), None):
        raise InputError(
            f"tokenizer.name: {ready.name} holds tokens and {texts[0].name} holds text, "
            f"so a new {name} tokenizer would give ids two meanings. Name the tokenizer that made the tokens."
        )
    if name == "chars" and any(origin.kind == "stream" for origin in texts):
        raise InputError(
            "tokenizer.name: chars must see all the text first, which a stream prevents. Use bytes."
        )


def _learned(config: Config, settings: TokenizerConfig, texts: list[Origin]) -> Tokenizer:
    streamed_bytes = sum(file.size for origin in texts if origin.kind == "stream" for file in origin.files)
    if settings.name == "bpe":
        texts = [origin for origin in texts if origin.is_trained] or texts
    else:  # An alphabet must spell the validation text too.
        texts = texts + [origin.validation for origin in texts if origin.validation]
    key: list[object] = list(map(_identity, texts))
    if any(origin.kind == "examples" for origin in texts):
        key.append([settings.chat_template])
    tokenizer = learned_tokenizer(
        settings,
        lambda: sample_texts(texts, settings),
        key,
        most=config.model.vocab_size or (config.model.open_size and most_vocabulary(config)),
        scale=max(1, streamed_bytes / STREAM_SAMPLE_CHARACTERS),
        as_qwen=config.model.family == "qwen2",
    )
    wanted = settings.vocab_size
    if settings.name == "bpe" and isinstance(wanted, int) and tokenizer.size < wanted:
        notice(f"tokenizer.vocab_size: the text has only enough pairs for {tokenizer.size:,} tokens.")
    return tokenizer


def _identity(origin: Origin) -> list[object]:
    """A stream is known by its files' versions, since hashing them would read it all."""
    if origin.kind == "stream":
        return [origin.source.reading(), *((file.location, file.size, file.version) for file in origin.files)]
    return origin.identity
