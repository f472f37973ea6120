"""Lists and reads the tensors of safetensors files, and of the pickles that `torch.save` writes."""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from isotron.errors import InputError, refuse_lfs_file

_FLOATS = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_MOST_MAPPED = 2**28
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, which is read on demand."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]

    def check_dtype(self) -> None:
        if self.dtype not in _FLOATS.values():
            raise InputError(f"{self.path} holds {self.key} as {self.dtype}, which is not read.")


def stored_tensors(paths: Iterable[Path]) -> Iterator[StoredTensor]:
    pickles = _Pickles()
    for path in paths:
        yield from pickles.listed(path) if path.suffix == ".bin" else _listed(path)


def with_mxfp4_expanded(tensors: Iterable[StoredTensor]) -> Iterator[StoredTensor]:
    """Replace each pair of MXFP4 `_blocks` and `_scales` by its stack of (inputs, outputs) matrices."""
    listed = list(tensors)
    by_key = {one.key: one for one in listed}
    for one in listed:
        name, _, part = one.key.rpartition("_")
        blocks, scales = by_key.get(f"{name}_blocks"), by_key.get(f"{name}_scales")
        if not (blocks and scales and part in ("blocks", "scales")):
            yield one
        elif part == "blocks":
            shapes_fit = len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16)
            if not (shapes_fit and blocks.dtype == scales.dtype == "U8"):
                raise InputError(f"{one.path} holds {one.key}, which with its scales is not MXFP4.")
            experts, outputs, count = scales.shape
            yield StoredTensor(
                one.path, name, (experts, 32 * count, outputs), "BF16", partial(_expanded, blocks, scales)
            )


def _expanded(blocks: StoredTensor, scales: StoredTensor) -> Tensor:
    """Decode blocks of 32 4-bit floats, low nibble first, which share a power of two. bf16 is exact."""
    values = torch.tensor([sign * size for sign in (1, -1) for size in _FP4_MAGNITUDES], dtype=torch.bfloat16)
    by_byte = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1)
    out = torch.empty(*scales.shape, 32, dtype=torch.bfloat16)
    for matrix, codes, exponents in zip(out, blocks.read(), scales.read(), strict=True):
        torch.mul(
            by_byte[codes.int()].flatten(2),
            (exponents.float() - 127).exp2().bfloat16()[..., None],
            out=matrix,
        )
    return out.flatten(2).mT


def _listed(path: Path) -> list[StoredTensor]:
    refuse_lfs_file(path)
    try:
        with safe_open(path, "pt") as file:
            headers = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return [
                StoredTensor(path, key, tuple(one.get_shape()), one.get_dtype(), partial(_read, path, key))
                for key, one in headers.items()
            ]
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}). Copy or download it again."
        ) from None


def _read(path: Path, key: str) -> Tensor:
    """Read a tensor. The file is mapped anew each time, so that earlier tensors leave memory."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def read_pickle(path: Path) -> Any:
    """Read tensors and plain values, and run no code. The format of torch 1.6 and later is memory-mapped."""
    refuse_lfs_file(path)
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (PermissionError, MemoryError):
        raise
    except Exception:  # A damaged pickle fails with whatever its next opcode happens to raise.
        raise InputError(
            f"{path} is damaged, or holds more than tensors and plain values, and is never run."
        ) from None


class _Pickles:
    """Keeps one pickled state dict open, since unpickling it for each tensor would take too long."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.tensors: dict[str, Tensor] = {}
        self.bytes_read = 0

    def listed(self, path: Path) -> list[StoredTensor]:
        self._open(path)
        return [
            StoredTensor(
                path,
                key,
                tuple(one.shape),
                _FLOATS.get(one.dtype, str(one.dtype)),
                partial(self._read, path, key),
            )
            for key, one in self.tensors.items()
        ]

    def _open(self, path: Path) -> None:
        self.path, self.tensors, self.bytes_read = path, {}, 0
        found = read_pickle(path)
        if not isinstance(found, dict):
            raise InputError(f"{path} is not a state dict, but a {type(found).__name__}.")
        for key, value in found.items():
            is_dense = isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided
            if not (isinstance(key, str) and is_dense):
                raise InputError(f"{path} is not a state dict: {key} is not a dense tensor with values.")
            self.tensors[key] = value.detach()

    def _read(self, path: Path, key: str) -> Tensor:
        # Mapping the file anew lets the tensors that were read leave memory.
        if path != self.path or (self.bytes_read > _MOST_MAPPED and zipfile.is_zipfile(path)):
            self._open(path)
        self.bytes_read += self.tensors[key].nbytes
        return self.tensors[key]
