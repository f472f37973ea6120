"""Initial weights, as a function of the seed and each parameter's name, shape and role; and muP's rates."""

import math

import torch
from torch import Tensor

from isotron.config import Architecture
from isotron.model.decoder import Decoder, weighted_modules
from isotron.model.layers import Table, Weighted
from isotron.roles import Role
from isotron.seeds import derive_seed

_TRUNCATION_SIGMAS = 3


@torch.no_grad()
def initialise(model: Decoder, seed: int) -> None:
    for path, module in weighted_modules(model).items():
        module.weight.copy_(_draw(module, model.arch, derive_seed(seed, "init", f"{path}.weight")))
        if module.bias is not None:
            module.bias.fill_(module.bias_start)
    for router in model.routers().values():
        router.reset()


def rate_multipliers(model: Decoder) -> dict[str, float]:
    """Under muP, each matrix's rate is multiplied by its fan-out over its fan-in."""
    modules = weighted_modules(model) if model.arch.mup else {}
    return {f"{path}.weight": _spread(module) for path, module in modules.items() if _is_matrix(module)}


def _is_matrix(module: Weighted) -> bool:
    return module.weight.ndim > 1 and not isinstance(module, Table)


def _spread(module: Weighted) -> float:
    return (module.fan_out or module.weight.shape[-2]) / module.weight.shape[-1]


def _draw(module: Weighted, arch: Architecture, seed: int) -> Tensor:
    """Drawn on the CPU, since each kind of device has random numbers of its own."""
    shape, role = module.weight.shape, module.role
    if role in (Role.GAIN, Role.INJECTION) or (role == Role.OUTPUT and arch.init_output == "zero"):
        return torch.full(shape, module.start)
    std = arch.initializer_range
    if arch.mup:  # Yang, Simon and Bernstein, "A Spectral Condition for Feature Learning".
        std = math.sqrt(min(1, _spread(module)) / shape[-1]) if _is_matrix(module) else 1.0
    if role == Role.OUTPUT and arch.init_output == "scaled":
        std /= math.sqrt(2 * arch.num_hidden_layers)
    generator = torch.Generator().manual_seed(seed)
    if arch.init == "truncated_normal":
        bound = _TRUNCATION_SIGMAS * std
        return torch.nn.init.trunc_normal_(torch.empty(shape), 0, std, -bound, bound, generator)
    return torch.empty(shape).normal_(0, std, generator=generator)
