import copy
import math
from functools import partial

import pytest
import torch

from isotron import hardware
from isotron.config.resolved import optimizer_settings, schedule_of
from isotron.config.schema import OptimizerConfig, ScheduleConfig
from isotron.optim import OptimizerParams, build_optimizer
from isotron.optim.muon import orthogonalise
from isotron.roles import Role
from tests.support import relative_error

ROLES = {
    "table": Role.EMBEDDING,
    "tall": Role.HIDDEN,
    "twin": Role.HIDDEN,
    "wide": Role.OUTPUT,
    "gain": Role.NORM_WEIGHT,
}
SHAPES = {"table": (30, 16), "tall": (48, 16), "twin": (48, 16), "wide": (16, 48), "gain": (16,)}


def build(precision="fp32", **settings):
    torch.manual_seed(0)
    weights = {name: torch.nn.Parameter(0.1 * torch.randn(shape)) for name, shape in SHAPES.items()}
    given = optimizer_settings(OptimizerConfig(**{"lr": 0.01, "muon_lr": 0.02} | settings))
    return weights, build_optimizer(OptimizerParams(weights, ROLES, hardware.HOST, precision), given)


def give_gradients(weights, seed, scale=1.0):
    torch.manual_seed(seed)
    for weight in weights.values():
        weight.grad = scale * seed * torch.randn_like(weight)


@pytest.fixture(params=["adamw", "unfused adamw", "sgd", "muon"])
def name(request, monkeypatch):
    has = hardware.Capabilities(fused_adamw=request.param != "unfused adamw")
    monkeypatch.setattr(hardware, "capabilities", lambda _: has)
    return request.param.split()[-1]


@pytest.mark.parametrize("clip", [40.0, 150.0, 0, None])
def test_steps_match_torchs_optimizers(name, clip):
    decay = 0.0 if name == "sgd" else 0.3
    ours, optimizer = build(name=name, clip=clip, weight_decay=decay, muon_weight_decay=2.0, momentum=0.9)
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    hidden = ["tall", "twin", "wide"] if name == "muon" else []
    groups = [
        {"params": [theirs[key]], "weight_decay": decay * (key != "gain")}
        for key in theirs
        if key not in hidden
    ]
    references = [
        torch.optim.SGD(groups, 0.005, 0.9)
        if name == "sgd"
        else torch.optim.AdamW(groups, 0.005, (0.9, 0.95))
    ]
    if hidden:
        references.append(torch.optim.Muon([theirs[key] for key in hidden], lr=0.01, weight_decay=2.0))
    for seed in range(1, 6):
        give_gradients(ours, seed)
        give_gradients(theirs, seed)
        norm = torch.nn.utils.clip_grad_norm_(theirs.values(), clip or math.inf)
        torch.testing.assert_close(optimizer.step(0.5), norm)
        for reference in references:
            reference.step()
    for key in ours:
        # torch's Muon always rounds to bf16.
        assert relative_error((ours[key] - start[key]).data, (theirs[key] - start[key]).data) < (
            0.02 if key in hidden else 1e-4
        )


def test_muon_in_fp32_is_the_formula_written_out():
    weights, optimizer = build(clip=0)
    give_gradients(weights, 1)
    x, before = weights["tall"].grad.double().T, weights["tall"].detach().double()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    optimizer.step(1.0)
    assert relative_error(weights["tall"].data, before * (1 - 0.02 * 0.1) - 0.02 * math.sqrt(3) * x.T) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 192), (192, 64), (64, 64)])
@pytest.mark.parametrize(("iterations", "least"), [(3, 0.04), (4, 0.015)])
def test_fewer_iterations_bring_a_wide_range_of_singular_values_near_one(iterations, least, shape, dtype):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(0, math.log10(least), 64) @ right
    found = orthogonalise(torch.stack([1e-4 * matrix, 50 * matrix, 0 * matrix]).to(dtype), iterations).float()
    assert torch.linalg.matrix_norm(found[:2] - left @ right, 2).max() < (
        0.12 if dtype == torch.float32 else 0.3
    )
    assert not found[2].any()


