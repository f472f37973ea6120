"""The angles of rotary positions, under each kind of RoPE scaling."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.config.architecture import Rope


def rotary_angles(positions: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
    """Return cos and sin, each (batch or 1, length, 1, pairs), for positions of (batch or 1, length)."""
    by_length = {"dynamic": _dynamic_frequencies, "longrope": _longrope_frequencies}.get(
        rope.scaling.rope_type
    )
    plain = frequencies(rope, positions.device)
    angles = positions[..., None, None].float() * (
        by_length(plain, positions, rope) if by_length else scaled(plain, rope)
    )
    if (factor := magnitude(rope)) == 1:
        return angles.cos(), angles.sin()
    return angles.cos() * factor, angles.sin() * factor


def magnitude(rope: Rope) -> float:
    """Return the factor on cos and sin, by which YaRN and LongRoPE sharpen attention."""
    scaling = rope.scaling
    if scaling.rope_type == "yarn":
        return scaling.attention_factor or 1 + math.log(scaling.factor) / 10
    if scaling.rope_type == "longrope":
        original = max(2, scaling.original_max_position_embeddings or 0)
        return scaling.attention_factor or math.sqrt(1 + math.log(scaling.factor, original))
    return 1


def _longrope_frequencies(plain: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """Return LongRoPE's frequencies, (batch or 1, length, 1, pairs), by each document's length."""
    scaling, length = rope.scaling, positions.shape[1]
    assert scaling.original_max_position_embeddings
    ends_here = F.pad(positions[:, 1:], (0, 1)) == 0
    ends = torch.where(ends_here, torch.arange(length, device=positions.device), length)
    last_positions = positions.gather(1, ends.flip(1).cummin(1).values.flip(1))
    is_long = last_positions >= scaling.original_max_position_embeddings
    short, long = _factors(scaling.short_factor, scaling.long_factor, plain.device)
    return plain / torch.where(is_long[..., None, None], long, short)


@cache
@torch.inference_mode(False)
def _factors(short: tuple[float, ...], long: tuple[float, ...], device: torch.device) -> Tensor:
    """Put LongRoPE's factors on the device once, since a copy from the host would stall each micro-batch."""
    return torch.tensor([short, long], device=device)


def frequencies(rope: Rope, device: torch.device) -> Tensor:
    """Return each rotary pair's unscaled frequency, in radians per position."""
    size = rope.size
    return 1.0 / rope.theta ** (torch.arange(0, size, 2, device=device, dtype=torch.float32) / size)


def _dynamic_frequencies(plain: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """Return dynamic NTK scaling's frequencies, (batch or 1, 1, 1, pairs), for each row's own length.

    Past the original length, the base grows so that the lowest frequency falls by `stretch`.
    """
    scaling = rope.scaling
    assert scaling.original_max_position_embeddings
    excess = ((positions.amax(1).float() + 1) / scaling.original_max_position_embeddings - 1).clamp(min=0)
    stretch = 1 + scaling.factor * excess[:, None, None, None]
    return plain / stretch ** torch.linspace(0, 1, len(plain), device=plain.device)


def scaled(plain: Tensor, rope: Rope) -> Tensor:
    """Apply RoPE scaling to the frequencies. Linear scaling lowers all, and the others spare high ones."""
    scaling, pairs = rope.scaling, len(plain)
    if scaling.rope_type in ("default", "linear"):
        return plain / scaling.factor
    if scaling.rope_type == "proportional":  # The lower frequencies become 0.
        turning = int(scaling.partial_rotary_factor * pairs)
        return F.pad(plain[:turning], (0, pairs - turning)) / scaling.factor
    assert scaling.original_max_position_embeddings
    circles = scaling.original_max_position_embeddings / (2 * math.pi)
    if scaling.rope_type == "llama3":
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        slowed = (high - plain * circles) / (high - low)
    else:  # YaRN's ramp is over the pairs' numbers, between those that make beta_fast and beta_slow turns.
        low, high = (
            pairs * math.log(circles / n, rope.theta) for n in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        slowed = (torch.arange(pairs, device=plain.device) - low) / (high - low or 0.001)
    return plain.lerp(plain / scaling.factor, slowed.clamp(0, 1))
