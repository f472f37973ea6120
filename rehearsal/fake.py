"""A fake H100, whose tensors have shapes and no values. It runs a full-size step in seconds and records it.

Tensors on the host stay real, so the data loader and the ranks' meshes work as they do in a run.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._ops import OpOverload
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._subclasses import FakeTensor, FakeTensorMode, fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rehearsal import costs
from rehearsal.trace import Op

aten = torch.ops.aten
_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")


class Recorder(TorchDispatchMode):
    """Runs every operator that touches "cuda" on fake tensors, and lists the kernels that it would launch."""

    supports_higher_order_operators = True

    def __init__(self, host_values: Sequence[int] = (0,)) -> None:
        """Whenever the host reads a number from the device, it gets the next of `host_values`, in a cycle."""
        super().__init__()
        self.ops: list[Op] = []
        self.live_bytes = self.peak_bytes = 0
        self._host_values = cycle(host_values)
        self._fake = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._storages: dict[int, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch.compile would do nothing while the mode is active."""
        return True

    def add(self, op: Op) -> None:
        self.ops.append(replace(op, source=_caller(), stream=torch.accelerator.current_stream().stream_id))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device
        if operator is run_and_save_rng_state or operator is run_with_rng_state:
            saves = operator is run_and_save_rng_state
            inner, *rest = args if saves else args[1:]
            result = self.__torch_dispatch__(inner, types, rest, kwargs)
            return (torch.get_rng_state(), result) if saves else result
        if any(kind not in (FakeTensor, Tensor) for kind in types):
            return NotImplemented  # A DTensor comes back here with its local tensor.
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeTensor)]
        device = kwargs.get("device")
        if not tensors and (device is None or device.type != "cuda"):
            # Drawing the initial weights on the host would take longer than all the rest.
            draws = operator in (aten.normal_.default, aten.uniform_.default)
            return args[0] if draws else operator(*args, **kwargs)
        if tensors and tensors[0].fake_mode is not self._fake:  # The compiler is tracing with its own.
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:
            self.add(Op("item", "host read"))
            return next(self._host_values)
        with self._fake:
            result = (_scaled_mm_out if operator is aten._scaled_mm.out else operator)(*args, **kwargs)
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, FakeTensor)]
        for tensor in results:
            self.track(tensor.untyped_storage())
        if isinstance(operator, OpOverload):
            self._record(operator, args, kwargs, result, results)
        elif operator.name().startswith("flex_attention"):
            heads = dict(zip(("query", "key", "value"), costs.describe(args[:3]), strict=True))
            self.add(Op(operator.name(), "attention", arguments=heads))
        else:
            raise NotImplementedError(f"The fake H100 cannot see inside the operator {operator.name()}.")
        return result

    def _record(
        self, operator: OpOverload, args: Any, kwargs: Any, result: Any, results: list[Tensor]
    ) -> None:
        names = (argument.name for argument in operator._schema.arguments)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        if "c10d" in operator.namespace:
            self.add(_collective(operator, arguments, result))
        elif any(tensor.is_cpu for tensor in results) and not (
            kwargs.get("non_blocking") or args[-1] is True
        ):
            self.add(Op("copy to the host", "host read"))
        else:
            for op in costs.launches(operator, arguments, results):
                self.add(op)

    def track(self, storage: torch.UntypedStorage) -> None:
        """Count a storage at its present size, until it is freed."""
        if (key := id(storage)) not in self._storages:
            weakref.finalize(storage, self._release, key)
        self.live_bytes += storage.nbytes() - self._storages.get(key, 0)
        self._storages[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _release(self, key: int) -> None:
        self.live_bytes -= self._storages.pop(key)


def _scaled_mm_out(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    """Inductor calls this overload, and only the functional one has a meta kernel."""
    return out.copy_(aten._scaled_mm.default(*args, **kwargs))


def _collective(operator: OpOverload, arguments: dict[str, Any], result: Any) -> Op:
    name = operator.overloadpacket.__name__
    if name == "wait_tensor":
        return Op(name, "wait")
    described = {key: costs.describe(value) for key, value in arguments.items()}
    sizes = [
        sum(leaf.nbytes for leaf in tree_leaves(side) if isinstance(leaf, Tensor))
        for side in (*arguments.values(), result)
    ]
    handle = tree_leaves(result)[-1]
    is_async = isinstance(handle, torch.ScriptObject) and arguments.get("async_op", True)
    work = dist.Work.unbox(handle).seq_id if is_async else None
    if "group_name" in arguments:
        group = dist.distributed_c10d._resolve_process_group(arguments["group_name"])
    else:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
    return Op(name, "collective", max(sizes), arguments=described, work=work, ranks=group.size())


def _caller() -> str:
    """The innermost line that is neither torch's nor generated nor the rehearsal's."""
    frame: Any = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        if not path.startswith(_NOT_CALLERS) and "torchinductor" not in path:
            return f"{'/'.join(path.split('/')[-2:])}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def install(ranks: int = 1, host_values: Sequence[int] = (0,)) -> Recorder:
    """Make this process rank 0 of so many, on a fake GPU, for the rest of its life. It needs `h100.pose`."""
    recorder = Recorder(host_values)
    resize = torch.UntypedStorage.resize_  # FSDP frees and restores gathered weights with it.
    torch.UntypedStorage.resize_ = lambda storage, size: recorder.track(resize(storage, size))
    torch.utils._foreach_utils._foreach_supported_types.append(FakeTensor)
    FakeTensorMode.avoid_device_init = True
    fake_tensor.init_gpu_context = lambda device: None
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(device="cuda") then makes a copy that we see.
    nn.Module._apply = _apply
    _register_cuda_kernels()
    if ranks > 1:
        _join_fake_group(ranks, recorder)
    return recorder.__enter__()


def _apply(model: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """As `Module._apply`, which unties weights when it replaces them with fake ones."""
    converted: dict[Tensor, Tensor] = {}
    for module in model.modules() if recurse else [model]:
        for name, weight in module._parameters.items():
            if weight is not None and weight not in converted:
                with torch.no_grad():
                    converted[weight] = nn.Parameter(convert(weight), weight.requires_grad)
            module._parameters[name] = converted.get(weight)
        for name, buffer in module._buffers.items():
            module._buffers[name] = buffer if buffer is None else convert(buffer)
    return model


def _register_cuda_kernels() -> None:
    """A CPU build would decompose these operators, for which a CUDA build has fused kernels."""
    for key in ("CUDA", "AutogradCUDA"):
        torch.library.impl("aten::scaled_dot_product_attention", key, _attention)
    torch.library.impl("aten::_fused_rms_norm", "CUDA", aten._fused_rms_norm.default.decompose)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch asks the driver which kernel to use. This takes cuDNN's, and leaves the rest to the checks."""
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise RuntimeError("The query and the key differ in heads, and enable_gqa is not set.")
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    attend = aten._scaled_dot_product_cudnn_attention
    return attend(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _join_fake_group(ranks: int, recorder: Recorder) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def new_fake_group(*args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        return new_group(*args, **kwargs)

    def recorded_wait(work: Any, *args: Any) -> bool:
        recorder.add(Op("wait", "wait", work=work.seq_id))
        return wait(work, *args)

    fake_work = torch._C._distributed_c10d.FakeWork
    new_group, dist.new_group = dist.new_group, new_fake_group
    wait, fake_work.wait = fake_work.wait, recorded_wait
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
