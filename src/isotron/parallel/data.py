"""Data parallelism and ZeRO, through FSDP2. Without ZeRO, a shard is the whole weight.

Weights are all-gathered in the compute dtype, and gradients are summed in fp32.
"""

import warnings
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from isotron.model import Decoder
from isotron.model.moe import Experts
from isotron.model.recurrence import Loop
from isotron.parallel.groups import ProcessGroups


def shard(model: Decoder, groups: ProcessGroups, whole: set[str]) -> None:
    """Apply FSDP with each layer as one unit, and the embedding and head, which may be tied, as another.

    FSDP leaves the parameters that are named in `whole` alone.
    """
    from torch.distributed.fsdp import (
        FSDPModule,
        MixedPrecisionPolicy,
        fully_shard,
    )

    # A layer's extras are views, and nothing changes them in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    layout = groups.layout
    mesh = _mesh(groups, layout.replicas, layout.shard_size, layout.tp)
    options: dict[str, Any] = {
        # A pipeline would gather each layer again for every micro-batch.
        "reshard_after_forward": layout.zero == 3 and layout.pp == 1,
        "mp_policy": MixedPrecisionPolicy(model.compute_dtype, torch.float32, cast_forward_inputs=False),
        "ignored_params": {weight for name, weight in model.named_parameters() if name in whole},
    }
    stacks = [module for module in model.modules() if isinstance(module, Experts)] if layout.ep > 1 else []
    if 1 < layout.ep < layout.replicas:
        among = _mesh(groups, layout.replicas // layout.ep, layout.expert_shard_size, layout.ep * layout.tp)
        for experts in stacks:
            fully_shard(experts, mesh=among, **options)
    else:  # No other rank has these experts.
        options["ignored_params"] |= {weight for experts in stacks for weight in experts.parameters()}
    layers: list[Any] = list(model.layers.values())
    for layer in layers:
        fully_shard(layer, mesh=mesh, **options)
    for layer, following in pairwise(layers):  # The next all-gather starts before this layer computes.
        layer.set_modules_to_forward_prefetch([following])
    options["reshard_after_forward"] = False  # The objective uses the head after the forward pass.
    fully_shard(model, mesh=mesh, **options)
    if model.compute_dtype != torch.float32:
        _sum_repeated_uses_in_fp32(model)
    for module in model.modules():
        if isinstance(module, FSDPModule):  # The loss is divided by the global count already.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)


def _sum_repeated_uses_in_fp32(model: Decoder) -> None:
    """Accumulate gradients in fp32 for weights that are used repeatedly in one pass.

    The head's chunks, a tied embedding and a block's loops each add several terms to one gradient.
    """
    from torch.distributed.fsdp import FSDPModule

    def widen(parts: list[nn.Module], *_: Any) -> None:
        for weight in (weight for part in parts for weight in part.parameters()):
            if weight.requires_grad and weight.dtype != torch.float32:
                weight.grad_dtype = torch.float32

    # These hooks run after FSDP's, and so see the gathered parameters.
    embeddings: list[nn.Module] = [
        embedding for embedding in (model.embed_tokens, model.lm_head) if embedding
    ]
    embeddings += [model.per_layer_inputs.embedding] if model.per_layer_inputs else []
    model.register_forward_pre_hook(partial(widen, embeddings))
    for loop in (layer for layer in model.layers.values() if isinstance(layer, Loop)):
        # The loop, and any experts that are gathered on their own. No hook may lie in a compiled block.
        for part in (module for module in loop.modules() if isinstance(module, FSDPModule)):
            part.register_forward_pre_hook(partial(widen, [part]))


def _mesh(groups: ProcessGroups, replicas: int, shard_size: int, inner: int) -> Any:
    """Return FSDP's mesh, which shards within groups of `shard_size` ranks and replicates across them."""
    wanted = ("shard",) if replicas == shard_size else ("replicate", "shard")
    return groups.mesh(
        *wanted, pp=groups.layout.pp, replicate=replicas // shard_size, shard=shard_size, inner=inner
    )


def before_micro_batch(model: Any, zero: int, last: bool) -> None:
    """Defer FSDP's reductions and resharding to the step's last micro-batch, as the ZeRO level allows."""
    model.set_requires_gradient_sync(last or zero >= 2)
    model.set_requires_all_reduce(last)
    model.set_reshard_after_backward(last or zero == 3)
    model.set_is_last_backward(last)


def before_a_schedule(model: Any) -> None:
    """Defer FSDP's reductions and resharding, which a pipeline's schedule asks for at its end."""
    model.set_requires_gradient_sync(False)
    model.set_reshard_after_backward(False)
    model.set_is_last_backward(False)
