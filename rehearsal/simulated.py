"""Runs isotron on a simulated accelerator, whose values are real and are computed on the CPU.

    python -m rehearsal.simulated cuda train data.train=notes.txt train.steps=20

The device poses as an H100 (`cuda`), or as a PrivateUse1 back end that has only plain torch and static
shapes (`neuron` or `tpu`). It shows mixed devices and waits for the device, but not streams or compiled code.
"""

import gc
import os
import sys
from pathlib import Path

from rehearsal import guard

POSES = ("cuda", "neuron", "tpu")
VARIABLE = "REHEARSAL_DEVICE"
"""Names the pose for `site/sitecustomize.py`, which gives the device to each new Python process."""


def install(pose: str) -> None:
    """Give this process, and those that it starts, the device. It must be called before torch is imported."""
    if pose not in POSES:
        raise ValueError(f"The simulated device poses as {', '.join(POSES)}, and not as {pose}.")
    if reason := guard.obstacle():
        raise RuntimeError(f"No device can be simulated: {reason}.")
    if pose == "cuda":
        guard.load()
    gc.disable()  # Searching torch's objects for garbage would take a second in each process.
    from rehearsal.simulated_backend import register

    register(pose)
    gc.freeze()
    gc.enable()
    site, paths = str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, [site, *paths])))
    os.environ[VARIABLE] = pose


def main(arguments: list[str]) -> None:
    if not arguments or arguments[0] not in POSES:
        print(
            f"usage: python -m rehearsal.simulated {'|'.join(POSES)} COMMAND [ARGUMENT]...", file=sys.stderr
        )
        sys.exit(2)
    if reason := guard.obstacle():
        sys.exit(f"error: no device can be simulated: {reason}.")
    install(arguments[0])
    from isotron.cli import main as run_command

    run_command(arguments[1:])


if __name__ == "__main__":
    main(sys.argv[1:])
