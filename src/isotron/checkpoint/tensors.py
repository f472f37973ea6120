"""Named tensors in safetensors shards, laid out as PyTorch's Distributed Checkpoint lays them out.

Each file says at which offsets its pieces lie in the whole tensors. One process writes one file with whole
tensors, and the reader joins however many there are.
"""

import json
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from isotron.errors import InputError

_SHARDING = "DCP_SHARDING_INFO"


def write_tensors(folder: Path, tensors: dict[str, Tensor]) -> None:
    folder.mkdir()
    offsets = {name: {"saved_offsets": [0] * tensor.ndim} for name, tensor in tensors.items()}
    metadata = {_SHARDING: json.dumps(offsets), "DCP_VERSION": "1.0", "format": "pt"}
    path = folder / "shard-00001-model-00001-of-00001.safetensors"
    try:
        save_file({name: tensor.detach() for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(folder.stat().st_mode & 0o666)  # The library's temporary file is its owner's alone.


@torch.no_grad()
def read_tensors(folder: Path, into: dict[str, Tensor], croppable: Collection[str] = ()) -> set[str]:
    """Fill the tensors in place, a piece at a time. Returns the names that only one side has."""
    filled: dict[str, int] = {}
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "pt") as file:
                offsets = json.loads((file.metadata() or {}).get(_SHARDING, "{}"))
                for name in file.keys():  # noqa: SIM118
                    filled.setdefault(name, 0)
                    if name in into:
                        piece = file.get_tensor(name)
                        at = offsets.get(name, {}).get("saved_offsets") or [0] * piece.ndim
                        piece = piece[: max(0, len(into[name]) - at[0])] if name in croppable else piece
                        room = into[name][
                            tuple(slice(o, o + n) for o, n in zip(at, piece.shape, strict=True))
                        ]
                        if room.shape != piece.shape:
                            raise _other_shape(folder, name, into[name])
                        room.copy_(piece)
                        filled[name] += piece.numel()
        except SafetensorError as error:
            raise InputError(
                f"{path} is damaged: {error}. Move its checkpoint away to use the one before."
            ) from None
    for name in filled.keys() & into.keys():
        if filled[name] != into[name].numel():
            raise _other_shape(folder, name, into[name])
    return filled.keys() ^ into.keys()


def _other_shape(folder: Path, name: str, tensor: Tensor) -> InputError:
    return InputError(f"{folder} holds {name} in another shape than this config's {tuple(tensor.shape)}.")
