"""The modules that own parameters. Each declares its parameters' roles, and none initialises them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron import plugins
from isotron.config import Architecture
from isotron.kernels import fp8, ops
from isotron.kernels.gemv import Gemv
from isotron.kernels.matmul import Factors, linears
from isotron.kernels.quantized import QuantizedWeight
from isotron.model.context import TensorParallel
from isotron.roles import Role

plugins.register("activation", "silu")(F.silu)
plugins.register("activation", "gelu")(F.gelu)
plugins.register("activation", "gelu_new")(ops.gelu_tanh)
plugins.register("activation", "relu")(F.relu)


class Weighted(nn.Module):
    """A weight with a role, and perhaps a bias."""

    def __init__(
        self, shape: tuple[int, ...], role: Role, bias: bool = False, start: float = 0.0, fan_out: int = 0
    ) -> None:
        super().__init__()
        self.role = role
        self.start, self.bias_start = start, 0.0
        """These are the initial values of a weight that is not drawn at random, and of the bias."""
        self.bias_share = 1.0
        """Under tensor parallelism, each rank adds this share of the bias before the all-reduce."""
        self.fan_out = fan_out
        """muP counts matrices that read one input as one matrix with so many outputs."""
        self.weight = nn.Parameter(torch.empty(shape, device="meta"))
        self.bias = nn.Parameter(torch.empty(shape[:-1] or shape, device="meta")) if bias else None
        self.by_head = False
        """If true, tensor parallelism shards the first dimension, which follows the heads or channels."""
        self.draw: Callable[[Tensor, torch.Generator], Tensor] | None = None
        """If set, this fills an empty tensor with the weight's initial values, whatever the role."""
        self.tuned_rows: Weighted | None = None
        """In a frozen embedding or head, these trained rows take the place of a few of its own."""
        self.quantized: QuantizedWeight | None = None
        """Under QLoRA, this takes the place of the weight."""

    def split_by_head(self) -> Self:
        self.by_head = True
        return self

    def bias_as(self, dtype: torch.dtype) -> Tensor | None:
        if self.bias is None:
            return None
        return (self.bias if self.bias_share == 1 else self.bias * self.bias_share).to(dtype)


class Embedding(Weighted):
    """An embedding whose gradient accumulates in fp32, whatever its weight's dtype."""

    def forward(self, ids: Tensor, sparse: bool = False) -> Tensor:
        if self.weight.dtype != torch.float32 and self.weight.requires_grad:
            return _Lookup.apply(self.weight, ids, sparse)
        return F.embedding(ids, self.weight, sparse=sparse)


def looked_up(lookup: Callable[[Tensor], Tensor], ids: Tensor, held: int, tp: TensorParallel) -> Tensor:
    """Look ids up in a vocabulary-parallel embedding. `lookup` takes indices into this rank's `held` rows."""
    if tp.size == 1:
        return lookup(ids)
    rows = ids - tp.vocabulary_start
    nearest = rows.clamp(0, held - 1)
    return tp.leave(lookup(nearest) * (rows == nearest)[..., None])


