"""What the micro-batches of one step add up beside their gradients."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Ledger:
    sums: dict[str, Tensor] = field(default_factory=dict)
    """Each part of the loss, and `loops_used`: sums over supervised tokens, times the loss's scale."""
    picks: dict[str, Tensor] = field(default_factory=dict)
    """How often each expert was picked, by layer."""

    def add(self, name: str, value: Tensor) -> None:
        self.sums[name] = self.sums.get(name, 0) + value.detach()

    def count(self, layer: str, picks: Tensor) -> None:
        self.picks[layer] = self.picks.get(layer, 0) + picks
