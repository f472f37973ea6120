"""A whole run: launch its ranks, agree on the config and the data, train, and report how it ended."""

import os
import shlex
import sys
import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from isotron import plugins
from isotron.config import Config, ResolvedConfig, load_config
from isotron.config.layout import ParallelDims
from isotron.config.loading import check_parts, used_parts, with_run_dir
from isotron.config.run_file import RUN_CONFIG
from isotron.config.stages import at_step
from isotron.errors import InputError, log, notice
from isotron.eval.evaluator import Evaluator
from isotron.parallel.groups import joined, watched
from isotron.parallel.launch import launch
from isotron.parallel.world import World, find_world, watch_torchrun
from isotron.process import is_orphaned
from isotron.report.console import RunConsole, at_level, say, say_table
from isotron.report.logger import MetricsLogger
from isotron.report.metrics import Events
from isotron.report.results import write_results
from isotron.training.benchmark import run_benchmark
from isotron.training.checkpointing import CheckpointManager
from isotron.training.compiling import ready_for
from isotron.training.loop import run_steps
from isotron.training.pacing import paced
from isotron.training.prepare import PreparedRun
from isotron.training.reference import prepare_reference
from isotron.training.resuming import with_stored_config
from isotron.training.startup import RunSetup, agree, begin
from isotron.training.state import TrainState, build_state
from isotron.training.stopping import Stop, stop_file
from isotron.training.summary import (
    data_rows,
    epochs,
    overfitting_warnings,
    repeat_warnings,
    tell_learning_rate,
    training_rows,
)
from isotron.training.system import configured, device_and_layout, explaining_memory, machine
from isotron.training.trainer import Trainer

_EAGER = {"compile": False}
_SECONDS_FOR_A_LAST_SAVE = 60
_MINUTES_TO_RETRY_WHEN_STOPPED = 0.5


@dataclass(frozen=True)
class Result:
    """How a run ended, as `train` returns it."""

    run_dir: Path
    step: int
    finished: bool
    """This is false if the run was stopped. The same config then resumes it."""
    val_loss: float | None
    stopped_by: str | None = None
    """This says in words what stopped the run: a signal, the stop file or the time limit."""


def train(config: Config | str | os.PathLike[str], started: float | None = None) -> Result:
    """Train, or resume the run in `run.dir` or `checkpoint.remote`.

    If the layout needs several processes and no launcher has started them, this starts them.
    `system.time_limit` counts from `started`.
    """
    return train_until(config if isinstance(config, Config) else load_config(config), started, None)


def train_until(config: Config, started: float | None, pause_after: int | None) -> Result:
    """Do what `train` does, but save and stop after the step `pause_after`."""
    world = find_world()
    watch_torchrun()
    started = started or time.time()
    check_parts(config := with_stored_config(config))
    device, layout = device_and_layout(config, world)
    if layout.size > 1 and not world:
        request = {
            "config": config.model_dump(mode="json", exclude_unset=True),
            "log_level": log.getEffectiveLevel(),
            "started": started,
            "pause_after": pause_after,
            "plugins": plugins.for_other_processes(used_parts(config)),
        }
        answer = launch([sys.executable, "-P", "-m", "isotron.training.rank"], layout.size, request)
        if answer is None:
            return Result(Path(with_run_dir(config).run.dir), 0, False, None, "a signal, before it had begun")
        return Result(**answer | {"run_dir": Path(answer["run_dir"])})
    world = world or World()
    with ExitStack() as stack:
        stack.enter_context(
            at_level(config.log.level if world.is_main else config.log.other_ranks, world.rank)
        )
        events = stack.enter_context(Events())
        return _train(config, world, device, layout, started, pause_after, stack, events)


