"""Direct preference optimisation, and its relatives that differ only in the loss of a pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from isotron import plugins
from isotron.config import SizedConfig
from isotron.data import Batch
from isotron.data.groups import Group, Groups, Rows
from isotron.data.tokens import IGNORED
from isotron.model import Decoder
from isotron.objectives.base import DeviceBatch, Means, StepStats
from isotron.objectives.head import log_probs
from isotron.objectives.lm import ByLogProbs

_OF_A_PAIR = ("loss", "reward_accuracy", "reward_margin")
_OF_A_SIDE = ("reward_chosen", "reward_rejected", "log_prob_chosen", "log_prob_rejected")


@plugins.register("objective", "dpo")
class DPO(ByLogProbs):
    """The mean loss of a step's pairs. A labelled answer is a pair that lacks one side."""

    metrics = (*_OF_A_PAIR, *_OF_A_SIDE)
    values_per_token = 7

    def __init__(self, config: SizedConfig) -> None:
        super().__init__(config)
        self.cross_entropy = self.settings.cross_entropy + (self.settings.loss == "orpo")

    def reference_of(self, source: Groups) -> Tensor:
        """Return the starting model's log-probabilities, as (records, 2), with NaN for unscored ones."""
        if source.key not in self.scores:
            self.scores[source.key] = torch.full((source.total, 2), torch.nan)
        return self.scores[source.key]

    def scored(self, groups: Sequence[Group]) -> Tensor:
        """Return the log-probabilities that the model now gives to the pairs' answers, as (pairs, 2)."""
        rows, places = self._packed(groups)
        by_token = self.policy.by_token(Batch.packed(rows), self.token_log_probs)
        learned = rows.texts >= 0
        sums = np.bincount(places[rows.texts[learned]], by_token[learned], 2 * len(groups))
        return torch.from_numpy(sums).float().view(-1, 2)

    def completed(self, batch: Batch, step: int) -> tuple[Batch, dict[str, Any]]:
        """Pack the pairs into rows, with these values for the token in column i.

        0: its answer's slot, which is twice its pair's index in the row, plus 1 for the rejected answer.
        1, 2: the reference's log-probabilities of the two answers of the row's pair i.
        3 to 6: the factors for a mean over pairs, chosen tokens, chosen answers and rejected answers.
        """
        rows, places = self._packed(batch.groups)
        reference, lengths = self._reference(batch.groups).numpy(), _lengths(batch.groups).numpy()
        slots = np.zeros(len(batch.groups), np.int64)
        values = np.zeros((*rows.ids.shape, self.values_per_token))
        for row, own in enumerate(rows.bundles):
            slots[own], values[row, : len(own), 1:3] = range(len(own)), reference[own]
        values[..., 0] = (2 * slots[places // 2] + places % 2)[rows.texts]
        # The step divides by its supervised tokens. These factors turn that into the other means.
        counts = len(lengths), lengths[:, 0].sum(), *(lengths > 0).sum(0)
        values[..., 3:] = lengths.sum() / np.maximum(1, counts)
        return Batch.packed(rows, values), {"pairs": len(lengths)}

    def loss(
        self, model: Decoder, hidden: Tensor, batch: DeviceBatch, scale: Tensor, stats: StepStats
    ) -> Tensor:
        """Score the answers, and then backpropagate each token's log-probability by its answer's weight."""
        assert batch.values is not None
        cp, ranks = model.cp, model.tp.size * model.cp.size  # Each of them finds the whole rows' loss.
        values, targets = cp.joined(batch.values), cp.joined(batch.targets)
        slots, reference = values[..., 0].long(), values[..., 1:3]
        per_pair, per_chosen_token, *per_side = (values[:, :1, 3:] * scale).unbind(2)

        def by_answer(by_token: Tensor) -> Tensor:
            totals = by_token.new_zeros(len(slots), 2 * slots.shape[1]).scatter_add_(1, slots, by_token)
            return totals.view(reference.shape)

        by_token = cp.joined(log_probs(model, hidden, batch.targets))
        # Multiples of 1/16 add up exactly in fp32, so only the small remainders are rounded.
        coarse = (16 * by_token).round() / 16
        sums = (by_answer(coarse) + by_answer(by_token - coarse)).requires_grad_()
        terms = self._terms(sums, reference, by_answer((targets != IGNORED).float()))
        loss = (terms["loss"] * per_pair - self.cross_entropy * sums[..., 0] * per_chosen_token).sum()
        (weights,) = torch.autograd.grad(-loss, sums)
        stats.add("loss", loss / ranks)
        for name in self.metrics[1:]:
            share = per_pair if name in _OF_A_PAIR else per_side[name.endswith("rejected")]
            stats.add(name, (terms[name] * share).sum() / ranks)
        return self.weighted(model, hidden, batch.targets, cp.own(weights.flatten(1).gather(1, slots)))

    def held_out(self, groups: Sequence[Group]) -> Means:
        sums, lengths = self.scored(groups), _lengths(groups)
        terms, sides = self._terms(sums, self._reference(groups), lengths), (lengths > 0).sum(0).tolist()
        counts = {
            name: len(groups) if name in _OF_A_PAIR else sides[name.endswith("rejected")] for name in terms
        }
        means = {name: (float(terms[name].double().sum()), counts[name]) for name in terms}
        return means | {"cross_entropy": (-float(sums[:, 0].double().sum()), int(lengths[:, 0].sum()))}

    def held_out_figures(self, means: dict[str, float | None]) -> dict[str, float | None]:
        return means | {"loss": (means["loss"] or 0) + self.cross_entropy * (means["cross_entropy"] or 0)}

    def _terms(self, sums: Tensor, reference: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """Return each pair's loss and metrics. Arguments are (..., 2). A missing answer has length 0."""
        kind, beta, present = self.settings.loss, self.settings.beta, lengths > 0
        lengths = lengths.clamp(min=1)
        ratios = sums - reference if self.settings.has_reference else sums / lengths
        rewards = beta * ratios * present
        margin = rewards[..., 0] - rewards[..., 1]
        by_length = ratios[..., 0] / lengths[..., 0] - ratios[..., 1] / lengths[..., 1]
        if kind == "apo_zero":
            chosen, rejected = rewards.unbind(-1)
            loss = (-chosen).sigmoid() * present[..., 0] + rejected.sigmoid() * present[..., 1]
        elif kind == "ipo":
            loss = (by_length - 1 / (2 * beta)).square()
        elif kind == "orpo":
            log_odds = ratios - (-ratios.clamp(max=-1e-7).expm1()).log()
            loss = -beta * F.logsigmoid(log_odds[..., 0] - log_odds[..., 1])
        else:
            wanted = self.settings.margin if kind == "simpo" else 0
            loss = -F.logsigmoid(beta * by_length if kind == "sigmoid_norm" else margin - wanted)
        of_sides = *rewards.unbind(-1), *sums.unbind(-1)
        return dict(
            zip(self.metrics, (loss * present.any(-1), (margin > 0).float(), margin, *of_sides), strict=True)
        )

    def _packed(self, groups: Sequence[Group]) -> tuple[Rows, NDArray[np.int64]]:
        """Return the rows, and each answer's index: twice its pair's, plus 1 if it is the rejected one."""
        places = np.flatnonzero([text is not None for group in groups for text in group.texts])
        return self.policy.packing.pack([group.example_texts for group in groups]), places

    def _reference(self, groups: Sequence[Group]) -> Tensor:
        if not self.settings.has_reference:
            return torch.zeros(len(groups), 2)
        reference = torch.stack([self.reference_of(group.origin)[group.number] for group in groups])
        assert not reference.isnan().any(), "the reference has not scored these pairs"
        return reference


def _lengths(groups: Sequence[Group]) -> Tensor:
    return torch.tensor(
        [[int(text.loss_mask.sum()) if text else 0 for text in group.texts] for group in groups]
    )
