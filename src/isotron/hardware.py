"""All that depends on the hardware: choosing a device, its capabilities, its memory and the CPU threads.

No other module tests a device's name. They may ask whether a tensor is in host memory (`is_cpu`), where
reading a value costs nothing.
"""

import gc
import os
import platform
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from isotron.errors import InputError, notice

Precision = Literal["fp32", "bf16", "fp16"]
HOST = torch.device("cpu")
_GIB = 2**30
_ASSUMED_GIB = 16


@dataclass(frozen=True)
class Backend:
    """The properties of a device type, such as cuda, that are known without having such a device."""

    install: str = ""
    """What to install so that torch finds such a device, as advice for an error message."""
    is_host: bool = False
    is_discrete: bool = True
    """Whether it has memory of its own, and each process of a run takes one such device."""
    compiler: str | None = "inductor"
    """The back end of torch.compile."""
    collectives: str | None = None
    """The process group's back end, for a device type that torch has no default for."""
    visible_devices: tuple[str, ...] = ()
    """The environment variables that list the devices of a process. The first that is set counts."""
    has_triton: bool = False
    """Whether Inductor writes Triton kernels for it, which FlexAttention needs."""
    pins_memory: bool = False
    static_shapes: bool = False
    """Whether each new shape of an operation costs a compilation."""
    row_multiple: int = 64
    """A matmul is several times slower if one of its dimensions is not a multiple of this."""
    runtime_bytes: float = 1.5 * _GIB
    """The fixed memory overhead: the device's context and collective buffers, or else Python and torch."""
    micro_batch_tokens: int = 65_536
    """The most tokens worth putting in a micro-batch: more overflow a CPU's cache, and a GPU is saturated."""
    scoring_tokens: int = 32_768
    """The most tokens in the KV cache for one batch of an evaluation task."""


BACKENDS = {
    "cpu": Backend(
        is_host=True,
        is_discrete=False,
        row_multiple=1,
        runtime_bytes=0.33 * _GIB,
        micro_batch_tokens=2048,
        scoring_tokens=4096,
    ),
    "cuda": Backend(
        "Install the GPU's driver, and a build of torch for CUDA (NVIDIA) or ROCm (AMD).",
        visible_devices=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        has_triton=True,
        pins_memory=True,
    ),
    "mps": Backend(
        "Install torch for macOS on a Mac with Apple silicon.",
        is_discrete=False,
        compiler=None,
        row_multiple=1,
        runtime_bytes=0.33 * _GIB,
        micro_batch_tokens=16_384,
        scoring_tokens=8192,
    ),
    "xpu": Backend(
        "Install Intel's GPU driver, and the XPU build of torch.",
        visible_devices=("ZE_AFFINITY_MASK",),
        has_triton=True,
        pins_memory=True,
    ),
    "neuron": Backend(
        "Install TorchNeuron (torch-neuronx, the native back end) on a Trainium instance.",
        compiler="neuron",
        collectives="neuron",
        static_shapes=True,
    ),
    "tpu": Backend(
        "Install TorchTPU (torch_tpu) on a TPU machine.",
        compiler="tpu",
        collectives="tpu_dist",
        static_shapes=True,
    ),
}
_UNKNOWN = Backend()


class Card(NamedTuple):
    """The specification of a GPU model, which `isotron plan` and the MFU are computed from."""

    flops: float
    """The peak FLOPs per second of dense 16-bit matmuls."""
    memory_gib: float
    link: float
    """The bandwidth to another GPU of the same node, in bytes per second."""
    has_fp8: bool = True
    precision: Precision = "bf16"
    device_type: str = "cuda"


# From the makers' data sheets. The first name that matches counts.
CARDS = {
    "H100 PCIe": Card(756e12, 79, 64e9),
    "H100 NVL": Card(835e12, 93, 64e9),
    "H100": Card(989e12, 79, 450e9),
    "H200 NVL": Card(835e12, 139, 64e9),
    "H200": Card(989e12, 139, 450e9),
    "B200": Card(2250e12, 178, 900e9),
    "A100 40GB": Card(312e12, 39, 300e9, has_fp8=False),
    "A100": Card(312e12, 79, 300e9, has_fp8=False),
    "L40S": Card(362e12, 44, 32e9),
    "V100": Card(125e12, 31, 150e9, has_fp8=False, precision="fp16"),
    "MI300X": Card(1307e12, 191, 448e9),
}
FP8_NEEDS = "an NVIDIA GPU of compute capability 8.9 or more (L40S, H100), or an AMD MI300 or later"


