"""Pipeline parallelism: torch's schedules for training, and a plain relay for validation and samples."""

import torch
import torch.distributed as dist
from torch import Tensor

from isotron.model import Decoder
from isotron.model.split import Relay
from isotron.model.stats import StepStats


class StageRelay(Relay):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.stage = group, group.rank()
        self.first, self.last = self.stage == 0, self.stage == group.size() - 1

    def receive(self, room: Tensor) -> Tensor:
        dist.recv(room, group=self.group, group_src=self.stage - 1)
        return room

    def send(self, x: Tensor) -> None:
        dist.send(x.contiguous(), group=self.group, group_dst=self.stage + 1)

    def from_last(self, x: Tensor) -> Tensor:
        dist.broadcast(x, group=self.group, group_src=self.group.size() - 1)
        return x


class Pipeline:
    def __init__(
        self, model: Decoder, relay: StageRelay, schedule: str, passes: int, shape: tuple[int, int]
    ) -> None:
        """`shape` is a micro-batch's rows and length."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        rows, length = shape
        split, device = model.split, model.device
        self.first, self.passes = relay.first, passes
        size = rows, length // (split.ways if split.by_sequence else 1), model.arch.hidden_size
        # Given these, the stage need not run the model once to learn its shapes.
        stream = torch.empty(size, dtype=model.stream_dtype, device="meta", requires_grad=True)
        takes = torch.empty(shape, dtype=torch.int64, device="meta") if relay.first else stream
        gives = torch.empty((), device="meta", requires_grad=True) if relay.last else stream
        stage = PipelineStage(model, relay.stage, relay.group.size(), device, takes, gives, group=relay.group)
        # The last stage returns the loss itself, since the head's weights are whole only inside its call.
        chosen = Schedule1F1B if schedule == "1f1b" else ScheduleGPipe
        self.schedule = chosen(stage, passes, loss_fn=lambda loss, _: loss, scale_grads=False)

    def run(
        self,
        ids: Tensor,
        targets: Tensor,
        positions: Tensor | None,
        scale: Tensor,
        loops: int,
        stats: StepStats,
    ) -> None:
        """The schedule cuts each tensor into micro-batches."""
        inputs = [ids] if self.first else []
        self.schedule.step(
            *inputs,
            target=targets,
            return_outputs=False,
            targets=targets,
            positions=positions,
            scale=scale.expand(self.passes),
            loops=loops,
            stats=stats,
        )
