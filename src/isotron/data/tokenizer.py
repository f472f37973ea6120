"""A tokenizer as training needs it: text to ids in bulk, ids to text, and the bytes that an id stands for."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from isotron import atomic
from isotron.data import cache
from isotron.errors import InputError

DEFINITION, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
GENERATION = "generation_config.json"
"""This file is saved with the tokenizer, so that a fine-tuned model keeps its stop tokens."""
_TOKEN_MAP = "special_tokens_map.json"
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FILES = (DEFINITION, SETTINGS, _TOKEN_MAP, TEMPLATE, GENERATION)
END_OF_TEXT = "<|endoftext|>"
# A chat model's eos_token ends a turn. These end a document, so they come first.
_SEPARATORS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")


def byte_symbols() -> list[str]:
    """Return the character that stands for each byte in a byte-level vocabulary."""
    shown = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    return [chr(byte if byte in shown else next(others)) for byte in range(256)]


class Tokenizer:
    """A Hugging Face tokenizer, with its files and the token that separates documents."""

    def __init__(self, files: dict[str, bytes], separator: str | None, origin: str) -> None:
        """`files` maps Hugging Face's file names to their bytes, kept unchanged for an export to copy."""
        self.files = files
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
        self.special_tokens = {token["content"] for token in self.definition.get("added_tokens", [])}
        separator = self._separator_token(separator, origin)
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
        files = {name: (folder / name).read_bytes() for name in FILES if (folder / name).is_file()}
        return cls(files, separator, str(folder))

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

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0].tolist()

    def encode_prompt(self, text: str) -> list[int]:
        """Encode as transformers does: parse special tokens, and add the start token if there is one."""
        if not any(token in text for token in self.special_tokens):
            return self.start_ids + self.encode(text)
        ids = self._prompt_backend.encode(text, add_special_tokens=False).ids
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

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

    def with_files(self, changed: dict[str, str]) -> "Tokenizer":
        files = self.files | {name: text.encode() for name, text in changed.items()}
        return self if files == self.files else Tokenizer(files, self.separator, "the tokenizer")

    def with_tokens(self, special: list[str]) -> "Tokenizer":
        """Return a tokenizer with these special tokens added at the end of the vocabulary."""
        if not special:
            return self
        backend = tokenizers.Tokenizer.from_buffer(self.files[DEFINITION])
        backend.add_special_tokens(special)
        settings = dict(self.settings)
        if listed := settings.get("added_tokens_decoder"):  # transformers 4 prefers it to tokenizer.json.
            added = {str(token.pop("id")): token for token in json.loads(backend.to_str())["added_tokens"]}
            settings["added_tokens_decoder"] = added | listed
        return self.with_files({DEFINITION: backend.to_str(), SETTINGS: json.dumps(settings, indent=2)})

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """Return the special tokens by the names that a chat template uses, such as `eos_token`."""
        usual = {"eos_token": self.separator} if self.separator in self.special_tokens else {}
        named = {role: self._special(role) for role in _NAMED_TOKENS}
        return {role: token for role, token in [*usual.items(), *named.items()] if token}

    @cached_property
    def stop_ids(self) -> list[int]:
        """Return the ids that end generation: those in the generation config, and the separator."""
        stated = json.loads(self.files.get(GENERATION, "{}")).get("eos_token_id")
        ids = [*(stated if isinstance(stated, list) else [stated]), self.separator_id]
        return [token for token in dict.fromkeys(ids) if isinstance(token, int)]

    @cached_property
    def controls(self) -> re.Pattern[str]:
        """Return a pattern that finds the special tokens in a text."""
        tokens = [token["content"] for token in self.definition.get("added_tokens", []) if token["special"]]
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def encode_rendered(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """Encode rendered chats, with character offsets. Special tokens are parsed, and none is added."""
        return self._prompt_backend.encode_batch(texts, add_special_tokens=False)

    def special_id(self, role: str) -> int | None:
        """Return the id of the special token that a key such as `eos_token` names, or None."""
        return self.vocabulary.get(self._special(role))

    def _special(self, role: str) -> str:
        token = self.settings.get(role) or self._token_map.get(role)
        return str(token.get("content") if isinstance(token, dict) else token or "")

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
        return self._backend.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def byte_counts(self) -> NDArray[np.int64]:
        """Return each token's length in bytes. A special token counts as 1, like a newline between texts."""
        counts = np.zeros(self.size, np.int64)
        byte_level = '"ByteLevel"' in json.dumps(self.definition.get("pre_tokenizer"))
        prefix = self.definition["model"].get("continuing_subword_prefix")
        for token, index in self.vocabulary.items():
            if byte_level:
                counts[index] = len(token)
            elif prefix:
                text = token.removeprefix(prefix) if token.startswith(prefix) else f" {token}"
                counts[index] = len(text.encode())
            elif self._character_ids is not None:
                counts[index] = len(token.encode())
            else:
                counts[index] = 1 if re.fullmatch("<0x..>", token) else len(token.replace("▁", " ").encode())
        for added in self.definition.get("added_tokens", []):
            content = added["content"]
            counts[self.vocabulary[content]] = 1 if added["special"] else len(content.encode())
        return counts

    @cached_property
    def _has_no_merges(self) -> bool:
        model = self.definition["model"]
        added = self.definition.get("added_tokens", [])
        plain = not self.definition.get("normalizer") and all(token["special"] for token in added)
        return plain and model.get("merges") == [] and not model.get("unk_token")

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
