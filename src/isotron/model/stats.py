"""What the micro-batches of one step add up beside their gradients."""

import torch
from torch import Tensor

from isotron.config import Architecture


class StepStats:
    """It has the same entries in every process, whichever layers that holds."""

    def __init__(self, arch: Architecture, device: torch.device | str = "cpu") -> None:
        present = {
            "loss": True,
            "z_loss": arch.z_loss,
            "balance_loss": arch.router_aux_loss_coef,
            "ponder_loss": arch.ponder_cost,
            "loops_used": arch.halting,
        }
        names = [name for name in present if present[name]]
        layers = [str(layer) for layer in range(arch.num_hidden_layers) if arch.has_experts(layer)]
        self.totals = [
            torch.zeros(len(names), device=device),
            torch.zeros(len(layers), arch.num_experts, dtype=torch.int64, device=device),
        ]
        self.sums: dict[str, Tensor] = dict(zip(names, self.totals[0], strict=True))
        """Sums over supervised tokens, times the loss's scale."""
        self.tokens_per_expert: dict[str, Tensor] = dict(zip(layers, self.totals[1], strict=True))
        """By layer, how many tokens were routed to each expert."""

    def add(self, name: str, value: Tensor) -> None:
        if name in self.sums:
            self.sums[name] += value.detach()
