"""Builds the decoder that a config describes: with LoRA's adapters for training, or ready to generate."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from isotron.config import Architecture, SizedConfig
from isotron.config.lora import is_target
from isotron.hardware import total_memory
from isotron.kernels import gemv
from isotron.model.attention import Attention, ReusingAttention, SharingAttention
from isotron.model.decoder import Decoder
from isotron.model.layers import MLP, Linear, Weighted
from isotron.model.linear_attention import GatedDeltaNet, ShortConv
from isotron.model.parameters import parameter_roles, weighted_modules
from isotron.roles import BLOCK_MATRICES, MATRICES, Role

_EACH_LAYER_ALONE = (SharingAttention, ReusingAttention, GatedDeltaNet, ShortConv)


def decoder_of(config: SizedConfig, precision: str = "fp32") -> Decoder:
    """Build the model that a config trains, on the meta device."""
    model, lora = Decoder(config.model, precision), config.lora
    if not lora.rank:
        return model
    _cast_matrices(model.requires_grad_(False))
    for path, module in weighted_modules(model).items():
        name = path.rpartition(".")[2]
        if isinstance(module, Linear) and is_target(lora.targets, name, module.role, model.arch.family):
            outputs, inputs = module.weight.shape
            module.lora_a = Weighted((lora.rank, inputs), Role.LORA, start=1.0)
            module.lora_b = Weighted((outputs, lora.rank), Role.LORA)
            module.lora_scale, module.lora_dropout = lora.alpha / lora.rank, lora.dropout
    model.tuned_ids = lora.tokens
    for embedding in (model.embed_tokens, model.lm_head):
        if embedding and model.tuned_ids:
            embedding.tuned_rows = Weighted((len(model.tuned_ids), model.arch.hidden_size), Role.LORA)
    return model


def quantizable(model: Decoder) -> list[str]:
    """Return the names of the weights that QLoRA quantises. Embeddings, routers and norms are not."""
    return [
        f"{path}.weight" for path, module in weighted_modules(model).items() if module.role in BLOCK_MATRICES
    ]


def _cast_matrices(model: Decoder) -> None:
    """Keep the large weights in the compute dtype, since they need no fp32 copy unless they are trained."""
    for name, role in parameter_roles(model).items():
        if role in MATRICES:
            weight = model.get_parameter(name)
            weight.data = torch.empty_like(weight, dtype=model.compute_dtype)


def decoder_to_generate(arch: Architecture, precision: str, device: torch.device) -> Decoder:
    """Build a model for inference, whose weights are still to be loaded.

    Decoding is bound by reading the weights, so each linear layer gets a GEMV, and the layers that
    share an input become views of one matrix.
    """
    _cast_matrices(model := Decoder(arch, precision))
    model.to_empty(device=device).train(False)
    has_room = sum(weight.nbytes for weight in model.parameters()) < total_memory(device) / 3
    use_gemvs(model, gemv.halved if has_room else gemv.sliced)
    return model


def use_gemvs(model: Decoder, make: Callable[..., gemv.Gemv]) -> None:
    """Give the head and the built-in attention and MLP layers the GEMVs that `make` builds."""
    model.head_gemv = make(model.head.data)
    for module in model.modules():
        # A plugin's subclass may call these layers in another way.
        if type(module) is Attention:
            _join(make, *filter(None, (module.q_proj, module.k_proj, module.v_proj)))
            for layer in filter(None, (module.q_gate, module.o_proj)):
                _alone(make, layer)
        elif type(module) in _EACH_LAYER_ALONE:
            for child in module.children():
                if isinstance(child, Linear):
                    _alone(make, child)
        elif type(module) is MLP:
            if module.gate_proj:
                _join(make, module.gate_proj, module.up_proj)
            else:
                _alone(make, module.up_proj)
            _alone(make, module.down_proj)


def drop_gemvs(model: Decoder) -> None:
    """Go back to the plain layers, which run forward hooks and follow every change of a weight."""
    model.head_gemv = None
    for module in model.modules():
        if isinstance(module, Linear):
            module.gemv = module.joint_gemv = None


def _alone(make: Callable[..., gemv.Gemv], layer: Linear) -> None:
    layer.gemv = _as_one_matrix(make, layer)


def _join(make: Callable[..., gemv.Gemv], *layers: Linear) -> None:
    sizes = [len(layer.weight) for layer in layers]
    layers[0].joint_gemv = partial(_split, _as_one_matrix(make, *layers), sizes)


def _split(multiply: gemv.Gemv, sizes: list[int], x: Tensor) -> list[Tensor]:
    return list(multiply(x).split_with_sizes(sizes, -1))


def _as_one_matrix(make: Callable[..., gemv.Gemv], *layers: Linear) -> gemv.Gemv:
    """Return one GEMV for the layers. Their parameters become views of its matrix and bias, not copies."""
    wholes = []
    for kind in ("weight", "bias") if layers[0].bias is not None else ("weight",):
        parameters: list[nn.Parameter] = [getattr(layer, kind) for layer in layers]
        rows = list(map(len, parameters))
        wholes.append(layers[0].weight.new_empty(sum(rows), *parameters[0].shape[1:]))
        for parameter, view in zip(parameters, wholes[-1].split(rows), strict=True):
            parameter.data = view
    return make(*wholes)
