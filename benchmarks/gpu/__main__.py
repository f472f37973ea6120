"""Tests and times isotron on a GPU, in stages that each end within 8 minutes. It needs no network.

It exits 1 if anything failed, and 2 if it could not start. A speed target that is missed is not a failure.
"""

import argparse
import os
import signal
import sys
import tempfile
import zipfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from benchmarks.gpu import correctness, speed
from benchmarks.gpu.stage import ROOT, Options, Stage

WHEELS = ROOT / ".gpu-wheels"
STAGES: dict[str, Callable[[Stage], None]] = {
    "demo": correctness.demo,
    "tests": correctness.one_gpu_tests,
    "gpt2": speed.gpt2,
    "qwen3": speed.qwen3,
    "fp8-moe": speed.fp8_and_experts,
    "opt-in": speed.opt_in,
    "multi-gpu": correctness.multi_gpu_tests,
}


def refuse(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def use_this_checkout(scratch: Path) -> None:
    """Make this process and its children import the checkout, and the wheels if pydantic is missing."""
    paths = [str(ROOT), str(ROOT / "src")]
    if not find_spec("pydantic"):
        tag = f"cp{sys.version_info.major}{sys.version_info.minor}"
        if not any(WHEELS.glob(f"pydantic_core-*-{tag}-*.whl")):
            refuse(
                f"{sys.executable} lacks pydantic, and {WHEELS} has no wheels for this Python. With a "
                f"network, run `make gpu-wheels GPU_PYTHON_VERSION=3.{sys.version_info.minor}`, "
                "and bring that folder along."
            )
        for wheel in WHEELS.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch / "site")
        paths.append(str(scratch / "site"))
    paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def describe_machine(device: str) -> str:
    """Return the device and the versions in one line, or exit 2 if the device is absent."""
    if not find_spec("torch"):
        refuse(f"{sys.executable} has no torch. Name a Python that has it: make gpu-check GPU_PYTHON=PATH")
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        refuse(
            f"torch {torch.__version__} finds no CUDA device here. "
            "To rehearse on the CPU: make gpu-check ARGS='--device cpu --tiny'"
        )
    name = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if device == "cuda" else "The CPU"
    return f"{name}, {os.cpu_count()} cores, torch {torch.__version__}, Python {sys.version.split()[0]}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}; by default all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal")
    parser.add_argument("--tiny", action="store_true", help="shrink the models and the demo")
    parser.add_argument("--time-scale", type=float, default=1.0, help="multiplies every time limit")
    default = os.environ.get("OUT") or ROOT / "runs" / "gpu-check"
    parser.add_argument("--out", type=Path, default=default, help="by default $OUT, or else runs/gpu-check")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.stages if name not in STAGES]:
        refuse(f"{unknown[0]} is not a stage. The stages are {', '.join(STAGES)}.")
    options = Options(arguments.out.resolve(), arguments.device, arguments.tiny, arguments.time_scale)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Exiting in order ends the children too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="isotron-gpu-check-") as scratch:
        use_this_checkout(Path(scratch))
        machine, endings, failed = describe_machine(options.device), [], False
        for name in arguments.stages or STAGES:
            stage = Stage(name, options, Path(scratch))
            endings.append(stage.perform(STAGES[name], machine))
            failed |= bool(stage.failures)
    print("", *endings, f"The report and the logs are in {options.out}.", sep="\n")
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
