"""What a block gets beside the residual stream: rotary angles, attention masks and the KV cache.

The single-process defaults of the tensor-parallel and pipeline interfaces are here too.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron import hardware
from isotron.config import Architecture
from isotron.kernels import ops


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


class PipelineLinks:
    """The links between pipeline stages in passes without gradients. This base class is for one stage."""

    first = last = True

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
        """Each is a view of (batch, capacity, heads, size), and lies in memory head by head."""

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


def layer_contexts(
    arch: Architecture,
    dtype: torch.dtype,
    tp: TensorParallel,
    shape: tuple[int, int],
    device: torch.device,
    positions: Tensor | None,
    cache: KVCache | None,
) -> list[Context]:
    """Return each layer's context for a batch of (rows, length), which follows what the cache holds."""
    start, length = cache.length if cache else 0, shape[1]
    static = hardware.backend(device).static_shapes
    columns = torch.arange(start, start + length, device=device)[None]
    rotary = None
    if arch.rotary:
        rotary = ops.prepared_rotary(
            *rotary_angles(columns if positions is None else positions, arch), arch.rope_interleaved
        )

    def visibility(window: int) -> ops.Visibility:
        first_keys = None if positions is None else columns - positions
        if 0 < window < (cache.capacity if cache and static else start + length):
            nearest = (columns - window + 1).clamp(min=0).expand(shape)
            first_keys = nearest.contiguous() if first_keys is None else first_keys.maximum(nearest)
        if cache is None and first_keys is not None:
            return ops.bounded(first_keys, arch.smallest_head, bool(arch.attention_dropout))
        if cache is None or (first_keys is None and (start == 0 or length == 1) and not static):
            return ops.Visibility()
        keys = torch.arange(cache.capacity if static else start + length, device=device)
        mask = keys <= columns[:, None, :, None]
        return ops.Visibility(
            mask=mask if first_keys is None else mask & (keys >= first_keys[:, None, :, None])
        )

    layers = range(arch.num_hidden_layers)
    by_window = {window: visibility(window) for window in set(map(arch.window, layers))}
    return [
        Context(dtype, tp, rotary if arch.has_rope(i) else None, by_window[arch.window(i)]) for i in layers
    ]


def rotary_angles(positions: Tensor, arch: Architecture) -> tuple[Tensor, Tensor]:
    """Return cos and sin, each (batch or 1, length, 1, pairs), for positions of (batch or 1, length)."""
    plain, scaling = frequencies(arch, positions.device), arch.rope_scaling
    used = _stretched(plain, positions, arch) if scaling.rope_type == "dynamic" else scaled(plain, arch)
    angles = positions[..., None, None].float() * used
    if scaling.rope_type != "yarn":
        return angles.cos(), angles.sin()
    length = scaling.attention_factor or 1 + math.log(scaling.factor) / 10
    return angles.cos() * length, angles.sin() * length


def frequencies(arch: Architecture, device: torch.device) -> Tensor:
    """Return each rotary pair's unscaled frequency, in radians per position."""
    size = arch.qk_rope_head_dim if arch.latent else arch.head_dim
    return 1.0 / arch.rope_theta ** (torch.arange(0, size, 2, device=device, dtype=torch.float32) / size)


def _stretched(plain: Tensor, positions: Tensor, arch: Architecture) -> Tensor:
    """Return dynamic NTK scaling's frequencies, (batch or 1, 1, 1, pairs), for each row's own length.

    Past the original length, the base grows so that the lowest frequency falls by `stretch`.
    """
    scaling = arch.rope_scaling
    assert scaling.original_max_position_embeddings
    excess = ((positions.amax(1).float() + 1) / scaling.original_max_position_embeddings - 1).clamp(min=0)
    stretch = 1 + scaling.factor * excess[:, None, None, None]
    return plain / stretch ** torch.linspace(0, 1, len(plain), device=plain.device)


def scaled(plain: Tensor, arch: Architecture) -> Tensor:
    """Apply RoPE scaling to the frequencies. Linear scaling lowers all, and the others spare high ones."""
    scaling, pairs = arch.rope_scaling, len(plain)
    if scaling.rope_type in ("default", "linear"):
        return plain / scaling.factor
    assert scaling.original_max_position_embeddings
    circles = scaling.original_max_position_embeddings / (2 * math.pi)
    if scaling.rope_type == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        slowed = (high - plain * circles) / (high - low)
    else:  # YaRN's ramp is over the pairs' numbers, between those that make beta_fast and beta_slow turns.
        low, high = (
            pairs * math.log(circles / n, arch.rope_theta) for n in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        slowed = (torch.arange(pairs, device=plain.device) - low) / (high - low or 0.001)
    return plain.lerp(plain / scaling.factor, slowed.clamp(0, 1))
