"""Parses a sweep's grids, and lists the combinations of their values, which are the sweep's points."""

import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from isotron.config.syntax import as_arguments, parse_override
from isotron.config.validation import KEYS, unknown_key
from isotron.errors import InputError

Grids = Iterable[str] | Mapping[str, Iterable[Any]]
"""Grids are `section.key=[A, B]` strings, or a mapping from a key to its values.

Keys that are joined by commas change together, and each value is then a list with an item for each key.
"""

SEED_KEYS = ("run.seed", "data.seed")
MOST_POINTS = 10_000
_EXAMPLE = "as in --grid 'optimizer.lr_scale=[0.5, 1, 2]'"


def grid_points(grids: Grids) -> list[dict[str, Any]]:
    """Return each combination of the grids' values, by key. The last grid changes fastest."""
    if isinstance(grids, Mapping):
        grids = {key: _listed(values) for key, values in grids.items()}
    if not (axes := [_axis(text) for text in as_arguments(grids)]):
        raise InputError(f"A sweep needs a grid, {_EXAMPLE}.")
    keys = [key for axis in axes for key in axis[0]]
    if twice := next((key for key in keys if keys.count(key) > 1), None):
        raise InputError(f"--grid: {twice} has two grids. List all of its values in one.")
    if (count := math.prod(map(len, axes))) > MOST_POINTS:
        raise InputError(f"--grid: these grids span {count:,} points, and a sweep takes {MOST_POINTS:,}.")
    return [{key: value for part in parts for key, value in part.items()} for parts in product(*axes)]


def _listed(values: Any) -> Any:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else values


def _axis(text: str) -> list[dict[str, Any]]:
    names, _, listed = text.partition("=")
    keys = [name.strip() for name in names.split(",")]
    for key in keys:
        if key not in KEYS:
            raise InputError(f"--grid: {unknown_key(key)}")
        if key == "run.dir":
            raise InputError("--grid: run.dir is not swept, since each point gets a folder under --out.")
    values = parse_override(f"--grid {names}={listed.strip()}")[1]
    if not isinstance(values, list) or not values:
        raise InputError(f"--grid: {names} needs a list of values, in quotes for the shell, {_EXAMPLE}.")
    if len(keys) == 1:
        return [{keys[0]: value} for value in values]
    if not all(isinstance(row, list) and len(row) == len(keys) for row in values):
        raise InputError(
            f"--grid: each value of {names} must be a list of {len(keys)}, as in [[1, 2], [3, 4]]."
        )
    return [dict(zip(keys, row, strict=True)) for row in values]
