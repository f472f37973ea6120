"""Reads another tool's keys one by one, so that each is translated, listed as unused, or refused."""

from difflib import get_close_matches
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from isotron.config.validation import explain
from isotron.errors import InputError, suggestion

REQUIRED: Any = ...


class Keys:
    """One section of another tool's config, which tracks the keys that have been read."""

    def __init__(self, values: Any, path: str = "", unused: list[str] | None = None) -> None:
        if not isinstance(values, dict):
            raise InputError(
                f"{path.rstrip('.')}: found {str(values)[:80]!r}, but it must be keys and values."
            )
        self.values, self.path, self._known = values, path, set[str]()
        self._parts: list[Keys] = []
        self.unused = [] if unused is None else unused
        """This lists the unused keys of the whole file."""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __call__(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return the key's value, converted to `kind`. A missing or null value gives the default."""
        self._known.add(key)
        if key not in self:
            if default is REQUIRED:
                near = get_close_matches(key, self.values.keys() - self._known, n=1)
                hint = f" Is {near[0]} a misspelling of it?" if near else ""
                raise InputError(f"{self.path}{key} is missing.{hint}")
            return default
        try:
            return TypeAdapter(kind).validate_python(self.values[key])
        except ValidationError as failure:
            raise InputError(explain(self.path + key, failure.errors())) from None

    def choice(self, key: str, choices: tuple[str, ...], default: Any = None) -> Any:
        """Return the one of `choices` that the key's value matches, ignoring case."""
        found = self(key, str, default)
        if match := next((choice for choice in choices if choice.lower() == str(found).lower()), None):
            return match
        if found is not None:
            self.refuse(key, f"found {found!r}, but it must be {' or '.join(choices)}")
        return None

    def section(self, key: str, required: bool = False) -> "Keys":
        """Return a nested section, which is empty if it is absent and not required."""
        return self.part(self(key, Any, REQUIRED if required else {}), key)

    def part(self, values: Any, name: str) -> "Keys":
        """Wrap nested values as a section, whose keys `check_unknown` then checks too."""
        self._parts.append(part := Keys(values, f"{self.path}{name}.", self.unused))
        return part

    def ignore(self, *keys: str) -> None:
        """Mark keys as known, and list those that are set as unused."""
        self._known.update(keys)
        self.unused += [self.path + key for key in keys if key in self]

    def accept(self, *keys: str) -> None:
        """Mark keys as known, without listing them as unused."""
        self._known.update(keys)

    def refuse(self, key: str, why: str) -> NoReturn:
        raise InputError(f"{self.path}{key}: {why}.")

    def check_unknown(self) -> None:
        for key in self.values.keys() - self._known:
            raise InputError(f"{self.path}{key} is not a key of nanotron's.{suggestion(key, self._known)}")
        for part in self._parts:
            part.check_unknown()
