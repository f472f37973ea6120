"""The training state: all that a step changes, how it is built and loaded, and what each rank saves."""

import fnmatch
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotron import plugins
from isotron.checkpoint import Checkpoint
from isotron.checkpoint.tensors import read_tensors, read_whole, stored_shapes
from isotron.config import ResolvedConfig, cost
from isotron.config.stages import tokens_until
from isotron.data import Cursor
from isotron.errors import notice, some
from isotron.infer.policy import Policy
from isotron.interop.finding import find_model
from isotron.interop.reading import (
    embedding_rows,
    load_checkpoint,
    load_foreign_adam,
    load_weights,
    start_spare_rows,
    whole_matrices,
)
from isotron.interop.stored import StoredModel
from isotron.kernels.quantized import QuantizedWeight
from isotron.model import Decoder, initialise, parameter_roles
from isotron.model.build import decoder_of
from isotron.model.parameters import lr_multipliers
from isotron.objectives import Objective, objective_of
from isotron.objectives.distill import Distillation
from isotron.optim import Optimizer, OptimizerParams, build_optimizer
from isotron.optim.spikes import SpikeDetector
from isotron.parallel.groups import ProcessGroups
from isotron.parallel.model import ParallelModel
from isotron.process import tune_heap
from isotron.progress import progress
from isotron.roles import Role
from isotron.shards import Shard, whole_region
from isotron.training.branching import takes_adam_state
from isotron.training.cuda_graph import StepGraph, step_graph
from isotron.training.init_from import first_new_id
from isotron.training.prepare import PreparedRun
from isotron.training.teacher import load_teacher

SCORES = "reference"
"""This folder of a checkpoint holds the reference's scores of DPO's pairs."""
_PARAMETERS_THAT_HIDE_PAGE_FAULTS = 2 * 10**9


@dataclass
class TrainState:
    """The model, the optimizer and the data position of a run, as this rank holds them."""

    parallel_model: ParallelModel
    objective: Objective
    optimizer: Optimizer
    spike_detector: SpikeDetector
    draws_random_numbers: bool
    """This is true if a step may use torch's RNG, for dropout or in a plugin, and so must seed it."""
    graph: StepGraph | None
    """This replays the step as a CUDA graph, where that is possible."""
    cursor: Cursor = field(default_factory=Cursor)
    tokens_seen: int = 0
    detours: list[dict[str, Any]] = field(default_factory=list)
    """These are the data cursors at a branch's start and after each rollback, as in `Manifest.detours`."""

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

    @property
    def dropout_rank(self) -> int:
        """Return the rank that seeds dropout, so that ranks with the same residual stream get one mask."""
        groups = self.groups
        return groups.rank if groups.layout.sequence_parallel else groups.rank - groups.place.tp_rank


