"""Finds the architecture of transformers that computes the same function as a model, if there is one."""

from dataclasses import asdict, dataclass
from typing import Any

from isotron.config.architecture import FAMILY_FIELDS, Architecture
from isotron.config.families import HuggingFace, family_named, hugging_face_forms
from isotron.config.hugging_face import from_hugging_face, to_hugging_face
from isotron.config.model import DROPOUTS
from isotron.config.shape import whole_model
from isotron.errors import InputError

# These matter only in training, are folded into the weights on export, or are compared in another form.
_NOT_COMPARED = (
    *("family", *DROPOUTS, "z_loss", "init", "init_output", "initializer_range"),
    *("router_aux_loss_coef", "router_bias_step", "mup", "rope_interleaved", "bias", "attention_bias"),
    *("no_rope_layer_interval", "layers_without_rope", "sliding_window", "full_attention_layers"),
    *("mlp_only_layers", "mlp_bias", "mlp_type", "norm_type", *FAMILY_FIELDS),
    *("attention_multiplier", "global_head_dim", "num_global_key_value_heads"),
)
_FIXED_PARTS = [key for key in FAMILY_FIELDS if key not in ("rotary", "qk_norm", "attention_output_bias")]
_SHARED = ("num_shared_experts", "shared_expert_intermediate_size", "shared_expert_gate")


@dataclass(frozen=True)
class StockForm:
    """A model expressed as one of transformers' architectures."""

    form: HuggingFace
    stored: dict[str, Any]
    """This is the content of `config.json`."""
    arch: Architecture
    """This may have biases or a shared expert that the model lacks. At zero, they change nothing."""


def stock_form(arch: Architecture) -> StockForm | str:
    """Return the transformers architecture that fits the model, or else the reason why none does.

    An architecture fits if the `config.json` written for it reads back as the same model.
    """
    if arch.looped:
        return "it has recurrent depth"
    fits, misfits = [], []
    for family, form in hugging_face_forms(arch.family).values():
        # transformers computes a plugin's part only in an architecture whose own family has that part.
        if not arch.plugin_parts.items() <= family_named(family).defaults.items():
            continue
        experts = form.keys.get("num_experts")  # A default of 0 means that they are optional.
        if (experts != 0 and bool(experts) != bool(arch.num_experts)) or not _has_same_parts(arch, family):
            continue
        try:
            stored = to_hugging_face(arch, family, form)
            other = Architecture.of(whole_model(from_hugging_face(stored)))
        except (ValueError, InputError):
            continue
        lost, added = _differences(arch, other)
        if form.heads_divide_width and arch.hidden_size % arch.num_attention_heads:
            lost.append("model.num_attention_heads")  # transformers refuses it, whatever the head's size.
        if lost:
            misfits.append(((len(lost), family != arch.family), form.class_name, lost))
        else:
            is_other = family != arch.family  # Another family wins only if it needs no added weights.
            fits.append(((is_other and added > 0, added, is_other), StockForm(form, stored, other)))
    if fits:
        return min(fits, key=lambda fit: fit[0])[1]
    if not misfits and arch.plugin_parts:
        named = " and ".join(f"model.{key}={name}" for key, name in arch.plugin_parts.items())
        return f"it has {named}, from a plugin"
    if not misfits and arch.latent and not arch.sigmoid_router:
        return "it has latent attention (model.attn_type)"
    if not misfits:
        return "no stock architecture has these parts together"
    _, nearest, lost = min(misfits)
    return f"the nearest one, {nearest}, cannot have its {', '.join(lost)}"


def _has_same_parts(arch: Architecture, family: str) -> bool:
    """Return whether a family has the model's parts, of those that no setting adds or removes."""
    record = family_named(family)
    same = all(getattr(arch, key) == getattr(record, key) for key in _FIXED_PARTS)
    return same and arch.latent == (record.defaults.get("attn_type") == "mla")


def _differences(ours: Architecture, theirs: Architecture) -> tuple[list[str], int]:
    """Return the keys of `ours` that `theirs` does not honour, and how many kinds of weights it adds."""
    needed, optional = _logit_settings(ours)
    given, offered = _logit_settings(theirs)
    keys = [key for key in needed if ours.num_shared_experts or key not in _SHARED]
    lost = [key for key in keys if needed[key] != given[key]]
    lost += [key.partition(" ")[0] for key in optional if optional[key] > offered[key]]
    added = sum(offered[key] > optional[key] for key in optional)
    return [f"model.{key}" if " " not in key else key for key in dict.fromkeys(lost)], added


def _logit_settings(arch: Architecture) -> tuple[dict[str, Any], dict[str, bool]]:
    """Return the settings that decide the logits, and which biases exist, each by its config key."""
    layers = range(arch.num_hidden_layers)
    values = {key: value for key, value in asdict(arch).items() if key not in _NOT_COMPARED}
    if arch.rope_scaling.rope_type == "dynamic":  # config.json states the original length in its place.
        del values["max_position_embeddings"]
    values |= {
        "q/k norm or lack of one": arch.qk_norm,
        "kinds of positions, norms and MLPs": (arch.rotary, arch.norm_type, arch.mlp_type),
        "no_rope_layer_interval": list(map(arch.has_rope, layers)),
        "sliding_window": list(map(arch.window, layers)),
        "mlp_only_layers": list(map(arch.has_experts, layers)),
        "attention_multiplier": [round(arch.score_scale(layer), 7) for layer in layers],
        "global_head_dim": [arch.head_size(i) / arch.query_size for i in layers],
        "num_global_key_value_heads": [arch.kv_heads(i) / (arch.num_key_value_heads or 1) for i in layers],
    }
    if not any(map(arch.has_dense_mlp, layers)):
        values["intermediate_size"] = 0
    if not any(map(arch.window, layers)):
        values["rope_local_base_freq"] = 0
    return values, {
        "bias": arch.bias and arch.layer_norm,
        "attention_bias": arch.attention_bias,
        "attention_bias (output)": arch.attention_bias and arch.attention_output_bias,
        "mlp_bias": arch.mlp_bias,
    }
