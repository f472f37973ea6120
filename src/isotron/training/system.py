"""Resolves the `system` section for the hardware at hand, checks that the run fits, and sets torch up."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from isotron import hardware
from isotron.config import Architecture, Config, PortableConfig, ResolvedConfig, either
from isotron.config.derive import without_data
from isotron.config.layout import ParallelDims, check_layout, choose_layout, stage_count
from isotron.config.resolved import System, resolved, sized
from isotron.config.schema import LoraConfig, SystemConfig
from isotron.config.stages import at_step, micro_batch_at, shape_starts
from isotron.errors import InputError, IsotronError, notice, some
from isotron.kernels import build, flex, fp8, native, ops
from isotron.model.decoder import Decoder, dtype_of
from isotron.model.parameters import parameter_counts
from isotron.model.transforms import fp8_candidates
from isotron.parallel.estimate import GIB, USABLE_MEMORY, Estimator, Setup
from isotron.parallel.placement import computed_region, placements
from isotron.parallel.world import World

# Compiling takes up to a minute and saves about a fifth of each step.
_SECONDS_THAT_REPAY_COMPILING = 300
_FLOPS_A_THREAD = {"fp32": 5e10, "bf16": 1.5e11, "fp16": 5e10, "int16": 1e11}
_FLOPS_A_GPU = 1e14
_ONE_PROCESS = ParallelDims()
_QLORA_ACTIVATIONS_ON_A_CPU = 2 * GIB
_NO_MEMORY = re.compile("out of memory|can.t allocate memory|not enough memory|ALLOC_FAILED|bad_alloc")


class Kernels(NamedTuple):
    """The precision of a run's matmuls, and whether it uses isotron's own kernels."""

    precision: str
    kernels: bool

    def settings(self) -> dict[str, str | bool]:
        return {"system.precision": self.precision, "system.kernels": self.kernels}


def check_precision(system: SystemConfig, device: torch.device) -> None:
    """Refuse fp8 on a device without it. It rounds far more coarsely, so no other precision replaces it."""
    if system.precision == "fp8" and not hardware.capabilities(device).fp8_dtypes:
        raise no_fp8(hardware.describe(device))


def no_fp8(device_name: str) -> InputError:
    return InputError(
        f"system.precision: this device ({device_name}) has no FP8 matmul. fp8 needs {hardware.FP8_NEEDS}. "
        "system.precision=auto runs here, and resumes an FP8 run too."
    )


def choose_kernels(system: SystemConfig, device: torch.device) -> Kernels:
    """Choose the precision and the kernels. What is unavailable falls back, so one config runs anywhere."""
    check_precision(system, device)
    on_host = hardware.backend(device).is_host
    if system.kernels is False:
        obstacle: str | None = "system.kernels is off"
    elif on_host:
        obstacle = build.obstacle()
    elif system.kernels == "auto":
        obstacle = "Hopper's have not been tested on a GPU"
    else:
        obstacle = (
            None if hardware.capabilities(device).hopper_kernels else "they are for CPUs and Hopper GPUs"
        )
    if obstacle and either(system.kernels, on_host and build.suits_this_cpu()):
        which = "CPU kernels are not used, which is slower" if on_host else "kernels are not used"
        notice(f"isotron's {which}: {obstacle}.")
    fastest: str = hardware.fastest_precision(device)
    if fastest == "fp32" and on_host and not obstacle and build.integers_are_faster():
        fastest = "int16"
    precision = either(system.precision, fastest)
    if precision == "int16" and (obstacle or not on_host):
        notice("system.precision: int16 needs isotron's CPU kernels, so the matmuls are in fp32.")
        precision = "fp32"
    if on_host and precision not in ("fp32", "int16", fastest):
        notice(
            f"system.precision: this CPU has no fast {precision}, so it will be much slower than {fastest}."
        )
    return Kernels(precision, not obstacle)


def note_unused_kernels(given: SystemConfig, resumed: SystemConfig, device: torch.device) -> None:
    """Tell the user if a resumed run could now use the CPU kernels.

    A resume keeps what auto chose at first, since a change would break bitwise reproducibility.
    """
    on_host = hardware.backend(device).is_host
    if given.kernels == "auto" and resumed.kernels is False and on_host and not build.obstacle():
        fastest = choose_kernels(SystemConfig(), device).precision
        notice(
            "The run continues without isotron's CPU kernels, which it lacked earlier. They work now, and "
            f"system.kernels=true system.precision={fastest} is faster."
        )


def device_and_layout(config: Config, world: World | None) -> tuple[torch.device, ParallelDims]:
    """Return this process's device and the layout. Refuse a layout that the config shows cannot work."""
    system = config.system
    device = hardware.pick_device(config.system.device)
    gpus = hardware.device_count(device)
    kind = hardware.backend(device)
    check_precision(system, device)
    layout = choose_layout(system, world.size if world else None, world.local_size if world else gpus)
    known_shape = config.model.hidden_size and not config.model.init_from
    check_layout(layout, without_data(config) if known_shape else config)
    if not (kind.is_host or kind.is_discrete) and layout.size > 1:
        raise InputError(
            f"system.device: several processes cannot share {device.type.upper()}. Use system.device=cpu"
        )
    # Slurm may show each process only its own GPU.
    own = bool(world) and gpus == 1 and "RANK" not in os.environ
    if gpus and not own and (needed := world.local_size if world else layout.size) > gpus:
        raise InputError(
            f"system: {needed} processes on this machine need as many GPUs, and it has {gpus}. "
            f"This works: system.dp={gpus} system.tp=1 system.pp=1 system.ep=1"
            f"{' system.cp=1' * (layout.cp > 1)}; or system.device=cpu"
        )
    if kind.static_shapes and layout.ep > 1:
        raise InputError(
            f"system.ep: expert parallelism has new shapes in every step, and a {device.type} device "
            "compiles each shape. Use system.ep=1, with system.zero=3 to shard the experts."
        )
    if gpus > layout.size and not world and system.dp == "auto":
        notice(f"This layout uses {layout.size} of the {gpus} GPUs.")
    if not gpus and not world and layout.size * kind.runtime_bytes > hardware.total_memory(device):
        raise InputError(f"system: this machine has no memory for {layout.size:,} processes. Use system.dp=1")
    if gpus and world:
        device = hardware.bind(device, 0 if own else world.local_rank)
    return device, layout


