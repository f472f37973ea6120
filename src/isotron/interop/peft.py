"""Writes adapters as PEFT stores them, and has PEFT load them if it is installed.

Several rounds of LoRA become one adapter for the first round's base, whose rank is the sum of theirs.
"""

import json
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from isotron.checkpoint.tensors import save_safetensors
from isotron.config.families import unused_keys
from isotron.config.hugging_face import OWN_TYPE, WRAPPER
from isotron.config.model import DROPOUTS
from isotron.errors import InputError, notice, reason_of, some
from isotron.interop.adapters import PREFIX, LowRank
from isotron.interop.checking import Probe, failure, quiet_transformers
from isotron.interop.layout import EMBEDDING, HEAD, WRAPPED_PREFIX, form_of, links
from isotron.interop.stored import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StoredModel
from isotron.model import Decoder

# These are the values that vLLM's --max-lora-rank takes, and its default.
_VLLM_RANKS, _VLLM_DEFAULT = (1, 8, 16, 32, 64, 128, 256, 320, 512), 16
# A run may change these model keys, and PEFT still computes the same model from the base's config.
_MAY_DIFFER = (
    *("preset", "init_from", *DROPOUTS, "z_loss", "vocab_size", "max_position_embeddings"),
    *("init", "init_output", "initializer_range", "router_aux_loss_coef", "tie_word_embeddings"),
)


@dataclass(frozen=True)
class Rounds:
    """What all rounds of LoRA together have changed in the model that the first one started from."""

    base: StoredModel
    pairs: dict[str, list[LowRank]]
    ids: list[int]
    """The rows of these tokens were trained."""
    wholes: set[str]
    """These tensors are stored whole, since no LoRA on a projection can express their change."""
    quantized: str | None

    @classmethod
    def of(cls, stored: StoredModel) -> "Rounds":
        pairs: dict[str, list[LowRank]] = {}
        ids, wholes, quantized, last = set[int](), set[str](), None, stored
        while base := stored.adapted:
            adapters = stored.merged_adapters()
            for name, pair in adapters.pairs.items():
                pairs.setdefault(name, []).append(pair)
            ids |= adapters.ids
            # A run's whole tensors are buffers, which training leaves as they were.
            if not stored.checkpoint:
                wholes |= adapters.wholes.keys() | adapters.other_pairs.keys()
            quantized = quantized or (stored.checkpoint.config.lora.quantize if stored.checkpoint else None)
            stored = base
        if wholes & {EMBEDDING, HEAD} or last.arch.tie_word_embeddings != stored.arch.tie_word_embeddings:
            ids, wholes = set(), wholes | {EMBEDDING, HEAD}
        return cls(stored, pairs, sorted(ids), wholes, quantized)


def check_base(stored: StoredModel, rounds: Rounds) -> None:
    """Refuse adapters that PEFT could not apply: it loads the base in transformers, with its own config."""
    base, advice = rounds.base, "Export it merged, with --format hf."
    if base.settings.get("model_type") in (None, OWN_TYPE):
        raise InputError(f"The adapters belong to {base.name}, which transformers does not load. {advice}")
    for key, value in stored.model:
        if key not in (*_MAY_DIFFER, *unused_keys(stored.model)) and value != getattr(base.model, key):
            raise InputError(f"The run has changed model.{key}, which an adapter cannot say. {advice}")
    trained = set(rounds.ids)
    new = range(base.arch.vocab_size, stored.arch.vocab_size)
    if new and stored.arch.hidden_size_per_layer_input:
        raise InputError(f"The run has added per-layer embeddings, which an adapter cannot hold. {advice}")
    if EMBEDDING not in rounds.wholes and not trained.issuperset(new):
        raise InputError(f"lora.tokens leaves out new rows, which an adapter then cannot hold. {advice}")
    if trained.intersection(base.generation_settings().get("suppress_tokens") or ()):
        notice(f"{base.name} suppresses tokens that are now in use. Give generate() suppress_tokens=[].")


