"""A run's checkpoints behind an fsspec URL. The manifest is uploaded last, and marks one as complete."""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec

from isotron import atomic
from isotron.checkpoint.manifest import MANIFEST, Checkpoint, DamagedError, Manifest, check_files, folder_name
from isotron.errors import InputError, without_secrets

RECORDS = ("config.yaml", "metrics.jsonl", "events.jsonl")
"""These files of the run folder are uploaded with each checkpoint, as they are at that moment."""


def is_url(name: str) -> bool:
    return "://" in name


class Remote:
    """A remote store of checkpoints. Its methods raise whatever the file system's library raises."""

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
        return f"{self.root}/checkpoints/{folder_name(step)}/{name}".rstrip("/")

    def steps(self) -> list[int]:
        """Return the steps that have a folder on the remote, complete or not."""
        self._system.invalidate_cache()
        try:
            names = self._system.ls(f"{self.root}/checkpoints", detail=False)
        except FileNotFoundError:
            return []
        return sorted(int(found[1]) for name in names if (found := re.search(r"/step_(\d{9,})/?$", name)))

    def manifest(self, step: int) -> Manifest | None:
        """Return a step's manifest, or None if its upload has not finished."""
        text = self.read(step, MANIFEST)
        return None if text is None else Manifest.parse(text, self.place(step))

    def read(self, step: int, name: str) -> bytes | None:
        try:
            return self._system.cat_file(self._path(step, name))
        except FileNotFoundError:
            return None

    def check_not_foreign(self) -> None:
        """Refuse a remote that holds nanotron's checkpoints."""
        if self._system.exists(f"{self.root}/latest.txt"):
            raise InputError(
                f"{self.name} holds nanotron's checkpoints, which are read only from a local folder, "
                "and without their optimizer's state. Download one, name it as checkpoint.branch_from "
                "with checkpoint.load_optimizer=false, and give the run another remote."
            )

    def is_at(self, folder: Path) -> bool:
        return "file" in self._system.protocol and Path(self.root).resolve() == folder.resolve()

    def check_writable(self) -> None:
        if self._has_folders:
            self._system.makedirs(self.root, exist_ok=True)
        self._system.pipe_file(probe := f"{self.root}/.isotron-probe", b"")
        self._system.rm_file(probe)

    @property
    def _has_folders(self) -> bool:
        """Return whether folders exist here. On an object store, `makedirs` might create a bucket."""
        return not self._system.async_impl

    def upload(self, checkpoint: Checkpoint, records: Path, there: Manifest | None) -> None:
        """Upload a checkpoint, with the `RECORDS` files from the folder `records`.

        `there` is this step's manifest on the remote. If its checksums match, the files are not resent.
        """
        manifest, system, step = checkpoint.manifest, self._system, checkpoint.manifest.step
        files = {} if there and there.sha256 and there.sha256 == manifest.sha256 else manifest.files
        if files:
            with suppress(FileNotFoundError):
                system.rm_file(self._path(step, MANIFEST))
        if self._has_folders:
            for parent in {self._path(step, name).rpartition("/")[0] for name in files}:
                system.makedirs(parent, exist_ok=True)

        def send(name: str) -> None:
            system.put_file(str(checkpoint.folder / name), path := self._path(step, name))
            system.invalidate_cache(path)
            if (size := system.size(path)) != files[name]:
                raise OSError(f"{name} arrived with {size:,} bytes of {files[name]:,}")

        self._each(send, files)
        texts = {name: (records / name).read_bytes() for name in RECORDS if (records / name).is_file()}
        for name, text in (texts | {MANIFEST: manifest.sealed().encode()}).items():
            path = self._path(step, name)
            if self._has_folders:  # Only an object store writes a file atomically.
                system.pipe_file(path + atomic.PARTIAL, text)
                system.mv(path + atomic.PARTIAL, path)
            else:
                system.pipe_file(path, text)
        if self.manifest(step) != manifest:
            raise OSError(f"{MANIFEST} did not arrive whole")

    def download(self, manifest: Manifest, folder: Path) -> Checkpoint:
        step = manifest.step

        def fetch(name: str) -> None:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                self._system.get_file(self._path(step, name), str(scratch / name))
            except FileNotFoundError:
                raise DamagedError(f"{self.place(step)} is damaged: {name} is missing.") from None

        with atomic.new_folder(folder) as scratch:
            self._each(fetch, manifest.files)
            check_files(scratch, manifest, True, self.place(step))
            (scratch / MANIFEST).write_text(manifest.sealed(), "utf-8")
        return Checkpoint(folder, manifest)

    def remove(self, step: int) -> None:
        """Delete a checkpoint, manifest first, so that a partial delete never looks like a checkpoint."""
        with suppress(FileNotFoundError):
            self._system.rm_file(self._path(step, MANIFEST))
        self._system.invalidate_cache()
        with suppress(FileNotFoundError):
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
