"""The families that have a design of their own: OLMo, gpt-oss, LFM2, DeepSeek-V3 and recurrent depth."""

import math
import re
from typing import TYPE_CHECKING, Any

from isotron.config.families.record import (
    Family,
    HuggingFace,
    Values,
    all_but_every_nth,
    every_nth,
    experts,
    rope_of,
    sizes,
    with_rope,
)

if TYPE_CHECKING:
    from isotron.config.architecture import Architecture

_EPS = {"rms_norm_eps": 1e-5}
_OLMO_KEYS = sizes(50_304, 2048, 11_008, None) | _EPS | {"attention_bias": False}
_OLMO_NAMES = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_OLMO_NORMS: dict[str, Any] = {"qk_norm": True, "qk_norm_spans_heads": True}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _read_gpt_oss(stored: Values) -> Values:
    changes: Values = {} if rope_of(stored) else {"rope_parameters": _GPT_OSS_ROPE}
    # The released configs say 0.9, which would swamp the loss. transformers applies it only on request.
    if not stored.get("output_router_logits"):
        changes["router_aux_loss_coef"] = min(stored.get("router_aux_loss_coef", 0.001), 0.001)
    return changes


def _read_lfm2(stored: Values) -> Values:
    inner = stored.get("block_ff_dim") or stored.get("intermediate_size", 12_288)
    if stored.get("block_auto_adjust_ff_dim", True):
        inner = int(2 * inner / 3)
        if (multiplier := stored.get("block_ffn_dim_multiplier", 1.0)) is not None:
            inner = int(multiplier * inner)
            inner += -inner % stored.get("block_multiple_of", 256)
    layers, full = range(stored.get("num_hidden_layers") or 0), stored.get("full_attn_idxs")
    types = ["full_attention" if full is None or i in full else "conv" for i in layers]
    return {
        "intermediate_size": inner,
        "layer_types": stored.get("layer_types") or types,
        "tie_word_embeddings": stored.get("tie_embedding", stored.get("tie_word_embeddings", True)),
    }


def _read_deepseek(stored: Values) -> Values:
    if not (shared := stored.get("n_shared_experts", 1)):
        raise ValueError("it sets n_shared_experts to 0, which isotron does not implement")
    rope, scale = rope_of(stored), 0.0
    if rope.get("rope_type", rope.get("type", "default")) != "default" and rope.get("mscale_all_dim"):
        size = stored.get("qk_nope_head_dim", 128) + stored.get("qk_rope_head_dim", 64)
        scale = size**-0.5 * (1 + rope["mscale_all_dim"] * math.log(rope["factor"]) / 10) ** 2
    dense = min(stored.get("first_k_dense_replace", 3), stored.get("num_hidden_layers") or 0)
    return {
        "attention_multiplier": scale,
        "mlp_only_layers": list(range(dense)),
        "shared_expert_intermediate_size": shared * stored.get("moe_intermediate_size", 2048),
        # transformers neither moves the router's bias nor has a balance loss.
        "router_bias_step": 0.0,
    }


