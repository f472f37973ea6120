"""Estimates one device's memory and FLOPs under a layout, from tensor shapes alone."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch

from isotron import hardware
from isotron.config import Architecture, SizedConfig, cost, either
from isotron.config.layout import ParallelDims
from isotron.kernels import flex
from isotron.kernels.blocked_attention import KEEP_UP_TO
from isotron.kernels.build import suits_this_cpu
from isotron.kernels.loss_ops import chunk_tokens
from isotron.kernels.quantized import bytes_a_weight
from isotron.model import parameter_roles
from isotron.model.build import decoder_of, quantizable
from isotron.model.decoder import dtype_of, stream_dtype_of
from isotron.optim.muon import BATCH_ELEMENTS, muon_dtype
from isotron.parallel.muon import ROUND_COPIES, ROUND_ELEMENTS
from isotron.parallel.placement import balanced_cuts, placements, stage_layers
from isotron.roles import BLOCK_MATRICES

GIB = 2**30
USABLE_MEMORY = 0.85
_GATHERED = ("shared", "frozen_shared")
_GRADIENTS_OF_A_LAYER = 0.4  # A layer's backward pass needs this share of its activations' bytes again.


@dataclass(frozen=True)
class Setup:
    """A parallel layout, with its micro-batch size, activation checkpointing and pipeline settings."""

    layout: ParallelDims
    micro_batch_size: int
    recompute: str = "none"
    cuts: tuple[int, ...] = ()
    schedule: str = "1f1b"

    @property
    def stages_a_rank(self) -> int:
        return max(1, (len(self.cuts) + 1) // self.layout.pp)

    def neighbours(self, rank: int) -> int:
        """Return how many of a pipeline rank's stage boundaries have another stage beyond them."""
        return 2 * self.stages_a_rank - (rank == 0) - (rank == self.layout.pp - 1)


class Holding(NamedTuple):
    """One rank's layers, and its weight counts by what they cost."""

    layers: tuple[int, ...]
    outer: Counter[str]
    """These are the weights outside the layers."""
    largest: Counter[str]
    """These are the most that any one layer has."""
    total: Counter[str]


class _Kind(NamedTuple):
    """A class of weights that cost the same memory and communication per element."""

    is_tp_sharded: bool
    is_experts: bool
    is_frozen: bool
    is_gathered: bool
    is_muons: bool
    slots: int
    """The optimizer keeps this many state tensors for each such weight."""
    is_quantized: bool = False


def _bytes_a_sample(config: SizedConfig, size: int) -> int:
    """Count one sampled text's KV cache, and its logits and probabilities."""
    arch = config.model
    loops = [arch.max_loop_iters if arch.is_looped(layer) else 1 for layer in range(arch.num_hidden_layers)]
    keys = sum(count * arch.kv_heads(layer) * arch.head_size(layer) for layer, count in enumerate(loops))
    return 2 * size * keys * config.data.sequence_length + 12 * arch.vocab_size


