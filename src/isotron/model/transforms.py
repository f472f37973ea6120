"""What is applied to a finished model: activation checkpointing, compilation, FP8 and 16-bit weight copies.

None changes a parameter's name.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from isotron.kernels import fp8
from isotron.model.decoder import Decoder
from isotron.model.layers import Linear, normalise
from isotron.model.moe import ExpertLinear, Experts
from isotron.model.recurrence import Loop
from isotron.roles import BLOCK_MATRICES

Forward = Callable[..., Any]


class Compiler(Protocol):
    """torch.compile, with the device's back end and options filled in."""

    def __call__(self, function: Forward, /, *, fullgraph: bool, dynamic: bool | None = ...) -> Forward: ...


def apply_transforms(
    model: Decoder,
    recompute: str,
    compiler: Compiler | None = None,
    whole_graphs: bool = True,
    validation_shape: tuple[int, ...] | None = None,
) -> None:
    """Apply activation checkpointing and compilation to each block, in place of any earlier transforms.

    Blocks of one kind share a compiled graph, and so do all loops. Without gradients, only micro-batches of
    `validation_shape` (rows, length) run compiled.
    """

    def compiled(function: Forward, fullgraph: bool = True) -> Forward:
        return compiler(function, fullgraph=fullgraph) if compiler else function

    for layer in model.layers.values():
        block = layer.step if isinstance(layer, Loop) else layer
        plain = trained = partial(type(block).forward, block)
        if recompute != "none":
            trained = partial(_recomputed, plain, recompute == "selective")
        validated = {validation_shape: compiled(plain, whole_graphs)} if validation_shape else {}
        block.forward = partial(_by_mode, compiled(trained, whole_graphs), validated, plain)
    for experts in model.modules():
        # Expert parallelism calls them from outside the block's graph, with another row count each time.
        if isinstance(experts, Experts) and not whole_graphs:
            plain = partial(Experts.forward, experts)
            fast = compiler(plain, fullgraph=True, dynamic=None) if compiler else plain
            experts.forward = partial(_by_row_count, fast, plain)  # type: ignore[method-assign]
    model.training_norm = compiled(normalise, whole_graphs)


def _by_mode(
    trained: Forward, validated: dict[tuple[int, ...], Forward], plain: Forward, x: Tensor, *arguments: Any
) -> Any:
    """Choose the training, validation or eager forward.

    Sampling and a last, short batch run eagerly, since each of their shapes would cost a compilation.
    """
    if torch.is_grad_enabled():
        return trained(x, *arguments)
    has_cache = arguments[-1] is not None
    return (plain if has_cache else validated.get(x.shape[:2], plain))(x, *arguments)


def _by_row_count(compiled: Forward, plain: Forward, rows: Tensor, *arguments: Any) -> Any:
    """Run the compiled experts when training on 2 or more rows. One dynamic graph serves all such counts."""
    if compiled is plain or len(rows) < 2 or not torch.is_grad_enabled():
        return plain(rows, *arguments)
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    return compiled(rows, *arguments)


def _recomputed(forward: Forward, selective: bool, *arguments: Any) -> Any:
    if selective:
        return checkpoint(forward, *arguments, use_reentrant=False, context_fn=_keep_matmuls_and_attention)
    # torch 2.11 cannot compile a call that names the default context_fn.
    return checkpoint(forward, *arguments, use_reentrant=False)


def _keep_matmuls_and_attention() -> Any:
    """Return the selective checkpointing contexts that keep the outputs of matmuls and attention.

    The CPU's attention is recomputed, since what it keeps may be as large as all its scores.
    """
    aten, ours = torch.ops.aten, torch.ops.isotron
    kept = [
        *(aten.mm, aten.addmm, aten._grouped_mm, aten._scaled_mm, ours.matmul, ours.grouped_matmul),
        ours.quantized_matmul,
        aten._scaled_dot_product_flash_attention,
        aten._scaled_dot_product_efficient_attention,
        aten._scaled_dot_product_cudnn_attention,
        aten._scaled_dot_product_fused_attention_overrideable,
    ]
    flex = torch.ops.higher_order.flex_attention
    return create_selective_checkpoint_contexts([*(operator.default for operator in kept), flex])


def fp8_candidates(model: Decoder) -> dict[str, Linear]:
    """Return the blocks' linear layers. The head, the routers and the routed experts stay out of FP8."""
    modules = model.named_modules()
    return {path: one for path, one in modules if isinstance(one, Linear) and one.role in BLOCK_MATRICES}


def use_fp8(model: Decoder, formats: fp8.Formats) -> None:
    for layer in fp8_candidates(model).values():
        layer.fp8_formats = formats if fp8.accepts(layer.weight.shape) else None


@contextmanager
def casting_once(model: Decoder) -> Iterator[None]:
    """Let several micro-batches share one 16-bit copy of each matrix. Their gradients still add up in fp32.

    A looped block is left out, because its loops' gradients would meet in 16 bits.
    """
    masters = {
        module: module.weight
        for layer in model.layers.values()
        if not isinstance(layer, Loop)
        for module in layer.modules()
        if isinstance(module, Linear | ExpertLinear)
        and module.role in BLOCK_MATRICES
        and not module.quantized
        and module.weight.requires_grad
    }
    try:
        for module, master in masters.items():
            module.weight = nn.Parameter(master.detach().to(model.compute_dtype))
            module.weight.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        yield
    finally:
        for module, master in masters.items():
            module.weight = master


def _move_gradient(master: Tensor, copy: Tensor) -> None:
    grad, copy.grad = copy.grad, None
    if grad is not None:
        master.grad = grad.float() if master.grad is None else master.grad.add_(grad)
