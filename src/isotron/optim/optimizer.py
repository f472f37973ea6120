"""One optimizer step for a whole model: unscale, clip, skip if not finite, update.

Every decision is a tensor on the device, so a step never waits for a GPU. The state is one flat
dictionary keyed by parameter name, which is what a checkpoint stores.
"""

from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from isotron import hardware
from isotron.config import either, settled
from isotron.config.rates import USUAL
from isotron.config.schema import OptimizerConfig
from isotron.optim.muon import descend, nesterov, orthogonalise_whole
from isotron.roles import BLOCK_MATRICES, Role

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 2000


class Partners(NamedTuple):
    """What needs whole tensors, of which this process may hold only parts. Both take gradients by name."""

    norm: Callable[[dict[str, Tensor]], Tensor]
    orthogonalise: Callable[[dict[str, Tensor], int], None]


_ALONE = Partners(lambda grads: total_norm(list(grads.values())), orthogonalise_whole)


def muon_dtype(precision: str) -> torch.dtype:
    """Return the dtype in which updates are exchanged and orthogonalised. fp16 has too little range."""
    return torch.bfloat16 if precision in ("bf16", "fp8") else torch.float32


def local(tensor: Tensor) -> Tensor:
    """What this process holds of a tensor that FSDP may have sharded."""
    return getattr(tensor, "_local_tensor", tensor)


