"""What a block gets beside the residual stream: rotary angles, attention masks and the KV cache.

The single-process defaults of the tensor-parallel, context-parallel and pipeline interfaces are here too.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron import hardware
from isotron.config import Architecture
from isotron.config.architecture import Rope
from isotron.kernels import ops
from isotron.model.rotary import rotary_angles


class TensorParallel:
    """The model's interface to tensor parallelism. This base class is for one rank, and does nothing.

    The loss is the sum of the ranks' shares, so a gradient is the sum over all ranks that hold that weight.
    """

    size = 1
    vocabulary = vocabulary_start = 0
    """These are the whole vocabulary's size, if it is sharded, and this rank's first token id."""
    sequence_parallel = False
    """This is true under sequence parallelism: outside attention and MLPs, a rank holds a sequence slice."""

    def without_sequence(self) -> "TensorParallel":
        return self

    def enter(self, x: Tensor) -> Tensor:
        """All-gather x, (batch, length, width), along a sharded sequence before attention or an MLP."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        """Sum the ranks' partial outputs: an all-reduce, or a reduce-scatter under sequence parallelism."""
        return x

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum x over the ranks."""
        return x

    def own(self, x: Tensor) -> Tensor:
        """Return this rank's positions of x, (batch, length), if the sequence is sharded."""
        return x

    def whole_length(self, length: int) -> int:
        """Return the length of the sequences of which this rank holds so many positions."""
        return length * self.size if self.sequence_parallel else length

    def whole_vocabulary(self, logits: Tensor) -> Tensor:
        """All-gather the ranks' slices of the logits, along the last dimension. It has no gradient then."""
        return logits

    def gather(self, x: Tensor) -> Tensor:
        """All-gather x along a new first dimension. The result has no gradient."""
        return x[None]


