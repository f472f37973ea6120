"""Builds a report's plots of metrics over time, as Plotly figures."""

import colorsys
import html
import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from isotron.errors import printable
from isotron.report.experiment import Experiment, Group, in_order
from isotron.report.history import History, Line

# This is Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8a8a00", "#7f7f7f")
DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_MOST_POINTS, _MOST_COLUMNS = 1500, 300
FEW_RUNS = len(COLOURS)
"""With more runs than this, a report leaves out legends, second series and heat maps, and folds its lists."""
_MAP_LAYOUT = {"yaxis": {"type": "category", "showgrid": False}, "hovermode": "closest"}
Series = dict[str, list[tuple[int, float | None]]]


class Plot(NamedTuple):
    """One figure of the report: its title and caption, and Plotly's traces and layout."""

    title: str
    remark: str
    traces: list[dict[str, Any]]
    layout: dict[str, Any]
    over_time: bool = False
    """If true, x is the step, and each trace's `meta` is the number of its group of runs."""


class Style(NamedTuple):
    """How the lines of a group of runs are drawn."""

    colour: str
    dash: str = "solid"


def palette(count: int, is_ordered: bool = False) -> list[str]:
    """Return colours for so many values. Many values, or several numbers, get a scale from blue to red."""
    if count <= (3 if is_ordered else len(COLOURS)):
        return list(COLOURS[:count])
    hues = (0.72 * (1 - index / (count - 1)) for index in range(count))
    shades = (colorsys.hls_to_rgb(hue, 0.4 + 0.14 * abs(hue - 0.3) / 0.42, 0.75) for hue in hues)
    return ["#" + "".join(f"{round(255 * part):02x}" for part in shade) for shade in shades]


def styles(experiment: Experiment) -> list[Style]:
    """Give each group a colour. If there are many, the key with most values has that, and the rest a dash."""
    groups = experiment.groups
    if len(groups) <= len(COLOURS) or not all(group.settings for group in groups):
        return list(map(Style, palette(len(groups))))
    values = {key: in_order(group.settings[key] for group in groups) for key in experiment.keys}
    main = max(values, key=lambda key: len(values[key]))
    colours = dict(zip(values[main], palette(len(values[main]), is_ordered=True), strict=True))
    dashes = {id(one): number for number, line in enumerate(experiment.along(main).values()) for one in line}
    return [Style(colours[one.settings[main]], DASHES[dashes[id(one)] % len(DASHES)]) for one in groups]


def escaped(text: str) -> str:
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


