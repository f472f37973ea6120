"""Data parallelism's speed, ZeRO's memory, and the memory estimate. docs/performance.md gives the method.

python -m benchmarks.scaling [speed] [zero] [estimate]
"""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.shapes import SHAPES

COMMON = [
    "data.train=random",
    "data.val=false",
    "log.every=1",
    "system.compile=false",
    "optimizer.name=adamw",
]


def isotron(*arguments: str) -> str:
    command = [sys.executable, "-m", "isotron", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def trained(*overrides: str) -> list[dict]:
    """The lines of a real run."""
    with tempfile.TemporaryDirectory() as folder:
        isotron("train", *COMMON, f"run.dir={folder}", *overrides)
        return list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))


def speed(turns: int = 3) -> None:
    """The same global batch, of twice the shape's. Two runs at once show what the machine can give."""
    shape = [*SHAPES["small"].overrides(), "train.batch_size=16", "train.steps=8", "system.threads=1"]

    def rate(overrides: str) -> float:
        return median(line["tokens_per_second"] for line in trained(*shape, *overrides.split())[2:])

    def two_apart() -> float:
        with ThreadPoolExecutor() as pool:
            return sum(pool.map(rate, ["train.batch_size=8"] * 2))

    names = ["One process", "`system.dp=2`", "Two runs that share nothing"]
    rates = [[rate("system.dp=1"), rate("system.dp=2"), two_apart()] for _ in range(turns)]
    print("| Layout | Tokens/s | Times one process (lowest to highest) |\n|---|---|---|")
    for index, name in enumerate(names):
        ratios = sorted(turn[index] / turn[0] for turn in rates)
        spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"| {name} | {median(turn[index] for turn in rates):,.0f} | {spread} |", flush=True)


def zero() -> None:
    """Many layers and few tokens, so that the state is what counts. A tiny model shows what is not state."""
    sizes = ["model.vocab_size=512", "data.sequence_length=16", "train.batch_size=4", "train.steps=3"]
    sizes += ["system.micro_batch_size=1"]
    print("| Layout | Peak GiB of a process | Above a tiny model's |\n|---|---|---|")
    for layout in ["system.dp=1", *(f"system.dp=2 system.zero={level}" for level in range(4))]:
        large, tiny = (
            trained(*sizes, f"model.hidden_size={width}", "model.num_hidden_layers=40", *layout.split())[-1][
                "memory_gib"
            ]
            for width in (512, 16)
        )
        print(f"| `{layout}` | {large:.2f} | {large - tiny:.2f} |", flush=True)


def estimate() -> None:
    print("| Shape | Estimate, GiB | Measured peak, GiB | Ratio |\n|---|---|---|---|")
    for name in ("small", "wide-vocab", "qwen3-0.6b"):
        overrides = [*SHAPES[name].overrides(), "train.steps=3"]
        expected = json.loads(isotron("plan", *COMMON, *overrides, "--json"))["memory_gib"]
        found = trained(*overrides)[-1]["memory_gib"]
        print(f"| `{name}` | {expected:.2f} | {found:.2f} | {expected / found:.2f} |", flush=True)


if __name__ == "__main__":
    parts = {"speed": speed, "zero": zero, "estimate": estimate}
    for part in sys.argv[1:] or parts:
        parts[part]()
