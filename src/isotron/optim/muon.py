"""Muon: Nesterov momentum, orthogonalised. With five iterations it is `torch.optim.Muon`, in batches."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from isotron import plugins
from isotron.kernels import matmul, ops
from isotron.kernels import muon as native_muon
from isotron.kernels.matmul import multiply
from isotron.optim.optimizer import AdamW, Group, Update, descend, local, local_grad
from isotron.roles import BLOCK_MATRICES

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
BATCH_ELEMENTS = 2**25  # Bounds the scratch memory of one batch of matrices.
_HALVED_FROM = 512  # A smaller Gram matrix is quicker to compute whole.


def muon_dtype(precision: str) -> torch.dtype:
    """Return the dtype in which updates are exchanged and orthogonalised. fp16 has too little range."""
    return torch.bfloat16 if precision in ("bf16", "fp8") else torch.float32


@plugins.register("optimizer", "muon")
class Muon(AdamW):
    """Muon for the blocks' matrices, with AdamW for the other parameters."""

    _compiled: tuple[Callable[..., Tensor], Callable[..., None]] | None = None

    def _group_of(self, name: str) -> Group:
        if self.params.roles[name] in BLOCK_MATRICES:  # Its steps have muP's scaling already.
            return Group("muon", self.settings.muon_weight_decay, self.settings.muon_lr)
        return super()._group_of(name)._replace(rule="adamw")

    def _new_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        if group.rule == "adamw":
            return super()._new_state(group, weight)
        return {"momentum": torch.zeros_like(weight)}

    def _update(self, group: Group, update: Update) -> None:
        if group.rule == "adamw":
            super()._update(group, update)
            return
        if update.applies.is_cpu and not update.applies:
            return
        collectives, iterations = self.params.collectives, self.settings.muon_iterations
        orthogonalise = collectives.orthogonalise if collectives else orthogonalise_whole
        lr, buffers = update.applies * update.lr, self._state_of(update.names, "momentum")
        kept = 1 - lr * update.weight_decay
        if native_muon.accepts([*update.weights, *update.grads, *buffers]):
            native_muon.nesterov(update.grads, buffers, float(update.divisor), self.settings.muon_momentum)
            orthogonalise(directions := dict(zip(update.names, update.grads, strict=True)), iterations)
            native_muon.descend(
                update.weights, [x.contiguous() for x in directions.values()], float(kept), float(lr)
            )
            return
        applies = None if update.applies.is_cpu else update.applies
        directions = {
            name: self._nesterov(name, update.grads.pop(0), update.divisor, applies) for name in update.names
        }
        orthogonalise(directions, iterations)
        step = self._compiled[1] if self._compiled else descend
        for weight, direction in zip(update.weights, directions.values(), strict=True):
            step(weight.detach(), direction, kept, lr)

    def _nesterov(self, name: str, grad: Tensor, divisor: Tensor, applies: Tensor | None) -> Tensor:
        buffer, dtype = self.state[f"{name}.momentum"], muon_dtype(self.params.precision)
        function = self._compiled[0] if self._compiled else nesterov
        return function(grad.detach(), buffer, divisor, applies, self.settings.muon_momentum, dtype)

    def learning_rates(self, lr_factor: float) -> dict[str, float | None]:
        return super().learning_rates(lr_factor) | {"muon_lr": self.settings.muon_lr * lr_factor}

    @torch.no_grad()
    def compile(self, compiler: Callable[..., Any] | None) -> None:
        """Compile the elementwise passes now, by a step on the gradients at hand that changes nothing."""
        self._compiled = None
        if not compiler:
            return
        self._compiled = compiler(nesterov, fullgraph=True), compiler(descend, fullgraph=True)
        one, never = torch.ones_like(self.loss_scale), torch.zeros_like(self.loss_scale, dtype=torch.bool)
        for name in (name for group, names in self.groups.items() if group.rule == "muon" for name in names):
            direction = self._nesterov(name, local_grad(weight := self.parameters[name]), one, never)
            self._compiled[1](local(weight).detach(), direction, one, 0 * one)


def orthogonalise(matrices: Tensor, iterations: int = 5, scale: float = 1.0) -> Tensor:
    """Bring the singular values near `scale` by Newton-Schulz iterations, in the matrices' own dtype.

    matrices: (count, rows, columns). They are overwritten.
    """
    iterate = _fused_newton_schulz if ops.has_symmetric_matmul(matrices) else _plain_newton_schulz
    return iterate(matrices, iterations, scale)


