"""The model families, and which `model` keys each of them uses.

A family is one record: the decoder's parts, defaults for the `model` keys, and its Hugging Face
architectures. The same record serves import and export.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from isotron import plugins
from isotron.config.fields import either
from isotron.config.model import ModelConfig
from isotron.errors import InputError, suggestion

_KEYS = {
    "vocab_size": 32_000,
    "max_position_embeddings": 2048,
    "intermediate_size": 11_008,
    "num_key_value_heads": None,
    "head_dim": None,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.02,
}


@dataclass(frozen=True)
class HuggingFace:
    """An architecture of transformers, described by how it differs from Llama."""

    model_type: str
    class_name: str
    keys: Mapping[str, Any] = field(default_factory=dict)
    """These are the `model` keys that differ from Llama's, with the default if `config.json` omits one."""
    key_names: Mapping[str, str] = field(default_factory=dict)
    """This maps a `model` key to its name in `config.json`, where that differs."""
    weight_names: Mapping[str, str] = field(default_factory=dict)
    """This renames parts of our parameter names. Tensors that get the same name are concatenated."""
    prefix: str = "model."
    transposed: bool = False
    """If true, the blocks' matrices are stored as (inputs, outputs), as in GPT-2's Conv1D."""
    dropout_names: Mapping[str, str] = field(
        default_factory=lambda: {"attention_dropout": "attention_dropout"}
    )
    """This maps the dropout keys to their names, which an export writes and an import ignores."""
    rope_theta: float = 1e4
    skips_rope: bool = False
    """If true, `config.json` can list layers that have no rotary positions."""
    window: Literal["all", "listed", "ambiguous"] | None = None
    """This says which layers a sliding window applies to. `ambiguous` depends on transformers' version."""
    default_window: int | None = 4096
    window_switch: bool = True
    """If true, the sliding window applies only with `use_sliding_window`."""
    shared_expert: bool = False
    """If true, each MoE layer always has one shared expert."""
    heads_divide_width: bool = False
    """If true, transformers requires the head count to divide the width, whatever `head_dim` is."""
    gguf: str | None = None
    """This is llama.cpp's name for the architecture, if isotron can export it as GGUF."""

    @property
    def all_keys(self) -> dict[str, Any]:
        """Return the `model` keys that this architecture reads besides the shape, with their defaults."""
        return {key: value for key, value in (_KEYS | dict(self.keys)).items() if value is not ...}


@dataclass(frozen=True)
class Family:
    """A choice among the decoder's parts, with the defaults of the `model` keys that go with it."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    hugging_face: tuple[HuggingFace, ...] = ()
    rotary: bool = True
    """If true, positions are rotary. If not, they are a learned embedding."""
    qk_norm: bool = False
    attention_output_bias: bool = True
    """If true, `attention_bias` applies to the output projection too."""
    looped: bool = False

    def __post_init__(self) -> None:
        for key in self.defaults.keys() - ModelConfig.model_fields.keys():
            raise InputError(
                f"A family's defaults are keys of the model section, and {key} is not one."
                + suggestion(key, ModelConfig.model_fields)
            )
        checked = ModelConfig.model_validate(self.defaults)
        object.__setattr__(self, "defaults", {key: getattr(checked, key) for key in self.defaults})
        if isinstance(self.hugging_face, HuggingFace):
            object.__setattr__(self, "hugging_face", (self.hugging_face,))


_COMMON = {
    "hidden_act": "silu",
    "mlp_type": "gated",
    "norm_type": "rms_norm",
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
_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_EXPERTS = {"norm_topk_prob": False, "router_aux_loss_coef": 0.001, "mlp_only_layers": ()}
_GELU = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5}
_CLASSIC = _GELU | {"bias": True, "mlp_type": "plain", "norm_type": "layer_norm"}
_CLASSIC_MLP = {"up_proj": "c_fc", "down_proj": "c_proj"}
_QWEN = 151_936, 32_768


def _sizes(vocabulary: int, positions: int, inner: int | None, kv_heads: int | None) -> dict[str, Any]:
    names = "vocab_size", "max_position_embeddings", "intermediate_size", "num_key_value_heads"
    return dict(zip(names, (vocabulary, positions, inner, kv_heads), strict=True))


def _experts(count: int, top_k: int, width: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width} | _EXPERTS


# If two architectures fit a model equally well, an export takes the earlier one.
_FAMILIES = {
    "llama": Family(
        {"rms_norm_eps": 1e-5},
        (
            HuggingFace("llama", "LlamaForCausalLM", _NO_BIASES, heads_divide_width=True, gguf="llama"),
            HuggingFace(
                "mistral",
                "MistralForCausalLM",
                _sizes(32_000, 131_072, 14_336, 8),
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
                _sizes(128_256, 32_768, 11_008, 4) | _NO_BIASES | {"tie_word_embeddings": True},
                rope_theta=2e6,
                skips_rope=True,
                window="listed",
                default_window=None,
                gguf="smollm3",
            ),
        ),
    ),
    "qwen2": Family(
        {"attention_bias": True, "shared_expert_gate": True},
        (
            HuggingFace(
                "qwen2", "Qwen2ForCausalLM", _sizes(*_QWEN, 22_016, 32), window="listed", gguf="qwen2"
            ),
            HuggingFace(
                "qwen2_moe",
                "Qwen2MoeForCausalLM",
                _sizes(*_QWEN, 5632, 16)
                | _experts(60, 4, 1408)
                | {"attention_bias": True, "shared_expert_intermediate_size": 5632},
                key_names={"attention_bias": "qkv_bias"},
                weight_names={"router": "gate", "shared_experts": "shared_expert"},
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
                _sizes(*_QWEN, 22_016, 32) | {"head_dim": 128, "attention_bias": False},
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
                _sizes(*_QWEN, 6144, 4) | _experts(128, 8, 768) | {"attention_bias": False},
                weight_names={"router": "gate"},
                window="all",
                gguf="qwen3moe",
            ),
        ),
        qk_norm=True,
    ),
    "starcoder2": Family(
        _CLASSIC,
        (
            HuggingFace(
                "starcoder2",
                "Starcoder2ForCausalLM",
                _sizes(49_152, 4096, 12_288, 2)
                | _GELU
                | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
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
                # An ellipsis marks a Llama key that GPT-2 does not have.
                _sizes(50_257, 1024, None, None)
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
for _name, _family in _FAMILIES.items():
    plugins.register("family", _name)(_family)

LAYER_LISTS = ("layers_without_rope", "full_attention_layers", "mlp_only_layers")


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
        raise ValueError(f"its model_type is {model_type}, and isotron reads {', '.join(forms)}")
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
        (not values["sliding_window"], "there is no sliding window", ["full_attention_layers"]),
        (latent, "model.attn_type is mla", ["num_key_value_heads", "head_dim", "attention_bias"]),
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
