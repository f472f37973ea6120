"""Reads through a source's text with a progress display, to train a tokenizer or fill the token cache."""

from collections.abc import Callable, Iterator
from itertools import islice

from isotron.config.schema import TokenizerConfig
from isotron.data.background import overlapped
from isotron.data.chat.examples import example_texts
from isotron.data.chat.records import record_texts
from isotron.data.encoding import DocumentEncoder, TokenBlock, batched, encode_pieces
from isotron.data.readers.documents import Encode, Piece, pieces
from isotron.data.readers.reading import Part, Reading
from isotron.data.sources.listed import ListedSource
from isotron.data.store import stored, token_width
from isotron.data.tokens import TokenArray
from isotron.progress import progress

BATCH_CHARACTERS = 2**20
STREAM_SAMPLE_CHARACTERS = 2**23
_SAMPLED_FILES = 4


def tokenized(listed: ListedSource, encoder: DocumentEncoder) -> tuple[TokenArray, dict[str, int]]:
    """Return a text source's tokens and its tally. The text is tokenized unless it is already cached."""
    reading = Reading(listed.source)

    def blocks_after(done: int) -> Iterator[TokenBlock]:
        with progress(f"Tokenizing {listed.name}", listed.size) as report:
            batches = islice(_batches(listed, reading, encoder.encode, report), done, None)
            # One batch is tokenized on all cores while another's ids are copied out on a single core.
            yield from overlapped(lambda batch: encode_pieces(batch, encoder), batches, 2)

    key, earlier_key = (
        identity and (identity, encoder.cache_key, BATCH_CHARACTERS)
        for identity in (listed.identity, listed.earlier_identity)
    )
    width = token_width(encoder.tokenizer.size)
    return stored(key, listed.name, blocks_after, reading.tally, width, earlier_key=earlier_key)


def sample_texts(all_listed: list[ListedSource], settings: TokenizerConfig) -> Iterator[str]:
    """Yield the text to train a tokenizer on: all of it, but only the start of a few files of a stream."""
    for listed in all_listed:
        with progress(f"Reading {listed.name}", listed.size) as report:
            if listed.kind == "stream":
                yield from _start_of(listed)
            elif listed.source.records:
                yield from record_texts(listed)
            elif listed.kind == "examples":
                yield from example_texts(listed, settings)
            else:
                # Long documents are tokenized around their cuts before `fraction` drops any of them.
                whole = {"fraction": 1.0} if settings.name == "chars" else {}
                batches = _batches(listed, Reading(listed.source.model_copy(update=whole)), None, report)
                yield from (piece.text for batch in batches for piece in batch)


def _start_of(listed: ListedSource) -> Iterator[str]:
    """Yield a sample of a stream's text, from the starts of evenly spaced files."""
    stride = max(1, len(listed.files) // _SAMPLED_FILES)
    room = STREAM_SAMPLE_CHARACTERS
    for index in sorted(range(len(listed.files)), key=lambda index: index % stride)[:256]:
        share = STREAM_SAMPLE_CHARACTERS // min(_SAMPLED_FILES, len(listed.files))
        for piece in pieces([Part(listed.files[index])], Reading(listed.source), None):
            yield piece.text
            room, share = room - len(piece.text), share - len(piece.text)
            if room <= 0:
                return
            if share <= 0:
                break


def _batches(
    listed: ListedSource, reading: Reading, encode: Encode | None, report: Callable[[int], None]
) -> Iterator[list[Piece]]:
    done = 0

    def parts() -> Iterator[Part]:
        nonlocal done
        for file in listed.files:
            yield Part(file)
            done += file.size

    for batch in batched(pieces(parts(), reading, encode), BATCH_CHARACTERS):
        report(done + reading.position)
        yield batch