@dataclass(frozen=True)
class Capabilities:
    """The optional kernels that a device has. Each one but FP8 has a fallback in plain torch."""

    fused_adamw: bool
    """Whether it has a fused AdamW kernel that also unscales the gradients and skips a non-finite step."""
    fp32_matmul_output: bool = False
    """Whether a matmul of 16-bit operands can accumulate into an fp32 result."""
    grouped_matmul: bool = False
    """Whether `grouped_mm` in bf16 runs as one kernel, with no host synchronisation."""
    zeroes_empty_groups: bool = False
    """Whether `grouped_mm` is known to give a zero gradient to a group that has no rows."""
    fp8_dtypes: tuple[torch.dtype, torch.dtype] | None = None
    """The device's e4m3 and e5m2 formats, if it has FP8 matmuls."""
    cuda_graphs: bool = False
    """Whether a whole step can be recorded as a CUDA graph."""
    hopper_kernels: bool = False
    """Whether isotron's Triton kernels run here. They are tuned for an H100 or H200."""


# This is a plain dictionary so that torch.compile can read it. A process uses one device of each type.
_capabilities = {"cpu": Capabilities(fused_adamw=True), "meta": Capabilities(fused_adamw=True)}


def backend(device: torch.device | str) -> Backend:
    return BACKENDS.get(device if isinstance(device, str) else device.type, _UNKNOWN)


def pick_device(name: str) -> torch.device:
    """Return the device that `system.device` names, or refuse it and say what to install."""
    if name != "auto" and name not in BACKENDS:
        raise InputError(
            f"The device {name} is not one of auto, {', '.join(BACKENDS)}. "
            "An AMD GPU is cuda too, and CUDA_VISIBLE_DEVICES chooses among GPUs."
        )
    if name == "cpu":
        return HOST
    built = torch.accelerator.current_accelerator()
    found = built.type if built is not None and torch.accelerator.is_available() else "cpu"
    if name == "auto" and found not in BACKENDS:
        notice(f"isotron does not know torch's {found} device, so it computes on the CPU.")
        return HOST
    if name not in ("auto", found):
        advice = BACKENDS[name].install
        if built is not None and built.type == name:
            advice = "This torch is built for it, so install its driver, or make the device visible."
        raise InputError(
            f"system.device: torch finds no {name} device here. {advice} "
            f"system.device=auto would use the {found} device."
        )
    return torch.device(found)


def device_count(device: torch.device) -> int:
    """Return how many discrete devices of this kind the process sees."""
    return torch.accelerator.device_count() if backend(device).is_discrete else 0


def bind(device: torch.device, index: int) -> torch.device:
    """Make one of this machine's devices the process's own, and return it."""
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def synchronize(device: torch.device) -> None:
    if not backend(device).is_host:
        torch.accelerator.synchronize()


def collectives(device: torch.device) -> str:
    """Return the name of the process group's back end for this device."""
    known = torch.distributed.Backend.default_device_backend_map
    return known.get(device.type) or backend(device).collectives or "gloo"


def connects_eagerly(device: torch.device) -> bool:
    """Say whether to bind a process group to the device, so that its subgroups are split off cheaply."""
    return collectives(device) == "nccl"


def describe(device: torch.device) -> str:
    """Return a hardware name that differs between machines whose numerics or tuning may differ."""
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores"
    if device.type == "mps":
        return f"Apple {platform.machine()} GPU"
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return name(device) if name else f"{device.type} device"


