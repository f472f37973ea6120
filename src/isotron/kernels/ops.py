"""Picks the kernel for each of the model's operations. `loss_ops` does the same for the objectives.

The choice follows the tensor's device and dtype, whether the call is being compiled, and whether it needs
gradients. Every kernel of one operation computes the same function.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron import hardware
from isotron.kernels import attention as native_attention
from isotron.kernels import convolution, delta_rule, eager, flex, gemv, grouped, matmul, rows
from isotron.kernels.blocked_attention import blocked_attention
from isotron.kernels.native import in_use, register
from isotron.kernels.packed import SMALLEST, Packed

Rotary = tuple[Tensor, Tensor] | Tensor
"""The cosines and sines of the rotary angles, each (batch or 1, length, 1, rotated features / 2).

`prepared_rotary` may turn them into one matrix for each row.
"""
Activation = Callable[[Tensor], Tensor]
_ADDED_AT_ONCE = 2**18


def hopper_kernels() -> Any:
    """Return the module of Triton kernels, which is imported only when one of them is called."""
    from isotron.kernels import hopper  # Only a machine that runs these kernels is sure to have Triton.

    return hopper


def on_hopper(x: Tensor) -> bool:
    """Say whether `x` is a 16-bit tensor of a run that uses isotron's kernels, and on a GPU."""
    return in_use.kernels and not x.is_cpu and x.dtype != torch.float32


def has_symmetric_matmul(x: Tensor) -> bool:
    return on_hopper(x)


def symmetric_matmul(x: Tensor, coefficients: Tensor, adds_x: bool = False) -> Tensor:
    return hopper_kernels().symmetric_matmul(x, coefficients, adds_x)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() or in_integers(x, weight):
        return matmul.linear(x, weight, bias)
    return gemv.sliced(weight, bias)(x)


def in_integers(x: Tensor, weight: Tensor) -> bool:
    """Say whether a linear layer multiplies `x` in int16, and so may be one of `matmul.linears`."""
    return matmul.in_integers(x, x.shape[:-1].numel(), *weight.shape)


def packs(weight: Tensor) -> bool:
    """Say whether a run's samples are computed on a copy of this weight in integers."""
    return in_use.integers and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST


def fixed_linear(weight: Tensor, bias: Tensor | None, rows: int) -> gemv.Gemv:
    """Return a GEMV for about `rows` new tokens at a time, by weights that will not change."""
    if packs(weight):
        return Packed(weight, bias)
    is_large = weight.is_cpu and weight.numel() >= 2**16 and torch.backends.mkldnn.is_available()
    is_native_bf16 = weight.dtype == torch.bfloat16 and hardware.fastest_precision(weight.device) == "bf16"
    if is_large and (weight.dtype == torch.float32 or is_native_bf16):
        return gemv.prepacked(weight, bias, rows)
    return gemv.sliced(weight, bias)


def joins_projections(x: Tensor, outputs: int) -> bool:
    """Say whether matrices that read `x` are quicker to concatenate than to apply one by one."""
    return x.is_cpu and not torch.compiler.is_compiling() and outputs * x.shape[-1] <= x.numel()


