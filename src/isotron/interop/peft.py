"""Writes a LoRA run's adapters as PEFT stores them, and has PEFT load them if it is installed."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from isotron.checkpoint import Checkpoint
from isotron.checkpoint.tensors import save_safetensors
from isotron.config.families import find_form
from isotron.config.model import DROPOUTS
from isotron.config.resolved import Lora, sized
from isotron.errors import InputError, IsotronError, notice, reason_of
from isotron.interop.checking import Probe, quiet_transformers
from isotron.interop.layout import links
from isotron.interop.reading import Adapters
from isotron.interop.stored import StoredModel
from isotron.model import Decoder

_WEIGHTS = "adapter_model.safetensors"
_UNSEEN = (
    *("preset", "init_from", *DROPOUTS, "z_loss", "vocab_size", "max_position_embeddings"),
    *("init", "init_output", "initializer_range", "router_aux_loss_coef"),
)


def check_base(stored: StoredModel, base: StoredModel, lora: Lora) -> None:
    """Refuse adapters that PEFT could not apply: it loads the base in transformers, with its own config."""
    advice = "Export it merged, with --format hf."
    if base.settings.get("model_type") in (None, "isotron"):
        raise InputError(f"The adapters belong to {base.name}, which transformers does not load. {advice}")
    for key, value in stored.model:
        if key not in _UNSEEN and value != getattr(base.model, key):
            raise InputError(f"The run has changed model.{key}, which an adapter cannot say. {advice}")
    trained = set(lora.tokens)
    if not trained.issuperset(range(base.arch.vocab_size, stored.arch.vocab_size)):
        raise InputError(f"lora.tokens leaves out new rows, which an adapter then cannot hold. {advice}")
    if trained.intersection(base.generation_settings().get("suppress_tokens") or ()):
        notice(f"{base.name} suppresses tokens that are now in use. Give generate() suppress_tokens=[].")


def write_adapters(folder: Path, checkpoint: Checkpoint, base: StoredModel, dtype: torch.dtype) -> None:
    """Write `adapter_config.json` and the adapters' weights, and check that those read back the same."""
    adapters, config = Adapters.read(checkpoint), sized(checkpoint.config)
    lora = config.lora
    model_type = base.settings["model_type"]
    tensors: dict[str, Tensor] = {}
    joined: dict[str, int] = {}
    targets, embeddings = set(), []
    for name, link in links(Decoder(config.model), model_type).items():
        module = name.removesuffix(".weight")
        ours = [place for place, _ in link.places]
        if adapted := [place for place in ours if place in adapters.pairs]:
            # GPT-2 has q, k and v in one matrix, whose adapter then has three times the rank.
            idle = tuple(map(torch.zeros_like, adapters.pairs[adapted[0]]))
            downs, ups = zip(*(adapters.pairs.get(place, idle) for place in ours), strict=True)
            tensors[f"{module}.lora_A.weight"] = torch.cat(downs)
            tensors[f"{module}.lora_B.weight"] = torch.block_diag(*ups)
            targets.add(module)
            if len(ours) > 1:
                joined[module.rpartition(".")[2]] = len(ours)
        elif ours[0] in adapters.rows:
            tensors[f"{module}.token_adapter.trainable_tokens_delta"] = adapters.rows[ours[0]]
            embeddings.append(module.rpartition(".")[2])
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "fan_in_fan_out": find_form(model_type)[1].transposed,
        "target_modules": sorted(targets),
        "rank_pattern": {name: count * lora.rank for name, count in joined.items()},
        "alpha_pattern": {name: count * lora.alpha for name, count in joined.items()},
    }
    if embeddings:
        ids = list(adapters.ids)
        settings["trainable_token_indices"] = dict.fromkeys(embeddings, ids) if len(embeddings) > 1 else ids
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n", "utf-8")
    written = {f"base_model.model.{name}": tensor.to(dtype) for name, tensor in tensors.items()}
    save_safetensors(written, folder / _WEIGHTS)
    if not all(torch.equal(tensor, written[name]) for name, tensor in load_file(folder / _WEIGHTS).items()):
        raise IsotronError(
            "The export failed its check, and nothing is written: the adapters came back changed."
        )


def peft_logits(folder: Path, probe: Probe) -> tuple[str, Tensor] | None:
    """Load the adapters with PEFT, and return its version and logits, or None if it is missing or fails."""
    if not find_spec("peft"):
        return None
    try:
        with quiet_transformers(), torch.no_grad():
            import peft

            model = peft.AutoPeftModelForCausalLM.from_pretrained(str(folder), dtype=torch.float32)
            return f"PEFT {peft.__version__}", model.eval()(probe.ids).logits[0]
    except Exception as error:  # Any version may be installed, and each fails in its own way.
        notice(f"The installed PEFT could not check the export: {reason_of(error)}.")
        return None
