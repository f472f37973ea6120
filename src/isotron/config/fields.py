"""The value types of config keys. YAML scalars arrive as text, and each key's type converts its own."""

import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from isotron.plugins import BUILT_IN

T = TypeVar("T")
Auto = Literal["auto"]
MOST_PARTS = 4096
"""A model may have this many layers or loops, and a layer this many heads or experts."""
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*([dhms])"


class Section(BaseModel):
    """The base of config sections: frozen, with unknown keys refused and docstrings as descriptions."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value)  # Otherwise it would be accepted as 0 or 1.
    if not isinstance(value, str):
        return value
    try:
        number = Decimal(value)
    except InvalidOperation:
        return value
    if number.is_nan():
        return value
    whole = number.is_finite() and number.adjusted() < 19 and number == number.to_integral_value()
    return int(number) if whole else float(number)


def abbreviated(key: str) -> BeforeValidator:
    """Let a key take a count such as `20M` too."""

    def count(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if found := re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\d{1,2})?) ?([kmbt]?)", value.lower()):
            return round(Decimal(found[1]) * _MULTIPLES[found[2]]) if found[2] else _number(found[1])
        if isinstance(_number(value), str):
            raise ValueError(f"{key}: found {value!r}, but it must be a count such as 500k, 20M or 1.5B.")
        return value

    return BeforeValidator(count, json_schema_input_type=int | str)


def as_list(value: Any) -> Any:
    """Wrap a single item in a list, and leave a list or a tuple as it is."""
    return value if isinstance(value, list | tuple) else [value]


def _seconds(value: Any) -> Any:
    """Parse `90m`, `1h30m`, `23:50:00` or Slurm's `2-00:00:00` into seconds. A bare number is seconds."""
    if isinstance(value, str) and (clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", value)):
        return sum(
            int(part or 0) * size for part, size in zip(clock.groups(), _SECONDS.values(), strict=True)
        )
    if isinstance(value, str) and re.fullmatch(rf"(?:{_AMOUNT}\s*)+", value):
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_AMOUNT, value))
    if isinstance(number := _number(value), str):
        raise ValueError(
            f"system.time_limit: found {value!r}, but it must be a time such as 90m, 2h or 23:50:00."
        )
    return number


def unescaped(text: str) -> str:
    """Read `\\n` as a newline and `\\t` as a tab, which are hard to type in a shell."""
    return text.replace("\\n", "\n").replace("\\t", "\t")


AsNumber = BeforeValidator(_number)
Count = Annotated[int, Field(ge=1), AsNumber]
Whole = Annotated[int, Field(ge=0), AsNumber]
Width = Annotated[int, Field(ge=1, le=2**20), AsNumber]
WidthOrZero = Annotated[int, Field(ge=0, le=2**20), AsNumber]
Several = Annotated[int, Field(ge=1, le=MOST_PARTS), AsNumber]
SeveralOrZero = Annotated[int, Field(ge=0, le=MOST_PARTS), AsNumber]
Vocabulary = Annotated[int, Field(ge=1, le=2**24), AsNumber]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), AsNumber]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), AsNumber]
Ratio = Annotated[float, Field(ge=0, le=1), AsNumber]
BelowOne = Annotated[float, Field(ge=0, lt=1), AsNumber]
Share = Annotated[float, Field(gt=0, le=1), AsNumber]
Seconds = Annotated[float, Field(gt=0, le=1e9), BeforeValidator(_seconds, json_schema_input_type=float | str)]
Text = Annotated[str, Field(min_length=1)]
Escaped = Annotated[Text, AfterValidator(unescaped)]
Texts = Annotated[tuple[str, ...], BeforeValidator(as_list, json_schema_input_type=str | list[str])]


def part_name(kind: str) -> Any:
    """Mark a key whose value names a registered part. The schema lists the built-in ones."""
    return Field(min_length=1, json_schema_extra={"examples": list(BUILT_IN[kind])})


def is_unset(value: object) -> bool:
    """Return whether a value is unset (null or `auto`), and so is still to be derived."""
    return value is None or (isinstance(value, str) and value == "auto")


def either(value: T | Auto | None, derived: T) -> T:
    """Return the user's value if it is set, or else the derived one."""
    return derived if is_unset(value) else value  # type: ignore[return-value]
