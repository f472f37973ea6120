"""Data parallelism and ZeRO, all through FSDP2. Without ZeRO, a shard is the whole weight."""

import warnings
from typing import Any

from isotron.model import Decoder
from isotron.model.experts import Experts
from isotron.parallel.team import Team


def shard(model: Decoder, team: Team) -> None:
    """Each layer is gathered as one. The embedding and the head, which may be tied, are gathered together."""
    from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

    # A layer's extras are views, and nothing changes them in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    layout = team.layout
    mesh = _mesh(team, layout.dp, layout.shard_size, layout.tp)
    # A pipeline would gather each layer again for every micro-batch.
    options: dict[str, Any] = {"reshard_after_forward": layout.zero == 3 and layout.pp == 1}
    stacks = [module for module in model.modules() if isinstance(module, Experts)] if layout.ep > 1 else []
    if 1 < layout.ep < layout.dp:
        among = _mesh(team, layout.dp // layout.ep, layout.expert_shard_size, layout.ep * layout.tp)
        for experts in stacks:
            fully_shard(experts, mesh=among, **options)
    elif stacks:  # No other rank has these experts.
        options["ignored_params"] = {weight for experts in stacks for weight in experts.parameters()}
    for layer in model.layers.values():
        fully_shard(layer, mesh=mesh, **options)
    options["reshard_after_forward"] = False
    fully_shard(model, mesh=mesh, **options)
    for method in ("next_logits", "target_scores"):
        register_fsdp_forward_method(model, method)
    for module in model.modules():
        if isinstance(module, FSDPModule):  # The loss is divided by the global count already.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def _mesh(team: Team, replicas: int, shard_size: int, inner: int) -> Any:
    """FSDP's mesh: groups of `shard_size` replicas share the weights, and the groups copy each other."""
    wanted = ("shard",) if replicas == shard_size else ("copy", "shard")
    return team.mesh(
        *wanted, stage=team.layout.pp, copy=replicas // shard_size, shard=shard_size, inner=inner
    )


def before_micro_batch(model: Any, zero: int, last: bool) -> None:
    """Whatever a ZeRO level has memory for is kept until the step's last micro-batch."""
    model.set_requires_gradient_sync(last or zero >= 2)
    model.set_requires_all_reduce(last)
    model.set_reshard_after_backward(last or zero == 3)
    model.set_is_last_backward(last)
