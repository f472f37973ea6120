"""Facts about the device at hand: what it is, what it computes fast, and how much memory is in use."""

import os
import platform
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from isotron.errors import InputError


class Card(NamedTuple):
    flops: float
    """Dense, in 16 bits."""
    memory_gib: float
    link: float
    """Bytes a second that it can send to a card of the same node."""


# From NVIDIA's data sheets. The first name that matches counts.
CARDS = {
    "H100 PCIe": Card(756e12, 79, 64e9),
    "H100 NVL": Card(835e12, 93, 64e9),
    "H100": Card(989e12, 79, 450e9),
    "H200 NVL": Card(835e12, 139, 64e9),
    "H200": Card(989e12, 139, 450e9),
    "B200": Card(2250e12, 178, 900e9),
    "A100 40GB": Card(312e12, 39, 300e9),
    "A100": Card(312e12, 79, 300e9),
    "L40S": Card(362e12, 44, 32e9),
    "V100": Card(125e12, 31, 150e9),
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
        if major >= 7:
            return "bf16" if major >= 8 else "fp16"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    return "fp32"


def default_threads() -> int:
    return _within_quota(torch.get_num_threads())


def own_cores(processes: int) -> int:
    """One's share, among so many on this machine. torch's own count is of no use: torchrun sets it to 1."""
    try:
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    except (OSError, AttributeError):
        cores = os.cpu_count() or 1
    bound = "SLURM_CPUS_PER_TASK" in os.environ and "RANK" not in os.environ  # srun gave each its own.
    return max(1, _within_quota(cores) // (1 if bound else processes))


def _within_quota(threads: int) -> int:
    """A container's CPU quota, which torch does not see."""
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
    return next((card.flops for known, card in CARDS.items() if known in name), None)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if sys.platform == "win32":
        return 8 * 2**30  # The standard library cannot tell, so assume a small laptop.
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def free_host_memory() -> float:
    """Bytes that are left when this process is at its peak so far, within a container's or a job's limit."""
    host = torch.device("cpu")
    free = total_memory(host) - (peak_memory_gib(host) or 0) * 2**30
    with suppress(OSError, ValueError, StopIteration):
        lines = Path("/proc/meminfo").read_text().splitlines()
        free = min(
            free, 1024 * int(next(line for line in lines if line.startswith("MemAvailable")).split()[1])
        )
    with suppress(OSError, ValueError):
        group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().strip().rpartition("0::")[2])
        for limit in (place / "memory.max" for place in (group, *group.parents)):
            if limit.exists() and (text := limit.read_text().strip()).isdecimal():
                free = min(free, int(text) - int(limit.with_name("memory.stat").read_text().split()[1]))
    return free


def peak_memories_gib(device: torch.device) -> tuple[float, float]:
    """In tensors, and reserved. Only CUDA tells them apart."""
    reserved = peak_memory_gib(device) or 0.0
    return torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else reserved, reserved


def peak_memory_gib(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / 2**30
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
