"""How long a save holds training up, in the background and not. docs/performance.md gives the method.

python -m benchmarks.saving [SHAPE] [--saves 5]
"""

import argparse
import tempfile
import time
from statistics import median
from unittest import mock

from isotron.process import tune_process

tune_process()

import isotron  # noqa: E402
from benchmarks.shapes import SHAPES  # noqa: E402
from isotron.training.trainer import Trainer  # noqa: E402


def blocked_seconds(shape: str, saves: int, background: bool) -> tuple[list[float], float, float]:
    """Each save's but the last, which always waits; the time between saves; and a checkpoint's GiB."""
    spans, save = [], Trainer.save

    def timed(*arguments, **options) -> None:
        started = time.perf_counter()
        save(*arguments, **options)
        spans.append((started, time.perf_counter()))

    with tempfile.TemporaryDirectory(dir=".") as folder, mock.patch.object(Trainer, "save", timed):
        given = [
            *SHAPES[shape].overrides(),
            "data.train=random",
            "data.val=false",
            f"run.dir={folder}",
            "log.level=error",
        ]
        given += [
            f"train.steps={saves + 1}",
            "checkpoint.every=1",
            f"checkpoint.background={background}",
            "optimizer.name=adamw",
        ]
        result = isotron.train(isotron.load_config(None, given))
        newest = max((result.run_dir / "checkpoints").glob("step_*"))
        size = sum(path.stat().st_size for path in newest.rglob("*")) / 2**30
    return [end - start for start, end in spans[:-1]], (spans[-1][0] - spans[0][0]) / saves, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="wide-vocab")
    parser.add_argument("--saves", type=int, default=5)
    arguments = parser.parse_args()
    print(
        "| Save | Blocks, s | Of the first | Lowest to highest | A step with its save, s | GiB "
        "|\n|---|---|---|---|---|---|"
    )
    for background in (False, True):
        seconds, period, size = blocked_seconds(arguments.shape, arguments.saves, background)
        name = "background" if background else "synchronous"
        print(
            f"| {name} | {median(seconds):.2f} | {seconds[0]:.2f} | "
            f"{min(seconds):.2f} to {max(seconds):.2f} | {period:.1f} | {size:.2f} |"
        )


if __name__ == "__main__":
    main()
