"""Facts about the device at hand: what it is, what it computes fast, and how much memory is in use."""

import os
import platform
import shutil
import sys
from pathlib import Path
from typing import Literal

import torch

from isotron.errors import InputError

# Dense 16-bit tensor-core FLOP/s from NVIDIA's data sheets. The first name that matches counts.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "B200": 2250e12,
    "A100": 312e12,
    "L40S": 362e12,
    "V100": 125e12,
}


def pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, found in present.items() if found)
    if name not in present:
        raise InputError(
            f"The device {name} is not auto, cpu, cuda or mps. CUDA_VISIBLE_DEVICES chooses among GPUs."
        )
    if not present[name]:
        raise InputError(f"system.device: torch finds no {name} device here. Use system.device=auto.")
    return torch.device(name)


def describe(device: torch.device) -> str:
    """A name that differs between machines whose arithmetic or tuning may differ."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"Apple {platform.machine()} GPU"
    return f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores"


def fastest_precision(device: torch.device) -> Literal["fp32", "bf16", "fp16"]:
    """16-bit products are emulated, and far slower than fp32, where the hardware lacks them."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major >= 7 else "fp32"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    return "fp32"


def default_threads() -> int:
    """torch's own choice, held to the container's CPU quota, which torch does not see."""
    threads = torch.get_num_threads()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(threads, int(quota) // int(period)))
    except (OSError, ValueError):
        return threads


def missing_compiler(device: torch.device) -> str | None:
    """Why torch.compile cannot work here, if it cannot."""
    if device.type == "mps":
        return "torch.compile is not used on MPS"
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", usual) if device.type == "cpu" else os.environ.get("CC", "gcc")
    return None if shutil.which(compiler) else f"the compiler {compiler} is not installed"


def peak_flops(device: torch.device, precision: str) -> float | None:
    if device.type != "cuda" or precision == "fp32":
        return None
    name = describe(device)
    return next((peak for card, peak in _PEAK_FLOPS.items() if card in name), None)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if sys.platform == "win32":
        return 8 * 2**30  # The standard library cannot tell, so assume a small laptop.
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def peak_memory_gib(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 2**30
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
