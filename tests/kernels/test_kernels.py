"""Each kernel against torch in fp64, as built for this CPU, for other AVX2 ones, and with AVX-512's width."""

import copy
import math
import os
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from isotron.infer.generation import Row, Sampling, decoding_steps
from isotron.kernels import (
    attention,
    blocked_attention,
    build,
    convolution,
    matmul,
    native,
    ops,
    packed,
    rows,
)
from isotron.model.build import decoder_to_generate
from isotron.model.fused_block import can_fuse
from isotron.optim.muon import orthogonalise_all
from tests.support import branches, decoder, gradients, lively, positions_of, relative_error
from tests.support import logits as logits_of
from tests.support import settings as settings_of

pytestmark = pytest.mark.skipif(not build.suits_this_cpu(), reason="the kernels need x86 Linux with AVX2")
LIMITS = {torch.float32: 2e-6, torch.bfloat16: 6e-3}
"""Relative errors. One rounding to bf16 is up to 2^-8."""
_IS_ZEN = "sse4a" in build.cpu_flags() and "avx512f" not in build.cpu_flags()
TARGETS = {
    "native": ("-march=native",),
    "other AVX2": ("-march=haswell", f"-DWINOGRAD={int(not _IS_ZEN)}"),
    "wide": ("-march=haswell", "-DLANES=16"),
}
each_dtype = pytest.mark.parametrize("dtype", LIMITS)


@pytest.fixture(scope="module", params=TARGETS, autouse=True)
def _kernels(request):
    sanitizer = ("-fsanitize=address", "-g1") * ("libasan" in os.environ.get("LD_PRELOAD", ""))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LD_PRELOAD", raising=False)  # Under the sanitizer, g++ itself is many times slower.
        library = build.load((*TARGETS[request.param], *sanitizer))
    with pytest.MonkeyPatch.context() as patch, native.using(True, integers=True):
        patch.setattr(build, "library", lambda: library)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_agree(ours, exact, inputs, limit):
    """In their results and in their gradients."""
    doubles = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = ours(*(x.requires_grad_() for x in inputs)), exact(*doubles)
    grad = torch.randn_like(found)
    pairs = zip(
        (found, *torch.autograd.grad(found, inputs, grad)),
        (expected, *torch.autograd.grad(expected, doubles, grad.double())),
        strict=True,
    )
    for one, other in pairs:
        assert one.shape == other.shape
        assert (one - other).norm() <= limit * other.norm().clamp(min=1)


def integer_matmul(left, right, alpha=1, beta=0, out=None):
    out = torch.full((len(left), right.shape[1]), torch.nan) if out is None else out.clone()
    matmul.integer_matmuls([(left, right, out)], alpha, beta)
    return out


def laid_out(layout, *shape):
    height, width = shape
    wider = torch.randn(2 * height, 2 * width + 3)
    return {
        "rows": torch.randn(shape),
        "columns": torch.randn(width, height).T,
        "slice": wider[:height, 3 : width + 3],
        "strided": wider[::2, 3::2],
        "repeated": wider[:1, :width].expand(shape),
    }[layout]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.tuples(st.integers(1, 210), st.integers(1, 1100), st.integers(1, 300)),
    st.tuples(*[st.sampled_from(["rows", "columns", "slice", "strided", "repeated"])] * 2),
    st.sampled_from([(1, 0), (-0.5, 1), (2, 0.25)]),
)
def test_an_integer_matmul_is_near_the_exact_one_for_any_shape_and_layout(sides, layouts, factors):
    left, right = laid_out(layouts[0], *sides[:2]), laid_out(layouts[1], *sides[1:])
    (alpha, beta), before = factors, torch.randn(sides[0], sides[2])
    found = integer_matmul(left, right, alpha, beta, before if beta else None)
    error = found - (alpha * left.double() @ right.double() + beta * before)
    assert (error.abs() <= 1e-6 + 1e-4 * abs(alpha) * left.norm(dim=1)[:, None] * right.norm(dim=0)).all()


