"""Causal attention, grouped-query or latent: its projections, and the choice of kernel."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron.config import Architecture
from isotron.hardware import attention_groups_heads
from isotron.kernels import attention, rows
from isotron.model.blocked import blocked_attention
from isotron.model.context import Context
from isotron.model.kv_cache import Slot
from isotron.model.layers import Linear, Norm, projections
from isotron.model.rotary import rotate
from isotron.roles import Role


class _Attention(nn.Module):
    """Heads are (batch, length, heads, size) throughout."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.dropout, self.interleaved = arch.attention_dropout, arch.rope_interleaved
        self.extra_scale = arch.query_size**-0.5 if arch.mup else None
        """muP divides scores by the head's size, and every kernel by its root."""

    def placed(self, x: Tensor, context: Context, norm: Norm | None = None) -> Tensor:
        """Queries or keys, normalised and then turned to their positions."""
        if context.rotary is not None and not self.interleaved and rows.accepts(x):
            norm_weight, eps = (norm.weight.float(), norm.eps) if norm else (None, 0.0)
            return rows.place_heads(x, norm_weight, eps, *context.rotary)
        x = norm(x) if norm else x
        if context.rotary is not None:
            x = rotate(x, *context.rotary, self.interleaved)
        return x.to(context.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context, cached: bool) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        if self.extra_scale:
            q = q * self.extra_scale
        if context.flex is not None:
            mixed = context.flex(q, k, v)
        elif not cached and attention.accepts(k, dropout):
            mixed = attention.causal_attention(q, k, v, context.first_keys)
        elif not cached and (q.is_cpu or context.first_keys is not None):
            mixed = blocked_attention(q, k, v, context.first_keys, dropout)
        else:
            mixed = fused_attention(q, k, v, dropout, context.mask)
        return mixed.flatten(2)


class GroupedAttention(_Attention):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch)
        width, size, bias = arch.hidden_size, arch.head_dim, arch.attention_bias
        queries = arch.num_attention_heads * size
        keys = arch.num_key_value_heads * size
        self.head_dim = size
        self.q_proj = Linear(width, queries, Role.HIDDEN, bias, fan_out=queries + 2 * keys)
        self.k_proj = Linear(width, keys, Role.HIDDEN, bias, fan_out=queries + 2 * keys)
        # Without either, the keys' bias shifts all scores alike.
        self.k_proj.inert_bias = not (arch.has_rope(layer) or arch.parts.qk_norm)
        self.v_proj = Linear(width, keys, Role.HIDDEN, bias, fan_out=queries + 2 * keys)
        self.o_proj = Linear(queries, width, Role.OUTPUT, bias and arch.parts.attention_output_bias)
        self.q_norm = Norm(size, arch) if arch.parts.qk_norm else None
        self.k_norm = Norm(size, arch) if arch.parts.qk_norm else None

    def forward(self, x: Tensor, context: Context, slot: Slot | None = None) -> Tensor:
        """x: (batch, length, width)."""
        by_head = (*x.shape[:2], -1, self.head_dim)
        q, k, v = (y.view(by_head) for y in projections(x, self.q_proj, self.k_proj, self.v_proj))
        q = self.placed(q, context, self.q_norm)
        k = self.placed(k, context, self.k_norm)
        if slot:
            k, v = (kept.transpose(1, 2) for kept in slot.extend(k.transpose(1, 2), v.transpose(1, 2)))
        return self.o_proj(self.attend(q, k, v, context, slot is not None))


class LatentAttention(_Attention):
    """As in DeepSeek-V2. The cache holds only the latent and one rotated key that all heads share."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__(arch)
        width, heads, rank = arch.hidden_size, arch.num_attention_heads, arch.kv_lora_rank
        plain, rotated, values = arch.qk_nope_head_dim, arch.qk_rope_head_dim, arch.v_head_dim
        self.latent_sizes, self.head_sizes = [rank, rotated], [plain, values]
        self.q_down = Linear(width, arch.q_lora_rank, Role.LATENT, False)
        self.q_norm = Norm(arch.q_lora_rank, arch)
        self.q_up_nope = Linear(arch.q_lora_rank, heads * plain, Role.HIDDEN, False)
        self.q_up_rope = Linear(arch.q_lora_rank, heads * rotated, Role.HIDDEN, False)
        self.kv_down = Linear(width, rank + rotated, Role.LATENT, False)
        self.kv_norm = Norm(rank, arch)
        self.kv_up = Linear(rank, heads * (plain + values), Role.HIDDEN, False)
        self.o_proj = Linear(heads * values, width, Role.OUTPUT, False)

    def forward(self, x: Tensor, context: Context, slot: Slot | None = None) -> Tensor:
        q_latent = self.q_norm(self.q_down(x), x.dtype)
        q_plain = self.q_up_nope(q_latent).unflatten(2, (-1, self.head_sizes[0]))
        q_rotated = self.placed(self.q_up_rope(q_latent).unflatten(2, (-1, self.latent_sizes[1])), context)
        latent, k_rotated = self.kv_down(x)[:, :, None].split(self.latent_sizes, -1)
        k_rotated = self.placed(k_rotated, context)
        if slot:
            kept = slot.extend(latent.transpose(1, 2), k_rotated.transpose(1, 2))
            latent, k_rotated = (part.transpose(1, 2) for part in kept)
        rebuilt = self.kv_up(self.kv_norm(latent[:, :, 0], x.dtype))
        k_plain, v = rebuilt.unflatten(2, (-1, sum(self.head_sizes))).split(self.head_sizes, -1)
        q = torch.cat([q_plain, q_rotated], -1)
        k = torch.cat([k_plain, k_rotated.expand(-1, -1, q.shape[2], -1)], -1)
        return self.o_proj(self.attend(q, k, v, context, slot is not None))


def fused_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
    """Through torch's own kernels: flash attention on a GPU."""
    value_size, size = v.shape[3], q.shape[3]
    if q.shape[1] == 1:
        # With one new token, the heads that share a key head are the rows of one matmul.
        by_group = q.reshape(len(q), k.shape[2], -1, size)
        mixed = F.scaled_dot_product_attention(by_group, k.transpose(1, 2), v.transpose(1, 2), mask, dropout)
        return mixed.reshape(len(q), 1, -1, value_size)
    if value_size < size:  # The kernels that do not hold every score take one size.
        v = F.pad(v, (0, size - value_size))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if not attention_groups_heads(q.device, q.dtype, masked=mask is not None):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    grouped = q.shape[1] != k.shape[1]
    mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=grouped)
    return mixed[..., :value_size].transpose(1, 2)
