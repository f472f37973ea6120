"""Validates raw values against the schema. Each error names its key and suggests the nearest spelling."""

import re
from collections import defaultdict
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from isotron.config.model import RopeScaling
from isotron.config.schema import Config
from isotron.config.sources import Source, Stage
from isotron.errors import InputError, suggestion

KEYS = tuple(Config().flat())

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
        item = Stage if re.fullmatch(r"data\.stages\[\d+]", section) else Source
        names = list((item if "[" in section else RopeScaling).model_fields)
        if last in names:
            return f"{key} is not a key. Write '{section}={{{last}: VALUE, ...}}'."
        return f"{key} is not a key.{suggestion(last, names) or ' There are: ' + ', '.join(names) + '.'}"
    if section == "data" and last in Source.model_fields:
        return (
            f"{key} is not a key. It belongs to a source, as in 'data.train={{path: PATH, {last}: VALUE}}'."
        )
    siblings = [name for name in KEYS if name.startswith(f"{section}.")]
    elsewhere = [name for name in KEYS if name.endswith(f".{last}")]
    if elsewhere:
        return f"{key} is not a key.{suggestion(key, elsewhere) or f' Did you mean {elsewhere[0]}?'}"
    if siblings:
        hint = suggestion(last, [name.partition(".")[2] for name in siblings]).replace(
            "mean ", f"mean {section}."
        )
        return f"{key} is not a key.{hint or ' There are: ' + ', '.join(siblings) + '.'}"
    hint = suggestion(key, [*KEYS, *Config.model_fields])
    return f"{key} is not a key.{hint or ' The sections are: ' + ', '.join(Config.model_fields) + '.'}"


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
