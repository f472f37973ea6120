"""The learning rate as a pure function of the step and the config."""

import math
from collections.abc import Callable

from isotron.config import either, settled
from isotron.config.rates import USUAL
from isotron.config.schema import ScheduleConfig

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "linear": lambda x: 1 - x,
    "1-sqrt": lambda x: 1 - math.sqrt(x),
}


def rate_factor(schedule: ScheduleConfig, step: int) -> float:
    """The share of each peak rate that `step` uses. Steps count from 1."""
    done = step - 1
    warmup: int = settled(schedule.warmup_steps)
    if done < warmup:
        start: float = settled(schedule.warmup_start)
        return start + (1 - start) * done / warmup
    decayed = done - warmup - either(schedule.plateau_steps, 0)
    if decayed < 0 or schedule.decay == "constant":
        return 1.0
    length: int = settled(schedule.decay_steps)
    floor = schedule.min_lr_ratio
    shape = _DECAYS[either(schedule.decay, USUAL["schedule.decay"])]
    return floor + (1 - floor) * shape(decayed / length) if decayed < length else floor