def build_state(prepared: PreparedRun, config: ResolvedConfig, groups: ProcessGroups) -> TrainState:
    """Build the model and the optimizer, of which each rank makes or reads only what it holds."""
    is_short_of_memory = config.lora.quantize and config.system.recompute == "block"
    if is_short_of_memory and cost.matrix_parameters(config.model) > _PARAMETERS_THAT_HIDE_PAGE_FAULTS:
        tune_heap(frugal=True)  # Gaps in the heap would add a quarter to the peak.
    objective = objective_of(config)
    parallel_model, whole = ParallelModel(config, groups), decoder_of(config)  # Both are on the meta device.
    parallel_model.allocate(groups.device)
    params = OptimizerParams(
        parallel_model.parameters,
        parameter_roles(whole),
        groups.device,
        config.system.precision,
        lr_multipliers(whole),
        parallel_model.collectives,
    )
    for pattern in config.optimizer.no_decay_names:
        if not fnmatch.filter(parallel_model.placements, pattern):
            notice(f"optimizer.no_decay_names: {pattern} matches no parameter.")
    uses_plugin_in_step = any(
        plugins.is_plugin(kind, name)
        for _, kind, name in config.written.named_parts()
        if kind not in ("transform", "callback", "reward")
    )
    draws_random_numbers = (
        config.model.drops or bool(config.lora.rank and config.lora.dropout) or uses_plugin_in_step
    )
    optimizer = build_optimizer(params, config.optimizer)
    state = TrainState(
        parallel_model,
        objective,
        optimizer,
        SpikeDetector(config.guard, groups.device),
        draws_random_numbers,
        step_graph(config, groups, optimizer, draws_random_numbers),
        detours=prepared.detours,
    )
    tokenizer, size = prepared.corpus.tokenizer, parallel_model.micro_batch_size
    objective.policy = Policy(parallel_model.model, groups, config, tokenizer, parallel_model.packing, size)
    if prepared.teacher and isinstance(objective, Distillation) and parallel_model.model.pipeline_links.last:
        load_teacher(objective, prepared.teacher, tokenizer, config.system.precision, groups.device)
    if prepared.start and config.lora.rank:
        load_weights(whole, prepared.start, parallel_model.shards, _stop_ids(prepared))
    if prepared.start and (kind := config.lora.quantize):
        with progress(f"Quantising to {kind}", len(parallel_model.quantized)) as report:
            for done, (name, matrix) in enumerate(
                whole_matrices(whole, prepared.start, parallel_model.quantized)
            ):
                module, region = parallel_model.quantized[name]
                module.quantized = QuantizedWeight.of(matrix.to(groups.device), kind, region)
                report(done)
    load_state(state, prepared, config, prepared.checkpoint)
    if prepared.has_new_losses:
        state.spike_detector.reset()
    return state


def load_state(
    state: TrainState, prepared: PreparedRun, config: ResolvedConfig, checkpoint: Checkpoint | None
) -> None:
    """Load everything but frozen weights. Without a checkpoint, set the state before the run's first step."""
    whole = decoder_of(config)
    shards = state.parallel_model.changing
    source = checkpoint or prepared.parent
    continues = checkpoint or (prepared.parent if config.checkpoint.load_schedule else None)
    state.cursor = Cursor(**continues.manifest.cursor) if continues else prepared.first_cursor
    state.tokens_seen = (
        continues.manifest.tokens_seen if continues else tokens_until(config.written, state.step)
    )
    state.parallel_model.release()
    state.optimizer.reset()
    state.spike_detector.reset()
    if source:
        load_checkpoint(whole, source, shards)
        state.objective.scores = read_whole(source.folder / SCORES) | state.objective.scores
    else:
        start = prepared.start or (find_model(config.init_from) if config.init_from else None)
        load_start(state, prepared, config, start)
        if start and start.foreign and start.foreign.optimizer and takes_adam_state(config.written):
            load_foreign_adam(start.foreign, _optimizer_shards(state, state.optimizer.state))
    if source and (checkpoint or config.checkpoint.load_optimizer):
        _load_optimizer(state, source.folder / "optimizer", parameter_roles(whole))
        most = config.guard.max_skipped_steps - 1 if checkpoint else 0
        state.optimizer.state["skipped_in_a_row"].clamp_(max=most)


def load_start(
    state: TrainState, prepared: PreparedRun, config: ResolvedConfig, start: StoredModel | None
) -> None:
    """Set the weights that are not frozen as they are before the first step. `start` is `model.init_from`."""
    whole, shards = decoder_of(config), state.parallel_model.changing
    if not start:
        initialise(whole, config.run.seed, shards)
    elif config.lora.rank:
        _start_adapters(whole, state.parallel_model, prepared, start)
    else:
        load_weights(whole, start, shards, _stop_ids(prepared))
        if tokenizer := prepared.corpus.tokenizer:
            start_spare_rows(start, shards, tokenizer, first_new_id(prepared.corpus.config, start))


