"""Converts Hugging Face's `config.json`, of transformers 4 or 5, to `model` keys and back."""

import json
import math
from pathlib import Path
from typing import Any

from isotron.config.architecture import Architecture
from isotron.config.families import HuggingFace, family_named, find_form
from isotron.config.fields import MOST_PARTS
from isotron.config.model import ROPE_KEYS
from isotron.errors import notice, refuse_lfs_file

CONFIG = "config.json"
OWN_TYPE = "isotron"
"""This is the `model_type` of an export that transformers has no class for. Its `model` holds our keys."""
EXPORT_FORMAT = 1
_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads")
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}
# Each of these changes what the model computes, unless it has this value.
_ONLY = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "partial_rotary_factor": 1,
}
_ORIGINAL = "original_max_position_embeddings"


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


def from_hugging_face(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the unvalidated `model` keys, or raise ValueError with a clause that gives the reason."""
    try:
        return _read(stored)
    except (AttributeError, TypeError, KeyError, IndexError, ArithmeticError) as error:
        raise ValueError(f"one of its values has the wrong type or size ({error})") from None


def _read(stored: dict[str, Any]) -> dict[str, Any]:
    kind = stored.get("model_type")
    if (version := (stored.get(OWN_TYPE) or {}).get("format_version", 1)) > EXPORT_FORMAT:
        raise ValueError(f"it has export format {version}, which needs a newer isotron")
    if kind == OWN_TYPE:
        return dict(stored["model"])
    family, form = find_form(str(kind))
    for key, only in _ONLY.items():
        if stored.get(key) not in (None, only):
            raise ValueError(f"it sets {key} to {json.dumps(stored[key])}, which isotron does not implement")
    if stored.get("rope_interleaved"):
        notice("rope_interleaved in config.json has no effect, as it has none in transformers.")
    if "num_local_experts" in stored:
        stored = stored | {"num_experts": stored["num_local_experts"]}
    values: dict[str, Any] = {
        key: stored.get(form.key_names.get(key, key), stored.get(key, default) if key in _SHAPE else default)
        for key, default in (dict.fromkeys(_SHAPE) | form.all_keys).items()
    }
    if missing := [form.key_names.get(key, key) for key in _SHAPE if values[key] is None]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    if values["num_hidden_layers"] > MOST_PARTS:
        raise ValueError(f"it has {values['num_hidden_layers']:,} layers, and the limit is {MOST_PARTS:,}")
    layers = range(values["num_hidden_layers"])
    values |= {"family": family}
    values["hidden_act"] = _ACTIVATIONS.get(values["hidden_act"], values["hidden_act"])
    if family_named(family).rotary:
        values |= _read_rope(stored, values["max_position_embeddings"], form.rope_theta)
    if form.skips_rope:
        values |= _read_layers_without_rope(stored, layers)
    if "num_experts" in values:
        sparse = stored.get("decoder_sparse_step", 1)
        dense = values["mlp_only_layers"] or ()
        values["mlp_only_layers"] = [i for i in layers if i in dense or (i + 1) % sparse]
        values["num_shared_experts"] = int(form.shared_expert)
    return values | _read_window(stored, form, values, layers)


def _read_rope(stored: dict[str, Any], positions: int, theta: float) -> dict[str, Any]:
    """Read RoPE from transformers 4's rope_theta and rope_scaling, or from version 5's rope_parameters."""
    rope: dict[str, Any] = {}
    beside = {key: stored.get(key) for key in ("rope_theta", _ORIGINAL)}
    for spelling in (beside, stored.get("rope_scaling") or {}, stored.get("rope_parameters") or {}):
        for key, value in spelling.items():
            key = "rope_type" if key == "type" else key
            if isinstance(value, dict):
                raise ValueError("it has RoPE settings for each kind of layer, which isotron does not read")
            if value is not None and rope.setdefault(key, value) != value:
                raise ValueError(f"it gives two different values of {key}, {rope[key]} and {value}")
    kind = rope.setdefault("rope_type", "default")
    if kind not in ROPE_KEYS:
        raise ValueError(f"its RoPE type is {kind}, and isotron implements {', '.join(ROPE_KEYS)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError("it sets partial_rotary_factor, which isotron does not implement")
    rope.setdefault(_ORIGINAL, positions)
    if kind == "yarn":
        log = math.log(rope.setdefault("factor", positions / rope[_ORIGINAL]))
        if (own := rope.get("mscale")) and (overall := rope.get("mscale_all_dim")):
            rope.setdefault("attention_factor", (1 + own * log / 10) / (1 + overall * log / 10))
    scaling = {key: rope[key] for key in ("rope_type", *ROPE_KEYS[kind]) if key in rope}
    values = {"rope_theta": rope.get("rope_theta", theta), "rope_scaling": scaling}
    if kind == "dynamic":  # transformers scales from max_position_embeddings on, whatever else is stated.
        scaling[_ORIGINAL] = positions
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
    stored: dict[str, Any], form: HuggingFace, values: dict[str, Any], layers: range
) -> dict[str, Any]:
    size, kind = stored.get("sliding_window", form.default_window), form.model_type
    switched_on = stored.get("use_sliding_window")
    types = stored.get("layer_types")
    if unknown := set(types or ()) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"it has layers of the type {unknown.pop()}, which isotron does not implement")
    if form.window == "ambiguous" and switched_on:
        raise ValueError(f"it sets use_sliding_window, whose meaning for {kind} depends on the version")
    # transformers' SmolLM3 masks by its layer types, whatever use_sliding_window says.
    applies = switched_on or not form.window_switch or (form.skips_rope and types)
    if not (form.window and size and applies):
        return {}
    if form.window == "all":
        if not form.window_switch and "full_attention" in (types or ()):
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
    layers = range(arch.num_hidden_layers)
    stored: dict[str, Any] = {"architectures": [form.class_name], "model_type": form.model_type}
    for key in (*_SHAPE, *form.all_keys):
        name, value = form.key_names.get(key, key), getattr(arch, key)
        stored[name] = stored.get(name) or (list(value) if isinstance(value, tuple) else value)
    stored["initializer_range"] = arch.initializer_range or form.all_keys["initializer_range"]
    stored |= {name: getattr(arch, key) for key, name in form.dropout_names.items()}
    if not family_named(family).rotary:
        return stored
    if arch.hidden_act == "gelu_new":
        stored["hidden_act"] = "gelu_pytorch_tanh"
    scaling = arch.rope_scaling.own_keys()
    if arch.rope_scaling.rope_type == "dynamic":
        stored["max_position_embeddings"] = scaling.pop(_ORIGINAL)
    stored |= {
        "rope_theta": float(arch.rope_theta),
        "rope_scaling": None if arch.rope_scaling.rope_type == "default" else scaling,
        "rope_parameters": scaling | {"rope_theta": float(arch.rope_theta)},
    }
    windows = [bool(arch.window(layer)) for layer in layers]
    if form.window in ("all", "listed"):
        stored["sliding_window"] = arch.sliding_window if any(windows) else None
        if form.window_switch:
            stored["use_sliding_window"] = any(windows)
    if form.window == "listed":
        stored["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
        stored["max_window_layers"] = [*windows, True].index(True)
    if form.skips_rope:
        stored["no_rope_layers"] = [int(arch.has_rope(layer)) for layer in layers]
        stored["no_rope_layer_interval"] = arch.no_rope_layer_interval or len(layers) + 1
    if "num_experts" in stored:
        stored["decoder_sparse_step"] = 1
    if form.shared_expert:
        stored["shared_expert_intermediate_size"] = arch.shared_expert_intermediate_size or 32
    return stored