def _training_bits(run: History) -> Series:
    scored = [line for line in run.of("eval") if line.get("val_bits_per_byte") and line.get("val_loss")]
    if not scored:
        return {}
    factor = scored[-1]["val_bits_per_byte"] / scored[-1]["val_loss"]
    return {"": [(line["step"], line["loss"] and line["loss"] * factor) for line in run.of("train")]}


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
_VALIDATION = _Chart("Validation loss", _held_out("loss"), {})
_BITS = _Chart("Bits per byte", _held_out("bits_per_byte"), {}, "It compares across tokenizers.")
_TRAINING_BITS = _Chart(
    "Training loss, in bits per byte",
    _training_bits,
    {},
    "The tokenizers differ, so each loss is converted by its validation text's bytes a token.",
)
_CHARTS = [
    _LOSS,
    _VALIDATION,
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
    _BITS,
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


def plots(experiment: Experiment) -> Iterator[Plot]:
    """Yield each chart that has data, with all runs together, and then each run's heat maps."""
    runs, groups, looks = experiment.runs, experiment.groups, styles(experiment)
    charts = _CHARTS
    if experiment.has_several_tokenizers:
        charts = [_TRAINING_BITS, _BITS, *(one for one in _CHARTS if one not in (_LOSS, _VALIDATION, _BITS))]
    for chart in charts:
        traces: list[dict[str, Any]] = []
        for index, group in enumerate(groups):
            own = _traces(group, index, looks[index] if len(groups) > 1 else None, chart, len(groups))
            traces += [trace | {"meta": index} for trace in own]
        if not traces:
            continue
        layout: dict[str, Any] = {"yaxis": chart.axis, "shapes": _stages(groups, looks)}
        if len(groups) > FEW_RUNS:
            layout |= {"showlegend": False, "hovermode": "closest"}
        if chart in (_LOSS, _VALIDATION, _BITS, _TRAINING_BITS):
            layout["yaxis"] = _without_diverged(chart, runs)
        if chart is charts[0]:
            for index, group in enumerate(groups):
                traces += [mark for run in group.runs for mark in _marks(run, index, looks[index].colour)]
            layout["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}
        yield Plot(chart.title, chart.remark, traces, layout, over_time=True)
    for run in runs if len(runs) <= FEW_RUNS else ():
        whose = f" of {run.name}" if len(runs) > 1 else ""
        if lines := [line for line in run.of("train") if "expert_load" in line]:
            yield _load_map(lines[-1], whose)
        if lines := [line for line in run.of("train") if "grad_norms" in line]:
            yield _norm_map(lines, whose)


def _without_diverged(chart: _Chart, runs: Sequence[History]) -> dict[str, Any]:
    """Fit the axis to the runs that have not diverged, if there are both kinds."""
    sound = [run for run in runs if run.status != "diverged"]
    values = [y for run in sound for points in chart.series(run).values() for _, y in points if y is not None]
    if len(sound) == len(runs) or not values:
        return chart.axis
    margin = 0.05 * (max(values) - min(values)) or 0.1
    return {"range": [min(values) - margin, max(values) + margin]}


def _traces(
    group: Group, index: int, style: Style | None, chart: _Chart, count: int
) -> Iterator[dict[str, Any]]:
    """Yield a group's lines in a chart: the mean over its seeds, in a band from the lowest to the highest.

    With a `style`, colour marks the group and dashes the series. Without, colour marks the series.
    """
    by_step: dict[str, dict[int, list[float]]] = {}
    for run in group.runs:
        for label, series in chart.series(run).items():
            for step, y in series:
                by_step.setdefault(label, {}).setdefault(step, []).extend([] if y is None else [y])
    present = [(label, sorted(steps.items())) for label, steps in by_step.items() if any(steps.values())]
    for number, (label, values) in enumerate(present[: 1 if count > FEW_RUNS else None]):
        name = f"{group.label}, {label}" if style and label else label or group.label
        colour = style.colour if style else COLOURS[number % len(COLOURS)]
        dash = DASHES[number % len(DASHES)] if style and number else style.dash if style else "solid"
        trace = {
            "name": escaped(name),
            "legendgroup": f"{index} {number}",
            "line": {"color": colour, "width": 1.8, "dash": dash},
            "marker": {"size": 5},
        }
        faint = {"mode": "lines", "opacity": 0.2, "showlegend": False, "hoverinfo": "skip"}
        most = _MOST_POINTS * FEW_RUNS // max(FEW_RUNS, count)
        points: list[Any] = [(step, fmean(ys) if ys else None) for step, ys in values]
        if seeds := [(step, ys) for step, ys in values[:: -(-len(values) // most)] if len(ys) > 1]:
            outline = [(step, max(ys)) for step, ys in seeds] + [(step, min(ys)) for step, ys in seeds[::-1]]
            yield trace | _xy(outline) | faint | {"fill": "toself", "fillcolor": colour, "line": {"width": 0}}
        if len(points) > most:
            points, extremes = _thinned(points, most)
            yield trace | _xy(extremes) | faint
        is_sparse = len(points) <= (40 if count <= FEW_RUNS else 4)
        yield trace | _xy(points) | {"mode": "lines+markers" if is_sparse else "lines"}


def _thinned(points: list[Any], most: int) -> tuple[list[Any], list[Any]]:
    """Downsample points to the mean of each bucket, and also return its extremes, so no spike is hidden."""
    size = -(-len(points) // most)
    means, extremes = [], []
    for start in range(0, len(points), size):
        if stretch := [(x, y) for x, y in points[start : start + size] if y is not None]:
            means.append((stretch[-1][0], fmean(y for _, y in stretch)))
            extremes += [pick(stretch, key=lambda point: point[1]) for pick in (min, max)]
    return means, sorted(extremes)


def _xy(points: list[Any]) -> dict[str, list[Any]]:
    return {"x": [x for x, _ in points], "y": [y and float(f"{y:.6g}") for _, y in points]}


def _marks(run: History, index: int, colour: str) -> Iterator[dict[str, Any]]:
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
            marker = {"symbol": symbol, "size": 9, "color": colour}
            yield place | {
                "mode": "markers",
                "marker": marker,
                "meta": index,
                "showlegend": False,
                "hovertemplate": f"{name}<extra></extra>",
            }


def _stages(groups: list[Group], looks: list[Style]) -> list[dict[str, Any]]:
    return [
        {
            "type": "line",
            "x0": line["step"],
            "x1": line["step"],
            "y0": 0,
            "y1": 1,
            "yref": "paper",
            "line": {"color": look.colour, "width": 1, "dash": "dot"},
            "label": {
                "text": escaped(line["name"] or ""),
                "textposition": "middle",
                "yanchor": "bottom",
                "font": {"size": 11},
            },
        }
        for group, look in zip(groups[:FEW_RUNS], looks, strict=False)
        for line in group.runs[0].of("stage")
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
    cells = {"z": powers, "x": [line["step"] for line in lines], "y": list(map(escaped, parts))}
    return Plot(f"Gradient norm by layer{whose}", "As a power of ten.", [_map(cells, "Viridis")], _MAP_LAYOUT)


def _power_of_ten(norm: float | None) -> float | None:
    return round(math.log10(norm), 3) if norm else None


def _map(cells: dict[str, Any], colours: str) -> dict[str, Any]:
    bar = {"thickness": 10, "outlinewidth": 0}
    return cells | {"type": "heatmap", "name": "", "colorscale": colours, "colorbar": bar}
