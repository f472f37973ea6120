"""Lists and reads the files behind any fsspec URL."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import fsspec

from isotron.data.sources import web
from isotron.data.sources.blocks import BlockCache, Fetch
from isotron.data.sources.file import File, exactly
from isotron.data.sources.remembered import remembered
from isotron.errors import AbsentError, ChangedFileError, DeniedError, InputError, notice, without_secrets
from isotron.outside import retried

# The first of these that a store gives is the best sign of a file's content.
_CONTENT_FIELDS = ("ETag", "etag", "md5Hash", "sha")
_VERSION_FIELDS = (*_CONTENT_FIELDS, "Last-Modified", "LastModified", "mtime", "created")


def list_url(url: str, blocks: BlockCache, optional: bool = False) -> dict[str, File]:
    """List the file at a URL, the files under it, or those that match it as a glob.

    The keys are their paths below the folder that the URL names, or "" for the file that it names. If it is
    `optional`, a URL that does not exist has no files.
    """
    place, is_web = without_secrets(url), url.startswith(("http://", "https://"))
    try:
        system, path = fsspec.core.url_to_fs(url, **web.options() if is_web else {})
    except (ImportError, ValueError, OSError) as error:
        hint = " Run: pip install 'isotron[s3]'" if url.startswith("s3") else ""
        raise InputError(f"{place} cannot be opened: {str(error).rstrip('.')}.{hint}") from None
    wildcard = re.search(r"[*\[](?![\da-f:]+][:/])" if is_web else r"[*?\[]", path)
    folder = path[: wildcard.start()].rpartition("/")[0] if wildcard else path.rstrip("/")

    def ask(seconds: float) -> dict[str, Any]:
        call = partial(retried, place=place, first_contact=True, seconds=seconds)
        try:
            found = (web.listing if is_web else _listing)(system, path, folder if wildcard else None, call)
        except (AbsentError, DeniedError):  # A bucket that cannot be listed denies what it does not have.
            if not optional:
                raise
            return {}
        return {
            name: {"size": info["size"], "versions": _versions(info), "whole": "whole" in info}
            for name, info in found.items()
        }

    files = {}
    for name, info in remembered(url, optional, ask).items():
        location = without_secrets(name if is_web else system.unstrip_protocol(name))
        size, versions = info["size"], info["versions"]
        tag = next(iter(versions.values()), "")
        fetch: Fetch = partial(_read, system, name, location, size, tag)
        below, version = name.removeprefix(folder).lstrip("/"), " ".join(versions.values())
        if is_web:
            fetch = web.Reader(system, name, location, size, versions, info.get("whole", False))
            below, version = unquote(below), version and version + web.query_digest(name)
        files[below] = File(location, size, version, fetch, blocks, tag)
    if untagged := next((file for file in files.values() if not file.tag), None):
        notice(
            f"The server gives no ETag or date for {untagged}, so an edit that keeps its size may be missed."
        )
    return files


def _versions(info: dict[str, Any]) -> dict[str, str]:
    return {key: str(info[key]) for key in _VERSION_FIELDS if key in info}


def _listing(system: Any, path: str, glob_folder: str | None, call: Callable[..., Any]) -> dict[str, Any]:
    def find() -> dict[str, Any]:
        system.invalidate_cache()
        if glob_folder is not None:
            found = system.glob(path, detail=True)
        elif (info := system.info(path))["type"] == "directory":
            found = system.find(path, detail=True)
        # An empty object may only stand for the folder of its name.
        elif info["size"] or not (found := _below(system, path)):
            return {path: info}
        # Reads compare versions with `info`, and a store's listing may format the same date differently.
        return {
            name: info if info.keys() & _CONTENT_FIELDS else system.info(name)
            for name, info in found.items()
            if info["type"] == "file" and name[-1] != "/"  # S3's consoles make an empty object for a folder.
        }

    return call(find)


def _below(system: Any, path: str) -> dict[str, Any]:
    found = system.find(f"{path.rstrip('/')}/", detail=True)
    return {name: info for name, info in found.items() if name.rstrip("/") != path.rstrip("/")}


def _read(system: Any, name: str, location: str, size: int, tag: str, start: int, end: int) -> bytes:
    """Read a range, and then check that the file is still the one that was listed."""

    def request() -> bytes:
        try:
            return exactly(system.cat_file(name, start=start, end=end), start, end)
        finally:
            system.invalidate_cache()
            info = system.info(name)
            if (info["size"], next(iter(_versions(info).values()), "")) != (size, tag):
                raise ChangedFileError.of(location)

    return retried(request, location)
