"""Next-token prediction: cross-entropy with its gradient written out, or any loss that a plugin gives."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron import plugins
from isotron.config import Architecture, SizedConfig
from isotron.errors import InputError
from isotron.kernels import loss_ops
from isotron.model import Decoder
from isotron.objectives.base import DeviceBatch, Objective, StepStats
from isotron.objectives.head import Chunk, across_ranks, chunked_loss, log_probs, own_targets

_TRIAL_TOKENS = 3


@plugins.register("objective", "lm")
class NextToken(Objective):
    """Cross-entropy, plus `model.z_loss` times the square of each token's log-sum-exp."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        self.metrics = ("loss", "z_loss") if arch.z_loss else type(self).metrics
        self._softmax: loss_ops.SoftmaxGradient = loss_ops.plain_softmax_gradient

    def loss(
        self, model: Decoder, hidden: Tensor, batch: DeviceBatch, scale: Tensor, stats: StepStats
    ) -> Tensor:
        loss, (_, z_loss) = chunked_loss(model, hidden, batch.targets, scale, self._chunk_loss)
        stats.add("loss", loss - z_loss)
        stats.add("z_loss", z_loss)
        return loss

    def _chunk_loss(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """Return a chunk's loss terms, and their gradient: the softmax, less 1 at the target."""
        logits, weights, tp, z_weight = chunk.logits, chunk.weights, chunk.tp, self.arch.z_loss
        targets, owned = own_targets(chunk.targets, chunk.vocab_size, tp)
        target_logits = logits.gather(1, targets)
        target_log_probs, grad = loss_ops.softmax_gradient(
            logits, targets, weights, chunk.vocab_size, chunk.recompute_logits, self._softmax
        )
        at_targets = target_log_probs.expm1()  # This is p - 1, without cancellation where p is near 1.
        z_loss = target_log_probs.new_zeros(())
        if z_weight or tp.size > 1:
            z = own_z = target_logits - target_log_probs  # The log-sum-exp. Its gradient is the softmax.
            if tp.size > 1:
                z, target_log_probs = across_ranks(own_z, target_logits * owned, tp)
            z_loss = z_weight * (z.square() * weights).sum()
            grad *= (own_z - z).exp() * (1 + 2 * z_weight * z)
            probability = (target_logits - z).exp()
            at_targets = (
                torch.where(owned, target_log_probs.expm1(), probability) + 2 * z_weight * z * probability
            )
        grad.scatter_(1, targets, (at_targets * weights).to(grad.dtype))
        return torch.stack([-(target_log_probs * weights).sum(), z_loss]), grad

    def compile(self, compiler: Callable[..., Any] | None, validation_shape: tuple[int, ...] | None) -> None:
        super().compile(compiler, validation_shape)
        plain = loss_ops.plain_softmax_gradient
        self._softmax = compiler(plain, fullgraph=True) if compiler else plain


class ByLogProbs(NextToken):
    """The base of objectives whose gradient is that of the targets' log-probabilities, each with a weight."""

    temperature = 1.0

    def __init__(self, config: SizedConfig) -> None:
        super().__init__(replace(config.model, z_loss=0.0))
        self.config, self.settings, self.shares_prompts = config, config.objective, config.shares_prompts

    def blank(self, rows: int, length: int, device: torch.device, has_bounds: bool) -> DeviceBatch:
        return super().blank(rows, length, device, True)  # Packed rows always have positions.

    def token_log_probs(self, model: Decoder, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        return log_probs(model, hidden, batch.targets, self.temperature)

    def weighted(self, model: Decoder, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the sum of the targets' negative log-probabilities times `weights`, (batch, length)."""
        return chunked_loss(model, hidden, targets, weights, self._tempered)[0]

    def _tempered(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        if (temperature := self.temperature) == 1:
            return self._chunk_loss(chunk)
        return self._chunk_loss(
            chunk._replace(
                logits=chunk.logits.div_(temperature),
                weights=chunk.weights / temperature,
                recompute_logits=lambda: chunk.recompute_logits() / temperature,
            )
        )


class TokenLoss(Objective):
    """A plugin's function of (logits, targets) that gives each token's loss. Autograd takes its gradient.

    It may return a dictionary of such losses. Their sum is minimised, and each is logged under its name.
    """

    def __init__(self, arch: Architecture, name: str, function: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__(arch)
        self.name, self.function = name, function
        # A trial names the metrics on every pipeline stage, and finds a wrong shape before any work.
        with torch.enable_grad():
            logits = torch.zeros(_TRIAL_TOKENS, arch.vocab_size, requires_grad=True)
            terms = self._terms(logits, torch.zeros(_TRIAL_TOKENS, dtype=torch.int64))
        self.metrics = tuple(terms)
        if "loss" not in terms or not any(term.requires_grad for term in terms.values()):
            raise InputError(f'The objective {name} must return a term named "loss", and have a gradient.')
        for key in terms.keys() - {"loss"}:
            if not str(key).endswith("_loss") or key in ("balance_loss", "ponder_loss"):
                raise InputError(
                    f"The objective {name} returns a term named {key!r}. Each term is added to the loss, "
                    "and its name must end in _loss and be neither balance_loss nor ponder_loss."
                )

    def loss(
        self, model: Decoder, hidden: Tensor, batch: DeviceBatch, scale: Tensor, stats: StepStats
    ) -> Tensor:
        loss, terms = chunked_loss(model, hidden, batch.targets, scale, self._chunk_loss)
        for name, term in zip(self.metrics, terms, strict=True):
            stats.add(name, term)
        return loss

    def _chunk_loss(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """Each tensor-parallel rank takes the loss of all the logits, and keeps its slice's gradient."""
        tp, size, weights = chunk.tp, chunk.vocab_size, chunk.weights[:, 0]
        logits = tp.whole_vocabulary(chunk.logits[:, :size].float()).detach().requires_grad_()
        with torch.enable_grad():
            terms = self._terms(logits, chunk.targets.clamp(min=0))
            sums = torch.stack([(terms[name].float() * weights).sum() for name in self.metrics])
            (grad,) = torch.autograd.grad(sums.sum(), logits)
        ours = grad[:, tp.vocabulary_start :][:, :size].to(chunk.logits.dtype)
        return sums.detach(), F.pad(ours, (0, chunk.logits.shape[1] - size))

    def _terms(self, logits: Tensor, targets: Tensor) -> Mapping[str, Tensor]:
        result = self.function(logits, targets)
        terms = result if isinstance(result, Mapping) else {"loss": result}
        for key, term in terms.items():
            if not isinstance(term, Tensor) or term.shape != targets.shape:
                found = f"has the shape {tuple(term.shape)}" if isinstance(term, Tensor) else "is no tensor"
                raise InputError(
                    f"The objective {self.name} must give one loss for each token, but for {len(targets)} "
                    f'tokens its {key} {found}. Use reduction="none": isotron takes the global mean.'
                )
        return terms
