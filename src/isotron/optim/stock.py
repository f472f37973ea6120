"""Runs a plugin's `torch.optim` optimizer, with isotron's schedule, clipping, skipping and checkpoints.

Such an optimizer makes its state as it goes, so a checkpoint stores the state's structure as JSON beside its
tensors. Both are kept by parameter name, and therefore move between layouts.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isotron import hardware, plugins
from isotron.config.resolved import OptimizerSettings
from isotron.errors import InputError, some
from isotron.optim.optimizer import Group, Optimizer, OptimizerParams, local

_STRUCTURE = "structure"
_SHARED = ("group_", "optimizer_")  # These start the keys of what several parameters have in common.
_OURS = ("params", "lr", "names")
_PLAIN = (bool, int, float, str, type(None))


class StockOptimizer(Optimizer):
    """Adapts a plugin's `torch.optim` optimizers to isotron's `Optimizer` interface."""

    def __init__(self, params: OptimizerParams, settings: OptimizerSettings) -> None:
        super().__init__(params, settings)
        # The optimizer sees plain parameters, which share their memory with this rank's shards.
        shards = {name: local(parameter).detach() for name, parameter in self.parameters.items()}
        self._weights = {name: nn.Parameter(shard) for name, shard in shards.items() if shard.numel()}
        self._build()

    def _group_of(self, name: str) -> Group:
        return super()._group_of(name)._replace(rule=self.params.roles[name].value)

    def _build(self) -> None:
        groups = [
            {
                "params": [self._weights[name] for name in names],
                "names": names,
                "role": group.rule,
                "lr": group.peak_lr,
                "weight_decay": group.weight_decay,
            }
            for group, every in self.groups.items()
            if (names := [name for name in every if name in self._weights])
        ]
        title = f"The optimizer {self.settings.name}"
        made = plugins.get("optimizer", self.settings.name)(groups) if groups else []
        self._optimizers: list[torch.optim.Optimizer] = (
            list(made) if isinstance(made, list | tuple) else [made]
        )
        if not all(isinstance(one, torch.optim.Optimizer) for one in self._optimizers):
            raise InputError(f"{title} must return a torch.optim.Optimizer, or a list of them.")
        self._peaks = [(group, group["lr"]) for one in self._optimizers for group in one.param_groups]
        places = {
            weight: (one, group)
            for one in self._optimizers
            for group in one.param_groups
            for weight in group["params"]
        }
        if missing := [name for name, weight in self._weights.items() if weight not in places]:
            raise InputError(
                f"{title} leaves out {some(missing)}. A group with lr=0 would keep them as they are."
            )
        self._places = {name: places[weight] for name, weight in self._weights.items()}
        self._at_start = {name: [_settings(x) for x in self._holders(name)] for name in self._weights}

    def _update_all(
        self, grads: dict[str, Tensor], lr_factor: float | Tensor, divisor: Tensor, applies: Tensor
    ) -> None:
        if not applies:  # The host waits for this, since a stock optimizer cannot skip a step by itself.
            return
        for name, weight in self._weights.items():
            weight.data = local(self.parameters[name]).detach()
            weight.grad = grads.pop(name).div_(divisor)
        for group, peak in self._peaks:
            group["lr"] = peak * lr_factor
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def reset(self) -> None:
        super().reset()
        self._build()

    def _holders(self, name: str) -> list[dict[str, Any]]:
        """Return where an optimizer may keep counters beside its `state`: in a group, and in itself."""
        optimizer, group = self._places[name]
        return [group, vars(optimizer)]

    def saved_state(self) -> dict[str, Tensor]:
        tensors = dict(self.state)
        for name, weight in self._weights.items():
            changed = [
                {key: value for key, value in _settings(now).items() if _differs(value, before.get(key, ...))}
                for now, before in zip(self._holders(name), self._at_start[name], strict=True)
            ]
            own, *wrapped = (one.state.get(weight, {}) for one in _with_wrapped(self._places[name][0]))
            pairs = zip(("", *_SHARED, "wrapped_"), (own, *changed, wrapped), strict=True)
            structure = [self._described(value, name, start, tensors) for start, value in pairs]
            text = bytearray(json.dumps(structure).encode())
            tensors[f"{name}.{_STRUCTURE}"] = torch.frombuffer(text, dtype=torch.uint8)
        return tensors

    def _described(self, value: Any, name: str, path: str, tensors: dict[str, Tensor]) -> Any:
        """Return a value of a parameter's state as JSON, and add the tensors in it to `tensors`."""
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Tensor):
            key = f"{name}.{path.removesuffix('_').replace('.', '_')}"
            while key in tensors or key.endswith(f".{_STRUCTURE}"):
                key += "_"
            # A checkpoint's file takes only contiguous tensors that share no memory.
            shares = path.startswith(_SHARED) or value.untyped_storage().nbytes() != value.nbytes
            tensors[key] = (value.detach().clone() if shares else value.detach()).contiguous()
            shape = None if self.is_like_its_parameter(key, value) else list(value.shape)
            return {"tensor": key, "dtype": str(value.dtype).removeprefix("torch."), "shape": shape}
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            described = [[key, self._described(x, name, f"{path}{key}_", tensors)] for key, x in items]
            return {next(kind for kind in (dict, list, tuple) if isinstance(value, kind)).__name__: described}
        raise InputError(
            f"The optimizer {self.settings.name} keeps a {type(value).__name__} in its state, which a "
            "checkpoint cannot hold. It can hold tensors, numbers, text, and lists and dictionaries of them."
        )

    def is_like_its_parameter(self, key: str, tensor: Tensor) -> bool:
        name, _, last = key.rpartition(".")
        return last != _STRUCTURE and tensor.ndim > 0 and tensor.shape == self._weights[name].shape

    def load_state(self, read: Callable[[dict[str, Tensor]], None], shapes: Mapping[str, list[int]]) -> None:
        keys = [f"{name}.{_STRUCTURE}" for name in self._weights]
        texts = {key: torch.empty(shapes.get(key, 0), dtype=torch.uint8) for key in keys}
        read(self.state | texts)
        tensors: dict[str, Tensor] = {}
        for name, text in zip(self._weights, texts.values(), strict=True):
            if len(text):
                own, *changed, wrapped = (
                    self._rebuilt(x, name, tensors) for x in json.loads(text.numpy().tobytes())
                )
                for one, values in zip(_with_wrapped(self._places[name][0]), (own, *wrapped), strict=False):
                    if values:
                        one.state[self._weights[name]] = values
                for holder, values in zip(self._holders(name), changed, strict=True):
                    holder.update(values)
        read(tensors)

    def _rebuilt(self, described: Any, name: str, tensors: dict[str, Tensor]) -> Any:
        """Invert `_described`. The tensors are still empty, and are added to `tensors`."""
        if not isinstance(described, dict):
            return described
        if key := described.get("tensor"):
            weight, group = self._weights[name], self._places[name][1]
            # torch's optimizers count their steps on the host, unless they are fused.
            on_host = key.endswith(".step") and not (group.get("fused") or group.get("capturable"))
            shape = weight.shape if described["shape"] is None else described["shape"]
            dtype, device = getattr(torch, described["dtype"]), hardware.HOST if on_host else weight.device
            tensors[key] = torch.empty(shape, dtype=dtype, device=device)
            return tensors[key]
        ((kind, items),) = described.items()
        values = {key: self._rebuilt(x, name, tensors) for key, x in items}
        return values if kind == "dict" else {"list": list, "tuple": tuple}[kind](values.values())


def _with_wrapped(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    """Return an optimizer, and those in its attributes that have a state of their own, as Lookahead's has."""
    inner = (one for one in vars(optimizer).values() if isinstance(one, torch.optim.Optimizer))
    return [optimizer, *(one for one in inner if one.state is not optimizer.state)]


def _settings(holder: dict[str, Any]) -> dict[str, Any]:
    kept = (*_PLAIN, Tensor)
    return {key: x for key, x in holder.items() if isinstance(x, kept) and key not in _OURS}


def _differs(value: Any, before: Any) -> bool:
    return isinstance(value, Tensor) or isinstance(before, Tensor) or value != before
