"""Writes the table of families in docs/models.md from their records. `make docs` runs it."""

import re
from pathlib import Path

from isotron import plugins
from isotron.config import Architecture, load_config
from isotron.config.derive import without_data
from isotron.config.families import WRAPPERS, family_named
from isotron.config.layout import ParallelDims, obstacle

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
MARK = "<!-- `make docs` writes this table from the families' records. -->\n"


def _parts(arch: Architecture) -> list[str]:
    multipliers = arch.embedding_multiplier, arch.residual_multiplier, arch.logits_scaling
    found = {
        "LayerNorm": arch.layer_norm,
        "norms of 1 + weight": arch.zero_centered_norm,
        "norms after each branch": arch.norm_placement == "after",
        "norms on both sides": arch.norm_placement == "both",
        "a plain GELU MLP": not arch.gated_mlp,
        "GeGLU": arch.gated_mlp and arch.hidden_act != "silu",
        "biases": arch.attention_bias,
        "a parallel residual": arch.use_parallel_residual,
        "fixed multipliers": multipliers != (1, 1, 1),
        "learned positions": not arch.rotary,
        "layers without RoPE": arch.no_rope_layer_interval,
        "partial RoPE": arch.partial_rotary_factor < 1,
        "queries scaled by position": arch.llama_4_scaling_beta,
        "QK norm" + " over all heads" * arch.qk_norm_spans_heads: arch.qk_norm,
        "windows": arch.sliding_window,
        "soft caps": arch.attn_logit_softcapping,
        "sinks": arch.attention_sinks,
        "gated attention": arch.attention_gate,
        "latent attention": arch.latent,
        "[Gated DeltaNet](#layers-with-a-state)": arch.linear_attention == "gated_delta",
        "[short convolutions](#layers-with-a-state)": arch.linear_attention == "short_conv",
        "[per-layer inputs](#gemma-4)": arch.hidden_size_per_layer_input,
        "[experts](#experts)": arch.num_experts,
        "a sigmoid router": arch.sigmoid_router,
        "[a looped block](#recurrent-depth)": arch.looped,
    }
    return [part for part, is_there in found.items() if is_there]


def _row(name: str) -> str:
    shape = ["model.hidden_size=256", "model.vocab_size=256", "data.sequence_length=64", "train.steps=1"]
    config = without_data(load_config(None, [*shape, f"model.family={name}"]))
    forms = family_named(name).hugging_face
    types = [f"`{form.model_type}`" + " (5)" * (not form.transformers_4) for form in forms]
    types += [
        f"in `{outer}`" for outer, inner in WRAPPERS.items() if inner in (form.model_type for form in forms)
    ]
    axes = {
        "dp": ParallelDims(dp=2),
        "tp": ParallelDims(tp=2),
        "cp": ParallelDims(cp=2),
        "pp": ParallelDims(pp=2),
        "ep": ParallelDims(dp=2, ep=2),
    }
    cells = [
        f"`{name}`",
        ", ".join(_parts(Architecture.of(config.model))) or "none",
        ", ".join(types),
        " ".join(axis for axis, layout in axes.items() if not obstacle(layout, config)),
        "Yes" if any(form.gguf for form in forms) else "",
    ]
    return f"| {' | '.join(cells)} |\n"


def page() -> str:
    header = "| Family | Changes to Llama's block | `model_type` | Layouts | GGUF |\n|---|---|---|---|---|\n"
    table = header + "".join(map(_row, sorted(plugins.BUILT_IN["family"])))
    return re.sub(rf"(?<={re.escape(MARK)})\n(\|.*\n)*", lambda _: f"\n{table}", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
