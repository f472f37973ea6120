"""Derives the optimizer's settings and the schedule. docs/defaults.md has the experiments behind them."""

import math
from typing import Any

from isotron.config.fields import either, is_open, settled
from isotron.config.schema import Config

MOST_ROUTER_RATE = 0.001  # A faster router outruns balancing, which answers a step late.
USUAL: dict[str, Any] = {
    "optimizer.muon_momentum": 0.95,
    "optimizer.muon_iterations": 5,
    "schedule.plateau_steps": 0,
    "schedule.decay": "cosine",
}
"""What auto gives outside the tuned case: the values that other trainers use."""
TUNED_DECAY_KEYS = ("schedule.plateau_steps", "schedule.decay")
_MUON_RATE = 0.02
_MUP_RATE = 0.001
_LORA_RATE = 0.0005
_SGD_RATE = 0.1
_TUNING_SHARE = 0.05  # Of the rates for random weights, which would undo what trained ones know.
_DECAY_SHARE = 0.6


def is_tuned_case(config: Config) -> bool:
    """The experiments were all of Muon, from random weights."""
    return config.optimizer.name == "muon" and not config.model.init_from


def with_rates(config: Config) -> Config:
    """All of the optimizer that does not follow the run's length."""
    optimizer, model, tuned = config.optimizer, config.model, is_tuned_case(config)
    width, share = settled(model.hidden_size), _TUNING_SHARE if model.init_from else 1
    if optimizer.name == "sgd":
        rate = _SGD_RATE * share
    elif config.lora.rank:
        rate = _LORA_RATE
    elif model.mup:
        rate = _MUP_RATE * share
    elif optimizer.name == "adamw":
        rate = min(0.004, 0.5 / width) * share
    else:
        rate = min(0.012 if tuned else 0.008, 0.003 * math.sqrt(1024 / width)) * share
    rate = either(optimizer.lr, float(f"{rate:.2g}"))
    iterations = (3 if width <= 256 else 4) if tuned else USUAL["optimizer.muon_iterations"]
    values = {"optimizer.lr": rate, "optimizer.muon_iterations": iterations}
    if config.lora.rank:
        values["lora.alpha"] = 2.0 * config.lora.rank
    if model.num_experts or model.halting:
        values["optimizer.router_lr"] = rate if optimizer.name == "sgd" else min(MOST_ROUTER_RATE, rate)
    if optimizer.name == "muon":
        values["optimizer.muon_lr"] = _MUON_RATE * share
    return _where_open(config, values)


def with_schedule(config: Config) -> Config:
    """The schedule's bounds and Muon's momentum, for a known number of steps."""
    steps, schedule = settled(config.train.steps), config.schedule
    values = {key: USUAL[key] for key in ("optimizer.muon_momentum", *TUNED_DECAY_KEYS)}
    warmup = either(schedule.warmup_steps, min(2000, steps // 20))
    if is_tuned_case(config):
        # The average reaches further back in a longer run.
        values["optimizer.muon_momentum"] = round(min(0.95, max(0.75, 1 - 4 / math.sqrt(steps))), 2)
        if all(is_open(config.flat()[key]) for key in (*TUNED_DECAY_KEYS, "schedule.decay_steps")):
            values |= _tuned_decay(steps, warmup)
    plateau = either(schedule.plateau_steps, values["schedule.plateau_steps"])
    values |= {
        "schedule.warmup_steps": warmup,
        "schedule.warmup_start": 1 / (warmup + 1),
        "schedule.decay_steps": max(0, steps - warmup - plateau),
    }
    return _where_open(config, values)


def has_tuned_decay(config: Config) -> bool:
    """Whether a resolved config's schedule is the one that auto gives for Muon from random weights."""
    schedule = config.schedule
    warmup: int = settled(schedule.warmup_steps)
    steps = warmup + settled(schedule.plateau_steps) + settled(schedule.decay_steps)
    return _tuned_decay(steps, warmup).items() <= config.flat().items()


def _tuned_decay(steps: int, warmup: int) -> dict[str, Any]:
    plateau = max(0, steps - warmup - math.ceil(_DECAY_SHARE * steps))
    return dict(zip(TUNED_DECAY_KEYS, (plateau, "linear"), strict=True))


def _where_open(config: Config, values: dict[str, Any]) -> Config:
    given = config.flat()
    return config.updated({key: value for key, value in values.items() if is_open(given[key])})
