"""Builds the decoder that a config describes: with LoRA's adapters for training, or ready to generate."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from isotron.config import Architecture, SizedConfig
from isotron.config.lora import is_target
from isotron.hardware import total_memory
from isotron.kernels import gemv, ops
from isotron.kernels.packed import SMALLEST, Packed
from isotron.model.attention import Attention, ReusingAttention, SharingAttention
from isotron.model.block import Block
from isotron.model.decoder import Decoder
from isotron.model.fused_block import FusedBlock, can_fuse
from isotron.model.layers import MLP, Linear, Weighted
from isotron.model.linear_attention import GatedDeltaNet, ShortConv
from isotron.model.parameters import parameter_roles, weighted_modules
from isotron.roles import BLOCK_MATRICES, MATRICES, Role

IN_INTEGERS = ("int16", "int8")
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


def frozen_decoder(arch: Architecture, precision: str, device: torch.device) -> Decoder:
    """Build a model that only scores, with its matrices in the compute dtype. Its weights are not loaded."""
    _cast_matrices(model := Decoder(arch, precision).requires_grad_(False))
    return model.to_empty(device=device).train(False)


def decoder_to_generate(
    arch: Architecture, precision: str, device: torch.device, load: Callable[[Decoder], None]
) -> Decoder:
    """Build a model for inference, and `load` its weights.

    Decoding is bound by reading the weights, so each linear layer gets a GEMV, and the layers that share an
    input become views of one matrix. In int16 or int8, the GEMVs are on packed copies.
    """
    _cast_matrices(model := Decoder(arch, precision))
    model.to_empty(device=device).train(False)
    wholes = {layers[0]: _as_one_matrix(*layers) for layers in _grouped_by_input(model)}
    load(model)
    has_room = sum(weight.nbytes for weight in model.parameters()) < total_memory(device) / 3

    def make(weight: Tensor, bias: Tensor | None = None) -> gemv.Gemv:
        if precision in IN_INTEGERS and weight.numel() >= SMALLEST:
            return Packed(weight, bias, is_int8=precision == "int8")
        return (gemv.halved if has_room else gemv.sliced)(weight, bias)

    model.head_gemv = make(model.head.data)
    _use_gemvs(model, {first: make(*whole) for first, whole in wholes.items()})
    return model


@contextmanager
def ready_to_sample(model: Decoder, rows: int) -> Iterator[None]:
    """Give a model in training GEMVs for `rows` texts, on copies of its weights in the compute dtype.

    The weights must be whole on this rank, and stay as they are. Quantised ones get no copy.
    """

    def joined(*tensors: Tensor) -> Tensor:
        parts = [tensor.detach().to(model.compute_dtype) for tensor in tensors]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def make(layers: list[Linear]) -> gemv.Gemv:
        biases = [bias for layer in layers if (bias := layer.bias_as(model.compute_dtype)) is not None]
        weight = joined(*(layer.weight for layer in layers))
        if ops.packs(weight) and any(layer.lora_a for layer in layers):
            weight = joined(*(layer.merged() for layer in layers))
        return ops.fixed_linear(weight, joined(*biases) if biases else None, rows)

    try:
        # An earlier pipeline stage has no head, but needs a `head_gemv` to generate in inference mode too.
        model.head_gemv = torch.clone
        if model.pipeline_links.last:
            model.write_tuned_rows()
            model.head_gemv = ops.fixed_linear(joined(model.head), None, rows)
        _use_gemvs(
            model, {layers[0]: make(layers) for layers in _grouped_by_input(model) if not layers[0].quantized}
        )
        yield
    finally:
        drop_gemvs(model)


def packed_if_possible(model: Decoder, is_whole: bool) -> AbstractContextManager[None]:
    """Let a run in int16 generate on packed weights, if this rank holds the whole model."""
    is_possible = is_whole and model.head_gemv is None and ops.packs(model.head)
    return ready_to_sample(model, 1) if is_possible else nullcontext()


def _use_gemvs(model: Decoder, gemvs: dict[Linear, gemv.Gemv]) -> None:
    """Give the layers their GEMVs, and fuse what blocks can be. `gemvs` is keyed by a group's first layer."""
    for layers in (layers for layers in _grouped_by_input(model) if layers[0] in gemvs):
        multiply = gemvs[layers[0]]
        if len(layers) == 1:
            layers[0].gemv = multiply
        else:
            layers[0].joint_gemv = partial(_split, multiply, [len(layer.weight) for layer in layers])
        for layer in layers:
            layer.is_packed = isinstance(multiply, Packed)
    for block in model.modules():
        if isinstance(block, Block) and model.tp.size == 1 and can_fuse(block):
            matrices = [gemvs.get(layers[0]) for layers in _grouped_by_input(block)]
            if len(whole := [one for one in matrices if isinstance(one, Packed)]) == len(matrices):
                block.fused, model.has_fused_blocks = FusedBlock(block, whole), True


def _grouped_by_input(model: nn.Module) -> Iterator[list[Linear]]:
    """Yield the linear layers of built-in attention and MLPs, with those that read one input together."""
    for module in model.modules():
        # A plugin's subclass may call these layers in another way.
        if type(module) is Attention:
            yield list(filter(None, (module.q_proj, module.k_proj, module.v_proj)))
            yield from ([layer] for layer in filter(None, (module.q_gate, module.o_proj)))
        elif type(module) in _EACH_LAYER_ALONE:
            yield from ([child] for child in module.children() if isinstance(child, Linear))
        elif type(module) is MLP:
            yield list(filter(None, (module.gate_proj, module.up_proj)))
            yield [module.down_proj]


def drop_gemvs(model: Decoder) -> None:
    """Go back to the plain layers, which run forward hooks and follow every change of a weight."""
    model.head_gemv, model.has_fused_blocks = None, False
    for module in model.modules():
        if isinstance(module, Linear):
            module.gemv, module.joint_gemv, module.is_packed = None, None, False
        elif isinstance(module, Block):
            module.fused = None


def _split(multiply: gemv.Gemv, sizes: list[int], x: Tensor) -> list[Tensor]:
    return list(multiply(x).split_with_sizes(sizes, -1))


def _as_one_matrix(*layers: Linear) -> list[Tensor]:
    """Return one matrix and any bias for the layers, whose parameters become views of them, not copies."""
    wholes = []
    for kind in ("weight", "bias") if layers[0].bias is not None else ("weight",):
        parameters: list[nn.Parameter] = [getattr(layer, kind) for layer in layers]
        rows = list(map(len, parameters))
        wholes.append(layers[0].weight.new_empty(sum(rows), *parameters[0].shape[1:]))
        for parameter, view in zip(parameters, wholes[-1].split(rows), strict=True):
            parameter.data = view
    return wholes
