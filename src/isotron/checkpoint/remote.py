"""A run's checkpoints behind an fsspec URL. The manifest is uploaded last, and marks one as complete."""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec

from isotron import atomic
from isotron.checkpoint.manifest import (
    MANIFEST,
    Checkpoint,
    DamagedError,
    Manifest,
    check_files,
    current,
    folder_name,
)
from isotron.config.run_file import RUN_CONFIG
from isotron.errors import AbsentError, InputError, without_secrets
from isotron.outside import diagnose

LOGS = ("metrics.jsonl", "events.jsonl")
RECORDS = (RUN_CONFIG, *LOGS)
"""These files of the run folder are uploaded with each checkpoint, as they are at that moment."""


def is_url(name: str) -> bool:
    return "://" in name


class Remote:
    """A remote store of checkpoints. Call its methods through `outside.retried`, which explains errors."""

    def __init__(self, url: str, concurrency: int = 4) -> None:
        self.name = without_secrets(url).rstrip("/")
        self._concurrency = concurrency
        try:
            self._system, root = fsspec.core.url_to_fs(url)
        except (ImportError, ValueError, OSError) as error:
            hint = " Run: pip install 'isotron[s3]'" if url.startswith("s3") else ""
            raise InputError(f"{self.name} cannot be opened: {str(error).rstrip('.')}.{hint}") from None
        self.root = root.rstrip("/")

    def place(self, step: int) -> str:
        """Return the URL of a step's checkpoint, without secrets, for use in messages."""
        return f"{self.name}/checkpoints/{folder_name(step)}"

    def _path(self, step: int, name: str = "") -> str:
        return f"{self.root}/{_relative(step, name)}"

    def names(self, folder: str) -> list[str]:
        """Return the names in one of the remote's folders, which need not exist."""
        self._system.invalidate_cache()
        with _unless_absent():
            paths = self._system.ls(f"{self.root}/{folder}", detail=False)
            return [path.rstrip("/").rpartition("/")[2] for path in paths]
        return []

    def read_file(self, name: str) -> bytes | None:
        with _unless_absent():
            return self._system.cat_file(f"{self.root}/{name}")
        return None

    def write_file(self, name: str, content: bytes) -> None:
        """Write a small file atomically, which only an object store does by itself."""
        path = f"{self.root}/{name}"
        if self._has_folders:
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
            with atomic.naming(Path(path)):
                self._system.pipe_file(path + atomic.PARTIAL, content)
            self._system.mv(path + atomic.PARTIAL, path)
        else:
            self._system.pipe_file(path, content)

    def remove_file(self, name: str) -> None:
        with _unless_absent():
            self._system.rm_file(f"{self.root}/{name}")

    def steps(self) -> list[int]:
        """Return the steps that have a folder on the remote, complete or not."""
        found = (re.fullmatch(r"step_(\d{9,})", name) for name in self.names("checkpoints"))
        return sorted(int(match[1]) for match in found if match)

    def read(self, step: int, name: str) -> bytes | None:
        return self.read_file(_relative(step, name))

    def manifest(self, step: int) -> Manifest | None:
        """Return a step's manifest, or None if its upload has not finished."""
        with suppress(DamagedError):  # The transfer may have damaged it, so it is read once more.
            return self._manifest_once(step)
        return self._manifest_once(step)

    def _manifest_once(self, step: int) -> Manifest | None:
        text = self.read(step, MANIFEST)
        return None if text is None else Manifest.parse(text, self.place(step))

    def manifests(
        self, steps: list[int], known: dict[int, Manifest], on_damage: Callable[[int, str], object]
    ) -> dict[int, Manifest]:
        """Return the manifests of the steps that are complete and not undone. `known` ones are not reread."""
        found: list[Manifest] = []
        for step in steps:
            try:
                found += filter(None, [known.get(step) or self.manifest(step)])
            except DamagedError as fault:
                on_damage(step, str(fault))
        return {manifest.step: manifest for manifest in current(found)}

    def newest_config(self) -> tuple[int, str] | None:
        """Return the newest step, and the text of the `config.yaml` that was uploaded with it."""
        for step in reversed(self.manifests(self.steps(), {}, lambda step, fault: None)):
            if text := self.read(step, RUN_CONFIG):
                return step, text.decode(errors="replace")
        return None

    def check_not_foreign(self) -> None:
        """Refuse a remote that holds nanotron's checkpoints."""
        if self.read_file("latest.txt") is not None:
            raise InputError(
                f"{self.name} holds nanotron's checkpoints, which are read only from a local folder, "
                "and without their optimizer's state. Download one, name it as checkpoint.branch_from "
                "with checkpoint.load_optimizer=false, and give the run another remote."
            )

    def is_at(self, folder: Path) -> bool:
        return "file" in self._system.protocol and Path(self.root).resolve() == folder.resolve()

    @property
    def _has_folders(self) -> bool:
        """Return whether folders exist here. On an object store, `makedirs` might create a bucket."""
        return not self._system.async_impl

    def upload(
        self, checkpoint: Checkpoint, records: Path, there: Manifest | None, check: Callable[[], None]
    ) -> None:
        """Upload a checkpoint, with the `RECORDS` files from the folder `records`.

        `there` is this step's manifest on the remote. If its checksums match, the files are not resent.
        `check` may raise to keep the checkpoint from being marked as complete.
        """
        manifest, step = checkpoint.manifest, checkpoint.manifest.step
        if not (there and there.sha256 and there.sha256 == manifest.sha256):
            self.unmark(step)
            self.send_files(checkpoint)
        texts = {name: (records / name).read_bytes() for name in RECORDS if (records / name).is_file()}
        check()
        for name, text in (texts | {MANIFEST: manifest.sealed().encode()}).items():
            self.write_file(_relative(step, name), text)
        if self.manifest(step) != manifest:
            raise OSError(f"{MANIFEST} did not arrive whole")

    def send_files(self, checkpoint: Checkpoint) -> None:
        """Upload the files that a checkpoint's manifest lists, and check their sizes."""
        files, system, step = checkpoint.manifest.files, self._system, checkpoint.manifest.step
        if self._has_folders:
            for parent in {self._path(step, name).rpartition("/")[0] for name in files}:
                system.makedirs(parent, exist_ok=True)

        def send(name: str) -> None:
            system.put_file(str(checkpoint.folder / name), path := self._path(step, name))
            system.invalidate_cache(path)
            if (size := system.size(path)) != files[name]:
                raise OSError(f"{name} arrived with {size:,} bytes of {files[name]:,}")

        self._each(send, files)

    def download(self, manifest: Manifest, folder: Path) -> Checkpoint:
        """Download and verify a checkpoint. It is damaged only if a second transfer is bad too."""
        with suppress(DamagedError):
            return self._download_once(manifest, folder)
        return self._download_once(manifest, folder)

    def _download_once(self, manifest: Manifest, folder: Path) -> Checkpoint:
        step = manifest.step

        def fetch(name: str) -> None:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            with _unless_absent():
                return self._system.get_file(self._path(step, name), str(scratch / name))
            raise DamagedError(f"{self.place(step)} is damaged: {name} is missing.")

        with atomic.new_folder(folder) as scratch:
            self._each(fetch, manifest.files)
            check_files(scratch, manifest, True, self.place(step))
            (scratch / MANIFEST).write_text(manifest.sealed(), "utf-8")
        return Checkpoint(folder, manifest)

    def unmark(self, step: int) -> None:
        """Delete a checkpoint's manifest, so that it no longer counts as complete."""
        self.remove_file(_relative(step, MANIFEST))

    def remove(self, step: int) -> None:
        """Delete a checkpoint, manifest first, so that a partial delete never looks like a checkpoint."""
        self.unmark(step)
        self._system.invalidate_cache()
        with _unless_absent():
            self._system.rm(self._path(step), recursive=True)

    def _each(self, action: Callable[[str], Any], names: Iterable[str]) -> None:
        """Run `action` on each name concurrently, and raise the first failure.

        It uses daemon threads: Python joins a pool's threads at exit, so a stalled transfer would hang it.
        """
        waiting = deque(names)
        failures: list[Exception] = []

        def work() -> None:
            while not failures:
                try:
                    name = waiting.popleft()
                except IndexError:
                    return
                try:
                    action(name)
                except Exception as error:
                    failures.append(error)

        threads = [threading.Thread(target=work, daemon=True) for _ in range(self._concurrency)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if failures:
            raise failures[0]


def _relative(step: int, name: str) -> str:
    return f"checkpoints/{folder_name(step)}/{name}".rstrip("/")


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Suppress the answer that a file does not exist. fsspec raises the same type for some outages."""
    try:
        yield
    except FileNotFoundError as error:
        if not (failure := diagnose(error)) or failure.kind is not AbsentError:
            raise
