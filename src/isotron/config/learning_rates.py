"""Derives the optimizer's settings and the schedule. docs/defaults.md has the experiments behind them."""

import math
from typing import Any

from isotron.config.fields import either, is_unset
from isotron.config.resolved import USUAL, schedule_of
from isotron.config.schema import Config

MOST_ROUTER_LR = 0.001  # A faster router outruns load balancing, which reacts a step late.
TUNED_DECAY_KEYS = ("schedule.plateau_steps", "schedule.decay")
_MUON_LR = 0.02
_FULL_RATE_TOKENS_PER_WIDTH = 16
_MUP_LR = 0.001
_SECOND_MOMENT_TOKENS = 200_000
_TUNING_MUON_LR = 0.002
_SGD_LR = 0.1
_TUNING_SHARE = 0.05  # This scales SGD's and muP's learning rates, where full ones would undo pretraining.
_DECAY_SHARE = 0.6
_POST_TRAINING_SHARES = {"dpo": (0.05, 0.1), "grpo": (0.1, 0.2)}
"""These scale the learning rates of supervised fine-tuning: for all weights, and for LoRA."""


def is_muon_from_scratch(config: Config) -> bool:
    """Return whether Muon trains from random weights, which has tuned defaults of its own."""
    return config.optimizer.name == "muon" and not config.model.init_from


def derives_betas(config: Config) -> bool:
    """Return whether AdamW's betas are still to be derived. Unset, they read as the usual pair."""
    return "betas" not in config.optimizer.model_fields_set and is_muon_from_scratch(config)


def shown_values(config: Config) -> dict[str, Any]:
    """Return every setting as JSON would have it, with `auto` for betas that are still to be derived."""
    values = config.model_dump(mode="json")
    if derives_betas(config):
        values["optimizer"]["betas"] = "auto"
    return values


def with_tuning_optimizer(config: Config) -> Config:
    """Choose AdamW for full fine-tuning, unless the config names an optimizer or sets a key of Muon's."""
    given = config.optimizer.model_fields_set
    if (
        not config.model.init_from
        or config.lora.is_on
        or any(key.startswith(("name", "muon_")) for key in given)
    ):
        return config
    config = config.updated({"optimizer.name": "adamw"})
    config.optimizer.model_fields_set.discard("name")  # It is still a default, so a stored run keeps its own.
    return config


def with_learning_rates(config: Config, width: int) -> Config:
    """Resolve the learning rates and the other optimizer settings that do not depend on the run's length."""
    optimizer, model = config.optimizer, config.model
    share = _TUNING_SHARE if model.init_from else 1
    if optimizer.name == "sgd":
        lr = _SGD_LR * share
    elif config.lora.rank:
        lr = min(0.001, 0.024 / math.sqrt(width))
    elif model.mup:
        lr = _MUP_LR * share
    elif model.init_from:
        lr = min(0.0005, 0.06 / width)
    elif optimizer.name != "muon":  # A plugin's optimizer gets AdamW's learning rate.
        lr = min(0.004, 0.5 / width)
    else:
        lr = min(0.012, 0.003 * math.sqrt(1024 / width))
    shares = _POST_TRAINING_SHARES.get(config.objective.name) if model.init_from else None
    post_training_share = shares[bool(config.lora.rank)] if shares else 1
    lr = either(optimizer.lr, float(f"{lr * post_training_share:.2g}"))
    iterations = (
        (3 if width <= 256 else 4) if is_muon_from_scratch(config) else USUAL["optimizer.muon_iterations"]
    )
    values = {"optimizer.lr": lr, "optimizer.muon_iterations": iterations}
    if config.lora.rank:
        values["lora.alpha"] = 2.0 * config.lora.rank
    if model.num_experts or model.halting:
        values["optimizer.router_lr"] = lr if optimizer.name == "sgd" else min(MOST_ROUTER_LR, lr)
    if optimizer.name == "muon" and model.init_from:
        values["optimizer.muon_lr"] = round(_TUNING_MUON_LR * post_training_share, 9)
    return _with_values_for_the_batch(_where_unset(config, values))


