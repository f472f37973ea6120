"""Reads runs' configs, metrics and events from their folders, their remotes or a sweep's folder."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from pathlib import Path, PurePath
from typing import Any

from isotron.checkpoint.manifest import checksum
from isotron.checkpoint.remote import Remote, is_url
from isotron.config import Architecture, Config, cost
from isotron.config.learning_rates import shown_values
from isotron.config.loading import from_run_config, read_run_file, user_path
from isotron.config.run_file import RUN_CONFIG, is_run_folder
from isotron.config.stages import flops_until
from isotron.config.validation import validate
from isotron.errors import InputError, without_secrets
from isotron.outside import retried
from isotron.report.metrics import EVENTS, METRICS, parse_lines, read_lines
from isotron.report.sweep_folder import Value, is_number, is_sweep_folder, read_record

Line = dict[str, Any]
_TOKENIZER = "tokenizer/tokenizer.json"


@dataclass(frozen=True)
class History:
    """One run's config, with the lines of its `metrics.jsonl` and `events.jsonl`."""

    name: str
    config: Config
    lines: list[Line]
    events: list[Line]
    tokenizer: str | None = None
    """This is the checksum of its tokenizer's file, if it has one."""
    swept: dict[str, Value] = field(default_factory=dict)
    """These are the values that a sweep has given it."""
    sweep: Path | None = None

    def of(self, kind: str) -> list[Line]:
        return [line for line in self.lines if line["kind"] == kind]

    @cached_property
    def step(self) -> int:
        return max((line["step"] for line in self.lines + self.events[-1:]), default=0)

    @cached_property
    def last_event(self) -> Line:
        return next((event for event in reversed(self.events) if event["kind"] != "note"), {"kind": None})

    @cached_property
    def status(self) -> str:
        """Return the run's status. A killed run records no event, so it looks like one still running."""
        last = self.last_event["kind"]
        if last in ("stopped", "failed"):
            return "diverged" if self.last_event.get("diverged") else last
        if not (last or self.lines):
            return "waiting"
        if last != "finished" and self.step != self.config.train.steps:
            return "running, or killed"
        ends_badly = any(line["step"] == self.step for line in self.of("diverged"))
        stuck = {line["step"] for line in self.of("skipped") if line.get("reason") != "spike"}
        return "diverged" if ends_badly or {self.step - 1, self.step} <= stuck else "finished"

    @cached_property
    def settings(self) -> dict[str, Value]:
        """Return every setting by its key. A swept one is as it was given, and the others are resolved."""
        return shown_settings(self.config) | self.swept

    @cached_property
    def final(self) -> dict[str, float]:
        """Return the metrics of a finished run's last step, by their columns in a sweep's results."""
        found: dict[str, Any] = {}
        lines = [line for line in self.lines if line["step"] == self.step and self.status == "finished"]
        for line in lines:
            if line["kind"] in ("eval", "test"):
                found |= {key: line[key] for key in line if key.startswith(("val_", "test_", "train_"))}
            elif line["kind"] in ("task", "answers"):
                found |= {f"{line.get('name', 'answers')}/{key}": line[key] for key in line if key != "items"}
        found["loss"] = next((line["loss"] for line in lines if line["kind"] == "train"), None)
        return {key: value for key, value in found.items() if isinstance(value, float)}

    @cached_property
    def parameters(self) -> int | None:
        """Count the parameters as `model.size` does, if the run has begun and its family is known here."""
        with suppress(InputError):
            return cost.matrix_parameters(Architecture.of(self.config.model)) if self.lines else None
        return None

    @cached_property
    def progress(self) -> dict[str, list[float]]:
        """Return the steps, tokens, FLOPs and seconds at the start and at each `train` line.

        The seconds are those of training steps, without start-up, evaluation or saves.
        """
        if not (train := self.of("train")):
            return {}
        start, first = self._first_step(train[0]["step"]), train[0]
        steps = [start, *(line["step"] for line in train)]
        tokens = [line.get("tokens_seen", 0) for line in (first, *train)]
        tokens[0] *= start / first["step"]
        spans = zip(pairwise(steps), train, strict=True)
        seconds = accumulate(((end - begin) * line.get("step_seconds", 0) for (begin, end), line in spans))
        found = {"steps": steps, "tokens": tokens, "seconds": [0.0, *seconds]}
        if self.parameters:
            found["flops"] = [float(flops_until(self.config, step)) for step in steps]
        return found

    def _first_step(self, logged: int) -> int:
        started = (event["step"] for event in reversed(self.events) if event["kind"] == "started")
        return min(next(started, 0), logged)


