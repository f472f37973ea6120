"""Causal self-attention, grouped-query or latent. Heads are (batch, length, heads, head size) throughout."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from isotron import plugins
from isotron.config import Architecture
from isotron.kernels import ops
from isotron.model.context import Context, LayerCache, TensorParallel
from isotron.model.layers import Linear, Norm, RMSNorm, Weighted, is_plain, projections, unweighted_rms_norm
from isotron.roles import Role


class _BaseAttention(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.dropout, self.interleaved = arch.attention_dropout, arch.rope_interleaved
        self.extra_scale = arch.score_scale(layer) * (arch.query_size**-0.5 if arch.mup else 1)
        """Every kernel divides the scores by the root of the head size. The queries take any other scale."""
        self.soft_cap = float(arch.attn_logit_softcapping)
        self.sinks = (
            Weighted((arch.num_attention_heads,), Role.BIAS).split_by_head() if arch.attention_sinks else None
        )

    def rotate(self, x: Tensor, context: Context, norm: nn.Module | None = None) -> Tensor:
        """Normalise queries or keys if there is a norm, and then apply this layer's rotary positions."""
        if isinstance(norm, RMSNorm) and is_plain(norm, RMSNorm):
            return ops.norm_and_rotate(x, norm.scale(), norm.eps, context.rotary, self.interleaved)
        return ops.norm_and_rotate(_normalised(norm, x, context), None, 0.0, context.rotary, self.interleaved)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context, cached: bool) -> Tensor:
        if self.extra_scale != 1:
            q = q * self.extra_scale
        if context.query_scale is not None:
            q = q * context.query_scale.to(q.dtype)
        dropout = self.dropout if self.training else 0.0
        sinks = self.sinks.weight.float() if self.sinks else None

        def attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
            return ops.attention(q, k, v, context.visible, dropout, cached, self.soft_cap, sinks)

        return context.cp.attend(attention, q, k, v, sinks)


class NormOverHeads(Norm):
    """OLMo's QK norm, which takes all heads of a token together, whichever ranks hold them."""

    def __init__(self, size: int, arch: Architecture) -> None:
        super().__init__(size, arch)
        self.size, self.by_head = size, True

    def forward(self, x: Tensor, tp: TensorParallel) -> Tensor:
        if tp.size == 1:
            return ops.rms_norm(x.flatten(2), self.weight, self.eps, x.dtype).view(x.shape)
        wide = x.flatten(2).float()
        mean_square = tp.all_reduce(wide.square().sum(-1, keepdim=True)) / self.size
        return (wide * (mean_square + self.eps).rsqrt() * self.weight).to(x.dtype).view(x.shape)


def _normalised(norm: nn.Module | None, x: Tensor, context: Context) -> Tensor:
    if isinstance(norm, NormOverHeads):
        return norm(x, context.tp)
    return x if norm is None else norm(x.float()).to(x.dtype)


def _qk_norm(arch: Architecture, heads: int, size: int) -> Norm | None:
    if not arch.qk_norm:
        return None
    return NormOverHeads(heads * size, arch) if arch.qk_norm_spans_heads else RMSNorm(size, arch)


class Attention(_BaseAttention):
    """Grouped-query attention. A plugin's variant can subclass it, and reuse any of its three stages."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch, layer)
        width, size, bias = arch.hidden_size, arch.head_size(layer), arch.attention_bias
        queries, keys = arch.num_attention_heads * size, arch.kv_heads(layer) * size
        projection = partial(Linear, width, role=Role.HIDDEN, bias=bias, fan_out=queries + 2 * keys)
        self.head_dim, self.clip = size, arch.clip_qkv
        self.value_norm_eps = arch.rms_norm_eps if arch.value_norm else None
        self.q_proj = projection(queries)
        self.q_gate = projection(queries) if arch.attention_gate else None
        self.k_proj = projection(keys)
        self.v_proj = None if arch.keys_are_values(layer) else projection(keys)
        self.o_proj = Linear(queries, width, Role.OUTPUT, bias and arch.attention_output_bias)
        self.q_norm = _qk_norm(arch, arch.num_attention_heads, size)
        self.k_norm = _qk_norm(arch, arch.kv_heads(layer), size)
        if self.q_norm and not arch.zero_centered_norm:  # This cancels the score scale at the start.
            self.q_norm.start /= arch.score_scale(layer)
        # In features that RoPE leaves alone, the keys' bias adds a constant to all of a query's scores,
        # which the softmax ignores.
        rotated = rope.size if (rope := arch.rope(layer)) else 0
        keys_are_affine = self.v_proj and not (arch.qk_norm or arch.changes_scores or self.clip)
        if type(self) is Attention and keys_are_affine and rotated < size:
            self.k_proj.inert_bias = size, rotated

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> Tensor:
        """x: (batch, length, width), and so is the result."""
        q, k, v = self.project(x, context)
        return self.output(self.attend(q, k, v, context, cache), x)

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values by head, after QK norm and rotary positions."""
        by_head = (*x.shape[:2], -1, self.head_dim)
        layers = (self.q_proj, self.k_proj, self.v_proj) if self.v_proj else (self.q_proj, self.k_proj)
        projected = [one.view(by_head) for one in projections(x, *layers)]
        q, k, v = projected[0], projected[1], projected[-1]
        if self.value_norm_eps is not None:
            v = unweighted_rms_norm(v, self.value_norm_eps)
        v = v.clamp(-self.clip, self.clip) if self.clip else v
        return self.finish(q, context, self.q_norm), self.finish(k, context, self.k_norm), v

    def finish(self, x: Tensor, context: Context, norm: nn.Module | None) -> Tensor:
        """Normalise, clamp and rotate queries or keys."""
        if not self.clip:
            return self.rotate(x, context, norm)
        return self.rotate(_normalised(norm, x, context).clamp(-self.clip, self.clip), context)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context, cache: LayerCache | None) -> Tensor:
        """Return each head's output. It honours documents and windows, and extends the KV cache."""
        if not q.dtype == k.dtype == v.dtype == context.dtype:  # A plugin's fp32 parameter has widened one.
            q, k, v = q.to(context.dtype), k.to(context.dtype), v.to(context.dtype)
        if cache:
            k, v = cache.extend(k, v)
        return self._attend(q, k, v, context, cache is not None)

    def output(self, heads: Tensor, x: Tensor) -> Tensor:
        """Project the heads' outputs to the residual stream, after any gate that `x` sets."""
        mixed = heads.flatten(2)
        return self.o_proj(mixed * self.q_gate(x).sigmoid() if self.q_gate else mixed)