class _Lookup(torch.autograd.Function):
    """Looks up rows of an embedding that FSDP has all-gathered in 16 bits, and sums gradients in fp32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.rows, ctx.sparse = len(weight), sparse
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        grad_weight = torch.ops.aten.embedding_backward(grad.float(), ids, ctx.rows, -1, False, ctx.sparse)
        return grad_weight, None, None


class Linear(Weighted):
    """A linear layer that multiplies in its input's dtype, while the weight and its gradient stay fp32."""

    inert_bias: tuple[int, int] | None = None
    """In each head of this size, the bias has no effect from this feature on.

    Its gradient there is then exactly 0, and not noise for Adam to magnify.
    """

    def __init__(self, inputs: int, outputs: int, role: Role, bias: bool, fan_out: int = 0) -> None:
        super().__init__((outputs, inputs), role, bias, fan_out=fan_out)
        self.lora_a: Weighted | None = None
        self.lora_b: Weighted | None = None
        self.lora_scale, self.lora_dropout = 0.0, 0.0
        self.fp8_formats: fp8.Formats | None = None
        """These are set if training multiplies in FP8. Validation and sampling never do."""
        self.gemv: Gemv | None = None
        """A model that is loaded to generate multiplies each new token by this."""
        self.joint_gemv: Callable[[Tensor], Sequence[Tensor]] | None = None
        """This does the same for all the layers that share this one's input, in one matmul."""
        self.is_packed = False
        """If true, that GEMV is on a packed copy, which includes any adapter and serves prompts too."""

    def bias_as(self, dtype: torch.dtype) -> Tensor | None:
        if (bias := super().bias_as(dtype)) is None or not self.inert_bias:
            return bias
        size, first = self.inert_bias
        is_live = torch.arange(len(bias), device=bias.device) % size < first
        return torch.where(is_live, bias, bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        if self.gemv and uses_gemv(self, x):
            return self.gemv(x) if self.is_packed else self.adapted(x, self.gemv(x))
        if factors := self.factors(x):
            return linears(x, [factors])[0]
        bias = self.bias_as(x.dtype)
        if self.quantized:
            y = self.quantized.matmul(x) if bias is None else self.quantized.matmul(x) + bias
        elif self.fp8_formats and torch.is_grad_enabled():
            y = fp8.linear(x, self.weight.to(x.dtype), bias, self.fp8_formats)
        else:
            y = ops.linear(x, self.weight.to(x.dtype), bias)
        return self.adapted(x, y)

    def factors(self, x: Tensor) -> Factors | None:
        """Return the layer's tensors, if one int16 kernel can apply them all to `x`."""
        if self.quantized or (self.lora_dropout and self.training) or not ops.in_integers(x, self.weight):
            return None
        if self.lora_a is None or self.lora_b is None:
            return Factors(self.weight, self.bias_as(x.dtype))
        return Factors(
            self.weight, self.bias_as(x.dtype), self.lora_a.weight, self.lora_b.weight, self.lora_scale
        )

    def merged(self) -> Tensor:
        """Return the weight with any adapter added to it, without gradients."""
        if self.lora_a is None or self.lora_b is None:
            return self.weight.detach()
        return torch.addmm(
            self.weight, self.lora_b.weight, self.lora_a.weight, alpha=self.lora_scale
        ).detach()

    def adapted(self, x: Tensor, y: Tensor) -> Tensor:
        """Add LoRA's term for the input `x`, if there is an adapter, to the weight's output `y`."""
        if self.lora_a is None or self.lora_b is None:
            return y
        if self.lora_dropout:
            x = F.dropout(x, self.lora_dropout, self.training)
        narrow = F.linear(x, self.lora_a.weight.to(x.dtype)) * self.lora_scale
        up = self.lora_b.weight.to(x.dtype)
        return torch.addmm(y.flatten(0, -2), narrow.flatten(0, -2), up.T).view(y.shape)


def is_new_token(x: Tensor) -> bool:
    """Say whether `x` holds one position of each text that is being generated."""
    return x.ndim == 3 and x.shape[1] == 1 and torch.is_inference_mode_enabled()


def uses_gemv(layer: Linear, x: Tensor) -> bool:
    return is_new_token(x) or (layer.is_packed and torch.is_inference_mode_enabled())


def is_plain(module: Any, kind: type) -> bool:
    """Say whether a module is just of this type and has no hook, so that a fused kernel may stand in."""
    hooks = len(module._forward_hooks) + len(module._forward_pre_hooks)
    return hooks == 0 and type(module) is kind


def projections(x: Tensor, *layers: Any, may_join: bool = True) -> Sequence[Tensor]:
    """Apply linear layers that read the same input, in one matmul where that is quicker."""
    if (joint := getattr(layers[0], "joint_gemv", None)) and uses_gemv(layers[0], x):
        return [
            y if layer.is_packed else layer.adapted(x, y) for layer, y in zip(layers, joint(x), strict=True)
        ]
    plain = all(
        is_plain(one, Linear) and one.lora_a is None and not (one.fp8_formats or one.quantized)
        for one in layers
    )
    if not (may_join and plain and ops.joins_projections(x, sum(len(layer.weight) for layer in layers))):
        factors = [layer.factors(x) if is_plain(layer, Linear) else None for layer in layers]
        if all(one is not None for one in factors):
            return linears(x, [one for one in factors if one is not None])
        return [layer(x) for layer in layers]
    biases = [bias for layer in layers if (bias := layer.bias_as(x.dtype)) is not None]
    weight = torch.cat([layer.weight for layer in layers]).to(x.dtype)
    joined = ops.linear(x, weight, torch.cat(biases) if biases else None)
    return joined.split([len(layer.weight) for layer in layers], -1)


class Norm(Weighted):
    """A norm over the last dimension, which computes in fp32 and returns the dtype that it is asked for."""

    def __init__(self, size: int, arch: Architecture, bias: bool = False) -> None:
        super().__init__((size,), Role.NORM_WEIGHT, bias, start=1.0)
        self.eps = arch.rms_norm_eps


@plugins.register("norm", "rms_norm")
class RMSNorm(Norm):
    def __init__(self, size: int, arch: Architecture, may_be_zero_centered: bool = True) -> None:
        super().__init__(size, arch)
        self.zero_centered = arch.zero_centered_norm and may_be_zero_centered
        self.start = 0.0 if self.zero_centered else 1.0

    def scale(self) -> Tensor:
        """Return what the normalised features are multiplied by."""
        return 1 + self.weight.float() if self.zero_centered else self.weight

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return ops.rms_norm(x, self.scale(), self.eps, dtype)


@plugins.register("norm", "layer_norm")
class LayerNorm(Norm):
    def __init__(self, size: int, arch: Architecture) -> None:
        super().__init__(size, arch, arch.bias)

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps, dtype)