@pytest.mark.parametrize("sides", [(2400, 1100, 20), (20, 1100, 2400), (2401, 20, 2400)])
def test_large_integer_matmuls_beat_bf16_fivefold_and_do_not_depend_on_the_threads(sides):
    left, right, threads = torch.randn(sides[:2]), torch.randn(sides[1:]), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or integer_matmul(left, right) for count in (1, 5)]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
    rounded = left.bfloat16().float() @ right.bfloat16().float()
    assert 5 * relative_error(results[0], left @ right) < relative_error(rounded, left @ right)


@pytest.mark.parametrize("size", [1e-12, 1, 1e15])
@pytest.mark.parametrize("transposed", [False, True])
def test_no_values_overflow_an_integer_matmul(size, transposed):
    left = size * torch.stack([torch.ones(512), -torch.ones(512), torch.eye(512)[7], torch.zeros(512)])
    left = left.T.contiguous().T if transposed else left
    torch.testing.assert_close(integer_matmul(left, left.T), left @ left.T, rtol=1e-3, atol=0)


@pytest.mark.parametrize("count", [48, 2000])
def test_dithering_keeps_the_sum_of_a_softmaxs_tail_which_plain_rounding_drops(count):
    grad = torch.rand(count, 512) * 2e-5
    grad[:, 7] = -1
    head = torch.ones(512, 48).index_fill_(0, torch.tensor(7), 0)
    assert (matmul.multiply(grad, head, dithers=True) / (grad @ head)).mean() == pytest.approx(1, abs=0.02)
    assert matmul.multiply(grad, head).mean() < 0.7 * (grad @ head).mean()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_value_that_is_not_finite_reaches_its_own_row_alone(bad, layout):
    left = laid_out(layout, 20, 70)
    left[5, 66] = bad
    finite = integer_matmul(left, torch.randn(70, 30)).isfinite()
    assert not finite[5].any()
    assert finite.sum() == 19 * 30


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_packed_weight_that_is_not_a_number_reaches_its_own_output_alone(is_int8):
    weight = torch.randn(20, 70)
    weight[5, 9] = math.nan
    assert packed.Packed(weight, None, is_int8)(torch.randn(70)).isnan().nonzero().tolist() == [[5]]


def test_a_stack_of_matmuls_is_each_of_them():
    left, right = torch.randn(9, 50, 64), torch.randn(9, 60, 64).mT
    expected = torch.stack([integer_matmul(*pair) for pair in zip(left, right, strict=True)])
    assert torch.equal(matmul.multiply(left, right), expected)


def test_a_linear_layer_in_integers_has_its_gradients():
    inputs = torch.randn(2, 40, 64), torch.randn(50, 64), torch.randn(50)
    assert_agree(matmul.linear, F.linear, inputs, 3e-4)
    assert not torch.equal(matmul.linear(*inputs), F.linear(*inputs))


@pytest.mark.parametrize("rank", [3, 32])
def test_layers_that_share_an_input_have_their_adapters_and_its_summed_gradient(rank):
    def ours(x, first, bias, down, up, second):
        return torch.cat(
            matmul.linears(x, [matmul.Factors(first, bias, down, up, 0.3), matmul.Factors(second)]), -1
        )

    def exact(x, first, bias, down, up, second):
        return torch.cat([F.linear(x, first, bias) + 0.3 * x @ down.T @ up.T, x @ second.T], -1)

    shapes = (3, 37, 301), (101, 301), (101,), (rank, 301), (101, rank), (50, 301)
    assert_agree(ours, exact, [torch.randn(shape) for shape in shapes], 3e-4)


@pytest.mark.parametrize(("side", "terms"), [(5, 9), (131, 700), (790, 50)])
def test_a_symmetric_matmul_has_both_halves(side, terms):
    x, before = torch.randn(side, terms), torch.randn(side, side)
    expected, out = 2 * x @ x.T + (before + before.T), before + before.T
    matmul.integer_matmuls([(x, x.T, out)], 2, 1, is_symmetric=True)
    assert torch.equal(out, out.T) and relative_error(out, expected) < 3e-4


