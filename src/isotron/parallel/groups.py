"""The process groups of a run, their collectives, and a watchdog for a rank that hangs."""

import faulthandler
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from isotron import hardware
from isotron.config.layout import ParallelDims
from isotron.parallel.world import World

T = TypeVar("T")
_SECONDS_FOR_THE_OTHERS = 3  # Once a rank exits, the others are killed, so they need time to dump first.


class ProcessGroups:
    """This rank's place in the layout, and collectives over all ranks. On one process they are no-ops."""

    def __init__(self, layout: ParallelDims, device: torch.device, rank: int = 0) -> None:
        """With several ranks, the default process group must exist already."""
        self.layout, self.device, self.rank = layout, device, rank
        self.place = layout.place(rank)
        self.is_main = rank == 0
        self.alone = layout.size == 1
        self.pulse: Callable[[], None] = lambda: None
        """All ranks call this between evaluation batches. It may raise to end the evaluation."""
        # Control decisions use a Gloo group, so that agreeing on one never waits for a GPU.
        needs_own = not self.alone and hardware.backend(device).is_discrete
        self._host = dist.new_group(backend="gloo") if needs_own else None

    def mesh(self, *wanted: str, **sizes: int) -> Any:
        """Return the wanted axes of a mesh of these sizes. Every rank must ask, in the same order."""
        from torch.distributed.device_mesh import init_device_mesh

        return init_device_mesh(self.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))[wanted]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over all ranks, in place."""
        if not self.alone and tensor.numel():
            dist.all_reduce(tensor)
        return tensor

    def all(self, holds: bool) -> bool:
        """Return whether `holds` is true on every rank. It also serves as a barrier."""
        return not self.any(not holds)[0]

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether some rank has raised it."""
        if self.alone:
            return list(flags)
        dist.all_reduce(counts := torch.tensor(flags, dtype=torch.int64), group=self._host)
        return counts.bool().tolist()

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.layout.size
        if not self.alone:
            dist.all_gather_object(values, value, self._host)
        return values


@contextmanager
def joined(
    world: World, layout: ParallelDims, device: torch.device, timeout_minutes: float
) -> Iterator[ProcessGroups]:
    """Create the default process group and destroy it afterwards, unless the calling program has its own."""
    if ours := world.size > 1 and not dist.is_initialized():
        # The watchdog must fire before this timeout, since it prints each rank's stack.
        timeout = timedelta(minutes=timeout_minutes, seconds=20)
        # A mesh's groups take no timeout of their own.
        dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = timeout
        dist.init_process_group(
            hardware.collectives(device),
            timeout=timeout,
            store=world.new_store(),
            rank=world.rank,
            world_size=world.size,
            device_id=device if hardware.connects_eagerly(device) else None,
        )
    yield (groups := ProcessGroups(layout, device, world.rank))
    if ours:  # Not after a failure, when the others may never come.
        groups.all(True)
        dist.destroy_process_group()


@contextmanager
def watched(rank: int, minutes: float, folder: Path) -> Iterator[Callable[[], None]]:
    """Run a watchdog that dumps the stacks and exits after a stall. Yield the function that resets it."""
    last, ended = time.monotonic(), threading.Event()

    def beat() -> None:
        nonlocal last
        last = time.monotonic()

    def watch() -> None:
        while not ended.wait(min(1, 6 * minutes)):
            if time.monotonic() - last > 60 * minutes:
                _dump(rank, minutes, folder)
                time.sleep(_SECONDS_FOR_THE_OTHERS)
                os._exit(1)

    threading.Thread(target=watch, name="isotron-watchdog", daemon=True).start()
    try:
        yield beat
    finally:
        ended.set()


def _dump(rank: int, minutes: float, folder: Path) -> None:
    with tempfile.TemporaryFile() as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        heading = (
            f"error: rank {rank} on {socket.gethostname()} has made no progress for {minutes:g} minutes "
            "(system.timeout_minutes). A rank that gives no such stack, or another one, is the cause.\n"
        )
        text = heading.encode() + file.read()
    with suppress(OSError):
        os.write(2, text)
    with suppress(OSError):
        (folder / f"stall-rank-{rank}.txt").write_bytes(text)