def add_matmul(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Add `left @ right` to an fp32 sum, which the first matmul overwrites."""
    if left.dtype == total.dtype:
        matmul.multiply(left, right, total, beta=not is_first)
    elif hardware.capabilities(total.device).fp32_matmul_output:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not is_first), out=total)
    elif is_first:
        total.copy_(left @ right)
    else:  # A CPU converts the whole term before it adds. In slices, that copy stays in its cache.
        size = _ADDED_AT_ONCE // total.shape[1] if total.is_cpu else len(total)
        for part, term in zip(total.split(size), (left @ right).split(size), strict=True):
            part.add_(term)


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiply consecutive groups of rows, each by its own matrix.

    x: (rows, inputs); weights: (groups, outputs, inputs); ends: (groups,) in int32, where each group ends.
    """
    if len(x) and has_grouped_kernel(weights.device, weights.dtype, weights.shape[1:]):
        return grouped.by_grouped_mm(x, weights, ends)
    return grouped.by_fallback(x, weights, ends)


def has_grouped_kernel(device: torch.device, dtype: torch.dtype, widths: Sequence[int]) -> bool:
    fits = dtype == torch.bfloat16 and widths[0] % 8 == 0 and widths[1] % 8 == 0
    return fits and hardware.capabilities(device).grouped_matmul


def rms_norm(x: Tensor, norm_weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Normalise the last dimension in fp32, and return the result in `dtype`."""
    if x.is_cpu and not torch.compiler.is_compiling():
        if torch.is_inference_mode_enabled():
            normalised = eager.rms_norm_in_few_calls(x, norm_weight, eps)
            return normalised if dtype == torch.float32 else normalised.to(dtype)
        if rows.accepts(x) and dtype != torch.float16:
            return rows.rms_norm(x, norm_weight.float(), eps, dtype)
        if torch.is_grad_enabled():
            return eager.RMSNorm.apply(x.float(), norm_weight.float(), eps).to(dtype)
    return F.rms_norm(x.float(), norm_weight.shape, norm_weight.float(), eps).to(dtype)


def layer_norm(x: Tensor, norm_weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """Apply LayerNorm to the last dimension in fp32, and return the result in `dtype`."""
    norm_weight, bias = norm_weight.float(), None if bias is None else bias.float()
    if rows.accepts(x) and dtype != torch.float16 and not torch.is_inference_mode_enabled():
        return rows.layer_norm(x, norm_weight, bias, eps, dtype)
    return F.layer_norm(x.float(), norm_weight.shape, norm_weight, bias, eps).to(dtype)


def prepared_rotary(
    cos: Tensor, sin: Tensor, interleaved: bool, head_size: int, has_fused_blocks: bool
) -> Rotary:
    """Put the rotation in the form that is quickest to apply, once for all layers.

    For one new token on a CPU, calls cost more than FLOPs, so that form is a matrix, except for fused blocks.
    """
    if has_fused_blocks or not (cos.is_cpu and cos.shape[1] == 1 and torch.is_inference_mode_enabled()):
        return cos, sin
    identity = torch.eye(head_size).expand(len(cos), 1, -1, -1)
    matrices = eager.rotate(identity, cos, sin, interleaved)
    return matrices[0, 0] if len(matrices) == 1 else matrices


def norm_and_rotate(
    x: Tensor, norm_weight: Tensor | None, eps: float, rotary: Rotary | None, interleaved: bool
) -> Tensor:
    """Apply RMSNorm to each head if there is a norm weight, and then the rotary positions if there are any.

    x: (batch, length, heads, head size). The result has its dtype.
    """
    dtype = x.dtype
    if isinstance(rotary, Tensor):
        x = x if norm_weight is None else rms_norm(x, norm_weight, eps, torch.float32)
        return x @ rotary if dtype == torch.float32 else (x.float() @ rotary).to(dtype)
    if rotary is not None and not interleaved and rows.accepts(x):
        return rows.norm_and_rotate(x, None if norm_weight is None else norm_weight.float(), eps, *rotary)
    if rotary is not None and norm_weight is not None and torch.is_grad_enabled() and on_hopper(x):
        size = x.shape[3]
        if not interleaved and size == 2 * rotary[0].shape[3] >= 16 and size & (size - 1) == 0:
            return _HopperNormAndRotate.apply(x, norm_weight.float(), *rotary, eps)
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps, torch.float32)
    if rotary is not None:
        x = eager.rotate(x, *rotary, interleaved)
    return x.to(dtype)


def _hopper_forward(x: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    return hopper_kernels().norm_and_rotate(x, norm_weight, cos, sin, eps)


def _hopper_backward(
    grad: Tensor, x: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return hopper_kernels().norm_and_rotate_backward(grad, x, norm_weight, cos, sin, eps)


register("isotron::norm_and_rotate", _hopper_forward, lambda x, *_: x.new_empty(x.shape))
register(
    "isotron::norm_and_rotate_backward",
    _hopper_backward,
    lambda _, x, weight, *__: (x.new_empty(x.shape), weight.new_empty(weight.shape)),
)


class _HopperNormAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, norm_weight, cos, sin)
        ctx.eps = eps
        return torch.ops.isotron.norm_and_rotate(x, norm_weight, cos, sin, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight = torch.ops.isotron.norm_and_rotate_backward(grad, *ctx.saved_tensors, ctx.eps)
        return grad_x, grad_weight, None, None, None


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


FUSED_ACTIVATIONS: dict[Activation, int] = {F.silu: rows.SILU, gelu_tanh: rows.GELU_TANH, F.gelu: rows.GELU}


def fused_kind(activation: Activation) -> int | None:
    """Return the kernels' number for an activation, if they have it. A plugin's need not be hashable."""
    return next((kind for known, kind in FUSED_ACTIVATIONS.items() if known is activation), None)


def gated(activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """Apply the activation to `gate`, and multiply that by `up` if there is one."""
    if rows.accepts(gate) and (kind := fused_kind(activation)) is not None:
        return rows.activate(kind, gate, up)
    return activation(gate) if up is None else activation(gate) * up


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    """Compute gpt-oss's SwiGLU, (u + 1) g sigmoid(1.702 g), with g at most `limit` and u within it."""
    if rows.accepts(gate):
        return rows.activate(rows.CLAMPED_SILU, gate, up, limit)
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * (gate * (1.702 * gate).sigmoid())


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor, activation: Activation | None
) -> Tensor:
    """Apply a causal depthwise convolution in fp32, which reaches back no further than each token's position.

    x: (batch, length, channels); weight: (channels, taps); positions: (batch or 1, length).
    """
    if bias is None and (activation is None or activation is F.silu) and rows.accepts(x):
        return convolution.by_kernel(x, weight.float(), positions, activation is not None)
    mixed = convolution.by_shifts(x, weight, bias, positions)
    return (mixed if activation is None else activation(mixed)).to(x.dtype)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    strength: Tensor,
    log_decay: Tensor,
    positions: Tensor,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs and the last state. `delta_rule` has the formula and the shapes."""
    if (group := v.shape[2] // k.shape[2]) > 1:
        q, k = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (q, k))
    if state is not None and q.shape[1] == 1:
        return delta_rule.one_token(q, k, v, strength, log_decay, positions, state)
    return delta_rule.in_chunks(q, k, v, strength, log_decay, positions, state)


@dataclass(frozen=True)
class Visibility:
    """Which keys each query may see, in the form that the chosen kernel takes. By default it is causal."""

    first_keys: Tensor | None = None
    """The earliest key that each token sees, as (batch, length), if a document or a window bounds it."""
    flex: Callable[..., Tensor] | None = None
    """FlexAttention with the block mask for `first_keys`, if the device supports it."""
    mask: Tensor | None = None
    """A dense mask of (batch, 1, length, keys), which is used only with a KV cache."""
    gaps: Tensor | None = None
    """Each token skips the keys from a start to an end, as (batch, length, 2): a prompt's other answers."""


def bounded(first_keys: Tensor, head_size: int, has_dropout: bool, gaps: Tensor | None = None) -> Visibility:
    """Prepare attention within documents or windows, once for all the layers that share these bounds."""
    if flex.obstacle(head_size, has_dropout, first_keys.device):
        return Visibility(first_keys, gaps=gaps)
    return Visibility(first_keys, flex.within_bounds(first_keys, gaps), gaps=gaps)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Visibility,
    dropout: float,
    cached: bool,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute causal attention. q: (batch, length, heads, size); k, v: (batch, keys, KV heads, size).

    A `soft_cap` c turns each score x into c tanh(x / c). `sinks` add one logit to each head's softmax.
    """
    if visible.flex is not None:
        return visible.flex(q, k, v, soft_cap, sinks)
    if not cached and native_attention.accepts(k, dropout):
        return native_attention.causal_attention(q, k, v, visible.first_keys, soft_cap, sinks, visible.gaps)
    if not cached and (q.is_cpu or visible.first_keys is not None):
        return blocked_attention(q, k, v, visible.first_keys, dropout, soft_cap, sinks, visible.gaps)
    if soft_cap or sinks is not None:
        return eager.attention(q, k, v, visible.mask, soft_cap, sinks)
    return sdpa(q, k, v, dropout, visible.mask)


def sdpa(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None) -> Tensor:
    """Compute attention with torch's own kernels, which on a GPU are cuDNN's or flash attention."""
    value_size, size = v.shape[3], q.shape[3]
    if q.shape[1] == 1:
        # With one new token, the heads that share a KV head are the rows of one matmul.
        by_group = q.reshape(len(q), k.shape[2], -1, size)
        mixed = F.scaled_dot_product_attention(by_group, k.transpose(1, 2), v.transpose(1, 2), mask, dropout)
        return mixed.reshape(len(q), 1, -1, value_size)
    if value_size < size:  # The memory-efficient kernels need one head size for q, k and v.
        v = F.pad(v, (0, size - value_size))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if size > flex.LARGEST_HEAD or not hardware.attention_groups_heads(
        q.device, q.dtype, masked=mask is not None
    ):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    grouped = q.shape[1] != k.shape[1]
    mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=grouped)
    return mixed[..., :value_size].transpose(1, 2)
