"""Saves checkpoints. Training waits only while tensors are copied, and a thread on each rank writes them."""

import json
import threading
import time
import uuid
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from isotron import atomic, hardware
from isotron.checkpoint import Manifest, Store
from isotron.checkpoint.manifest import checksum, folder_name
from isotron.checkpoint.sync import RemoteSync
from isotron.checkpoint.tensors import write_tensors
from isotron.config import ResolvedConfig
from isotron.errors import IsotronError, log, notice
from isotron.shards import Shard
from isotron.training.prepare import PreparedRun
from isotron.training.stability import Diverged
from isotron.training.state import TrainState, own_shards
from isotron.training.system import machine

_SLOW_DISK = 1e8  # Bytes a second.
_MOST_RANKS_A_NODE, _USABLE_SHARE = 8, 0.7
_ShardsByFolder = dict[str, dict[str, Shard]]
"""These are this rank's shards, by the checkpoint's subfolder and then by name."""


class CheckpointManager:
    """Saves a run's checkpoints, in the background where memory allows.

    All ranks must make the same calls. Their threads synchronise through files, and so need no process group.
    """

    def __init__(
        self,
        state: TrainState,
        prepared: PreparedRun,
        config: ResolvedConfig,
        remote_sync: RemoteSync | None,
        run_id: str,
    ) -> None:
        self.state, self.prepared, self.config, self.run_id = state, prepared, config, run_id
        self.remote_sync = remote_sync
        """Only the main rank has one, and it has one even if the run has no remote."""
        self.store, self.groups = Store(Path(config.run.dir)), state.groups
        self.step = prepared.checkpoint.manifest.step if prepared.checkpoint else -1
        """This is the last step that was saved, or -1."""
        self.saved_at = time.monotonic()
        self.seconds = _size(own_shards(state)) / _SLOW_DISK
        """A save takes this long. It is an estimate at first, and then the last save's duration."""
        self.mark_good(state.step - 1 - int(state.optimizer.state["skipped_in_a_row"]))
        self.fault: str | None = None
        self._room: bool | None = None
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._copies = dict[tuple[str, str], torch.Tensor]()

    def save(
        self,
        val_loss: float | None = None,
        only_as_best: bool = False,
        assessed: bool = True,
        transient: bool = False,
    ) -> None:
        """Save the current step. If it is saved already, only update its manifest."""
        state = self.state
        self.wait()
        if state.step == self.step:
            self.amend(val_loss=val_loss, assessed=assessed)
            return
        if not self.groups.all(_are_finite(state.parallel_model.changing)):
            raise Diverged(
                f"The weights are not finite at step {state.step:,}, and are not saved.", state.cursor
            )
        manifest = self._manifest(val_loss, only_as_best, assessed, transient)
        main_tag = self.groups.all_gather(uuid.uuid4().hex[:8])[0]
        scratch = self.store.folder / f".{folder_name(state.step)}.{main_tag}{atomic.PARTIAL}"
        self.step, self.saved_at = state.step, time.monotonic()
        parts = own_shards(state)
        first_or_last = state.step in (self.prepared.cursor.step, self.config.train.steps)
        background = self.config.checkpoint.background and not first_or_last and self._has_room(parts)
        arguments = manifest, scratch, self._copied(parts) if background else parts
        self._thread = threading.Thread(target=self._write, args=arguments, name="isotron-save", daemon=True)
        self._thread.start()
        if not background:
            self.wait()

    def _manifest(
        self, val_loss: float | None, only_as_best: bool, assessed: bool, transient: bool
    ) -> Manifest:
        state, settings = self.state, self.config.checkpoint
        if self.step < 0 and state.step == self.prepared.cursor.step:
            permanent = settings.initial
        else:
            permanent = bool(settings.permanent_every and state.step % settings.permanent_every == 0)
        return Manifest(
            step=state.step,
            tokens_seen=state.tokens_seen,
            config=self.config.written.model_dump(mode="json"),
            hardware=machine(state.device, self.groups.layout),
            cursor=asdict(state.cursor),
            fingerprints=self.prepared.fingerprints,
            val_loss=val_loss,
            only_as_best=only_as_best,
            run_id=self.run_id,
            permanent=permanent,
            doubtful=bool(state.optimizer.state["skipped_in_a_row"]),
            transient=transient,
            assessed=assessed,
            detours=state.detours,
        )

    def mark_good(self, step: int) -> None:
        """Record that a good step has followed this one, so its checkpoint is a safe rollback target."""
        if self.remote_sync:
            self.remote_sync.last_good_step = step

    def amend(self, **changes: Any) -> None:
        """Update the last checkpoint's manifest, and leave its tensors as they are."""
        if self.remote_sync:
            with self.remote_sync.changing():
                self.store.amend(self.step, changes)

    def wait(self) -> None:
        """Wait for the save in progress. If it failed on any rank, raise on all of them."""
        if not (thread := self._thread):
            return
        # The main rank's thread waits for the others' files, so their failures must be known first.
        if not self.groups.is_main:
            thread.join()
        self._raise_any_fault()
        thread.join()
        self._raise_any_fault()
        self._thread = None

    def _raise_any_fault(self) -> None:
        if fault := next(filter(None, self.groups.all_gather(self.fault)), None):
            self.close()
            raise IsotronError(fault)

    def close(self, seconds: float = 0) -> None:
        """End the writer thread without a collective, since other ranks may be gone after a failure.

        The main rank waits at most `seconds` for the other ranks' files.
        """
        if self._thread:
            self._thread.join(seconds)
            self._cancelled.set()
            self._thread.join()

    def _has_room(self, parts: _ShardsByFolder) -> bool:
        """Return whether host memory can hold every rank's copy beside a step's needs. It is checked once."""
        if self._room is None:
            needed = _size(parts)
            total = needed * min(self.groups.layout.size, _MOST_RANKS_A_NODE)
            self._room = self.groups.all(total < _USABLE_SHARE * hardware.free_host_memory())
            if not self._room:
                notice(
                    f"There is no memory for a copy of {needed / 2**30:,.1f} GiB, "
                    "so saves make training wait."
                )
        return self._room

    def _copied(self, parts: _ShardsByFolder) -> _ShardsByFolder:
        """Copy the shards into host buffers that every save reuses."""
        copied: _ShardsByFolder = {part: {} for part in parts}
        pins = hardware.backend(self.groups.device).pins_memory
        for part, shards in parts.items():
            for name, shard in shards.items():
                kept = self._copies.get((part, name))  # A plugin's optimizer may reshape its state.
                if kept is None or (kept.shape, kept.dtype) != (shard.tensor.shape, shard.tensor.dtype):
                    self._copies[part, name] = torch.empty_like(shard.tensor, device="cpu", pin_memory=pins)
                copy = self._copies[part, name].copy_(shard.tensor, non_blocking=pins)
                copied[part][name] = replace(shard, tensor=copy)
        hardware.synchronize(self.groups.device)
        return copied

    def _write(self, manifest: Manifest, scratch: Path, parts: _ShardsByFolder) -> None:
        def write_ours(folder: Path) -> dict[str, str]:
            folder.mkdir(parents=True, exist_ok=True)
            written = [
                write_tensors(folder / part, shards, self.groups.rank) for part, shards in parts.items()
            ]
            return {path.relative_to(folder).as_posix(): checksum(path) for path in chain(*written)}

        def write_all(folder: Path) -> dict[str, str]:
            if tokenizer := self.prepared.corpus.tokenizer:
                tokenizer.save(folder / "tokenizer")
            return write_ours(folder) | self._others(folder)

        try:
            if self.remote_sync:
                folder = self.store.save(manifest, write_all, scratch)
                log.debug("Saved %s in %.1f s", folder, time.monotonic() - self.saved_at)
                self.remote_sync.changed()
            else:
                atomic.write_text(scratch / f"{self.groups.rank}.done", json.dumps(write_ours(scratch)))
        except Exception as error:  # No failure may end this thread unseen.
            explained = error if isinstance(error, IsotronError) else self.store.failure(manifest.step, error)
            self.fault = str(explained)
        self.seconds = time.monotonic() - self.saved_at

    def _others(self, scratch: Path) -> dict[str, str]:
        """Wait until the other ranks have written their files, and return those files' checksums."""
        while len(marks := list(scratch.glob("*.done"))) < self.groups.layout.size - 1:
            if self._cancelled.wait(0.01):
                raise OSError("another rank did not finish")
        sums = {name: value for mark in marks for name, value in json.loads(mark.read_bytes()).items()}
        for mark in marks:
            mark.unlink()
        return sums


def _size(parts: _ShardsByFolder) -> int:
    return sum(shard.tensor.nbytes for shards in parts.values() for shard in shards.values())


def _are_finite(shards: dict[str, Shard]) -> bool:
    ends = [end for shard in shards.values() if shard.tensor.numel() for end in shard.tensor.aminmax()]
    return not ends or bool(torch.stack(ends).isfinite().all())
