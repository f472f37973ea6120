"""Comparing runs: labels, noise, plots, and the scaling law."""

import numpy as np
import pytest
from scipy import optimize, stats

from isotron.config import load_config
from isotron.errors import InputError
from isotron.report.experiment import Experiment, noise_of_a_difference
from isotron.report.history import History
from isotron.report.plots import plots
from isotron.report.scaling_law import Observation, fit
from isotron.report.sweep_plots import sweep_plots

LAW = {"E": 1.69, "A": 406.4, "alpha": 0.34, "B": 410.7, "beta": 0.28}


def run(loss, *overrides):
    config = load_config(None, ["train.steps=2", *overrides])
    lines = [{"kind": "train", "step": step, "loss": loss + 1 / step} for step in (1, 2)]
    lines.append(
        {"kind": "eval", "step": 2, "val_loss": loss} if loss < 9 else {"kind": "diverged", "step": 2}
    )
    return History(" ".join(overrides), config, lines, [])


def test_runs_are_labelled_by_what_differs_with_their_seeds_as_a_band_and_a_line_for_each_width():
    losses = {
        (32, 0.001): 3.0,
        (32, 0.01): 2.5,
        (32, 0.1): 2.7,
        (64, 0.001): 2.4,
        (64, 0.01): 2.6,
        (64, 0.1): 99,
    }
    runs = [
        run(
            loss + seed / 100,
            f"model.hidden_size={width}",
            f"model.head_dim={width // 2}",
            f"optimizer.lr={lr}",
            f"run.seed={seed}",
        )
        for (width, lr), loss in losses.items()
        for seed in (0, 1, 3)
    ]
    experiment = Experiment(runs)
    assert experiment.groups[0].label == "hidden_size=32, lr=0.001"
    findings = " ".join(experiment.findings())
    assert "The best is hidden_size=64, lr=0.001" in findings and "is beyond the noise" in findings
    assert "optimizer.lr=0.001 is the smallest" in findings
    assert "With hidden_size=32, the best optimizer.lr is 0.01." in findings
    band, mean = next(plots(experiment)).traces[:2]
    assert (band["y"], mean["y"]) == (pytest.approx([4.03, 3.53, 3.5, 4]), pytest.approx([4.01333, 3.51333]))
    by_lr = next(sweep_plots(experiment, None))
    lines = [(trace["name"], trace["x"]) for trace in by_lr.traces if trace["showlegend"]]
    assert lines == [("hidden_size=32", [0.001, 0.01, 0.1]), ("hidden_size=64", [0.001, 0.01])]
    assert by_lr.layout["xaxis"]["type"] == "log"


@pytest.mark.parametrize(("first", "second"), [(2, 2), (3, 3), (2, 5), (12, 12), (30, 9)])
def test_the_noise_is_half_of_scipys_interval(first, second):
    draw = np.random.default_rng(first)
    a, b = draw.normal(size=first).tolist(), draw.normal(size=second).tolist()
    test = stats.ttest_rel if first == second > 2 else stats.ttest_ind
    low, high = test(a, b).confidence_interval()
    assert noise_of_a_difference(dict(enumerate(a)), dict(enumerate(b))) == pytest.approx(
        (high - low) / 2, rel=1e-3
    )


def true_loss(size, tokens):
    return LAW["E"] + LAW["A"] / size ** LAW["alpha"] + LAW["B"] / tokens ** LAW["beta"]


def isoflops(noise=0.0, seed=0, budgets=(1e17, 1e18, 1e19, 1e20), ratios=(1 / 9, 1 / 3, 1, 3, 9)):
    draw = np.random.default_rng(seed)
    sizes = [(flops, ratio * 1.3 * (flops / 6) ** 0.452) for flops in budgets for ratio in ratios]
    return [
        Observation(c, n, c / (6 * n), c, true_loss(n, c / (6 * n)) * (1 + noise * draw.normal()))
        for c, n in sizes
    ]


def test_the_fit_finds_known_constants_and_the_size_that_a_search_finds():
    law = fit(isoflops())
    assert {name: law.constants[name].value for name in LAW} == pytest.approx(LAW, rel=0.005)
    best = optimize.minimize_scalar(lambda x: true_loss(10**x, 1e22 / (6 * 10**x)), bounds=(6, 13))
    advice = law.advise(1e22)
    assert (advice.parameters.value, advice.loss.value) == pytest.approx((10**best.x, best.fun), rel=0.005)
    assert 6 * advice.parameters.value * advice.tokens.value == pytest.approx(1e22)


def test_the_intervals_hold_the_known_exponents_and_are_narrow():
    found = [(fit(isoflops(0.003, seed)).constants, name) for seed in range(5) for name in ("alpha", "beta")]
    assert sum(known[name].low < LAW[name] < known[name].high for known, name in found) >= 9
    assert all(known[name].high - known[name].low < 0.1 for known, name in found)


@pytest.mark.parametrize(
    ("points", "words"),
    [
        (isoflops(budgets=(1e17, 1e18)), "needs 3 budgets with 3 finished sizes each, and there are 2"),
        (isoflops(ratios=(1, 3)), "and there are 0"),
        (isoflops(ratios=(2, 4, 8)), "Add a smaller model at 1e17"),
    ],
)
def test_too_few_points_get_a_refusal(points, words):
    with pytest.raises(InputError, match=words):
        fit(points)
