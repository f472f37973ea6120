"""The main rank claims the run folder and plans the run, and the others check that they agree."""

import re
import shutil
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from isotron.checkpoint import Checkpoint, Store
from isotron.checkpoint.mirror import Mirror, newest_config
from isotron.checkpoint.remote import Remote, is_url
from isotron.config import Config, either, settled
from isotron.config.layout import ParallelDims, check_layout
from isotron.config.loading import RUN_CONFIG, from_run_config, is_run_folder, user_path, with_run_dir
from isotron.config.resume import ChangedRunError, names_only_places
from isotron.config.validation import validate
from isotron.errors import InputError, collected_notices
from isotron.eval.evaluator import Evaluator
from isotron.interop.reading import check_weights
from isotron.parallel.world import World
from isotron.report.benchmark import check_csv
from isotron.report.trackers import check_trackers
from isotron.training.arithmetic import note_idle_kernels
from isotron.training.branch import like_the_parent
from isotron.training.folder import check_folder, check_shared, claimed, marked, run_id
from isotron.training.plan import Plan, plan_from
from isotron.training.system import machine, with_system


@dataclass(frozen=True)
class Agreed:
    plan: Plan
    config: Config
    """With `system` resolved, unless the run is finished."""
    evaluator: Evaluator | None
    run_id: str
    mirror: Mirror | None = None
    """Only the main rank has one."""


@dataclass(frozen=True)
class _Told:
    """What the main rank tells the other ranks, as JSON."""

    config: dict[str, Any]
    fingerprints: dict[str, Any]
    mark: str | None
    """A file in the run folder, by which they see that they share it."""
    checkpoint: str | None
    """The name of the one to resume from."""
    parent_step: int | None
    run_id: str


def with_stored_config(config: Config) -> Config:
    """A remote or a parent alone names a run. Its config is then the base for what else is given.

    So does a remote with the data's new place, which must not bring the default retention with it.
    """
    url, parent = config.checkpoint.remote, config.checkpoint.branch_from
    if not config.data.timeline():
        if parent:
            return _with_branch_config(config, parent)
        return _with_remote_config(config, Remote(url)) if url else config
    if url and not parent and names_only_places(config):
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
    return _with_own_config(config) or like_the_parent(config)


def _with_own_config(config: Config) -> Config | None:
    """A run with a checkpoint in its folder needs neither its parent nor a remote that works."""
    own = user_path(config.run.dir) / RUN_CONFIG
    if is_run_folder(own.parent) and Store(own.parent).folders():
        return from_run_config(own.read_text("utf-8"), str(own), config)
    return None


def agree(
    given: Config, world: World, device: torch.device, layout: ParallelDims, stack: ExitStack
) -> Agreed:
    """The main rank prepares the data first. No process group exists yet, so no wait can time out."""
    hardware = world.share(machine(device, layout))
    message = None
    with ExitStack() as marks:
        with world.together():
            if world.is_main:
                agreed = _as_leader(given, device, layout, world.local_size, stack)
                mark = marks.enter_context(marked(Path(given.run.dir))) if world.size > 1 else None
                message = asdict(_to_tell(agreed, mark))
        told = _Told(**world.share(message))
        with world.together():
            if not world.is_main:
                agreed = _as_follower(given, told, hardware, world.rank)
    return agreed


def _to_tell(agreed: Agreed, mark: str | None) -> _Told:
    plan = agreed.plan
    return _Told(
        config=agreed.config.model_dump(mode="json"),
        fingerprints=plan.fingerprints,
        mark=mark,
        checkpoint=plan.checkpoint.folder.name if plan.checkpoint else None,
        parent_step=plan.parent.manifest.step if plan.parent else None,
        run_id=agreed.run_id,
    )


def _as_follower(given: Config, told: _Told, hardware: str, rank: int) -> Agreed:
    folder = Path(given.run.dir)
    check_shared(folder, settled(told.mark))
    resumed = None
    if told.checkpoint:
        resumed = Checkpoint.read(Store(folder).folder / told.checkpoint, verify=False)
    plan = plan_from(given, resumed, hardware)
    if plan.fingerprints != told.fingerprints:
        raise InputError(f"data: rank {rank} has other data or another tokenizer than rank 0.")
    if (plan.parent and plan.parent.manifest.step) != told.parent_step:
        raise InputError("checkpoint.branch_from: that run has moved on. Name one of its checkpoints.")
    return Agreed(plan, validate(told.config), _assessment(plan), told.run_id)


def _as_leader(
    given: Config, device: torch.device, layout: ParallelDims, on_node: int, stack: ExitStack
) -> Agreed:
    check_folder(folder := Path(given.run.dir))
    check_trackers(given.log)
    if given.log.benchmark_csv:
        check_csv(user_path(given.log.benchmark_csv))
    mirror = Mirror(folder, given.checkpoint)
    stack.callback(mirror.close)
    # A new folder is made only once the input has proved good, or there may be a run to download.
    existed = folder.exists()
    claims_first = existed or bool(mirror.remote)
    if claims_first:
        stack.enter_context(claimed(folder))
    try:
        plan = plan_from(given, mirror.restore(), machine(device, layout), check_weights)
    except InputError as error:
        made_here = claims_first and not existed
        if made_here and (isinstance(error, ChangedRunError) or not mirror.store.folders()):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    if plan.is_finished:
        return Agreed(plan, plan.config, None, "", mirror)
    check_layout(layout, plan.config)
    with collected_notices() if plan.awaits_timing else nullcontext():  # Both are then made again.
        config = with_system(plan.config, device, layout, on_node)
        evaluator = _assessment(plan)
    note_idle_kernels(given.system, plan.config.system, device)
    if not claims_first:
        stack.enter_context(claimed(folder))
        if mirror.store.folders():
            raise InputError(f"run.dir: another process has trained in {folder} meanwhile. Start again.")
    for passed_over in mirror.store.folders():
        if plan.checkpoint and passed_over.name > plan.checkpoint.folder.name:
            mirror.store.set_aside(passed_over)
    return Agreed(plan, config, evaluator, run_id(folder, plan.checkpoint), mirror)


def _assessment(plan: Plan) -> Evaluator | None:
    if plan.is_finished:
        return None
    return Evaluator(plan.config, plan.corpus, plan.loader, plan.context, sampling=True)