@pytest.mark.parametrize("iterations", [3, 4, 5])
def test_muons_kernel_gives_the_singular_values_that_its_polynomials_do(iterations):
    def spread(rows, columns, smallest):
        u, _, v = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
        return u * torch.logspace(0, smallest, len(v)) @ v

    matrices = [spread(*shape, -2) for shape in ((67, 67), (40, 201), (300, 50), (1, 9))]
    rank_one, zero = spread(64, 200, -200), torch.zeros(9, 30)
    with native.using(False):
        orthogonalise_all(expected := [x.clone() for x in matrices], iterations)
    orthogonalise_all([*matrices, rank_one, zero], iterations)
    assert max(map(relative_error, matrices, expected)) < 0.01
    assert 0.6 < torch.linalg.matrix_norm(rank_one, 2) < 1.25 and not zero.any()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.tuples(st.integers(1, 110), st.integers(1, 1700), st.integers(1, 70)), st.booleans(), st.booleans())
def test_a_packed_matrix_multiplies_as_its_weights_do_and_each_row_as_if_alone(sides, is_int8, has_bias):
    x, weight, bias = torch.randn(sides[:2]), torch.randn(sides[2], sides[1]), torch.randn(sides[2])
    multiply = packed.Packed(weight, bias if has_bias else None, is_int8)
    error = multiply(x) - (x.double() @ weight.double().T + bias * has_bias)
    limit = (0.006 if is_int8 else 1e-4) * x.norm(dim=1)[:, None] * weight.norm(dim=1)
    assert (error.abs() <= 1e-6 + limit).all()
    assert torch.equal(multiply(x[-1:]), multiply(x)[-1:])


@pytest.mark.parametrize(
    "keys",
    [
        "family=qwen3 num_attention_heads=6 num_key_value_heads=2 head_dim=20",
        "family=gpt2",
        "family=gemma3 sliding_window=5 head_dim=80",
        "family=qwen2 partial_rotary_factor=0.5",
        "family=granite residual_multiplier=0.3",
    ],
)
def test_a_fused_block_gives_the_logits_of_the_blocks_own_code(keys):
    plain = lively(decoder("model.hidden_size=72", "model.intermediate_size=75", *settings_of(keys)))
    fused = decoder_to_generate(
        plain.arch, "int16", plain.device, lambda new: new.load_state_dict(plain.state_dict())
    )
    assert all(block.fused for block in copy.deepcopy(fused).layers.values())
    plain.layers["0"].mlp.register_forward_hook(lambda *_: None)
    assert list(map(can_fuse, plain.layers.values())) == [False, True]
    texts, hooked = [Row(list(range(1, length)), 0) for length in (2, 9, 14)], []
    for going, found in decoding_steps(fused, texts, Sampling(tokens=6), 64):
        with native.using(False):
            expected = torch.cat([logits_of(plain, torch.tensor([row.ids]))[:, -1] for row in going])
        assert 1e-6 < relative_error(found, expected) < 1e-3
        for row in going:
            row.ids.append(len(row.ids))
        texts[1].done = len(texts[1].ids) > 10
        if len(texts[0].ids) == 4:  # From here on, each block is a call of its own.
            fused.layers["1"].register_forward_hook(lambda *_: hooked.append(True))
    assert len(hooked) == 3


@each_dtype
@pytest.mark.parametrize("width", [5, 64, 100])
def test_the_norm_is_rms_norm(width, dtype):
    assert_agree(
        lambda x, gain: rows.rms_norm(x, gain, 0.1, dtype),
        lambda x, gain: F.rms_norm(x, (width,), gain, 0.1),
        (torch.randn(3, 70, width), torch.randn(width)),
        LIMITS[dtype],
    )


@each_dtype
@pytest.mark.parametrize(("width", "count"), [(5, 2), (100, 3)])
def test_layer_norm_is_torchs_with_a_bias_and_without(width, count, dtype):
    assert_agree(
        lambda x, weight, bias=None: rows.layer_norm(x, weight, bias, 0.1, dtype),
        lambda x, *parameters: F.layer_norm(x, (width,), *parameters, eps=0.1),
        (3 + torch.randn(3, 70, width), torch.randn(width), torch.randn(width))[:count],
        LIMITS[dtype],
    )


