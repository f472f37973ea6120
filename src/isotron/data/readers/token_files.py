"""Other tools' token files, read in place: nanoGPT, llm.c, datatrove and Megatron."""

import io
import pickle
import struct
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isotron.config.sources import Source
from isotron.data.arrays import mapped, sliced
from isotron.data.readers.decoding import is_compressed
from isotron.data.sources.file import File
from isotron.data.sources.listing import Listing
from isotron.data.tokens import TokenArray
from isotron.errors import InputError


class _LlmcFormat(NamedTuple):
    version: int
    token_bytes: int
    vocab_size: int
    separator: int


_LLMC = {20240520: _LlmcFormat(1, 2, 50_257, 50_256), 20240801: _LlmcFormat(7, 4, 128_256, 128_000)}
_LLMC_CHOICES, _LLMC_HEADER = 20240522, 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def open_shard(file: File, source: Source, listing: Listing) -> TokenArray:
    """Detect a token file's format, and open it as a shard that is read in place."""
    if file.suffix != file.path.suffix.lower() and is_compressed(file.read(0, 8)):
        raise InputError(f"{file} is compressed, and token files are read in place. Unpack it.")
    if file.suffix == ".ds":
        return _datatrove(file, source, listing)
    if index := _sibling(file, file.location.removesuffix(".bin") + ".idx", listing):
        return _megatron(file, index, source)
    if llmc := llmc_format(file):
        return _llmc(file, llmc, source)
    return _headerless(file, source.token_bytes)


def llmc_format(file: File) -> _LlmcFormat | None:
    """Return the llm.c format that the file's magic number names, or None for any other file."""
    magic = int.from_bytes(file.read(0, 4), "little")
    if magic == _LLMC_CHOICES:
        raise InputError(f"{file} holds llm.c's multiple-choice questions, not training tokens.")
    return _LLMC.get(magic)


def nanogpt_alphabet(file: File, listing: Listing) -> list[str] | int | None:
    """Read the `meta.pkl` beside a token file, if any: its characters in order, or its vocabulary size."""
    meta = _sibling(file, file.location.removesuffix(file.path.name) + "meta.pkl", listing)
    return read_alphabet(meta.read(0, meta.size), meta) if meta else None


def read_alphabet(content: bytes, meta: object) -> list[str] | int:
    """Parse a `meta.pkl` without running code from it. `meta` names the file in errors."""
    try:
        values = _PlainData(io.BytesIO(content)).load()
        if "itos" not in values:
            return int(values["vocab_size"])
        alphabet = [values["itos"][index] for index in range(len(values["itos"]))]
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{meta} is not a plain nanoGPT vocabulary: {error}.") from None
    characters = all(isinstance(symbol, str) and len(symbol) == 1 for symbol in alphabet)
    return alphabet if characters else len(alphabet)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it would run {module}.{name}, and isotron runs nothing from a file")


def _sibling(file: File, location: str, listing: Listing) -> File | None:
    if location in listing.beside:
        return listing.beside[location]
    if not file.fetch:
        return File.local(Path(location)) if Path(location).is_file() else None
    if location.startswith("hf://") or not file.blocks:  # All that lies beside a hub's file has been listed.
        return None
    from isotron.data.sources.remote import list_url

    return next(iter(list_url(location, file.blocks, optional=True).values()), None)


def _check_width(file: File, recorded: int, source: Source) -> None:
    if source.token_bytes not in (None, recorded):
        raise InputError(f"{file} has ids of {recorded} bytes, but token_bytes says {source.token_bytes}.")


def _check_size(file: File, expected: int, stated_by: str) -> None:
    if file.size != expected:
        fault = "cut short" if file.size < expected else "too long"
        raise InputError(
            f"{file} is {fault}, or its ids have another width: "
            f"it has {file.size:,} bytes, and {stated_by} says {expected:,}."
        )


