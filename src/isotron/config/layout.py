"""The parallel layout: the size of each axis, how it is chosen, and whether a model fits it."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import product
from typing import NamedTuple

from isotron import plugins
from isotron.config.families import family_named, with_defaults
from isotron.config.fields import either
from isotron.config.model import PART_KINDS
from isotron.config.schema import Config, SystemConfig
from isotron.errors import InputError

_AXES = ("tp", "pp", "ep", "cp")
_NEEDS_MORE_THAN_THE_RESIDUAL = {
    "hidden_size_per_layer_input": "each layer's own embedding",
    "num_kv_shared_layers": "an earlier layer's keys and values",
}


class Place(NamedTuple):
    """A rank's index along each axis."""

    pp_rank: int
    dp_rank: int
    cp_rank: int
    tp_rank: int
    replica: int
    """This is the rank's index in the flattened `dp` x `cp` group."""


@dataclass(frozen=True)
class ParallelDims:
    """The size of each parallel axis. `tp` varies fastest and `cp` next, so their ranks share a node."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    zero: int = 0
    shard_size: int = 1
    """This is the number of replicas that one copy of the weights and optimizer state is sharded over."""
    sequence_parallel: bool = False
    cp: int = 1

    @property
    def replicas(self) -> int:
        """Return how many ranks compute with the same weights, each on its own rows or its slice of them."""
        return self.dp * self.cp

    @property
    def size(self) -> int:
        return self.replicas * self.tp * self.pp

    @property
    def expert_shard_size(self) -> int:
        """Return the number of replicas that one expert's weights and optimizer state are sharded over."""
        return self.shard_size // math.gcd(self.shard_size, self.ep)

    def place(self, rank: int) -> Place:
        stage, replica = divmod(rank // self.tp, self.replicas)
        return Place(stage, *divmod(replica, self.cp), rank % self.tp, replica)

    def ranks_of(self, stage: int) -> range:
        return range(stage * self.replicas * self.tp, (stage + 1) * self.replicas * self.tp)

    def rows(self, batch_size: int) -> int:
        """Return the number of sequences that each replica gets from a global batch, including padding."""
        return -(-batch_size // self.dp)

    @property
    def recomputes_selectively(self) -> bool:
        """Return whether selective activation checkpointing is possible.

        Sharded experts all-gather their weights inside a block, which torch cannot replay in part.
        """
        return not 1 < self.ep < self.replicas

    def passes(self, wanted: int, schedule: str) -> int:
        """Round a step's micro-batches up to a count that the pipeline's schedule takes."""
        while schedule == "interleaved" and wanted % max(1, wanted // self.pp):
            wanted += 1
        return wanted

    def overrides(self, given: SystemConfig | None = None) -> str:
        """Return the command-line overrides that turn `given`, or the defaults, into this layout."""
        before = dict(given or SystemConfig())
        wanted = asdict(self) | {"shard_size": "all" if self.shard_size == self.replicas else self.shard_size}
        keys = [key for key in wanted if wanted[key] != before[key] and (self.zero or key != "shard_size")]
        return " ".join(f"system.{key}={str(wanted[key]).lower()}" for key in keys)


def choose_layout(system: SystemConfig, launched: int | None, on_node: int) -> ParallelDims:
    """Resolve the `system` keys into a parallel layout, or raise if they do not fit the processes.

    `launched` is the number of processes, if they are already running. `on_node` is the number of processes
    on one node, or else of its GPUs.
    """
    cp, per_replica = system.cp, system.cp * system.tp * system.pp
    free, for_experts = (launched or on_node) // per_replica, system.ep // math.gcd(system.ep, cp)
    dp = either(system.dp, max(1, free // for_experts) * for_experts)
    if launched and dp * per_replica != launched:
        tp = math.gcd(system.tp, launched)
        fitting = f"system.dp={launched // tp} system.tp={tp} system.pp=1 system.ep=1" + " system.cp=1" * (
            cp > 1
        )
        axes = {"dp": dp, **({"cp": cp} if cp > 1 else {}), "tp": system.tp, "pp": system.pp}
        raise InputError(
            f"system: {' x '.join(axes)} is {' x '.join(map(str, axes.values()))} = {dp * per_replica}, "
            f"but there are {launched} processes. Have {dp * per_replica}, or use {fitting}"
        )
    replicas, named = dp * cp, "system.dp" + " x system.cp" * (cp > 1)
    if replicas % system.ep:
        raise InputError(
            f"system.ep: {system.ep} does not divide {named} ({replicas}). "
            f"Use system.ep={math.gcd(replicas, system.ep)}"
        )
    zero = system.zero if replicas > 1 else 0
    if system.shard_size == "all":
        shard_size = replicas
    elif system.shard_size == "node":
        shard_size = math.gcd(replicas, max(1, on_node // system.tp)) if on_node else replicas
    else:
        shard_size = system.shard_size
    if zero and replicas % shard_size:
        raise InputError(
            f"system.shard_size: {shard_size} does not divide {named} ({replicas}). "
            f"Use system.shard_size={math.gcd(replicas, shard_size)}"
        )
    sequence_parallel = system.sequence_parallel and system.tp > 1
    return ParallelDims(
        dp, system.tp, system.pp, system.ep, zero, shard_size if zero else 1, sequence_parallel, cp
    )


def stage_count(system: SystemConfig, pp: int) -> int:
    """Return the number of pipeline stages. With interleaving, each rank has two by default."""
    if pp == 1 or system.pipeline_schedule != "interleaved":
        return pp
    return 2 * pp if system.pipeline_cuts == "auto" else pp * max(2, (len(system.pipeline_cuts) + 1) // pp)


def _obstacle_to_splitting(layout: ParallelDims, config: Config) -> str | None:
    """Return why a sequence cannot be split among ranks, or None."""
    model, cp = config.model, layout.cp
    slices = cp * (layout.tp if layout.sequence_parallel else 1)
    lengths: list[tuple[str, object]] = [("data.sequence_length", config.data.sequence_length)]
    lengths += [("a stage's sequence_length", stage.sequence_length) for stage in config.data.stages]
    for name, length in lengths:
        if isinstance(length, int) and length % slices:
            if cp == 1:
                return f"system.sequence_parallel: system.tp ({slices}) does not divide {name} ({length})"
            return f"system.cp: {name} ({length}) cannot be cut into {slices} equal slices"
    if cp == 1:
        return None
    values = with_defaults(model)
    if (kind := family_named(model.family).linear_attention) and model.linear_attention_layers != ():
        return f"system.cp: the {kind} layers of {model.family} carry a state along the sequence"
    for key in ("attn_type", "mlp_type"):
        if plugins.is_plugin(PART_KINDS[key], name := values[key]):
            return f"system.cp: model.{key}={name} is a plugin's, and may need the whole sequence"
    if (heads := model.num_attention_heads) and heads % (cp * layout.tp):
        ways = f"{cp} x system.tp ({layout.tp})" if layout.tp > 1 else cp
        return f"system.cp: {ways} does not divide model.num_attention_heads ({heads})"
    return None


def obstacle(layout: ParallelDims, config: Config) -> str | None:
    """Return why the model does not fit this layout, or None, as far as its shape is known."""
    model, tp, layers = config.model, layout.tp, config.model.num_hidden_layers
    for key in ("attn_type", "mlp_type") if tp > 1 else ():
        if plugins.is_plugin(PART_KINDS[key], name := with_defaults(model)[key]):
            return f"system.tp: tensor parallelism cannot split model.{key}={name}, which is a plugin's"
    for key in (
        "num_attention_heads",
        "num_key_value_heads",
        "num_global_key_value_heads",
        "linear_num_key_heads",
    ):
        if (heads := getattr(model, key)) and heads % tp:
            return f"system.tp: {tp} does not divide model.{key} ({heads})"
    for key in (
        "intermediate_size",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "vocab_size",
    ):
        if (size := getattr(model, key)) and size < tp:
            return f"system.tp: {tp} is more than model.{key} ({size})"
    if reason := _obstacle_to_splitting(layout, config):
        return reason
    for key, passed in _NEEDS_MORE_THAN_THE_RESIDUAL.items() if layout.pp > 1 else ():
        if getattr(model, key):
            return f"system.pp: stages pass on only the residual stream, and model.{key} needs {passed} too"
    if layers and layout.pp > layers + 2:
        return f"system.pp: {layers} layers, the embedding and the head cannot fill {layout.pp} stages"
    experts = with_defaults(model)["num_experts"]
    if layout.ep > 1 and (model.family or not model.init_from) and (not experts or experts % layout.ep):
        return f"system.ep: {layout.ep} does not divide model.num_experts ({experts})"
    return None


def check_layout(layout: ParallelDims, config: Config) -> None:
    """Refuse a layout or pipeline cuts that do not fit the model, and suggest settings that do."""
    if reason := obstacle(layout, config):

        def distance(other: ParallelDims) -> tuple[bool, int]:
            gaps = [getattr(other, key) - getattr(layout, key) for key in _AXES]
            return max(gaps) > 0, sum(map(abs, gaps))

        best = min(workable_layouts(layout.size, config), key=distance)
        named = ("dp", *(key for key in _AXES if key != "cp" or layout.cp > 1))
        keys = " ".join(f"system.{key}={getattr(best, key)}" for key in named)
        plain = " system.sequence_parallel=false" if layout.sequence_parallel and best.tp > 1 else ""
        if stage_count(config.system, best.pp) > 2 + (config.model.num_hidden_layers or math.inf):
            plain += " system.pipeline_schedule=auto"
        raise InputError(f"{reason}. On {layout.size} processes, this works: {keys}{plain}")
    cuts, layers = config.system.pipeline_cuts, config.model.num_hidden_layers
    stages = stage_count(config.system, layout.pp)
    if layers and stages > layers + 2:
        raise InputError(
            f"system.pipeline_schedule: interleaving needs {stages} stages, which {layers} layers, the "
            "embedding and the head cannot fill. Use system.pipeline_schedule=auto"
        )
    if cuts != "auto" and layout.pp > 1:
        rising = list(cuts) == sorted(set(cuts)) and (not layers or max(cuts, default=0) <= layers)
        if len(cuts) != stages - 1 or not rising:
            raise InputError(
                f"system.pipeline_cuts: {stages} stages need {stages - 1} rising layer numbers, "
                f"up to the count of layers, but it is {list(cuts)}. Use system.pipeline_cuts=auto"
            )


def workable_layouts(size: int, config: Config) -> Iterator[ParallelDims]:
    """Yield each layout of `size` processes that fits the model, without ZeRO."""
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    for tp, pp in product(divisors, repeat=2):
        if size % (tp * pp) or obstacle(ParallelDims(tp=tp, pp=pp), config):
            continue
        replicas = size // (tp * pp)
        for cp, ep in product((n for n in divisors if replicas % n == 0), repeat=2):
            if not obstacle(layout := ParallelDims(replicas // cp, tp, pp, ep, cp=cp), config):
                yield layout
