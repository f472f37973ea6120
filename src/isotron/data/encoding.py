"""Encodes pieces of text as blocks of token ids, with BOS and a separator around each document."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotron.data import cache
from isotron.data.readers.documents import CONTEXT_CHARACTERS, Piece
from isotron.data.tokenizer import Tokenizer


class TokenBlock(NamedTuple):
    """A block of consecutive tokens, with its document ends and an optional loss mask."""

    ids: NDArray[np.uint32]
    ends: NDArray[np.int64]
    """These are the offsets at which documents end, from the block's start."""
    loss_mask: NDArray[np.bool_] | None = None
    tally: Mapping[str, int] = {}
    """This counts what the tokenizer has lost of the block's text."""
    notes: bytes = b""
    """These are the lines that become `TokenArray.notes`, one for each prompt."""


def batched(pieces: Iterable[Piece], characters: int) -> Iterator[list[Piece]]:
    """Group pieces into lists of about `characters`. A list ends with a document, unless that is too long."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 16  # An encoding has a cost of its own, however short its text.
        if size >= (characters if piece.last else 2 * characters):
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclass(frozen=True)
class DocumentEncoder:
    """A tokenizer, with whether documents get BOS, and whether special tokens in their text are parsed."""

    tokenizer: Tokenizer
    add_bos: bool = False
    parse_special: bool = False

    @property
    def cache_key(self) -> str:
        """Return its part of a token cache's key. `parse_special` is in the source's part of the key."""
        key = self.tokenizer.cache_key
        return cache.digest(key, self.tokenizer.start_ids) if self.add_bos else key

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0].tolist()

    def encode_many(self, texts: list[str]) -> tuple[NDArray[np.uint32], list[int]]:
        tokenizer = self.tokenizer
        if not self.parse_special:
            return tokenizer.encode_many(texts)
        if tokenizer.is_characters:  # This refuses a character that the alphabet lacks.
            tokenizer.encode_many([tokenizer.controls.sub("", text) for text in texts])
        every = [encoding.ids for encoding in tokenizer.encode_rendered(texts)]
        return np.fromiter(chain.from_iterable(every), np.uint32), list(map(len, every))


def encode_pieces(pieces: list[Piece], encoder: DocumentEncoder) -> TokenBlock:
    """Tokenize pieces into one block. Drop their overlapping context, and add BOS and the separators."""
    tokenizer = encoder.tokenizer
    ids, counts = encoder.encode_many([piece.text for piece in pieces])
    lengths = np.array(counts, np.int64)
    skips = np.array([piece.skip for piece in pieces], np.int64)
    if skips.any():
        starts = np.cumsum(lengths) - lengths
        ids = np.delete(ids, np.concatenate([np.arange(skips[i]) + starts[i] for i in skips.nonzero()[0]]))
    texts = [piece.text[CONTEXT_CHARACTERS:] if piece.skip else piece.text for piece in pieces]
    tally, before = tokenizer.tally(texts, ids), len(ids)
    if encoder.add_bos and not tally:
        tally = dict.fromkeys(("#bytes", "#spelled"), tokenizer.spelling.byte_count(ids))
    ids, ends, separators = _framed(ids, lengths - skips, pieces, encoder)
    if tally:  # Each added token decodes to one byte. A separator also counts as a byte of the text.
        tally |= {"#bytes": tally["#bytes"] + separators, "#spelled": tally["#spelled"] + len(ids) - before}
    if not encoder.parse_special and (spelled := tokenizer.count_controls(texts)):
        tally |= {"markers": spelled}
    return TokenBlock(ids, ends, tally=tally)


def _framed(
    ids: NDArray[np.uint32], lengths: NDArray[np.int64], pieces: list[Piece], encoder: DocumentEncoder
) -> tuple[NDArray[np.uint32], NDArray[np.int64], int]:
    """Put BOS before each document and the separator after it, unless its text already has them.

    Return the ids, the documents' ends, and the number of separators that are added.
    """
    bos = encoder.tokenizer.start_ids if encoder.add_bos else []
    separator, ends = encoder.tokenizer.separator_id, np.cumsum(lengths)
    last = np.array([piece.last for piece in pieces], bool)
    opened = np.array([piece.first for piece in pieces], bool) & bool(bos)
    closed = last & (separator is not None)
    if encoder.parse_special and len(ids):
        opened &= ~np.isin(ids.take(ends - lengths, mode="clip"), bos[:1])
        closed &= ids.take(ends - 1, mode="clip") != separator
    if closed.any():
        ids, lengths = np.insert(ids, ends[closed], separator or 0), lengths + closed
    if opened.any():
        starts = (np.cumsum(lengths) - lengths)[opened]
        ids = np.insert(ids, starts.repeat(len(bos)), np.tile(bos, len(starts)))
    return ids, np.cumsum(lengths + opened * len(bos))[last], int(closed.sum())
