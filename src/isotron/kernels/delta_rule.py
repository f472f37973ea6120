"""The gated delta rule, in fp32. For each head and token, with a state S of (key size, value size):

    S = exp(log_decay) S;    S += strength k (v - S'k)';    out = S'q

q, k, v: (batch, length, heads, size); strength, log_decay: (batch, length, heads); state: (batch, heads, key
size, value size). The state is 0 wherever `positions`, (batch or 1, length), is 0.

Training takes 64 tokens at a time, in the form of Yang et al., "Parallelizing Linear Transformers with the
Delta Rule". It is a custom operator that keeps only its inputs, and a compiler does not unroll its loop.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from isotron.kernels.native import register

_CHUNK = 64
_LOWEST_LOG = -30.0  # A smaller decay counts as 0, since subnormal numbers are slow on a CPU.
_TOKENS_IN_CACHE = 4096


def one_token(
    q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor, positions: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    query, key, value = (x.float().transpose(1, 2) for x in (q, k, v))
    state = state * (log_decay[:, 0].exp() * (positions > 0))[..., None, None]
    state.addcmul_(key.mT, strength[:, 0, :, None, None] * (value - key @ state))
    return (query @ state).transpose(1, 2).to(v.dtype), state


def in_chunks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    strength: Tensor,
    log_decay: Tensor,
    positions: Tensor,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state. Neither state has a gradient."""
    return _DeltaRule.apply(q, k, v, strength, log_decay, positions, state)


def _chunked(x: Tensor) -> Tensor:
    """Turn (batch, length, heads, size) into fp32 (chunks, batch x heads, 64, size), padded with zeros."""
    batch, length, heads, size = x.shape
    whole, rest = divmod(length, _CHUNK)
    out = x.new_empty(whole + bool(rest), batch, heads, _CHUNK, size, dtype=torch.float32)
    by_token = out.permute(1, 0, 3, 2, 4)
    by_token[:, :whole] = x[:, : whole * _CHUNK].unflatten(1, (whole, _CHUNK))
    if rest:
        by_token[:, whole, :rest] = x[:, whole * _CHUNK :]
        by_token[:, whole, rest:].zero_()
    return out.flatten(1, 2)


def _write(out: Tensor, chunked: Tensor) -> None:
    """Undo `_chunked`."""
    whole, rest = divmod(out.shape[1], _CHUNK)
    by_token = chunked.unflatten(1, (len(out), -1)).permute(1, 0, 3, 2, 4)
    out[:, : whole * _CHUNK].unflatten(1, (whole, _CHUNK)).copy_(by_token[:, :whole])
    if rest:
        out[:, whole * _CHUNK :] = by_token[:, whole, :rest]


def _decayed(logs: Tensor, applies: Tensor) -> Tensor:
    return logs.clamp(_LOWEST_LOG, 0).exp_().mul_(applies & (logs > _LOWEST_LOG))


