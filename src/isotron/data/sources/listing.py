"""Lists the data files at a source's path, in a fixed order and without unrelated files."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path, PurePosixPath

from isotron.config.loading import user_path
from isotron.config.run_file import is_run_folder
from isotron.config.sources import Source
from isotron.data.readers.code_folders import is_code_folder
from isotron.data.readers.decoding import SUFFIXES, detect_format
from isotron.data.sources.blocks import BlockCache
from isotron.data.sources.file import File
from isotron.data.sources.splits import SPLIT_WORDS, TOKEN_LAYOUT, by_split, saved_datasets
from isotron.errors import AbsentError, InputError, notice, some

STDLIB, RANDOM = "python-stdlib", "random"

_NOT_STDLIB = re.compile(r"tests?|idle\w+|(site|dist)-packages|lib2to3|encodings|pydoc_data|config-.*")
_JUNK = re.compile(r"\..*|~\$.*|.*~|__pycache__|__MACOSX|thumbs\.db|desktop\.ini|_SUCCESS", re.IGNORECASE)
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|state|_?metadata|.*sums)(\..*)?", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?:hf://datasets/)?((?:\w[\w.-]*/)?\w[\w.-]*)", re.ASCII)
_GENERATED_MARKS = ("CACHEDIR.TAG", "pyvenv.cfg")
_RUN_FILES = re.compile(
    r"config\.yaml|(metrics(\.discarded)?|events)\.jsonl|results\.json|stall-rank-\d+\.txt|"
    r"tokenizer|checkpoints|answers|profile|tensorboard|wandb"
)


@dataclass(frozen=True)
class Listing:
    """The files found at a source's path."""

    files: list[File]
    validation: list[File]
    """These are the validation files of a folder that is divided into splits."""
    beside: dict[str, File]
    """This holds every file found, by location, including the indexes and metadata of token files."""
    commit: str = ""
    """This is a hub dataset's commit."""
    is_code: bool = False
    """This is true for a folder of source code, whose JSON and CSV files are read as plain text."""


def is_local(source: Source) -> bool:
    """Return whether a source's path refers to files on this machine."""
    path = source.path
    if path in (STDLIB, RANDOM) or "://" in path:
        return False
    local = user_path(path)
    if not _HUB_NAME.fullmatch(path) or File(path, 0).suffix in SUFFIXES:
        return True
    # A mistyped folder must not become a stranger's dataset, so a name with no owner needs a hub's option.
    return local.parent.exists() if "/" in path else local.exists() or not (source.subset or source.revision)


def list_files(source: Source, split: str) -> Listing:
    """List the files of the split that the source names, or else of `split`."""
    path, blocks = source.path, BlockCache(source.stream)
    on_hub = path.startswith("hf://datasets/")
    if path != STDLIB and not is_local(source) and (name := _HUB_NAME.fullmatch(path)):
        return _list_hub_dataset(name[1], source, split, blocks)
    if source.subset or (source.revision and not on_hub):
        raise InputError(f"subset and revision are for hub datasets, and {path} is not one.")
    if path == STDLIB:
        files = [File.local(found) for found in _walk(Path(sysconfig.get_path("stdlib")), _NOT_STDLIB)]
        # The one generated file differs between builds, and is not code.
        return Listing([f for f in files if f.suffix == ".py" and "_sysconfigdata" not in f.location], [], {})
    if is_local(source):
        return _choose(_list_local(user_path(path)), source, split)
    if not on_hub:
        from isotron.data.sources.remote import list_url

        try:
            found = list_url(path, blocks)
        except AbsentError:
            if not list_url(f"{path}.idx", blocks, optional=True):  # Megatron names its pair by their prefix.
                raise
            found = list_url(f"{path}.bin", blocks)
        return _choose(_wanted(found, source), source, split)
    from isotron.data.sources.hub import list_paths

    found, around = list_paths(source, blocks)
    listing = _choose(_wanted(found, source), source, split)
    return replace(listing, beside={file.location: file for file in around.every}, commit=around.commit)


def _list_hub_dataset(name: str, source: Source, split: str, blocks: BlockCache) -> Listing:
    from isotron.data.sources.hub import list_dataset
    from isotron.data.sources.hub_layout import unread_format

    found, wanted = list_dataset(name, source, blocks), source.split or split
    if wanted not in found.splits:
        have = f"It has: {', '.join(found.splits)}." if found.splits else "It has no data files there."
        raise InputError(f"The hub dataset {name} has no split {wanted}. {have}")
    if kind := unread_format([file.location for file in found.splits[wanted]]):
        raise InputError(
            f"The hub dataset {name} holds {kind}, which are not read. "
            f"Download and unpack it, or name the files to read, as in hf://datasets/{name}/FILE."
        )
    listing = replace(_choose(found.splits[wanted], source, split, divide=False), commit=found.commit)
    if source.read_version == 1:
        return listing
    # The validation split of `train_sft` is `validation_sft`.
    names = (wanted.replace("train", word, 1) for word in SPLIT_WORDS["validation"].split("|"))
    own = next((found.splits[key] for key in names if key != wanted and key in found.splits), [])
    if set(own) & set(listing.files):
        notice(f"The validation split of {name} shares files with its split {wanted}, and is not used.")
        own = []
    return replace(listing, validation=own, beside={file.location: file for file in found.every})


