"""The families with LayerNorm, biases and a plain GELU MLP."""

from typing import TYPE_CHECKING

from isotron.config.families.record import Family, HuggingFace, Values, sizes

if TYPE_CHECKING:
    from isotron.config.architecture import Architecture

_GELU = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5}
_CLASSIC = _GELU | {"bias": True, "mlp_type": "plain", "norm_type": "layer_norm"}
_CLASSIC_MLP = {"up_proj": "c_fc", "down_proj": "c_proj"}


def _read_neox(stored: Values) -> Values:
    older = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
    return {key: stored[name] for key, name in older.items() if name in stored}


def _write_neox(arch: "Architecture", stored: Values) -> Values:
    return {"rotary_emb_base": stored["rope_theta"], "rotary_pct": arch.partial_rotary_factor}


FAMILIES = {
    "starcoder2": Family(
        _CLASSIC,
        (
            HuggingFace(
                "starcoder2",
                "Starcoder2ForCausalLM",
                sizes(49_152, 4096, 12_288, 2)
                | _GELU
                | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
                | {"initializer_range": 0.018042},
                key_names={
                    "rms_norm_eps": "norm_epsilon",
                    "attention_bias": "use_bias",
                    "mlp_bias": "use_bias",
                },
                weight_names=_CLASSIC_MLP,
                window="all",
                default_window=None,
                window_switch=False,
            ),
        ),
    ),
    "gpt2": Family(
        _CLASSIC,
        (
            HuggingFace(
                "gpt2",
                "GPT2LMHeadModel",
                sizes(50_257, 1024, None, None)
                | _GELU
                | {"tie_word_embeddings": True, "num_key_value_heads": ..., "head_dim": ...},
                key_names={
                    "hidden_size": "n_embd",
                    "num_hidden_layers": "n_layer",
                    "num_attention_heads": "n_head",
                    "intermediate_size": "n_inner",
                    "max_position_embeddings": "n_positions",
                    "hidden_act": "activation_function",
                    "rms_norm_eps": "layer_norm_epsilon",
                },
                weight_names={
                    "embed_tokens": "wte",
                    "embed_positions": "wpe",
                    "layers": "h",
                    "input_layernorm": "ln_1",
                    "post_attention_layernorm": "ln_2",
                    "norm": "ln_f",
                    "self_attn": "attn",
                    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "c_attn"),
                    "o_proj": "c_proj",
                    **_CLASSIC_MLP,
                },
                prefix="transformer.",
                transposed=True,
                dropout_names={
                    "attention_dropout": "attn_pdrop",
                    "embedding_dropout": "embd_pdrop",
                    "dropout": "resid_pdrop",
                },
                heads_divide_width=True,
            ),
        ),
        rotary=False,
    ),
    "gpt_neox": Family(
        _CLASSIC | {"hidden_act": "gelu", "partial_rotary_factor": 0.25, "use_parallel_residual": True},
        (
            HuggingFace(
                "gpt_neox",
                "GPTNeoXForCausalLM",
                sizes(50_432, 2048, 24_576, ...)
                | {"head_dim": ..., "hidden_act": "gelu", "rms_norm_eps": 1e-5, "attention_bias": True}
                | {"partial_rotary_factor": 0.25, "use_parallel_residual": True},
                key_names={"rms_norm_eps": "layer_norm_eps"},
                weight_names={
                    "embed_tokens": "embed_in",
                    "lm_head": "embed_out",
                    "norm": "final_layer_norm",
                    "self_attn": "attention",
                    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "query_key_value"),
                    "o_proj": "dense",
                    "up_proj": "dense_h_to_4h",
                    "down_proj": "dense_4h_to_h",
                },
                prefix="gpt_neox.",
                dropout_names={"attention_dropout": "attention_dropout", "dropout": "hidden_dropout"},
                heads_divide_width=True,
                interleaved={"query_key_value": "num_attention_heads"},
                read=_read_neox,
                write=_write_neox,
            ),
        ),
    ),
}
