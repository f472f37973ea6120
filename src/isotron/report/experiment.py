"""Compares runs: groups their seeds, labels them by what differs, and says which is best and how surely."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev, variance
from zlib import crc32

from isotron.config.grid import SEED_KEYS
from isotron.config.resume import says_what_is_learned
from isotron.config.schema import LENGTH_KEYS
from isotron.errors import counted, suggestion
from isotron.report.history import History
from isotron.report.sweep_folder import Value, is_number

_LOWER_IS_BETTER = re.compile("loss|bits_per_byte|perplexity|entropy|kl$")
_LEARNING_RATE = re.compile(r"optimizer\.(\w+_)?lr(_scale)?")
_VAGUE_NAMES = ("name", "train", "val", "test", "every", "loss", "init", "rank", "window")
_PLACES = ("run.dir", "checkpoint.remote", "log.wandb_name", "log.tensorboard")
_STUDENTS_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)
"""These are the two-sided 95% points of Student's t, from 1 degree of freedom up."""
_LONGEST_VALUE = 100


def is_learning_rate(key: str) -> bool:
    return bool(_LEARNING_RATE.fullmatch(key))


def value_text(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.10g}" if abs(value) < 1e7 else f"{value:.4g}".replace("e+", "e")
    text = "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    text, half = " ".join(text.split()), _LONGEST_VALUE // 2
    return (
        text
        if len(text) <= _LONGEST_VALUE
        else f"{text[:half]}…{text[-half:]} #{crc32(text.encode()) % 10**4}"
    )


def label(settings: dict[str, Value], separator: str = ", ") -> str:
    """Write settings briefly, without their sections where the keys are clear enough."""
    names = [key.partition(".")[2] for key in settings]
    return separator.join(
        f"{key if name in _VAGUE_NAMES or names.count(name) > 1 else name}={value_text(value)}"
        for name, (key, value) in zip(names, settings.items(), strict=True)
    )


@dataclass(frozen=True)
class Group:
    """The runs that differ only in their seeds."""

    settings: dict[str, Value]
    runs: list[History]
    metric: str

    @property
    def label(self) -> str:
        """Return the settings that differ. A single run that no sweep has named starts with its name."""
        if len(self.runs) > 1 or (self.runs[0].swept and self.settings):
            return label(self.settings) or "all seeds"
        return ": ".join(filter(None, [self.runs[0].name, label(self.settings)]))

    @cached_property
    def by_seed(self) -> dict[tuple[Value, ...], float]:
        return {_seed(run): run.final[self.metric] for run in self.runs if self.metric in run.final}

    @property
    def diverged(self) -> int:
        return sum(run.status == "diverged" for run in self.runs)

    @property
    def mean(self) -> float | None:
        """Return the mean over seeds. There is none if one has diverged, as the rest would flatter it."""
        return fmean(self.by_seed.values()) if self.by_seed and not self.diverged else None


def _seed(run: History) -> tuple[Value, ...]:
    return tuple(run.settings[key] for key in SEED_KEYS)


