"""One update: gradients summed over micro-batches and ranks, and then the optimizer."""

import time
from collections.abc import Generator
from functools import partial
from threading import Event
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotron import hardware
from isotron.config import Config, settled
from isotron.data import Batch, Cursor, Loader
from isotron.data.background import prefetched
from isotron.data.loader import IGNORED
from isotron.errors import IsotronError, log, notice
from isotron.infer.batches import Tensors
from isotron.infer.generation import evaluating
from isotron.model.recurrence import loops_at
from isotron.model.transforms import apply_transforms
from isotron.optim import rate_factor
from isotron.parallel.sanity import check_ranks
from isotron.seeds import derive_seed
from isotron.training.state import TrainState

_PREFETCHED_STEPS = 4
_MOST_GRAPHS = 64  # Each kind of block has one for each shape of micro-batch. torch allows 8.
# Inductor then starts each collective as early, and waits for it as late, as the data flow allows.
_OVERLAPPING_COLLECTIVES: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
}


class StepInput(NamedTuple):
    """The data of one step."""

    batch: Batch
    """The global batch, before it is split among ranks."""
    tensors: Tensors
    """This rank's rows."""
    supervised: int
    cursor: Cursor


class StepOutput(NamedTuple):
    """The results of one step. They are still on the device, so reading one waits for the step."""

    cursor: Cursor
    marks: Tensor
    """The loss, the gradient norm, whether the step was a spike, and how many in a row have been bad."""
    supervised: int
    means: dict[str, Tensor]
    """The loss and its auxiliary terms, as means over the supervised tokens."""
    tokens_per_expert: dict[str, Tensor]
    loops: int
    """0 without a looped block."""
    norms: dict[str, Tensor]
    """The norm of each layer's gradient, if `log.grad_norms` asks for it."""


class StepStatus(NamedTuple):
    """A step's results once the host has read them."""

    cursor: Cursor
    loss: float
    grad_norm: float
    skipped: str | None
    """Why the update was skipped, if it was."""
    bad_in_a_row: int


def step_inputs(
    loader: Loader, state: TrainState, last_step: int, stop: Event | None = None
) -> Generator[StepInput, None, None]:
    def staged(batch: Batch, cursor: Cursor) -> StepInput:
        ours = batch.part(state.groups.place.dp_rank, state.groups.layout.dp, state.parallel_model.rows)
        return StepInput(
            batch, Tensors.staged(ours, state.device), int((batch.targets != IGNORED).sum()), cursor
        )

    return prefetched(
        (staged(*item) for item in loader.batches(state.cursor, last_step)), _PREFETCHED_STEPS, stop
    )


