"""What a parameter is for. Initialisation, optimizer groups and weight decay read this, never a name."""

from enum import StrEnum


class Role(StrEnum):
    EMBEDDING = "embedding"
    POSITION = "position"
    HIDDEN = "hidden"
    """A matrix that reads the residual stream: q, k, v, gate and up."""
    OUTPUT = "output"
    """A matrix that writes to the residual stream."""
    HEAD = "head"
    GAIN = "gain"
    BIAS = "bias"
