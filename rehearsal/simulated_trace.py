"""A record of what the simulated device is asked to do, and of each time that the host waits for it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import torch

WaitKind = Literal["host read", "blocking copy", "synchronize"]
Shapes = tuple[tuple[int, ...], ...]

_NOT_CALLERS = (f"{Path(torch.__file__).parent}/", str(Path(__file__).with_name("simulated_")))


class Wait(NamedTuple):
    """One call that would make the host wait until a real device has finished its queue."""

    kind: WaitKind
    operation: str
    site: str
    """The innermost caller outside torch and the simulation, as `file:line`."""


@dataclass
class Trace:
    """What happened on the device during one stretch of a program."""

    waits: list[Wait] = field(default_factory=list)
    operations: dict[tuple[str, Shapes], str] = field(default_factory=dict)
    """The first call site of each operator with each set of input shapes."""


_open: list[Trace] = []


@contextmanager
def tracing() -> Iterator[Trace]:
    """Record the device's work in all threads. Where traces nest, only the innermost records."""
    _open.append(trace := Trace())
    try:
        yield trace
    finally:
        _open.pop()


def record_wait(kind: WaitKind, operation: str) -> None:
    if _open:
        _open[-1].waits.append(Wait(kind, operation, call_site()))


def record_operation(operation: str, tensors: list[torch.Tensor]) -> None:
    if _open:
        key = operation, tuple(tuple(tensor.shape) for tensor in tensors)
        if key not in (operations := _open[-1].operations):
            operations[key] = call_site()


def call_site() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
