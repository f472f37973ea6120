"""Times one trainer on one shape in a process of its own, and then profiles it.

python -m benchmarks.gpu.measure RESULT.json SHAPE [--tiny] isotron [KEY=VALUE...]
python -m benchmarks.gpu.measure RESULT.json SHAPE [--tiny] transformers [OPTION...]
"""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.shapes import SHAPES, Shape, flops_per_token

REFUSED, OUT_OF_MEMORY = 2, 3
"""The exit codes for settings that isotron refuses, and for a micro-batch that does not fit."""
_WARM_UP_STEPS, _WINDOWS, _STEPS_A_WINDOW, _PROFILED_STEPS = 5, 3, 10, 3


@dataclass
class Measurement:
    tokens_per_second: float
    """The median of several windows of steps."""
    spread: float
    """The fastest window's rate less the slowest one's, as a share of the median."""
    flops_per_token: int
    flops_per_token_unmasked: int
    """This counts causal attention twice, as many published figures do."""
    peak_flops: float | None
    """The device's dense bf16 rate, if it is known."""
    memory_gib: float
    first_step_seconds: float
    """This includes compiling the model."""
    loss: float
    notes: list[str]
    kernels: list[tuple[str, float, float]] = field(default_factory=list)
    """Each kernel's name, and its milliseconds and launches in one step, the slowest first."""

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))


def measure(result: Path, shape: Shape, library: str, options: list[str]) -> None:
    """The result is written before the profile too, so that a profiler's failure loses no figure."""
    from benchmarks.trainers import DEVICE, isotron_step, peer_step, timed
    from isotron import hardware

    notes = BufferingHandler(capacity=1000)
    notes.setLevel(logging.WARNING)
    logging.getLogger("isotron").handlers += [notes, logging.StreamHandler()]
    if library == "isotron":
        step = isotron_step(shape, ["eval.every=0", *options])  # Or validation would be compiled too.
    else:
        step = peer_step(shape, library, options)
    first_step = timed(step)
    timed(step, _WARM_UP_STEPS)
    rates = [shape.batch * shape.length / timed(step, _STEPS_A_WINDOW) for _ in range(_WINDOWS)]
    last: Any = step()
    measurement = Measurement(
        tokens_per_second=median(rates),
        spread=(max(rates) - min(rates)) / median(rates),
        flops_per_token=flops_per_token(shape),
        flops_per_token_unmasked=flops_per_token(shape, attention_twice=True),
        peak_flops=hardware.peak_flops(DEVICE, "bf16"),
        memory_gib=hardware.peak_memory_gib(DEVICE) or 0.0,
        first_step_seconds=first_step,
        loss=float(last.means["loss"] if library == "isotron" else last),
        notes=[record.getMessage() for record in notes.buffer],
    )
    measurement.write(result)
    measurement.kernels = profile(lambda: timed(step, _PROFILED_STEPS), DEVICE.type)
    measurement.write(result)
    sys.stdout.flush()
    os._exit(0)  # Or the open generator of steps would be closed after torch is gone.


def profile(steps: Callable[[], object], device_type: str) -> list[tuple[str, float, float]]:
    """Return a step's kernels, the slowest first. On a CPU, they are torch's operators."""
    import torch

    kind = device_type.upper()
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profiler:
        steps()
    kernels = []
    for event in profiler.key_averages():
        if event.device_type.name == kind and not event.is_user_annotation:
            microseconds = event.self_cpu_time_total if kind == "CPU" else event.self_device_time_total
            kernels.append((event.key, microseconds / 1e3 / _PROFILED_STEPS, event.count / _PROFILED_STEPS))
    return sorted(kernels, key=lambda kernel: -kernel[1])


def main() -> None:
    from isotron import InputError
    from isotron.process import tune_process

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("library", choices=("isotron", "transformers"))
    parser.add_argument("options", nargs="*")
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_intermixed_args()
    if arguments.library == "isotron":
        tune_process()  # As in `isotron train`, this comes before torch is imported.
    shape = SHAPES[arguments.shape].shrunk() if arguments.tiny else SHAPES[arguments.shape]
    try:
        measure(arguments.result, shape, arguments.library, arguments.options)
    except InputError as error:
        print(error)
        sys.exit(REFUSED)
    except RuntimeError as error:
        if "out of memory" not in str(error):  # The compiler wraps torch's own exception.
            raise
        print(error)
        sys.exit(OUT_OF_MEMORY)


if __name__ == "__main__":
    main()
