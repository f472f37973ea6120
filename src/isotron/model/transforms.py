"""Recomputation and compilation, applied to a finished model. Neither changes a parameter's name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from isotron.model.decoder import Decoder
from isotron.model.loss import chunk_gradient
from isotron.model.recurrence import Loop

Forward = Callable[..., Any]


def apply_transforms(model: Decoder, recompute: str, compiled: bool, whole_graphs: bool = True) -> None:
    """Replace any earlier transforms. Blocks of one kind share a compiled graph, and so do all loops."""
    for layer in model.layers.values():
        block = layer.step if isinstance(layer, Loop) else layer
        plain = trained = partial(type(block).forward, block)
        if recompute != "none":
            trained = partial(_recomputed, plain, recompute == "selective")
        step: Forward = torch.compile(trained, dynamic=False, fullgraph=whole_graphs) if compiled else trained
        block.forward = partial(_by_mode, step, plain)
    model.chunk_gradient = torch.compile(chunk_gradient) if compiled else chunk_gradient


def _by_mode(trained: Forward, plain: Forward, *arguments: Any) -> Any:
    """Validation and sampling have shapes of their own, which would each cost a compilation."""
    return (trained if torch.is_grad_enabled() else plain)(*arguments)


def _recomputed(forward: Forward, selective: bool, *arguments: Any) -> Any:
    contexts = _keep_products if selective else noop_context_fn
    return checkpoint(forward, *arguments, use_reentrant=False, context_fn=contexts)


def _keep_products() -> Any:
    aten, ours = torch.ops.aten, torch.ops.isotron
    products = aten.mm, aten.addmm, aten._grouped_mm, ours.product, ours.grouped_product
    return create_selective_checkpoint_contexts([product.default for product in products])
