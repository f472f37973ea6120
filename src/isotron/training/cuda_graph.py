"""Replays a whole training step as one CUDA graph, so that the GPU never waits for the host's launches."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from isotron import hardware
from isotron.config import ResolvedConfig
from isotron.errors import notice, reason_of
from isotron.objectives import DeviceBatch
from isotron.optim import Optimizer
from isotron.parallel.groups import ProcessGroups

T = TypeVar("T")

WARM_UP_STEPS = 2
"""These run eagerly, to load the kernels and to show how much memory a step takes."""
# A graph keeps its memory for good, and an evaluation or an eager step needs its own beside that.
_MOST_MEMORY = 0.45


class StepGraph:
    """Runs steps eagerly at first, and then records one and replays it.

    Both kinds of step read the same input tensors, and so give bitwise equal results.
    """

    def __init__(self, device: torch.device, drop_gradients: Callable[[], None]) -> None:
        self._device, self._drop_gradients, self._eager_steps = device, drop_gradients, 0
        self._scalars = torch.zeros(2, device=device).unbind()
        self._batch: DeviceBatch | None = None
        self._replay: Callable[[], Any] | None = None

    def run(
        self,
        step: Callable[[DeviceBatch, Tensor, Tensor], T],
        batch: DeviceBatch,
        scalars: tuple[float, float],
        replayable: bool,
    ) -> T:
        """Call `step` with the batch and the two scalars on the device, or replay an earlier such call.

        A step that is not `replayable` does other work than the rest, and is neither recorded nor replayed.
        """
        self._batch = self._batch or tree_map_only(Tensor, torch.empty_like, batch.on(self._device))
        for kept, tensor in zip(self._batch, batch, strict=True):
            if kept is not None and tensor is not None:
                kept.copy_(tensor, non_blocking=True)
        for kept, number in zip(self._scalars, scalars, strict=True):
            kept.fill_(number)
        eager = partial(step, self._batch, *self._scalars)
        if replayable and not self._replay:
            self._eager_steps += 1
            if self._eager_steps == WARM_UP_STEPS + 1 and self._has_room():
                self._replay = self._recorded(eager)
        if replayable and self._replay:
            return tree_map_only(Tensor, torch.clone, self._replay())
        return eager()

    def _has_room(self) -> bool:
        """Return whether a graph fits. A step that fills the GPU hides its launches without one."""
        in_tensors, _ = hardware.peak_memories_gib(self._device)
        return in_tensors * 2**30 < _MOST_MEMORY * hardware.total_memory(self._device)

    def _recorded(self, step: Callable[[], Any]) -> Callable[[], Any] | None:
        try:
            return hardware.record_graph(step)
        except RuntimeError as error:
            self._drop_gradients()  # They were allocated, and never computed.
            notice(f"Steps are not replayed as a CUDA graph, which can be slower: {reason_of(error)}.")
            return None


def step_graph(
    config: ResolvedConfig, groups: ProcessGroups, optimizer: Optimizer, draws_random_numbers: bool
) -> StepGraph | None:
    """Return a graph if every step of this run launches the same kernels on one GPU."""
    varies = draws_random_numbers or config.model.loop_counts or config.optimizer.name == "sgd"
    varies = varies or bool(config.objective.records)
    can_record = (
        config.system.cuda_graph and groups.alone and hardware.capabilities(groups.device).cuda_graphs
    )
    return StepGraph(groups.device, optimizer.drop_gradients) if can_record and not varies else None