def fastest_precision(device: torch.device) -> Precision:
    """Return the device's fastest precision. Emulated 16-bit matmuls are far slower than fp32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    if device.type == "cpu":
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    return "fp32" if device.type == "mps" else "bf16"


def capabilities(device: torch.device) -> Capabilities:
    """Return the device's optional kernels.

    The first call for a device may run trial operations on it, so it must come before any compiled code.
    """
    if device.type not in _capabilities:
        _capabilities[device.type] = _find_capabilities(device)
    return _capabilities[device.type]


def _find_capabilities(device: torch.device) -> Capabilities:
    if device.type != "cuda":
        return Capabilities(_works(_try_fused_adamw, device), _works(_try_fp32_output, device))
    generation = torch.cuda.get_device_capability(device)
    standard_fp8 = torch.float8_e4m3fn, torch.float8_e5m2
    if torch.version.hip:  # gfx942 is the MI300, which has FP8 formats of its own, and gfx950 the MI350.
        formats = {(9, 4): (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), (9, 5): standard_fp8}
        return Capabilities(True, _works(_try_fp32_output, device), fp8_dtypes=formats.get(generation))
    return Capabilities(
        fused_adamw=True,
        fp32_matmul_output=generation >= (8, 0),
        grouped_matmul=generation[0] in (9, 10),
        zeroes_empty_groups=generation[0] == 9,  # pytorch#172439 reports stale values on a B200.
        fp8_dtypes=standard_fp8 if generation >= (8, 9) else None,
        cuda_graphs=True,
        hopper_kernels=generation[0] == 9 and not missing_compiler(device),
    )


def _works(trial: Callable[[torch.device], bool], device: torch.device) -> bool:
    try:
        return trial(device)
    except RuntimeError:  # This includes NotImplementedError.
        return False


def _try_fused_adamw(device: torch.device) -> bool:
    """Test that fused AdamW skips a step when told to. Some kernels ignore `grad_scale` and `found_inf`."""
    weight, grad, mean, square = (torch.ones(4, device=device) for _ in range(4))
    one = torch.ones((), device=device)
    settings: dict[str, Any] = {"lr": 1.0, "beta1": 0.5, "beta2": 0.5, "weight_decay": 1.0, "eps": 1e-8}
    tensors = [weight], [grad], [mean], [square], list[torch.Tensor](), [one.clone()]
    torch._fused_adamw_(*tensors, **settings, amsgrad=False, maximize=False, grad_scale=one, found_inf=one)
    return bool((weight == 1).all())


def _try_fp32_output(device: torch.device) -> bool:
    total, operand = torch.ones(16, 16, device=device), torch.ones(16, 16, device=device).bfloat16()
    torch.addmm(total, operand, operand, out_dtype=torch.float32, out=total)
    return bool((total == 17).all())


def record_graph(function: Callable[[], Any]) -> Callable[[], Any]:
    """Capture a function as a CUDA graph, and return a function that replays it and gives its result.

    Every replay writes to the same tensors. If the function would wait for the GPU, it raises RuntimeError.
    """
    graph, stream, mode = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    gc.collect()  # An older graph that was freed during the recording would end it.
    torch.cuda.empty_cache()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        graph.capture_begin(capture_error_mode="thread_local")  # The data's thread pins memory meanwhile.
        try:
            torch.cuda.set_sync_debug_mode("error")  # A real wait would leave the recording unable to end.
            result = function()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    ends: list[torch.cuda.Event] = []

    def replay() -> Any:
        graph.replay()
        ends.append(torch.cuda.current_stream().record_event())
        if len(ends) > 1:  # The host stays one replay ahead, and no more, so that a stop comes in time.
            ends.pop(0).synchronize()
        return result

    return replay


def attention_groups_heads(device: torch.device, dtype: torch.dtype, masked: bool) -> bool:
    """Say whether torch's attention takes fewer KV heads than query heads without holding every score."""
    return device.type != "cuda" or (dtype == torch.bfloat16 and not masked)


def changing_attention_shapes(device: torch.device) -> AbstractContextManager[None]:
    """Keep attention off cuDNN, which takes about 0.4 s to plan for each new shape (pytorch#196678)."""
    if device.type != "cuda":
        return nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@contextmanager
