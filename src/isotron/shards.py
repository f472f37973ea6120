"""Rectangular regions of a tensor, and the shard of a tensor that one rank holds."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

Region = tuple[range, ...]
"""A rectangular part of a tensor, as one range of indices for each dimension."""


def whole_region(shape: Any) -> Region:
    return tuple(map(range, shape))


def even_part(size: int, ways: int, index: int) -> range:
    """Return part number `index` of `range(size)`, when that is split into `ways` nearly equal parts."""
    return range(size * index // ways, size * (index + 1) // ways)


def volume(region: Region) -> int:
    return prod(map(len, region))


def within(region: Region, outer: Region) -> tuple[slice, ...]:
    """Return the slices that select `region` from a tensor that holds the region `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(region, outer, strict=True))


@dataclass(frozen=True)
class Shard:
    """A part of a full tensor: its values, and the region of the full tensor that they cover."""

    tensor: "Tensor"
    region: Region
    shape: tuple[int, ...]
    """The shape of the full tensor."""

    @classmethod
    def whole(cls, tensor: "Tensor") -> "Shard":
        return cls(tensor.detach(), whole_region(tensor.shape), tuple(tensor.shape))

    def overlap(self, region: Region) -> Region:
        return tuple(
            range(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(self.region, region, strict=True)
        )

    def fill(self, source: Any, region: Region) -> int:
        """Copy in what overlaps from `source`, which holds `region`. Return the number of elements copied."""
        common = self.overlap(region)
        if count := volume(common):
            self.tensor[within(common, self.region)].copy_(source[within(common, region)])
        return count
