"""Rewrites a decoder as another that computes the same logits, for formats that lack some of our settings."""

from dataclasses import replace

import torch

from isotron.config import Architecture
from isotron.model import Decoder
from isotron.model.attention import GroupedAttention
from isotron.model.rotary import half_split


@torch.no_grad()
def converted(model: Decoder, arch: Architecture) -> Decoder:
    """The result takes over the model's tensors.

    `arch` may add weights, which become zeros, pair rotary features the other way, and lack muP's scale.
    """
    old = model.arch
    for attention in (module for module in model.modules() if isinstance(module, GroupedAttention)):
        if old.mup and not arch.mup:
            for parameter in (attention.q_norm or attention.q_proj).parameters():
                parameter.mul_(old.head_dim**-0.5)
        if old.rope_interleaved != arch.rope_interleaved:
            order = half_split(torch.arange(old.head_dim))
            order = order if old.rope_interleaved else order.argsort()
            parts = attention.q_proj, attention.k_proj, attention.q_norm, attention.k_norm
            for part in filter(None, parts):
                for parameter in part.parameters():
                    by_head = parameter.unflatten(0, (-1, old.head_dim))
                    by_head.copy_(by_head[:, order])
    result = Decoder(replace(arch, dropout=old.dropout))
    have = model.state_dict()
    tensors = {name: have.pop(name, None) for name in result.state_dict()}
    assert not have, f"the conversion would lose {list(have)}"
    zeros = {name: torch.zeros(t.shape) for name, t in result.state_dict().items() if tensors[name] is None}
    result.load_state_dict(tensors | zeros, assign=True)
    return result.train(False)
