"""A box of a tensor, and the part of a tensor that one rank holds."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Region = tuple[range, ...]
"""A range along each dimension."""


def whole_region(shape: Any) -> Region:
    return tuple(map(range, shape))


def even_part(size: int, ways: int, index: int) -> range:
    return range(size * index // ways, size * (index + 1) // ways)


def volume(region: Region) -> int:
    return prod(map(len, region))


def within(region: Region, outer: Region) -> tuple[slice, ...]:
    """What selects `box` from a tensor that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, outer, strict=True))


@dataclass(frozen=True)
class Shard:
    tensor: "Tensor"
    region: Region
    shape: tuple[int, ...]
    """Of the whole."""

    @classmethod
    def whole(cls, tensor: "Tensor") -> "Shard":
        return cls(tensor.detach(), whole_region(tensor.shape), tuple(tensor.shape))

    def overlap(self, region: Region) -> Region:
        return tuple(
            range(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(self.region, region, strict=True)
        )

    def fill(self, source: Any, region: Region) -> int:
        """Take what is ours from `source`, which holds `box`. Returns how many elements that was."""
        common = self.overlap(region)
        if count := volume(common):
            self.tensor[within(common, self.region)].copy_(source[within(common, region)])
        return count
