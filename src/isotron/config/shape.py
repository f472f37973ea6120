"""Fills the `model` section from a stored model, a preset, the family and the width, and checks it."""

import json
import math
from typing import Any

from isotron.config.architecture import Architecture
from isotron.config.families import LAYER_LISTS, family_named, unused_keys, with_defaults
from isotron.config.fields import either
from isotron.config.model import DROPOUTS, PART_KINDS, WHEN_NULL, ModelConfig, RopeScaling
from isotron.config.presets import PRESETS, preset_values
from isotron.config.schema import Config
from isotron.config.stages import check_stages
from isotron.config.validation import validate
from isotron.errors import InputError, naming_key

_MOST_EXPERTS = 2**17
_BY_KIND_OF_LAYER = (
    "global_head_dim",
    "num_global_key_value_heads",
    "attention_k_eq_v",
    "num_kv_shared_layers",
)
# These keys may differ from the stored model's, since its weights still fit.
_FREE_WITH_WEIGHTS = (
    *("preset", "init_from", "max_position_embeddings", "z_loss"),
    *DROPOUTS,
    *("rope_theta", "rope_scaling", "sliding_window", "full_attention_layers"),
    *("rope_local_base_freq", "llama_4_scaling_beta", "attn_logit_softcapping", "final_logit_softcapping"),
    *("num_experts_per_tok", "router_bias_step", "router_aux_loss_coef"),
    *("loop_counts", "act_threshold", "halting_bias", "ponder_cost"),
    *("init", "initializer_range", "init_output"),
)


def with_preset(config: Config) -> Config:
    """Fill the unset `model` keys from the preset, and check what is known of the shape."""
    if config.lora.init == "adapter" and not config.model.init_from:
        raise InputError("lora.init: name the adapter to go on training with model.init_from.")
    if config.lora.quantize and not config.lora.is_on:
        raise InputError(
            "lora.quantize: quantised weights are frozen, so it needs adapters. Add lora.rank=16"
        )
    if config.lora.quantize and config.system.precision == "fp8":
        raise InputError(
            "lora.quantize: quantised weights are multiplied in 16 bits. Leave system.precision out."
        )
    if config.lora.rank and not config.model.init_from:
        raise InputError("lora.rank: adapters need trained weights to adapt. Name them with model.init_from.")
    keys = [f"model.{key}" for key in ("size", "preset", "init_from") if getattr(config.model, key)]
    if len(keys) > 1:
        raise InputError(f"{' and '.join(keys)} each give the shape. Keep one, as with {keys[0]}=null.")
    if preset := config.model.preset:
        given = preset_values(preset)
        with naming_key(preset):
            values = validate({"model": given}).model
        # A run must not depend on a file that may move, so only its values are kept.
        config = _based_on(config, values).updated({"model.preset": preset if preset in PRESETS else None})
    check_shape(config)
    return config


def with_stored_model(config: Config, stored: ModelConfig, name: str | None = None) -> Config:
    """Take the shape of the model that `init_from` names, and refuse keys that its weights do not fit."""
    name, unused = name or config.model.init_from, unused_keys(stored)
    free = set(_FREE_WITH_WEIGHTS)
    if any(getattr(stored, key) for key in _BY_KIND_OF_LAYER):
        # Then a layer's window decides its weights' shapes.
        free -= {"full_attention_layers", *["sliding_window"] * (config.model.sliding_window == 0)}
    for key, value in config.model:
        theirs = with_defaults(stored)[key] if key in (*PART_KINDS, *WHEN_NULL) else getattr(stored, key)
        if (
            key == "family"
            and {value, theirs} == {"llama", "qwen2"}
            and not (stored.attention_bias or stored.num_experts)
        ):
            continue  # The two families differ only in attention biases and experts.
        if key == "vocab_size" and has_grown(theirs, config):
            continue
        if value not in (None, theirs) and key not in free and key not in unused:
            raise InputError(
                f"model.{key}: {json.dumps(value)} does not fit the weights of {name}, which has "
                f"{json.dumps(theirs)}. Leave the key out, as with model.{key}=null."
            )
    rows, longest = stored.max_position_embeddings or 0, config.model.max_position_embeddings or 0
    if longest > rows and not family_named(stored.family).rotary:
        raise InputError(
            f"model.max_position_embeddings: {name} has learned {rows:,} positions, and its embedding cannot "
            f"grow to {longest:,}."
        )
    config = _based_on(config, stored)
    check_shape(config)
    return config


def has_grown(size: int | None, config: Config) -> bool:
    """Return whether the config's vocabulary is `size` plus tokens that a chat template has added."""
    added = len(either(config.tokenizer.add_tokens, ()))
    return size is not None and size < (config.model.vocab_size or 0) <= size + added


def whole_model(values: dict[str, Any]) -> ModelConfig:
    """Build a complete `model` section from keys that give at least the width and the depth."""
    return with_shape(validate({"model": values}), 0, 0).model


