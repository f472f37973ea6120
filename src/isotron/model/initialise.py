"""Initial weights, as a function of the seed and each parameter's name, shape and role."""

import math

import torch
from torch import Tensor

from isotron.config import Architecture
from isotron.model.decoder import Decoder, parameter_roles
from isotron.roles import Role
from isotron.seeds import derive_seed

_TRUNCATION_SIGMAS = 3


@torch.no_grad()
def initialise(model: Decoder, seed: int) -> None:
    roles = parameter_roles(model)
    for name, parameter in model.named_parameters():
        parameter.copy_(_draw(parameter.shape, roles[name], model.arch, derive_seed(seed, "init", name)))


def _draw(shape: torch.Size, role: Role, arch: Architecture, seed: int) -> Tensor:
    """Drawn on the CPU, since each kind of device has random numbers of its own."""
    if role == Role.GAIN:
        return torch.ones(shape)
    if role == Role.BIAS or (role == Role.OUTPUT and arch.init_output == "zero"):
        return torch.zeros(shape)
    std = arch.initializer_range
    if role == Role.OUTPUT and arch.init_output == "scaled":
        std /= math.sqrt(2 * arch.num_hidden_layers)
    generator = torch.Generator().manual_seed(seed)
    if arch.init == "truncated_normal":
        bound = _TRUNCATION_SIGMAS * std
        return torch.nn.init.trunc_normal_(torch.empty(shape), 0, std, -bound, bound, generator)
    return torch.empty(shape).normal_(0, std, generator=generator)
