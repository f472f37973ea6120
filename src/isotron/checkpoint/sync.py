"""Syncs a run's checkpoints with its remote: uploads on a thread, prunes both places, and restores."""

import json
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from isotron import atomic, outside
from isotron.checkpoint.lease import Lease, WriterError
from isotron.checkpoint.manifest import Checkpoint, DamagedError, Manifest, current, folder_name, retained
from isotron.checkpoint.remote import LOGS, Remote
from isotron.checkpoint.store import Store
from isotron.config import Config
from isotron.config.resume import changed_settings
from isotron.config.schema import CheckpointConfig
from isotron.errors import AbsentError, InputError, IsotronError, UnavailableError, in_words, log, notice
from isotron.outside import Failure, retried, retry_seconds

_SECONDS_WITH_A_LOCAL_COPY = 4.0
_STAGING = f".download{atomic.PARTIAL}"
"""A start downloads into this part of the run folder, so that a refusal leaves the rest as it was."""
_UPLOADED = ".uploaded"
"""With `remove_after_upload`, this file in the run folder records the remote's newest checkpoint."""


def last_upload(run_dir: Path) -> dict[str, Any] | None:
    """Return the record of the newest checkpoint that the folder has left to its remote."""
    with suppress(OSError, ValueError):
        return json.loads((run_dir / _UPLOADED).read_bytes())
    return None


