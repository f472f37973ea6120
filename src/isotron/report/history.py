"""Reads a run's config, metrics and events from its folder or its remote, for a report."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from isotron.checkpoint.remote import Remote, is_url
from isotron.config import Config
from isotron.config.loading import from_run_config, read_run_file, user_path
from isotron.config.run_file import RUN_CONFIG, is_run_folder
from isotron.errors import InputError, without_secrets
from isotron.outside import retried
from isotron.report.metrics import EVENTS, METRICS, parse_lines, read_lines

Line = dict[str, Any]


@dataclass(frozen=True)
class History:
    """One run's config, with the lines of its `metrics.jsonl` and `events.jsonl`."""

    name: str
    config: Config
    lines: list[Line]
    events: list[Line]

    def of(self, kind: str) -> list[Line]:
        return [line for line in self.lines if line["kind"] == kind]

    @property
    def step(self) -> int:
        return max((line["step"] for line in self.lines + self.events[-1:]), default=0)

    @property
    def status(self) -> str:
        """Return the run's status. A killed run records no event, so it looks like one still running."""
        last = next((event["kind"] for event in reversed(self.events) if event["kind"] != "note"), None)
        if last in ("finished", "stopped", "failed"):
            return last
        return "finished" if self.step == self.config.train.steps else "running, or killed"


def read_histories(places: list[str]) -> list[History]:
    """Read runs from folders or remotes. Each is named by the fewest last path parts that tell them apart."""
    runs = {_whole_path(place): place for place in places}
    depth = next(n for n in range(1, 4096) if len({path.parts[-n:] for path in runs}) == len(runs))
    return [
        (_of_a_remote if is_url(place) else _of_a_folder)("/".join(path.parts[-depth:]), place)
        for path, place in runs.items()
    ]


def _whole_path(place: str) -> PurePath:
    return PurePath(without_secrets(place)) if is_url(place) else user_path(place).resolve()


def _of_a_folder(name: str, place: str) -> History:
    folder = Path(_whole_path(place))
    if not is_run_folder(folder):
        raise InputError(f"{place} is not a run folder, since it has no {RUN_CONFIG} that isotron wrote.")
    config = read_run_file(folder)[0]
    return History(name, config, read_lines(folder / METRICS), read_lines(folder / EVENTS))


def _of_a_remote(name: str, url: str) -> History:
    """Read a run from its remote, as it was at its last upload."""
    remote = Remote(url)
    if not (newest := retried(remote.newest_config, remote.name, first_contact=True)):
        raise InputError(f"{remote.name} holds no run. Give the URL that was its checkpoint.remote.")
    step, text = newest
    config = from_run_config(text, f"{remote.place(step)}/{RUN_CONFIG}", Config())
    metrics, events = (retried(partial(remote.read, step, file), remote.name) for file in (METRICS, EVENTS))
    return History(name, config, parse_lines(metrics or b""), parse_lines(events or b""))
