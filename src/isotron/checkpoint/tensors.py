"""Reads and writes named tensors as safetensors shards, in the layout of PyTorch's Distributed Checkpoint.

Each rank writes its own files, which record the offsets of its shards in the full tensors. A reader takes
from every file what overlaps its own shards, so any parallel layout can read what any other wrote.
"""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from isotron import atomic
from isotron.errors import InputError
from isotron.shards import Region, Shard, volume

_SHARDING = "DCP_SHARDING_INFO"
_STAGED_BYTES = 2**29


def _as_shards(tensors: Mapping[str, Tensor | Shard]) -> dict[str, Shard]:
    return {name: part if isinstance(part, Shard) else Shard.whole(part) for name, part in tensors.items()}


def save_safetensors(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    """Write a safetensors file with the folder's read and write permissions. A failure raises OSError."""
    try:
        save_file(tensors, path, metadata | {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    _sort_metadata(path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it readable by its owner only.


def _sort_metadata(path: Path) -> None:
    """Sort the metadata, which safetensors writes in a random order, so equal tensors give equal files."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        assert len(text) <= size, "the same entries in another order take the same room"
        file.seek(8)
        file.write(text.ljust(size))


def write_tensors(folder: Path, tensors: Mapping[str, Tensor | Shard], rank: int = 0) -> list[Path]:
    """Write one rank's shards into a folder, flush them to disk, and return the files' paths."""
    folder.mkdir(exist_ok=True)
    files, paths = _by_file(_as_shards(tensors)), []
    for number, shards in enumerate(files, 1):
        offsets = {
            name: {"saved_offsets": [side.start for side in one.region]} for name, one in shards.items()
        }
        metadata = {_SHARDING: json.dumps(offsets, sort_keys=True), "DCP_VERSION": "1.0"}
        paths.append(folder / f"shard-{rank + 1:05d}-model-{number:05d}-of-{len(files):05d}.safetensors")
        save_safetensors({name: shard.tensor.cpu() for name, shard in shards.items()}, paths[-1], **metadata)
        atomic.sync(paths[-1])  # On a network file system, only the node that wrote a file can fsync it.
    return paths


def _by_file(shards: dict[str, Shard]) -> list[dict[str, Shard]]:
    """Group the shards into files, limiting the device bytes that one file copies to host memory at once."""
    files, staged = list[dict[str, Shard]](), 0
    for name, shard in shards.items():
        size = 0 if shard.tensor.is_cpu else shard.tensor.nbytes
        if not files or (staged and staged + size > _STAGED_BYTES):
            files.append({})
            staged = 0
        files[-1][name] = shard
        staged += size
    return files


@torch.no_grad()
def read_tensors(
    folder: Path, into: Mapping[str, Tensor | Shard], croppable: Collection[str] = ()
) -> set[str]:
    """Fill the tensors in place, one stored shard at a time. Return the names that only one side has.

    A `croppable` tensor may be stored with more rows than it has in `into`.
    """
    shards, filled, stored = _as_shards(into), Counter[str](), set[str]()
    for path in sorted(folder.glob("*.safetensors")):
        try:
            for name, region in _regions(path).items():
                stored.add(name)
                if not (shard := shards.get(name)):
                    continue
                beyond = [side.stop > size for side, size in zip(region, shard.shape, strict=False)]
                if len(region) != len(shard.shape) or any(beyond[1:] if name in croppable else beyond):
                    raise _other_shape(folder, name, shard)
                if volume(shard.overlap(region)):
                    with safe_open(path, "pt") as file:  # Reopen, to release the pages mapped so far.
                        filled[name] += shard.fill(file.get_tensor(name), region)
        except SafetensorError as error:
            raise InputError(
                f"{path} is damaged: {error}. Move its checkpoint away to use the one before."
            ) from None
    for name in stored & shards.keys():
        if filled[name] != shards[name].tensor.numel():
            raise _other_shape(folder, name, shards[name])
    return stored ^ shards.keys()


def stored_shapes(folder: Path) -> dict[str, list[int]]:
    """Return the full shape of each tensor in a folder of shards."""
    shapes: dict[str, list[int]] = {}
    for path in folder.glob("*.safetensors"):
        for name, region in _regions(path).items():
            before = shapes.get(name, [0] * len(region))
            shapes[name] = [max(side.stop, size) for side, size in zip(region, before, strict=True)]
    return shapes


def read_whole(folder: Path) -> dict[str, Tensor]:
    """Load every tensor in a folder of shards, unsharded."""
    tensors = {name: torch.empty(shape) for name, shape in stored_shapes(folder).items()}
    read_tensors(folder, tensors)
    return tensors


def _regions(path: Path) -> dict[str, Region]:
    regions = {}
    with safe_open(path, "pt") as file:
        offsets = json.loads((file.metadata() or {}).get(_SHARDING, "{}"))
        for name in file.keys():  # noqa: SIM118
            shape = file.get_slice(name).get_shape()
            starts = offsets.get(name, {}).get("saved_offsets") or [0] * len(shape)
            regions[name] = tuple(
                range(start, start + size) for start, size in zip(starts, shape, strict=True)
            )
    return regions


def _other_shape(folder: Path, name: str, shard: Shard) -> InputError:
    return InputError(f"{folder} holds {name} in another shape than this config's {shard.shape}.")
