"""The bytes that a tokenizer's ids stand for, and what a text loses when it becomes those ids."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import ArrayLike

from isotron.errors import InputError, notice, some

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_SPLITTERS = ("ByteLevel", "Digits", "Split", "Punctuation")
_EXAMPLES = 3


def byte_symbols() -> list[str]:
    """Return the character that stands for each byte in a byte-level vocabulary."""
    shown = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    return [chr(byte if byte in shown else next(others)) for byte in range(256)]


def steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """List the steps of a normalizer or a pre-tokenizer in `tokenizer.json`, with sequences flattened."""
    if part and part["type"] == "Sequence":
        parts = part.get("pretokenizers") or part.get("normalizers") or []
        return [step for inner in parts for step in steps(inner)]
    return [part] if part else []


def only_splits(step: dict[str, Any]) -> bool:
    """Return whether a step of a pre-tokenizer neither drops nor adds a character."""
    keeps = step.get("behavior") != "Removed" and not step.get("add_prefix_space")
    return step["type"] in _SPLITTERS and keeps


class Spelling:
    """The bytes of a tokenizer's tokens. They come from its vocabulary, since its decoder may be missing."""

    def __init__(self, definition: dict[str, Any], backend: tokenizers.Tokenizer) -> None:
        self._backend, self._model = backend, definition["model"]
        self._added = definition.get("added_tokens", [])
        self.steps = steps(definition.get("normalizer")) + steps(definition.get("pre_tokenizer"))
        self.is_byte_level = any(step["type"] == "ByteLevel" for step in self.steps)
        self.space = next(filter(None, map(_space_symbol, self.steps)), " ")
        """This is the character that the vocabulary has in place of a space."""
        self._prefix = self._model.get("continuing_subword_prefix") or ""
        self._suffix = self._model.get("end_of_word_suffix") or ""
        unknown_id = self._model.get("unk_id")
        self._unknown = (
            self._model.get("unk_token") if unknown_id is None else backend.id_to_token(unknown_id)
        )

    @cached_property
    def merges(self) -> list[list[str]]:
        return [pair.split(" ") if isinstance(pair, str) else pair for pair in self._model.get("merges", [])]

    @cached_property
    def has_every_byte(self) -> bool:
        """Return whether any character can be spelled, if need be byte by byte."""
        if self.is_byte_level:
            tokens = byte_symbols() if "merges" in self._model else []
        else:
            tokens = [f"<0x{byte:02X}>" for byte in range(256) if self._model.get("byte_fallback")]
        has_all = bool(tokens) and all(self._backend.token_to_id(token) is not None for token in tokens)
        return has_all and not (self._prefix or self._suffix)

    @cached_property
    def is_exact(self) -> bool:
        """Return whether the tokens of every text spell exactly that text."""
        strips = any(token["lstrip"] or token["rstrip"] for token in self._added if not token["special"])
        return self.has_every_byte and all(map(only_splits, self.steps)) and not strips

    @property
    def adds_space(self) -> bool:
        """Return whether the tokenizer puts a space before a text."""
        return any(
            step.get("add_prefix_space")
            or step.get("prepend_scheme", "never") != "never"
            or step.get("prepend") == self.space
            for step in self.steps
        )

    @cached_property
    def _table(self) -> np.ndarray:
        """Return each id's bytes, and after them an empty entry for ids that have no token."""
        vocabulary = self._backend.get_vocab()
        table = np.full(max(vocabulary.values()) + 2, b"", object)
        to_bytes = {symbol: byte for byte, symbol in enumerate(byte_symbols())}
        # An added token is plain text, unless the model makes the same token out of bytes.
        added = {token["content"] for token in self._added}
        if self.is_byte_level and not all(map(str.isascii, added)):
            added -= {*to_bytes, *map("".join, self.merges)}
        for token, index in vocabulary.items():
            text = token.removeprefix(self._prefix).removesuffix(self._suffix)
            before = b" " if self._prefix and not token.startswith(self._prefix) else b""
            after = b" " if self._suffix and token.endswith(self._suffix) else b""
            if token in added:
                table[index] = token.encode()
            elif self._model.get("byte_fallback") and BYTE_TOKEN.fullmatch(token):
                table[index] = bytes([int(token[3:5], 16)])
            elif self.is_byte_level and to_bytes.keys() >= set(text):
                table[index] = before + bytes(map(to_bytes.__getitem__, text)) + after
            else:
                table[index] = before + text.encode() + after
        return table

    @cached_property
    def _counted_table(self) -> np.ndarray:
        return self._replacing([token["content"] for token in self._added if token["special"]], b"\n")

    @cached_property
    def _known_table(self) -> np.ndarray:
        gap = b" " if self._prefix or self._suffix else b""
        return self._replacing([self._unknown] if self._unknown else [], gap)

    def _replacing(self, tokens: list[str], spelled: bytes) -> np.ndarray:
        table = self._table.copy()
        table[[index for index in map(self._backend.token_to_id, tokens) if index is not None]] = spelled
        return table

    def _joined(self, table: np.ndarray, ids: ArrayLike) -> bytes:
        joined = b"".join(table.take(np.asarray(ids, np.int64), mode="clip").tolist())
        return joined if self.space == " " else joined.replace(self.space.encode(), b" ")

    def text(self, ids: ArrayLike) -> str:
        return self._joined(self._table, ids).decode(errors="replace")

    def byte_count(self, ids: ArrayLike) -> int:
        """Count the bytes that the ids spell. A special token counts as 1, like a newline between texts."""
        return len(self._joined(self._counted_table, ids))

    def tally(self, texts: Sequence[str], ids: ArrayLike) -> dict[str, int]:
        """Compare texts with what their ids spell, and return counts for a source's tally.

        `unknown` counts the characters that the vocabulary lacks, and `changed` the others that are lost,
        such as whitespace or what a normalizer rewrites. Keys that start with # get no notice of their own.
        """
        if self.is_exact:
            return {}
        text = "".join(texts)
        tally = {"#characters": len(text), "#bytes": len(text.encode()), "#spelled": self.byte_count(ids)}
        text = text.replace(self._unknown, "") if self._unknown else text
        spelled = self._joined(self._known_table, ids).decode(errors="replace")
        if spelled == text or not (lost := _missing(text, spelled)):
            return tally
        unknown = Counter[str]()
        if not self.has_every_byte:
            normalizer = self._backend.normalizer
            normal = normalizer.normalize_str(text) if normalizer else text
            unknown = _missing("".join(normal.replace(self.space, " ").split()), spelled)
        tally |= {f"#:{character}": count for character, count in unknown.most_common(_EXAMPLES)}
        lacking = min(unknown.total(), lost.total())  # A normalizer may make several characters of one.
        return tally | {"unknown": lacking, "changed": lost.total() - lacking}


