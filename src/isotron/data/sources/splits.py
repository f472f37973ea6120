"""Finds the splits of a dataset by its file names, or in a folder that `datasets` has saved."""

import json
import re
from pathlib import PurePosixPath

from isotron.data.sources.file import File
from isotron.errors import InputError

TOKEN_LAYOUT = re.compile(r"\.ds$|(?<![a-z])(train|val)(_?\d+)?\.bin$")
"""This matches the names that datatrove, nanoGPT and llm.c give their token files."""
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def named_split(path: str) -> str | None:
    """Return the split that a word in the path names, such as `validation` for `dev`, or None."""
    for split, words in SPLIT_WORDS.items():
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


def saved_datasets(found: list[File]) -> tuple[list[File], dict[str, list[File]]]:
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
