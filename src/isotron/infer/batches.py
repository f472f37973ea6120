"""Moves a batch from the loader's arrays to the model's device."""

from typing import NamedTuple

import torch
from torch import Tensor

from isotron import hardware
from isotron.data import Batch


class Tensors(NamedTuple):
    """The arguments of `Decoder.forward`, each (rows, length)."""

    ids: Tensor
    targets: Tensor
    positions: Tensor | None

    @classmethod
    def staged(cls, batch: Batch, device: torch.device) -> "Tensors":
        """Still on the host, but pinned where the device allows, so that `on` need not wait for the copy."""
        tensors = [
            a if a is None else torch.from_numpy(a) for a in (batch.ids, batch.targets, batch.positions)
        ]
        pins = hardware.backend(device).pins_memory
        return cls._make(t.pin_memory() if t is not None and pins else t for t in tensors)

    def on(self, device: torch.device) -> "Tensors":
        queued = hardware.backend(device).is_discrete
        return Tensors._make(t if t is None else t.to(device, non_blocking=queued) for t in self)
