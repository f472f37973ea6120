"""Which of transformers' architectures computes what a model computes, if any does."""

from dataclasses import asdict, dataclass
from typing import Any

from isotron.config.architecture import Architecture
from isotron.config.hugging_face import STOCK, from_hugging_face, to_hugging_face
from isotron.config.model import DROPOUTS
from isotron.config.shape import whole_model
from isotron.errors import InputError

# Only training reads these, or an export folds them into the weights, or they are compared by layer.
_NOT_COMPARED = (
    *("family", *DROPOUTS, "z_loss", "init", "init_output", "initializer_range"),
    *("router_aux_loss_coef", "router_bias_step", "mup", "rope_interleaved", "bias", "attention_bias"),
    *("no_rope_layer_interval", "layers_without_rope", "sliding_window", "full_attention_layers"),
    *("mlp_only_layers", "mlp_bias"),
)
_SHARED = ("num_shared_experts", "shared_expert_intermediate_size", "shared_expert_gate")


@dataclass(frozen=True)
class StockForm:
    model_type: str
    stored: dict[str, Any]
    """Its `config.json`."""
    arch: Architecture
    """It may have biases or a shared expert that the model lacks. At zero, they change nothing."""


def stock_form(arch: Architecture) -> StockForm | str:
    """Or else the reason that there is none. A config fits if it reads back as the same model."""
    if arch.parts.looped:
        return "it has recurrent depth"
    if arch.latent:
        return "it has latent attention (model.attn_type)"
    fits, misfits = [], []
    for kind, stock in STOCK.items():
        stored = to_hugging_face(arch, kind)
        if ("num_experts" in stored) != (arch.num_experts > 0):
            continue
        try:
            other = Architecture.of(whole_model(from_hugging_face(stored)))
        except (ValueError, InputError):
            continue
        lost, added = _differences(arch, other)
        if kind in ("llama", "gpt2") and arch.hidden_size % arch.num_attention_heads:
            lost.append("model.num_attention_heads")  # transformers refuses it, whatever the head's size.
        if lost:
            misfits.append(((len(lost), stock.family != arch.family), stock.class_name, lost))
        else:
            fits.append(((added, stock.family != arch.family), StockForm(kind, stored, other)))
    if fits:
        return min(fits, key=lambda fit: fit[0])[1]
    if not misfits:
        return "no stock architecture has these parts together"
    _, nearest, lost = min(misfits)
    return f"the nearest one, {nearest}, cannot have its {', '.join(lost)}"


def _differences(ours: Architecture, theirs: Architecture) -> tuple[list[str], int]:
    """The keys that `theirs` does not honour, and how many kinds of weights it adds."""
    needed, optional = _function(ours)
    given, offered = _function(theirs)
    keys = [key for key in needed if ours.num_shared_experts or key not in _SHARED]
    lost = [key for key in keys if needed[key] != given[key]]
    lost += [key.partition(" ")[0] for key in optional if optional[key] > offered[key]]
    added = sum(offered[key] > optional[key] for key in optional)
    return [f"model.{key}" if " " not in key else key for key in dict.fromkeys(lost)], added


def _function(arch: Architecture) -> tuple[dict[str, Any], dict[str, bool]]:
    """What decides the logits, and which biases there are, by the key that sets each."""
    parts, layers = arch.parts, range(arch.num_hidden_layers)
    values = {key: value for key, value in asdict(arch).items() if key not in _NOT_COMPARED}
    values |= {
        "q/k norm or lack of one": parts.qk_norm,
        "kinds of positions, norms and MLPs": (parts.rotary, parts.layer_norm, parts.gated_mlp),
        "no_rope_layer_interval": list(map(arch.has_rope, layers)),
        "sliding_window": list(map(arch.window, layers)),
        "mlp_only_layers": list(map(arch.has_experts, layers)),
    }
    return values, {
        "bias": arch.bias and parts.layer_norm,
        "attention_bias": arch.attention_bias,
        "attention_bias (output)": arch.attention_bias and parts.attention_output_bias,
        "mlp_bias": arch.mlp_bias,
    }
