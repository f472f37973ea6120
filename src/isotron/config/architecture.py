"""The resolved `model` section, from which a decoder is built."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from isotron import plugins
from isotron.config.families import Family, family_named, unused_keys, with_defaults
from isotron.config.fields import either
from isotron.config.model import PART_KINDS, WHEN_NULL, ModelConfig, RopeScaling

_UNSCALED = RopeScaling()
FAMILY_FIELDS = tuple(
    field.name
    for field in fields(Family)
    if field.name not in ("defaults", "hugging_face", "derive", "needs_bos")
)


class Rope(NamedTuple):
    """One layer's rotary positions."""

    theta: float
    scaling: RopeScaling
    size: int
    """So many of a head's first features are rotated."""
    head_size: int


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
    norm_placement: str = "before"
    zero_centered_norm: bool = False
    use_parallel_residual: bool = False
    scaled_embedding: bool = False
    embedding_multiplier: float = 1
    residual_multiplier: float = 1
    layer_scalar: bool = False
    logits_scaling: float = 1
    final_logit_softcapping: float = 0
    hidden_size_per_layer_input: int = 0
    partial_rotary_factor: float = 1
    llama_4_scaling_beta: float = 0
    rope_local_base_freq: float = 0
    qk_norm_spans_heads: bool = False
    value_norm: bool = False
    attention_gate: bool = False
    attention_sinks: bool = False
    attention_multiplier: float = 0
    attn_logit_softcapping: float = 0
    clip_qkv: float = 0
    latent_norm_eps: float = 0
    global_head_dim: int = 0
    num_global_key_value_heads: int = 0
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int = 0
    use_double_wide_mlp: bool = False
    linear_attention: str | None = None
    linear_attention_layers: tuple[int, ...] = ()
    linear_conv_kernel_dim: int = 0
    linear_num_key_heads: int = 0
    linear_num_value_heads: int = 0
    linear_key_head_dim: int = 0
    linear_value_head_dim: int = 0
    conv_bias: bool = False
    sigmoid_router: bool = False
    expert_bias: bool = False
    experts_beside_mlp: bool = False
    routed_scaling_factor: float = 1
    n_group: int = 1
    topk_group: int = 1
    swiglu_limit: float = 0

    @classmethod
    def of(cls, model: ModelConfig) -> "Architecture":
        """Build the architecture from a `model` section that has been resolved."""
        family, unused, defaults = family_named(model.family), unused_keys(model), with_defaults(model)
        keys = (field.name for field in fields(cls) if field.name not in (*unused, *FAMILY_FIELDS))
        values = {
            key: defaults[key] if key in (*PART_KINDS, *WHEN_NULL) else getattr(model, key) for key in keys
        }
        values["attention_dropout"] = either(model.attention_dropout, model.dropout)
        values["embedding_dropout"] = either(model.embedding_dropout, 0 if family.rotary else model.dropout)
        assert None not in values.values(), "the config has not been resolved"
        return cls(**values, **{key: getattr(family, key) for key in FAMILY_FIELDS})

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

    @property
    def changes_scores(self) -> bool:
        """Return whether attention has a soft cap or sinks, which the stock fused kernels lack."""
        return bool(self.attn_logit_softcapping or self.attention_sinks)

    @property
    def unscaled_length(self) -> int:
        """Return the context length before any RoPE scaling."""
        return self.rope_scaling.original_max_position_embeddings or self.max_position_embeddings

    def head_size(self, layer: int) -> int:
        """Return the size of a layer's query heads."""
        return self.query_size if self.window(layer) else self.global_head_dim or self.query_size

    def kv_heads(self, layer: int) -> int:
        usual = self.num_key_value_heads or self.num_attention_heads
        return usual if self.window(layer) else self.num_global_key_value_heads or usual

    def score_scale(self, layer: int) -> float:
        """Return the factor on a layer's attention scores, as a multiple of 1 / sqrt(head size)."""
        return round(self.attention_multiplier * self.head_size(layer) ** 0.5, 10) or 1

    def keys_are_values(self, layer: int) -> bool:
        return self.attention_k_eq_v and not self.window(layer)

    def kv_source(self, layer: int) -> int | None:
        """Return the layer whose keys and values this one reuses, or None if it makes its own."""
        if layer < (first := self.num_hidden_layers - self.num_kv_shared_layers) or self.is_linear(layer):
            return None
        alike = [i for i in range(first) if self.window(i) == self.window(layer) and not self.is_linear(i)]
        return max(alike, default=None)

    def mlp_size(self, layer: int) -> int:
        return self.intermediate_size * (
            2 if self.use_double_wide_mlp and self.kv_source(layer) is not None else 1
        )

    def is_linear(self, layer: int) -> bool:
        """Return whether a layer has Gated DeltaNet or a short convolution in place of attention."""
        return layer in self.linear_attention_layers

    def rope(self, layer: int) -> Rope | None:
        if not self.has_rope(layer) or self.is_linear(layer):
            return None
        head = self.qk_rope_head_dim if self.latent else self.head_size(layer)
        size = int(head * self.partial_rotary_factor)
        if self.rope_local_base_freq and self.window(layer):
            return Rope(self.rope_local_base_freq, _UNSCALED, size, head)
        return Rope(self.rope_theta, self.rope_scaling, size, head)

    @cached_property
    def first_alike(self) -> tuple[int, ...]:
        """Return for each layer the first one that has the same positions, window and head size."""
        layers = range(self.num_hidden_layers)
        kinds = [(self.is_linear(i), self.rope(i), self.window(i), self.head_size(i)) for i in layers]
        return tuple(map(kinds.index, kinds))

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

    def has_dense_mlp(self, layer: int) -> bool:
        return self.experts_beside_mlp or not self.has_experts(layer)
