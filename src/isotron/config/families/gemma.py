"""The Gemma families, which have norms on both sides of each branch and windows on most layers."""

import re
from typing import TYPE_CHECKING, Any

from isotron.config.families.record import Family, HuggingFace, Values, every_nth, experts, sizes

if TYPE_CHECKING:
    from isotron.config.architecture import Architecture

_DEFAULTS = {"hidden_act": "gelu_new", "sliding_window": 512}
_TWO_BASES = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_PARTS: dict[str, Any] = {"norm_placement": "both", "scaled_embedding": True, "needs_bos": True}
# The configs of vision-language checkpoints leave out even the shape, where it is the default.
_KEYS = {
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "head_dim": 256,
    "hidden_act": "gelu_new",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "final_logit_softcapping": 0,
}
_NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_GEMMA4_NAMES = _NAMES | {
    "per_layer_inputs.embedding": "embed_tokens_per_layer",
    "per_layer_inputs.projection": "per_layer_model_projection",
    "per_layer_inputs.norm": "per_layer_projection_norm",
    "per_layer.per_layer_input_gate": "per_layer_input_gate",
    "per_layer.per_layer_projection": "per_layer_projection",
    "per_layer.norm": "post_per_layer_input_norm",
    "side_experts.dense_norm": "post_feedforward_layernorm_1",
    "side_experts.input_norm": "pre_feedforward_layernorm_2",
    "side_experts.output_norm": "post_feedforward_layernorm_2",
    "side_experts.router_norm.weight": "router.scale",
    "side_experts.moe.router": "router.proj",
    "side_experts.moe.router.expert_scale.weight": "router.per_expert_scale",
    "side_experts.moe.experts": "experts",
}
_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_FORM: dict[str, Any] = {"window": "listed", "window_switch": False}
_ACTIVATION = {"hidden_act": "hidden_activation"}


def _read_scale(stored: Values) -> Values:
    return {"attention_multiplier": stored.get("query_pre_attn_scalar", 256) ** -0.5}


def _write_scale(arch: "Architecture", stored: Values) -> Values:
    scalar = round(arch.attention_multiplier**-2) if arch.attention_multiplier else arch.query_size
    return {"attention_multiplier": ..., "query_pre_attn_scalar": scalar}


def _older(model_type: str, class_name: str, keys: Values, **rest: Any) -> HuggingFace:
    return HuggingFace(
        model_type,
        class_name,
        _KEYS | {"attention_multiplier": 0} | keys,
        weight_names=_NAMES,
        heads_divide_width=True,
        only={"use_bidirectional_attention": False},
        read=_read_scale,
        write=_write_scale,
        **_FORM | rest,
    )


def _read_gemma4(stored: Values) -> Values:
    if stored.get("use_bidirectional_attention") == "all":
        raise ValueError('it sets use_bidirectional_attention to "all", which isotron does not implement')
    vocabulary = stored.get("vocab_size", 262_144)
    has_own = stored.get("hidden_size_per_layer_input", 256)
    if has_own and stored.get("vocab_size_per_layer_input", 262_144) != vocabulary:
        raise ValueError("its vocab_size_per_layer_input is not its vocab_size, as isotron needs")
    layers = range(stored.get("num_hidden_layers", 30))
    types = stored.get("layer_types") or [
        "sliding_attention" if (i + 1) % 6 else "full_attention" for i in layers
    ]
    types = [*types[:-1], "full_attention"]
    usual = {"full_attention": _PROPORTIONAL}
    return _global_heads(stored, types) | {
        "layer_types": types,
        "rope_parameters": stored.get("rope_parameters") or usual,
        "num_experts": stored.get("num_experts") if stored.get("enable_moe_block") else 0,
    }


def _global_heads(stored: Values, types: list[str]) -> Values:
    """Read the full layers' heads, which transformers saves layer by layer."""
    if "per_layer_config" not in stored:
        heads = stored.get("num_global_key_value_heads") if stored.get("attention_k_eq_v") else 0
        return {"num_global_key_value_heads": heads or 0}
    given = {int(layer): own for layer, own in (stored["per_layer_config"] or {}).items()}
    last = given.get(len(types) - 1, {})
    wanted: list[Values] = [last if kind == "full_attention" else {} for kind in types]
    if [given.get(i, {}) for i in range(len(types))] != wanted or last.keys() - {
        "head_dim",
        "num_key_value_heads",
    }:
        raise ValueError("its per_layer_config sets more than the heads of all its full-attention layers")
    return {
        "global_head_dim": last.get("head_dim", 0),
        "num_global_key_value_heads": last.get("num_key_value_heads", 0),
    }


