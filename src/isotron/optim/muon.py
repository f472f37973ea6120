"""Muon: Nesterov momentum, orthogonalised. The algorithm is `torch.optim.Muon`'s, batched by shape."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_BATCH_ELEMENTS = 2**25  # Bounds the scratch memory of one batch of matrices.


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """matrices: (count, rows, columns). Newton-Schulz iterations bring the singular values near 1."""
    a, b, c = _COEFFICIENTS
    tall = matrices.shape[-2] > matrices.shape[-1]
    norms = torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)
    x = (matrices / norms.clamp(min=1e-7)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def muon_update(
    weights: list[Tensor],
    grads: list[Tensor],
    buffers: list[Tensor],
    *,
    rate: Tensor,
    decay: float,
    blend: Tensor,
    momentum: float,
    dtype: torch.dtype,
) -> None:
    """`blend` is 1 - momentum. It and `rate` are tensors, so that a step is skipped by making them 0."""
    weights, grads, buffers = map(_matrices, (weights, grads, buffers))
    for batch in _batches(weights):
        updates = torch.stack([grads[index] for index in batch])
        averages = torch.stack([buffers[index] for index in batch]).lerp_(updates, blend)
        torch._foreach_copy_([buffers[index] for index in batch], averages.unbind())
        rows, columns = updates.shape[1:]
        directions = orthogonalise(updates.lerp_(averages, momentum), dtype).float()
        directions *= rate * max(1, rows / columns) ** 0.5
        chosen = [weights[index] for index in batch]
        if decay:
            torch._foreach_mul_(chosen, 1 - rate * decay)
        torch._foreach_sub_(chosen, directions.unbind())


def _matrices(tensors: list[Tensor]) -> list[Tensor]:
    """Stacked experts are taken apart."""
    return [matrix for tensor in tensors for matrix in (tensor.unbind() if tensor.ndim == 3 else [tensor])]


def _batches(weights: list[Tensor]) -> Iterator[list[int]]:
    by_shape = defaultdict(list)
    for index, weight in enumerate(weights):
        by_shape[weight.shape].append(index)
    for shape, indices in by_shape.items():
        size = max(1, _BATCH_ELEMENTS // shape.numel())
        yield from (indices[start : start + size] for start in range(0, len(indices), size))
