"""Registers the simulated device with torch: its allocator, its device module and its generators."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from rehearsal import h100, simulated_kernels
from rehearsal.simulated_tensor import Backend, DeviceTensor, device_generators, dispatch, finish_copies
from rehearsal.simulated_trace import record_wait

_MEMORY = 24 * 2**30
# Every other factory is built on these, and fills the DeviceTensor that they return.
_FACTORIES = (
    torch.ops.aten.empty.memory_format,
    torch.ops.aten.empty_strided.default,
    torch.ops.aten.tril_indices.default,
    torch.ops.aten.triu_indices.default,
)
_allocator = torch.library.Library("aten", "IMPL")


def register(pose: str) -> None:
    """Make `pose` this process's accelerator, for good."""
    # The compiler cannot trace the wrapper tensor, so torch.compile returns each function as it is.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if pose == "cuda":
        _pose_as_h100()
    else:
        _pose_as_private_use(pose)
    DeviceTensor.backend = Backend(torch.device(pose, 0), is_h100=pose == "cuda")
    for op in _FACTORIES:
        _allocator.impl(op, partial(dispatch, op), "CUDA" if pose == "cuda" else "PrivateUse1")
    # Otherwise `torch.tensor(..., device=)` copies with Python dispatch turned off.
    torch._C._set_only_lift_cpu_tensors(True)
    # Assigning to `.data`, as `Module.to` would, cannot turn a plain tensor into a DeviceTensor.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.Generator = _Generator
    torch._C._accelerator_synchronizeDevice = _synchronize


def _synchronize(*_: Any) -> None:
    record_wait("synchronize", "synchronize")
    finish_copies()


def _pose_as_h100() -> None:
    h100.pose()
    h100.Event.synchronize = h100.Stream.synchronize = _synchronize
    from torch.nn.attention import flex_attention

    flex_attention.flex_attention = simulated_kernels.flex_attention
    sys.meta_path.append(_Triton())


class _Triton(MetaPathFinder, Loader):
    """Lets a missing Triton be found, as beside a CUDA build of torch. Nothing here needs to import it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "triton" else None

    def exec_module(self, module: ModuleType) -> None:
        raise ModuleNotFoundError("No module named 'triton'", name="triton")


def _pose_as_private_use(name: str) -> None:
    module = ModuleType(f"torch.{name}")
    functions: dict[str, Callable[..., Any]] = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "synchronize": _synchronize,
        "get_amp_supported_dtype": lambda: [torch.bfloat16],
        # Whatever is drawn for the device comes from the host's generator.
        "_is_in_bad_fork": lambda: False,
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    vars(module).update(functions)
    _setup_privateuseone_for_python_backend(name, module)
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    torch._C._accelerator_getMemoryInfo = lambda index: (_MEMORY, _MEMORY)

    def uncompiled(function: Any, *, backend: str = "inductor", **options: Any) -> Any:
        if backend != name:
            raise RuntimeError(f"The {backend} back end of torch.compile cannot compile for {name}.")
        return function

    # Registering a back end with Dynamo would import it, which takes seconds in each process.
    torch.compile, torch.compiler.list_backends = uncompiled, lambda exclude_tags=(): [name]


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """A CPU generator that remembers whether it was made for the device."""

    def __new__(cls, device: Any = "cpu") -> "_Generator":
        self = super().__new__(cls)
        self._device = torch.device(device)
        (device_generators.discard if self._device.type == "cpu" else device_generators.add)(self._cdata)
        return self

    def __init__(self, device: Any = "cpu") -> None:
        pass

    @property
    def device(self) -> torch.device:
        return self._device
