"""Expert parallelism: each row travels to the rank that holds its expert, and its result travels back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isotron.model.moe import Experts


def _exchange(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    result = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
    return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.back = received, sent, group
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.back), None, None, None


@torch.compiler.disable  # The sizes depend on the data.
def dispatch(group: dist.ProcessGroup, experts: Experts, rows: Tensor, gates: Tensor, ends: Tensor) -> Tensor:
    """Compute `experts(rows, gates, ends)` across the group. A rank may send or receive no rows at all."""
    going = ends.diff(prepend=ends.new_zeros(1)).view(group.size(), -1).long()
    coming = torch.empty_like(going)  # (rank, one of our experts)
    dist.all_to_all_single(coming, going, group=group)
    sent, received = torch.stack([going, coming]).sum(2).tolist()
    numbers = torch.arange(coming.shape[1], device=rows.device).repeat(group.size())
    order = numbers.repeat_interleave(coming.flatten(), output_size=sum(received)).argsort(stable=True)
    arrived = _AllToAll.apply(rows, sent, received, group).index_select(0, order)
    results = experts(arrived, None, coming.sum(0).cumsum(0).int()).index_select(0, order.argsort())
    return _AllToAll.apply(results, received, sent, group) * gates.to(rows.dtype)
