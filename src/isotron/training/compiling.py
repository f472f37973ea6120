"""Applies activation checkpointing and torch.compile before the first step, so a failure costs no step."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from isotron import hardware
from isotron.config import ResolvedConfig
from isotron.config.stages import at_step
from isotron.errors import IsotronError, log, notice
from isotron.infer.generation import evaluating
from isotron.model.transforms import apply_transforms
from isotron.objectives import DeviceBatch
from isotron.training.cuda_graph import step_graph
from isotron.training.state import TrainState
from isotron.training.step import forward_backward

_MOST_GRAPHS = 64  # Each kind of block has one for each shape of micro-batch. torch allows 8.
# Inductor then starts each collective as early, and waits for it as late, as the data flow allows.
_OVERLAPPING_COLLECTIVES: dict[str, Any] = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["sink_waits", "raise_comms"],
}


def ready_for(step: int, state: TrainState, config: ResolvedConfig) -> ResolvedConfig:
    """Give the model the length, batch and RoPE of a step, compile it, and return that step's config."""
    config, policy = at_step(config, step), state.objective.policy
    state.model.arch = replace(
        state.model.arch,
        **{
            key: getattr(config.model, key)
            for key in ("rope_theta", "rope_scaling", "max_position_embeddings")
        },
    )
    state.parallel_model.size_batches(config)
    policy.config, policy.micro_batch_size = config, state.parallel_model.micro_batch_size
    state.graph = step_graph(config, state.groups, state.optimizer, state.draws_random_numbers)
    return with_transforms(state, config)


def with_transforms(state: TrainState, config: ResolvedConfig) -> ResolvedConfig:
    """Apply the transforms, and return the config, with `system.compile` off if compiling failed."""
    system = config.system
    if not system.compile:
        apply_transforms(state.model, system.recompute)
        return config
    log.info("Compiling the model")
    started = time.monotonic()
    try:
        with (
            torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
            # Otherwise recomputed attention would get its own RNG, which the step's seed does not set.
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
        state.objective.compile(None, None)
        state.optimizer.compile(None)
        written = config.written.updated({"system.compile": False})
        config = replace(config, written=written, system=system.model_copy(update={"compile": False}))
    state.optimizer.drop_gradients()
    return config


def _compile(state: TrainState, config: ResolvedConfig) -> None:
    """Compile for each micro-batch shape, by running blank batches.

    On a CPU, validation and Muon's elementwise passes stay eager, as compiling costs more than it saves.
    """
    parallel_model, layout, kind = state.parallel_model, state.groups.layout, hardware.backend(state.device)
    hardware.capabilities(state.device)  # Cache them now, since compiled code cannot probe the device.
    options = dict(_OVERLAPPING_COLLECTIVES) if layout.tp * layout.cp > 1 else {}
    if config.system.deterministic and not kind.is_host:
        options["deterministic"] = True  # Otherwise autotuning picks among kernels that round differently.
    chosen: dict[str, Any] = (
        {"options": options} if kind.compiler == "inductor" else {"backend": kind.compiler}
    )
    compiler = partial(torch.compile, dynamic=False, **chosen)
    size, length = parallel_model.micro_batch_size, config.row_length
    validates = not kind.is_host and 0 < config.eval.every < config.train.steps
    scores = not kind.is_host and config.objective.has_reference
    validation_shape = (size, length // layout.cp) if validates or scores else None
    apply_transforms(state.model, config.system.recompute, compiler, layout.ep == 1, validation_shape)
    state.objective.compile(compiler, validation_shape)

    def blank(rows: int) -> DeviceBatch:
        return state.objective.blank(rows, length, state.device, config.data.has_bounds)

    # Each shape has a pass of its own: Dynamo refuses a gathered bf16 weight that has an fp32 gradient.
    rest = int(size > 1) if parallel_model.has_two_shapes else parallel_model.rows % size
    for rows in filter(None, [parallel_model.rows] if layout.pp > 1 else [size, rest]):
        forward_backward(state, blank(rows), state.optimizer.loss_scale / (rows * length), 2, config, 0)
    if not kind.is_host:
        state.optimizer.compile(compiler)
    if validates and not config.objective.records:
        with evaluating(state.model):
            state.objective.validation_loss(state.model, blank(size))
        parallel_model.release()
