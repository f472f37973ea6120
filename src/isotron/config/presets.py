"""Named model shapes."""

import os
from pathlib import Path
from typing import Any

from isotron.config.hugging_face import CONFIG, from_hugging_face, read_json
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
_LLAMA2 = {
    "family": "llama",
    "vocab_size": 32_000,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
_SMOLLM2 = {"family": "llama", "vocab_size": 49_152, "max_position_embeddings": 8192, "rope_theta": 1e5}


def _shape(width: int, layers: int, heads: int, **rest: int) -> dict[str, int]:
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads, **rest}


_RECURRENT_KEYS = (
    *("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
    *("max_loop_iters", "prelude_layers", "kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "v_head_dim"),
    *("num_experts", "num_shared_experts", "num_experts_per_tok", "moe_intermediate_size", "rope_theta"),
    "loop_lora_rank",
)
# All but the first are the variants of the OpenMythos project.
_RECURRENT = {
    "tiny": (None, 128, 4, 2, None, 4, 1, 32, 64, 16, 32, 8, 1, 2, 64, 1e4, 8),
    "1b": (32_000, 2048, 16, 4, 4096, 16, 2, 256, 512, 32, 64, 64, 2, 4, 2048, 5e5, 8),
    "3b": (32_000, 3072, 24, 6, 4096, 16, 2, 384, 768, 32, 96, 64, 2, 4, 4096, 5e5, 8),
    "10b": (32_000, 4096, 32, 8, 8192, 24, 2, 512, 1024, 64, 128, 128, 2, 4, 5632, 5e5, 16),
    "50b": (32_000, 6144, 48, 8, 8192, 32, 3, 512, 1536, 64, 128, 256, 4, 4, 9728, 5e5, 32),
    "100b": (32_000, 8192, 64, 8, 10**6, 32, 4, 512, 2048, 64, 128, 256, 4, 8, 13_568, 1e6, 64),
    "500b": (100_000, 12_288, 96, 16, 10**6, 48, 4, 1024, 3072, 64, 128, 512, 8, 8, 23_040, 1e6, 128),
    "1t": (100_000, 16_384, 128, 16, 10**6, 64, 6, 1024, 4096, 64, 128, 512, 8, 8, 34_560, 2e6, 256),
}


def _recurrent(row: tuple[float | None, ...]) -> dict[str, Any]:
    values: dict[str, Any] = dict(zip(_RECURRENT_KEYS, row, strict=True))
    alike = {"coda_layers": values["prelude_layers"], "qk_nope_head_dim": values["v_head_dim"]}
    return {"family": "recurrent"} | values | alike


PRESETS: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": _QWEN3 | _shape(1024, 28, 16, intermediate_size=3072),
    "qwen3-1.7b": _QWEN3 | _shape(2048, 28, 16, intermediate_size=6144),
    "qwen3-30b-a3b": _QWEN3
    | _shape(2048, 48, 32, num_key_value_heads=4, intermediate_size=6144, moe_intermediate_size=768)
    | {"family": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "tie_word_embeddings": False},
    "smollm2-135m": _SMOLLM2 | _shape(576, 30, 9, num_key_value_heads=3, intermediate_size=1536),
    "llama2-7b": _LLAMA2 | _shape(4096, 32, 32, intermediate_size=11_008),
    "llama2-70b": _LLAMA2 | _shape(8192, 80, 64, num_key_value_heads=8, intermediate_size=28_672),
    "gpt2": _GPT2 | _shape(768, 12, 12),
    "gpt2-medium": _GPT2 | _shape(1024, 24, 16),
    "gpt2-large": _GPT2 | _shape(1280, 36, 20),
    "gpt2-xl": _GPT2 | _shape(1600, 48, 25),
    **{f"recurrent-{size}": _recurrent(row) for size, row in _RECURRENT.items()},
}
PRESETS["recurrent-tiny"]["router_bias_step"] = 0.01  # Its runs are too short for the usual step.
ON_THE_HUB = {
    "HuggingFaceTB/SmolLM2-135M": "smollm2-135m",
    "meta-llama/Llama-2-7b-hf": "llama2-7b",
    "meta-llama/Llama-2-70b-hf": "llama2-70b",
    **{f"openai-community/{name}": name for name in PRESETS if name.startswith("gpt2")},
}
"""This maps a hub id to the preset that has the same model shape."""


def preset_values(preset: str) -> dict[str, Any]:
    """Return the `model` keys that a preset name or the path of a `config.json` sets."""
    if preset in PRESETS:
        return PRESETS[preset]
    path = Path(os.path.expanduser(preset))  # noqa: PTH111
    path = path / CONFIG if path.is_dir() else path
    if not path.is_file():
        hint = suggestion(preset, PRESETS) or f" The presets are: {', '.join(PRESETS)}."
        raise InputError(f"model.preset: {preset} is neither a preset nor a config.json.{hint}")
    try:
        return from_hugging_face(read_json(path))
    except (OSError, ValueError) as error:
        raise InputError(f"model.preset: {path} cannot be used: {error}.") from None
