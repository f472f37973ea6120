"""Turns `train.minutes` into a model size and a step count, by timing real steps on the run's own layout."""

import gc
import time
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

from isotron.config import ResolvedConfig
from isotron.config.cost import flops_per_token
from isotron.config.resolved import portable, resolved
from isotron.config.unused import past_the_end
from isotron.errors import collected_notices, log, notice
from isotron.eval.evaluator import Evaluator, Sampler
from isotron.parallel.groups import ProcessGroups
from isotron.training.compiling import with_transforms
from isotron.training.cuda_graph import WARM_UP_STEPS
from isotron.training.prepare import PreparedRun
from isotron.training.reference import prepare_reference
from isotron.training.startup import RunSetup
from isotron.training.state import TrainState, build_state
from isotron.training.step import step_inputs, train_step
from isotron.training.system import with_system

_MOST_TRIALS = 5
_TRIAL_SHARE, _SHORTEST_TRIAL, _LONGEST_TRIAL = 0.02, 0.3, 15.0  # A share of the run; seconds; seconds.
_MOST_TRIAL_STEPS = 1024
_SCORING_COST = 1 / 3  # Validation's cost, relative to training on the same tokens.


@dataclass(frozen=True)
class _Pace:
    """The timings of one trial, in seconds."""

    step: float
    """This is one step's time, with its share of the periodic validation and sampling."""
    ending: float
    """This is the time of the final validation."""

    def steps_in(self, seconds: float) -> int:
        return max(1, int((seconds - self.ending) / self.step))


def paced(setup: RunSetup, minutes: float, groups: ProcessGroups, on_node: int, started: float) -> RunSetup:
    """Return the run sized to take `minutes`. The trial steps are discarded.

    All ranks must call it, and they decide by the main rank's clock.
    """
    prepared = setup.prepared
    log.info("Timing some steps, to fit the run into %g minutes", minutes)

    def seconds_left() -> float:
        # However long the data took to prepare, the steps get half of the time.
        return groups.all_gather(max(30 * minutes, 60 * minutes - (time.time() - started)))[0]

    def on_this_machine(trial: PreparedRun) -> ResolvedConfig:
        ours = with_system(trial.config, groups.device, groups.layout, on_node, trial.teacher_arch)
        return resolved(groups.all_gather(ours.written)[0])

    # FLOP/s grow with the model and the batch, so each trial's measurement sizes the next trial.
    tried: dict[tuple[object, ...], tuple[float, _Pace]] = {}
    with collected_notices():
        flops = _flops(prepared, prepared.config.train.steps)
        while True:
            prepared = prepared.sized_for(flops)
            if (sizes := _sizes(prepared)) in tried or len(tried) >= _MOST_TRIALS:
                break
            uncompiled = resolved(on_this_machine(prepared).written.updated({"system.compile": False}))
            pace = _timed(prepared, uncompiled, groups, minutes)
            tried[sizes] = flops, pace
            flops = _flops(prepared, pace.steps_in(seconds_left()))
        flops, pace = tried.get(sizes) or [*tried.values()][-1]
        prepared = prepared.sized_for(flops, pace.steps_in(seconds_left()))
        if (config := on_this_machine(prepared)).system.compile:
            pace = _timed(prepared, config, groups, minutes)
    seconds = seconds_left()
    prepared = prepared.sized_for(flops, pace.steps_in(seconds))
    compiled = (
        {"system.compile": config.system.compile} if prepared.config.written.system.compile == "auto" else {}
    )
    config = on_this_machine(replace(prepared, config=portable(prepared.config.written.updated(compiled))))
    needed = (config.train.steps - prepared.cursor.step) * pace.step + pace.ending
    if not seconds / 2 < needed < seconds * 1.25:
        notice(
            f"train.minutes: the nearest that the other keys allow takes about {needed / 60:,.1f} minutes."
        )
    elif (total := time.time() - started + needed) > 66 * minutes:
        notice(
            "train.minutes: starting has taken over half of the time, "
            f"so the whole takes about {total / 60:,.1f} minutes."
        )
    if not prepared.corpus.config.train.steps:
        for sentence in past_the_end(prepared.corpus.config, config.train.steps):
            notice(sentence)
    evaluator = Evaluator(prepared.config, prepared.corpus, prepared.loader, prepared.context, sampling=True)
    return replace(setup, prepared=prepared, config=config, evaluator=evaluator)


def _sizes(prepared: PreparedRun) -> tuple[object, ...]:
    return prepared.config.model, prepared.loader.batch_size, prepared.loader.length


def _flops(prepared: PreparedRun, steps: int) -> float:
    config, length = prepared.config, prepared.loader.length
    return steps * config.batch_size * length * flops_per_token(config.model, length, config.lora)


def _timed(prepared: PreparedRun, config: ResolvedConfig, groups: ProcessGroups, minutes: float) -> _Pace:
    gc.collect()  # Free the last trial's model.
    state, loader = build_state(prepared, config, groups), prepared.loader
    step = _step_seconds(state, prepared, with_transforms(state, config), minutes)
    ending = (
        step * _SCORING_COST * sum(len(loader.starts(held)) for held in loader.validation) / loader.batch_size
    )
    step += ending / config.eval.every if config.eval.every else 0
    if sampler := Sampler(config, prepared.corpus, loader):
        began = time.perf_counter()
        sampler(state.model, 0, state.groups.alone)
        step += (time.perf_counter() - began) / config.sample.every
    return groups.all_gather(_Pace(step, ending))[0]


def _step_seconds(state: TrainState, prepared: PreparedRun, config: ResolvedConfig, minutes: float) -> float:
    span = min(_LONGEST_TRIAL, max(_SHORTEST_TRIAL, _TRIAL_SHARE * 60 * minutes))
    with closing(
        step_inputs(prepared.loader, state, state.step + 1 + WARM_UP_STEPS + _MOST_TRIAL_STEPS)
    ) as coming:

        def seconds_for(steps: int) -> float:
            began = time.perf_counter()
            prepare_reference(state, prepared, config, state.step + steps)
            statuses = [train_step(state, step_input, config).status for step_input in islice(coming, steps)]
            statuses[-1].tolist()  # It waits for the device.
            return time.perf_counter() - began

        seconds_for(WARM_UP_STEPS + 1 if state.graph else 1)  # These allocate buffers and record the graph.
        steps, seconds = 1, seconds_for(1)
        while steps < _MOST_TRIAL_STEPS and state.groups.all(seconds < span * 0.7):
            steps, seconds = 2 * steps, seconds + seconds_for(steps)
    return seconds / steps
