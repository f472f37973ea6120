"""Loads a validated config from a file or a recipe, and from overrides."""

import json
import os
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from isotron import plugins
from isotron.charsets import decode
from isotron.config.compat.nanogpt import Settings, from_nanogpt
from isotron.config.compat.nanotron import from_nanotron, is_nanotron, without_nulls
from isotron.config.families import family_named
from isotron.config.fields import as_list
from isotron.config.learning_rates import shown_values
from isotron.config.model import PART_KINDS
from isotron.config.resume import execution_keys, given_keys
from isotron.config.run_file import RUN_CONFIG, RunRecord, reset_to_auto, split_record
from isotron.config.schema import LENGTH_KEYS, TEMPLATES, Config
from isotron.config.shape import with_preset
from isotron.config.syntax import Overrides, as_arguments, dump_yaml, parse_override, parse_yaml
from isotron.config.validation import KEYS, unknown_key, validate
from isotron.config.variables import expanded, with_variables
from isotron.errors import InputError, notice, suggestion

RECIPES = Path(__file__).parent.parent / "recipes"
_ALSO_OURS = {"device": "system.device", "compile": "system.compile", "dtype": "system.precision"}
_LENGTHS = tuple(f"train.{key}" for key in (*LENGTH_KEYS, "minutes"))
_SHAPE = tuple(
    f"model.{key}"
    for key in (
        "preset",
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "intermediate_size",
    )
)
_MOST_BYTES = 2**22
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "JOB_ID")


def load_config(
    source: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    *,
    skip_unused_config_keys: bool = False,
    skip_null_keys: bool = False,
) -> Config:
    """Read a bundled recipe or a file, and apply `section.key=value` overrides to it.

    The file is isotron's YAML, nanotron's, or nanoGPT's Python, whose `--key=value` flags may be among the
    overrides. The two options skip a YAML file's unknown sections and its null values.
    """
    path, overrides = None if source is None else _locate(os.fspath(source)), as_arguments(overrides)
    theirs = [
        item for item in overrides if item.startswith("--") or ("=" not in item and item.endswith(".py"))
    ]
    overrides = [item for item in overrides if item not in theirs]
    if path and path.suffix != ".py":
        if theirs:
            raise InputError(
                f"{theirs[0]} is neither an option nor an override. With {source}, write section.key=value."
            )
        values = _from_yaml(path, overrides, skip_unused_config_keys, skip_null_keys)
    else:
        values = _from_nanogpt([*filter(None, [path]), *theirs], overrides) if path or theirs else {}
    config = _completed(apply_overrides(values, overrides))
    if config.run.dir == "auto" and path:
        return config.updated({"run.dir": f"runs/{path.stem}"})
    return config


def with_overrides(config: Config, overrides: list[str]) -> Config:
    """Apply further overrides to a config that is loaded already."""
    return _completed(apply_overrides(config.model_dump(mode="json", exclude_unset=True), overrides))


def _completed(values: dict[str, Any]) -> Config:
    check_parts(config := validate(values))
    return with_template_text(with_preset(with_variables(config)))


def _from_yaml(path: Path, overrides: list[str], skip_sections: bool, skip_nulls: bool) -> dict[str, Any]:
    text, repeats = _text(path), list[str]()
    values, record = _values(text, path, repeats)
    values = without_nulls(values) if skip_nulls else values
    if is_nanotron(values):
        for repeat in repeats:
            notice(f"{repeat} The last value counts.")
        return from_nanotron(values, skip_sections)
    if repeats:
        raise InputError(f"{repeats[0]} Keep one.")
    if unknown := [name for name in values if skip_sections and name not in Config.model_fields]:
        notice(f"These sections are skipped: {', '.join(unknown)}.")
        values = {name: section for name, section in values.items() if name not in unknown}
    if path.name == RUN_CONFIG and record:
        # A run's own config refers to the folder that holds it, even if that folder has moved.
        values = apply_overrides(values, [f"run.dir={json.dumps(str(path.parent), ensure_ascii=False)}"])
        if not any(override.startswith("run.dir=") for override in overrides):
            values = reset_to_auto(values, record)
    return values


