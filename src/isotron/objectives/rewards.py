"""GRPO's rewards: the built-in ones, and the calling of any reward with TRL's arguments."""

import asyncio
import inspect
import json
import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from fractions import Fraction
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch

from isotron import plugins
from isotron.config import SizedConfig
from isotron.config.objective import Reward
from isotron.data import Tokenizer
from isotron.data.groups import Group, Groups
from isotron.data.readers.columns import first_column
from isotron.errors import InputError, IsotronError, notice, some
from isotron.seeds import derive_seed

_RIGHT_ANSWERS = (
    *("answer", "solution", "ground_truth", "final_answer", "target", "label"),
    *("completion", "response", "output"),
)
_OWN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_MARKED = re.compile(r"\\boxed\{|<answer>")
_AFTER_HASHES = re.compile(r"####[ \t]*([^\n]*)")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)}\{(\d+)}")
_LATEX_TEXT = re.compile(r"\\(?:text|mathrm|textbf)\b")
_IN_A_FORMULA = re.compile(r"\\[a-zA-Z]|\^")
# A minus that follows a word or a number is a hyphen or a subtraction.
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\$?)?"
    r"(?:\d+/0*[1-9]\d*|(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d\d?\b)?)",
    re.ASCII,
)
_LONGEST_NUMBER = 400


class RewardError(IsotronError):
    """A reward has failed on a record. All ranks raise this together."""


