"""Converts Hugging Face's `config.json`, of transformers 4 or 5, to `model` keys and back."""

import json
import math
from pathlib import Path
from typing import Any

from isotron.config.architecture import Architecture
from isotron.config.families import WRAPPERS, HuggingFace, family_named, find_form
from isotron.config.fields import MOST_PARTS
from isotron.config.model import ACTIVATION_ALIASES, ORIGINAL_LENGTH, ROPE_KEYS
from isotron.errors import notice, refuse_lfs_file

CONFIG = "config.json"
OWN_TYPE = "isotron"
"""This is the `model_type` of an export that transformers has no class for. Its `model` holds our keys."""
EXPORT_FORMAT = 1
_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads")
# Each of these changes what the model computes, unless it has this value.
_ONLY = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_causal": True,
    "partial_rotary_factor": 1,
}
_NULL_IS_OFF = ("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "q_lora_rank")
# transformers refuses an integer for some of these.
_FLOATS = (*_NULL_IS_OFF[:3], "routed_scaling_factor", "swiglu_limit", "partial_rotary_factor")
WRAPPER = "wrapper_type"
"""`text_settings` keeps a vision-language checkpoint's own `model_type` under this key."""


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds a JSON object, or raise OSError or ValueError."""
    refuse_lfs_file(path)
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not isinstance(stored, dict):
        raise ValueError("it is not a JSON object")
    return stored


def text_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the config of a vision-language checkpoint's text model. Any other config stays as it is."""
    if (kind := str(stored.get("model_type"))) not in WRAPPERS:
        return stored
    if not isinstance(text := stored.get("text_config"), dict):
        raise ValueError("it lacks text_config")
    outer = ("tie_word_embeddings", "eos_token_id", "quantization_config")
    shared = {key: stored[key] for key in outer if stored.get(key) is not None}
    usual = "mistral" if kind == "mistral3" else WRAPPERS[kind]  # Mistral Small 3.1 has the older text model.
    return {"model_type": usual} | text | shared | {WRAPPER: kind}


def from_hugging_face(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the unvalidated `model` keys, or raise ValueError with a clause that gives the reason."""
    try:
        return _read(text_settings(stored))
    except (AttributeError, TypeError, KeyError, IndexError, ArithmeticError) as error:
        raise ValueError(f"one of its values has the wrong type or size ({error})") from None


def _read(stored: dict[str, Any]) -> dict[str, Any]:
    kind = stored.get("model_type")
    if (version := (stored.get(OWN_TYPE) or {}).get("format_version", 1)) > EXPORT_FORMAT:
        raise ValueError(f"it has export format {version}, which needs a newer isotron")
    if kind == OWN_TYPE:
        return dict(stored["model"])
    family, form = find_form(str(kind))
    for key, only in (_ONLY | dict(form.only)).items():
        if key not in form.keys and stored.get(key) not in (None, only):
            raise ValueError(f"it sets {key} to {json.dumps(stored[key])}, which isotron does not implement")
    if stored.get("rope_interleaved"):
        notice("rope_interleaved in config.json has no effect, as it has none in transformers.")
    for key in ("num_hidden_layers", form.key_names.get("num_hidden_layers", "")):
        if (stored.get(key) or 0) > MOST_PARTS:
            raise ValueError(f"it has {stored[key]:,} layers, and the limit is {MOST_PARTS:,}")
    if "num_local_experts" in stored:
        stored = stored | {"num_experts": stored["num_local_experts"]}
    stored = stored | form.read(stored)
    values: dict[str, Any] = {
        key: stored.get(form.key_names.get(key, key), stored.get(key, default) if key in _SHAPE else default)
        for key, default in (dict.fromkeys(_SHAPE) | form.all_keys).items()
    }
    if missing := [form.key_names.get(key, key) for key in _SHAPE if values[key] is None]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    values |= {key: 0 for key in _NULL_IS_OFF if values.get(key, 0) is None}
    layers = range(values["num_hidden_layers"])
    values |= {"family": family}
    if "hidden_act" in values:
        values["hidden_act"] = ACTIVATION_ALIASES.get(values["hidden_act"], values["hidden_act"])
    if family_named(family).rotary:
        values |= _read_rope(stored, form, values)
    if form.skips_rope:
        values |= _read_layers_without_rope(stored, layers)
    if "num_experts" in values:
        sparse = stored.get("decoder_sparse_step", 1) if "mlp_only_layers" in values else 1
        dense = values.get("mlp_only_layers") or ()
        values["mlp_only_layers"] = [i for i in layers if i in dense or (i + 1) % sparse]
        values["num_shared_experts"] = int(form.shared_expert)
    types = _layer_types(stored, form, layers)
    if form.other_layers != "sliding_attention":
        return values | {"linear_attention_layers": [i for i in layers if types[i] != "full_attention"]}
    return values | {"sliding_window": 0} | _read_window(stored, form, values, layers, types)


def _layer_types(stored: dict[str, Any], form: HuggingFace, layers: range) -> list[str]:
    """Return each layer's type, or nothing if the architecture goes by other keys."""
    types = stored.get("layer_types") or []
    if unknown := set(types) - {"full_attention", form.other_layers}:
        raise ValueError(f"it has layers of the type {unknown.pop()}, which isotron does not implement")
    if types or not form.full_attention_every:
        return types
    every = stored.get(form.key_names.get("full_attention_every", ""), form.full_attention_every)
    return [form.other_layers if (i + 1) % every else "full_attention" for i in layers]


def _read_rope(stored: dict[str, Any], form: HuggingFace, known: dict[str, Any]) -> dict[str, Any]:
    """Read RoPE from transformers 4's rope_theta and rope_scaling, or from version 5's rope_parameters."""
    rope: dict[str, Any] = {}
    values: dict[str, Any] = {}
    positions, newer = known["max_position_embeddings"], stored.get("rope_parameters") or {}
    if "rope_local_base_freq" in known and newer:
        local = {"rope_type": "default", "rope_theta": known["rope_local_base_freq"]}
        given = local | (newer.get("sliding_attention") or {})
        if newer.keys() - {"full_attention", "sliding_attention"} or given["rope_type"] != "default":
            raise ValueError("its rope_parameters must be by kind of layer, and scale only full_attention")
        values["rope_local_base_freq"], newer = given["rope_theta"], newer.get("full_attention") or {}
    beside = {key: stored.get(key) for key in ("rope_theta", ORIGINAL_LENGTH)}
    for spelling in (beside, stored.get("rope_scaling") or {}, newer):
        for key, value in spelling.items():
            key = "rope_type" if key == "type" else key
            if isinstance(value, dict):
                raise ValueError("it has RoPE settings for each kind of layer, which isotron does not read")
            if value is not None and rope.setdefault(key, value) != value:
                raise ValueError(f"it gives two different values of {key}, {rope[key]} and {value}")
    kind = rope.setdefault("rope_type", "default")
    if kind not in ROPE_KEYS:
        raise ValueError(f"its RoPE type is {kind}, and isotron implements {', '.join(ROPE_KEYS)}")
    if "partial_rotary_factor" in known and kind != "proportional":
        values["partial_rotary_factor"] = rope.get("partial_rotary_factor", known["partial_rotary_factor"])
    elif "partial_rotary_factor" in known:
        values["partial_rotary_factor"] = 1
    elif rope.get("partial_rotary_factor", 1) != 1 and kind != "proportional":
        raise ValueError("it sets partial_rotary_factor, which isotron does not implement")
    rope.setdefault(ORIGINAL_LENGTH, positions)
    if kind == "longrope":
        rope.setdefault("factor", max(1, positions / rope[ORIGINAL_LENGTH]))
    if kind == "yarn":
        log = math.log(rope.setdefault("factor", positions / rope[ORIGINAL_LENGTH]))
        if (own := rope.get("mscale")) and (overall := rope.get("mscale_all_dim")):
            rope.setdefault("attention_factor", (1 + own * log / 10) / (1 + overall * log / 10))
    scaling = {key: rope[key] for key in ("rope_type", *ROPE_KEYS[kind]) if key in rope}
    values |= {"rope_theta": rope.get("rope_theta", form.rope_theta), "rope_scaling": scaling}
    if kind == "dynamic":  # transformers scales from max_position_embeddings on, whatever else is stated.
        scaling[ORIGINAL_LENGTH] = positions
        values["max_position_embeddings"] = int(positions * max(1, rope.get("factor", 1)))
    return values


def _read_layers_without_rope(stored: dict[str, Any], layers: range) -> dict[str, Any]:
    interval = stored.get("no_rope_layer_interval", 4)
    regular = [i for i in layers if (i + 1) % interval == 0]
    flags = stored.get("no_rope_layers")  # In spite of its name, 1 is a layer that has RoPE.
    without = regular if flags is None else [i for i in layers if not flags[i]]
    if without == regular:
        return {"no_rope_layer_interval": interval, "layers_without_rope": []}
    return {"no_rope_layer_interval": 0, "layers_without_rope": without}


def _read_window(
    stored: dict[str, Any], form: HuggingFace, values: dict[str, Any], layers: range, types: list[str]
) -> dict[str, Any]:
    size, kind = stored.get("sliding_window", form.default_window), form.model_type
    switched_on = stored.get("use_sliding_window")
    if form.window == "ambiguous" and switched_on:
        raise ValueError(f"it sets use_sliding_window, whose meaning for {kind} depends on the version")
    # transformers' SmolLM3 masks by its layer types, whatever use_sliding_window says.
    applies = switched_on or not form.window_switch or (form.skips_rope and types)
    if not (form.window and size and applies):
        return {}
    if form.window == "all":
        if not form.window_switch and "full_attention" in types:
            raise ValueError(f"it sets layer_types, whose meaning for {kind} depends on the version")
        full = []
    elif types:
        full = [i for i in layers if types[i] == "full_attention"]
    elif form.skips_rope:
        every = values["no_rope_layer_interval"] or len(layers) + 1
        full = [i for i in layers if (i + 1) % every and i not in values["layers_without_rope"]]
    else:
        full = [i for i in layers if i < stored.get("max_window_layers", 28)]
    return {"sliding_window": size, "full_attention_layers": full} if len(full) < len(layers) else {}


def to_hugging_face(arch: Architecture, family: str, form: HuggingFace) -> dict[str, Any]:
    """Return the `config.json`, for transformers 4 and 5, with as much of `arch` as `form` can express."""
    stored: dict[str, Any] = {"architectures": [form.class_name], "model_type": form.model_type}
    for key in (*_SHAPE, *form.all_keys):
        name, value = form.key_names.get(key, key), getattr(arch, key)
        stored[name] = stored.get(name) or (list(value) if isinstance(value, tuple) else value)
    stored |= {key: float(stored[key]) for key in _FLOATS if key in stored}
    stored |= {key: None for key in _NULL_IS_OFF if stored.get(key) == 0}
    stored["initializer_range"] = arch.initializer_range or form.all_keys["initializer_range"]
    stored |= {name: getattr(arch, key) for key, name in form.dropout_names.items()}
    if family_named(family).rotary:
        if arch.hidden_act == "gelu_new" and "hidden_act" in form.all_keys:
            stored[form.key_names.get("hidden_act", "hidden_act")] = "gelu_pytorch_tanh"
        stored |= _written_rope(arch, form) | _written_layers(arch, form)
    if "mlp_only_layers" in stored:
        stored["decoder_sparse_step"] = 1
    if form.shared_expert:
        stored["shared_expert_intermediate_size"] = arch.shared_expert_intermediate_size or 32
    return {key: value for key, value in (stored | form.write(arch, stored)).items() if value is not ...}


def _written_rope(arch: Architecture, form: HuggingFace) -> dict[str, Any]:
    scaling, theta = arch.rope_scaling.own_keys(), float(arch.rope_theta)
    stored: dict[str, Any] = {"rope_theta": theta}
    if arch.rope_scaling.rope_type == "dynamic":
        stored["max_position_embeddings"] = scaling.pop(ORIGINAL_LENGTH)
    stored["rope_scaling"] = None if arch.rope_scaling.rope_type == "default" else scaling
    newer = scaling | {"rope_theta": theta}
    if "partial_rotary_factor" in form.keys:
        newer = {"partial_rotary_factor": float(arch.partial_rotary_factor)} | newer
    if "rope_local_base_freq" in form.keys:
        stored["rope_local_base_freq"] = local = float(arch.rope_local_base_freq or theta)
        newer = {"full_attention": newer, "sliding_attention": {"rope_type": "default", "rope_theta": local}}
    return stored | {"rope_parameters": newer}


def _written_layers(arch: Architecture, form: HuggingFace) -> dict[str, Any]:
    layers = range(arch.num_hidden_layers)
    windows = [bool(arch.window(layer)) for layer in layers]
    stored: dict[str, Any] = {}
    if form.window in ("all", "listed"):
        # These architectures build a window's mask even if no layer has one.
        unused = form.default_window if form.full_attention_every else None
        stored["sliding_window"] = arch.sliding_window if any(windows) else unused
        if form.window_switch:
            stored["use_sliding_window"] = any(windows)
    if form.window == "listed":
        stored["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
        if form.window_switch:
            stored["max_window_layers"] = [*windows, True].index(True)
    if form.other_layers != "sliding_attention":
        stored["layer_types"] = [form.other_layers if arch.is_linear(i) else "full_attention" for i in layers]
    if form.skips_rope:
        stored["no_rope_layers"] = [int(arch.has_rope(layer)) for layer in layers]
        stored["no_rope_layer_interval"] = arch.no_rope_layer_interval or len(layers) + 1
    return stored
