"""Translates nanotron's `model_config` into our `model` keys, and maps our parameter names to nanotron's."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from isotron.config.compat.reader import Keys
from isotron.config.fields import AsNumber, BelowOne, Count, NonNegative, Positive, Several, Whole
from isotron.config.model import ACTIVATION_ALIASES
from isotron.errors import notice
from isotron.roles import Role

Integer = Annotated[int, AsNumber]
_UNSUPPORTED = {"is_mamba_config": "Mamba", "is_llamoe_config": "LlaMoE", "moe_num_experts": "LlaMoE"}
_KERNELS = ("_attn_implementation", "use_cache", "pretraining_tp", "initializer_range")
# Each module of our block maps to nanotron's name for it, its role, and the key that gives it a bias.
_BLOCK = {
    "input_layernorm": ("input_layernorm", Role.NORM_WEIGHT, "bias"),
    **{f"self_attn.{side}_proj": ("attn.qkv_proj", Role.HIDDEN, "attention_bias") for side in "qkv"},
    "self_attn.o_proj": ("attn.o_proj", Role.OUTPUT, "bias"),
    "post_attention_layernorm": ("post_attention_layernorm", Role.NORM_WEIGHT, "bias"),
    **{f"mlp.{side}_proj": ("mlp.gate_up_proj", Role.HIDDEN, "bias") for side in ("gate", "up")},
    "mlp.down_proj": ("mlp.down_proj", Role.OUTPUT, "bias"),
}
_MOE = {
    "mlp.router": ("mlp.router", Role.ROUTER, ""),
    **{
        f"mlp.experts.{side}_proj": ("mlp.experts.merged_gate_up_proj", Role.HIDDEN, "")
        for side in ("gate", "up")
    },
    "mlp.experts.down_proj": ("mlp.experts.merged_down_proj", Role.OUTPUT, ""),
}
_SHARED = {
    **{
        f"mlp.shared_experts.0.{side}_proj": ("mlp.shared_expert.gate_up_proj", Role.HIDDEN, "")
        for side in ("gate", "up")
    },
    "mlp.shared_experts.0.down_proj": ("mlp.shared_expert.down_proj", Role.OUTPUT, ""),
    "mlp.shared_expert_gate": ("mlp.shared_expert_gate", Role.ROUTER, ""),
}
EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
HEAD = "model.lm_head.pp_block.weight"


def model_keys(config: Keys) -> tuple[dict[str, Any], dict[str, Any]]:
    """Translate `model_config` into our `model` keys and our `data` keys."""
    for marker, name in _UNSUPPORTED.items():
        if marker in config:
            config.refuse(
                marker, f"isotron has no {name} model. It reads nanotron's Llama, Qwen2 and Starcoder2"
            )
    kinds = [kind for kind in ("llama", "qwen2", "starcoder2") if config(f"is_{kind}_config", bool)]
    if len(kinds) > 1:
        config.refuse(f"is_{kinds[1]}_config", f"it cannot be set beside is_{kinds[0]}_config")
    config.ignore(*_KERNELS, "bos_token_id", "pad_token_id")
    if kinds == ["starcoder2"]:
        return _starcoder2(config), {}
    model = _llama(config)
    if kinds == ["qwen2"]:
        return _qwen2(config, model)
    config.ignore("attention_bias")
    return model, {}


def _activation(config: Keys, key: str, default: str) -> str:
    name = config(
        key, Literal["silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu"], default
    )
    return ACTIVATION_ALIASES.get(name, name)


def _llama(config: Keys) -> dict[str, Any]:
    heads = config("num_attention_heads", Count, 32)
    z_loss = config("z_loss_coefficient", NonNegative, 1e-4)
    return {
        "family": "llama",
        "hidden_size": config("hidden_size", Count, 4096),
        "intermediate_size": config("intermediate_size", Count, 11_008),
        "num_hidden_layers": config("num_hidden_layers", Several, 32),
        "num_attention_heads": heads,
        "num_key_value_heads": config("num_key_value_heads", Count, heads),
        "max_position_embeddings": config("max_position_embeddings", Count, 2048),
        "vocab_size": config("vocab_size", Annotated[Integer, Field(ge=-1)], 32_000),
        "hidden_act": _activation(config, "hidden_act", "silu"),
        "rms_norm_eps": config("rms_norm_eps", Positive, 1e-6),
        "rope_theta": config("rope_theta", Positive, 10_000.0),
        "rope_scaling": config("rope_scaling", dict),
        "rope_interleaved": config("rope_interleaved", bool, config("interleaved_rotary", bool)),
        "tie_word_embeddings": config("tie_word_embeddings", bool, False),
        "z_loss": z_loss if config("z_loss_enabled", bool, False) else 0.0,
    }


def _qwen2(config: Keys, model: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    config.ignore(
        "_fused_rotary_emb",
        "_fused_rms_norm",
        "_use_qkv_packed",
        "log_attn_probs",
        "ring_attn_heads_k_stride",
    )
    layers = model["num_hidden_layers"]
    window = config("sliding_window_size", Count)
    interval = config("no_rope_layer", Count)
    mask = config("flex_attention_mask", Literal["sliding_window", "document", "sliding_window_document"], "")
    if "sliding_window" in mask and not window:
        config.refuse("flex_attention_mask", f"{mask} needs sliding_window_size")
    model |= {"family": "qwen2", "attention_bias": config("attention_bias", bool, False)}
    model |= {"sliding_window": window, "no_rope_layer_interval": interval}
    if window and interval:
        model["full_attention_layers"] = list(range(interval - 1, layers, interval))
    if factor := config("rope_seq_len_interpolation_factor", Annotated[Positive, Field(ge=1)]):
        if model["rope_scaling"]:
            config.refuse("rope_seq_len_interpolation_factor", "it cannot be combined with rope_scaling")
        model["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    experts = config.section("moe_config")
    if "moe_config" in config:
        model |= _experts(experts, layers)
    masking = config("_use_doc_masking", bool, False)
    return model, {"mask_documents": masking or "document" in mask, "mask_first_tokens": masking}


def _experts(config: Keys, layers: int) -> dict[str, Any]:
    config.choice("token_dispatcher_type", ("alltoall", "allgather"))
    config.ignore("token_dispatcher_type")
    chosen = config("layers", list[Integer], [-1])
    shared = config("enable_shared_expert", bool, False)
    if odd := [layer for layer in chosen if not -1 <= layer < layers]:
        config.refuse("layers", f"there is no layer {odd[0]}")
    width = config("shared_expert_intermediate_size", Count, 5632)
    return {
        "num_experts": config("num_experts", Count, 8),
        "num_experts_per_tok": config("top_k", Count, 2),
        "moe_intermediate_size": config("moe_intermediate_size", Count, 1408),
        "norm_topk_prob": False,
        "router_aux_loss_coef": config("router_aux_loss_coef", NonNegative, 0.01),
        "mlp_only_layers": [layer for layer in range(layers) if -1 not in chosen and layer not in chosen],
        "num_shared_experts": int(shared),
        **({"shared_expert_intermediate_size": width, "shared_expert_gate": True} if shared else {}),
    }


def _starcoder2(config: Keys) -> dict[str, Any]:
    config.ignore("attention_softmax_in_fp32", "scale_attention_softmax_in_fp32")
    rotary = config("use_rotary_embeddings", bool, True)
    grouped = config("grouped_query", bool, False)
    if config("use_position_embeddings", bool, False) == rotary:
        config.refuse(
            "use_position_embeddings", "isotron needs either it or use_rotary_embeddings, and not both"
        )
    if not config("scale_attn_weights", bool, True):
        config.refuse("scale_attn_weights", "isotron always scales attention's scores")
    if config("multi_query", bool, False) and grouped:
        config.refuse("grouped_query", "it excludes multi_query")
    if (kv_heads := config("num_kv_heads", Count)) is None and grouped:
        config.refuse("grouped_query", "it needs num_kv_heads")
    if not grouped:
        config.ignore("num_kv_heads")
    width = config("hidden_size", Count, 2048)
    window = config("sliding_window_size", Count)
    theta = config("rope_theta", Positive, 10_000.0)
    exempt = config("global_attn_layers", list[Whole], [])
    return {
        "family": "starcoder2" if rotary else "gpt2",
        "hidden_size": width,
        "intermediate_size": config("intermediate_size", Count, 4 * width),
        "num_hidden_layers": config("num_hidden_layers", Several, 24),
        "num_attention_heads": config("num_attention_heads", Count, 16),
        "num_key_value_heads": kv_heads if grouped else 1,
        "max_position_embeddings": config("max_position_embeddings", Count, 4096),
        "vocab_size": config("vocab_size", Annotated[Integer, Field(ge=-1)], 49_280),
        "hidden_act": _activation(config, "activation_function", "gelu_pytorch_tanh"),
        "rms_norm_eps": config("layer_norm_epsilon", Positive, 1e-5),
        "rope_theta": theta if rotary else None,
        "sliding_window": window,
        "full_attention_layers": exempt if window else None,
        "tie_word_embeddings": True,
        "bias": True,
        "dropout": config("resid_pdrop", BelowOne, 0.1),
        "attention_dropout": config("attn_pdrop", BelowOne, 0.1),
        "embedding_dropout": config("embd_pdrop", BelowOne, 0.1),
    }


def parameter_names(model: dict[str, Any]) -> dict[str, tuple[str, Role]]:
    """Map each of our parameters to nanotron's name and its role. nanotron fuses some into one matrix."""
    names = {"embed_tokens.weight": (EMBEDDING, Role.EMBEDDING)}
    if not model["tie_word_embeddings"]:
        names["lm_head.weight"] = HEAD, Role.HEAD
    parts = {"norm": ("model.final_layer_norm.pp_block", Role.NORM_WEIGHT, "bias")}
    for layer in range(model["num_hidden_layers"]):
        block = dict(_BLOCK)
        if model.get("num_experts") and layer not in model["mlp_only_layers"]:
            block = {ours: theirs for ours, theirs in block.items() if not ours.startswith("mlp.")}
            block |= _MOE | (_SHARED if model["num_shared_experts"] else {})
        for ours, (theirs, role, bias) in block.items():
            parts[f"layers.{layer}.{ours}"] = f"model.decoder.{layer}.pp_block.{theirs}", role, bias
    for ours, (theirs, role, bias) in parts.items():
        if not (model.get("bias") and ours.endswith("gate_proj")):
            names[f"{ours}.weight"] = f"{theirs}.weight", role
            if model.get(bias, model.get("bias")):
                names[f"{ours}.bias"] = f"{theirs}.bias", Role.BIAS
    return names


def decay_exclusions(optimizer: Keys, model: dict[str, Any]) -> dict[str, Any]:
    """Translate the weight decay exclusions: by role if the patterns match a whole role, or else by name."""
    key = "weight_decay_exclude_named_params"
    names = parameter_names(model)
    exempt = set()
    for pattern in optimizer(key, list[str], []):
        try:
            matched = {ours for ours, (theirs, _) in names.items() if re.match(pattern, theirs)}
        except re.error as error:
            optimizer.refuse(key, f"{pattern} is not a regular expression ({error})")
        if not matched:
            notice(f"{optimizer.path}{key}: {pattern} matches no parameter.")
        exempt |= matched
    decayed = {role for ours, (_, role) in names.items() if ours not in exempt}
    roles = {role for _, role in names.values()} - decayed
    return {
        "no_decay": sorted(roles),
        "no_decay_names": [n for n in names if n in exempt and names[n][1] not in roles],
    }