def completion_text(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Decode a completion without its special tokens."""
    ids = ids[:-1] if ids[-1] in tokenizer.stop_ids else ids
    return tokenizer.decode([token for token in ids if token not in tokenizer.control_ids])


def without_reasoning(text: str) -> str:
    """Drop everything up to the end of the last <think> block."""
    return text.rpartition("</think>")[2]


def _final_answer(text: str, pattern: str | None = None) -> str | None:
    """Return the last match of the pattern. By default that is a marked answer, or else the whole text."""
    text = without_reasoning(text)
    if not pattern and (marks := list(_MARKED.finditer(text))):
        rest = text[marks[-1].end() :]
        if marks[-1][0] == "<answer>":
            return _final_answer(rest.partition("</answer>")[0])
        depths = accumulate({"{": 1, "}": -1}.get(character, 0) for character in rest)
        return rest[: next((at for at, depth in enumerate(depths) if depth < 0), None)].strip()
    if matches := list((re.compile(pattern) if pattern else _AFTER_HASHES).finditer(text)):
        return matches[-1][matches[-1].lastindex or 0].strip()
    return None if pattern else text.strip()


def _last_number(text: str | None) -> Fraction | None:
    """Return the last number, unless that is part of a formula such as a root or a power."""
    plain = _LATEX_TEXT.sub(" ", _LATEX_FRACTION.sub(r"\1/\2", (text or "").replace("{,}", ",")))
    word = next((word for word in reversed(plain.split()) if _NUMBER.search(word)), None)
    if not word or len(word) > _LONGEST_NUMBER or _IN_A_FORMULA.search(word):
        return None
    return Fraction(re.sub("[,$]", "", _NUMBER.findall(word)[-1]).replace("\u2212", "-"))


def _right_answers(reward: Reward, columns: dict[str, Any]) -> list[Any]:
    """Return the answers that a record accepts, as texts or as numbers. A list holds several."""
    given = columns.get(first_column([reward.column] if reward.column else _RIGHT_ANSWERS, columns) or "")
    listed = given if isinstance(given, list) else [given]
    items = [item for item in listed if item is not None and item == item]  # NaN is an empty cell.
    texts = [
        _final_answer(np.format_float_positional(x, trim="-") if isinstance(x, float) else str(x))
        for x in items
    ]
    answers: list[Any] = list(map(_last_number, texts)) if reward.name == "numeric" else texts
    return [answer for answer in answers if answer not in (None, "")]


@plugins.register("reward", "exact")
@plugins.register("reward", "numeric")
def _is_right(reward: Reward, text: str, miss: float, columns: dict[str, Any]) -> float | None:
    if not (right := _right_answers(reward, columns)):
        return None
    given = _final_answer(text, reward.pattern)
    return float((_last_number(given) if reward.name == "numeric" else given) in right)


@plugins.register("reward", "regex")
def _matches(reward: Reward, text: str, *_: Any) -> float:
    return float(bool(re.search(reward.pattern or "", text)))


@plugins.register("reward", "json")
def _is_json(reward: Reward, text: str, *_: Any) -> float:
    """A bare number or string is valid JSON too, but a model would learn to give just that."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return float(isinstance(json.loads(without_reasoning(text), parse_constant=refuse), dict | list))
    except (ValueError, RecursionError):
        return 0.0


@plugins.register("reward", "length")
def _is_near_the_length(reward: Reward, text: str, miss: float, *_: Any) -> float:
    """`miss` is the distance from the wanted length, as a share of `max_new_tokens`."""
    return 0 - miss


class Rewards:
    """A run's rewards, which score one prompt's completions at a time."""

    def __init__(self, config: SizedConfig) -> None:
        self.config, self.rewards, seen = config, config.objective.rewards, Counter[str]()
        self.labels: list[str] = []
        for reward in self.rewards:
            seen[reward.name] += 1
            self.labels.append(reward.name + f"-{seen[reward.name]}" * (seen[reward.name] > 1))

    def check(self, source: Groups) -> None:
        """Refuse a reward that needs a column which the source lacks, and count the records that it skips."""
        name, columns = source.listed.name, source.record(source.numbers[0])[1]["columns"]
        has = f"Its columns are: {some(columns, 12)}."
        for reward in self.rewards:
            if plugins.is_plugin("reward", reward.name):
                parameters = inspect.signature(plugins.get("reward", reward.name)).parameters.values()
                required = [
                    p.name
                    for p in parameters
                    if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
                ]
                if missing := [one for one in required if one not in (*_OWN_ARGUMENTS, *columns)]:
                    raise InputError(
                        f"objective.rewards: {reward.name} takes {some(missing)}, which is not a "
                        f"column of {name}, "
                        f"nor one of {', '.join(_OWN_ARGUMENTS)}. {has}"
                    )
            elif reward.name in ("exact", "numeric"):
                blank = sum(
                    not _right_answers(reward, source.record(n)[1]["columns"]) for n in source.numbers
                )
                kind = "number" if reward.name == "numeric" else "answer"
                what = f"{kind} in the column {reward.column or 'answer'}"
                if blank == source.kept:
                    raise InputError(
                        f"objective.rewards: {reward.name} finds no {what} of {name}. {has} "
                        f"Name one, as in 'objective.rewards={{name: {reward.name}, column: NAME}}'."
                    )
                if blank:
                    notice(
                        f"{name}: {blank:,} of {source.kept:,} prompts have no {what}, so "
                        f"{reward.name} skips them."
                    )

    def of_a_group(
        self, tokenizer: Tokenizer, step: int, group: Group, completions: list[list[int]]
    ) -> list[list[float]]:
        """Return each completion's score from each reward, with NaN where a reward abstains."""
        place, record = group.origin.record(group.number)
        texts, scores = [completion_text(tokenizer, ids) for ids in completions], []
        for reward in self.rewards:
            function = plugins.get("reward", reward.name)
            if not plugins.is_plugin("reward", reward.name):
                misses = (
                    abs(len(ids) - (reward.tokens or 0)) / self.config.objective.max_new_tokens
                    for ids in completions
                )
                given = [function(reward, *one, record["columns"]) for one in zip(texts, misses, strict=True)]
            else:
                try:
                    with _seeded(derive_seed(self.config.run.seed, "reward", step, group.number)):
                        given = _called(function, self._arguments(record, texts, completions, step))
                except (Exception, SystemExit) as error:
                    trace = plugins.users_traceback(error)
                    raise RewardError(f"The reward {reward.name} failed on {place}.\n{trace}\n") from None
            scores.append(_checked(given, texts, f"The reward {reward.name}, on {place},"))
        return [list(row) for row in zip(*scores, strict=True)]

    def _arguments(
        self, record: dict[str, Any], texts: list[str], ids: list[list[int]], step: int
    ) -> dict[str, Any]:
        """Return TRL's keyword arguments. The completions are lists of turns if the prompt is one."""
        is_chat = not isinstance(record["prompt"], str)
        same = record["columns"] | {"prompts": record["prompt"]}
        return {name: [deepcopy(value) for _ in texts] for name, value in same.items()} | {
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in texts],
            "completion_ids": deepcopy(ids),
            **dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None),
            "trainer_state": SimpleNamespace(
                global_step=max(0, step - 1), max_steps=self.config.written.train.steps
            ),
        }


def _called(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    result = function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})
    result = asyncio.run(result) if inspect.iscoroutine(result) else result
    return list(result) if isinstance(result, Iterator) else result


def _checked(given: Any, texts: list[str], who: str) -> list[float]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, Sequence) or isinstance(given, str) or len(given) != len(texts):
        found = f"{len(given)} scores" if isinstance(given, list | tuple) else f"a {type(given).__name__}"
        raise RewardError(
            f"{who} returned {found} for {len(texts)} completions. It must list a score for each."
        )
    scores = []
    for score, text in zip(given, texts, strict=True):
        try:
            scores.append(math.nan if score is None or isinstance(score, str) else float(score))
        except (TypeError, ValueError, OverflowError, RuntimeError):
            scores.append(math.nan)
        if score is not None and not math.isfinite(scores[-1]):
            raise RewardError(
                f"{who} returned {repr(score)[:80]} for the completion {text[:200]!r}. "
                "A score must be a finite number, or None to abstain."
            )
    return scores


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch's CPU for the block, so a resume draws alike."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