def _write_gemma4(arch: "Architecture", stored: Values) -> Values:
    unused = () if arch.num_experts else ("num_experts", "top_k_experts", "moe_intermediate_size")
    return dict.fromkeys(("rope_theta", "rope_scaling", "rope_local_base_freq", *unused), ...) | {
        "enable_moe_block": arch.num_experts > 0,
        "global_head_dim": arch.global_head_dim or arch.head_dim,
        "num_global_key_value_heads": arch.num_global_key_value_heads or None,
        "vocab_size_per_layer_input": arch.vocab_size,
    }


def _is_replaced_by_shared_kv(arch: "Architecture", name: str) -> bool:
    found = re.search(r"layers\.(\d+)\.self_attn\.[kv]_", name)
    return bool(found and arch.kv_source(int(found[1])) is not None)


def _gemma3_shape(values: Values) -> Values:
    """A model that is too shallow for the pattern of six layers gets no window, so that llama.cpp runs it."""
    window = {"sliding_window": 0} if values["num_hidden_layers"] < 6 else {}
    return window | {"full_attention_layers": every_nth(6, values)}


def _gemma4_shape(values: Values) -> Values:
    return {
        "full_attention_layers": tuple(
            sorted({*every_nth(6, values), max(0, values["num_hidden_layers"] - 1)})
        ),
        "global_head_dim": 2 * values["head_dim"],
        "hidden_size_per_layer_input": max(8, values["hidden_size"] // 64 * 8),
    }


FAMILIES = {
    "gemma2": Family(
        _DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        (
            _older(
                "gemma2",
                "Gemma2ForCausalLM",
                sizes(256_000, 8192, 9216, 4)
                | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
                key_names=_ACTIVATION,
                full_attention_every=2,
            ),
        ),
        zero_centered_norm=True,
        derive=lambda values: {"full_attention_layers": every_nth(2, values)},
        **_PARTS,
    ),
    "gemma3": Family(
        _DEFAULTS | _TWO_BASES,
        (
            _older(
                "gemma3_text",
                "Gemma3ForCausalLM",
                sizes(262_208, 131_072, 9216, 4) | {"rope_local_base_freq": 1e4},
                key_names=_ACTIVATION | {"full_attention_every": "sliding_window_pattern"},
                full_attention_every=6,
                rope_theta=1e6,
                gguf="gemma3",
            ),
        ),
        qk_norm=True,
        zero_centered_norm=True,
        derive=_gemma3_shape,
        **_PARTS,
    ),
    "gemma4": Family(
        _DEFAULTS | _TWO_BASES | {"rope_scaling": _PROPORTIONAL, "attention_multiplier": 1.0},
        (
            HuggingFace(
                "gemma4_text",
                "Gemma4ForCausalLM",
                _KEYS
                | sizes(262_144, 131_072, 9216, 4)
                | experts(0, 8, 704, balance=0.0)
                | {
                    "num_hidden_layers": 30,
                    "rope_local_base_freq": 1e4,
                    "global_head_dim": 512,
                    "num_global_key_value_heads": 0,
                    "attention_k_eq_v": False,
                    "num_kv_shared_layers": 0,
                    "use_double_wide_mlp": False,
                    "hidden_size_per_layer_input": 256,
                },
                key_names=_ACTIVATION | {"num_experts_per_tok": "top_k_experts"},
                weight_names=_GEMMA4_NAMES,
                rope_theta=1e6,
                default_window=512,
                full_attention_every=6,
                experts="stacked",
                transformers_4=False,
                read=_read_gemma4,
                write=_write_gemma4,
                unread=_is_replaced_by_shared_kv,
                **_FORM,
            ),
        ),
        qk_norm=True,
        value_norm=True,
        layer_scalar=True,
        experts_beside_mlp=True,
        derive=_gemma4_shape,
        **_PARTS,
    ),
}