class ContextParallel:
    """The model's interface to context parallelism. This base class is for a rank with whole sequences."""

    size, rank = 1, 0

    def own(self, x: Tensor) -> Tensor:
        """Return this rank's slice of x, (batch, length, ...)."""
        return x

    def joined(self, x: Tensor) -> Tensor:
        """All-gather the slices of x into whole sequences. The result has no gradient."""
        return x

    def attend(
        self, attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Return this rank's slice of `attention(q, k, v, sinks)` over whole sequences."""
        return attention(q, k, v, sinks)


UNSPLIT = ContextParallel()


class Stage(NamedTuple):
    """A run of layers, and whether the embedding comes before it and the head after it."""

    layers: range
    first: bool
    last: bool


class PipelineLinks:
    """The links between pipeline stages in passes without gradients. This base class is for one stage."""

    stages: tuple[Stage, ...] = (Stage(range(2**31), True, True),)
    """A forward pass runs these. They are all of this rank's, except while a schedule runs one of them."""

    @property
    def first(self) -> bool:
        return self.stages[0].first

    @property
    def last(self) -> bool:
        return self.stages[-1].last

    def receive(self, room: Tensor) -> Tensor:
        """Fill `room` with the previous stage's output, and return it."""
        return room

    def send(self, x: Tensor) -> None:
        """Send x to the next stage."""

    def from_last(self, x: Tensor) -> Tensor:
        """Broadcast the last stage's x to all stages."""
        return x


class LayerCache:
    """The KV cache of one layer, or of one loop of a looped block, with room for `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.buffers: list[Tensor] = []
        """Each is a view of (batch, capacity, heads, size), and lies in memory head by head.

        A recurrent layer keeps its states here instead, each as (batch, two or more dimensions).
        """

    def extend(self, *new: Tensor) -> list[Tensor]:
        """Append tensors of (batch, new positions, heads, size), and return them for all positions so far.

        On a device that compiles each shape, it returns the whole buffers, and a mask hides the unused part.
        """
        static = hardware.backend(new[0].device).static_shapes
        if not self.buffers:
            shapes = [(len(x), x.shape[2], self.capacity, x.shape[3]) for x in new]
            allocate = new[0].new_zeros if static else new[0].new_empty
            self.buffers = [allocate(shape).transpose(1, 2) for shape in shapes]
        start, self.length = self.length, self.length + new[0].shape[1]
        if static:
            columns = torch.arange(start, self.length, device=new[0].device)
            return [kept.index_copy_(1, columns, x) for kept, x in zip(self.buffers, new, strict=True)]
        for kept, x in zip(self.buffers, new, strict=True):
            kept.narrow(1, start, x.shape[1]).copy_(x)
        return [kept.narrow(1, 0, self.length) for kept in self.buffers]


class KVCache:
    """The KV cache of a whole model, with room for `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.loops: int | None = None
        """This many loops filled the cache, and every later pass must run as many."""
        self.layers: dict[tuple[str, int], LayerCache] = defaultdict(lambda: LayerCache(capacity))
        """Each layer's cache is kept by the layer's key and the loop's number."""

    def keep_rows(self, rows: list[int]) -> None:
        for layer in self.layers.values():
            layer.buffers = [kept.transpose(1, 2)[rows].transpose(1, 2) for kept in layer.buffers]


@dataclass(frozen=True)
class Context:
    """What one layer needs to know about the current forward pass."""

    dtype: torch.dtype
    """Matmuls run in this dtype."""
    tp: TensorParallel
    rotary: ops.Rotary | None
    visible: ops.Visibility
    positions: Tensor | None = None
    """Each token's place in its document, as (batch or 1, length), for a layer that keeps a state."""
    query_scale: Tensor | None = None
    """This factor on the queries grows with the position, as (batch or 1, length, 1, 1)."""
    shared_kv: tuple[Tensor, Tensor] | None = None
    """These are an earlier layer's keys and values, for a layer that makes none of its own."""
    per_layer_input: Tensor | None = None
    """This is the layer's own embedding of each token, as (batch, length, its size)."""
    cp: ContextParallel = UNSPLIT
    """`visible` covers whole sequences, and all else is for this rank's slice of them."""


def layer_contexts(
    arch: Architecture,
    dtype: torch.dtype,
    tp: TensorParallel,
    shape: tuple[int, int],
    device: torch.device,
    positions: Tensor | None,
    cache: KVCache | None,
    shares_prompts: bool = False,
    cp: ContextParallel = UNSPLIT,
    has_fused_blocks: bool = False,
) -> list[Context]:
    """Return each layer's context for a batch of (rows, length), which follows what the cache holds."""
    start, length = cache.length if cache else 0, shape[1]
    static = hardware.backend(device).static_shapes
    columns = torch.arange(start, start + length, device=device)[None]
    places, query_scale = columns if positions is None else positions, None
    if arch.llama_4_scaling_beta:
        query_scale = (
            1 + arch.llama_4_scaling_beta * (cp.own(places) // arch.unscaled_length)[..., None, None].log1p()
        )

    @functools.cache
    def rotary(rope: Rope | None) -> ops.Rotary | None:
        if not rope:
            return None
        cos, sin = map(cp.own, rotary_angles(places, rope))
        return ops.prepared_rotary(cos, sin, arch.rope_interleaved, rope.head_size, has_fused_blocks)

    @functools.cache
    def visibility(window: int, head_size: int) -> ops.Visibility:
        if shares_prompts and positions is not None:
            earliest, gaps = _branch_bounds(columns, positions, window)
            return ops.bounded(earliest, head_size, bool(arch.attention_dropout), gaps)
        first_keys = None if positions is None else columns - positions
        if 0 < window < (cache.capacity if cache and static else start + length):
            nearest = (columns - window + 1).clamp(min=0).expand(shape)
            first_keys = nearest.contiguous() if first_keys is None else first_keys.maximum(nearest)
        if cache is None and first_keys is None and arch.changes_scores:
            first_keys = columns.new_zeros(shape)  # On a GPU, only the kernels for bounds can change scores.
        if cache is None and first_keys is not None:
            return ops.bounded(first_keys, head_size, bool(arch.attention_dropout))
        if cache is None or (first_keys is None and (start == 0 or length == 1) and not static):
            return ops.Visibility()
        keys = torch.arange(cache.capacity if static else start + length, device=device)
        mask = keys <= columns[:, None, :, None]
        mask = mask if first_keys is None else mask & (keys >= first_keys[:, None, :, None])
        return ops.Visibility(first_keys, mask=mask)

    @functools.cache
    def context(layer: int) -> Context:
        if arch.is_linear(layer):
            return Context(dtype, tp, None, ops.Visibility(), places)
        head_size = arch.smallest_head if arch.latent else arch.head_size(layer)
        visible = visibility(arch.window(layer), head_size)
        return Context(dtype, tp, rotary(arch.rope(layer)), visible, query_scale=query_scale, cp=cp)

    return list(map(context, arch.first_alike))


def _branch_bounds(columns: Tensor, positions: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """Return each token's earliest key and its gap, in rows where several answers follow one prompt.

    A position p that does not follow the last one starts a branch, which sees its document's first p tokens.
    The gap is the columns between those tokens and the branch, which hold other answers and are masked.
    """
    restarts = positions != F.pad(positions[:, :-1], (1, 0)) + 1
    document, branch = ((columns * starts).cummax(1).values for starts in (positions == 0, restarts))
    prompt_end = document + positions - (columns - branch)
    nearest = columns - window + 1
    first_keys = document
    if window:
        first_keys = torch.where(nearest >= branch, nearest, document + (positions - window + 1).clamp(min=0))
    return first_keys, torch.stack([prompt_end, branch], -1)
