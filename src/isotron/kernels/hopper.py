"""Triton kernels for an H100 or H200: QK norm with rotary positions, the loss's softmax, and Muon's matmul.

Each moves fewer bytes, or does fewer FLOPs, than the kernels that torch and its compiler give. None uses
atomics, so each repeats its result bit for bit. Importing this module imports Triton.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEADS_FORWARD, _HEADS_BACKWARD, _BACKWARD_PASSES = 16, 32, 8
_SOFTMAX_COLUMNS = 8192
_TILE, _TILE_TERMS = 128, 64


@triton.jit
def _head_offsets(
    rows: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    by_batch: tl.tensor,
    by_position: tl.tensor,
    by_head: tl.tensor,
) -> tl.tensor:
    token = rows // heads
    return token // length * by_batch + token % length * by_position + rows % heads * by_head


@triton.jit
def _norm_and_rotate(
    x: tl.tensor,
    norm_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    angles: tl.tensor,
    eps: tl.tensor,
    x_batch: tl.tensor,
    x_position: tl.tensor,
    x_head: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, inside = tl.arange(0, HALF)[None, :], rows < count
    x += _head_offsets(rows, length, HEADS, x_batch, x_position, x_head) + columns
    a, b = tl.load(x, inside, 0.0).to(tl.float32), tl.load(x + HALF, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
    a, b = a * scale * tl.load(norm_weight + columns), b * scale * tl.load(norm_weight + HALF + columns)
    angle = rows // HEADS % angles * HALF + columns
    c, s = tl.load(cos + angle), tl.load(sin + angle)
    out += rows * 2 * HALF + columns
    tl.store(out, a * c - b * s, inside)
    tl.store(out + HALF, b * c + a * s, inside)


@triton.jit
def _norm_and_rotate_backward(
    grad: tl.tensor,
    x: tl.tensor,
    norm_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    grad_x: tl.tensor,
    weight_sums: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    angles: tl.tensor,
    eps: tl.tensor,
    x_batch: tl.tensor,
    x_position: tl.tensor,
    x_head: tl.tensor,
    grad_batch: tl.tensor,
    grad_position: tl.tensor,
    grad_head: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    PASSES: tl.constexpr,
) -> None:
    """A program also sums its rows' terms of the norm weight's gradient, which saves a second pass."""
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, HALF)[None, :]
    weight_a, weight_b = tl.load(norm_weight + columns), tl.load(norm_weight + HALF + columns)
    sum_a, sum_b = tl.zeros((ROWS, HALF), tl.float32), tl.zeros((ROWS, HALF), tl.float32)
    for index in range(PASSES):
        rows = (program * PASSES + index) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = rows < count
        at = x + _head_offsets(rows, length, HEADS, x_batch, x_position, x_head) + columns
        a, b = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + HALF, inside, 0.0).to(tl.float32)
        of = grad + _head_offsets(rows, length, HEADS, grad_batch, grad_position, grad_head) + columns
        p, q = tl.load(of, inside, 0.0).to(tl.float32), tl.load(of + HALF, inside, 0.0).to(tl.float32)
        angle = rows // HEADS % angles * HALF + columns
        c, s = tl.load(cos + angle), tl.load(sin + angle)
        grad_a, grad_b = p * c + q * s, q * c - p * s
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
        a, b = a * scale, b * scale
        sum_a, sum_b = sum_a + grad_a * a, sum_b + grad_b * b
        grad_a, grad_b = grad_a * weight_a, grad_b * weight_b
        along = tl.sum(grad_a * a + grad_b * b, 1, keep_dims=True) / (2 * HALF)
        tl.store(grad_x + rows * 2 * HALF + columns, (grad_a - a * along) * scale, inside)
        tl.store(grad_x + rows * 2 * HALF + HALF + columns, (grad_b - b * along) * scale, inside)
    tl.store(weight_sums + program * 2 * HALF + columns, tl.sum(sum_a, 0, keep_dims=True))
    tl.store(weight_sums + program * 2 * HALF + HALF + columns, tl.sum(sum_b, 0, keep_dims=True))


def _adjacent(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def norm_and_rotate(x: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    """x: (batch, length, heads, size), with a size that is a power of two; cos, sin: as in `ops.Rotary`."""
    x, (batch, length, heads, size) = _adjacent(x), x.shape
    out, count = x.new_empty(x.shape), batch * length * heads
    _norm_and_rotate[(triton.cdiv(count, _HEADS_FORWARD),)](
        *(x, norm_weight, cos.contiguous(), sin.contiguous(), out),
        *(count, length, len(cos) * length, eps, *x.stride()[:3]),
        *(heads, size // 2, _HEADS_FORWARD),
    )
    return out


def norm_and_rotate_backward(
    grad: Tensor, x: Tensor, norm_weight: Tensor, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    grad, x, (batch, length, heads, size) = _adjacent(grad), _adjacent(x), x.shape
    count = batch * length * heads
    programs = triton.cdiv(count, _HEADS_BACKWARD * _BACKWARD_PASSES)
    grad_x, weight_sums = x.new_empty(x.shape), norm_weight.new_empty(programs, size)
    _norm_and_rotate_backward[(programs,)](
        *(grad, x, norm_weight, cos.contiguous(), sin.contiguous(), grad_x, weight_sums),
        *(count, length, len(cos) * length, eps, *x.stride()[:3], *grad.stride()[:3]),
        *(heads, size // 2, _HEADS_BACKWARD, _BACKWARD_PASSES),
    )
    return grad_x, weight_sums.sum(0)


@triton.jit
def _softmax(
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    chosen: tl.tensor,
    width: tl.tensor,
    vocab_size: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """The second pass runs backwards, so that it starts on what is still in the L2 cache."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    logits += row * width
    highest, total = -float("inf"), 0.0
    for start in range(0, width, COLUMNS):
        x = tl.load(logits + start + columns, start + columns < width, 0.0, eviction_policy="evict_last")
        values = tl.where(start + columns < vocab_size, x.to(tl.float32), -float("inf"))
        higher = tl.maximum(highest, tl.max(values))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(values - higher))
        highest = higher
    log_sum, weight = highest + tl.log(total), tl.load(weights + row)
    tl.store(chosen + row, tl.load(logits + tl.load(targets + row)).to(tl.float32) - log_sum)
    tl.debug_barrier()  # The target's logit has been read before any is overwritten.
    blocks = tl.cdiv(width, COLUMNS)
    for index in range(blocks):
        at = (blocks - 1 - index) * COLUMNS + columns
        logit = tl.load(logits + at, at < width, 0.0, eviction_policy="evict_first").to(tl.float32)
        gradient = tl.where(at < vocab_size, tl.exp(logit - log_sum) * weight, 0.0)
        tl.store(logits + at, gradient, at < width, eviction_policy="evict_first")


