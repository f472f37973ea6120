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
from isotron.optim.watch import Watch
from isotron.parallel.portion import Portion
from isotron.parallel.team import Team
from isotron.roles import Role
from isotron.shards import Shard, whole_box
from isotron.training.plan import Plan


@dataclass
class State:
    portion: Portion
    optimizer: Optimizer
    watch: Watch
    cursor: Cursor = field(default_factory=Cursor)
    tokens_seen: int = 0
    detours: list[dict[str, Any]] = field(default_factory=list)
    """As a manifest has them."""

    @property
    def step(self) -> int:
        return self.cursor.step

    @property
    def model(self) -> Decoder:
        return self.portion.model

    @property
    def team(self) -> Team:
        return self.portion.team

    @property
    def device(self) -> torch.device:
        return self.team.device


def build_state(plan: Plan, config: Config, team: Team) -> State:
    """Each rank makes or reads only what it holds."""
    portion, whole = Portion(config, team), decoder_of(config)  # On the meta device.
    portion.allocate(team.device)
    optimizer = Optimizer(
        portion.parameters,
        parameter_roles(whole),
        config.optimizer,
        settled(config.system.precision),
        rate_multipliers(whole),
        portion.partners,
        team.device,
    )
    for pattern in config.optimizer.no_decay_names:
        if not fnmatch.filter(portion.spreads, pattern):
            notice(f"optimizer.no_decay_names: {pattern} matches no parameter.")
    state = State(portion, optimizer, Watch(config.guard, team.device), detours=plan.detours)
    if plan.start and config.lora.rank:
        load_weights(whole, plan.start, portion.shards, _stops(plan))
    load_state(state, plan, config, plan.checkpoint)
    if plan.has_new_data:
        state.watch.forget()
    return state


def load_state(state: State, plan: Plan, config: Config, checkpoint: Checkpoint | None) -> None:
    """All but frozen weights. With no checkpoint, it is the state before the run's first step."""
    whole = decoder_of(config)
    shards = state.portion.changing
    source = checkpoint or plan.parent
    goes_on = checkpoint or (plan.parent if config.checkpoint.load_schedule else None)
    state.cursor = Cursor(**goes_on.manifest.cursor) if goes_on else plan.first_cursor
    state.tokens_seen = (
        goes_on.manifest.tokens_seen if goes_on else state.step * plan.loader.batch_size * plan.loader.length
    )
    state.portion.release()
    state.optimizer.reset()
    state.watch.forget()
    if source:
        load_checkpoint(whole, source, shards)
    elif config.lora.rank:
        _start_adapters(whole, state.portion, plan)
    elif start := plan.start or (find_model(config.model.init_from) if config.model.init_from else None):
        load_weights(whole, start, shards, _stops(plan))
    else:
        initialise(whole, config.run.seed, shards)
    if source and (checkpoint or config.checkpoint.load_optimizer):
        slots, roles = _optimizer_shards(state), parameter_roles(whole)
        tables = [key for key in slots if slots[key].shape and roles[_owner(key)] == Role.POSITION]
        unmatched = read_tensors(source.folder / "optimizer", slots, tables)
        if fresh := sorted(unmatched & (slots.keys() - state.watch.state.keys())):
            notice(f"The checkpoint has no optimizer state for {some(fresh)}, which start from zero.")
        state.optimizer.state["skipped_in_a_row"].clamp_(
            max=config.guard.max_skipped_steps - 1 if checkpoint else 0
        )


def _stops(plan: Plan) -> list[int]:
    return plan.corpus.tokenizer.stop_ids if plan.corpus.tokenizer else []


def _start_adapters(whole: Decoder, portion: Portion, plan: Plan) -> None:
    adapters = {name: portion.shards[name] for name in portion.parameters}
    initialise(whole, plan.config.run.seed, adapters)
    load_weights(
        whole, settled(plan.start), {name: s for name, s in portion.changing.items() if name not in adapters}
    )
    for name, shard in adapters.items():
        if (table := name.replace(".tuned_rows", "")) != name:
            rows = table_rows(settled(plan.start), table, whole.tuned_ids, _stops(plan))
            shard.fill(rows, whole_box(rows.shape))


def _owner(key: str) -> str:
    """The parameter that a slot of the optimizer belongs to, or nothing."""
    return key.rpartition(".")[0]


def _optimizer_shards(state: State) -> dict[str, Shard]:
    return {
        key: replace(state.portion.shards[_owner(key)], tensor=slot) if slot.ndim else Shard.whole(slot)
        for key, slot in (state.optimizer.state | state.watch.state).items()
    }


def own_shards(state: State) -> dict[str, dict[str, Shard]]:
    """What this rank saves, by folder. The ranks that hold the same box take turns, by the tensor."""
    portion, team = state.portion, state.team
    turns = {name: index for index, name in enumerate(portion.spreads)}

    def is_ours(name: str, shard: Shard) -> bool:
        if not name:
            return team.leads
        copies, box = portion.copies(name), portion.shards[name].box
        # A parameter's count of steps goes with its first box.
        counts = bool(shard.shape) or not any(side.start for side in box)
        return bool(copies) and counts and copies[turns[name] % len(copies)] == team.rank

    return {
        "model": {name: shard for name, shard in portion.changing.items() if is_ours(name, shard)},
        "optimizer": {
            key: shard for key, shard in _optimizer_shards(state).items() if is_ours(_owner(key), shard)
        },
    }
