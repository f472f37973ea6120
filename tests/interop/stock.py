"""Small random models of every stock architecture, made by transformers, with awkward shapes."""

import copy
from pathlib import Path

import torch
import transformers

from isotron.config.schema import TokenizerConfig
from isotron.data.vocabulary import fixed_tokenizer

EAGER = {"experts_implementation": "eager", "attn_implementation": "eager"}
SHAPE = {"vocab_size": 263, "hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}
AWKWARD = SHAPE | {"num_key_value_heads": 1, "head_dim": 10, "intermediate_size": 37}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
WINDOW = {"use_sliding_window": True, "sliding_window": 20}
EXTENDED = {"factor": 4.0, "original_max_position_embeddings": 64}


def rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **keys}}


def without(*keys):
    return {key: value for key, value in AWKWARD.items() if key not in keys}


def by_kind(kind, **keys):
    local = {"rope_type": "default", "rope_theta": keys.pop("local", 60.0)}
    return {
        "rope_parameters": {
            "full_attention": rope(kind, **keys)["rope_parameters"],
            "sliding_attention": local,
        }
    }


GROUPED = AWKWARD | {"num_key_value_heads": 2}
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
GEMMA4 = GROUPED | {"sliding_window": 20, "global_head_dim": 16, "final_logit_softcapping": 3.0}
HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
}
LATENT = {
    "kv_lora_rank": 9,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 5,
    "v_head_dim": 7,
    "num_key_value_heads": 4,
}
DEEPSEEK = (
    without("head_dim")
    | LATENT
    | {"moe_intermediate_size": 11, "num_experts_per_tok": 3, "rms_norm_eps": 0.01}
)
CASES = {
    "llama": AWKWARD | rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **EXTENDED),
    "llama with biases": AWKWARD | {"attention_bias": True, "mlp_bias": True} | rope("linear", factor=2.5),
    "mistral": AWKWARD | {"sliding_window": 20},
    "qwen2": AWKWARD | WINDOW | {"max_window_layers": 1} | rope("yarn", **EXTENDED),
    "qwen3": AWKWARD | rope("yarn", beta_fast=8, mscale=1.0, mscale_all_dim=0.5, truncate=False, **EXTENDED),
    "qwen3 with windows": AWKWARD | WINDOW | {"layer_types": ["sliding_attention", *["full_attention"] * 2]},
    "qwen2_moe": AWKWARD
    | EXPERTS
    | {"head_dim": 6, "shared_expert_intermediate_size": 13, "decoder_sparse_step": 2},
    "qwen3_moe": AWKWARD | EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_moe with a window": AWKWARD | EXPERTS | WINDOW,
    "smollm3": AWKWARD | {"no_rope_layer_interval": 2},
    "smollm3 with windows": AWKWARD | WINDOW | {"no_rope_layers": [0, 1, 1]},
    "starcoder2": AWKWARD | {"sliding_window": 20},
    "starcoder2 without biases": AWKWARD | {"use_bias": False},
    "gpt2": SHAPE | {"n_inner": 37},
    "gemma2": GROUPED
    | {
        "sliding_window": 20,
        "query_pre_attn_scalar": 3,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": GROUPED | MIXED | {"query_pre_attn_scalar": 7} | by_kind("linear", factor=8.0),
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"],
    }
    | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 6},
    "gemma4_text with experts": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 11},
    "qwen3_5_text": GROUPED | HYBRID,
    "qwen3_5_moe_text": without("intermediate_size")
    | HYBRID
    | EXPERTS
    | {"shared_expert_intermediate_size": 13},
    "qwen3_next": GROUPED
    | HYBRID
    | EXPERTS
    | {"shared_expert_intermediate_size": 13, "mlp_only_layers": [1]},
    "gpt_oss": GROUPED | {"sliding_window": 20, "num_local_experts": 5, "num_experts_per_tok": 2},
    "phi3": GROUPED | {"sliding_window": 20},
    "phi3 with LongRoPE": without("head_dim")
    | {"hidden_size": 32, "original_max_position_embeddings": 64}
    | rope("longrope", partial_rotary_factor=0.75, short_factor=[1.0, 1.5, 2.0], long_factor=[3.0, 5.0, 9.0]),
    "lfm2": without("head_dim")
    | {"full_attn_idxs": [1], "block_multiple_of": 7, "block_ffn_dim_multiplier": 1.5},
    "lfm2 with biases": without("head_dim") | {"full_attn_idxs": [2], "conv_bias": True, "conv_L_cache": 5},
    "granite": without("head_dim") | MULTIPLIERS | {"attention_bias": True},
    "granitemoehybrid": without("head_dim")
    | MULTIPLIERS
    | {
        "layer_types": ["attention"] * 3,
        "num_local_experts": 0,
        "shared_intermediate_size": 29,
        "mamba_n_heads": 1,
    }
    | {"position_embedding_type": "nope"},
    "olmo2": GROUPED | {"attention_bias": True},
    "olmo3": GROUPED | MIXED | by_kind("yarn", local=500.0, **EXTENDED),
    "olmoe": without("head_dim") | {"num_experts": 5, "num_experts_per_tok": 2, "clip_qkv": 1.2},
    "ministral3": GROUPED
    | rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3, **EXTENDED),
    "gpt_neox": SHAPE | {"intermediate_size": 37, "hidden_size": 32, "rotary_pct": 0.5},
    "gpt_neox in sequence": SHAPE
    | {"intermediate_size": 37, "hidden_size": 32, "use_parallel_residual": False},
    "mixtral": GROUPED | {"sliding_window": 20, "num_local_experts": 5},
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 13, "n_routed_experts": 12, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
    | {"n_shared_experts": 2}
    | rope("yarn", mscale=0.7, mscale_all_dim=1.3, **EXTENDED),
    "deepseek_v3 as Moonlight": DEEPSEEK
    | {"q_lora_rank": None, "n_routed_experts": 5, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    | {"norm_topk_prob": False, "rope_interleave": False},
}


def stock_config(case, tied=True, **keys):
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "max_position_embeddings": 256}
    keys = copy.deepcopy(CASES[case] | ids | keys)
    if case.startswith("gemma4"):
        keys["vocab_size_per_layer_input"] = keys["vocab_size"]
    return transformers.AutoConfig.for_model(case.split()[0], **keys, tie_word_embeddings=tied)


def randomised(model):
    for name, tensor in model.state_dict().items():
        is_zero_centered = name.endswith("norm.weight") and not tensor.any()
        tensor.copy_(torch.randn_like(tensor) * 0.2 + (tensor.ndim == 1 and not is_zero_centered))
        if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            tensor.mul_(len(tensor) ** -0.5)  # It has no other scale for its scores.
        if name.endswith("A_log"):  # Otherwise Gated DeltaNet would forget everything within a few tokens.
            tensor.copy_(torch.linspace(-5, -1, len(tensor)))
    return model.eval()


def stock_model(case, tied=True, seed=0, **keys):
    torch.manual_seed(seed)
    return randomised(
        transformers.AutoModelForCausalLM.from_config(stock_config(case, tied, **keys), **EAGER)
    )


def write_base(folder, case, tied=True, **keys):
    """One that reads bytes, with no spare id."""
    (model := stock_model(case, tied, vocab_size=257, eos_token_id=256, **keys)).save_pretrained(folder)
    fixed_tokenizer(TokenizerConfig(name="bytes")).save(Path(folder))
    return model


def in_transformers(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **EAGER | options
    )
    assert not any(report.values())
    return model
