"""Syncs a run's checkpoints with its remote: uploads on a thread, prunes both places, and restores."""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from isotron import atomic
from isotron.checkpoint.manifest import Checkpoint, DamagedError, Manifest, current, folder_name, retained
from isotron.checkpoint.remote import RECORDS, Remote
from isotron.checkpoint.store import Store
from isotron.config.run_file import RUN_CONFIG
from isotron.config.schema import CheckpointConfig
from isotron.errors import InputError, IsotronError, log, notice, reason_of

T = TypeVar("T")
PAUSES = (0.25, 0.5, 1, 2, 4, 8, 15, 30)
"""These are the seconds to wait before each retry. An upload keeps retrying at the last interval."""
_TRIES_AT_THE_START = 4
_UPLOADED = ".uploaded"
"""With `remove_after_upload`, this file in the run folder records the remote's newest checkpoint."""


def with_retries(action: Callable[[], T], name: str, pauses: tuple[float, ...] | None = None) -> T:
    """Run an action that the run needs on the remote `name`, with a few retries before an InputError."""
    for pause in (*(pauses or PAUSES[:_TRIES_AT_THE_START]), None):
        try:
            return action()
        except IsotronError:
            raise
        except Exception as error:  # Each fsspec file system raises its own exception types.
            if pause is None or isinstance(error, PermissionError | FileNotFoundError):
                raise InputError(f"{name} cannot be used ({reason_of(error)}).") from error
            time.sleep(pause)
    raise AssertionError


def catalogue(remote: Remote, known: dict[int, Manifest] | None = None) -> dict[int, Manifest]:
    """Return the manifests of the remote's complete checkpoints, by step. `known` ones are not reread."""
    found = {}
    for step in remote.steps():
        try:
            if manifest := (known or {}).get(step) or remote.manifest(step):
                found[step] = manifest
        except DamagedError as fault:
            if known is None:
                notice(str(fault))
    return {manifest.step: manifest for manifest in current(list(found.values()))}


def newest_config(remote: Remote) -> tuple[int, str] | None:
    """Return the remote's newest step, and the text of the `config.yaml` that was uploaded with it."""
    for step in sorted(with_retries(lambda: catalogue(remote, {}), remote.name), reverse=True):
        if text := with_retries(partial(remote.read, step, RUN_CONFIG), remote.name):
            return step, text.decode(errors="replace")
    return None


