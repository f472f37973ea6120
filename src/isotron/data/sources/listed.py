"""Finds each source's files and what they hold, before anything is tokenized."""

import codecs
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, combinations
from pathlib import Path
from typing import Literal

from isotron.config.sources import DataConfig, Records, Source
from isotron.data.readers.columns import TOKENS, Selection, evident_format
from isotron.data.readers.decoding import detect_format
from isotron.data.readers.documents import first_selection
from isotron.data.readers.reading import Part, Reading
from isotron.data.readers.record_columns import OtherDataError, needs_records
from isotron.data.sources.file import File
from isotron.data.sources.listing import RANDOM, Listing, list_files
from isotron.errors import InputError, notice, some

Kind = Literal["text", "stream", "rows", "tokens", "random", "examples"]
_SPLITS = {"data.val": "validation", "data.test": "test"}
_STREAM_VALIDATION_BYTES = 2**24


@dataclass(frozen=True)
class ListedSource:
    """A source whose files have been listed, and whose kind of content is known."""

    key: str
    """This is the config key that messages name, such as `data.train`."""
    name: str
    source: Source
    listing: Listing
    kind: Kind
    selection: Selection | None = field(default=None, compare=False)
    """These are the columns of the first file, if it has pairs or prompts."""

    @property
    def files(self) -> list[File]:
        return self.listing.files

    @property
    def size(self) -> int:
        """Return the total size of the files, in bytes."""
        return sum(file.size for file in self.files)

    @property
    def is_trained(self) -> bool:
        return self.key not in _SPLITS

    @property
    def validation(self) -> "ListedSource | None":
        """Return the validation split that lies beside the training files, if there is one."""
        if not self.listing.validation:
            return None
        listing = replace(self.listing, files=self.listing.validation, validation=[])
        source, kind = self.source.model_copy(update={"fraction": 1.0}), self.kind
        if kind == "stream":
            source, kind = source.model_copy(update={"stream": False, "first": None}), "text"
        return replace(self, key="data.val", listing=listing, source=source, kind=kind)

    @cached_property
    def places(self) -> dict[str, File]:
        """Return the files by their resolved locations, so that links to one file compare equal."""
        return {
            f"{file} {file.version}" if file.fetch else str(Path(file.location).resolve()): file
            for file in self.files
        }

    @cached_property
    def identity(self) -> list[object]:
        """Return a cache key that covers the content and how it is read, but not a local file's path."""
        return [
            self.source.reading(),
            *self.source.code_hash(),
            *((file.identity(), file.suffix) for file in self.files),
        ]

    @property
    def earlier_identity(self) -> list[object] | None:
        """Return the `identity` under read version 1, or None unless the files are plain text."""
        source, files = self.source, self.identity[-len(self.files) :]
        if source.read_version == 1 or any(detect_format(file, source) != "text" for file in self.files):
            return None
        return [source.reading(), *source.read_as(1).code_hash(), *files]


def source_id(source: Source) -> str:
    """Return a key that is equal for one source in two stages, whatever its weights."""
    return f"{Path(source.path).absolute()} {source.reading()}"


def list_sources(
    data: DataConfig, records: Records | None = None
) -> tuple[dict[str, ListedSource], list[ListedSource]]:
    """Return the training sources by `source_id`, and a list of the validation and test sources."""
    train: dict[str, ListedSource] = {}
    for stage in data.timeline():
        key = "data.train" if stage.train is data.train else "data.stages"
        for source in stage.train:
            if source_id(source) not in train:
                train[source_id(source)] = _find(
                    key,
                    source.read_as(data.read_version, records),
                    [listed.name for listed in train.values()],
                )
    val: list[ListedSource] = []
    for key, sources in (("data.val", data.val), ("data.test", data.test)):
        for source in sources or ():
            taken = [listed.name for listed in val if listed.key == key]
            val.append(_find(key, source.read_as(data.read_version, records), taken))
    for first, second in combinations(train.values(), 2):
        if data.val is None and _shared(first, second):
            notice(
                f"{first.name} and {second.name} share text, "
                "so each may train on what the other holds out. Set data.val."
            )
    return {key: _without(listed, val) for key, listed in train.items()}, val


