"""Fits a scaling law to a sweep over model sizes and compute budgets.

The law is Hoffmann et al.'s (arXiv:2203.15556): loss = E + A / parameters^alpha + B / tokens^beta.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotron.errors import InputError
from isotron.report.experiment import Experiment, Group, value_text

Array = NDArray[np.float64]
BUDGET = "train.flops"
FEWEST_BUDGETS = FEWEST_SIZES = 3
USUAL_REACH = 4
"""By default, the advice is for this multiple of the largest budget."""
_RESAMPLES, _FREE_CONSTANTS, _ROUNDS = 200, 5, 40
_EXPONENTS = (0.02, 3.0)


class Observation(NamedTuple):
    """The loss of one model size at one budget. `flops` is the budget after rounding up to whole steps."""

    budget: float
    parameters: float
    tokens: float
    flops: float
    loss: float


class Estimate(NamedTuple):
    """A fitted value, and the ends of its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})".replace("e+0", "e").replace(
            "e+", "e"
        )


class Advice(NamedTuple):
    """The model size and the tokens that get the most out of a budget, and the loss to expect."""

    flops: float
    parameters: Estimate
    tokens: Estimate
    loss: Estimate


@dataclass(frozen=True)
class ScalingLaw:
    """A fitted law, with fits to resampled residuals from which its intervals come."""

    fits: Array
    """Each row has E, A, alpha, B and beta. The first is the fit itself."""
    scatter: Array
    """For each row, this is a relative error of one run's loss."""
    cost: tuple[float, float]
    """A token costs cost[0] x parameters^cost[1] FLOPs. In small models that is not 6 x parameters."""
    error: float
    """This is the root mean square of the relative residuals."""

    @property
    def constants(self) -> dict[str, Estimate]:
        """Return the law's constants, and `size_exponent`, the power of the budget that the best size has."""
        found = dict(zip(("E", "A", "alpha", "B", "beta"), self.fits.T, strict=True))
        found["size_exponent"] = found["beta"] / (found["alpha"] + self.cost[1] * found["beta"])
        return {name: _estimate(values) for name, values in found.items()}

    def predict(self, parameters: float, tokens: float) -> Estimate:
        """Return the loss that one run of this size and length is expected to reach."""
        return _estimate(_losses(self.fits, parameters, tokens) * (1 + self.scatter))

    def advise(self, flops: float) -> Advice:
        (_, a, alpha, b, beta), (factor, power) = self.fits.T, self.cost
        logs = (np.log(alpha * a / (power * beta * b)) + beta * np.log(flops / factor)) / (
            alpha + power * beta
        )
        sizes = np.exp(logs)
        tokens = self.tokens_for(flops, sizes)
        return Advice(flops, _estimate(sizes), _estimate(tokens), self.predict(sizes[0], tokens[0]))

    def tokens_for(self, flops: float, parameters: Array) -> Array:
        return flops / (self.cost[0] * parameters ** self.cost[1])

    def curve(self, flops: float, parameters: Array) -> Array:
        """Return the IsoFLOP curve: the loss of each size at one budget."""
        return _losses(self.fits[0], parameters, self.tokens_for(flops, parameters))


def _losses(fits: Array, parameters: Array | float, tokens: Array | float) -> Array:
    floor, a, alpha, b, beta = fits.T
    return floor + a / parameters**alpha + b / tokens**beta


def _estimate(values: Array) -> Estimate:
    low, high = np.quantile(values, [0.025, 0.975])
    return Estimate(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))


def observations(experiment: Experiment) -> list[Observation]:
    """Return the best result of each size at each budget, if `train.flops` is swept and the sizes differ."""
    best: dict[tuple[float, int], Group] = {}
    for group in experiment.ranked():
        run = next(run for run in group.runs if run.final)
        if isinstance(budget := run.swept.get(BUDGET), float) and run.parameters:
            best.setdefault((budget, run.parameters), group)
    found = []
    for (budget, size), group in sorted(best.items(), key=lambda item: item[0]):
        progress = next(run for run in group.runs if run.final).progress
        found.append(
            Observation(budget, size, progress["tokens"][-1], progress["flops"][-1], group.mean or 0)
        )
    is_a_loss = experiment.metric.endswith(("loss", "bits_per_byte"))
    return found if is_a_loss and len({one.parameters for one in found}) > 1 else []


def by_budget(points: Sequence[Observation]) -> dict[float, list[Observation]]:
    budgets = sorted({one.budget for one in points})
    return {budget: sorted(one for one in points if one.budget == budget) for budget in budgets}


def fit(points: Sequence[Observation]) -> ScalingLaw:
    """Fit the law by least squares on relative errors, or refuse points that cannot determine it."""
    _check(points)
    _, sizes, tokens, flops, losses = np.array(points, np.float64).T
    if not np.isfinite(own := _least_squares(sizes, tokens, losses[None])).all():
        raise InputError(
            "No law is fitted, since these losses do not fall with both the size and the tokens."
        )
    fitted = _losses(own[0], sizes, tokens)
    residuals = losses / fitted - 1
    widened = residuals * np.sqrt(len(points) / (len(points) - _FREE_CONSTANTS))
    draw = np.random.default_rng(0)
    # With few points the residuals' own size is uncertain, which makes the tails those of Student's t.
    freedom = len(points) - _FREE_CONSTANTS
    scales = np.sqrt(freedom / draw.chisquare(freedom, (_RESAMPLES, 1)))
    errors = draw.choice(widened, (_RESAMPLES, len(points) + 1)) * scales
    others = _least_squares(sizes, tokens, fitted * (1 + errors[:, 1:]))
    kept = np.isfinite(others).all(1)
    power, log_factor = np.polyfit(np.log(sizes), np.log(flops / tokens), 1)
    return ScalingLaw(
        np.concatenate([own, others[kept]]),
        np.append(0.0, errors[kept, 0]),
        (float(np.exp(log_factor)), float(power)),
        float(np.sqrt(np.mean(residuals**2))),
    )


