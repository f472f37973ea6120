"""The decoder that all model families share, with its layers and its parameters."""

from isotron.model.decoder import Decoder
from isotron.model.parameters import initialise, parameter_roles

__all__ = ["Decoder", "initialise", "parameter_roles"]