class SharingAttention(Attention):
    """Attention that also returns its keys and values, for later layers to reuse."""

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> Any:
        q, k, v = self.project(x, context)
        if cache:
            k, v = cache.extend(k, v)
        return self.output(self._attend(q, k, v, context, cache is not None), x), {"keys": k, "values": v}


class ReusingAttention(Attention):
    """Attention to the keys and values of an earlier layer. It has no KV cache of its own."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch, layer)
        del self.k_proj
        self.v_proj = self.k_norm = None

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> Tensor:
        assert context.shared_kv is not None
        q = self.finish(self.q_proj(x).unflatten(2, (-1, self.head_dim)), context, self.q_norm)
        if cache:
            cache.length += x.shape[1]
        return self.output(self._attend(q, *context.shared_kv, context, cache is not None), x)


@plugins.register("attention", "gqa")
def grouped_query_attention(arch: Architecture, layer: int) -> Attention:
    if arch.kv_source(layer) is not None:
        return ReusingAttention(arch, layer)
    is_source = layer in map(arch.kv_source, range(arch.num_hidden_layers))
    return (SharingAttention if is_source else Attention)(arch, layer)


@plugins.register("attention", "mla")
class LatentAttention(_BaseAttention):
    """DeepSeek-V2's attention. The cache holds only the latent and one rotated key that all heads share."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__(arch, layer)
        width, heads, rank = arch.hidden_size, arch.num_attention_heads, arch.kv_lora_rank
        plain, rotated, values = arch.qk_nope_head_dim, arch.qk_rope_head_dim, arch.v_head_dim
        self.latent_sizes, self.head_sizes = [rank, rotated], [plain, values]
        self.q_down = Linear(width, arch.q_lora_rank, Role.LATENT, False) if arch.q_lora_rank else None
        if self.q_down:
            self.q_norm = _latent_norm(arch.q_lora_rank, arch)
            self.q_up_nope = Linear(arch.q_lora_rank, heads * plain, Role.HIDDEN, False)
            self.q_up_rope = Linear(arch.q_lora_rank, heads * rotated, Role.HIDDEN, False)
        else:
            self.q_nope = Linear(width, heads * plain, Role.HIDDEN, False)
            self.q_rope = Linear(width, heads * rotated, Role.HIDDEN, False)
        self.kv_down = Linear(width, rank + rotated, Role.LATENT, False)
        self.kv_norm = _latent_norm(rank, arch)
        self.kv_up = Linear(rank, heads * (plain + values), Role.HIDDEN, False)
        self.o_proj = Linear(heads * values, width, Role.OUTPUT, False)

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None = None) -> Tensor:
        if self.q_down:
            q_latent = self.q_norm(self.q_down(x), x.dtype)
            q_plain, q_rotated = self.q_up_nope(q_latent), self.q_up_rope(q_latent)
        else:
            q_plain, q_rotated = self.q_nope(x), self.q_rope(x)
        q_plain = q_plain.unflatten(2, (-1, self.head_sizes[0]))
        q_rotated = self.rotate(q_rotated.unflatten(2, (-1, self.latent_sizes[1])), context)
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
    norm = plugins.get("norm", "layer_norm" if arch.layer_norm else "rms_norm")(size, arch)
    norm.eps = arch.latent_norm_eps or norm.eps
    return norm
