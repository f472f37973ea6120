"""Turns a user's bytes into text. UTF-8 is taken as it is, and chardet names any other encoding."""

import codecs
import re
from collections import Counter
from functools import lru_cache

from isotron.errors import InputError, notice, refuse_lfs_pointer

UTF8 = "utf-8"
_HEAD_BYTES = 256
_SAMPLE_BYTES = 2**12
_PAST_ASCII = re.compile(rb"[\x80-\xff]+")
_LINE = re.compile(rb'[^\r\n"]{1,400}[^\r\n" ]*')


def decode(data: bytes, origin: object) -> str:
    """Decode a whole file, such as a config or a prompt. A guessed encoding gets a note."""
    refuse_lfs_pointer(data, origin)
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{origin}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    if not encoding.startswith("utf"):
        notice(f"{origin} is not UTF-8, and is read as {encoding}. If that is wrong, save it as UTF-8.")
    return text.removeprefix("\ufeff")


def encoding_of(data: bytes) -> str:
    """Return the codec of a file's bytes, or of a stretch of them. It is UTF-8 if no other fits."""
    if wide := wide_encoding(data):
        return wide
    if is_utf8(data):
        return UTF8
    # Plain ASCII and repetition sway chardet, so it gets only the lines with other bytes, and each once.
    lines = {line.translate(None, b"0123456789"): line for line in _LINE.findall(data) if not line.isascii()}
    return _detected(b"\n".join(lines.values())[:_SAMPLE_BYTES]) or UTF8


def wide_encoding(head: bytes) -> str | None:
    """Return the codec of a file that starts as UTF-16 or UTF-32, or None for any other file."""
    head = head[:_HEAD_BYTES]
    if b"\0" not in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return None
    name = _detected(head) or ""
    return name if name.startswith(("utf-16", "utf-32")) else None


def is_utf8(data: bytes) -> bool:
    """Return whether bytes are UTF-8, perhaps with damage. chardet would misread all for one bad byte."""
    if _is_valid(data):
        return True
    runs = Counter(_PAST_ASCII.findall(data))
    size = sum(len(run) * count for run, count in runs.items())
    # In other encodings, some characters and a few short runs, such as "É»", are valid by chance.
    whole = sum(len(run) * count for run, count in runs.items() if _is_valid(run))
    invalid = len(data) - len(data.decode(UTF8, "ignore").encode())
    return whole > size / 20 or invalid <= size / 3


def _is_valid(data: bytes) -> bool:
    """Return whether bytes are valid UTF-8. Their last character may be cut, unless it is the only one."""
    try:
        text, used = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    return used == len(data) or not text.isascii()


@lru_cache(1024)
def _detected(sample: bytes) -> str | None:
    import chardet

    # With the older encodings among the candidates, chardet 6 misreads one Western text in seven.
    name = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    return name and codecs.lookup(name).name
