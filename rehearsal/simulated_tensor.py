"""A tensor that says it is on an accelerator, keeps its values on the CPU, and has a real device's rules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload

from rehearsal.simulated_kernels import H100
from rehearsal.simulated_trace import record_operation, record_wait

aten = torch.ops.aten
CPU = torch.device("cpu")
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_UNINITIALISED = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided}
# CUDA's kernels take this argument as a number, so they read it if it is a device tensor.
_READS_ITS_VALUE = {aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_}


@dataclass(frozen=True)
class Backend:
    """The device that the simulation poses as."""

    device: torch.device
    is_h100: bool
    """Whether it has the optional operations, pinned memory, and output shapes that depend on values."""


class DeviceTensor(Tensor):
    """A tensor on the simulated device. `host` is the CPU tensor that holds its values."""

    backend: ClassVar[Backend]
    host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host: Tensor) -> "DeviceTensor":
        if (
            host.is_inference() != torch.is_inference_mode_enabled()
        ):  # A view is of the same kind as its base.
            with torch.inference_mode(host.is_inference()):
                return cls(host)
        self = Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=cls.backend.device
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return dispatch(op, *args, **kwargs or {})

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other: "DeviceTensor") -> None:
        Tensor.data.__set__(self, other)
        self.host = other.host

    # safetensors finds the tensors that share memory by these two.
    def untyped_storage(self) -> torch.UntypedStorage:
        return self.host.untyped_storage()

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def __deepcopy__(self, memo: dict) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | {"host": copy.host})
        return copy

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(
                f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first."
            )
        return self.detach().cpu().numpy()

    def __format__(self, spec: str) -> str:
        return format(self.detach().cpu(), spec)

    def __repr__(self) -> str:
        return f"{self.host!r} on {self.device}"


device_generators: set[int] = set()
"""The `_cdata` of each CPU generator that stands for one of the device's."""
_in_flight: list[tuple[Tensor, Tensor]] = []


def finish_copies() -> None:
    """Deliver the non-blocking copies to the host, whose targets hold NaN until the host has waited."""
    while _in_flight:
        target, values = _in_flight.pop(0)
        with torch.inference_mode(target.is_inference()):
            target.copy_(values)


class _Operator(NamedTuple):
    """What an operator's schema and tags say about it."""

    name: str
    argument_names: tuple[str, ...]
    written: tuple[str, ...]
    composite: DispatchKey | None
    """The key of its implementation in other operators, if it should run as that on the device."""
    returns_a_number: bool
    has_dynamic_shape: bool


@cache
def _describe(op: OpOverload) -> _Operator:
    arguments = op._schema.arguments
    keys = [DispatchKey.CompositeImplicitAutograd]
    if op.namespace != "aten":  # A custom operator's own code must obey the device's rules too.
        keys.append(DispatchKey.CompositeExplicitAutograd)
    return _Operator(
        str(op),
        tuple(argument.name for argument in arguments),
        tuple(
            argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write
        ),
        next(filter(partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name()), keys), None),
        torch.Tag.data_dependent_output in op.tags,
        torch.Tag.dynamic_output_shape in op.tags,
    )


