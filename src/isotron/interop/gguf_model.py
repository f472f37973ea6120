"""Writes a model's settings and tensors to a GGUF file for llama.cpp, and reads the tensors back."""

import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from isotron.config import Architecture
from isotron.config.model import RopeScaling
from isotron.config.stock import stock_form
from isotron.errors import InputError, IsotronError, notice
from isotron.interop.checking import failure
from isotron.model import Decoder
from isotron.model.context import frequencies, scaled

_INTERLEAVED = ("llama", "smollm3")
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "mlp.router": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{owner}{part}_proj": f"ffn_{part}{ending}"
        for owner, ending in (("", ""), ("experts.", "_exps"), ("shared_experts.0.", "_shexp"))
        for part in ("gate", "up", "down")
    },
}
_KINDS = {"fp32": Kind.F32, "fp16": Kind.F16, "bf16": Kind.BF16, "q8_0": Kind.Q8_0, "q4_0": Kind.Q4_0}
_BLOCKS = {"q8_0": 32, "q4_0": 32, "q4_k_m": 256}
_QUANTIZER = "llama-quantize"
_LARGEST_ERROR = 0.4
"""This bounds a quantised matrix's relative error. 4 bits give about 0.1, and a misplaced matrix 1.4."""


def gguf_form(arch: Architecture) -> tuple[str, Architecture]:
    """Return llama.cpp's name for the architecture, and the architecture as llama.cpp computes it.

    A model with a setting that llama.cpp would ignore is refused.
    """
    if arch.sliding_window >= arch.max_position_embeddings:
        arch = replace(arch, sliding_window=0, full_attention_layers=())
    form = stock_form(arch)
    if isinstance(form, str) or not form.form.gguf:
        reason = form if isinstance(form, str) else f"it is a {form.form.model_type}"
        raise InputError(
            "GGUF is written for the llama and qwen families, "
            f"and this model is of neither: {reason}. Use --format hf."
        )
    name, arch, layers = form.form.gguf, form.arch, range(arch.num_hidden_layers)
    scaling, usual = arch.rope_scaling, RopeScaling()
    tuned = ("beta_fast", "beta_slow", "attention_factor", "truncate")
    obstacles = {
        "sliding_window": arch.sliding_window,
        "hidden_act": arch.hidden_act != "silu",
        "head_dim": name.startswith("qwen2") and arch.head_dim * arch.num_attention_heads != arch.hidden_size,
        "attention_bias": name not in ("llama", "qwen2", "qwen2moe") and arch.attention_bias,
        "mlp_bias": name != "llama" and arch.mlp_bias,
        "no_rope_layer_interval": name == "smollm3" and any(arch.has_rope(i) != (i % 4 < 3) for i in layers),
        "mlp_only_layers": arch.mlp_only_layers,
        "norm_topk_prob": arch.num_experts and arch.norm_topk_prob != (name == "qwen3moe"),
        "rope_scaling": scaling.rope_type == "dynamic"
        or (scaling.rope_type == "llama3" and name != "llama")
        or any(getattr(scaling, key) != getattr(usual, key) for key in tuned),
    }
    if keys := [f"model.{key}" for key, found in obstacles.items() if found]:
        raise InputError(
            f"llama.cpp's {name} cannot have this model's {', '.join(keys)}, "
            "and would give other text. Use --format hf."
        )
    return name, replace(arch, rope_interleaved=name in _INTERLEAVED)


def is_rounded(name: str, tensor: Tensor) -> bool:
    """Say whether a tensor is stored in the export's dtype. llama.cpp needs vectors and routers in fp32."""
    return tensor.ndim > 1 and not name.endswith(("router.weight", "shared_expert_gate.weight"))


def _tensors(model: Decoder) -> dict[str, tuple[str, Tensor]]:
    """Map each GGUF tensor name to our name for the parameter and its values."""
    found = {}
    for name, parameter in model.named_parameters():
        path, _, kind = name.rpartition(".")
        *layer, path = path.split(".", 2) if path.startswith("layers.") else [path]
        block = f"blk.{layer[1]}." if layer else ""
        vector = path.endswith("shared_expert_gate")
        found[f"{block}{_NAMES[path]}.{kind}"] = name, parameter.data[0] if vector else parameter.data
    return found