class RemoteSync:
    """The retention, upload and restore of a run's checkpoints. Only the main rank has one."""

    def __init__(self, run_dir: Path, config: CheckpointConfig) -> None:
        self.run_dir, self.store, self.config = run_dir, Store(run_dir), config
        self.remote = Remote(config.remote, config.upload_concurrency) if config.remote else None
        self.there: dict[int, Manifest] = {}
        """These are the remote's manifests by step, as they were last seen."""
        self.last_good_step: float = math.inf
        """States up to this step are known good. A bad update shows only in the next step's loss."""
        if self.remote and self.remote.is_at(run_dir):
            raise InputError("checkpoint.remote is run.dir itself. It must be another place.")
        self._damaged: set[int] = set()
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._in_sync = threading.Event()
        """This is set while the remote has every checkpoint that it should have."""
        self._sending: int | None = None
        self._thread: threading.Thread | None = None
        self._closed = False
        self._failure, self._failing_since = "", 0.0

    def restore(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, local or remote, and download it if it is remote."""
        local, faults = self.store.newest()
        if self.remote:
            try:
                local = self._newer_from(self.remote, local, faults)
            except InputError as error:
                raise type(error)(f"checkpoint.remote: {error}") from None
        last = self._uploaded()
        if last and not faults and (not local or list(_recency(local.manifest)[:2]) < last["at"]):
            raise InputError(
                f"checkpoint.remote: step {last['at'][1]:,} of {self.run_dir} lies only in {last['remote']}, "
                "and is not found. Name that place again. "
                f"To do without it, remove {self.run_dir / _UPLOADED}."
            )
        return self.store.chosen(local, faults)

    def _uploaded(self) -> dict | None:
        with suppress(OSError, ValueError):
            return json.loads((self.run_dir / _UPLOADED).read_bytes())
        return None

    def _newer_from(self, remote: Remote, local: Checkpoint | None, faults: list[str]) -> Checkpoint | None:
        try:
            self.look()
        except InputError as error:
            if not local:  # Starting from scratch could overwrite checkpoints on the remote.
                raise
            notice(f"{error} The run resumes from its own folder, and uploads when it can.")
        if not (local or self.there):
            with_retries(remote.check_not_foreign, remote.name)
            with_retries(remote.check_writable, remote.name)
        if problem := self._foreign([found.manifest for found in self.store.whole()]):
            raise InputError(problem)
        for manifest in sorted(self.there.values(), key=_recency, reverse=True):
            if local and _recency(manifest) <= _recency(local.manifest):
                break
            try:
                for name in RECORDS[1:]:
                    if text := with_retries(partial(remote.read, manifest.step, name), remote.name):
                        self._take_record(name, text)
                return self.fetch(manifest)
            except DamagedError as fault:
                faults.append(str(fault))
        return local

    def look(self) -> None:
        """Refresh `there`, the list of the remote's checkpoints."""
        if remote := self.remote:
            found = with_retries(lambda: catalogue(remote), remote.name)
            self.there = {step: manifest for step, manifest in found.items() if step not in self._damaged}

    def _take_record(self, name: str, text: bytes) -> None:
        """Write a downloaded log to the run folder, unless it is a prefix of the local `events.jsonl`."""
        path = self.run_dir / name
        if not (name == "events.jsonl" and path.exists() and path.read_bytes().startswith(text)):
            with atomic.new_file(path) as scratch:
                scratch.write_bytes(text)

    def _foreign(self, local: list[Manifest]) -> str | None:
        """Return an error message if the remote holds another run, and otherwise None."""
        ours = {manifest.run_id for manifest in local}
        if last := self._uploaded():
            ours.add(last["run_id"])
        theirs = {manifest.run_id for manifest in self.there.values()} - {None}
        if not (ours and theirs - ours):
            return None
        assert self.remote
        return f"{self.remote.name} holds another run than {self.run_dir}. Give each run a place of its own."

    def fetch(self, manifest: Manifest) -> Checkpoint:
        """Download a checkpoint into the run folder. If it is damaged, forget it and raise DamagedError."""
        remote = self.remote
        folder = self.store.folder / folder_name(manifest.step)
        assert remote
        log.info("Downloading %s", remote.place(manifest.step))
        self.store.set_aside(folder)
        try:
            return with_retries(lambda: remote.download(manifest, folder), remote.name, PAUSES)
        except DamagedError:
            self._damaged.add(manifest.step)
            self.there = {step: other for step, other in self.there.items() if step != manifest.step}
            raise

    def manifests(self) -> list[Manifest]:
        """Return the manifests of the local and the remote checkpoints, in step order."""
        with self._lock:
            every = self.there | {found.manifest.step: found.manifest for found in self.store.whole()}
        return current(list(every.values()))

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Block the removal of local checkpoints while the caller changes them, and then call `changed`."""
        with self._lock:
            yield
            self.changed()

    def changed(self, prune: bool = True) -> None:
        """Prune the local checkpoints, and wake the upload thread to update the remote."""
        with self._lock:
            if prune:
                self._prune()
            self._in_sync.clear()
            self._wake.set()
            if self.remote and not self._thread:
                self._thread = threading.Thread(target=self._keep_in_sync, name="isotron-upload", daemon=True)
                self._thread.start()

    def _prune(self) -> None:
        self.store.prune(self.config.keep_last, self.config.keep_best, self._sending, self.last_good_step)

    def _retained(self, manifests: dict[int, Manifest]) -> set[int]:
        return retained(
            list(manifests.values()), self.config.keep_last, self.config.keep_best, self.last_good_step
        )

    def finish(self, minutes: float, give_up: threading.Event) -> str | None:
        """Wait for the uploads, unless they fail for `minutes`. Return why one is unfinished, or None."""
        if self._thread and not self._in_sync.wait(1):
            log.info("Waiting for the upload")
        asked, patience = time.monotonic(), 60 * minutes
        while self._thread and not self._in_sync.wait(0.05):
            if give_up.is_set():
                return "was ended by a second signal"
            if self._failure and time.monotonic() - max(asked, self._failing_since) > patience:
                return f"keeps failing ({self._failure})"
        return None

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def _keep_in_sync(self) -> None:
        assert self.remote
        failures = 0
        while True:
            self._wake.wait(PAUSES[min(failures, len(PAUSES)) - 1] if failures else None)
            self._wake.clear()
            try:
                while not self._closed and self._one_upload(self.remote):
                    pass
            except Exception as error:
                if not failures and not self._closed:
                    self._failing_since = time.monotonic()
                    notice(f"An upload to {self.remote.name} failed ({reason_of(error)}). It is tried again.")
                failures, self._failure = failures + 1, reason_of(error)
            else:
                if failures and not self._closed:
                    notice(f"Uploads to {self.remote.name} work again.")
                failures, self._failure = 0, ""
            with self._lock:
                self._sending = None
                if not (failures or self._wake.is_set()):
                    self._in_sync.set()
            if self._closed:
                return

    def _one_upload(self, remote: Remote) -> bool:
        """Upload the newest checkpoint that the remote lacks, and prune. Return whether there was one."""
        found = catalogue(remote, self.there)
        self.there = there = {step: manifest for step, manifest in found.items() if step not in self._damaged}
        with self._lock:
            local = {found.manifest.step: found for found in self.store.whole()}
            ours = {step: found.manifest for step, found in local.items()}
            if problem := self._foreign(list(ours.values())):
                raise OSError(problem)
            kept = self._retained(there | ours)
            due = max((step for step in kept & ours.keys() if there.get(step) != ours[step]), default=None)
            self._sending = due
        if due is not None:
            remote.upload(local[due], self.run_dir, there.get(due))
            self.there = there = there | {due: ours[due]}
            self._damaged.discard(due)
            log.debug("Uploaded %s", remote.place(due))
        kept = self._retained(there)
        for step in remote.steps():
            if step not in kept and (step in there or step < max(kept, default=0)):
                self.there = {other: manifest for other, manifest in self.there.items() if other != step}
                remote.remove(step)
        with self._lock:
            self._sending = None
            self._prune()
            if self.config.remove_after_upload and self.there:
                self._remove_uploaded(remote)
        return due is not None

    def _remove_uploaded(self, remote: Remote) -> None:
        """Remove the local checkpoints that the remote has, and those that it would drop at once."""
        newest = max(self.there.values(), key=_recency)
        local = self.store.whole()
        last = {"remote": remote.name, "at": _recency(newest)[:2], "run_id": newest.run_id}
        atomic.write_text(self.run_dir / _UPLOADED, json.dumps(last))
        for found in local:
            manifest, step = found.manifest, found.manifest.step
            uploaded = self.there.get(step) == manifest and manifest.assessed
            if uploaded or step not in self._retained(self.there | {step: manifest}):
                atomic.remove_folder(found.folder)


def _recency(manifest: Manifest) -> tuple[int, int, bool]:
    return manifest.rollbacks, manifest.step, manifest.assessed