def _plain_newton_schulz(matrices: Tensor, iterations: int, scale: float) -> Tensor:
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.div_(_norms(matrices).clamp(min=1e-7))
    for index, (a, b, c) in enumerate(_POLYNOMIALS[iterations]):
        if index == iterations - 1:
            a, b, c = scale * a, scale * b, scale * c
        gram = _times_transpose(x.mT if tall else x)
        if index or iterations == 5:
            polynomial = _times_transpose(gram, gram.clone(), alpha=c, beta=b)
            polynomial.diagonal(dim1=1, dim2=2).add_(a)
        else:
            # The singular values' 8-norm bounds the largest far more closely than their 2-norm, which
            # saves about one iteration. It is the fourth root of this square's norm.
            square = _times_transpose(gram)
            bound = _norms(square).clamp(min=1e-12) ** 0.25
            polynomial = square.mul_(c / bound**5).addcmul_(gram, b / bound**3)
            polynomial.diagonal(dim1=1, dim2=2).add_(a / bound[:, 0])
        x = multiply(x, polynomial) if tall else multiply(polynomial, x)
    return x


def _fused_newton_schulz(x: Tensor, iterations: int, scale: float) -> Tensor:
    """Run the same iterations with every scaling inside a matmul, so that nothing else passes over memory."""
    tall = x.shape[-2] > x.shape[-1]
    inverse = _norms(x).flatten().clamp(min=1e-7).reciprocal()
    ones = inverse.new_ones(len(x), 3)
    for index, (a, b, c) in enumerate(_POLYNOMIALS[iterations]):
        gram = ops.symmetric_matmul(x.mT if tall else x, ones if index else ones * inverse[:, None].square())
        factor = (ones[:, 0] if index else inverse) * (scale if index == iterations - 1 else 1)
        if index or iterations == 5:
            coefficients = [a * factor, b * factor, c * factor]
        else:
            bound = _norms(ops.symmetric_matmul(gram, ones)).flatten().clamp(min=1e-12) ** 0.25
            coefficients = [a * factor / bound, b * factor / bound**3, c * factor / bound**5]
        polynomial = ops.symmetric_matmul(gram, torch.stack(coefficients, 1), adds_x=True)
        x = multiply(x, polynomial) if tall else multiply(polynomial, x)
    return x


def _norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)


def _times_transpose(x: Tensor, out: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """Return beta * out + alpha * x @ x.mT. As it is symmetric, a quarter of a large one is only copied."""
    if matmul.in_integers(x, *x.shape[1:]):  # That kernel computes only one half.
        out = x.new_empty(len(x), x.shape[1], x.shape[1]) if out is None else out
        matmul.integer_matmuls([(x, x.mT, out)], alpha, beta, is_symmetric=True)
        return out
    if (side := x.shape[1]) < _HALVED_FROM:
        return multiply(x, x.mT, out, alpha, beta)
    out, half = x.new_empty(len(x), side, side) if out is None else out, side // 256 * 128
    multiply(x[:, :half], x.mT, out[:, :half], alpha, beta)
    multiply(x[:, half:], x[:, half:].mT, out[:, half:, half:], alpha, beta)
    out[:, half:, :half] = out[:, :half, half:].mT
    return out


def orthogonalise_all(matrices: list[Tensor], iterations: int = 5) -> None:
    """Orthogonalise the matrices in place, and scale each tall one by sqrt(rows / columns)."""
    if small := list(filter(native_muon.can_orthogonalise, matrices)):
        native_muon.orthogonalise(small, _POLYNOMIALS[iterations])
        matrices = [matrix for matrix in matrices if not native_muon.can_orthogonalise(matrix)]
    for batch in _batches(matrices):
        chosen = [matrices[index] for index in batch]
        rows, columns = chosen[0].shape
        directions = orthogonalise(torch.stack(chosen), iterations, max(1, rows / columns) ** 0.5)
        torch._foreach_copy_(chosen, directions.unbind())


def orthogonalise_whole(updates: dict[str, Tensor], iterations: int = 5) -> None:
    """Orthogonalise updates that are not sharded, in place. Each expert's matrix is treated on its own."""
    matrices = [matrix for x in updates.values() for matrix in (x.unbind() if x.ndim == 3 else [x])]
    orthogonalise_all(matrices, iterations)


def nesterov(
    grad: Tensor, buffer: Tensor, divisor: Tensor, applies: Tensor | None, momentum: float, dtype: torch.dtype
) -> Tensor:
    """Update the momentum buffer unless `applies` is false, and return what is to be orthogonalised.

    Compiled, this is one pass over the tensors, and so is `descend`.
    """
    grad = grad / divisor
    if applies is not None:
        grad = torch.where(applies, grad, buffer)
    buffer.lerp_(grad, 1 - momentum)
    return grad.lerp_(buffer, momentum).to(dtype)


def _batches(weights: list[Tensor]) -> Iterator[list[int]]:
    by_shape = defaultdict(list)
    for index, weight in enumerate(weights):
        by_shape[weight.shape].append(index)
    for shape, indices in by_shape.items():
        size = max(1, BATCH_ELEMENTS // shape.numel())
        yield from (indices[start : start + size] for start in range(0, len(indices), size))
