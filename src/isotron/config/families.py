"""A family is a choice among the decoder's parts, and defaults for the `model` keys."""

from dataclasses import dataclass, field
from typing import Any

from isotron.config.fields import either
from isotron.config.model import ModelConfig


@dataclass(frozen=True)
class Parts:
    rotary: bool = True
    layer_norm: bool = False
    qk_norm: bool = False
    gated_mlp: bool = True
    attention_output_bias: bool = True
    """Whether `attention_bias` reaches the output projection too."""
    looped: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)


_COMMON = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "bias": False,
    "rope_theta": 10_000.0,
    "rope_interleaved": False,
    "no_rope_layer_interval": 0,
    "layers_without_rope": (),
    "sliding_window": 0,
    "full_attention_layers": (),
    "attn_type": "gqa",
    "num_experts": 0,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "mlp_only_layers": (),
    "num_shared_experts": 0,
    "shared_expert_gate": False,
    "router_bias": False,
    "router_bias_step": 1e-3,
    "prelude_layers": 2,
    "coda_layers": 2,
    "loop_counts": (),
    "loop_lora_rank": 16,
    "halting": True,
    "act_threshold": 0.99,
    "ponder_cost": 0.0,
    "initializer_range": 0.02,
    "mup": False,
}
_CLASSIC = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "bias": True}
_RECURRENT = {
    "rope_theta": 5e5,
    "rope_interleaved": True,
    "attn_type": "mla",
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "num_shared_experts": 2,
    "router_bias": True,
    "init_output": "plain",
}

FAMILIES = {
    "qwen3": Parts(qk_norm=True),
    "qwen3_moe": Parts(qk_norm=True, defaults={"num_experts": 8}),
    "qwen2": Parts(
        attention_output_bias=False, defaults={"attention_bias": True, "shared_expert_gate": True}
    ),
    "llama": Parts(defaults={"rms_norm_eps": 1e-5}),
    "smollm3": Parts(defaults={"no_rope_layer_interval": 4, "rope_theta": 2e6}),
    "starcoder2": Parts(layer_norm=True, gated_mlp=False, defaults=_CLASSIC),
    "gpt2": Parts(rotary=False, layer_norm=True, gated_mlp=False, defaults=_CLASSIC),
    "recurrent": Parts(looped=True, defaults=_RECURRENT),
}

LAYER_LISTS = ("layers_without_rope", "full_attention_layers", "mlp_only_layers")


def parts_of(model: ModelConfig) -> Parts:
    return FAMILIES[model.family or "qwen3"]


def with_defaults(model: ModelConfig) -> dict[str, Any]:
    """Every key's value, with the family's default where it is open and has one."""
    defaults = _COMMON | parts_of(model).defaults
    return {key: either(value, defaults.get(key)) for key, value in model}


def unused_keys(model: ModelConfig) -> dict[str, str]:
    """The keys of parts that this model lacks, each with the reason. They stay null in a resolved config."""
    parts, values, names = parts_of(model), with_defaults(model), list(ModelConfig.model_fields)

    def span(first: str, last: str) -> list[str]:
        return names[names.index(first) : names.index(last) + 1]

    latent, experts = values["attn_type"] == "mla", values["num_experts"]
    rules = [
        (not parts.rotary, "positions are learned", span("rope_theta", "layers_without_rope")),
        (not values["sliding_window"], "there is no sliding window", ["full_attention_layers"]),
        (latent, "model.attn_type is mla", ["num_key_value_heads", "head_dim", "attention_bias"]),
        (not latent, "model.attn_type is gqa", span("kv_lora_rank", "v_head_dim")),
        (not experts, "there are no experts", span("num_experts_per_tok", "router_aux_loss_coef")),
        (parts.looped, "only the looped block has experts", ["mlp_only_layers"]),
        (
            not values["num_shared_experts"],
            "model.num_shared_experts is 0",
            ["shared_expert_intermediate_size", "shared_expert_gate"],
        ),
        (not values["router_bias"], "model.router_bias is off", ["router_bias_step"]),
        (not parts.looped, "the family is not recurrent", span("prelude_layers", "ponder_cost")),
        (not values["halting"], "model.halting is off", span("act_threshold", "ponder_cost")),
        (values["mup"], "muP sets the initial scales", ["initializer_range"]),
    ]
    return {key: reason for applies, reason, keys in reversed(rules) if applies for key in keys}