def _wanted(found: dict[str, File], source: Source) -> list[File]:
    """Leave out of a remote folder what `_walk` leaves out of a local one. Keys are the paths below it."""
    paths = {PurePosixPath(name): file for name, file in found.items()}
    generated = {path.parent for path in paths if path.name in _GENERATED_MARKS and path.parent.name}
    runs = {
        path.parent
        for path in paths
        if path.name == "events.jsonl" and path.with_name("config.yaml") in paths
    }

    def is_wanted(path: PurePosixPath) -> bool:
        return not any(
            _JUNK.fullmatch(item.name)
            or item in generated
            or (item.parent in runs and _RUN_FILES.fullmatch(item.name))
            or (item.parent.name == "checkpoints" and item in runs)
            for item in (path, *path.parents[:-1])
        )

    return [file for path, file in paths.items() if source.read_version == 1 or is_wanted(path)]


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
        meant = get_close_matches(Path(pattern).parts[0].lower(), near, n=1)
        hint = f" Did you mean {near[meant[0]]}?" if meant else ""
        if not hint and base.absolute() == Path.cwd() and re.fullmatch(r"[\w-]+", pattern):
            hint = f" If it is a hub dataset, write OWNER/{pattern} or hf://datasets/{pattern}."
        raise InputError(f"{path} does not exist.{hint}")
    matches = [base / name for name in glob.glob(pattern, root_dir=base, recursive=True)]  # noqa: PTH207

    @cache
    def unwanted(item: Path) -> bool:
        return item != base and bool(
            _JUNK.fullmatch(item.name) or _is_generated(item) or unwanted(item.parent)
        )

    kept = [match for match in matches if not unwanted(match)]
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
        if unwanted.fullmatch(item.name) or _JUNK.fullmatch(item.name) or _is_generated(item):
            continue
        if item.is_file():
            yield item
        elif not item.exists():
            notice(f"{item} is a broken link, and is skipped.")
        elif item.is_dir():
            yield from _walk(item, unwanted, seen | {folder.resolve()})


def _is_generated(path: Path) -> bool:
    """Return whether a path is a cache, a virtual environment or a run's output, and so is not data."""
    if _RUN_FILES.fullmatch(path.name) and is_run_folder(path.parent):
        return True
    return path.is_dir() and any(os.access(path / mark, os.F_OK) for mark in _GENERATED_MARKS)


def _choose(found: list[File], source: Source, split: str, divide: bool = True) -> Listing:
    beside = {file.location: file for file in found}
    if len(found) == 1 and found[0].path.name == File(source.path, 0, fetch=found[0].fetch).path.name:
        if found[0].suffix == ".idx":
            return list_files(source.model_copy(update={"path": source.path[:-4] + ".bin"}), split)
        if detect_format(found[0], source) is None:
            raise InputError(f"{found[0]} is neither text nor a format that isotron reads.")
        files, splits = found, dict[str, list[File]]()
    else:
        files, splits = saved_datasets(found)
        if not splits and divide and is_code_folder(files, source):
            notice(f"{source.path} is a folder of code, so its JSON and CSV files are read as plain text.")
            as_text = source.model_copy(update={"format": "text"})
            return Listing(_data_among(files, as_text, beside), [], beside, is_code=True)
        if not splits:
            files = _data_among(files, source, beside)
            splits = by_split(files, detect_format(files[0], source) == "tokens") if divide else {}
    if not splits:
        if source.split and divide:
            notice(f"split has no effect, since {source.path} is not divided into splits.")
        return Listing(files, [], beside)
    wanted = source.split or split
    if not splits.get(wanted):
        raise InputError(
            f"{source.path} has no split {wanted}. Set the source's split to one of: {', '.join(splits)}."
        )
    if not source.split and split == "train":
        notice(f"{source.path} is divided into {', '.join(splits)}. Only train is trained on.")
    return Listing(splits[wanted], splits.get("validation", []) if wanted == "train" else [], beside)


def _data_among(found: list[File], source: Source, beside: dict[str, File]) -> list[File]:
    """Return the token files if they follow a known tool's layout or there is no text, or else the texts."""
    formats = {file: detect_format(file, source) for file in found if not _JUNK.fullmatch(file.path.name)}
    tokens = [file for file in formats if formats[file] == "tokens"]
    texts = [file for file in formats if formats[file] not in ("tokens", None)]
    if tokens or any(formats[file] != "text" for file in texts):
        rest = [file for file in texts if not _ABOUT_DATA.fullmatch(file.path.name)]
        if rest or tokens:
            texts = rest
    laid_out = (TOKEN_LAYOUT.search(f.path.name) or f"{f.location[:-4]}.idx" in beside for f in tokens)
    if tokens and (any(laid_out) or not texts):
        if texts:
            notice(
                f"{source.path} holds token files, so these are not read: {some(f.path.name for f in texts)}."
            )
        return tokens
    if skipped := sorted(file.path.name for file in formats.keys() - set(texts)):
        notice(f"Not training text, and skipped in {source.path}: {some(skipped)}.")
    if not texts:
        raise InputError(f"{source.path} has no files of text or tokens.")
    return texts