def _write_deepseek(arch: "Architecture", stored: Values) -> Values:
    ours = ("attention_multiplier", "mlp_only_layers", "shared_expert_intermediate_size", "router_bias_step")
    changes: Values = dict.fromkeys((*ours, "decoder_sparse_step"), ...) | {
        "first_k_dense_replace": len(arch.mlp_only_layers),
        "n_shared_experts": max(1, arch.shared_expert_intermediate_size // arch.moe_intermediate_size),
        "num_key_value_heads": arch.num_attention_heads,
        "num_nextn_predict_layers": 0,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    if arch.attention_multiplier and (slope := math.log(arch.rope_scaling.factor) / 10):
        overall = math.sqrt(arch.attention_multiplier * arch.query_size**0.5)
        own = overall * (arch.rope_scaling.attention_factor or 1 + slope)
        changes |= with_rope(
            stored, mscale=round((own - 1) / slope, 12), mscale_all_dim=round((overall - 1) / slope, 12)
        )
    return changes


def _is_multi_token_prediction(arch: "Architecture", name: str) -> bool:
    found = re.search(r"layers\.(\d+)\.", name)
    return bool(found and int(found[1]) == arch.num_hidden_layers)


FAMILIES = {
    "olmo2": Family(
        {"rope_theta": 5e5},
        (HuggingFace("olmo2", "Olmo2ForCausalLM", _OLMO_KEYS, weight_names=_OLMO_NAMES),),
        norm_placement="after",
        **_OLMO_NORMS,
    ),
    "olmo3": Family(
        {"rope_theta": 5e5, "sliding_window": 4096},
        (
            HuggingFace(
                "olmo3",
                "Olmo3ForCausalLM",
                _OLMO_KEYS | {"rope_local_base_freq": 5e5},
                weight_names=_OLMO_NAMES,
                rope_theta=5e5,
                window="listed",
                window_switch=False,
                full_attention_every=4,
                read=lambda stored: {"rope_local_base_freq": stored.get("rope_theta", 5e5)},
                write=lambda arch, stored: {"rope_local_base_freq": ...},
            ),
        ),
        norm_placement="after",
        derive=lambda values: {
            "full_attention_layers": every_nth(4, values),
            "rope_local_base_freq": values["rope_theta"],
        },
        **_OLMO_NORMS,
    ),
    "olmoe": Family(
        _EPS | {"num_experts": 8, "norm_topk_prob": False},
        (
            HuggingFace(
                "olmoe",
                "OlmoeForCausalLM",
                _OLMO_KEYS
                | sizes(50_304, 4096, ..., None)
                | experts(64, 8, 2048, balance=0.01)
                | {"head_dim": ..., "norm_topk_prob": False, "clip_qkv": 0},
                key_names={"moe_intermediate_size": "intermediate_size"},
                weight_names={"router": "gate"},
            ),
        ),
        **_OLMO_NORMS,
    ),
    "gpt_oss": Family(
        _EPS
        | {"rope_theta": 150_000.0, "sliding_window": 128, "attention_bias": True}
        | {"num_experts": 8, "swiglu_limit": 7.0},
        (
            HuggingFace(
                "gpt_oss",
                "GptOssForCausalLM",
                sizes(201_088, 131_072, ..., 8)
                | _EPS
                | experts(128, 4, 2880)
                | {"head_dim": 64, "hidden_act": ..., "attention_bias": True, "swiglu_limit": 7.0},
                key_names={"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
                weight_names={"sinks.weight": "sinks"},
                rope_theta=150_000.0,
                window="listed",
                default_window=128,
                window_switch=False,
                full_attention_every=2,
                interleaved=dict.fromkeys(("gate_up_proj", "gate_up_proj_bias"), "moe_intermediate_size"),
                experts="transposed",
                only={"swiglu_alpha": 1.702},
                read=_read_gpt_oss,
                # An export states even plain RoPE, or transformers would add its default YaRN.
                write=lambda arch, stored: {"rope_scaling": arch.rope_scaling.own_keys()},
            ),
        ),
        attention_sinks=True,
        expert_bias=True,
        derive=lambda values: {"full_attention_layers": every_nth(2, values)},
    ),
    "lfm2": Family(
        _EPS | {"rope_theta": 1e6, "linear_conv_kernel_dim": 3},
        (
            HuggingFace(
                "lfm2",
                "Lfm2ForCausalLM",
                sizes(65_536, 128_000, 12_288, 8)
                | _EPS
                | {"hidden_act": ..., "linear_conv_kernel_dim": 3, "conv_bias": False},
                key_names={"rms_norm_eps": "norm_eps", "linear_conv_kernel_dim": "conv_L_cache"},
                weight_names={
                    "norm": "embedding_norm",
                    "input_layernorm": "operator_norm",
                    "post_attention_layernorm": "ffn_norm",
                    "q_norm": "q_layernorm",
                    "k_norm": "k_layernorm",
                    "o_proj": "out_proj",
                    "linear_attn": "conv",
                    **dict.fromkeys(("in_gate", "out_gate", "in_value"), "in_proj"),
                    "mlp": "feed_forward",
                    "gate_proj": "w1",
                    "up_proj": "w3",
                    "down_proj": "w2",
                },
                dropout_names={},
                rope_theta=1e6,
                other_layers="conv",
                read=_read_lfm2,
                write=lambda arch, stored: {"block_auto_adjust_ff_dim": False},
            ),
        ),
        qk_norm=True,
        linear_attention="short_conv",
        derive=lambda values: {"linear_attention_layers": all_but_every_nth(3, values)},
    ),
    "deepseek_v3": Family(
        {"attn_type": "mla", "rope_interleaved": True, "routed_scaling_factor": 2.5}
        | {"num_experts": 8, "num_shared_experts": 1, "router_bias": True},
        (
            HuggingFace(
                "deepseek_v3",
                "DeepseekV3ForCausalLM",
                sizes(129_280, 4096, 18_432, ...)
                | experts(256, 8, 2048)
                | {"head_dim": ..., "router_aux_loss_coef": ..., "router_bias_step": 0.0}
                | {"kv_lora_rank": 512, "q_lora_rank": 1536, "rope_interleaved": True}
                | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
                | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
                | {"attention_multiplier": 0, "mlp_only_layers": (), "shared_expert_intermediate_size": 2048},
                key_names={"num_experts": "n_routed_experts", "rope_interleaved": "rope_interleave"},
                weight_names={
                    "q_down": "q_a_proj",
                    "q_norm": "q_a_layernorm",
                    **dict.fromkeys(("q_up_nope", "q_up_rope"), "q_b_proj"),
                    **dict.fromkeys(("q_nope", "q_rope"), "q_proj"),
                    "kv_down": "kv_a_proj_with_mqa",
                    "kv_norm": "kv_a_layernorm",
                    "kv_up": "kv_b_proj",
                    "router": "gate",
                    "choice_bias": "e_score_correction_bias",
                    "shared_experts.0": "shared_experts",
                },
                shared_expert=True,
                interleaved=dict.fromkeys(("q_b_proj", "q_proj"), "num_attention_heads"),
                only={"attention_bias": False, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
                | {"moe_layer_freq": 1},
                read=_read_deepseek,
                write=_write_deepseek,
                unread=_is_multi_token_prediction,
            ),
        ),
        latent_norm_eps=1e-6,
        sigmoid_router=True,
        derive=lambda values: {
            "mlp_only_layers": (0,) * (values["num_hidden_layers"] > 1),
            "shared_expert_intermediate_size": values["moe_intermediate_size"],
        },
    ),
    "recurrent": Family(
        {
            "rope_theta": 5e5,
            "rope_interleaved": True,
            "attn_type": "mla",
            "num_experts": 64,
            "num_experts_per_tok": 4,
            "num_shared_experts": 2,
            "router_bias": True,
            "init_output": "plain",
        },
        looped=True,
    ),
}
