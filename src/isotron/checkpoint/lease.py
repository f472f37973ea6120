"""The lease that gives a remote one writer.

Each start of a run adds a file with the next number to the remote's `writer` folder, and the highest file
holds the lease. A start only ever rewrites its own file, so it cannot take the lease back by accident, and
no store needs a conditional write. The holder looks again before each change to the remote.
"""

import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from isotron import atomic
from isotron.checkpoint.manifest import Manifest, folder_name
from isotron.checkpoint.remote import Remote
from isotron.checkpoint.store import LOCK, RUN_ID
from isotron.errors import InputError, IsotronError, log
from isotron.outside import retried

RENEW_SECONDS, EXPIRY_SECONDS = 10.0, 30.0
_SECONDS_TO_RELEASE = 3
_HANDOVERS = 2
"""When a run moves from folder to folder, the remote keeps the last step of this many earlier folders."""
_FOLDER = "writer"
_TOKEN = ".writer"


class WriterError(InputError):
    """Another run folder or process has the right to write to the remote."""


class Writer(BaseModel, frozen=True):
    """The run folder that holds a lease, as the lease's file describes it."""

    folder: str
    host: str = ""
    token: str = ""
    inode: int = 0
    """A copy of a folder has its token, but another inode. A folder that was renamed has both."""
    renewed: float = 0.0
    """This is the time of the last renewal, in Unix seconds, or 0 once the run has ended."""
    only_there: bool = False
    """If true, the folder removes what it has uploaded, so its weights may lie only on the remote."""

    def is_at(self, folder: Path) -> bool:
        try:
            return (self.token, self.inode) == (_text(folder / _TOKEN), folder.stat().st_ino)
        except OSError:
            return False


@dataclass(frozen=True)
class _Listing:
    leases: list[str]
    """These are the names of the lease files. The last one counts."""
    for_good: frozenset[int]
    """These steps of earlier writers stay until the user removes them."""
    handovers: frozenset[int]
    """These are earlier writers' last steps, which later takeovers displace."""

    @property
    def kept(self) -> frozenset[int]:
        return self.for_good | self.handovers


