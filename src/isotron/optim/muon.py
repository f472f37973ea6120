"""Muon: Nesterov momentum, orthogonalised. With five iterations it is `torch.optim.Muon`, in batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from isotron.kernels.products import multiply

# By the number of iterations: each one's (a, b, c) in ax + bx^3 + cx^5. In the shorter two, each is the
# polynomial nearest to 1 on the range that the one before leaves, plus 2% for rounding (the Polar
# Express method). They start from singular values of 0.02 and 0.006, and end within 0.12 of 1.
_POLYNOMIALS = {
    3: ((7.5738, -20.8914, 14.7576), (3.1843, -2.3021, 0.4596), (2.2175, -1.5522, 0.3838)),
    4: (
        (8.0997, -22.8839, 16.2799),
        (3.7948, -2.7256, 0.5043),
        (3.0316, -2.1919, 0.4481),
        (2.1131, -1.4596, 0.3752),
    ),
    5: ((3.4445, -4.7750, 2.0315),) * 5,
}
_BATCH_ELEMENTS = 2**25  # Bounds the scratch memory of one batch of matrices.


def orthogonalise(matrices: Tensor, dtype: torch.dtype, iterations: int = 5) -> Tensor:
    """matrices: (count, rows, columns). Newton-Schulz iterations bring the singular values near 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    norms = torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)
    x = (matrices / norms.clamp(min=1e-7)).to(dtype)
    for index, (a, b, c) in enumerate(_POLYNOMIALS[iterations]):
        gram = multiply(x.mT, x) if tall else multiply(x, x.mT)
        if index or iterations == 5:
            polynomial = multiply(gram, gram, gram.clone(), alpha=c, beta=b)
        else:
            # The singular values' 8-norm bounds the largest far more closely than their 2-norm, which
            # saves about one iteration. It is the fourth root of this square's norm.
            square = multiply(gram, gram).float()
            bound = torch.linalg.vector_norm(square, dim=(-2, -1), keepdim=True).clamp(min=1e-12) ** 0.25
            polynomial = square.mul_(c / bound**4).addcmul_(gram, b / bound**2).to(dtype)
            x = x.div_(bound)
        left, right = (x, polynomial) if tall else (polynomial, x)
        x = multiply(left, right, x.clone(), beta=a)
    return x


def orthogonalise_all(matrices: list[Tensor], dtype: torch.dtype, iterations: int = 5) -> None:
    """In place, with the factor by which a tall matrix's step is larger."""
    for batch in _batches(matrices):
        chosen = [matrices[index] for index in batch]
        rows, columns = chosen[0].shape
        directions = (
            orthogonalise(torch.stack(chosen), dtype, iterations).float().mul_(max(1, rows / columns) ** 0.5)
        )
        torch._foreach_copy_(chosen, directions.unbind())


def orthogonalise_whole(updates: dict[str, Tensor], dtype: torch.dtype, iterations: int = 5) -> None:
    """For a process that holds every matrix whole. Stacked experts are taken apart."""
    matrices = [matrix for x in updates.values() for matrix in (x.unbind() if x.ndim == 3 else [x])]
    orthogonalise_all(matrices, dtype, iterations)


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
