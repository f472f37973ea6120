"""The resolved `model` section, from which a decoder is built."""

from dataclasses import dataclass, fields

from isotron import plugins
from isotron.config.families import family_named, unused_keys, with_defaults
from isotron.config.fields import either
from isotron.config.model import PART_KINDS, ModelConfig, RopeScaling

_UNSCALED = RopeScaling()
FAMILY_FIELDS = ("rotary", "qk_norm", "attention_output_bias", "looped")


@dataclass(frozen=True)
class Architecture:
    """A model's resolved settings. A field with a default belongs to a part that a model may lack."""

    family: str
    rotary: bool
    qk_norm: bool
    attention_output_bias: bool
    looped: bool
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    vocab_size: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    hidden_act: str
    mlp_type: str
    norm_type: str
    rms_norm_eps: float
    bias: bool
    mlp_bias: bool
    dropout: float
    attention_dropout: float
    embedding_dropout: float
    z_loss: float
    sliding_window: int
    attn_type: str
    num_experts: int
    init: str
    init_output: str
    mup: bool
    initializer_range: float = 0
    num_key_value_heads: int = 0
    head_dim: int = 0
    attention_bias: bool = False
    rope_theta: float = 0
    rope_scaling: RopeScaling = _UNSCALED
    rope_interleaved: bool = False
    no_rope_layer_interval: int = 0
    layers_without_rope: tuple[int, ...] = ()
    full_attention_layers: tuple[int, ...] = ()
    kv_lora_rank: int = 0
    q_lora_rank: int = 0
    qk_rope_head_dim: int = 0
    qk_nope_head_dim: int = 0
    v_head_dim: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    norm_topk_prob: bool = False
    mlp_only_layers: tuple[int, ...] = ()
    num_shared_experts: int = 0
    shared_expert_intermediate_size: int = 0
    shared_expert_gate: bool = False
    router_bias: bool = False
    router_bias_step: float = 0
    router_aux_loss_coef: float = 0
    prelude_layers: int = 0
    max_loop_iters: int = 0
    loop_counts: tuple[int, ...] = ()
    loop_lora_rank: int = 0
    halting: bool = False
    act_threshold: float = 0
    halting_bias: float = 0
    ponder_cost: float = 0

    @classmethod
    def of(cls, model: ModelConfig) -> "Architecture":
        """Build the architecture from a `model` section that has been resolved."""
        family, unused, defaults = family_named(model.family), unused_keys(model), with_defaults(model)
        values = {key: getattr(family, key) for key in FAMILY_FIELDS}
        keys = (field.name for field in fields(cls) if field.name not in (*unused, *FAMILY_FIELDS))
        values |= {key: defaults[key] if key in PART_KINDS else getattr(model, key) for key in keys}
        values["attention_dropout"] = either(model.attention_dropout, model.dropout)
        values["embedding_dropout"] = either(model.embedding_dropout, 0 if family.rotary else model.dropout)
        assert None not in values.values(), "the config has not been resolved"
        return cls(**values)

    @property
    def plugin_parts(self) -> dict[str, str]:
        """Return the names of the parts that come from plugins, by config key."""
        named = {key: getattr(self, key) for key in PART_KINDS}
        return {key: name for key, name in named.items() if plugins.is_plugin(PART_KINDS[key], name)}

    @property
    def has_plugins(self) -> bool:
        return bool(self.plugin_parts) or plugins.is_plugin("family", self.family)

    @property
    def gated_mlp(self) -> bool:
        """Return whether the dense MLP is gated. Estimates assume that a plugin's MLP is."""
        return self.mlp_type != "plain"

    @property
    def layer_norm(self) -> bool:
        return self.norm_type == "layer_norm"

    @property
    def drops(self) -> bool:
        """Return whether any dropout is on."""
        return bool(self.dropout or self.attention_dropout or self.embedding_dropout)

    @property
    def latent(self) -> bool:
        return self.attn_type == "mla"

    @property
    def query_size(self) -> int:
        """Return the size of one query head."""
        return self.qk_nope_head_dim + self.qk_rope_head_dim if self.latent else self.head_dim

    @property
    def value_size(self) -> int:
        return self.v_head_dim if self.latent else self.head_dim

    @property
    def smallest_head(self) -> int:
        return min(self.query_size, self.value_size)

    def has_rope(self, layer: int) -> bool:
        skipped = self.no_rope_layer_interval and (layer + 1) % self.no_rope_layer_interval == 0
        return self.rotary and not skipped and layer not in self.layers_without_rope

    def window(self, layer: int) -> int:
        """Return the size of a layer's sliding window, or 0 for full attention."""
        return 0 if layer in self.full_attention_layers else self.sliding_window

    def is_looped(self, layer: int) -> bool:
        return self.looped and layer == self.prelude_layers

    def has_experts(self, layer: int) -> bool:
        chosen = self.is_looped(layer) if self.looped else layer not in self.mlp_only_layers
        return chosen and self.num_experts > 0
