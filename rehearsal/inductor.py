"""What stands behind torch.compile on the fake H100: AOTAutograd alone, or all of Inductor but the launches.

With Inductor, the generated wrapper code runs on fake tensors. Its calls to cuBLAS and cuDNN are recorded
like any eager operator, with the strides that Inductor chose, and each Triton launch is recorded instead of
being made.
"""

import re
import subprocess
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._subclasses import FakeTensor
from torch.utils._mode_utils import no_dispatch

from rehearsal.costs import describe
from rehearsal.fake import Recorder
from rehearsal.trace import Binary, Op, Operand


def use_aot_eager(recorder: Recorder) -> None:
    """Trace the forward and backward graphs as usual, and run them operator by operator."""
    runner = partial(_replayed, recorder)
    backend = partial(torch._dynamo.lookup_backend("aot_eager"), fw_compiler=runner, bw_compiler=runner)
    torch._TorchCompileInductorWrapper.__call__ = lambda self, graph, inputs, **_: backend(graph, inputs)


def _replayed(recorder: Recorder, graph: torch.fx.GraphModule, _: object) -> Callable[..., list[Any]]:
    """A graph does the same for the same layouts, so all layers after the first only repeat its record."""
    records: dict[str, tuple[list[Op], list[Callable[[Any], Any]]]] = {}

    def run(*inputs: Any) -> list[Any]:
        if (key := repr(describe(inputs))) in records:
            ops, makers = records[key]
            recorder.ops += ops
            return [make(inputs) for make in makers]
        start, outputs = len(recorder.ops), graph(*inputs)
        records[key] = recorder.ops[start:], [_maker(output, inputs) for output in outputs]
        return outputs

    return make_boxed_func(run)


def _maker(output: Any, inputs: tuple[Any, ...]) -> Callable[[Any], Any]:
    """A function that makes an output like this one from another call's inputs."""
    if not isinstance(output, FakeTensor):
        return lambda _: output
    if places := [place for place, given in enumerate(inputs) if given is output]:
        return itemgetter(places[0])
    layout, mode, device = Operand.of(output), output.fake_mode, output.device

    def make(_: object) -> FakeTensor:
        with no_dispatch():
            meta = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="meta")
        return FakeTensor(mode, meta, device)

    return make


def use_inductor(recorder: Recorder) -> dict[str, str]:
    """Returns a dictionary that gains the name of each Triton kernel, by its source, as it is generated."""
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.virtualized import V
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    kernels: dict[str, str] = {}
    counted: set[Any] = set()

    def keep_source(self: Any, kernel_name: str, source_code: str, device_str: str = "cuda") -> None:
        kernels[source_code] = kernel_name

    def write_launch(wrapper: Any, name: str, *args: Any, triton: bool = True, **kwargs: Any) -> None:
        if not triton:
            write_call(wrapper, name, *args, triton=False, **kwargs)
            return
        node = V.graph.scheduler.current_node
        moved = 0 if node in counted else _bytes_moved(node)  # A foreach node may take several launches.
        counted.add(node)
        kind = "attention" if node.is_template() and "flex" in name else "other"
        wrapper.writeline(f"torch._rehearsed_launch({name!r}, {kind!r}, {moved})")

    target = GPUTarget("cuda", 90, 32)
    driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    triton_helpers.set_driver_to_gpu = lambda: None
    AsyncCompile.triton = keep_source
    write_call, PythonWrapperCodegen.generate_kernel_call = (
        PythonWrapperCodegen.generate_kernel_call,
        write_launch,
    )
    torch._rehearsed_launch = lambda name, kind, moved: recorder.add(Op(name, kind, moved))
    _replace_wrapper_helpers()
    # Padding is chosen by timing, and constants are folded by computing them on the device.
    config.shape_padding = config.joint_graph_constant_folding = False
    config.compile_threads, config.fx_graph_cache = 1, False
    torch._functorch.config.enable_autograd_cache = False
    return kernels


def _replace_wrapper_helpers() -> None:
    """The wrapper's fast paths are C++ that goes round the dispatcher, or reads a data pointer."""

    def reinterpret(tensor: torch.Tensor, shape: Any, strides: Any, offset: int = 0) -> torch.Tensor:
        return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + offset)

    helpers = torch._C._dynamo.guards
    helpers._empty_strided_cuda = lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device="cuda"
    )
    helpers._reinterpret_tensor = reinterpret
    helpers.copy_if_misaligned = lambda tensor: tensor.clone() if tensor.data_ptr() % 16 else tensor
    # A fake tensor's pointer is its offset, which is all that alignment depends on.
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
    torch._C._cuda_getCurrentRawStream = lambda index: 0


def _bytes_moved(node: Any) -> int:
    """Each buffer that a fused kernel loads or stores counts once, as far as the kernel's loops reach."""
    from torch._inductor.dependencies import MemoryDep, WeakDep
    from torch._inductor.utils import sympy_product
    from torch._inductor.virtualized import V

    graph, parts = V.graph, node.get_nodes()
    inner = {name for part in parts for name in part.get_buffer_names()}
    reads = {dep for part in parts for dep in part.read_writes.reads if dep.name not in inner}
    fused = node.get_operation_names()
    in_registers = {
        name for name in inner if graph.scheduler.can_buffer_be_removed_through_fusion(name, fused)
    }
    writes = {dep for part in parts for dep in part.read_writes.writes if dep.name not in in_registers}
    total = 0
    for accesses in (reads, writes):
        elements: Counter[str] = Counter()
        for dep in accesses:
            if isinstance(dep, MemoryDep) or (node.is_template() and not isinstance(dep, WeakDep)):
                reach = sympy_product(dep.size) if dep.is_indirect() else dep.get_numel()
                elements[dep.name] += graph.sizevars.optimization_hint(reach)
        for name, count in elements.items():
            whole = graph.sizevars.optimization_hint(graph.get_numel(name))
            total += min(count, whole) * graph.get_dtype(name).itemsize
    return total


def compile_kernels(kernels: dict[str, str]) -> list[Binary]:
    """Build each kernel down to machine code, in every configuration that Inductor would try."""
    from torch._inductor.codecache import PyCodeCache

    torch._inductor.config.use_static_triton_launcher = False
    binaries = []
    for source, name in kernels.items():
        autotuner = getattr(PyCodeCache.load(source), name)
        binaries += [_inspect(name, autotuner._precompile_config(cfg).kernel) for cfg in autotuner.configs]
    return binaries


def _inspect(name: str, kernel: Any) -> Binary:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = (int(re.findall(rf"{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
    target = re.findall(r"\.target (\w+)", kernel.asm["ptx"])[0]
    return Binary(name, target, registers, stack, kernel.metadata.shared)
