"""Tells a folder's training files from the validation and test files that lie beside them."""

import json
import re
from pathlib import PurePosixPath

from isotron.data.sources.file import File
from isotron.errors import InputError

_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def named_split(path: str) -> str | None:
    for split, words in _WORDS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", path.lower()):
            return split
    return None


def by_split(files: list[File], unnamed_is_train: bool) -> dict[str, list[File]]:
    """By the words in their paths below the folder that they share. Empty unless those divide them."""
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
    """The files, with each folder from `datasets`' save_to_disk reduced to the shards that its state lists.

    If they are all of one DatasetDict, also its splits.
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
