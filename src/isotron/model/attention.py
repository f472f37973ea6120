"""Causal grouped-query attention: its projections, its cache, and the choice of kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron.config import Architecture
from isotron.model.blocked import blocked_attention
from isotron.model.layers import Linear, Norm
from isotron.model.rotary import rotate
from isotron.roles import Role


@dataclass(frozen=True)
class Context:
    """What every block needs to know about one batch."""

    dtype: torch.dtype
    """Of matrix products."""
    rotary: tuple[Tensor, Tensor] | None
    first_keys: Tensor | None = None
    """(batch, length): where each token's document starts, if attention must stay inside it."""
    flex: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """Attention within those documents, where a kernel for that exists."""


class KVCache:
    """One layer's keys and values so far, in room for `capacity` positions."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self._room: Tensor | None = None

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """k, v: (batch, kv_heads, new positions, size). Returns them for all positions so far."""
        if self._room is None:
            self._room = k.new_empty(2, *k.shape[:2], self.capacity, k.shape[3])
        start, self.length = self.length, self.length + k.shape[2]
        keys, values = self._room[:, :, :, : self.length]
        keys[:, :, start:], values[:, :, start:] = k, v
        return keys, values


class Attention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width, size, bias = arch.hidden_size, arch.head_dim, arch.attention_bias
        self.head_dim = size
        self.dropout = arch.dropout
        self.q_proj = Linear(width, arch.num_attention_heads * size, Role.HIDDEN, bias)
        self.k_proj = Linear(width, arch.num_key_value_heads * size, Role.HIDDEN, bias)
        self.v_proj = Linear(width, arch.num_key_value_heads * size, Role.HIDDEN, bias)
        self.o_proj = Linear(arch.num_attention_heads * size, width, Role.OUTPUT, bias)
        self.q_norm = Norm(size, arch) if arch.parts.qk_norm else nn.Identity()
        self.k_norm = Norm(size, arch) if arch.parts.qk_norm else nn.Identity()

    def forward(self, x: Tensor, context: Context, cache: KVCache | None = None) -> Tensor:
        """x: (batch, length, width)."""
        by_head = (*x.shape[:2], -1, self.head_dim)
        q = self.q_norm(self.q_proj(x).view(by_head))
        k = self.k_norm(self.k_proj(x).view(by_head))
        v = self.v_proj(x).view(by_head)
        if context.rotary is not None:
            q, k = rotate(q, *context.rotary), rotate(k, *context.rotary)
        q, k = q.to(v.dtype), k.to(v.dtype)
        dropout = self.dropout if self.training else 0.0
        if context.flex is not None:
            mixed = context.flex(q, k, v)
        elif cache is None and (x.is_cpu or context.first_keys is not None):
            mixed = blocked_attention(q, k, v, context.first_keys, dropout)
        else:
            mixed = fused_attention(q, k, v, dropout, cache)
        return self.o_proj(mixed.flatten(2))


def fused_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, cache: KVCache | None = None) -> Tensor:
    """Through torch's own kernels: flash attention on CUDA. Shapes are (batch, length, heads, size)."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if cache is not None:
        k, v = cache.extend(k, v)
    new, total = q.shape[2], k.shape[2]
    mask = None
    if 1 < new < total:
        mask = torch.ones(new, total, dtype=torch.bool, device=q.device).tril(total - new)
    if q.is_cuda and q.dtype != torch.bfloat16:
        # Without flash attention, grouped heads would fall to the kernel that holds every score.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    grouped = q.shape[1] != k.shape[1]
    mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=new == total, enable_gqa=grouped)
    return mixed.transpose(1, 2)
