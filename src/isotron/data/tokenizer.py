"""A tokenizer as training needs it: text to ids in bulk, ids to text, and the bytes that an id stands for."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import ArrayLike, NDArray

from isotron import atomic
from isotron.config.hugging_face import CONFIG
from isotron.data import cache, sentencepiece
from isotron.data.spelling import Spelling, byte_symbols
from isotron.errors import InputError, reason_of, refuse_lfs_pointer

DEFINITION, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
GENERATION = "generation_config.json"
"""This file is saved with the tokenizer, so that a fine-tuned model keeps its stop tokens."""
_TOKEN_MAP = "special_tokens_map.json"
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FILES = (DEFINITION, SETTINGS, _TOKEN_MAP, TEMPLATE, GENERATION)
ADDED_TOKENS = "added_tokens.json"
"""transformers listed added tokens here, until version 4.34 moved them into the settings."""
END_OF_TEXT = "<|endoftext|>"
# A chat model's eos_token ends a turn. These end a document, so they come first.
_SEPARATORS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_BPE_OPTIONS = (
    "unk_token",
    "byte_fallback",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "ignore_merges",
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def files_in(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in FILES if (folder / name).is_file()}


def files_to_import(find: Callable[[str], Path | None]) -> dict[str, bytes]:
    """Read the files of a user's tokenizer that `find` gives. A lone `tokenizer.model` is converted."""

    def read(*names: str) -> dict[str, bytes]:
        return {name: path.read_bytes() for name in names if (path := find(name)) and path.is_file()}

    files = read(*FILES, ADDED_TOKENS)
    if DEFINITION in files or not (model := find(sentencepiece.MODEL)) or not model.is_file():
        return files
    given = files | read(sentencepiece.MODEL, CONFIG)
    saved = sentencepiece.converted(tuple(given.items()), str(model.parent))
    return read(GENERATION) | {name: saved[name] for name in FILES if name in saved}


@contextmanager
def reading_added_tokens(origin: str) -> Iterator[None]:
    """Turn the failures that a malformed list of added tokens causes into an InputError."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"tokenizer.name: the added or special tokens in the {SETTINGS} or {ADDED_TOKENS} "
            f"of {origin} cannot be read ({reason_of(error)})."
        ) from None


def added_tokens_by_id(definition: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the added tokens of a `tokenizer.json`, as the setting `added_tokens_decoder` lists them."""
    return {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in definition.get("added_tokens", [])
    }


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token or "")


