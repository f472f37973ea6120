"""Estimates a run's memory and time and ranks layouts, from its config alone: no data, weights or GPU."""

import math
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import product
from typing import Any

from isotron import hardware
from isotron.config import Config, SizedConfig, either
from isotron.config.cost import flops_per_token
from isotron.config.derive import MOST_EPOCHS, is_timed, with_length_for_size, with_new_tokens, without_data
from isotron.config.layout import ParallelDims, check_layout, choose_layout, obstacle, workable_layouts
from isotron.config.resolved import sized
from isotron.config.schema import SystemConfig
from isotron.config.size import expected_vocabulary
from isotron.config.stages import at_step, micro_batch_at, shape_starts, tokens_until
from isotron.config.unused import unused_settings
from isotron.errors import InputError, collected_notices, notice, suggestion
from isotron.model.parameters import active_parameters, parameter_counts
from isotron.parallel.estimate import GIB, USABLE_MEMORY, Estimator, Setup
from isotron.parallel.traffic import NETWORK, Cluster, traffic
from isotron.training.init_from import with_shape_of_start
from isotron.training.system import choose_kernels, choose_setup, no_fp8, usual_flops
from isotron.training.teacher import teacher_shape

_ASSUMED_VOCABULARY = 32_768
_RANKED = 8
_FEWEST_TOKENS_PER_CP_RANK = 1024


class _RunEstimator:
    """Combines the estimates of a run's stages. A `Setup` gives the first stage's micro-batch size."""

    def __init__(self, config: Config, estimator_of: Callable[[SizedConfig], Estimator]) -> None:
        steps, self.config = config.train.steps, config
        starts = [start for start in shape_starts(config) if not steps or start <= steps]
        self.estimators = {start: estimator_of(at_step(sized(config), start)) for start in starts}
        self.first = self.estimators[1]
        ends = [*starts[1:], (steps or starts[-1]) + 1]
        self._shares = [(end - start) / (ends[-1] - 1) for start, end in zip(starts, ends, strict=True)]

    def stages(self, setup: Setup) -> Iterator[tuple[Estimator, Setup]]:
        for start, estimator in self.estimators.items():
            size = micro_batch_at(self.config, start, setup.micro_batch_size)
            yield (
                estimator,
                replace(setup, micro_batch_size=min(size, setup.layout.rows(estimator.batch_size))),
            )

    def memory(self, setup: Setup) -> dict[str, float]:
        return max(
            (one.memory(own) for one, own in self.stages(setup)), key=lambda sizes: sum(sizes.values())
        )

    def mean(self, setup: Setup, figures: Callable[[Estimator, Setup], dict[str, float]]) -> dict[str, float]:
        """Return some figures of a step, as means over the run's steps."""
        means = defaultdict[str, float](float)
        for share, stage in zip(self._shares, self.stages(setup), strict=True):
            for name, value in figures(*stage).items():
                means[name] += share * value
        return {name: value for name, value in means.items() if value}


