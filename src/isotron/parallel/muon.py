"""Muon across ranks: each matrix is gathered on one rank, orthogonalised there, and sent back.

The matrices go in rounds. While one round is orthogonalised, the next arrives and the last one leaves.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from isotron.optim.muon import orthogonalise_all
from isotron.parallel.groups import ProcessGroups
from isotron.parallel.placement import Placement, held_region, holders
from isotron.shards import Region, whole_region, within

# These bound a round: the elements of one rank's whole matrices, and of all the copies that it sends back.
ROUND_ELEMENTS, ROUND_COPIES = 2**24, 2**27

Matrix = tuple[str, int | None]
"""A matrix is identified by its parameter's name and, in an `ExpertLinear`, its expert's number."""
Finish = Callable[[], None]
"""This waits for a collective, and copies what has arrived into place."""


@dataclass
class _Round:
    """One round's transfers, by peer rank.

    `ours_*` are the shards that this rank holds. `owned_*` are regions of the matrices that it
    orthogonalises.
    """

    shapes: dict[Matrix, tuple[int, ...]] = field(default_factory=dict)
    ours_out: dict[int, list[Matrix]] = field(default_factory=lambda: defaultdict(list))
    ours_back: dict[int, list[Matrix]] = field(default_factory=lambda: defaultdict(list))
    owned_in: dict[int, list[tuple[Matrix, Region]]] = field(default_factory=lambda: defaultdict(list))
    owned_back: dict[int, list[tuple[Matrix, Region]]] = field(default_factory=lambda: defaultdict(list))
    is_sharded: bool = False
    """This is true if some matrix is sharded. If none is, each owner holds its matrices already."""


class SharedMuon:
    """Divides Muon's orthogonalisation among the ranks of a pipeline stage."""

    def __init__(self, groups: ProcessGroups, placements: dict[str, Placement]) -> None:
        layout = groups.layout
        self.groups, self.placements, self.ranks = groups, placements, layout.ranks_of(groups.place.pp_rank)
        self.group = groups.mesh("peers", pp=layout.pp, peers=len(self.ranks)).get_group()
        self._plans: dict[tuple[str, ...], list[_Round]] = {}

    def __call__(self, updates: dict[str, Tensor], iterations: int = 5) -> None:
        """Replace this rank's shard of each update with the same shard of the orthogonalised matrix."""
        if (names := tuple(updates)) not in self._plans:
            self._plans[names] = self._plan(names)
        rounds, like = self._plans[names], updates[names[0]]

        def ours(matrix: Matrix) -> Tensor:
            name, expert = matrix
            first = held_region(self.placements[name], self.groups.layout, self.groups.rank)[0].start
            return updates[name] if expert is None else updates[name][expert - first]

        def held(side: dict[int, list[Matrix]]) -> list[list[Tensor]]:
            return [list(map(ours, side[rank])) for rank in self.ranks]

        def owned(
            side: dict[int, list[tuple[Matrix, Region]]], wholes: dict[Matrix, Tensor]
        ) -> list[list[Tensor]]:
            return [
                [wholes[key][within(region, whole_region(wholes[key].shape))] for key, region in side[rank]]
                for rank in self.ranks
            ]

        def gather(turn: _Round) -> tuple[dict[Matrix, Tensor], Finish]:
            if not turn.is_sharded:
                return {key: ours(key) for key in turn.shapes}, lambda: None
            wholes = {key: like.new_empty(shape) for key, shape in turn.shapes.items()}
            return wholes, self._exchange(held(turn.ours_out), owned(turn.owned_in, wholes), like)

        arriving, leaving = [gather(rounds[0])], list[Finish]()
        for index, turn in enumerate(rounds):
            arriving += map(gather, rounds[index + 1 : index + 2])
            wholes, finish = arriving.pop(0)
            finish()
            orthogonalise_all(list(wholes.values()), iterations)
            if leaving:
                leaving.pop()()
            leaving.append(self._exchange(owned(turn.owned_back, wholes), held(turn.ours_back), like))
        leaving.pop()()

    def _plan(self, names: tuple[str, ...]) -> list[_Round]:
        """Assign each matrix to the least busy rank that holds a shard of it. All ranks assign alike."""
        rounds, me, layout = defaultdict[int, _Round](_Round), self.groups.rank, self.groups.layout
        work, filled = dict.fromkeys(self.ranks, 0), Counter[int]()
        total = sum(torch.Size(self.placements[name].shape).numel() for name in names)
        # With a single round, nothing would overlap.
        size = min(
            ROUND_ELEMENTS, ROUND_COPIES * layout.shard_size // layout.replicas, total // len(work) // 2 + 1
        )
        for name in sorted(names, key=lambda name: -_cost(self.placements[name].shape)):
            placement = self.placements[name]
            regions, shape = holders(placement, layout), placement.shape[-2:]
            for expert in range(placement.shape[0]) if placement.is_experts else [None]:
                pieces = {
                    region[-2:]: ranks
                    for region, ranks in regions.items()
                    if expert is None or expert in region[0]
                }
                owner = min((rank for ranks in pieces.values() for rank in ranks), key=work.__getitem__)
                turn, matrix = rounds[filled[owner] // size], (name, expert)
                work[owner] += _cost(shape)
                filled[owner] += shape[0] * shape[1]
                turn.is_sharded |= len(pieces) > 1
                for region, ranks in pieces.items():
                    sender = min(ranks, key=lambda rank: abs(rank - owner))
                    turn.ours_out[owner] += [matrix] * (sender == me)
                    turn.ours_back[owner] += [matrix] * (me in ranks)
                    if owner == me:
                        turn.shapes[matrix] = shape
                        turn.owned_in[sender].append((matrix, region))
                        for rank in ranks:
                            turn.owned_back[rank].append((matrix, region))
        return [rounds[index] for index in sorted(rounds)]

    def _exchange(self, sent: list[list[Tensor]], buffers: list[list[Tensor]], like: Tensor) -> Finish:
        """Start an all-to-all. Each list is for one rank, and our own pieces do not travel."""
        me = self.ranks.index(self.groups.rank)
        for buffer, piece in zip(buffers[me], sent[me], strict=True):
            buffer.copy_(piece)
        sent[me], buffers[me] = [], []
        sizes = [[sum(piece.numel() for piece in pieces) for pieces in side] for side in (buffers, sent)]
        coming = like.new_empty(sum(sizes[0]))
        going = torch.cat([coming[:0], *(piece.flatten() for pieces in sent for piece in pieces)])
        work = dist.all_to_all_single(coming, going, sizes[0], sizes[1], self.group, async_op=True)

        def finish() -> None:
            work.wait()
            if flat := [buffer for pieces in buffers for buffer in pieces]:
                arrived = coming.split([buffer.numel() for buffer in flat])
                torch._foreach_copy_(
                    flat, [piece.view_as(buffer) for buffer, piece in zip(flat, arrived, strict=True)]
                )

        return finish


def _cost(shape: tuple[int, ...]) -> int:
    return min(shape[-2:]) ** 2 * max(shape[-2:])
