"""Scores a model on its run's validation data, or on other data."""

import os
from collections.abc import Iterable
from typing import Any

from isotron import hardware
from isotron.config import Architecture, Config, either, settled
from isotron.config.layout import Layout
from isotron.config.loading import apply_overrides
from isotron.config.schema import SystemConfig
from isotron.config.shape import check_shape
from isotron.config.syntax import parse_override
from isotron.config.validation import validate as validate_config
from isotron.data import Corpus, Loader, open_corpus
from isotron.errors import InputError, notice
from isotron.infer.loading import check_loops
from isotron.infer.scoring import validate
from isotron.interop.reading import check_weights, load_decoder
from isotron.interop.stored import StoredModel, find_model
from isotron.parallel.team import Team
from isotron.training.plan import data_fingerprints
from isotron.training.system import configured

_SYSTEM_KEYS = ("device", "precision", "micro_batch_size", "threads")
_KEYS = ("eval.sequences", "tokenizer.name", *(f"system.{key}" for key in _SYSTEM_KEYS))
_USUAL_LENGTH = 1024


def evaluate(
    path: str | os.PathLike[str],
    overrides: Iterable[str] = (),
    *,
    best: bool = False,
    loops: int | None = None,
) -> dict[str, Any]:
    """Returns `step`, `val_loss`, `val_bits_per_byte`, `val_tokens`, and the last three by source."""
    overrides = list(overrides)
    given = dict(map(parse_override, overrides))
    stored = find_model(path, best)
    check_loops(Architecture.of(stored.model), loops)
    config = validate_config(apply_overrides(_own_config(stored) | {"system": {}}, overrides))
    if idle := [key for key in given if key not in _KEYS and not key.startswith("data.")]:
        raise InputError(f"{idle[0]} has no effect on an evaluation. These do: data.*, {', '.join(_KEYS)}.")
    check_shape(config)
    if config.data.val == ():
        raise InputError(f"{path} has no validation data of its own. Name some text with data.val=PATH.")
    if config.data.val:
        config = config.updated({"data.train": None, "data.stages": ()})
    tokenizer = stored.tokenizer(given.get("tokenizer.name"))
    check_weights(stored)
    corpus = open_corpus(config, tokenizer)
    if corpus.tokenizer and not tokenizer:
        raise InputError(f"{path} has no tokenizer. To score text, name its tokens' one with tokenizer.name.")
    if not config.data.val and not _holds_out_as_the_run(stored, corpus, given):
        notice("The held-out part is not the run's, so the model may have been trained on it.")

    config = _with_system(corpus.config, stored)
    with configured(config):
        model = load_decoder(
            stored, hardware.pick_device(config.system.device), settled(config.system.precision)
        )
        model.loops = loops or model.loops
        scores = validate(
            model,
            Loader(corpus, config),
            tokenizer,
            settled(config.system.micro_batch_size),
            Team(Layout(), model.device),
        )
    return {"step": stored.checkpoint and stored.checkpoint.manifest.step, **scores}


def _own_config(stored: StoredModel) -> dict[str, Any]:
    if stored.checkpoint:
        return stored.checkpoint.manifest.config
    return {
        "model": stored.model.model_dump(mode="json"),
        "data": {"val": False, "sequence_length": min(stored.context, _USUAL_LENGTH)},
        "train": {"steps": 1, "batch_size": 1},
    }


def _holds_out_as_the_run(stored: StoredModel, corpus: Corpus, given: dict[str, Any]) -> bool:
    if not stored.checkpoint or given.keys() & {"data.sequence_length", "data.val_fraction", "data.val_from"}:
        return False
    now, before = data_fingerprints(corpus), stored.checkpoint.manifest.fingerprints
    return all(now[key] == before[key] for key in ("data.train", "data.stages"))


def _with_system(config: Config, stored: StoredModel) -> Config:
    """On the run's own hardware, the run's settings give the run's figures. A stranger's model gets fp32."""
    device, checkpoint = hardware.pick_device(config.system.device), stored.checkpoint
    usual = SystemConfig(
        precision=hardware.fastest_precision(device) if checkpoint or device.type != "cpu" else "fp32",
        threads=hardware.default_threads(),
        micro_batch_size=1,
    )
    if checkpoint and hardware.describe(device) == checkpoint.manifest.hardware.partition("; ")[0]:
        shared = "; " in checkpoint.manifest.hardware  # Then its threads were one process's part.
        usual = checkpoint.config.system.model_copy(update={"threads": usual.threads} if shared else {})
    system = {
        f"system.{key}": either(getattr(config.system, key), getattr(usual, key)) for key in _SYSTEM_KEYS
    }
    return config.updated(system | {"system.device": device.type})
