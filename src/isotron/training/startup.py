"""Starts a run: the main rank claims the folder and prepares the run, and the others check it."""

import json
import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from isotron import atomic
from isotron.charsets import decode
from isotron.checkpoint import Checkpoint, Store
from isotron.checkpoint.remote import Remote, is_url
from isotron.checkpoint.sync import RemoteSync, newest_config
from isotron.config import Config, ResolvedConfig, either
from isotron.config.layout import ParallelDims, check_layout
from isotron.config.loading import from_run_config, user_path, with_run_dir
from isotron.config.resolved import resolved
from isotron.config.resume import ChangedRunError, sets_only_paths
from isotron.config.run_file import RUN_CONFIG, is_run_folder, run_file_text
from isotron.config.validation import validate
from isotron.data import Tokenizer
from isotron.data.fingerprints import changed_fingerprints
from isotron.data.sources.remembered import shared_listings
from isotron.errors import InputError, collected_notices
from isotron.eval.evaluator import Evaluator
from isotron.interop.reading import check_weights
from isotron.parallel.world import World
from isotron.report.benchmark import check_csv
from isotron.report.metrics import METRICS
from isotron.report.trackers import check_trackers
from isotron.training.prepare import PreparedRun, prepare_from
from isotron.training.start import like_the_parent
from isotron.training.system import choose_kernels, machine, note_unused_kernels, with_system
from isotron.training.trials import check_plugins

_OUR_NAMES = (RUN_CONFIG, METRICS, "tokenizer", "checkpoints")
_SECONDS_TO_DIE = 1  # A run that has just been killed may hold the lock for so long.
_SECONDS_TO_SHOW = 60  # A network's file system may remember for so long that a folder was missing.


@dataclass(frozen=True)
class RunSetup:
    """The prepared run and its resolved config, once all ranks have agreed on them."""

    prepared: PreparedRun
    config: ResolvedConfig
    """For a finished run, this is the stored config."""
    evaluator: Evaluator | None
    """This is None for a finished run."""
    run_id: str
    remote_sync: RemoteSync | None = None
    """Only the main rank has one."""


@dataclass(frozen=True)
class _Broadcast:
    """What the main rank tells the other ranks, as JSON."""

    config: dict[str, Any]
    fingerprints: dict[str, Any]
    mark: str | None
    """This names a marker file in the run folder, by which the ranks check that they share the folder."""
    checkpoint: str | None
    """This names the checkpoint to resume from."""
    parent_step: int | None
    run_id: str


def with_stored_config(config: Config) -> Config:
    """Apply the config on top of a stored run's, if it names only a remote or a parent and no data.

    The same holds for a remote with the data's new paths, which must not reset the retention to its default.
    """
    url, parent = config.checkpoint.remote, config.checkpoint.branch_from
    if not config.data.timeline():
        if parent:
            return _with_branch_config(config, parent)
        return _with_remote_config(config, Remote(url)) if url else config
    if url and not parent and sets_only_paths(config):
        return _with_own_config(with_run_dir(config)) or _with_remote_config(config, Remote(url))
    return config


def _with_remote_config(config: Config, remote: Remote) -> Config:
    if not (newest := newest_config(remote)):
        if config.data.timeline():  # It is a new run.
            return config
        raise InputError(f"data.train is not set, and {remote.name} holds no run to resume.")
    step, text = newest
    return from_run_config(text, f"{remote.place(step)}/{RUN_CONFIG}", config)


def _with_branch_config(config: Config, parent: str) -> Config:
    run = re.sub(r"/checkpoints/step_\d+$", "", parent.rstrip("/"))
    usual_folder = f"runs/{Path(run).name}-branch" if is_url(run) else f"{run}-branch"
    config = config.updated({"run.dir": either(config.run.dir, usual_folder)})
    return _with_own_config(config) or like_the_parent(config, parent)


def _with_own_config(config: Config) -> Config | None:
    """Apply the config on top of the run folder's own, if that folder has a checkpoint.

    Such a run needs neither its parent nor a working remote.
    """
    own = user_path(config.run.dir) / RUN_CONFIG
    if is_run_folder(own.parent) and Store(own.parent).folders():
        return from_run_config(decode(own.read_bytes(), own), str(own), config)
    return None


def agree(
    given: Config, world: World, device: torch.device, layout: ParallelDims, stack: ExitStack
) -> RunSetup:
    """Prepare the run on the main rank first, and then on the others, which check that they match it.

    No process group exists yet, so no collective can time out while the data is prepared.
    """
    hardware = world.share(machine(device, layout))
    message = None
    with ExitStack() as marks:
        with world.together():
            if world.is_main:
                listings: dict[str, Any] = {}
                with shared_listings(listings):
                    setup = _as_main_rank(given, device, layout, world.local_size, stack)
                mark = marks.enter_context(marked(Path(given.run.dir), listings)) if world.size > 1 else None
                message = asdict(_to_broadcast(setup, mark))
        told = _Broadcast(**world.share(message))
        with world.together():
            if not world.is_main:
                setup = _as_other_rank(given, told, hardware, world.rank)
    return setup


def _to_broadcast(setup: RunSetup, mark: str | None) -> _Broadcast:
    prepared = setup.prepared
    return _Broadcast(
        config=setup.config.written.model_dump(mode="json"),
        fingerprints=prepared.fingerprints,
        mark=mark,
        checkpoint=prepared.checkpoint.folder.name if prepared.checkpoint else None,
        parent_step=prepared.parent.manifest.step if prepared.parent else None,
        run_id=setup.run_id,
    )


