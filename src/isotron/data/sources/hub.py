"""Lists and reads the files of a hub dataset, at one commit. No code from the dataset is run."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import huggingface_hub as hub
from fsspec.utils import glob_translate
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from isotron.config.sources import Source
from isotron.data.sources import hub_layout
from isotron.data.sources.blocks import BlockCache
from isotron.data.sources.file import File, exactly
from isotron.data.sources.hub_layout import Splits
from isotron.data.sources.remembered import remembered
from isotron.errors import AbsentError, DeniedError, InputError, notice, some, suggestion
from isotron.outside import retried

CONVERSION = "refs/convert/parquet"
"""On this branch the hub keeps a Parquet copy of a dataset, as SUBSET/SPLIT/NUMBER.parquet."""
_FILES_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?")
_WILDCARD = re.compile(r"[*?\[]")
_SECONDS_A_REQUEST = 60


@dataclass(frozen=True)
class HubFiles:
    """A hub dataset's files, by split, at one commit."""

    splits: dict[str, list[File]]
    every: list[File]
    """These are all the files that were listed, with the indexes of token files."""
    commit: str


class _Repository:
    """A dataset's repository, at the commit that its revision names now."""

    def __init__(self, name: str, revision: str | None, blocks: BlockCache) -> None:
        self.name, self._blocks = name, blocks
        self._place = f"hf://datasets/{name}{f'@{revision}' if revision else ''}"
        if not (info := self._remembered("info", partial(self._info, revision))):
            at = f" at revision {revision}" if revision else ""
            raise AbsentError(f"There is no file, folder or hub dataset {name}{at} (HTTP status 404).")
        self.commit: str = info["commit"]
        self.subsets: list[dict[str, Any]] = info["subsets"]
        self._id: str = info["id"]  # The hub redirects a name that has no owner, or that has changed.

    def files(self, folder: str = "", recursive: bool = True) -> dict[str, File]:
        """Return the files under a folder, by their paths in the repository."""
        tree = self._remembered([self.commit, folder, recursive], partial(self._tree, folder, recursive))
        files = {}
        for path, (size, blob) in sorted(tree.items()):
            # The URL pins the commit, so that a push during the run changes nothing.
            url = hub.hf_hub_url(self._id, path, repo_type="dataset", revision=self.commit)
            location = f"hf://datasets/{self.name}/{path}"
            files[path] = File(location, size, blob, partial(self._read, url, location), self._blocks, blob)
        return files

    def _remembered(self, question: object, ask: Callable[[float], Any]) -> Any:
        return remembered(self._place, question, ask, offline=constants.HF_HUB_OFFLINE)

    def _info(self, revision: str | None, seconds: float) -> dict[str, Any]:
        ask = partial(hub.HfApi().dataset_info, self.name, revision=revision, timeout=_SECONDS_A_REQUEST)
        at = f" at revision {revision}" if revision else ""
        try:
            info = retried(ask, self._place, first_contact=True, seconds=seconds)
        except AbsentError:
            return {}  # This too is remembered, since a script's conversion may be absent.
        except DeniedError:
            raise DeniedError(
                f"There is no file or folder {self.name}, and the hub shows no such dataset{at}. "
                "Check the name. If it is private or gated, log in with `hf auth login`, or set HF_TOKEN."
            ) from None
        subsets = (info.card_data.get("configs") if info.card_data else None) or []
        # Older cards list only the subsets' names there.
        return {
            "id": info.id,
            "commit": info.sha,
            "subsets": [one for one in subsets if isinstance(one, dict)],
        }

    def _tree(self, folder: str, recursive: bool, seconds: float) -> dict[str, list[Any]]:
        """Page through the tree, since the hub cuts the list of files in a large repository's information."""
        url = f"{constants.ENDPOINT}/api/datasets/{self._id}/tree/{self.commit}/{quote(folder, safe='')}"
        page: str | None = f"{url.rstrip('/')}?recursive={str(recursive).lower()}&expand=false"
        entries: list[dict[str, Any]] = []
        while page:
            try:
                with self._explaining_denial():
                    more, page = retried(partial(_page, page), self._place, seconds=seconds)
            except AbsentError:
                if entries or not folder:
                    raise
                break
            entries += more
        return {one["path"]: [one["size"], one["oid"]] for one in entries if one["type"] == "file"}

    def _read(self, url: str, location: str, start: int, end: int) -> bytes:
        def request() -> bytes:
            response = _get(url, {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"})
            is_part = response.status_code == 206
            return exactly(response.content if is_part else response.content[start:end], start, end)

        if constants.HF_HUB_OFFLINE:
            raise InputError(
                f"HF_HUB_OFFLINE is set, and {location} is not in the cache. "
                "Run `isotron prepare` with these settings and a network. A stream always needs the network."
            )
        with self._explaining_denial():
            return retried(request, location)

    @contextmanager
    def _explaining_denial(self) -> Iterator[None]:
        try:
            yield
        except DeniedError:
            raise DeniedError(
                f"The hub dataset {self.name} is gated or private. Accept its terms on its page, "
                "and log in with `hf auth login` or set HF_TOKEN."
            ) from None


def _get(url: str, headers: dict[str, str]) -> Any:
    headers = build_hf_headers() | headers
    response = hub.get_session().get(url, headers=headers, follow_redirects=True, timeout=_SECONDS_A_REQUEST)
    response.raise_for_status()
    return response


def _page(url: str) -> tuple[list[dict[str, Any]], str | None]:
    """Return a page of a tree, and the URL of the next."""
    response = _get(url, {})
    return response.json(), response.links.get("next", {}).get("url")


def list_paths(source: Source, blocks: BlockCache) -> tuple[dict[str, File], HubFiles]:
    """List `hf://datasets/OWNER/NAME[@REVISION]/PATH` as `list_url` would, and the files beside it."""
    if not (named := _FILES_URL.fullmatch(source.path)):
        raise InputError(f"{source.path} is not of the form hf://datasets/OWNER/NAME/PATH.")
    repository = _Repository(named[1], source.revision or (named[2] and unquote(named[2])), blocks)
    path = (named[3] or "").strip("/")
    folder = _fixed_folder([path])
    if not _WILDCARD.search(path):
        if path in (files := repository.files(folder.rstrip("/"), recursive=False)):
            return {"": files[path]}, HubFiles({}, list(files.values()), repository.commit)
        folder, path = hub_layout.folder_prefix(path), f"{path}/**".lstrip("/")
    pattern = re.compile(glob_translate(path))
    files = repository.files(folder.rstrip("/"))
    if not (found := {name.removeprefix(folder): files[name] for name in files if pattern.match(name)}):
        raise AbsentError(f"{source.path} does not exist.")
    return found, HubFiles({}, list(files.values()), repository.commit)


def list_dataset(name: str, source: Source, blocks: BlockCache) -> HubFiles:
    """List the splits of a hub dataset's subset."""
    repository = _Repository(name, source.revision, blocks)
    subset = _subset(name, repository.subsets, source.subset)
    try:
        globs = hub_layout.declared_patterns(subset)
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"The card of the hub dataset {name} has data_files that cannot be read.") from None
    if globs:
        files = repository.files(
            _fixed_folder([glob for split in globs for glob in globs[split]]).rstrip("/")
        )
        splits = {split: hub_layout.matching(list(files), globs[split]) for split in globs}
        named = (glob for split in globs for glob in globs[split] if not _WILDCARD.search(glob))
        if source.read_version > 1 and (missing := [path for path in named if path not in files]):
            raise InputError(f"The card of the hub dataset {name} lists {some(missing)}, which it lacks.")
    else:
        # If the card lists no subsets, a subset is a folder.
        folder = hub_layout.folder_prefix(subset.get("data_dir") if subset else source.subset)
        files = repository.files(folder.rstrip("/"))
        inferred = hub_layout.inferred_splits(list(files), folder)
        splits = inferred if source.read_version > 1 else hub_layout.splits_of_version_1(list(files), folder)
        if splits.get("train") != inferred.get("train"):
            notice(
                f"This run keeps the files of {name} that it was started on. A new run would take others, "
                "those that `datasets` takes, so these may hold duplicates or validation text."
            )
        script = f"{name.rpartition('/')[2]}.py"
        if (
            source.read_version > 1
            and not subset
            and script in (repository.files("", False) if folder else files)
        ):
            with suppress(AbsentError):
                if not source.revision:
                    return _converted(_Repository(name, CONVERSION, blocks), source.subset)
            _check_without_script(name, script, splits)
    chosen = {split: [files[path] for path in paths] for split, paths in splits.items() if paths}
    return HubFiles(chosen, list(files.values()), repository.commit)


def _converted(repository: _Repository, subset: str | None) -> HubFiles:
    files = {
        path: file for path, file in repository.files().items() if re.fullmatch(r".+/.+/.+\.parquet", path)
    }
    if not files:
        raise AbsentError(f"{repository.name} has no Parquet conversion.")
    subsets = [{"config_name": name} for name in sorted({path.split("/")[0] for path in files})]
    subset = _subset(repository.name, subsets, subset)["config_name"]
    splits: dict[str, list[File]] = {}
    for path, file in files.items():
        if (parts := path.split("/"))[0] == subset:
            splits.setdefault(re.sub(r"^partial-|-part\d+$", "", parts[1]), []).append(file)
    is_partial = any(path.startswith(f"{subset}/partial-") for path in files)
    notice(
        f"{repository.name} is made by a script, which is never run, so the hub's Parquet conversion is read."
        + " That holds only the first few gigabytes of the data." * is_partial
    )
    return HubFiles(splits, list(files.values()), "")


def _check_without_script(name: str, script: str, splits: Splits) -> None:
    """Refuse a dataset that has a loading script, unless its files' names show which are training data."""
    if not (splits.get("train") and all(map(hub_layout.names_the_train_split, splits["train"]))):
        raise InputError(
            f"The hub dataset {name} is made by the script {script}, which is never run, and it has no "
            "Parquet conversion at this revision. "
            f"If it holds data files, name them, as in hf://datasets/{name}/FILE."
        )
    notice(f"{name} has a script, which is never run. Its files are chosen by their names.")


def _fixed_folder(globs: list[str]) -> str:
    """Return the deepest folder that holds all matches, so that the rest of a large tree is not listed."""
    common = os.path.commonprefix([_WILDCARD.split(glob)[0] for glob in globs])
    return common[: common.rfind("/") + 1]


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