def _from_nanogpt(arguments: list[Path | str], overrides: list[str]) -> dict[str, Any]:
    settings = Settings()
    for argument in arguments:
        if isinstance(argument, str) and argument.startswith("--"):
            settings.add_flag(argument)
        else:
            settings.add_file(_text(Path(argument)), str(argument))
    if all(str(argument).startswith("--") for argument in arguments):
        if overrides and settings.given.keys() <= _ALSO_OURS.keys():
            ours = _ALSO_OURS[key := next(iter(settings.given))]
            raise InputError(
                f"--{key} is a flag of nanoGPT's, and would bring all its defaults. Write {ours}=VALUE."
            )
        notice("These are nanoGPT's flags, so nanoGPT's defaults apply to the rest.")
    return from_nanogpt(settings, dict(map(parse_override, overrides)))


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


def from_run_config(text: str, origin: str, given: Config) -> Config:
    """Parse the `config.yaml` text of a run stored elsewhere, and apply the keys that `given` sets."""
    return based_on(validate(reset_to_auto(*_values(text, Path(origin)))), given)


def with_stored_defaults(config: Config, text: str, origin: str) -> Config:
    """Keep the execution defaults that a run started with, even if this release has changed them.

    `text` is the run's `config.yaml`. A key that the last command set, and this one does not, goes back to
    this release's default.
    """
    try:
        values, record = _values(text, Path(origin))
        before = validate(reset_to_auto(values, record)).flat()
    except InputError:  # A resume needs only the checkpoint, and rewrites this file.
        return config
    if not record or record.overridden is None:
        return config
    now, chosen = config.flat(), {*given_keys(config), *record.overridden}
    keys = [
        key for key in execution_keys(config) if key not in chosen and now[key] not in ("auto", before[key])
    ]
    filled = config.updated({key: before[key] for key in keys})
    for key in keys:  # They must still count as defaults at the next start.
        name, _, field = key.partition(".")
        getattr(filled, name).model_fields_set.discard(field)
    return filled


def read_run_file(folder: Path) -> tuple[Config, RunRecord | None]:
    """Read a run's config as it is stored. The plugins that it names need not be loaded."""
    values, record = _values(_text(folder / RUN_CONFIG), folder / RUN_CONFIG)
    return validate(values).updated({"run.dir": str(folder)}), record


def check_parts(config: Config) -> None:
    """Refuse a config that names a part which is not registered."""
    for key, kind, name in _named_parts(config):
        plugins.check(kind, name, key)


def used_parts(config: Config) -> list[tuple[str, str]]:
    """List the kind and the name of each part that a config names, itself or through its family."""
    return [(kind, name) for _, kind, name in _named_parts(config)]


def _named_parts(config: Config) -> list[tuple[str, str, str]]:
    parts = config.named_parts()
    if config.model.family:
        defaults = family_named(config.model.family).defaults
        parts += [
            (f"model.{key}", kind, defaults[key]) for key, kind in PART_KINDS.items() if key in defaults
        ]
    return parts


def based_on(base: Config, given: Config) -> Config:
    """Return `base` with the keys that `given` sets explicitly, except for null `model` keys."""
    values = {f"{name}.{key}": getattr(part, key) for name, part in given for key in part.model_fields_set}
    values = {
        key: value for key, value in values.items() if value is not None or not key.startswith("model.")
    }
    return base.updated(_replacing(values))


def _replacing(given: dict[str, Any]) -> dict[str, Any]:
    """Add nulls, so that a length in any unit replaces the old length, and `model.size` the old shape."""
    replaced = _LENGTHS if any(given.get(key) is not None for key in _LENGTHS) else ()
    return dict.fromkeys(replaced + (_SHAPE if given.get("model.size") else ())) | given


