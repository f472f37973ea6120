"""Gets a run's ranks ready, in two phases.

In `agree`, the main rank locks the folder and prepares the run, and the others check that they get the same.
In `begin`, the main rank makes the first changes to the folder and the remote.
"""

import uuid
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from isotron import atomic
from isotron.checkpoint import Checkpoint
from isotron.checkpoint.store import RUN_ID
from isotron.checkpoint.sync import RemoteSync
from isotron.config import Config, ResolvedConfig
from isotron.config.layout import ParallelDims, check_layout
from isotron.config.loading import user_path
from isotron.config.resolved import resolved
from isotron.config.run_file import RUN_CONFIG, is_run_folder, run_file_text
from isotron.config.validation import validate
from isotron.data.fingerprints import changed_fingerprints
from isotron.data.sources.remembered import shared_listings
from isotron.errors import InputError, collected_notices
from isotron.eval.evaluator import Evaluator
from isotron.interop.reading import check_weights
from isotron.parallel.world import World
from isotron.report.benchmark import check_csv
from isotron.report.trackers import check_trackers
from isotron.training.folder import check_folder, check_shared, claimed, marked
from isotron.training.prepare import PreparedRun, prepare_from
from isotron.training.resuming import check_settings
from isotron.training.system import choose_kernels, machine, note_unused_kernels, with_system
from isotron.training.trials import check_plugins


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
    """This is the path of the checkpoint to resume from, inside the run folder."""
    parent_step: int | None
    run_id: str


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
    prepared, checkpoint = setup.prepared, setup.prepared.checkpoint
    return _Broadcast(
        config=setup.config.written.model_dump(mode="json"),
        fingerprints=prepared.fingerprints,
        mark=mark,
        checkpoint="/".join(checkpoint.folder.parts[-2:]) if checkpoint else None,
        parent_step=prepared.parent.manifest.step if prepared.parent else None,
        run_id=setup.run_id,
    )


def _as_other_rank(given: Config, told: _Broadcast, hardware: str, rank: int) -> RunSetup:
    folder = Path(given.run.dir)
    listings = check_shared(folder, told.mark) if told.mark else {}
    resumed = None
    if told.checkpoint:
        resumed = Checkpoint.read(folder / told.checkpoint, verify=False)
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
    remote_sync, hardware = RemoteSync(folder, given.checkpoint), machine(device, layout)
    writes = not (given.eval.only or given.log.benchmark_csv)
    stack.enter_context(claimed(folder, writes))
    stack.callback(remote_sync.close)
    checkpoint = remote_sync.restore(partial(check_settings, given), writes)
    prepared, run_id = prepare_from(given, checkpoint, hardware, check_weights), _run_id(folder, checkpoint)
    if prepared.checkpoint and prepared.is_finished:
        stored = prepared.checkpoint.config.model_copy(update={"checkpoint": given.checkpoint})
        return RunSetup(
            prepared, resolved(stored.updated({"run.dir": str(folder)})), None, run_id, remote_sync
        )
    check_layout(layout, prepared.config.written)
    with collected_notices():  # `with_system` makes this choice again, and tells of it.
        precision = choose_kernels(prepared.config.written.system, device).precision
    check_plugins(prepared.config, device, precision, layout)
    with collected_notices() if prepared.awaits_timing else nullcontext():  # `pacing` makes both again.
        config = with_system(prepared.config, device, layout, on_node, prepared.teacher_arch)
        evaluator = _evaluator(prepared)
    note_unused_kernels(given.system, prepared.config.written.system, device)
    return RunSetup(prepared, config, evaluator, run_id, remote_sync)


def _evaluator(prepared: PreparedRun) -> Evaluator | None:
    if prepared.is_finished:
        return None
    return Evaluator(prepared.config, prepared.corpus, prepared.loader, prepared.context, sampling=True)


def begin(setup: RunSetup, config: Config, given: Config) -> RunSetup:
    """Make a run's first changes, on the main rank, once nothing is left that could refuse it.

    Returns the setup with its checkpoint in its final place.
    """
    prepared, remote_sync, folder = setup.prepared, setup.remote_sync, Path(config.run.dir)
    assert remote_sync
    remote_sync.claim(config, prepared.fingerprints, at_once=not prepared.is_finished)
    # The config comes first, since it marks the folder as a run's.
    if not (prepared.is_finished and is_run_folder(folder)):
        atomic.write_text(folder / RUN_CONFIG, run_file_text(config, given))
    if prepared.corpus.tokenizer and not (prepared.is_finished and (folder / "tokenizer").exists()):
        prepared.corpus.tokenizer.save(folder / "tokenizer")
    if setup.run_id != _stored_id(folder):
        atomic.write_text(folder / RUN_ID, setup.run_id)
    return replace(setup, prepared=replace(prepared, checkpoint=remote_sync.install()))


def _run_id(folder: Path, checkpoint: Checkpoint | None) -> str:
    """Return the run's id, which is the same at every start, even before the first checkpoint."""
    return (checkpoint and checkpoint.manifest.run_id) or _stored_id(folder) or uuid.uuid4().hex[:12]


def _stored_id(folder: Path) -> str | None:
    path = folder / RUN_ID
    return path.read_text("ascii", "ignore").strip() if path.exists() else None
