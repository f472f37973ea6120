"""Causal self-attention, grouped-query or latent. Heads are (batch, length, heads, head size) throughout."""

import torch
from torch import Tensor, nn

from isotron import plugins
from isotron.config import Architecture
from isotron.kernels import ops
from isotron.model.context import Context, LayerCache
from isotron.model.layers import Linear, RMSNorm, is_plain, projections
from isotron.roles import Role


class _BaseAttention(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.dropout, self.interleaved = arch.attention_dropout, arch.rope_interleaved
        self.extra_scale = arch.query_size**-0.5 if arch.mup else None
        """muP divides the scores by the head size, but every kernel divides only by its square root."""

    def rotate(self, x: Tensor, context: Context, norm: nn.Module | None = None) -> Tensor:
        """Normalise queries or keys if there is a norm, and then apply this layer's rotary positions."""
        if isinstance(norm, RMSNorm) and is_plain(norm, RMSNorm):
            return ops.norm_and_rotate(x, norm.weight, norm.eps, context.rotary, self.interleaved)
        normalised = x if norm is None else norm(x.float()).to(x.dtype)
        return ops.norm_and_rotate(normalised, None, 0.0, context.rotary, self.interleaved)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context, cached: bool) -> Tensor:
        if self.extra_scale:
            q = q * self.extra_scale
        return ops.attention(q, k, v, context.visible, self.dropout if self.training else 0.0, cached)


@plugins.register("attention", "gqa")
class Attention(_BaseAttention):
    """Grouped-query attention. A plugin's variant can subclass it, and reuse any of its three stages."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch)
        width, size, bias = arch.hidden_size, arch.head_dim, arch.attention_bias
        queries = arch.num_attention_heads * size
        keys = arch.num_key_value_heads * size
        self.head_dim = size
        self.q_proj = Linear(width, queries, Role.HIDDEN, bias, fan_out=queries + 2 * keys)
        self.k_proj = Linear(width, keys, Role.HIDDEN, bias, fan_out=queries + 2 * keys)
        # Without RoPE or QK norm, the keys' bias shifts all of a query's scores alike.
        self.k_proj.inert_bias = type(self) is Attention and not (arch.has_rope(layer) or arch.qk_norm)
        self.v_proj = Linear(width, keys, Role.HIDDEN, bias, fan_out=queries + 2 * keys)
        self.o_proj = Linear(queries, width, Role.OUTPUT, bias and arch.attention_output_bias)
        self.q_norm = RMSNorm(size, arch) if arch.qk_norm else None
        self.k_norm = RMSNorm(size, arch) if arch.qk_norm else None

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> Tensor:
        """x: (batch, length, width), and so is the result."""
        q, k, v = self.project(x, context)
        return self.o_proj(self.attend(q, k, v, context, cache).flatten(2))

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values by head, after QK norm and rotary positions."""
        by_head = (*x.shape[:2], -1, self.head_dim)
        q, k, v = projections(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = q.view(by_head), k.view(by_head), v.view(by_head)
        return self.rotate(q, context, self.q_norm), self.rotate(k, context, self.k_norm), v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context, cache: LayerCache | None) -> Tensor:
        """Return each head's output. It honours documents and windows, and extends the KV cache."""
        if not q.dtype == k.dtype == v.dtype == context.dtype:  # A plugin's fp32 parameter has widened one.
            q, k, v = q.to(context.dtype), k.to(context.dtype), v.to(context.dtype)
        if cache:
            k, v = cache.extend(k, v)
        return self._attend(q, k, v, context, cache is not None)


@plugins.register("attention", "mla")
class LatentAttention(_BaseAttention):
    """DeepSeek-V2's attention. The cache holds only the latent and one rotated key that all heads share."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch)
        width, heads, rank = arch.hidden_size, arch.num_attention_heads, arch.kv_lora_rank
        plain, rotated, values = arch.qk_nope_head_dim, arch.qk_rope_head_dim, arch.v_head_dim
        self.latent_sizes, self.head_sizes = [rank, rotated], [plain, values]
        self.q_down = Linear(width, arch.q_lora_rank, Role.LATENT, False)
        self.q_norm = _latent_norm(arch.q_lora_rank, arch)
        self.q_up_nope = Linear(arch.q_lora_rank, heads * plain, Role.HIDDEN, False)
        self.q_up_rope = Linear(arch.q_lora_rank, heads * rotated, Role.HIDDEN, False)
        self.kv_down = Linear(width, rank + rotated, Role.LATENT, False)
        self.kv_norm = _latent_norm(rank, arch)
        self.kv_up = Linear(rank, heads * (plain + values), Role.HIDDEN, False)
        self.o_proj = Linear(heads * values, width, Role.OUTPUT, False)

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> Tensor:
        q_latent = self.q_norm(self.q_down(x), x.dtype)
        q_plain = self.q_up_nope(q_latent).unflatten(2, (-1, self.head_sizes[0]))
        q_rotated = self.rotate(self.q_up_rope(q_latent).unflatten(2, (-1, self.latent_sizes[1])), context)
        latent, k_rotated = self.kv_down(x)[:, :, None].split(self.latent_sizes, -1)
        k_rotated = self.rotate(k_rotated, context)
        if cache:
            latent, k_rotated = cache.extend(latent, k_rotated)
        rebuilt = self.kv_up(self.kv_norm(latent[:, :, 0], x.dtype))
        k_plain, v = rebuilt.unflatten(2, (-1, sum(self.head_sizes))).split(self.head_sizes, -1)
        q = torch.cat([q_plain, q_rotated], -1)
        k = torch.cat([k_plain, k_rotated.expand(-1, -1, q.shape[2], -1)], -1)
        return self.o_proj(self._attend(q, k, v, context, cache is not None).flatten(2))


def _latent_norm(size: int, arch: Architecture) -> nn.Module:
    return plugins.get("norm", "layer_norm" if arch.layer_norm else "rms_norm")(size, arch)
