"""Tries a run's plugins on small inputs before any work, and refuses those that would corrupt it.

A part must be causal and keep a batch's rows apart, and an optimizer must survive a resume and sharding.
A trial can only find faults. `isotron verify` compares whole runs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from isotron import hardware, plugins
from isotron.config import Architecture, PortableConfig
from isotron.config.layout import ParallelDims
from isotron.config.model import PART_KINDS
from isotron.config.resolved import OptimizerSettings
from isotron.errors import InputError, IsotronError, notice
from isotron.model import Decoder, initialise, parameter_roles
from isotron.model.build import decoder_of
from isotron.model.context import KVCache
from isotron.objectives import objective_of
from isotron.optim import OptimizerParams, StockOptimizer
from isotron.seeds import derive_seed

_SIGNATURES = {
    "activation": "f(x)",
    "attention": "f(arch, layer), which gives a module with forward(x, context, cache)",
    "mlp": "f(arch, layer), which gives a module with forward(x)",
    "norm": "f(size, arch), which gives a module with forward(x)",
    "optimizer": "f(param_groups), which gives a torch.optim optimizer",
    "objective": "f(logits, targets), which gives each token's loss",
}
_STAND_INS = {"hidden_act": "silu", "attn_type": "gqa", "mlp_type": "gated", "norm_type": "rms_norm"}
_VOCABULARY, _LENGTH, _SMALL_MLP = 32, 8, 64
_LONGEST_SIDE, _STEPS, _SAVED_AFTER = 512, 12, 5


def check_plugins(config: PortableConfig, device: torch.device, precision: str, layout: ParallelDims) -> None:
    with _trying("objective", config.objective.name, "a few tokens' logits"):
        objective_of(config)
    for key, name in config.model.plugin_parts.items():
        with _trying(PART_KINDS[key], name, f"one layer and 2 x {_LENGTH} tokens"), _own_rng(device):
            _check_part(config, key, device, precision, layout)
    if plugins.is_plugin("optimizer", name := config.optimizer.name):
        with _trying("optimizer", name, f"stand-ins with sides of at most {_LONGEST_SIDE}"), _own_rng(device):
            _check_optimizer(_OptimizerTrial(config, device), layout)


@contextmanager
def _trying(kind: str, name: str, inputs: str) -> Iterator[None]:
    try:
        yield
    except IsotronError:
        raise
    except Exception as error:
        raise IsotronError(
            f"The {kind} {name}, from {plugins.place_of(kind, name)}, failed in a trial on {inputs}. "
            f"It should be {_SIGNATURES[kind]}.\n{plugins.users_traceback(error)}"
        ) from error


def _own_rng(device: torch.device) -> AbstractContextManager[None]:
    return hardware.device_settings(device.type, allow_tf32=False, deterministic=False)


def _one_layer(arch: Architecture, key: str, device: torch.device, precision: str) -> Decoder:
    """Build a dense layer whose only plugin is this key's. Noise keeps a zero weight from hiding a fault."""
    others = {other: _STAND_INS[other] for other in arch.plugin_parts if other != key}
    inner = arch.intermediate_size if key == "mlp_type" else _SMALL_MLP
    small = replace(arch, num_hidden_layers=1, vocab_size=_VOCABULARY, intermediate_size=inner, **others)  # type: ignore[arg-type]
    plain = replace(small, looped=False, num_experts=0, dropout=0, attention_dropout=0, embedding_dropout=0)
    positions = max(_LENGTH, plain.max_position_embeddings)
    model = Decoder(replace(plain, max_position_embeddings=positions), precision).to_empty(device=device)
    initialise(model, seed=0)
    for weight in model.parameters():
        weight.data += torch.randn(weight.shape).to(device) * arch.hidden_size**-0.5
    return model


def _check_part(
    config: PortableConfig, key: str, device: torch.device, precision: str, layout: ParallelDims
) -> None:
    """Change some tokens, and see that the outputs which may not depend on them stay as they are."""
    torch.manual_seed(0)
    model = _one_layer(config.model, key, device, precision)
    title, half = f"model.{key}: the {PART_KINDS[key]} {getattr(config.model, key)}", _LENGTH // 2
    ids = torch.arange(2 * _LENGTH, device=device).view(2, _LENGTH)
    first_half, first_row = torch.arange(_LENGTH, device=device) < half, ids < _LENGTH

    def hidden(kept: Tensor | None = None, positions: Tensor | None = None, seed: int = 0) -> Tensor:
        torch.manual_seed(seed)
        changed = ids if kept is None else torch.where(kept, ids, ids + 2 * _LENGTH)
        return model(changed, positions).hidden[0].detach().float()

    def differ(found: Tensor, expected: Tensor, limit: float = 1e-3) -> bool:
        return bool((found - expected).norm() > limit * expected.norm())

    model(ids).hidden.sum().backward()
    whole = hidden()
    if differ(hidden(first_row), whole):
        raise InputError(f"{title} mixes the rows of a batch, so the micro-batch would change the run.")
    if differ(hidden(first_half)[:half], whole[:half]):
        raise InputError(f"{title} is not causal: a token's output depends on later tokens.")
    documents = (ids % half).contiguous()
    if config.data.has_bounds and differ(
        hidden(~first_half, documents)[half:], hidden(None, documents)[half:]
    ):
        raise InputError(
            f"{title} lets packed documents see each other. Only self.attend may mix tokens, "
            "unless data.mask_documents is off and data.packing is none."
        )
    if layout.size > 1 and differ(hidden(seed=1), whole, 0):
        notice(f"{title} draws random numbers. Each layout draws its own, so `isotron verify` will fail.")
    generates = config.sample.every or config.eval.answers or config.eval.tasks or config.objective.samples
    if generates and not _follows_cache(model, ids):
        raise InputError(
            f"{title} gives other results with a KV cache, so it cannot generate. Mix tokens only in "
            "self.attend, or set sample.every=0 and leave out eval.answers and eval.tasks."
        )