def train_step(state: TrainState, step_input: StepInput, config: Config) -> StepOutput:
    step, model, groups = step_input.cursor.step, state.model, state.groups

    def seed_dropout(micro_batch: int) -> None:
        if config.model.drops:
            # Ranks that hold the same residual stream must drop the same parts of it.
            rank = groups.rank if groups.layout.sequence_parallel else groups.rank - groups.place.tp_rank
            torch.manual_seed(derive_seed(config.run.seed, "dropout", step, micro_batch, rank))

    # Every micro-batch divides by the whole step's count, so how the batch is split changes nothing.
    scale = state.optimizer.loss_scale / max(1, step_input.supervised)
    loops = loops_at(model.arch, config.run.seed, step) or model.loops
    stats = state.parallel_model.backward(step_input.tensors.on(state.device), scale, loops, seed_dropout)
    means = {name: total / state.optimizer.loss_scale for name, total in stats.sums.items()}
    logged = config.log.grad_norms and (step % config.log.every == 0 or step == config.train.steps)
    norms = state.parallel_model.layer_norms(state.optimizer.loss_scale) if logged else {}
    if any(stage.start_step == step for stage in config.data.stages):
        state.spike_detector.forget()
    spike = torch.zeros((), dtype=torch.bool, device=state.device)

    def judge(norm: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal spike
        spike, diverged = state.spike_detector(means["loss"], norm)
        return spike, diverged

    grad_norm = state.optimizer.step(
        rate_factor(config.schedule, step), judge if step_input.supervised else None
    )
    if stats.tokens_per_expert:
        for layer, router in model.routers().items():
            router.rebalance(stats.tokens_per_expert[layer], grad_norm.isfinite() & ~spike)
    if config.system.sanity_checks:
        check_ranks(
            state.parallel_model,
            state.optimizer.state,
            torch.from_numpy(step_input.batch.ids),
            step_input.tensors.ids,
            step,
        )
    state.cursor = step_input.cursor
    state.tokens_seen = state.tokens_seen + step_input.batch.ids.size
    marks = torch.stack([means["loss"], grad_norm, spike, state.optimizer.state["skipped_in_a_row"]])
    return StepOutput(
        step_input.cursor, marks, step_input.supervised, means, stats.tokens_per_expert, loops, norms
    )


def with_transforms(state: TrainState, config: Config) -> Config:
    """Compile now, for each micro-batch shape, so that a failure costs no step. Returns what then holds."""
    system = config.system
    if not system.compile:
        apply_transforms(state.model, system.recompute)
        return config
    log.info("Compiling the model")
    started = time.monotonic()
    try:
        with (
            torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
            # Or recomputed attention would get a generator of its own, which no step's seed reaches.
            torch._functorch.config.patch(graphsafe_rng_functionalization=False),
        ):
            _compile(state, config)
        log.info("Compiled in %.0f s", time.monotonic() - started)
    except torch._dynamo.exc.TorchDynamoException as error:
        cause = getattr(error, "inner_exception", error)
        reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        if not state.groups.alone:  # The other ranks may be in the middle of a collective.
            raise IsotronError(
                f"The model could not be compiled: {reason}. Set system.compile=false."
            ) from error
        notice(f"The model is not compiled, which is somewhat slower: {reason}")
        apply_transforms(state.model, system.recompute, whole_graphs=state.groups.layout.ep == 1)
        state.optimizer.compile(None)
        config = config.updated({"system.compile": False})
    state.optimizer.drop_gradients()
    return config


def _compile(state: TrainState, config: Config) -> None:
    """On a CPU, compiling validation and Muon's elementwise passes would take longer than it saves."""
    parallel_model, layout, kind = state.parallel_model, state.groups.layout, hardware.backend(state.device)
    hardware.capabilities(state.device)  # Compiled code can read them, but cannot find them out.
    options = dict(_OVERLAPPING_COLLECTIVES) if layout.tp > 1 else {}
    if config.system.deterministic and not kind.is_host:
        options["deterministic"] = (
            True  # Or Inductor would choose among kernels that round differently by timing.
        )
    chosen: dict[str, Any] = (
        {"options": options} if kind.compiler == "inductor" else {"backend": kind.compiler}
    )
    compiler = partial(torch.compile, dynamic=False, **chosen)
    size, length = parallel_model.micro_batch_size, settled(config.data.sequence_length)
    validates = not kind.is_host and 0 < config.eval.every < settled(config.train.steps)
    validation_shape = (size, length) if validates else None
    apply_transforms(state.model, config.system.recompute, compiler, layout.ep == 1, validation_shape)

    def blank(rows: int) -> tuple[Tensor, Tensor, Tensor | None]:
        ids = torch.zeros(rows, length, dtype=torch.int64, device=state.device)
        return ids, ids.clone(), ids.clone() if config.data.has_bounds else None

    # Each shape has a pass of its own: Dynamo refuses a gathered bf16 weight that has an fp32 gradient.
    for rows in filter(None, [parallel_model.rows] if layout.pp > 1 else [size, parallel_model.rows % size]):
        parallel_model.backward(blank(rows), state.optimizer.loss_scale / (rows * length), 2, lambda _: None)
    if not kind.is_host:
        state.optimizer.compile(compiler)
    if validates:
        with evaluating(state.model):
            state.model(*blank(size))
        parallel_model.release()
