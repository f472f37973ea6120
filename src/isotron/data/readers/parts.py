"""Divides a file into parts that a stream can start at: row groups, or ranges that begin on a record."""

import re

from isotron.charsets import wide_encoding
from isotron.config.sources import Source
from isotron.data.readers.arrow_records import row_groups
from isotron.data.readers.decoding import detect_format, is_compressed
from isotron.data.readers.json_records import is_by_lines
from isotron.data.readers.plain import MARKER
from isotron.data.readers.reading import RECORD_LIMIT, Part, too_large
from isotron.data.sources.file import File

PART_BYTES = 2**23
_LOOK_BYTES = 2**18


class FileParts:
    """A file's parts, by index. Compressed files, UTF-16, CSV, JSON arrays and Arrow have only one."""

    def __init__(self, file: File, source: Source) -> None:
        self.file = file
        self.source = source
        self.kind = detect_format(file, source)
        self.count = row_groups(file) if self.kind == "parquet" else 1
        if self.kind in ("text", "jsonl", "json") and file.size > PART_BYTES:
            head = file.read(0, 2**13)
            encoding = source.encoding or wide_encoding(head) or "utf-8"
            by_bytes = not is_compressed(head) and "\n".encode(encoding) == b"\n"
            if by_bytes and (self.kind == "text" or is_by_lines(file, source)):
                self.count = -(-file.size // PART_BYTES)

    def __getitem__(self, index: int) -> Part:
        if self.kind == "parquet":
            return Part(self.file, row_group=index)
        if self.count == 1:
            return Part(self.file)
        start = self._boundary(index * PART_BYTES)
        end = self._boundary((index + 1) * PART_BYTES)
        return Part(self.file, start=start, end=end)

    def _boundary(self, offset: int) -> int:
        if offset == 0 or offset >= self.file.size:
            return min(offset, self.file.size)
        if self.kind == "text":
            return offset + self._text_boundary(self.file.read(offset, offset + min(_LOOK_BYTES, PART_BYTES)))
        for start in range(offset, self.file.size, _LOOK_BYTES):
            if (found := self.file.read(start, start + _LOOK_BYTES).find(b"\n")) >= 0:
                return start + found + 1
            if start - offset > RECORD_LIMIT:
                raise too_large(f"{self.file}, at byte {offset:,}")
        return self.file.size

    def _text_boundary(self, ahead: bytes) -> int:
        """Return an offset to cut at: after a document, or else after a line, or else before a character."""
        ends = [f"\n{MARKER}\n", *([self.source.delimiter] if self.source.delimiter else [])]
        encoded = [end.encode(self.source.encoding or "utf-8") for end in ends]
        documents = b"|".join(rb"\r?\n".join(map(re.escape, end.split(b"\n"))) for end in encoded)
        found = (re.search(pattern, ahead) for pattern in (documents, rb"\n", rb"(?=[^\x80-\xbf])"))
        return next((match.end() for match in found if match), 0)
