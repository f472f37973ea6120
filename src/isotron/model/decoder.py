"""The one decoder, which maps tokens to hidden states. A family is a choice among its parts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from isotron.config import Architecture
from isotron.errors import InputError
from isotron.kernels import ops
from isotron.kernels.gemv import Gemv
from isotron.model.block import Block, Extras, build_norm, initial_tensors, plugin_modules
from isotron.model.context import (
    UNSPLIT,
    ContextParallel,
    KVCache,
    PipelineLinks,
    TensorParallel,
    layer_contexts,
)
from isotron.model.fused_block import decode_all
from isotron.model.layers import Embedding, Weighted, is_new_token, looked_up, normalise
from isotron.model.moe import Router
from isotron.model.per_layer_inputs import PerLayerInputs
from isotron.model.recurrence import Loop
from isotron.roles import Role
from isotron.seeds import derive_seed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SPARSE_FROM = 8  # An embedding with so many rows for each token that is looked up gets a sparse gradient.


def dtype_of(precision: str) -> torch.dtype:
    """Return the dtype of the tensors that enter a matmul. Integers and fp8 convert them on the way in."""
    return DTYPES[{"int16": "fp32", "int8": "fp32", "fp8": "bf16"}.get(precision, precision)]


def stream_dtype_of(compute_dtype: torch.dtype) -> torch.dtype:
    """Return the residual stream's dtype. A trained model's stream can outgrow fp16, so that gets fp32."""
    return compute_dtype if compute_dtype == torch.bfloat16 else torch.float32


def _rounded(value: float, dtype: torch.dtype) -> float:
    """Round a positive number to the nearest one that the dtype can hold."""
    step = 2 ** math.floor(math.log2(value)) * torch.finfo(dtype).eps
    return round(value / step) * step


class DecoderOutput(NamedTuple):
    """The result of the decoder's forward pass."""

    hidden: Tensor
    """The head reads this, as (batch, length, width). An earlier pipeline stage gives its residual stream."""
    extras: dict[str, Extras]
    """Each layer's routing and halting statistics are here, by the layer's key."""


class TunedHeadRows(NamedTuple):
    """The few rows of a frozen head that are trained. The head holds their current values too."""

    places: Tensor
    values: Tensor


