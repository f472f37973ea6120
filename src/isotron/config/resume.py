"""Decides which settings a resumed run takes from its stored config, and which changes it refuses."""

import hashlib
import textwrap
from collections.abc import Iterable

from pydantic_core import to_json

from isotron.config.fields import is_unset
from isotron.config.learning_rates import derives_betas
from isotron.config.model import WHEN_NULL
from isotron.config.objective import OF_A_LOSS, ObjectiveConfig
from isotron.config.presets import PRESETS
from isotron.config.schema import LENGTH_KEYS, Config
from isotron.config.shape import has_grown
from isotron.errors import InputError, notice

_LEARNING = ("model", "lora", "tokenizer", "data", "train", "objective", "optimizer", "schedule", "guard")
_WITHOUT_EFFECT = ("model.preset", "tokenizer.max_unknown")
# These are compared by fingerprint, not by path, so that data may move between machines.
BY_CONTENT = ("data.train", "data.val", "data.test", "data.stages", "tokenizer.name")
_LENGTHS = tuple(f"train.{key}" for key in LENGTH_KEYS)


class ChangedRunError(InputError):
    """The run folder holds a run whose settings differ in a way that affects learning."""


def says_what_is_learned(key: str) -> bool:
    return key == "run.seed" or (key.partition(".")[0] in _LEARNING and key not in _WITHOUT_EFFECT)


def given_keys(config: Config) -> set[str]:
    """Return the keys that a file, an override or a preset has set."""
    return {f"{name}.{key}" for name, section in config for key in section.model_fields_set}


def execution_keys(config: Config) -> list[str]:
    """Return the keys that say how a run executes, and not what it learns or where it is."""
    return [key for key in config.flat() if not key.startswith(("run.", *(f"{name}." for name in _LEARNING)))]


def sets_only_paths(config: Config) -> bool:
    """Return whether data, tokenizer and `init_from` are the only learning settings that the config sets."""
    return set(filter(says_what_is_learned, given_keys(config))) <= {*BY_CONTENT, "model.init_from"}


def with_stored_values(config: Config, stored: Config) -> Config:
    """Give each key that affects learning, and that the user did not set, the value that the run has had.

    So neither a newer release's default nor its version of a preset changes a run that has begun.
    """
    given, now, before = given_keys(config), config.flat(), stored.flat()
    if config.model.preset == stored.model.preset:
        preset = PRESETS.get(config.model.preset or "", {})
        from_preset = (f"model.{key}" for key, value in preset.items() if now[f"model.{key}"] == value)
        given -= {key for key in from_preset if not is_allowed(config, key)}
    if has_grown(config.model.vocab_size, stored):  # `inherit` takes the grown size.
        given.add("model.vocab_size")
    kept = {
        key: before[key]
        for key in filter(says_what_is_learned, now)
        if key not in (*given, *BY_CONTENT, *_LENGTHS) and now[key] != before[key]
    }
    for key, value in kept.items():
        if not is_unset(now[key]) and not (key == "optimizer.betas" and derives_betas(config)):
            notice(
                f"{key} stays {_shown(value)}, as in the stored run. A new run would have {_shown(now[key])}."
            )
    return config.updated({key: value for key, value in kept.items() if not _is_derived(key, now[key])})


def _is_derived(key: str, value: object) -> bool:
    """Return whether `inherit` fills this key, which may take more than copying it."""
    return value == "auto" or (value is None and key.startswith(("model.", "train.")))


def inherit(config: Config, stored: Config, same_hardware: bool) -> Config:
    """Fill the config's unset keys with the values that the run's first start derived."""
    values, before = config.flat(), stored.flat()

    def inherits(key: str) -> bool:
        if key in _LENGTHS:
            return not config.train.has_length or config.ends_with_cooldown
        if key == "optimizer.betas":
            return derives_betas(config)
        if key in ("system.dp", "system.pipeline_schedule"):
            return False
        if key in OF_A_LOSS and config.objective.loss not in ("auto", stored.objective.loss):
            return False
        if key.startswith("model.") or key == "train.minutes":
            return is_unset(values[key])
        return values[key] == "auto" and (says_what_is_learned(key) or same_hardware)

    if (scaling := config.model.rope_scaling) and stored.model.rope_scaling:
        original = stored.model.rope_scaling.original_max_position_embeddings
        config = config.updated({"model.rope_scaling": scaling.extending(original)})
    rows = config.model.vocab_size  # A run's embedding may have grown for its tokenizer, or for its template.
    if has_grown(rows, stored) or (rows and stored.model.init_from and rows < (stored.model.vocab_size or 0)):
        config = config.updated({"model.vocab_size": stored.model.vocab_size})
    return config.updated({key: before[key] for key in values if inherits(key)})


def settings_hash(given: Config) -> str:
    """Hash the settings that affect learning, so that a `train.minutes` run recognises its own command."""
    # Keys that config format 1 lacks count only when they are set, so that its hashes still match.
    later = {
        **{f"model.{key}": None for key in WHEN_NULL},
        **{f"objective.{key}": value for key, value in ObjectiveConfig()},
        "train.flops": None,
        "schedule.cooldown_steps": None,
        "schedule.cooldown_after": "auto",
        "schedule.cooldown_start": "auto",
        "lora.init": "new",
        "lora.dropout": 0.0,
        "lora.quantize": None,
        "optimizer.lr_scale": 1.0,
        "data.read_version": "auto",
        "tokenizer.add_bos": "auto",
    }
    asked = {key: value for key, value in given.flat().items() if says_what_is_learned(key)}
    asked = {key: value for key, value in asked.items() if (key, value) not in later.items()}
    return hashlib.sha256(to_json(asked)).hexdigest()[:16]


def is_allowed(config: Config, key: str) -> bool:
    """Return whether `checkpoint.allow_changes` lists this key or its section."""
    return bool({key, key.partition(".")[0]} & set(config.checkpoint.allow_changes))


def changed_settings(config: Config, stored: Config) -> dict[str, str]:
    """Describe the change to each key that affects learning. Making the run longer is not a change."""
    now, before = config.flat(), stored.flat()
    changes = {}
    for key in filter(says_what_is_learned, now):
        if key in BY_CONTENT or now[key] == before[key]:
            continue
        if key in _LENGTHS and (key != "train.steps" or now[key] is None or now[key] > before[key]):
            continue
        if key != "optimizer.clip" or now[key] or before[key]:
            changes[key] = f"was {_shown(before[key])}, is now {_shown(now[key])}"
    return changes


def _shown(value: object) -> str:
    return textwrap.shorten(to_json(value).decode(), 200, placeholder=" ...")


def refuse_changes(config: Config, changes: dict[str, str]) -> None:
    refused = [key for key in changes if not is_allowed(config, key)]
    if refused:
        lines = "".join(f"\n  {key}: {changes[key]}" for key in refused)
        raise ChangedRunError(
            f"{config.run.dir} holds a run that was started with other settings:{lines}\n"
            f"Set run.dir to start a new run, or resume with {allowing(config, refused)}"
        )


def allowing(config: Config, keys: Iterable[str]) -> str:
    return f"'checkpoint.allow_changes=[{','.join([*config.checkpoint.allow_changes, *keys])}]'"
