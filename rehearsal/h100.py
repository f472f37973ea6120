"""The answers that `torch.cuda` and `torch.accelerator` give on a machine with H100s.

Nothing here holds a tensor: that takes fake tensors or the simulated device. Call `guard.load` first.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Properties:
    """The fields of `torch.cuda.get_device_properties` for an H100 SXM."""

    name: str = "NVIDIA H100 80GB HBM3"
    gcnArchName: str = "NVIDIA H100 80GB HBM3"
    major: int = 9
    minor: int = 0
    total_memory: int = 81_079 * 2**20
    L2_cache_size: int = 50 * 2**20
    multi_processor_count: int = 132
    warp_size: int = 32
    regs_per_multiprocessor: int = 65_536
    max_threads_per_block: int = 1_024
    max_threads_per_multi_processor: int = 2_048
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_block_optin: int = 227 * 2**10
    shared_memory_per_multiprocessor: int = 228 * 2**10
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


H100 = Properties()


class Stream(torch.Stream):
    """A stream of the guard, with the constructor of `torch.cuda.Stream`."""

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", _index(device)), priority=priority)


class Event(torch.Event):
    """An event of the guard, with the constructor of `torch.cuda.Event`."""

    def __new__(cls, enable_timing: bool = False, blocking: bool = False, **_: bool) -> "Event":
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)


def pose(devices: int = 1, properties: Properties = H100) -> None:
    """Make torch report so many GPUs for the rest of this process. Their memory statistics stay zero."""
    _pose_as_cuda(devices, properties)
    _pose_as_allocator(properties.total_memory)
    _pose_as_generator()
    _without_real_launches()
    # Autograd would run the backward pass on a thread for the device, outside this thread's dispatch modes.
    torch.autograd.set_multithreading_enabled(False)


def _without_real_launches() -> None:
    """CUDA graphs and our own Triton kernels go past torch's dispatcher, so no stand-in can run them."""
    from isotron import hardware

    find = hardware._find_capabilities
    hardware._find_capabilities = lambda device: replace(
        find(device), cuda_graphs=False, hopper_kernels=False
    )


def _pose_as_cuda(devices: int, properties: Properties) -> None:
    """The guard keeps the current device and stream, and `torch.accelerator` reads them from it."""
    core = torch._C

    def set_device(device: Any) -> None:
        if (index := _index(device)) >= devices:
            raise RuntimeError("CUDA error: invalid device ordinal")
        if index >= 0:
            set_index(index)

    def exchange_device(index: int) -> int:
        previous = core._accelerator_getDeviceIndex() if index >= 0 else -1
        set_device(index)
        return previous

    set_index, core._accelerator_setDeviceIndex = core._accelerator_setDeviceIndex, set_device
    core._get_accelerator = lambda check=False: torch.device("cuda")
    torch.version.cuda = "13.0"
    torch.cuda._initialized = True
    _replace(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: devices,
        can_device_access_peer=lambda device, peer_device: True,
        get_device_properties=lambda device=None: properties,
        current_device=lambda: core._accelerator_getDeviceIndex(),
        set_device=set_device,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),  # Dynamo needs two distinct functions.
        synchronize=lambda device=None: core._accelerator_synchronizeDevice(_index(device)),
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: core._accelerator_getStream(_index(device)),
        default_stream=lambda device=None: Stream(stream_id=0, device_index=_index(device), device_type=1),
        set_stream=lambda stream: core._accelerator_setStream(stream),
        is_current_stream_capturing=lambda: False,
    )
    assert "torch._dynamo" not in sys.modules, "Dynamo has copied the answers of a CPU. Call pose() earlier."


def _pose_as_allocator(total: int) -> None:
    def statistics(device: Any = None) -> dict[str, int]:
        return defaultdict(int)

    def nothing(*_: Any) -> None:
        pass

    _replace(torch.cuda.memory, memory_stats=statistics)
    _replace(torch.cuda, memory_stats=statistics, mem_get_info=lambda device=None: (total, total))
    _replace(
        torch._C,
        _cuda_emptyCache=nothing,
        _cuda_resetPeakMemoryStats=nothing,
        _accelerator_setAllocatorSettings=nothing,
        _accelerator_emptyHostCache=nothing,
        _accelerator_isAllocatorInitialized=lambda: False,
        _accelerator_getMemoryInfo=lambda index: (total, total),
    )


def _pose_as_generator() -> None:
    """The device has no random state of its own: whatever is drawn for it comes from the host's generator."""
    _replace(
        torch.cuda,
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device="cuda": torch.get_rng_state(),
        set_rng_state=lambda new_state, device="cuda": torch.set_rng_state(new_state),
    )


def _index(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch._C._accelerator_getDeviceIndex() if index is None else index


def _replace(module: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(module, name, value)
