"""Chooses the files of each split in a hub repository, by the rules that `datasets` documents."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from fsspec.utils import glob_translate

from isotron.data.sources.splits import SPLIT_WORDS, TOKEN_LAYOUT, named_split

Splits = dict[str, list[str]]

_NEVER_DATA = {"README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_GAP = r"[-._ 0-9]"
# A repository has one format: its commonest extension's, and of equally common ones the first here.
_FORMATS = {
    "parquet": "parquet",
    "arrow": "arrow",
    "jsonl": "json",
    "json": "json",
    "csv": "csv",
    "zip": "archives",
    "txt": "text",
    "tsv": "csv",
    "tar": "archives",
    "ndjson": "json",
    **dict.fromkeys(("jpg", "jpeg", "png", "webp", "gif", "tif", "tiff", "bmp", "pdf"), "pictures"),
    **dict.fromkeys(("wav", "mp3", "flac", "ogg", "opus", "mp4", "mkv", "avi", "mov"), "recordings"),
    **dict.fromkeys(("bin", "ds"), "tokens"),
}
_UNREAD = ("archives", "pictures", "recordings")
_BESIDE_TOKENS = (".index", ".metadata", ".loss")
_VERSION_1 = re.compile(r"\.(parquet|arrow|jsonl?|ndjson|csv|tsv|txt|bin|ds|idx)(\.\w+)?$", re.IGNORECASE)


def declared_patterns(subset: dict[str, Any]) -> Splits:
    """Return the globs of each split in one of a card's `configs`, from the repository's root."""
    declared = subset.get("data_files") or []
    if isinstance(declared, list) and declared and isinstance(declared[0], dict):
        declared = {item["split"]: item["path"] for item in declared}
    elif not isinstance(declared, dict):
        declared = {"train": declared} if declared else {}
    folder = folder_prefix(subset.get("data_dir"))
    return {
        str(split): [
            folder + item.removeprefix("./") for item in ([globs] if isinstance(globs, str) else globs)
        ]
        for split, globs in declared.items()
    }


def folder_prefix(folder: str | None) -> str:
    folder = (folder or "").removeprefix("./").strip("/")
    return f"{folder}/" if folder not in ("", ".") else ""


def matching(paths: list[str], globs: list[str]) -> list[str]:
    """Return the data files that match. A hidden or special one matches only a glob that spells it so."""
    found: set[str] = set()
    for glob in globs:
        pattern, hidden = re.compile(glob_translate(glob)), _hidden_parts(glob)
        for path in filter(pattern.match, paths):
            name = path.rpartition("/")[2]
            if _hidden_parts(path) == hidden and (name not in _NEVER_DATA or glob.endswith(name)):
                found.add(path)
    return sorted(path for path in found if _extensions(path))


def inferred_splits(paths: list[str], folder: str) -> Splits:
    """Divide the files under a folder by the first rule that any of them follows, and keep one format."""
    below = [path.removeprefix(folder) for path in paths if path.startswith(folder)]
    below = [path for path in below if not _hidden_parts(path) and path.rpartition("/")[2] not in _NEVER_DATA]
    rules: tuple[Callable[[str], list[str]], ...] = (_by_shard, _by_folder, _by_name, lambda _: ["train"])
    splits: Splits = {}
    for rule in rules:
        for path in below:
            for split in rule(path):
                splits.setdefault(split, []).append(folder + path)
        if splits:
            break
    return {split: _of_one_format(found) for split, found in splits.items()}


def splits_of_version_1(paths: list[str], folder: str) -> Splits:
    """Divide the files as `data.read_version=1` does: by a word anywhere in the path."""
    data = [path for path in paths if path.startswith(folder) and _VERSION_1.search(path)]
    splits: Splits = {}
    for path in (data := [path for path in data if "dataset_info" not in path]):
        if split := named_split(path):
            splits.setdefault(split, []).append(path)
    return splits or {"train": data}


def _by_shard(path: str) -> list[str]:
    return [found[1]] if (found := _SHARD.fullmatch(path)) else []


def _by_folder(path: str) -> list[str]:
    folders = path.rpartition("/")[0]
    return _spelled(folders, f"(^|/|{_GAP})({{}})($|/|{_GAP})")


def _by_name(path: str) -> list[str]:
    return _spelled(path.rpartition("/")[2], f"(^|{_GAP})({{}}){_GAP}")


def _spelled(text: str, pattern: str) -> list[str]:
    return [split for split, words in SPLIT_WORDS.items() if re.search(pattern.format(words), text)]


def _hidden_parts(path: str) -> int:
    *folders, name = path.split("/")
    return sum(part.startswith((".", "__")) for part in folders) + name.startswith(".")


def _extensions(path: str) -> list[str]:
    if path.endswith(_BESIDE_TOKENS):
        return []
    return [suffix for suffix in path.rpartition("/")[2].lower().split(".")[1:] if suffix in _FORMATS]


def _of_one_format(paths: list[str]) -> list[str]:
    """Keep the commonest format. Token files win if they follow a known tool's layout."""
    indexes = {path for path in paths if path.endswith(".idx")}
    is_tokens = any(TOKEN_LAYOUT.search(path) or f"{path[:-4]}.idx" in indexes for path in paths)
    voters = [path for path in paths if not path.rpartition("/")[2].startswith("metadata.")]
    counts = Counter(extension for path in voters for extension in _extensions(path) if extension != "bin")
    counts = counts or Counter(extension for path in paths for extension in _extensions(path))
    chosen = "tokens" if is_tokens else _FORMATS[max(_FORMATS, key=counts.__getitem__)]
    # `datasets` looks into a zip file for more of that format. Here it is kept, to be reported as skipped.
    return [path for path in paths if chosen in map(_FORMATS.get, _extensions(path)) or path.endswith(".zip")]


def unread_format(paths: list[str]) -> str | None:
    """Return what the files are, if none of them is in a format that isotron reads."""
    kinds = [_FORMATS[found[-1]] if (found := _extensions(path)) else "text" for path in paths]
    return kinds[0] if kinds and set(kinds) <= set(_UNREAD) else None


def names_the_train_split(path: str) -> bool:
    return "train" in (*_by_folder(path), *_by_name(path))