@each_dtype
@pytest.mark.parametrize(("size", "angle_rows", "normed"), [(6, 1, True), (64, 3, True), (40, 1, False)])
def test_heads_are_normalised_and_then_turned(size, angle_rows, normed, dtype):
    angles = torch.randn(angle_rows, 50, 1, size // 2)

    def exact(x, gain=None):
        turned = torch.complex(*(F.rms_norm(x, (size,), gain, 0.1) if normed else x).chunk(2, -1))
        turned = turned * torch.complex(angles.cos(), angles.sin())
        return torch.cat([turned.real, turned.imag], -1)

    assert_agree(
        lambda x, gain=None: rows.norm_and_rotate(x, gain, 0.1, angles.cos(), angles.sin()),
        exact,
        (torch.randn(3, 50, 5, size, dtype=dtype)[:, :, 1:4], torch.randn(size))[: 1 + normed],
        LIMITS[dtype],
    )


@each_dtype
@pytest.mark.parametrize("spread", [1, 100])
def test_an_activation_is_torchs_with_a_gate_and_without(spread, dtype):
    inputs = spread * torch.randn(300, 37, dtype=dtype), torch.randn(37, 300, dtype=dtype).T
    for function, kind in ops.FUSED_ACTIVATIONS.items():
        assert_agree(partial(rows.activate, kind), lambda g, up, f=function: f(g) * up, inputs, LIMITS[dtype])
        assert_agree(partial(rows.activate, kind), function, inputs[:1], LIMITS[dtype])

    def clamped(gate, up):
        gate = gate.clamp(max=1.1)
        return (up.clamp(-1.1, 1.1) + 1) * gate * (1.702 * gate).sigmoid()

    assert_agree(lambda *x: ops.clamped_swiglu(*x, 1.1), clamped, inputs, LIMITS[dtype])


@each_dtype
@pytest.mark.parametrize(
    ("sizes", "taps", "with_silu"), [([1], 4, True), ([1, 2, 60, 87], 4, True), ([3, 70], 1, False)]
)
def test_a_convolution_is_torchs_within_each_document(sizes, taps, with_silu, dtype):
    def exact(x, weight):
        padded = (F.pad(part.mT, (taps - 1, 0)) for part in x.split(sizes, 1))
        mixed = torch.cat([F.conv1d(part, weight[:, None], groups=len(weight)).mT for part in padded], 1)
        return F.silu(mixed) if with_silu else mixed

    inputs = torch.randn(3, sum(sizes), 37, dtype=dtype), torch.randn(37, taps)
    assert_agree(
        lambda *x: convolution.by_kernel(*x, positions_of(sizes), with_silu), exact, inputs, LIMITS[dtype]
    )


@pytest.mark.parametrize(("sizes", "rate"), [([5], 0.1), ([200], 0.01), ([1, 63, 20, 130], 0.1), ([128], 20)])
def test_the_chunked_delta_rule_is_the_recurrence(sizes, rate):
    positions = positions_of(sizes, sizes[::-1])

    def exact(q, k, v, strength, log_decay):
        state, outputs = q.new_zeros(2, 3, 21, 38), []
        for t in range(sum(sizes)):
            state = state * (log_decay[:, t].exp() * (positions[:, t, None] > 0))[..., None, None]
            error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
            state = state + torch.einsum("bh,bhk,bhv->bhkv", strength[:, t], k[:, t], error)
            outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
        return torch.stack(outputs, 1)

    q, k = F.normalize(torch.randn(2, 2, sum(sizes), 3, 21) + 0.5, dim=-1)
    inputs = q, k, torch.randn(*q.shape[:3], 38), torch.rand(q.shape[:3]), -rate * torch.rand(q.shape[:3])
    for kernels in (True, False):
        with native.using(kernels):
            assert_agree(lambda *x: ops.gated_delta_rule(*x, positions, None)[0], exact, inputs, 2e-5)


@pytest.mark.parametrize("soft_cap", [0.0, 2.0, 50.0])
def test_attention_with_sinks_and_a_soft_cap_is_the_formula(soft_cap):
    columns, first = torch.arange(150), torch.arange(150) - positions_of([70, 1, 79], [150])
    mask = (columns <= columns[:, None]) & (columns >= first[:, None, :, None])

    def exact(q, k, v, sinks):
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)) / 12**0.5
        scores = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).masked_fill(~mask, -math.inf)
        weights = torch.cat([scores, sinks[:, None, None].expand(2, 4, 150, 1)], 3).softmax(3)[..., :-1]
        return torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(2, 2))

    inputs = *(2 * torch.randn(2, 150, heads, 12) for heads in (4, 2, 2)), torch.tensor([-30.0, 0, 3, 9])
    for ours in (
        lambda q, k, v, sinks: attention.causal_attention(q, k, v, first, soft_cap, sinks),
        lambda q, k, v, sinks: blocked_attention.blocked_attention(q, k, v, first, 0.0, soft_cap, sinks),
        lambda q, k, v, sinks: ops.attention(q, k, v, ops.Visibility(mask=mask), 0.0, True, soft_cap, sinks),
    ):
        assert_agree(ours, exact, inputs, 1e-5)


