"""Where a decoder meets the processes that hold the rest of it. Here it is whole, and nothing happens."""

from torch import Tensor


class Split:
    """Among processes that each hold a part of every matrix.

    The loss is the sum of their shares, so a gradient is the sum over all who hold that weight.
    """

    ways = 1
    vocabulary = vocabulary_start = 0
    """The size of all parts together, if there are several, and our first id."""
    by_sequence = False
    """Whether each also holds only a part of each sequence, between the blocks' branches."""

    def without_sequence(self) -> "Split":
        return self

    def enter(self, x: Tensor) -> Tensor:
        """x: (batch, length, width), on its way into a branch."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        """A branch's result, of which each has a term."""
        return x

    def own(self, x: Tensor) -> Tensor:
        """x: (batch, length). The positions that are ours between the branches."""
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Everyone's x, along a new first dimension. It has no gradient."""
        return x[None]


class Relay:
    """Among the stages of a pipeline, when nothing is trained."""

    first = last = True

    def receive(self, room: Tensor) -> Tensor:
        return room

    def send(self, x: Tensor) -> None:
        """To the next stage."""

    def from_last(self, x: Tensor) -> Tensor:
        return x
