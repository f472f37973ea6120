"""Detects a file's format, and decodes its bytes to text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import IO, Any

import pyarrow

from isotron.charsets import UTF8, encoding_of, is_utf8, wide_encoding
from isotron.config.sources import Format, Source
from isotron.data.readers.reading import RECORD_LIMIT, Part, Reading, too_large
from isotron.data.sources.file import File
from isotron.errors import InputError, refuse_lfs_pointer

_BLOCK_BYTES = 2**20
_HEAD_BYTES = 2**13
_GUESS_BYTES = 2**20
_STREAM_GUESS_BLOCKS = 32
_MOST_POINTER_BYTES = 300
_CONTROLS = re.compile("[\0-\x08]")
_UNPACKERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda handle: pyarrow.CompressedInputStream(handle, "zstd"),
    b"\x50\x2a\x4d\x18": lambda handle: pyarrow.CompressedInputStream(handle, "zstd"),
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
SUFFIXES: dict[str, Format] = {
    ".txt": "text",
    ".md": "text",
    ".py": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "tokens",
    ".ds": "tokens",
}
_BESIDE_TOKENS = (".idx", ".index", ".metadata", ".loss", ".pkl")
_MAGIC: dict[bytes, Format | None] = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"%PDF-": None,
    b"{\\rtf": None,
}


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_UNPACKERS))


def unpacked(handle: IO[bytes], buffer_size: int = _BLOCK_BYTES) -> IO[bytes]:
    buffered = io.BufferedReader(handle, buffer_size)  # type: ignore[type-var]
    head = buffered.peek(8)
    return next(
        (unpack(buffered) for magic, unpack in _UNPACKERS.items() if head.startswith(magic)), buffered
    )


def _byte_blocks(file: File, handle: IO[bytes], size: int) -> Iterator[bytes]:
    with handle:
        try:
            stream = unpacked(handle, size)
            while block := stream.read(size):
                yield block
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{file} is cut short or damaged: {error}.") from None


def first_bytes(file: File) -> bytes:
    return next(_byte_blocks(file, file.open(), _HEAD_BYTES), b"")


def first_text(file: File, source: Source) -> str:
    """Return the start of a file's text. It shows the format, for which only ASCII matters."""
    head = first_bytes(file)
    return head.decode(source.encoding or wide_encoding(head) or UTF8, "ignore").removeprefix("\ufeff")


def text_blocks(part: Part, reading: Reading) -> Iterator[str]:
    """Yield the decoded text in blocks, with `\\n` for every line end."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for index, block in enumerate(_decoded(part, reading)):
        yield newlines.decode(block if index else block.removeprefix("\ufeff"))
    yield newlines.decode("", final=True)


def _decoded(part: Part, reading: Reading) -> Iterator[str]:
    """Decode a part. Unless the source names an encoding, the part's first non-ASCII bytes decide it."""
    encoding, decoder = reading.source.encoding, None
    for index, block in enumerate(_byte_blocks(part.file, reading.open(part), _BLOCK_BYTES)):
        if not (encoding or index or part.start):
            encoding = wide_encoding(block)
        if not encoding and block.isascii():
            yield block.decode()
            continue
        if not encoding:
            encoding = UTF8 if is_utf8(block) else _guessed_encoding(part, reading)
        elif not (reading.source.encoding or encoding.startswith("utf")) and _has_utf8(block, reading):
            raise InputError(
                f"{part.file} is UTF-8 in parts and not in others. Fix it, or set the source's encoding."
            )
        decoder = decoder or codecs.getincrementaldecoder(encoding)("surrogateescape")
        try:
            yield decoder.decode(block)
        except UnicodeError as error:
            raise InputError(
                f"{part.file} cannot be decoded: {error}. Check the source's encoding."
            ) from None
    if decoder and decoder.getstate()[0]:
        reading.tally["cut character"] += 1


def _has_utf8(block: bytes, reading: Reading) -> bool:
    """Return whether a block holds more UTF-8 than another encoding would give by chance."""
    by_chance = 200 if reading.source.read_version == 1 else 4
    return is_utf8(block) and len(block) - len(block.decode(UTF8, "surrogateescape")) > by_chance


def _guessed_encoding(part: Part, reading: Reading) -> str:
    """Guess from the whole file's first non-ASCII bytes, so that all of its parts get one answer."""
    blocks = _byte_blocks(part.file, part.file.open(), _GUESS_BYTES)
    near = islice(blocks, None if part.end is None else _STREAM_GUESS_BLOCKS)
    telling = dropwhile(bytes.isascii, near)
    sample = b"".join(islice(telling, 2))
    if reading.source.read_version > 1:
        encoding = encoding_of(sample)
        reading.tally.update([f"encoding:{encoding}"] * (encoding != UTF8))
        return encoding
    # Version 1 knows only Windows-1252, in which few of the bytes past ASCII come in long runs.
    runs = list(map(len, re.findall(rb"[\x80-\xff]+", sample)))
    if is_utf8(sample) or sum(run for run in runs if run > 3) > sum(runs) // 5:
        return UTF8
    reading.tally["cp1252"] += 1
    return "cp1252"


def text_lines(part: Part, reading: Reading) -> Iterator[str]:
    """Yield lines with their ends. Only `\\n` ends a line, since U+2028 may occur inside a JSON string."""
    pending: list[str] = []
    count = 0
    for block in text_blocks(part, reading):
        *ended, rest = block.split("\n")
        if sum(map(len, pending)) + len(ended[0] if ended else rest) > RECORD_LIMIT:
            raise too_large(part.place("line", count + 1))
        if ended:
            ended[0], pending = "".join([*pending, ended[0]]), []
            count += len(ended)
            yield from (f"{line}\n" for line in ended)
        pending.append(rest)
    if last := "".join(pending):
        yield last


def undecoded(text: str) -> bool:
    """Return whether the text holds undecodable bytes, which decoding turns into surrogates."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return True
    return False


def detect_format(file: File, source: Source) -> Format | None:
    """Return a file's format, or None if it holds no training data, as with a picture."""
    if 100 < file.size < _MOST_POINTER_BYTES:
        refuse_lfs_pointer(file.read(0, file.size), file)
    if file.suffix in _BESIDE_TOKENS:
        return None
    if source.format not in ("auto", "text"):
        return source.format
    if source.format == "auto" and file.suffix in SUFFIXES:
        return SUFFIXES[file.suffix]
    head = first_bytes(file)
    for magic, kind in _MAGIC.items():
        if head.startswith(magic):
            return kind
    encoding = source.encoding or wide_encoding(head)
    text = head.decode(encoding or UTF8, "ignore")
    if b"\0" in head and not source.encoding and _CONTROLS.search(text):
        return None
    if source.format == "text":
        return "text"
    line, ended, _ = text.lstrip("\ufeff \r\n").partition("\n")
    try:
        return "jsonl" if isinstance(json.loads(line), dict) else "text"
    except (ValueError, RecursionError):
        return "jsonl" if line.startswith('{"') and not ended else "text"
