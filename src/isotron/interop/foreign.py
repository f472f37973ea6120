"""Reads weights from other trainers' checkpoints: nanotron's folders, and nanoGPT's `ckpt.pt`."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotron.config import Architecture
from isotron.config.compat.nanogpt import CHECKPOINT
from isotron.config.compat.nanotron import without_nulls
from isotron.config.compat.nanotron_model import EMBEDDING, HEAD, model_keys, parameter_names
from isotron.config.compat.reader import Keys
from isotron.config.hugging_face import CONFIG, read_json
from isotron.config.model import ModelConfig
from isotron.config.shape import whole_model
from isotron.errors import InputError, refuse_lfs_file, some

if TYPE_CHECKING:
    from torch import Tensor

_LATEST, _MODEL, _METADATA = "latest.txt", "model_config.json", "checkpoint_metadata.json"
_NEWEST_VERSION = (1, 5)
_NUMPY_INTEGER = re.compile(r"np\.u?int\d+\((\d+)\)")  # This is how numpy 2 prints the numbers of a shape.


@dataclass(frozen=True)
class AdamState:
    """The state of another trainer's AdamW."""

    tensors: dict[str, dict[str, "Tensor"]]
    """These are `exp_avg`, `exp_avg_sq` and `step`, by the other trainer's name for the parameter."""
    lr: float
    """This is the learning rate that it had reached."""


@dataclass(frozen=True)
class Foreign:
    """A checkpoint of nanotron or nanoGPT, whose tensors are read on demand."""

    tool: str
    folder: Path
    model: ModelConfig
    step: int
    files: list[Path]
    tensors: dict[str, tuple[tuple[int, ...], Callable[[], "Tensor"]]]
    """Each tensor's shape and a function that reads it, by the other trainer's name for it."""
    joins: dict[str, list[str]]
    """For each stored tensor, the names of our parameters that are concatenated along its rows, in order."""
    tokenizer: str | list[str] | None = None
    """The tokenizer's name, or the alphabet of a character-level model."""
    optimizer: AdamState | None = None


def find_foreign(path: Path) -> Foreign | None:
    """Return the nanotron or nanoGPT checkpoint at this path, or None if there is none."""
    try:
        if path.suffix == ".pt" and path.is_file():
            return _nanogpt(path)
        if (path / CHECKPOINT).is_file() and not (path / CONFIG).exists():
            return _nanogpt(path / CHECKPOINT)
        if (path / _LATEST).is_file():
            return _nanotron(path / str(int((path / _LATEST).read_text())))
        return _nanotron(path) if (path / _MODEL).is_file() and (path / "model").is_dir() else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        reason = (
            f"it lacks {Path(error.filename).name}"
            if isinstance(error, FileNotFoundError)
            else f"{type(error).__name__}: {error}"
        )
        raise InputError(f"{path} is not a whole checkpoint of nanotron or nanoGPT ({reason}).") from None


def _nanotron(folder: Path) -> Foreign:
    settings = read_json(folder / _MODEL)
    # nanotron's converter from Hugging Face writes only the weights and their config.
    metadata = read_json(folder / _METADATA) if (folder / _METADATA).exists() else {}
    if metadata and tuple(map(int, str(metadata["version"]).split(".")[:2])) > _NEWEST_VERSION:
        raise InputError(
            f"{folder} has nanotron's checkpoint version {metadata['version']}, and isotron reads up to 1.5."
        )
    keys = without_nulls(model_keys(Keys(settings, f"{folder / _MODEL}: "))[0])
    if keys.get("num_experts") or keys["family"] not in ("llama", "qwen2"):
        raise InputError(
            f"{folder}: of nanotron's checkpoints, only those of dense Llama and Qwen2 models are read."
        )
    if keys["family"] == "llama":  # The releases that had no such key always interleaved.
        keys.setdefault("rope_interleaved", True)
    run = folder / "config.yaml"
    described = run.read_text("utf-8", "replace") if run.is_file() else ""
    # In nanotron, only Llama has muP's scale in attention.
    if keys["family"] == "llama" and re.search(r"(?m)^\s*use_mup:\s*true", described):
        keys["mup"] = True
    named = re.search(r"(?m)^\s*tokenizer_name_or_path:\s*(?!null)(\S+)", described)
    pieces, joins = defaultdict(list), defaultdict(list)
    files = sorted((folder / "model").rglob("model_*.safetensors"))
    for file in files:
        kind = "bias" if file.name.startswith("model_bias") else "weight"
        pieces[".".join([*file.parent.relative_to(folder / "model").parts, kind])].append(file)
    if keys["tie_word_embeddings"] and HEAD in pieces:  # A tied weight is saved under either name.
        pieces.setdefault(EMBEDDING, pieces.pop(HEAD))
    for ours, (theirs, _) in parameter_names(keys).items():
        joins[theirs].append(ours)
    tensors = {name: _in_pieces(paths) for name, paths in pieces.items()}
    if metadata:
        step = metadata["metas"]["last_train_step"]
    else:
        step = int(folder.name) if folder.name.isdecimal() else 0
    tokenizer = named[1].strip("'\"") if named else None
    return Foreign("nanotron", folder, whole_model(keys), step, files, tensors, joins, tokenizer)


