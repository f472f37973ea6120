"""The tests that need CUDA, and then throughput beside compiled transformers, in 8 minutes with no network.

python -m benchmarks.gpu
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.shapes import SHAPES, flops_per_token
from isotron import hardware

ROOT = Path(__file__).parents[1]
SECONDS, SECONDS_FOR_TESTS = 470, 170
WARM_UP_STEPS, TIMED_STEPS = 5, 20
GOALS = {"gpu-gpt2-124m": "468,000 tokens/s", "gpu-qwen3-0.6b": "an MFU of 50%"}
TRAINERS = [("isotron", "optimizer.name=adamw"), ("transformers", "autocast", "compiled")]


def run_tests() -> bool:
    files = [path for path in (ROOT / "tests").rglob("test_*.py") if "mark.cuda" in path.read_text("utf-8")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "--numprocesses", "4", *sorted(files)]
    try:
        return subprocess.run(command, cwd=ROOT, timeout=SECONDS_FOR_TESTS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"The tests did not finish in {SECONDS_FOR_TESTS} s.")
        return False


def measure(name: str, trainer: tuple[str, ...], peak: float | None, seconds: float) -> bool:
    """Prints one row. Each trainer has the device to itself, since two may not fit."""
    shape, label = SHAPES[name], f"| {name} | {' '.join(trainer)} |"
    try:
        done = subprocess.run(
            [sys.executable, "-m", "benchmarks.trainers", name, *trainer],
            input=f"{WARM_UP_STEPS}\n{TIMED_STEPS}\n",
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            timeout=max(seconds, 0),
            check=True,
        )
    except subprocess.SubprocessError as error:
        print(
            label, "out of time |" if isinstance(error, subprocess.TimeoutExpired) else "failed |", flush=True
        )
        return False
    answer = json.loads(done.stdout.splitlines()[-1])
    rate = shape.batch * shape.length / answer["seconds"]
    shares = [f"{rate * flops_per_token(shape, twice) / peak:.1%}" if peak else "" for twice in (False, True)]
    print(label, f"{rate:,.0f} | {' | '.join(shares)} | {answer['memory_gib']:.1f} |", flush=True)
    return True


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device here, so there is nothing to check.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    deadline, device = time.monotonic() + SECONDS, torch.device("cuda")
    passed = [run_tests()]
    print(f"\n{hardware.describe(device)}, torch {torch.__version__}\n")
    print(
        "| Shape | Trainer | Tokens/s | MFU | With attention counted twice | Peak GiB |\n" + "|---" * 6 + "|"
    )
    peak = hardware.peak_flops(device, "bf16")
    for trainer in TRAINERS:  # Ours go first, in case the time runs out.
        passed += [measure(name, trainer, peak, deadline - time.monotonic()) for name in GOALS]
    print("\nTo beat on one H100:", "; ".join(f"{goal} for {name}" for name, goal in GOALS.items()))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