def machine(device: torch.device, layout: ParallelDims) -> str:
    """Describe the hardware and the layout. A resume reuses derived system settings only if this matches."""
    return hardware.describe(device) + (f"; {layout.overrides()}" if layout.size > 1 else "")


def with_system(
    config: PortableConfig,
    device: torch.device,
    layout: ParallelDims = _ONE_PROCESS,
    on_node: int = 1,
    teacher: Architecture | None = None,
) -> ResolvedConfig:
    """Resolve the `system` section. Each choice follows from the config and the hardware, never a timing."""
    system = config.written.system
    kernels = choose_kernels(system, device)
    precision = kernels.precision
    cores = hardware.default_threads() if on_node == 1 else hardware.own_cores(on_node)
    threads = either(system.threads, cores)
    estimator = Estimator(
        sized(config.written.updated(kernels.settings())),
        device.type,
        precision,
        teacher,
        hardware.total_memory(device),
    )
    memory = hardware.total_memory(device) / (on_node if hardware.backend(device).is_host else 1)
    setup = choose_setup(system, estimator, layout, memory)
    _check_memory(estimator, setup, memory, device)
    _note_stages_that_outgrow(estimator, setup, memory, precision)

    flops_per_second = usual_flops(device.type, precision, threads)
    seconds = config.train.steps * estimator.device_flops(setup) / flops_per_second
    # Unless they are fused, FP8's casts cost more than its matmuls save.
    already_fused = kernels.kernels and hardware.backend(device).is_host
    repays = precision == "fp8" or (not already_fused and seconds > _SECONDS_THAT_REPAY_COMPILING)
    compiled = either(system.compile, repays)
    if compiled and (obstacle := hardware.missing_compiler(device)):
        notice(f"The model is not compiled, which is somewhat slower: {obstacle}.")
        compiled = False
    if precision == "fp8" and not compiled:
        notice("system.precision: fp8 without compiling is slower than bf16, since its casts are not fused.")
    if fallbacks := _fallbacks(config, device, precision, layout):
        notice(
            f"Plain torch operations, which are slower, stand in on this device for {'; '.join(fallbacks)}."
        )
    if precision == "fp8":
        _note_layers_without_fp8(estimator.model, layout.tp)
    pipeline = {"system.pipeline_cuts": setup.cuts, "system.pipeline_schedule": setup.schedule}
    chosen = config.written.updated(
        {
            "system.device": device.type,
            **kernels.settings(),
            "system.threads": threads,
            "system.micro_batch_size": setup.micro_batch_size,
            "system.compile": compiled,
            "system.recompute": setup.recompute,
            "system.dp": layout.dp,
            **(pipeline if layout.pp > 1 else {}),
        }
    )
    return resolved(chosen)


def memory_needed(
    config: ResolvedConfig, device: torch.device, layout: ParallelDims, teacher: Architecture | None
) -> float:
    """Estimate the bytes that each process of a run needs at its peak."""
    system = config.system
    estimator = Estimator(config, device.type, system.precision, teacher, hardware.total_memory(device))
    setup = Setup(
        layout, system.micro_batch_size, system.recompute, system.pipeline_cuts, system.pipeline_schedule
    )
    return sum(estimator.memory(setup).values())


