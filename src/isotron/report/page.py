"""Writes the self-contained HTML page of `isotron report`. Jinja escapes every text that goes into it."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

from jinja2 import Environment
from plotly.offline import get_plotlyjs

from isotron import atomic
from isotron.config.loading import user_path
from isotron.errors import InputError, printable, without_secrets
from isotron.report.history import History, Line, read_histories
from isotron.report.metrics import SAMPLE_KINDS
from isotron.report.plots import colour, plots

_SIGNATURE = "<!doctype html>\n<!-- isotron report -->"
_MOST_EVENTS, _MOST_SAMPLED_STEPS = 500, 200


def write_report(places: list[str], out: Path) -> None:
    """Write the report for these run folders or remotes. It overwrites only an earlier report."""
    runs, out = read_histories(places), user_path(out)
    if out.is_dir() or (out.exists() and not out.read_bytes().startswith(_SIGNATURE.encode())):
        raise InputError(f"--out: {out} exists and is not a report, so it is not written over.")
    jinja = Environment(
        autoescape=True, finalize=lambda value: printable(value) if type(value) is str else value
    )
    settings = [_settings(run) for run in runs]
    rows = [(key, [one[key] for one in settings]) for key in settings[0] if key != "run.dir"]
    page = jinja.from_string(Path(__file__).with_name("page.html.jinja").read_text("utf-8")).render(
        runs=[{"name": run.name, "colour": colour(index), **_facts(run)} for index, run in enumerate(runs)],
        plots=list(plots(runs)),
        differences=[(key, values) for key, values in rows if len(set(values)) > 1],
        shared=[(key, values[0]) for key, values in rows if len(set(values)) == 1 and values[0] != "null"],
        library=get_plotlyjs(),
    )
    atomic.write_text(out, f"{_SIGNATURE}\n{page}")


def _settings(run: History) -> dict[str, str]:
    sections = run.config.model_dump(mode="json").items()
    values = {f"{name}.{key}": value for name, section in sections for key, value in section.items()}
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in values.items()
    }
    return {key: without_secrets(text) if "://" in text else text for key, text in texts.items()}


def _facts(run: History) -> dict[str, Any]:
    train, steps = run.of("train"), run.config.train.steps or 0
    validated = [line for line in run.of("eval") if line.get("val_loss") is not None]
    best = min(validated, key=lambda line: line["val_loss"], default=None)
    rates = sorted(line["tokens_per_second"] for line in train)
    written = [line for line in run.lines if line["kind"] in SAMPLE_KINDS]
    samples = [(step, list(lines)) for step, lines in groupby(written, lambda line: line["step"])]
    stride = max(1, -(-len(samples) // _MOST_SAMPLED_STEPS))  # Counted from the last, which always stays.
    events = _events(run)
    return {
        "status": run.status,
        "progress": f"{run.step:,} of {steps:,}",
        "tokens": f"{train[-1]['tokens_seen']:,}" if train else "",
        "loss": f"{train[-1]['loss']:.4f}" if train and train[-1]["loss"] is not None else "",
        "best": f"{best['val_loss']:.4f} at {best['step']:,}" if best else "",
        "speed": f"{rates[len(rates) // 2]:,.0f}" if rates else "",
        "restarts": max(0, sum(event["kind"] in ("started", "resumed") for event in run.events) - 1),
        "skipped": len(run.of("skipped")),
        "rollbacks": len(run.of("rollback")),
        "events": events[-_MOST_EVENTS:],
        "earlier_events": max(0, len(events) - _MOST_EVENTS),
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
