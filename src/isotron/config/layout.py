"""The parallel layout: the size of each axis, how it is chosen, and whether a model fits it."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import product
from typing import NamedTuple

from isotron import plugins
from isotron.config.families import with_defaults
from isotron.config.fields import either
from isotron.config.model import PART_KINDS
from isotron.config.schema import Config, SystemConfig
from isotron.errors import InputError

_BESIDE_THE_STREAM = {
    "hidden_size_per_layer_input": "each layer's own embedding",
    "num_kv_shared_layers": "an earlier layer's keys and values",
}


class Place(NamedTuple):
    """A rank's index along each axis."""

    pp_rank: int
    dp_rank: int
    tp_rank: int


@dataclass(frozen=True)
class ParallelDims:
    """The size of each parallel axis. `tp` varies fastest, so the ranks that talk the most share a node."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    zero: int = 0
    shard_size: int = 1
    """This is the number of replicas that one copy of the weights and optimizer state is sharded over."""
    sequence_parallel: bool = False

    @property
    def size(self) -> int:
        return self.dp * self.tp * self.pp

    @property
    def expert_shard_size(self) -> int:
        """Return the number of replicas that one expert's weights and optimizer state are sharded over."""
        return self.shard_size // math.gcd(self.shard_size, self.ep)

    def place(self, rank: int) -> Place:
        return Place(rank // (self.dp * self.tp), rank // self.tp % self.dp, rank % self.tp)

    def ranks_of(self, stage: int) -> range:
        return range(stage * self.dp * self.tp, (stage + 1) * self.dp * self.tp)

    def rows(self, batch_size: int) -> int:
        """Return the number of sequences that each replica gets from a global batch, including padding."""
        return -(-batch_size // self.dp)

    @property
    def recomputes_selectively(self) -> bool:
        """Return whether selective activation checkpointing is possible.

        Sharded experts all-gather their weights inside a block, which torch cannot replay in part.
        """
        return not 1 < self.ep < self.dp

    def overrides(self, given: SystemConfig | None = None) -> str:
        """Return the command-line overrides that turn `given`, or the defaults, into this layout."""
        before = dict(given or SystemConfig())
        wanted = asdict(self) | {"shard_size": "all" if self.shard_size == self.dp else self.shard_size}
        keys = [key for key in wanted if wanted[key] != before[key] and (self.zero or key != "shard_size")]
        return " ".join(f"system.{key}={str(wanted[key]).lower()}" for key in keys)


def choose_layout(system: SystemConfig, launched: int | None, on_node: int) -> ParallelDims:
    """Resolve the `system` keys into a parallel layout, or raise if they do not fit the processes.

    `launched` is the number of processes, if they are already running. `on_node` is the number of processes
    on one node, or else of its GPUs.
    """
    copy = system.tp * system.pp
    free = (launched or on_node) // copy
    dp = either(system.dp, max(1, free // system.ep) * system.ep)
    if launched and dp * copy != launched:
        tp = math.gcd(system.tp, launched)
        fitting = f"system.dp={launched // tp} system.tp={tp} system.pp=1 system.ep=1"
        raise InputError(
            f"system: dp x tp x pp is {dp} x {system.tp} x {system.pp} = {dp * copy}, "
            f"but there are {launched} processes. Have {dp * copy}, or use {fitting}"
        )
    if dp % system.ep:
        raise InputError(
            f"system.ep: {system.ep} does not divide system.dp ({dp}). "
            f"Use system.ep={math.gcd(dp, system.ep)}"
        )
    zero = system.zero if dp > 1 else 0
    if system.shard_size == "all":
        shard_size = dp
    elif system.shard_size == "node":
        shard_size = math.gcd(dp, max(1, on_node // system.tp)) if on_node else dp
    else:
        shard_size = system.shard_size
    if zero and dp % shard_size:
        raise InputError(
            f"system.shard_size: {shard_size} does not divide system.dp ({dp}). "
            f"Use system.shard_size={math.gcd(dp, shard_size)}"
        )
    sequence_parallel = system.sequence_parallel and system.tp > 1
    return ParallelDims(
        dp, system.tp, system.pp, system.ep, zero, shard_size if zero else 1, sequence_parallel
    )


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
    length = config.data.sequence_length
    if layout.sequence_parallel and isinstance(length, int) and length % tp:
        return f"system.sequence_parallel: system.tp ({tp}) does not divide data.sequence_length ({length})"
    for key, passed in _BESIDE_THE_STREAM.items() if layout.pp > 1 else ():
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
            gaps = (abs(getattr(other, key) - getattr(layout, key)) for key in ("tp", "pp", "ep"))
            return other.tp > layout.tp or other.pp > layout.pp or other.ep > layout.ep, sum(gaps)

        best = min(workable_layouts(layout.size, config), key=distance)
        keys = " ".join(f"system.{key}={getattr(best, key)}" for key in ("dp", "tp", "pp", "ep"))
        plain = " system.sequence_parallel=false" if layout.sequence_parallel and best.tp > 1 else ""
        raise InputError(f"{reason}. On {layout.size} processes, this works: {keys}{plain}")
    cuts, layers = config.system.pipeline_cuts, config.model.num_hidden_layers
    if cuts != "auto" and layout.pp > 1:
        rising = list(cuts) == sorted(set(cuts)) and (not layers or max(cuts, default=0) <= layers)
        if len(cuts) != layout.pp - 1 or not rising:
            raise InputError(
                f"system.pipeline_cuts: {layout.pp} stages need {layout.pp - 1} rising layer numbers, "
                f"up to the count of layers, but it is {list(cuts)}. Use system.pipeline_cuts=auto"
            )


def workable_layouts(size: int, config: Config) -> Iterator[ParallelDims]:
    """Yield each layout of `size` processes that fits the model, without ZeRO."""
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    for tp, pp, ep in product(divisors, repeat=3):
        if size % (tp * pp * ep) == 0:
            layout = ParallelDims(size // (tp * pp), tp, pp, ep)
            if not obstacle(layout, config):
                yield layout
