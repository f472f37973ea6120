"""What the readers of all formats share: the source's settings, a count of what is left out, and limits."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO

from isotron.config.sources import Source
from isotron.data.sources.file import File
from isotron.errors import InputError, printable

RECORD_LIMIT = 2**26
"""This is the most characters that one record may have. A plain text file has no limit."""

_MOST_COUNTS = 100
_SENTENCES = {
    "empty": "records with no text, skipped",
    "broken": "broken records, skipped",
    "filtered": "records left out by `where`",
    "transform": "records left out by the transform",
    "fraction": "documents left out by `fraction`",
    "encoding": "files or parts that are not UTF-8, and that for want of an `encoding` are read as ",
    "cp1252": "files that are not UTF-8, which data.read_version=1 reads as Windows-1252, rightly or not",
    "blanks": "tables with blanks after their delimiters, which are dropped unless they are quoted",
    "cut character": "files that end inside a character, which is dropped",
    "title": "lines above a table's header, skipped",
    "guessed": "files or parts read by their only text column, ",
    "undivided": "files in which the delimiter never occurs",
    "unanswered": "examples with no answer, skipped",
    "unasked": "examples with an empty question, kept",
    "toolless": "examples whose list of tools the chat template leaves out",
    "thoughtless": "examples whose reasoning the chat template leaves out",
    "dropped": "examples in which the chat template leaves out ",
    "rewritten": "examples with text that the chat template cuts or changes",
    "nulls": "examples with nulls in a tool call or definition, kept though a table may have added them",
    "bad": "answers marked as bad, which only objective.name=dpo can use, skipped for their ",
    "markers": "special tokens in the text, which train as letters unless the source has parse_special: true",
    "spelled": "examples whose text spells a special token, which is read as that token",
    "unknown": "characters that the tokenizer lacks, dropped or read as unknown",
    "changed": "characters that the tokenizer normalises or drops, such as capitals or whitespace",
    "padding": "padding tokens, dropped",
}


class BrokenRecordError(InputError):
    """One record of a file cannot be read."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Fix it, or give the source skip_broken: true."


@dataclass(frozen=True)
class Part:
    """A unit that can be read by itself: a file, one of its row groups, or a range of its bytes."""

    file: File
    row_group: int | None = None
    start: int = 0
    end: int | None = None

    def place(self, unit: str, number: int) -> str:
        counted_from = f" after byte {self.start:,}" if self.start else ""
        return f"{self.file}, {unit} {number}{counted_from}"


@dataclass
class Reading:
    """One pass over a source's files. Its tally counts what was skipped or is worth a notice."""

    source: Source
    tally: Counter[str] = field(default_factory=Counter)
    handle: IO[bytes] | None = None

    @property
    def position(self) -> int:
        """Return the byte offset in the file that is being read, or 0 if none is open."""
        return self.handle.tell() if self.handle and not self.handle.closed else 0

    def open(self, part: Part) -> IO[bytes]:
        self.handle = part.file.open(part.start, part.end)
        return self.handle

    def count(self, keys: Iterable[str]) -> None:
        """Add one to each of these counts. Once the tally is full, new details are counted as `others`."""
        for key in keys:
            is_over = key not in self.tally and len(self.tally) >= _MOST_COUNTS and ":" in key
            self.tally[f"{key.partition(':')[0]}:others" if is_over else key] += 1

    def broken(self, place: str, why: str) -> None:
        """Raise an error for a broken record, or only count it if the source has `skip_broken`."""
        if not self.source.skip_broken:
            raise BrokenRecordError(f"{place}: {why}")
        self.tally["broken"] += 1


def too_large(place: str) -> InputError:
    return InputError(
        f"{place}: the record is longer than the limit of {RECORD_LIMIT:,} characters. "
        "Split it, or save it as a plain text file, which has no limit."
    )


def tally_sentences(name: str, tally: dict[str, int]) -> dict[str, str]:
    """Return a message for each nonzero count, keyed by a label that does not depend on the count.

    A tally's key may have a detail after a colon. One that starts with # gets no message.
    """
    sentences, unused = {}, []
    for key, count in tally.items():
        kind, _, detail = key.partition(":")
        if count and kind == "unused":
            unused.append(f"{printable(detail[:80])} ({count:,})")
        elif count and not kind.startswith("#"):
            sentences[f"{name} {key}"] = f"{name}: {_SENTENCES[kind]}{detail}: {count:,}."
    if unused:
        sentences[f"{name} unused"] = (
            f"{name}: fields that are not used, with their number of records: {', '.join(sorted(unused))}."
        )
    return sentences
