"""What a run takes from the model that it starts from, or from the run that it branches from."""

import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from isotron.checkpoint import Checkpoint, Store
from isotron.checkpoint.remote import is_url
from isotron.config import Config, either
from isotron.config.cost import adaptable
from isotron.config.families import family_named
from isotron.config.learning_rates import TUNED_DECAY_KEYS, has_tuned_decay, with_tuning_optimizer
from isotron.config.loading import based_on, with_run_dir
from isotron.config.lora import is_target
from isotron.config.objective import OF_A_LOSS
from isotron.config.presets import ON_THE_HUB, PRESETS
from isotron.config.resolved import schedule_of
from isotron.config.resume import inherit
from isotron.config.schema import LENGTH_KEYS, LoraConfig
from isotron.config.shape import whole_model, with_stored_model
from isotron.config.stages import with_begun_stages
from isotron.data import Tokenizer
from isotron.data.vocabulary import LEARNED, fixed_tokenizer
from isotron.errors import InputError, collected_notices, notice, some
from isotron.interop.finding import canonical_name, find_model
from isotron.interop.foreign import Foreign
from isotron.interop.stored import StoredModel

_USUAL_TARGETS = LoraConfig().targets
_COOLDOWN_PLACE = ("schedule.cooldown_after", "schedule.cooldown_start")


@contextmanager
def naming_init_from() -> Iterator[None]:
    """Prefix any InputError with the key `model.init_from`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"model.init_from: {error}") from None


def with_start(config: Config) -> tuple[Config, StoredModel | None]:
    """Find the model that `model.init_from` names. Return the config with its architecture, and the model."""
    if not (given := config.model.init_from):
        return config, None
    with naming_init_from():
        stored = find_model(given)
    model = stored.model
    if (config.model.vocab_size or 0) > (model.vocab_size or 0):  # A run's own config has the grown size.
        with collected_notices():
            size = _rows_for(stored, start_tokenizer(config, stored))
        model = model.model_copy(update={"vocab_size": size})
    config = with_stored_model(config, model)
    rows, length = config.model.max_position_embeddings, config.data.sequence_length
    whole = rows == stored.model.max_position_embeddings and not family_named(stored.model.family).rotary
    if whole and isinstance(length, int) and length != rows:
        notice(
            f"The position embedding keeps its {rows:,} rows. "
            f"model.max_position_embeddings={length} crops it."
        )
    config = config.updated({"model.init_from": pinned_name(given, stored)})
    if config.lora.init == "adapter":
        return _with_adapters_of(config, stored), replace(stored, is_continued=True)
    if stored.base or stored.is_adapters:
        trained = "new adapters are trained on top" if config.lora.rank else "all weights are trained"
        notice(
            f"The adapter of {stored.name} is merged into its base, and {trained}. "
            "lora.init=adapter goes on training that adapter instead."
        )
    return config, stored


def pinned_name(given: str, stored: StoredModel) -> str:
    """Name a checkpoint and not its run, whose weights change if it trains further."""
    if stored.checkpoint and is_url(stored.name):
        return f"{given.partition('/checkpoints/step_')[0].rstrip('/')}/checkpoints/{stored.folder.name}"
    return str(stored.folder) if stored.checkpoint else stored.name


def _with_adapters_of(config: Config, stored: StoredModel) -> Config:
    """Fill in the `lora` keys that let a run go on training a stored adapter, from the same function."""
    if not (stored.base or stored.is_adapters):
        raise InputError(f"lora.init: {stored.name} is not an adapter. Leave the key out, and set lora.rank.")
    adapters, lora = stored.adapters(), config.lora
    if not (pairs := adapters.pairs):
        raise InputError(
            f"lora.init: {stored.name} adapts no projection. Leave the key out, and set lora.rank."
        )
    ranks = {len(pair.down) for pair in pairs.values()}
    if (rank := lora.rank or max(ranks)) < max(ranks):
        raise InputError(
            f"lora.rank: {stored.name} has the rank {max(ranks)}, which cannot shrink. Leave it out."
        )
    names = tuple(sorted({name.split(".")[-2] for name in pairs}))
    targets = names if lora.targets == _USUAL_TARGETS else lora.targets
    arch = stored.arch
    matrices = [one for layer in range(arch.num_hidden_layers) for one in adaptable(arch, layer)]
    chosen = [one.name for one in matrices if is_target(targets, one.name, one.role, arch.family)]
    if left_out := [name for name in names if name not in chosen and not arch.plugin_parts]:
        raise InputError(
            f"lora.targets: {stored.name} adapts {some(left_out)} too. Add that, or leave it out."
        )
    if ranks != {rank} or len(chosen) > len(pairs):
        notice(
            f"Every {some(dict.fromkeys(chosen), 9)} gets an adapter of rank {rank}. "
            f"What that adds to {stored.name} starts at zero."
        )
    if frozen := [*(adapters.wholes if stored.base else ()), *adapters.other_pairs]:
        notice(f"{stored.name} also changes {some(frozen)}. That is kept, and is not trained further.")
    alpha = either(lora.alpha, round(rank * statistics.mode(pair.scale for pair in pairs.values()), 9))
    return config.updated({"lora.rank": rank, "lora.alpha": alpha, "lora.targets": targets})


def with_shape_of_start(config: Config) -> Config:
    """Fill in the starting model's architecture, for planning. A model that has a preset needs no network."""
    config = with_tuning_optimizer(config)
    if not (config.model.init_from or config.model.family or config.model.hidden_size):
        parent = config.checkpoint.branch_from
        if own := Store(Path(with_run_dir(config).run.dir)).whole():
            return inherit(config, own[-1].config, same_hardware=False)
        if parent and not is_url(parent):
            return with_stored_model(config, find_model(parent).model, parent)
    if preset := ON_THE_HUB.get(canonical_name(config.model.init_from or ".")):
        return with_stored_model(config, whole_model(PRESETS[preset]))
    return with_start(config)[0]