def _load_optimizer(state: TrainState, folder: Path, roles: dict[str, Role]) -> None:
    shapes, missing = stored_shapes(folder), set[str]()

    def read(tensors: dict[str, Tensor]) -> None:
        positions = [key for key in tensors if roles.get(_owner(key)) == Role.POSITION and tensors[key].ndim]
        read_tensors(folder, _optimizer_shards(state, tensors), positions)
        missing.update(tensors.keys() - shapes.keys())

    state.optimizer.load_state(read, shapes)
    read_tensors(folder, state.spike_detector.state)
    if missing:
        notice(f"The checkpoint has no optimizer state for {some(sorted(missing))}, which start from zero.")


def _stop_ids(prepared: PreparedRun) -> list[int]:
    return prepared.corpus.tokenizer.stop_ids if prepared.corpus.tokenizer else []


def _start_adapters(
    whole: Decoder, parallel_model: ParallelModel, prepared: PreparedRun, start: StoredModel
) -> None:
    """Initialise LoRA's matrices and tuned rows, from the stored adapter if the run continues one."""
    adapters = {name: parallel_model.shards[name] for name in parallel_model.parameters}
    initialise(whole, prepared.config.run.seed, adapters)
    load_weights(
        whole,
        start,
        {name: s for name, s in parallel_model.changing.items() if name not in adapters},
    )
    for name, pair in start.adapters().pairs.items() if start.is_continued else ():
        # Any further ranks stay as they were initialised, with B at zero.
        up = pair.up * (pair.scale * prepared.config.lora.rank / prepared.config.lora.alpha)
        for part, matrix in (("lora_a", pair.down), ("lora_b", up)):
            if shard := adapters.get(f"{name.removesuffix('weight')}{part}.weight"):
                shard.fill(matrix, whole_region(matrix.shape))
    for name, shard in adapters.items():
        if (embedding := name.replace(".tuned_rows", "")) != name:
            first_new = first_new_id(prepared.corpus.config, start)
            rows = embedding_rows(start, embedding, whole.tuned_ids, _stop_ids(prepared), first_new)
            shard.fill(rows, whole_region(rows.shape))


def _owner(key: str) -> str:
    """Return the name of the parameter that an optimizer state key belongs to, or "" if there is none."""
    return key.rpartition(".")[0]


def _optimizer_shards(state: TrainState, tensors: dict[str, Tensor]) -> dict[str, Shard]:
    return {
        key: replace(state.parallel_model.shards[_owner(key)], tensor=tensor)
        if state.optimizer.is_like_its_parameter(key, tensor)
        else Shard.whole(tensor)
        for key, tensor in tensors.items()
    }


def own_shards(state: TrainState) -> dict[str, dict[str, Shard]]:
    """Return the shards that this rank saves, by folder. Ranks with the same shard take turns, by tensor."""
    parallel_model, groups = state.parallel_model, state.groups
    turns = {name: index for index, name in enumerate(parallel_model.placements)}

    def is_ours(name: str, is_sharded: bool = True) -> bool:
        if not name:
            return groups.is_main
        copies, region = parallel_model.copies(name), parallel_model.shards[name].region
        # Unsharded state, such as a parameter's step count, is saved with the parameter's first shard.
        counts = is_sharded or not any(side.start for side in region)
        return bool(copies) and counts and copies[turns[name] % len(copies)] == groups.rank

    optimizer = _optimizer_shards(state, state.optimizer.saved_state() | state.spike_detector.state)
    scores = {key: Shard.whole(table) for key, table in state.objective.scores.items() if groups.is_main}
    return ({SCORES: scores} if scores else {}) | {
        "model": {name: shard for name, shard in parallel_model.changing.items() if is_ours(name)},
        "optimizer": {
            key: shard
            for key, shard in optimizer.items()
            if is_ours(_owner(key), state.optimizer.is_like_its_parameter(key, shard.tensor))
        },
    }
