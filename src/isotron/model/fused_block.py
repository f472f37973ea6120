"""Runs blocks of the usual parts on new tokens in one call of a CPU kernel, where Python would dominate."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from isotron.kernels import ops, packed
from isotron.kernels.packed import BlockFields, DecodeStep, NormFields, Packed
from isotron.model.attention import Attention
from isotron.model.block import Block
from isotron.model.context import Context, KVCache, LayerCache
from isotron.model.layers import MLP, LayerNorm, Linear, RMSNorm, Weighted, is_plain

_KNOWN = (Attention, MLP, Linear, RMSNorm, LayerNorm, Weighted)


def can_fuse(block: Any) -> bool:
    """Say whether the kernel computes this block. Any other runs its own code, on the same packed weights."""
    if type(block) is not Block or type(block.self_attn) is not Attention or type(block.mlp) is not MLP:
        return False
    parts = (part for part in block.modules() if part is not block)
    if not all(type(part) in _KNOWN and is_plain(part, type(part)) for part in parts):
        return False
    attention = block.self_attn
    unusual = (
        *(block.is_parallel, block.side_experts, block.per_layer, block.layer_scalar is not None),
        *(attention.interleaved, attention.soft_cap, attention.sinks, attention.clip, attention.q_gate),
        *(attention.value_norm_eps is not None, not attention.v_proj, not block.input_layernorm),
    )
    return ops.fused_kind(block.mlp.activation) is not None and not any(unusual)


def _norms(block: Any) -> tuple[Any, ...]:
    return (
        *(block.input_layernorm, block.attention_output_norm),
        *(block.post_attention_layernorm, block.mlp_output_norm),
        *(block.self_attn.q_norm, block.self_attn.k_norm),
    )


class FusedBlock:
    """A block's stand-in for one new token of each text. It does not follow later changes to the weights."""

    def __init__(self, block: Any, matrices: list[Packed]) -> None:
        """`matrices` are those of q, k and v together, of o, of any gate and up together, and of down."""
        attention, self._kept = block.self_attn, list[object](matrices)
        size = attention.head_dim
        self.fields = BlockFields(
            *(matrix.fields for matrix in matrices),
            *map(self._described, _norms(block)),
            len(attention.q_proj.weight) // size,
            len(attention.k_proj.weight) // size,
            size,
            ops.fused_kind(block.mlp.activation),
            attention.extra_scale * size**-0.5,
            block.multiplier,
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It never changes, and its pointers cannot be copied.

    def _described(self, norm: RMSNorm | LayerNorm | None) -> NormFields:
        if norm is None:
            return NormFields()
        given = norm.scale() if isinstance(norm, RMSNorm) else norm.weight, norm.bias
        self._kept += (copies := [x if x is None else x.detach().to(torch.float32, copy=True) for x in given])
        weight, bias = (x if x is None else x.data_ptr() for x in copies)
        return NormFields(weight, bias, isinstance(norm, LayerNorm), norm.eps)

    def __call__(self, x: Tensor, context: Context, cache: LayerCache) -> Tensor | None:
        return _decode([self], x, [context], [cache])


def decode_all(layers: nn.ModuleDict, x: Tensor, contexts: list[Context], cache: KVCache) -> Tensor | None:
    """Run all of a model's layers in one call if all are fused and have no hook, or else return None.

    Reading a block's weights empties the CPU's caches, so Python between two blocks is several times slower.
    """
    blocks: list[Any] = [layer.fused if is_plain(layer, Block) else None for layer in layers.values()]
    if len(blocks) != len(contexts) or not all(blocks):
        return None
    return _decode(blocks, x, contexts, [cache.layers[key, 0] for key in layers])


def _decode(
    blocks: list[FusedBlock], x: Tensor, contexts: list[Context], caches: list[LayerCache]
) -> Tensor | None:
    """Return the residual stream after the blocks, or None if this call is not one for the kernel."""
    steps = []
    for block, context, cache in zip(blocks, contexts, caches, strict=True):
        if not cache.buffers or context.query_scale is not None or isinstance(context.rotary, Tensor):
            return None
        first_keys = context.visible.first_keys
        steps.append(DecodeStep(block.fields, context.rotary, first_keys, cache.buffers, cache.length + 1))
    for cache in caches:
        cache.length += 1
    return packed.decode(x, steps)