class Tokenizer:
    """A Hugging Face tokenizer, with its files and the token that separates documents."""

    def __init__(self, files: dict[str, bytes], separator: str | None, origin: str) -> None:
        """`files` maps Hugging Face's file names to their bytes, kept unchanged for an export to copy."""
        self.files = files
        for name, data in files.items():
            refuse_lfs_pointer(data, f"tokenizer.name: {name} of {origin}")
        try:
            self.definition = json.loads(files[DEFINITION])
            self._backend = tokenizers.Tokenizer.from_buffer(files[DEFINITION])
            self.settings = dict(json.loads(files.get(SETTINGS, "{}")))
            self._token_map = dict(json.loads(files.get(_TOKEN_MAP, "{}")))
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"tokenizer.name: {origin} is not a usable tokenizer: {error}.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True  # A text that spells a special token stays text.
        if self.definition["model"].get("dropout"):
            self._backend.model.dropout = None
        self.vocabulary: dict[str, int] = self._backend.get_vocab()
        if not self.vocabulary:
            raise InputError(f"tokenizer.name: {origin} has no tokens. Is the text empty?")
        self.size = max(self.vocabulary.values()) + 1
        self._added: list[dict[str, Any]] = self.definition.get("added_tokens", [])
        self.special_tokens = {token["content"] for token in self._added}
        """These are all the added tokens. Those flagged as `special` are called control tokens here."""
        self.spelling = Spelling(self.definition, self._backend)
        self._set_separator(separator, origin)

    def _set_separator(self, given: str | None, origin: str) -> None:
        separator = self._separator_token(given, origin)
        self.separator_id = None if separator is None else self.vocabulary[separator]
        self.separator = str(self.separator_id) if separator and separator.isdecimal() else separator
        """This is the separator as a config spells it, where a number means an id."""

    def _separator_token(self, given: str | None, origin: str) -> str | None:
        """Return the vocabulary entry that `tokenizer.separator` gives as a token, as text or as an id."""
        if given == "auto":
            known = [token for token in _SEPARATORS if token in self.special_tokens]
            for token in (*known, self._special("eos_token") or self._special("sep_token")):
                if token in self.vocabulary:
                    return token
            raise InputError(
                f"tokenizer.separator: {origin} has no end-of-text token. "
                "Name one of its tokens, or null for none."
            )
        if not given or (given in self.vocabulary and not given.isdecimal()):
            return given
        ids = [int(given)] if given.isdecimal() else self.encode(given)
        single = self._backend.id_to_token(ids[0]) if len(ids) == 1 and ids[0] < self.size else None
        if single is None:
            raise InputError(
                f"tokenizer.separator: {origin} has no single token {given}. "
                "Give a token or an id, or null for none."
            )
        return single

    @classmethod
    def load(cls, folder: Path, separator: str | None) -> "Tokenizer":
        """Load a checkpoint's tokenizer, which has exactly the tokens of its `tokenizer.json`."""
        return cls(files_in(folder), separator, str(folder))

    @classmethod
    def imported(cls, files: dict[str, bytes], separator: str | None, origin: str) -> "Tokenizer":
        """Read a user's tokenizer as transformers does, with the tokens that only its other files list."""
        tokenizer = cls({name: files[name] for name in files if name != ADDED_TOKENS}, None, origin)
        with reading_added_tokens(origin):
            if listed := tokenizer.tokens_only_in_settings(files.get(ADDED_TOKENS)):
                backend = tokenizers.Tokenizer.from_buffer(files[DEFINITION])
                backend.add_tokens(listed)
                return cls(tokenizer._files_with(backend.to_str()), separator, origin)
        tokenizer._set_separator(separator, origin)
        return tokenizer

    def tokens_only_in_settings(self, legacy: bytes | None = None) -> list[tokenizers.AddedToken]:
        """Return the added tokens of the settings that `tokenizer.json` lacks, or has with other flags.

        `legacy` is an `added_tokens.json`, which counts unless the settings list the added tokens.
        """
        have = {token["content"]: token for token in self._added}
        named = [token for token in map(self._special, _NAMED_TOKENS) if token]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            more = self.settings.get(key) or self._token_map.get(key) or []
            named += map(_content, more.values() if isinstance(more, dict) else more)
        wanted = {}
        listed = self.settings.get("added_tokens_decoder") or {}
        if legacy and "added_tokens_decoder" not in self.settings:
            taken = {token["id"] for token in have.values()}
            listed = {
                index: {"content": content, "special": content in named, "normalized": content not in named}
                for content, index in json.loads(legacy).items()
                if content not in have and index not in taken
            }
        for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
            content, flags = token["content"], {flag: token[flag] for flag in _FLAGS if flag in token}
            if content not in have or any(have[content][flag] != flags[flag] for flag in flags):
                wanted[content] = tokenizers.AddedToken(content, **flags)
        for content in named:
            if content not in have:
                wanted.setdefault(content, tokenizers.AddedToken(content, special=True)).special = True
        return list(wanted.values())

    def _files_with(self, definition: str) -> dict[str, bytes]:
        """Return the files with another `tokenizer.json`, and with settings that list its added tokens."""
        settings = dict(self.settings)
        if settings.get("added_tokens_decoder"):  # transformers prefers it to tokenizer.json.
            settings["added_tokens_decoder"] = added_tokens_by_id(json.loads(definition))
        return self.files | {
            DEFINITION: definition.encode(),
            SETTINGS: json.dumps(settings, indent=2).encode(),
        }

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            with atomic.new_file(folder / name) as scratch:
                scratch.write_bytes(content)

    @cached_property
    def fingerprint(self) -> str:
        keys = ("model", "normalizer", "pre_tokenizer", "added_tokens")
        return cache.digest(
            json.dumps([self.definition.get(key) for key in keys], sort_keys=True), self.separator
        )

    @property
    def cache_key(self) -> str:
        """Return its part of a token cache's key. If it is lossy, entries must tally what it loses."""
        exact = self.is_characters or self.spelling.is_exact
        return self.fingerprint if exact else cache.digest(self.fingerprint, "with a tally of losses")

    def tally(self, texts: Sequence[str], ids: ArrayLike) -> dict[str, int]:
        """Count the characters of `texts` that their `ids` lose. A character tokenizer loses none."""
        return {} if self.is_characters else self.spelling.tally(texts, ids)

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """Encode as transformers does: parse special tokens, and add the start token if there is one."""
        if not any(token in text for token in self.special_tokens):
            return self.start_ids + self.encode(text)
        ids = self._prompt_backend.encode(text, add_special_tokens=False).ids
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def encode_continuation(self, text: str) -> list[int]:
        """Encode a text that follows another, and so without the space that may be put before a text."""
        for lead in "\n.0a" if self.spelling.adds_space else "":
            before, both = self.encode(lead), self.encode(lead + text)
            if before and both[: len(before)] == before:
                return both[len(before) :]
        return self.encode(text)

    def without_additions(self) -> "Tokenizer":
        """Return a tokenizer that adds no start or end token, for a model that is trained without them."""
        processor = self._backend.post_processor
        self.files.pop(GENERATION, None)  # It belongs to another model.
        if not (processor and processor.num_special_tokens_to_add(False)):
            return self
        settings = self.settings | {"add_bos_token": False, "add_eos_token": False}
        changed = {DEFINITION: self.definition | {"post_processor": None}, SETTINGS: settings}
        files = {name: json.dumps(values, indent=2).encode() for name, values in changed.items()}
        return Tokenizer(self.files | files, self.separator, "the tokenizer")

    def with_bos(self) -> "Tokenizer":
        """Return a tokenizer that puts BOS before a text, as generation and exports then must."""
        if self.start_ids:
            return self
        if (bos := self._special("bos_token")) not in self.vocabulary or self.is_characters:
            raise InputError(
                "tokenizer.add_bos: the tokenizer has no bos_token. Leave it out, or name one that has."
            )
        backend = tokenizers.Tokenizer.from_buffer(self.files[DEFINITION])
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos, "$A"], pair=[bos, "$A", bos, "$B"], special_tokens=[(bos, self.vocabulary[bos])]
        )
        settings = json.dumps(self.settings | {"add_bos_token": True}, indent=2)
        return self.with_files({DEFINITION: backend.to_str(), SETTINGS: settings})

    def with_files(self, changed: dict[str, str]) -> "Tokenizer":
        files = self.files | {name: text.encode() for name, text in changed.items()}
        return self if files == self.files else Tokenizer(files, self.separator, "the tokenizer")

    def with_tokens(self, special: list[str]) -> "Tokenizer":
        """Return a tokenizer with these special tokens added at the end of the vocabulary."""
        if not special:
            return self
        backend = tokenizers.Tokenizer.from_buffer(self.files[DEFINITION])
        backend.add_special_tokens(special)
        return Tokenizer(self._files_with(backend.to_str()), self.separator, "the tokenizer")

    def within(self, size: int) -> "Tokenizer":
        """Return a tokenizer without the added tokens whose ids are `size` or more."""
        kept = [token for token in self._added if self.vocabulary[token["content"]] < size]
        files = self._files_with(json.dumps(self.definition | {"added_tokens": kept}))
        return Tokenizer(files, self.separator if (self.separator_id or 0) < size else None, "the tokenizer")

    @property
    def size_without_added(self) -> int:
        return self._backend.get_vocab_size(with_added_tokens=False)

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """Return the special tokens by the names that a chat template uses, such as `eos_token`."""
        usual = {"eos_token": self.separator} if self.separator in self.special_tokens else {}
        named = {role: self._special(role) for role in _NAMED_TOKENS}
        return {role: token for role, token in [*usual.items(), *named.items()] if token}

    def generation_settings(self) -> dict[str, Any]:
        """Return the content of `generation_config.json`, which is empty if there is no such file."""
        with suppress(ValueError, RecursionError):
            if isinstance(settings := json.loads(self.files.get(GENERATION, "{}")), dict):
                return settings
        raise InputError(f"tokenizer.name: its {GENERATION} is not a JSON object. Fix or remove that file.")

    @cached_property
    def stop_ids(self) -> list[int]:
        """Return the ids that end generation: those in the generation config, and the separator."""
        stated = self.generation_settings().get("eos_token_id")
        ids = [*(stated if isinstance(stated, list) else [stated]), self.separator_id]
        return [token for token in dict.fromkeys(ids) if isinstance(token, int)]

    @cached_property
    def controls(self) -> re.Pattern[str]:
        """Return a pattern that finds the special tokens in a text."""
        tokens = [token["content"] for token in self._added if token["special"]]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def count_controls(self, texts: Sequence[str]) -> int:
        """Return how often these texts spell a special token."""
        return sum(len(self.controls.findall(text)) for text in texts)

    @cached_property
    def control_ids(self) -> set[int]:
        return {self.vocabulary[token["content"]] for token in self._added if token["special"]}

    def encode_rendered(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """Encode rendered chats, with character offsets. Special tokens are parsed, and none is added."""
        return self._prompt_backend.encode_batch(texts, add_special_tokens=False)

    def special_id(self, role: str) -> int | None:
        """Return the id of the special token that a key such as `eos_token` names, or None."""
        return self.vocabulary.get(self._special(role))

    def _special(self, role: str) -> str:
        return _content(self.settings.get(role) or self._token_map.get(role))

    @property
    def chat_template(self) -> str | None:
        in_file = self.files.get(TEMPLATE, b"").decode(errors="replace")
        template = in_file or self.settings.get("chat_template")
        if isinstance(template, list):
            defaults = (item.get("template") for item in template if item.get("name") == "default")
            template = next(defaults, None)
        return template if isinstance(template, str) else None

    @property
    def is_characters(self) -> bool:
        return self._character_ids is not None

    def can_spell(self, character: str) -> bool:
        return self._character_ids is None or self._character_ids[ord(character)] >= 0

    @cached_property
    def start_ids(self) -> list[int]:
        """Return the ids that the post-processor puts before a text, such as BOS."""
        if self.is_characters:
            return []
        encoding = self._backend.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    @cached_property
    def _prompt_backend(self) -> tokenizers.Tokenizer:
        """Build a second backend, since another thread may be encoding documents with the first."""
        # A post-processor would also trim whitespace from the tokens' offsets.
        definition = json.loads(self._backend.to_str()) | {"post_processor": None}
        return tokenizers.Tokenizer.from_str(json.dumps(definition))

    def encode_many(self, texts: Sequence[str]) -> tuple[NDArray[np.uint32], list[int]]:
        """Return the ids of all the texts, concatenated, and each text's token count. It uses all cores."""
        if self._is_bytes:
            encoded = [text.encode() for text in texts]
            return np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32), list(map(len, encoded))
        if self._character_ids is not None:
            points = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
            ids = self._character_ids[points]
            if len(unknown := points[ids < 0]):
                raise InputError(f"The character {chr(unknown[0])!r} is not in the tokenizer's alphabet.")
            return ids.astype(np.uint32), list(map(len, texts))
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        lengths = list(map(len, encodings))
        every = chain.from_iterable(encoding.ids for encoding in encodings)
        return np.fromiter(every, np.uint32, sum(lengths)), lengths

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids. The library's byte-level decoder garbles added words like Müller."""
        decoder = self.definition.get("decoder")
        if self.spelling.is_byte_level and (not decoder or decoder["type"] == "ByteLevel"):
            return self.spelling.text(ids)
        return self._backend.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def _has_no_merges(self) -> bool:
        model = self.definition["model"]
        plain = not self.definition.get("normalizer") and all(token["special"] for token in self._added)
        return plain and model.get("merges") == [] and not any(map(model.get, _BPE_OPTIONS))

    @cached_property
    def _is_bytes(self) -> bool:
        splitter = self.definition.get("pre_tokenizer") or {}
        in_order = [self.vocabulary.get(symbol) for symbol in byte_symbols()] == list(range(256))
        return self._has_no_merges and in_order and splitter.get("add_prefix_space") is False

    @cached_property
    def _character_ids(self) -> NDArray[np.int32] | None:
        """Return each code point's id (-1 if it has none), or None unless this is a character tokenizer."""
        if not self._has_no_merges or self.definition.get("pre_tokenizer"):
            return None
        ids = np.full(0x110000, -1, np.int32)
        for token, index in self.vocabulary.items():
            if len(token) == 1:
                ids[ord(token)] = index
        return ids
