"""Works out which shard of each tensor each rank holds. Any rank can do so for all, without communication."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from isotron.config.layout import ParallelDims
from isotron.model import Decoder, parameter_roles
from isotron.model.layers import Weighted
from isotron.model.moe import ExpertLinear
from isotron.roles import BLOCK_MATRICES, Role
from isotron.shards import Region, even_part, volume, whole_region

# The dimension that tensor parallelism shards. Other roles are replicated on its ranks.
_TP_DIM: dict[Role | None, int] = {Role.HIDDEN: -2, Role.OUTPUT: -1, Role.EMBEDDING: -2, Role.HEAD: -2}
_GATHERED = (*BLOCK_MATRICES, Role.EMBEDDING, Role.HEAD)
# Of LoRA's two matrices, only the one that has the base weight's sharded dimension is sharded.
_ADAPTED_SIDE = {"lora_a": -1, "lora_b": -2}


@dataclass(frozen=True)
class Placement:
    """How one tensor is sharded and replicated over the ranks."""

    shape: tuple[int, ...]
    stages: tuple[int, ...]
    """These ranks of a pipeline hold the tensor. An embedding that is tied to the head has two."""
    tp_dim: int | None = None
    trained: bool = True
    """This is false for a buffer."""
    frozen: bool = False
    is_gathered: bool = True
    """If true, FSDP shards it and all-gathers it in the compute dtype. If not, each replica holds it all."""
    is_experts: bool = False
    """This is true if the tensor holds one matrix for each routed expert."""


def balanced_cuts(layer_flops: list[float], head_flops: float, stages: int) -> tuple[int, ...]:
    """Return the first layer of each later stage, chosen to minimise the costliest stage's FLOPs."""
    costs = [0, *layer_flops, head_flops]  # The embedding comes first.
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


def placements(model: Decoder, cuts: tuple[int, ...], pp: int = 1) -> dict[str, Placement]:
    """Return the placement of each tensor of the unsharded model, by name. `pp` ranks share the stages."""
    last, found, roles = pp - 1, {}, parameter_roles(model)
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, kind = name.rpartition(".")
        adapts = roles.get(name) == Role.LORA
        # An adapter lies where its weight does, and a bias is sharded with its weight's outputs.
        owner = f"{path.rpartition('.')[0] if adapts else path}.weight"
        role = roles.get(owner) if kind in ("weight", "bias") else None
        if path.startswith("layers."):
            stages = {sum(cut <= int(path.split(".")[1]) for cut in cuts) % pp}
        elif role == Role.EMBEDDING:
            stages = {0, last if model.lm_head is None else 0}
        else:
            stages = {0 if role == Role.POSITION else last}
        tp_dim = _TP_DIM.get(role) if kind == "weight" else -1 if role == Role.HIDDEN else None
        module = model.get_submodule(path)
        if isinstance(module, Weighted) and module.by_head:
            tp_dim = 0
        if adapts and tp_dim != _ADAPTED_SIDE.get(path.rpartition(".")[2]):
            tp_dim = None
        is_experts = isinstance(module, ExpertLinear)  # Their biases are sharded as their matrices are.
        found[name] = Placement(
            shape=tuple(tensor.shape),
            stages=tuple(sorted(stages)),
            tp_dim=tp_dim,
            trained=name in roles,
            frozen=name in roles and not tensor.requires_grad,
            is_gathered=(kind == "weight" or is_experts)
            and role in _GATHERED
            and not path.endswith(".tuned_rows"),
            is_experts=is_experts,
        )
    return found


def computed_region(placement: Placement, layout: ParallelDims, rank: int) -> Region:
    """Return the region that a rank computes with, after tensor and expert parallelism."""
    region, place = list(whole_region(placement.shape)), layout.place(rank)
    if placement.is_experts:
        region[0] = even_part(placement.shape[0], layout.ep, place.replica % layout.ep)
    if placement.tp_dim is not None:
        region[placement.tp_dim] = even_part(placement.shape[placement.tp_dim], layout.tp, place.tp_rank)
    return tuple(region)


def held_region(placement: Placement, layout: ParallelDims, rank: int) -> Region:
    """Return the FSDP shard of `computed_region` that a rank stores. The last ranks' may be empty."""
    if not placement.is_gathered:
        return computed_region(placement, layout, rank)
    rows, *rest = computed_region(placement, layout, rank)
    replica = layout.place(rank).replica
    if placement.is_experts:
        ways, index = layout.expert_shard_size, replica // layout.ep
    else:
        ways, index = layout.shard_size, replica
    each = -(-len(rows) // ways)
    start = index % ways * each
    return rows[start : start + each], *rest


@lru_cache(1024)
def holders(placement: Placement, layout: ParallelDims) -> dict[Region, list[int]]:
    """Return the regions of a tensor's shards, each with the ranks that hold a copy."""
    found = defaultdict(list)
    for rank in (rank for stage in placement.stages for rank in layout.ranks_of(stage)):
        if volume(region := held_region(placement, layout, rank)):
            found[region].append(rank)
    return dict(found)
