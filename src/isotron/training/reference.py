"""The reference of DPO and GRPO, which is the run's own model with its starting weights put back in.

DPO scores each pair once, into the cache and the checkpoints. GRPO's KL penalty keeps a copy of the weights.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from isotron import __version__, atomic
from isotron.config import ResolvedConfig
from isotron.data import cache
from isotron.data.groups import Groups
from isotron.errors import InputError, IsotronError, collected_notices
from isotron.interop.finding import find_model
from isotron.objectives.dpo import DPO
from isotron.progress import progress
from isotron.training.prepare import REFERENCE, PreparedRun
from isotron.training.state import TrainState, load_start
from isotron.training.system import machine

_PAIRS_A_BLOCK = 64


def prepare_reference(
    state: TrainState, prepared: PreparedRun, config: ResolvedConfig, last_step: int
) -> None:
    """Have the reference ready for every evaluation, and for the steps up to `last_step`."""
    objective, loader = state.objective, prepared.loader
    if not config.objective.has_reference:
        return
    if isinstance(objective, DPO):
        wanted = [*loader.held_out_records(), *loader.records_until(state.cursor, last_step)]
        _score(state, prepared, config, objective, wanted)
    elif objective.policy.as_reference is nullcontext:
        with _with_starting_weights(state, prepared, config):
            kept = [tensor.clone() for tensor in _changing(state)]
        objective.policy.as_reference = partial(_swapped, state, kept)


def unscored(objective: DPO, wanted: list[tuple[Groups, list[int]]]) -> list[tuple[Groups, list[int]]]:
    """Return the wanted pairs that the reference has not scored, in blocks."""
    blocks = []
    for source, numbers in wanted:
        is_missing = objective.reference_of(source)[:, 0].isnan().tolist()
        missing = [number for number in numbers if is_missing[number]]
        blocks += [
            (source, missing[at : at + _PAIRS_A_BLOCK]) for at in range(0, len(missing), _PAIRS_A_BLOCK)
        ]
    return blocks


def _score(
    state: TrainState,
    prepared: PreparedRun,
    config: ResolvedConfig,
    objective: DPO,
    wanted: list[tuple[Groups, list[int]]],
) -> None:
    """Fill in the missing scores. The cache has them by block, so that a kill loses little."""
    groups, system = state.groups, config.system
    # A cached score must be bitwise equal to what this run would compute.
    how = (
        machine(state.device, groups.layout),
        system.precision,
        system.kernels,
        system.threads,
        system.compile,
    )
    model = (
        prepared.fingerprints.get(REFERENCE),
        config.written.model.model_dump_json(),
        config.lora.model_dump_json(),
    )
    key = (
        __version__,
        torch.__version__,
        *how,
        system.micro_batch_size,
        *model,
        config.run.seed * (not config.init_from),
    )
    is_cached, blocks = groups.is_main and not config.model.has_plugins, []
    for source, numbers in unscored(objective, wanted):
        path = cache.entry("reference", key, source.key, numbers) if is_cached else None
        scores = None
        with suppress(OSError, ValueError, EOFError, BadZipFile):
            scores = torch.from_numpy(np.load(path)["scores"]) if path else None
        if (scores := groups.all_gather(scores)[0]) is None:
            blocks.append((source, numbers, path))
        else:
            objective.reference_of(source)[numbers] = scores
    if not blocks:
        return
    with (
        _with_starting_weights(state, prepared, config),
        progress("Scoring the pairs with the reference", len(blocks)) as report,
    ):
        for done, (source, numbers, path) in enumerate(blocks):
            groups.pulse()
            scores = objective.scored(list(map(source.group, numbers)))
            if not scores.isfinite().all():
                raise IsotronError(
                    f"The starting model's log-probabilities are not finite in {system.precision}. Try "
                    "system.precision=fp32."
                )
            objective.reference_of(source)[numbers] = scores
            if path:
                np.savez(content := io.BytesIO(), scores=scores.numpy())  # A zip file has checksums.
                with suppress(OSError), atomic.new_file(path) as scratch:
                    scratch.write_bytes(content.getvalue())
            report(done + 1)


def _changing(state: TrainState) -> list[Tensor]:
    return [shard.tensor for shard in state.parallel_model.changing.values()]


@contextmanager
def _with_starting_weights(
    state: TrainState, prepared: PreparedRun, config: ResolvedConfig
) -> Iterator[None]:
    """Give the model its starting weights for the block. The trained ones wait in host memory."""
    if not (prepared.checkpoint or prepared.parent) and state.cursor == prepared.first_cursor:
        yield
        return
    start = prepared.start
    if config.init_from and not start:
        try:
            with collected_notices():
                start = find_model(config.init_from)
                if start.fingerprint() != prepared.fingerprints.get(REFERENCE):
                    raise InputError("Its weights have changed.")
        except InputError as error:
            raise InputError(
                f"model.init_from: the run needs {config.init_from} again, as its reference. {error}"
            ) from None
    trained = [tensor.to("cpu", copy=True) for tensor in _changing(state)]
    try:
        state.parallel_model.release()
        load_start(state, prepared, config, start)
        yield
    finally:
        state.parallel_model.release()
        for tensor, kept in zip(_changing(state), trained, strict=True):
            tensor.copy_(kept)


@contextmanager
def _swapped(state: TrainState, kept: list[Tensor]) -> Iterator[None]:
    def swap() -> None:
        state.parallel_model.release()
        for tensor, other in zip(_changing(state), kept, strict=True):
            spare = tensor.clone()
            tensor.copy_(other)
            other.copy_(spare)

    swap()
    try:
        yield
    finally:
        swap()
