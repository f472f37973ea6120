"""Recurrent depth: one block that runs many times, and the halting that weighs its loops for each token.

The design is the OpenMythos project's. Halting is Graves's adaptive computation time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron.config import Architecture
from isotron.model.block import Block, Extras, build_norm
from isotron.model.context import Context, LayerCache
from isotron.model.layers import Embedding, Linear, Weighted, normalise
from isotron.roles import Role
from isotron.seeds import derive_seed


def loops_at(arch: Architecture, seed: int, step: int) -> int | None:
    """Return the number of loops that a training step draws from `loop_counts`, or None without them."""
    counts = arch.loop_counts
    return counts[derive_seed(seed, "loops", step) % len(counts)] if counts else None


def loop_signals(count: int, width: int, device: torch.device) -> Tensor:
    """Return sinusoidal embeddings of the loop indices, as (count, width). They fill the first eighth."""
    size = width // 8
    exponents = torch.arange(0, size, 2, device=device, dtype=torch.float32) / size
    angles = torch.arange(count, device=device)[:, None] * 10_000**-exponents
    return F.pad(torch.cat([angles.sin(), angles.cos()], -1)[:, :size], (0, width - size))


class Injection(nn.Module):
    """Computes h = A * h + B * e. A is a decay in discrete time, and so stays below 1 whatever is learned."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.log_rate = Weighted((width,), Role.INJECTION)
        self.log_dt = Weighted((1,), Role.INJECTION)
        self.input_gain = Weighted((width,), Role.INJECTION, start=0.1)

    def decay(self) -> Tensor:
        # Below -10, the result would round to 1.
        return (self.log_dt.weight.float() + self.log_rate.weight.float()).clamp(-10, 20).exp().neg().exp()

    def forward(self, state: Tensor, encoded: Tensor) -> Tensor:
        return self.decay() * state + self.input_gain.weight * encoded


class LoopStep(nn.Module):
    """One loop iteration. It is compiled and checkpointed as a unit, so its index comes in as tensors."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.norm = build_norm(arch)
        self.block = Block(arch, layer)
        self.lora_down = Linear(arch.hidden_size, arch.loop_lora_rank, Role.ADAPTER, False)
        self.lora_up = Linear(arch.loop_lora_rank, arch.hidden_size, Role.ADAPTER, False)
        self.injection = Injection(arch.hidden_size)

    def forward(
        self,
        state: Tensor,
        encoded: Tensor,
        signal: Tensor,
        lora_scale: Tensor,
        context: Context,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Extras]:
        out, extras = self.block(normalise(self.norm, state + signal + encoded), context, cache)
        narrow = self.lora_down(out.to(context.dtype)) * lora_scale
        return self.injection(state, encoded) + out + self.lora_up(narrow.to(context.dtype)), extras


class Halting:
    """Each token's share of each loop, in fp32. The shares of a token add up to 1."""

    def __init__(self, like: Tensor, threshold: float) -> None:
        self.threshold = threshold
        self.given = self.loops = self.remainder = torch.zeros_like(like, dtype=torch.float32)
        self.running = torch.ones_like(like, dtype=torch.bool)

    def share(self, probability: Tensor, last: bool) -> Tensor:
        """Return each token's share of this loop, given its halting probability."""
        continues = self.running & (self.given + probability < self.threshold) & (not last)
        rest = (1 - self.given) * (self.running & ~continues)
        part = probability * continues
        self.given, self.remainder = self.given + part, self.remainder + rest
        self.loops, self.running = self.loops + self.running, continues
        return part + rest


class Loop(nn.Module):
    """A layer that applies one block repeatedly, with optional halting for each token."""

    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.threshold = arch.act_threshold
        self.step = LoopStep(arch, layer)
        self.lora_scale = Embedding((arch.max_loop_iters, arch.loop_lora_rank), Role.ADAPTER)
        self.halt = Linear(arch.hidden_size, 1, Role.ROUTER, True) if arch.halting else None
        if self.halt:
            self.halt.bias_start = arch.halting_bias

    def forward(
        self, x: Tensor, context: Context, caches: Sequence[LayerCache | None]
    ) -> tuple[Tensor, Extras]:
        """Run one loop for each cache. A halted token is still computed, as later tokens attend to it."""
        # The state is a long sum of small terms, so it is fp32 whatever the stream is.
        count, stream_dtype, x = len(caches), x.dtype, x.float()
        signals = loop_signals(count, x.shape[-1], x.device)
        rows = torch.arange(count, device=x.device).clamp(max=len(self.lora_scale.weight) - 1)
        scales = self.lora_scale(rows)
        halting = Halting(x[..., 0], self.threshold)
        # A copy, or the compiler would make a second graph for the loop in which both inputs are one tensor.
        state, result, totals = x.clone(), torch.zeros_like(x), Extras()
        for index, cache in enumerate(caches):
            state, extras = self.step(state, x, signals[index].clone(), scales[index].clone(), context, cache)
            totals = {name: totals.get(name, 0) + value for name, value in extras.items()}
            if self.halt:
                share = halting.share(self.halt(state)[..., 0].sigmoid(), last=index == count - 1)
                result = result.addcmul(share[..., None], state)
        if totals:
            totals["balance"] = totals["balance"] / count
        if not self.halt:
            return state.to(stream_dtype), totals
        totals |= {"loops_used": halting.loops, "ponder": halting.loops + halting.remainder}
        return result.to(stream_dtype), totals
