"""The modules that own parameters. Each declares its parameters' roles, and none initialises them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron.config import Architecture
from isotron.kernels import fp8, matmul, rows
from isotron.model.thin import sliced_matmul
from isotron.roles import Role

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Weighted(nn.Module):
    """A weight with a role, and perhaps a bias."""

    def __init__(
        self, shape: tuple[int, ...], role: Role, bias: bool = False, start: float = 0.0, fan_out: int = 0
    ) -> None:
        super().__init__()
        self.role = role
        self.start, self.bias_start = start, 0.0
        """The initial values of those that are not drawn at random."""
        self.bias_share = 1.0
        """Where several processes add their results, each adds its share of the bias."""
        self.fan_out = fan_out
        """For muP, where it counts as one matrix with others that read the same input."""
        self.weight = nn.Parameter(torch.empty(shape, device="meta"))
        self.bias = nn.Parameter(torch.empty(shape[0], device="meta")) if bias else None
        self.tuned_rows: Weighted | None = None
        """Of a frozen vocabulary: trained rows that take the place of a few of its own."""


class Table(Weighted):
    def forward(self, ids: Tensor, sparse: bool = False) -> Tensor:
        if self.weight.dtype != torch.float32 and self.weight.requires_grad:
            return _Lookup.apply(self.weight, ids, sparse)
        return F.embedding(ids, self.weight, sparse=sparse)


class _Lookup(torch.autograd.Function):
    """Rows of an embedding that FSDP has gathered in 16 bits. A repeated token's gradients add up in fp32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.rows, ctx.sparse = len(weight), sparse
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        return (
            torch.ops.aten.embedding_backward(grad.float(), ids, ctx.rows, -1, False, ctx.sparse),
            None,
            None,
        )


class Linear(Weighted):
    """Multiplies in the input's dtype, while the weight and its gradient stay fp32."""

    inert_bias = False
    """Its bias changes no result. The gradient is then an exact 0, not rounding noise for Adam to magnify."""

    def __init__(self, inputs: int, outputs: int, role: Role, bias: bool, fan_out: int = 0) -> None:
        super().__init__((outputs, inputs), role, bias, fan_out=fan_out)
        self.lora_a: Weighted | None = None
        self.lora_b: Weighted | None = None
        self.lora_scale = 0.0
        self.fp8_formats: fp8.Formats | None = None
        """Set if training multiplies in FP8. Validation and sampling never do."""

    def bias_as(self, dtype: torch.dtype) -> Tensor | None:
        if self.bias is None:
            return None
        bias = self.bias if self.bias_share == 1 else self.bias * self.bias_share
        return (bias.detach() + 0 * bias if self.inert_bias else bias).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias_as(x.dtype)
        if self.fp8_formats and torch.is_grad_enabled():
            y = fp8.linear(x, weight, bias, self.fp8_formats)
        else:
            y = linear(x, weight, bias)
        if self.lora_a is None or self.lora_b is None:
            return y
        narrow = F.linear(x, self.lora_a.weight.to(x.dtype)) * self.lora_scale
        return torch.addmm(y.flatten(0, -2), narrow.flatten(0, -2), self.lora_b.weight.to(x.dtype).T).view(
            y.shape
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() or matmul.in_integers(x, x.shape[:-1].numel(), *weight.shape):
        return matmul.linear(x, weight, bias)
    return sliced_matmul(weight, bias)(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


def projections(x: Tensor, *parts: Linear) -> Sequence[Tensor]:
    """On a CPU, matrices that are smaller than their input are quicker to join than to apply one by one."""
    sizes = [len(part.weight) for part in parts]
    eager = x.is_cpu and not torch.compiler.is_compiling()
    if (
        not eager
        or sum(sizes) * x.shape[-1] > x.numel()
        or any(part.lora_a or part.fp8_formats for part in parts)
    ):
        return [part(x) for part in parts]
    biases = [bias for part in parts if (bias := part.bias_as(x.dtype)) is not None]
    weight = torch.cat([part.weight for part in parts]).to(x.dtype)
    return linear(x, weight, torch.cat(biases) if biases else None).split(sizes, -1)


class Norm(Weighted):
    """RMSNorm or LayerNorm over the last dimension. It computes in fp32."""

    def __init__(self, size: int, arch: Architecture) -> None:
        super().__init__((size,), Role.GAIN, arch.parts.layer_norm and arch.bias, start=1.0)
        self.centred = arch.parts.layer_norm
        self.eps = arch.rms_norm_eps

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        if not self.centred and rows.accepts(x) and dtype != torch.float16:
            return rows.rms_norm(x, self.weight.float(), self.eps, dtype)
        return self._by_torch(x.float(), self.weight.float()).to(dtype)

    def _by_torch(self, x: Tensor, norm_weight: Tensor) -> Tensor:
        if self.centred:
            return F.layer_norm(
                x, norm_weight.shape, norm_weight, None if self.bias is None else self.bias.float(), self.eps
            )
        if x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return _EagerRMSNorm.apply(x, norm_weight, self.eps)
        return F.rms_norm(x, norm_weight.shape, norm_weight, self.eps)


class _EagerRMSNorm(torch.autograd.Function):
    """torch has no fused RMSNorm on the CPU, and autograd's version makes twice these passes over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = torch.rsqrt(length.square() / x.shape[-1] + eps)
        unit = x * scale
        ctx.save_for_backward(unit, scale, norm_weight)
        return unit * norm_weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, norm_weight = ctx.saved_tensors
        product = (grad * unit).reshape(-1, norm_weight.numel())
        along = (product @ norm_weight).view(scale.shape)
        grad_x = (grad * norm_weight).addcmul_(unit, along, value=-1 / norm_weight.numel()).mul_(scale)
        return grad_x, product.sum(0), None


def gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return rows.swiglu(gate, up) if activation is F.silu and rows.accepts(gate) else activation(gate) * up


class MLP(nn.Module):
    def __init__(self, arch: Architecture, inner: int, gated: bool, bias: bool) -> None:
        super().__init__()
        width, fan_out = arch.hidden_size, 2 * inner if gated else inner
        self.gate_proj = Linear(width, inner, Role.HIDDEN, bias, fan_out) if gated else None
        self.up_proj = Linear(width, inner, Role.HIDDEN, bias, fan_out)
        self.down_proj = Linear(inner, width, Role.OUTPUT, bias)
        self.activation = ACTIVATIONS[arch.hidden_act]

    def forward(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(self.activation(self.up_proj(x)))
        return self.down_proj(gated(self.activation, self.gate_proj(x), self.up_proj(x)))
