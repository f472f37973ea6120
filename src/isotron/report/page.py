"""Writes the self-contained HTML page of `isotron report`. Jinja escapes every text that goes into it."""

import json
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment
from plotly.offline import get_plotlyjs

from isotron import atomic
from isotron.config.loading import user_path
from isotron.errors import InputError, printable
from isotron.report.experiment import Experiment, Group
from isotron.report.history import History, Line, read_histories, shown_settings
from isotron.report.metrics import SAMPLE_KINDS
from isotron.report.plots import FEW_RUNS, plots, styles
from isotron.report.scaling_law import law_of
from isotron.report.sweep_folder import Value
from isotron.report.sweep_plots import sweep_plots

_SIGNATURE = "<!doctype html>\n<!-- isotron report -->"
_MOST_EVENTS, _MOST_SAMPLED_STEPS, _MOST_CONVERSIONS = 500, 200, 300
_AXES = {"steps": "step", "tokens": "tokens", "flops": "FLOPs", "seconds": "seconds of training"}


def write_report(
    places: list[str], out: Path, metric: str | None = None, advise: float | None = None
) -> None:
    """Write the report for these run folders, remotes or sweeps. It overwrites only an earlier report."""
    runs, out = read_histories(places), user_path(out)
    if out.is_dir() or (out.exists() and not out.read_bytes().startswith(_SIGNATURE.encode())):
        raise InputError(f"--out: {out} exists and is not a report, so it is not written over.")
    jinja = Environment(
        autoescape=True, finalize=lambda value: printable(value) if type(value) is str else value
    )
    experiment = Experiment(runs, metric)
    groups, looks = experiment.groups, styles(experiment)
    law, sentences = law_of(experiment, advise)
    colours = {run.name: look.colour for group, look in zip(groups, looks, strict=True) for run in group.runs}
    settings = [{key: _as_text(value) for key, value in shown_settings(run.config).items()} for run in runs]
    rows = [(key, [one[key] for one in settings]) for key in settings[0] if key != "run.dir"]
    progress = [_mean_progress(group) for group in groups]
    page = jinja.from_string(Path(__file__).with_name("page.html.jinja").read_text("utf-8")).render(
        runs=[{"name": run.name, "colour": colours[run.name], **_facts(run, experiment)} for run in runs],
        is_crowded=len(runs) > FEW_RUNS,
        in_bits=experiment.has_several_tokenizers,
        groups=[
            {"label": group.label, "is_hidden": group.diverged and len(groups) > FEW_RUNS, **look._asdict()}
            for group, look in zip(groups, looks, strict=True)
        ],
        findings=[*experiment.findings(), *sentences],
        table=experiment.table() if experiment.keys and experiment.ranked() else [],
        finals=list(sweep_plots(experiment, law)),
        plots=list(plots(experiment)),
        progress=progress,
        axes={name: title for name, title in _AXES.items() if all(name in one for one in progress if one)},
        differences=[(key, values) for key, values in rows if len(set(values)) > 1],
        shared=[(key, values[0]) for key, values in rows if len(set(values)) == 1 and values[0] != "null"],
        library=get_plotlyjs(),
    )
    atomic.write_text(out, f"{_SIGNATURE}\n{page}")


def _as_text(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _mean_progress(group: Group) -> dict[str, list[float]]:
    """Return the table from which the page converts a group's steps. Its seconds are the seeds' mean."""
    longest = max((run.progress for run in group.runs), key=lambda one: len(one.get("steps", ())))
    if not longest:
        return {}
    alike = [run.progress["seconds"] for run in group.runs if run.progress.get("steps") == longest["steps"]]
    table = longest | {"seconds": list(map(fmean, zip(*alike, strict=True)))}
    stride = -(-len(longest["steps"]) // _MOST_CONVERSIONS)
    return {name: [*values[:-1:stride], values[-1]] for name, values in table.items()}


def _facts(run: History, experiment: Experiment) -> dict[str, Any]:
    train, steps = run.of("train"), run.config.train.steps or 0
    in_bits, count = experiment.has_several_tokenizers, len(experiment.runs)
    score = "val_bits_per_byte" if in_bits else "val_loss"
    validated = [line for line in run.of("eval") if line.get(score) is not None]
    best = min(validated, key=lambda line: line[score], default=None)
    rates = sorted(line["tokens_per_second"] for line in train)
    written = [line for line in run.lines if line["kind"] in SAMPLE_KINDS]
    samples = [(step, list(lines)) for step, lines in groupby(written, lambda line: line["step"])]
    most_samples, most_events = (
        max(1, most // -(-count // FEW_RUNS)) for most in (_MOST_SAMPLED_STEPS, _MOST_EVENTS)
    )
    stride = max(1, -(-len(samples) // most_samples))  # Counted from the last, which always stays.
    events = _events(run)
    return {
        "status": run.status,
        "progress": f"{run.step:,} of {steps:,}",
        "tokens": f"{train[-1]['tokens_seen']:,}" if train else "",
        "loss": f"{train[-1]['loss']:.4f}" if train and train[-1]["loss"] is not None else "",
        "best": f"{best[score]:.4f} at {best['step']:,}" if best else "",
        "speed": f"{rates[len(rates) // 2]:,.0f}" if rates else "",
        "restarts": max(0, sum(event["kind"] in ("started", "resumed") for event in run.events) - 1),
        "skipped": len(run.of("skipped")),
        "rollbacks": len(run.of("rollback")),
        "events": events[-most_events:],
        "earlier_events": max(0, len(events) - most_events),
        "samples": samples[::-stride][::-1],
    }


def _events(run: History) -> list[Line]:
    """Return the run's events in time order. A note that every restart repeats appears once."""
    found, said = [], set()
    for event in run.events:
        text = event.get("text") or event.get("reason") or event.get("hardware") or ""
        if event["kind"] != "note" or text not in said:
            found.append(event | {"text": text, "time": str(event.get("time", "")).replace("T", " ")[:19]})
        said.add(text)
    return found