class Optimizer:
    def __init__(
        self,
        parameters: dict[str, Tensor],
        roles: dict[str, Role],
        config: OptimizerConfig,
        precision: str,
        multipliers: dict[str, float] | None = None,
        partners: Partners | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`multipliers` scale AdamW's or SGD's rate, by name. Muon's steps have that scaling already.

        `device` is needed where there may be no parameter, as on a pipeline's stage that is all frozen.
        """
        self.parameters, self.config, self.precision = parameters, config, precision
        self.partners = partners or _ALONE
        self._nesterov: Callable[..., Tensor] = nesterov
        self._descend: Callable[..., None] = descend
        self.groups: dict[tuple[str, float, float], list[str]] = defaultdict(list)
        """Parameter names by (rule, weight decay, peak rate)."""
        self.state: dict[str, Tensor] = {}
        for name, parameter in zip(parameters, map(local, parameters.values()), strict=True):
            rule = "adamw" if config.name == "muon" and roles[name] not in BLOCK_MATRICES else config.name
            decay = config.muon_weight_decay if rule == "muon" else config.weight_decay
            usual = config.router_lr if roles[name] == Role.ROUTER else config.lr
            rate: float = settled(config.muon_lr if rule == "muon" else usual)
            rate *= 1 if rule == "muon" else (multipliers or {}).get(name, 1)
            exempt = roles[name] in config.no_decay or any(
                fnmatchcase(name, word) for word in config.no_decay_names
            )
            self.groups[rule, 0.0 if exempt else decay, rate].append(name)
            if rule == "adamw":
                self.state[f"{name}.exp_avg"] = torch.zeros_like(parameter)
                self.state[f"{name}.exp_avg_sq"] = torch.zeros_like(parameter)
                self.state[f"{name}.step"] = parameter.new_zeros(())
            elif rule == "muon" or config.momentum:
                self.state[f"{name}.momentum"] = torch.zeros_like(parameter)
        device = device or next(iter(parameters.values())).device
        # The loss scale is stored in every precision, so that a resume may change the precision.
        scalars = {"loss_scale": _FIRST_LOSS_SCALE, "steps_at_scale": 0.0, "skipped_in_a_row": 0.0}
        self.state |= {name: torch.tensor(value, device=device) for name, value in scalars.items()}
        self.loss_scale = self.state["loss_scale"] if precision == "fp16" else torch.ones((), device=device)
        """What the loss is multiplied by before the backward pass. The step changes it in place."""

    def rates(self, factor: float) -> dict[str, float | None]:
        lr: float = settled(self.config.lr)
        muon_lr = settled(self.config.muon_lr) * factor if self.config.name == "muon" else None
        return {"lr": lr * factor, "muon_lr": muon_lr}

    @torch.no_grad()
    def step(self, factor: float, judge: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None) -> Tensor:
        """Update at `factor` times the peak rates, and drop the gradients. Returns their unclipped norm.

        From that norm, `judge` says whether to skip the step, and whether to count it as bad
        though it is made.
        """
        grads = {name: local(settled(parameter.grad)) for name, parameter in self.parameters.items()}
        self.drop_gradients()  # Each is now freed as soon as it is used.
        norm = self.partners.norm(grads) / self.loss_scale
        skips, is_bad = judge(norm) if judge else norm.new_zeros(2, dtype=torch.bool)
        finite = norm.isfinite() & ~skips
        divisor = self.loss_scale.clone()
        if self.config.clip:
            divisor *= ((norm + 1e-6) / self.config.clip).clamp(min=1)
        rules = {"adamw": self._adamw, "muon": self._muon, "sgd": self._sgd}
        for (rule, decay, rate), names in self.groups.items():
            weights = [local(self.parameters[name]) for name in names]
            rules[rule](
                names, weights, [grads.pop(name) for name in names], rate * factor, decay, divisor, finite
            )
        self.state["skipped_in_a_row"].add_(1).mul_(~finite | is_bad)
        self._rescale(norm.isfinite())
        return norm

    @torch.no_grad()
    def compile(self, compiler: Callable[..., Any] | None) -> None:
        """Compile Muon's elementwise passes now, by a step on the gradients at hand that changes nothing."""
        self._nesterov = compiler(nesterov, fullgraph=True) if compiler else nesterov
        self._descend = compiler(descend, fullgraph=True) if compiler else descend
        one, never = torch.ones_like(self.loss_scale), torch.zeros_like(self.loss_scale, dtype=torch.bool)
        for (rule, _, _), names in self.groups.items():
            for name in names if compiler and rule == "muon" else ():
                weight = self.parameters[name]
                update = self._update(name, local(settled(weight.grad)), one, never)
                self._descend(local(weight).detach(), update, one, 0 * one)

    def reset(self) -> None:
        for key, slot in self.state.items():
            slot.fill_(_FIRST_LOSS_SCALE * (key == "loss_scale"))

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def _slots(self, names: list[str], slot: str) -> list[Tensor]:
        return [self.state[f"{name}.{slot}"] for name in names]

    def _adamw(
        self,
        names: list[str],
        weights: list[Tensor],
        grads: list[Tensor],
        lr: float,
        decay: float,
        divisor: Tensor,
        finite: Tensor,
    ) -> None:
        if not hardware.capabilities(divisor.device).fused_adamw:
            self._plain_adamw(names, weights, grads, lr, decay, divisor, finite)
            return
        adamw(
            weights,
            grads,
            self._slots(names, "exp_avg"),
            self._slots(names, "exp_avg_sq"),
            [],
            self._slots(names, "step"),
            fused=True,
            grad_scale=divisor,
            found_inf=(~finite).float(),
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=self.config.eps,
            maximize=False,
        )

    def _plain_adamw(
        self,
        names: list[str],
        weights: list[Tensor],
        grads: list[Tensor],
        lr: float,
        decay: float,
        divisor: Tensor,
        finite: Tensor,
    ) -> None:
        """torch's unfused AdamW cannot skip a step without the host knowing of it."""
        (beta1, beta2), applies = self.config.betas, finite.float()
        shares, step_lr = (applies * (1 - beta1), applies * (1 - beta2)), applies * lr
        kept = 1 - step_lr * decay
        for name, weight, grad in zip(names, weights, grads, strict=True):
            mean, square, step = (self.state[f"{name}.{slot}"] for slot in ("exp_avg", "exp_avg_sq", "step"))
            grad = torch.where(finite, grad / divisor, 0)
            count = step.add_(applies).clamp(min=1)
            mean.lerp_(grad, shares[0])
            square.lerp_(grad.square_(), shares[1])
            deviation = (square / (1 - beta2**count)).sqrt_().add_(self.config.eps)
            descend(weight, mean / deviation, kept, step_lr / (1 - beta1**count))

    def _muon(
        self,
        names: list[str],
        weights: list[Tensor],
        grads: list[Tensor],
        lr: float,
        decay: float,
        divisor: Tensor,
        finite: Tensor,
    ) -> None:
        if finite.is_cpu and not finite:
            return
        applies = None if finite.is_cpu else finite
        updates = {name: self._update(name, grads.pop(0), divisor, applies) for name in names}
        self.partners.orthogonalise(
            updates, either(self.config.muon_iterations, USUAL["optimizer.muon_iterations"])
        )
        step_lr = finite * lr
        kept = 1 - step_lr * decay
        for weight, direction in zip(weights, updates.values(), strict=True):
            self._descend(weight.detach(), direction, kept, step_lr)

    def _update(self, name: str, grad: Tensor, divisor: Tensor, applies: Tensor | None) -> Tensor:
        momentum = either(self.config.muon_momentum, USUAL["optimizer.muon_momentum"])
        buffer = self.state[f"{name}.momentum"]
        return self._nesterov(grad.detach(), buffer, divisor, applies, momentum, muon_dtype(self.precision))

    def _sgd(
        self,
        names: list[str],
        weights: list[Tensor],
        grads: list[Tensor],
        lr: float,
        decay: float,
        divisor: Tensor,
        finite: Tensor,
    ) -> None:
        torch._foreach_div_(grads, divisor)
        if not (finite.is_cpu and finite):
            for grad in grads:
                grad.nan_to_num_(0, 0, 0)
        torch._foreach_mul_(grads, finite.float())
        if self.config.momentum:
            buffers = self._slots(names, "momentum")
            torch._foreach_mul_(buffers, torch.where(finite, self.config.momentum, 1.0))
            torch._foreach_add_(buffers, grads)
            grads = list(torch._foreach_mul(buffers, finite.float()))
        torch._foreach_mul_(weights, 1 - finite * (lr * decay))
        torch._foreach_add_(weights, grads, alpha=-lr)

    def _rescale(self, finite: Tensor) -> None:
        """In fp16, halve the loss scale at each overflow, and double it after a quiet stretch."""
        if self.precision == "fp16":
            quiet = self.state["steps_at_scale"].add_(1).mul_(finite)
            doubles = quiet >= _STEPS_BEFORE_DOUBLING
            self.loss_scale.mul_(torch.where(finite, 1.0 + doubles, 0.5))
            quiet.mul_(~doubles)


def total_norm(grads: list[Tensor]) -> Tensor:
    if grads[0].is_cpu:
        # Over a whole large tensor, torch's CPU norm uses one thread and loses digits. By rows it does not.
        grads = [
            torch.linalg.vector_norm(grad, dim=-1).flatten() if grad.ndim > 1 else grad for grad in grads
        ]
        return torch.linalg.vector_norm(torch.cat(grads), dtype=torch.float64).float()
    return torch.nn.utils.get_total_norm(grads)
