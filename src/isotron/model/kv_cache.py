"""What attention keeps of the tokens so far, for generation."""

from collections import defaultdict

import torch
from torch import Tensor

from isotron import hardware


class Slot:
    """One layer's, or one loop's, in room for `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.rooms: list[Tensor] = []

    def extend(self, *new: Tensor) -> list[Tensor]:
        """Each is (batch, heads, new positions, size). Returns them for all positions so far.

        On a device that compiles each shape, it returns the whole room, and the mask hides the unused part.
        """
        static = hardware.backend(new[0].device).static_shapes
        if not self.rooms:
            shapes = [(*x.shape[:2], self.capacity, x.shape[3]) for x in new]
            self.rooms = list(map(new[0].new_zeros if static else new[0].new_empty, shapes))
        start, self.length = self.length, self.length + new[0].shape[2]
        if static:
            columns = torch.arange(start, self.length, device=new[0].device)
            return [room.index_copy_(2, columns, x) for room, x in zip(self.rooms, new, strict=True)]
        for room, x in zip(self.rooms, new, strict=True):
            room.narrow(2, start, x.shape[2]).copy_(x)
        return [room.narrow(2, 0, self.length) for room in self.rooms]


class Cache:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.loops: int | None = None
        """The count that filled it, which every later pass must have too."""
        self.slots: dict[tuple[str, int], Slot] = defaultdict(lambda: Slot(capacity))
        """By layer and loop."""

    def keep_rows(self, rows: list[int]) -> None:
        for slot in self.slots.values():
            slot.rooms = [room[rows] for room in slot.rooms]