def write_adapters(
    folder: Path, rounds: Rounds, merged: Decoder, dropout: float, dtype: torch.dtype
) -> dict[str, Any]:
    """Write the adapters' weights, check that they read back the same, and write and return their config."""
    model_type = rounds.base.settings["model_type"]
    newest = next(iter(rounds.pairs.values()), None)
    scale = newest[0].scale if newest else 1.0
    tensors: dict[str, Tensor] = {}
    ranks: dict[str, int] = {}
    saved, embeddings, has_biases = [], [], False
    for name, link in links(merged, model_type).items():
        name = HEAD if link.places[0][0] == HEAD else name  # transformers 5 gives every head this name.
        if WRAPPER in rounds.base.settings:
            name = re.sub(r"^model\.", WRAPPED_PREFIX, name)
        module, _, kind = name.rpartition(".")
        ours = [place for place, _ in link.places]
        if ours[0] == EMBEDDING and EMBEDDING in rounds.wholes and merged.lm_head is None:
            tensors[name] = tensors[HEAD] = link.joined()  # A copy in modules_to_save would untie them.
        elif module in saved or (kind == "weight" and rounds.wholes.intersection(ours)):
            tensors[name] = link.joined()
            saved += [module] * (kind == "weight")
        elif rounds.wholes.intersection(ours):
            tensors[f"{module}.base_layer.bias" if module in ranks else name] = link.joined()
            has_biases = True
        elif rounds.pairs.keys() & ours:
            # GPT-2 has q, k and v in one matrix, whose adapter then has the sum of their ranks.
            pairs = [rounds.pairs.get(place, []) for place in ours]
            ups = [
                torch.cat([piece[:, :0], *(pair.up * (pair.scale / scale) for pair in own)], 1)
                for piece, own in zip(link.pieces, pairs, strict=True)
            ]
            tensors[f"{module}.lora_A.weight"] = down = torch.cat(
                [pair.down for own in pairs for pair in own]
            )
            tensors[f"{module}.lora_B.weight"] = link.concatenated(
                list(torch.block_diag(*ups).split(list(map(len, ups))))
            )
            ranks[module] = len(down)
        elif ours[0] in (EMBEDDING, HEAD) and rounds.ids:
            tensors[f"{module}.token_adapter.trainable_tokens_delta"] = link.joined()[rounds.ids]
            embeddings.append(module.rpartition(".")[2])
    # vLLM reads neither pattern, so r is the largest rank, and every module has the same alpha / r.
    rank = max(ranks.values(), default=1)
    lower = {module: own for module, own in ranks.items() if own != rank}
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": rounds.base.name,
        "revision": rounds.base.revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": round(rank * scale, 9),
        "lora_dropout": dropout,
        "bias": "all" if has_biases else "none",
        "fan_in_fan_out": form_of(model_type).transposed,
        "target_modules": sorted(ranks),
        "rank_pattern": lower,
        "alpha_pattern": {module: round(own * scale, 9) for module, own in lower.items()},
        "modules_to_save": saved or None,
    }
    if embeddings:
        ids = rounds.ids
        settings["trainable_token_indices"] = dict.fromkeys(embeddings, ids) if len(embeddings) > 1 else ids
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
    written = {PREFIX + name: tensor.to(dtype, copy=True).contiguous() for name, tensor in tensors.items()}
    save_safetensors(written, path := folder / ADAPTER_WEIGHTS)
    if not all(torch.equal(tensor, written[name]) for name, tensor in load_file(path).items()):
        raise failure("the adapters came back changed")
    return settings


def note_for_vllm(rounds: Rounds, rank: int) -> None:
    """Say if vLLM would refuse the adapter. It loads only LoRA's A and B, up to a rank that is set for it."""
    model_type, wholes = rounds.base.settings["model_type"], rounds.wholes
    obstacles = {
        "it has no LoRA for GPT-2": model_type == "gpt2",
        f"it takes no trained token rows, and this has those of the id {some(rounds.ids)}": rounds.ids,
        f"it takes no whole tensors, and this has {some(sorted(wholes))}": wholes,
        f"its largest rank is {_VLLM_RANKS[-1]}, and this has {rank}": rank > _VLLM_RANKS[-1],
    }
    if reasons := [reason for reason, applies in obstacles.items() if applies]:
        notice(f"vLLM will refuse this adapter: {'; '.join(reasons)}. For vLLM, export with --format hf.")
    elif rank > _VLLM_DEFAULT:
        enough = next(allowed for allowed in _VLLM_RANKS if allowed >= rank)
        notice(
            f"vLLM refuses this adapter of rank {rank}, unless it is started with --max-lora-rank {enough}."
        )


def peft_logits(folder: Path, probe: Probe, base: StoredModel, rows: int) -> tuple[str, Tensor] | None:
    """Load the adapters with PEFT, and return its version and logits, or None if it is missing or fails."""
    if not find_spec("peft"):
        return None
    try:
        with quiet_transformers() as transformers, torch.no_grad():
            import peft

            kind = "ImageTextToText" if WRAPPER in base.settings else "CausalLM"
            model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
                base.name, revision=base.revision, dtype=torch.float32, experts_implementation="eager"
            )
            model.resize_token_embeddings(rows, mean_resizing=False)
            model = peft.PeftModel.from_pretrained(model, str(folder))
            return f"PEFT {peft.__version__}", model.eval()(input_ids=probe.ids).logits[0]
    except Exception as error:  # Any version may be installed, and each fails in its own way.
        notice(f"The installed PEFT could not check the export: {reason_of(error)}.")
        return None
