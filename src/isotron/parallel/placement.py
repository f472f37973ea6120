"""Which box of each tensor each rank holds. It is arithmetic, so every rank knows it for all the others."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from isotron.config.layout import ParallelDims
from isotron.model import Decoder
from isotron.model.cost import layer_flops
from isotron.model.decoder import weighted_modules
from isotron.roles import BLOCK_MATRICES, Role
from isotron.shards import Box, even_part, volume, whole_box

# The dimension that tensor parallelism cuts. Other roles are whole in each part.
_CUT = {Role.HIDDEN: -2, Role.OUTPUT: -1, Role.EMBEDDING: -2, Role.HEAD: -2}
_GATHERED = (*BLOCK_MATRICES, Role.EMBEDDING, Role.HEAD)
# Of two adapters, the one is cut that shares the dimension with their weight.
_ADAPTED_SIDE = {"lora_a": -1, "lora_b": -2}


@dataclass(frozen=True)
class Spread:
    """How one tensor is shared."""

    shape: tuple[int, ...]
    stages: tuple[int, ...]
    """Two, for an embedding that is also the head."""
    cut: int | None = None
    trained: bool = True
    """False for a buffer."""
    frozen: bool = False
    is_gathered: bool = True
    """Whether FSDP shards it, and gathers it in the compute dtype. If not, each replica holds it whole."""

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3


def balanced_cuts(model: Decoder, length: int, stages: int) -> tuple[int, ...]:
    """The first layer of each later stage, such that the costliest stage is as cheap as it can be."""
    costs = [0, *layer_flops(model, length), 6 * model.head.numel()]  # The embedding comes first.
    before = [0, *accumulate(costs)]
    # For each count of leading pieces, the best (highest cost, sum of squares, starts) so far.
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0, 0, ())}
    for _ in range(stages):
        best = {
            end: min(
                (max(most, cost := before[end] - before[start]), squares + cost**2, (*starts, start))
                for start, (most, squares, starts) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(costs) + 1)
        }
    return tuple(start - 1 for start in best[len(costs)][2][1:])


def stage_layers(cuts: tuple[int, ...], layers: int) -> list[range]:
    return [range(start, end) for start, end in pairwise([0, *cuts, layers])]


def spreads(model: Decoder, cuts: tuple[int, ...]) -> dict[str, Spread]:
    """For each tensor of the whole model."""
    last, found, modules = len(cuts), {}, weighted_modules(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, kind = name.rpartition(".")
        adapts = modules[path].role == Role.LORA
        role = modules[path.rpartition(".")[0] if adapts else path].role
        if path.startswith("layers."):
            stages = {sum(cut <= int(path.split(".")[1]) for cut in cuts)}
        elif role == Role.EMBEDDING:
            stages = {0, last if model.lm_head is None else 0}
        else:
            stages = {0 if role == Role.POSITION else last}
        cut = {"weight": _CUT.get(role), "bias": -1 if role == Role.HIDDEN else None}.get(kind)
        if adapts and cut != _ADAPTED_SIDE.get(path.rpartition(".")[2]):
            cut = None
        trained = kind in ("weight", "bias")
        frozen = trained and not tensor.requires_grad
        is_gathered = kind == "weight" and role in _GATHERED and not path.endswith(".tuned_rows")
        found[name] = Spread(tuple(tensor.shape), tuple(sorted(stages)), cut, trained, frozen, is_gathered)
    return found


def computed_box(spread: Spread, layout: ParallelDims, rank: int) -> Box:
    """What the rank computes with."""
    box, place = list(whole_box(spread.shape)), layout.place(rank)
    if spread.is_stack:
        box[0] = even_part(spread.shape[0], layout.ep, place.dp_rank % layout.ep)
    if spread.cut is not None:
        box[spread.cut] = even_part(spread.shape[spread.cut], layout.tp, place.tp_rank)
    return tuple(box)


def held_box(spread: Spread, layout: ParallelDims, rank: int) -> Box:
    """What it keeps between steps: its rows of that, as FSDP deals them out. The last ranks may get none."""
    rows, *rest = computed_box(spread, layout, rank)
    replica = layout.place(rank).dp_rank
    if not spread.is_gathered:
        ways, index = 1, 0
    elif spread.is_stack:
        ways, index = layout.expert_shard_size, replica // layout.ep
    else:
        ways, index = layout.shard_size, replica
    each = -(-len(rows) // ways)
    start = index % ways * each
    return rows[start : start + each], *rest


@lru_cache(1024)
def holders(spread: Spread, layout: ParallelDims) -> dict[Box, list[int]]:
    """The boxes that make up the tensor, each with the ranks that hold a copy."""
    found = defaultdict(list)
    for rank in (rank for stage in spread.stages for rank in layout.ranks_of(stage)):
        if volume(box := held_box(spread, layout, rank)):
            found[box].append(rank)
    return dict(found)