def write(path: Path, name: str, model: Decoder, vocabulary: dict[str, Any], dtype: str, title: str) -> None:
    """Write the GGUF file. Each key of `vocabulary` names one of the GGUF writer's `add_` methods."""
    if dtype == "q4_k_m":
        with TemporaryDirectory(prefix=".", dir=path.parent) as folder:
            write(whole := Path(folder, "fp16.gguf"), name, model, vocabulary, "fp16", title)
            _run_quantizer(whole, path, dtype)
        return
    arch, writer = model.arch, _Writer(path, name)
    tensors = _tensors(model)
    if name == "qwen2moe":  # llama.cpp's qwen2moe cannot tie its head to the embedding.
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if arch.rope_scaling.rope_type == "llama3":
        plain = frequencies(arch, torch.device("cpu"))
        tensors["rope_freqs.weight"] = "", plain / scaled(plain, arch)
    file_type = gguf.LlamaFileType["ALL_F32" if dtype == "fp32" else f"MOSTLY_{_KINDS[dtype].name}"]
    general = {"name": title, "file_type": file_type, "quantization_version": gguf.GGML_QUANT_VERSION}
    for key, value in (general | _settings(arch) | vocabulary).items():
        getattr(writer, f"add_{key}")(value)
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    kinds = {key: _kind(*tensors[key], dtype, key == head) for key in tensors}
    for key, (_, tensor) in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kinds[key]))
        writer.add_tensor_info(key, tuple(tensor.shape), np.dtype(np.float32), size, kinds[key])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, (_, tensor) in tensors.items():
            writer.write_tensor_data(gguf.quantize(tensor.numpy(), kinds[key]))
    finally:
        writer.close()


class _Writer(gguf.GGUFWriter):
    def add_eos_token_ids(self, ids: list[int]) -> None:
        """Add all stop tokens. Ollama's own engine reads this key, and not llama.cpp's second and third."""
        self.add_array("tokenizer.ggml.eos_token_ids", ids)


def _kind(name: str, tensor: Tensor, dtype: str, is_head: bool) -> Kind:
    """Return how a tensor is stored. The head suffers most from 4 bits, so it keeps 8."""
    if not is_rounded(name, tensor):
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


def _settings(arch: Architecture) -> dict[str, Any]:
    scaling = arch.rope_scaling
    settings: dict[str, Any] = {
        "vocab_size": arch.vocab_size,
        "context_length": arch.max_position_embeddings,
        "embedding_length": arch.hidden_size,
        "block_count": arch.num_hidden_layers,
        "feed_forward_length": arch.intermediate_size,
        "head_count": arch.num_attention_heads,
        "head_count_kv": arch.num_key_value_heads,
        "key_length": arch.head_dim,
        "value_length": arch.head_dim,
        "rope_dimension_count": arch.head_dim,
        "rope_freq_base": arch.rope_theta,
        "layer_norm_rms_eps": arch.rms_norm_eps,
    }
    if scaling.rope_type in ("linear", "yarn"):
        settings["rope_scaling_type"] = gguf.RopeScalingType(scaling.rope_type)
        settings["rope_scaling_factor"] = scaling.factor
    if scaling.rope_type == "yarn":
        settings["rope_scaling_orig_ctx_len"] = scaling.original_max_position_embeddings
    if arch.num_experts:
        settings["expert_count"] = arch.num_experts
        settings["expert_used_count"] = arch.num_experts_per_tok
        settings["expert_feed_forward_length"] = arch.moe_intermediate_size
    if arch.num_shared_experts:
        settings["expert_shared_feed_forward_length"] = arch.shared_expert_intermediate_size
    return settings


def read_back(path: Path, model: Decoder) -> None:
    """Replace every weight of the model with the file's. One that the file lacks becomes NaN."""
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for key, (_, tensor) in _tensors(model).items():
        tensor.fill_(torch.nan)
        if key in written:
            tensor.numpy()[...] = gguf.dequantize(written[key].data, written[key].tensor_type)


def read_back_quantized(path: Path, model: Decoder, dtype: str) -> None:
    """Replace every weight with the file's, which must be as near to it as 4 bits allow."""
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    wider, matrices = 0, 0
    for key, (name, tensor) in _tensors(model).items():
        found = torch.tensor(gguf.dequantize(written[key].data, written[key].tensor_type)).view_as(tensor)
        if not (found - tensor).norm() <= _LARGEST_ERROR * tensor.norm():
            raise failure(f"{name} came back changed by more than quantising explains")
        tensor.copy_(found)
        if is_rounded(name, tensor):
            matrices += 1
            wider += tensor.shape[-1] % _BLOCKS[dtype] > 0
    if wider:
        notice(
            f"{wider} of {matrices} matrices have rows that are no multiple of {_BLOCKS[dtype]} long, "
            f"as {dtype} needs, so they are stored with more bits."
        )
