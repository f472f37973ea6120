"""A sweep's points: their configs and folders, their place in its record, and their validation."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from isotron import plugins
from isotron.checkpoint import Store
from isotron.config import Config, ResolvedConfig
from isotron.config.grid import SEED_KEYS
from isotron.config.layout import ParallelDims, check_layout
from isotron.config.learning_rates import earlier_defaults, left_to_the_batch, shown_values
from isotron.config.loading import read_run_file
from isotron.config.resume import BY_CONTENT, ChangedRunError, is_allowed, says_what_is_learned
from isotron.config.run_file import is_run_folder
from isotron.config.syntax import as_arguments
from isotron.config.validation import validate
from isotron.errors import InputError, IsotronError, collected_notices, notice, without_secrets
from isotron.eval.evaluator import Evaluator
from isotron.interop.reading import check_weights
from isotron.report.experiment import label, value_text
from isotron.report.history import shown_settings
from isotron.report.sweep_folder import (
    REPORT,
    RESULTS,
    StoredPoint,
    SweepRecord,
    Value,
    is_number,
    is_sweep_folder,
)
from isotron.report.trackers import check_trackers
from isotron.training.folder import check_folder
from isotron.training.prepare import prepare_from
from isotron.training.resuming import with_stored_config
from isotron.training.system import machine, memory_needed, with_system
from isotron.training.trials import check_plugins

ConfigLoader = Callable[[list[str]], Config]
"""This returns the sweep's config with further overrides."""
_LONGEST_NAME = 120
_SCORING = ("eval.sequences", "eval.answers", "eval.answer_tokens", "eval.task_items", "eval.fewshot")
_NOT_TRAINING = ("eval.only", "log.benchmark_csv")


@dataclass
class Point:
    """One run of the grid."""

    values: dict[str, Value]
    config: Config
    name: str = ""
    resolved: ResolvedConfig | None = None
    """Validation sets this, unless the point has finished training."""
    memory: float = 0
    """This is the estimated memory of each of its processes, in bytes."""
    can_share: bool = False
    """If true, it may share its first steps with other points, as `sharing.py` describes."""
    first_step: int = 0
    """A new run starts after this step, which is its parent's for a branch."""

    @property
    def label(self) -> str:
        return label(self.values)

    @property
    def folder(self) -> Path:
        return Path(self.config.run.dir)


@contextmanager
def naming_point(name: str, notes: dict[str, list[str]]) -> Iterator[None]:
    """Name the point in an error, and add it to `notes` under each note that it causes."""
    try:
        with collected_notices(logging.WARNING) as said:
            yield
    except Exception as raised:
        if not isinstance(error := plugins.explained(raised), IsotronError):
            raise
        kind = InputError if isinstance(error, InputError) else type(error)
        raise kind(f"The point {name} cannot run, so none was started. {error}") from None
    for note in said:
        if name not in notes.setdefault(note, []):
            notes[note].append(name)


def load_points(load: ConfigLoader, grid: list[dict[str, Any]], notes: dict[str, list[str]]) -> list[Point]:
    points = []
    for given in grid:
        texts: dict[str, Value] = {key: _as_text(value) for key, value in given.items()}
        with naming_point(label(texts), notes):
            config = load(as_arguments(given))
            if used := next((key for key in _NOT_TRAINING if config.flat()[key]), None):
                raise InputError(f"{used} trains nothing, so a sweep would have nothing to compare.")
        typed = shown_settings(config)
        points.append(Point({key: _plainer(typed[key], texts[key]) for key in given}, config))
    return points


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False).replace('"', "")
    return without_secrets(text) if "://" in text else text


def _plainer(typed: Value, text: Value) -> Value:
    """Prefer a number as the config has read it, and anything else as the user wrote it."""
    return text if isinstance(typed, str) else typed


