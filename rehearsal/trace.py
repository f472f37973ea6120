"""The record of what one training step asks of a GPU."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import torch

Kind = Literal["matmul", "attention", "other", "collective", "wait", "host read"]


@dataclass(frozen=True)
class Operand:
    """A tensor's layout, without its values. Strides and the offset are in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Operand":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def bytes(self) -> int:
        """The size in memory, to which a broadcast dimension adds nothing."""
        sides = zip(self.shape, self.strides, strict=True)
        return self.dtype.itemsize * prod(size if stride else min(size, 1) for size, stride in sides)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True)
class Op:
    """One kernel launch, collective or wait."""

    name: str
    kind: Kind
    bytes: int = 0
    """What a kernel reads and writes, or the larger of a collective's input and output."""
    flops: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)
    """By their names in the operator's schema, with an `Operand` for each tensor."""
    source: str = ""
    """The file and line that called it."""
    stream: int = 0
    """The default stream is 0."""
    work: int | None = None
    """The number that an asynchronous collective shares with the wait for it."""
    ranks: int = 1
    """The size of a collective's group."""

    @property
    def sent(self) -> float:
        """The bytes that leave this rank in a collective, by a ring or straight to each peer."""
        if self.kind != "collective" or "recv" in self.name:
            return 0
        share = 1 if "send" in self.name else (self.ranks - 1) / self.ranks
        return self.bytes * share * (2 if self.name.startswith(("allreduce", "all_reduce")) else 1)

    @property
    def is_kernel(self) -> bool:
        return self.kind in ("matmul", "attention", "other")

    @property
    def operands(self) -> list[Operand]:
        values = (value if isinstance(value, list) else [value] for value in self.arguments.values())
        return [value for group in values for value in group if isinstance(value, Operand)]


@dataclass(frozen=True)
class Binary:
    """A Triton kernel as it was compiled for one launch configuration."""

    name: str
    target: str
    registers: int
    spilled_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class Trace:
    """A step in the steady state, and what compiling took up to its end."""

    ranks: int
    forward_backward: list[Op]
    optimizer: list[Op]
    """All that follows the last backward pass, with the gradient norm and clipping."""
    peak_bytes: int
    """The most that tensors on the device held at once."""
    optimizer_scratch_bytes: int
    """The most that they held in the optimizer beyond what they held as it began."""
    graphs: int
    graph_breaks: list[str]
    late_graphs: int
    """The graphs that were compiled after the first step."""
    parameters: int = 0
    muon_parameters: int = 0
    """Both counts are of the elements that this rank updates."""
    binaries: list[Binary] = field(default_factory=list)

    @property
    def ops(self) -> list[Op]:
        return self.forward_backward + self.optimizer
