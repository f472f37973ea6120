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
from isotron.training.state import State

_PREFETCHED_STEPS = 4
_MOST_GRAPHS = 64  # Each kind of block has one for each shape of micro-batch. torch allows 8.
# Inductor then starts each collective as early, and waits for it as late, as the data flow allows.
_OVERLAPPING_COLLECTIVES: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
}


class Feed(NamedTuple):
    """What one step consumes."""

    batch: Batch
    """Of all ranks."""
    tensors: Tensors
    """This rank's rows."""
    supervised: int
    cursor: Cursor


class Outcome(NamedTuple):
    """Still on the device: reading a number waits for the step."""

    cursor: Cursor
    marks: Tensor
    """The loss, the gradient norm, whether the step was a spike, and how many in a row have been bad."""
    supervised: int
    means: dict[str, Tensor]
    """The loss, and what else the ledger has, for one token."""
    picks: dict[str, Tensor]
    loops: int
    """0 without a looped block."""
    norms: dict[str, Tensor]
    """Of each layer's gradient, if they are asked for."""


class Verdict(NamedTuple):
    """What an outcome says once it is read."""

    cursor: Cursor
    loss: float
    grad_norm: float
    skipped: str | None
    """The reason."""
    bad_in_a_row: int


def feeds(
    loader: Loader, state: State, last_step: int, stop: Event | None = None
) -> Generator[Feed, None, None]:
    def staged(batch: Batch, cursor: Cursor) -> Feed:
        ours = batch.part(state.team.place.replica, state.team.layout.dp, state.portion.rows)
        return Feed(batch, Tensors.staged(ours, state.device), int((batch.targets != IGNORED).sum()), cursor)

    return prefetched(
        (staged(*item) for item in loader.batches(state.cursor, last_step)), _PREFETCHED_STEPS, stop
    )


def train_step(state: State, feed: Feed, config: Config) -> Outcome:
    step, model, team = feed.cursor.step, state.model, state.team

    def seed_dropout(micro_batch: int) -> None:
        if config.model.drops:
            # Ranks that hold the same residual stream must drop the same parts of it.
            rank = team.rank if team.layout.sequence_parallel else team.rank - team.place.part
            torch.manual_seed(derive_seed(config.run.seed, "dropout", step, micro_batch, rank))

    # Every micro-batch divides by the whole step's count, so how the batch is split changes nothing.
    scale = state.optimizer.loss_scale / max(1, feed.supervised)
    loops = loops_at(model.arch, config.run.seed, step) or model.loops
    ledger = state.portion.backward(feed.tensors.on(state.device), scale, loops, seed_dropout)
    means = {name: total / state.optimizer.loss_scale for name, total in ledger.sums.items()}
    logged = config.log.grad_norms and (step % config.log.every == 0 or step == config.train.steps)
    norms = state.portion.layer_norms(state.optimizer.loss_scale) if logged else {}
    if any(stage.start_step == step for stage in config.data.stages):
        state.watch.forget()
    spike = torch.zeros((), dtype=torch.bool, device=state.device)

    def judge(norm: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal spike
        spike, diverged = state.watch(means["loss"], norm)
        return spike, diverged

    grad_norm = state.optimizer.step(rate_factor(config.schedule, step), judge if feed.supervised else None)
    if ledger.picks:
        for layer, router in model.routers().items():
            router.rebalance(ledger.picks[layer], grad_norm.isfinite() & ~spike)
    if config.system.sanity_checks:
        check_ranks(
            state.portion, state.optimizer.state, torch.from_numpy(feed.batch.ids), feed.tensors.ids, step
        )
    state.cursor = feed.cursor
    state.tokens_seen = state.tokens_seen + feed.batch.ids.size
    marks = torch.stack([means["loss"], grad_norm, spike, state.optimizer.state["skipped_in_a_row"]])
    return Outcome(feed.cursor, marks, feed.supervised, means, ledger.picks, loops, norms)


def with_transforms(state: State, config: Config) -> Config:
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
        if not state.team.alone:  # The other ranks may be in the middle of a collective.
            raise IsotronError(
                f"The model could not be compiled: {reason}. Set system.compile=false."
            ) from error
        notice(f"The model is not compiled, which is somewhat slower: {reason}")
        apply_transforms(state.model, system.recompute, whole_graphs=state.team.layout.ep == 1)
        state.optimizer.compile(None)
        config = config.updated({"system.compile": False})
    state.optimizer.drop_gradients()
    return config


def _compile(state: State, config: Config) -> None:
    """On a CPU, compiling validation and Muon's elementwise passes would take longer than it saves."""
    portion, layout, kind = state.portion, state.team.layout, hardware.backend(state.device)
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
    size, length = portion.micro_batch_size, settled(config.data.sequence_length)
    validates = not kind.is_host and 0 < config.eval.every < settled(config.train.steps)
    validation_shape = (size, length) if validates else None
    apply_transforms(state.model, config.system.recompute, compiler, layout.ep == 1, validation_shape)

    def blank(rows: int) -> tuple[Tensor, Tensor, Tensor | None]:
        ids = torch.zeros(rows, length, dtype=torch.int64, device=state.device)
        return ids, ids.clone(), ids.clone() if config.data.has_bounds else None

    # Each shape has a pass of its own: Dynamo refuses a gathered bf16 weight that has an fp32 gradient.
    for rows in filter(None, [portion.rows] if layout.pp > 1 else [size, portion.rows % size]):
        portion.backward(blank(rows), state.optimizer.loss_scale / (rows * length), 2, lambda _: None)
    if not kind.is_host:
        state.optimizer.compile(compiler)
    if validates:
        with evaluating(state.model):
            state.model(*blank(size))
        portion.release()
