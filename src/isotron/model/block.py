"""A transformer block: attention, then a dense MLP or a mixture of experts."""

from torch import Tensor, nn
from torch.nn import functional as F

from isotron.config import Architecture
from isotron.model.attention import GroupedAttention, LatentAttention
from isotron.model.context import Context
from isotron.model.kv_cache import Slot
from isotron.model.layers import MLP, Norm
from isotron.model.moe import MoE

Extras = dict[str, Tensor]
"""What a layer reports beside its result. It is returned, not stored, so recomputing counts nothing twice."""


class Block(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.dropout = arch.dropout
        self.input_layernorm = Norm(arch.hidden_size, arch)
        self.self_attn = LatentAttention(arch) if arch.latent else GroupedAttention(arch, layer)
        self.post_attention_layernorm = Norm(arch.hidden_size, arch)
        dense = MLP(arch, arch.intermediate_size, arch.parts.gated_mlp, arch.mlp_bias)
        self.mlp = MoE(arch) if arch.has_experts(layer) else dense

    def forward(self, x: Tensor, context: Context, slot: Slot | None = None) -> tuple[Tensor, Extras]:
        """x: (batch, length, width), the residual stream, which keeps its dtype."""
        enter, leave = context.split.enter, context.split.leave
        attended = self.self_attn(enter(self.input_layernorm(x, context.dtype)), context, slot)
        x = x + self._dropped(leave(attended))
        result = self.mlp(enter(self.post_attention_layernorm(x, context.dtype)))
        mixed, extras = result if isinstance(result, tuple) else (result, {})
        return x + self._dropped(leave(mixed)), extras

    def _dropped(self, branch: Tensor) -> Tensor:
        return F.dropout(branch, self.dropout) if self.dropout and self.training else branch
