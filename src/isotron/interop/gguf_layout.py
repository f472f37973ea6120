"""How llama.cpp describes a model: the architectures that fit, their settings, and their tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import gguf
import torch
from torch import Tensor

from isotron.config import Architecture
from isotron.config.families import hugging_face_forms
from isotron.config.model import RopeScaling
from isotron.config.stock import stock_form
from isotron.errors import InputError, notice
from isotron.model import Decoder
from isotron.model.rotary import frequencies, magnitude, scaled

_INTERLEAVED = ("llama", "smollm3", "granite")
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "attention_output_norm": "post_attention_norm",
    "mlp_output_norm": "post_ffw_norm",
    "self_attn.q_gate": "attn_q",
    **{f"linear_attn.in_{part}": "attn_qkv" for part in "qkv"},
    **{f"linear_attn.conv_{part}": "ssm_conv1d" for part in "qkv"},
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.router": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{
        f"mlp.{owner}{part}_proj": f"ffn_{part}{ending}"
        for owner, ending in (("", ""), ("experts.", "_exps"), ("shared_experts.0.", "_shexp"))
        for part in ("gate", "up", "down")
    },
}
_OWN_NAMES = {
    "phi3": {f"self_attn.{part}_proj": "attn_qkv" for part in "qkv"} | {"mlp.gate_proj": "ffn_up"},
    **{name: {"post_attention_layernorm": "post_attention_norm"} for name in ("qwen35", "qwen35moe")},
}
_ENDINGS = {"ssm_a": "", "ssm_dt": ".bias"}
# Each of Gated DeltaNet's tensors that follows the value heads, and the dimension that does.
_BY_VALUE_HEAD = dict.fromkeys(
    ("in_v", "conv_v", "in_proj_z", "in_proj_b", "in_proj_a", "A_log", "dt_bias"), 0
) | {"out_proj": 1}
_IN_FP32 = ("router", "shared_expert_gate", "conv_q", "conv_k", "conv_v")
_GEMMA_27B_LAYERS = 62
_ADVICE = "Export with --format hf, which llama.cpp's own converter, convert_hf_to_gguf.py, may take."


def gguf_form(arch: Architecture) -> tuple[str, Architecture]:
    """Return llama.cpp's name for the architecture, and the architecture as llama.cpp computes it.

    A model with a setting that llama.cpp would ignore is refused.
    """
    if arch.sliding_window >= arch.max_position_embeddings and not arch.rope_local_base_freq:
        arch = replace(arch, sliding_window=0, full_attention_layers=())
    form = stock_form(arch)
    if isinstance(form, str) or not form.form.gguf:
        reason = form if isinstance(form, str) else f"it is a {form.form.model_type}"
        written = sorted({family for family, other in hugging_face_forms().values() if other.gguf})
        raise InputError(
            f"GGUF is written for {', '.join(written)}, and this model is of none: {reason}. {_ADVICE}"
        )
    name, arch = form.form.gguf, form.arch
    if keys := [f"model.{key}" for key, found in _obstacles(name, arch).items() if found]:
        raise InputError(
            f"llama.cpp's {name} cannot have this model's {', '.join(keys)}, "
            "and would give other text. Use --format hf."
        )
    if name == "phi3" and arch.sliding_window:
        notice(
            f"llama.cpp's phi3 has no sliding window, so the file's context is "
            f"the window, {arch.sliding_window:,}."
        )
    if arch.rope_scaling.rope_type == "longrope":
        notice(
            "llama.cpp chooses LongRoPE's factors by its context size, and not by the text's length. "
            f"Run it with --ctx-size {arch.unscaled_length} for texts up to that long."
        )
    return name, replace(arch, rope_interleaved=name in _INTERLEAVED)


def _obstacles(name: str, arch: Architecture) -> dict[str, Any]:
    """Say for each key whether llama.cpp's architecture would ignore its value."""
    layers, scaling, usual = range(arch.num_hidden_layers), arch.rope_scaling, RopeScaling()
    tuned = ("beta_fast", "beta_slow", "attention_factor", "truncate")
    own_types = {"llama": ("llama3",), "phi3": ("longrope",)}.get(name, ())
    is_gemma, every = name == "gemma3", _attention_interval(arch)
    gemma_head = (
        arch.hidden_size // arch.num_attention_heads if len(layers) == _GEMMA_27B_LAYERS else arch.head_dim
    )
    return {
        "sliding_window": arch.sliding_window and name not in ("gemma3", "phi3"),
        "full_attention_layers": is_gemma
        and arch.sliding_window
        and (len(layers) < 6 or any(bool(arch.window(i)) != (i % 6 < 5) for i in layers)),
        "rope_local_base_freq": is_gemma and arch.sliding_window and arch.rope_local_base_freq != 1e4,
        "attention_multiplier": is_gemma
        and abs(arch.score_scale(0) ** 2 * gemma_head / arch.head_dim - 1) > 1e-6,
        "hidden_act": arch.hidden_act != ("gelu_new" if is_gemma else "silu"),
        "head_dim": name.startswith(("qwen2", "phi3"))
        and arch.head_dim * arch.num_attention_heads != arch.hidden_size,
        "attention_bias": name not in ("llama", "qwen2", "qwen2moe") and arch.attention_bias,
        "mlp_bias": name != "llama" and arch.mlp_bias,
        "no_rope_layer_interval": any(arch.has_rope(i) != (name != "smollm3" or i % 4 < 3) for i in layers),
        "linear_attention_layers": name.startswith("qwen35")
        and (not 1 < every <= len(layers) or any(arch.is_linear(i) != bool((i + 1) % every) for i in layers)),
        "linear_value_head_dim": arch.linear_value_head_dim != arch.linear_key_head_dim,
        "mlp_only_layers": arch.mlp_only_layers,
        "norm_topk_prob": arch.num_experts and arch.norm_topk_prob != (name != "qwen2moe"),
        "rope_scaling": scaling.rope_type not in ("default", "linear", "yarn", *own_types)
        or (
            scaling.rope_type == "yarn" and any(getattr(scaling, key) != getattr(usual, key) for key in tuned)
        ),
    }


