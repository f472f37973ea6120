"""Scores a checkpoint on its run's validation data, or on other data."""

import os
from collections.abc import Iterable
from typing import Any

from isotron import hardware
from isotron.checkpoint import find_checkpoint
from isotron.config import either, settled
from isotron.config.architecture import check_shape
from isotron.config.loading import apply_overrides, user_path
from isotron.config.schema import SystemConfig
from isotron.config.syntax import parse_override
from isotron.config.validation import validate as validate_config
from isotron.data import Loader, open_corpus
from isotron.errors import InputError, notice
from isotron.infer.loading import load_decoder, load_tokenizer
from isotron.infer.scoring import validate
from isotron.training.plan import data_fingerprints
from isotron.training.system import configured

_SYSTEM_KEYS = ("device", "precision", "micro_batch_size", "threads")
_KEYS = ("eval.sequences", "tokenizer.name", *(f"system.{key}" for key in _SYSTEM_KEYS))


def evaluate(
    path: str | os.PathLike[str], overrides: Iterable[str] = (), *, best: bool = False
) -> dict[str, Any]:
    """Returns `step`, `val_loss`, `val_bits_per_byte`, `val_tokens`, and the last three by source."""
    checkpoint, overrides = find_checkpoint(user_path(path), best), list(overrides)
    config = validate_config(apply_overrides(checkpoint.manifest.config | {"system": {}}, overrides))
    given = dict(map(parse_override, overrides))
    if idle := [key for key in given if key not in _KEYS and not key.startswith("data.")]:
        raise InputError(f"{idle[0]} has no effect on an evaluation. These do: data.*, {', '.join(_KEYS)}.")
    check_shape(config)
    if config.data.val == ():
        raise InputError(f"{path} was trained without validation. Name some text with data.val=PATH.")
    if config.data.val:
        config = config.updated({"data.train": None, "data.stages": ()})
    tokenizer = load_tokenizer(checkpoint, given.get("tokenizer.name"))
    corpus = open_corpus(config, tokenizer)
    if corpus.tokenizer and not tokenizer:
        raise InputError(
            f"{path} was trained without a tokenizer. To score text, name its tokens' one with "
            "tokenizer.name."
        )
    if not config.data.val:
        same_tokens = all(
            data_fingerprints(corpus)[key] == checkpoint.manifest.fingerprints[key]
            for key in ("data.train", "data.stages")
        )
        if not same_tokens or given.keys() & {"data.sequence_length", "data.val_fraction", "data.val_from"}:
            notice("The held-out part is not the run's, so the model may have been trained on it.")

    device, stored = hardware.pick_device(config.system.device), checkpoint.config.system
    if hardware.describe(device) != checkpoint.manifest.hardware:
        stored = SystemConfig(
            precision=hardware.fastest_precision(device),
            threads=hardware.default_threads(),
            micro_batch_size=1,
        )
    system = {
        f"system.{key}": either(getattr(config.system, key), getattr(stored, key)) for key in _SYSTEM_KEYS
    }
    config = corpus.config.updated(system | {"system.device": device.type})
    with configured(config):
        model = load_decoder(checkpoint, config, device, settled(config.system.precision))
        scores = validate(model, Loader(corpus, config), tokenizer, settled(config.system.micro_batch_size))
    return {"step": checkpoint.manifest.step, **scores}