class Lease:
    """One start's claim to a remote. Its methods raise whatever the file system's library raises."""

    def __init__(self, remote: Remote, run_dir: Path, only_there: bool = False) -> None:
        self._remote, self._run_dir, self._only_there = remote, run_dir, only_there
        self.former: Writer | None = None
        """This is the writer that `inspect` found, unless it was this folder on this host."""
        self.former_exists = False
        self.is_held = False
        self.kept = frozenset[int]()
        """These steps are another folder's weights, so they are neither removed nor replaced."""
        self._seen: list[str] = []
        self._name, self._token = "", uuid.uuid4().hex
        self._released = threading.Event()
        self._thread: threading.Thread | None = None

    def inspect(self, newest: Manifest | None, has_checkpoints: bool) -> None:
        """Refuse a remote whose writer is running, or is a folder that this one is a copy of."""
        listing = self._list()
        self._seen, self.kept = listing.leases[-1:], listing.kept
        if self._seen == [self._name]:  # An outage has cut `take` short.
            return
        self._name = ""
        writer = (self._read(self._seen[0]) if self._seen else None) or self._without_a_lease(newest)
        if not writer:
            return
        if is_here := writer.is_at(self._run_dir):
            self._token = writer.token or self._token
            # We hold this folder's lock, so its last run has ended. Another host may have its clone.
            if writer.host == socket.gethostname():
                return
        self.former, self.former_exists = writer, not is_here and writer.is_at(Path(writer.folder))
        instead = f"To train apart from it, branch: checkpoint.branch_from={self._remote.name} run.dir=NEW"
        if self._is_running(writer):
            raise WriterError(
                f"{self._remote.name} is in use by the run in {writer.folder} on {writer.host}. "
                f"Stop that run first. {instead}"
            )
        if self.former_exists and has_checkpoints and newest:
            raise WriterError(
                f"{self._remote.name} is written by {writer.folder}, and {self._run_dir} is another copy of "
                f"that run. Resume it there, or rename that folder if it is to be trained no more. {instead}"
            )

    @property
    def has_passed_on(self) -> bool:
        """Return whether another folder has held the lease since this one, or its original, last did."""
        return bool(self._seen and self.former and self.former.token != _text(self._run_dir / _TOKEN))

    def _without_a_lease(self, newest: Manifest | None) -> Writer | None:
        """Describe the writer of a remote with no readable lease, unless its last checkpoint is from here."""
        if not newest:
            return None
        folder = Path(newest.config["run"]["dir"]).absolute()
        if _text(folder / RUN_ID) != newest.run_id or not folder.is_dir():
            return Writer(folder=str(folder))
        if folder.samefile(self._run_dir):
            return None
        return Writer(folder=str(folder), token=_text(folder / _TOKEN), inode=folder.stat().st_ino)

    def _is_running(self, writer: Writer) -> bool:
        """Try the writer's lock if its folder is reachable. For another host, wait to see if it renews."""
        if not writer.renewed:
            return False
        if self.former_exists and _is_locked(Path(writer.folder, LOCK)):
            return True
        if writer.host == socket.gethostname():
            return False
        seconds = min(EXPIRY_SECONDS, writer.renewed + EXPIRY_SECONDS - time.time())
        if seconds > 0:
            log.info("Waiting up to %.0f s to see whether the run on %s has ended", seconds, writer.host)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 10)
            if (now := self._read(self._seen[0])) != writer:
                return not now or bool(now.renewed)
        return False

    def take(self, keep: set[int], on_loss: Callable[[WriterError], None], for_good: bool = True) -> set[int]:
        """Take the lease, and renew it until `release`. The steps in `keep` stay on the remote.

        Unless `for_good`, they take the place of the oldest handovers, whose steps are returned.
        """
        number = int(self._seen[0].partition("-")[0]) + 1 if self._seen else 1
        self._name = self._name or f"{number:09d}-{uuid.uuid4().hex[:8]}.json"
        earlier = (listing := self._list()).leases
        if earlier[-1:] not in (self._seen, [self._name]):
            raise WriterError(f"Another run has begun to write to {self._remote.name} meanwhile.")
        for step in sorted(keep - listing.for_good, reverse=True):
            self._remote.write_file(_marker("keep" if for_good else "handover", step), b"")
        self._write(time.time())
        removed = listing.kept and listing.kept - set(self._remote.steps())  # The user has removed these.
        handovers = (listing.handovers | keep) - listing.for_good - removed
        dropped = set() if for_good else set(sorted(handovers)[:-_HANDOVERS]) - keep
        for step in listing.for_good & removed:
            self._remote.remove_file(_marker("keep", step))
        for step in listing.handovers & (removed | dropped):
            self._remote.remove_file(_marker("handover", step))
        self.check()
        if _text(self._run_dir / _TOKEN) != self._token:
            atomic.write_text(self._run_dir / _TOKEN, self._token)
        for name in set(earlier) - {self._name}:
            self._remote.remove_file(f"{_FOLDER}/{name}")
        self.is_held = True
        self._thread = threading.Thread(target=self._renew, args=[on_loss], name="isotron-lease", daemon=True)
        self._thread.start()
        return dropped

    def check(self) -> None:
        """Raise WriterError if a later start has taken the lease."""
        listing = self._list()
        self.kept = listing.kept
        if listing.leases and (last := listing.leases[-1]) > self._name:
            other = self._read(last)
            who = f"The run in {other.folder} on {other.host}" if other else "Another run"
            raise WriterError(f"{who} has taken over {self._remote.name}.")

    def release(self) -> None:
        """Mark the lease as ended, so that another machine need not wait for it to expire."""
        self._released.set()
        if self._thread:
            self._thread.join(_SECONDS_TO_RELEASE)

    def _renew(self, on_loss: Callable[[WriterError], None]) -> None:
        def once() -> None:
            self.check()
            self._write(0 if is_last else time.time())

        is_last = False
        while not is_last:
            is_last = self._released.wait(RENEW_SECONDS)
            try:
                retried(once, self._remote.name, seconds=0)
            except WriterError as error:
                on_loss(error)
                return
            except (IsotronError, OSError):
                continue  # The uploads report an outage.

    def _write(self, renewed: float) -> None:
        writer = Writer(
            folder=str(self._run_dir.resolve()),
            host=socket.gethostname(),
            token=self._token,
            inode=self._run_dir.stat().st_ino,
            renewed=renewed,
            only_there=self._only_there,
        )
        self._remote.write_file(f"{_FOLDER}/{self._name}", writer.model_dump_json().encode())

    def _read(self, name: str) -> Writer | None:
        with suppress(ValidationError):
            return Writer.model_validate_json(self._remote.read_file(f"{_FOLDER}/{name}") or b"")
        return None

    def _list(self) -> _Listing:
        names = self._remote.names(_FOLDER)

        def steps(kind: str) -> frozenset[int]:
            markers = (re.fullmatch(rf"{kind}-step_(\d+)", name) for name in names)
            return frozenset(int(found[1]) for found in markers if found)

        leases = sorted(name for name in names if re.fullmatch(r"\d{9}-\w+\.json", name))
        return _Listing(leases, steps("keep"), steps("handover"))


def _marker(kind: str, step: int) -> str:
    return f"{_FOLDER}/{kind}-{folder_name(step)}"


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("ascii", "ignore").strip()
    return ""


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, timeout=1):  # A run that has just been killed may hold it for a moment.
            return False
    except (Timeout, PermissionError):
        return True