def _space_symbol(step: dict[str, Any]) -> str | None:
    if step["type"] == "Metaspace":
        return step["replacement"]
    return step["content"] if step["type"] == "Replace" and step["pattern"] == {"String": " "} else None


def _missing(text: str, spelled: str) -> Counter[str]:
    """Count how many fewer times each character of a text occurs in `spelled`."""
    had, has = (np.frombuffer(one.encode("utf-32-le"), np.int32) for one in (text, spelled))
    counts = np.bincount(had)
    counts -= np.bincount(has, minlength=len(counts))[: len(counts)]
    return Counter({chr(point): int(counts[point]) for point in np.flatnonzero(counts > 0)})


def byte_scale(tally: Mapping[str, int]) -> float:
    """Return how many bytes a source's text has for each byte that its tokens spell."""
    return tally["#bytes"] / tally["#spelled"] if tally.get("#spelled") else 1.0


def check_unknown(name: str, tally: Mapping[str, int], most: float) -> None:
    """Refuse a text if the tokenizer lacks more than the share `most` of its characters."""
    if (unknown := tally.get("unknown", 0)) > most * tally.get("#characters", 0):
        examples = (repr(key[2:]) for key, _ in Counter(tally).most_common() if key.startswith("#:"))
        raise InputError(
            f"{name}: the tokenizer lacks {unknown:,} of {tally['#characters']:,} characters, such as "
            f"{some(list(examples)[:_EXAMPLES])}, which would vanish or become its unknown token. "
            f"Use a tokenizer that covers this text, or raise tokenizer.max_unknown from {most:g}."
        )


def note_unknown(name: str, tally: Mapping[str, int]) -> None:
    if unknown := tally.get("unknown"):
        notice(f"{name}: characters that the tokenizer lacks, dropped or read as unknown: {unknown:,}.")
