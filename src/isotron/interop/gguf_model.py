"""Writes a model's settings and tensors to a GGUF file for llama.cpp, and reads the tensors back."""

import math
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from isotron.errors import InputError, IsotronError, notice
from isotron.interop.checking import failure
from isotron.interop.gguf_layout import GgufTensor, derived_tensors, settings_of, tensors_of
from isotron.model import Decoder

_KINDS = {"fp32": Kind.F32, "fp16": Kind.F16, "bf16": Kind.BF16, "q8_0": Kind.Q8_0, "q4_0": Kind.Q4_0}
_BLOCKS = {"q8_0": 32, "q4_0": 32, "q4_k_m": 256}
_QUANTIZER = "llama-quantize"
_LARGEST_ERROR = 0.4
"""This bounds a quantised matrix's relative error. 4 bits give about 0.1, and a misplaced matrix 1.4."""


def write(path: Path, name: str, model: Decoder, vocabulary: dict[str, Any], dtype: str, title: str) -> None:
    """Write the GGUF file. Each key of `vocabulary` names one of the GGUF writer's `add_` methods."""
    if dtype == "q4_k_m":
        with TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            write(whole := Path(folder, "fp16.gguf"), name, model, vocabulary, "fp16", title)
            _run_quantizer(whole, path, dtype)
        return
    arch, writer = model.arch, _Writer(path, name)
    tensors = tensors_of(name, model) | derived_tensors(name, model)
    file_type = gguf.LlamaFileType["ALL_F32" if dtype == "fp32" else f"MOSTLY_{_KINDS[dtype].name}"]
    general = {"name": title, "file_type": file_type, "quantization_version": gguf.GGML_QUANT_VERSION}
    for key, value in (general | settings_of(name, arch) | vocabulary).items():
        getattr(writer, f"add_{key}")(value)
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    kinds = {key: _kind(tensors[key], dtype, key == head) for key in tensors}
    for key, tensor in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kinds[key]))
        writer.add_tensor_info(key, tuple(tensor.shape), np.dtype(np.float32), size, kinds[key])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, tensor in tensors.items():
            writer.write_tensor_data(gguf.quantize(tensor.values().numpy(), kinds[key]))
    finally:
        writer.close()


class _Writer(gguf.GGUFWriter):
    def add_eos_token_ids(self, ids: list[int]) -> None:
        """Add all stop tokens. Ollama's own engine reads this key, and not llama.cpp's second and third."""
        self.add_array("tokenizer.ggml.eos_token_ids", ids)

    def add_gemma3_rope_bases(self, bases: tuple[float, float]) -> None:
        """Add the RoPE bases under the keys that Ollama's own engine reads."""
        for kind, base in zip(("local", "global"), bases, strict=True):
            self.add_float32(f"gemma3.rope.{kind}.freq_base", base)


def _kind(tensor: GgufTensor, dtype: str, is_head: bool) -> Kind:
    """Return how a tensor is stored. The head suffers most from 4 bits, so it keeps 8."""
    if not tensor.is_rounded:
        return Kind.F32
    kind = Kind.Q8_0 if is_head and dtype == "q4_0" else _KINDS[dtype]
    return Kind.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def check_quantizer(dtype: str) -> None:
    if dtype == "q4_k_m" and not shutil.which(_QUANTIZER):
        raise InputError(
            f"q4_k_m needs llama.cpp's {_QUANTIZER}, which is not on the PATH. "
            "Install llama.cpp, or use --dtype q4_0 or q8_0, which need no other program."
        )


def _run_quantizer(source: Path, target: Path, dtype: str) -> None:
    command = [
        _QUANTIZER,
        str(source.absolute()),
        str(target.absolute()),
        dtype,
        str(torch.get_num_threads()),
    ]
    ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if ended.returncode:
        said = " ".join(ended.stderr.strip().splitlines()[-2:]).rstrip(".")
        raise IsotronError(
            f"{_QUANTIZER} failed with exit code {ended.returncode}, and nothing is written: {said}."
        )


def read_back(path: Path, name: str, model: Decoder) -> None:
    """Replace every weight of the model with the file's. One that the file lacks becomes NaN."""
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for key, tensor in tensors_of(name, model).items():
        tensor.fill(_dequantized(written[key]) if key in written else torch.full(tensor.shape, torch.nan))


def _dequantized(stored: gguf.ReaderTensor) -> Tensor:
    return torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))


def read_back_quantized(path: Path, name: str, model: Decoder, dtype: str) -> None:
    """Replace every weight with the file's, which must be as near to it as 4 bits allow."""
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    wider, matrices = 0, 0
    for key, tensor in tensors_of(name, model).items():
        found, exact = _dequantized(written[key]).view(tensor.shape), tensor.values()
        if not (found - exact).norm() <= _LARGEST_ERROR * exact.norm():
            raise failure(f"{tensor.name} came back changed by more than quantising explains")
        tensor.fill(found)
        if tensor.is_rounded:
            matrices += 1
            wider += tensor.shape[-1] % _BLOCKS[dtype] > 0
    if wider:
        notice(
            f"{wider} of {matrices} matrices have rows that are no multiple of {_BLOCKS[dtype]} long, "
            f"as {dtype} needs, so they are stored with more bits."
        )
