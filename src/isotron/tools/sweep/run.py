"""A whole sweep: validate every point, train those that are left, and write and print the results."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from isotron import hardware, plugins
from isotron.checkpoint import Store
from isotron.config import Config, load_config
from isotron.config.grid import Grids, grid_points
from isotron.config.loading import used_parts, with_overrides, with_run_dir
from isotron.config.syntax import Overrides, as_arguments
from isotron.errors import InputError, collected_notices, counted, notice, some, suggestion
from isotron.parallel.world import find_world
from isotron.report import scaling_law
from isotron.report.console import say, say_columns
from isotron.report.experiment import Experiment, results
from isotron.report.history import read_sweep
from isotron.report.scaling_law import ScalingLaw
from isotron.report.sweep_folder import REPORT, RESULTS, Value, read_record, write_record, write_table
from isotron.tools.sweep import sharing
from isotron.tools.sweep.metric import check_metric
from isotron.tools.sweep.points import (
    ConfigLoader,
    Point,
    check_out,
    check_point,
    check_same_data,
    keep_earlier_defaults,
    load_points,
    naming_point,
    register_points,
)
from isotron.tools.sweep.pool import Allocation, Pool
from isotron.tools.sweep.worker import AttemptResult, attempt

_LOCK, _RUNNING = ".results.lock", ".running.lock"
_ENDED = ("finished", "diverged")
_Notes = dict[str, list[str]]
"""These are the labels of the points that have caused each note."""


@dataclass(frozen=True)
class Sweep:
    """A sweep's results, as `sweep` returns them."""

    folder: Path
    rows: list[dict[str, Value]]
    """These are the rows of `results.csv`."""
    best: dict[str, Value] | None
    """These are the swept values of the best point, without its seed."""
    finished: bool
    """This is true if every point that was asked for has finished or diverged."""
    failed: list[str]
    """These are the names of the runs that have failed for another reason than divergence."""
    law: ScalingLaw | None = None


@dataclass(frozen=True)
class Options:
    """The options of `isotron sweep`."""

    out: str | os.PathLike[str]
    jobs: int | None = None
    index: int | None = None
    metric: str | None = None
    advise: float | None = None
    dry_run: bool = False


def sweep(
    config: Config | str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    *,
    grid: Grids,
    out: str | os.PathLike[str],
    jobs: int | None = None,
    index: int | None = None,
    metric: str | None = None,
    advise: float | None = None,
) -> Sweep:
    """Train a run for each point of the grids, under `out`. The same call continues the sweep."""
    fixed = as_arguments(overrides)
    loader = partial(with_overrides, config) if isinstance(config, Config) else partial(load_config, config)
    return run_sweep(
        lambda more: loader(fixed + more), fixed, grid, Options(out, jobs, index, metric, advise)
    )


def run_sweep(load: ConfigLoader, fixed: list[str], grids: Grids, options: Options) -> Sweep:
    """Run a sweep. `fixed` are the overrides that `load` applies to every point."""
    started, grid, notes = time.time(), grid_points(grids), _Notes()
    _check_options(options, fixed, grid)
    folder = Path(with_run_dir(Config().updated({"run.dir": os.fspath(options.out)})).run.dir)
    check_out(folder)
    with collected_notices():  # Each point repeats them.
        base = load([])
    points = load_points(load, grid, notes)
    record = register_points(read_record(folder), base, points, folder)
    if options.metric:
        check_metric(options.metric, record, folder)
    asked = points if options.index is None else [points[options.index]]
    check_same_data(record, asked, folder)
    as_given = [replace(point) for point in points]
    keep_earlier_defaults(record, asked, folder)
    sources = _plugin_sources(points) if options.index is None else None
    allocation = _validate_points(asked, options, notes) if options.index is None else None
    if allocation:
        _say_notes(notes, len(points))
    if options.dry_run:
        say_columns(
            [["index", "run", ""], *([str(i), one.name, _state(one)] for i, one in enumerate(points))]
        )
        return Sweep(folder, [], None, True, [])
    with _only_one_sweep(folder) if allocation else nullcontext():
        with _locked(folder):  # The tasks of a Slurm array do this at the same time.
            write_record(folder, register_points(read_record(folder), base, as_given, folder))
        table = _ResultsTable(folder)
        left = [point for point in asked if not table.has_ended(point) and (point.resolved or not allocation)]
        if allocation:
            allocation = allocation if sources is not None else replace(allocation, jobs=1)
            _train(left, len(points), allocation, sources, started, table, notes, options.metric)
        elif left:
            table.outcomes[left[0].name] = outcome = attempt(left[0].config, started)
            if outcome.kind != "finished":
                say(f"{left[0].label}: {_ending(outcome)}", stream=sys.stderr)
        return _results(table, asked, options)


