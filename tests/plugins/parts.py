"""The manual's plugin, and parts that are harder to run than its examples are."""

import re
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import isotron

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
IDEAS = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S))


@isotron.register("mlp", "awkward")
class Awkward(nn.Module):
    """It has every kind of tensor that a stock module may have."""

    def __init__(self, arch, layer):
        super().__init__()
        width = arch.hidden_size
        self.up, self.down = nn.Linear(width, 5), nn.Conv1d(5, width, 1)
        self.norm = nn.LayerNorm(5)
        self.scale = nn.Parameter(torch.tensor(0.5 + layer))
        self.fixed = nn.Parameter(torch.randn(5), requires_grad=False)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("order", torch.randperm(5))
        self.register_buffer("ramp", torch.linspace(1, 2, 5), persistent=False)

    def forward(self, x):
        inner = F.gelu(self.norm(self.up(x)) * self.ramp + self.fixed)[..., self.order]
        return self.scale * self.down(inner.mT).mT


@isotron.register("optimizer", "scattered")
class Scattered(torch.optim.Optimizer):
    """It is elementwise, and keeps state in every place and form that published optimizers do."""

    def __init__(self, param_groups):
        super().__init__(param_groups, {"k": 0})
        self.decay = 1.0

    def step(self):
        self.decay *= 0.9
        for group in self.param_groups:
            group["k"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                state["last"] = [*state.get("last", [])[-1:], p.grad.clone()]
                state.setdefault("nested", {"sum": torch.zeros_like(p, dtype=torch.float64)})["sum"] += p.grad
                mean = state["nested"]["sum"] / state["count"] + sum(state["last"]) / group["k"]
                p.sub_(mean.float(), alpha=group["lr"] * (10 + self.decay))


@isotron.register("optimizer", "wrapper")
class Wrapper(torch.optim.Optimizer):
    def __init__(self, param_groups):
        super().__init__(param_groups, {})
        self.inner = torch.optim.RAdam(self.param_groups)

    def step(self):
        self.inner.step()


@isotron.register("optimizer", "secretive")
class Secretive(torch.optim.SGD):
    def step(self):
        self.seen = [*getattr(self, "seen", []), None]
        self.param_groups[0]["params"][0].grad *= len(self.seen)
        super().step()


@isotron.register("optimizer", "large_only")
class LargeOnly(torch.optim.SGD):
    """Like optax's Adafactor, it treats small matrices elementwise."""

    def step(self):
        for p in (p for group in self.param_groups for p in group["params"]):
            if p.ndim == 2 and min(p.shape) >= 16:
                p.grad /= p.grad.norm(dim=0)
        super().step()


@isotron.register("optimizer", "normalised")
class Normalised(torch.optim.SGD):
    def step(self):
        grads = [p.grad for group in self.param_groups for p in group["params"]]
        torch._foreach_div_(grads, torch.nn.utils.get_total_norm(grads))
        super().step()


isotron.register("optimizer", "torch_adamw")(lambda groups: torch.optim.AdamW(groups, betas=(0.9, 0.95)))
isotron.register("optimizer", "factored")(torch.optim.Adafactor)
isotron.register("norm", "stock")(lambda size, arch: nn.LayerNorm(size))
isotron.register("norm", "bare")(lambda size, arch: nn.RMSNorm(size, elementwise_affine=False))
isotron.register("activation", "soft")(F.softplus)


@isotron.register("objective", "smoothed")
def smoothed(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)


@isotron.register("attention", "plain_subclass")
class PlainSubclass(isotron.Attention):
    pass


@isotron.register("attention", "forgetful")
class Forgetful(isotron.Attention):
    def forward(self, x, context, cache=None):
        return super().forward(x, context)


@isotron.register("attention", "peeking")
class Peeking(isotron.Attention):
    causal = False

    def forward(self, x, context, cache=None):
        q, k, v = (one.transpose(1, 2) for one in self.project(x, context))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.o_proj(heads.transpose(1, 2).flatten(2))


@isotron.register("attention", "unbounded")
class Unbounded(Peeking):
    causal = True


@isotron.register("norm", "batch")
class OverTheBatch(nn.Module):
    def __init__(self, size, arch):
        super().__init__()

    def forward(self, x):
        return x - x.mean(0)
