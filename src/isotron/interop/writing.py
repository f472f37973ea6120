"""Writes a Hugging Face folder: weights, config, tokenizer and generation config."""

import json
from pathlib import Path
from typing import Any

import torch

from isotron.checkpoint.tensors import save_safetensors
from isotron.config.hugging_face import CONFIG, EXPORT_FORMAT, OWN_TYPE
from isotron.data import Tokenizer
from isotron.data.tokenizer import GENERATION, SETTINGS, added_tokens_by_id
from isotron.interop.layout import Link, links
from isotron.interop.stored import INDEX, WEIGHTS, StoredModel
from isotron.model import Decoder

SHARD_BYTES = 4 * 10**9
_MOST_SUPPRESSED = 4096
# Tokenizer settings that one version of transformers writes and another fails on, or that run remote code.
_UNPORTABLE = ("auto_map", "backend", "is_local", "local_files_only", "tokenizer_file", "name_or_path")


def write_folder(
    folder: Path,
    model: Decoder,
    settings: dict[str, Any],
    stored: StoredModel,
    tokenizer: Tokenizer | None,
    dtype: torch.dtype,
) -> None:
    """Write the model as a Hugging Face folder. `settings` is the architecture's part of `config.json`."""
    stops = stored.stop_ids(tokenizer)
    dtype_name = str(dtype).removeprefix("torch.")
    first = tokenizer.special_id("bos_token") if tokenizer else None
    padding = tokenizer.special_id("pad_token") if tokenizer else None
    ids = {
        "bos_token_id": first if first is not None or not tokenizer else tokenizer.separator_id,
        "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
    }
    own: dict[str, Any] = {"format_version": EXPORT_FORMAT}
    if stored.context < model.arch.max_position_embeddings:
        own["context"] = stored.context
    if tokenizer:
        own["separator"] = tokenizer.separator
    # A pad_token_id in the model's config would stop that token's embedding from learning.
    more = {"pad_token_id": None, "dtype": dtype_name, "torch_dtype": dtype_name, "use_cache": True}
    _write_json(folder / CONFIG, settings | ids | more | {OWN_TYPE: own})
    ids["pad_token_id"] = next(iter(stops), None) if padding is None else padding
    kept = {key: value for key, value in stored.generation_settings().items() if not key.startswith("_")}
    _write_weights(folder, links(model, settings["model_type"]), dtype)
    if tokenizer:
        write_tokenizer(folder, tokenizer, longest := model.arch.max_position_embeddings)
        if "max_length" in kept and kept["max_length"] == tokenizer.settings.get("model_max_length"):
            kept["max_length"] = longest
        # isotron never samples an id that has no token, so transformers must not either.
        if stored.checkpoint and 0 < model.arch.vocab_size - tokenizer.size <= _MOST_SUPPRESSED:
            kept["suppress_tokens"] = list(range(tokenizer.size, model.arch.vocab_size))
    _write_json(folder / GENERATION, {key: value for key, value in (kept | ids).items() if value is not None})


def write_tokenizer(folder: Path, tokenizer: Tokenizer, longest: int) -> None:
    """Write the tokenizer's files. Any limit that they set on a text's length becomes `longest`."""
    tokenizer.save(folder)
    limits = {key: longest for key in ("model_max_length", "max_len") if key in tokenizer.settings}
    _write_json(folder / SETTINGS, _portable_settings(tokenizer) | limits)


def _portable_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return tokenizer settings that every version of transformers reads alike.

    They name the generic class, which takes `tokenizer.json` as it is. A model's own class may rebuild it.
    """
    settings = {key: value for key, value in tokenizer.settings.items() if key not in _UNPORTABLE}
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if "added_tokens_decoder" in settings:
        settings["added_tokens_decoder"] = added_tokens_by_id(tokenizer.definition)
    if tokenizer.separator in tokenizer.special_tokens:
        settings["eos_token"] = settings.get("eos_token") or tokenizer.separator
    if settings.get("eos_token"):
        settings["pad_token"] = settings.get("pad_token") or settings["eos_token"]
    return settings | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "add_prefix_space": tokenizer.spelling.adds_space,
        "clean_up_tokenization_spaces": False,
    }


def _write_weights(folder: Path, tensors: dict[str, Link], dtype: torch.dtype) -> None:
    """Write the weights as safetensors shards. Only one shard is held in the stored dtype at a time."""
    shards, filled, total = [list[str]()], 0, 0
    for name, link in tensors.items():
        size = sum(piece.numel() for piece in link.pieces) * dtype.itemsize
        if filled and filled + size > SHARD_BYTES:
            shards, filled = [*shards, []], 0
        shards[-1].append(name)
        filled, total = filled + size, total + size
    places: dict[str, str] = {}
    sharded = len(shards) > 1
    for number, names in enumerate(shards, 1):
        path = folder / (f"model-{number:05d}-of-{len(shards):05d}.safetensors" if sharded else WEIGHTS)
        # safetensors refuses tensors that share a storage, as the experts of one ExpertLinear do.
        shard = {name: tensors[name].joined() for name in names}
        shard = {
            name: tensor.to(dtype, copy=tensor.untyped_storage().nbytes() > tensor.nbytes).contiguous()
            for name, tensor in shard.items()
        }
        save_safetensors(shard, path)
        places |= dict.fromkeys(names, path.name)
    if sharded:
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", "utf-8")
