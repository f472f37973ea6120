"""Named model shapes, and the same facts read from a Hugging Face `config.json`."""

import json
from pathlib import Path
from typing import Any

from isotron.errors import InputError, suggestion

_QWEN3 = {
    "family": "qwen3",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
}
_GPT2 = {"family": "gpt2", "vocab_size": 50_257, "max_position_embeddings": 1024}
_SMOLLM2 = {"family": "llama", "vocab_size": 49_152, "max_position_embeddings": 8192, "rope_theta": 1e5}


def _shape(width: int, layers: int, heads: int, **rest: int) -> dict[str, int]:
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads, **rest}


PRESETS: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": _QWEN3 | _shape(1024, 28, 16, intermediate_size=3072),
    "qwen3-1.7b": _QWEN3 | _shape(2048, 28, 16, intermediate_size=6144),
    "smollm2-135m": _SMOLLM2 | _shape(576, 30, 9, num_key_value_heads=3, intermediate_size=1536),
    "gpt2": _GPT2 | _shape(768, 12, 12),
    "gpt2-medium": _GPT2 | _shape(1024, 24, 16),
    "gpt2-large": _GPT2 | _shape(1280, 36, 20),
    "gpt2-xl": _GPT2 | _shape(1600, 48, 25),
}

_SAME_NAMES = (
    *_shape(0, 0, 0),
    "num_key_value_heads",
    "head_dim",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
    "tie_word_embeddings",
    "hidden_act",
    "rms_norm_eps",
    "rope_theta",
    "attention_bias",
    "mlp_bias",
    "initializer_range",
)
_GPT2_NAMES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "rms_norm_eps",
}
# What transformers assumes for a key that a file leaves out, where isotron would assume otherwise.
_OMITTED: dict[str, dict[str, Any]] = {
    "qwen3": {"tie_word_embeddings": False, "head_dim": 128},
    "llama": {"tie_word_embeddings": False, "rms_norm_eps": 1e-6},
    "gpt2": {},
}
_UNSUPPORTED = ("use_sliding_window", "rope_interleaved", "scale_attn_by_inverse_layer_idx")


def preset_values(preset: str) -> dict[str, Any]:
    """The `model` keys that a preset sets."""
    if preset in PRESETS:
        return PRESETS[preset]
    path = Path(preset)
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        hint = suggestion(preset, PRESETS) or f" The presets are: {', '.join(PRESETS)}."
        raise InputError(f"model.preset: {preset} is neither a preset nor a config.json.{hint}")
    try:
        return _from_hugging_face(json.loads(path.read_bytes()))
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise InputError(f"model.preset: {path} cannot be used: {error}.") from None


def _from_hugging_face(stored: dict[str, Any]) -> dict[str, Any]:
    family = stored.get("model_type")
    if family not in _OMITTED:
        raise ValueError(f"its model_type is {family}, and the families are {', '.join(_OMITTED)}")
    for key in _UNSUPPORTED:
        if stored.get(key):
            raise ValueError(f"it sets {key}, which isotron does not implement")
    names = {name: name for name in _SAME_NAMES} | _GPT2_NAMES
    values = {ours: stored[theirs] for theirs, ours in names.items() if stored.get(theirs) is not None}
    if values.get("hidden_act") == "gelu_pytorch_tanh":
        values["hidden_act"] = "gelu_new"
    # transformers 4 has rope_theta and rope_scaling, and transformers 5 has both in rope_parameters.
    for rope in (stored.get("rope_scaling") or {}, stored.get("rope_parameters") or {}):
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise ValueError(f"its RoPE type is {kind}, which isotron does not implement")
        if "rope_theta" in rope and values.setdefault("rope_theta", rope["rope_theta"]) != rope["rope_theta"]:
            raise ValueError("it gives two different values of rope_theta")
    if missing := [key for key in _shape(0, 0, 0) if key not in values]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    return {"family": family} | _OMITTED[family] | values
