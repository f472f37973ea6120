"""One decoder and its parts, its initialisation, its loss and its cost."""

from isotron.model.decoder import Decoder, parameter_roles
from isotron.model.initialise import initialise

__all__ = ["Decoder", "initialise", "parameter_roles"]
