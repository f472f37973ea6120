"""What the training step asks of every objective, and the auxiliary losses that the model's layers add."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotron import hardware
from isotron.config import Architecture
from isotron.data import Batch
from isotron.data.loader import IGNORED
from isotron.kernels import ops
from isotron.model import Decoder
from isotron.model.block import Extras
from isotron.objectives.head import reserve_buffers, summed_cross_entropy


class DeviceBatch(NamedTuple):
    """Some rows of a batch as tensors, each of (rows, length)."""

    inputs: Tensor
    """These are token ids. On a pipeline's later stage, the residual stream takes their place."""
    targets: Tensor
    positions: Tensor | None

    @classmethod
    def pinned(cls, batch: Batch, device: torch.device) -> "DeviceBatch":
        """Keep the rows on the host, in pinned memory where the device allows, so that `on` need not wait."""
        arrays = batch.ids, batch.targets, batch.positions
        tensors = [array if array is None else torch.from_numpy(array) for array in arrays]
        pins = hardware.backend(device).pins_memory
        return cls._make(t.pin_memory() if t is not None and pins else t for t in tensors)

    def on(self, device: torch.device) -> "DeviceBatch":
        queued = hardware.backend(device).is_discrete
        return DeviceBatch._make(t if t is None else t.to(device, non_blocking=queued) for t in self)

    def rows(self, chosen: slice) -> "DeviceBatch":
        return DeviceBatch._make(t if t is None else t[chosen] for t in self)


class StepStats:
    """The metrics and expert counts that a step's micro-batches sum. Every rank has the same entries."""

    def __init__(self, arch: Architecture, metrics: tuple[str, ...], device: torch.device | str) -> None:
        auxiliary = {
            "balance_loss": arch.router_aux_loss_coef,
            "ponder_loss": arch.ponder_cost,
            "loops_used": arch.halting,
        }
        names = [*metrics, *(name for name in auxiliary if auxiliary[name])]
        layers = [str(layer) for layer in range(arch.num_hidden_layers) if arch.has_experts(layer)]
        self.totals = [
            torch.zeros(len(names), device=device),
            torch.zeros(len(layers), arch.num_experts, dtype=torch.int64, device=device),
        ]
        """The two dictionaries are views of these, so that two all-reduces cover everything."""
        self.sums: dict[str, Tensor] = dict(zip(names, self.totals[0], strict=True))
        """Each metric is summed over the supervised tokens, and multiplied by the loss's scale."""
        self.tokens_per_expert: dict[str, Tensor] = dict(zip(layers, self.totals[1], strict=True))

    def add(self, name: str, value: Tensor) -> None:
        if name in self.sums:
            self.sums[name] += value.detach()


class Objective:
    """The base of all objectives. A subclass implements `loss`, and names its `metrics`."""

    metrics: tuple[str, ...] = ("loss",)

    def __init__(self, arch: Architecture) -> None:
        self.arch = arch
        self._cross_entropy: dict[tuple[int, ...], Callable[..., Tensor]] = {}

    def normaliser(self, batch: Batch) -> int:
        """Return what the global batch's summed loss is divided by, which is its supervised tokens."""
        return int((batch.targets != IGNORED).sum())

    def loss(
        self, model: Decoder, hidden: Tensor, batch: DeviceBatch, scale: Tensor, stats: StepStats
    ) -> Tensor:
        """Return a micro-batch's summed loss times `scale`, and add its metrics to `stats`."""
        raise NotImplementedError

    def forward(
        self, model: Decoder, batch: DeviceBatch, scale: Tensor, loops: int | None, stats: StepStats
    ) -> Tensor:
        """Run the model on a micro-batch, and return the tensor from which the backward pass starts.

        That is the loss with its auxiliary terms. On an earlier pipeline stage, it is the residual stream.
        """
        buffers = reserve_buffers(model, batch.targets.numel())
        hidden, extras = model(batch.inputs, batch.positions, loops=loops)
        del buffers
        auxiliary = _auxiliary_loss(model, extras, batch.targets != IGNORED, scale, stats)
        if not model.pipeline_links.last:
            return hidden if auxiliary is None else _WithLoss.apply(hidden, auxiliary)
        loss = self.loss(model, hidden, batch, scale, stats)
        return loss if auxiliary is None else loss + auxiliary

    @torch.no_grad()
    def validation_loss(self, model: Decoder, batch: DeviceBatch) -> Tensor:
        """Return this rank's share of the batch's summed next-token cross-entropy."""
        hidden = model(batch.inputs, batch.positions).hidden
        if not model.pipeline_links.last:
            return hidden.new_zeros((), dtype=torch.float32)
        plain = self._cross_entropy.get(batch.targets.shape, ops.plain_cross_entropy)
        return summed_cross_entropy(model, hidden, batch.targets, plain)

    def compile(self, compiler: Callable[..., Any] | None, validation_shape: tuple[int, ...] | None) -> None:
        """Compile the passes over the logits, or undo that. Validation is compiled for one shape alone."""
        self._cross_entropy = {}
        if compiler and validation_shape:  # Compiling it avoids an fp32 copy of the logits.
            self._cross_entropy[validation_shape] = compiler(ops.plain_cross_entropy, fullgraph=True)


def _auxiliary_loss(
    model: Decoder, extras: dict[str, Extras], loss_mask: Tensor, scale: Tensor, stats: StepStats
) -> Tensor | None:
    """Sum the MoE layers' balance losses and the ponder cost, and record what the layers have reported."""
    arch, tp, terms = model.arch, model.tp, []
    weights = loss_mask * scale

    def total(by_token: Tensor) -> Tensor:
        local_weights = weights / tp.size if by_token.shape == weights.shape else tp.own(weights)
        return (by_token * local_weights).sum()

    for layer, reported in extras.items():
        if (counts := reported.get("tokens_per_expert")) is not None:  # A row with no target is padding.
            stats.tokens_per_expert[layer] += (counts * loss_mask.any(1, keepdim=True)).sum(0)
        if "loops_used" in reported:
            stats.add("loops_used", total(reported["loops_used"]))
        for name, coefficient in (("balance", arch.router_aux_loss_coef), ("ponder", arch.ponder_cost)):
            if coefficient and name in reported:
                terms.append(coefficient * total(reported[name]))
                stats.add(f"{name}_loss", terms[-1])
    return torch.stack(terms).sum() if terms else None


class _WithLoss(torch.autograd.Function):
    """Passes the residual stream on, and in the backward pass also backpropagates this stage's own loss."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())
