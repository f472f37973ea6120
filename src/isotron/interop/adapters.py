"""What a LoRA run's checkpoint holds, and the frozen model that it belongs to."""

from dataclasses import dataclass

from torch import Tensor

from isotron.checkpoint import Checkpoint
from isotron.checkpoint.tensors import read_whole
from isotron.config import either, settled
from isotron.errors import InputError
from isotron.interop.stored import StoredModel, find_model
from isotron.shards import Shard, whole_box


def frozen_base(checkpoint: Checkpoint) -> StoredModel:
    name = settled(checkpoint.config.model.init_from)
    try:
        base = find_model(name)
        if base.fingerprint() != checkpoint.manifest.fingerprints["model.init_from"]:
            raise InputError("Its weights have changed.")
    except InputError as error:
        raise InputError(
            f"{checkpoint.folder} holds only adapters, and needs {name} as it was. {error}"
        ) from None
    return base


@dataclass(frozen=True)
class Adapters:
    pairs: dict[str, tuple[Tensor, Tensor]]
    """A and B, by the name of the weight that B @ A is added to."""
    scale: float
    ids: tuple[int, ...]
    rows: dict[str, Tensor]
    """Those ids' rows, by the name of their table."""
    buffers: dict[str, Tensor]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Adapters":
        tensors = read_whole(checkpoint.folder / "model")
        lora = checkpoint.config.lora

        def taken(part: str) -> dict[str, Tensor]:
            names = [name for name in tensors if name.endswith(f".{part}.weight")]
            return {name.replace(f".{part}.", "."): tensors.pop(name) for name in names}

        downs = taken("lora_a")
        ups = taken("lora_b")
        rows = taken("tuned_rows")
        pairs = {name: (downs[name], ups[name]) for name in downs}
        return cls(pairs, settled(lora.alpha) / lora.rank, either(lora.tokens, ()), rows, tensors)

    def merge_into(self, shards: dict[str, Shard]) -> None:
        for name, shard in shards.items():
            if name in self.pairs:
                (down, up), (rows, columns) = self.pairs[name], shard.box
                change = up[rows.start : rows.stop] @ down[:, columns.start : columns.stop]
                shard.tensor.add_(change.to(shard.tensor.device), alpha=self.scale)
            elif name in self.buffers:
                shard.fill(self.buffers[name], whole_box(shard.shape))
            for index, row in zip(self.ids, self.rows.get(name, ()), strict=False):
                shard.fill(row[None], (range(index, index + 1), range(len(row))))
