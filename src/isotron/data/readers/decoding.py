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
from typing import IO, Any

import pyarrow

from isotron.config.sources import Format, Source
from isotron.data.readers.reading import RECORD_LIMIT, Part, Reading, too_large
from isotron.data.sources.file import File
from isotron.errors import InputError

UNDECODED = re.compile("[\ud800-\udfff]")
"""Invalid bytes become these surrogates in decoded text, so that a reader can name their record."""

_BLOCK_BYTES = 2**20
_HEAD_BYTES = 2**13
_CHANCE_UTF8 = 200  # In a block of Windows-1252, pairs such as "É»" are valid UTF-8 by chance.
_UNPACKERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda handle: pyarrow.CompressedInputStream(handle, "zstd"),
    b"\x50\x2a\x4d\x18": lambda handle: pyarrow.CompressedInputStream(handle, "zstd"),
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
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


def marked_encoding(head: bytes) -> str | None:
    """Detect an encoding by its byte-order mark, or by the alternating zero bytes of Western UTF-16."""
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    for name, (low, high) in {"utf-16-le": (0, 1), "utf-16-be": (1, 0)}.items():
        lows, highs = head[low:_HEAD_BYTES:2], head[high:_HEAD_BYTES:2]
        if highs.count(0) > 0.7 * len(highs) and not re.search(rb"[\0-\x08]{2}", lows) and b" " in lows:
            return name
    return None


def text_blocks(part: Part, reading: Reading) -> Iterator[str]:
    """Yield the decoded text in blocks, with `\\n` for every line end."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for index, block in enumerate(_decoded(part, reading)):
        yield newlines.decode(block if index else block.removeprefix("\ufeff"))
    yield newlines.decode("", final=True)


def _decoded(part: Part, reading: Reading) -> Iterator[str]:
    decoder, guessing, western = None, False, False
    for block in _byte_blocks(part.file, reading.open(part), _BLOCK_BYTES):
        if decoder is None:
            encoding = reading.source.encoding or marked_encoding(block)
            decoder = codecs.getincrementaldecoder(encoding or "utf-8")("surrogateescape")
            guessing = not encoding
        try:
            text = decoder.decode(block)
        except UnicodeError as error:
            raise InputError(
                f"{part.file} cannot be decoded: {error}. Check the source's encoding."
            ) from None
        if western and len(re.findall("[^\0-\x7f]", block.decode("utf-8", "ignore"))) > _CHANCE_UTF8:
            raise InputError(
                f"{part.file} is UTF-8 in parts and not in others. Fix it, or set the source's encoding."
            )
        if guessing and not text.isascii():
            # The first bytes past ASCII decide, and everything before them reads the same either way.
            guessing = False
            if western := _is_western(text):
                reading.tally["cp1252"] += 1
                block = text.encode("utf-8", "surrogateescape") + decoder.getstate()[0]
                decoder = codecs.getincrementaldecoder("cp1252")("surrogateescape")
                text = decoder.decode(block)
        yield text
    if decoder and (rest := decoder.getstate()[0]):
        if guessing and len(rest) == 1:  # The file's only accent is its last byte.
            reading.tally["cp1252"] += 1
            yield rest.decode("cp1252")
        else:
            reading.tally["cut character"] += 1


def _is_western(text: str) -> bool:
    """Guess whether text is Windows-1252: non-ASCII bytes are mostly invalid UTF-8, and rarely in runs."""
    if not UNDECODED.search(text):
        return False
    invalid = len(UNDECODED.findall(text))
    other = len(re.findall("[^\0-\x7f\ud800-\udfff]", text))
    in_runs = sum(map(len, re.findall("[\ud800-\udfff]{4,}", text)))
    return other <= invalid // 50 and in_runs <= invalid // 5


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
    """Return whether the text holds undecodable bytes. Encoding it finds them faster than a search."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return True
    return False


def detect_format(file: File, source: Source) -> Format | None:
    """Return a file's format, or None if it holds no training data, as with a picture."""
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
    encoding = source.encoding or marked_encoding(head)
    if b"\0" in head and not encoding:
        return None
    if source.format == "text":
        return "text"
    text = head.decode(encoding or "utf-8", "ignore").lstrip("\ufeff \r\n")
    line, ended, _ = text.partition("\n")
    try:
        return "jsonl" if isinstance(json.loads(line), dict) else "text"
    except (ValueError, RecursionError):
        return "jsonl" if line.startswith('{"') and not ended else "text"
