"""The families whose block is Llama's, or differs from it in a few settings."""

import json
from typing import TYPE_CHECKING

from isotron.config.families.record import (
    NO_BIASES,
    Family,
    HuggingFace,
    Values,
    experts,
    rope_of,
    sizes,
    with_rope,
)
from isotron.config.model import ORIGINAL_LENGTH

if TYPE_CHECKING:
    from isotron.config.architecture import Architecture

_EPS = {"rms_norm_eps": 1e-5}
_MULTIPLIERS = dict.fromkeys(
    ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"), 1.0
)
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "factor": 16.0,
    ORIGINAL_LENGTH: 16_384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _read_ministral3(stored: Values) -> Values:
    rope = rope_of(stored) or _MINISTRAL_ROPE
    beta, positions = rope.get("llama_4_scaling_beta") or 0, stored.get("max_position_embeddings")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if beta and kind in ("default", "linear") and rope.get(ORIGINAL_LENGTH, positions) != positions:
        raise ValueError(f"it sets llama_4_scaling_beta with a length of its own and the RoPE type {kind}")
    return {"llama_4_scaling_beta": beta} | ({} if rope_of(stored) else {"rope_parameters": rope})


def _write_ministral3(arch: "Architecture", stored: Values) -> Values:
    more = {"llama_4_scaling_beta": float(arch.llama_4_scaling_beta), ORIGINAL_LENGTH: arch.unscaled_length}
    return with_rope(stored, **more) | {"llama_4_scaling_beta": ...}


def _read_phi3(stored: Values) -> Values:
    rope = dict(stored.get("rope_parameters") or {}) | rope_of(stored)
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "longrope", "su", "yarn"):  # The last two are older names of longrope.
        raise ValueError(f"its RoPE type is {kind}, and Phi-3 has only longrope")
    rope |= {
        "rope_type": kind if kind == "default" else "longrope",
        ORIGINAL_LENGTH: stored.get(ORIGINAL_LENGTH, 4096),
    }
    return {"rope_scaling": None, "rope_parameters": rope}


def _write_phi3(arch: "Architecture", stored: Values) -> Values:
    changes: Values = {ORIGINAL_LENGTH: arch.unscaled_length}
    scaling, implied = arch.rope_scaling, arch.max_position_embeddings / arch.unscaled_length
    if scaling.rope_type == "longrope" and not scaling.attention_factor and scaling.factor == implied:
        # transformers 4 takes exactly these three keys.
        factors = {key: list(getattr(scaling, key)) for key in ("short_factor", "long_factor")}
        changes["rope_scaling"] = {"type": "longrope"} | factors
    return changes


def _read_granite_hybrid(stored: Values) -> Values:
    if set(stored.get("layer_types") or ["mamba"]) - {"attention", "full_attention"}:
        raise ValueError("its layer_types have Mamba-2 layers, which isotron does not implement")
    if (count := stored.get("num_local_experts", 8)) != 0:
        raise ValueError(
            f"it sets num_local_experts to {json.dumps(count)}, which isotron does not implement"
        )
    has_rope = stored.get("position_embedding_type") == "rope"
    return {"layer_types": None, "no_rope_layer_interval": 0 if has_rope else 1}


def _write_granite(arch: "Architecture", stored: Values) -> Values:
    return {"attention_multiplier": arch.attention_multiplier or arch.query_size**-0.5}


def _write_granite_hybrid(arch: "Architecture", stored: Values) -> Values:
    return _write_granite(arch, stored) | {
        "intermediate_size": arch.intermediate_size,
        "layer_types": ["attention"] * arch.num_hidden_layers,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "position_embedding_type": "rope" if arch.has_rope(0) else "nope",
        "no_rope_layer_interval": ...,
        "mamba_n_heads": 1,  # transformers checks that it divides the width, although no layer uses it.
    }


FAMILIES = {
    "llama": Family(
        {"rms_norm_eps": 1e-5},
        (
            HuggingFace("llama", "LlamaForCausalLM", NO_BIASES, heads_divide_width=True, gguf="llama"),
            HuggingFace(
                "mistral",
                "MistralForCausalLM",
                sizes(32_000, 131_072, 14_336, 8),
                window="all",
                window_switch=False,
                gguf="llama",
            ),
        ),
    ),
    "smollm3": Family(
        {"no_rope_layer_interval": 4, "rope_theta": 2e6},
        (
            HuggingFace(
                "smollm3",
                "SmolLM3ForCausalLM",
                sizes(128_256, 32_768, 11_008, 4) | NO_BIASES | {"tie_word_embeddings": True},
                rope_theta=2e6,
                skips_rope=True,
                window="listed",
                default_window=None,
                gguf="smollm3",
            ),
        ),
    ),
    "ministral3": Family(
        _EPS | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1},
        (
            HuggingFace(
                "ministral3",
                "Ministral3ForCausalLM",
                sizes(131_072, 262_144, 14_336, 8) | _EPS | {"head_dim": 128, "llama_4_scaling_beta": 0},
                rope_theta=1e6,
                window="all",
                default_window=None,
                window_switch=False,
                transformers_4=False,
                read=_read_ministral3,
                write=_write_ministral3,
            ),
        ),
    ),
    "mixtral": Family(
        _EPS | {"rope_theta": 1e6, "num_experts": 8},
        (
            HuggingFace(
                "mixtral",
                "MixtralForCausalLM",
                sizes(32_000, 131_072, ..., 8) | _EPS | experts(8, 2, 14_336),
                key_names={"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
                weight_names={
                    "mlp": "block_sparse_moe",
                    "router": "gate",
                    "gate_proj": "w1",
                    "up_proj": "w3",
                    "down_proj": "w2",
                },
                stacked_names={"router": "gate"},
                rope_theta=1e6,
                window="all",
                default_window=None,
                window_switch=False,
                only={"router_jitter_noise": 0},
            ),
        ),
    ),
    "phi3": Family(
        _EPS,
        (
            HuggingFace(
                "phi3",
                "Phi3ForCausalLM",
                sizes(32_064, 4096, 8192, None) | _EPS | {"partial_rotary_factor": 1.0},
                weight_names=dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
                | dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
                dropout_names={"attention_dropout": "attention_dropout", "dropout": "resid_pdrop"},
                window="all",
                default_window=None,
                window_switch=False,
                gguf="phi3",
                read=_read_phi3,
                write=_write_phi3,
            ),
        ),
    ),
    "granite": Family(
        _EPS | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 4.0},
        (
            HuggingFace(
                "granite",
                "GraniteForCausalLM",
                NO_BIASES | _MULTIPLIERS,
                gguf="granite",
                write=_write_granite,
            ),
            HuggingFace(
                "granitemoehybrid",
                "GraniteMoeHybridForCausalLM",
                _MULTIPLIERS
                | {"intermediate_size": 1024, "attention_bias": False, "no_rope_layer_interval": 0},
                key_names={"intermediate_size": "shared_intermediate_size"},
                weight_names={"mlp": "shared_mlp", "down_proj": "output_linear"}
                | dict.fromkeys(("gate_proj", "up_proj"), "input_linear"),
                gguf="granite",
                read=_read_granite_hybrid,
                write=_write_granite_hybrid,
            ),
        ),
        derive=lambda values: {"attention_multiplier": 1 / values["head_dim"]},
    ),
}
