"""Loss and bits per byte on the fixed held-out sequences, for each source and over all of them."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from isotron.data import Loader, Tokenizer
from isotron.data.loader import IGNORED
from isotron.infer.batches import Tensors
from isotron.infer.generation import evaluating
from isotron.model import Decoder
from isotron.parallel.groups import ProcessGroups

_LARGEST_LOG = 709


@dataclass
class _Sums:
    nats: float = 0.0
    tokens: int = 0
    bytes: int = 0

    def figures(self, prefix: str) -> dict[str, Any]:
        loss = self.nats / self.tokens if self.tokens else None
        perplexity = None
        if loss is not None:
            perplexity = math.exp(loss) if loss < _LARGEST_LOG else math.inf
        return {
            f"{prefix}_loss": loss,
            f"{prefix}_perplexity": perplexity,
            f"{prefix}_bits_per_byte": self.nats / math.log(2) / self.bytes if self.bytes else None,
            f"{prefix}_tokens": self.tokens,
        }


def validate(
    model: Decoder,
    loader: Loader,
    tokenizer: Tokenizer | None,
    micro_batch_size: int,
    groups: ProcessGroups,
    prefix: str = "val",
) -> dict[str, Any]:
    """`prefix` is val, test or train. All tokens count the same, and bits per byte needs a tokenizer."""
    device, total, by_source = groups.device, _Sums(), {}
    replicas = groups.layout.dp
    with evaluating(model):
        for held in {"val": loader.validation, "test": loader.test, "train": loader.trained_on}[prefix]:
            sums, losses = _Sums(), []
            for batch in loader.held_out_batches(held, micro_batch_size * replicas):
                groups.pulse()
                ours = batch.part(groups.place.dp_rank, replicas, groups.layout.rows(len(batch.ids)))
                losses.append(model(*Tensors.staged(ours, device).on(device)))
                targets = batch.targets[batch.targets != IGNORED]
                sums.tokens += len(targets)
                sums.bytes += int(tokenizer.byte_counts.take(targets, mode="clip").sum()) if tokenizer else 0
            sums.nats = math.fsum(groups.all_reduce(torch.stack(losses)).tolist())
            by_source[held.name] = sums.figures(prefix)
            total = _Sums(total.nats + sums.nats, total.tokens + sums.tokens, total.bytes + sums.bytes)
    return total.figures(prefix) | {"sources": by_source}
