"""Trains the constant phase once for points that differ only in their length or their decay.

The point with the longest constant phase pauses where another's ends. A copy of its folder is then just what
that other point would have left if it had been stopped there, and it resumes from it.
"""

import shutil
import uuid
from collections import defaultdict
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from isotron import atomic
from isotron.checkpoint import Store
from isotron.checkpoint.store import LOCK, RUN_ID
from isotron.config.run_file import RUN_CONFIG, run_file_text
from isotron.config.schema import LENGTH_KEYS
from isotron.errors import some
from isotron.report.history import shown_settings
from isotron.tools.sweep.points import Point

_AFTER_THE_FORK = (
    "run.dir",
    *(f"train.{key}" for key in LENGTH_KEYS),
    *(f"schedule.{key}" for key in ("plateau_steps", "decay", "decay_steps", "min_lr_ratio")),
    *(f"schedule.cooldown_{key}" for key in ("steps", "after", "start")),
)


def fork_step(point: Point) -> int:
    """Return the last step that the point has in common with any longer one."""
    assert point.resolved
    return int(min(point.resolved.schedule.constant_until, point.resolved.train.steps - 1))


def saved_step(point: Point) -> int:
    whole = Store(point.folder).whole()
    return whole[-1].manifest.step if whole else 0


def _before_the_fork(values: dict[str, Any]) -> dict[str, bytes]:
    return {key: to_json(value) for key, value in values.items() if key not in _AFTER_THE_FORK}


def followers(points: list[Point]) -> dict[str, list[Point]]:
    """Return the points that can start from a copy of another, by that one's name, in order of forks."""
    families: dict[tuple[bytes, ...], list[Point]] = defaultdict(list)
    for point in points:
        if point.resolved and point.can_share:
            families[tuple(_before_the_fork(point.resolved.written.flat()).values())].append(point)
    found = {}
    for family in families.values():
        *others, trunk = sorted(family, key=fork_step)
        assert trunk.resolved
        earliest = max(trunk.first_step + 1, saved_step(trunk), trunk.resolved.schedule.warmup_steps + 1)
        if new := [one for one in others if not one.folder.exists() and fork_step(one) >= earliest]:
            found[trunk.name] = new
    return found


def sharing_advice(points: list[Point]) -> str | None:
    """Name the derived settings that keep points which were given only other lengths from sharing steps."""
    firsts, differing = dict[tuple[bytes, ...], dict[str, bytes]](), dict[str, None]()
    for point in points:
        if (resolved := point.resolved) and point.can_share and not point.folder.exists():
            if fork_step(point) <= resolved.schedule.warmup_steps:
                continue
            own = _before_the_fork(resolved.written.flat())
            first = firsts.setdefault(tuple(_before_the_fork(shown_settings(point.config)).values()), own)
            differing |= dict.fromkeys(key for key in own if own[key] != first[key])
    differing.pop("schedule.warmup_start", None)
    if not differing or any(key.startswith("model.") for key in differing):
        return None
    return (
        f"Each length has derived its own {some(differing, 5)}. "
        "If you set these, points that differ only in length train their constant phase once."
    )


def fork(trunk: Point, point: Point) -> None:
    """Give the point a copy of the trunk's run, as its own."""
    assert point.resolved
    config, run_id = point.resolved.written, uuid.uuid4().hex[:12]
    for left in point.folder.parent.iterdir():  # A kill may have cut an earlier copy short.
        if left.name.endswith(atomic.PARTIAL) and left.name.rsplit(".", 2)[0] == f".{point.name}":
            shutil.rmtree(left, ignore_errors=True)
    with atomic.new_folder(point.folder) as copy:
        hidden = shutil.ignore_patterns(LOCK, f"*{atomic.PARTIAL}", Path(config.system.stop_file).name)
        shutil.copytree(trunk.folder, copy, ignore=hidden, dirs_exist_ok=True)
        for found in (store := Store(copy)).whole():
            store.amend(found.manifest.step, {"config": config.model_dump(mode="json"), "run_id": run_id})
        atomic.write_text(copy / RUN_ID, run_id)
        atomic.write_text(copy / RUN_CONFIG, run_file_text(config, point.config))
