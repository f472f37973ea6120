"""The one decoder. A family is a choice among its parts."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron.config import Architecture
from isotron.model.attention import Attention, Context, KVCache
from isotron.model.flex import flex_obstacle, flex_within_documents
from isotron.model.layers import MLP, Norm, Table, Weighted
from isotron.model.loss import ChunkGradient, chunk_gradient, scaled_loss, summed_loss
from isotron.model.rotary import rotary_angles
from isotron.roles import Role

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Block(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.dropout = arch.dropout
        self.input_layernorm = Norm(arch.hidden_size, arch)
        self.self_attn = Attention(arch)
        self.post_attention_layernorm = Norm(arch.hidden_size, arch)
        self.mlp = MLP(arch)

    def forward(self, x: Tensor, context: Context, cache: KVCache | None = None) -> Tensor:
        """x: (batch, length, width), the residual stream, which stays fp32."""
        attended = self.self_attn(self.input_layernorm(x).to(context.dtype), context, cache)
        x = x + F.dropout(attended, self.dropout, self.training)
        mixed = self.mlp(self.post_attention_layernorm(x).to(context.dtype))
        return x + F.dropout(mixed, self.dropout, self.training)


class Decoder(nn.Module):
    """Built on the meta device: call `to_empty`, then initialise or load it."""

    def __init__(self, arch: Architecture, precision: str = "fp32") -> None:
        super().__init__()
        self.arch = arch
        self.compute_dtype = DTYPES[precision]
        self.chunk_gradient: ChunkGradient = chunk_gradient
        table, positions = (
            (arch.vocab_size, arch.hidden_size),
            (arch.max_position_embeddings, arch.hidden_size),
        )
        self.embed_tokens = Table(table, Role.EMBEDDING)
        self.embed_positions = None if arch.parts.rotary else Table(positions, Role.POSITION)
        self.layers = nn.ModuleDict({str(index): Block(arch) for index in range(arch.num_hidden_layers)})
        self.norm = Norm(arch.hidden_size, arch)
        self.lm_head = None if arch.tie_word_embeddings else Weighted(table, Role.HEAD)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def forward(
        self, ids: Tensor, targets: Tensor, positions: Tensor | None = None, scale: Tensor | None = None
    ) -> Tensor:
        """ids, targets: (batch, length). The sum of the tokens' losses.

        With `positions`, attention stays inside the documents that start where they are 0.
        With a `scale`, the sum is multiplied by it and has gradients.
        """
        hidden, targets = self.hidden_states(ids, positions).flatten(0, 1), targets.flatten()
        if scale is None:
            return summed_loss(hidden, self.head, targets)
        return scaled_loss(hidden, self.head, targets, scale, self.chunk_gradient)

    def hidden_states(
        self, ids: Tensor, positions: Tensor | None = None, caches: dict[str, KVCache] | None = None
    ) -> Tensor:
        """What the head reads: (batch, length, width). With caches, `ids` follow what they hold."""
        start = next(iter(caches.values())).length if caches else 0
        columns = torch.arange(start, start + ids.shape[1], device=ids.device)[None]
        first_keys = None if positions is None else columns - positions
        positions = columns if positions is None else positions
        x, context = self.embed(ids, positions), self.context(positions, first_keys)
        for key, block in self.layers.items():
            x = block(x, context, caches[key] if caches else None)
        return self.norm(x).to(self.compute_dtype)

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = self.embed_tokens(ids)
        if self.embed_positions is None:
            return x
        return F.dropout(x + self.embed_positions(positions), self.arch.dropout, self.training)

    def context(self, positions: Tensor, first_keys: Tensor | None) -> Context:
        arch = self.arch
        rotary = rotary_angles(positions, arch.head_dim, arch.rope_theta) if arch.parts.rotary else None
        flex = None
        if first_keys is not None and first_keys.is_cuda and not flex_obstacle(arch, first_keys.device):
            flex = flex_within_documents(first_keys)
        return Context(self.compute_dtype, rotary, first_keys, flex)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.float(), self.head)

    def new_caches(self, capacity: int) -> dict[str, KVCache]:
        return {key: KVCache(capacity) for key in self.layers}


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    roles = {}
    for path, module in model.named_modules():
        if isinstance(module, Weighted):
            roles[f"{path}.weight"] = module.role
            if module.bias is not None:
                roles[f"{path}.bias"] = Role.BIAS
    return roles