class _Chunks:
    """The forward pass of some heads. Its tensors are (chunks, batch x heads, 64, ...)."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        strength: Tensor,
        log_decay: Tensor,
        positions: Tensor,
        state: Tensor | None,
    ) -> None:
        self.q, self.k, errors = _chunked(q), _chunked(k), _chunked(v)
        self.strength, logs = _chunked(strength[..., None]), _chunked(log_decay[..., None])
        documents = _chunked((positions == 0)[:, :, None, None].expand(*q.shape[:3], 1)).cumsum(2)
        self.sees = sees = (documents == documents.mT).tril_()
        # Each span is summed by itself. Differences of running totals would lose digits.
        self.decay = _decayed(logs.expand_as(sees).tril(-1).cumsum(2), sees)
        """This is how much of token j's write is left at token i."""
        self.entering = _decayed(logs.cumsum(2), documents == 0)
        """This is how much of the chunk's first state is left at each token."""
        self.leaving = self.decay[:, :, -1:].mT
        self.overlaps = (self.k @ self.k.mT).mul_(sees).tril_(-1)
        identity = torch.eye(_CHUNK, device=q.device).expand_as(self.overlaps)
        # The decays are a similarity transform of the system, so they can multiply its inverse afterwards.
        self.solver = self.decay * torch.linalg.solve_triangular(
            self.overlaps * self.strength, identity, upper=False, unitriangular=True
        )
        self.scores = (self.q @ self.k.mT).mul_(self.decay)
        self.k_entering, self.k_leaving = self.k * self.entering, self.k * self.leaving
        self.states = errors.new_empty(len(errors) + 1, errors.shape[1], k.shape[3], v.shape[3])
        self.states[0].zero_() if state is None else self.states[0].copy_(state.flatten(0, 1))
        self.errors, self.writes = errors, torch.empty_like(errors)
        """These are the values less what the chunk's first state recalls, and what each token adds."""
        for i, (before, after) in enumerate(zip(self.states[:-1], self.states[1:], strict=True)):
            errors[i].baddbmm_(self.k_entering[i], before, alpha=-1)
            torch.bmm(self.solver[i], errors[i] * self.strength[i], out=self.writes[i])
            torch.mul(before, self.entering[i, :, -1:], out=after).baddbmm_(
                self.k_leaving[i].mT, self.writes[i]
            )

    def outputs(self) -> Tensor:
        return _added((self.q @ self.states[:-1]).mul_(self.entering), self.scores, self.writes)

    def gradients(self, grad: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of q, k, v, strength and log_decay."""
        q, k, states, writes = self.q, self.k, self.states[:-1], self.writes
        grad_writes, grad_errors = self.scores.mT @ grad, torch.empty_like(writes)
        q_entering, grad_solved = q * self.entering, torch.empty_like(writes)
        grad_after = torch.empty_like(states)  # Of the state that each chunk leaves.
        grad_after[-1].zero_()
        for i in reversed(range(len(states))):
            grad_writes[i].baddbmm_(self.k_leaving[i], grad_after[i])
            torch.bmm(self.solver[i].mT, grad_writes[i], out=grad_solved[i])
            torch.mul(grad_solved[i], self.strength[i], out=grad_errors[i])
            if i:
                torch.mul(grad_after[i], self.entering[i, :, -1:], out=grad_after[i - 1])
                grad_after[i - 1].baddbmm_(q_entering[i].mT, grad[i])
                grad_after[i - 1].baddbmm_(self.k_entering[i].mT, grad_errors[i], alpha=-1)
        grad_scores = grad @ writes.mT
        by_system = (grad_solved @ writes.mT).mul_(self.decay).tril_(-1).neg_()
        grad_strength = _dot(grad_solved, self.errors) + _dot(by_system, self.overlaps)
        grad_overlaps = by_system.mul_(self.strength)
        grad_q = (grad @ states.mT).mul_(self.entering)
        grad_k = (grad_errors @ states.mT).mul_(-self.entering)
        through_leaving = (writes @ grad_after.mT).mul_(self.leaving)
        # Each decay is the exponential of a difference of totals, so its gradient times itself is theirs.
        by_pair, left = (
            (grad_scores * self.scores).addcmul_(grad_overlaps, self.overlaps),
            _dot(through_leaving, k),
        )
        grad_totals = _dot(grad_q, q) + _dot(grad_k, k) - left + (by_pair.sum(3) - by_pair.sum(2))[..., None]
        carried = _dot(grad_after.flatten(2), states.flatten(2))[..., None] * self.entering[:, :, -1:]
        grad_totals[:, :, -1:] += carried + left.sum(2, keepdim=True)
        grad_scores.mul_(self.decay)
        _added(_added(grad_k.add_(through_leaving), grad_scores.mT, q), grad_overlaps + grad_overlaps.mT, k)
        grad_logs = (self.sees * grad_totals).sum(2)[..., None]
        return _added(grad_q, grad_scores, k), grad_k, grad_errors, grad_strength, grad_logs


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _added(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    total.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1))
    return total


def _pieces(q: Tensor) -> Iterator[tuple[slice, slice, slice]]:
    """Yield the rows and heads to compute together. A CPU takes only what fits in its cache."""
    batch, length, heads, _ = q.shape
    count = max(torch.get_num_threads(), _TOKENS_IN_CACHE // length) if q.is_cpu else batch * heads
    rows = max(1, count // heads)
    for row in range(0, batch, rows):
        for head in range(0, heads, count):
            yield slice(row, row + rows), slice(None), slice(head, head + count)


def _room(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(len(v), *k.shape[2:], v.shape[3], dtype=torch.float32)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    strength: Tensor,
    log_decay: Tensor,
    positions: Tensor,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    (out, last), positions = _room(q, k, v), positions.expand(q.shape[:2])
    for at in _pieces(q):
        rows, _, heads = at
        first = None if state is None else state[rows, heads]
        chunks = _Chunks(q[at], k[at], v[at], strength[at], log_decay[at], positions[rows], first)
        _write(out[at], chunks.outputs())
        last[rows, heads] = chunks.states[-1].unflatten(0, (len(out[at]), -1))
    return out, last


def _gradient_room(grad: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[:5]]


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    strength: Tensor,
    log_decay: Tensor,
    positions: Tensor,
    state: Tensor | None,
) -> list[Tensor]:
    grads, positions = _gradient_room(grad, q, k, v, strength, log_decay), positions.expand(q.shape[:2])
    for at in _pieces(q):
        rows, _, heads = at
        first = None if state is None else state[rows, heads]
        chunks = _Chunks(q[at], k[at], v[at], strength[at], log_decay[at], positions[rows], first)
        for out, chunked in zip(grads, chunks.gradients(_chunked(grad[at])), strict=True):
            _write(out[at] if out.ndim == 4 else out[at][..., None], chunked)
    return grads


register("isotron::gated_delta_rule", _forward, _room)
register("isotron::gated_delta_rule_backward", _backward, _gradient_room)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        strength: Tensor,
        log_decay: Tensor,
        positions: Tensor,
        state: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(q, k, v, strength, log_decay, positions, state)
        out, last = torch.ops.isotron.gated_delta_rule(q, k, v, strength, log_decay, positions, state)
        ctx.mark_non_differentiable(last)
        return out, last

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *torch.ops.isotron.gated_delta_rule_backward(grad, *ctx.saved_tensors), None, None
