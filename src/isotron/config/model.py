"""The keys of the `model` section.

A null is filled in from `init_from`, the preset, the family's defaults or the width.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_serializer, model_validator

from isotron.config.fields import (
    AsNumber,
    BelowOne,
    Count,
    NonNegative,
    Positive,
    Section,
    Several,
    SeveralOrZero,
    Share,
    Text,
    Vocabulary,
    Whole,
    Width,
    WidthOrZero,
    abbreviated,
    as_list,
    part_name,
)

PART_KINDS = {"hidden_act": "activation", "attn_type": "attention", "mlp_type": "mlp", "norm_type": "norm"}
"""These keys name one of the decoder's parts. Each maps to that part's kind in the plugin registry."""
Layers = Annotated[tuple[Whole, ...], BeforeValidator(as_list)]

DROPOUTS = ("dropout", "attention_dropout", "embedding_dropout")
ACTIVATION_ALIASES = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}
"""This maps transformers' other names for an activation to ours."""
ORIGINAL_LENGTH = "original_max_position_embeddings"
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor", ORIGINAL_LENGTH),
    "llama3": ("factor", ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", ORIGINAL_LENGTH, "beta_fast", "beta_slow", "attention_factor", "truncate"),
    "longrope": ("factor", ORIGINAL_LENGTH, "short_factor", "long_factor", "attention_factor"),
    "proportional": ("factor", "partial_rotary_factor"),
}
WHEN_NULL: dict[str, Any] = {
    "mlp_type": "gated",
    "norm_type": "rms_norm",
    "linear_attention_layers": (),
    **dict.fromkeys(("use_parallel_residual", "attention_k_eq_v", "use_double_wide_mlp", "conv_bias"), False),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), 1),
    **dict.fromkeys(("partial_rotary_factor", "n_group", "topk_group", "routed_scaling_factor"), 1),
    **dict.fromkeys(("attention_multiplier", "attn_logit_softcapping", "final_logit_softcapping"), 0),
    **dict.fromkeys(("rope_local_base_freq", "llama_4_scaling_beta", "clip_qkv", "swiglu_limit"), 0),
    **dict.fromkeys(("global_head_dim", "num_global_key_value_heads", "num_kv_shared_layers"), 0),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"), 0),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "hidden_size_per_layer_input"), 0),
}
"""These keys stay null at these values, so that a config matches the stored runs that lack them."""


