"""One new token through a block in few calls, for a model that is loaded to generate.

A token's arithmetic is bound by reading the weights, and each small call between two such reads finds the
processor's caches cold. So projections that share an input become one matrix, and nothing is looked up twice.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.hardware import total_memory
from isotron.model.attention import GroupedAttention
from isotron.model.block import Block, Extras
from isotron.model.context import Context
from isotron.model.decoder import Decoder
from isotron.model.kv_cache import Slot
from isotron.model.layers import MLP, Linear, Norm
from isotron.model.thin import halved_matmul, sliced_matmul

Function = Callable[[Tensor], Tensor]


def prepare_decoding(model: Decoder) -> None:
    """Before the weights are loaded. Once it has generated, they must not change."""
    roomy = sum(weight.nbytes for weight in model.parameters()) < total_memory(model.head.device) / 3
    matmul = halved_matmul if roomy else sliced_matmul
    model.head_matmul = matmul(model.head.data)
    for block in model.modules():
        if isinstance(block, Block) and isinstance(block.self_attn, GroupedAttention):
            block.forward = _Step(block, block.self_attn, partial(_joined, matmul))  # type: ignore[method-assign]


def _joined(matmul: Callable[..., Function], *parts: Linear | None) -> Function:
    """The parts' parameters become views of one matrix, so that there is no second copy."""
    present, wholes = list(filter(None, parts)), []
    for kind in ("weight", "bias") if present[0].bias is not None else ("weight",):
        parameters = [getattr(part, kind) for part in present]
        rows = [len(parameter) for parameter in parameters]
        wholes.append(
            parameters[0].new_empty(sum(rows), *parameters[0].shape[1:], dtype=present[0].weight.dtype)
        )
        for parameter, view in zip(parameters, wholes[-1].split(rows), strict=True):
            parameter.data = view
    return matmul(*wholes)


def _norm(norm: Norm | None) -> Function:
    if norm is None or norm.centred or not norm.weight.is_cpu:
        return norm.forward if norm else lambda x: x
    norm_weight, root = norm.weight.data, len(norm.weight) ** 0.5
    floor, zero = torch.tensor(root * norm.eps**0.5), torch.zeros(())

    def normalised(x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).hypot_(floor)
        return torch.addcdiv(zero, x, length, value=root).mul_(norm_weight)

    return normalised


class _Step:
    def __init__(self, block: Block, attention: GroupedAttention, joined: Callable[..., Function]) -> None:
        self.block, self.attention, mlp = block, attention, block.mlp
        self.first_norm = _norm(block.input_layernorm)
        self.second_norm = _norm(block.post_attention_layernorm)
        self.head_norms = attention.q_norm and (_norm(attention.q_norm), _norm(attention.k_norm))
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self.heads = [len(part.weight) // attention.head_dim for part in projections]
        self.qkv, self.out = joined(*projections), joined(attention.o_proj)
        self.mlp = _dense(mlp, joined) if isinstance(mlp, MLP) else lambda x: mlp(x[:, None])[0][:, 0]

    def __call__(self, x: Tensor, context: Context, slot: Slot | None = None) -> tuple[Tensor, Extras]:
        if slot is None or x.shape[1] > 1 or torch.is_grad_enabled() or self.block.training:
            return Block.forward(self.block, x, context, slot)
        attention = self.attention
        queries, keys, _ = self.heads
        rows = x.shape[0]
        x = x.view(rows, -1)
        heads = self.qkv(self.first_norm(x).to(context.dtype)).view(rows, 1, -1, attention.head_dim)
        qk, v = heads.split_with_sizes([queries + keys, keys], 2)
        if self.head_norms:
            pairs = zip(self.head_norms, qk.split_with_sizes([queries, keys], 2), strict=True)
            qk = torch.cat([norm(part) for norm, part in pairs], 2)
        q, k = attention.placed(qk, context).split_with_sizes([queries, keys], 2)
        k, v = slot.extend(k.transpose(1, 2), v.transpose(1, 2))
        scale = attention.head_dim**-0.5 * (attention.extra_scale or 1)
        by_group = q.view(rows, keys, -1, attention.head_dim)
        mixed = F.scaled_dot_product_attention(by_group, k, v, context.mask, scale=scale)
        x = x + self.out(mixed.reshape(rows, -1))
        return x.add_(self.mlp(self.second_norm(x).to(context.dtype)))[:, None], {}


def _dense(mlp: MLP, joined: Callable[..., Function]) -> Function:
    up = joined(mlp.gate_proj, mlp.up_proj)
    down = joined(mlp.down_proj)
    activation = mlp.activation
    if mlp.gate_proj is None:
        return lambda x: down(activation(up(x)))

    def gated(x: Tensor) -> Tensor:
        gate, value = up(x).chunk(2, 1)
        return down(activation(gate).mul_(value))

    return gated
