"""The precision and the kernels that a run computes with, on the hardware at hand."""

from typing import NamedTuple

import torch

from isotron import hardware
from isotron.config import either
from isotron.config.schema import SystemConfig
from isotron.errors import InputError, notice
from isotron.kernels import build


class Arithmetic(NamedTuple):
    precision: str
    kernels: bool

    def settings(self) -> dict[str, str | bool]:
        return {"system.precision": self.precision, "system.kernels": self.kernels}


def check_precision(system: SystemConfig, device: torch.device) -> None:
    """FP8 rounds far more coarsely than any other precision, so nothing stands in for it."""
    if system.precision == "fp8" and not hardware.capabilities(device).fp8_dtypes:
        raise no_fp8(hardware.describe(device))


def no_fp8(device_name: str) -> InputError:
    return InputError(
        f"system.precision: this device ({device_name}) has no FP8 matmul. fp8 needs {hardware.FP8_NEEDS}. "
        "system.precision=auto runs here, and resumes an FP8 run too."
    )


def choose_arithmetic(system: SystemConfig, device: torch.device) -> Arithmetic:
    """What is asked for and cannot be had gives way to the nearest, so that one config runs anywhere."""
    check_precision(system, device)
    on_host = hardware.backend(device).is_host
    obstacle = None if on_host else "they are for CPUs"
    obstacle = obstacle or ("system.kernels is off" if system.kernels is False else build.obstacle())
    expected = either(system.kernels, on_host and build.suits_this_cpu())
    if obstacle and expected:
        slower = ", which is slower" if on_host else ""
        notice(f"isotron's CPU kernels are not used{slower}: {obstacle}.")
    fastest: str = hardware.fastest_precision(device)
    if fastest == "fp32" and not obstacle and build.integers_are_faster():
        fastest = "int16"
    precision = either(system.precision, fastest)
    if precision == "int16" and obstacle:
        notice("system.precision: int16 needs isotron's CPU kernels, so the matmuls are in fp32.")
        precision = "fp32"
    if on_host and precision not in ("fp32", "int16", fastest):
        notice(
            f"system.precision: this CPU has no fast {precision}, so it will be much slower than {fastest}."
        )
    return Arithmetic(precision, not obstacle)


def note_idle_kernels(given: SystemConfig, resumed: SystemConfig, device: torch.device) -> None:
    """A resume keeps what auto gave, since any change would change the bits."""
    on_host = hardware.backend(device).is_host
    if given.kernels == "auto" and resumed.kernels is False and on_host and not build.obstacle():
        fastest = choose_arithmetic(SystemConfig(), device).precision
        notice(
            "The run goes on without isotron's CPU kernels, which it lacked earlier. They work now, and "
            f"system.kernels=true system.precision={fastest} is faster."
        )
