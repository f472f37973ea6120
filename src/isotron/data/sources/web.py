"""Lists and reads a web server's files. Each read is conditional, so that two versions are never mixed."""

import re
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache as memoised
from functools import partial
from typing import IO, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from fsspec.asyn import sync
from fsspec.utils import glob_translate

from isotron import atomic
from isotron.data import cache
from isotron.data.sources.file import exactly
from isotron.errors import AbsentError, ChangedFileError, InputError, notice, without_secrets
from isotron.outside import retried

_DEEPEST_FOLDER = 32
_BYTES_A_WRITE = 2**20
_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|signature|expires|awsaccesskeyid|key-pair-id|policy|sig|s[etpv]|sk\w+", re.I
)


class _Copy:
    """A whole file in an unnamed temporary file, which is deleted with this object."""

    def __init__(self) -> None:
        self.folder = cache.entry("downloads").parent
        self.file: IO[bytes] = tempfile.TemporaryFile(dir=self.folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)


_recent_copies: deque[_Copy] = deque(maxlen=8)


def options() -> dict[str, Any]:
    """Return the options for fsspec's HTTP file system."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
    # Offsets count the file's own bytes, so the server must not compress them on the way.
    return {
        "client_kwargs": {"timeout": timeout, "trust_env": True, "headers": {"Accept-Encoding": "identity"}}
    }


def listing(system: Any, url: str, glob_folder: str | None, call: Callable[..., Any]) -> dict[str, Any]:
    """Return fsspec's information on the file at a URL, or on the files that its index pages link to."""
    if glob_folder is not None:
        pattern = re.compile(glob_translate(unquote(url.removeprefix(glob_folder).strip("/"))))
        depth = _DEEPEST_FOLDER if "**" in url else url.removeprefix(glob_folder).strip("/").count("/")
        linked = _linked(system, glob_folder, depth, call)
        names = [
            name for name in linked if pattern.match(unquote(name.removeprefix(glob_folder).lstrip("/")))
        ]
    else:
        info = call(partial(system.info, url))
        if not _is_index(url, info):
            return {url: _sized(system, url, info)}
        if not (names := _linked(system, url, _DEEPEST_FOLDER, call)):
            raise InputError(f"{without_secrets(url)} is a web page that links to no files below it.")
    found = {}
    for name in names:
        try:
            info = call(partial(system.info, name), place=without_secrets(name))
        except AbsentError:
            notice(f"{without_secrets(name)} is a broken link, and is skipped.")
            continue
        if not _is_index(name, info):
            found[name] = _sized(system, name, info)
        elif name.count("/") < _DEEPEST_FOLDER:  # Some servers link to a folder without a slash.
            names += _linked(system, name, _DEEPEST_FOLDER, call)
    return found


def _is_index(url: str, info: dict[str, Any]) -> bool:
    return info.get("mimetype") == "text/html" and not urlsplit(url).path.endswith((".html", ".htm"))


def query_digest(url: str) -> str:
    """Hash the part of a query that may choose the file, as opposed to a signature, which changes."""
    chosen = [pair for pair in parse_qsl(urlsplit(url).query, True) if not _SIGNATURE.fullmatch(pair[0])]
    return f" {cache.digest(chosen)}" if chosen else ""


def _linked(system: Any, folder: str, depth: int, call: Callable[..., Any]) -> list[str]:
    """Follow index pages. fsspec's own walk leaves out, with no error, a folder whose page fails to load."""
    folder = folder.rstrip("/") + "/"
    names = []
    for link in call(partial(system.ls, folder, detail=False)):
        below = link.removeprefix(folder)
        if not link.startswith(folder) or below[:1] in ("", "?", "#") or ".." in below.split("/"):
            continue
        if not link.endswith("/"):
            names.append(link)
        elif depth and below != "./":
            names += _linked(system, link, depth - 1, call)
    return sorted(set(names))


def _sized(system: Any, url: str, info: dict[str, Any]) -> dict[str, Any]:
    if info.get("size") is not None:
        return info
    return info | {
        "size": Reader(system, url, without_secrets(url), None, {}, True).downloaded_size(),
        "whole": True,
    }


class Reader:
    """Reads ranges of one version of a file. If the server has no ranges, the file is downloaded whole."""

    def __init__(
        self, system: Any, url: str, location: str, size: int | None, versions: dict[str, str], whole: bool
    ) -> None:
        self._system, self._url, self._location, self._size = system, url, location, size
        self._versions = versions
        self._whole = whole
        """This is true if the server states no size, as when it compresses the file on the way."""
        self._lock = threading.Lock()
        self._copy: Callable[[], _Copy | None] = lambda: None

    def __call__(self, start: int, end: int) -> bytes:
        with self._lock:
            pieces = []
            while start < end:  # A server may send less than the range.
                found = self._copy() or self._get(None if self._whole else start, end)
                if isinstance(found, _Copy):
                    found.file.seek(start)
                    found = exactly(found.file.read(end - start), start, end)
                pieces.append(found)
                start += len(found)
            return b"".join(pieces)

    def downloaded_size(self) -> int:
        copy = self._get(None, 0)
        assert isinstance(copy, _Copy)
        return copy.file.tell()

    def _get(self, start: int | None, end: int) -> bytes | _Copy:
        return retried(lambda: sync(self._system.loop, self._request, start, end), self._location)

    async def _request(self, start: int | None, end: int) -> bytes | _Copy:
        headers = {} if start is None else {"Range": f"bytes={start}-{end - 1}"}
        if self._versions.get("ETag", "").startswith('"'):  # A weak tag never matches.
            headers["If-Match"] = self._versions["ETag"]
        elif "Last-Modified" in self._versions:
            headers["If-Unmodified-Since"] = self._versions["Last-Modified"]
        session = await self._system.set_session()
        async with session.get(self._system.encode_url(self._url), headers=headers) as response:
            if response.status in (412, 416):
                raise ChangedFileError.of(self._location)
            response.raise_for_status()
            self._check(response.headers)
            if response.status == 206 and start is not None:
                span = re.match(rf"bytes {start}-(\d+)", response.headers.get("Content-Range", ""))
                sent = min(end, max(start, int(span[1])) + 1) if span else end
                return exactly((await response.read())[: sent - start], start, sent)
            copy = _Copy()
            async for piece in response.content.iter_chunked(_BYTES_A_WRITE):
                with atomic.naming(copy.folder):
                    copy.file.write(piece)
        if self._size not in (None, copy.file.tell()):
            raise ChangedFileError.of(self._location)
        if start is not None and (start, end) != (0, self._size):
            _say_no_ranges(self._location.split("/")[2])
        _recent_copies.append(copy)
        self._copy = weakref.ref(copy)
        return copy

    def _check(self, headers: Mapping[str, str]) -> None:
        """Compare the response with the listing, since many servers ignore conditions."""
        total = headers.get("Content-Range", "").rpartition("/")[2]
        name = next(
            (name for name in ("ETag", "Last-Modified") if name in self._versions and name in headers), None
        )
        if (total.isdecimal() and int(total) != self._size) or (
            name and headers[name].removeprefix("W/") != self._versions[name].removeprefix("W/")
        ):
            raise ChangedFileError.of(self._location)


@memoised
def _say_no_ranges(host: str) -> None:
    notice(f"{host} does not serve parts of files, so each file is downloaded whole when it is read.")
