"""The Qwen families, from Qwen2 to the hybrids with Gated DeltaNet."""

from typing import Any

from isotron.config.families.record import Family, HuggingFace, Values, all_but_every_nth, experts, sizes

_QWEN = 151_936, 32_768
_SHARED_EXPERT = {"router": "gate", "shared_experts": "shared_expert"}
_HYBRID_KEYS = {
    "head_dim": 256,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_HYBRID_NAMES = {
    "q_gate": "q_proj",
    "A_log.weight": "A_log",
    "dt_bias.weight": "dt_bias",
    **dict.fromkeys(("conv_q", "conv_k", "conv_v"), "conv1d"),
    **_SHARED_EXPERT,
}
_HYBRID: dict[str, Any] = {
    "full_attention_every": 4,
    "key_names": {"full_attention_every": "full_attention_interval"},
    "other_layers": "linear_attention",
}
_QWEN3_5: dict[str, Any] = _HYBRID | {
    "weight_names": _HYBRID_NAMES | dict.fromkeys(("in_q", "in_k", "in_v"), "in_proj_qkv"),
    "interleaved": {"q_proj": "num_attention_heads"},
    "transformers_4": False,
}
_HYBRID_DEFAULTS = {"partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "rope_theta": 1e6}
_HYBRID_EXPERTS = {"num_experts": 8, "num_shared_experts": 1, "shared_expert_gate": True}


def _experts(count: int, top_k: int, width: int) -> Values:
    return experts(count, top_k, width) | {"norm_topk_prob": False, "mlp_only_layers": ()}


def _hybrid_shape(values: Values) -> Values:
    heads, size = values["num_attention_heads"], values["head_dim"]
    return {
        "linear_attention_layers": all_but_every_nth(4, values),
        "linear_num_key_heads": values["linear_num_value_heads"] or heads,
        "linear_num_value_heads": values["linear_num_key_heads"] or heads,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
    }


def _hybrid(defaults: Values, *forms: HuggingFace) -> Family:
    return Family(
        _HYBRID_DEFAULTS | defaults,
        forms,
        qk_norm=True,
        zero_centered_norm=True,
        attention_gate=True,
        linear_attention="gated_delta",
        derive=_hybrid_shape,
    )


FAMILIES = {
    "qwen2": Family(
        {"attention_bias": True, "shared_expert_gate": True},
        (
            HuggingFace(
                "qwen2", "Qwen2ForCausalLM", sizes(*_QWEN, 22_016, 32), window="listed", gguf="qwen2"
            ),
            HuggingFace(
                "qwen2_moe",
                "Qwen2MoeForCausalLM",
                sizes(*_QWEN, 5632, 16)
                | _experts(60, 4, 1408)
                | {"attention_bias": True, "shared_expert_intermediate_size": 5632},
                key_names={"attention_bias": "qkv_bias"},
                weight_names=_SHARED_EXPERT,
                window="ambiguous",
                shared_expert=True,
                gguf="qwen2moe",
            ),
        ),
        attention_output_bias=False,
    ),
    "qwen3": Family(
        {},
        (
            HuggingFace(
                "qwen3",
                "Qwen3ForCausalLM",
                sizes(*_QWEN, 22_016, 32) | {"head_dim": 128, "attention_bias": False},
                window="listed",
                gguf="qwen3",
            ),
        ),
        qk_norm=True,
    ),
    "qwen3_moe": Family(
        {"num_experts": 8},
        (
            HuggingFace(
                "qwen3_moe",
                "Qwen3MoeForCausalLM",
                sizes(*_QWEN, 6144, 4) | _experts(128, 8, 768) | {"attention_bias": False},
                weight_names={"router": "gate"},
                window="all",
                gguf="qwen3moe",
            ),
        ),
        qk_norm=True,
    ),
    "qwen3_5": _hybrid(
        {},
        HuggingFace(
            "qwen3_5_text",
            "Qwen3_5ForCausalLM",
            sizes(248_320, 32_768, 12_288, 4) | _HYBRID_KEYS,
            gguf="qwen35",
            **_QWEN3_5,
        ),
    ),
    "qwen3_5_moe": _hybrid(
        _HYBRID_EXPERTS,
        HuggingFace(
            "qwen3_5_moe_text",
            "Qwen3_5MoeForCausalLM",
            sizes(248_320, 32_768, ..., 2)
            | _HYBRID_KEYS
            | experts(256, 8, 512)
            | {"shared_expert_intermediate_size": 512},
            shared_expert=True,
            gguf="qwen35moe",
            **_QWEN3_5,
        ),
    ),
    "qwen3_next": _hybrid(
        _HYBRID_EXPERTS,
        HuggingFace(
            "qwen3_next",
            "Qwen3NextForCausalLM",
            sizes(*_QWEN, 5632, 2)
            | _HYBRID_KEYS
            | _experts(512, 10, 512)
            | {"norm_topk_prob": True, "shared_expert_intermediate_size": 512},
            weight_names=_HYBRID_NAMES
            | dict.fromkeys(("in_q", "in_k", "in_v", "in_proj_z"), "in_proj_qkvz")
            | dict.fromkeys(("in_proj_b", "in_proj_a"), "in_proj_ba"),
            interleaved={"q_proj": "num_attention_heads"}
            | dict.fromkeys(("in_proj_qkvz", "in_proj_ba"), "linear_num_key_heads"),
            shared_expert=True,
            **_HYBRID,
        ),
    ),
}