def forecast(
    config: Config, device: str | None = None, count: int | None = None, per_node: int = 8, mfu: float = 0.4
) -> dict[str, Any]:
    """Estimate a run's size, memory and time, and list the fastest layouts that fit.

    `device` names a GPU, such as H100, and `count` says how many there are. Without `device`, the estimate is
    for this machine, and has no times or ranked layouts.
    """
    if not 0 < mfu <= 1 or per_node < 1 or not 1 <= either(count, 1) <= 2**16:
        raise InputError(
            "--mfu must be above 0 and at most 1, --per-node 1 or more, and --count 1 to 65,536."
        )
    cluster = Cluster(name := _card_name(device), hardware.CARDS[name], per_node, mfu) if device else None
    with collected_notices() as notes:
        here = None if cluster else hardware.pick_device(config.system.device)
        on_node = (
            (count or hardware.device_count(here))
            if here
            else per_node * bool(count or config.system.dp != "auto")
        )
        layout, is_configured = _layout(config.system, count, on_node, can_rank=bool(cluster))
        if cluster:
            kind, memory = cluster.card.device_type, cluster.card.memory_gib * GIB
            precision: str = either(config.system.precision, cluster.card.precision)
            if precision == "fp8" and not cluster.card.has_fp8:
                raise no_fp8(cluster.name)
            flops_per_second = cluster.card.flops * mfu
        else:
            assert here
            kind, precision = here.type, choose_kernels(config.system, here).precision
            memory = hardware.total_memory(here) / (layout.size if hardware.backend(here).is_host else 1)
            threads = either(config.system.threads, max(1, hardware.default_threads() // layout.size))
            flops_per_second = usual_flops(kind, precision, threads)
        if missing := config.objective.missing():
            raise InputError(missing)
        teacher = teacher_shape(config)
        if teacher and not (config.model.init_from or config.model.vocab_size):
            config = config.updated({"model.vocab_size": teacher.vocab_size})
        config = _with_guesses(config, layout.size * flops_per_second)
        if is_configured:
            check_layout(layout, config)
        run = _RunEstimator(config, lambda stage: Estimator(stage, kind, precision, teacher, memory))
        ranked = _ranked(run, layout.size, cluster) if cluster else []
        if is_configured:
            setup = choose_setup(config.system, run.first, layout, memory)
        else:
            setup = (
                ranked[0] if ranked else Setup(replace(layout, zero=3, shard_size=layout.size), 1, "block")
            )
            which = "fastest layout" if ranked else "layout that shards everything"
            notice(f"The config's layout is not for {layout.size:,} processes, so this is the {which}.")
        figures = _figures(run, setup, cluster, memory)
        if not figures["fits"]:
            which = "The config's layout" if is_configured else "This layout"
            notice(f"{which} does not fit: each device has {memory / GIB:,.1f} GiB.")
        if cluster:
            notice(
                f"Times are not measured. They assume an MFU of {mfu:.0%} while computing, "
                f"{per_node} GPUs a node, and {NETWORK / 1e9:.0f} GB/s between nodes for each GPU."
            )
        if cluster and not ranked:
            notice(f"No layout fits on {layout.size:,} x {cluster.name}.")
        if len(run.estimators) > 1:
            notice("The memory is the fullest stage's. A step's time and traffic are means over all stages.")
    first, steps = run.first, config.train.steps
    step_tokens = first.batch_size * first.length
    return {
        "parameters": parameter_counts(first.model).total(),
        "active_parameters": active_parameters(first.model),
        "steps": steps,
        "tokens_per_step": step_tokens,
        "tokens": steps
        and (steps * step_tokens if config.objective.records else tokens_until(config, steps)),
        "flops_per_token": flops_per_token(first.model.arch, first.length, config.lora),
        "checkpoint_gib": first.checkpoint_bytes() / GIB,
        "device": cluster.name if cluster else kind,
        "devices": layout.size,
        "precision": precision,
        **figures,
        "layouts": [_figures(run, one, cluster, memory) for one in ranked],
        "notes": notes,
    }


def _layout(
    system: SystemConfig, count: int | None, on_node: int, can_rank: bool
) -> tuple[ParallelDims, bool]:
    """Return the config's layout and True, or a data-parallel one and False if it does not fit `count`."""
    try:
        return choose_layout(system, count, on_node), True
    except InputError:
        if not (count and can_rank):
            raise
        return ParallelDims(dp=count), False


def _card_name(device: str) -> str:
    names = {name.lower().replace(" ", "-"): name for name in hardware.CARDS}
    if (key := device.lower().replace(" ", "-")) not in names:
        raise InputError(f"--device: {device} is not one of {', '.join(names)}.{suggestion(key, names)}")
    return names[key]


def _with_guesses(config: Config, flops_per_second: float) -> Config:
    """Fill in a guess, with a notice, for each value that only the data or a timing would give."""
    for sentence in unused_settings(config):
        notice(sentence)
    config = with_shape_of_start(config)
    if config.model.vocab_size is None:
        rows = expected_vocabulary(config) or either(config.tokenizer.vocab_size, _ASSUMED_VOCABULARY)
        if config.tokenizer.name != "bytes" and config.tokenizer.vocab_size == "auto":
            notice(f"The vocabulary is the tokenizer's, and is taken as {rows:,}. model.vocab_size sets it.")
        config = config.updated({"model.vocab_size": rows})
    if config.objective.records and config.data.sequence_length == "auto":
        length = max(1024, 2 * either(config.objective.max_new_tokens, 0))
        length = min(length, config.model.max_position_embeddings or length)
        notice(
            f"data.sequence_length follows the data, which plan does not read, and is taken as {length:,}."
        )
        config = config.updated({"data.sequence_length": length})
    if (with_text := with_length_for_size(config, None)) != config:
        notice(f"The length is what model.size needs. It is cut to {MOST_EPOCHS} epochs of a small corpus.")
    if is_timed(config):
        notice(
            f"train.minutes: the run will time its steps. This assumes {flops_per_second / 1e9:,.0f} GFLOP/s."
        )
    config = without_data(with_text, 60 * (config.train.minutes or 0) * flops_per_second)
    if config.model.hidden_size is None:
        raise InputError(
            "The model's shape would follow the size of the data, which plan does not read. "
            "Give model.size, model.preset, model.hidden_size, or a length in steps, tokens, flops "
            "or minutes."
        )
    if config.train.steps is None:
        notice("The number of steps follows the size of the data, which plan does not read.")
    if records := config.objective.records:
        notice(
            f"The tokens, memory and times are the most that the {records} can take, if all fill "
            "data.sequence_length."
        )
        config = with_new_tokens(config, either(config.data.sequence_length, 0))
    if config.train.batch_size == "auto" and config.data.sequence_length != "auto":
        config = config.updated(
            {"train.batch_size": 8 if records else max(1, 2048 // config.data.sequence_length)}
        )
        notice(f"The batch size follows the size of the data too, and is taken as {config.train.batch_size}.")
    return config


def _figures(run: _RunEstimator, setup: Setup, cluster: Cluster | None, room: float) -> dict[str, Any]:
    memory, steps = run.memory(setup), run.config.train.steps
    fits = sum(memory.values()) <= room
    by_kind = run.mean(setup, cluster.step_seconds) if cluster and fits else {}
    seconds = sum(by_kind.values()) or None
    return {
        "overrides": _overrides(run, setup),
        "layout": asdict(setup.layout),
        "micro_batch_size": setup.micro_batch_size,
        "recompute": setup.recompute,
        "pipeline_schedule": setup.schedule if setup.layout.pp > 1 else None,
        "fits": fits,
        "memory_gib": sum(memory.values()) / GIB,
        "memory_gib_by_kind": {kind: size / GIB for kind, size in memory.items()},
        "sent_gib_per_step": {axis: size / GIB for axis, size in run.mean(setup, traffic).items()},
        "step_seconds": seconds,
        "step_seconds_by_kind": by_kind,
        "hours": seconds and steps and seconds * steps / 3600,
    }


def _overrides(run: _RunEstimator, setup: Setup) -> str:
    """Return what turns the config into this setup on the command line."""
    system, pp = run.config.system, setup.layout.pp
    keys = {"micro_batch_size": str(setup.micro_batch_size)}
    if setup.recompute != either(system.recompute, "none") or run.config.lora.quantize:
        keys["recompute"] = setup.recompute
    if pp > 1 and setup.schedule != either(system.pipeline_schedule, "1f1b"):
        keys["pipeline_schedule"] = setup.schedule
    if setup.stages_a_rank > 2 and system.pipeline_cuts != setup.cuts:
        keys["pipeline_cuts"] = ",".join(map(str, setup.cuts)).join("[]")
    elif system.pipeline_cuts not in ("auto", setup.cuts):
        keys["pipeline_cuts"] = "auto"
    chosen = shlex.join(f"system.{key}={value}" for key, value in keys.items())
    return f"{setup.layout.overrides(system)} {chosen}".strip()


def _ranked(run: _RunEstimator, size: int, cluster: Cluster) -> list[Setup]:
    """Return the fastest layouts that fit, each with its best sharding, schedule and micro-batch."""
    room, flops_per_second = USABLE_MEMORY * cluster.card.memory_gib * GIB, cluster.card.flops * cluster.mfu
    found: dict[ParallelDims, tuple[float, Setup]] = {}

    def least_seconds(setup: Setup) -> float:
        return run.mean(setup, lambda one, own: {"": one.device_flops(own) / flops_per_second})[""]

    def to_beat(layout: ParallelDims) -> float:
        times = sorted(seconds for seconds, _ in found.values())
        return min([*times[_RANKED - 1 :], found[layout][0] if layout in found else math.inf])

    # Communication and larger micro-batches only add time, so most candidates need no closer look.
    candidates = [(least_seconds(setup), setup) for setup in _candidates(run, size, cluster.per_node)]
    for least, candidate in sorted(candidates, key=lambda pair: pair[0]):
        layout = candidate.layout
        for sharded in (
            _shardings(layout, cluster.per_node, run.first.model.arch.num_experts)
            if least < to_beat(layout)
            else ()
        ):
            for rows in _micro_batch_sizes(run.first, layout):
                setup = replace(candidate, layout=sharded, micro_batch_size=rows)
                if sum(run.memory(setup).values()) > room:
                    break
                seconds = sum(run.mean(setup, cluster.step_seconds).values())
                if layout not in found or seconds <= found[layout][0]:
                    found[layout] = seconds, setup
    return [setup for _, setup in sorted(found.values(), key=lambda pair: pair[0])[:_RANKED]]


def _candidates(run: _RunEstimator, size: int, per_node: int) -> Iterator[Setup]:
    """Yield each layout without ZeRO, with each activation checkpointing and schedule."""
    first, lengths = run.first, [one.length for one in run.estimators.values()]
    for layout in workable_layouts(size, run.config):
        is_too_fine = layout.cp > 1 and max(lengths) < layout.cp * _FEWEST_TOKENS_PER_CP_RANK
        if layout.tp > per_node or is_too_fine:
            continue
        pp, by_sequence = layout.pp, replace(layout, sequence_parallel=True)
        layout = by_sequence if layout.tp > 1 and not obstacle(by_sequence, run.config) else layout
        counts = [
            count for count in (pp, 2 * pp, 4 * pp) if count == pp or 1 < pp < count <= len(first.flops) + 2
        ]
        for count, recompute in product(
            counts, ("none", "block", *["selective"] * layout.recomputes_selectively)
        ):
            schedule = (
                "interleaved" if count > pp else "1f1b" if layout.rows(first.batch_size) >= pp else "afab"
            )
            yield Setup(layout, 1, recompute, first.cuts(count), schedule)


def _shardings(layout: ParallelDims, per_node: int, experts: int) -> list[ParallelDims]:
    """Return each ZeRO stage over all replicas, over a node's, and over as many as the experts fill."""
    sizes = sorted({math.gcd(layout.replicas, most) for most in (0, per_node // layout.tp, experts)} - {1})
    levels = product((3, 2, 1) if layout.pp == 1 else (1,), sizes)
    return [*(replace(layout, zero=zero, shard_size=size) for zero, size in levels), layout]


def _micro_batch_sizes(estimator: Estimator, layout: ParallelDims) -> list[int]:
    """Return the sizes that divide a replica's rows evenly, and leave a micro-batch for each stage."""
    rows = layout.rows(estimator.batch_size)
    most = min(rows // layout.pp, estimator.backend.micro_batch_tokens * layout.cp // estimator.length)
    return [1, *(size for size in range(2, most + 1) if rows % size == 0)]