def with_template_text(config: Config) -> Config:
    """Replace the path of a chat template file by its text, since the file may move."""
    given = config.tokenizer.chat_template
    if given in ("auto", *TEMPLATES) or "{{" in given or "{%" in given:
        return config
    try:
        with user_path(expanded("tokenizer.chat_template", given)).open("rb") as file:
            data = file.read(_MOST_BYTES)
    except (OSError, ValueError):
        raise InputError(
            f"tokenizer.chat_template: {given} is not a file that can be read, nor Jinja text, "
            f"nor one of {', '.join(TEMPLATES)}." + suggestion(given, TEMPLATES)
        ) from None
    if len(data) == _MOST_BYTES:
        raise InputError(f"tokenizer.chat_template: {given} is larger than the limit of 4 MiB.")
    text = re.sub(r"\r\n?", "\n", decode(data, f"tokenizer.chat_template: {given}"))
    if "{{" not in text:
        raise InputError(
            f"tokenizer.chat_template: {given} is not a Jinja template, since it writes no value."
        )
    return config.updated({"tokenizer.chat_template": text})


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded. A name such as `~notes`, which is no user's home, is unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def apply_overrides(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, value in map(parse_override, overrides):
        if key not in KEYS:
            whole_section = f"{key} is a section. Set its keys one by one, as {key}.key=value."
            raise InputError(whole_section if key in Config.model_fields else unknown_key(key))
        if given.get(key, value) != value:
            notice(f"{key} is overridden more than once. The last value counts.")
        given[key] = value
    given = _replacing(given)
    stages = given.get("data.stages")
    if any(isinstance(stage, dict) and stage.get("start_step") == "1" for stage in as_list(stages)):
        given = {"data.train": None} | given  # Stages that start at the first step replace the file's data.
    values = dict(values)
    for dotted, value in given.items():
        name, key = dotted.split(".")
        if isinstance(section := values.get(name) or {}, dict):
            values[name] = section | {key: value}
    return values


def to_yaml(config: Config) -> str:
    return dump_yaml(shown_values(config))


def with_run_dir(config: Config) -> Config:
    """Name the run folder, and expand `~`, `%date` and `%jobid` in it."""
    folder = config.run.dir
    if folder == "auto":
        stages = config.data.timeline()
        path = re.split(r"[*?\[]", stages[0].train[0].path)[0] if stages else ""
        name = re.sub(r"[^\w-]+", "-", Path(path).absolute().name.split(".")[0]).strip("-")
        folder = f"runs/{name or 'run'}"
    job = next((os.environ[name] for name in _JOB_VARIABLES if os.environ.get(name)), f"local{os.getpid()}")
    folder = folder.replace("%date", datetime.now().strftime("%Y-%m-%d_%H-%M-%S")).replace("%jobid", job)
    return config.updated({"run.dir": str(user_path(folder))})


def _locate(source: str) -> Path:
    known, path = recipes(), Path(source)
    if path.exists() and not path.is_dir():
        return path
    if source in known:
        return known[source]
    if path.is_dir():
        stored = path / RUN_CONFIG
        meant = (
            f"To resume that run, give {stored}"
            if stored.is_file()
            else f"For data, write data.train={source}"
        )
        raise InputError(f"{source} is a folder, not a config. {meant}")
    hint = suggestion(source, known) or f" The recipes are: {', '.join(known)}."
    raise InputError(f"{source} is neither a config file nor a recipe.{hint}")


def _not_a_config(path: Path) -> InputError:
    return InputError(f"{path} is not a config of sections and keys. For data, write data.train={path}")


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) == _MOST_BYTES or path.suffix in (".txt", ".md", ".jsonl", ".csv", ".parquet", ".bin"):
        raise _not_a_config(path)
    return decode(raw, path)


def _values(
    text: str, path: Path, repeats: list[str] | None = None
) -> tuple[dict[str, Any], RunRecord | None]:
    values = parse_yaml(text, str(path), repeats)
    if not isinstance(values, dict | None):
        raise _not_a_config(path)
    return split_record(values or {}, text, path)
