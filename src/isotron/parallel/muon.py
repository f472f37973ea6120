"""Muon across ranks: each whole matrix is put together on one rank, orthogonalised there, and dealt back."""

from collections import defaultdict
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from isotron.optim.muon import orthogonalise_all
from isotron.parallel.placement import Spread, held_box, holders
from isotron.parallel.team import Team
from isotron.shards import Box, whole_box, within

_ROUND_ELEMENTS = 2**26  # Of whole matrices on one rank at a time.

Matrix = tuple[str, int | None]
"""A parameter's name, and the expert's number in a stack."""


@dataclass
class _Round:
    """By the other rank. `ours` are pieces that we hold, and `owned` boxes of matrices that we work on."""

    shapes: dict[Matrix, tuple[int, ...]] = field(default_factory=dict)
    ours_out: dict[int, list[Matrix]] = field(default_factory=lambda: defaultdict(list))
    ours_back: dict[int, list[Matrix]] = field(default_factory=lambda: defaultdict(list))
    owned_in: dict[int, list[tuple[Matrix, Box]]] = field(default_factory=lambda: defaultdict(list))
    owned_back: dict[int, list[tuple[Matrix, Box]]] = field(default_factory=lambda: defaultdict(list))


class SharedMuon:
    def __init__(self, team: Team, spreads: dict[str, Spread]) -> None:
        layout = team.layout
        self.team, self.spreads, self.ranks = team, spreads, layout.ranks_of(team.place.stage)
        self.group = team.mesh("peers", stage=layout.pp, peers=len(self.ranks)).get_group()
        self._plans: dict[tuple[str, ...], list[_Round]] = {}

    def __call__(self, updates: dict[str, Tensor], dtype: torch.dtype, iterations: int = 5) -> None:
        """Replace our part of each update with our part of its orthogonalised whole."""
        if (names := tuple(updates)) not in self._plans:
            self._plans[names] = self._plan(names)

        def ours(matrix: Matrix) -> Tensor:
            name, expert = matrix
            first = held_box(self.spreads[name], self.team.layout, self.team.rank)[0].start
            return updates[name] if expert is None else updates[name][expert - first]

        for turn in self._plans[names]:
            wholes = {key: torch.empty(shape, device=self.team.device) for key, shape in turn.shapes.items()}
            ours_out, ours_back = (
                [list(map(ours, side[rank])) for rank in self.ranks]
                for side in (turn.ours_out, turn.ours_back)
            )
            owned_in, owned_back = (
                [
                    [wholes[key][within(box, whole_box(wholes[key].shape))] for key, box in side[rank]]
                    for rank in self.ranks
                ]
                for side in (turn.owned_in, turn.owned_back)
            )
            self._exchange(ours_out, owned_in)
            orthogonalise_all(list(wholes.values()), dtype, iterations)
            self._exchange(owned_back, ours_back)

    def _plan(self, names: tuple[str, ...]) -> list[_Round]:
        """Every rank chooses alike: each matrix goes to the least busy of those that hold some of it."""
        rounds, me = defaultdict[int, _Round](_Round), self.team.rank
        work, elements = dict.fromkeys(self.ranks, 0), dict.fromkeys(self.ranks, 0)
        for name in sorted(names, key=lambda name: -_cost(self.spreads[name].shape)):
            spread = self.spreads[name]
            boxes, shape = holders(spread, self.team.layout), spread.shape[-2:]
            for expert in range(spread.shape[0]) if spread.is_stack else [None]:
                pieces = {
                    box[-2:]: ranks for box, ranks in boxes.items() if expert is None or expert in box[0]
                }
                owner = min((rank for ranks in pieces.values() for rank in ranks), key=work.__getitem__)
                turn, matrix = rounds[elements[owner] // _ROUND_ELEMENTS], (name, expert)
                work[owner] += _cost(shape)
                elements[owner] += shape[0] * shape[1]
                for box, ranks in pieces.items():
                    sender = min(ranks, key=lambda rank: abs(rank - owner))
                    turn.ours_out[owner] += [matrix] * (sender == me)
                    turn.ours_back[owner] += [matrix] * (me in ranks)
                    if owner == me:
                        turn.shapes[matrix] = shape
                        turn.owned_in[sender].append((matrix, box))
                        for rank in ranks:
                            turn.owned_back[rank].append((matrix, box))
        return [rounds[index] for index in sorted(rounds)]

    def _exchange(self, sent: list[list[Tensor]], rooms: list[list[Tensor]]) -> None:
        """Each list is for one rank."""
        sizes = [[sum(piece.numel() for piece in pieces) for pieces in side] for side in (rooms, sent)]
        coming = torch.empty(sum(sizes[0]), device=self.team.device)
        going = torch.cat([coming[:0], *(piece.flatten() for pieces in sent for piece in pieces)])
        dist.all_to_all_single(coming, going, sizes[0], sizes[1], self.group)
        flat = [room for pieces in rooms for room in pieces]
        for room, piece in zip(flat, coming.split([room.numel() for room in flat]), strict=True):
            room.copy_(piece.view_as(room))


def _cost(shape: tuple[int, ...]) -> int:
    return min(shape[-2:]) ** 2 * max(shape[-2:])