def _based_on(config: Config, base: ModelConfig) -> Config:
    values, model = {key: value for key, value in base if key not in (*DROPOUTS, "size")}, config.model
    for key in LAYER_LISTS if model.num_hidden_layers else ():
        values[key] = values[key] and tuple(i for i in values[key] if i < (model.num_hidden_layers or 0))
    if model.rope_scaling:
        length = base.max_position_embeddings
        if base.rope_scaling and base.rope_scaling.rope_type == "dynamic":
            length = base.rope_scaling.original_max_position_embeddings
        config = config.updated({"model.rope_scaling": model.rope_scaling.extending(length)})
    return _filled(config, values)


def _filled(config: Config, values: dict[str, Any]) -> Config:
    """Fill the unset `model` keys from `values`. Keys of parts that the model lacks stay unset."""
    new = {key: values[key] for key, value in config.model if value is None and key in values}
    unused = unused_keys(config.model.model_copy(update=new))
    return config.updated({f"model.{key}": value for key, value in new.items() if key not in unused})


def with_shape(config: Config, width: int, layers: int) -> Config:
    """Fill every unset `model` key, except `vocab_size` and `max_position_embeddings`."""
    model, family, values = config.model, family_named(config.model.family), with_defaults(config.model)
    width, heads = _width_and_heads(model, width)
    size, experts, mup = max(2, width // heads), values["num_experts"], values["mup"]
    top_k = either(model.num_experts_per_tok, min(values["num_experts_per_tok"], max(1, experts)))
    expert_width = either(
        model.moe_intermediate_size, -(-width * (1 if family.looped else 3) // (8 * top_k)) * 8
    )
    loops = either(model.max_loop_iters, max(values["loop_counts"], default=16))
    derived = {
        "family": "qwen3",
        "hidden_size": width,
        "num_hidden_layers": values["prelude_layers"] + 1 + values["coda_layers"]
        if family.looped
        else layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4 if family.looped and heads % 4 == 0 else heads,
        "head_dim": width // heads,
        "intermediate_size": width * 4 // 3
        if family.looped
        else width * (3 if values["mlp_type"] != "plain" else 4),
        "tie_word_embeddings": not mup,
        "attention_bias": values["bias"],
        "mlp_bias": values["bias"],
        "rope_scaling": RopeScaling(),
        "kv_lora_rank": max(1, width // 4),
        "q_lora_rank": max(1, width * 3 // 4),
        "qk_rope_head_dim": max(2, size // 4 * 2),
        "qk_nope_head_dim": size,
        "v_head_dim": size,
        "moe_intermediate_size": expert_width,
        "shared_expert_intermediate_size": expert_width * top_k,
        "router_aux_loss_coef": 0.0 if values["router_bias"] else 0.1,
        "max_loop_iters": loops,
        "halting_bias": -math.log(loops - 1) if loops > 2 else 0.0,
        "init_output": "plain" if mup else "scaled",
    }
    chosen = {key: value for key, value in values.items() if value is not None}
    known = derived | chosen | {"num_experts_per_tok": top_k}
    known |= family.derive(known)
    del known["mlp_type"], known["norm_type"]
    known = {key: value for key, value in known.items() if key not in WHEN_NULL or value != WHEN_NULL[key]}
    # Check without head_dim, so that a head count that does not divide the width gets its own error.
    check_shape(_filled(config, known | {"head_dim": None}))
    config = _filled(config, known)
    _check_layers(config.model)
    for scaling in (stage.rope_scaling for stage in config.data.stages if stage.rope_scaling):
        _check_layers(config.model.model_copy(update={"rope_scaling": scaling.extending(1)}))
    return config


def _width_and_heads(model: ModelConfig, width: int) -> tuple[int, int]:
    heads, group = model.num_attention_heads, model.num_key_value_heads or 1
    if model.hidden_size:
        width = model.hidden_size
    elif heads and not model.head_dim:
        width = -(-width // (2 * heads)) * 2 * heads
    elif not heads:
        width = -(-width // (32 * group)) * 32 * group
    best = 128 if family_named(model.family).looped and width >= 2048 else 64 if width > 128 else 32
    usual = next((size for size in (best, 32, 16, 8, 4, 2) if width % size == 0), width)
    return width, heads or max(1, width // (model.head_dim or usual) // group) * group


def check_shape(config: Config) -> None:
    """Refuse a shape that cannot be built, as soon as the keys that show it are known."""
    model, values = config.model, with_defaults(config.model)
    if model.init_from and not model.family:
        return  # The stored model's shape is not known yet.
    (_check_latent if values["attn_type"] == "mla" else _check_heads)(model)
    layers, top_k, experts = model.num_hidden_layers, model.num_experts_per_tok, values["num_experts"]
    if top_k and experts and top_k > experts:
        raise InputError(f"model.num_experts_per_tok: {top_k} is more than model.num_experts ({experts}).")
    groups, kept = values["n_group"], values["topk_group"]
    if experts and (kept > groups or (groups > 1 and (experts % groups or experts < 2 * groups))):
        raise InputError(
            f"model.n_group: {experts} experts do not form {groups} equal groups of two or more, "
            f"of which model.topk_group keeps {kept}."
        )
    if top_k and experts and top_k > experts // groups * kept:
        raise InputError(
            f"model.num_experts_per_tok: {top_k} is more than model.topk_group ({kept}) groups hold."
        )
    if layers and experts and layers * experts > _MOST_EXPERTS:
        raise InputError(
            f"model.num_experts: {layers:,} layers of {experts:,} experts "
            f"are more than the limit of {_MOST_EXPERTS:,} experts in all."
        )
    if family_named(model.family).looped and layers not in (
        None,
        values["prelude_layers"] + 1 + values["coda_layers"],
    ):
        raise InputError(
            f"model.num_hidden_layers: {layers} is not model.prelude_layers + 1 + model.coda_layers "
            f"({values['prelude_layers']} + 1 + {values['coda_layers']}). In the recurrent family, set those "
            "two and leave this key out."
        )
    for key in LAYER_LISTS:
        if layers and (last := max(getattr(model, key) or [0])) >= layers:
            raise InputError(f"model.{key}: there is no layer {last}. They count from 0 to {layers - 1}.")
    check_stages(config)
    length, longest = config.data.sequence_length, model.max_position_embeddings
    if isinstance(length, int) and longest and length > longest:
        raise InputError(
            f"data.sequence_length: {length} is more than model.max_position_embeddings ({longest}). "
            + (
                "Lower it, or raise that."
                if family_named(model.family).rotary or not model.init_from
                else "Lower it."
            )
        )


def _check_layers(model: ModelConfig) -> None:
    """Refuse settings of single layers that do not fit together, once the whole shape is known."""
    # The data gives these two sizes later, and no check here reads them.
    arch = Architecture.of(model.model_copy(update={"vocab_size": 1, "max_position_embeddings": 1}))
    if arch.linear_num_key_heads and arch.linear_num_value_heads % arch.linear_num_key_heads:
        raise InputError(
            f"model.linear_num_key_heads: {arch.linear_num_key_heads} does not divide "
            f"model.linear_num_value_heads ({arch.linear_num_value_heads})."
        )
    if arch.num_attention_heads % (arch.num_global_key_value_heads or 1):
        raise InputError(
            f"model.num_global_key_value_heads: {arch.num_global_key_value_heads} does not divide "
            f"model.num_attention_heads ({arch.num_attention_heads})."
        )
    if arch.swiglu_limit and arch.hidden_act != "silu":
        raise InputError(
            f"model.hidden_act: experts with model.swiglu_limit have a fixed activation, and would ignore "
            f"{arch.hidden_act}. Leave the key out, or set model.swiglu_limit=0."
        )
    if arch.attention_k_eq_v and arch.rope_interleaved:
        raise InputError("model.attention_k_eq_v does not work with model.rope_interleaved. Turn one off.")
    if 0 < arch.rope_local_base_freq <= 1:
        raise InputError("model.rope_local_base_freq: a RoPE base must be more than 1, and 0 is off.")
    for layer in range(max(0, arch.num_hidden_layers - arch.num_kv_shared_layers), arch.num_hidden_layers):
        if arch.kv_source(layer) is None and not arch.is_linear(layer):
            raise InputError(
                f"model.num_kv_shared_layers: layer {layer} would reuse keys and values, but no earlier "
                "layer with the same window makes its own. Lower it, or change model.full_attention_layers."
            )
    for rope in filter(None, set(map(arch.rope, range(arch.num_hidden_layers)))):
        if rope.size % 2 or not rope.size:
            key = "global_head_dim" if arch.partial_rotary_factor == 1 else "partial_rotary_factor"
            raise InputError(
                f"model.{key}: rotary positions need an even size, "
                f"but {rope.size} of a head's {rope.head_size} features would be rotated."
            )
        lengths = {len(rope.scaling.short_factor), len(rope.scaling.long_factor)}
        if rope.scaling.rope_type == "longrope" and lengths != {rope.size // 2}:
            raise InputError(
                f"model.rope_scaling: short_factor and long_factor each need {rope.size // 2} numbers, "
                "one for each rotated pair."
            )


def _check_heads(model: ModelConfig) -> None:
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
    if size % 2 and family_named(model.family).rotary:
        raise InputError(f"model.head_dim: rotary positions need an even head size, but it is {size}.")


def _check_latent(model: ModelConfig) -> None:
    if not family_named(model.family).rotary:
        raise InputError(f"model.attn_type: mla needs rotary positions, which {model.family} does not have.")
    if (size := model.qk_rope_head_dim or 0) % 2:
        raise InputError(f"model.qk_rope_head_dim: rotary positions need an even size, but it is {size}.")
