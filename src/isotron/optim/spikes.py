"""Detects spikes and a diverged loss. It uses only tensor operations, so no step waits for a GPU."""

import torch
from torch import Tensor

from isotron.config.schema import GuardConfig

KEYS = (
    "guard_steps",
    "guard_calm_loss",
    "guard_loss",
    "guard_loss_variance",
    "guard_norm",
    "guard_norm_variance",
)
_STEPS_BEFORE_JUDGING = 20
_LEAST_DEVIATION = 0.02  # Of the loss, and of the gradient norm's logarithm.


class SpikeDetector:
    """Compares each step's loss and log gradient norm with their moving means and variances."""

    def __init__(self, config: GuardConfig, device: torch.device) -> None:
        self.config, self._all = config, torch.zeros(len(KEYS), device=device)
        self.state = dict(zip(KEYS, self._all, strict=True))
        """A checkpoint stores these views of the statistics."""

    def reset(self) -> None:
        """Reset the statistics, for example when the data changes."""
        self._all.zero_()

    def __call__(self, loss: Tensor, norm: Tensor) -> tuple[Tensor, Tensor]:
        """Update the statistics. Return whether to skip this step as a spike, and whether it diverged."""
        config, (steps, calm, *_) = self.config, self._all
        means, variances = self._all[2::2], self._all[3::2]
        values = torch.stack([loss, norm.clamp(min=1e-12).log()])
        finite, share = values.isfinite().all(), (1 / (steps + 1)).clamp(min=1 / config.window)
        limits = means + config.spike_sigmas * variances.sqrt().clamp(min=_LEAST_DEVIATION)
        limits = torch.where(steps >= _STEPS_BEFORE_JUDGING, limits, torch.inf)
        diverged = finite & (steps > 0) & (loss > calm + (config.divergence_loss or torch.inf))
        # A spike counts as if it were at the limit, which therefore rises to meet a lasting change.
        gaps = torch.where(finite, values.minimum(limits) - means, 0)
        variances.copy_(torch.where(finite, (1 - share) * (variances + share * gaps.square()), variances))
        means.add_(share * gaps)
        calm.add_(torch.where(finite & ~diverged, share * (loss - calm), 0))
        steps.add_(finite)
        return finite & (values > limits).any() & config.skip_spikes, diverged