def _in_pieces(paths: list[Path]) -> tuple[tuple[int, ...], Callable[[], "Tensor"]]:
    """Return the full shape of a sharded nanotron tensor, and a function that reads and assembles it.

    Each file says where its slices go in the full tensor, whatever parallel layout wrote it.
    """
    import torch
    from safetensors import SafetensorError, safe_open

    def slices(text: str) -> tuple[slice, ...]:
        return tuple(
            slice(*(None if n.strip() == "None" else int(n) for n in side.split(",")))
            for side in text.split("|")
        )

    plans, shape = {}, tuple[int, ...]()
    for path in paths:
        refuse_lfs_file(path)
        try:
            with safe_open(path, "pt") as file:
                facts = {
                    key: _NUMPY_INTEGER.sub(r"\1", text) for key, text in (file.metadata() or {}).items()
                }
                shape = tuple(file.get_slice("data").get_shape())
        except SafetensorError as error:
            raise InputError(f"{path} is not a whole safetensors file ({error}).") from None
        pairs = facts.get("local_global_slices_pairs", "None,None,None#None,None,None")
        plans[path] = [tuple(map(slices, pair.split("#"))) for pair in pairs.split(";")]
        shape = tuple(map(int, re.findall(r"\d+", facts.get("unsharded_shape", "")))) or shape
    regions = {
        str(place): torch.empty(shape, device="meta")[place].numel()
        for plan in plans.values()
        for _, place in plan
    }
    if sum(regions.values()) != torch.Size(shape).numel():
        raise InputError(
            f"{paths[0].parent} lacks the files of some ranks, so the checkpoint is not complete."
        )

    def read() -> "Tensor":
        whole = torch.empty(shape)
        for path, plan in plans.items():
            with safe_open(path, "pt") as file:
                piece = file.get_tensor("data")
            for local, place in plan:
                whole[place] = piece[local]
        return whole

    return shape, read


def _nanogpt(path: Path) -> Foreign:
    from isotron.interop.layout import DERIVED, HEAD, links
    from isotron.interop.tensor_files import read_pickle
    from isotron.model import Decoder

    stored: dict[str, Any] = read_pickle(path)
    model_args, run = stored["model_args"], stored.get("config") or {}
    names = {"n_layer": "num_hidden_layers", "n_head": "num_attention_heads", "n_embd": "hidden_size"}
    names |= {"block_size": "max_position_embeddings", "bias": "bias", "vocab_size": "vocab_size"}
    model = whole_model(
        {"family": "gpt2", "hidden_act": "gelu"}
        | {ours: model_args[theirs] for theirs, ours in names.items()}
    )
    weights = {name.removeprefix("_orig_mod."): tensor for name, tensor in stored["model"].items()}
    tensors = {
        name: (tuple(t.shape), t.float)
        for name, t in weights.items()
        if name != HEAD and not DERIVED.fullmatch(name)
    }
    joins = {
        name: [ours for ours, _ in link.places]
        for name, link in links(Decoder(Architecture.of(model)), "gpt2").items()
    }
    tokenizer = _nanogpt_tokenizer(path, run.get("dataset"), model_args["vocab_size"])
    step = int(stored.get("iter_num", 0))
    adam = _adam_state(stored.get("optimizer"), {name: shape for name, (shape, _) in tensors.items()})
    return Foreign("nanoGPT", path.parent, model, step, [path], tensors, joins, tokenizer, adam)


def _adam_state(saved: Any, shapes: dict[str, tuple[int, ...]]) -> AdamState | None:
    """Name the entries of a saved `torch.optim.AdamW`, or return None if they are not these parameters'.

    It only numbers them. nanoGPT has a group of matrices and then one of vectors, each in the model's order.
    """
    names = sorted(shapes, key=lambda name: len(shapes[name]) < 2)
    with suppress(KeyError, TypeError, ValueError, IndexError, AttributeError):
        groups = saved["param_groups"]
        numbers = [number for group in groups for number in group["params"]]
        tensors = {
            name: {key: saved["state"][number][key] for key in ("exp_avg", "exp_avg_sq", "step")}
            for name, number in zip(names, numbers, strict=True)
        }
        if all(
            one["exp_avg"].shape == one["exp_avg_sq"].shape == shapes[name] for name, one in tensors.items()
        ):
            return AdamState(tensors, float(groups[0]["lr"]))
    return None


def _nanogpt_tokenizer(checkpoint: Path, dataset: str | None, vocab_size: int) -> str | list[str] | None:
    """Return the alphabet in the dataset's `meta.pkl`, or else "gpt2" if that tokenizer fits the model."""
    from isotron.data.readers.token_files import read_alphabet

    bases = Path(), checkpoint.absolute().parent.parent
    places = (base / "data" / str(dataset) / "meta.pkl" for base in bases)
    alphabet = next((read_alphabet(place.read_bytes(), place) for place in places if place.is_file()), None)
    if isinstance(alphabet, list):
        return alphabet
    return "gpt2" if vocab_size >= 50_257 else None


def check_foreign(foreign: Foreign, shapes: dict[str, tuple[int, ...]]) -> None:
    """Refuse a checkpoint whose tensors do not match `shapes`, which are those of our parameters."""
    if odd := sorted(foreign.joins.keys() ^ foreign.tensors.keys()):
        has = "lacks" if odd[0] in foreign.joins else "has no place for"
        raise InputError(f"The {foreign.tool} checkpoint in {foreign.folder} {has} {some(odd)}.")
    for name, parts in foreign.joins.items():
        wanted = (sum(shapes[part][0] for part in parts), *shapes[parts[0]][1:])
        if foreign.tensors[name][0] != wanted:
            raise InputError(
                f"{foreign.folder} holds {name} in the shape {foreign.tensors[name][0]}, "
                f"and its config calls for {wanted}."
            )
