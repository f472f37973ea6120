"""One update: gradients summed over micro-batches, and then the optimizer."""

import time
from collections.abc import Generator
from threading import Event
from typing import NamedTuple

import torch
from torch import Tensor

from isotron.config import Config, settled
from isotron.data import Cursor, Loader
from isotron.data.background import prefetched
from isotron.data.loader import IGNORED
from isotron.errors import log, notice
from isotron.infer.batches import Tensors
from isotron.model.ledger import Ledger
from isotron.model.recurrence import loops_at
from isotron.model.transforms import apply_transforms
from isotron.optim import rate_factor
from isotron.seeds import derive_seed
from isotron.training.state import State

_PREFETCHED_STEPS = 4
_MOST_GRAPHS = 64  # Each kind of block has one for each shape of micro-batch. torch allows 8.


class Feed(NamedTuple):
    """What one step consumes."""

    tensors: Tensors
    supervised: int
    cursor: Cursor


class Outcome(NamedTuple):
    """Still on the device: reading a number waits for the step."""

    step: int
    grad_norm: Tensor
    means: dict[str, Tensor]
    """The loss, and what else the ledger has, for one token."""
    loops: int
    """0 without a looped block."""


def feeds(
    loader: Loader, state: State, last_step: int, stop: Event | None = None
) -> Generator[Feed, None, None]:
    staged = (
        Feed(Tensors.staged(batch, state.device), int((batch.targets != IGNORED).sum()), cursor)
        for batch, cursor in loader.batches(state.cursor, last_step)
    )
    return prefetched(staged, _PREFETCHED_STEPS, stop)


def train_step(state: State, feed: Feed, config: Config) -> Outcome:
    step, size = feed.cursor.step, settled(config.system.micro_batch_size)
    # Every micro-batch divides by the whole step's count, so how the batch is split changes nothing.
    scale = state.optimizer.loss_scale / max(1, feed.supervised)
    model, ledger = state.model, Ledger()
    loops = loops_at(model.arch, config.run.seed, step) or model.loops
    for index, start in enumerate(range(0, len(feed.tensors.ids), size)):
        if config.model.dropout:
            torch.manual_seed(derive_seed(config.run.seed, "dropout", step, index, 0))
        model(*feed.tensors.rows(slice(start, start + size), state.device), scale, loops, ledger).backward()
    means = {name: total / state.optimizer.loss_scale for name, total in ledger.sums.items()}
    grad_norm = state.optimizer.step(rate_factor(config.schedule, step))
    for layer, router in model.routers().items() if ledger.picks else ():
        router.rebalance(ledger.picks[layer], grad_norm.isfinite())
    state.cursor, state.tokens_seen = feed.cursor, state.tokens_seen + feed.tensors.ids.numel()
    return Outcome(step, grad_norm, means, loops)


def with_transforms(state: State, config: Config) -> Config:
    """Compile now, for each micro-batch shape, so that a failure costs no step. Returns what then holds."""
    apply_transforms(state.model, config.system.recompute, settled(config.system.compile))
    if not config.system.compile:
        return config
    log.info("Compiling the model")
    started, size, batch_size = (
        time.monotonic(),
        settled(config.system.micro_batch_size),
        settled(config.train.batch_size),
    )
    try:
        for rows in {size, batch_size % size or size}:
            ids = torch.zeros(
                rows, settled(config.data.sequence_length), dtype=torch.int64, device=state.device
            )
            positions = ids.clone() if config.data.mask_documents else None
            with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
                state.model(
                    ids, ids.clone(), positions, state.optimizer.loss_scale / ids.numel(), 2
                ).backward()
        log.info("Compiled in %.0f s", time.monotonic() - started)
    except torch._dynamo.exc.TorchDynamoException as error:
        notice(f"The model is not compiled, which is somewhat slower: {str(error).strip().splitlines()[0]}")
        apply_transforms(state.model, config.system.recompute, compiled=False)
        config = config.updated({"system.compile": False})
    state.optimizer.drop_gradients()
    return config