def start_tokenizer(config: Config, stored: StoredModel) -> Tokenizer | None:
    """Return the tokenizer to use with a stored model, or None if the data must decide it."""
    settings = config.tokenizer
    if (
        stored.foreign and settings.name != "auto"
    ):  # Its tokenizer is only a name, which may mean nothing here.
        return None if settings.name in LEARNED else fixed_tokenizer(settings)
    with naming_init_from():
        is_auto = settings.name == "auto"
        own = stored.whole_tokenizer(None, settings.separator) if is_auto else stored.learned_tokenizer()
    if own and settings.name in LEARNED:
        raise InputError(
            f"tokenizer.name: a new {settings.name} tokenizer would not match the ids that {stored.name} has "
            "learned. Set tokenizer.name=auto to use the model's own."
        )
    if settings.name in ("auto", *LEARNED):
        return own
    named = fixed_tokenizer(settings)
    if own and not own.vocabulary.items() <= named.vocabulary.items():
        notice(
            f"tokenizer.name: {settings.name} gives some ids another meaning than {stored.name} has learned."
        )
    return named


def _rows_for(stored: StoredModel, tokenizer: Tokenizer | None) -> int:
    """Return the embedding's size, grown if the tokenizer extends the one that the model has learned."""
    size = stored.model.vocab_size or 0
    if not tokenizer or tokenizer.size <= size:
        return size
    own = stored.learned_tokenizer()
    extends = (
        own.vocabulary.items() <= tokenizer.vocabulary.items()
        if own
        else tokenizer.size_without_added <= size
    )
    if not extends:
        raise InputError(
            f"tokenizer.name: {stored.name} has {size:,} ids, and the tokenizer has {tokenizer.size:,} "
            "tokens that do not begin with the model's. Name the one that it was trained with."
        )
    return tokenizer.size


