"""Lists the files of Hugging Face datasets, on the hub or saved to disk, and finds splits by file name.

No code from a dataset is run.
"""

import json
import re
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import huggingface_hub as hub
from fsspec.utils import glob_translate

from isotron.config.sources import Source
from isotron.data.sources.file import File
from isotron.data.sources.remote import exactly, retried
from isotron.errors import InputError, some, suggestion

_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_DATA_FILE = re.compile(r"\.(parquet|arrow|jsonl?|ndjson|csv|tsv|txt|bin|ds|idx)(\.\w+)?$", re.IGNORECASE)


def named_split(path: str) -> str | None:
    """Return the split that a word in the path names, such as `validation` for `dev`, or None."""
    for split, words in _WORDS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", path.lower()):
            return split
    return None


def by_split(files: list[File], unnamed_is_train: bool) -> dict[str, list[File]]:
    """Group files by the split that their paths name, below their common folder.

    The result is empty unless there is a train split and at least one other.
    """
    depth = 0
    while (
        all(len(file.path.parts) > depth + 1 for file in files)
        and len({f.path.parts[depth] for f in files}) == 1
    ):
        depth += 1
    splits: dict[str, list[File]] = {}
    for file in files:
        name = named_split("/".join(file.path.parts[depth:])) if file.suffix != ".py" else None
        if name is None and not unnamed_is_train:
            return {}
        splits.setdefault(name or "train", []).append(file)
    return splits if "train" in splits and len(splits) > 1 else {}


def saved_data_sets(found: list[File]) -> tuple[list[File], dict[str, list[File]]]:
    """Return the files, with each `save_to_disk` folder reduced to the shards that its state.json lists.

    The second value holds the splits if all the files belong to one DatasetDict, and is otherwise empty.
    """
    by_path = {file.path: file for file in found}
    saved: dict[PurePosixPath, list[File]] = {}
    for state in found:
        if state.path.name == "state.json" and state.path.with_name("dataset_info.json") in by_path:
            try:
                names = [item["filename"] for item in json.loads(state.read(0, state.size))["_data_files"]]
                saved[state.path.parent] = [by_path[state.path.with_name(name)] for name in names]
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(
                    f"{state} is damaged, or a file that it lists is missing: {error}."
                ) from None
    dicts = {file.path.parent for file in found if file.path.name == "dataset_dict.json"}
    others = [
        file for file in found if file.path.parent not in saved and file.path.name != "dataset_dict.json"
    ]
    files = sorted(
        [*others, *(file for shards in saved.values() for file in shards)], key=lambda file: file.path
    )
    one_dict = len(dicts) == 1 and all(file.path.is_relative_to(*dicts) for file in found)
    return files, {folder.name: shards for folder, shards in saved.items()} if one_dict else {}


def list_data_set(name: str, source: Source, usual_split: str) -> list[File]:
    """List the files of a hub dataset's subset, in the source's split or else in `usual_split`."""
    ask = partial(hub.HfApi().dataset_info, name, revision=source.revision, files_metadata=True, timeout=60)
    at = f" at revision {source.revision}" if source.revision else ""
    info = retried(ask, f"There is no file or folder {name}, and the hub data set {name}{at}", listing=True)
    siblings = {sibling.rfilename: sibling for sibling in info.siblings or []}
    subsets = (info.card_data.get("configs") if info.card_data else None) or []
    folder = None if subsets else source.subset  # If the card lists none, a subset is a folder.
    splits = _splits(_subset(name, subsets, source.subset), sorted(siblings), folder)
    split = source.split or usual_split
    if not splits.get(split):
        known = [key for key in splits if splits[key]]
        have = f"It has: {', '.join(known)}." if known else "It has no data files there."
        raise InputError(f"The hub data set {name} has no split {split}. {have}")
    files = []
    for path in splits[split]:
        # The URL pins the commit, so that a push during the run changes nothing.
        url = hub.hf_hub_url(name, path, repo_type="dataset", revision=info.sha)
        location, sibling = f"hf://datasets/{name}/{path}", siblings[path]
        files.append(File(location, sibling.size or 0, sibling.blob_id or "", partial(_fetch, url, location)))
    return files


def _subset(name: str, subsets: list[dict[str, Any]], wanted: str | None) -> dict[str, Any]:
    """Return the wanted or default entry of `configs` in the dataset card."""
    by_name = {str(subset.get("config_name")): subset for subset in subsets}
    if not by_name:
        return {}
    if wanted is None:
        defaults = (
            key for key in by_name if by_name[key].get("default") or key == "default" or len(by_name) == 1
        )
        if (wanted := next(defaults, None)) is None:
            raise InputError(f"The hub data set {name} needs a subset. It has: {some(by_name, 20)}.")
    if wanted not in by_name:
        hint = suggestion(wanted, by_name) or f" It has: {some(by_name, 20)}."
        raise InputError(f"The hub data set {name} has no subset {wanted}.{hint}")
    return by_name[wanted]


def _splits(subset: dict[str, Any], paths: list[str], folder: str | None) -> dict[str, list[str]]:
    if folder := subset.get("data_dir", folder):
        paths = [path for path in paths if path.startswith(f"{folder}/")]
    prefix = f"{folder}/" if folder else ""

    def matching(patterns: str | list[str]) -> list[str]:
        listed = [patterns] if isinstance(patterns, str) else patterns
        expression = re.compile("|".join(glob_translate(prefix + item.removeprefix("./")) for item in listed))
        return list(filter(expression.match, paths))

    if declared := subset.get("data_files"):
        if isinstance(declared, list) and isinstance(declared[0], dict):
            return {str(item["split"]): matching(item["path"]) for item in declared}
        return {"train": matching(declared)}
    paths = [path for path in paths if _DATA_FILE.search(path) and "dataset_info" not in path]
    named: dict[str, list[str]] = {}
    for path in paths:
        if split := named_split(path):
            named.setdefault(split, []).append(path)
    return named or {"train": paths}


def _fetch(url: str, location: str, start: int, end: int) -> bytes:
    def request() -> bytes:
        headers = hub.utils.build_hf_headers() | {
            "Range": f"bytes={start}-{end - 1}",
            "Accept-Encoding": "identity",
        }
        response = hub.get_session().get(url, headers=headers, follow_redirects=True, timeout=60)
        response.raise_for_status()
        return exactly(
            response.content if response.status_code == 206 else response.content[start:end], start, end
        )

    return retried(request, location)
