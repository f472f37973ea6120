"""Makes tokenizers: trains one on the text, builds one from bytes or characters, or loads one."""

import functools
import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from isotron import atomic
from isotron.config.loading import user_path
from isotron.config.schema import TokenizerConfig
from isotron.data import cache, sentencepiece
from isotron.data.hub_files import first_hub_file, hub_file
from isotron.data.spelling import byte_symbols
from isotron.data.tokenizer import DEFINITION, END_OF_TEXT, SETTINGS, Tokenizer, files_to_import
from isotron.errors import InputError, suggestion
from isotron.progress import progress

LEARNED = ("bpe", "chars")
BUILT_IN = (*LEARNED, "bytes")
SHORT_NAMES = {name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")}
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
MARKS_PATTERN = QWEN_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
"""This is Qwen3.5's pattern, which keeps combining marks, such as Hindi's vowel signs, inside their words."""
_SAMPLE_CHARACTERS = 2**24
# (characters of text at most, tokens in the vocabulary)
_VOCABULARY_SIZES = ((3e5, 512), (1.5e6, 1024), (2e7, 2048), (1e8, 4096), (5e8, 8192), (2e9, 16384))
_LARGEST_VOCABULARY = 32768


def fixed_tokenizer(config: TokenizerConfig) -> Tokenizer:
    """Return a tokenizer that does not depend on the data: `bytes`, or one from a path or the hub."""
    name = config.name
    if name == "bytes":
        backend = _byte_level(models.BPE({symbol: byte for byte, symbol in enumerate(byte_symbols())}, []))
        return _wrapped(_finished(backend, config), config)
    path = user_path(name)
    if path.is_file() and path.suffix == ".model":
        alone = {sentencepiece.MODEL: path, DEFINITION: None}
        find = (lambda file: alone.get(file, path.parent / file)) if path.name in alone else alone.get
        return Tokenizer.imported(files_to_import(find), config.separator, name)
    if path.is_file():
        beside = files_to_import(path.parent.joinpath) if path.name == DEFINITION else {}
        return Tokenizer.imported(beside | {DEFINITION: path.read_bytes()}, config.separator, name)
    if not path.is_dir():
        files = _download(SHORT_NAMES.get(name, name), config.revision)
        return Tokenizer.imported(files, config.separator, name)
    for folder in (path, path / "tokenizer"):
        if DEFINITION in (files := files_to_import(folder.joinpath)):
            return Tokenizer.imported(files, config.separator, str(folder))
    raise InputError(
        f"tokenizer.name: {name} holds no {DEFINITION} or {sentencepiece.MODEL}. "
        "transformers' save_pretrained writes one."
    )


def learned_tokenizer(
    config: TokenizerConfig,
    texts: Callable[[], Iterable[str]],
    key: object,
    most: int | None,
    scale: float = 1,
    as_qwen: bool = False,
) -> Tokenizer:
    """Train a BPE or character tokenizer on `texts`, or load it from the cache.

    `key` identifies the texts, and the corpus is `scale` times as large as they are. `most` caps an automatic
    vocabulary size. `as_qwen` splits text as Qwen does, which transformers 5 imposes on every qwen2 model's
    tokenizer. Otherwise text is split as GPT-2 does, unless that breaks its words at combining marks.
    """
    cap = most if config.vocab_size == "auto" else None
    sampled = functools.cache(lambda: _sampled(texts()))

    def learned(pattern: str | None, *variant: str) -> Tokenizer:
        settings = config.name, config.vocab_size, cap, _own_separator(config), as_qwen
        with cache.building(path := cache.entry("tokenizers", *settings, key, *variant)):
            try:
                return _wrapped(path.read_text("utf-8"), config)
            except (OSError, ValueError, InputError):
                pass
            if config.name == "chars":
                alphabet: set[str] = set()
                for text in texts():
                    alphabet.update(text)
                backend = _by_characters(sorted(alphabet))
            else:
                sample, total = sampled()
                backend = _trained(config, sample, total * scale, most, pattern)
            atomic.write_text(path, definition := _finished(backend, config))
        return _wrapped(definition, config)

    tokenizer = learned(QWEN_PATTERN if as_qwen else None)
    if config.name == "bpe" and not as_qwen and has_marks(tokenizer):
        return learned(MARKS_PATTERN, "marks")
    return tokenizer


def has_marks(tokenizer: Tokenizer) -> bool:
    """Return whether combining marks were common enough in a tokenizer's text to have become tokens."""
    spelled = set("".join(tokenizer.decode([index]) for index in range(tokenizer.size)))
    # The two variation selectors and the keycap belong to emoji, not to words.
    return any(unicodedata.category(one).startswith("M") for one in spelled - set("\ufe0e\ufe0f\u20e3"))


def character_tokenizer(alphabet: list[str], separator: str | None) -> Tokenizer:
    """Return a tokenizer with exactly these characters, in this order."""
    config = TokenizerConfig(name="chars", separator=None if separator == "auto" else separator)
    return _wrapped(_by_characters(alphabet).to_str(), config)


def _own_separator(config: TokenizerConfig) -> str | None:
    """Return the special token that a built-in tokenizer adds as separator. A single character needs none."""
    separator = config.separator
    if separator == "auto" or (separator or "").isdecimal():
        return END_OF_TEXT
    return separator if separator and len(separator) > 1 else None


def _finished(backend: tokenizers.Tokenizer, config: TokenizerConfig) -> str:
    if separator := _own_separator(config):
        backend.add_special_tokens([separator])
    return backend.to_str()


def _wrapped(definition: str, config: TokenizerConfig) -> Tokenizer:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    separator = _own_separator(config)
    if separator and separator in definition:
        settings["eos_token"] = separator
    files = {DEFINITION: definition.encode(), SETTINGS: json.dumps(settings, indent=2).encode()}
    return Tokenizer(files, config.separator, config.name)


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _by_characters(alphabet: list[str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(
        models.BPE({character: index for index, character in enumerate(alphabet)}, [])
    )
    backend.decoder = decoders.Fuse()
    return backend


def _sampled(texts: Iterable[str]) -> tuple[list[str], int]:
    """Return an evenly spaced sample of the texts, and the number of characters in all of them.

    It takes one pass: whenever the sample is full, every other text in it is dropped.
    """
    sample: list[str] = []
    stride, held, total = 1, 0, 0
    for index, text in enumerate(texts):
        total += len(text)
        if index % stride == 0:
            sample.append(text)
            held += len(text)
            if held > 2 * _SAMPLE_CHARACTERS:
                sample, stride = sample[::2], 2 * stride
                held = sum(map(len, sample))
    return sample, total


def _trained(
    config: TokenizerConfig, sample: list[str], characters: float, most: int | None, pattern: str | None
) -> tokenizers.Tokenizer:
    """Train BPE on a sample. `characters` is the corpus's size. With no pattern, words split as in GPT-2."""
    size = config.vocab_size
    if size == "auto":
        size = next((size for limit, size in _VOCABULARY_SIZES if characters <= limit), _LARGEST_VOCABULARY)
        size = min(size, most or size)
    backend = _byte_level(models.BPE())
    if pattern == QWEN_PATTERN:
        backend.normalizer = normalizers.NFC()
    if pattern:
        words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    trainer = trainers.BpeTrainer(
        vocab_size=size - bool(_own_separator(config)),
        initial_alphabet=byte_symbols(),
        max_token_length=64,
        show_progress=False,
    )
    with progress(f"Training a BPE tokenizer of {size:,} tokens", sum(map(len, sample))) as report:
        backend.train_from_iterator(_fed(sample, report), trainer)
    return backend


def _fed(sample: list[str], report: Callable[[int], None]) -> Iterator[str]:
    done = 0
    for text in sample:
        # Merging is quadratic in a word's length, so text with no spaces is broken up.
        if len(text) > 2000 and max(map(len, text.split()), default=0) > 1000:
            yield from (text[start : start + 1000] for start in range(0, len(text), 1000))
        else:
            yield text
        done += len(text)
        report(done)


def _download(name: str, revision: str | None) -> dict[str, bytes]:
    if hint := "/" not in name and suggestion(name, BUILT_IN):
        raise InputError(f"tokenizer.name: {name} is not a tokenizer.{hint}")
    if not (first := first_hub_file(name, (DEFINITION, sentencepiece.MODEL), revision)):
        raise InputError(
            f"tokenizer.name: {name} is not {', '.join(BUILT_IN)} or a path, "
            f"and the hub gave no {DEFINITION} or {sentencepiece.MODEL} for it."
        )
    return files_to_import(
        lambda file: first if file == first.name else hub_file(name, file, first.parent.name)
    )
