"""The one decoder. A family is a choice among its parts."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron import hardware
from isotron.config import Architecture
from isotron.model.block import Block, Extras
from isotron.model.context import layer_contexts
from isotron.model.kv_cache import Cache
from isotron.model.layers import Norm, Table, Weighted, linear
from isotron.model.loss import (
    IGNORED,
    ChunkGradient,
    ChunkLoss,
    TunedRows,
    chunk_gradient,
    chunk_loss,
    held_room,
    scaled_loss,
    summed_loss,
)
from isotron.model.moe import Router
from isotron.model.recurrence import Loop
from isotron.model.split import Relay, Split
from isotron.model.stats import StepStats
from isotron.model.thin import Matmul
from isotron.roles import Role
from isotron.shards import Shard, even_part

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SCORED_AT_ONCE = 512
_SPARSE_FROM = 8  # Rows of the table for each token that is looked up.


def dtype_of(precision: str) -> torch.dtype:
    """Return the dtype of the tensors that enter a matmul. int16 and fp8 convert them on the way in."""
    return DTYPES[{"int16": "fp32", "fp8": "bf16"}.get(precision, precision)]


def stream_dtype_of(compute_dtype: torch.dtype) -> torch.dtype:
    """The residual stream's dtype. A trained model's stream can outgrow fp16, so fp32 stands in for that."""
    return compute_dtype if compute_dtype == torch.bfloat16 else torch.float32


class Decoder(nn.Module):
    """Built on the meta device: call `to_empty`, then initialise or load it."""

    def __init__(self, arch: Architecture, precision: str = "fp32") -> None:
        super().__init__()
        self.arch = arch
        self.compute_dtype = dtype_of(precision)
        self.stream_dtype = stream_dtype_of(self.compute_dtype)
        self.final_norm: Callable[[Norm, Tensor, torch.dtype], Tensor] = Norm.forward
        self.chunk_gradient: ChunkGradient = chunk_gradient
        """These two are compiled along with the blocks."""
        self.chunk_loss: dict[tuple[int, ...], ChunkLoss] = {}
        """The compiled validation loss, by the shape of micro-batch that it serves."""
        self.split, self.relay = Split(), Relay()
        self.head_matmul: Matmul | None = None
        """A faster way to the logits, in a model that is loaded to generate."""
        self.tuned_ids: tuple[int, ...] = ()
        """Those whose rows are trained in a frozen vocabulary."""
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

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """torch's own imports sympy to copy a meta tensor's strides, which takes half a second."""
        if self.tuned_ids:
            self._place_tuned_ids(device)
        if any(type(weight) is not nn.Parameter for weight in self.parameters()):  # FSDP has sharded them.
            return super().to_empty(device=device, recurse=recurse)
        return self._apply(lambda meta: torch.empty(meta.shape, dtype=meta.dtype, device=device), recurse)

    def forward(
        self,
        inputs: Tensor,
        targets: Tensor,
        positions: Tensor | None = None,
        scale: Tensor | None = None,
        loops: int | None = None,
        stats: StepStats | None = None,
    ) -> Tensor:
        """inputs, targets: (batch, length). The sum of the tokens' losses, or this process's share of it.

        With `positions`, attention stays inside the documents that start where they are 0.
        With a `scale`, it is the training loss: it has the z-loss, the balance loss and the ponder cost
        in it, is multiplied by the scale, and has gradients. `stats` gets its terms. A pipeline's stages
        then take and return the residual stream, but for the first and the last.
        """
        if scale is None:
            hidden = self.hidden_states(inputs, positions, None, loops)
            if not self.relay.last:
                return hidden.new_zeros((), dtype=torch.float32)
            self._write_tuned_rows()
            rows = hidden.flatten(0, 1), self.head, targets.flatten()
            return summed_loss(*rows, split=self.split, loss=self.chunk_loss.get(targets.shape, chunk_loss))
        scale = scale.reshape(())
        stats = stats or StepStats(self.arch, targets.device)
        split = self.split
        room = held_room(self.head, targets.numel(), self.compute_dtype) if self.relay.last else []
        x = self.embed(inputs, positions, split) if self.relay.first else inputs
        if not x.requires_grad:  # A frozen embedding. The first block must still be like the others.
            x = x.requires_grad_()
        x, extras = self._layers(x, targets, positions, None, loops, split)
        added = self._added_loss(extras, targets != IGNORED, scale, stats)
        if not self.relay.last:
            return x if added is None else _WithLoss.apply(x, added)
        hidden = split.enter(self.final_norm(self.norm, x, self.compute_dtype)).flatten(0, 1)
        del room
        loss, z_part = scaled_loss(
            *(hidden, self.head, targets.flatten(), scale, self.chunk_gradient),
            z_loss=self.arch.z_loss,
            split=split,
            tuned=self._write_tuned_rows(),
        )
        stats.add("loss", loss - z_part)
        stats.add("z_loss", z_part)
        return loss if added is None else loss + added

    def _added_loss(
        self, extras: dict[str, Extras], counted: Tensor, scale: Tensor, stats: StepStats
    ) -> Tensor | None:
        arch = self.arch
        split = self.split
        weights = counted * scale
        terms = []

        def total(by_token: Tensor) -> Tensor:
            ours = weights / split.ways if by_token.shape == weights.shape else split.own(weights)
            return (by_token * ours).sum()

        for layer, reported in extras.items():
            if "picks" in reported:  # A row with no target is padding.
                stats.tokens_per_expert[layer] += (reported["picks"] * counted.any(1, keepdim=True)).sum(0)
            if "loops_used" in reported:
                stats.add("loops_used", total(reported["loops_used"]))
            for name, coefficient in (("balance", arch.router_aux_loss_coef), ("ponder", arch.ponder_cost)):
                if coefficient and name in reported:
                    terms.append(coefficient * total(reported[name]))
                    stats.add(f"{name}_loss", terms[-1])
        return torch.stack(terms).sum() if terms else None

    def hidden_states(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        cache: Cache | None = None,
        loops: int | None = None,
    ) -> Tensor:
        """What the head reads: (batch, length, width). With a cache, `ids` follow what it holds."""
        split = self.split.without_sequence()
        if self.relay.first:
            x = self.embed(ids, positions, split, cache.length if cache else 0)
        else:
            x = self.relay.receive(ids.new_empty(*ids.shape, self.arch.hidden_size, dtype=self.stream_dtype))
        x, _ = self._layers(x, ids, positions, cache, loops, split)
        if self.relay.last:
            return self.norm(x, self.compute_dtype)
        self.relay.send(x)
        return x

    def _layers(
        self,
        x: Tensor,
        ids: Tensor,
        positions: Tensor | None,
        cache: Cache | None,
        loops: int | None,
        split: Split,
    ) -> tuple[Tensor, dict[str, Extras]]:
        loops = loops or self.loops
        contexts = layer_contexts(self.arch, self.compute_dtype, split, ids, positions, cache)
        extras = {}
        if cache:
            if cache.loops not in (None, loops):
                raise ValueError(
                    f"A cache that was filled with {cache.loops} loops cannot go on with {loops}."
                )
            cache.loops, cache.length = loops, cache.length + ids.shape[1]
        for key, layer in self.layers.items():
            looped = isinstance(layer, Loop)
            slots = [cache.slots[key, index] if cache else None for index in range(loops if looped else 1)]
            x, extras[key] = layer(x, contexts[int(key)], slots if looped else slots[0])
        return x, extras

    def embed(self, ids: Tensor, positions: Tensor | None, split: Split, start: int = 0) -> Tensor:
        if split.ways == 1:
            x = self._looked_up(ids, ids)
        else:
            rows = ids - split.vocabulary_start
            nearest = rows.clamp(0, len(self.embed_tokens.weight) - 1)
            x = split.leave(self._looked_up(nearest, ids) * (rows == nearest)[..., None])
        if self.embed_positions is not None:
            if positions is None:
                positions = torch.arange(start, start + ids.shape[1], device=ids.device)[None]
            x = x + self.embed_positions(split.own(positions))
        return F.dropout(x, self.arch.embedding_dropout, self.training).to(self.stream_dtype)

    def _looked_up(self, rows: Tensor, ids: Tensor) -> Tensor:
        # Where the head's gradient is there to add it to, the lookup's needs no second table of zeros.
        sparse = (
            self.arch.tie_word_embeddings
            and self.relay.last
            and rows.is_cpu
            and rows.numel() * _SPARSE_FROM < len(self.head)
        )
        # Rounded as FSDP's gathered copy is, so that every layout sees the same rows.
        x = self.embed_tokens(rows, sparse).to(self.compute_dtype).to(self.stream_dtype)
        if tuned := self.embed_tokens.tuned_rows:
            found, index = (ids[..., None] == self._tuned_ids).int().max(-1)
            x = torch.where(found[..., None] > 0, F.embedding(index, tuned.weight).to(x.dtype), x)
        return x

    def _place_tuned_ids(self, device: torch.device) -> None:
        """Put the indices on the device once, since a copy from the host would stall each micro-batch."""
        start = self.split.vocabulary_start
        part = range(start, start + len(self.head)) if self.relay.last else ()
        ours = [index for index, token in enumerate(self.tuned_ids) if token in part]
        self._tuned_ids = torch.tensor(self.tuned_ids, device=device)
        self._own_tuned = torch.tensor(ours, dtype=torch.int64, device=device)

    def _write_tuned_rows(self) -> TunedRows | None:
        """Write the trained rows into our part of the frozen head, which no checkpoint holds."""
        if (tuned := (self.lm_head or self.embed_tokens).tuned_rows) is None:
            return None
        places = self._tuned_ids.index_select(0, self._own_tuned) - self.split.vocabulary_start
        values = tuned.weight.index_select(0, self._own_tuned)
        self.head.data.index_copy_(0, places, values.detach().to(self.head.dtype))
        return TunedRows(places, values)

    def next_logits(
        self, ids: Tensor, positions: Tensor | None, cache: Cache | None, loops: int | None
    ) -> Tensor:
        """(batch, vocabulary), for the token after each row. Every process gets all of them."""
        with hardware.changing_attention_shapes(ids.device):
            hidden = self.hidden_states(ids, positions, cache, loops)
        if self.relay.last:
            return self.relay.from_last(self._all_logits(hidden[:, -1]))
        return self.relay.from_last(hidden.new_empty(len(ids), self.arch.vocab_size))

    def target_scores(self, ids: Tensor, targets: Tensor | None, positions: Tensor, cache: Cache) -> Tensor:
        """Return (batch, 2), on all of a pipeline's stages: the sum of each row's log-probabilities, and how
        many of its targets are not the likeliest token. Without targets, it only fills the cache."""
        with hardware.changing_attention_shapes(ids.device):
            hidden = self.hidden_states(ids, positions, cache).flatten(0, 1)
        scores = torch.zeros(ids.numel(), 2, device=ids.device)
        if targets is not None and self.relay.last:
            targets, scored = targets.flatten(), torch.arange(ids.numel(), device=ids.device)
            if not hardware.backend(ids.device).static_shapes:
                scored = scored[targets != IGNORED]
            for places in scored.split(_SCORED_AT_ONCE) if len(scored) else ():
                logits, wanted = self._all_logits(hidden[places]), targets[places]
                losses = F.cross_entropy(logits, wanted, reduction="none")
                scores[places] = torch.stack([-losses, (logits.argmax(1) != wanted) & (wanted != IGNORED)], 1)
        return self.relay.from_last(scores.view(*ids.shape, 2).sum(1))

    def _all_logits(self, hidden: Tensor) -> Tensor:
        logits = self.logits(hidden)
        size = self.arch.vocab_size
        ways = self.split.ways
        if ways == 1:
            return logits
        parts = self.split.gather(F.pad(logits, (0, -(-size // ways) - logits.shape[1])))
        return torch.cat([part[:, : len(even_part(size, ways, i))] for i, part in enumerate(parts)], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.head.dtype)
        if self.head_matmul and hidden.ndim == 2 and not torch.is_grad_enabled():
            return self.head_matmul(hidden).float()
        self._write_tuned_rows()
        return linear(hidden, self.head).float()

    def routers(self) -> dict[str, Router]:
        """By layer."""
        layers = self.layers.items()
        return {key: part for key, layer in layers for part in layer.modules() if isinstance(part, Router)}


class _WithLoss(torch.autograd.Function):
    """The residual stream unchanged. Its backward pass starts that of a loss in an earlier stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones(())


def whole_shards(model: nn.Module) -> dict[str, Shard]:
    return {name: Shard.whole(tensor) for name, tensor in model.state_dict().items()}


def weighted_modules(model: nn.Module) -> dict[str, Weighted]:
    return {path: module for path, module in model.named_modules() if isinstance(module, Weighted)}


def parameter_roles(model: nn.Module) -> dict[str, Role]:
    roles = {}
    for path, module in weighted_modules(model).items():
        roles[f"{path}.weight"] = module.role
        if module.bias is not None:
            roles[f"{path}.bias"] = Role.BIAS
    return roles