class Decoder(nn.Module):
    """A decoder-only transformer on the meta device. Call `to_empty`, and then initialise or load it."""

    def __init__(self, arch: Architecture, precision: str = "fp32") -> None:
        super().__init__()
        self.arch = arch
        self.compute_dtype = dtype_of(precision)
        self.stream_dtype = stream_dtype_of(self.compute_dtype)
        self.training_norm: Callable[[nn.Module, Tensor, torch.dtype], Tensor] = normalise
        """This applies the final norm in training, and is compiled along with the blocks."""
        self.tp, self.cp, self.pipeline_links = TensorParallel(), UNSPLIT, PipelineLinks()
        self.head_gemv: Gemv | None = None
        """A model that is loaded to generate gets its logits from this."""
        self.has_fused_blocks = False
        self.tuned_ids: tuple[int, ...] = ()
        """These tokens' rows are trained although the embedding is frozen."""
        self.loops = arch.max_loop_iters
        """A looped block runs this many times, unless a call gives its own count."""
        vocabulary = arch.vocab_size, arch.hidden_size
        positions = arch.max_position_embeddings, arch.hidden_size
        self.embed_tokens = Embedding(vocabulary, Role.EMBEDDING)
        self.embed_positions = None if arch.rotary else Embedding(positions, Role.POSITION)
        self.embedding_scale = arch.embedding_multiplier
        if arch.scaled_embedding:  # Gemma's factor is rounded to the dtype, as in its training.
            self.embedding_scale *= _rounded(arch.hidden_size**0.5, self.compute_dtype)
        self.per_layer_inputs = PerLayerInputs(arch) if arch.hidden_size_per_layer_input else None
        self.layers = nn.ModuleDict(
            {str(i): (Loop if arch.is_looped(i) else Block)(arch, i) for i in range(arch.num_hidden_layers)}
        )
        self.norm = build_norm(arch)
        self.lm_head = None if arch.tie_word_embeddings else Weighted(vocabulary, Role.HEAD)

    def forward(
        self,
        inputs: Tensor,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        loops: int | None = None,
        shares_prompts: bool = False,
        split: bool = False,
    ) -> DecoderOutput:
        """Map token ids of (batch, length) to hidden states. With a cache, they follow what it holds.

        With `positions`, attention stays inside the documents that start where they are 0. With
        `shares_prompts`, a position that falls back to p starts another answer to its document's first p
        tokens. With `split`, a context-parallel rank returns only its slice of the rows that it is given.

        In a pipeline's training step, a later stage's `inputs` are the residual stream. Without gradients,
        every rank takes the ids, and the stages pass the stream on themselves.
        """
        training, links = torch.is_grad_enabled(), self.pipeline_links
        tp, cp = self.tp if training else self.tp.without_sequence(), self.cp if split else UNSPLIT
        rows, length = inputs.shape[:2]
        if training and not links.first:
            length = tp.whole_length(length) * cp.size
        loops, start = loops or self.loops, cache.length if cache else 0
        contexts = layer_contexts(
            self.arch,
            self.compute_dtype,
            tp,
            (rows, length),
            inputs.device,
            positions,
            cache,
            shares_prompts,
            cp,
            self.has_fused_blocks,
        )
        if cache:
            if cache.loops not in (None, loops):
                raise ValueError(f"A cache that was filled with {cache.loops} loops cannot take {loops}.")
            cache.loops, cache.length = loops, start + length
        x, extras = inputs, dict[str, Extras]()
        for stage in links.stages:
            if stage.first:
                x = self.embed(inputs, positions, tp, start, cp)
            elif not training:
                size = rows, length // cp.size, self.arch.hidden_size
                x = links.receive(inputs.new_empty(size, dtype=self.stream_dtype))
            if training and not x.requires_grad:  # The embedding is frozen, and all blocks share one graph.
                x = x.requires_grad_()
            if self.per_layer_inputs:
                own = self.per_layer_inputs(cp.own(inputs), x.to(self.compute_dtype), tp)
                contexts = [replace(one, per_layer_input=u) for one, u in zip(contexts, own, strict=True)]
            may_fuse = self.has_fused_blocks and stage.first and stage.last and is_new_token(x)
            if cache and may_fuse and (out := decode_all(self.layers, x, contexts, cache)) is not None:
                x = out
                continue
            for key, layer in (item for item in self.layers.items() if int(item[0]) in stage.layers):
                context = contexts[int(key)]
                if shared := extras.get(str(self.arch.kv_source(int(key)))):
                    context = replace(context, shared_kv=(shared["keys"], shared["values"]))
                looped = isinstance(layer, Loop)
                caches = [cache.layers[key, n] if cache else None for n in range(loops if looped else 1)]
                x, extras[key] = layer(x, context, caches if looped else caches[0])
            if not (stage.last or training):
                links.send(x)
        if cache and any(layer.length != cache.length for layer in cache.layers.values()):
            raise InputError(
                f"The attention {self.arch.attn_type} does not extend its KV cache, so it cannot generate. "
                "Pass its keys and values through self.attend or cache.extend."
            )
        if links.last:
            norm = self.training_norm if training else normalise
            x = tp.enter(norm(self.norm, x, self.compute_dtype))
            if self.arch.logits_scaling != 1:  # This is cheaper here than on the logits.
                x = x / self.arch.logits_scaling
        return DecoderOutput(x, extras)

    def embed(
        self,
        ids: Tensor,
        positions: Tensor | None,
        tp: TensorParallel,
        start: int = 0,
        cp: ContextParallel = UNSPLIT,
    ) -> Tensor:
        """Return the token and position embeddings. Without `positions`, they count from `start`."""
        own = cp.own(ids)
        x = looked_up(lambda rows: self._looked_up(rows, own), own, len(self.embed_tokens.weight), tp)
        if self.embedding_scale != 1:
            x = x * self.embedding_scale
        if self.embed_positions is not None:
            if positions is None:
                positions = torch.arange(start, start + ids.shape[1], device=ids.device)[None]
            x = x + self.embed_positions(tp.own(cp.own(positions)))
        return F.dropout(x, self.arch.embedding_dropout, self.training).to(self.stream_dtype)

    def _looked_up(self, rows: Tensor, ids: Tensor) -> Tensor:
        # With a tied head, a sparse gradient is added to the head's, which saves a second dense matrix.
        sparse = (
            self.arch.tie_word_embeddings
            and self.pipeline_links.last
            and rows.is_cpu
            and rows.numel() * _SPARSE_FROM < len(self.head)
        )
        # Rounded as FSDP's gathered copy is, so that every layout sees the same rows.
        x = self.embed_tokens(rows, sparse).to(self.compute_dtype).to(self.stream_dtype)
        if tuned := self.embed_tokens.tuned_rows:
            found, index = (ids[..., None] == self._tuned_ids).int().max(-1)
            x = torch.where(found[..., None] > 0, F.embedding(index, tuned.weight).to(x.dtype), x)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the head, and return fp32 logits. Every tensor-parallel rank gets the whole vocabulary's."""
        if self.head_gemv and torch.is_inference_mode_enabled():
            logits = self.head_gemv(hidden)
        else:
            self.write_tuned_rows()
            logits = ops.linear(hidden.to(self.head.dtype), self.head)
        logits = self.tp.whole_vocabulary(logits.float())
        return (logits / cap).tanh() * cap if (cap := self.arch.final_logit_softcapping) else logits

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def routers(self) -> dict[str, Router]:
        """Return the MoE routers, by their layers' keys."""
        layers = self.layers.items()
        return {key: part for key, layer in layers for part in layer.modules() if isinstance(part, Router)}

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Allocate the tensors, and fill the buffers that a plugin keeps out of checkpoints."""
        if self.tuned_ids:
            self._place_tuned_ids(device)
        if any(type(weight) is not nn.Parameter for weight in self.parameters()):  # FSDP has sharded them.
            super().to_empty(device=device, recurse=recurse)
        else:  # torch's to_empty imports sympy to copy a meta tensor's strides, which takes half a second.
            self._apply(lambda meta: torch.empty(meta.shape, dtype=meta.dtype, device=device), recurse)
        for path, part in plugin_modules(self):
            if unsaved := dict(part.named_buffers()).keys() - part.state_dict().keys():
                values = initial_tensors(part, derive_seed(0, "buffers", path))
                for name in unsaved:
                    part.get_buffer(name).copy_(values[name])
        return self

    def _place_tuned_ids(self, device: torch.device) -> None:
        """Put the indices on the device once, since a copy from the host would stall each micro-batch."""
        start = self.tp.vocabulary_start
        part = range(start, start + len(self.head)) if self.pipeline_links.last else ()
        ours = [index for index, token in enumerate(self.tuned_ids) if token in part]
        self._tuned_ids = torch.tensor(self.tuned_ids, device=device)
        self._own_tuned = torch.tensor(ours, dtype=torch.int64, device=device)

    def write_tuned_rows(self) -> TunedHeadRows | None:
        """Write the trained rows into our part of the frozen head, which no checkpoint holds."""
        if (tuned := (self.lm_head or self.embed_tokens).tuned_rows) is None:
            return None
        places = self._tuned_ids.index_select(0, self._own_tuned) - self.tp.vocabulary_start
        values = tuned.weight.index_select(0, self._own_tuned)
        self.head.data.index_copy_(0, places, values.detach().to(self.head.dtype))
        return TunedHeadRows(places, values)
