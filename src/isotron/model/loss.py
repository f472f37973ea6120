"""Cross-entropy straight from the hidden states, a chunk of tokens at a time.

The full logits never exist. Each chunk's gradients are taken while its logits are at hand, so nothing is
computed twice.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron import hardware
from isotron.kernels import rows as kernels
from isotron.kernels.matmul import multiply
from isotron.kernels.native import activation
from isotron.model.split import Split

IGNORED = -100
"""The target of a position that has no loss."""

_LOWEST_EXACT_LOG = -80  # Below it, a probability in fp32 loses digits and then becomes 0.
_ADDED_AT_ONCE = 2**18

_WHOLE = Split()

ChunkGradient = Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]
ChunkLoss = Callable[[Tensor, Tensor, int], Tensor]


class TunedRows(NamedTuple):
    """The few rows of a frozen head that are trained. The head holds their current values too."""

    places: Tensor
    values: Tensor


def chunk_tokens(device: torch.device | str, vocab_size: int, tokens: int) -> int:
    """Return the rows in one chunk of a micro-batch of so many tokens.

    Each chunk makes three passes over the head and adds to all its gradient, so an accelerator wants 4,096
    rows or more. It gets them where the micro-batch is large, and so shows that there is memory.
    """
    if hardware.backend(device).is_host:
        return 512 if vocab_size <= 2**15 else 1024
    generous = min(tokens // 4, 8192, 2**30 // vocab_size)
    return max(1024, generous, 2**28 // vocab_size) // 1024 * 1024


def held_room(head: Tensor, tokens: int, dtype: torch.dtype) -> list[Tensor]:
    """Untouched blocks for the logits and the head's gradient, to hold until just before the loss.

    Otherwise the activations would cut up the holes that the last step's left in a CPU's heap.
    """
    if not head.is_cpu:
        return []
    logits = activation((min(tokens, chunk_tokens(head.device, len(head), tokens)), len(head)), dtype)
    return [logits, activation(head.shape, torch.float32)] if head.requires_grad else [logits]


def chunk_gradient(
    logits: Tensor, targets: Tensor, weights: Tensor, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the softmax times each row's weight, with zeros for the padding."""
    log_probabilities = torch.log_softmax(_masked(logits, vocab_size), -1, dtype=torch.float32)
    chosen = log_probabilities.gather(1, targets)
    return chosen, log_probabilities.exp_().mul_(weights).to(logits.dtype)


def chunk_loss(logits: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    return F.cross_entropy(_masked(logits, vocab_size).float(), targets, reduction="sum")


def _masked(logits: Tensor, vocab_size: int) -> Tensor:
    """Give the padding no probability. A slice would leave the rows at sizes that cannot be vectorised."""
    if logits.shape[1] == vocab_size:
        return logits
    return logits.masked_fill(torch.arange(logits.shape[1], device=logits.device) >= vocab_size, -torch.inf)


def _in_place(logits: Tensor, hidden: Tensor, matrix: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """As `chunk_gradient`, on a CPU, with one exponential a logit. The logits become the weighted softmax."""
    if kernels.accepts(logits):
        return kernels.log_probabilities(logits, targets, weights)
    chosen = torch.softmax(logits, -1, out=logits).gather(1, targets).log_()
    logits.mul_(weights)
    if chosen.min() < _LOWEST_EXACT_LOG:
        chosen = torch.log_softmax(hidden @ matrix.T, -1).gather(1, targets)
    return chosen


def _add_matmul(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """To an fp32 sum, which the first matmul overwrites."""
    if left.dtype == total.dtype:
        multiply(left, right, total, beta=not is_first)
    elif hardware.capabilities(total.device).fp32_matmul_output:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not is_first), out=total)
    elif is_first:
        total.copy_(left @ right)
    else:  # A CPU converts the whole term before it adds. In slices, that copy stays in its cache.
        size = _ADDED_AT_ONCE // total.shape[1] if total.is_cpu else len(total)
        for part, term in zip(total.split(size), (left @ right).split(size), strict=True):
            part.add_(term)


def _compute_copy(head: Tensor, dtype: torch.dtype, multiple: int | None) -> Tensor:
    """The head in the compute dtype. Only this copy is padded, so no parameter or file has spare rows."""
    padding = -len(head) % (multiple or hardware.backend(head.device).row_multiple)
    if not padding:
        return head.to(dtype)
    padded = head.new_empty(len(head) + padding, head.shape[1], dtype=dtype)
    padded[: len(head)], padded[len(head) :] = head, 0
    return padded


def _chunks(hidden: Tensor, vocab_size: int) -> Iterator[slice]:
    size = chunk_tokens(hidden.device, vocab_size, len(hidden))
    return (slice(start, start + size) for start in range(0, len(hidden), size))


def _with_loss(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Prompts and padding need no logits. A GPU computes them anyway, since counting them would stall it."""
    if not hidden.is_cpu or (counted := targets != IGNORED).all():
        return hidden, targets
    counted[0] = True  # So that there is a chunk.
    rows = counted.nonzero()[:, 0]
    return hidden.index_select(0, rows), targets[rows]


def _own_targets(targets: Tensor, rows: int, split: Split) -> tuple[Tensor, Tensor]:
    """Each target's row in our part of the head, or any row if it is elsewhere; and whether it is ours."""
    places = (targets - split.vocabulary_start)[:, None]
    return places.clamp(0, rows - 1), (places >= 0) & (places < rows)


def _over_all_parts(log_sum: Tensor, target_logits: Tensor, split: Split) -> tuple[Tensor, Tensor]:
    """The whole vocabulary's log-sum-exp, and the target's log-probability. Only its owner has a logit."""
    log_sums, logits = split.gather(torch.stack([log_sum, target_logits])).unbind(1)
    whole = log_sums.logsumexp(0)
    return whole, logits.sum(0) - whole


@torch.no_grad()
def summed_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    row_multiple: int | None = None,
    split: Split = _WHOLE,
    loss: ChunkLoss = chunk_loss,
) -> Tensor:
    """hidden: (tokens, width); head: (vocabulary, width); targets: (tokens,). The sum of the losses.

    With a split, `head` is one part of the vocabulary, and the result is one even share.
    """
    hidden, targets = _with_loss(hidden, targets)
    matrix, sums = _compute_copy(head, hidden.dtype, row_multiple), []
    places, owned = _own_targets(targets, len(head), split)
    for rows in _chunks(hidden, split.vocabulary or len(head)):
        padded = multiply(hidden[rows], matrix.T)
        logits = padded[:, : len(head)]
        if split.ways == 1 and kernels.accepts(logits):
            sums.append(-kernels.log_probabilities(logits, places[rows])[owned[rows]].sum())
            continue
        if split.ways == 1:
            sums.append(loss(padded, targets[rows], len(head)))
            continue
        logits = logits.float()
        mine = logits.gather(1, places[rows]) * owned[rows]
        _, chosen = _over_all_parts(logits.logsumexp(1, keepdim=True), mine, split)
        sums.append(-(chosen[:, 0] * (targets[rows] != IGNORED)).sum() / split.ways)
    return torch.stack(sums).sum()


def scaled_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    scale: Tensor,
    gradient: ChunkGradient = chunk_gradient,
    row_multiple: int | None = None,
    z_loss: float = 0.0,
    split: Split = _WHOLE,
    tuned: TunedRows | None = None,
) -> tuple[Tensor, Tensor]:
    """`summed_loss` and the z-loss together, times `scale`, with gradients; and the z-loss's part of that.

    The scale enters before any rounding to 16 bits.
    """
    hidden, targets = _with_loss(hidden, targets)
    places, values = tuned or (None, None)
    settings = gradient, row_multiple, z_loss, split
    return _ScaledLoss.apply(hidden, head, values, places, targets, scale, *settings)


