"""Distillation: the student learns a teacher's distribution of each next token, a chunk at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from isotron import plugins
from isotron.config import SizedConfig
from isotron.data import Batch
from isotron.data.groups import Group, Text
from isotron.data.tokens import IGNORED
from isotron.kernels import loss_ops
from isotron.model import Decoder
from isotron.model.context import ContextParallel
from isotron.model.transforms import apply_transforms
from isotron.objectives.base import DeviceBatch, Means, Objective, StepStats
from isotron.objectives.head import Chunk, Head, chunked_loss, chunked_scores, summed_cross_entropy
from isotron.seeds import derive_seed


@plugins.register("objective", "distill")
class Distillation(Objective):
    """A divergence from the teacher, mixed with cross-entropy on the data's tokens."""

    metrics = ("loss", "kl")
    validation_metrics = ("kl",)

    def __init__(self, config: SizedConfig) -> None:
        super().__init__(config.model)
        self.config, self.settings = config, config.objective
        self.values_per_token = 1 if self.settings.on_policy else 0
        self.teacher: Decoder | None = None
        """Every rank that computes the loss holds the whole teacher."""
        self.shared_ids = 0
        """Both models' logits are cut to so many ids, since their vocabularies may be padded differently."""
        self._divergence: loss_ops.Divergence = loss_ops.plain_divergence

    def completed(self, batch: Batch, step: int) -> tuple[Batch, dict[str, Any]]:
        if not batch.groups:
            return batch, {}
        seeds = [derive_seed(self.config.run.seed, "completion", step, n) for n in range(len(batch.groups))]
        batch, lengths = self._with_samples(batch.groups, seeds)
        return batch, {"completion_length": float(np.mean(lengths))} if lengths else {}

    def loss(
        self, model: Decoder, hidden: Tensor, batch: DeviceBatch, scale: Tensor, stats: StepStats
    ) -> Tensor:
        # Cross-entropy has this share of each token's loss. Sampled tokens get only the divergence.
        shares = hidden.new_full(batch.targets.shape, self.settings.cross_entropy, dtype=torch.float32)
        shares = shares if batch.values is None else shares * batch.values[..., 0]
        teacher_hidden, head = self._run_teacher(batch, model.cp)
        chunk_loss = partial(self._chunk_loss, head)
        loss, (_, kl) = chunked_loss(
            model, hidden, batch.targets, scale, chunk_loss, teacher_hidden, shares, in_loss=1
        )
        stats.add("loss", loss)
        stats.add("kl", kl)
        return loss

    def validation_sums(self, model: Decoder, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        divergence = self._divergence_by_token(model, hidden, batch).sum() / model.tp.size
        return torch.stack([summed_cross_entropy(model, hidden, batch.targets), divergence])

    def held_out(self, groups: Sequence[Group]) -> Means:
        seeds = [derive_seed(self.config.run.seed, "held-out completion", group.number) for group in groups]
        batch, lengths = self._with_samples(groups, seeds)
        divergence = float(self.policy.by_token(batch, self._divergence_by_token).sum(dtype=np.float64))
        mean = divergence, int((batch.targets != IGNORED).sum())
        return {"loss": mean, "kl": mean, "completion_length": (sum(lengths), len(lengths))}

    def compile(self, compiler: Callable[..., Any] | None, validation_shape: tuple[int, ...] | None) -> None:
        self._divergence = (
            compiler(loss_ops.plain_divergence, fullgraph=True) if compiler else loss_ops.plain_divergence
        )
        if self.teacher:
            shape = self.policy.micro_batch_size, self.policy.config.row_length // self.policy.model.cp.size
            apply_transforms(self.teacher, "none", compiler, True, shape if compiler else None)

    def _with_samples(self, groups: Sequence[Group], seeds: list[int]) -> tuple[Batch, list[int]]:
        """Sample answers for the share `on_policy` of the prompts, and for any that has none.

        Return the batch and the samples' lengths. A token's value is 0 if it was sampled, and otherwise 1.
        """
        texts = [group.texts[1] for group in groups]
        own = [
            index
            for index, text in enumerate(texts)
            if not (text and text.loss_mask.any())
            or derive_seed(seeds[index]) < 2**63 * self.settings.on_policy
        ]
        prompts = [groups[index].prompt for index in own]
        samples = self.policy.sample(prompts, [[seeds[index]] for index in own], self.settings.temperature)
        for index, prompt, (sample,) in zip(own, prompts, samples, strict=True):
            texts[index] = Text.of(prompt, sample)
        rows = self.policy.packing.pack([[text] for text in texts if text])
        lengths = [len(sample) for (sample,) in samples]
        return Batch.packed(rows, ~np.isin(rows.texts, own)[..., None]), lengths

    def _run_teacher(self, batch: DeviceBatch, cp: ContextParallel) -> tuple[Tensor, Head]:
        """Return the teacher's hidden states for this rank's tokens, and its head."""
        teacher = self.teacher
        assert teacher
        arch = teacher.arch
        can_split = not (arch.num_attention_heads % cp.size or arch.linear_attention or arch.plugin_parts)
        teacher.cp = cp
        with torch.no_grad():
            hidden = teacher(batch.inputs, batch.positions, split=can_split).hidden
        return hidden if can_split else cp.own(hidden), Head.of(teacher)

    def _divergence_by_token(self, model: Decoder, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        teacher_hidden, head = self._run_teacher(batch, model.cp)
        return chunked_scores(
            model, hidden, batch.targets, lambda chunk: self._divergence_of(head, chunk)[0], teacher_hidden
        )

    def _divergence_of(self, head: Head, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's divergence and cross-entropy, and the gradient of all the logits."""
        logits = chunk.tp.whole_vocabulary(chunk.logits[:, : chunk.vocab_size])
        teacher_hidden, *shares = chunk.extras
        settings, weights = self.settings, chunk.weights
        mixed = shares[0][:, None] * weights if shares and settings.cross_entropy else None
        return loss_ops.divergence(
            logits,
            head.logits(teacher_hidden)[:, : self.shared_ids],
            chunk.targets.clamp(min=0)[:, None],
            weights if mixed is None else weights - mixed,
            mixed,
            settings.beta,
            settings.temperature,
            self._divergence,
        )

    def _chunk_loss(self, head: Head, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """Each tensor-parallel rank takes the loss of all the logits, and keeps its slice's gradient."""
        divergence, cross_entropy, grad = self._divergence_of(head, chunk)
        weights, size = chunk.weights[:, 0], chunk.vocab_size
        losses = divergence.lerp(cross_entropy, chunk.extras[1])
        ours = grad[:, chunk.tp.vocabulary_start :][:, :size]
        padding = chunk.logits.shape[1] - size
        sums = torch.stack([(losses * weights).sum(), (divergence * weights).sum()])
        return sums, F.pad(ours, (0, padding)) if padding else ours
