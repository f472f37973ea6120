"""Pipeline parallelism: torch's schedules for training, and plain send and receive for evaluation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from isotron.model import Decoder
from isotron.model.context import PipelineLinks


class StageLinks(PipelineLinks):
    """Point-to-point links between the pipeline stages of a process group, for passes without gradients."""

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
    """Runs this rank's stage under torch's 1F1B or GPipe schedule."""

    def __init__(
        self, model: Decoder, pipeline_links: StageLinks, schedule: str, passes: int, shape: tuple[int, int]
    ) -> None:
        """`shape` is a micro-batch's rows and length."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        pipeline = self

        class Stage(PipelineStage):
            """This stage runs the objective around the model. The model stays its module, as FSDP needs."""

            def forward_maybe_with_nosync(self, given: Tensor, **rest: Tensor | None) -> Tensor:
                return pipeline._forward(given, rest)

        rows, length = shape
        tp, device = model.tp, model.device
        self.first = pipeline_links.first
        self._forward: Callable[[Tensor, dict[str, Any]], Tensor]
        size = rows, length // (tp.size if tp.sequence_parallel else 1), model.arch.hidden_size
        # Given these, the stage need not run the model once to learn its shapes.
        stream = torch.empty(size, dtype=model.stream_dtype, device="meta", requires_grad=True)
        takes = torch.empty(shape, dtype=torch.int64, device="meta") if pipeline_links.first else stream
        gives = torch.empty((), device="meta", requires_grad=True) if pipeline_links.last else stream
        stage = Stage(
            model,
            pipeline_links.stage,
            pipeline_links.group.size(),
            device,
            takes,
            gives,
            group=pipeline_links.group,
        )
        # The last stage returns the loss itself.
        chosen = Schedule1F1B if schedule == "1f1b" else ScheduleGPipe
        self.schedule = chosen(stage, passes, loss_fn=lambda loss, _: loss, scale_grads=False)

    def run(self, forward: Callable[[Any], Tensor], batch: Any) -> None:
        """Run a whole step. The schedule cuts `batch`, a named tuple of tensors, into micro-batches."""
        self._forward = lambda given, rest: forward(type(batch)(**rest, stream=None if self.first else given))
        rest = {name: tensor for name, tensor in batch._asdict().items() if name != "stream"}
        self.schedule.step(*[batch.inputs] * self.first, target=batch.targets, return_outputs=False, **rest)