class RemoteSync:
    """The retention, upload and restore of a run's checkpoints. Only the main rank has one.

    A start calls `restore`, `claim` and `install`, and nothing here or on the remote changes before `claim`.
    After each save, `changed` prunes and wakes the upload thread. `finish` waits for that thread.
    A run without a remote has one too, which only finds and prunes the local checkpoints.
    """

    def __init__(self, run_dir: Path, config: CheckpointConfig) -> None:
        self.run_dir, self.store, self.config = run_dir, Store(run_dir), config
        self.remote = Remote(config.remote, config.upload_concurrency) if config.remote else None
        self.on_remote: dict[int, Manifest] = {}
        """These are the remote's manifests by step, as they were last seen."""
        self.last_good_step: float = math.inf
        """States up to this step are known good. A bad update shows only in the next step's loss."""
        self.lost: WriterError | None = None
        """This is set once the remote has proved to be another writer's. Nothing more is sent to it."""
        self.on_loss: Callable[[str], None] = lambda reason: None
        if self.remote and self.remote.is_at(run_dir):
            raise InputError("checkpoint.remote is run.dir itself. It must be another place.")
        only_there = config.remove_after_upload or bool(last_upload(run_dir))
        self._lease = Lease(self.remote, run_dir, only_there) if self.remote else None
        self._is_inspected = self._can_do_without = False
        self._resumed: Checkpoint | None = None
        self._continues: Callable[[Checkpoint], bool] = lambda checkpoint: True
        """This says whether the run has the settings and the data of a checkpoint."""
        self._damaged: dict[int, str] = {}
        """These are the remote's checkpoints that cannot be read, each with its message."""
        self._verified: set[int] = set()
        """These are the remote's steps that this start has downloaded whole, or repaired."""
        self._withheld: set[int] = set()
        """The user has been told that these steps are not uploaded."""
        self._lock = threading.RLock()
        self._wake, self._closed = threading.Event(), threading.Event()
        self._in_sync = threading.Event()
        """This is set while the remote has every checkpoint that it should have."""
        self._sending: int | None = None
        """This step is being uploaded, so pruning spares it."""
        self._thread: threading.Thread | None = None
        self._failure: Failure | None = None
        self._failing_since = 0.0

    def restore(self, check: Callable[[Checkpoint], None], writes: bool) -> Checkpoint | None:
        """Return the newest intact checkpoint, local or remote. A remote one is downloaded, for `install`.

        `check` may refuse a checkpoint before its download. A command that `writes` needs the lease.
        """
        local, faults = self.store.newest()
        last = last_upload(self.run_dir)
        if remote := self.remote:
            self._can_do_without = bool(local) and not _is_behind(local, last)
            self._call_at_startup(
                partial(self._inspect_remote, remote, writes), not (local or faults or last)
            )
            local = self._newer_from(remote, local, check)
            after = local.manifest.step if local else -1
            faults += [fault for step, fault in self._damaged.items() if step > after]
        if last and _is_behind(local, last):
            step, place = last["at"][1], last["remote"]
            if not (self.remote and self.remote.name == place and (self.on_remote or self._damaged)):
                raise InputError(
                    f"checkpoint.remote: step {step:,} of {self.run_dir} lies only in {place}, and is not "
                    f"found. Name that place again. To do without it, remove {self.run_dir / _UPLOADED}."
                )
            faults += [f"{self.remote.place(step)} is missing."] * (step not in self._damaged)
        self._resumed = self.store.chosen(local, faults)
        return self._resumed

    def _call_at_startup(self, action: Callable[[], object], first_contact: bool = False) -> None:
        """Call the remote. If that fails, only a run that has its newest checkpoint at hand goes ahead."""
        assert self.remote
        try:
            seconds = _seconds_to_retry(self._can_do_without)
            retried(action, self.remote.name, first_contact=first_contact, seconds=seconds)
        except IsotronError as error:
            if self._can_do_without and not isinstance(error, WriterError):
                self.on_remote, self._is_inspected = {}, False
                notice(f"{error} The run resumes from its own folder, and uploads when it can.")
                return
            absent = f"{self.remote.name} cannot be used, since its bucket or folder does not exist."
            message = absent if isinstance(error, AbsentError) else error
            raise type(error)(f"checkpoint.remote: {message}") from None

    def _inspect_remote(self, remote: Remote, writes: bool) -> None:
        self._list_remote(remote, {})
        if not (self.on_remote or self._can_do_without):
            remote.check_not_foreign()
        self._refuse_another_run(remote)
        if writes:
            self._inspect_lease()

    def _inspect_lease(self) -> None:
        assert self._lease and self.remote
        self._lease.inspect(self._newest_on_remote(), bool(self.store.folders() or last_upload(self.run_dir)))
        if self._lease.former:  # It may have uploaded more, and ended, while we watched its lease.
            self._list_remote(self.remote, {})
        self._is_inspected = True

    def _newest_on_remote(self) -> Manifest | None:
        return max(self.on_remote.values(), key=_recency, default=None)

    def _refuse_another_run(self, remote: Remote) -> None:
        ours = {found.manifest.run_id for found in self.store.whole()}
        if last := last_upload(self.run_dir):
            ours.add(last["run_id"])
        if ours and {manifest.run_id for manifest in self.on_remote.values()} - {None} - ours:
            raise WriterError(
                f"{remote.name} holds another run than {self.run_dir}. Give each run a place of its own."
            )

    def _newer_from(
        self, remote: Remote, local: Checkpoint | None, check: Callable[[Checkpoint], None]
    ) -> Checkpoint | None:
        """Download the newest intact checkpoint that is newer than `local`, or else return `local`."""
        staging = self.run_dir / _STAGING
        for manifest in sorted(self.on_remote.values(), key=_recency, reverse=True):
            if local and _recency(manifest) <= _recency(local.manifest):
                break
            check(Checkpoint(folder := staging / folder_name(manifest.step), manifest))
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(DamagedError):
                checkpoint = self._download(manifest, folder)
                for name in LOGS:
                    if text := retried(partial(remote.read, manifest.step, name), remote.name):
                        with atomic.naming(self.run_dir / name):
                            (staging / name).write_bytes(text)
                return checkpoint
        return local

    def claim(self, config: Config, fingerprints: dict[str, Any], at_once: bool) -> None:
        """Become the remote's writer. Unless `at_once`, the lease is taken only before a change needs it."""
        self._continues = partial(_is_same_run, config, fingerprints)
        if self.remote and self._is_inspected and at_once:
            self._call_at_startup(self._hold_lease)

    def _hold_lease(self) -> Lease:
        """Take the lease, or check that it is still ours. Call it before each change to the remote."""
        lease, remote = self._lease, self.remote
        assert lease and remote
        if lease.is_held:
            lease.check()
            return lease
        keep, for_good = self._to_keep(lease)
        dropped = lease.take(keep, self._lose, for_good)
        if keep and (former := lease.former):
            fate = (
                f"checkpoints there, up to step {max(keep):,}, stay until you remove them."
                if for_good
                else f"last step there, {max(keep):,}, stays until the run has moved twice more."
            )
            notice(
                f"{self.run_dir} takes over {remote.name} from {former.folder}"
                + f" on {former.host}" * bool(former.host)
                + f". That folder's {fate}"
                + "".join(
                    f" Step {step:,}, an earlier folder's, is no longer kept." for step in sorted(dropped)
                )
            )
        return lease

    def _to_keep(self, lease: Lease) -> tuple[set[int], bool]:
        """Return the former writer's steps that must stay on the remote, and whether they stay for good."""
        if not (former := lease.former):
            return set(), True
        steps = self.on_remote.keys() | self._damaged.keys()
        # Without a lease, a copy's own record tells that its original has given up the local checkpoints.
        only_there = former.only_there or bool(not former.host and last_upload(self.run_dir))
        if head := self._newest_on_remote():
            theirs = Checkpoint(self.store.folder, head)
            self._refuse_another_history(theirs, lease)
            only_there = only_there or theirs.config.checkpoint.remove_after_upload
        if not (only_there or lease.former_exists):
            return set(), True
        # A run that is pre-empted again and again must not leave checkpoints behind each time.
        if head and lease.kept and head.step != theirs.config.train.steps and self._continues(theirs):
            return {step for step in steps - lease.kept if step == head.step or step in self._damaged}, False
        return steps - lease.kept, True

    def _refuse_another_history(self, theirs: Checkpoint, lease: Lease) -> None:
        """Refuse a remote on which another folder has continued the run with other settings or data."""
        ours = self._resumed
        if not ours or _is_same_run(ours.config, ours.manifest.fingerprints, theirs):
            return
        if any(found.manifest.sha256 == theirs.manifest.sha256 for found in self.store.whole()):
            return
        if lease.has_passed_on or _recency(theirs.manifest) > _recency(ours.manifest):
            assert self.remote and lease.former
            raise WriterError(
                f"{lease.former.folder} has continued this run in {self.remote.name} with other settings "
                f"than {self.run_dir} has. Give {self.run_dir} another checkpoint.remote."
            )

    def _lose(self, error: WriterError) -> None:
        self.lost = error
        self.on_loss("another writer on its remote")

    def install(self) -> Checkpoint | None:
        """Make the restored checkpoint the folder's newest, with the logs that were downloaded beside it."""
        if not (resumed := self._resumed):
            return None
        staging, folder = self.run_dir / _STAGING, self.store.folder / resumed.folder.name
        for passed_over in self.store.folders():
            if passed_over.name > folder.name:
                self.store.set_aside(passed_over)
        if resumed.folder != folder:
            for name in LOGS:
                ours, theirs = self.run_dir / name, staging / name
                has_more_events = name == "events.jsonl" and ours.exists()
                if theirs.exists() and not (has_more_events and _starts_with(ours, theirs)):
                    atomic.sync(theirs)
                    theirs.replace(ours)
            self.store.set_aside(folder)
            self.store.folder.mkdir(exist_ok=True)
            shutil.move(resumed.folder, folder)
            atomic.sync(self.store.folder)
        shutil.rmtree(staging, ignore_errors=True)
        if _is_behind(resumed, last_upload(self.run_dir)):  # That upload has proved to be damaged.
            (self.run_dir / _UPLOADED).unlink()
        return Checkpoint(folder, resumed.manifest)

    def refresh(self, can_do_without: bool) -> None:
        """Read `on_remote` again. An outage is waited out only if the caller cannot do without the remote."""
        if remote := self.remote:
            retried(
                partial(self._list_remote, remote, {}), remote.name, seconds=_seconds_to_retry(can_do_without)
            )

    def _list_remote(self, remote: Remote, known: dict[int, Manifest]) -> list[int]:
        """Refresh `on_remote`, and return all steps that have a folder on the remote."""
        found = remote.manifests(steps := remote.steps(), known, self._damaged.__setitem__)
        self.on_remote = {step: manifest for step, manifest in found.items() if step not in self._damaged}
        return steps

    def fetch(self, manifest: Manifest) -> Checkpoint:
        """Download a checkpoint into the run folder. If it is damaged, forget it and raise DamagedError."""
        self.store.set_aside(folder := self.store.folder / folder_name(manifest.step))
        return self._download(manifest, folder)

    def _download(self, manifest: Manifest, folder: Path) -> Checkpoint:
        assert self.remote
        log.info("Downloading %s", self.remote.place(manifest.step))
        try:
            checkpoint = retried(partial(self.remote.download, manifest, folder), self.remote.name)
        except DamagedError as fault:
            self._damaged[manifest.step] = str(fault)
            self.on_remote = {step: other for step, other in self.on_remote.items() if step != manifest.step}
            raise
        self._verified.add(manifest.step)
        return checkpoint

    def manifests(self) -> list[Manifest]:
        """Return the manifests of the local and the remote checkpoints, in step order."""
        with self._lock:
            every = self.on_remote | {found.manifest.step: found.manifest for found in self.store.whole()}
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

    def finish(self, minutes: float, give_up: threading.Event) -> IsotronError | None:
        """Wait for the uploads, unless they fail for `minutes`. Return why one is unfinished, or None."""

        def unfinished(kind: type[IsotronError], fate: str) -> IsotronError:
            saved = f"The last checkpoint is saved in {self.run_dir}"
            return kind(f"{saved}, but its upload {fate}. The same command tries again.")

        if self._thread and not self.lost and not self._in_sync.wait(1):
            log.info("Waiting for the upload")
        asked, patience = time.monotonic(), 60 * minutes
        while self._thread and not self.lost and not self._in_sync.wait(0.05):
            if give_up.is_set():
                return unfinished(UnavailableError, "was ended by a second signal")
            if (failure := self._failure) and time.monotonic() - max(asked, self._failing_since) > patience:
                kind = UnavailableError if failure.kind is UnavailableError else IsotronError
                return unfinished(kind, f"keeps failing ({failure.reason})")
        if self.lost:
            raise IsotronError(f"{self.lost} This run has stopped, and is saved only in {self.run_dir}.")
        return None

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        if self._lease:
            self._lease.release()
        shutil.rmtree(self.run_dir / _STAGING, ignore_errors=True)

    def _keep_in_sync(self) -> None:
        remote = self.remote
        assert remote
        upload = partial(self._upload_next, remote)
        while not (self._closed.is_set() or self.lost):
            # What a retry is not expected to mend, such as a denial, is still tried again now and then.
            self._wake.wait(outside.LONGEST_PAUSE if self._failure else None)
            self._wake.clear()
            try:
                while retried(
                    upload, remote.name, seconds=math.inf, on_failure=self._failed, sleep=self._pause
                ):
                    self._recovered()
                self._recovered()
            except WriterError as error:
                self._lose(error)
            except Exception as error:  # No failure may end this thread unseen.
                self._failed(Failure(IsotronError, in_words(error).rstrip(".")))
            with self._lock:
                if not (self._failure or self._wake.is_set()):
                    self._in_sync.set()

    def _failed(self, failure: Failure) -> None:
        assert self.remote
        if not (self._failure or self._closed.is_set()):
            self._failing_since = time.monotonic()
            notice(f"An upload to {self.remote.name} failed ({failure.reason}). It is tried again.")
        self._failure, self._sending = failure, None

    def _recovered(self) -> None:
        assert self.remote
        if self._failure and not self._closed.is_set():
            notice(f"Uploads to {self.remote.name} work again.")
        self._failure = None

    def _pause(self, seconds: float) -> None:
        """Wait before a retry. A new checkpoint cuts that short, except for what the store has asked for."""
        asked = self._failure.retry_after if self._failure else 0
        self._closed.wait(asked)
        self._wake.wait(seconds - asked)
        self._wake.clear()

    def _upload_next(self, remote: Remote) -> bool:
        """Upload the newest checkpoint that the remote lacks, and prune. Return whether there was one."""
        if self._closed.is_set() or self.lost:
            return False
        assert self._lease
        steps = self._list_remote(remote, self.on_remote)
        self._refuse_another_run(remote)
        if not self._is_inspected:  # The run began during an outage.
            self._inspect_lease()
        for step in list(self._damaged):
            if step in self._hold_lease().kept:
                self._repair(remote, step)
            else:
                remote.unmark(step)  # A later start would take its manifest for a finished upload.
                del self._damaged[step]
        with self._lock:
            local = {found.manifest.step: found for found in self.store.whole()}
            ours = {step: found.manifest for step, found in local.items()}
            wanted = self._retained(self.on_remote | ours) & ours.keys() - self._lease.kept
            due = self._sending = max((s for s in wanted if self.on_remote.get(s) != ours[s]), default=None)
        if due is not None and due not in self._hold_lease().kept:
            remote.upload(local[due], self.run_dir, self.on_remote.get(due), self._lease.check)
            self.on_remote = self.on_remote | {due: ours[due]}
            log.debug("Uploaded %s", remote.place(due))
        for step in (ours.keys() & self._lease.kept) - self._withheld:
            if step not in self.on_remote or self.on_remote[step].sha256 != ours[step].sha256:
                self._withheld.add(step)
                notice(f"Step {step:,} is not uploaded, since {remote.place(step)} is another folder's.")
        kept = self._retained(self.on_remote)
        for step in set(steps) - kept - self._lease.kept:
            if (
                step in self.on_remote or step < max(kept, default=0)
            ) and step not in self._hold_lease().kept:
                self.on_remote = {
                    other: manifest for other, manifest in self.on_remote.items() if other != step
                }
                remote.remove(step)
        if self.config.remove_after_upload and self.store.folders():
            self._hold_lease()  # The lease tells the next writer that these weights lie only on the remote.
        with self._lock:
            self._sending = None
            if not self._closed.is_set():  # The folder's lock may be another process's by now.
                self._prune()
                if self.config.remove_after_upload and (newest := self._newest_on_remote()):
                    self._remove_uploaded(remote, newest)
        return due is not None

    def _repair(self, remote: Remote, step: int) -> None:
        """Send a damaged checkpoint that is kept for another folder again, if ours has the same bytes."""
        with suppress(DamagedError):
            with self._lock:
                ours = Checkpoint.read(self.store.folder / folder_name(step), verify=False)
                self._sending = step
            if (theirs := remote.manifest(step)) and theirs.sha256 == ours.manifest.sha256:
                remote.send_files(ours)
                del self._damaged[step]
                self._verified.add(step)
                self.on_remote = self.on_remote | {step: theirs}

    def _remove_uploaded(self, remote: Remote, newest: Manifest) -> None:
        """Remove the local checkpoints that the remote has, and those that it would drop at once."""
        assert self._lease
        local = self.store.whole()
        unverified = self._lease.kept - self._verified  # A kept step has its manifest even if it is damaged.
        last = {"remote": remote.name, "at": _recency(newest)[:2], "run_id": newest.run_id}
        atomic.write_text(self.run_dir / _UPLOADED, json.dumps(last))
        for found in local:
            manifest, step = found.manifest, found.manifest.step
            uploaded = self.on_remote.get(step) == manifest and manifest.assessed and step not in unverified
            if uploaded or step not in self._retained(self.on_remote | {step: manifest}):
                atomic.remove_folder(found.folder)


def _seconds_to_retry(can_do_without: bool) -> float | None:
    return min(retry_seconds(), _SECONDS_WITH_A_LOCAL_COPY) if can_do_without else None


def _recency(manifest: Manifest) -> tuple[int, int, bool]:
    return manifest.rollbacks, manifest.step, manifest.assessed


def _is_behind(checkpoint: Checkpoint | None, last: dict[str, Any] | None) -> bool:
    """Return whether the folder's last upload is newer than this checkpoint, or than none at all."""
    return bool(last and (not checkpoint or list(_recency(checkpoint.manifest)[:2]) < last["at"]))


def _is_same_run(config: Config, fingerprints: dict[str, Any], other: Checkpoint) -> bool:
    """Return whether a checkpoint is from a run of this length, with these settings and this data."""
    changes = changed_settings(config, other.config) | changed_settings(other.config, config)
    keys = fingerprints.keys() & config.flat().keys()  # The other entries may differ for the same data.
    return not changes and all(fingerprints[key] == other.manifest.fingerprints.get(key) for key in keys)


def _starts_with(path: Path, other: Path) -> bool:
    return path.read_bytes().startswith(other.read_bytes())
