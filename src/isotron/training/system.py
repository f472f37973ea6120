"""How a run executes: the `system` section resolved for the hardware at hand, and torch set up to match."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from isotron import hardware
from isotron.config import Config, either, settled
from isotron.config.derive import without_data
from isotron.config.layout import Layout, check_layout, choose_layout
from isotron.errors import InputError, IsotronError, notice
from isotron.kernels import native
from isotron.model.cost import parameter_counts
from isotron.model.decoder import dtype_of
from isotron.model.flex import flex_obstacle
from isotron.model.grouped import has_kernel
from isotron.parallel.estimate import GIB, RUNTIME, Estimator, Setup
from isotron.parallel.world import World
from isotron.training.arithmetic import choose_arithmetic

# Compiling takes up to a minute and saves about a fifth of each step.
_SECONDS_THAT_REPAY_COMPILING = 300
_FLOPS_A_THREAD = {"fp32": 5e10, "bf16": 1.5e11, "fp16": 5e10, "int16": 1e11}
_FLOPS_A_GPU = 1e14
_NO_MEMORY = re.compile("out of memory|can.t allocate memory|not enough memory|ALLOC_FAILED|bad_alloc")


def device_and_layout(config: Config, world: World | None) -> tuple[torch.device, Layout]:
    """This process's device. It refuses a layout that cannot work, as far as the config alone shows."""
    system = config.system
    device = hardware.pick_device(config.system.device)
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    layout = choose_layout(system, world.size if world else None, world.local_size if world else gpus)
    known_shape = config.model.hidden_size and not config.model.init_from
    check_layout(layout, without_data(config) if known_shape else config)
    if device.type == "mps" and layout.size > 1:
        raise InputError("system.device: several processes cannot share MPS. Use system.device=cpu")
    # Slurm may show each process only its own GPU.
    own = bool(world) and gpus == 1 and "RANK" not in os.environ
    if gpus and not own and (needed := world.local_size if world else layout.size) > gpus:
        raise InputError(
            f"system: {needed} processes on this machine need as many GPUs, and it has {gpus}. "
            f"This works: system.dp={gpus} system.tp=1 system.pp=1 system.ep=1; or system.device=cpu"
        )
    if gpus > layout.size and not world and system.dp == "auto":
        notice(f"This layout uses {layout.size} of the {gpus} GPUs.")
    if not gpus and not world and layout.size * RUNTIME["cpu"] > hardware.total_memory(device):
        raise InputError(f"system: this machine has no memory for {layout.size:,} processes. Use system.dp=1")
    if gpus and world:
        torch.cuda.set_device(device := torch.device("cuda", 0 if own else world.local_rank))
    return device, layout


def machine(device: torch.device, layout: Layout) -> str:
    """What was derived for one machine is reused only on the same."""
    return hardware.describe(device) + (f"; {layout.overrides()}" if layout.size > 1 else "")


def with_system(config: Config, device: torch.device, layout: Layout = Layout(), on_node: int = 1) -> Config:  # noqa: B008
    """Every choice here follows from the config and the kind of hardware, never from a timing."""
    system = config.system
    arithmetic = choose_arithmetic(config.system, device)
    precision = arithmetic.precision
    cores = hardware.default_threads() if on_node == 1 else hardware.own_cores(on_node)
    threads = either(system.threads, cores)
    estimator = Estimator(config.updated(arithmetic.settings()), device.type, precision)
    memory = hardware.total_memory(device) / (on_node if device.type == "cpu" else 1)
    setup = choose_setup(config, estimator, layout, memory)
    _check_memory(estimator, setup, memory, device)

    rate = usual_flops(device.type, precision, threads)
    seconds = settled(config.train.steps) * estimator.device_flops(setup) / rate
    compiled = either(system.compile, not arithmetic.kernels and seconds > _SECONDS_THAT_REPAY_COMPILING)
    if compiled and (obstacle := hardware.missing_compiler(device)):
        notice(f"The model is not compiled, which is somewhat slower: {obstacle}.")
        compiled = False
    arch = estimator.model.arch
    bounded = config.data.has_bounds or 0 < arch.sliding_window < estimator.length
    if bounded and device.type != "cpu" and (obstacle := flex_obstacle(arch, device)):
        notice(f"Attention within documents or windows takes a slower path, of plain products: {obstacle}.")
    widths = arch.hidden_size, arch.moe_intermediate_size // layout.tp
    if arch.num_experts and device.type == "cuda" and not has_kernel(device, dtype_of(precision), widths):
        notice(
            "The experts run one by one, which is slower. "
            "One kernel for all needs bf16, a Hopper or Blackwell GPU, and widths that are multiples of 8."
        )
    pipeline = {"system.pipeline_cuts": setup.cuts, "system.pipeline_schedule": setup.schedule}
    return config.updated(
        {
            "system.device": device.type,
            **arithmetic.settings(),
            "system.threads": threads,
            "system.micro_batch_size": setup.micro_batch_size,
            "system.compile": compiled,
            "system.recompute": setup.recompute,
            "system.dp": layout.dp,
            **(pipeline if layout.pp > 1 else {}),
        }
    )