class RopeScaling(Section):
    """The RoPE scaling settings, with the keys of Hugging Face's `rope_scaling`."""

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    factor: Annotated[Positive, Field(ge=1)] = 1.0
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    partial_rotary_factor: Share = 1.0

    @model_validator(mode="before")
    @classmethod
    def _older_spelling(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("rope_type", given.get("type")) == given.get("type", ...):
            return {"rope_type" if key == "type" else key: value for key, value in given.items()}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        kind = self.rope_type
        if foreign := sorted(self.model_fields_set - {"rope_type", *ROPE_KEYS[kind]}):
            raise ValueError(f"model.rope_scaling: the rope_type is {kind}, which has no {foreign[0]}.")
        if kind not in ("default", "proportional") and "factor" not in self.model_fields_set:
            raise ValueError(f"model.rope_scaling: the rope_type {kind} needs a factor.")
        for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
            if getattr(self, low) >= getattr(self, high):
                raise ValueError(f"model.rope_scaling: {low} must be less than {high}.")
        return self

    @model_serializer
    def own_keys(self) -> dict[str, Any]:
        """Return the keys that apply to this `rope_type`, without the unset ones."""
        values = {key: getattr(self, key) for key in ("rope_type", *ROPE_KEYS[self.rope_type])}
        listed = {key: list(value) for key, value in values.items() if isinstance(value, tuple)}
        return {key: value for key, value in (values | listed).items() if value is not None}

    def extending(self, length: int | None) -> Self:
        """Fill in `length` as the context length before scaling, if that is needed and unset."""
        if ORIGINAL_LENGTH not in ROPE_KEYS[self.rope_type] or self.original_max_position_embeddings:
            return self
        return self.model_copy(update={ORIGINAL_LENGTH: length})


class ModelConfig(Section):
    preset: Text | None = None
    """A named shape, or the path of a Hugging Face `config.json`. The keys below override it."""
    init_from: Text | None = None
    """A run, a checkpoint, a Hugging Face folder or a hub id to take shape, weights and tokenizer from."""
    size: Annotated[Count, Field(ge=10_000, le=10**12), abbreviated("model.size")] | None = None
    """A target parameter count, such as `20M`. Width, depth and run length follow it, where unset."""
    family: Annotated[str, part_name("family")] | None = None
    """The model family. By default the preset's, or qwen3."""
    hidden_size: Width | None = None
    """The model's width. Without a preset, it follows `size`, or the run's time or length."""
    num_hidden_layers: Several | None = None
    """The number of blocks. A looped block counts once."""
    num_attention_heads: Several | None = None
    """The number of query heads. By default, enough for a head size of 64, or 32 in a narrow model."""
    num_key_value_heads: Several | None = None
    """The number of KV heads. Fewer than `num_attention_heads` gives grouped-query attention."""
    head_dim: Width | None = None
    """The size of one attention head. By default width / heads."""
    intermediate_size: Width | None = None
    """A dense MLP's width. By default 3 x width; 4 x if it is plain; 4/3 x for recurrent."""
    vocab_size: Vocabulary | None = None
    """The vocabulary size. By default the preset's, or else the tokenizer's."""
    max_position_embeddings: Count | None = None
    """The longest sequence. By default the preset's, or else `data.sequence_length`."""
    tie_word_embeddings: bool | None = None
    """Tie the LM head to the embedding. On by default, except with `mup` and for most derived widths."""
    hidden_act: Annotated[str, part_name("activation")] | None = None
    """The MLP's activation function. gelu_new is the tanh approximation."""
    mlp_type: Annotated[str, part_name("mlp")] | None = None
    """The dense MLP. By default it is gated, and plain in gpt2, gpt_neox and starcoder2."""
    norm_type: Annotated[str, part_name("norm")] | None = None
    """The norm of the residual stream. By default RMSNorm, and LayerNorm in gpt2, gpt_neox and starcoder2."""
    rms_norm_eps: Positive | None = None
    """The norms' epsilon, also for LayerNorm."""
    bias: bool | None = None
    """Biases in attention, dense MLPs and LayerNorm. By default gpt2, gpt_neox and starcoder2 have them."""
    attention_bias: bool | None = None
    """Overrides `bias` for attention. qwen2 has them by default, and only on q, k and v."""
    mlp_bias: bool | None = None
    """Overrides `bias` for dense MLPs."""
    dropout: BelowOne = 0.0
    """Dropout on attention probabilities and both residual branches; in gpt2 also on the embeddings."""
    attention_dropout: BelowOne | None = None
    """Overrides `dropout` for attention probabilities."""
    embedding_dropout: BelowOne | None = None
    """Overrides `dropout` for the embeddings."""
    z_loss: NonNegative = 0.0
    """The weight of the z-loss, which is the squared log-sum-exp of each token's logits."""
    use_parallel_residual: bool | None = None
    """Attention and the MLP read the same input, and their outputs are added. On in gpt_neox."""
    embedding_multiplier: Positive | None = None
    """The embeddings are multiplied by this. 12 for granite, otherwise 1."""
    residual_multiplier: Positive | None = None
    """The output of each attention and MLP is multiplied by this. 0.22 for granite, otherwise 1."""
    logits_scaling: Positive | None = None
    """The logits are divided by this. 4 for granite, otherwise 1."""
    final_logit_softcapping: NonNegative | None = None
    """A soft cap c on the logits, which become c tanh(x / c). 30 for gemma2; 0 is off."""
    hidden_size_per_layer_input: WidthOrZero | None = None
    """The size of an embedding that each layer gets for itself. About width / 8 for gemma4; 0 is off."""

    rope_theta: Annotated[Positive, Field(gt=1)] | None = None
    """The base of the rotary angles."""
    rope_scaling: RopeScaling | None = None
    """RoPE scaling as in Hugging Face, such as `{rope_type: yarn, factor: 4}`. The type `default` is off."""
    partial_rotary_factor: Share | None = None
    """The share of each head that is rotated. 0.25 for gpt_neox and the Qwen hybrids, otherwise 1."""
    llama_4_scaling_beta: NonNegative | None = None
    """Queries grow by 1 + this x ln(1 + floor(position / original length)). 0.1 for ministral3; 0 is off."""
    rope_interleaved: bool | None = None
    """Rotate adjacent pairs of features, not the two halves of a head. On for recurrent and deepseek_v3."""
    no_rope_layer_interval: Whole | None = None
    """Every n-th layer has no rotary positions. 4 for smollm3; 0 is off."""
    layers_without_rope: Layers | None = None
    """Further layers without rotary positions, counted from 0."""
    sliding_window: Whole | None = None
    """Each token attends to this many tokens, itself included. 0 is off."""
    full_attention_layers: Layers | None = None
    """The layers that have no sliding window, counted from 0."""
    rope_local_base_freq: NonNegative | None = None
    """The layers with a window have this RoPE base, and no scaling. With 0 they are like the others."""

    attention_multiplier: NonNegative | None = None
    """The scale of the attention scores. 0 is the usual 1 / sqrt(head size)."""
    attn_logit_softcapping: NonNegative | None = None
    """A soft cap on the attention scores. 50 for gemma2; 0 is off."""
    clip_qkv: NonNegative | None = None
    """Queries, keys and values are clamped to this magnitude, before the rotation. 0 is off."""
    global_head_dim: WidthOrZero | None = None
    """The head size of the layers without a window. 2 x `head_dim` for gemma4; 0 is `head_dim`."""
    num_global_key_value_heads: SeveralOrZero | None = None
    """The KV heads of the layers without a window. 0 is `num_key_value_heads`."""
    attention_k_eq_v: bool | None = None
    """The layers without a window make their values with the keys' projection."""
    num_kv_shared_layers: SeveralOrZero | None = None
    """So many last layers reuse the keys and values of the last earlier layer that has the same window."""
    use_double_wide_mlp: bool | None = None
    """The layers that reuse keys and values have MLPs of twice the width."""

    linear_attention_layers: Layers | None = None
    """The layers that have Gated DeltaNet, or lfm2's short convolution, in place of attention."""
    linear_conv_kernel_dim: Several | None = None
    """The taps of those layers' causal convolution. By default 4, or 3 for lfm2."""
    linear_num_key_heads: Several | None = None
    """Gated DeltaNet: the number of query and key heads. By default `num_attention_heads`."""
    linear_num_value_heads: Several | None = None
    """Gated DeltaNet: the number of value heads. By default `linear_num_key_heads`, which must divide it."""
    linear_key_head_dim: Width | None = None
    """Gated DeltaNet: the size of a key head. By default `head_dim`."""
    linear_value_head_dim: Width | None = None
    """Gated DeltaNet: the size of a value head. By default `head_dim`."""
    conv_bias: bool | None = None
    """lfm2: biases in the short convolution and its projections."""

    attn_type: Annotated[str, part_name("attention")] | None = None
    """Grouped-query or multi-head latent attention. mla for recurrent and deepseek_v3, otherwise gqa."""
    kv_lora_rank: Width | None = None
    """mla: the width of the latent for keys and values. By default width / 4."""
    q_lora_rank: WidthOrZero | None = None
    """mla: the width of the latent for queries. By default 3/4 of the width; 0 has no latent."""
    qk_rope_head_dim: Width | None = None
    """mla: the rotated part of a head. By default half of width / heads."""
    qk_nope_head_dim: Width | None = None
    """mla: the part of a head that is not rotated. By default width / heads."""
    v_head_dim: Width | None = None
    """mla: the size of a head's values. By default width / heads."""

    num_experts: SeveralOrZero | None = None
    """Routed experts; 0 is a dense MLP. By default 8 where the family has them; recurrent has 64."""
    num_experts_per_tok: Several | None = None
    """The number of experts that each token is routed to (top-k). By default 2, or 4 for recurrent."""
    moe_intermediate_size: Width | None = None
    """A routed expert's width. By default 3 x width / top-k, or width / top-k for recurrent."""
    norm_topk_prob: bool | None = None
    """Renormalize the top-k experts' probabilities to sum to 1. On by default, except for olmoe."""
    routed_scaling_factor: Positive | None = None
    """The routed experts' gates are multiplied by this. 2.5 for deepseek_v3, otherwise 1."""
    n_group: Several | None = None
    """The experts form so many equal groups, each scored by the sum of its two best. By default 1."""
    topk_group: Several | None = None
    """A token's experts are chosen from its best groups, of which this is the count. By default 1."""
    swiglu_limit: NonNegative | None = None
    """Routed experts use gpt-oss's SwiGLU, which clamps its inputs to this. 7 for gpt_oss; 0 is off."""
    mlp_only_layers: Layers | None = None
    """The layers that keep a dense MLP, counted from 0."""
    num_shared_experts: SeveralOrZero | None = None
    """Experts that every token uses. By default 2 for recurrent, and 1 where the family has one."""
    shared_expert_intermediate_size: Width | None = None
    """A shared expert's width. By default top-k x a routed expert's width."""
    shared_expert_gate: bool | None = None
    """Multiply the shared experts by a learned sigmoid. By default the Qwen families do."""
    router_bias: bool | None = None
    """Balance the experts' load by a bias on the top-k choice. On for recurrent and deepseek_v3."""
    router_bias_step: NonNegative | None = None
    """How far the router's bias moves after each step. By default 0.001."""
    router_aux_loss_coef: NonNegative | None = None
    """The weight of the auxiliary load-balancing loss. By default 0.1, or 0 with `router_bias`."""

    prelude_layers: SeveralOrZero | None = None
    """recurrent: dense blocks before the loop. By default 2."""
    coda_layers: SeveralOrZero | None = None
    """recurrent: dense blocks after the loop. By default 2."""
    max_loop_iters: Several | None = None
    """recurrent: the loop count when none is given. By default the largest of `loop_counts`, or 16."""
    loop_counts: Annotated[tuple[Several, ...], BeforeValidator(as_list)] | None = None
    """recurrent: each training step draws its number of loops from this list."""
    loop_lora_rank: Width | None = None
    """recurrent: the rank of the adapter that tells the loops apart. By default 16."""
    halting: bool | None = None
    """recurrent: adaptive computation time, which weights each token's loops. On by default."""
    act_threshold: Share | None = None
    """halting: a token halts when its probabilities add up to this. By default 0.99."""
    halting_bias: Annotated[float, Field(allow_inf_nan=False), AsNumber] | None = None
    """halting: the head's initial bias. By default -ln(`max_loop_iters` - 1), so all loops start in use."""
    ponder_cost: NonNegative | None = None
    """halting: the loss weight of each token's loop count plus remainder. By default 0."""

    init: Literal["normal", "truncated_normal"] = "normal"
    """The distribution of initial weights. The truncated normal is cut at three standard deviations."""
    initializer_range: Positive | None = None
    """The standard deviation of initial matrices. 0.02 unless the preset says otherwise."""
    init_output: Literal["scaled", "zero", "plain"] | None = None
    """Output projections start divided by sqrt(2 x layers), at zero, or unscaled (recurrent, `mup`)."""
    mup: bool | None = None
    """Experimental: spectral muP sets the initial scales, per-matrix learning rates and attention scale."""

    @property
    def size_to_derive(self) -> int | None:
        """Return `size` if the width or the depth is still unset, and otherwise None."""
        return None if self.hidden_size and self.num_hidden_layers else self.size