def with_schedule(config: Config, steps: int) -> Config:
    """Resolve the learning rate schedule and Muon's momentum, for a known number of steps."""
    schedule = config.schedule
    values = {key: USUAL[key] for key in ("optimizer.muon_momentum", *TUNED_DECAY_KEYS)}
    warmup = either(schedule.warmup_steps, min(2000, steps // 20))
    if is_muon_from_scratch(config):
        # Momentum averages over more steps in a longer run.
        values["optimizer.muon_momentum"] = round(min(0.95, max(0.75, 1 - 4 / math.sqrt(steps))), 2)
        if all(is_unset(config.flat()[key]) for key in (*TUNED_DECAY_KEYS, "schedule.decay_steps")):
            values |= _tuned_decay(steps, warmup)
    if schedule.cooldown_steps:
        is_flat = schedule.decay in ("auto", "constant")
        until_cooldown = 0 if is_flat else max(0, steps - warmup - schedule.cooldown_steps)
        values |= {"schedule.plateau_steps": until_cooldown, "schedule.decay": "constant"}
    plateau = either(schedule.plateau_steps, values["schedule.plateau_steps"])
    values |= {
        "schedule.warmup_steps": warmup,
        "schedule.warmup_start": 1 / (warmup + 1),
        "schedule.decay_steps": max(0, steps - warmup - plateau),
    }
    return _with_values_for_the_batch(_where_unset(config, values))


def _for_the_batch(config: Config) -> dict[str, Any]:
    """Return Muon's learning rate from random weights and AdamW's betas, as far as they are known."""
    batch, length, width = config.train.batch_size, config.data.sequence_length, config.model.hidden_size
    if batch == "auto" or length == "auto" or not width:
        return {}
    # Muon's step is as long for a noisy gradient as for a good one, so a small batch gets a shorter one.
    lowered = _MUON_LR * math.sqrt(batch * length / (_FULL_RATE_TOKENS_PER_WIDTH * width))
    values: dict[str, Any] = {"optimizer.muon_lr": float(f"{min(_MUON_LR, max(0.005, lowered)):.2g}")}
    if (momentum := config.optimizer.muon_momentum) != "auto":
        second = round(1 - batch * length / _SECOND_MOMENT_TOKENS, 3)
        values["optimizer.betas"] = min(0.9, max(0.75, momentum)), min(0.995, max(0.95, second))
    return values


def earlier_defaults(given: Config, stored: Config) -> dict[str, Any]:
    """Return the fixed `muon_lr` and `betas` of older releases if this stored run used them, or else nothing.

    A run used them if it has one that was not given, where today's rule would derive another value.
    """
    if not is_muon_from_scratch(stored) or stored.checkpoint.branch_from:
        return {}
    constants = {"optimizer.muon_lr": _MUON_LR, "optimizer.betas": Config().optimizer.betas}
    today, had = _for_the_batch(stored), stored.flat()
    is_earlier = any(today.get(key) != had[key] == constants[key] for key in left_to_the_batch(given))
    return constants if is_earlier else {}


def left_to_the_batch(config: Config) -> list[str]:
    """Return the keys that this config leaves to be derived from its batch."""
    leaves_lr = is_muon_from_scratch(config) and config.optimizer.muon_lr == "auto"
    return ["optimizer.muon_lr"] * leaves_lr + ["optimizer.betas"] * derives_betas(config)


def _with_values_for_the_batch(config: Config) -> Config:
    values = _for_the_batch(config)
    return config.updated({key: values[key] for key in left_to_the_batch(config) if key in values})


def has_tuned_decay(config: Config) -> bool:
    """Return whether a resolved schedule is the one that `auto` gives for Muon from random weights."""
    schedule = schedule_of(config.schedule)
    steps = schedule.warmup_steps + schedule.plateau_steps + schedule.decay_steps
    return _tuned_decay(steps, schedule.warmup_steps).items() <= config.flat().items()


def _tuned_decay(steps: int, warmup: int) -> dict[str, Any]:
    plateau = max(0, steps - warmup - math.ceil(_DECAY_SHARE * steps))
    return dict(zip(TUNED_DECAY_KEYS, (plateau, "linear"), strict=True))


def _where_unset(config: Config, values: dict[str, Any]) -> Config:
    given = config.flat()
    return config.updated({key: value for key, value in values.items() if is_unset(given[key])})
