"""One optimizer step for a whole model: unscale, clip, skip if not finite, and update with AdamW or SGD.

Every decision is a tensor on the device, so a step never waits for a GPU. The state is one flat
dictionary keyed by parameter name, which is what a checkpoint stores.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from isotron import hardware, plugins
from isotron.config.resolved import OptimizerSettings
from isotron.roles import Role

_FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 2000

SpikeCheck = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From the gradient norm, it says whether to skip the step, and whether to count a step as bad."""


def local(tensor: Tensor) -> Tensor:
    """Return what this rank holds of a tensor that FSDP may have sharded."""
    return getattr(tensor, "_local_tensor", tensor)


def local_grad(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return local(parameter.grad)


def total_norm(grads: list[Tensor]) -> Tensor:
    if grads[0].is_cpu:
        # Over a whole large tensor, torch's CPU norm uses one thread and loses digits. By rows it does not.
        rows = [torch.linalg.vector_norm(grad, dim=-1) if grad.ndim > 1 else grad for grad in grads]
        return torch.linalg.vector_norm(torch.cat([x.flatten() for x in rows]), dtype=torch.float64).float()
    return torch.nn.utils.get_total_norm(grads)


class Collectives(NamedTuple):
    """The two operations that need whole tensors, of which a rank may hold only shards."""

    norm: Callable[[dict[str, Tensor]], Tensor]
    orthogonalise: Callable[[dict[str, Tensor], int], None]


@dataclass(frozen=True)
class OptimizerParams:
    """The parameters that an optimizer updates, and what it must know about them."""

    parameters: dict[str, Tensor]
    roles: dict[str, Role]
    device: torch.device
    precision: str = "fp32"
    lr_multipliers: Mapping[str, float] = field(default_factory=dict)
    """muP scales each matrix's learning rate by these."""
    collectives: Collectives | None = None


class Group(NamedTuple):
    """What the parameters of one update have in common."""

    rule: str
    weight_decay: float
    peak_lr: float


class Update(NamedTuple):
    """One group's tensors in one step."""

    names: list[str]
    weights: list[Tensor]
    grads: list[Tensor]
    lr: Any
    """This is a float, or a tensor if the step is part of a CUDA graph."""
    weight_decay: float
    divisor: Tensor
    """The gradients are still to be divided by this, which unscales and clips them."""
    applies: Tensor
    """If this is false, nothing may change."""


class Optimizer:
    """The base of all optimizers. A subclass adds its tensors to `state`, and implements `_update`."""

    def __init__(self, params: OptimizerParams, settings: OptimizerSettings) -> None:
        self.params, self.parameters, self.settings = params, params.parameters, settings
        self.groups: dict[Group, list[str]] = defaultdict(list)
        self.state: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            group = self._group_of(name)
            by_name = any(fnmatchcase(name, pattern) for pattern in settings.no_decay_names)
            if by_name or params.roles[name] in settings.no_decay:
                group = group._replace(weight_decay=0.0)
            self.groups[group].append(name)
            self.state |= {f"{name}.{key}": x for key, x in self._new_state(group, local(parameter)).items()}
        # The loss scale is stored in every precision, so that a resume may change the precision.
        scalars = {"loss_scale": _FIRST_LOSS_SCALE, "steps_at_scale": 0.0, "skipped_in_a_row": 0.0}
        self.state |= {name: torch.tensor(value, device=params.device) for name, value in scalars.items()}
        in_fp16 = params.precision == "fp16"
        self.loss_scale = self.state["loss_scale"] if in_fp16 else torch.ones((), device=params.device)
        """The loss is multiplied by this before the backward pass. A step changes it in place."""

    @torch.no_grad()
    def step(self, lr_factor: float | Tensor, check_spike: SpikeCheck | None = None) -> Tensor:
        """Update at `lr_factor` times the peak learning rates, and return the unclipped gradient norm."""
        grads = {name: local_grad(parameter) for name, parameter in self.parameters.items()}
        self.drop_gradients()  # Each is now freed as soon as it is used.
        collectives = self.params.collectives
        norm = (collectives.norm(grads) if collectives else total_norm([*grads.values()])) / self.loss_scale
        skips, is_bad = check_spike(norm) if check_spike else norm.new_zeros(2, dtype=torch.bool)
        applies = norm.isfinite() & ~skips
        divisor = self.loss_scale.clone()
        if self.settings.clip:
            divisor *= ((norm + 1e-6) / self.settings.clip).clamp(min=1)
        self._update_all(grads, lr_factor, divisor, applies)
        self.state["skipped_in_a_row"].add_(1).mul_(~applies | is_bad)
        if self.params.precision == "fp16":
            self._rescale(norm.isfinite())
        return norm

    def _update_all(
        self, grads: dict[str, Tensor], lr_factor: float | Tensor, divisor: Tensor, applies: Tensor
    ) -> None:
        for group, names in self.groups.items():
            weights = [local(self.parameters[name]) for name in names]
            own, lr = [grads.pop(name) for name in names], group.peak_lr * lr_factor
            self._update(group, Update(names, weights, own, lr, group.weight_decay, divisor, applies))

    def _rescale(self, finite: Tensor) -> None:
        """Halve the loss scale at each overflow, and double it after enough steps without one."""
        steps_without_overflow = self.state["steps_at_scale"].add_(1).mul_(finite)
        doubles = steps_without_overflow >= _STEPS_BEFORE_DOUBLING
        self.loss_scale.mul_(torch.where(finite, 1.0 + doubles, 0.5))
        steps_without_overflow.mul_(~doubles)

    def _group_of(self, name: str) -> Group:
        settings = self.settings
        lr = settings.router_lr if self.params.roles[name] == Role.ROUTER else settings.lr
        return Group(settings.name, settings.weight_decay, lr * self.params.lr_multipliers.get(name, 1))

    def _new_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        return {}

    def _update(self, group: Group, update: Update) -> None:
        raise NotImplementedError

    def _state_of(self, names: list[str], key: str) -> list[Tensor]:
        return [self.state[f"{name}.{key}"] for name in names]

    def learning_rates(self, lr_factor: float) -> dict[str, float | None]:
        return {"lr": self.settings.lr * lr_factor, "muon_lr": None}

    def compile(self, compiler: Callable[..., Any] | None) -> None:
        """Compile the parts that benefit, or undo that. The parameters must have gradients."""

    def drop_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def reset(self) -> None:
        for key, tensor in self.state.items():
            tensor.fill_(_FIRST_LOSS_SCALE * (key == "loss_scale"))

    def saved_state(self) -> dict[str, Tensor]:
        """Return the tensors for a checkpoint. A parameter's state has keys of the form `parameter.word`."""
        return self.state

    def is_like_its_parameter(self, key: str, tensor: Tensor) -> bool:
        """Say whether a saved tensor has one element for each of its parameter's, and is sharded like it."""
        return tensor.ndim > 0

    def load_state(self, read: Callable[[dict[str, Tensor]], None], shapes: Mapping[str, list[int]]) -> None:
        """Restore a checkpoint, which holds tensors of these shapes. `read` fills tensors by their keys."""
        read(self.state)


@plugins.register("optimizer", "adamw")
class AdamW(Optimizer):
    """AdamW, with torch's fused kernel where the device has it."""

    def _new_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        zeros = torch.zeros_like
        return {"exp_avg": zeros(weight), "exp_avg_sq": zeros(weight), "step": weight.new_zeros(())}

    def _update(self, group: Group, update: Update) -> None:
        if not hardware.capabilities(update.divisor.device).fused_adamw:
            self._unfused(update)
            return
        adamw(
            update.weights,
            update.grads,
            self._state_of(update.names, "exp_avg"),
            self._state_of(update.names, "exp_avg_sq"),
            [],
            self._state_of(update.names, "step"),
            fused=True,
            grad_scale=update.divisor,
            found_inf=(~update.applies).float(),
            amsgrad=False,
            beta1=self.settings.betas[0],
            beta2=self.settings.betas[1],
            lr=update.lr,
            weight_decay=update.weight_decay,
            eps=self.settings.eps,
            maximize=False,
        )

    def _unfused(self, update: Update) -> None:
        """Apply AdamW in plain operations. torch's unfused one cannot skip a step without a host sync."""
        (beta1, beta2), applies = self.settings.betas, update.applies.float()
        shares, lr = (applies * (1 - beta1), applies * (1 - beta2)), applies * update.lr
        kept = 1 - lr * update.weight_decay
        for name, weight, grad in zip(update.names, update.weights, update.grads, strict=True):
            mean, square, step = (self.state[f"{name}.{key}"] for key in ("exp_avg", "exp_avg_sq", "step"))
            grad = torch.where(update.applies, grad / update.divisor, 0)
            count = step.add_(applies).clamp(min=1)
            mean.lerp_(grad, shares[0])
            square.lerp_(grad.square_(), shares[1])
            deviation = (square / (1 - beta2**count)).sqrt_().add_(self.settings.eps)
            descend(weight, mean / deviation, kept, lr / (1 - beta1**count))


@plugins.register("optimizer", "sgd")
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum and decoupled weight decay."""

    def _new_state(self, group: Group, weight: Tensor) -> dict[str, Tensor]:
        return {"momentum": torch.zeros_like(weight)} if self.settings.momentum else {}

    def _update(self, group: Group, update: Update) -> None:
        grads, applies, momentum = update.grads, update.applies, self.settings.momentum
        torch._foreach_div_(grads, update.divisor)
        if not (applies.is_cpu and applies):
            for grad in grads:
                grad.nan_to_num_(0, 0, 0)
        torch._foreach_mul_(grads, applies.float())
        if momentum:
            buffers = self._state_of(update.names, "momentum")
            torch._foreach_mul_(buffers, torch.where(applies, momentum, 1.0))
            torch._foreach_add_(buffers, grads)
            grads = list(torch._foreach_mul(buffers, applies.float()))
        torch._foreach_mul_(update.weights, 1 - applies * (update.lr * update.weight_decay))
        torch._foreach_add_(update.weights, grads, alpha=-update.lr)


def descend(weight: Tensor, direction: Tensor, kept: Tensor, lr: Tensor) -> None:
    """Take a step in place. `kept` is the share of the weight that its decay leaves."""
    weight.mul_(kept).addcmul_(direction, lr, value=-1)