class _ScaledLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        tuned_values: Tensor | None,
        tuned_places: Tensor | None,
        targets: Tensor,
        scale: Tensor,
        gradient: ChunkGradient,
        row_multiple: int | None,
        z_loss: float,
        split: Split,
    ) -> tuple[Tensor, Tensor]:
        matrix = _compute_copy(head, hidden.dtype, row_multiple)
        weights = (targets != IGNORED)[:, None] * scale
        targets, owned = _own_targets(targets, len(head), split)
        grad_hidden = torch.empty_like(hidden)
        grad_head = head.new_empty(matrix.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_tuned = None if tuned_values is None else torch.zeros_like(tuned_values)
        loss, z_part = torch.zeros(2, device=head.device).unbind()
        in_place = hidden.is_cpu and len(matrix) == len(head)
        in_place &= hidden.dtype == torch.float32 or kernels.accepts(hidden)
        chunks = list(_chunks(hidden, split.vocabulary or len(head)))
        # One buffer serves every chunk. New ones would leave gaps in the heap that nothing else fills.
        room = hidden.new_empty(len(hidden[chunks[0]]), len(matrix))
        for rows in chunks:
            logits = multiply(hidden[rows], matrix.T, room[: len(hidden[rows])])
            target_logits = logits.gather(1, targets[rows])
            if in_place:
                chosen = _in_place(logits, hidden[rows], matrix, targets[rows], weights[rows])
                grad_logits = logits
            else:
                chosen, grad_logits = gradient(logits, targets[rows], weights[rows], len(head))
            at_targets = chosen.expm1()  # The softmax less 1, without losing its digits.
            if z_loss or split.ways > 1:
                z = own_z = target_logits - chosen  # The log-sum-exp. Its gradient is the softmax.
                if split.ways > 1:
                    z, chosen = _over_all_parts(own_z, target_logits * owned[rows], split)
                z_part += z_loss * (z.square() * weights[rows]).sum()
                grad_logits *= (own_z - z).exp() * (1 + 2 * z_loss * z)
                probability = (target_logits - z).exp()
                at_targets = torch.where(owned[rows], chosen.expm1(), probability)
                at_targets += 2 * z_loss * z * probability
            loss -= (chosen * weights[rows]).sum()
            grad_logits.scatter_(1, targets[rows], (at_targets * weights[rows]).to(hidden.dtype))
            multiply(grad_logits, matrix, grad_hidden[rows])
            if grad_head is not None:
                _add_matmul(grad_head, grad_logits.T, hidden[rows], is_first=not rows.start)
            if grad_tuned is not None and tuned_places is not None:
                grad_tuned += grad_logits.index_select(1, tuned_places).T @ hidden[rows]
            del grad_logits  # Or it would live on beside the next chunk's.
        ctx.grads = grad_hidden, grad_head if grad_head is None else grad_head[: len(head)], grad_tuned
        loss, z_part = loss / split.ways, z_part / split.ways
        ctx.mark_non_differentiable(z_part)
        return loss + z_part, z_part

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # As their only owner, autograd can add to them in place.
        if not (grad.is_cpu and grad == 1):
            grads = [None if each is None else each.mul_(grad) for each in grads]
        return *grads, *[None] * 7