def _find(key: str, source: Source, taken: list[str]) -> ListedSource:
    try:
        if source.encoding:
            "".encode(codecs.lookup(source.encoding).name)
    except LookupError:
        raise InputError(f"{key}: {source.encoding} is not a text encoding that Python knows.") from None
    try:
        listing = (
            Listing([], [], {}) if source.path == RANDOM else list_files(source, _SPLITS.get(key, "train"))
        )
        source = source.model_copy(update={"format": "text"}) if listing.is_code else source
        selection = _record_columns(source, listing) if source.records else None
        kind: Kind = "examples" if selection else _kind(source, listing) if listing.files else "random"
    except InputError as error:
        raise (OtherDataError if isinstance(error, OtherDataError) else InputError)(
            f"{key}: {error}"
        ) from None
    if source.stream and key not in _SPLITS:
        if kind == "text":
            kind = "stream"
            listing = replace(
                listing, validation=_first_files(listing.validation) if source.read_version > 1 else []
            )
        elif kind != "examples" and any(file.fetch for file in listing.files):
            raise InputError(
                f"{key}: {source.path} holds tokens, which are not streamed. "
                "Without stream, they are downloaded once."
            )
    _note_unused_settings(key, source, kind, {detect_format(file, source) for file in listing.files[:100]})
    return ListedSource(key, _unique_name(source, taken), source, listing, kind, selection)


def _first_files(files: list[File]) -> list[File]:
    """Return enough of a stream's validation files, which are tokenized before the run starts."""
    before = accumulate((file.size for file in files), initial=0)
    return [file for file, size in zip(files, before, strict=False) if size < _STREAM_VALIDATION_BYTES]


def _unique_name(source: Source, taken: list[str]) -> str:
    words = [word for word in source.path.split("?")[0].replace("\\", "/").split("/") if word.strip(".")]
    base = source.name or next((word for word in reversed(words) if "*" not in word), "data")
    names = (base, *(f"{base} ({number})" for number in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)


def _record_columns(source: Source, listing: Listing) -> Selection:
    first = next((file for file in listing.files if file.size), None)
    is_tokens = not first or detect_format(first, source) == "tokens"
    if first and not is_tokens and (selection := first_selection(Part(first), Reading(source))).shape:
        return selection
    raise needs_records(source, f"{first or source.path} has no records with columns.")


def _kind(source: Source, listing: Listing) -> Kind:
    first = next((file for file in listing.files if file.size), listing.files[0])
    if detect_format(first, source) == "tokens":
        if source.where:
            raise InputError(f"{first} holds tokens, which have no columns for `where` to filter by.")
        if source.transform:
            raise InputError(f"{first} holds tokens, and no records for a transform to rewrite.")
        return "tokens"
    selection = first_selection(Part(first), Reading(source))
    if TOKENS in selection.offered and not selection.is_tokens and not source.text_key:
        notice(f"{first} has {TOKENS} too. Its text is used; text_key: {TOKENS} would use the ids.")
    if selection.shape:
        if source.read_version == 1 and selection.preference_columns:
            notice(
                f"{first} has {some(selection.preference_columns)}, which data.read_version=1 ignores, "
                "so bad answers may be learned. A new run does not learn them."
            )
        return "examples"
    if (shape := evident_format(selection.offered)) and not source.text_key:
        notice(
            f"{first} is read by its column {selection.names[0]}. shape: {shape} would read it as examples."
        )
    if source.shape != "auto" or source.prompt_key:
        raise InputError(f"{first} has no records with columns, so it cannot hold instructions or chats.")
    return "rows" if selection.is_tokens else "text"


def _note_unused_settings(key: str, source: Source, kind: Kind, formats: set[str | None]) -> None:
    unused = {
        "stream": kind != "stream",
        "first": kind in ("stream", "random"),
        "token_bytes": kind != "tokens",
        "text_key": (formats <= {"text", "tokens"} and not source.transform) or source.records,
        "rejected_key": source.records != "pairs",
        "delimiter": not formats & {"text", "csv", "tsv"},
        "encoding": formats <= {"parquet", "arrow", "tokens"},
        "parse_special": kind not in ("text", "stream"),
        "skip_broken": formats <= {"tokens"},
        "weight": key in _SPLITS,
    }
    for setting in (name for name in unused if unused[name] and getattr(source, name)):
        notice(f"{key}: {setting} has no effect on {source.path}.")


def _shared(first: ListedSource, second: ListedSource) -> set[File]:
    """Return the first source's files from which the second may read the same records."""
    ours, theirs = first.source.where, second.source.where
    if any(not set(ours[column]) & set(theirs[column]) for column in ours.keys() & theirs.keys()):
        return set()
    return {first.places[place] for place in first.places.keys() & second.places.keys()}


def _without(listed: ListedSource, val: list[ListedSource]) -> ListedSource:
    """Remove validation and test files from a training source, or warn if they cannot be removed."""
    shared = {file for other in val for file in _shared(listed, other)}
    if not shared:
        return listed
    key = next(other.key for other in val if _shared(listed, other))
    if len(shared) == len(listed.files) or any(other.source.where for other in val if _shared(listed, other)):
        notice(
            f"{key}: {listed.name} is trained on too, so the {_SPLITS[key]} loss says nothing of unseen text."
        )
        return listed
    notice(f"In {key}, and so not trained on: {some(sorted(file.path.name for file in shared))}.")
    return replace(
        listed, listing=replace(listed.listing, files=[f for f in listed.files if f not in shared])
    )
