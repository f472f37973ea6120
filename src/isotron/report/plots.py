"""Builds a report's plots as Plotly figures."""

import html
import math
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any, NamedTuple

from isotron.errors import printable
from isotron.report.history import History, Line

# This is Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8a00", "#7f7f7f")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_MOST_POINTS, _MOST_COLUMNS = 1500, 300
_MAP_LAYOUT = {"yaxis": {"type": "category", "showgrid": False}, "hovermode": "closest"}
Series = dict[str, list[tuple[int, float | None]]]


class Plot(NamedTuple):
    """One figure of the report: its title and caption, and Plotly's traces and layout."""

    title: str
    remark: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any]


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _label(text: str) -> str:
    """Escape a name for Plotly, which would interpret HTML tags and `%{...}` templates in it."""
    return html.escape(printable(text), quote=False).replace("%{", "%\u200b{")


def _fields(kind: str, **labels: str) -> Callable[[History], Series]:
    def series(run: History) -> Series:
        lines = run.of(kind)
        return {
            label: [(line["step"], line[key]) for line in lines if key in line]
            for key, label in labels.items()
        }

    return series


def _held_out(key: str) -> Callable[[History], Series]:
    def series(run: History) -> Series:
        found = _fields("eval", **{f"val_{key}": ""})(run) | _fields("test", **{f"test_{key}": "test"})(run)
        for line in run.of("eval"):
            if len(line.get("sources", ())) > 1:
                for name, figures in line["sources"].items():
                    found.setdefault(f"on {name}", []).append((line["step"], figures.get(f"val_{key}")))
        return found

    return series


def _with_validation(key: str) -> Callable[[History], Series]:
    return lambda run: (
        _fields("train", **{key: "training"})(run) | _fields("eval", **{f"val_{key}": "validation"})(run)
    )


def _rewards(run: History) -> Series:
    found = _with_validation("reward")(run)
    for line in (line for line in run.of("train") if len(line.get("rewards", ())) > 1):
        for name, mean in line["rewards"].items():
            found.setdefault(f"from {name}", []).append((line["step"], mean))
    return found


def _scores(run: History) -> Series:
    found = _fields("answers", rougeL="ROUGE-L", stopped="answers that stop")(run)
    for line in run.of("task"):
        for key, score in line.items():
            if key.startswith(("acc", "exact_match", "f1")) and "stderr" not in key:
                found.setdefault(f"{line['name']} {key}", []).append((line["step"], score))
    return found


class _Chart(NamedTuple):
    """The definition of a plot of metrics against the step."""

    title: str
    series: Callable[[History], Series]
    axis: dict[str, Any]
    remark: str = ""


_FROM_ZERO = {"rangemode": "tozero"}
_LOSS = _Chart(
    "Training loss",
    _fields("train", loss=""),
    {},
    "Marks: ▼ restart, ✕ skipped or diverged step, ◆ rollback. A dotted line starts a stage.",
)
_CHARTS = [
    _LOSS,
    _Chart("Validation loss", _held_out("loss"), {}),
    _Chart("Reward", _rewards, {}),
    _Chart("Completion length", _with_validation("completion_length"), _FROM_ZERO, "In tokens."),
    _Chart(
        "Shares of the samples",
        _fields("train", no_signal_share="groups with no signal", truncated_share="completions cut off"),
        _FROM_ZERO,
    ),
    _Chart(
        "Reward accuracy",
        _with_validation("reward_accuracy"),
        _FROM_ZERO,
        "How often the chosen answer wins.",
    ),
    _Chart("Reward margin", _with_validation("reward_margin"), {}),
    _Chart("Implicit rewards", _fields("train", reward_chosen="chosen", reward_rejected="rejected"), {}),
    _Chart("KL divergence", _with_validation("kl"), _FROM_ZERO, "From the teacher or the reference."),
    _Chart("Bits per byte", _held_out("bits_per_byte"), {}, "It compares across tokenizers."),
    _Chart("Answers and tasks", _scores, _FROM_ZERO),
    _Chart("Gradient norm", _fields("train", grad_norm=""), {"type": "log"}, "Before clipping."),
    _Chart("Learning rate", _fields("train", lr="", muon_lr="Muon"), _FROM_ZERO | {"exponentformat": "e"}),
    _Chart("Tokens a second", _fields("train", tokens_per_second=""), _FROM_ZERO, "Training steps only."),
    _Chart(
        "Seconds a step", _fields("train", step_seconds="", data_wait_seconds="waiting for data"), _FROM_ZERO
    ),
    _Chart("Peak memory, GiB", _fields("train", memory_gib=""), _FROM_ZERO, "The highest among the ranks."),
    _Chart(
        "Expert load",
        _fields("train", expert_load_max="busiest", expert_load_min="least used"),
        {},
        "1 is an even share.",
    ),
    _Chart("Loops", _fields("train", loops_used=""), _FROM_ZERO, "The mean until a token halts."),
]


