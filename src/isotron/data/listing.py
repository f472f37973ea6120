"""From a source's path to its files, in a fixed order and without the strays."""

import glob
import json
import os
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from isotron.config.loading import is_run_folder
from isotron.config.sources import Source
from isotron.data.file import File
from isotron.data.formats import SUFFIXES, detect_format
from isotron.errors import InputError, notice, some, suggestion

STDLIB, RANDOM = "python-stdlib", "random"

_NOT_STDLIB = re.compile(r"tests?|idle\w+|(site|dist)-packages|lib2to3|encodings|pydoc_data|config-.*")
_JUNK = re.compile(r"\..*|~\$.*|.*~|__pycache__|__MACOSX|thumbs\.db|desktop\.ini|_SUCCESS", re.IGNORECASE)
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|state|_?metadata|.*sums)(\..*)?", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)", re.ASCII)
_VALIDATION_TOKENS = re.compile(r"val\.bin|.*_val_\d+\.bin|.*_val\.bin")


@dataclass(frozen=True)
class Listing:
    files: list[File]
    validation: list[File]
    """The validation files that come with a folder of tokens or a `datasets` folder."""
    beside: dict[str, File]
    """Every file found, by location. Token files have indexes and metadata among them."""


def is_local(path: str) -> bool:
    """Whether a source's path means files on this machine."""
    if path in (STDLIB, RANDOM) or "://" in path:
        return False
    local = Path(path).expanduser()
    has_suffix = File(path, 0).suffix in SUFFIXES
    return not _HUB_NAME.fullmatch(path) or local.parent.exists() or has_suffix


def list_files(source: Source, validating: bool) -> Listing:
    path, split = source.path, "validation" if validating else "train"
    if not is_local(path) and (name := _HUB_NAME.fullmatch(path)):
        from isotron.data.hub import list_data_set

        return _choose(list_data_set(name[1], source, split), source, validating)
    if source.subset or source.revision:
        raise InputError(f"subset and revision are for hub data sets, and {path} is not one.")
    if path == STDLIB:
        files = [File.local(found) for found in _walk(Path(sysconfig.get_path("stdlib")), _NOT_STDLIB)]
        # The one generated file differs between builds, and is not code.
        return Listing([f for f in files if f.suffix == ".py" and "_sysconfigdata" not in f.location], [], {})
    if is_local(path):
        found = _list_local(Path(path).expanduser())
    else:
        from isotron.data.remote import list_url

        found = list_url(path)
    return _saved_data_set(found, source, split) or _choose(found, source, validating)


def _list_local(path: Path) -> list[File]:
    if path.is_file():
        return [File.local(path)]
    if path.is_dir():
        return [File.local(found) for found in _walk(path, _JUNK)]
    if path.exists():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
    if path.with_name(f"{path.name}.idx").is_file():
        return _list_local(path.with_name(f"{path.name}.bin"))
    # The folders that exist are taken literally, so that their names may hold brackets.
    base = next(parent for parent in path.parents if parent.is_dir())
    pattern = str(path.relative_to(base))
    if not glob.has_magic(pattern):
        near = {item.name.lower(): item for item in base.iterdir()}
        meant = re.fullmatch(r" Did you mean (.*)\?", suggestion(Path(pattern).parts[0], near))
        raise InputError(f"{path} does not exist." + (f" Did you mean {near[meant[1]]}?" if meant else ""))
    matches = [base / name for name in glob.glob(pattern, root_dir=base, recursive=True)]  # noqa: PTH207
    kept = [match for match in matches if not any(map(_JUNK.fullmatch, match.relative_to(base).parts))]
    files = {file for match in kept for file in (_walk(match, _JUNK) if match.is_dir() else [match])}
    return [File.local(file) for file in sorted(files) if file.is_file()]


