"""Loss and bits per byte on the fixed validation sequences, for each source and over all of them."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from isotron.data import Loader, Tokenizer
from isotron.data.loader import IGNORED
from isotron.infer.batches import Tensors
from isotron.infer.generation import evaluating
from isotron.model import Decoder
from isotron.parallel.team import Team


@dataclass
class _Sums:
    nats: float = 0.0
    tokens: int = 0
    bytes: int = 0

    def figures(self) -> dict[str, Any]:
        return {
            "val_loss": self.nats / self.tokens if self.tokens else None,
            "val_bits_per_byte": self.nats / math.log(2) / self.bytes if self.bytes else None,
            "val_tokens": self.tokens,
        }


def validate(
    model: Decoder, loader: Loader, tokenizer: Tokenizer | None, micro_batch_size: int, team: Team
) -> dict[str, Any]:
    """Every token counts the same. Bits per byte is None without a tokenizer."""
    device, total, by_source = team.device, _Sums(), {}
    replicas = team.layout.dp
    with evaluating(model):
        for held in loader.validation:
            sums, losses = _Sums(), []
            for batch in loader.held_out_batches(held, micro_batch_size * replicas):
                ours = batch.part(team.place.replica, replicas, team.layout.rows(len(batch.ids)))
                losses.append(model(*Tensors.staged(ours, device).on(device)))
                targets = batch.targets[batch.targets != IGNORED]
                sums.tokens += len(targets)
                sums.bytes += int(tokenizer.byte_counts.take(targets, mode="clip").sum()) if tokenizer else 0
            sums.nats = math.fsum(team.sum(torch.stack(losses)).tolist())
            by_source[held.name] = sums.figures()
            total = _Sums(total.nats + sums.nats, total.tokens + sums.tokens, total.bytes + sums.bytes)
    return total.figures() | {"sources": by_source}
