"""What a parameter is for. Initialisation, optimizer groups and weight decay read this, never a name."""

from enum import StrEnum


class Role(StrEnum):
    EMBEDDING = "embedding"
    POSITION = "position"
    HIDDEN = "hidden"
    """A matrix that reads the residual stream: q, k, v, gate and up."""
    LATENT = "latent"
    """A matrix that makes a latent, which all heads read."""
    OUTPUT = "output"
    """A matrix that writes to the residual stream."""
    HEAD = "head"
    ROUTER = "router"
    """What weighs experts or loops against each other: a router, a shared expert's gate, the halting head."""
    ADAPTER = "adapter"
    """The low-rank weights that tell a looped block's loops apart."""
    LORA = "lora"
    """What is trained on top of frozen weights."""
    INJECTION = "injection"
    """How much of its state and its input each loop carries on."""
    GAIN = "gain"
    BIAS = "bias"
    OTHER = "other"
    """A plugin's tensor of two or more dimensions that is not a linear layer's weight in a block."""


BLOCK_MATRICES = (Role.HIDDEN, Role.LATENT, Role.OUTPUT)
"""The blocks' weights that are used only in matmuls of the compute dtype. Muon updates these."""
MATRICES = (Role.HIDDEN, Role.OUTPUT, Role.EMBEDDING, Role.HEAD)
"""The large weights. Unless they are trained, they need no copy in fp32."""
