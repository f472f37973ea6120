"""A new run that starts from another's checkpoint, to anneal it, extend it or try other settings."""

from isotron.checkpoint import Checkpoint
from isotron.config import Config, either, settled
from isotron.config.loading import based_on
from isotron.config.rates import TUNED_DECAY_KEYS, has_tuned_decay
from isotron.config.resume import inherit
from isotron.config.shape import with_stored_model
from isotron.errors import InputError
from isotron.interop.stored import StoredModel, find_model


def _named(config: Config) -> StoredModel:
    try:
        return find_model(settled(config.checkpoint.branch_from))
    except InputError as error:
        raise InputError(f"checkpoint.branch_from: {error}") from None


def with_parent(config: Config) -> tuple[Config, Checkpoint | None]:
    """Another trainer's checkpoint is no parent. It gives the starting weights, and perhaps the step."""
    stored, settings = _named(config), config.checkpoint
    if stored.checkpoint:
        return config, stored.checkpoint
    if not stored.foreign:
        raise InputError(
            f"checkpoint.branch_from: {stored.name} is a model and not a run. Use model.init_from."
        )
    if settings.load_optimizer:
        raise InputError(
            f"checkpoint.load_optimizer: {stored.foreign.tool}'s optimizer state in {stored.name} "
            "cannot be read. With checkpoint.load_optimizer=false, the run starts from its weights."
        )
    first_step = stored.foreign.step + 1 if settings.load_schedule else 1
    values = {
        "model.init_from": stored.name,
        "train.first_step": either(config.train.first_step, first_step),
        "data.sequence_length": either(config.data.sequence_length, stored.context),
    }
    return config.updated(values), None


def like_the_parent(config: Config) -> Config:
    """A config that names no data takes what it leaves out from the parent, except where and how it runs."""
    if not (checkpoint := _named(config).checkpoint):
        return config
    parent, usual = checkpoint.config, Config().flat()
    own = [key for key in usual if key.startswith(("system.", "profile."))] + _derived_anew(config, parent)
    own += ["checkpoint.remote", "checkpoint.allow_changes", "log.wandb_name"]
    own += ["checkpoint.load_optimizer", "checkpoint.load_schedule"]
    return based_on(parent.updated({key: usual[key] for key in own}), config)


def branched(config: Config, parent: Checkpoint) -> Config:
    """With what the parent has derived, as far as that still holds."""
    open_values = config.flat()
    inherited = inherit(config, parent.config, same_hardware=False)
    config = inherited.updated({key: open_values[key] for key in _derived_anew(config, parent.config)})
    if config.lora != parent.config.lora:
        raise InputError(
            "lora: a branch keeps its parent's adapters. To start new ones, use model.init_from."
        )
    return with_stored_model(config, parent.config.model, str(parent.folder))


def _derived_anew(config: Config, parent: Config) -> list[str]:
    """The keys whose derived values a branch does not take from its parent."""
    decay = ["schedule.decay_steps", *(TUNED_DECAY_KEYS if has_tuned_decay(parent) else ())]
    if not config.checkpoint.load_schedule:
        return ["schedule.warmup_steps", "schedule.warmup_start", "train.first_step", *decay]
    return decay if config.train.has_length else []
