"""The chunked head that objectives share: losses straight from hidden states, a chunk of tokens at a time.

The full logits never exist. Each chunk's gradients are taken while its logits are at hand, so nothing is
computed twice. Under tensor parallelism a rank has a slice of the vocabulary, and returns an even share.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotron import hardware
from isotron.data.tokens import IGNORED
from isotron.kernels import loss_ops, ops
from isotron.kernels.matmul import multiply
from isotron.kernels.native import activation
from isotron.model import Decoder
from isotron.model.context import TensorParallel


class Chunk(NamedTuple):
    """The logits and targets of one chunk of tokens, as a `ChunkLoss` gets them."""

    logits: Tensor
    """These are (tokens, this rank's vocabulary and its padding), and may be overwritten."""
    targets: Tensor
    """These are ids of the whole vocabulary, as (tokens,). A token without a loss has IGNORED."""
    weights: Tensor
    """Each token's loss is multiplied by this, as (tokens, 1)."""
    vocab_size: int
    """So many of the logits' columns are not padding."""
    tp: TensorParallel
    recompute_logits: Callable[[], Tensor]
    """This computes the logits anew."""
    extras: tuple[Tensor, ...] = ()
    """These are the chunk's rows of whatever else the objective has given for each token."""


ChunkLoss = Callable[[Chunk], tuple[Tensor, Tensor]]
"""This returns a vector of the loss terms' weighted sums, and their total's gradient for the logits."""


class Head(NamedTuple):
    """A model's head in its compute dtype, for logits without gradients."""

    matrix: Tensor
    cap: float

    @classmethod
    def of(cls, model: Decoder) -> "Head":
        model.write_tuned_rows()
        return cls(
            _compute_copy(model.head.detach(), model.compute_dtype), model.arch.final_logit_softcapping
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return _capped(multiply(hidden, self.matrix.T), self.cap)


def chunked_loss(
    model: Decoder,
    hidden: Tensor,
    targets: Tensor,
    scale: Tensor,
    chunk_loss: ChunkLoss,
    *extras: Tensor,
    in_loss: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the summed loss times `scale`, and its terms. The scale enters before any rounding to 16 bits.

    hidden: (batch, length, width); targets: (batch, length), as `scale` may be. Each of `extras` starts with
    those two dimensions too. Only the first `in_loss` terms add up to the loss, and the others are metrics.
    """
    weights = ((targets != IGNORED) * scale)[..., None]
    _, (hidden, targets, weights, *rest) = _supervised(targets, hidden, targets, weights, *extras)
    tuned_places, tuned_values = model.write_tuned_rows() or (None, None)
    if cap := model.arch.final_logit_softcapping:
        chunk_loss = partial(_under_soft_cap, cap, chunk_loss)
    return _ChunkedLoss.apply(
        hidden, model.head, tuned_values, tuned_places, targets, weights, rest, chunk_loss, model.tp, in_loss
    )


@torch.no_grad()
def chunked_scores(
    model: Decoder, hidden: Tensor, targets: Tensor, score: Callable[[Chunk], Tensor], *extras: Tensor
) -> Tensor:
    """Return a score of each token's logits, as (batch, length). It is 0 without a target."""
    kept, (hidden, own, *rest) = _supervised(targets, hidden, targets, *extras)
    head, size, scores = Head.of(model), len(model.head), []
    for rows in _chunks(hidden, model.tp.vocabulary or size):
        logits, weights = partial(head.logits, hidden[rows]), (own[rows] != IGNORED)[:, None].float()
        chunk = Chunk(logits(), own[rows], weights, size, model.tp, logits, tuple(x[rows] for x in rest))
        scores.append(score(chunk) * weights[:, 0])
    if kept is None:
        return torch.cat(scores).view(targets.shape)
    return scores[0].new_zeros(targets.numel()).index_copy_(0, kept, torch.cat(scores)).view(targets.shape)


def log_probs(model: Decoder, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """Return each target's log-probability at a temperature, as `chunked_scores` does."""

    def score(chunk: Chunk) -> Tensor:
        logits = chunk.logits[:, : chunk.vocab_size]
        logits = logits if temperature == 1 else logits.div_(temperature)
        local_targets, owned = own_targets(chunk.targets, chunk.vocab_size, chunk.tp)
        found = loss_ops.log_probabilities(logits, local_targets)
        if chunk.tp.size > 1:
            target_logits = logits.gather(1, local_targets).float()
            _, found = across_ranks(target_logits - found, target_logits * owned, chunk.tp)
        return found[:, 0]

    return chunked_scores(model, hidden, targets, score)


def _capped(logits: Tensor, cap: float) -> Tensor:
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _under_soft_cap(cap: float, chunk_loss: ChunkLoss, chunk: Chunk) -> tuple[Tensor, Tensor]:
    """Take the loss of cap x tanh(logits / cap), and carry its gradient back through that."""
    squashed = chunk.logits.div_(cap).tanh_()
    sums, grad = chunk_loss(chunk._replace(logits=squashed * cap, recompute_logits=lambda: squashed * cap))
    return sums, grad.addcmul_(grad, squashed.square_(), value=-1)


class _ChunkedLoss(torch.autograd.Function):
    """Computes the loss and all its gradients in the forward pass. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        tuned_values: Tensor | None,
        tuned_places: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        extras: list[Tensor],
        chunk_loss: ChunkLoss,
        tp: TensorParallel,
        in_loss: int | None,
    ) -> tuple[Tensor, Tensor]:
        matrix = _compute_copy(head, hidden.dtype)
        grad_hidden = torch.empty_like(hidden)
        grad_head = head.new_empty(matrix.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_tuned = None if tuned_values is None else torch.zeros_like(tuned_values)
        chunks = _chunks(hidden, tp.vocabulary or len(head))
        # One buffer serves every chunk. New ones would leave gaps in the heap that nothing else fills.
        buffer = hidden.new_empty(len(hidden[chunks[0]]), len(matrix))
        terms: Any = None
        for rows in chunks:
            recompute_logits = partial(multiply, hidden[rows], matrix.T)
            logits = recompute_logits(buffer[: len(hidden[rows])])
            sums, grad_logits = chunk_loss(
                Chunk(
                    logits,
                    targets[rows],
                    weights[rows],
                    len(head),
                    tp,
                    recompute_logits,
                    tuple(x[rows] for x in extras),
                )
            )
            terms = sums if terms is None else terms + sums
            multiply(grad_logits, matrix, grad_hidden[rows], dithers=True)
            if grad_head is not None:
                ops.add_matmul(grad_head, grad_logits.T, hidden[rows], is_first=not rows.start)
            if grad_tuned is not None and tuned_places is not None:
                grad_tuned += grad_logits.index_select(1, tuned_places).T @ hidden[rows]
            del grad_logits  # Otherwise it would stay allocated beside the next chunk's.
        ctx.grads = grad_hidden, grad_head if grad_head is None else grad_head[: len(head)], grad_tuned
        ctx.mark_non_differentiable(terms := terms / tp.size)
        return terms[:in_loss].sum(), terms

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # As their only owner, autograd can add to them in place.
        if not (grad.is_cpu and grad == 1):
            grads = [None if each is None else each.mul_(grad) for each in grads]
        return *grads, *[None] * 7


@torch.no_grad()
def summed_cross_entropy(
    model: Decoder,
    hidden: Tensor,
    targets: Tensor,
    plain: Callable[..., Tensor] = loss_ops.plain_cross_entropy,
) -> Tensor:
    """Return the sum of the tokens' cross-entropies, without gradients."""
    if model.tp.size > 1:
        return -log_probs(model, hidden, targets).sum() / model.tp.size
    _, (hidden, targets) = _supervised(targets, hidden, targets)
    head, size = Head.of(model), len(model.head)
    sums = [
        loss_ops.cross_entropy(head.logits(hidden[rows]), targets[rows], size, plain)
        for rows in _chunks(hidden, size)
    ]
    return torch.stack(sums).sum()


def own_targets(targets: Tensor, rows: int, tp: TensorParallel) -> tuple[Tensor, Tensor]:
    """Return each target's row in this rank's head, or any row if it is elsewhere, and whether it is here."""
    local_targets = (targets - tp.vocabulary_start)[:, None]
    return local_targets.clamp(0, rows - 1), (local_targets >= 0) & (local_targets < rows)


def across_ranks(log_sum: Tensor, target_logits: Tensor, tp: TensorParallel) -> tuple[Tensor, Tensor]:
    """Return the whole vocabulary's log-sum-exp and the target's log-probability, from each rank's slice."""
    log_sums, logits = tp.gather(torch.stack([log_sum, target_logits])).unbind(1)
    whole = log_sums.logsumexp(0)
    return whole, logits.sum(0) - whole


def reserve_buffers(model: Decoder, tokens: int) -> list[Tensor]:
    """Allocate untouched blocks for the logits and the head's gradient, to hold until just before the loss.

    Otherwise the activations would fragment the space that these two tensors last freed in a CPU's heap.
    """
    if not model.pipeline_links.last or not (head := model.head).is_cpu:
        return []
    rows = min(tokens, loss_ops.chunk_tokens(head.device, len(head), tokens))
    logits = activation((rows, len(head)), model.compute_dtype)
    return [logits, activation(head.shape, torch.float32)] if head.requires_grad else [logits]


def _compute_copy(head: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast the head to the compute dtype. Only this copy is padded, so no parameter has spare rows."""
    padding = -len(head) % hardware.backend(head.device).row_multiple
    if not padding:
        return head.to(dtype)
    padded = head.new_empty(len(head) + padding, head.shape[1], dtype=dtype)
    padded[: len(head)], padded[len(head) :] = head, 0
    return padded


def _chunks(hidden: Tensor, vocab_size: int) -> list[slice]:
    size = loss_ops.chunk_tokens(hidden.device, vocab_size, len(hidden))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _supervised(targets: Tensor, *by_token: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """Flatten the tensors' tokens, and on a CPU drop those without a loss. Also return the kept places.

    A GPU keeps them all, since counting them would stall it.
    """
    flat = [x.flatten(0, 1) for x in by_token]
    if not targets.is_cpu or (loss_mask := targets.flatten() != IGNORED).all():
        return None, flat
    loss_mask[0] = True  # So that there is a chunk.
    rows = loss_mask.nonzero()[:, 0]
    return rows, [x.index_select(0, rows) for x in flat]
