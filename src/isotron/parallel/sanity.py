"""`system.sanity_checks`: ranks that should hold the same numbers do, and those that should not, do not."""

from collections import defaultdict

import torch
from torch import Tensor

from isotron.errors import IsotronError, notice, some
from isotron.parallel.model import ParallelModel


def check_ranks(
    parallel_model: ParallelModel, state: dict[str, Tensor], batch: Tensor, ours: Tensor, step: int
) -> None:
    """`state` is the optimizer's. `batch` is the global batch's ids, and `ours` those of this rank."""
    groups = parallel_model.groups
    tensors = {name: shard.tensor for name, shard in parallel_model.changing.items()}
    sums = {
        (name, parallel_model.shards[owner].box): _checksum(tensor)
        for name, tensor in (tensors | state).items()
        if (owner := name if name in tensors else name.rpartition(".")[0]) and tensor.ndim
    }
    reports = groups.all_gather((sums, _checksum(batch), _checksum(ours) if ours.any() else None))
    found = defaultdict(set)
    for theirs, _, _ in reports:
        for key, checksum in theirs.items():
            found[key].add(checksum)
    if apart := sorted({name for (name, _), checksums in found.items() if len(checksums) > 1}):
        raise IsotronError(
            f"system.sanity_checks: after step {step:,}, the ranks' copies of {some(apart)} differ."
        )
    if len({checksum for _, checksum, _ in reports}) > 1:
        raise IsotronError(f"system.sanity_checks: the ranks have read different batches for step {step:,}.")
    replicas = [reports[replica * groups.layout.tp] for replica in range(groups.layout.dp)]
    rows = [checksum for _, _, checksum in replicas if checksum]
    if len(set(rows)) < len(rows):
        if len(batch.unique(dim=0)) == len(batch):
            raise IsotronError(
                f"system.sanity_checks: two replicas trained on the same rows in step {step:,}."
            )
        notice(f"Two replicas trained on the same rows in step {step:,}, whose batch has repeated sequences.")


def _checksum(tensor: Tensor) -> tuple[int, int]:
    """Of the bits. The second sum depends on their order."""
    words = tensor.detach().reshape(-1).view(torch.int32).long()
    return int(words.sum()), int(words.cumsum(0).sum())
