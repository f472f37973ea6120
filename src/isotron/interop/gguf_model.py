"""Writes a model's settings and tensors to a GGUF file for llama.cpp, and reads the tensors back."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from isotron.config import Architecture
from isotron.config.model import RopeScaling
from isotron.config.stock import stock_form
from isotron.errors import InputError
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
_FILE_TYPES = {torch.float32: "ALL_F32", torch.float16: "MOSTLY_F16", torch.bfloat16: "MOSTLY_BF16"}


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


def write(
    path: Path, name: str, model: Decoder, vocabulary: dict[str, Any], dtype: torch.dtype, title: str
) -> None:
    """Write the GGUF file. Each key of `vocabulary` names one of the GGUF writer's `add_` methods."""
    arch, writer = model.arch, gguf.GGUFWriter(path, name)
    tensors = _tensors(model)
    if name == "qwen2moe":  # llama.cpp's qwen2moe cannot tie its head to the embedding.
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    if arch.rope_scaling.rope_type == "llama3":
        plain = frequencies(arch, torch.device("cpu"))
        tensors["rope_freqs.weight"] = "", plain / scaled(plain, arch)
    general = {"name": title, "file_type": gguf.LlamaFileType[_FILE_TYPES[dtype]]}
    for key, value in (general | _settings(arch) | vocabulary).items():
        getattr(writer, f"add_{key}")(value)
    dtypes = {key: dtype if is_rounded(*tensors[key]) else torch.float32 for key in tensors}
    for key, (_, tensor) in tensors.items():
        kind = gguf.GGMLQuantizationType[_FILE_TYPES[dtypes[key]].partition("_")[2]]
        size = tensor.numel() * dtypes[key].itemsize
        writer.add_tensor_info(key, tuple(tensor.shape), np.dtype(np.float32), size, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, (_, tensor) in tensors.items():
            writer.write_tensor_data(tensor.to(dtypes[key]).view(torch.uint8).numpy())
    finally:
        writer.close()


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