def _headerless(file: File, token_bytes: int | None) -> TokenArray:
    width = token_bytes or 2
    if file.size % width:
        raise InputError(
            f"{file} is cut short, or its ids have another width: "
            f"{file.size:,} bytes are not a whole number of {width}-byte ids."
        )
    if token_bytes is None and file.size >= 256:
        # If wider ids are read as uint16, all but the first word of each id are zero or nearly so.
        pieces = np.frombuffer(file.read(0, min(2**16, file.size // 8 * 8)), "<u2").reshape(-1, 4)
        if pieces[:, 1::2].max() <= 4 < pieces[:, 0].max() and np.mean(pieces[:, 1::2] == 0) > 0.2:
            likely = 4 if pieces[:, 2].any() else 8
            raise InputError(
                f"{file} seems to hold ids of {likely} bytes, and does not record its width. "
                f"Give the source token_bytes: {likely}, or 2 if that is right."
            )
    return TokenArray(str(file), file.size // width, sliced(file.on_disk(), f"<u{width}", file.size // width))


def _llmc(file: File, llmc: _LlmcFormat, source: Source) -> TokenArray:
    _, version, count = struct.unpack("<3i", file.read(0, 12).ljust(12, b"\0"))
    if version != llmc.version:
        raise InputError(f"{file} is an llm.c shard of version {version}, and isotron reads {llmc.version}.")
    _check_width(file, llmc.token_bytes, source)
    _check_size(file, _LLMC_HEADER + count * llmc.token_bytes, "its header")
    return TokenArray(str(file), count, sliced(file.on_disk(), f"<u{llmc.token_bytes}", count, _LLMC_HEADER))


def _datatrove(file: File, source: Source, listing: Listing) -> TokenArray:
    metadata, index, loss = (
        _sibling(file, f"{file}.{kind}", listing) for kind in ("metadata", "index", "loss")
    )
    width: int | None = source.token_bytes
    count, ends = None, None
    if index and index.size:
        if index.size % 8:
            raise InputError(f"{index} is cut short: its size is not a multiple of 8 bytes.")
        ends = mapped(index.on_disk(), "<i8", index.size // 8)
        count = int(ends()[-1])
    if metadata:
        name, *rest = metadata.read(0, 4096).decode(errors="replace").splitlines() or [""]
        recorded = name.rpartition("|")[2].strip() if "|" in name else "2"
        if recorded not in ("2", "4"):
            raise InputError(f"{metadata} gives a token width of {recorded}, which is neither 2 nor 4.")
        _check_width(file, width := int(recorded), source)
        if rest and rest[0].strip().isdecimal():
            _check_size(file, int(rest[0]) * width, metadata.path.name)
    if index and count:
        width = width or (4 if file.size > 2 * count else 2)
        _check_size(file, count * width, index.path.name)
    shard = _headerless(file, width)
    if loss:
        _check_size(loss, shard.count, file.path.name)
    loss_mask = sliced(loss.on_disk(), "?", loss.size) if loss else None
    return TokenArray(shard.name, shard.count, shard.ids, ends, loss_mask)


def _megatron(file: File, index: File, source: Source) -> TokenArray:
    header = index.read(0, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, boundaries = _MEGATRON_HEADER.unpack(header)
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
        raise InputError(f"{index} is not a Megatron index of version 1 with whole-number ids.")
    size = _MEGATRON_HEADER.size + 12 * sequences + 8 * boundaries
    if index.size != size + sequences:  # A multimodal index has one more byte per sequence.
        _check_size(index, size, "its header")
    dtype, path = _MEGATRON_TYPES[code], index.on_disk()
    _check_width(file, width := np.dtype(dtype).itemsize, source)
    lengths = mapped(path, "<i4", sequences, _MEGATRON_HEADER.size)
    documents = mapped(path, "<i8", boundaries, _MEGATRON_HEADER.size + 12 * sequences)
    count = int(lengths().sum(dtype=np.int64))
    _check_size(file, count * width, index.path.name)
    if boundaries and not 0 <= documents().min() <= documents().max() <= sequences:
        raise InputError(f"{index} is damaged: it has documents past its {sequences:,} sequences.")
    return TokenArray(
        str(file), count, sliced(file.on_disk(), dtype, count), partial(_ends, lengths, documents)
    )


@lru_cache(64)
def _ends(lengths: Any, documents: Any) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths(), dtype=np.int64)])[documents()]
