"""What Muon adds to a step, in a long and in a short run. docs/performance.md gives the method.

python -m benchmarks.muon [WIDTH...]
"""

import sys
import tempfile
import time
from itertools import product
from statistics import median
from unittest.mock import patch

from benchmarks.trainers import isotron_steps, timed
from isotron.config import load_config
from isotron.config.derive import without_data
from isotron.optim import Optimizer

LENGTHS, STEPS = (20_000_000, 300_000), 7


def seconds(overrides: list[str]) -> tuple[float, float]:
    """Of a whole step, and of its optimizer."""
    spans, update = [], Optimizer.step

    def watched(*arguments):
        started = time.perf_counter()
        norm = update(*arguments)
        spans.append(time.perf_counter() - started)
        return norm

    with tempfile.TemporaryDirectory() as folder, patch.object(Optimizer, "step", watched):
        steps = isotron_steps([*overrides, "data.train=random", "system.device=cpu", f"run.dir={folder}"])
        wholes = [timed(steps.__next__) for _ in range(1 + STEPS)]
        steps.close()
    return median(wholes[1:]), median(spans[1:])


def main(widths: list[str]) -> None:
    print("| Width | Tokens a step | Step with AdamW, s | Muon adds |\n|---|---|---|---|")
    for width, length in product(widths, LENGTHS):
        given = [f"model.hidden_size={width}", "model.num_hidden_layers=4", "model.vocab_size=8192"]
        given += [f"train.tokens={length}"]
        config = without_data(load_config(None, given))
        given += [f"train.batch_size={config.train.batch_size}"]
        (_, muon), (whole, adamw) = (
            seconds([*given, f"optimizer.name={name}"]) for name in ("muon", "adamw")
        )
        tokens = config.train.batch_size * config.data.sequence_length
        print(f"| {width} | {tokens:,} | {whole:.2f} | {(muon - adamw) / whole:.1%} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["96", "256", "512"])
