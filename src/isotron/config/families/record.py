"""Defines `Family` and `HuggingFace`, which describe a model family, and helpers for filling them in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from isotron.config.model import ModelConfig
from isotron.errors import InputError, suggestion

if TYPE_CHECKING:
    from isotron.config.architecture import Architecture

Values = dict[str, Any]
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
    """These are the `model` keys that differ from Llama's, with the default if `config.json` omits one.

    An ellipsis marks a key of Llama's that this architecture does not have.
    """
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
    full_attention_every: int = 0
    """Unless `config.json` lists `layer_types`, every n-th layer has full attention.

    `key_names` may name a key that overrides this.
    """
    other_layers: Literal["sliding_attention", "linear_attention", "conv"] = "sliding_attention"
    """This is the `layer_types` entry of the layers that do not have full attention."""
    interleaved: Mapping[str, str] = field(default_factory=dict)
    """These modules are concatenated group by group. Each maps to the `model` key that counts the groups."""
    experts: Literal["separate", "stacked", "transposed"] = "separate"
    """This says how an export stores the experts. `transposed` is a stack of (inputs, outputs) matrices."""
    stacked_names: Mapping[str, str] | None = None
    """This takes the place of `weight_names` in files that stack experts which are usually separate."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """A `config.json` that gives one of these keys any other value is refused."""
    transformers_4: bool = True
    """If false, only transformers 5 has this architecture."""
    read: Callable[[Values], Values] = lambda stored: {}
    """This translates the architecture's own `config.json` keys into those that Llama or `keys` use."""
    write: Callable[["Architecture", Values], Values] = lambda arch, stored: {}
    """This returns changes to the `config.json` of an export. An ellipsis removes a key."""
    unread: Callable[["Architecture", str], bool] = lambda arch, name: False
    """This says whether a stored tensor may be skipped on import, because transformers skips it too."""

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
    norm_placement: Literal["before", "after", "both"] = "before"
    """This says on which side of attention and of the MLP a block has its norms."""
    zero_centered_norm: bool = False
    """If true, RMSNorm multiplies by 1 + weight, and the weight starts at 0."""
    qk_norm_spans_heads: bool = False
    """If true, QK norm takes all heads of a token together."""
    value_norm: bool = False
    attention_gate: bool = False
    """If true, a sigmoid of the block's input multiplies each head's output."""
    attention_sinks: bool = False
    """If true, each head has one more learned logit in its softmax, which has no value."""
    latent_norm_eps: float = 0
    """If set, the norms inside latent attention have this epsilon."""
    linear_attention: Literal["gated_delta", "short_conv"] | None = None
    """This takes the place of attention in `model.linear_attention_layers`."""
    scaled_embedding: bool = False
    """If true, the embeddings are multiplied by the square root of the width."""
    layer_scalar: bool = False
    """If true, each block's output is multiplied by a stored number, which is not trained."""
    sigmoid_router: bool = False
    expert_bias: bool = False
    """If true, the router's logits and the experts' matrices have biases."""
    experts_beside_mlp: bool = False
    """If true, a layer with experts keeps its dense MLP, and their normalised outputs are added."""
    needs_bos: bool = False
    """If true, the pretrained models fail on a sequence that does not start with BOS."""
    derive: Callable[[Values], Values] = lambda values: {}
    """This returns the defaults that follow from the other `model` keys, such as a pattern of layers."""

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


NO_BIASES = {"attention_bias": False, "mlp_bias": False}


def sizes(vocabulary: int, positions: int, inner: Any, kv_heads: Any) -> Values:
    names = "vocab_size", "max_position_embeddings", "intermediate_size", "num_key_value_heads"
    return dict(zip(names, (vocabulary, positions, inner, kv_heads), strict=True))


def experts(count: int, top_k: int, width: int, balance: float = 0.001) -> Values:
    names = "num_experts", "num_experts_per_tok", "moe_intermediate_size", "router_aux_loss_coef"
    return dict(zip(names, (count, top_k, width, balance), strict=True))


def every_nth(n: int, values: Values) -> tuple[int, ...]:
    """Return every n-th layer. A model with fewer layers than that gets its last."""
    layers = values["num_hidden_layers"]
    return tuple(range(min(n, layers) - 1, layers, n)) if layers else ()


def all_but_every_nth(n: int, values: Values) -> tuple[int, ...]:
    return tuple(sorted(set(range(values["num_hidden_layers"])).difference(every_nth(n, values))))


def rope_of(stored: Values) -> Values:
    """Return a `config.json`'s RoPE settings, in the spelling of transformers 4 or 5."""
    return stored.get("rope_scaling") or stored.get("rope_parameters") or {}


def with_rope(stored: Values, **keys: Any) -> Values:
    """Return the changes that add these keys to both spellings of an export's RoPE settings."""
    return {name: stored[name] and stored[name] | keys for name in ("rope_scaling", "rope_parameters")}
