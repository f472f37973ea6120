"""What `isotron sweep` saves over a shell loop, and how well its scaling law predicts.

python -m benchmarks.sweeps loop|law [--out DIR]

docs/sweeps.md gives the method.
"""

import argparse
import filecmp
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import isotron
from benchmarks.learning import swept

COMMAND = [sys.executable, "-m", "isotron"]
TINY = ["data.train=python-stdlib", "tokenizer.name=bytes", "data.sequence_length=64", "sample.every=0"]
TINY += ["model.num_hidden_layers=2", "model.head_dim=16"]
BUDGETS, WIDTHS, REACH = [2.5e10, 5e10, 1e11, 2e11], [16, 24, 32, 48, 64, 96], 4


def seconds_of(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([*COMMAND, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def loop(folder: Path) -> None:
    """Both sides find the data tokenized. The loop's runs get all cores, as they do by default."""
    given = [*TINY, "model.hidden_size=64", "train.steps=200", "train.batch_size=16", "eval.sequences=256"]
    grid = {"optimizer.lr_scale": [0.5, 1, 2, 4], "run.seed": [1, 2]}
    points = [
        [f"{key}={value}" for key, value in zip(grid, one, strict=True)] for one in product(*grid.values())
    ]
    seconds_of("prepare", *given)
    looped = sum(
        seconds_of("train", *given, *one, f"run.dir={folder}/{index}") for index, one in enumerate(points)
    )
    together = seconds_of(
        "sweep", *given, *(f"--grid={key}={values}" for key, values in grid.items()), f"--out={folder}/s"
    )
    print(f"{len(points)} runs: {looped:.1f} s in a loop, {together:.1f} s swept ({together / looped:.0%}).")
    point = folder / "s/lr_scale=0.5,seed=1"
    threads = isotron.load_config(point / "config.yaml").system.threads
    seconds_of("train", *given, *points[0], f"system.threads={threads}", f"run.dir={folder}/alone")
    files = (max(run.glob("checkpoints/*/model/*")) for run in (point, folder / "alone"))
    print(f"A point has the bits of the same run alone: {filecmp.cmp(*files, shallow=False)}")


def law(folder: Path) -> None:
    """Fit the law, and train the widths around its advice at a larger budget, with two seeds."""
    given, budget = [*TINY, "eval.sequences=1024", "train.batch_size=16"], REACH * max(BUDGETS)
    grid = {"train.flops": BUDGETS, "model.hidden_size": WIDTHS}
    fitted = swept(given, grid, folder / "fitted").law
    assert fitted
    larger = {"model.hidden_size": [48, 64, 96], "run.seed": [42, 43]}
    rows = swept([*given, f"train.flops={budget}"], larger, folder / "larger").rows
    print("\n| Parameters | Tokens | Predicted | Measured | Error |\n|---|---|---|---|---|")
    for row in rows:
        size, tokens, loss = row["parameters"], row["tokens"], row["val_loss"]
        expected = fitted.predict(size, tokens)
        print(f"| {size:,} | {tokens:,} | {expected:.3f} | {loss:.3f} | {expected.value / loss - 1:+.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("loop", "law"))
    parser.add_argument("--out", type=Path, help="keeps the runs, so that `law` can be continued")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"loop": loop, "law": law}[arguments.case](arguments.out or Path(folder))


if __name__ == "__main__":
    main()
