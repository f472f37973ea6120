"""A mixture of experts: the router, the stacked experts, and the shared ones. No token is dropped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron import plugins
from isotron.config import Architecture
from isotron.kernels import ops
from isotron.model.context import Context
from isotron.model.layers import MLP, Linear, RMSNorm, Weighted
from isotron.roles import Role


class Router(Weighted):
    """A top-k router. Its buffers change only between steps, so no micro-batch affects another's routing."""

    choice_bias: Tensor | None
    """This is added to the scores when experts are chosen, but never for their gates."""
    load: Tensor
    """This is each expert's token count in the previous step, as a multiple of the mean."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__((arch.num_experts, arch.hidden_size), Role.ROUTER, arch.expert_bias)
        self.top_k, self.renormalise = arch.num_experts_per_tok, arch.norm_topk_prob
        self.bias_step, self.is_sigmoid = arch.router_bias_step, arch.sigmoid_router
        self.groups, self.top_groups = arch.n_group, arch.topk_group
        self.gate_scale = arch.routed_scaling_factor
        scales = Weighted((arch.num_experts,), Role.NORM_WEIGHT, start=1.0)
        self.expert_scale = scales if arch.experts_beside_mlp else None
        self.register_buffer("load", torch.empty(arch.num_experts, device="meta"))
        self.register_buffer("choice_bias", torch.empty_like(self.load) if arch.router_bias else None)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the chosen experts and their gates, each (tokens, top_k), and each token's balance term.

        x: (tokens, width). The balance term is the experts' load, weighted by the token's probabilities.
        """
        logits = F.linear(x.float(), self.weight.float(), self.bias_as(torch.float32))
        scores = logits.sigmoid() if self.is_sigmoid else logits
        chosen = self._chosen(scores.detach())
        if self.is_sigmoid:  # A softmax of these divides each sigmoid by their sum.
            logits = F.logsigmoid(logits)
        probabilities = logits.softmax(-1)
        if self.renormalise:
            gates = logits.gather(1, chosen).softmax(-1)
        else:
            gates = (scores if self.is_sigmoid else probabilities).gather(1, chosen)
        if self.gate_scale != 1:
            gates = gates * self.gate_scale
        if self.expert_scale:
            gates = gates * self.expert_scale.weight.expand(len(x), -1).gather(1, chosen)
        # Around 1, so that an even load gives no gradient at all, and not rounding noise for Adam to magnify.
        return chosen, gates, 1 + probabilities @ (self.load.float() - 1)

    def _chosen(self, scores: Tensor) -> Tensor:
        if self.choice_bias is not None:
            scores = scores + self.choice_bias
        if self.top_groups < self.groups:
            by_group = scores.unflatten(1, (self.groups, -1))
            best = by_group.topk(2).values.sum(-1).topk(self.top_groups, sorted=False).indices
            barred = scores.new_full(by_group.shape[:2], -torch.inf).scatter(1, best, 0.0)
            scores = (by_group + barred[..., None]).flatten(1)
        return scores.topk(self.top_k, sorted=False).indices

    def rebalance(self, counts: Tensor, applies: Tensor) -> None:
        """Update the load and the bias from a step's tokens per expert, but only if `applies` is true."""
        total, scaled = counts.sum(), counts * len(counts)
        applies = applies & (total > 0)
        self.load.copy_(torch.where(applies, scaled / total, self.load))
        if self.choice_bias is not None:
            self.choice_bias += self.bias_step * applies * (total - scaled).sign()


class ExpertLinear(Weighted):
    """One matrix for each expert, in one tensor, so that an expert without tokens has a gradient too."""

    def forward(self, rows: Tensor, ends: Tensor, gates: Tensor | None = None) -> Tensor:
        """Multiply each expert's rows. `gates`, (count, 1), have scaled the rows, and scale the bias."""
        if self.quantized:
            out = self.quantized.matmul(rows, ends)
        else:
            out = ops.grouped_linear(rows, self.weight.to(rows.dtype), ends)
        if (bias := self.bias_as(rows.dtype)) is None:
            return out
        # A matmul picks each row's bias, since a lookup's gradient would add in 16 bits and in any order.
        before_end = (torch.arange(len(rows), device=rows.device)[:, None] < ends).to(rows.dtype)
        one_hot = before_end - F.pad(before_end[:, :-1], (1, 0))
        return torch.addmm(out, one_hot if gates is None else one_hot * gates, bias)


