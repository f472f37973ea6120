"""GRPO: sample a group of completions for each prompt, and learn from how each compares with the others.

There is one update for each sampling, so the probability ratio is 1 and needs no clipping.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from isotron import plugins
from isotron.config import SizedConfig
from isotron.data import Batch
from isotron.data.groups import Group, Text
from isotron.data.tokens import IGNORED
from isotron.model import Decoder
from isotron.objectives.base import DeviceBatch, Means, StepStats, divided
from isotron.objectives.head import log_probs
from isotron.objectives.lm import ByLogProbs
from isotron.objectives.rewards import Rewards, completion_text
from isotron.seeds import derive_seed

_LEAST_DEVIATION = 1e-4
Completions = list[list[list[int]]]
"""These are each prompt's completions, as ids with any stop token."""


@plugins.register("objective", "grpo")
class GRPO(ByLogProbs):
    """The policy gradient with a group's mean reward as its baseline, and an optional KL penalty."""

    values_per_token = 3

    def __init__(self, config: SizedConfig) -> None:
        super().__init__(config)
        self.temperature, self.rewards = self.settings.temperature, Rewards(config)
        self.metrics = ("loss", "kl") if self.settings.beta else ("loss",)

    def completed(self, batch: Batch, step: int) -> tuple[Batch, dict[str, Any]]:
        """Sample and score. A token's values are its advantage, weight and reference log-probability."""
        settings, policy, groups = self.settings, self.policy, batch.groups
        seeds = [
            [
                derive_seed(self.config.run.seed, "completion", step, index, n)
                for n in range(settings.group_size)
            ]
            for index in range(len(groups))
        ]
        completions = policy.sample([group.prompt for group in groups], seeds, settings.temperature)
        scores, totals = self._scores(groups, completions, step)
        lengths, truncated = self._lengths_and_truncation(completions)
        advantages = self._advantages(totals)
        unmasked_lengths = lengths * ~(truncated & settings.mask_truncated)
        weights = {
            "dapo": 1 / max(1, unmasked_lengths.sum()),
            "dr_grpo": 1 / (lengths.size * settings.max_new_tokens),
            "grpo": 1 / (lengths.size * lengths),
        }[settings.loss] * (unmasked_lengths > 0)
        # Without a penalty, a completion with no advantage has no gradient, and is not computed.
        is_trained = (unmasked_lengths > 0) & ((advantages != 0) | bool(settings.beta))
        texts = (
            [Text.of(group.prompt, own[n]) for n in np.flatnonzero(chosen)]
            for group, own, chosen in zip(groups, completions, is_trained, strict=True)
        )
        rows = policy.packing.pack([bundle for own in texts if own for bundle in policy.packing.split(own)])
        # The step divides by the tokens that it trains on. The row of zeros is for tokens outside answers.
        by_text = np.stack([advantages, weights * lengths[is_trained].sum(), 0 * weights], -1)[is_trained]
        values = np.pad(by_text, ((0, 1), (0, 0)))[rows.texts]
        if settings.beta:
            with policy.as_reference():
                values[..., 2] = policy.by_token(Batch.packed(rows), self.token_log_probs)
        figures = self.held_out_figures(divided(self._means(scores, totals, completions)))
        del figures["loss"]
        scored = totals[~np.isnan(totals)]
        return Batch.packed(rows, values), figures | {
            "reward_std": float(scored.std(ddof=1)) if len(scored) > 1 else 0.0,
            "no_signal_share": float((advantages == 0).all(1).mean()),
            "completions": self._examples(groups, completions, totals, advantages),
        }

    def loss(
        self, model: Decoder, hidden: Tensor, batch: DeviceBatch, scale: Tensor, stats: StepStats
    ) -> Tensor:
        assert batch.values is not None
        advantages, weights, reference = batch.values.unbind(2)
        weights, losses = weights * scale * (batch.targets != IGNORED), -advantages
        if beta := self.settings.beta:  # Schulman's estimate of the KL divergence is e^d - d - 1.
            gap = reference - log_probs(model, hidden, batch.targets, self.temperature)
            penalty = gap.expm1() - gap
            # With the probability ratio as its factor, its gradient is the divergence's own, -d.
            losses, advantages = losses + beta * penalty, advantages + beta * gap
            stats.add("kl", (penalty * scale).sum() / model.tp.size)
        stats.add("loss", (losses * weights).sum() / model.tp.size)
        return self.weighted(model, hidden, batch.targets, advantages * weights)

    def held_out(self, groups: Sequence[Group]) -> Means:
        """Score one completion of each prompt, at `eval.temperature`."""
        seeds = [[derive_seed(self.config.run.seed, "held-out completion", group.number)] for group in groups]
        completions = self.policy.sample(
            [group.prompt for group in groups], seeds, self.config.eval.temperature
        )
        return self._means(*self._scores(groups, completions, 0), completions)

    def held_out_figures(self, means: dict[str, float | None]) -> dict[str, Any]:
        """The loss is the negative reward, so that the lowest is the best, as under any other objective."""
        # `_means` puts a slash before each reward's name, to keep it apart from the other metrics.
        own = {name: mean for name, mean in means.items() if not name.startswith("/")}
        by_reward = {name[1:]: mean for name, mean in means.items() if name.startswith("/")}
        return {"loss": None if own["reward"] is None else 0 - own["reward"], **own, "rewards": by_reward}

    def _scores(
        self, groups: Sequence[Group], completions: Completions, step: int
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return (prompts, completions, rewards) and their weighted sums. NaN is where rewards abstain."""
        score = partial(self.rewards.of_a_group, self.policy.tokenizer, step)
        scores = np.array(
            self.policy.mapped([partial(score, *one) for one in zip(groups, completions, strict=True)])
        )
        totals = np.nansum(scores * [reward.weight for reward in self.settings.rewards], 2)
        return scores, np.where(np.isnan(scores).all(2), np.nan, totals)

    def _advantages(self, totals: NDArray[Any]) -> NDArray[Any]:
        """Centre each group's rewards, and scale them. A group of equal rewards gets exactly 0."""
        rewards = np.ma.masked_invalid(totals)
        centred = (rewards - rewards.mean(1, keepdims=True)) * (rewards.max(1) > rewards.min(1))[:, None]
        if (over := self.settings.scale_rewards) != "none":
            centred /= rewards.std(1 if over == "group" else None, ddof=1, keepdims=True) + _LEAST_DEVIATION
        return centred.filled(0)

    def _lengths_and_truncation(
        self, completions: Completions
    ) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return each completion's length, and whether it was cut off."""
        last = [[ids[-1] for ids in own] for own in completions]
        lengths = np.array([list(map(len, own)) for own in completions])
        return lengths, ~np.isin(last, self.policy.tokenizer.stop_ids)

    def _means(self, scores: NDArray[Any], totals: NDArray[Any], completions: Completions) -> Means:
        lengths, truncated = self._lengths_and_truncation(completions)
        named = {"reward": totals, "completion_length": lengths, "truncated_share": truncated}
        named |= {f"/{label}": scores[..., index] for index, label in enumerate(self.rewards.labels)}
        return {name: (float(np.nansum(x)), int((~np.isnan(x)).sum())) for name, x in named.items()}

    def _examples(
        self,
        groups: Sequence[Group],
        completions: Completions,
        totals: NDArray[Any],
        advantages: NDArray[Any],
    ) -> list[dict[str, Any]]:
        """Return the best and the worst completion of the first group with a signal, or else just one."""
        index, tokenizer = int(advantages.any(1).argmax()), self.policy.tokenizer
        asked = groups[index].origin.record(groups[index].number)[1]["prompt"]
        return [
            {
                "prompt": asked[-1]["content"] if isinstance(asked, list) else str(asked),
                "text": completion_text(tokenizer, completions[index][n]),
                "reward": None if np.isnan(totals[index, n]) else float(totals[index, n]),
            }
            for n in dict.fromkeys([advantages[index].argmax(), advantages[index].argmin()])
        ]
