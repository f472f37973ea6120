"""Lists the files of a hub dataset's subset and split. No code from the dataset is run."""

import re
from functools import partial
from typing import Any

import huggingface_hub as hub
from fsspec.utils import glob_translate

from isotron.config.sources import Source
from isotron.data.sources.file import File
from isotron.data.sources.remote import exactly, retried
from isotron.data.sources.splits import named_split
from isotron.errors import InputError, some, suggestion

_DATA_FILE = re.compile(r"\.(parquet|arrow|jsonl?|ndjson|csv|tsv|txt|bin|ds|idx)(\.\w+)?$", re.IGNORECASE)


def list_dataset(name: str, source: Source, usual_split: str) -> list[File]:
    """List the files of a hub dataset's subset, in the source's split or else in `usual_split`."""
    ask = partial(hub.HfApi().dataset_info, name, revision=source.revision, files_metadata=True, timeout=60)
    at = f" at revision {source.revision}" if source.revision else ""
    info = retried(ask, f"There is no file or folder {name}, and the hub dataset {name}{at}", listing=True)
    siblings = {sibling.rfilename: sibling for sibling in info.siblings or []}
    subsets = (info.card_data.get("configs") if info.card_data else None) or []
    folder = None if subsets else source.subset  # If the card lists none, a subset is a folder.
    splits = _splits(_subset(name, subsets, source.subset), sorted(siblings), folder)
    split = source.split or usual_split
    if not splits.get(split):
        known = [key for key in splits if splits[key]]
        have = f"It has: {', '.join(known)}." if known else "It has no data files there."
        raise InputError(f"The hub dataset {name} has no split {split}. {have}")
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
            raise InputError(f"The hub dataset {name} needs a subset. It has: {some(by_name, 20)}.")
    if wanted not in by_name:
        hint = suggestion(wanted, by_name) or f" It has: {some(by_name, 20)}."
        raise InputError(f"The hub dataset {name} has no subset {wanted}.{hint}")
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
