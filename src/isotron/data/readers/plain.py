"""Plain text files of any size, split into documents at `<|endoftext|>` lines and at a delimiter."""

import re
from collections.abc import Iterator

from isotron.data.readers.decoding import text_blocks, undecoded
from isotron.data.readers.reading import Part, Reading

Fragment = tuple[str, bool]
"""This is some of a document's text, and whether the document ends with it."""

MARKER = "<|endoftext|>"
# The literal comes first, which lets the search skip ahead. The look-behind then asks for a line's start.
_MARKER_LINE = r"<\|endoftext\|>(?<![^\n]<\|endoftext\|>)[ \t]{0,64}(?:\n|\Z)"
_MOST_HELD = 2**20


def read_plain(part: Part, reading: Reading) -> Iterator[Fragment]:
    """Yield document fragments, without the blank lines at boundaries. An undivided file is kept as it is."""
    held, fresh = "", True
    for fragment, last, split in _divided(part, reading):
        text = held + fragment
        if fresh and split:
            text = text[text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1 :]
        body = text.rstrip()
        if last:
            if split:
                text = body + text[len(body) :].partition("\n")[0]
            yield text, True
            held, fresh = "", True
        else:
            body = text if len(text) - len(body) > _MOST_HELD else body
            yield body, False
            held, fresh = text[len(body) :], fresh and not body


def _divided(part: Part, reading: Reading) -> Iterator[tuple[str, bool, bool]]:
    """Yield (text, whether it ends a document, whether the file has had a boundary so far)."""
    delimiter = (reading.source.delimiter or "").replace("\r\n", "\n")
    boundary = re.compile(f"{_MARKER_LINE}|{re.escape(delimiter)}" if delimiter else _MARKER_LINE)
    unsure = 128 + len(delimiter)  # A boundary this near a block's end may continue in the next.
    buffer, start, split = "", 0, False
    blocks = _checked(part, reading)
    while True:
        block = next(blocks, None)
        buffer += block or ""
        sure = len(buffer) if block is None else len(buffer) - unsure
        for match in boundary.finditer(buffer, start):
            if match.start() >= sure:
                break
            yield buffer[start : match.start()], True, True
            start, split = match.end(), True
        if block is None:
            reading.tally["undivided"] += bool(delimiter) and not split
            yield buffer[start:], True, split or bool(delimiter)
            return
        if sure - 1 > start:
            yield buffer[start : sure - 1], False, split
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
                if "\0" in text:
                    reading.broken(
                        part.place("line", line + offset), "it holds a NUL byte, which is not text"
                    )
                elif undecoded(text):
                    reading.broken(
                        part.place("line", line + offset),
                        "it is not UTF-8 text (if it is text in another encoding, set the source's encoding)",
                    )
                else:
                    kept.append(text)
            block = "".join(kept)
        line += count
        yield block