def shown_settings(config: Config) -> dict[str, Value]:
    """Return every setting by its key. Lists and mappings become text, and URLs lose their secrets."""

    def shown(value: Any) -> Value:
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False)
        return without_secrets(value) if isinstance(value, str) and "://" in value else value

    sections = shown_values(config).items()
    return {f"{name}.{key}": shown(value) for name, section in sections for key, value in section.items()}


def read_histories(places: list[str]) -> list[History]:
    """Read runs from folders, remotes or sweeps. Each is named by as few path parts as tell it apart."""
    runs: dict[PurePath, History] = {}
    for place in places:
        if is_url(place):
            runs[PurePath(without_secrets(place))] = _of_a_remote(place)
        elif is_sweep_folder(folder := user_path(place).resolve()):
            runs |= {folder / run.name: run for run in read_sweep(folder) if run.status != "waiting"}
        elif not is_run_folder(folder):
            raise InputError(f"{place} is not a run folder, since it has no {RUN_CONFIG} that isotron wrote.")
        else:
            runs.setdefault(folder, _of_a_folder(folder))
    if not runs:
        raise InputError(f"No run of {places[0]} has started yet.")
    depth = next(n for n in range(1, 4096) if len({path.parts[-n:] for path in runs}) == len(runs))
    return [replace(run, name="/".join(path.parts[-depth:])) for path, run in runs.items()]


def read_sweep(folder: Path, names: list[str] | None = None) -> list[History]:
    """Read these points of a sweep, or all. One that has not started has only its given config."""
    runs = []
    for point in (point for point in read_record(folder).points if names is None or point.name in names):
        if not is_run_folder(folder / point.name):
            runs.append(History(point.name, validate(point.given), [], [], None, point.values, folder))
            continue
        run = _of_a_folder(folder / point.name)
        # A run may have been resumed by hand with another number.
        numbers = {key: run.settings.get(key) for key, value in point.values.items() if is_number(value)}
        swept = point.values | {key: value for key, value in numbers.items() if is_number(value)}
        runs.append(replace(run, swept=swept, sweep=folder))
    return runs


def _of_a_folder(folder: Path) -> History:
    tokenizer = checksum(folder / _TOKENIZER) if (folder / _TOKENIZER).is_file() else None
    lines, events = read_lines(folder / METRICS), read_lines(folder / EVENTS)
    return History(folder.name, read_run_file(folder)[0], lines, events, tokenizer)


def _of_a_remote(url: str) -> History:
    """Read a run from its remote, as it was at its last upload."""
    remote = Remote(url)
    if not (newest := retried(remote.newest_config, remote.name, first_contact=True)):
        raise InputError(f"{remote.name} holds no run. Give the URL that was its checkpoint.remote.")
    step, text = newest
    config = from_run_config(text, f"{remote.place(step)}/{RUN_CONFIG}", Config())
    metrics, events = (retried(partial(remote.read, step, file), remote.name) for file in (METRICS, EVENTS))
    manifest = retried(partial(remote.manifest, step), remote.name)
    tokenizer = manifest.sha256.get(_TOKENIZER) if manifest else None
    return History(remote.name, config, parse_lines(metrics or b""), parse_lines(events or b""), tokenizer)
