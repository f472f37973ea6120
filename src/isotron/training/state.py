"""Everything that a step changes, how it starts, and which of it each rank saves."""

import fnmatch
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from isotron.checkpoint import Checkpoint
from isotron.checkpoint.tensors import read_tensors
from isotron.config import Config, settled
from isotron.data import Cursor
from isotron.errors import notice, some
from isotron.interop.reading import load_checkpoint, load_weights, table_rows
from isotron.interop.stored import find_model
from isotron.model import Decoder, initialise, parameter_roles
from isotron.model.initialise import rate_multipliers
from isotron.model.lora import decoder_of
from isotron.optim import Optimizer
from isotron.optim.spikes import SpikeDetector
from isotron.parallel.groups import ProcessGroups
from isotron.parallel.model import ParallelModel
from isotron.roles import Role
from isotron.shards import Shard, whole_box
from isotron.training.plan import Plan


@dataclass
class TrainState:
    parallel_model: ParallelModel
    optimizer: Optimizer
    spike_detector: SpikeDetector
    cursor: Cursor = field(default_factory=Cursor)
    tokens_seen: int = 0
    detours: list[dict[str, Any]] = field(default_factory=list)
    """As a manifest has them."""

    @property
    def step(self) -> int:
        return self.cursor.step

    @property
    def model(self) -> Decoder:
        return self.parallel_model.model

    @property
    def groups(self) -> ProcessGroups:
        return self.parallel_model.groups

    @property
    def device(self) -> torch.device:
        return self.groups.device


def build_state(plan: Plan, config: Config, groups: ProcessGroups) -> TrainState:
    """Each rank makes or reads only what it holds."""
    parallel_model, whole = ParallelModel(config, groups), decoder_of(config)  # On the meta device.
    parallel_model.allocate(groups.device)
    optimizer = Optimizer(
        parallel_model.parameters,
        parameter_roles(whole),
        config.optimizer,
        settled(config.system.precision),
        rate_multipliers(whole),
        parallel_model.partners,
        groups.device,
    )
    for pattern in config.optimizer.no_decay_names:
        if not fnmatch.filter(parallel_model.spreads, pattern):
            notice(f"optimizer.no_decay_names: {pattern} matches no parameter.")
    state = TrainState(
        parallel_model, optimizer, SpikeDetector(config.guard, groups.device), detours=plan.detours
    )
    if plan.start and config.lora.rank:
        load_weights(whole, plan.start, parallel_model.shards, _stops(plan))
    load_state(state, plan, config, plan.checkpoint)
    if plan.has_new_data:
        state.spike_detector.forget()
    return state


def load_state(state: TrainState, plan: Plan, config: Config, checkpoint: Checkpoint | None) -> None:
    """All but frozen weights. With no checkpoint, it is the state before the run's first step."""
    whole = decoder_of(config)
    shards = state.parallel_model.changing
    source = checkpoint or plan.parent
    goes_on = checkpoint or (plan.parent if config.checkpoint.load_schedule else None)
    state.cursor = Cursor(**goes_on.manifest.cursor) if goes_on else plan.first_cursor
    state.tokens_seen = (
        goes_on.manifest.tokens_seen if goes_on else state.step * plan.loader.batch_size * plan.loader.length
    )
    state.parallel_model.release()
    state.optimizer.reset()
    state.spike_detector.forget()
    if source:
        load_checkpoint(whole, source, shards)
    elif config.lora.rank:
        _start_adapters(whole, state.parallel_model, plan)
    elif start := plan.start or (find_model(config.model.init_from) if config.model.init_from else None):
        load_weights(whole, start, shards, _stops(plan))
    else:
        initialise(whole, config.run.seed, shards)
    if source and (checkpoint or config.checkpoint.load_optimizer):
        slots, roles = _optimizer_shards(state), parameter_roles(whole)
        tables = [key for key in slots if slots[key].shape and roles[_owner(key)] == Role.POSITION]
        unmatched = read_tensors(source.folder / "optimizer", slots, tables)
        if fresh := sorted(unmatched & (slots.keys() - state.spike_detector.state.keys())):
            notice(f"The checkpoint has no optimizer state for {some(fresh)}, which start from zero.")
        state.optimizer.state["skipped_in_a_row"].clamp_(
            max=config.guard.max_skipped_steps - 1 if checkpoint else 0
        )


def _stops(plan: Plan) -> list[int]:
    return plan.corpus.tokenizer.stop_ids if plan.corpus.tokenizer else []


def _start_adapters(whole: Decoder, parallel_model: ParallelModel, plan: Plan) -> None:
    adapters = {name: parallel_model.shards[name] for name in parallel_model.parameters}
    initialise(whole, plan.config.run.seed, adapters)
    load_weights(
        whole,
        settled(plan.start),
        {name: s for name, s in parallel_model.changing.items() if name not in adapters},
    )
    for name, shard in adapters.items():
        if (table := name.replace(".tuned_rows", "")) != name:
            rows = table_rows(settled(plan.start), table, whole.tuned_ids, _stops(plan))
            shard.fill(rows, whole_box(rows.shape))


def _owner(key: str) -> str:
    """The parameter that a slot of the optimizer belongs to, or nothing."""
    return key.rpartition(".")[0]


def _optimizer_shards(state: TrainState) -> dict[str, Shard]:
    return {
        key: replace(state.parallel_model.shards[_owner(key)], tensor=slot)
        if slot.ndim
        else Shard.whole(slot)
        for key, slot in (state.optimizer.state | state.spike_detector.state).items()
    }


def own_shards(state: TrainState) -> dict[str, dict[str, Shard]]:
    """What this rank saves, by folder. The ranks that hold the same box take turns, by the tensor."""
    parallel_model, groups = state.parallel_model, state.groups
    turns = {name: index for index, name in enumerate(parallel_model.spreads)}

    def is_ours(name: str, shard: Shard) -> bool:
        if not name:
            return groups.is_main
        copies, box = parallel_model.copies(name), parallel_model.shards[name].box
        # A parameter's count of steps goes with its first box.
        counts = bool(shard.shape) or not any(side.start for side in box)
        return bool(copies) and counts and copies[turns[name] % len(copies)] == groups.rank

    return {
        "model": {name: shard for name, shard in parallel_model.changing.items() if is_ours(name, shard)},
        "optimizer": {
            key: shard for key, shard in _optimizer_shards(state).items() if is_ours(_owner(key), shard)
        },
    }
