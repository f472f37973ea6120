"""Plain text files of any size, split into documents at `<|endoftext|>` lines and at a delimiter."""

import re
from collections.abc import Iterator

from isotron.data.decoding import UNDECODED, text_blocks, undecoded
from isotron.data.reading import Part, Reading

Fragment = tuple[str, bool]
"""Some of a document's text, and whether the document ends with it."""

MARKER = "<|endoftext|>"
# The literal comes first, which lets the search skip ahead. The look-behind then asks for a line's start.
_MARKER_LINE = r"(?P<marker><\|endoftext\|>(?<![^\n]<\|endoftext\|>)[ \t]{0,64}(?:\n|\Z))"
_NOT_TEXT = re.compile(rf"\x00|{UNDECODED.pattern}")


def read_plain(part: Part, reading: Reading) -> Iterator[Fragment]:
    delimiter = (reading.source.delimiter or "").replace("\r\n", "\n")
    boundary = re.compile(f"{_MARKER_LINE}|{re.escape(delimiter)}" if delimiter else _MARKER_LINE)
    unsure = 128 + len(delimiter)  # A boundary that starts this near a block's end may go on in the next.
    buffer, start, split = "", 0, bool(delimiter)
    blocks = _checked(part, reading)
    while True:
        block = next(blocks, None)
        buffer += block or ""
        sure = len(buffer) if block is None else len(buffer) - unsure
        for match in boundary.finditer(buffer, start):
            if match.start() >= sure:
                break
            text = buffer[start : match.start()]
            yield text.removesuffix("\n") if match["marker"] else text, True
            start, split = match.end(), True
        if block is None:
            yield buffer[start:].removesuffix("\n") if split else buffer[start:], True
            return
        if sure - 1 > start:
            yield buffer[start : sure - 1], False
            start = sure - 1
        if start:
            buffer, start = buffer[start - 1 :], 1  # One character stays, for the look-behind.


def _checked(part: Part, reading: Reading) -> Iterator[str]:
    line = 1
    for block in text_blocks(part, reading):
        count = block.count("\n")
        if "\0" in block or undecoded(block):
            kept = []
            for offset, text in enumerate(re.split(r"(?<=\n)", block)):
                if _NOT_TEXT.search(text):
                    why = (
                        "it is not UTF-8 text (if it is text in another encoding, set the source's encoding)"
                    )
                    reading.broken(part.place("line", line + offset), why)
                else:
                    kept.append(text)
            block = "".join(kept)
        line += count
        yield block
