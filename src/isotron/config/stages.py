"""Gives the sequence length, batch size and RoPE at a step, which `data.stages` may change during a run."""

import sys
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from isotron.config import cost
from isotron.config.architecture import Architecture
from isotron.config.families import family_named
from isotron.config.resolved import PortableConfig, ResolvedConfig, SizedConfig
from isotron.config.schema import Config
from isotron.errors import InputError, notice

C = TypeVar("C", bound=SizedConfig)


def shape_starts(config: Config) -> list[int]:
    """Return step 1, and the first step of each stage that changes the length, the batch or RoPE."""
    return [1, *(stage.start_step for stage in config.data.stages if stage.shape)]


def staged(config: Config, step: int) -> Config:
    """Return a sized config with the values of the stages that have begun by a step."""
    for stage in (stage for stage in config.data.stages if stage.shape and stage.start_step <= step):
        model, before, batch = config.model, config.data.sequence_length, config.train.batch_size
        assert before != "auto" and batch != "auto"
        length = stage.sequence_length or before
        longest = model.max_position_embeddings or before
        trained = longest if model.init_from else before
        if (
            (old := model.rope_scaling)
            and stage.rope_scaling
            and old.rope_type == stage.rope_scaling.rope_type
        ):
            trained = old.original_max_position_embeddings or trained
        scaling = stage.rope_scaling.extending(trained) if stage.rope_scaling else model.rope_scaling
        config = config.updated(
            {
                "data.sequence_length": length,
                "train.batch_size": stage.batch_size or max(1, round(batch * before / length)),
                "model.max_position_embeddings": max(length, longest),
                "model.rope_theta": stage.rope_theta or model.rope_theta,
                "model.rope_scaling": scaling,
            }
        )
    return config


def at_step(config: C, step: int) -> C:
    """Return a resolved config as it holds at a step. `written` stays the whole run's."""
    written = config.written
    if len(shape_starts(written)) == 1:
        return config
    now = staged(written, step)
    length, batch = now.data.sequence_length, now.train.batch_size
    values: dict[str, Any] = {
        "model": Architecture.of(now.model),
        "data": config.data.model_copy(update={"sequence_length": length}),
        "batch_size": batch,
    }
    if isinstance(config, PortableConfig):
        values["train"] = config.train.model_copy(update={"batch_size": batch})
    if isinstance(config, ResolvedConfig):
        size = micro_batch_at(written, step, int(written.system.micro_batch_size))
        values["system"] = config.system.model_copy(update={"micro_batch_size": size})
    return replace(config, **values)


def micro_batch_at(config: Config, step: int, first: int) -> int:
    """Return the micro-batch size at a step, which keeps the token count of `first` sequences at step 1."""
    return max(1, first * int(config.data.sequence_length) // int(staged(config, step).data.sequence_length))


def tokens_until(config: Config, step: int) -> int:
    """Return how many tokens the steps up to this one train on."""
    return _sum_until(config, step, lambda now: 1)


def flops_until(config: Config, step: int) -> int:
    """Return the model's FLOPs in the steps up to this one. A teacher's and sampling's are not counted."""
    return _sum_until(config, step, cost.token_flops)


def _sum_until(config: Config, step: int, per_token: Callable[[Config], int]) -> int:
    starts, total = [start for start in shape_starts(config) if start <= step], 0
    for start, following in pairwise([*starts, step + 1]):
        now = staged(config, start)
        tokens = (following - start) * int(now.train.batch_size) * int(now.data.sequence_length)
        total += tokens * per_token(now)
    return total


def steps_for(config: Config, amount: float, until: Callable[[Config, int], int] = tokens_until) -> int:
    """Return the first step by which `until`, a running total of tokens or FLOPs, reaches `amount`."""
    return bisect_left(range(min(sys.maxsize, int(amount) + 2)), amount, key=partial(until, config))


def with_begun_stages(config: Config, parent: Config, step: int) -> Config:
    """Give a branch the length, batch and RoPE that its parent's stages had set by a step."""
    if any(stage.start_step <= step for stage in config.data.stages):
        return config
    begun = (
        s.model_copy(update={"train": ()}) for s in parent.data.stages if s.shape and s.start_step <= step
    )
    return config.updated({"data.stages": (*begun, *config.data.stages)})


def note_lost_stages(config: Config, step: int, stored: Config, stored_step: int) -> None:
    """Warn if a run continues from `step` without the context that its checkpoint had reached."""

    def context(one: Config) -> tuple[object, ...]:
        return one.data.sequence_length, one.model.rope_theta, one.model.rope_scaling

    had, has = staged(stored, stored_step), staged(config, step)
    if context(stored) != context(had) != context(has):
        notice(
            "data.stages: the checkpoint had the RoPE of a stage with "
            f"{had.data.sequence_length:,} tokens, and "
            f"this run goes on with other settings, at {has.data.sequence_length:,}. "
            "model.init_from keeps them."
        )


def check_stages(config: Config) -> None:
    """Refuse a stage that the objective or the model's positions cannot follow."""
    model = config.model
    for stage in (stage for stage in config.data.stages if stage.shape):
        where = f"data.stages: the stage at step {stage.start_step:,} sets"
        if config.objective.records:
            raise InputError(f"{where} {next(iter(stage.shape))}, which is only for text and chats.")
        if family_named(model.family).rotary or (model.init_from and not model.family):
            continue
        if stage.rope_theta or stage.rope_scaling:
            raise InputError(f"{where} RoPE, and the family {model.family} has learned positions.")
        if (rows := model.max_position_embeddings) and (stage.sequence_length or 0) > rows:
            raise InputError(
                f"{where} {stage.sequence_length:,} tokens, and the model has {rows:,} learned positions. "
                "model.max_position_embeddings sets those."
            )