@torch.no_grad()
def _follows_cache(model: Decoder, ids: Tensor) -> bool:
    cache, expected = KVCache(_LENGTH), model.train(False)(ids).hidden.float()
    try:
        found = torch.cat([model(part, None, cache).hidden for part in ids.split([_LENGTH - 2, 1, 1], 1)], 1)
    except InputError:  # The cache was not extended.
        return False
    return bool((found - expected)[:, -2:].norm() < 0.1 * expected[:, -2:].norm())


class _OptimizerTrial:
    """A few steps on random gradients, with one stand-in for each role and shape of parameter."""

    def __init__(self, config: PortableConfig, device: torch.device) -> None:
        model, self.device = decoder_of(config), device
        self.roles = parameter_roles(model)
        shapes = {
            name: tuple(min(side, _LONGEST_SIDE if weight.ndim < 3 else 64) for side in weight.shape)
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }
        names = {(self.roles[name], shape): name for name, shape in reversed(shapes.items())}.values()
        self.shapes = {name: shape for name, shape in shapes.items() if name in names}
        # Clipping would couple the parameters, and a small learning rate would hide a difference.
        visible = {"clip": 0.0, "lr": 0.01, "router_lr": 0.01}
        self.settings: OptimizerSettings = config.optimizer.model_copy(update=visible)

    def moves(
        self, names: list[str], shard: Callable[[Tensor], Tensor] = torch.clone, resumes: bool = False
    ) -> dict[str, Tensor]:
        """Return how far these parameters move. With `resumes`, a new optimizer takes over on the way."""

        def drawn(name: str, step: int) -> Tensor:
            generator = torch.Generator().manual_seed(derive_seed(0, name, step))
            return shard(torch.randn(self.shapes[name], generator=generator)).to(self.device)

        parameters = {name: drawn(name, 0) for name in names}
        build = partial(StockOptimizer, OptimizerParams(parameters, self.roles, self.device), self.settings)
        optimizer = build()
        for step in range(1, _STEPS + 1):
            for name, parameter in parameters.items():
                parameter.grad = drawn(name, step)
            torch.manual_seed(step)
            optimizer.step(1.0)
            if resumes and step == _SAVED_AFTER:
                saved, optimizer = optimizer.saved_state(), build()
                optimizer.load_state(partial(_fill, saved), {key: list(x.shape) for key, x in saved.items()})
        return {name: parameters[name] - drawn(name, 0) for name in names}


def _fill(saved: dict[str, Tensor], tensors: dict[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        tensor.copy_(saved[key])


def _corner(x: Tensor) -> Tensor:
    return x[tuple(slice(-(-side // 2)) for side in x.shape)].clone()


def _check_optimizer(trial: _OptimizerTrial, layout: ParallelDims) -> None:
    names, name = list(trial.shapes), trial.settings.name
    whole = trial.moves(names)

    def agree(found: dict[str, Tensor], shard: Callable[[Tensor], Tensor] = torch.clone) -> bool:
        return all(torch.allclose(found[key], shard(whole[key]), 1e-4, 1e-5, equal_nan=True) for key in found)

    if not agree(trial.moves(names, resumes=True)):
        raise InputError(
            f"optimizer.name: {name} keeps state that a checkpoint would lose, so a resume would change the "
            "run. Keep its tensors in self.state[parameter]."
        )
    sharding = {"zero": layout.zero and layout.shard_size > 1, "tp": layout.tp > 1, "ep": layout.ep > 1}
    keys = [f"system.{key}" for key, applies in sharding.items() if applies]
    if keys and not agree(trial.moves(names, _corner), _corner):
        raise InputError(
            f"{keys[0]}: this layout shards each tensor, and the optimizer {name} needs it whole, since its "
            "update of one element depends on others. It runs with system.dp and system.pp, "
            "if system.zero=0 system.tp=1 system.ep=1."
        )
    if layout.pp > 1 and not agree(trial.moves(names[: max(1, len(names) // 2)])):
        raise InputError(
            f"system.pp: each stage holds only some parameters, and the optimizer {name} needs them all, "
            "since its update of one depends on others. Use system.pp=1."
        )