@each_dtype
@pytest.mark.parametrize(("width", "spread"), [(3, 1), (97, 50), (151_936, 2)])
def test_logits_become_their_weighted_softmax(width, spread, dtype):
    logits = (spread * torch.randn(9, width) - 200).to(dtype)
    targets, weights, exact = torch.randint(width, (9, 1)), torch.rand(9, 1), logits.double().log_softmax(1)
    for arguments in ((), (weights,)):  # The first call must leave the logits as they are.
        chosen = rows.log_probabilities(logits, targets, *arguments)
        torch.testing.assert_close(chosen, exact.gather(1, targets).float())
    assert relative_error(logits.double(), exact.exp() * weights) < LIMITS[dtype]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_logit_that_is_not_finite_shows_in_the_loss(bad):
    logits = torch.randn(2, 97)
    logits[1, 40] = bad
    chosen = rows.log_probabilities(logits, torch.zeros(2, 1, dtype=torch.int64))
    assert chosen.isfinite().flatten().tolist() == [True, False]


@each_dtype
@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.parametrize(
    ("length", "heads", "size", "value_size"),
    [(1, (2, 1), 8, 8), (33, (3, 3), 6, 6), (203, (4, 2), 64, 64), (128, (6, 2), 48, 20)],
)
def test_attention_is_torchs(length, heads, size, value_size, bounded, dtype):
    columns = torch.arange(length)
    starts = torch.rand(2, length) < 0.02 * bounded
    first = (columns * starts).cummax(1).values.maximum((columns - 100) * bounded)
    mask = (columns <= columns[:, None]) & (columns >= first[:, None, :, None])

    def exact(*inputs):
        by_head = (x.transpose(1, 2) for x in inputs)
        return F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(1, 2)

    q, k = (2 * torch.randn(2, length, sum(heads), size, dtype=dtype)).split(heads, 2)
    inputs = q, k, torch.randn(2, length, heads[1], value_size, dtype=dtype)
    limit = {torch.float32: 1e-5, torch.bfloat16: 1e-2}[dtype]
    assert_agree(lambda *x: attention.causal_attention(*x, first if bounded else None), exact, inputs, limit)


@each_dtype
def test_attention_skips_a_prompts_other_answers(dtype):
    first, gaps, mask = branches()

    def exact(*inputs):
        by_head = (x.transpose(1, 2) for x in inputs)
        return F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True).transpose(1, 2)

    inputs = [torch.randn(1, 400, heads, 16, dtype=dtype) for heads in (6, 3, 3)]
    limit = {torch.float32: 1e-5, torch.bfloat16: 1e-2}[dtype]
    assert_agree(lambda *x: attention.causal_attention(*x, first, gaps=gaps), exact, inputs, limit)


@pytest.mark.parametrize("family", ["qwen3", "llama", "gpt2", "qwen3_moe", "recurrent"])
def test_a_whole_model_has_the_gradients_that_torchs_operators_give(family):
    overrides = [f"model.family={family}", "model.hidden_size=64"]
    if family == "qwen3_moe":  # Every token takes every expert, so that no rounding flips a choice.
        overrides += ["model.num_experts=4", "model.num_experts_per_tok=4", "model.moe_intermediate_size=48"]
    batch = torch.randint(97, (2, 4, 70))

    def found(kernels, integers=False, precision="fp32"):
        with native.using(kernels, integers):
            return gradients(decoder(*overrides, precision=precision), *batch, None)

    exact = found(False)
    assert 0 < relative_error(found(True), exact) < 1e-5
    in_bf16 = relative_error(found(False, precision="bf16"), exact)
    assert 1e-5 < relative_error(found(True, integers=True), exact) < in_bf16 / 3
    assert relative_error(found(True, precision="bf16"), exact) < 1.5 * in_bf16
