"""Estimates a run's memory and time and ranks layouts, from its config alone: no data, weights or GPU."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from isotron import hardware
from isotron.config import Config, either
from isotron.config.cost import flops_per_token
from isotron.config.derive import MOST_EPOCHS, is_timed, with_length_for_size, with_new_tokens, without_data
from isotron.config.layout import ParallelDims, check_layout, choose_layout, workable_layouts
from isotron.config.resolved import sized
from isotron.config.size import expected_vocabulary
from isotron.config.unused import unused_settings
from isotron.errors import InputError, collected_notices, notice, suggestion
from isotron.model.parameters import active_parameters, parameter_counts
from isotron.parallel.estimate import GIB, USABLE_MEMORY, Estimator, Setup
from isotron.training.start import with_shape_of_start
from isotron.training.system import choose_kernels, choose_setup, no_fp8, usual_flops
from isotron.training.teacher import teacher_shape

_NETWORK = 50e9  # Bytes a second for each GPU: 400 Gb/s.
_ASSUMED_VOCABULARY = 32_768
_RANKED = 8


@dataclass(frozen=True)
class _Cluster:
    name: str
    card: hardware.Card
    per_node: int
    mfu: float

    def step_seconds(self, estimator: Estimator, setup: Setup) -> float:
        """Estimate a step's time. Only data-parallel traffic overlaps with compute, and with half of it."""
        layout, traffic = setup.layout, estimator.traffic(setup)
        compute = estimator.device_flops(setup) / (self.card.flops * self.mfu)
        # How many consecutive ranks each axis spans.
        spans = {
            "tp": layout.tp,
            "ep": layout.tp * layout.ep,
            "shards": layout.tp * layout.shard_size,
            "pp": layout.size,
        }
        seconds = {
            axis: sent
            / (self.card.link if spans.get(axis, layout.tp * layout.dp) <= self.per_node else _NETWORK)
            for axis, sent in traffic.items()
        }
        return compute + sum(seconds.values()) - min(compute / 2, seconds["dp"] + seconds["shards"])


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
    cluster = _Cluster(name := _card_name(device), hardware.CARDS[name], per_node, mfu) if device else None
    with collected_notices() as notes:
        if cluster:
            kind, memory = cluster.card.device_type, cluster.card.memory_gib * GIB
            precision: str = either(config.system.precision, cluster.card.precision)
            if precision == "fp8" and not cluster.card.has_fp8:
                raise no_fp8(cluster.name)
            layout = choose_layout(
                config.system, count, per_node if count or config.system.dp != "auto" else 0
            )
        else:
            here = hardware.pick_device(config.system.device)
            kind = here.type
            precision = choose_kernels(config.system, here).precision
            layout = choose_layout(config.system, count, count or hardware.device_count(here))
            memory = hardware.total_memory(here) / (layout.size if hardware.backend(here).is_host else 1)
        flops_per_second = (
            cluster.card.flops * mfu
            if cluster
            else usual_flops(
                kind,
                precision,
                either(config.system.threads, max(1, hardware.default_threads() // layout.size)),
            )
        )
        if missing := config.objective.missing():
            raise InputError(missing)
        teacher = teacher_shape(config)
        if teacher and not (config.model.init_from or config.model.vocab_size):
            config = config.updated({"model.vocab_size": teacher.vocab_size})
        config = _with_guesses(config, layout.size * flops_per_second)
        check_layout(layout, config)
        estimator = Estimator(sized(config), kind, precision, teacher, memory)
        figures = _figures(estimator, choose_setup(config.system, estimator, layout, memory), cluster, config)
        if figures["memory_gib"] * GIB > memory:
            notice(f"This layout does not fit: each device has {memory / GIB:,.1f} GiB.")
        ranked = _ranked(config, estimator, layout.size, cluster) if cluster else []
        if cluster:
            notice(
                f"Times are not measured. They assume an MFU of {mfu:.0%} while computing, "
                f"{per_node} GPUs a node, and {_NETWORK / 1e9:.0f} GB/s between nodes for each GPU."
            )
        if cluster and not ranked:
            notice(f"No layout fits on {layout.size:,} x {cluster.name}.")
    step_tokens = estimator.batch_size * estimator.length
    steps = config.train.steps
    return {
        "parameters": parameter_counts(estimator.model).total(),
        "active_parameters": active_parameters(estimator.model),
        "steps": steps,
        "tokens_per_step": step_tokens,
        "tokens": steps and steps * step_tokens,
        "flops_per_token": flops_per_token(estimator.model.arch, estimator.length, config.lora),
        "checkpoint_gib": estimator.checkpoint_bytes() / GIB,
        "device": cluster.name if cluster else kind,
        "devices": layout.size,
        "precision": precision,
        **figures,
        "layouts": ranked,
        "notes": notes,
    }


def _card_name(device: str) -> str:
    names = {name.lower().replace(" ", "-"): name for name in hardware.CARDS}
    if (key := device.lower().replace(" ", "-")) not in names:
        raise InputError(f"--device: {device} is not one of {', '.join(names)}.{suggestion(key, names)}")
    return names[key]


def _with_guesses(config: Config, flops_a_second: float) -> Config:
    """Fill in a guess, with a notice, for each value that only the data or a timing would give."""
    for sentence in unused_settings(config):
        notice(sentence)
    config = with_shape_of_start(config)
    if config.model.vocab_size is None:
        rows = expected_vocabulary(config) or either(config.tokenizer.vocab_size, _ASSUMED_VOCABULARY)
        if config.tokenizer.name != "bytes" and config.tokenizer.vocab_size == "auto":
            notice(f"The vocabulary is the tokenizer's, and is taken as {rows:,}. model.vocab_size sets it.")
        config = config.updated({"model.vocab_size": rows})
    if (with_text := with_length_for_size(config, None)) != config:
        notice(f"The length is what model.size needs. It is cut to {MOST_EPOCHS} epochs of a small corpus.")
    if is_timed(config):
        notice(
            f"train.minutes: the run will time its steps. This assumes {flops_a_second / 1e9:,.0f} GFLOP/s."
        )
    config = without_data(with_text, 60 * (config.train.minutes or 0) * flops_a_second)
    if config.model.hidden_size is None:
        raise InputError(
            "The model's shape would follow the size of the data, which plan does not read. "
            "Give model.size, model.preset, model.hidden_size, train.minutes, train.tokens or train.steps."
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


def _figures(estimator: Estimator, setup: Setup, cluster: _Cluster | None, config: Config) -> dict[str, Any]:
    memory, traffic = estimator.memory(setup), estimator.traffic(setup)
    seconds = cluster.step_seconds(estimator, setup) if cluster else None
    chosen = [f"system.micro_batch_size={setup.micro_batch_size}"]
    chosen += [f"system.recompute={setup.recompute}"] * (
        setup.recompute != either(config.system.recompute, "none") or bool(config.lora.quantize)
    )
    chosen += ["system.pipeline_cuts=auto"] * (config.system.pipeline_cuts not in ("auto", setup.cuts))
    return {
        "overrides": " ".join([setup.layout.overrides(config.system), *chosen]).strip(),
        "layout": asdict(setup.layout),
        "micro_batch_size": setup.micro_batch_size,
        "memory_gib": sum(memory.values()) / GIB,
        "memory_gib_by_kind": {kind: size / GIB for kind, size in memory.items()},
        "sent_gib_per_step": {axis: size / GIB for axis, size in traffic.items() if size},
        "step_seconds": seconds,
        "hours": seconds and config.train.steps and seconds * config.train.steps / 3600,
    }


def _ranked(config: Config, estimator: Estimator, size: int, cluster: _Cluster) -> list[dict[str, Any]]:
    """Return the fastest layouts that fit, each with its best sharding and activation checkpointing."""
    memory, found = cluster.card.memory_gib * GIB, []
    for layout in workable_layouts(size, config):
        setups = (
            replace(setup, micro_batch_size=estimator.largest_micro_batch(setup, memory))
            for setup in _setups(layout, estimator, cluster.per_node)
        )
        fitting = [s for s in setups if sum(estimator.memory(s).values()) <= USABLE_MEMORY * memory]
        if fitting:
            best = min(fitting, key=lambda setup: cluster.step_seconds(estimator, setup))
            found.append(_figures(estimator, best, cluster, config))
    return sorted(found, key=lambda figures: figures["step_seconds"])[:_RANKED]


def _setups(layout: ParallelDims, estimator: Estimator, per_node: int) -> Iterator[Setup]:
    if layout.tp > per_node:
        return
    layout = replace(layout, sequence_parallel=layout.tp > 1 and estimator.length % layout.tp == 0)
    sizes = sorted({layout.dp, math.gcd(layout.dp, per_node // layout.tp)} - {1})
    levels = [(0, 1), *((zero, size) for zero in ((1, 2, 3) if layout.pp == 1 else (1,)) for size in sizes)]
    for zero, size in levels:
        for recompute in ("none", "block", *["selective"] * layout.recomputes_selectively):
            yield Setup(replace(layout, zero=zero, shard_size=size), 1, recompute, estimator.cuts(layout.pp))
