"""A box of a tensor, and the part of a tensor that one rank holds."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Box = tuple[range, ...]
"""A range along each dimension."""


def whole_box(shape: Any) -> Box:
    return tuple(map(range, shape))


def even_part(size: int, ways: int, index: int) -> range:
    return range(size * index // ways, size * (index + 1) // ways)


def volume(box: Box) -> int:
    return prod(map(len, box))


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """What selects `box` from a tensor that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


@dataclass(frozen=True)
class Shard:
    tensor: "Tensor"
    box: Box
    shape: tuple[int, ...]
    """Of the whole."""

    @classmethod
    def whole(cls, tensor: "Tensor") -> "Shard":
        return cls(tensor.detach(), whole_box(tensor.shape), tuple(tensor.shape))

    def overlap(self, box: Box) -> Box:
        return tuple(
            range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self.box, box, strict=True)
        )

    def fill(self, source: Any, box: Box) -> int:
        """Take what is ours from `source`, which holds `box`. Returns how many elements that was."""
        common = self.overlap(box)
        if count := volume(common):
            self.tensor[within(common, self.box)].copy_(source[within(common, box)])
        return count
