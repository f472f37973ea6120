"""Builds a report's plots of final results: against each setting that differs, and as IsoFLOP curves."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from isotron.report import scaling_law
from isotron.report.experiment import Experiment, Group, in_order, is_learning_rate, value_text
from isotron.report.plots import DASHES, FEW_RUNS, Plot, Style, escaped, palette
from isotron.report.scaling_law import Observation, ScalingLaw
from isotron.report.sweep_folder import is_number

_SPAN_OF_A_LOG_AXIS = 4
_FEWEST_GROUPS = 3


def sweep_plots(experiment: Experiment, law: ScalingLaw | None) -> Iterator[Plot]:
    is_swept = any(run.swept for run in experiment.runs)
    if not experiment.ranked() or not (is_swept or len(experiment.groups) >= _FEWEST_GROUPS):
        return
    if points := scaling_law.observations(experiment):
        yield _isoflops(points, law, experiment.metric)
    for key in sorted(experiment.keys, key=lambda key: not is_learning_rate(key)):
        if any(len(line) > 1 for line in experiment.along(key).values()):
            yield _against(experiment, key)


def _against(experiment: Experiment, key: str) -> Plot:
    """Plot the final metric against a key, with a line for each value of the other keys."""
    lines, remark = experiment.along(key), "★ is a line's best, and a bar spans the seeds."
    values = in_order(group.settings[key] for line in lines.values() for group in line)
    if len(lines) > FEW_RUNS:
        lines, remark = (
            _by_second_key(experiment, key),
            f"{remark} Each point is the best over the other keys.",
        )
    numbers = [float(value or 0) for value in values if is_number(value)]
    is_numeric = len(numbers) == len(values)
    place = {value: value if is_numeric else escaped(value_text(value)) for value in values}
    axis: dict[str, Any] = {"title": {"text": key, "standoff": 4}, "type": "category"}
    if is_numeric:
        is_log = numbers[0] > 0 and (is_learning_rate(key) or numbers[-1] >= _SPAN_OF_A_LOG_AXIS * numbers[0])
        axis |= {
            "type": "log" if is_log else "linear",
            "tickvals": values,
            "ticktext": list(map(value_text, values)),
        }
    traces: list[dict[str, Any]] = []
    for number, ((name, line), (colour, dash)) in enumerate(
        zip(lines.items(), _line_styles(lines), strict=True)
    ):
        line = sorted(line, key=lambda group: values.index(group.settings[key]))
        scored = [group for group in line if group.mean is not None]
        common = {"name": escaped(name or experiment.metric), "legendgroup": str(number), "showlegend": False}
        spans = [(min(one.by_seed.values()), one.mean or 0, max(one.by_seed.values())) for one in scored]
        bars = {
            "array": [top - mean for _, mean, top in spans],
            "arrayminus": [mean - low for low, mean, _ in spans],
        }
        traces.append(
            common
            | {"x": [place[group.settings[key]] for group in scored], "y": [group.mean for group in scored]}
            | {"mode": "lines+markers" if is_numeric else "markers", "showlegend": bool(name)}
            | {"line": {"color": colour, "width": 1.8, "dash": dash}, "marker": {"color": colour, "size": 6}}
            | {"error_y": bars | {"type": "data", "color": colour, "thickness": 1, "width": 3}}
        )
        for best in experiment.ranked(line)[:1]:
            star = {"mode": "markers", "marker": {"symbol": "star", "size": 14, "color": colour}}
            traces.append(
                common | star | {"x": [place[best.settings[key]]], "y": [best.mean], "hoverinfo": "skip"}
            )
        if lost := [place[group.settings[key]] for group in line if group.diverged]:
            cross = {"mode": "markers", "marker": {"symbol": "x", "size": 9, "color": colour}, "yaxis": "y2"}
            marks = {
                "x": lost,
                "y": [number] * len(lost),
                "hovertemplate": "diverged",
                "showlegend": not scored,
            }
            traces.append(common | cross | marks)
    layout: dict[str, Any] = {"xaxis": axis, "hovermode": "closest"}
    if any(trace.get("yaxis") for trace in traces):
        # The marks of diverged runs get a strip of their own, so as not to look like losses.
        strip = {"domain": [0.86, 1], "range": [-1, len(lines)], "showgrid": False, "zeroline": False}
        layout["yaxis2"] = strip | {
            "tickvals": [(len(lines) - 1) / 2],
            "ticktext": ["diverged"],
            "automargin": True,
        }
        layout["yaxis"] = {"domain": [0, 0.83]}
    return Plot(f"Final {experiment.metric} by {key}", remark, traces, layout)


def _line_styles(lines: dict[str, list[Group]]) -> list[Style]:
    """Colour the lines by the last setting in their labels, and dash them by the ones before it."""
    parts = [name.rpartition(", ") for name in lines]
    firsts, lasts = (list(dict.fromkeys(part[at] for part in parts)) for at in (0, 2))
    colours = palette(len(lasts))
    return [
        Style(colours[lasts.index(last)], DASHES[firsts.index(first) % len(DASHES)])
        for first, _, last in parts
    ]


def _by_second_key(experiment: Experiment, key: str) -> dict[str, list[Group]]:
    """Return a line for each value of the first other key, made of the best groups at each value of `key`."""
    second = next(other for other in experiment.keys if other != key)
    best: dict[tuple[object, object], Group] = {}
    for group in [*experiment.ranked(), *experiment.groups]:
        best.setdefault((group.settings.get(second), group.settings.get(key)), group)
    chosen = [group for group in best.values() if group.settings]
    return {
        f"{second}={value_text(value)}": [group for group in chosen if group.settings[second] == value]
        for value in in_order(group.settings[second] for group in chosen)
    }


def _isoflops(points: list[Observation], law: ScalingLaw | None, metric: str) -> Plot:
    budgets, traces = scaling_law.by_budget(points), list[dict[str, Any]]()
    for (budget, line), colour in zip(budgets.items(), palette(len(budgets)), strict=True):
        common = {
            "name": f"{value_text(budget)} FLOPs",
            "legendgroup": str(budget),
            "line": {"color": colour},
        }
        measured = {"x": [one.parameters for one in line], "y": [one.loss for one in line]}
        traces.append(
            common | measured | {"mode": "markers" if law else "lines+markers", "marker": {"size": 8}}
        )
        if law:
            sizes = np.geomspace(line[0].parameters / 1.2, line[-1].parameters * 1.2, 50)
            fitted = {"x": sizes.tolist(), "y": law.curve(budget, sizes).tolist()}
            traces.append(common | fitted | {"mode": "lines", "showlegend": False, "hoverinfo": "skip"})
    layout = {
        "xaxis": {
            "type": "log",
            "title": {"text": "parameters", "standoff": 4},
            "minorloglabels": "complete",
        },
        "hovermode": "closest",
    }
    return Plot(f"IsoFLOP curves of {metric}", "The lines are the fitted law." * bool(law), traces, layout)
