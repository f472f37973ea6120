"""Validates raw values against the schema. Each error names its key and suggests the nearest spelling."""

import re
from collections import defaultdict
from difflib import SequenceMatcher, get_close_matches
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from isotron.config.fields import Section
from isotron.config.model import RopeScaling
from isotron.config.objective import Reward
from isotron.config.schema import Config
from isotron.config.sources import Source, Stage
from isotron.errors import InputError, suggestion

KEYS = tuple(Config().flat())

_GENERAL_SECTIONS = ("run", "train", "optimizer", "schedule", "system", "checkpoint", "log")
"""An unknown key in one of these sections may be another section's, as `train.lr` is `optimizer.lr`."""
_SEPARATE_SECTIONS = ("lora", "eval", "tokenizer", "objective")
"""These sections' keys are not suggested for it, since `lora.rank` is not what `system.rank` means."""
_FILLERS = {"num", "n", "lora", "use"}
_OTHER_NAMES = {
    "lora.r": "lora.rank",
    "lora.target_modules": "lora.targets",
    "lora.lr": "optimizer.lr",
    "optimizer.learning_rate": "optimizer.lr",
    "train.learning_rate": "optimizer.lr",
    "train.max_steps": "train.steps",
    "data.batch_size": "train.batch_size",
    "model.sequence_length": "data.sequence_length",
    "model.name": "model.init_from",
    "model.path": "model.init_from",
    "data.chat_template": "tokenizer.chat_template",
    "objective.loss_type": "objective.loss",
    "objective.num_generations": "objective.group_size",
    "objective.max_completion_length": "objective.max_new_tokens",
    "objective.max_length": "data.sequence_length",
    "objective.reward_funcs": "objective.rewards",
    "objective.lmbda": "objective.on_policy",
    "objective.simpo_gamma": "objective.margin",
}
"""These are other trainers' names for our keys."""

_EXPECTED = {
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "int_from_float": "a whole number",
    "int_parsing_size": "a smaller number",
    "float_parsing": "a number",
    "float_type": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "text",
    "string_too_short": "some text",
    "too_short": "at least one item",
    "tuple_type": "a list",
    "list_type": "a list",
    "dict_type": "keys and values",
    "model_type": "keys and values",
}


def validate(values: dict[str, Any]) -> Config:
    try:
        config = Config.model_validate(values)
    except ValidationError as failure:
        by_key: dict[str, list[ErrorDetails]] = defaultdict(list)
        for error in failure.errors():
            by_key[_key(error)].append(error)
        # A list whose items all failed is also reported as too short.
        leaves = [key for key in by_key if not any(other.startswith(f"{key}[") for other in by_key)]
        raise InputError("\n".join(explain(key, by_key[key]) for key in leaves)) from None
    for key in config.checkpoint.allow_changes:
        if key not in KEYS and key not in Config.model_fields:
            raise InputError(f"checkpoint.allow_changes: {unknown_key(key)}")
    return config


def unknown_key(key: str) -> str:
    """Return the error message for an unknown key, with a suggestion."""
    section, _, last = key.rpartition(".")
    if "[" in section or section == "model.rope_scaling":
        items: dict[str, type[Section]] = {"data.stages": Stage, "objective.rewards": Reward}
        item = items.get(re.sub(r"\[\d+]$", "", section), Source)
        names = list((item if "[" in section else RopeScaling).model_fields)
        if last in names:
            return f"{key} is not a key. Write '{section}={{{last}: VALUE, ...}}'."
        return f"{key} is not a key.{_misspelt(last, names) or ' There are: ' + ', '.join(names) + '.'}"
    if section == "data" and last in Source.model_fields:
        return (
            f"{key} is not a key. It belongs to a source, as in 'data.train={{path: PATH, {last}: VALUE}}'."
        )
    siblings = [name for name in KEYS if name.startswith(f"{section}.")]
    if meant := _meant(key, siblings):
        return f"{key} is not a key. Did you mean {' or '.join(meant)}?"
    if siblings:
        return f"{key} is not a key. There are: {', '.join(siblings)}."
    hint = _misspelt(key, [*KEYS, *Config.model_fields])
    return f"{key} is not a key.{hint or ' The sections are: ' + ', '.join(Config.model_fields) + '.'}"


def _meant(key: str, siblings: list[str]) -> list[str]:
    """Return the keys that the user may have meant by an unknown key."""
    section, _, last = key.rpartition(".")
    if key in _OTHER_NAMES:
        return [_OTHER_NAMES[key]]
    if not siblings and (near := get_close_matches(section, Config.model_fields, 1, 0.7)):
        section, siblings = near[0], [name for name in KEYS if name.startswith(f"{near[0]}.")]
        if f"{section}.{last}" in siblings:
            return [f"{section}.{last}"]
    elsewhere = [name for name in KEYS if name.endswith(f".{last}")]
    if elsewhere and (section in _GENERAL_SECTIONS or not siblings):
        general = [name for name in elsewhere if name.partition(".")[0] not in _SEPARATE_SECTIONS]
        if found := general or ([] if siblings else elsewhere):
            return found
    return [f"{section}.{name}" for name in _spellings(last, [name.partition(".")[2] for name in siblings])]


def _spellings(word: str, names: list[str]) -> list[str]:
    """Return the name that `word` misspells, if any. It goes by words, so `min_lr` is not `muon_lr`."""

    def is_typo(one: str, other: str, least: float) -> bool:
        return sorted(one) == sorted(other) or SequenceMatcher(None, one, other).ratio() >= least

    def fits(name: str) -> bool:
        ours, theirs = (re.split(r"[-_.]", text.lower()) for text in (word, name))
        if len(ours) == len(theirs):
            return all(is_typo(one, other, 0.72) for one, other in zip(ours, theirs, strict=True))
        fewer, more = sorted((ours, theirs), key=len)
        return set(more) - set(fewer) <= _FILLERS or is_typo("".join(ours), "".join(theirs), 0.9)

    return get_close_matches(word.lower(), list(filter(fits, names)), 1, 0.3)


def _misspelt(word: str, names: list[str]) -> str:
    return "".join(f" Did you mean {name}?" for name in _spellings(word, names))


def _key(error: ErrorDetails) -> str:
    """Return an error's dotted key, without the labels that pydantic gives to the members of a union."""
    key = ""
    for index, part in enumerate(error["loc"]):
        users = error["type"] == "extra_forbidden" and index == len(error["loc"]) - 1
        if isinstance(part, int):
            key += f"[{part}]"
        elif users or (part.isidentifier() and part not in ("bool", "int", "float", "str")):
            key += f".{part}"
    return key.removeprefix(".")


def explain(key: str, errors: list[ErrorDetails]) -> str:
    """Turn pydantic's errors for one key into a message for the user."""
    kind, found = errors[0]["type"], errors[0]["input"]
    if kind == "extra_forbidden":
        return unknown_key(key)
    if kind == "missing":
        return f"{key} is missing."
    if kind == "value_error":
        return str(errors[0]["ctx"]["error"])
    wanted = [_EXPECTED.get(error["type"]) or _requirement(error["msg"]) for error in errors]
    choices = re.findall(r"'([^']+)'", " ".join(wanted))
    hint = suggestion(found, choices) if isinstance(found, str) else ""
    shown = "null" if found is None else repr(found)[:80]
    return f"{key}: found {shown}, but it must be {' or '.join(dict.fromkeys(wanted))}.{hint}"


def _requirement(message: str) -> str:
    return re.sub(r"^\w+ should (be )?", "", message).replace("have ", "a list of ").split(" after ")[0]
