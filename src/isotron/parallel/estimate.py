"""What a layout costs one device: memory by kind, traffic, and time. It is arithmetic on shapes."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

import torch

from isotron.config import Config, settled
from isotron.config.layout import Layout
from isotron.model import parameter_roles
from isotron.model.cost import activation_bytes, layer_flops
from isotron.model.decoder import dtype_of
from isotron.model.lora import decoder_of
from isotron.model.loss import chunk_tokens
from isotron.optim.optimizer import MUON_ROLES
from isotron.parallel.placement import balanced_cuts, spreads, stage_layers

GIB = 2**30
# Python, torch and their libraries; on a GPU its context and the collectives' buffers.
RUNTIME = {"cpu": 0.33 * GIB, "mps": 0.33 * GIB, "cuda": 1.5 * GIB}
_MUON_SCRATCH = 5 * 4 * 2**25
# Larger micro-batches gain nothing: on a CPU they leave its cache, and a GPU is full by then.
_MOST_MICRO_TOKENS = {"cpu": 2048, "mps": 16_384, "cuda": 65_536}
USABLE_MEMORY = 0.85


@dataclass(frozen=True)
class Setup:
    layout: Layout
    micro_batch_size: int
    recompute: str = "none"
    cuts: tuple[int, ...] = ()
    schedule: str = "1f1b"


class Estimator:
    def __init__(self, config: Config, device_type: str, precision: str) -> None:
        self.model, self.device_type = decoder_of(config), device_type
        self.length: int = settled(config.data.sequence_length)
        self.batch_size: int = settled(config.train.batch_size)
        self.size = dtype_of(precision).itemsize
        self.flops = layer_flops(self.model, self.length)
        self.cuts = cache(lambda stages: balanced_cuts(self.model, self.length, stages))
        optimizer, roles = config.optimizer, parameter_roles(self.model)
        slots = {"muon": 2, "adamw": 2, "sgd": int(optimizer.momentum > 0)}[optimizer.name]
        # By layer or by name: the weights of each (is cut, is a stack, slots of the optimizer, is
        # Muon's, is frozen).
        self._weights: dict[str, Counter[tuple[bool, bool, int, bool, bool]]] = {}
        for name, spread in spreads(self.model, ()).items():
            if spread.trained:
                muon = not spread.frozen and optimizer.name == "muon" and roles[name] in MUON_ROLES
                kind = (
                    spread.cut is not None,
                    spread.is_stack,
                    0 if spread.frozen else 1 if muon else slots,
                    muon,
                    spread.frozen,
                )
                unit = name.split(".")[name.startswith("layers.")]
                self._weights.setdefault(unit, Counter())[kind] += torch.Size(spread.shape).numel()

    def checkpoint_bytes(self) -> int:
        return sum(
            4 * (1 + kind[2]) * count
            for unit in self._weights.values()
            for kind, count in unit.items()
            if not kind[4]
        )

    def passes(self, setup: Setup) -> int:
        return -(-setup.layout.rows(self.batch_size) // setup.micro_batch_size)

    def largest_micro_batch(self, setup: Setup, memory: float) -> int:
        """The largest that fits and is worth having, evened out over the passes. 1 if none fits."""
        rows, stages = setup.layout.rows(self.batch_size), setup.layout.pp
        # A pipeline idles less the more micro-batches it has.
        most = min(
            rows // (4 * stages if stages > 1 else 1), _MOST_MICRO_TOKENS[self.device_type] // self.length
        )
        sizes = sorted({-(-rows // passes) for passes in range(1, rows + 1)}, reverse=True)
        for size in (size for size in sizes if size <= most and (stages == 1 or rows % size == 0)):
            if sum(self.memory(replace(setup, micro_batch_size=size)).values()) <= USABLE_MEMORY * memory:
                return size
        return 1

    def memory(self, setup: Setup) -> dict[str, float]:
        """Bytes by kind, at the peak of the fullest device."""
        return max(
            (self._stage_memory(setup, stage) for stage in range(setup.layout.pp)),
            key=lambda m: sum(m.values()),
        )

    def _counts(self, setup: Setup, stage: int) -> tuple[range, list[Counter[str]]]:
        """A stage's layers, and the counts of weights on one of its ranks: outside the
        layers, then in each."""
        layout, layers = setup.layout, stage_layers(setup.cuts, self.model.arch.num_hidden_layers)[stage]
        outer = {"embed_tokens", "embed_positions"} if stage == 0 else set()
        if stage == layout.pp - 1:
            outer |= {"norm", "lm_head" if self.model.lm_head else "embed_tokens"}
        found = []
        for units in (outer, *([str(layer)] for layer in layers)):
            found.append(counts := Counter[str]())
            for (cut, stack, slots, muon, frozen), count in (
                item for unit in units for item in self._weights.get(unit, Counter()).items()
            ):
                computed = count // ((layout.tp if cut else 1) * (layout.ep if stack else 1))
                held = computed // (layout.expert_shard_size if stack else layout.shard_size)
                shared = computed * (layout.dp > (layout.ep if stack else 1))
                if frozen:
                    counts.update(frozen=held, frozen_shared=shared)
                    continue
                counts.update(
                    computed=computed, held=held, slots=held * slots, shared=shared, muon=held * muon
                )
        return layers, found

    def _stage_memory(self, setup: Setup, stage: int) -> dict[str, float]:
        layout, arch, passes = setup.layout, self.model.arch, self.passes(setup)
        layers, (outer, *inner) = self._counts(setup, stage)
        total, tokens = sum(inner, outer), setup.micro_batch_size * self.length
        # FSDP has a copy of the weights that it has gathered, and whole gradients until it reduces them.
        passing = outer["shared"] + 2 * max((counts["shared"] for counts in inner), default=0)
        gathered = passing if layout.zero == 3 and layout.pp == 1 else total["shared"]
        frozen = total["frozen_shared"]
        if layout.zero == 3 and layout.pp == 1:
            frozen = outer["frozen_shared"] + 2 * max(counts["frozen_shared"] for counts in inner)
        unreduced = (
            total["shared"]
            if layout.pp > 1 or (layout.zero < 2 and passes > 1)
            else min(passing, total["shared"])
        )
        at_once = (
            1 if layout.pp == 1 else passes if setup.schedule == "afab" else min(passes, layout.pp - stage)
        )
        blocked = self.length if self.device_type == "cpu" else 0
        each = [activation_bytes(arch, layer, self.size, blocked, layout) for layer in layers]
        activations = tokens * (at_once * sum(kept[setup.recompute] for kept in each))
        activations += tokens * max((kept["working"] for kept in each), default=0)
        if self.size == 2 and setup.recompute == "none":  # The backward pass keeps the 16-bit copies.
            activations += 2 * at_once * sum(counts["computed"] for counts in inner)
        # torch's stages keep room for each micro-batch's stream from one side, and gradient from the other.
        neighbours = (stage > 0) + (stage < layout.pp - 1)
        activations += (
            neighbours
            * passes
            * tokens
            * 4
            * arch.hidden_size
            / (layout.tp if layout.sequence_parallel else 1)
        )
        loss = 0.0
        if stage == layout.pp - 1:
            vocabulary = arch.vocab_size / layout.tp
            chunk = min(tokens, chunk_tokens(torch.device(self.device_type), int(vocabulary)))
            in_place = self.device_type == "cpu" and self.size == 4
            heads = at_once + (0 if self.size == 4 else 1)
            loss = (
                chunk * vocabulary * (4 if in_place else 4 + 2 * self.size)
                + heads * 4 * vocabulary * arch.hidden_size
            )
        return {
            "weights": 4 * (total["held"] + gathered) + self.size * (total["frozen"] + frozen),
            "gradients": 4 * (total["held"] + unreduced),
            "optimizer": 4 * total["slots"] + min(_MUON_SCRATCH, 4 * total["muon"]),
            "activations": activations,
            "loss": loss,
            "runtime": RUNTIME[self.device_type],
        }

    def traffic(self, setup: Setup) -> dict[str, float]:
        """Bytes that the busiest device sends in one step, by the axis that causes them."""
        stages = [self._stage_traffic(setup, stage) for stage in range(setup.layout.pp)]
        return {axis: max(stage[axis] for stage in stages) for axis in stages[0]}

    def _stage_traffic(self, setup: Setup, stage: int) -> dict[str, float]:
        layout, arch, passes = setup.layout, self.model.arch, self.passes(setup)
        layers, counts = self._counts(setup, stage)
        total, stream = (
            sum(counts, Counter[str]()),
            passes * setup.micro_batch_size * self.length * arch.hidden_size,
        )
        runs = {
            layer: max(arch.loop_counts or [arch.max_loop_iters]) if arch.is_looped(layer) else 1
            for layer in layers
        }
        directions = 2 if setup.recompute == "none" else 3

        def others(ways: float) -> float:
            return (ways - 1) / ways

        rounds = 2 if layout.pp > 1 else [2, 2, 1 + passes, 3 * passes][layout.zero]
        gathers = 2 * passes if layout.zero == 3 and layout.pp == 1 else 1
        across = 2 * others(layout.dp / layout.shard_size) / layout.shard_size
        routed = (
            sum(count for layer, count in runs.items() if arch.has_experts(layer)) * arch.num_experts_per_tok
        )
        return {
            "dp": 4 * total["shared"] * across,
            "shards": (4 * total["shared"] * rounds + self.size * total["frozen_shared"] * gathers)
            * others(layout.shard_size),
            "tp": (2 * directions * sum(runs.values()) + 2) * 2 * others(layout.tp) * stream * self.size,
            "pp": 2 * 4 * stream / (layout.tp if layout.sequence_parallel else 1) * (layout.pp > 1),
            "ep": 2 * directions * routed * others(layout.ep) * stream * self.size,
            "muon": 4
            * total["muon"]
            * (2 if layout.tp * layout.shard_size > 1 else 1)
            * others(layout.dp * layout.tp),
        }

    def device_flops(self, setup: Setup) -> float:
        """In one step, of the busiest device, with its waits in a pipeline counted as work."""
        layout, again = setup.layout, {"none": 1, "selective": 1.05, "block": 4 / 3}[setup.recompute]
        stages = [
            again * sum(self.flops[i] for i in part) for part in stage_layers(setup.cuts, len(self.flops))
        ]
        stages[-1] += 6 * self.model.head.numel()
        return (
            (self.passes(setup) + layout.pp - 1)
            * setup.micro_batch_size
            * self.length
            * max(stages)
            / layout.tp
        )