def _fallbacks(
    config: PortableConfig, device: torch.device, precision: str, layout: ParallelDims
) -> list[str]:
    """List the operations that this run would use and its accelerator lacks."""
    if hardware.backend(device).is_host:
        return []
    arch = config.model
    has, dtype, found = hardware.capabilities(device), dtype_of(precision), []
    if config.optimizer.name in ("muon", "adamw") and not has.fused_adamw:
        found.append("fused AdamW")
    if dtype != torch.float32 and not config.lora.rank and not has.fp32_matmul_output:
        found.append("the matmul that adds to the head's fp32 gradient")
    bounded = config.data.has_bounds or 0 < arch.sliding_window < config.data.sequence_length
    heads = (arch.smallest_head, arch.global_head_dim or arch.smallest_head)
    obstacles = (flex.obstacle(size, bool(arch.attention_dropout), device) for size in heads)
    if (bounded or arch.changes_scores) and (obstacle := next(filter(None, obstacles), None)):
        kind = "within documents or windows" if bounded else "with a soft cap or sinks"
        found.append(f"attention {kind} ({obstacle})")
    widths = arch.hidden_size, arch.moe_intermediate_size // layout.tp
    if arch.num_experts and not ops.has_grouped_kernel(device, dtype, widths):
        found.append(
            "the experts' grouped matmul "
            "(it needs bf16, a Hopper or Blackwell GPU, and widths that are multiples of 8)"
        )
    return found


def _note_layers_without_fp8(model: Decoder, tp: int) -> None:
    layers, layout = fp8_candidates(model), ParallelDims(tp=tp)
    shared = placements(model, ())
    shapes = (tuple(map(len, computed_region(shared[f"{path}.weight"], layout, 0))) for path in layers)
    if unfit := [path for path, shape in zip(layers, shapes, strict=True) if not fp8.accepts(shape)]:
        notice(
            f"system.precision: {len(unfit):,} of {len(layers):,} linear layers stay in bf16 "
            f"({some(unfit)}). FP8 needs dimensions of {fp8.SHORTEST_SIDE} or more "
            f"that are multiples of {fp8.MULTIPLE}."
        )


def usual_flops(device_type: str, precision: str, threads: int) -> float:
    """Return a rough estimate of one process's FLOP/s."""
    return threads * _FLOPS_A_THREAD[precision] if hardware.backend(device_type).is_host else _FLOPS_A_GPU


def _usual_recompute(estimator: Estimator, setup: Setup, memory: float) -> str:
    """Return the default of `system.recompute`, which is on only where activations undo QLoRA's saving."""
    if not estimator.lora.quantize:
        return "none"
    needs = estimator.memory(setup)
    activations = max(one["activations"] for one in estimator.moments(setup, 0))
    is_large = estimator.backend.is_host and activations > _QLORA_ACTIVATIONS_ON_A_CPU
    return "block" if is_large or sum(needs.values()) > USABLE_MEMORY * memory else "none"


def choose_setup(system: SystemConfig, estimator: Estimator, layout: ParallelDims, memory: float) -> Setup:
    """Choose the micro-batch size, the activation checkpointing, and a pipeline's cuts and schedule."""
    batch_size = estimator.batch_size
    cuts = (
        either(system.pipeline_cuts, estimator.cuts(stage_count(system, layout.pp))) if layout.pp > 1 else ()
    )
    if system.zero and not layout.zero:
        notice("system.zero has no effect, since system.dp is 1.")
    recompute = either(system.recompute, _usual_recompute(estimator, Setup(layout, 1, "none", cuts), memory))
    if recompute == "selective" and not layout.recomputes_selectively:
        notice("With system.ep below system.dp, activation checkpointing covers whole blocks.")
        recompute = "block"
    setup = Setup(layout, 1, recompute, cuts, either(system.pipeline_schedule, "1f1b"))
    size = either(system.micro_batch_size, estimator.largest_micro_batch(setup, memory))
    rows = layout.rows(batch_size)
    if size > rows:
        whose = "train.batch_size" if layout.dp == 1 else "each replica's part of the batch"
        notice(f"system.micro_batch_size is cut to {whose}, {rows}.")
    setup = replace(setup, micro_batch_size=min(size, rows))
    passes = estimator.passes(setup)
    padding = layout.dp * (passes * setup.micro_batch_size if layout.pp > 1 else rows) - batch_size
    if padding and not estimator.config.objective.records:
        notice(
            f"A batch of {batch_size:,} does not divide evenly over this layout, "
            f"so each step also computes {padding:,} rows of padding. They change nothing that is learned."
        )
    for start in shape_starts(estimator.config.written)[1:]:
        if (later := at_step(estimator.config, start).batch_size) % layout.dp:
            notice(
                f"From step {start:,}, a batch of {later:,} does not divide over system.dp "
                f"({layout.dp}), so each "
                f"step also computes {-later % layout.dp:,} rows of padding. system.cp splits "
                "sequences instead."
            )
    if passes < layout.pp and setup.schedule == "1f1b":
        notice(f"1F1B needs a micro-batch for each stage, and there are {passes}. The schedule is afab.")
        setup = replace(setup, schedule="afab")
    if 0 < (experts := estimator.model.arch.num_experts) // layout.ep < layout.expert_shard_size:
        notice(
            f"ZeRO shards whole experts, and {experts} leave some of its ranks with padding, "
            "which costs memory "
            f"and traffic. system.shard_size={math.gcd(layout.replicas, experts)} avoids that."
        )
    if layout.pp > 1 and layout.zero > 1:
        notice(
            "A pipeline keeps a stage's weights and gradients whole in a step, "
            f"so ZeRO {layout.zero} acts as 1."
        )
    return setup