def usual_flops(device_type: str, precision: str, threads: int) -> float:
    """A rough figure for one process's arithmetic in a second."""
    return threads * _FLOPS_A_THREAD[precision] if device_type == "cpu" else _FLOPS_A_GPU


def choose_setup(config: Config, estimator: Estimator, layout: Layout, memory: float) -> Setup:
    """The micro-batch, and a pipeline's cuts and schedule."""
    system, batch_size = config.system, estimator.batch_size
    cuts = either(system.pipeline_cuts, estimator.cuts(layout.pp)) if layout.pp > 1 else ()
    if system.zero and not layout.zero:
        notice("system.zero has no effect, since system.dp is 1.")
    if (recompute := system.recompute) == "selective" and not layout.recomputes_selectively:
        notice("With system.ep below system.dp, whole blocks are recomputed, and not only their cheap parts.")
        recompute = "block"
    setup = Setup(layout, 1, recompute, cuts, either(system.pipeline_schedule, "1f1b"))
    size = either(system.micro_batch_size, estimator.largest_micro_batch(setup, memory))
    rows = layout.rows(batch_size)
    if size > rows:
        whose = "train.batch_size" if layout.dp == 1 else "each replica's part of the batch"
        notice(f"system.micro_batch_size is cut to {whose}, {rows}.")
    setup = replace(setup, micro_batch_size=min(size, rows))
    passes = estimator.passes(setup)
    if padding := layout.dp * (passes * setup.micro_batch_size if layout.pp > 1 else rows) - batch_size:
        notice(
            f"A batch of {batch_size:,} does not divide evenly over this layout, "
            f"so each step also computes {padding:,} rows of padding. They change nothing that is learned."
        )
    if passes < layout.pp and setup.schedule == "1f1b":
        notice(f"1F1B needs a micro-batch for each stage, and there are {passes}. The schedule is afab.")
        setup = replace(setup, schedule="afab")
    if layout.pp > 1 and layout.zero > 1:
        notice(
            "A pipeline keeps a stage's weights and gradients whole in a step, "
            f"so ZeRO {layout.zero} acts as 1."
        )
    return setup


def _check_memory(estimator: Estimator, setup: Setup, memory: float, device: torch.device) -> None:
    needs = estimator.memory(setup)
    if (state := needs["weights"] + needs["gradients"] + needs["optimizer"]) > memory:
        raise InputError(
            f"model: {parameter_counts(estimator.model).total():,} parameters need {state / GIB:,.1f} GiB "
            "in each process with their gradients and optimizer state, "
            f"and each has {memory / GIB:,.1f} GiB on this {device.type} device. "
            "Choose a smaller model, or ask `isotron plan` for a layout that fits."
        )


@contextmanager
def explaining_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not _NO_MEMORY.search(str(error)):
            raise
        system = config.system
        remedies = {
            f"system.micro_batch_size={settled(system.micro_batch_size) // 2}": system.micro_batch_size != 1,
            "system.recompute=block": system.recompute != "block",
            "system.zero=3": system.dp != 1 and system.zero < 3,
            "checkpoint.background=false": system.device == "cpu" and config.checkpoint.background,
            "more devices with system.tp or system.pp": True,
        }
        raise IsotronError(
            f"The {system.device} device ran out of memory. These need less and change nothing that is "
            f"learned: {', '.join(remedy for remedy, helps in remedies.items() if helps)}. "
            "The run then resumes from its last checkpoint."
        ) from None


@contextmanager
def configured(config: Config) -> Iterator[None]:
    """torch's process-wide settings and random state, put back afterwards for a program that calls us."""
    system, backend = config.system, torch.backends.cuda.matmul
    # Not use_deterministic_algorithms, which imports the compiler.
    mode, filling = torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    threads, products = torch.get_num_threads(), backend.allow_tf32
    if system.device == "cuda" and system.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_num_threads(settled(system.threads))
    torch.set_deterministic_debug_mode(
        "error" if system.device == "cpu" or system.deterministic else "default"
    )
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # TF32 keeps 10 bits, as 16-bit products do. Whoever asks for fp32 is owed all 23.
    backend.allow_tf32 = system.device == "cuda" and system.precision != "fp32"
    try:
        gpus = [torch.cuda.current_device()] if system.device == "cuda" else []
        with (
            torch.random.fork_rng(gpus, device_type="cuda"),
            native.using(system.kernels is True, system.precision == "int16"),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)
        torch.utils.deterministic.fill_uninitialized_memory = filling  # type: ignore[attr-defined]
        backend.allow_tf32 = products