def dispatch(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run one operator on the simulated device."""
    if op is torch.ops.prim.device.default:
        return DeviceTensor.backend.device
    operator, backend = _describe(op), DeviceTensor.backend
    if operator.composite is not None:
        return op._op_dk(operator.composite, *args, **kwargs)
    if op is aten.record_stream.default:
        return None
    if op in H100 and not backend.is_h100:
        raise NotImplementedError(
            f"Could not run '{op}' with arguments from the '{backend.device.type}' backend."
        )
    named = dict(zip(operator.argument_names, args, strict=False)) | kwargs
    tensors = _tensors_in(list(named.values()))
    record_operation(operator.name, tensors)
    if op is aten.copy_.default:
        return _copy(*args, **kwargs)
    target = kwargs.get("device") or backend.device
    if target.type != backend.device.type:
        return _to_host(op, args, kwargs)
    _check_devices(op, named, tensors)
    _note_reads(op, named)
    if "device" in kwargs:
        kwargs["device"] = CPU
    if named.get("half_to_float"):  # Only CUDA's softmax can widen its input.
        args = args[0].float(), args[1], False
    result = H100.get(op, op)(*_map(_host, args), **{name: _map(_host, x) for name, x in kwargs.items()})
    if op.overloadpacket in _UNINITIALISED:
        _spoil(result)
    written = _tensors_in([named.get(name) for name in operator.written])
    for tensor in written:
        _follow_layout(tensor)
    owners = {id(tensor.host): tensor for tensor in written}
    return _map(lambda host: owners[id(host)] if id(host) in owners else DeviceTensor(host), result)


def _tensors_in(values: list | tuple) -> list[Any]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors_in(value)
    return tensors


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_map(function, item) for item in value])
    return function(value) if isinstance(value, Tensor) else value


def _host(tensor: Tensor) -> Tensor:
    return tensor.host if isinstance(tensor, DeviceTensor) else tensor


def _spoil(host: Tensor) -> None:
    """Fill memory whose values a real device leaves undefined, so that using them shows."""
    if host.is_floating_point():
        host.fill_(torch.nan)


def _follow_layout(tensor: DeviceTensor) -> None:
    """Give a tensor its host's shape and strides, which `out=`, `resize_` and the like may have changed."""
    host = tensor.host
    if (tensor.shape, tensor.stride(), tensor.storage_offset()) != (
        host.shape,
        host.stride(),
        host.storage_offset(),
    ):
        tensor.data = DeviceTensor(host)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if isinstance(target, DeviceTensor):
        if source.is_cpu and not non_blocking:
            record_wait("blocking copy", "copy to the device")
        target.host.copy_(_host(source))
    elif non_blocking and DeviceTensor.backend.is_h100:
        _in_flight.append((target, _host(source).clone()))
        _spoil(target)
    else:
        _read("copy to the host")
        target.copy_(_host(source))
    return target


def _to_host(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """Run `to`, `empty_like` or the like, where the result is asked for on another device."""
    if kwargs.pop("pin_memory", False):
        return _to_host(op, args, kwargs).pin_memory()
    result = op(*_map(_host, args), **kwargs)
    is_copy = op is aten._to_copy.default and result.is_cpu
    return _copy(result, args[0], kwargs.get("non_blocking", False)) if is_copy else result


def _check_devices(op: OpOverload, named: dict[str, Any], tensors: list[Tensor]) -> None:
    """As on CUDA, only indices and 0-dim tensors that stand for numbers may be on the CPU."""
    device, generator = DeviceTensor.backend.device, named.get("generator")
    if generator is not None and generator._cdata not in device_generators:
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found 'cpu'")
    if all(isinstance(tensor, DeviceTensor) for tensor in tensors):
        return
    for name, value in named.items():
        for stray in (tensor for tensor in _tensors_in([value]) if not isinstance(tensor, DeviceTensor)):
            if stray.is_cpu and name == "indices" and op.overloadpacket in _INDEXING:
                record_wait("blocking copy", f"the indices of {op}")
            elif not stray.is_cpu or stray.ndim or not _takes_a_number(op, name, value):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {op} found {device} "
                    f"and, in its argument {name}, {stray.device}."
                )


def _takes_a_number(op: OpOverload, name: str, value: Any) -> bool:
    if name in _describe(op).written:
        return False
    if "_foreach_" in op.name():
        return True
    is_elementwise = torch.Tag.pointwise in op.tags or op.overloadpacket is aten.floor_divide
    return isinstance(value, Tensor) and (is_elementwise or name in ("value", "values", "lr"))


def _note_reads(op: OpOverload, named: dict[str, Any]) -> None:
    operator, backend = _describe(op), DeviceTensor.backend
    if op.overloadpacket in _INDEXING:
        indices, values = _tensors_in(named["indices"]), named.get("values")
        # With one mask and a number from the host, torch calls masked_fill instead.
        fills = (
            values is not None and values.numel() == 1 and len(indices) == 1 and not named.get("accumulate")
        )
        fills = fills and (values.is_cpu or not backend.is_h100)
        dynamic = not fills and any(index.dtype == torch.bool and not index.is_cpu for index in indices)
    else:
        dynamic = operator.has_dynamic_shape and named.get("output_size") is None
    if dynamic and not backend.is_h100:
        raise NotImplementedError(
            f"The shape of {op}'s result depends on values, and {backend.device.type} needs static shapes."
        )
    reads_value = op.overloadpacket in _READS_ITS_VALUE and isinstance(named["value"], DeviceTensor)
    if dynamic or reads_value or operator.returns_a_number:
        _read(operator.name)


def _read(operation: str) -> None:
    record_wait("host read", operation)
    finish_copies()
