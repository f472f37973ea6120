"""The roles of parameters. Initialisation, optimizer groups and weight decay go by role, never by name."""

from enum import StrEnum


class Role(StrEnum):
    """What a parameter does in the model."""

    EMBEDDING = "embedding"
    POSITION = "position"
    HIDDEN = "hidden"
    """A matrix that reads the residual stream: q, k, v, gate and up."""
    LATENT = "latent"
    """A matrix that tensor parallelism does not split, such as a down-projection of latent attention."""
    OUTPUT = "output"
    """A matrix that writes to the residual stream."""
    HEAD = "head"
    ROUTER = "router"
    """A weight that chooses among experts or loops: a router, a shared expert's gate or the halting head."""
    ADAPTER = "adapter"
    """The low-rank weights that make each iteration of a looped block differ."""
    LORA = "lora"
    """The LoRA weights that are trained on top of a frozen model."""
    INJECTION = "injection"
    """The weights that set how much of its state and of its input a looped block carries into each loop."""
    NORM_WEIGHT = "gain"
    """A norm weight, or a plugin's vector that is not a bias."""
    BIAS = "bias"
    """A bias, or a number for each head: an attention sink, or one of Gated DeltaNet's decay parameters."""
    OTHER = "other"
    """A tensor of two or more dimensions that is not a linear layer's weight in a block, such as a filter."""


BLOCK_MATRICES = (Role.HIDDEN, Role.LATENT, Role.OUTPUT)
"""The roles of block weights that are used only in matmuls of the compute dtype. Muon updates these."""
MATRICES = (Role.HIDDEN, Role.OUTPUT, Role.EMBEDDING, Role.HEAD)
"""The roles of the large weights, which need no fp32 copy unless they are trained."""
