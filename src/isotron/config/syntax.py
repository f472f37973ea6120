"""Parses and writes YAML and overrides.

Scalars stay text until a key's type converts them, so `no` is never a boolean.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from isotron.config.records import with_records_as_files
from isotron.errors import InputError

Overrides = Iterable[str] | Mapping[str, Any]
"""Overrides are `section.key=value` strings, or a mapping from `section.key` to a value."""

_NULLS = ("", "~", "null", "Null", "NULL")
_MOST_VALUES = 1_000_000  # Aliases can make a short file expand without bound.


def parse_yaml(text: str, origin: str, repeats: list[str] | None = None) -> Any:
    """Parse YAML into nested dicts, lists, strings and None.

    A repeated key is an error, unless a `repeats` list is given to collect it.
    """
    seen = 0

    def convert(node: yaml.Node, path: str) -> Any:
        nonlocal seen
        if (seen := seen + 1) > _MOST_VALUES:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, path) for item in node.value]
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            where = f"{origin}, line {key_node.start_mark.line + 1}"
            if not isinstance(key, str):
                raise InputError(f"{where}: a key must be a name.")
            if key in own and repeats is None:
                raise InputError(f"{where}: {path}{key} is repeated. Keep one.")
            if key in own and repeats is not None:
                repeats.append(f"{where}: {path}{key} is repeated.")
            value = convert(value_node, f"{path}{key}.")
            if key == "<<" and isinstance(value, dict):
                inherited |= value
            else:
                own[key] = value
        return inherited | own

    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        return None if root is None else convert(root, "")
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Put quotes around text that starts with *, % or @." if re.search(r"[ \[][*%@]", text) else ""
        hint = " Put quotes around text with a question mark." if "got '?'" in str(error.problem) else hint
        if re.search(r"(?m)^ *[\t\xa0]|:\xa0", text):
            hint = " It has a tab or a no-break space where YAML needs plain spaces."
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise InputError(f"{origin}: it nests or repeats itself without end.") from None


def as_arguments(overrides: Overrides) -> list[str]:
    """Return the overrides as `section.key=value` strings, as on the command line."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else os.fspath(value)  # A numpy value or a path.

    values = {key: with_records_as_files(key, value) for key, value in overrides.items()}
    return [f"{key}={json.dumps(value, ensure_ascii=False, default=plain)}" for key, value in values.items()]


def parse_override(argument: str) -> tuple[str, Any]:
    """Split `section.key=value`. Only lists, mappings and quotes are YAML, so a glob needs no quotes."""
    key, equals, value = argument.partition("=")
    if not equals:
        raise InputError(
            f"{argument} is not an override. Write section.key=value, after the config if there is one."
        )
    if value.startswith(("[", "{", '"', "'")) and not value.startswith(("{{", "{%")):  # These start Jinja.
        return key, parse_yaml(value, key)
    return key, None if value in _NULLS else value


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        simple = not any(isinstance(item, dict) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=simple)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
