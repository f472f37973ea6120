"""LoRA: a decoder's weights frozen, with low-rank adapters on its projections."""

import torch
from torch import nn

from isotron.config import Architecture, Config, either, settled
from isotron.model.decoder import Decoder, weighted_modules
from isotron.model.layers import Linear, Weighted
from isotron.roles import MATRICES, Role


def decoder_of(config: Config, precision: str = "fp32") -> Decoder:
    """The model that a config trains, on the meta device. Frozen matrices have the compute dtype."""
    model = Decoder(Architecture.of(config.model), precision)
    lora = config.lora
    if not lora.rank:
        return model
    model.requires_grad_(False)
    for module in weighted_modules(model).values():
        if module.role in MATRICES:
            module.weight = nn.Parameter(torch.empty_like(module.weight, dtype=model.compute_dtype), False)
        if isinstance(module, Linear) and module.role in lora.targets:
            outputs, inputs = module.weight.shape
            module.lora_a = Weighted((lora.rank, inputs), Role.LORA, start=1.0)
            module.lora_b = Weighted((outputs, lora.rank), Role.LORA)
            module.lora_scale = settled(lora.alpha) / lora.rank
    model.tuned_ids = either(lora.tokens, ())
    for table in (model.embed_tokens, model.lm_head):
        if table and model.tuned_ids:
            table.tuned_rows = Weighted((len(model.tuned_ids), model.arch.hidden_size), Role.LORA)
    return model