def _train(
    given: Config,
    world: World,
    device: torch.device,
    layout: ParallelDims,
    started: float,
    pause_after: int | None,
    stack: ExitStack,
    events: Events,
) -> Result:
    """Run this rank's part of the run. `stack` holds what must outlast the steps, such as the lock."""
    has_generated_name = "%date" in given.run.dir or "%jobid" in given.run.dir
    given = given.updated({"run.dir": world.share(with_run_dir(given).run.dir)})
    folder, stop = Path(given.run.dir), Stop(given, started, pause_after)
    if world.share(os.path.lexists(stop_file(given))):
        return Result(folder, 0, False, None, f"the file {stop_file(given)}, before it had begun")
    setup = agree(given, world, device, layout, stack)
    prepared, config = setup.prepared, setup.config
    if prepared.checkpoint and prepared.is_finished:
        manifest = prepared.checkpoint.manifest
        with world.together():
            if world.is_main:
                setup = begin(setup, config.written, given)
        say(
            f"{folder} is already finished, at step {manifest.step:,}. "
            "A larger train.steps trains it further."
        )
        with world.together():
            return _ended(setup, config, Result(folder, manifest.step, True, manifest.val_loss), stop)
    with ExitStack() as running:
        running.enter_context(configured(config.system))
        running.enter_context(explaining_memory(config))
        groups = running.enter_context(joined(world, layout, device, config.system.timeout_minutes))
        if prepared.awaits_timing and config.train.minutes:
            setup = paced(setup, config.train.minutes, groups, world.local_size, started)
            prepared, config = setup.prepared, setup.config
        state, evaluator = build_state(prepared, config, groups), setup.evaluator
        assert evaluator
        # The model is set up for the next step, unless the current one has yet to be evaluated.
        is_evaluated = prepared.checkpoint and prepared.checkpoint.manifest.assessed and not config.eval.only
        step = state.step + bool(is_evaluated)
        if config.eval.only:
            config = ready_for(step, state, replace(config, system=config.system.model_copy(update=_EAGER)))
            evaluator = evaluator.at(step)
            return Result(folder, state.step, True, _only_evaluate(state, prepared, config, evaluator))
        config = ready_for(step, state, config)
        if not config.log.benchmark_csv:
            groups.all(True)  # Every rank has read the checkpoint, which may now be moved or removed.
            with world.together():
                if world.is_main:
                    prepared = (setup := begin(setup, config.written, given)).prepared
                    events.open(folder, lambda: state.step)
        _announce(setup, at_step(config, 1), state, has_generated_name, events)
        if config.log.benchmark_csv:
            run_benchmark(state, prepared, config, world)
            return Result(folder, prepared.cursor.step, True, None)
        stack.enter_context(stop.on_signals(groups.is_main))  # It outlasts the steps, for the uploads.
        metrics_logger = running.enter_context(
            MetricsLogger(
                config,
                prepared.checkpoint.manifest if prepared.checkpoint else None,
                setup.run_id,
                groups.is_main,
            )
        )
        checkpoint_manager = CheckpointManager(state, prepared, config, setup.remote_sync, setup.run_id)
        running.callback(checkpoint_manager.close, _SECONDS_FOR_A_LAST_SAVE)
        watchdog = (
            nullcontext(lambda: None)
            if groups.alone
            else watched(groups.rank, config.system.timeout_minutes, folder)
        )
        trainer = Trainer(
            state,
            prepared,
            config,
            evaluator.at(step),
            metrics_logger,
            checkpoint_manager,
            stop,
            running.enter_context(watchdog),
            step,
        )
        groups.pulse = trainer.pulse
        if setup.remote_sync:
            setup.remote_sync.on_loss = stop.request
            setup.remote_sync.changed(prune=False)
        finished = run_steps(trainer)
        reason = None if finished else next(filter(None, groups.all_gather(stop.reason)), None)
        (has_no_store,) = groups.any(is_orphaned.is_set())  # The ranks' store ends with torchrun.
    events.add("finished" if finished else "stopped", **{"reason": reason} if reason else {})
    # The others wait for the main rank's uploads, since a launcher may end all ranks once one has exited.
    with nullcontext() if has_no_store else world.together():
        return _ended(setup, config, Result(folder, state.step, finished, trainer.val_loss, reason), stop)


def _only_evaluate(
    state: TrainState, prepared: PreparedRun, config: ResolvedConfig, evaluator: Evaluator
) -> float | None:
    """Print the metrics and return the validation loss. The run's logs and checkpoints do not change."""
    model, groups, loader = state.model, state.groups, prepared.loader
    prepare_reference(state, prepared, config, state.step)
    held_out = partial(evaluator.held_out, model, state.objective, groups, config.system.micro_batch_size)
    lines = [("eval", held_out())] if loader.validation else []
    lines += [("test", held_out(test=True))] if loader.test else []
    lines += (
        evaluator.tasks(model, groups, Path(config.run.dir, "answers", "only.jsonl"))
        if evaluator.has_tasks
        else []
    )
    if not lines:
        raise InputError("eval.only: there is no validation data, no test and no task to measure.")
    with RunConsole(config.train.steps) as console:
        for kind, figures in lines:
            console.write({"kind": kind, "step": state.step, **figures})
    return lines[0][1].get("val_loss")


def _ended(setup: RunSetup, config: ResolvedConfig, result: Result, stop: Stop) -> Result:
    """Write the results and finish the uploads, on the main rank.

    Starting a finished run again does this too, in case a kill has cut it short.
    """
    if not (remote_sync := setup.remote_sync):
        return result
    if result.finished:
        write_results(config, epochs(setup.prepared), only_if_missing=setup.prepared.is_finished)
    remote_sync.changed(prune=False)
    # A run that is told to stop has little time, and must exit before it is killed.
    patience = config.checkpoint.upload_retry_minutes
    if failure := remote_sync.finish(
        patience if result.finished else min(patience, _MINUTES_TO_RETRY_WHEN_STOPPED), stop.repeated
    ):
        if result.finished:
            raise failure
        notice(str(failure))
    return result


def resume_command(folder: Path) -> str:
    return f"isotron train {shlex.quote(str(folder / RUN_CONFIG))}"


def _announce(
    setup: RunSetup, config: ResolvedConfig, state: TrainState, has_generated_name: bool, events: Events
) -> None:
    """Print the run's summary and warnings, and record its start as an event."""
    prepared = setup.prepared
    folder = Path(config.run.dir)
    now = machine(state.device, state.groups.layout)
    if state.groups.is_main:
        say_table(
            [
                ("run", f"{folder}, seed {config.run.seed}"),
                *data_rows(prepared),
                *training_rows(config, state.groups),
            ]
        )
    events.add("resumed" if prepared.checkpoint else "started", hardware=now)
    for sentence in repeat_warnings(prepared) + overfitting_warnings(prepared):
        notice(sentence)
    if has_generated_name:
        say(f"To resume this run: {resume_command(folder)}")
    if prepared.checkpoint:
        say(f"Resuming after step {state.step:,}.")
    tell_learning_rate(prepared, config, state.step)
    if not prepared.checkpoint:
        return
    if (before := prepared.checkpoint.manifest.hardware) != now:
        notice(f"The run moves from {before} to {now}. That changes its results only by rounding.")
    if (precision := prepared.checkpoint.config.system.precision) != config.system.precision:
        notice(f"The run's matmuls were in {precision}, and are now in {config.system.precision}.")