class Experiment:
    """Several runs, grouped by their settings and ranked by one metric of their last step."""

    def __init__(self, runs: Sequence[History], metric: str | None = None) -> None:
        self.runs, self.keys = runs, _distinguishing_keys(runs)
        self.has_several_tokenizers = len({run.tokenizer for run in runs if run.lines}) > 1
        self.metric = metric or self._usual_metric()
        self.is_fair = not (self.has_several_tokenizers and re.search("loss|perplexity", self.metric))
        self._sign = 1 if _LOWER_IS_BETTER.search(self.metric) else -1
        grouped: dict[object, list[History]] = defaultdict(list)
        for run in runs:
            grouped[_values(run, self.keys)].append(run)
        # Runs that not even their seeds tell apart are not samples of the same setting.
        sets = [same if len(set(map(_seed, same))) == len(same) else None for same in grouped.values()]
        self.groups = [
            Group({key: members[0].settings[key] for key in self.keys} if seeds else {}, members, self.metric)
            for seeds, same in zip(sets, grouped.values(), strict=True)
            for members in ([seeds] if seeds else [[run] for run in same])
        ]

    def _usual_metric(self) -> str:
        known = {key for run in self.runs for key in run.final}
        if self.has_several_tokenizers:
            return "val_bits_per_byte"
        return "val_reward" if "val_reward" in known else "val_loss" if known != {"loss"} else "loss"

    def ranked(self, groups: Iterable[Group] | None = None) -> list[Group]:
        """Return the groups that have a result, the best first."""
        if not self.is_fair:
            return []
        scored = [group for group in (self.groups if groups is None else groups) if group.mean is not None]
        return sorted(scored, key=lambda group: self._sign * (group.mean or 0))

    def along(self, key: str) -> dict[str, list[Group]]:
        """Return the groups that differ only in this key, by the label of their other settings."""
        lines: dict[tuple[Value, ...], list[Group]] = defaultdict(list)
        others = [other for other in self.keys if other != key and not self._follows(other, key)]
        for group in (group for group in self.groups if group.settings):
            lines[tuple(group.settings[other] for other in others)].append(group)
        return {label(dict(zip(others, values, strict=True))): line for values, line in lines.items()}

    def _follows(self, other: str, key: str) -> bool:
        """Say whether each value of `key` has one value of the other, as in a grid of joined keys."""
        return len({_values(run, [key, other]) for run in self.runs}) == len(
            {run.settings[key] for run in self.runs}
        )

    def table(self) -> list[list[str]]:
        """Return a heading, and a row for each group with its mean and its standard deviation."""
        has_seeds, best = any(len(group.runs) > 1 for group in self.groups), self.ranked()[:1]
        rows = [[*self.keys, self.metric, *["deviation", "seeds"] * has_seeds, ""]]
        for group in sorted(self.groups, key=lambda group: list(map(_order, group.settings.values()))):
            scores, states = list(group.by_seed.values()), [run.status for run in group.runs]
            spread = f"{stdev(scores):.4f}" if len(scores) > 1 and group.mean is not None else ""
            remarks = ["best"] * (group in best and len(self.groups) > 1) + [
                f"{states.count(state)} {state}" if len(states) > 1 else state
                for state in dict.fromkeys(states)
                if state != "finished"
            ]
            values = [value_text(group.runs[0].settings[key]) for key in self.keys]
            mean = "" if group.mean is None else f"{group.mean:.4f}"
            rows.append([*values, mean, *[spread, str(len(scores))] * has_seeds, ", ".join(remarks)])
        return rows

    def findings(self) -> Iterator[str]:
        """Yield sentences on the best point, its lead and its place in the grid."""
        known = sorted({key for run in self.runs for key in run.final})
        if self.has_several_tokenizers:
            yield "The runs have different tokenizers, so their losses do not compare. Bits per byte do."
        if known and self.metric not in known:
            yield f"No run has {self.metric}.{suggestion(self.metric, known)} They have {', '.join(known)}."
        if self.metric == "loss":
            yield (
                "The ranking is by the training loss of the last step, which is one batch's and so is noisy."
            )
        if len(self.groups) < 2 or not (ranked := self.ranked()):
            return
        best = ranked[0]
        so_far = " so far" * any(run.status not in ("finished", "diverged") for run in self.runs)
        yield f"The best{so_far} is {best.label}, with {self.metric} {best.mean:.4f}."
        if len(ranked) > 1:
            yield _lead(best, ranked[1])
        yield from self._edges(best)
        for key in filter(is_learning_rate, self.keys):
            lines = {name: line for name, line in self.along(key).items() if len(line) > 1}
            for name, line in lines.items() if 1 < len(lines) <= len(_STUDENTS_T) else ():
                for top in self.ranked(line)[:1]:
                    edge = ", on the edge" * bool(_edge(key, top, line))
                    yield f"With {name}, the best {key} is {value_text(top.settings[key])}{edge}."

    def _edges(self, best: Group) -> Iterator[str]:
        inside = []
        for key in best.settings:
            line = next(line for line in self.along(key).values() if best in line)
            if key in (f"train.{name}" for name in LENGTH_KEYS) or not is_number(best.settings[key]):
                continue
            if end := _edge(key, best, line if len(line) > 1 else self.groups):
                yield (
                    f"It lies on the grid's edge: {key}={value_text(best.settings[key])} is the {end} that "
                    "was tried. The same command with a wider grid runs only the new points."
                )
            elif best.settings[key] and sum(is_number(one.settings[key]) for one in line) > 2:
                inside.append(key)
        if inside:
            yield f"It lies inside the grid of {' and '.join(inside)}."


