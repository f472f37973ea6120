"""Counts what one rank sends in a step, and estimates a step's time on a cluster from that and its FLOPs."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from isotron import hardware
from isotron.config import cost
from isotron.parallel.estimate import Estimator, Setup

NETWORK = 50e9  # Bytes a second for each GPU: 400 Gb/s.
_USEFUL_BANDWIDTH = 0.75
_SECONDS_A_CALL, _SECONDS_A_HOP = 20e-6, 3e-6
_HIDDEN = 0.9  # Overlap with compute hides this share of a collective's time.
_BLOCKING = ("tp", "cp", "ep")


class Transfer(NamedTuple):
    """Some collectives of one kind, in a group of `ranks` that lie `stride` apart."""

    axis: str
    sent: float
    """One rank sends so many bytes in all the calls together."""
    calls: float
    ranks: int
    stride: int
    is_ring: bool = True


def transfers(estimator: Estimator, setup: Setup, rank: int) -> list[Transfer]:
    """Return a step's transfers on one rank of the pipeline. Those of a few scalars are left out."""
    layout, arch, size = setup.layout, estimator.model.arch, estimator.size
    passes, tp, cp, replicas = estimator.passes(setup), layout.tp, layout.cp, layout.replicas
    holding = estimator.holding(setup, rank)
    total, tokens = holding.total, passes * estimator.tokens(setup)
    stream, found = tokens * arch.hidden_size, []

    def add(axis: str, whole: float, calls: float, ranks: int, stride: int, is_ring: bool = True) -> None:
        if ranks > 1 and whole:
            found.append(Transfer(axis, whole * (ranks - 1) / ranks, calls, ranks, stride, is_ring))

    # An all-reduce sends its tensor twice.
    level, units = layout.zero if layout.pp == 1 else 1, len(holding.layers) + 1
    for kind, ways, stride in (
        ("", layout.shard_size, tp),
        ("experts_", layout.expert_shard_size, tp * layout.ep),
    ):
        trained, gathered = total[f"{kind}shared"], total[f"{kind}shared"] + total[f"{kind}frozen_shared"]
        if level == 3:  # The embedding and the head stay from the forward pass to the backward pass.
            outer = 0 if kind else holding.outer["shared"] + holding.outer["frozen_shared"]
            gathered = passes * (2 * gathered - outer)
        reductions = passes if level >= 2 else 1
        add(
            "shards",
            4 * trained * reductions + size * gathered,
            units * reductions * max(2, level),
            ways,
            stride,
        )
        add("dp", 2 * 4 * trained / ways, units, replicas * tp // (stride * ways), stride * ways)
    add("dp", 2 * 4 * total["whole"], 1, replicas, tp)

    runs = Counter({n: cost.runs(arch, n) for n in holding.layers})
    again = setup.recompute != "none"
    # Recomputing a block stops before its last all-reduce, unless a norm or a factor follows that.
    ends_early = arch.norm_placement == "before" and not (arch.dropout or arch.layer_scalar)
    sums = 4 + again * (2 - ends_early * (0.5 if layout.sequence_parallel else 1))
    is_first, is_last = rank == 0, rank == layout.pp - 1
    outside = is_first * (2 - layout.sequence_parallel) + is_last * layout.sequence_parallel
    count = sums * runs.total() + outside
    add("tp", 2 * count * stream * size, count * passes * (1 + layout.sequence_parallel), tp, 1)
    add("tp", 2 * 4 * total["unsplit"], 1, tp, 1)
    features = sum(runs[n] * cost.exchanged_features(arch, n, tp, cp) for n in runs) if cp > 1 else 0
    add("cp", (2 + again) * features * tokens * size, (2 + again) * 2 * runs.total() * passes, cp, tp, False)
    routed = 2 * (2 + again) * sum(runs[n] for n in runs if arch.has_experts(n))
    add("ep", routed * arch.num_experts_per_tok * stream * size, routed * passes, layout.ep, tp, False)

    if layout.pp > 1:
        sends = setup.neighbours(rank)
        each = estimator.stream_size * stream / (tp if layout.sequence_parallel else 1)
        found.append(Transfer("pp", sends * each, sends * passes, 2, layout.size // 2, False))
        add("pp", 2 * 4 * total["tied"], 1, 2, layout.size // 2)
    # Muon sends each shard to its matrix's owner, and gets it back. An owner that holds it all sends copies.
    moves = 1 + (tp * layout.shard_size > 1) * layout.shard_size / replicas
    add("muon", estimator.muon_size * total["muon"] * moves, 2, replicas * tp, 1, False)
    return found


def traffic(estimator: Estimator, setup: Setup) -> dict[str, float]:
    """Return the bytes that the busiest device sends in one step, by the axis that causes them."""
    busiest = Counter[str]()
    for rank in range(setup.layout.pp):
        busiest |= by_axis(transfers(estimator, setup, rank))
    return dict(busiest)


def by_axis(found: list[Transfer]) -> Counter[str]:
    totals = Counter[str]()
    for transfer in found:
        totals[transfer.axis] += round(transfer.sent)
    return totals


@dataclass(frozen=True)
class Cluster:
    """Nodes of one kind of GPU, each with a network link of its own."""

    name: str
    card: hardware.Card
    per_node: int
    mfu: float

    def seconds(self, transfer: Transfer) -> float:
        local = max(1, min(transfer.ranks, self.per_node // transfer.stride))
        a_byte = 1 / self.card.link
        if local < transfer.ranks:
            # A ring leaves a node over all its members' links. In an all-to-all, each uses only its own.
            outward = 1 / local if transfer.is_ring else (transfer.ranks - local) / (transfer.ranks - 1)
            a_byte = max(a_byte, outward / NETWORK)
        hops = math.ceil(transfer.ranks / local) if transfer.is_ring else 1
        latency = transfer.calls * (_SECONDS_A_CALL + hops * _SECONDS_A_HOP)
        return transfer.sent * a_byte / _USEFUL_BANDWIDTH + latency

    def step_seconds(self, estimator: Estimator, setup: Setup) -> dict[str, float]:
        """Return the slowest rank's seconds: computing, in the bubble, and waiting on each axis."""
        layout, passes = setup.layout, estimator.passes(setup)
        rate = self.card.flops * self.mfu
        flops = [estimator.pass_flops(setup, rank) for rank in range(layout.pp)]
        rank = flops.index(max(flops))
        compute, waits = passes * flops[rank] / rate, dict[str, float]()
        for transfer in transfers(estimator, setup, rank):
            waits[transfer.axis] = waits.get(transfer.axis, 0) + self.seconds(transfer)
        holding = estimator.holding(setup, rank)
        if layout.pp == 1:  # A pipeline sums its gradients after its last pass, with nothing to overlap.
            # The layers' collectives hide behind the passes that they belong to. The embedding's cannot.
            layers = 1 - holding.outer["computed"] / max(1, holding.total["computed"])
            room = {"dp": 2 / 3 / passes, "shards": 1 if layout.zero > 1 else 1 / passes}
            for axis in room.keys() & waits.keys():
                waits[axis] -= _HIDDEN * min(layers * waits[axis], room[axis] * compute)
        elif setup.schedule == "interleaved":  # It has other stages' work to do while a send is under way.
            waits["pp"] /= setup.stages_a_rank
        in_passes = compute + sum(waits.get(axis, 0) for axis in _BLOCKING)
        bubble = in_passes * (layout.pp - 1) / (setup.stages_a_rank * passes)
        return {"compute": compute + estimator.muon_flops(setup) / rate, "bubble": bubble, **waits}