def with_rows_for(config: Config, stored: StoredModel, tokenizer: Tokenizer | None) -> Config:
    """Grow the embedding for a tokenizer that has more tokens than the stored model has rows."""
    if (size := _rows_for(stored, tokenizer)) == stored.model.vocab_size:
        return config
    notice(f"The embeddings grow from {stored.model.vocab_size:,} rows to {size:,}, for the new tokens.")
    return config.updated({"model.vocab_size": max(size, config.model.vocab_size or 0)})


def first_new_id(config: Config, stored: StoredModel) -> int:
    """Return the lowest id that the stored model has had no token for, or no row."""
    with collected_notices():
        known = stored.learned_tokenizer() or start_tokenizer(config, stored)
    return min(known.size, stored.arch.vocab_size) if known else stored.arch.vocab_size


def with_new_rows_tuned(config: Config, stored: StoredModel, tokenizer: Tokenizer | None) -> Config:
    """Add every new token to `lora.tokens`, since a frozen row would never learn what its token means."""
    new = set(range(first_new_id(config, stored), tokenizer.size if tokenizer else 0))
    new |= stored.adapters().ids if stored.is_continued else set()
    return (
        config.updated({"lora.tokens": tuple(sorted({*either(config.lora.tokens, ()), *new}))})
        if new
        else config
    )


def as_at_the_start(config: Config, stored: Config) -> Config:
    """Keep the stored spelling of `model.init_from` if the config names the same model.

    Without LoRA, a resume reads nothing from it, so it may since have moved with its project or been deleted.
    """
    teacher, earlier = config.objective.teacher, stored.objective.teacher
    is_gone = earlier and PurePath(earlier).is_absolute() and not os.path.lexists(earlier)
    if teacher and earlier and _names(teacher, earlier) and not is_gone:  # Its fingerprint tells any other.
        config = config.updated({"objective.teacher": earlier})
    given, before = config.model.init_from, stored.model.init_from
    if not (given and before):
        return config
    if config.lora.init == stored.lora.init == "adapter":  # The first start took these from the adapter.
        targets = stored.lora.targets if config.lora.targets == _USUAL_TARGETS else config.lora.targets
        config = config.updated({"lora.rank": config.lora.rank or stored.lora.rank, "lora.targets": targets})
    pieces = given.split("+"), before.split("+")  # An adapter may follow its base.
    same = _names(given, before) or (len(pieces[0]) == len(pieces[1]) and all(map(_names, *pieces)))
    if (
        config.lora.rank
        and (PurePath(before).is_absolute() or "+/" in before)
        and not os.path.lexists(before)
    ):
        same = False  # The frozen weights are read again, from where they are now.
    return config.updated({"model.init_from": before if same else canonical_name(given)})


def _names(given: str, before: str) -> bool:
    """Return whether a name may be another spelling of a stored path, or of that checkpoint's run."""
    path, parts = PurePath(before), PurePath(given).parts
    names = [path, *list(path.parents)[: 2 * (path.parent.name == "checkpoints")]]
    return any(
        PurePath(canonical_name(given)) == name or name.parts[-len(parts) :] == parts for name in names
    )


def _named(parent: str) -> StoredModel:
    try:
        return find_model(parent)
    except InputError as error:
        raise InputError(f"checkpoint.branch_from: {error}") from None


def with_parent(config: Config, parent: str) -> tuple[Config, Checkpoint | None]:
    """Find the checkpoint that a branch starts from, and return the config and that checkpoint.

    Another trainer's checkpoint is not returned. It only sets the starting weights, and perhaps the step.
    """
    stored, settings = _named(parent), config.checkpoint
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
    if not (checkpoint := _named(name).checkpoint):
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
        config = config.updated(dict.fromkeys(_COOLDOWN_PLACE, "auto"))  # They were derived for the parent.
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
        dict(zip(_COOLDOWN_PLACE, (step * config.checkpoint.load_schedule, start), strict=True))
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
            *_COOLDOWN_PLACE,
        ]
    if config.schedule.cooldown_steps:
        return [*_COOLDOWN_PLACE]
    return [*decay, *_COOLDOWN_PLACE] if config.train.has_length else []