def device_settings(device_type: str, allow_tf32: bool, deterministic: bool) -> Iterator[None]:
    """Set the device's TF32 and cuBLAS options for the block, then restore TF32 and the random state."""
    matmul, is_cuda = torch.backends.cuda.matmul, device_type == "cuda"
    if is_cuda and deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before, matmul.allow_tf32 = matmul.allow_tf32, is_cuda and allow_tf32
    forks = backend(device_type).is_discrete and hasattr(
        torch.get_device_module(device_type), "get_rng_state"
    )
    try:
        indices = [torch.accelerator.current_device_index()] if forks else []
        with torch.random.fork_rng(indices, device_type=device_type if forks else "cuda"):
            yield
    finally:
        matmul.allow_tf32 = before


def default_threads() -> int:
    """Return torch's thread count, capped at the container's CPU quota."""
    return _within_quota(torch.get_num_threads())


def own_cores(processes: int) -> int:
    """Return one process's share of the physical cores, when `processes` of them run on this machine.

    torch's own thread count is of no use here, since torchrun sets it to 1.
    """
    try:
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    except (OSError, AttributeError):
        cores = os.cpu_count() or 1
    bound = "SLURM_CPUS_PER_TASK" in os.environ and "RANK" not in os.environ  # srun has split the cores.
    return max(1, _within_quota(cores) // (1 if bound else processes))


def _within_quota(threads: int) -> int:
    """Cap a thread count at the container's CPU quota, which torch does not see."""
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(threads, int(quota) // int(period)))
    except (OSError, ValueError):
        return threads


def missing_compiler(device: torch.device) -> str | None:
    """Return why torch.compile cannot work here, if it cannot."""
    kind = backend(device)
    if kind.compiler is None:
        return f"torch.compile is not used on {device.type}"
    if kind.compiler != "inductor":
        is_registered = kind.compiler in torch.compiler.list_backends(exclude_tags=())
        return None if is_registered else f"torch.compile has no {kind.compiler} back end here"
    if kind.has_triton and not find_spec("triton"):
        return "Triton is not installed"
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", usual) if kind.is_host else os.environ.get("CC", "gcc")
    return None if shutil.which(compiler) else f"the compiler {compiler} is not installed"


def peak_flops(device: torch.device, precision: str) -> float | None:
    """Return a known GPU's peak 16-bit FLOPs per second. An FP8 run's MFU is measured against it too."""
    if not backend(device).is_discrete or precision == "fp32":
        return None
    name = describe(device)
    return next((card.flops for known, card in CARDS.items() if known in name), None)


def total_memory(device: torch.device) -> int:
    """Return the device's memory in bytes. For the CPU, this is the machine's RAM."""
    if backend(device).is_discrete:
        return _device_memory(device)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if sys.platform == "win32":
        return 8 * _GIB  # The standard library cannot tell, so assume a small laptop.
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@cache
def _device_memory(device: torch.device) -> int:
    with suppress(AttributeError):  # This creates no context on the GPU, which may be busy.
        return torch.get_device_module(device).get_device_properties(device).total_memory
    with suppress(RuntimeError):
        return torch.accelerator.get_memory_info(device)[1]
    notice(
        f"torch does not tell the {device.type} device's memory, so {_ASSUMED_GIB} GiB is assumed. "
        "If it has more, a larger system.micro_batch_size may be faster."
    )
    return _ASSUMED_GIB * _GIB


def free_host_memory() -> float:
    """Return the bytes of RAM left at this process's peak so far, within a container's or a job's limit."""
    free = total_memory(HOST) - (peak_memory_gib(HOST) or 0) * _GIB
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
    """Return the peak allocated and peak reserved memory. They differ only on a discrete device."""
    reserved = peak_memory_gib(device) or 0.0
    if reserved and backend(device).is_discrete:
        return torch.accelerator.max_memory_allocated(device) / _GIB, reserved
    return reserved, reserved


def peak_memory_gib(device: torch.device) -> float | None:
    """Return the memory that the process has reserved on the device, at its peak where that is tracked."""
    if backend(device).is_discrete:
        with suppress(RuntimeError):  # Not every back end keeps these statistics.
            return torch.accelerator.max_memory_reserved(device) / _GIB
        return None
    if device.type == "mps":
        return torch.mps.driver_allocated_memory() / _GIB
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
