"""Training steps on the fake H100, set up as `isotron train` sets them up, and traced."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import torch

from rehearsal import fake, inductor
from rehearsal.trace import Trace

Backend = Literal["aot_eager", "inductor", "triton"]
"""How far compilation goes: to the graphs, to Triton source, or to machine code."""

Steps = Iterator[object]


def trace_steps(
    make_steps: Callable[[], Steps],
    backend: Backend = "aot_eager",
    ranks: int = 1,
    host_values: Sequence[int] = (0,),
) -> Trace:
    """Take two steps and return the second. It changes torch for good, so call it through a `Worker`."""
    from torch._dynamo.utils import counters

    recorder = fake.install(ranks, host_values)
    kernels = (inductor.use_aot_eager if backend == "aot_eager" else inductor.use_inductor)(recorder)
    backward = torch.autograd.backward
    ops_before = live_before = peak_before = 0

    def marked_backward(*args: object, **kwargs: object) -> None:
        nonlocal ops_before, live_before, peak_before
        backward(*args, **kwargs)
        ops_before, live_before = len(recorder.ops), recorder.live_bytes
        peak_before, recorder.peak_bytes = max(peak_before, recorder.peak_bytes), recorder.live_bytes

    torch.autograd.backward = marked_backward
    steps = make_steps()
    next(steps)
    graphs = counters["stats"]["unique_graphs"]
    recorder.ops.clear()
    peak_before = recorder.peak_bytes = 0
    next(steps)
    return Trace(
        ranks=ranks,
        forward_backward=recorder.ops[:ops_before],
        optimizer=recorder.ops[ops_before:],
        peak_bytes=max(peak_before, recorder.peak_bytes),
        optimizer_scratch_bytes=recorder.peak_bytes - live_before,
        graphs=graphs,
        graph_breaks=[*counters["graph_break"], *counters["unimplemented"]],
        late_graphs=counters["stats"]["unique_graphs"] - graphs,
        binaries=inductor.compile_kernels(kernels) if backend == "triton" else [],
    )


def trace_isotron(
    overrides: Sequence[str],
    backend: Backend = "aot_eager",
    ranks: int = 1,
    host_values: Sequence[int] = (0,),
) -> Trace:
    """Trace a step of a long run on random tokens, as rank 0 of so many. Other settings keep defaults."""
    from isotron import hardware
    from isotron.config import load_config
    from isotron.parallel.groups import joined
    from isotron.parallel.world import World
    from isotron.training.compiling import with_transforms
    from isotron.training.prepare import prepare_run
    from isotron.training.state import build_state
    from isotron.training.step import step_inputs, train_step
    from isotron.training.system import configured, device_and_layout, with_system

    if backend == "aot_eager":  # It stops short of Inductor, and so needs no Triton.
        hardware.missing_compiler = lambda device: None
    sizes = {}

    def steps() -> Steps:
        given = load_config(
            None, ["data.train=random", "train.steps=100000", f"run.dir={folder}", *overrides]
        )
        world = World(size=ranks, local_size=min(ranks, torch.accelerator.device_count()))
        device, layout = device_and_layout(given, world)
        prepared = prepare_run(given)
        config = with_system(prepared.config, device, layout, world.local_size)
        with (
            configured(config.system),
            joined(world, layout, device, config.system.timeout_minutes) as groups,
        ):
            state = build_state(prepared, config, groups)
            for key, slot in state.optimizer.state.items():
                kind = key.rpartition(".")[2]
                sizes[kind] = sizes.get(kind, 0) + slot.numel()
            config = with_transforms(state, config)
            for step_input in step_inputs(prepared.loader, state, 2):
                yield train_step(state, step_input, config)

    with tempfile.TemporaryDirectory() as folder:
        trace = trace_steps(steps, backend, ranks, host_values)
    muon = sizes.get("momentum", 0)
    return replace(trace, parameters=muon + sizes.get("exp_avg", 0), muon_parameters=muon)