def check_out(folder: Path) -> None:
    """Refuse a folder in which a sweep's files would replace others."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(
            f"--out: {folder} cannot be made, since {nearest} is not a folder that can be written."
        )
    if is_run_folder(folder):
        raise InputError(f"--out: {folder} holds a run. A sweep needs a folder of its own.")
    taken = [name for name in (RESULTS, REPORT) if os.path.lexists(folder / name)]
    if taken and not is_sweep_folder(folder):
        raise InputError(f"--out: {folder} holds a {taken[0]} that is not a sweep's. Choose another folder.")


def register_points(record: SweepRecord, base: Config, points: list[Point], folder: Path) -> SweepRecord:
    """Give each point its name and its folder, and return the record with the new ones added.

    A point is known by the values of every key that was ever swept, so a grid may gain values and keys.
    """
    keys = list(dict.fromkeys([*record.keys, *points[0].values]))
    try:
        if record.points:
            _check_same_base(validate(record.base), base, keys, folder)
    except InputError:
        if any(is_run_folder(folder / old.name) for old in record.points):
            raise
        record, keys = SweepRecord(), list(points[0].values)  # The earlier command has trained nothing.

    def identity(config: Config) -> str:
        values = shown_values(config)
        return json.dumps([values[name][field] for name, field in (key.split(".") for key in keys)])

    def whole(values: dict[str, Value], config: Config) -> dict[str, Value]:
        known = shown_settings(config) | values
        return {key: known[key] for key in keys}

    stored, seen = {}, dict[str, Point]()
    for old in record.points:
        config = validate(old.given)
        stored[identity(config)] = old.model_copy(update={"values": whole(old.values, config)})
    for point in points:
        if (twin := seen.setdefault(own := identity(point.config), point)) is not point:
            raise InputError(f"--grid: the point {twin.label} is there twice. Keep one of the equal values.")
        if own not in stored:
            name = _free_name(point.values, {one.name.lower() for one in stored.values()})
            given = point.config.model_dump(mode="json", exclude_unset=True)
            stored[own] = StoredPoint(name=name, values=whole(point.values, point.config), given=given)
        point.name = stored[own].name
        point.config = _placed(point.config, folder, point.name)
    shared = base.model_dump(mode="json", exclude_unset=True)
    return SweepRecord(keys=keys, base=shared, points=list(stored.values()))


def _check_same_base(before: Config, now: Config, swept: list[str], folder: Path) -> None:
    """Refuse a changed setting that is not swept, which `results.csv` would not show."""
    old, new = shown_settings(before), shown_settings(now)
    for key in (key for key in new if says_what_is_learned(key) or key in _SCORING):
        if old[key] != new[key] and key not in (*swept, *BY_CONTENT) and not is_allowed(now, key):
            was, becomes = value_text(old[key]), value_text(new[key])
            raise InputError(
                f"{folder} holds a sweep in which {key} was {was}, and it is now {becomes}. "
                f"Choose another --out, or set it with --grid '{key}=[{becomes}]' in place of an override."
            )


def keep_earlier_defaults(record: SweepRecord, points: list[Point], folder: Path) -> None:
    """Give new points the defaults of the release that began the sweep, so that all its points compare."""
    kept: dict[str, Any] = {}
    for old in record.points:
        if is_run_folder(folder / old.name):
            kept |= earlier_defaults(validate(old.given), read_run_file(folder / old.name)[0])
    used: dict[str, Any] = {}
    for point in (point for point in points if not Store(point.folder).folders()):
        used |= (own := {key: kept[key] for key in left_to_the_batch(point.config) if key in kept})
        point.config = point.config.updated(own)
    for key, value in used.items():
        notice(
            f"{key} stays {json.dumps(value)}, as in the sweep's earlier points. A new sweep would derive it."
        )


def check_same_data(record: SweepRecord, points: list[Point], folder: Path) -> None:
    """Refuse data that differs from the earlier points'. It prepares a resume of one of them to find out."""
    if any(Store(point.folder).folders() for point in points):
        return  # Validating a point that has a checkpoint compares the data too.
    values = points[0].config.flat()
    shared = {key: values[key] for key in BY_CONTENT if key not in record.keys}
    for old in record.points:
        if checkpoint := Store(folder / old.name).latest(verify=False):
            allowed = {"checkpoint.allow_changes": points[0].config.checkpoint.allow_changes}
            config = _placed(validate(old.given).updated(shared | allowed), folder, old.name)
            try:
                with collected_notices():
                    prepare_from(with_stored_config(config), checkpoint)
            except ChangedRunError as error:
                changes = "".join(line for line in str(error).splitlines(True) if line.startswith(" "))
                raise InputError(
                    f"{folder} holds a sweep on other data:\n{changes}Choose another --out."
                ) from None
            return


def _free_name(values: dict[str, Value], taken: set[str]) -> str:
    plain: dict[str, Value] = {
        key: value if is_number(value) else re.sub(r"[^\w.]+", "-", value_text(value)).strip("-.")
        for key, value in sorted(values.items(), key=lambda item: item[0] in SEED_KEYS)
    }
    stem = label(plain, ",").encode()[:_LONGEST_NAME].decode(errors="ignore")
    names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(taken) + 2))
    return next(name for name in names if name.lower() not in taken)


def _placed(config: Config, folder: Path, name: str) -> Config:
    """Add the point's name to its run folder, its remote, its W&B name and its TensorBoard folder."""
    log, remote = config.log, config.checkpoint.remote
    places = {"run.dir": str(folder / name)}
    places |= {"checkpoint.remote": f"{remote.rstrip('/')}/{name}"} if remote else {}
    places |= {"log.wandb_name": f"{log.wandb_name}/{name}"} if log.wandb_name else {}
    places |= {"log.tensorboard": f"{log.tensorboard}/{name}"} if isinstance(log.tensorboard, str) else {}
    return config.updated(places)


def check_point(point: Point, device: torch.device, layout: ParallelDims, tried: set[str]) -> None:
    """Do what a run does before its first step, which tokenizes new data.

    `tried` has the combinations of model, plugins and layout that have passed their check already.
    """
    check_folder(point.folder)
    check_trackers((config := with_stored_config(point.config)).log)
    checkpoint = Store(point.folder).latest(verify=False)
    prepared = prepare_from(config, checkpoint, machine(device, layout), check_weights)
    if prepared.is_finished and not config.checkpoint.remote:  # A remote may still lack its last upload.
        return
    check_layout(layout, prepared.config.written)
    point.resolved = resolved = with_system(
        prepared.config, device, layout, layout.size, prepared.teacher_arch
    )
    point.memory = memory_needed(resolved, device, layout, prepared.teacher_arch)
    if (parts := repr((resolved.model, resolved.written.named_parts(), layout))) not in tried:
        check_plugins(prepared.config, device, resolved.system.precision, layout)
        tried.add(parts)
    Evaluator(prepared.config, prepared.corpus, prepared.loader, prepared.context, sampling=True)
    is_observed = config.log.wandb or config.log.tensorboard or config.log.callbacks or config.profile.start
    is_plain = not (prepared.awaits_timing or config.checkpoint.remote or config.objective.records)
    point.first_step = prepared.cursor.step if not checkpoint else 0
    point.can_share = is_plain and not is_observed