def unweighted_rms_norm(x: Tensor, eps: float, scale: float = 1.0) -> Tensor:
    """Apply an RMSNorm whose weight is a constant."""
    return ops.rms_norm(x, x.new_full(x.shape[-1:], scale, dtype=torch.float32), eps, x.dtype)


def normalise(norm: nn.Module, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Apply a norm in fp32, whether it is ours or a plugin's, and return the result in `dtype`."""
    return norm(x, dtype) if type(norm) in (RMSNorm, LayerNorm) else norm(x.float()).to(dtype)


class MLP(nn.Module):
    """A feed-forward block, either gated as in SwiGLU or plain."""

    def __init__(self, arch: Architecture, inner: int, gated: bool, bias: bool) -> None:
        super().__init__()
        width, fan_out = arch.hidden_size, 2 * inner if gated else inner
        self.gate_proj = Linear(width, inner, Role.HIDDEN, bias, fan_out) if gated else None
        self.up_proj = Linear(width, inner, Role.HIDDEN, bias, fan_out)
        self.down_proj = Linear(inner, width, Role.OUTPUT, bias)
        self.activation = plugins.get("activation", arch.hidden_act)

    def forward(self, x: Tensor) -> Tensor:
        if (gate_proj := self.gate_proj) is None:
            return self.down_proj(ops.gated(self.activation, self.up_proj(x)))
        gate, up = projections(x, gate_proj, self.up_proj, may_join=False)
        return self.down_proj(ops.gated(self.activation, gate, up))


@plugins.register("mlp", "gated")
def gated_mlp(arch: Architecture, layer: int) -> MLP:
    return MLP(arch, arch.mlp_size(layer), gated=True, bias=arch.mlp_bias)


@plugins.register("mlp", "plain")
def plain_mlp(arch: Architecture, layer: int) -> MLP:
    return MLP(arch, arch.mlp_size(layer), gated=False, bias=arch.mlp_bias)