def _edge(key: str, group: Group, line: list[Group]) -> str | None:
    """Say which end of the key's values the group has, if any. Nothing lies beyond 0."""
    tried = (one for one in line if one.by_seed or one.diverged)
    values = sorted({_order(one.settings[key]) for one in tried if is_number(one.settings.get(key))})
    own = _order(group.settings[key])
    if len(values) < 2 or not group.settings[key]:
        return None
    return "largest" if own == values[-1] else "smallest" if own == values[0] else None


def _lead(best: Group, second: Group) -> str:
    lead = f"Its lead of {abs((best.mean or 0) - (second.mean or 0)):.4f} over {second.label}"
    if (noise := noise_of_a_difference(best.by_seed, second.by_seed)) is None:
        return f"{lead} may be noise, which one seed cannot show. Add --grid 'run.seed=[42, 43, 44]'."
    side = "beyond" if abs((best.mean or 0) - (second.mean or 0)) > noise else "within"
    seeds = counted(min(len(best.by_seed), len(second.by_seed)), "seed")
    return f"{lead} is {side} the noise, which is ±{noise:.4f} at 95% with {seeds}."


def noise_of_a_difference(
    first: dict[tuple[Value, ...], float], second: dict[tuple[Value, ...], float]
) -> float | None:
    """Return half the width of the 95% interval of a difference of means, by Student's t.

    Runs with the same seed share their data order and any drawn split, so three or more are paired.
    """
    if first.keys() == second.keys() and len(first) > 2:
        freedom = len(first) - 1
        squared = variance(first[seed] - second[seed] for seed in first) / len(first)
    elif (freedom := len(first) + len(second) - 2) > 0:
        pooled = sum((len(one) - 1) * variance(one.values()) for one in (first, second) if len(one) > 1)
        squared = pooled / freedom * (1 / len(first) + 1 / len(second))
    else:
        return None
    t = (
        _STUDENTS_T[freedom - 1]
        if freedom <= len(_STUDENTS_T)
        else 1.96 + 2.372 / freedom + 3.05 / freedom**2
    )
    return t * math.sqrt(squared)


def _order(value: Value) -> tuple[float, str]:
    return (float(value or 0), "") if is_number(value) else (math.inf, value_text(value))


def in_order(values: Iterable[Value]) -> list[Value]:
    """Return the distinct values, with the numbers first and rising."""
    return sorted(set(values), key=_order)


def _values(run: History, keys: Iterable[str]) -> tuple[Value, ...]:
    return tuple(run.settings[key] for key in keys)


def _distinguishing_keys(runs: Sequence[History]) -> list[str]:
    """Return the swept keys that differ, or else the first few that tell the runs apart, without the seeds.

    Most others are derived from those, as the heads and the learning rate are from the width.
    """

    def kinds(keys: list[str]) -> int:
        return len({_values(run, keys) for run in runs})

    swept = dict.fromkeys(key for run in runs for key in run.swept)
    keys = [key for key in swept if key not in SEED_KEYS and kinds([key]) > 1]
    if runs[0].sweep and all(run.sweep == runs[0].sweep for run in runs):
        return keys
    usable = [key for key in runs[0].settings if key not in (*SEED_KEYS, *_PLACES)]
    for key in sorted(usable, key=lambda key: not says_what_is_learned(key)):
        is_needed = says_what_is_learned(key) or kinds([*keys, *SEED_KEYS]) < len(runs)
        if is_needed and kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    return keys


def results(runs: Sequence[History]) -> list[dict[str, Value]]:
    """Return the rows of a sweep's `results.csv`."""
    metrics = dict.fromkeys(["val_loss", *(key for run in runs for key in run.final)])
    rows: list[dict[str, Value]] = []
    for run in runs:
        reached = {name: values[-1] for name, values in run.progress.items()}
        threads = run.config.system.threads
        # A diverged run's advice is left out, since following it would change the sweep's point.
        reason = (
            run.last_event.get("cause", run.last_event.get("reason")) if run.status != "finished" else None
        )
        rows.append(
            {"run": run.name, **run.swept, "status": run.status}
            | {key: run.final.get(key) for key in metrics}
            | {"step": run.step, "parameters": run.parameters, "tokens": reached.get("tokens")}
            | {"flops": reached.get("flops"), "seconds": round(reached["seconds"], 2) if reached else None}
            | {"threads": None if threads == "auto" else threads, "rollbacks": len(run.of("rollback"))}
            | {"reason": reason and textwrap.shorten(reason, 500, placeholder=" ...")}
        )
    return rows
