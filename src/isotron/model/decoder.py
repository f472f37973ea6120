"""The one decoder. A family is a choice among its parts."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron.config import Architecture
from isotron.model.block import Block, Extras
from isotron.model.cache import Cache
from isotron.model.context import layer_contexts
from isotron.model.experts import Router
from isotron.model.layers import Norm, Table, Weighted, linear
from isotron.model.ledger import Ledger
from isotron.model.loss import IGNORED, ChunkGradient, chunk_gradient, scaled_loss, summed_loss
from isotron.model.recurrence import Loop
from isotron.model.thin import Product
from isotron.roles import Role

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Decoder(nn.Module):
    """Built on the meta device: call `to_empty`, then initialise or load it."""

    def __init__(self, arch: Architecture, precision: str = "fp32") -> None:
        super().__init__()
        self.arch = arch
        self.compute_dtype = DTYPES[precision]
        self.chunk_gradient: ChunkGradient = chunk_gradient
        self.head_product: Product | None = None
        """A faster way to the logits, in a model that is loaded to generate."""
        self.loops = arch.max_loop_iters
        """How often a looped block runs, where a call names no count."""
        table = arch.vocab_size, arch.hidden_size
        positions = arch.max_position_embeddings, arch.hidden_size
        self.embed_tokens = Table(table, Role.EMBEDDING)
        self.embed_positions = None if arch.parts.rotary else Table(positions, Role.POSITION)
        self.layers = nn.ModuleDict(
            {str(i): (Loop if arch.is_looped(i) else Block)(arch, i) for i in range(arch.num_hidden_layers)}
        )
        self.norm = Norm(arch.hidden_size, arch)
        self.lm_head = None if arch.tie_word_embeddings else Weighted(table, Role.HEAD)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def forward(
        self,
        ids: Tensor,
        targets: Tensor,
        positions: Tensor | None = None,
        scale: Tensor | None = None,
        loops: int | None = None,
        ledger: Ledger | None = None,
    ) -> Tensor:
        """ids, targets: (batch, length). The sum of the tokens' losses.

        With `positions`, attention stays inside the documents that start where they are 0.
        With a `scale`, it is the training loss: it has the z-loss, the balance loss and the ponder cost
        in it, is multiplied by the scale, and has gradients. The ledger gets its parts.
        """
        hidden, extras = self._run(ids, positions, None, loops)
        rows = hidden.flatten(0, 1), self.head, targets.flatten()
        if scale is None:
            return summed_loss(*rows)
        arch, ledger = self.arch, ledger or Ledger()
        loss, z_part = scaled_loss(*rows, scale, self.chunk_gradient, z_loss=arch.z_loss)
        ledger.add("loss", loss - z_part)
        if arch.z_loss:
            ledger.add("z_loss", z_part)
        weights = (targets != IGNORED) * scale
        for layer, reported in extras.items():
            if "picks" in reported:
                ledger.count(layer, reported["picks"])
            if "loops_used" in reported:
                ledger.add("loops_used", (reported["loops_used"] * weights).sum())
            for name, coefficient in (("balance", arch.router_aux_loss_coef), ("ponder", arch.ponder_cost)):
                if coefficient and name in reported:
                    ledger.add(f"{name}_loss", term := coefficient * (reported[name] * weights).sum())
                    loss = loss + term
        return loss

    def hidden_states(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        loops: int | None = None,
    ) -> Tensor:
        """What the head reads: (batch, length, width). With a cache, `ids` follow what it holds."""
        return self._run(ids, positions, cache, loops)[0]

    def _run(
        self, ids: Tensor, positions: Tensor | None, cache: Cache | None, loops: int | None
    ) -> tuple[Tensor, dict[str, Extras]]:
        loops, start = loops or self.loops, cache.length if cache else 0
        if cache:
            if cache.loops not in (None, loops):
                raise ValueError(
                    f"A cache that was filled with {cache.loops} loops cannot go on with {loops}."
                )
            cache.loops, cache.length = loops, start + ids.shape[1]
        contexts = layer_contexts(self.arch, self.compute_dtype, ids, positions, start if cache else None)
        x, extras = self.embed(ids, positions, start), {}
        for key, layer in self.layers.items():
            looped = isinstance(layer, Loop)
            slots = [cache.slots[key, index] if cache else None for index in range(loops if looped else 1)]
            x, extras[key] = layer(x, contexts[int(key)], slots if looped else slots[0])
        return self.norm(x).to(self.compute_dtype), extras

    def embed(self, ids: Tensor, positions: Tensor | None, start: int = 0) -> Tensor:
        x = self.embed_tokens(ids).float()
        if self.embed_positions is None:
            return x
        if positions is None:
            positions = torch.arange(start, start + ids.shape[1], device=ids.device)[None]
        return F.dropout(x + self.embed_positions(positions), self.arch.dropout, self.training)

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.head.dtype)
        if self.head_product and hidden.ndim == 2 and not torch.is_grad_enabled():
            return self.head_product(hidden).float()
        return linear(hidden, self.head).float()

    def routers(self) -> dict[str, Router]:
        """By layer."""
        layers = self.layers.items()
        return {key: part for key, layer in layers for part in layer.modules() if isinstance(part, Router)}


def weighted_modules(model: nn.Module) -> dict[str, Weighted]:
    return {path: module for path, module in model.named_modules() if isinstance(module, Weighted)}


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    roles = {}
    for path, module in weighted_modules(model).items():
        roles[f"{path}.weight"] = module.role
        if module.bias is not None:
            roles[f"{path}.bias"] = Role.BIAS
    return roles
