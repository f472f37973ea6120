"""Muon: Nesterov momentum, orthogonalised. The algorithm is `torch.optim.Muon`'s, batched by shape."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from isotron.kernels.products import multiply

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
        gram = multiply(x.mT, x) if tall else multiply(x, x.mT)
        polynomial = multiply(gram, gram, gram.clone(), alpha=c, beta=b)
        left, right = (x, polynomial) if tall else (polynomial, x)
        x = multiply(left, right, x.clone(), beta=a)
    return x


def orthogonalise_all(matrices: list[Tensor], dtype: torch.dtype) -> None:
    """In place, with the factor by which a tall matrix's step is larger."""
    for batch in _batches(matrices):
        chosen = [matrices[index] for index in batch]
        rows, columns = chosen[0].shape
        directions = orthogonalise(torch.stack(chosen), dtype).float().mul_(max(1, rows / columns) ** 0.5)
        torch._foreach_copy_(chosen, directions.unbind())


def orthogonalise_whole(updates: dict[str, Tensor], dtype: torch.dtype) -> None:
    """For a process that holds every matrix whole. Stacked experts are taken apart."""
    orthogonalise_all([m for x in updates.values() for m in (x.unbind() if x.ndim == 3 else [x])], dtype)


def muon_update(
    weights: list[Tensor],
    grads: dict[str, Tensor],
    buffers: list[Tensor],
    *,
    rate: float,
    decay: float,
    momentum: float,
    finite: Tensor,
    orthogonalised: Callable[[dict[str, Tensor]], None],
) -> None:
    """It uses the gradients up. Unless `finite` is true, they must be finite anyway, and nothing changes."""
    updates = list(grads.values())
    torch._foreach_mul_(updates, finite.float())
    torch._foreach_mul_(buffers, torch.where(finite, momentum, 1.0))
    torch._foreach_add_(buffers, updates, alpha=1 - momentum)
    torch._foreach_lerp_(updates, buffers, momentum)
    orthogonalised(grads)
    torch._foreach_mul_(updates, finite * rate)
    if decay:
        torch._foreach_mul_(weights, 1 - finite * (rate * decay))
    torch._foreach_sub_(weights, updates)


def _batches(weights: list[Tensor]) -> Iterator[list[int]]:
    by_shape = defaultdict(list)
    for index, weight in enumerate(weights):
        by_shape[weight.shape].append(index)
    for shape, indices in by_shape.items():
        size = max(1, _BATCH_ELEMENTS // shape.numel())
        yield from (indices[start : start + size] for start in range(0, len(indices), size))