def _note_stages_that_outgrow(first: Estimator, setup: Setup, memory: float, precision: str) -> None:
    """Say at the start if a later sequence length seems too long, and not days later."""
    written = first.config.written
    for start in shape_starts(written)[1:]:
        later = Estimator(at_step(first.config, start), first.device_type, precision, first.teacher)
        size = micro_batch_at(written, start, setup.micro_batch_size)
        if (needed := sum(later.memory(replace(setup, micro_batch_size=size)).values())) > memory:
            notice(
                f"The stage from step {start:,} needs about {needed / GIB:,.1f} GiB in each "
                "process, which has "
                f"{memory / GIB:,.1f}. The run is saved before it, and can resume with system.cp or "
                "system.recompute=block."
            )


def _check_memory(estimator: Estimator, setup: Setup, memory: float, device: torch.device) -> None:
    in_the_update = (estimator.moments(setup, rank)[-1] for rank in range(setup.layout.pp))
    needs = max(in_the_update, key=lambda sizes: sum(sizes.values()))
    if (state := sum(needs.values()) - needs["runtime"] - needs["activations"]) > memory:
        raise InputError(
            f"model: {parameter_counts(estimator.model).total():,} parameters need {state / GIB:,.1f} GiB "
            "in each process with their gradients and optimizer "
            f"state{' and the teacher' * ('teacher' in needs)}, "
            f"and each has {memory / GIB:,.1f} GiB on this {device.type} device. "
            "Choose a smaller model, or ask `isotron plan` for a layout that fits."
            + _qlora_advice(estimator.lora, estimator.is_tuning)
        )


@contextmanager
def explaining_memory(config: ResolvedConfig) -> Iterator[None]:
    """Turn an out-of-memory error into one that lists the settings that need less."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not _NO_MEMORY.search(str(error)):
            raise
        system = config.system
        on_host = hardware.backend(system.device).is_host
        remedies = {
            f"system.micro_batch_size={system.micro_batch_size // 2}": system.micro_batch_size != 1,
            "system.recompute=block": system.recompute != "block",
            "system.zero=3": system.dp * system.cp > 1 and system.zero < 3,
            "checkpoint.background=false": on_host and config.checkpoint.background,
            "more devices with system.tp, system.cp or system.pp": True,
        }
        raise IsotronError(
            f"The {system.device} device ran out of memory. These need less and change nothing that is "
            f"learned: {', '.join(remedy for remedy, helps in remedies.items() if helps)}. "
            "The run then resumes from its last checkpoint."
            + _qlora_advice(config.lora, bool(config.init_from))
        ) from None


def _qlora_advice(lora: LoraConfig, is_tuning: bool) -> str:
    if not is_tuning or lora.quantize == "nf4":
        return ""
    keys = "lora.quantize=nf4" if lora.rank else "lora.rank=16 lora.quantize=nf4"
    return f" A new run with QLoRA holds the trained weights in 4.5 bits each: {keys}"


@contextmanager
def configured(system: System) -> Iterator[None]:
    """Apply the run's process-wide torch settings, and restore them afterwards for a calling program."""
    # Not use_deterministic_algorithms, which imports the compiler.
    mode, filling = torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    threads = torch.get_num_threads()
    deterministic = system.deterministic or hardware.backend(system.device).is_host
    torch.set_num_threads(system.threads)
    torch.set_deterministic_debug_mode("error" if deterministic else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with (
            # TF32 keeps 10 bits, as fp16 matmuls do. With precision=fp32, all 23 are kept.
            hardware.device_settings(system.device, system.precision != "fp32", deterministic),
            native.using(system.kernels, system.precision == "int16"),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)
        torch.utils.deterministic.fill_uninitialized_memory = filling  # type: ignore[attr-defined]
