"""The resolved config types, which are what the model, the data loader and the trainer read.

A `Config` says what the user asked for, and may hold `auto` and null. It is resolved in the order in which
facts become known: the sizes, then the run's length, and then the settings for the hardware.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from isotron.config import schema
from isotron.config.architecture import Architecture
from isotron.config.fields import Section, either, is_unset
from isotron.config.objective import ObjectiveConfig
from isotron.config.schema import Config
from isotron.config.sources import DataConfig

S = TypeVar("S", bound=Section)

EVAL_EVERY = 250
_LONGEST_GRPO_ROW = 2048
USUAL: dict[str, Any] = {
    "optimizer.muon_momentum": 0.95,
    "optimizer.muon_iterations": 5,
    "schedule.plateau_steps": 0,
    "schedule.decay": "cosine",
}
"""`auto` gives these values, which other trainers use, unless Muon trains from random weights."""
_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "linear": lambda x: 1 - x,
    "1-sqrt": lambda x: 1 - math.sqrt(x),
}


class Lora(schema.LoraConfig):
    """The resolved `lora` section."""

    alpha: float
    tokens: tuple[int, ...]


class Data(DataConfig):
    """The resolved `data` section."""

    sequence_length: int
    seed: int


class Train(schema.TrainConfig):
    """The resolved `train` section."""

    steps: int
    batch_size: int
    first_step: int


class ObjectiveSettings(ObjectiveConfig):
    """The resolved `objective` section."""

    beta: float
    margin: float
    cross_entropy: float
    max_new_tokens: int


class OptimizerSettings(schema.OptimizerConfig):
    """The resolved `optimizer` section, whose learning rates have been multiplied by `lr_scale`."""

    lr: float
    router_lr: float
    muon_lr: float
    muon_momentum: float
    muon_iterations: Literal[3, 4, 5]
    clip: float


class Schedule(schema.ScheduleConfig):
    """The resolved `schedule` section."""

    warmup_steps: int
    warmup_start: float
    plateau_steps: int
    decay: Literal["cosine", "linear", "1-sqrt", "constant"]
    decay_steps: int
    cooldown_after: int
    cooldown_start: float

    @property
    def constant_until(self) -> float:
        """Return the last step before the decay or the cooldown begins."""
        peak = math.inf if self.decay == "constant" else self.warmup_steps + self.plateau_steps
        return min(peak, self.cooldown_after) if self.cooldown_steps else peak

    def lr_factor(self, step: int) -> float:
        """Return the fraction of the peak learning rate that a step uses. Steps count from 1."""
        done = step - 1
        if self.cooldown_steps and done >= self.cooldown_after:
            floor = min(self.min_lr_ratio, self.cooldown_start)
            left = _DECAYS.get(self.decay, _DECAYS["linear"])
            share = min(1, (done - self.cooldown_after) / self.cooldown_steps)
            return floor + (self.cooldown_start - floor) * left(share)
        if done < self.warmup_steps:
            return self.warmup_start + (1 - self.warmup_start) * done / self.warmup_steps
        decayed, floor = done - self.warmup_steps - self.plateau_steps, self.min_lr_ratio
        if decayed < 0 or self.decay == "constant":
            return 1.0
        if decayed >= self.decay_steps:
            return floor
        return floor + (1 - floor) * _DECAYS[self.decay](decayed / self.decay_steps)


class Eval(schema.EvalConfig):
    """The resolved `eval` section."""

    every: int
    at_start: bool
    tasks_every: int


class Sample(schema.SampleConfig):
    """The resolved `sample` section."""

    seed: int


class System(schema.SystemConfig):
    """The resolved `system` section."""

    device: Literal["cpu", "cuda", "mps", "xpu", "neuron", "tpu"]
    precision: Literal["fp32", "bf16", "fp16", "int16", "fp8"]
    kernels: bool
    compile: bool
    micro_batch_size: int
    recompute: Literal["none", "selective", "block"]
    threads: int
    dp: int
    pipeline_schedule: Literal["1f1b", "afab", "interleaved"]
    pipeline_cuts: tuple[int, ...]


@dataclass(frozen=True)
class SizedConfig:
    """A config whose model and batch are known. That is enough to load data and to estimate memory."""

    written: Config
    """This form is stored, and compared on a resume. It keeps `auto` where a key has no effect."""
    run: schema.RunConfig
    model: Architecture
    init_from: str | None
    lora: Lora
    tokenizer: schema.TokenizerConfig
    data: Data
    batch_size: int
    objective: ObjectiveSettings
    guard: schema.GuardConfig
    checkpoint: schema.CheckpointConfig
    eval: Eval
    sample: Sample
    log: schema.LogConfig
    profile: schema.ProfileConfig

    @property
    def row_length(self) -> int:
        """Return the length of a batch's rows. One holds any DPO pair, or a GRPO group of short samples."""
        length, objective = self.data.sequence_length, self.objective
        if objective.name == "grpo":
            group = length + (objective.group_size - 1) * objective.max_new_tokens
            return length * max(1, min(-(-group // length), _LONGEST_GRPO_ROW // length))
        return 2 * length if objective.name == "dpo" else length

    @property
    def most_rows(self) -> int:
        """Return the rows that a step fills, if all of its pairs or samples are as long as they may be."""
        if self.objective.name != "grpo":
            return self.batch_size
        in_a_row = 1 + (self.row_length - self.data.sequence_length) // self.objective.max_new_tokens
        return self.batch_size * -(-self.objective.group_size // in_a_row)

    @property
    def shares_prompts(self) -> bool:
        """Return whether several answers can attend to one copy of their prompt.

        A recurrent state cannot branch, and a plugin's attention has not been tried with branches.
        """
        arch = self.model
        is_recurrent = any(map(arch.is_linear, range(arch.num_hidden_layers)))
        has_branches = self.objective.name in ("dpo", "grpo")
        return has_branches and not (is_recurrent or "attn_type" in arch.plugin_parts or self.rope_by_length)

    @property
    def rope_by_length(self) -> bool:
        """Return whether a prompt's rotary angles depend on how many tokens follow it."""
        by_length = self.model.rope_scaling.rope_type in ("dynamic", "longrope")
        return by_length and self.data.sequence_length > self.model.unscaled_length


@dataclass(frozen=True)
class PortableConfig(SizedConfig):
    """A config in which every setting that affects learning is resolved. It is the same on any hardware."""

    train: Train
    optimizer: OptimizerSettings
    schedule: Schedule


@dataclass(frozen=True)
class ResolvedConfig(PortableConfig):
    """A config that also says how the run executes on the hardware at hand."""

    system: System


def described(objective: ObjectiveSettings, named: Callable[[str], str] = str) -> str:
    """Describe an objective and its settings in a line. `named` shortens a teacher's path."""
    beta, name = objective.beta, objective.name
    parts = [name]
    if name == "dpo":
        parts += [
            f"{objective.loss} loss",
            f"beta {beta:g}",
            *[f"margin {objective.margin:g}"] * (objective.loss == "simpo"),
        ]
    elif name == "distill":
        parts = [f"distill from {named(objective.teacher or '')}"]
        parts += [
            {0.0: "forward KL", 1.0: "reverse KL"}.get(beta, f"Jensen-Shannon divergence at beta {beta:g}")
        ]
        parts += [f"on own samples for {objective.on_policy:.0%} of the prompts"] * objective.samples
    elif name == "grpo":
        rewards = (
            reward.name + f" x {reward.weight:g}" * (reward.weight != 1) for reward in objective.rewards
        )
        parts += [
            f"rewarded by {' + '.join(rewards)}",
            f"{objective.loss} loss",
            f"groups of {objective.group_size}",
        ]
        parts += [f"KL penalty {beta:g}"] * bool(beta)
    parts += [f"temperature {objective.temperature:g}"] * (name in ("distill", "grpo"))
    parts += [f"cross-entropy {objective.cross_entropy:g}"] * (
        name in ("dpo", "distill") and objective.cross_entropy > 0
    )
    return ", ".join(parts + [f"up to {objective.max_new_tokens:,} new tokens"] * objective.samples)


def sized(config: Config) -> SizedConfig:
    every = either(config.eval.every, EVAL_EVERY)
    assert config.train.batch_size != "auto", "the batch has not been derived"
    return SizedConfig(
        written=config,
        run=config.run,
        model=Architecture.of(config.model),
        init_from=config.model.init_from,
        lora=narrowed(Lora, config.lora, alpha=2.0 * config.lora.rank, tokens=()),
        tokenizer=config.tokenizer,
        data=narrowed(Data, config.data, seed=config.run.seed),
        batch_size=config.train.batch_size,
        objective=narrowed(
            ObjectiveSettings, config.objective, max_new_tokens=1, **config.objective.defaults()
        ),
        guard=config.guard,
        checkpoint=config.checkpoint,
        eval=narrowed(Eval, config.eval, every=every, at_start=False, tasks_every=every),
        sample=narrowed(Sample, config.sample, seed=config.run.seed),
        log=config.log,
        profile=config.profile,
    )


def portable(config: Config) -> PortableConfig:
    return PortableConfig(
        **vars(sized(config)),
        train=narrowed(Train, config.train, first_step=1),
        optimizer=optimizer_settings(config.optimizer),
        schedule=schedule_of(config.schedule),
    )


def resolved(config: Config) -> ResolvedConfig:
    return ResolvedConfig(**vars(portable(config)), system=system_of(config.system))


def optimizer_settings(given: schema.OptimizerConfig) -> OptimizerSettings:
    usual = {key: USUAL[f"optimizer.{key}"] for key in ("muon_momentum", "muon_iterations")}
    settings = narrowed(OptimizerSettings, given, router_lr=given.lr, muon_lr=0.0, clip=0.0, **usual)
    lrs = {key: getattr(settings, key) * given.lr_scale for key in ("lr", "router_lr", "muon_lr")}
    return settings.model_copy(update=lrs | {"lr_scale": 1.0})


def schedule_of(given: schema.ScheduleConfig) -> Schedule:
    usual = {key: USUAL[f"schedule.{key}"] for key in ("plateau_steps", "decay")}
    return narrowed(Schedule, given, cooldown_after=0, cooldown_start=1.0, **usual)


def system_of(given: schema.SystemConfig) -> System:
    """Resolve the `system` section.

    The pipeline's keys stay `auto` without a pipeline, and so does `kernels` in a stored run that lacks it.
    """
    return narrowed(
        System, given, kernels=False, recompute="none", pipeline_schedule="1f1b", pipeline_cuts=()
    )


def narrowed(kind: type[S], section: Section, **if_unset: Any) -> S:
    """Copy a section into its resolved type. `if_unset` gives the values for keys that are still unset."""
    values = {key: either(value, if_unset[key]) if key in if_unset else value for key, value in section}
    still_unset = [key for key in kind.__annotations__ if is_unset(values[key])]
    assert not still_unset, f"{still_unset} have not been derived"
    return kind.model_construct(**values)