def _attention_interval(arch: Architecture) -> int:
    """Return the number, from 1, of the first layer with full attention, which is llama.cpp's period."""
    return 1 + [*map(arch.is_linear, range(arch.num_hidden_layers)), False].index(False)


def settings_of(name: str, arch: Architecture) -> dict[str, Any]:
    """Return the file's hyperparameters. Each key names one of the GGUF writer's `add_` methods."""
    scaling, rotated = arch.rope_scaling, int(arch.head_dim * arch.partial_rotary_factor)
    settings: dict[str, Any] = {
        "vocab_size": arch.vocab_size,
        "context_length": arch.max_position_embeddings,
        "embedding_length": arch.hidden_size,
        "block_count": arch.num_hidden_layers,
        "feed_forward_length": arch.intermediate_size,
        "head_count": arch.num_attention_heads,
        "head_count_kv": arch.num_key_value_heads,
        "key_length": arch.head_dim,
        "value_length": arch.head_dim,
        "rope_dimension_count": rotated,
        "rope_freq_base": arch.rope_theta,
        "layer_norm_rms_eps": arch.rms_norm_eps,
    }
    if scaling.rope_type in ("linear", "yarn"):
        settings["rope_scaling_type"] = gguf.RopeScalingType(scaling.rope_type)
        settings["rope_scaling_factor"] = scaling.factor
    if scaling.rope_type in ("yarn", "longrope"):
        settings["rope_scaling_orig_ctx_len"] = scaling.original_max_position_embeddings
    if arch.num_experts:
        settings["expert_count"] = arch.num_experts
        settings["expert_used_count"] = arch.num_experts_per_tok
        settings["expert_feed_forward_length"] = arch.moe_intermediate_size
    if arch.num_shared_experts:
        settings["expert_shared_feed_forward_length"] = arch.shared_expert_intermediate_size
    if name == "phi3" and arch.sliding_window:
        settings["context_length"] = arch.sliding_window
    if scaling.rope_type == "longrope" and (rope := arch.rope(0)):
        settings["rope_scaling_attn_factors"] = float(magnitude(rope))
    if name == "gemma3":
        optional = {
            "sliding_window": arch.sliding_window,
            "final_logit_softcapping": arch.final_logit_softcapping,
        }
        settings |= {key: value for key, value in optional.items() if value}
        settings["gemma3_rope_bases"] = arch.rope_local_base_freq or arch.rope_theta, arch.rope_theta
    if name == "granite":
        settings["attention_scale"] = arch.attention_multiplier
        settings["embedding_scale"] = arch.embedding_multiplier
        settings["residual_scale"] = arch.residual_multiplier
        settings["logit_scale"] = arch.logits_scaling
    if name.startswith("qwen35"):
        settings["ssm_conv_kernel"] = arch.linear_conv_kernel_dim
        settings["ssm_state_size"] = arch.linear_key_head_dim
        settings["ssm_group_count"] = arch.linear_num_key_heads
        settings["ssm_time_step_rank"] = arch.linear_num_value_heads
        settings["ssm_inner_size"] = arch.linear_num_value_heads * arch.linear_value_head_dim
        settings["full_attention_interval"] = _attention_interval(arch)
        # The rotated pairs take turns among time, height and width, which on text are the same position.
        settings["rope_dimension_sections"] = [*(len(range(start, rotated // 2, 3)) for start in range(3)), 0]
    return settings


def is_rounded(name: str, tensor: Tensor) -> bool:
    """Say whether a tensor is stored in the export's dtype. Vectors, routers and filters stay in fp32."""
    return tensor.ndim > 1 and not name.endswith(tuple(f"{module}.weight" for module in _IN_FP32))


@dataclass
class GgufTensor:
    """One tensor of the file, as views of our parameters that are concatenated within each group of rows."""

    name: str
    """This is our name for the first parameter."""
    is_rounded: bool = False
    row_shape: tuple[int, ...] = ()
    groups: int = 1
    convert: Callable[[Tensor], Tensor] | None = None
    """If llama.cpp stores a function of the parameter, this is it."""
    views: list[Tensor] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(view.numel() for view in self.views) // math.prod(self.row_shape), *self.row_shape

    def values(self) -> Tensor:
        flat = [view.reshape(self.groups, -1) for view in self.views]
        joined = (torch.cat(flat, 1) if len(flat) > 1 else flat[0]).view(self.shape)
        return self.convert(joined) if self.convert else joined

    def fill(self, stored: Tensor) -> None:
        """Copy the file's values into the parameters. A converted one that differs becomes NaN."""
        if self.convert and torch.equal(stored.view(self.shape), self.values()):
            return
        parts = stored.view(self.groups, -1).split([view.numel() // self.groups for view in self.views], 1)
        for view, part in zip(self.views, parts, strict=True):
            view.fill_(torch.nan) if self.convert else view.copy_(part.reshape(view.shape))


def tensors_of(name: str, model: Decoder) -> dict[str, GgufTensor]:
    """Map each GGUF tensor name to the parameters that it holds."""
    arch, names, found = model.arch, _NAMES | _OWN_NAMES.get(name, {}), dict[str, GgufTensor]()
    for ours, parameter in model.named_parameters():
        module, _, kind = ours.rpartition(".")
        *layer, path = module.split(".", 2) if module.startswith("layers.") else [module]
        view = parameter.data[0] if path.endswith("shared_expert_gate") else parameter.data
        tensor = GgufTensor(ours, is_rounded(ours, parameter), tuple(view.shape[1:]))
        if arch.attention_gate and names[path] == "attn_q":
            tensor.groups = arch.num_attention_heads
        if getattr(model.get_submodule(module), "zero_centered", False):
            tensor.convert = lambda weight: 1 + weight
        elif names[path] == "ssm_a":
            tensor.convert = lambda log: -log.exp()
        if (dim := _BY_VALUE_HEAD.get(path.removeprefix("linear_attn."))) is not None:
            # llama.cpp tiles the value heads over the QK heads (0, 1, 0, 1), and we group them (0, 0, 1, 1).
            keys = arch.linear_num_key_heads
            view = view.unflatten(dim, (keys, arch.linear_num_value_heads // keys, -1)).transpose(
                dim, dim + 1
            )
        key = (f"blk.{layer[1]}." if layer else "") + names[path] + _ENDINGS.get(names[path], f".{kind}")
        found.setdefault(key, tensor).views.append(view)
    return found


def derived_tensors(name: str, model: Decoder) -> dict[str, GgufTensor]:
    """Return the tensors that llama.cpp needs beside the parameters."""
    scaling, found = model.arch.rope_scaling, {}
    if scaling.rope_type == "llama3" and (rope := model.arch.rope(0)):
        plain = frequencies(rope, torch.device("cpu"))
        found["rope_freqs.weight"] = GgufTensor("", views=[plain / scaled(plain, rope)])
    for side in ("long", "short") if scaling.rope_type == "longrope" else ():
        found[f"rope_factors_{side}.weight"] = GgufTensor(
            "", views=[torch.tensor(getattr(scaling, f"{side}_factor"))]
        )
    if name == "qwen2moe" and model.lm_head is None:  # llama.cpp's qwen2moe cannot tie its head.
        found["output.weight"] = tensors_of(name, model)["token_embd.weight"]
    return found