def _check(points: Sequence[Observation]) -> None:
    curves = {budget: line for budget, line in by_budget(points).items() if len(line) >= FEWEST_SIZES}
    if len(curves) < FEWEST_BUDGETS:
        raise InputError(
            f"No law is fitted. It needs {FEWEST_BUDGETS} budgets with {FEWEST_SIZES} finished sizes each, "
            f"and there {'is' if len(curves) == 1 else 'are'} {len(curves)}."
        )
    places = {budget: min(line, key=lambda one: one.loss) for budget, line in curves.items()}
    ends = {
        budget: "smaller" if best == curves[budget][0] else "larger"
        for budget, best in places.items()
        if best in (curves[budget][0], curves[budget][-1])
    }
    if len(curves) - len(ends) < 2:
        wanted = ", ".join(f"a {side} model at {value_text(budget)}" for budget, side in ends.items())
        raise InputError(
            "No law is fitted, since fewer than two budgets have their best size inside the grid. "
            f"Add {wanted}."
        )


def _least_squares(sizes: Array, tokens: Array, losses: Array) -> Array:
    """Fit the five constants to each row of losses. A row that no positive A and B fit gets NaN.

    For given exponents the law is linear in E, A and B, so only the exponents' logarithms are searched:
    on a coarse grid, and then in a pattern that shrinks whenever its centre is the best.
    """
    units = np.exp([np.log(sizes).mean(), np.log(tokens).mean()])
    logs, rows = np.log([sizes, tokens] / units[:, None]).T, np.arange(len(losses))
    low, high = np.log(_EXPONENTS)

    def lattice(side: int) -> Array:
        return np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 2), -1).reshape(-1, 2)

    centres, reach = (
        np.full((len(losses), 1, 2), (low + high) / 2),
        np.full((len(losses), 1, 1), (high - low) / 2),
    )
    for number in range(_ROUNDS):
        offsets = lattice(5 if number else 21)
        exponents = np.exp(tried := np.clip(centres + reach * offsets, low, high))
        errors, linear = _linear_fits(np.exp(-exponents[:, :, None] * logs), losses[:, None])
        best = errors.argmin(1)
        centres = tried[rows, best][:, None]
        reach *= np.where(np.abs(offsets[best]).max(1) < 1, 0.5, 1.0)[:, None, None] if number else 0.1
    (alpha, beta), (floor, a, b) = exponents[rows, best].T, linear[rows, best].T
    fits = np.stack([floor, a * units[0] ** alpha, alpha, b * units[1] ** beta, beta], 1)
    return np.where(np.isfinite(errors[rows, best])[:, None], fits, np.nan)


def _linear_fits(powers: Array, losses: Array) -> tuple[Array, Array]:
    """Return the squared errors, and E, A and B with E at least 0. powers: (rows, trials, points, 2)."""
    terms = np.concatenate([np.ones_like(powers[..., :1]), powers], -1) / losses[..., None]

    def solved(columns: Array) -> Array:
        normal = columns.swapaxes(-1, -2) @ columns + 1e-14 * np.eye(3)
        return np.linalg.solve(normal, columns.sum(-2)[..., None])

    free = solved(terms)
    linear = np.where(free[..., :1, :] < 0, solved(terms * [0, 1, 1]), free)
    errors = ((terms @ linear - 1) ** 2).sum((-1, -2))
    return np.where((linear[..., 1:, 0] > 0).all(-1), errors, np.inf), linear[..., 0]


def law_of(experiment: Experiment, flops: float | None = None) -> tuple[ScalingLaw | None, list[str]]:
    """Return a sweep's law if it has one, and sentences that state it or say why there is none."""
    if not (points := observations(experiment)):
        return None, [f"No law is fitted. It needs grids of {BUDGET} and of the model's size."] * bool(flops)
    best = [
        f"At {value_text(budget)} FLOPs, the best of {len(line)} sizes has {top.parameters:,.0f} parameters "
        f"and {top.tokens:,.0f} tokens, with {experiment.metric} {top.loss:.4f}."
        for budget, line in by_budget(points).items()
        for top in [min(line, key=lambda one: one.loss)]
    ]
    try:
        law = fit(points)
    except InputError as refusal:
        return None, [*best, str(refusal)]
    return law, [*best, *_described(law, experiment.metric, flops or USUAL_REACH * max(by_budget(points)))]


def _described(law: ScalingLaw, metric: str, flops: float) -> Iterator[str]:
    known, advice = law.constants, law.advise(flops)
    yield f"The law {metric} = E + A / parameters^alpha + B / tokens^beta fits them to {law.error:.1%}."
    yield ", ".join(f"{name} {known[name]:.3g}" for name in ("E", "A", "alpha", "B", "beta")) + "."
    yield f"The best size grows as the budget to the power {known['size_exponent']:.2f}."
    yield (
        f"For {value_text(flops)} FLOPs it advises {advice.parameters:.3g} parameters and "
        f"{advice.tokens:.3g} tokens, and expects {metric} {advice.loss:.3f}."
    )
    yield "The brackets are 95% intervals for the runs' scatter. They do not cover a law of the wrong form."
