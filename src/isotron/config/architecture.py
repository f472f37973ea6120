"""A model's full description: a family's settings, a preset's shape and the user's keys, merged."""

from dataclasses import dataclass, fields
from typing import Any

from isotron.config.fields import either, settled
from isotron.config.presets import PRESETS, preset_values
from isotron.config.schema import Config, ModelConfig
from isotron.config.validation import validate
from isotron.errors import InputError


@dataclass(frozen=True)
class Parts:
    """Which of the decoder's parts a family uses, and its defaults for the `model` keys."""

    rotary: bool = True
    layer_norm: bool = False
    qk_norm: bool = False
    gated_mlp: bool = True
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-5
    bias: bool = False


FAMILIES = {
    "qwen3": Parts(qk_norm=True, rms_norm_eps=1e-6),
    "llama": Parts(),
    "gpt2": Parts(rotary=False, layer_norm=True, gated_mlp=False, hidden_act="gelu_new", bias=True),
}


@dataclass(frozen=True)
class Architecture:
    """The `model` section with nothing left open."""

    family: str
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int
    vocab_size: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    hidden_act: str
    rms_norm_eps: float
    rope_theta: float
    bias: bool
    attention_bias: bool
    mlp_bias: bool
    dropout: float
    init: str
    initializer_range: float
    init_output: str

    @classmethod
    def of(cls, model: ModelConfig) -> "Architecture":
        return cls(**{field.name: settled(getattr(model, field.name)) for field in fields(cls)})

    @property
    def parts(self) -> Parts:
        return FAMILIES[self.family]


def with_preset(config: Config) -> Config:
    """Fill the open `model` keys from the preset, and check what is known of the shape."""
    if preset := config.model.preset:
        try:
            values = validate({"model": preset_values(preset)}).model
        except InputError as error:
            message = str(error)
            raise InputError(message if "model.preset" in message else f"{preset}: {message}") from None
        filled = {f"model.{key}": getattr(values, key) for key, value in config.model if value is None}
        # A run must not depend on a file that may move, so only its values are kept.
        config = config.updated(filled | {"model.preset": preset if preset in PRESETS else None})
    check_shape(config)
    return config


def with_shape(config: Config, width: int, layers: int) -> Config:
    """Fill every open `model` key but the two that follow the tokenizer and the sequence length."""
    model = config.model
    family = either(model.family, "qwen3")
    parts = FAMILIES[family]
    heads = model.num_attention_heads
    if model.hidden_size:
        width = model.hidden_size
    elif heads and not model.head_dim:
        width = -(-width // (2 * heads)) * 2 * heads
    elif not heads and model.num_key_value_heads:
        width = -(-width // (32 * model.num_key_value_heads)) * 32 * model.num_key_value_heads
    if heads is None:
        usual = [size for size in (64 if width > 128 else 32, 32, 16, 8, 4, 2) if width % size == 0]
        group = model.num_key_value_heads or 1
        heads = max(1, width // (model.head_dim or next(iter(usual), width)) // group) * group
    bias = either(model.bias, parts.bias)
    derived: dict[str, Any] = {
        "family": family,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "intermediate_size": width * (3 if parts.gated_mlp else 4),
        "tie_word_embeddings": True,
        "hidden_act": parts.hidden_act,
        "rms_norm_eps": parts.rms_norm_eps,
        "rope_theta": 10_000.0,
        "bias": bias,
        "attention_bias": bias,
        "mlp_bias": bias,
        "initializer_range": 0.02,
    }
    config = config.updated({f"model.{key}": either(getattr(model, key), derived[key]) for key in derived})
    check_shape(config)
    return config.updated({"model.head_dim": either(model.head_dim, width // heads)})


def check_shape(config: Config) -> None:
    """Refuse a shape that cannot be built, as soon as the keys that show it are known."""
    model = config.model
    width, heads, kv_heads = model.hidden_size, model.num_attention_heads, model.num_key_value_heads
    if heads and kv_heads and heads % kv_heads:
        raise InputError(
            f"model.num_key_value_heads: {kv_heads} does not divide model.num_attention_heads ({heads})."
        )
    if width and heads and not model.head_dim and width % heads:
        raise InputError(
            f"model.num_attention_heads: {heads} does not divide model.hidden_size ({width}). "
            "Change one, or set model.head_dim."
        )
    size = model.head_dim or (width // heads if width and heads else 0)
    if size % 2 and FAMILIES[model.family or "qwen3"].rotary:
        raise InputError(f"model.head_dim: rotary positions need an even head size, but it is {size}.")
    length, longest = config.data.sequence_length, model.max_position_embeddings
    if isinstance(length, int) and longest and length > longest:
        raise InputError(
            f"data.sequence_length: {length} is more than model.max_position_embeddings ({longest})."
        )
