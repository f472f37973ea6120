"""The model families, and which `model` keys each of them uses.

A family is one record: the decoder's parts, defaults for the `model` keys, and its Hugging Face
architectures. The same record serves import and export.
"""

from typing import Any

from isotron import plugins
from isotron.config.families import gemma, gpt, llama, others, qwen
from isotron.config.families.record import Family as Family
from isotron.config.families.record import HuggingFace as HuggingFace
from isotron.config.fields import either
from isotron.config.model import WHEN_NULL, ModelConfig
from isotron.errors import InputError

_COMMON = WHEN_NULL | {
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
_RECORDS = llama.FAMILIES | qwen.FAMILIES | gpt.FAMILIES | gemma.FAMILIES | others.FAMILIES
# If two architectures fit a model equally well, an export takes the earlier one.
_FAMILIES = {name: _RECORDS[name] for name in ("llama", "smollm3", "qwen2", *plugins.BUILT_IN["family"])}
for _name, _family in _FAMILIES.items():
    plugins.register("family", _name)(_family)

WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "ministral3",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
"""This maps a vision-language `model_type` to that of its text model."""
LAYER_LISTS = ("layers_without_rope", "full_attention_layers", "mlp_only_layers", "linear_attention_layers")
_NOT_LATENT = ["num_key_value_heads", "head_dim", "attention_bias", "partial_rotary_factor", "clip_qkv"]
_ONLY_GQA = ["global_head_dim", "num_global_key_value_heads", "attention_k_eq_v", "num_kv_shared_layers"]
_ONLY_GATED_DELTA = [
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
]


def family_named(name: str | None) -> Family:
    plugins.check("family", name := name or "qwen3", "model.family")
    if not isinstance(family := plugins.get("family", name), Family):
        raise InputError(f"The family {name} must be an isotron.Family, not {type(family).__name__}.")
    return family


def hugging_face_forms(*more_families: str) -> dict[str, tuple[str, HuggingFace]]:
    """Map `model_type` to (family, architecture), for the built-in families and `more_families`."""
    names = dict.fromkeys([*_FAMILIES, *more_families])
    return {form.model_type: (name, form) for name in names for form in family_named(name).hugging_face}


def find_form(model_type: str) -> tuple[str, HuggingFace]:
    """Return the family and the architecture that have this `model_type`, or raise ValueError."""
    if model_type not in (forms := hugging_face_forms()):
        forms = hugging_face_forms(*plugins.names("family"))
    if model_type not in forms:
        raise ValueError(
            f"its model_type is {model_type}, and isotron reads {', '.join(sorted({*forms, *WRAPPERS}))}. "
            "docs/extending.md shows how to add a family"
        )
    return forms[model_type]


def with_defaults(model: ModelConfig) -> dict[str, Any]:
    """Return every key's value, with the family's default where the key is not set and has one."""
    defaults = _COMMON | dict(family_named(model.family).defaults)
    return {key: either(value, defaults.get(key)) for key, value in model}


def unused_keys(model: ModelConfig) -> dict[str, str]:
    """Return the keys of parts that this model lacks, each with the reason. They stay null when stored."""
    family, values, names = family_named(model.family), with_defaults(model), list(ModelConfig.model_fields)

    def span(first: str, last: str) -> list[str]:
        return names[names.index(first) : names.index(last) + 1]

    latent, experts = values["attn_type"] == "mla", values["num_experts"]
    rules = [
        (not family.rotary, "positions are learned", span("rope_theta", "layers_without_rope")),
        (
            not values["sliding_window"],
            "there is no sliding window",
            span("full_attention_layers", "rope_local_base_freq"),
        ),
        (values["attn_type"] != "gqa", f"model.attn_type is {values['attn_type']}", _ONLY_GQA),
        (not values["num_kv_shared_layers"], "model.num_kv_shared_layers is 0", ["use_double_wide_mlp"]),
        (
            not family.linear_attention,
            "the family has no such layers",
            span("linear_attention_layers", "conv_bias"),
        ),
        (family.linear_attention != "gated_delta", "the family has no Gated DeltaNet", _ONLY_GATED_DELTA),
        (family.linear_attention != "short_conv", "the family has no short convolution", ["conv_bias"]),
        (family.looped, "the family is recurrent", ["num_kv_shared_layers", "hidden_size_per_layer_input"]),
        (latent, "model.attn_type is mla", _NOT_LATENT),
        (not latent, f"model.attn_type is {values['attn_type']}", span("kv_lora_rank", "v_head_dim")),
        (not experts, "there are no experts", span("num_experts_per_tok", "router_aux_loss_coef")),
        (family.looped, "only the looped block has experts", ["mlp_only_layers"]),
        (
            not values["num_shared_experts"],
            "model.num_shared_experts is 0",
            ["shared_expert_intermediate_size", "shared_expert_gate"],
        ),
        (not values["router_bias"], "model.router_bias is off", ["router_bias_step"]),
        (not family.looped, "the family is not recurrent", span("prelude_layers", "ponder_cost")),
        (not values["halting"], "model.halting is off", span("act_threshold", "ponder_cost")),
        (values["mup"], "muP sets the initial scales", ["initializer_range"]),
    ]
    return {key: reason for applies, reason, keys in reversed(rules) if applies for key in keys}
