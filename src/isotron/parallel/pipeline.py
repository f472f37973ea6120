"""Pipeline parallelism: torch's schedules for training, and plain send and receive for evaluation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotron.model import Decoder
from isotron.model.context import PipelineLinks, Stage


class StageLinks(PipelineLinks):
    """The ring of a pipeline's ranks, for passes without gradients. The stages take turns at the ranks."""

    def __init__(self, group: dist.ProcessGroup, layers: list[range]) -> None:
        """`layers` holds those of each stage."""
        self.group, self.rank, self.size, self.count = group, group.rank(), group.size(), len(layers)
        self.own = {
            index: Stage(layers[index], index == 0, index == self.count - 1)
            for index in range(self.rank, self.count, self.size)
        }
        self.stages = tuple(self.own.values())

    def receive(self, room: Tensor) -> Tensor:
        dist.recv(room, group=self.group, group_src=(self.rank - 1) % self.size)
        return room

    def send(self, x: Tensor) -> None:
        dist.send(x.contiguous(), group=self.group, group_dst=(self.rank + 1) % self.size)

    def from_last(self, x: Tensor) -> Tensor:
        dist.broadcast(x, group=self.group, group_src=self.size - 1)
        return x


class Pipeline:
    """Runs this rank's stages under torch's 1F1B, GPipe or interleaved 1F1B schedule."""

    def __init__(
        self, model: Decoder, links: StageLinks, schedule: str, passes: int, shape: tuple[int, int]
    ) -> None:
        """`shape` is a micro-batch's rows and length."""
        from torch.distributed import pipelining

        pipeline = self

        class OwnStage(pipelining.PipelineStage):
            """This stage runs the objective around its part of the model."""

            def forward_maybe_with_nosync(self, given: Tensor, **rest: Tensor | None) -> Tensor:
                links.stages = (links.own[self.stage_index],)
                try:
                    return pipeline._forward(rest | {"stream": None if links.first else given})
                finally:
                    links.stages = tuple(links.own.values())

        rows, length = shape
        tp, self.first = model.tp, links.first
        self._forward: Callable[[dict[str, Any]], Tensor]
        size = rows, length // model.cp.size // tp.whole_length(1), model.arch.hidden_size
        # Given these, a stage need not run the model once to learn its shapes.
        stream = torch.empty(size, dtype=model.stream_dtype, device="meta", requires_grad=True)
        stages: list[Any] = [
            OwnStage(
                # FSDP sums the gradients after this module's last backward pass, which is the rank's last.
                model if index == links.rank else nn.Module(),
                index,
                links.count,
                model.device,
                torch.empty(shape, dtype=torch.int64, device="meta") if stage.first else stream,
                torch.empty((), device="meta", requires_grad=True) if stage.last else stream,
                group=links.group,
            )
            for index, stage in links.own.items()
        ]
        # The last stage returns the loss itself.
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        self.schedule: Any
        if schedule == "interleaved":
            self.schedule = pipelining.ScheduleInterleaved1F1B(stages, passes, **options)
        else:
            alternates = schedule == "1f1b" and passes >= links.size  # Some steps may have too few.
            chosen = pipelining.Schedule1F1B if alternates else pipelining.ScheduleGPipe
            self.schedule = chosen(stages[0], passes, **options)

    def run(self, forward: Callable[[Any], Tensor], batch: Any) -> None:
        """Run a whole step. The schedule cuts `batch`, a named tuple of tensors, into micro-batches."""
        self._forward = lambda fields: forward(type(batch)(**fields))
        rest = {name: tensor for name, tensor in batch._asdict().items() if name != "stream"}
        self.schedule.step(*[batch.inputs] * self.first, target=batch.targets, return_outputs=False, **rest)
