"""Training throughput beside transformers and litgpt. docs/performance.md gives the method.

python -m benchmarks.throughput [SHAPE...] [--litgpt PYTHON] [--only WORDS...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from statistics import median

import torch

from benchmarks.shapes import SHAPES, flops_per_token
from benchmarks.trainers import DEVICE, timed
from isotron import hardware
from isotron.config.schema import SystemConfig
from isotron.kernels import matmul, native
from isotron.model.decoder import dtype_of
from isotron.training.system import choose_kernels

SECONDS_A_TURN = 3
HOPELESS = 0.5
"""A dtype whose large matmuls run below this share of the best one's rate is not tried."""
OURS = "isotron optimizer.name=adamw"
OUR_OTHER_WAYS = [
    f"{OURS} system.precision=fp32",
    f"{OURS} system.kernels=false system.compile=false",
    f"{OURS} system.compile=true",
    "isotron optimizer.name=muon",
]


class Trainer:
    def __init__(self, shape: str, name: str, pythons: dict[str, str]) -> None:
        self.shape = SHAPES[shape]
        self.name = name
        python = pythons.get(name.split()[0], sys.executable)
        command = [python, "-m", "benchmarks.trainers", shape, *name.split()]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.first_step = self.run(1)
        self.steps_a_turn = max(1, round(SECONDS_A_TURN / self.run(1)))

    def run(self, steps: int) -> float:
        print(steps, file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        self.memory_gib = answer["memory_gib"]
        return answer["seconds"]

    def turn(self) -> float:
        return self.shape.batch * self.shape.length / self.run(self.steps_a_turn)

    def close(self) -> None:
        self.process.communicate()

    def row(self, rate: float, ratio: str) -> str:
        return f"| {self.name} | {rate:,.0f} | {ratio} | {self.memory_gib:.1f} | {self.first_step:.0f} |"


Trial = tuple[Trainer, Trainer, list[tuple[float, float]]]
"""Ours, another, and each turn's tokens a second of both."""


def matmul_rate(precision: str) -> float:
    """FLOP/s of a large matmul: the best over sizes up to one that takes a tenth of a second."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        left, right, out = torch.randn(3, size, size, dtype=dtype_of(precision), device=DEVICE)
        with native.using(precision == "int16", integers=True):
            seconds = min(timed(partial(matmul.multiply, left, right.T, out)) for _ in range(5))
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.1 or (size >= 2048 and DEVICE.type == "cpu"):
            break
    return best


def others(shape: str, rates: dict[str, float], libraries: list[str]) -> list[str]:
    dtypes = [""] if rates["fp32"] > HOPELESS * rates["bf16"] else []
    dtypes += [" bf16", " autocast"] if rates["bf16"] > HOPELESS * rates["fp32"] else []
    has_experts = bool(SHAPES[shape].num_experts)
    peers = [
        library + dtype + mode + heap
        for library in (["transformers"] if has_experts else libraries)
        for dtype in dtypes
        for mode in (["", " compiled", " loop"] if has_experts else ["", " compiled"])
        for heap in ("", " heap")
    ]
    return peers + OUR_OTHER_WAYS


def side_by_side(shape: str, names: list[str], pythons: dict[str, str], turns: int) -> Iterator[Trial]:
    """Every other trainer takes turns with ours, so that a drift of the machine's speed cancels."""
    ours = Trainer(shape, OURS, pythons)
    for name in names:
        other = Trainer(shape, name, pythons)
        pairs = [(ours.turn(), other.turn()) for _ in range(turns)]
        other.close()
        yield ours, other, pairs
    ours.close()


def one_at_a_time(shape: str, names: list[str], pythons: dict[str, str], turns: int) -> Iterator[Trial]:
    """Ours runs before and after each of the others, and the mean of both counts."""

    def alone(name: str) -> tuple[Trainer, list[float]]:
        trainer = Trainer(shape, name, pythons)
        rates = [trainer.turn() for _ in range(turns)]
        trainer.close()
        return trainer, rates

    _, before = alone(OURS)
    for name in names:
        (other, theirs), (ours, after) = alone(name), alone(OURS)
        yield ours, other, [((a + b) / 2, rate) for a, b, rate in zip(before, after, theirs, strict=True)]
        before = after


def report(shape: str, trials: Iterator[Trial], precision: str) -> None:
    print(f"\n## {shape}\n")
    print("| Trainer | Tokens/s | isotron's ratio (lowest to highest) | Peak GiB | First step, s |")
    print("|---" * 5 + "|")
    our_rates, matmul_rates = [], []
    for ours, other, pairs in trials:
        matmul_rates.append(matmul_rate(precision))
        our_rates += [mine for mine, _ in pairs]
        ratios = sorted(mine / theirs for mine, theirs in pairs)
        spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(other.row(median(theirs for _, theirs in pairs), spread), flush=True)
        our_row = ours.row(median(our_rates), "")
    share = median(our_rates) * flops_per_token(SHAPES[shape]) / (limit := max(matmul_rates))
    print(
        f"{our_row}\n\nThat is {share:.0%} of a large {precision} matmul's {limit / 1e9:,.0f} GFLOP/s.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["small", "wide-vocab"], help=", ".join(SHAPES))
    parser.add_argument("--litgpt", metavar="PYTHON", help="a Python that has litgpt and isotron installed")
    parser.add_argument("--only", nargs="+", metavar="WORDS", help="trainers, as the table names them")
    parser.add_argument("--apart", action="store_true", help="for a shape of which two do not fit in memory")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    precision = choose_kernels(SystemConfig(), DEVICE).precision
    rates = {name: matmul_rate(name) for name in dict.fromkeys(("fp32", "bf16", precision))}
    print(f"{hardware.describe(DEVICE)}, torch {torch.__version__}")
    print(", ".join(f"{name} matmuls at {rate / 1e9:,.0f} GFLOP/s" for name, rate in rates.items()))
    pythons = {"transformers": sys.executable} | ({"litgpt": arguments.litgpt} if arguments.litgpt else {})
    trials = one_at_a_time if arguments.apart else side_by_side
    with tempfile.TemporaryDirectory() as cold:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cold)
        for shape in arguments.shapes:
            names = arguments.only or others(shape, rates, list(pythons))
            report(shape, trials(shape, names, pythons, arguments.turns), precision)


if __name__ == "__main__":
    main()
