"""A whole sweep: validate every point, train those that are left, and write and print the results."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from isotron import hardware, plugins
from isotron.checkpoint import Store
from isotron.config import Config, load_config
from isotron.config.grid import Grids, grid_points
from isotron.config.loading import used_parts, with_overrides, with_run_dir
from isotron.config.syntax import Overrides, as_arguments
from isotron.errors import InputError, collected_notices, counted, notice, some
from isotron.parallel.world import find_world
from isotron.report import scaling_law
from isotron.report.console import say, say_columns
from isotron.report.experiment import Experiment, results
from isotron.report.history import History, read_sweep
from isotron.report.scaling_law import ScalingLaw
from isotron.report.sweep_folder import REPORT, RESULTS, Value, read_record, write_record, write_table
from isotron.tools.sweep import sharing
from isotron.tools.sweep.points import Loader, Point, about, check_out, check_point, enter, load_points
from isotron.tools.sweep.pool import Division, Pool
from isotron.tools.sweep.worker import Outcome, attempt

_LOCK = ".sweep.lock"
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


def run_sweep(load: Loader, fixed: list[str], grids: Grids, options: Options) -> Sweep:
    """Run a sweep. `fixed` are the overrides that `load` applies to every point."""
    started, grid, notes = time.time(), grid_points(grids), _Notes()
    _check_options(options, fixed, grid)
    folder = Path(with_run_dir(Config().updated({"run.dir": os.fspath(options.out)})).run.dir)
    check_out(folder)
    with collected_notices():  # Each point repeats them.
        base = load([])
    points = load_points(load, grid, notes)
    enter(read_record(folder), base, points, folder)
    asked = points if options.index is None else [points[options.index]]
    sources = _plugin_sources(points) if options.index is None else None
    division = _validated(asked, options, notes) if options.index is None else None
    if options.dry_run:
        _say_notes(notes, len(points))
        say_columns(
            [["index", "run", ""], *([str(i), one.name, _state(one)] for i, one in enumerate(points))]
        )
        return Sweep(folder, [], None, True, [])
    with _locked(folder):  # The tasks of a Slurm array do this at the same time.
        write_record(folder, enter(read_record(folder), base, points, folder))
    ended = {run.name for run in read_sweep(folder) if run.status == "diverged"}
    outcomes: dict[str, Outcome] = {}
    if division:
        _say_notes(notes, len(points))
        left = [point for point in asked if point.resolved and point.name not in ended]
        division = division if sources is not None else replace(division, jobs=1)
        outcomes = _train(left, len(points), division, sources, started, folder, notes)
    elif asked[0].name not in ended:
        outcomes[asked[0].name] = outcome = attempt(asked[0].config, started)
        if outcome.kind != "finished":
            say(f"{asked[0].label}: {_ending(outcome)}", stream=sys.stderr)
    return _results(folder, asked, outcomes, options)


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


def _validated(points: list[Point], options: Options, notes: _Notes) -> Division:
    """Check every point on its share of the machine, and return that division."""
    division, given = Division.of(points, options.jobs), [point.config for point in points]
    tried, held_out = set[str](), set[str]()
    while True:
        for point, config in zip(points, given, strict=True):
            # A run that has begun keeps its threads, which its bits depend on.
            threads = {} if Store(point.folder).folders() else {"system.threads": division.threads(point)}
            point.config = config.updated(threads)
            with about(point.label, notes):
                device = hardware.pick_device(config.system.device)
                check_point(point, device, division.layout(point), tried)
            held_out.add(repr(config.data.val or (config.data.timeline()[:1], config.data.val_fraction)))
        if options.jobs or (fitting := division.within_memory(points)) == division:
            break
        division = fitting
    if len(held_out) > 1:
        notice(
            "The points are validated on different text, so their losses do not compare. data.val sets one."
        )
    if advice := sharing.missed_chance(points):
        notice(advice)
    return division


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
    division: Division,
    sources: list[str] | None,
    started: float,
    folder: Path,
    notes: _Notes,
) -> dict[str, Outcome]:
    """Train the points, and print a line and rewrite `results.csv` as each one ends."""
    if not points:
        say(f"All {count:,} points of {folder} have ended.")
        return {}
    pool, outcomes, said = Pool(points, division, sources, started), dict[str, Outcome](), set(notes)
    threads = some(sorted({point.resolved.system.threads for point in points if point.resolved}))
    say(
        f"Training {len(points):,} of {counted(count, 'point')} in {folder}, {division}, with "
        f"system.threads={threads}."
    )
    if shared := sum(sharing.fork_step(one) for family in pool.followers.values() for one in family):
        say(f"Sharing their constant phase saves {counted(shared, 'step')}.")
    _write_rows(folder, outcomes)
    for news in pool.outcomes():
        if not news:
            runs = {run.name: run for run in read_sweep(folder)}
            for point in pool.running.values():
                say(
                    f"{point.label}: step {runs[point.name].step:,} of "
                    f"{runs[point.name].config.train.steps or '?'}"
                )
            continue
        point, outcome = news
        outcomes[point.name] = outcome
        run = next(run for run in _write_rows(folder, outcomes) if run.name == point.name)
        score = next((f"{key} {run.final[key]:.4f}" for key in ("val_loss", "loss") if key in run.final), "")
        ending = score or ("diverged" if run.status == "diverged" else _ending(outcome))
        say(f"[{len(outcomes):>{len(str(len(points)))}}/{len(points)}] {point.label}: {ending}")
        for note in (note for note in outcome.notes if note not in said and run.status != "diverged"):
            said.add(note)
            notice(f"{point.label}: {note}")
    return outcomes


def _ending(outcome: Outcome) -> str:
    joint = {"stopped": " by " if outcome.reason[-1:] != "." else ": "}.get(outcome.kind, ": ")
    return f"{outcome.kind}{joint}{outcome.reason}" if outcome.reason else outcome.kind


def _write_rows(folder: Path, outcomes: dict[str, Outcome]) -> list[History]:
    """Rewrite `results.csv` from the runs' folders, with the failures that those could not record."""
    with _locked(folder):
        runs = read_sweep(folder)
        for index, run in enumerate(runs):
            if (outcome := outcomes.get(run.name)) and outcome.kind == "failed" != run.last_event["kind"]:
                failure = {"kind": "failed", "step": run.step, "reason": outcome.reason}
                runs[index] = replace(run, events=[*run.events, failure])
        write_table(folder, results(runs))
    return runs


def _results(folder: Path, asked: list[Point], outcomes: dict[str, Outcome], options: Options) -> Sweep:
    runs = _write_rows(folder, outcomes)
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
        for sentence in sentences or experiment.findings():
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
