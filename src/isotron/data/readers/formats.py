"""Tells a file's format from its name and, where that says nothing, from its first bytes."""

import json

from isotron.config.sources import Format, Source
from isotron.data.readers.decoding import first_bytes, marked_encoding
from isotron.data.sources.file import File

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


def detect_format(file: File, source: Source) -> Format | None:
    """None is a file that holds no data of ours, such as a picture."""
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
