"""The tasks that `eval.tasks` names: multiple-choice files, and those of lm-evaluation-harness."""

import math
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import PurePath
from statistics import fmean, stdev
from typing import Any

from isotron.config import either
from isotron.config.loading import user_path
from isotron.config.schema import EvalConfig
from isotron.data.readers.decoding import SUFFIXES
from isotron.data.readers.questions import Question, read_questions
from isotron.data.sources.file import File
from isotron.errors import InputError, naming_key, needing_extra
from isotron.eval.likelihood import EvalModel, Pair, Splitter, Task


def load_for_harness(path: str | os.PathLike[str], **options: Any) -> Any:
    """Load a model for `lm_eval.simple_evaluate`. The options are those of `load_model`."""
    with needing_extra("eval", "A model for lm-evaluation-harness"):
        from isotron.eval.harness import IsotronLM
    return IsotronLM.load(path, **options)


def open_tasks(settings: EvalConfig, split: Splitter) -> list[Task]:
    """Load and check the tasks of `eval.tasks`, so that any fault is found before a model runs.

    A task that is listed with several few-shot counts runs with each, and is reported as `NAME@COUNT`.
    """
    limit = settings.task_items if isinstance(settings.task_items, int) else None
    shots: dict[str, list[int | None]] = {}
    for entry in settings.tasks:
        if match := re.fullmatch(r"(.+?)(?:@(\d+))?", entry, re.DOTALL):
            count = int(match[2]) if match[2] else either(settings.fewshot, None)
            if count not in shots.setdefault(match[1], []):
                shots[match[1]].append(count)
    tasks = _opened({name: own[0] for name, own in shots.items() if len(own) == 1}, limit, split)
    for name, counts in shots.items():
        for count in counts if len(counts) > 1 else ():
            (task,) = _opened({name: count}, limit, split)
            tasks.append(task if count is None else partial(_with_suffix, f"@{count}", task))
    return tasks


def _with_suffix(suffix: str, task: Task, eval_model: EvalModel) -> dict[str, dict[str, Any]]:
    return {name + suffix: figures for name, figures in task(eval_model).items()}


def _opened(shots: dict[str, int | None], limit: int | None, split: Splitter) -> list[Task]:
    """Open the tasks that `shots` names. A few-shot count of None leaves a task its own."""
    files = {name: count or 0 for name, count in shots.items() if _is_file(name)}
    others = {name: count for name, count in shots.items() if name not in files}
    with naming_key("eval.tasks"):
        return [*_file_tasks(files, limit, split), *_harness_tasks(others, limit, split)]


def _is_file(name: str) -> bool:
    return File(name, 0).suffix in SUFFIXES or ("/" in name and user_path(name).is_dir())


def _file_tasks(files: dict[str, int], limit: int | None, split: Splitter) -> Iterator[Task]:
    """Yield a task for each file, named by its stem if that is unique. `files` has their few-shot counts."""
    stems = [PurePath(path).name.partition(".")[0] for path in files]
    for (path, shots), stem in zip(files.items(), stems, strict=True):
        questions = read_questions(path)
        if shots >= len(questions):
            raise InputError(f"{path} has {len(questions):,} questions, too few for {shots} solved ones.")
        name = stem if stems.count(stem) == 1 else path
        yield partial(_multiple_choice, name, questions[:limit], _pairs(path, questions, limit, shots, split))


def _harness_tasks(shots: dict[str, int | None], limit: int | None, split: Splitter) -> Iterator[Task]:
    """Yield one task for each group of harness tasks that have the same few-shot count."""
    if not shots:
        return
    what = f"{next(iter(shots))} is not a multiple-choice file, and a task of lm-evaluation-harness"
    with needing_extra("eval", what):
        from isotron.eval.harness import open_harness_tasks
    for count in dict.fromkeys(shots.values()):
        yield open_harness_tasks([name for name in shots if shots[name] == count], limit, count, split)


def _pairs(
    path: str, questions: list[Question], limit: int | None, shots: int, split: Splitter
) -> list[Pair]:
    """Tokenize each question with each of its choices. The few-shot examples are the file's last items."""
    pairs, last = [], range(len(questions) - shots - 1, len(questions))
    for index, question in enumerate(questions[:limit]):
        solved = [questions[number] for number in last if number != index][-shots:] if shots else []
        lead = "".join(f"{one.query} {one.choices[one.gold]}\n\n" for one in solved)
        with naming_key(f"{path}, question {index + 1:,}"):
            pairs += [split(lead + question.query, f" {choice}") for choice in question.choices]
    return pairs


def _multiple_choice(
    name: str, asked: list[Question], pairs: list[Pair], eval_model: EvalModel
) -> dict[str, dict[str, Any]]:
    """Score a task. `acc` picks the likeliest choice, and `acc_norm` the likeliest per character."""
    found = iter(eval_model.likelihoods(pairs, f"Scoring {name}"))
    hits: dict[str, list[bool]] = {"acc": [], "acc_norm": []}
    for question in asked:
        totals = [next(found)[0] for _ in question.choices]
        by_length = [total / len(choice) for total, choice in zip(totals, question.choices, strict=True)]
        for metric, scores in (("acc", totals), ("acc_norm", by_length)):
            hits[metric].append(scores.index(max(scores)) == question.gold)
    return {name: {"items": len(asked), **with_errors(hits)}}


def with_errors(values: dict[str, list[Any]]) -> dict[str, float | None]:
    """Return each metric's mean, and its standard error as `<metric>_stderr`."""
    figures: dict[str, float | None] = {}
    for metric, each in values.items():
        error = stdev(map(float, each)) / math.sqrt(len(each)) if len(each) > 1 else None
        figures |= {metric: fmean(each), f"{metric}_stderr": error}
    return figures
