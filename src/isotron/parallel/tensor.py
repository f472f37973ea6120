"""Tensor parallelism: each rank computes its heads, its part of each MLP, and its part of the vocabulary.

Each collective's gradient is its exact adjoint. So every rank ends with a partial gradient of whatever
is replicated, and one rule serves all parts of the model: all-reduce those gradients.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.model.context import TensorParallel
from isotron.shards import even_part

_ops = torch.ops._c10d_functional  # These can be compiled.


def _all_reduce(x: Tensor, group: str, tp_size: int) -> Tensor:
    return _ops.wait_tensor(_ops.all_reduce(x.contiguous(), "sum", group))


def _all_gather(x: Tensor, group: str, tp_size: int) -> Tensor:
    return _ops.wait_tensor(_ops.all_gather_into_tensor(x[None].contiguous(), tp_size, group))


def _all_gather_sequence(x: Tensor, group: str, tp_size: int) -> Tensor:
    return _all_gather(x, group, tp_size).transpose(0, 1).reshape(x.shape[0], -1, x.shape[2])


def _reduce_scatter_sequence(x: Tensor, group: str, tp_size: int) -> Tensor:
    by_rank = x.unflatten(1, (tp_size, -1)).transpose(0, 1).flatten(0, 1).contiguous()
    return _ops.wait_tensor(_ops.reduce_scatter_tensor(by_rank, "sum", tp_size, group))


_ADJOINTS = {
    "all_reduce": (_all_reduce, _all_reduce),
    "all_gather": (_all_gather_sequence, _reduce_scatter_sequence),
    "reduce_scatter": (_reduce_scatter_sequence, _all_gather_sequence),
}


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, group: str, tp_size: int) -> Tensor:
        ctx.kind, ctx.group, ctx.tp_size = kind, group, tp_size
        return _ADJOINTS[kind][0](x, group, tp_size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _ADJOINTS[ctx.kind][1](grad, ctx.group, ctx.tp_size), None, None, None


class TensorParallelRank(TensorParallel):
    """One rank of a tensor-parallel group, with sequence parallelism if `sequence_parallel` is set."""

    def __init__(
        self, group: str, tp_size: int, tp_rank: int, vocabulary: int, sequence_parallel: bool
    ) -> None:
        self.group, self.size, self.tp_rank = group, tp_size, tp_rank
        self.vocabulary = vocabulary
        self.vocabulary_start = even_part(vocabulary, tp_size, tp_rank).start
        self.sequence_parallel = sequence_parallel

    def without_sequence(self) -> TensorParallel:
        return TensorParallelRank(self.group, self.size, self.tp_rank, self.vocabulary, False)

    def enter(self, x: Tensor) -> Tensor:
        return _Collective.apply(x, "all_gather", self.group, self.size) if self.sequence_parallel else x

    def leave(self, x: Tensor) -> Tensor:
        kind = "reduce_scatter" if self.sequence_parallel else "all_reduce"
        return _Collective.apply(x, kind, self.group, self.size)

    def all_reduce(self, x: Tensor) -> Tensor:
        return _Collective.apply(x, "all_reduce", self.group, self.size)

    def own(self, x: Tensor) -> Tensor:
        return x.chunk(self.size, 1)[self.tp_rank] if self.sequence_parallel else x

    def whole_vocabulary(self, logits: Tensor) -> Tensor:
        size, tp_size = self.vocabulary, self.size
        slices = self.gather(F.pad(logits, (0, -(-size // tp_size) - logits.shape[-1])))
        return torch.cat([one[..., : len(even_part(size, tp_size, i))] for i, one in enumerate(slices)], -1)

    def gather(self, x: Tensor) -> Tensor:
        return _all_gather(x.detach(), self.group, self.size)
