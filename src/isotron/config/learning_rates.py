"""Derives the optimizer's settings and the schedule. docs/defaults.md has the experiments behind them."""

import math
from typing import Any

from isotron.config.fields import either, is_unset
from isotron.config.resolved import USUAL, schedule_of
from isotron.config.schema import Config

MOST_ROUTER_LR = 0.001  # A faster router outruns load balancing, which reacts a step late.
TUNED_DECAY_KEYS = ("schedule.plateau_steps", "schedule.decay")
_MUON_LR, _LOWEST_MUON_LR = 0.02, 0.005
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
    """Return whether AdamW's betas are derived with Muon's momentum, as they are unless either is set."""
    optimizer = config.optimizer
    is_left = optimizer.muon_momentum == "auto" and "betas" not in optimizer.model_fields_set
    return is_left and is_muon_from_scratch(config)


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
    batch, length = config.train.batch_size, config.data.sequence_length
    if optimizer.name == "muon" and model.init_from:
        values["optimizer.muon_lr"] = round(_TUNING_MUON_LR * post_training_share, 9)
    elif optimizer.name == "muon" and batch != "auto" and length != "auto":
        # Muon's step is as long for a noisy gradient as for a good one, so a small batch gets a shorter one.
        lowered = _MUON_LR * math.sqrt(batch * length / (_FULL_RATE_TOKENS_PER_WIDTH * width))
        values["optimizer.muon_lr"] = float(f"{min(_MUON_LR, max(_LOWEST_MUON_LR, lowered)):.2g}")
    return _where_unset(config, values)


def with_schedule(config: Config, steps: int) -> Config:
    """Resolve the learning rate schedule and Muon's momentum, for a known number of steps."""
    schedule = config.schedule
    values = {key: USUAL[key] for key in ("optimizer.muon_momentum", *TUNED_DECAY_KEYS)}
    warmup = either(schedule.warmup_steps, min(2000, steps // 20))
    if is_muon_from_scratch(config):
        config = _with_momentum(config, steps)
        del values["optimizer.muon_momentum"]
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
    return _where_unset(config, values)


def _with_momentum(config: Config, steps: int) -> Config:
    """Derive Muon's momentum, which averages over more steps in a longer run, and AdamW's betas beside it."""
    batch, length = config.train.batch_size, config.data.sequence_length
    momentum = round(min(0.95, max(0.75, 1 - 4 / math.sqrt(steps))), 2)
    if derives_betas(config):
        if batch == "auto" or length == "auto":
            return config
        first, second = config.optimizer.betas
        longer = round(min(0.995, 1 - batch * length / _SECOND_MOMENT_TOKENS), 3)
        config = config.updated({"optimizer.betas": (min(first, momentum), max(second, longer))})
    return _where_unset(config, {"optimizer.muon_momentum": momentum})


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
