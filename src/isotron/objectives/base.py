"""What the training step asks of every objective, and the auxiliary losses that the model's layers add."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from isotron import hardware
from isotron.config import Architecture
from isotron.data import Batch
from isotron.data.groups import Group
from isotron.data.tokens import IGNORED
from isotron.kernels import loss_ops
from isotron.model import Decoder
from isotron.model.block import Extras
from isotron.model.context import ContextParallel
from isotron.objectives.head import log_probs, reserve_buffers, summed_cross_entropy

if TYPE_CHECKING:
    from isotron.infer.policy import Policy

Means = dict[str, tuple[float, int]]
"""These are metrics that are still to be averaged, each as a sum and a count."""


def divided(means: Means) -> dict[str, float | None]:
    """Return each metric's mean, or None if its count is 0."""
    return {name: total / count if count else None for name, (total, count) in means.items()}


class DeviceBatch(NamedTuple):
    """Some rows of a batch as tensors, each of (rows, length)."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None
    values: Tensor | None = None
    """These are the objective's own numbers for each token, as (rows, length, count)."""
    stream: Tensor | None = None
    """A pipeline's later stage reads this residual stream, and not the token ids."""

    @classmethod
    def pinned(cls, batch: Batch, device: torch.device) -> "DeviceBatch":
        """Keep the rows on the host, in pinned memory where the device allows, so that `on` need not wait."""
        arrays = batch.ids, batch.targets, batch.positions, batch.values, None
        tensors = [array if array is None else torch.from_numpy(array) for array in arrays]
        pins = hardware.backend(device).pins_memory
        return cls._make(t.pin_memory() if t is not None and pins else t for t in tensors)

    def on(self, device: torch.device) -> "DeviceBatch":
        queued = hardware.backend(device).is_discrete
        return DeviceBatch._make(t if t is None else t.to(device, non_blocking=queued) for t in self)

    def own(self, cp: ContextParallel) -> "DeviceBatch":
        """Cut the targets and values to a context-parallel rank's slice. The model reads whole inputs."""
        values = None if self.values is None else cp.own(self.values)
        return self._replace(targets=cp.own(self.targets), values=values)

    def rows(self, chosen: slice, multiple: int = 0) -> "DeviceBatch":
        """Return some rows. With a `multiple`, their trailing padding is cut to a multiple of that."""
        if not multiple:
            return DeviceBatch._make(t if t is None else t[chosen] for t in self)
        used = ((self.targets[chosen] != IGNORED) * torch.arange(self.targets.shape[1])).max()
        end = (int(used) // multiple + 1) * multiple
        return DeviceBatch._make(t if t is None else t[chosen, :end].contiguous() for t in self)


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
    validation_metrics: tuple[str, ...] = ()
    """`validation_loss` gives the sums of these after the cross-entropy's."""
    shares_prompts = False
    """This is true if a row may hold several answers after one copy of their prompt."""
    values_per_token = 0
    """This is the last dimension of `DeviceBatch.values`, or 0 if `completed` gives none."""
    policy: "Policy"
    """This runs the model between steps. It is set once the model exists."""

    def __init__(self, arch: Architecture) -> None:
        self.arch = arch
        self.scores: dict[str, Tensor] = {}
        """These are a reference's scores of the data, by source, which a checkpoint holds."""
        self._cross_entropy: dict[tuple[int, ...], Callable[..., Tensor]] = {}

    def completed(self, batch: Batch, step: int) -> tuple[Batch, dict[str, Any]]:
        """Return what a step trains on, given the loader's batch, and the metrics that are known by then."""
        return batch, {}

    def held_out(self, groups: Sequence[Group]) -> Means:
        """Measure some held-out pairs or prompts, if the objective reads such."""
        raise NotImplementedError

    def held_out_figures(self, means: dict[str, float | None]) -> dict[str, Any]:
        """Return the validation metrics, from the means of what `held_out` has measured."""
        return means

    def blank(self, rows: int, length: int, device: torch.device, has_bounds: bool) -> DeviceBatch:
        """Return a batch of zeros with the fields of a step's, to compile with."""
        ids = torch.zeros(rows, length, dtype=torch.int64, device=device)
        values = torch.zeros(rows, length, count, device=device) if (count := self.values_per_token) else None
        return DeviceBatch(ids, ids.clone(), ids.clone() if has_bounds else None, values)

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
        loss_mask, batch = batch.targets != IGNORED, batch.own(model.cp)
        buffers = reserve_buffers(model, batch.targets.numel())
        inputs = batch.inputs if batch.stream is None else batch.stream
        hidden, extras = model(
            inputs, batch.positions, loops=loops, shares_prompts=self.shares_prompts, split=True
        )
        del buffers
        auxiliary = _auxiliary_loss(model, extras, loss_mask, scale, stats)
        if not model.pipeline_links.last:
            return hidden if auxiliary is None else _WithLoss.apply(hidden, auxiliary)
        loss = self.loss(model, hidden, batch, scale, stats)
        return loss if auxiliary is None else loss + auxiliary

    @torch.no_grad()
    def validation_loss(
        self, model: Decoder, batch: DeviceBatch, by_position: Tensor | None = None
    ) -> Tensor:
        """Return this rank's share of the batch's summed cross-entropy, and of any `validation_metrics`.

        It also adds each token's cross-entropy to its position's entry of `by_position`.
        """
        hidden, batch = model(batch.inputs, batch.positions, split=True).hidden, batch.own(model.cp)
        if not model.pipeline_links.last:
            shape = (1 + len(self.validation_metrics),) if self.validation_metrics else ()
            return hidden.new_zeros(shape, dtype=torch.float32)
        if by_position is not None:
            columns = torch.arange(batch.inputs.shape[1], device=hidden.device).expand_as(batch.inputs)
            places = model.cp.own(columns if batch.positions is None else batch.positions)
            losses = -log_probs(model, hidden, batch.targets) / model.tp.size
            by_position.index_add_(0, places.flatten(), losses.flatten())
        return self.validation_sums(model, hidden, batch)

    def validation_sums(self, model: Decoder, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        plain = self._cross_entropy.get(batch.targets.shape, loss_ops.plain_cross_entropy)
        return summed_cross_entropy(model, hidden, batch.targets, plain)

    def compile(self, compiler: Callable[..., Any] | None, validation_shape: tuple[int, ...] | None) -> None:
        """Compile the passes over the logits, or undo that. Validation is compiled for one shape alone."""
        self._cross_entropy = {}
        if compiler and validation_shape:  # Compiling it avoids an fp32 copy of the logits.
            self._cross_entropy[validation_shape] = compiler(loss_ops.plain_cross_entropy, fullgraph=True)


def _auxiliary_loss(
    model: Decoder, extras: dict[str, Extras], loss_mask: Tensor, scale: Tensor, stats: StepStats
) -> Tensor | None:
    """Sum the MoE layers' balance losses and the ponder cost, and record what the layers have reported."""
    arch, tp, terms = model.arch, model.tp, []
    weights = model.cp.own(loss_mask) * scale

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