def plots(runs: list[History]) -> Iterator[Plot]:
    """Yield each chart that has data, with all runs together, and then each run's heat maps."""
    several = len(runs) > 1
    for chart in _CHARTS:
        traces: list[dict[str, Any]] = []
        for index, run in enumerate(runs):
            traces += _traces(run, index, chart.series(run), several)
        if not traces:
            continue
        layout: dict[str, Any] = {"yaxis": chart.axis, "shapes": _stages(runs)}
        if chart is _LOSS:
            traces += [trace for index, run in enumerate(runs) for trace in _marks(run, index)]
            layout["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
        yield Plot(chart.title, chart.remark, traces, layout)
    for run in runs:
        whose = f" of {run.name}" if several else ""
        if lines := [line for line in run.of("train") if "expert_load" in line]:
            yield _load_map(lines[-1], whose)
        if lines := [line for line in run.of("train") if "grad_norms" in line]:
            yield _norm_map(lines, whose)


def _traces(run: History, index: int, series: Series, several: bool) -> Iterator[dict[str, Any]]:
    """Yield one run's lines in a chart. With `several` runs, colour marks the run and dashes the series."""
    present = {label: points for label, points in series.items() if any(y is not None for _, y in points)}
    for number, (label, points) in enumerate(present.items()):
        name = f"{run.name}, {label}" if several and label else label or run.name
        dash = _DASHES[number % len(_DASHES)] if several else "solid"
        trace = {
            "name": _label(name),
            "legendgroup": f"{index} {number}",
            "line": {"color": colour(index if several else number), "width": 1.8, "dash": dash},
            "marker": {"size": 5},
        }
        if len(points) > _MOST_POINTS:
            points, extremes = _thinned(points)
            faint = {"mode": "lines", "opacity": 0.2, "showlegend": False, "hoverinfo": "skip"}
            yield trace | _xy(extremes) | faint
        yield trace | _xy(points) | {"mode": "lines+markers" if len(points) <= 40 else "lines"}


def _thinned(points: list[Any]) -> tuple[list[Any], list[Any]]:
    """Downsample points to the mean of each bucket, and also return its extremes, so no spike is hidden."""
    size = -(-len(points) // _MOST_POINTS)
    means, extremes = [], []
    for start in range(0, len(points), size):
        if stretch := [(x, y) for x, y in points[start : start + size] if y is not None]:
            means.append((stretch[-1][0], fmean(y for _, y in stretch)))
            extremes += [pick(stretch, key=lambda point: point[1]) for pick in (min, max)]
    return means, sorted(extremes)


def _xy(points: list[Any]) -> dict[str, list[Any]]:
    return {"x": [x for x, _ in points], "y": [y and float(f"{y:.6g}") for _, y in points]}


def _marks(run: History, index: int) -> Iterator[dict[str, Any]]:
    restarts = [event for event in run.events if event["kind"] == "resumed"]
    for name, symbol, lines in (
        ("restart", "triangle-down", restarts),
        ("skipped or diverged", "x", run.of("skipped") + run.of("diverged")),
        ("rollback", "diamond", run.of("rollback")),
    ):
        if lines:
            place = {
                "x": [line["step"] for line in lines],
                "y": [0.97 - 0.05 * (index % 8)] * len(lines),
                "yaxis": "y2",
            }
            marker = {"symbol": symbol, "size": 9, "color": colour(index)}
            yield place | {
                "mode": "markers",
                "marker": marker,
                "showlegend": False,
                "hovertemplate": f"{name}<extra></extra>",
            }


def _stages(runs: list[History]) -> list[dict[str, Any]]:
    return [
        {
            "type": "line",
            "x0": line["step"],
            "x1": line["step"],
            "y0": 0,
            "y1": 1,
            "yref": "paper",
            "line": {"color": colour(index), "width": 1, "dash": "dot"},
            "label": {
                "text": _label(line["name"] or ""),
                "textposition": "middle",
                "yanchor": "bottom",
                "font": {"size": 11},
            },
        }
        for index, run in enumerate(runs)
        for line in run.of("stage")
    ]


def _load_map(line: Line, whose: str) -> Plot:
    load = line["expert_load"]
    cells = {"z": list(load.values()), "y": [f"layer {layer}" for layer in load], "zmin": 0, "zmax": 2}
    layout = _MAP_LAYOUT | {"xaxis": {"title": {"text": "expert"}, "showgrid": False}}
    return Plot(f"Load by expert{whose}", f"At step {line['step']:,}.", [_map(cells, "RdBu")], layout)


def _norm_map(lines: list[Line], whose: str) -> Plot:
    parts = list(lines[-1]["grad_norms"])
    lines = lines[:: -(-len(lines) // _MOST_COLUMNS)]
    powers = [[_power_of_ten(line["grad_norms"].get(part)) for line in lines] for part in parts]
    cells = {"z": powers, "x": [line["step"] for line in lines], "y": list(map(_label, parts))}
    return Plot(f"Gradient norm by layer{whose}", "As a power of ten.", [_map(cells, "Viridis")], _MAP_LAYOUT)


def _power_of_ten(norm: float | None) -> float | None:
    return round(math.log10(norm), 3) if norm else None


def _map(cells: dict[str, Any], colours: str) -> dict[str, Any]:
    bar = {"thickness": 10, "outlinewidth": 0}
    return cells | {"type": "heatmap", "name": "", "colorscale": colours, "colorbar": bar}
