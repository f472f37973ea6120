"""Context parallelism: a rank holds a slice of each sequence, and trades it for some heads in attention.

Attention itself is unchanged, so documents, windows and every kernel work as on one process.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isotron.model.context import ContextParallel

_ops = torch.ops._c10d_functional  # These can be compiled.


def _exchanged(x: Tensor, group: str) -> Tensor:
    return _ops.wait_tensor(_ops.all_to_all_single(x.contiguous(), [1] * len(x), [1] * len(x), group))


class _AllToAll(torch.autograd.Function):
    """Sends x[i] to rank i, and returns what has come, by rank. It is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group = group
        return _exchanged(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _exchanged(grad, ctx.group), None


class ContextParallelRank(ContextParallel):
    """One rank of a context-parallel group."""

    def __init__(self, group: str, size: int, rank: int) -> None:
        self.group, self.size, self.rank = group, size, rank

    def own(self, x: Tensor) -> Tensor:
        return x.chunk(self.size, 1)[self.rank].contiguous()

    def joined(self, x: Tensor) -> Tensor:
        slices = _ops.wait_tensor(_ops.all_gather_into_tensor(x[None].contiguous(), self.size, self.group))
        return slices.transpose(0, 1).flatten(1, 2)

    def attend(
        self, attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        size = self.size
        if (copies := size // math.gcd(size, k.shape[2])) > 1:  # Ranks then share a KV head.
            k, v = (x[:, :, :, None].expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (k, v))
        # Each is (rank, batch, our tokens, that rank's heads), and one all-to-all carries all three.
        by_rank = [x.flatten(2).unflatten(2, (size, -1)).permute(2, 0, 1, 3) for x in (q, k, v)]
        arrived = _AllToAll.apply(torch.cat(by_rank, 3), self.group).transpose(0, 1).flatten(1, 2)
        parts = zip(arrived.split([x.shape[3] for x in by_rank], 2), (q, k, v), strict=True)
        whole = [part.unflatten(2, (-1, x.shape[3])) for part, x in parts]
        mixed = attention(*whole, None if sinks is None else sinks.chunk(size)[self.rank])
        returned = _AllToAll.apply(mixed.unflatten(1, (size, -1)).transpose(0, 1), self.group)
        return returned.permute(1, 2, 0, 3, 4).flatten(2, 3)
