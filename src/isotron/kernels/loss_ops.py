"""Picks the kernel for each loss over a chunk of logits, as `ops` does for the model's operations."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron import hardware
from isotron.kernels import rows
from isotron.kernels.ops import hopper_kernels, on_hopper

SoftmaxGradient = Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]
Divergence = Callable[..., tuple[Tensor, Tensor, Tensor]]
_LOGITS_IN_CACHE = 2**19
_LOWEST_EXACT_LOG = -80  # Below it, a probability in fp32 loses digits and then becomes 0.


def chunk_tokens(device: torch.device | str, vocab_size: int, tokens: int) -> int:
    """Return how many of a micro-batch's tokens get their logits at once.

    Each chunk makes three passes over the head and adds to its whole gradient, so an accelerator wants 4,096
    rows or more. It gets them if the micro-batch is large, which shows that there is memory to spare.
    """
    if hardware.backend(device).is_host:
        return 512 if vocab_size <= 2**15 else 1024
    generous = min(tokens // 4, 8192, 2**30 // vocab_size)
    return max(1024, generous, 2**28 // vocab_size) // 1024 * 1024


def plain_softmax_gradient(
    logits: Tensor, targets: Tensor, weights: Tensor, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """Compute `softmax_gradient` with plain torch operators, which can be compiled."""
    log_probabilities = torch.log_softmax(_masked(logits, vocab_size), -1, dtype=torch.float32)
    target_log_probs = log_probabilities.gather(1, targets)
    return target_log_probs, log_probabilities.exp_().mul_(weights).to(logits.dtype)


def softmax_gradient(
    logits: Tensor,
    targets: Tensor,
    weights: Tensor,
    vocab_size: int,
    recompute_logits: Callable[[], Tensor],
    plain: SoftmaxGradient = plain_softmax_gradient,
) -> tuple[Tensor, Tensor]:
    """Return each target's log-probability, and the softmax times each row's weight.

    logits: (tokens, padded vocabulary); targets, weights: (tokens, 1). The logits may be overwritten, and
    `recompute_logits` computes them anew. `plain` may be a compiled `plain_softmax_gradient`.
    """
    if on_hopper(logits):
        return hopper_kernels().softmax_in_place(logits, targets, weights, vocab_size), logits
    if logits.is_cpu and logits.shape[1] == vocab_size:
        if rows.accepts(logits):
            return rows.log_probabilities(logits, targets, weights), logits
        if logits.dtype == torch.float32:
            target_log_probs = torch.softmax(logits, -1, out=logits).gather(1, targets).log_()
            if target_log_probs.min() < _LOWEST_EXACT_LOG:
                target_log_probs = torch.log_softmax(recompute_logits(), -1).gather(1, targets)
            return target_log_probs, logits.mul_(weights)
    return plain(logits, targets, weights, vocab_size)


def plain_cross_entropy(logits: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    return F.cross_entropy(_masked(logits, vocab_size).float(), targets, reduction="sum")


def cross_entropy(
    logits: Tensor, targets: Tensor, vocab_size: int, plain: Callable[..., Tensor] = plain_cross_entropy
) -> Tensor:
    """Sum the loss of the tokens whose target is not negative, without gradients."""
    if rows.accepts(logits):
        target_log_probs = rows.log_probabilities(logits[:, :vocab_size], targets[:, None])
        return -target_log_probs[targets[:, None] >= 0].sum()
    return plain(logits, targets, vocab_size)


def log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's log-probability in fp32. The targets and the result are (tokens, 1)."""
    if rows.accepts(logits):
        return rows.log_probabilities(logits, targets)
    return torch.log_softmax(logits, -1, dtype=torch.float32).gather(1, targets)


def plain_divergence(
    logits: Tensor,
    teachers: Tensor,
    targets: Tensor,
    weights: Tensor,
    mixed: Tensor | None,
    beta: float,
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `divergence` with plain torch operators, which can be compiled."""

    def softened(x: Tensor) -> Tensor:
        return torch.log_softmax(x if temperature == 1 else x.float() / temperature, -1, dtype=torch.float32)

    cut = logits.shape[1] - teachers.shape[1]
    log_q, log_p = softened(logits[:, : teachers.shape[1]]), softened(teachers)
    q = log_q.exp()
    if beta == 0:
        p = log_p.exp()
        losses, grad = (p * (log_p - log_q)).sum(1), q - p
    else:
        log_m = log_p if beta == 1 else torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
        terms = q * (log_q - log_m)
        losses = terms.sum(1)
        grad = terms - q * losses[:, None]
        if beta < 1:
            losses = beta * (log_p.exp() * (log_p - log_m)).sum(1) + (1 - beta) * losses
            weights = weights * (1 - beta)
    grad = grad * (weights / temperature)
    grad = F.pad(grad, (0, cut)) if cut else grad
    if mixed is None:
        return losses, torch.zeros_like(losses), grad.to(logits.dtype)
    if cut or temperature != 1:
        log_q = torch.log_softmax(logits, -1, dtype=torch.float32)
        q = log_q.exp()
    grad = grad.addcmul(q, mixed).scatter_add(1, targets, -mixed)
    return losses, -log_q.gather(1, targets)[:, 0], grad.to(logits.dtype)


def divergence(
    logits: Tensor,
    teachers: Tensor,
    targets: Tensor,
    weights: Tensor,
    mixed: Tensor | None,
    beta: float,
    temperature: float,
    plain: Divergence = plain_divergence,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's divergence from a teacher and cross-entropy, and their weighted sum's gradient.

    beta goes from KL(teacher, student) at 0, through the Jensen-Shannon divergence, to the reverse
    at 1. logits: (tokens, vocabulary), which may be overwritten; teachers: the logits of its first ids. The
    targets, the divergence's `weights` and the cross-entropy's, `mixed`, are (tokens, 1).
    """
    if not logits.is_cpu or plain is not plain_divergence:
        return plain(logits, teachers, targets, weights, mixed, beta, temperature)
    size, losses = (
        max(1, _LOGITS_IN_CACHE // logits.shape[1]),
        logits.new_empty(2, len(logits), dtype=torch.float32),
    )
    for part in (slice(start, start + size) for start in range(0, len(logits), size)):
        given = (x if x is None else x[part] for x in (logits, teachers, targets, weights, mixed))
        losses[0, part], losses[1, part], logits[part] = plain(*given, beta, temperature)
    return losses[0], losses[1], logits


def _masked(logits: Tensor, vocab_size: int) -> Tensor:
    """Set the logits of the vocabulary's padding to -inf. Slicing would leave rows that do not vectorise."""
    if logits.shape[1] == vocab_size:
        return logits
    return logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= vocab_size, -torch.inf)