class _ResultsTable:
    """Reads the sweep's runs from their folders, and writes `results.csv` from them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.outcomes = folder, dict[str, AttemptResult]()
        self.runs = {run.name: run for run in read_sweep(folder)}

    def has_ended(self, point: Point) -> bool:
        """Say whether a point has diverged, or has finished and then had its checkpoints removed."""
        run = self.runs[point.name]
        is_cleared = not (Store(point.folder).folders() or point.config.checkpoint.remote)
        return run.status == "diverged" or (run.last_event["kind"] == "finished" and is_cleared)

    def write(self, names: list[str] | None = None) -> None:
        """Read these runs again, or all, and write the file, with the failures that no run could record."""
        with _locked(self.folder):
            for run in read_sweep(self.folder, names):
                outcome = self.outcomes.get(run.name)
                if outcome and outcome.kind == "failed" != run.last_event["kind"]:
                    failure = {"kind": "failed", "step": run.step, "reason": outcome.reason}
                    run = replace(run, events=[*run.events, failure])
                self.runs[run.name] = run
            write_table(self.folder, results(list(self.runs.values())))


@contextmanager
def _only_one_sweep(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / _RUNNING).acquire(timeout=1)
    except Timeout:
        raise InputError(
            f"--out: another sweep is running in {folder}. Its {RESULTS} is up to date."
        ) from None
    with held:
        yield


def _check_options(options: Options, fixed: list[str], grid: list[dict[str, Any]]) -> None:
    keys = [override.partition("=")[0] for override in fixed]
    if "run.dir" in keys:
        raise InputError("run.dir is not set in a sweep. Each point gets a folder under --out.")
    if both := next((key for key in grid[0] if key in keys), None):
        raise InputError(f"{both} has both an override and a grid. Keep one.")
    if options.jobs is not None and options.jobs < 1:
        raise InputError(f"--jobs: found {options.jobs}, but it must be 1 or more.")
    if options.advise is not None and not 0 < options.advise < float("inf"):
        raise InputError(f"--advise: found {options.advise}, but it must be a number of FLOPs above 0.")
    if options.advise and scaling_law.BUDGET not in grid[0]:
        raise InputError(f"--advise needs a scaling law, and so grids of {scaling_law.BUDGET} and of a size.")
    if options.index is not None and not 0 <= options.index < len(grid):
        raise InputError(f"--index: found {options.index}, but the points are 0 to {len(grid) - 1}.")
    if options.index is not None and (options.jobs or options.dry_run):
        raise InputError("--index runs one point, so it takes neither --jobs nor --dry-run.")
    if options.index is None and find_world():
        raise InputError("A sweep starts its own processes. Under a launcher, run one point with --index.")


def _plugin_sources(points: list[Point]) -> list[str] | None:
    """Return the plugins that workers must load, or None if only this process has some of the parts."""
    try:
        return plugins.for_other_processes([part for point in points for part in used_parts(point.config)])
    except InputError:
        notice("Your program has registered a part itself, so the points run in its process, one at a time.")
        return None


def _validate_points(points: list[Point], options: Options, notes: _Notes) -> Allocation:
    """Check every point on its share of the machine, and return how the machine is shared."""
    allocation, given = Allocation.of(points, options.jobs), [point.config for point in points]
    tried, held_out, amounts = set[str](), set[str](), set[str]()
    while True:
        for point, config in zip(points, given, strict=True):
            # A run that has begun keeps its thread count, since its rounding depends on that.
            threads = {} if Store(point.folder).folders() else {"system.threads": allocation.threads(point)}
            point.config = config.updated(threads)
            with naming_point(point.label, notes):
                device = hardware.pick_device(config.system.device)
                check_point(point, device, allocation.layout(point), tried)
            data = config.data
            held_out.add(repr(data.val or (data.timeline()[:1], data.val_fraction, data.val_from)))
            scored = config.eval.sequences
            amounts.add(repr(scored if scored == "all" else (scored, data.sequence_length)))
        if options.jobs or (fitting := allocation.within_memory(points)) == allocation:
            break
        allocation = fitting
    if len(held_out) > 1:
        notice(
            "The points are validated on different text, so their losses do not compare. data.val sets one."
        )
    elif len(amounts) > 1:
        notice(
            "The points score different parts of the validation text. With eval.sequences=all they compare."
        )
    if advice := sharing.sharing_advice(points):
        notice(advice)
    return allocation


def _say_notes(notes: _Notes, count: int) -> None:
    for note, names in notes.items():
        more = f" and {counted(len(names) - 1, 'other point')}" * (len(names) > 1)
        notice(note if len(names) == count else f"{names[0]}{more}: {note}")


def _state(point: Point) -> str:
    if not point.resolved:
        return "finished"
    steps = f"{point.resolved.train.steps:,} steps"
    return f"at step {step:,} of {steps}" if (step := sharing.saved_step(point)) else steps


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        yield


def _train(
    points: list[Point],
    count: int,
    allocation: Allocation,
    sources: list[str] | None,
    started: float,
    table: _ResultsTable,
    notes: _Notes,
    metric: str | None,
) -> None:
    """Train the points, and print a line and rewrite `results.csv` as each one ends."""
    folder, outcomes = table.folder, table.outcomes
    if not points:
        say(f"Every point of {folder} has ended.")
        return
    pool, said = Pool(points, allocation, sources, started), set(notes)
    threads = some(sorted({point.resolved.system.threads for point in points if point.resolved}))
    say(
        f"Training {len(points):,} of {counted(count, 'point')} in {folder}, {allocation}, with "
        f"system.threads={threads}."
    )
    if shared := sum(sharing.fork_step(one) for family in pool.followers.values() for one in family):
        say(f"Sharing their constant phase saves {counted(shared, 'step')}.")
    table.write([])
    for ended in pool.outcomes():
        if not ended:
            table.write([point.name for point in pool.running.values()])
            for point in pool.running.values():
                run = table.runs[point.name]
                say(f"{point.label}: step {run.step:,} of {run.config.train.steps or '?'}")
            continue
        point, outcome = ended
        outcomes[point.name] = outcome
        table.write([point.name])
        run = table.runs[point.name]
        score = next((f"{key} {run.final[key]:.4f}" for key in ("val_loss", "loss") if key in run.final), "")
        ending = score or ("diverged" if run.status == "diverged" else _ending(outcome))
        say(f"[{len(outcomes):>{len(str(len(points)))}}/{len(points)}] {point.label}: {ending}")
        for note in (note for note in outcome.notes if note not in said and run.status != "diverged"):
            said.add(note)
            notice(f"{point.label}: {note}")
        if metric and run.final:  # Only a finished run shows the names that `check_metric` cannot know.
            if metric not in run.final:
                notice(
                    f"--metric: {point.label} has no {metric}.{suggestion(metric, run.final)} "
                    "The same command with another --metric trains nothing again."
                )
            metric = None


def _ending(outcome: AttemptResult) -> str:
    joint = " by " if outcome.kind == "stopped" and not outcome.reason.endswith(".") else ": "
    return f"{outcome.kind}{joint}{outcome.reason}" if outcome.reason else outcome.kind


def _results(table: _ResultsTable, asked: list[Point], options: Options) -> Sweep:
    table.write()
    folder, outcomes, runs = table.folder, table.outcomes, list(table.runs.values())
    experiment, states = Experiment(runs, options.metric), {run.name: run.status for run in runs}
    law, sentences = scaling_law.law_of(experiment, options.advise)
    stopped = {name for name, outcome in outcomes.items() if outcome.kind == "stopped"}
    finished = all(states[point.name] in _ENDED and point.name not in stopped for point in asked)
    failed = [
        name for name, outcome in outcomes.items() if outcome.kind == "failed" and states[name] != "diverged"
    ]
    world = find_world()
    is_complete = all(state in _ENDED for state in states.values())
    if (options.index is None or is_complete) and (not world or world.is_main):
        say()
        say_columns(experiment.table())
        say()
        for sentence in [*experiment.findings(), *sentences]:
            say(sentence)
        written = [folder / RESULTS]
        with suppress(ModuleNotFoundError):  # The report needs an extra.
            from isotron.report.page import write_report

            if any(run.lines for run in runs):
                write_report([str(folder)], folder / REPORT, options.metric, options.advise)
                written.append(folder / REPORT)
        say(f"Wrote {' and '.join(map(str, written))}")
    best = next((group.settings for group in experiment.ranked()), None)
    return Sweep(folder, results(runs), best, finished, failed, law)
