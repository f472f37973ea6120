"""Translates nanoGPT's config files and flags, of the PyTorch original or its JAX port, into our values."""

import os
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from isotron.config.compat.assignments import assignments
from isotron.config.compat.reader import Keys
from isotron.config.fields import BelowOne, Count, NonNegative, Text, Whole
from isotron.errors import InputError, notice, suggestion

_GPT2 = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
_KEYS: dict[str, tuple[Any, Any]] = {
    "out_dir": (Text, "out"),
    "eval_interval": (Count, 2000),
    "log_interval": (Count, 1),
    "eval_iters": (Count, 200),
    "eval_only": (bool, False),
    "always_save_checkpoint": (bool, True),
    "init_from": (Literal[("scratch", "resume", *_GPT2)], "scratch"),
    "max_checkpoints_to_keep": (Count, 5),
    "dataset": (Text, "openwebtext"),
    "gradient_accumulation_steps": (Count, 40),
    "batch_size": (Count, 12),
    "block_size": (Count, 1024),
    "n_layer": (Count, 12),
    "n_head": (Count, 12),
    "n_embd": (Count, 768),
    "dropout": (BelowOne, 0.0),
    "bias": (bool, False),
    "use_bias": (bool, False),
    "learning_rate": (NonNegative, 6e-4),
    "max_iters": (Whole, 600_000),
    "weight_decay": (NonNegative, 0.1),
    "beta1": (BelowOne, 0.9),
    "beta2": (BelowOne, 0.95),
    "grad_clip": (NonNegative, 1.0),
    "decay_lr": (bool, True),
    "warmup_iters": (Whole, 2000),
    "lr_decay_iters": (Whole, 600_000),
    "min_lr": (NonNegative, 6e-5),
    "wandb_log": (bool, False),
    "wandb_project": (Text, "owt"),
    "wandb_run_name": (Text, "gpt2"),
    "backend": (Text, "nccl"),
    "device": (Text, "auto"),
    "dtype": (Literal["auto", "float32", "bfloat16", "float16"], "auto"),
    "compile": (bool, True),
}
_OF_THE_PORT = {"use_bias", "max_checkpoints_to_keep"}
_SHAPE = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "bias": "bias",
}
_PRECISIONS = {"auto": "auto", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_MISSPELT = 0.8  # A name this similar to a key counts as a misspelling of it.
_PADDED_VOCABULARY = 50_304
CHECKPOINT = "ckpt.pt"


class Settings:
    """nanoGPT's settings, collected from files and flags in order, with the later ones winning."""

    def __init__(self) -> None:
        self.given: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        return self.given.get(key, _KEYS[key][1])

    def add_file(self, text: str, origin: str) -> None:
        values, read = assignments(text, origin, {key: self[key] for key in _KEYS})
        for key, value in values.items():
            if key in _KEYS:
                self._set(key, value, f"{origin}: ")
            elif get_close_matches(key, _KEYS, cutoff=_MISSPELT) and key not in read:
                raise InputError(f"{origin}: {key} is not a key of nanoGPT's.{suggestion(key, _KEYS)}")
            elif get_close_matches(key, _KEYS, cutoff=_MISSPELT) or key not in read:
                hint = suggestion(key, _KEYS) if key in read else ""
                notice(f"{origin}: {key} is not a key of nanoGPT's, and sets nothing.{hint}")

    def add_flag(self, flag: str) -> None:
        key, equals, value = flag[2:].partition("=")
        if key not in _KEYS:
            hint = " isotron's own keys take no dashes." if "." in key else suggestion(key, _KEYS)
            raise InputError(f"--{key} is neither an option nor a key of nanoGPT's.{hint}")
        if not equals:
            raise InputError(f"--{key} needs a value, as in --{key}={_KEYS[key][1]}")
        self._set(key, value[1:-1] if value[1:] and value[0] == value[-1] in "'\"" else value, "--")

    def _set(self, key: str, value: Any, place: str) -> None:
        kind = _KEYS[key][0]
        text = str(value) if kind is Text and type(value) in (int, float) else value
        self.given[key] = Keys({key: "None" if text is None else text}, place)(key, kind)
        if key == "use_bias":
            self.given["bias"] = self.given[key]


def from_nanogpt(its: Settings, overrides: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Translate nanoGPT's settings into our config values.

    `overrides` are isotron's, which are applied later. The data that they name decides the tokenizer.
    """
    of_the_port = bool(_OF_THE_PORT & its.given.keys())
    values = _run(its, of_the_port) | _data(its, overrides)
    if its["init_from"] == "scratch":
        return values | {"model": _new_model(its, of_the_port, bool(values["tokenizer"].get("name")))}
    if unread := [key for key in _SHAPE if key in its.given]:
        notice(f"With init_from={its['init_from']}, the weights decide {', '.join(unread)}.")
    values["model"] = {"dropout": its["dropout"]}
    if "block_size" in its.given:
        values["model"]["max_position_embeddings"] = its["block_size"]
    if its["init_from"] in _GPT2:
        values["model"]["init_from"] = its["init_from"]
        values["tokenizer"] = {}
        if its["eval_only"]:  # A folder of its own keeps it from resuming or changing a run in out_dir.
            values["run"]["dir"] = str(Path(its["out_dir"], its["init_from"]))
        return values
    if "block_size" not in its.given:
        del values["data"]["sequence_length"]
    values["checkpoint"] |= _resuming(Path(overrides.get("run.dir") or its["out_dir"]))
    return values


def _new_model(its: Settings, of_the_port: bool, has_gpt2_tokens: bool) -> dict[str, Any]:
    keys = {ours: its[theirs] for theirs, ours in _SHAPE.items()} | {
        "family": "gpt2",
        "hidden_act": "gelu_new" if of_the_port else "gelu",
        "max_position_embeddings": its["block_size"],
        "dropout": its["dropout"],
    }
    if has_gpt2_tokens:
        keys["vocab_size"] = _PADDED_VOCABULARY
    return keys


def _run(its: Settings, of_the_port: bool) -> dict[str, dict[str, Any]]:
    """Translate the settings of every section except `model`, `data` and `tokenizer`."""
    micro = its["batch_size"]
    if "backend" in its.given:
        notice("backend has no effect: isotron takes NCCL on GPUs, and gloo on CPUs.")
    if (device := its["device"].partition(":")[0]) != its["device"]:
        notice(f"device: {its['device']} runs as {device}. CUDA_VISIBLE_DEVICES chooses among GPUs.")
    values: dict[str, dict[str, Any]] = {
        "run": {"dir": its["out_dir"], "seed": 1337},
        "train": {
            "steps": max(1, its["max_iters"]),
            "batch_size": its["gradient_accumulation_steps"] * micro,
        },
        "optimizer": {
            "name": "adamw",
            "lr": its["learning_rate"],
            "weight_decay": its["weight_decay"],
            "betas": [its["beta1"], its["beta2"]],
            "clip": its["grad_clip"],
        },
        "schedule": _schedule(its, of_the_port),
        "system": {"device": device, "precision": _PRECISIONS[its["dtype"]], "micro_batch_size": micro},
        "checkpoint": {
            "every": its["eval_interval"] if its["always_save_checkpoint"] else 0,
            "keep_last": 1,
            "keep_best": its["max_checkpoints_to_keep"] if of_the_port else 1,
        },
        "eval": {
            "every": its["eval_interval"],
            "sequences": its["eval_iters"] * micro,
            "at_start": True,
            "train": True,
            "only": its["eval_only"] or not its["max_iters"],
        },
        "sample": {"every": 0},
        "log": {"every": its["log_interval"]},
    }
    if "compile" in its.given:
        values["system"]["compile"] = its["compile"]
    if its["wandb_log"]:
        values["log"] |= {"wandb": its["wandb_project"], "wandb_name": its["wandb_run_name"]}
    return values


def _schedule(its: Settings, of_the_port: bool) -> dict[str, Any]:
    lr, warmup = its["learning_rate"], its["warmup_iters"]
    if not its["decay_lr"]:
        return {"warmup_steps": 0, "decay": "constant"}
    if its["min_lr"] > lr:
        raise InputError(
            f"min_lr: {its['min_lr']:g} is above learning_rate, {lr:g}. Lower it, or set decay_lr=False."
        )
    keys = {"warmup_steps": warmup, "decay_steps": max(0, its["lr_decay_iters"] - warmup)}
    keys["min_lr_ratio"] = its["min_lr"] / lr if lr else 1
    if of_the_port and warmup:
        keys["warmup_start"] = 0
    return keys


def _data(its: Settings, overrides: dict[str, Any]) -> dict[str, dict[str, Any]]:
    path = overrides.get("data.train") or str(Path("data", its["dataset"]))
    data = {"train": path, "sequence_length": its["block_size"]}
    has_alphabet = isinstance(path, str) and os.path.isfile(Path(path, "meta.pkl"))  # noqa: PTH113
    if isinstance(path, str) and path.endswith(".txt") and "data.val" not in overrides:
        data |= {"val_fraction": 0.1, "val_from": "end"}  # nanoGPT's scripts split a text this way.
    if has_alphabet or "tokenizer.name" in overrides:
        return {
            "data": data,
            "tokenizer": {"separator": None} if overrides.get("tokenizer.name") == "chars" else {},
        }
    return {"data": data, "tokenizer": {"name": "gpt2"}}


def _resuming(folder: Path) -> dict[str, Any]:
    """Return the `checkpoint` keys for a resume. As in nanoGPT, every setting but the shape may change."""
    changing = ["model.dropout", "model.max_position_embeddings", "data", "train", "optimizer", "schedule"]
    free = {"allow_changes": changing}
    if any(folder.glob("checkpoints/step_*")):
        return free
    if not (folder / CHECKPOINT).is_file():
        raise InputError(
            f"init_from=resume: {folder} holds neither an isotron checkpoint nor a {CHECKPOINT}."
        )
    return free | {"branch_from": str(folder / CHECKPOINT)}