class Experts(nn.Module):
    """The routed experts' gated MLPs, computed as grouped matmuls."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        count, width, inner = arch.num_experts, arch.hidden_size, arch.moe_intermediate_size
        self.gate_proj = ExpertLinear((count, inner, width), Role.HIDDEN, arch.expert_bias, fan_out=2 * inner)
        self.up_proj = ExpertLinear((count, inner, width), Role.HIDDEN, arch.expert_bias, fan_out=2 * inner)
        self.down_proj = ExpertLinear((count, width, inner), Role.OUTPUT, arch.expert_bias)
        self.limit = float(arch.swiglu_limit)
        self.activation = plugins.get("activation", arch.hidden_act)

    def forward(self, rows: Tensor, gates: Tensor | None, ends: Tensor) -> Tensor:
        """rows: (count, width), sorted by expert; gates: (count, 1); ends: where each expert's rows end."""
        gate, up = self.gate_proj(rows, ends), self.up_proj(rows, ends)
        inner = (
            ops.clamped_swiglu(gate, up, self.limit) if self.limit else ops.gated(self.activation, gate, up)
        )
        if gates is None:
            return self.down_proj(inner, ends)
        gates = gates.to(rows.dtype)
        return self.down_proj(inner * gates, ends, gates)


class MoE(nn.Module):
    """A mixture-of-experts layer, with routed experts and optional shared ones."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.router = Router(arch)
        self.experts = Experts(arch)
        self.shared_experts = nn.ModuleList(
            MLP(arch, arch.shared_expert_intermediate_size, gated=True, bias=False)
            for _ in range(arch.num_shared_experts)
        )
        self.dispatch: Callable[..., Tensor] | None = None
        """Under expert parallelism, this runs the experts across the ranks that hold them."""
        has_gate = arch.shared_expert_gate
        self.shared_expert_gate = Linear(arch.hidden_size, 1, Role.ROUTER, False) if has_gate else None

    def forward(self, x: Tensor, routed_by: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """x: (batch, length, width). Also returns `tokens_per_expert` by row, and `balance` by token.

        The router reads `routed_by`, if that is given, and otherwise x.
        """
        tokens = x.flatten(0, 1)
        chosen, gates, balance = self.router(tokens if routed_by is None else routed_by.flatten(0, 1))
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(self.router.load), device=x.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        sources = order // chosen.shape[1]
        places = order.argsort().view(chosen.shape)
        rows = _Permute.apply(tokens, sources, places)
        arguments = rows, gates.flatten().gather(0, order)[:, None], ends
        rows = self.dispatch(self.experts, *arguments) if self.dispatch else self.experts(*arguments)
        mixed = _Unpermute.apply(rows, sources, places).view(x.shape)
        for expert in self.shared_experts:
            gate = self.shared_expert_gate
            mixed = mixed + (expert(x) if gate is None else expert(x) * gate(x).sigmoid())
        by_row = chosen.view(len(x), -1)
        counts = by_row.new_zeros(len(x), len(numbers)).scatter_add(1, by_row, torch.ones_like(by_row))
        return mixed, {"tokens_per_expert": counts, "balance": balance.view(x.shape[:2])}


class SideExperts(nn.Module):
    """Gemma 4's experts, which run beside the dense MLP. The router and the experts have their own norms."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.router_norm, self.input_norm, self.output_norm, self.dense_norm = (
            RMSNorm(arch.hidden_size, arch) for _ in range(4)
        )
        self.moe = MoE(arch)

    def forward(self, x: Tensor, dense: Tensor, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the experts' output for the residual stream x, added to the `dense` MLP's."""
        tp, routed_by = context.tp, self.router_norm(x) * x.shape[2] ** -0.5
        mixed, extras = self.moe(tp.enter(self.input_norm(x, context.dtype)), tp.enter(routed_by))
        return self.dense_norm(dense, x.dtype) + self.output_norm(tp.leave(mixed), x.dtype), extras


def _unpermute(rows: Tensor, places: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not rows.is_cpu:
        return rows[places].sum(1)
    return F.embedding_bag(places, rows.detach(), mode="sum")


class _Permute(torch.autograd.Function):
    """Copies each token to one row for each of its experts, sorted by expert.

    `sources` has each row's token, and `places` each token's rows. This and `_Unpermute` are each other's
    gradients. Both only gather, where autograd would scatter, which is slower and on a GPU adds in any order.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return tokens.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _unpermute(grad, *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(sources)
        return _unpermute(rows, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None
