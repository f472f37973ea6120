"""Finds the parent that `checkpoint.branch_from` names, and derives a branch's config from it."""

from typing import Any

from isotron.checkpoint import Checkpoint
from isotron.config import Config, either
from isotron.config.learning_rates import TUNED_DECAY_KEYS, has_tuned_decay, with_tuning_optimizer
from isotron.config.loading import based_on
from isotron.config.objective import OF_A_LOSS
from isotron.config.resolved import schedule_of
from isotron.config.resume import inherit
from isotron.config.schema import LENGTH_KEYS
from isotron.config.shape import with_stored_model
from isotron.config.stages import with_begun_stages
from isotron.errors import InputError, naming_key, notice
from isotron.interop.finding import find_model
from isotron.interop.foreign import Foreign
from isotron.interop.stored import StoredModel

_COOLDOWN_KEYS = ("schedule.cooldown_after", "schedule.cooldown_start")


def _find_parent(parent: str) -> StoredModel:
    with naming_key("checkpoint.branch_from"):
        return find_model(parent)


def with_parent(config: Config, parent: str) -> tuple[Config, Checkpoint | None]:
    """Find the checkpoint that a branch starts from, and return the config and that checkpoint.

    Another trainer's checkpoint is not returned. It only sets the starting weights, and perhaps the step.
    """
    stored, settings = _find_parent(parent), config.checkpoint
    if stored.checkpoint:
        return config, stored.checkpoint
    if not stored.foreign:
        raise InputError(
            f"checkpoint.branch_from: {stored.name} is a model and not a run. Use model.init_from."
        )
    if settings.load_optimizer:
        config = _for_its_optimizer(config, stored.foreign, stored.name)
    first_step = stored.foreign.step + 1 if settings.load_schedule else 1
    values: dict[str, Any] = {
        "model.init_from": stored.name,
        "train.first_step": either(config.train.first_step, first_step),
        "data.sequence_length": either(config.data.sequence_length, stored.context),
    }
    if config.schedule.cooldown_steps:
        values["schedule.cooldown_after"] = either(config.schedule.cooldown_after, first_step - 1)
        if adam := stored.foreign.optimizer:
            peak = values["optimizer.lr"] = either(config.optimizer.lr, adam.lr)
            share = min(1.0, adam.lr / (peak * config.optimizer.lr_scale)) if peak else 1.0
            values["schedule.cooldown_start"] = either(config.schedule.cooldown_start, share)
    return config.updated(values), None


def _for_its_optimizer(config: Config, foreign: Foreign, name: str) -> Config:
    """Choose AdamW, whose state nanoGPT's checkpoint has, and say so if that state cannot be used."""
    if foreign.tool != "nanoGPT":
        raise InputError(
            f"checkpoint.load_optimizer: {foreign.tool}'s optimizer state in {name} cannot be read. "
            "With checkpoint.load_optimizer=false, the run starts from its weights."
        )
    config = with_tuning_optimizer(config.updated({"model.init_from": name}))
    if not foreign.optimizer:
        notice(f"{name} has no AdamW state for these weights, so the optimizer starts from zero.")
    elif not takes_adam_state(config):
        other = "LoRA" if config.lora.is_on else config.optimizer.name
        notice(f"{name} has AdamW's state for all weights, so that of {other} starts from zero.")
    return config


def takes_adam_state(config: Config) -> bool:
    """Say whether a run that branches from another trainer's checkpoint continues that one's AdamW."""
    is_asked = bool(config.checkpoint.branch_from) and config.checkpoint.load_optimizer
    return is_asked and config.optimizer.name == "adamw" and not config.lora.is_on


def like_the_parent(config: Config, name: str) -> Config:
    """Fill a config that names no data from its parent's, except for where and how the run executes."""
    if not (checkpoint := _find_parent(name).checkpoint):
        return config
    parent, usual = checkpoint.config, Config().flat()
    own = [key for key in usual if key.startswith(("system.", "profile."))] + _derived_anew(config, parent)
    own += ["checkpoint.remote", "checkpoint.allow_changes", "log.wandb_name"]
    own += ["checkpoint.load_optimizer", "checkpoint.load_schedule"]
    own += ["train.steps"] * bool(config.schedule.cooldown_steps)
    own += OF_A_LOSS if config.objective.loss not in ("auto", parent.objective.loss) else ()
    return based_on(parent.updated({key: usual[key] for key in own}), config)


def branched(config: Config, parent: Checkpoint) -> Config:
    """Return a branch's config, with those of its parent's derived values that still apply."""
    given, given_values = config, config.flat()
    inherited = inherit(config, parent.config, same_hardware=False)
    config = inherited.updated({key: given_values[key] for key in _derived_anew(config, parent.config)})
    objectives = config.objective, parent.config.objective
    if objectives[0].name != objectives[1].name and any(one.name in ("dpo", "grpo") for one in objectives):
        raise InputError(
            f"objective.name: a branch cannot go from {objectives[1].name} to {objectives[0].name}. "
            "Start a new run from those weights, with model.init_from."
        )
    if config.checkpoint.load_schedule:
        config = with_begun_stages(config, parent.config, parent.manifest.step)
    config = _with_branch_cooldown(config, given, parent)
    if config.lora != parent.config.lora:
        raise InputError(
            "lora: a branch keeps its parent's adapters. To start new ones, use model.init_from."
        )
    return with_stored_model(config, parent.config.model, str(parent.folder))


def _with_branch_cooldown(config: Config, given: Config, parent: Checkpoint) -> Config:
    """Start a new cooldown at the branch's start. The parent's own stays at the end of a given length."""
    schedule, theirs, step = config.schedule, parent.config.schedule, parent.manifest.step
    if not schedule.cooldown_steps:
        return config
    is_kept = schedule.cooldown_steps == theirs.cooldown_steps and given.train.has_length
    if (schedule.cooldown_after, schedule.cooldown_start) == (theirs.cooldown_after, theirs.cooldown_start):
        if is_kept and given.train.steps == parent.config.train.steps:
            return config
        config = config.updated(dict.fromkeys(_COOLDOWN_KEYS, "auto"))  # They were derived for the parent.
    if config.schedule.cooldown_after != "auto":
        return config
    if is_kept:
        notice(
            f"The branch keeps its parent's cooldown at its end. schedule.cooldown_after={step} "
            "starts it now."
        )
        return config.updated({f"train.{key}": getattr(given.train, key) for key in LENGTH_KEYS})
    start = either(config.schedule.cooldown_start, schedule_of(theirs).lr_factor(step + 1))
    return config.updated(
        dict(zip(_COOLDOWN_KEYS, (step * config.checkpoint.load_schedule, start), strict=True))
    )


def _derived_anew(config: Config, parent: Config) -> list[str]:
    """Return the keys whose derived values a branch does not take from its parent."""
    decay = ["schedule.decay_steps", *(TUNED_DECAY_KEYS if has_tuned_decay(parent) else ())]
    if not config.checkpoint.load_schedule:
        return [
            "schedule.warmup_steps",
            "schedule.warmup_start",
            "train.first_step",
            *decay,
            *_COOLDOWN_KEYS,
        ]
    if config.schedule.cooldown_steps:
        return [*_COOLDOWN_KEYS]
    return [*decay, *_COOLDOWN_KEYS] if config.train.has_length else []