@pytest.mark.parametrize("shape", [(520, 600), (700, 513)])
def test_a_large_gram_matrix_is_computed_in_parts_with_the_same_result(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert (
        relative_error(orthogonalise(matrix[None], scale=2.0)[0].double(), 2 * left * values @ right) < 1e-4
    )


@pytest.mark.slow
def test_compiling_muon_changes_no_weight_and_then_gives_the_same_steps():
    (plain, plain_optimizer), (weights, optimizer) = build(), build()
    give_gradients(weights, 7, math.nan)
    optimizer.compile(partial(torch.compile, dynamic=False, backend="aot_eager"))
    torch.testing.assert_close(weights | optimizer.state, plain | plain_optimizer.state, rtol=0, atol=0)
    for seed in (1, 2):
        for tensors, one in ((plain, plain_optimizer), (weights, optimizer)):
            give_gradients(tensors, seed)
            one.step(1 / seed)
    torch.testing.assert_close(weights | optimizer.state, plain | plain_optimizer.state)


def test_the_optimizer_makes_as_many_iterations_as_it_is_told_to():
    weights, optimizer = build(clip=0, muon_iterations=3, muon_weight_decay=0)
    give_gradients(weights, 1)
    before, direction = (
        weights["wide"].detach().clone(),
        orthogonalise(weights["wide"].grad[None].clone(), 3),
    )
    optimizer.step(1.0)
    assert relative_error(before - weights["wide"].data, 0.02 * direction[0]) < 1e-4


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_step_with_a_non_finite_gradient_leaves_no_trace(name, fault):
    results = []
    for seeds in ([1, 2], [0, 1, 0, 2]):
        weights, optimizer = build(name=name, momentum=0.9)
        for seed in seeds:
            give_gradients(weights, seed or 9)
            if not seed:
                weights["gain"].grad[0] = fault
            assert optimizer.step(1.0).isfinite() == bool(seed)
        results.append(weights | optimizer.state)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_loss_scale_divides_out_and_halves_on_overflow():
    (plain, plain_optimizer), (scaled, optimizer) = build(), build("fp16")
    give_gradients(plain, 1)
    give_gradients(scaled, 1, 2.0**16)
    torch.testing.assert_close(optimizer.step(1.0), plain_optimizer.step(1.0))
    torch.testing.assert_close(scaled, plain)
    give_gradients(scaled, 1, math.inf)
    optimizer.step(1.0)
    assert optimizer.loss_scale == 2.0**15
    optimizer.state["steps_at_scale"].fill_(1999)
    give_gradients(scaled, 1)
    optimizer.step(1.0)
    assert optimizer.loss_scale == 2.0**16


def test_an_overflow_starts_the_wait_for_a_larger_loss_scale_again_and_so_does_a_reset():
    weights, optimizer = build("fp16")
    optimizer.state["steps_at_scale"].fill_(1998)
    for scale in (math.inf, 1.0):
        give_gradients(weights, 1, scale)
        optimizer.step(1.0)
    assert optimizer.loss_scale == 2.0**15
    optimizer.reset()
    torch.testing.assert_close(optimizer.state, build("fp16")[1].state, rtol=0, atol=0)


def test_weights_that_no_decay_names_matches_do_not_decay(name):
    weights, optimizer = build(name=name, weight_decay=0.5, no_decay_names=["ta*"])
    before = copy.deepcopy(weights)
    give_gradients(weights, 1, 0.0)
    optimizer.step(1.0)
    assert [key for key in weights if not torch.equal(weights[key], before[key])] == ["twin", "wide"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.3333, 0.6667, 1, 0.9657, 0.8682, 0.7222, 0.55, 0.3778, 0.2318, 0.1343, 0.1, 0.1]),
        ({"warmup_start": 0, "decay_steps": 5}, [0, 0.5, 1, 0.9141, 0.6891, 0.4109, 0.1859, 0.1, 0.1]),
        ({"decay": "linear", "plateau_steps": 2, "decay_steps": 3}, [0.3333, 0.6667, 1, 1, 1, 0.7, 0.4, 0.1]),
        ({"decay": "1-sqrt", "decay_steps": 4}, [0.3333, 0.6667, 1, 0.55, 0.3636, 0.2206, 0.1]),
        ({"decay": "constant", "warmup_steps": 0}, [1] * 12),
    ],
)
def test_the_schedule_has_its_shape(settings, expected):
    schedule = ScheduleConfig(**{"warmup_steps": 2, "warmup_start": 1 / 3, "decay_steps": 8} | settings)
    assert [schedule_of(schedule).lr_factor(step + 1) for step in range(len(expected))] == pytest.approx(
        expected, abs=1e-4
    )
