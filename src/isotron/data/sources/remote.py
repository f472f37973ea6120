"""Files behind any fsspec URL, listed and read with retries."""

import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from functools import cache as memoised
from functools import lru_cache, partial
from typing import IO, Any, TypeVar

import fsspec

from isotron.data import cache
from isotron.data.sources.file import File
from isotron.errors import InputError, IsotronError, notice, without_secrets

T = TypeVar("T")

PAUSES = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 60)
"""These are the seconds to wait before each retry of a read."""
_LISTING_TRIES = 5  # A wrong address should be an error within seconds.
_PASSING_STATUSES = (408, 425, 429)
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "sha", "Last-Modified", "LastModified", "mtime", "created")
_spool_lock = threading.Lock()


def retried(action: Callable[[], T], location: str, listing: bool = False) -> T:
    """Call `action`, and retry transient faults. A lasting fault is an InputError only during listing."""
    pauses = PAUSES[:_LISTING_TRIES] if listing else PAUSES
    tries = 0
    while True:
        try:
            return action()
        except IsotronError:
            raise
        except Exception as error:
            reason, lasting = _diagnosis(error)
            if lasting or tries == len(pauses):
                failure = InputError if listing else IsotronError
                raise failure(f"{location} cannot be read ({reason}).") from error
            if not tries:
                notice(f"Reading {location} failed ({reason}). Trying again.")
            time.sleep(pauses[tries])
            tries += 1


def _diagnosis(error: Exception) -> tuple[str, bool]:
    """Return why a request failed, and whether a retry would fail too."""
    # fsspec reports every failed HTTP request as a missing file, with the real fault as its cause.
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    response = getattr(cause, "response", None)
    status = getattr(cause, "status", None) or getattr(response, "status_code", 0)
    refused = 400 <= status < 500 and status not in _PASSING_STATUSES
    reason = f"HTTP status {status}" if status else f"{type(cause).__name__}: {cause}".split("\n")[0]
    return reason, refused or isinstance(cause, FileNotFoundError | PermissionError)


def exactly(data: bytes, start: int, end: int) -> bytes:
    """Return `data`, or raise a retryable error if its length is not that of the requested range."""
    if len(data) != end - start:
        raise ConnectionError(f"{len(data):,} bytes came where {end - start:,} were asked for")
    return data


def list_url(url: str) -> list[File]:
    """List the file at a URL, the files under it, or those that match it as a glob."""
    web = url.startswith(("http://", "https://"))
    try:
        options = {"client_kwargs": _web_client_options()} if web else {}
        system, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError, OSError) as error:
        hint = " Run: pip install 'isotron[s3]'" if url.startswith("s3") else ""
        raise InputError(
            f"{without_secrets(url)} cannot be opened: {str(error).rstrip('.')}.{hint}"
        ) from None

    def listing() -> dict[str, Any]:
        if re.search(r"[*\[]" if web else r"[*?\[]", path):
            names = [name for name in system.glob(path) if not name.endswith("/")]
        else:
            info = system.info(path)
            page = web and info.get("mimetype") == "text/html" and not path.endswith((".html", ".htm"))
            if info["type"] != "directory" and not page:
                return {path: info}
            names = system.find(path.rstrip("/") + "/" if web else path)
        # A web page's links come without sizes.
        return {name: system.info(name) for name in names}

    files = []
    for name, info in sorted(retried(listing, without_secrets(url), listing=True).items()):
        if info["type"] == "directory":
            continue
        location = without_secrets(name if web else system.unstrip_protocol(name))
        size = info.get("size")
        if size is None:
            size = retried(partial(_spooled, system, name, ""), location).seek(0, 2)
        version = " ".join(str(info[key]) for key in _VERSION_FIELDS if key in info)
        files.append(File(location, size, version, _Reader(system, name, location, size, version, web)))
    return files


def _web_client_options() -> dict[str, Any]:
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
    # Offsets count the file's own bytes, so the server must not compress them on the way.
    return {"timeout": timeout, "trust_env": True, "headers": {"Accept-Encoding": "identity"}}


class _Reader:
    def __init__(self, system: Any, name: str, location: str, size: int, version: str, web: bool) -> None:
        self.system, self.name, self.location = system, name, location
        self.size, self.version = size, version
        self.ranges: bool | None = None if web else True
        """This says whether the server supports range requests. It is None until the first read."""

    def __call__(self, start: int, end: int) -> bytes:
        return retried(lambda: exactly(self._read(start, end), start, end), self.location)

    def _read(self, start: int, end: int) -> bytes:
        if self.ranges is None:
            self.ranges = self._serves_ranges()
        if self.ranges:
            return self.system.cat_file(self.name, start, end)
        with _spool_lock:
            copy = _spooled(self.system, self.name, self.version)
            copy.seek(start)
            return copy.read(end - start)

    def _serves_ranges(self) -> bool:
        if self.size < 3:
            return False
        try:
            with self.system.open(self.name, size=self.size, cache_type="none") as handle:
                handle.seek(1)
                handle.read(1)
        except ValueError:
            _say_no_ranges(self.location.split("/")[2])
            return False
        return True


@memoised
def _say_no_ranges(host: str) -> None:
    notice(f"{host} does not serve parts of files, so each file is downloaded whole when it is read.")


@lru_cache(8)
def _spooled(system: Any, name: str, version: str) -> IO[bytes]:
    """Download to an unnamed temporary file, which is deleted on cache eviction or when the process ends."""
    copy = tempfile.TemporaryFile(dir=cache.entry("downloads").parent)  # noqa: SIM115
    with system.open(name, block_size=0) as handle:
        shutil.copyfileobj(handle, copy, 2**20)
    return copy