def _walk(folder: Path, unwanted: re.Pattern[str], seen: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    try:
        items = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    for item in items:
        if unwanted.fullmatch(item.name) or _JUNK.fullmatch(item.name):
            continue
        if item.is_file():
            yield item
        elif not item.exists():
            notice(f"{item} is a broken link, and is skipped.")
        elif item.is_dir() and not _is_generated(item):
            yield from _walk(item, unwanted, seen | {folder.resolve()})


def _is_generated(folder: Path) -> bool:
    """A cache, a virtual environment or a run, any of which may lie among a user's texts."""
    return is_run_folder(folder) or any(
        os.access(folder / mark, os.F_OK) for mark in ("CACHEDIR.TAG", "pyvenv.cfg")
    )


def _saved_data_set(found: list[File], source: Source, usual_split: str) -> Listing | None:
    """A folder from `datasets`' save_to_disk. Its state file lists the shards, among caches of others."""
    by_path = {file.path: file for file in found}
    states = [
        f for f in found if f.path.name == "state.json" and f.path.with_name("dataset_info.json") in by_path
    ]
    if not states:
        if source.split:
            raise InputError(
                f"split is for hub data sets and `datasets` folders, and {source.path} is neither."
            )
        return None

    def shards(state: File) -> list[File]:
        try:
            names = [item["filename"] for item in json.loads(state.read(0, state.size))["_data_files"]]
            return [by_path[state.path.with_name(name)] for name in names]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{state} is damaged, or a file that it lists is missing: {error}.") from None

    if not any(file.path.name == "dataset_dict.json" for file in found):
        if source.split:
            notice(f"split has no effect, since {source.path} holds a single split.")
        return Listing([file for state in states for file in shards(state)], [], {})

    def split(name: str) -> list[File]:
        return [file for state in states if state.path.parent.name == name for file in shards(state)]

    if not (files := split(wanted := source.split or usual_split)):
        names = ", ".join(state.path.parent.name for state in states)
        raise InputError(f"{source.path} has no split {wanted}. Set the source's split to one of: {names}.")
    return Listing(files, split("validation") if wanted == "train" else [], {})


def _choose(found: list[File], source: Source, validating: bool) -> Listing:
    beside = {file.location: file for file in found}
    if len(found) == 1 and found[0].path.name == File(source.path, 0, fetch=found[0].fetch).path.name:
        if found[0].suffix == ".idx":
            return list_files(source.model_copy(update={"path": source.path[:-4] + ".bin"}), validating)
        if detect_format(found[0], source) is None:
            raise InputError(f"{found[0]} is neither text nor a format that isotron reads.")
        return Listing(found, [], beside)
    formats = {file: detect_format(file, source) for file in found if not _JUNK.fullmatch(file.path.name)}
    tokens = [file for file in formats if formats[file] == "tokens"]
    laid_out = (
        f.suffix == ".ds" or re.search("train|val", f.path.name) or f"{f.location[:-4]}.idx" in beside
        for f in tokens
    )
    texts = [file for file in formats if formats[file] not in ("tokens", None)]
    if any(formats[file] != "text" for file in texts) or tokens:
        texts = [file for file in texts if not _ABOUT_DATA.fullmatch(file.path.name)] or texts * (not tokens)
    if tokens and (any(laid_out) or not texts):
        held = [file for file in tokens if _VALIDATION_TOKENS.fullmatch(file.path.name)]
        rest = [file for file in tokens if file not in held]
        if unread := [
            file.path.name for file in texts if not re.search(r"\.(ds\.\w+|idx|pkl)$", file.location)
        ]:
            notice(f"{source.path} holds token files, so these are not read: {some(unread)}.")
        return Listing(held or rest, [], beside) if validating or not rest else Listing(rest, held, beside)
    if skipped := sorted(file.path.name for file in formats.keys() - set(texts)):
        notice(f"Not training text, and skipped in {source.path}: {some(skipped)}.")
    if not texts:
        raise InputError(f"{source.path} has no files of text or tokens.")
    return Listing(texts, [], beside)