def sampled_at_once(config: SizedConfig, size: int, memory: float) -> int:
    """Return how many completions a replica samples together, in an eighth of its device's memory."""
    return max(1, min(1024, int(memory / 8 // _bytes_a_sample(config, size))))


class Estimator:
    """Estimates what one model and batch cost under any `Setup`."""

    def __init__(
        self,
        config: SizedConfig,
        device_type: str,
        precision: str,
        teacher: Architecture | None = None,
        memory: float = 80 * GIB,
    ) -> None:
        self.config, self.teacher = config, teacher
        self.model, self.device_type = decoder_of(config), device_type
        self.length: int = config.row_length
        self.batch_size: int = config.most_rows
        """This counts a batch's rows. For pairs and samples, it is the most that they can fill."""
        self.size = dtype_of(precision).itemsize
        self.stream_size = stream_dtype_of(dtype_of(precision)).itemsize
        self.muon_size = muon_dtype(precision).itemsize
        self.backend = hardware.backend(device_type)
        self.kernels = self.backend.is_host and either(config.written.system.kernels, suits_this_cpu())
        arch = self.model.arch
        bounded = config.data.has_bounds or arch.changes_scores or 0 < arch.sliding_window < self.length
        falls_back = self.backend.is_host or (
            bounded and flex.unsuited(arch.smallest_head, bool(arch.attention_dropout), self.backend)
        )
        self.keeps_attention_scores = bool(falls_back) and not self.kernels and self.length <= KEEP_UP_TO
        self.flops = cost.layer_flops(arch, config.data.sequence_length, config.lora)
        self.head_flops = cost.head_flops(arch, config.lora)
        self.teacher_flops = cost.flops_per_token(teacher, self.length) / 3 if teacher else 0
        self.cuts = cache(lambda stages: balanced_cuts(self.flops, self.head_flops, stages))
        self._holding, self._on_a_rank = cache(self._count_holding), cache(self._count_on_a_rank)
        self._layer_bytes = cache(self._count_layer_bytes)
        self._sampled_at_once = sampled_at_once(config, self.size, memory)
        optimizer, roles = config.written.optimizer, parameter_roles(self.model)
        slots = int(optimizer.momentum > 0) if optimizer.name == "sgd" else 2  # A plugin's counts as AdamW.
        self._weights: dict[str, Counter[_Kind]] = {}
        """These are weight counts, by a layer's number or the name of a module outside the layers."""
        self._muon_flops = 0
        self._embedding = 0 if config.lora.rank else arch.vocab_size * arch.hidden_size
        self.is_tuning = bool(config.written.model.init_from)
        self.lora, quantized = config.lora, set(quantizable(self.model) if config.lora.quantize else ())
        self._largest_quantized = max(
            (self.model.get_parameter(name).numel() for name in quantized), default=0
        )
        for name, placement in placements(self.model, ()).items():
            if not placement.trained:
                continue
            kind = _Kind(
                placement.tp_dim is not None,
                placement.is_experts,
                placement.frozen,
                placement.is_gathered,
                False,
                slots,
            )
            if name in quantized:
                kind = kind._replace(slots=0, is_gathered=False, is_quantized=True)
            elif placement.frozen:
                kind = kind._replace(slots=0)
            elif optimizer.name == "muon" and roles[name] in BLOCK_MATRICES:
                kind = kind._replace(is_muons=True, slots=1)
            unit = name.removeprefix("layers.").partition(".")[0]
            self._weights.setdefault(unit, Counter())[kind] += torch.Size(placement.shape).numel()
            if kind.is_muons:
                # An iteration has two matmuls of the matrix, and one of its Gram matrix.
                each = 5 * torch.Size(placement.shape).numel() * min(placement.shape[-2:])
                self._muon_flops += either(optimizer.muon_iterations, 5) * each
        self._kinds = {unit: frozenset(kinds.items()) for unit, kinds in self._weights.items()}

    def checkpoint_bytes(self) -> int:
        kinds = sum(self._weights.values(), Counter[_Kind]())
        return sum(4 * (1 + kind.slots) * count for kind, count in kinds.items() if not kind.is_frozen)

    def passes(self, setup: Setup) -> int:
        """Return the number of micro-batches in a step."""
        wanted = -(-setup.layout.rows(self.batch_size) // setup.micro_batch_size)
        return setup.layout.passes(wanted, setup.schedule)

    def tokens(self, setup: Setup) -> int:
        """Return the tokens that a rank has of a micro-batch."""
        return setup.micro_batch_size * self.length // setup.layout.cp

    def largest_micro_batch(self, setup: Setup, memory: float) -> int:
        """Return the largest useful micro-batch size that fits, evened out over the step. 1 if none fits."""
        rows, stages = setup.layout.rows(self.batch_size), setup.layout.pp
        # More micro-batches make a smaller pipeline bubble.
        varies = self.config.objective.records and not self.backend.is_host  # It may have far fewer rows.
        most = min(
            rows // (4 * stages if stages > 1 or varies else 1),
            self.backend.micro_batch_tokens * setup.layout.cp // self.length,
        )
        sizes = sorted({-(-rows // passes) for passes in range(1, rows + 1)}, reverse=True)
        for size in (size for size in sizes if size <= most and (stages == 1 or rows % size == 0)):
            if sum(self.memory(replace(setup, micro_batch_size=size)).values()) <= USABLE_MEMORY * memory:
                return size
        return 1

    def memory(self, setup: Setup) -> dict[str, float]:
        """Return the peak bytes of the fullest device, by kind."""
        return max(
            (self.rank_memory(setup, rank) for rank in range(setup.layout.pp)),
            key=lambda m: sum(m.values()),
        )

    def holding(self, setup: Setup, rank: int) -> Holding:
        """Return what a rank of the pipeline holds."""
        return self._holding(setup.layout, setup.cuts, rank)

    def _count_holding(self, layout: ParallelDims, cuts: tuple[int, ...], rank: int) -> Holding:
        layers = tuple(chain(*stage_layers(cuts, self.model.arch.num_hidden_layers)[rank :: layout.pp]))
        units = {"embed_tokens", "embed_positions", "per_layer_inputs"} if rank == 0 else set()
        if rank == layout.pp - 1:
            units |= {"norm", "lm_head" if self.model.lm_head else "embed_tokens"}
        outer = sum(
            (self._on_a_rank(self._kinds[u], layout) for u in units & self._kinds.keys()), Counter[str]()
        )
        if "embed_tokens" in units and not self.model.lm_head:
            outer["tied"] = self._on_a_rank(self._kinds["embed_tokens"], layout)["held"]
        largest, total = Counter[str](), outer.copy()
        for kinds, alike in Counter(self._kinds[str(layer)] for layer in layers).items():
            largest |= (one := self._on_a_rank(kinds, layout))
            total.update({name: alike * count for name, count in one.items()})
        return Holding(layers, outer, largest, total)

    def _count_on_a_rank(self, kinds: frozenset[tuple[_Kind, int]], layout: ParallelDims) -> Counter[str]:
        """Count a rank's elements of these weights, by what they cost.

        Of the trained ones, `computed` are those that it computes with, `held` its FSDP shard of them,
        `shared` those that FSDP manages, `whole` those that it leaves alone, and `unsplit` those that tensor
        parallelism replicates. `slots` counts the optimizer's state, and `muon` what Muon updates.
        """
        counts = Counter[str]()
        for kind, count in kinds:
            experts = layout.ep if kind.is_experts else 1
            computed = count // (experts * (layout.tp if kind.is_tp_sharded else 1))
            shards = layout.expert_shard_size if kind.is_experts else layout.shard_size
            held = computed // shards if kind.is_gathered else computed
            shared = computed if layout.replicas > experts and kind.is_gathered else 0
            if kind.is_experts and shared:  # FSDP shards whole experts, and pads them to equal shards.
                own = self.model.arch.num_experts // experts
                held = computed // own * -(-own // shards)
                shared = held * shards
            among = "experts_" if experts > 1 else ""
            if kind.is_quantized:
                counts.update(quantized=computed)
            elif kind.is_frozen:
                counts.update({"frozen": held, f"{among}frozen_shared": shared})
            else:
                counts.update(
                    {f"{among}shared": shared}, computed=computed, held=held, slots=held * kind.slots
                )
                counts.update(muon=held if kind.is_muons else 0, whole=0 if kind.is_gathered else computed)
                counts.update(unsplit=0 if kind.is_tp_sharded else held)
        return counts

    def rank_memory(self, setup: Setup, rank: int) -> dict[str, float]:
        """Return the bytes of one rank of the pipeline at their peak, by kind."""
        return max(self.moments(setup, rank), key=lambda sizes: sum(sizes.values()))

    def moments(self, setup: Setup, rank: int) -> list[dict[str, float]]:
        """Return a rank's bytes in the loss, early and late in the backward pass, and in the update."""
        layout, size, repeats = setup.layout, self.size, self.passes(setup) > 1
        layers, outer, largest, total = self.holding(setup, rank)

        def shared(counts: Counter[str], kinds: tuple[str, ...] = ("shared",)) -> int:
            return sum(counts[kind] + counts[f"experts_{kind}"] for kind in kinds)

        # FSDP has a copy of the weights that it has gathered, and whole gradients until it reduces them.
        gathered = in_backward = size * shared(total, _GATHERED)
        if layout.zero == 3 and layout.pp == 1:  # The next layer is on its way.
            gathered = size * shared(outer, _GATHERED)
            in_backward = gathered + 2 * size * shared(largest, _GATHERED)
        reduces_each_pass = layout.pp == 1 and (layout.zero >= 2 or not repeats)
        summed = 4 * (total["held"] if reduces_each_pass else total["computed"])
        # A reduce-scatter's input stays until the next one starts.
        staged = 4 * (layout.shard_size > 1) * reduces_each_pass
        earlier: float = repeats * (summed + staged * shared(outer))
        a_layer = (size + staged) * shared(largest)
        # The embedding's gradient comes last. On a CPU, that of a tied one is sparse.
        is_sparse = self.backend.is_host and not self.model.lm_head
        last = 4 * max(
            shared(outer), 0 if is_sparse else self._embedding / layout.tp * (repeats or outer["tied"] > 0)
        )
        if reduces_each_pass and not repeats:
            last += (staged * shared(outer) - 4 * outer["held"]) * (layout.shard_size > 1)
        else:
            last += staged * shared(outer)

        kept, working, buffers = self._activations(setup, rank, layers)
        if size == 2 and setup.recompute == "none":  # These 16-bit copies are not FSDP's.
            kept += 2 * (total["computed"] - shared(total) - outer["computed"] + shared(outer))
        if layout.pp > 1 and self._in_flight(setup, rank) == (passes := self.passes(setup)) > 1:
            # All forward passes come first, so the peak is just after one stage's first backward pass.
            earlier, kept = earlier / setup.stages_a_rank, kept * (1 - 1 / (passes * setup.stages_a_rank))
        logits, head = self._loss_memory(setup) if rank == layout.pp - 1 else (0.0, 0.0)
        # One quantised matrix at a time is expanded. Without our kernel, that takes its indices and fp32 too.
        expanded = (size + (0 if self.kernels else 6)) * self._largest_quantized / layout.tp
        quantized = total["quantized"] * bytes_a_weight(self.lora.quantize or "") + expanded
        weights, state = 4 * total["held"] + size * total["frozen"] + quantized, 4 * total["slots"]
        others: dict[str, float] = {}
        if self.teacher and rank == layout.pp - 1:
            others["teacher"] = size * cost.matrix_parameters(self.teacher)
        if self.config.objective.name == "grpo" and self.config.objective.beta:
            others["reference"] = 4 * total["held"]

        def moment(
            more_weights: float, gradients: float, activations: float, loss: float
        ) -> dict[str, float]:
            return others | {
                "weights": weights + more_weights,
                "gradients": gradients,
                "optimizer": state,
                "activations": activations + buffers,
                "loss": loss,
                "runtime": self.backend.runtime_bytes,
            }

        again = working if setup.recompute != "none" else working * _GRADIENTS_OF_A_LAYER
        found = [
            moment(gathered, earlier, kept, logits + head),
            moment(in_backward, earlier + a_layer + last * (layout.pp > 1 and rank == 0), kept + again, head),
            moment(0 if reduces_each_pass else gathered, summed + last, 0, 0),
            moment(0, 4 * total["held"], 0, 0)
            | {"optimizer": state + self._muon_scratch(layout, total["muon"])},
        ]
        if self.config.objective.samples:
            found.insert(0, moment(gathered, 0, 0, 0) | {"sampling": self._sampling_memory(layout, total)})
        return found

    def _sampling_memory(self, layout: ParallelDims, total: Counter[str]) -> float:
        """Count the KV cache, and without FSDP a copy of the weights."""
        objective = self.config.objective
        rows = -(-self.config.batch_size // layout.replicas) * (
            objective.group_size if objective.name == "grpo" else 1
        )
        caches = min(rows, self._sampled_at_once) * _bytes_a_sample(self.config, self.size)
        copies = self.size * (total["held"] + total["frozen"]) * (layout.replicas == 1)
        return copies + caches / (layout.tp * layout.pp)

    def _muon_scratch(self, layout: ParallelDims, held: int) -> float:
        """Count the Newton-Schulz iterations' five temporaries, and the buffers of two rounds in flight."""
        if layout.replicas * layout.tp == 1:
            return self.muon_size * min(5 * BATCH_ELEMENTS, held)
        sent = min(ROUND_COPIES, ROUND_ELEMENTS * layout.replicas // layout.shard_size)
        return self.muon_size * min(9 * ROUND_ELEMENTS + 2 * sent, 2 * held)

    def _in_flight(self, setup: Setup, rank: int) -> float:
        """Return how many micro-batches wait for their backward pass through all of a rank's layers."""
        ranks, passes, stages = setup.layout.pp, self.passes(setup), setup.stages_a_rank
        if ranks > 1 and setup.schedule == "interleaved":
            a_round = passes // max(1, passes // ranks)
            return min(passes, ((stages - 1) * a_round + 2 * (ranks - 1 - rank) + 1) / stages)
        return passes if ranks > 1 and (setup.schedule == "afab" or passes < ranks) else ranks - rank

    def _count_layer_bytes(
        self, tp: int, cp: int, sequence_parallel: bool, exchanges_rows: bool
    ) -> list[dict[str, float]]:
        arch, blocked = self.model.arch, self.length if self.keeps_attention_scores else 0
        found = []
        for layer in range(arch.num_hidden_layers):
            sizes = self.size, self.stream_size, blocked
            each = cost.activation_bytes(arch, layer, *sizes, tp, sequence_parallel, self.kernels)
            if cp > 1:  # Attention's output is kept before and after its exchange, and KV heads as copied.
                copies = cost.exchanged_features(arch, layer, tp, cp) - cost.exchanged_features(
                    arch, layer, tp, 1
                )
                more = self.size * (copies + arch.num_attention_heads * arch.value_size / tp)
                each |= {kind: each[kind] + more for kind in ("none", "working")}
            if exchanges_rows and arch.has_experts(layer):  # The experts' results wait for their gates.
                more = self.size * arch.num_experts_per_tok * arch.hidden_size
                each |= {kind: each[kind] + more for kind in ("none", "working")}
            if self.stream_size == 2 and not self.kernels and self.config.written.system.compile is False:
                more = 2 * 2 * arch.hidden_size / (tp if sequence_parallel else 1)  # Two norms keep fp32.
                each |= {kind: each[kind] + more for kind in ("none", "working")}
            if self.lora.dropout:  # Each adapter keeps a mask and its own input.
                inputs = sum(one.inputs * one.copies for one in cost.adapted(arch, layer, self.lora))
                each["none"] += inputs * (self.size + (self.size if self.backend.is_host else 1))
            found.append(each)
        return found

    def _activations(self, setup: Setup, rank: int, layers: tuple[int, ...]) -> tuple[float, float, float]:
        """Return the bytes that the layers keep, those of one layer at work, and a pipeline's buffers."""
        layout, tokens = setup.layout, self.tokens(setup)
        each = self._layer_bytes(layout.tp, layout.cp, layout.sequence_parallel, layout.ep > 1)
        kept = self._in_flight(setup, rank) * sum(each[layer][setup.recompute] for layer in layers)
        working = max((each[layer]["working"] for layer in layers), default=0)
        # torch's stages keep receive buffers for each micro-batch's activations and gradients.
        neighbours = setup.neighbours(rank)
        stream = (
            self.stream_size * self.model.arch.hidden_size / (layout.tp if layout.sequence_parallel else 1)
        )
        return tokens * kept, tokens * working, tokens * neighbours * self.passes(setup) * stream

    def _loss_memory(self, setup: Setup) -> tuple[float, float]:
        """Count the bytes that are gone after the loss, and the head's gradients that outlast it."""
        arch, layout, on_cpu = self.model.arch, setup.layout, self.backend.is_host
        vocabulary, tokens = arch.vocab_size / layout.tp, self.tokens(setup)
        chunk = min(tokens, chunk_tokens(self.device_type, arch.vocab_size, tokens))
        is_padded = bool(int(vocabulary) % self.backend.row_multiple)
        a_logit = (
            self.size if on_cpu and (self.size == 4 or self.kernels) else 4 + (2 + is_padded) * self.size
        )
        passing = chunk * vocabulary * (a_logit + self.size * bool(arch.final_logit_softcapping))
        # From the second step on, a CPU's heap has a gap of one chunk's logits.
        passing += chunk * vocabulary * self.size * on_cpu
        if self.teacher:  # Its logits, and off a CPU the distributions of a whole chunk in fp32.
            passing += chunk * self.teacher.vocab_size * (self.size + 8 * (not on_cpu))
        head = vocabulary * arch.hidden_size
        if self.size == 2:  # The head's 16-bit copy, and on a CPU a chunk's gradient.
            passing += 2 * head * ((layout.replicas == 1 or is_padded) + on_cpu)
        # These are the last norm's tensors, and their gradient.
        hidden = tokens * arch.hidden_size * (4 + 3 * self.size)
        waiting = self._in_flight(setup, layout.pp - 1) * (not self.lora.rank)
        return passing, hidden + 4 * head * waiting

    def pass_flops(self, setup: Setup, rank: int) -> float:
        """Return the FLOPs of one micro-batch on a rank of the pipeline, with any recomputation."""
        layout, objective = setup.layout, self.config.objective
        again = {"none": 1, "selective": 1.05, "block": 4 / 3}[setup.recompute]
        flops = again * sum(self.flops[layer] for layer in self.holding(setup, rank).layers)
        is_last = rank == layout.pp - 1
        flops = (flops + self.head_flops * is_last) * (1 + (objective.samples + objective.has_reference) / 3)
        return self.tokens(setup) * (flops / layout.tp + self.teacher_flops * is_last)

    def muon_flops(self, setup: Setup) -> float:
        return self._muon_flops / setup.layout.size

    def device_flops(self, setup: Setup) -> float:
        """Return the busiest device's FLOPs in a step's passes, with the pipeline bubble counted as work."""
        ranks = setup.layout.pp
        passes = self.passes(setup) + (ranks - 1) / setup.stages_a_rank
        return passes * max(self.pass_flops(setup, rank) for rank in range(ranks))
