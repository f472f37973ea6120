"""Encodes pieces of text as blocks of token ids, with a separator after each document."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotron.data.readers.documents import CONTEXT_CHARACTERS, Piece
from isotron.data.tokenizer import Tokenizer


class TokenBlock(NamedTuple):
    """A block of consecutive tokens, with its document ends and an optional loss mask (`counted`)."""

    ids: NDArray[np.uint32]
    ends: NDArray[np.int64]
    """These are the offsets at which documents end, from the block's start."""
    loss_mask: NDArray[np.bool_] | None = None
    tally: Mapping[str, int] = {}
    """This counts what the tokenizer has lost of the block's text."""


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


def encode_pieces(pieces: list[Piece], tokenizer: Tokenizer) -> TokenBlock:
    """Tokenize pieces into one block. Drop their overlapping context, and add the separators."""
    ids, counts = tokenizer.encode_many([piece.text for piece in pieces])
    lengths = np.array(counts, np.int64)
    skips = np.array([piece.skip for piece in pieces], np.int64)
    if skips.any():
        starts = np.cumsum(lengths) - lengths
        ids = np.delete(ids, np.concatenate([np.arange(skips[i]) + starts[i] for i in skips.nonzero()[0]]))
    ends = np.cumsum(lengths - skips)[np.array([piece.last for piece in pieces], bool)]
    texts = [piece.text[CONTEXT_CHARACTERS:] if piece.skip else piece.text for piece in pieces]
    tally = tokenizer.tally(texts, ids)
    if tokenizer.separator_id is not None:
        ids, ends = np.insert(ids, ends, tokenizer.separator_id), ends + np.arange(1, len(ends) + 1)
        if tally:  # A separator counts as one byte, in the text as in the tokens.
            tally |= {key: tally[key] + len(ends) for key in ("#bytes", "#spelled")}
    return TokenBlock(ids, ends, tally=tally)
