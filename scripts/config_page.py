"""Writes the tables of docs/config.md from the schema. `make docs` runs it."""

import json
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from isotron.config import Config
from isotron.config.objective import Reward
from isotron.config.sources import Source, Stage

PAGE = Path(__file__).parent.parent / "docs" / "config.md"
MARK = "<!-- `make docs` writes the rest of this page from the schema. -->\n"


def _alternatives(annotation: Any) -> list[object]:
    """The values and the types that an annotation allows."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return list(parts)
    parts = parts[:1] if origin is Annotated else parts
    return [one for part in parts for one in _alternatives(part)] if parts else [annotation]


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "Required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    return "`{}`".format(json.dumps(value).replace('"', ""))


def _built_in(field: FieldInfo) -> list[str]:
    """Return the names of isotron's own parts, if the key names a registered part."""
    marks = [field, *(mark for part in get_args(field.annotation) for mark in get_args(part))]
    extras = (getattr(mark, "json_schema_extra", None) for mark in marks)
    return next((extra["examples"] for extra in extras if extra), [])


def _meaning(field: FieldInfo) -> str:
    choices = [one for one in _alternatives(field.annotation) if one not in ("auto", NoneType, ...)]
    count = "Any" if get_origin(field.annotation) is tuple else "One"
    is_closed = len(choices) > 1 and all(isinstance(choice, str | int) for choice in choices)
    listed = f"{count} of {', '.join(f'`{choice}`' for choice in choices)}." if is_closed else ""
    if built_in := _built_in(field):
        listed = f"One of {', '.join(f'`{name}`' for name in built_in)}, or a [plugin's](extending.md)."
    return " ".join(f"{listed} {field.description or ''}".split()).replace("|", r"\|")


def _table(section: type[BaseModel], prefix: str = "") -> str:
    rows = [
        f"| `{prefix}{key}` | {_default(field)} | {_meaning(field)} |\n"
        for key, field in section.model_fields.items()
    ]
    return f"| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


def page() -> str:
    """The introduction as it stands, and the tables as they should."""
    parts = [f"## {name}\n\n{_table(type(section), f'{name}.')}" for name, section in Config()]
    parts += [
        "## Sources\n\nA source in `data.train`, `data.val`, `data.test` or a stage has these keys.\n",
        _table(Source),
        "## Stages\n\nEach item of `data.stages` has these keys.\n",
        _table(Stage),
        "## Rewards\n\nEach item of `objective.rewards` is a name, or has these keys.\n",
        _table(Reward),
    ]
    return "\n".join([PAGE.read_text("utf-8").partition(MARK)[0] + MARK, *parts])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