def softmax_in_place(logits: Tensor, targets: Tensor, weights: Tensor, vocab_size: int) -> Tensor:
    """Overwrite each row with its softmax times its weight, and return the targets' log-probabilities."""
    assert logits.is_contiguous()
    chosen = logits.new_empty(targets.shape, dtype=torch.float32)
    tensors = logits, targets.contiguous(), weights.contiguous(), chosen
    _softmax[(len(logits),)](*tensors, logits.shape[1], vocab_size, _SOFTMAX_COLUMNS, num_warps=16)
    return chosen


@triton.jit
def _symmetric_matmul(
    x: tl.tensor,
    coefficients: tl.tensor,
    out: tl.tensor,
    side: tl.tensor,
    terms: tl.tensor,
    by_matrix: tl.tensor,
    by_row: tl.tensor,
    by_term: tl.tensor,
    ADDS_X: tl.constexpr,
    TILE: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Only the tiles on and above the diagonal are computed, and each is stored on both sides."""
    tiles = tl.cdiv(side, TILE)
    matrix, tile = (tl.program_id(0) // (tiles * tiles)).to(tl.int64), tl.program_id(0) % (tiles * tiles)
    first_row, first_column = tile // tiles * TILE, tile % tiles * TILE
    if first_column >= first_row:
        rows, columns = first_row + tl.arange(0, TILE)[:, None], first_column + tl.arange(0, TILE)[None, :]
        steps, start = tl.arange(0, TERMS), x + matrix * by_matrix
        left = start + rows * by_row + steps[None, :] * by_term
        right = start + columns * by_row + steps[:, None] * by_term
        total = tl.zeros((TILE, TILE), tl.float32)
        for done in range(0, terms, TERMS):
            left_tile = tl.load(left, (rows < side) & (steps[None, :] < terms - done), 0.0)
            right_tile = tl.load(right, (columns < side) & (steps[:, None] < terms - done), 0.0)
            total = tl.dot(left_tile, right_tile, total)
            left, right = left + TERMS * by_term, right + TERMS * by_term
        inside = (rows < side) & (columns < side)
        total *= tl.load(coefficients + 3 * matrix + 2)
        if ADDS_X:
            own = tl.load(start + rows * by_row + columns * by_term, inside, 0.0).to(tl.float32)
            total += tl.load(coefficients + 3 * matrix + 1) * own
            total += tl.where(rows == columns, tl.load(coefficients + 3 * matrix), 0.0)
        result, corner = total.to(out.dtype.element_ty), out + matrix * side * side
        tl.store(corner + rows * side + columns, result, inside)
        if first_column > first_row:
            tl.store(corner + columns.T * side + rows.T, result.T, inside.T)


def symmetric_matmul(x: Tensor, coefficients: Tensor, adds_x: bool) -> Tensor:
    """Return c * x @ x.mT for each matrix, or with `adds_x` a * I + b * x + c * x @ x.mT for a symmetric x.

    x: (count, side, terms); coefficients: (count, 3) in fp32, each matrix's a, b and c.
    """
    count, side, terms = x.shape
    out = x.new_empty(count, side, side)
    warps, stages = (8, 5) if terms >= 2048 else (4, 3)
    _symmetric_matmul[(count * triton.cdiv(side, _TILE) ** 2,)](
        *(x, coefficients.contiguous(), out, side, terms, *x.stride(), adds_x, _TILE, _TILE_TERMS),
        num_warps=warps,
        num_stages=stages,
    )
    return out