def _as_other_rank(given: Config, told: _Broadcast, hardware: str, rank: int) -> RunSetup:
    folder = Path(given.run.dir)
    listings = check_shared(folder, told.mark) if told.mark else {}
    resumed = None
    if told.checkpoint:
        resumed = Checkpoint.read(Store(folder).folder / told.checkpoint, verify=False)
    with shared_listings(listings):
        prepared = prepare_from(given, resumed, hardware)
    if changed_fingerprints(prepared.fingerprints, told.fingerprints):
        raise InputError(f"data: rank {rank} has other data or another tokenizer than rank 0.")
    if (prepared.parent and prepared.parent.manifest.step) != told.parent_step:
        raise InputError("checkpoint.branch_from: that run has moved on. Name one of its checkpoints.")
    return RunSetup(prepared, resolved(validate(told.config)), _evaluator(prepared), told.run_id)


def _as_main_rank(
    given: Config, device: torch.device, layout: ParallelDims, on_node: int, stack: ExitStack
) -> RunSetup:
    check_folder(folder := Path(given.run.dir))
    check_trackers(given.log)
    if given.log.benchmark_csv:
        check_csv(user_path(given.log.benchmark_csv))
    remote_sync = RemoteSync(folder, given.checkpoint)
    stack.callback(remote_sync.close)
    # A new folder is made only once the input has proved good, or if there may be a run to download.
    existed = folder.exists()
    claims_first = existed or bool(remote_sync.remote)
    if claims_first:
        stack.enter_context(claimed(folder))
    try:
        prepared = prepare_from(given, remote_sync.restore(), machine(device, layout), check_weights)
    except InputError as error:
        made_here = claims_first and not existed
        if made_here and (isinstance(error, ChangedRunError) or not remote_sync.store.folders()):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    if prepared.checkpoint and prepared.is_finished:
        stored = prepared.checkpoint.config.model_copy(update={"checkpoint": given.checkpoint})
        return RunSetup(prepared, resolved(stored.updated({"run.dir": str(folder)})), None, "", remote_sync)
    check_layout(layout, prepared.config.written)
    with collected_notices():  # `with_system` makes this choice again, and tells of it.
        precision = choose_kernels(prepared.config.written.system, device).precision
    check_plugins(prepared.config, device, precision, layout)
    with collected_notices() if prepared.awaits_timing else nullcontext():  # Both are then made again.
        config = with_system(prepared.config, device, layout, on_node)
        evaluator = _evaluator(prepared)
    note_unused_kernels(given.system, prepared.config.written.system, device)
    if not claims_first:
        stack.enter_context(claimed(folder))
        if remote_sync.store.folders():
            raise InputError(f"run.dir: another process has trained in {folder} meanwhile. Start again.")
    for passed_over in remote_sync.store.folders():
        if prepared.checkpoint and passed_over.name > prepared.checkpoint.folder.name:
            remote_sync.store.set_aside(passed_over)
    return RunSetup(prepared, config, evaluator, run_id(folder, prepared.checkpoint), remote_sync)


def _evaluator(prepared: PreparedRun) -> Evaluator | None:
    if prepared.is_finished:
        return None
    return Evaluator(prepared.config, prepared.corpus, prepared.loader, prepared.context, sampling=True)


def check_folder(folder: Path) -> None:
    """Refuse a run folder that cannot be written, or in which other files would be overwritten."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(
            f"run.dir: {folder} cannot be made, since {nearest} is not a folder that can be written."
        )
    if not is_run_folder(folder) and not Store(folder).folders():
        for name in _OUR_NAMES:
            if (folder / name).exists():
                raise InputError(
                    f"run.dir: {folder} holds a {name} that is not a run's, and would be written over. "
                    "Choose another folder."
                )


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock the run folder. The operating system holds the lock, so a killed run never blocks its restart."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_SECONDS_TO_DIE)
    except Timeout:
        raise InputError(f"run.dir: another process is training in {folder}.") from None
    except OSError as error:
        raise InputError(f"run.dir: {folder} cannot be written: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def marked(folder: Path, listings: dict[str, Any]) -> Iterator[str]:
    """Create a marker file that other nodes can look for, with the remote data's listings. Yield its name."""
    for left in folder.glob(".shared-*"):  # A killed run may have left some.
        left.unlink()
    mark = folder / f".shared-{uuid.uuid4().hex}"
    atomic.write_text(mark, json.dumps(listings))
    try:
        yield mark.name
    finally:
        mark.unlink()


def check_shared(folder: Path, mark: str) -> dict[str, Any]:
    """Return the listings in the main rank's marker file, and raise if this node never sees that."""
    deadline = time.monotonic() + _SECONDS_TO_SHOW
    while not (folder / mark).exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"run.dir: {folder.absolute()} on {socket.gethostname()} is not the folder that rank 0 has. "
                "All nodes must share it, as on a network file system."
            )
        time.sleep(0.2)
    return json.loads((folder / mark).read_bytes())


def write_run_files(config: Config, given: Config, tokenizer: Tokenizer | None) -> None:
    """Write the run's config and tokenizer to its folder."""
    folder = Path(config.run.dir)
    atomic.write_text(folder / RUN_CONFIG, run_file_text(config, given))
    if tokenizer:
        tokenizer.save(folder / "tokenizer")


def run_id(folder: Path, checkpoint: Checkpoint | None) -> str:
    """Return the run's id, which is the same at every start, even before the first checkpoint."""
    path = folder / ".id"
    known = path.read_text("ascii", "ignore").strip() if path.exists() else None
    identity = (checkpoint and checkpoint.manifest.run_id) or known or uuid.uuid4().hex[:12]
    if identity != known:
        atomic.write_text(path, identity)
    return identity
