"""One training step: gradients are summed over micro-batches and ranks, and then the optimizer updates."""

from collections.abc import Generator
from functools import partial
from threading import Event
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotron.config import ResolvedConfig
from isotron.data import Batch, Cursor, Loader
from isotron.data.background import prefetched
from isotron.model.recurrence import loops_at
from isotron.objectives import DeviceBatch, StepStats
from isotron.parallel.model import check_ranks
from isotron.seeds import derive_seed
from isotron.training.state import TrainState

_PREFETCHED_STEPS = 4


class StepInput(NamedTuple):
    """The data of one step."""

    batch: Batch
    """This is the global batch, before it is split among ranks."""
    local_batch: DeviceBatch
    """These are this rank's rows."""
    normaliser: int
    """The summed loss is divided by this. It counts the global batch's supervised tokens."""
    cursor: Cursor


class StepOutput(NamedTuple):
    """The results of one step. Its tensors are still on the device, so reading one waits for the step."""

    cursor: Cursor
    normaliser: int
    tokens: int
    loops: int
    """This is how often a looped block ran, and 0 without one."""
    status: Tensor
    """It holds the loss, the gradient norm, whether the step was a spike, and the bad steps in a row."""
    means: dict[str, Tensor]
    """These are the loss and its auxiliary terms, as means over the supervised tokens."""
    tokens_per_expert: dict[str, Tensor]
    layer_norms: dict[str, Tensor]
    """Each layer's gradient norm is here, if `log.grad_norms` asks for it."""
    figures: dict[str, Any]
    """These are the objective's metrics that are on the host, such as rewards."""


def step_inputs(
    loader: Loader, state: TrainState, last_step: int, stop: Event | None = None
) -> Generator[StepInput, None, None]:
    """Yield the inputs of the steps to come, which a thread prepares ahead."""

    batches = loader.batches(state.cursor, last_step)
    return prefetched((_step_input(state, *item) for item in batches), _PREFETCHED_STEPS, stop)


def _step_input(state: TrainState, batch: Batch, cursor: Cursor) -> StepInput:
    groups = state.groups
    rows = batch.part(groups.place.dp_rank, groups.layout.dp, state.parallel_model.rows_of(len(batch.ids)))
    return StepInput(batch, DeviceBatch.pinned(rows, state.device), state.objective.normaliser(batch), cursor)


def train_step(state: TrainState, step_input: StepInput, config: ResolvedConfig) -> StepOutput:
    """Take one step, and advance `state`. It returns before the device has finished the step."""
    step = step_input.cursor.step
    completed, figures = state.objective.completed(step_input.batch, step)  # It may sample from the model.
    if completed is not step_input.batch:
        step_input = _step_input(state, completed, step_input.cursor)
    batch = step_input.local_batch
    if any(stage.start_step == step for stage in config.data.stages):
        state.spike_detector.reset()  # New data has losses of its own.
    loops = loops_at(config.model, config.run.seed, step) or state.model.loops  # For recurrent depth.
    logs_norms = config.log.grad_norms and (step % config.log.every == 0 or step == config.train.steps)
    has_loss = step_input.normaliser > 0
    normaliser, lr_factor = max(1, step_input.normaliser), config.schedule.lr_factor(step)

    on_device = partial(
        _step_on_device, state, config, step=step, loops=loops, logs_norms=logs_norms, has_loss=has_loss
    )
    if state.graph:
        replayable = has_loss and not (logs_norms or config.profile.start)
        results = state.graph.run(on_device, batch, (normaliser, lr_factor), replayable)
    else:
        results = on_device(batch.on(state.device), normaliser, lr_factor)
    status, means, tokens_per_expert, layer_norms = results

    if config.system.sanity_checks:
        ids = torch.from_numpy(step_input.batch.ids), batch.inputs
        check_ranks(state.parallel_model, state.optimizer.state, *ids, step)
    state.cursor = step_input.cursor
    state.tokens_seen += completed.tokens
    return StepOutput(
        state.cursor,
        step_input.normaliser,
        completed.tokens,
        loops,
        status,
        means,
        tokens_per_expert,
        layer_norms,
        figures,
    )


def _step_on_device(
    state: TrainState,
    config: ResolvedConfig,
    batch: DeviceBatch,
    normaliser: int | Tensor,
    lr_factor: float | Tensor,
    *,
    step: int,
    loops: int,
    logs_norms: bool,
    has_loss: bool,
) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor], dict[str, Tensor]]:
    """Do all of a step's work on the device: forward, backward, and the optimizer's update."""
    optimizer = state.optimizer
    # Every micro-batch divides by the whole step's count, so how the batch is split changes nothing.
    stats = forward_backward(state, batch, optimizer.loss_scale / normaliser, loops, config, step)
    means = {name: total / optimizer.loss_scale for name, total in stats.sums.items()}
    layer_norms = state.parallel_model.layer_norms(optimizer.loss_scale) if logs_norms else {}
    spike = torch.zeros((), dtype=torch.bool, device=state.device)

    def check_spike(grad_norm: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal spike
        # GRPO's loss is a sum of advantages that nearly cancel, and its jumps mean nothing.
        spike, diverged = state.spike_detector(means["loss"] * (config.objective.name != "grpo"), grad_norm)
        return spike, diverged

    if state.draws_random_numbers:
        torch.manual_seed(derive_seed(config.run.seed, "optimizer", step))
    grad_norm = optimizer.step(lr_factor, check_spike if has_loss else None)
    for layer, router in state.model.routers().items() if stats.tokens_per_expert else ():
        router.rebalance(stats.tokens_per_expert[layer], grad_norm.isfinite() & ~spike)
    status = torch.stack([means["loss"], grad_norm, spike, optimizer.state["skipped_in_a_row"]])
    return status, means, stats.tokens_per_expert, layer_norms


def forward_backward(
    state: TrainState, batch: DeviceBatch, scale: Tensor, loops: int, config: ResolvedConfig, step: int
) -> StepStats:
    """Leave the whole step's gradients in the parameters, and return its statistics, summed over ranks."""
    parallel_model, objective = state.parallel_model, state.objective
    stats = StepStats(config.model, objective.metrics, state.device)
    forward = partial(objective.forward, state.model, scale=scale, loops=loops, stats=stats)
    with parallel_model.accumulating_gradients():
        for index, rows in enumerate(parallel_model.micro_batches(len(batch.targets))):
            if state.draws_random_numbers:
                torch.manual_seed(derive_seed(config.run.seed, "dropout", step, index, state.dropout_rank))
            parallel_model.forward_backward(forward, batch.rows(rows, parallel_model.packing.multiple))
    for total in stats.totals:
        state.groups.all_reduce(total)
    return stats
