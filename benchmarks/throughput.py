"""Training throughput beside transformers and litgpt. docs/performance.md gives the method.

python -m benchmarks.throughput [SHAPE...] [--litgpt PYTHON]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from statistics import median

import torch

from benchmarks.shapes import SHAPES
from benchmarks.trainers import DEVICE, timed
from isotron import hardware
from isotron.config import Architecture, load_config
from isotron.config.derive import without_data
from isotron.model import Decoder
from isotron.model.cost import flops_per_token
from isotron.model.decoder import DTYPES

SECONDS_A_TURN = 3
HOPELESS = 0.5
"""A dtype whose large products run below this share of the best one's rate is not tried."""


class Trainer:
    def __init__(self, shape: str, name: list[str], python: str = sys.executable) -> None:
        self.shape, self.name, self.python = SHAPES[shape], " ".join(name), python
        command = [python, "-m", "benchmarks.trainers", shape, *name]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.first_step, warm = self.run(2)
        self.steps_a_turn = max(1, round(SECONDS_A_TURN / warm))

    def run(self, steps: int) -> list[float]:
        print(steps, file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        self.memory_gib = answer["memory_gib"]
        return answer["seconds"]

    def turn(self) -> float:
        return self.shape.batch * self.shape.length / median(self.run(self.steps_a_turn))

    def close(self) -> None:
        self.process.communicate()


def product_rate(dtype: torch.dtype) -> float:
    """FLOP/s of a large matrix product, at the largest size that takes under a second."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)
        seconds = min(timed(lambda matrix=matrix: matrix @ matrix.T) for _ in range(5))
        best = max(best, 2 * size**3 / seconds)
        if seconds > 0.1:
            break
    return best


def compare(shape: str, rates: dict[str, float], pythons: dict[str, str], turns: int) -> None:
    """Every other trainer takes turns with ours, so that a drift of the machine's speed cancels."""
    ours = Trainer(shape, ["isotron", "optimizer.name=adamw"])
    dtypes = [[]] * (rates["fp32"] > HOPELESS * rates["bf16"]) + [["bf16"], ["autocast"]] * (
        rates["bf16"] > HOPELESS * rates["fp32"]
    )
    peers = [
        [library, *dtype, *compiled]
        for library in (["transformers"] if SHAPES[shape].num_experts else pythons)
        for dtype in dtypes
        for compiled in ([], ["compiled"], *[["loop"]] * bool(SHAPES[shape].num_experts))
    ]
    print(
        f"\n## {shape}\n\n| Trainer | Tokens/s | isotron's ratio (lowest to highest) | Peak GiB | First "
        "step, s |\n|---|---|---|---|---|"
    )
    our_rates, product_rates = [], []

    def against(name: list[str]) -> None:
        other = Trainer(shape, name, pythons.get(name[0], sys.executable))
        pairs = [(ours.turn(), other.turn()) for _ in range(turns)]
        other.close()
        product_rates.append(product_rate(DTYPES[hardware.fastest_precision(DEVICE)]))
        ratios = sorted(mine / theirs for mine, theirs in pairs)
        our_rates.extend(mine for mine, _ in pairs)
        spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(
            f"| {other.name} | {median(theirs for _, theirs in pairs):,.0f} | {spread} | "
            f"{other.memory_gib:.1f} | {other.first_step:.0f} |",
            flush=True,
        )

    for peer in peers:
        against(peer)
        against([*peer, "heap"])
    against(["isotron", "optimizer.name=adamw", "system.compile=false"])
    against(["isotron", "optimizer.name=muon"])
    ours.close()
    print(f"| **isotron** | {median(our_rates):,.0f} | | {ours.memory_gib:.1f} | {ours.first_step:.0f} |")
    config = without_data(load_config(None, [*SHAPES[shape].overrides(), "train.steps=1"]))
    flops = flops_per_token(Decoder(Architecture.of(config.model)), SHAPES[shape].length)
    print(
        f"| the limit, at {max(product_rates) / 1e9:,.0f} GFLOP/s | {max(product_rates) / flops:,.0f} | | | |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["small", "wide-vocab"], help=", ".join(SHAPES))
    parser.add_argument("--litgpt", metavar="PYTHON", help="a Python that has litgpt and isotron installed")
    parser.add_argument("--turns", type=int, default=7)
    arguments = parser.parse_args()
    rates = {"fp32": product_rate(torch.float32), "bf16": product_rate(torch.bfloat16)}
    print(f"{hardware.describe(DEVICE)}, torch {torch.__version__}")
    print(", ".join(f"{name} products at {rate / 1e9:,.0f} GFLOP/s" for name, rate in rates.items()))
    pythons = {"transformers": sys.executable} | ({"litgpt": arguments.litgpt} if arguments.litgpt else {})
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory() as os.environ[
            "TORCHINDUCTOR_CACHE_DIR"
        ]:  # So that compiling starts cold.
            compare(shape, rates, pythons, arguments.turns)


if __name__ == "__main__":
    main()
