"""Reads LoRA adapters, from a run's checkpoint or from PEFT's files, and merges them into weights."""

import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotron.checkpoint import Checkpoint
from isotron.checkpoint.tensors import read_whole
from isotron.config import Architecture
from isotron.config.hugging_face import WRAPPER
from isotron.config.resolved import sized
from isotron.errors import InputError, notice, some
from isotron.interop.layout import DERIVED, EMBEDDING, HEAD, Link, links, unwrapped
from isotron.interop.tensor_files import stored_tensors
from isotron.model import Decoder
from isotron.model.build import quantizable
from isotron.shards import Shard, whole_region

PREFIX = "base_model.model."
_MERGE = "Merge it with PEFT's merge_and_unload, and give the saved model."
_TRY_MERGING = "If PEFT's merge_and_unload can merge it, give the saved model."
# With any of these settings, an adapter computes something other than W + scale * B @ A on each layer.
_VARIANTS = {
    "use_dora": "is DoRA",
    "lora_bias": "gives LoRA's B matrices a bias",
    "target_parameters": "adapts parameters, such as the experts' stacked matrices",
    "layer_replication": "repeats layers",
    "alora_invocation_tokens": "is aLoRA, which is active only after certain tokens",
    "use_qalora": "is QA-LoRA",
    "use_bdlora": "is block-diagonal",
    "arrow_config": "routes between adapters",
    "kasa_config": "is KaSA",
    "monteclora_config": "is MonteCLoRA",
}
# The other initialisations, such as PiSSA, OLoRA and LoftQ, change the base's weights as well.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_KNOWN = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "init_lora_weights"),
    *("eva_config", "loftq_config", "megatron_config", "megatron_core", "qalora_group_size", "velora_config"),
)
_TOKEN_MATRICES = (HEAD, EMBEDDING, ".wte.weight", ".embed_in.weight", "embed_out.weight")
_PART = re.compile(
    r"(?P<module>.+?)(?:\.token_adapter)?\.(?:lora_(?P<factor>[AB])\.weight|lora_embedding_(?P<lookup>[AB])"
    r"|(?P<rows>trainable_tokens_delta)"
    r"|(?:(?P<copy>base_layer|original_module|modules_to_save)\.)?(?P<parameter>weight|bias))"
)


class LowRank(NamedTuple):
    """LoRA's change to one matrix, which is `scale * up @ down`."""

    down: Tensor
    up: Tensor
    scale: float


class TunedRows(NamedTuple):
    """The trained rows of some tokens, in an embedding or a head."""

    ids: tuple[int, ...]
    values: Tensor


@dataclass(frozen=True)
class Adapters:
    """What one round of LoRA has changed in its base's weights, by our names for them."""

    pairs: dict[str, LowRank] = field(default_factory=dict)
    """These adapt the blocks' projections, so a run can continue to train them."""
    other_pairs: dict[str, LowRank] = field(default_factory=dict)
    """These adapt the embedding, the head or a router."""
    rows: dict[str, TunedRows] = field(default_factory=dict)
    wholes: dict[str, Tensor] = field(default_factory=dict)
    """These take the place of the base's tensors."""

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Adapters":
        tensors = read_whole(checkpoint.folder / "model")
        lora = sized(checkpoint.config).lora

        def taken(part: str) -> dict[str, Tensor]:
            names = [name for name in tensors if name.endswith(f".{part}.weight")]
            return {name.replace(f".{part}.", "."): tensors.pop(name) for name in names}

        downs, ups = taken("lora_a"), taken("lora_b")
        pairs = {name: LowRank(downs[name], ups[name], lora.alpha / lora.rank) for name in downs}
        rows = {name: TunedRows(lora.tokens, values) for name, values in taken("tuned_rows").items()}
        return cls(pairs, {}, rows, tensors)

    @property
    def ids(self) -> set[int]:
        return {token for rows in self.rows.values() for token in rows.ids}

    def merge_into(self, shards: dict[str, Shard]) -> None:
        for name, shard in shards.items():
            if (whole := self.wholes.get(name)) is not None:
                shard.fill(whole, whole_region(whole.shape))
            for index, row in zip(*self.rows.get(name, ((), ())), strict=True):
                shard.fill(row[None], (range(index, index + 1), range(len(row))))
            if pair := self.pairs.get(name) or self.other_pairs.get(name):
                rows, columns = shard.region
                change = pair.up[rows.start : rows.stop] @ pair.down[:, columns.start : columns.stop]
                shard.tensor.add_(change.to(shard.tensor.device), alpha=pair.scale)


def check_peft_settings(name: str, settings: dict[str, Any]) -> None:
    """Refuse an `adapter_config.json` that describes anything but plain LoRA for a causal language model."""
    if (kind := settings.get("peft_type")) != "LORA":
        raise InputError(f"{name} has the peft_type {kind}, and isotron reads only LORA. {_TRY_MERGING}")
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
        raise InputError(f"{name} has the task_type {task}, and is not a causal language model's adapter.")
    for key, clause in _VARIANTS.items():
        if settings.get(key):
            raise InputError(f"{name} {clause} ({key}), and isotron reads only plain LoRA. {_TRY_MERGING}")
    if (init := settings.get("init_lora_weights")) not in _PLAIN_INITS:
        raise InputError(
            f"{name} has init_lora_weights={init}, so it belongs to changed weights of its base. {_MERGE}"
        )
    if unknown := [key for key, value in settings.items() if value and key not in _KNOWN]:
        notice(f"{name} sets {some(unknown)}, which isotron does not know. It is read as plain LoRA.")


def read_peft(
    path: Path, settings: dict[str, Any], base: Architecture, base_settings: dict[str, Any]
) -> tuple[Adapters, Architecture]:
    """Read PEFT's weights. The adapted model may have another vocabulary size, and a head of its own."""
    try:
        parts = _parts(path, settings)
        if WRAPPER in base_settings:
            parts, settings = _of_the_text_model(path, parts), dict(settings)
            for key in ("rank_pattern", "alpha_pattern"):
                settings[key] = {
                    unwrapped(end) or end: value for end, value in (settings.get(key) or {}).items()
                }
        untied = replace(base, tie_word_embeddings=False, vocab_size=_vocab_size(parts, settings, base))
        adapters = _adapters(path, parts, settings, Decoder(untied), base_settings["model_type"])
    except (AttributeError, TypeError, ValueError, ArithmeticError, re.error) as error:
        raise InputError(f"A value of the adapter_config.json beside {path} is unusable: {error}.") from None
    is_tied = base.tie_word_embeddings and _stays_tied(adapters, parts)
    for name in (EMBEDDING,) if is_tied else (EMBEDDING, HEAD):
        trained = adapters.rows[name].ids if name in adapters.rows else ()
        if name not in adapters.wholes and set(range(base.vocab_size, untied.vocab_size)).difference(trained):
            notice(f"{path} lacks rows of {name} for its new tokens, which start as the mean of the others.")
    return adapters, replace(untied, tie_word_embeddings=is_tied)


_Parts = dict[str, dict[str, Tensor]]
"""An adapter's tensors, by the Hugging Face name of the weight that they change, and then by their kind."""


def _parts(path: Path, settings: dict[str, Any]) -> _Parts:
    """Sort the tensors into A and B, rows, a `trained` copy of a weight, and the `base`'s weight as saved."""
    parts: _Parts = {}
    saved = "|".join(map(re.escape, settings.get("modules_to_save") or ()))
    for stored in stored_tensors([path]):
        if DERIVED.fullmatch(stored.key):
            continue
        if not (found := _PART.fullmatch(stored.key.removeprefix(PREFIX))):
            raise InputError(f"{path} holds {stored.key}, which is no part of plain LoRA. {_MERGE}")
        stored.check_dtype()
        if not (tensor := stored.read()).isfinite().all():
            raise InputError(f"{path} holds numbers that are not finite, in {stored.key}.")
        if found["lookup"]:  # An embedding's change is (B @ A).T.
            kind, tensor = {"A": "B", "B": "A"}[found["lookup"]], tensor.t()
        elif found["parameter"]:
            is_copy = saved and not found["copy"] and re.search(rf"({saved})(\.|$)", found["module"])
            kind = "trained" if is_copy or found["copy"] == "modules_to_save" else "base"
        else:
            kind = found["factor"] or "rows"
        parts.setdefault(f"{found['module']}.{found['parameter'] or 'weight'}", {})[kind] = tensor
    if not parts:
        raise InputError(f"{path} holds no tensors. Save the adapter again, from one of its checkpoints.")
    return parts


def _of_the_text_model(path: Path, parts: _Parts) -> _Parts:
    """Rename a vision-language model's parts. Its text model alone may have been loaded for training."""
    names = {
        name: name if name.startswith(("model.layers.", "model.embed_tokens")) else unwrapped(name)
        for name in parts
    }
    if towers := [name for name in parts if names[name] is None]:
        notice(f"{path} also adapts {some(towers)}, which is left out, as it is no part of the text model.")
    return {new: parts[name] for name, new in names.items() if new}


def _vocab_size(parts: _Parts, settings: dict[str, Any], base: Architecture) -> int:
    """Return the rows that the embedding had in training, which `resize_token_embeddings` may have set."""
    ours = {name: kinds for name, kinds in parts.items() if name.endswith(_TOKEN_MATRICES)}
    sizes = [
        len(kinds[kind]) for kinds in ours.values() for kind in ("trained", "base", "B") if kind in kinds
    ]
    ids = [token for name, kinds in ours.items() if "rows" in kinds for token in _token_ids(settings, name)]
    return max(sizes) if sizes else max(base.vocab_size, 1 + max(ids, default=0))


def _token_ids(settings: dict[str, Any], name: str) -> tuple[int, ...]:
    ids = settings.get("trainable_token_indices") or ()
    if isinstance(ids, dict):  # A tied head has the ids of the embedding.
        module = name.removesuffix(".weight")
        ids = next((ids[key] for key in ids if module.endswith(key)), next(iter(ids.values())))
    if not all(isinstance(token, int) and 0 <= token < 2**24 for token in ids):
        raise ValueError("trainable_token_indices must list token ids")
    return tuple(ids)


def _adapters(
    path: Path, parts: _Parts, settings: dict[str, Any], model: Decoder, model_type: str
) -> Adapters:
    adapters, known, projections = Adapters(), links(model, model_type), set(quantizable(model))
    known.setdefault(HEAD, next(reversed(known.values())))  # transformers 5 renames GPT-NeoX's head so.
    if experts := [name for name in parts if ".experts." in name]:
        raise InputError(f"{path} adapts routed experts, such as {experts[0]}, which is not read. {_MERGE}")
    if spare := [name for name in parts if name not in known]:
        raise InputError(f"{path} adapts {some(spare)}, which its base lacks. Is it another model's?")
    for name, kinds in parts.items():
        link, module = known[name], name.removesuffix(".weight")
        shape = link.shape[::-1] if link.transposed else link.shape
        rank = _by_pattern(settings, "rank_pattern", module, settings.get("r", 8))
        ids = _token_ids(settings, name) if "rows" in kinds else ()
        wanted = {"A": (rank, shape[-1]), "B": (shape[0], rank), "rows": (len(ids), shape[-1])}
        for kind, tensor in kinds.items():
            if tensor.shape != wanted.get(kind, link.shape):
                raise InputError(
                    f"{path} holds a tensor for {name} in the shape {tuple(tensor.shape)}, and its config "
                    f"and base call for {wanted.get(kind, link.shape)}. Is it another model's?"
                )
        if ("A" in kinds) != ("B" in kinds):
            raise InputError(f"{path} holds only one of LoRA's two matrices for {name}.")
        if (whole := kinds.get("trained", kinds.get("base"))) is not None:
            adapters.wholes.update(_by_piece(link, link.parts(whole)))
        if ids:
            if max(ids) >= shape[0]:
                raise ValueError(f"trainable_token_indices has {max(ids)}, and {name} has {shape[0]} rows")
            adapters.rows[link.places[0][0]] = TunedRows(ids, kinds["rows"].float())
        if "A" in kinds:
            alpha = _by_pattern(settings, "alpha_pattern", module, settings.get("lora_alpha", 8))
            scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
            if not 0 < scale < math.inf:
                raise ValueError(f"lora_alpha is {alpha}")
            for ours, up in _by_piece(link, link.split(kinds["B"].float())).items():
                # Of a fused matrix's adapter, each piece needs only the ranks that reach it.
                used = up.any(0) if len(link.pieces) > 1 and kinds["B"].any() else slice(None)
                if (pair := LowRank(kinds["A"].float()[used], up[:, used], scale)).down.numel():
                    (adapters.pairs if ours in projections else adapters.other_pairs)[ours] = pair
    return adapters


def _by_piece(link: Link, pieces: list[Tensor]) -> dict[str, Tensor]:
    """Name the pieces of a stored tensor, such as GPT-2's fused q, k and v, as our tensors."""
    return {name: piece for (name, _), piece in zip(link.places, pieces, strict=True)}


def _by_pattern(settings: dict[str, Any], key: str, module: str, default: Any) -> Any:
    """Return the value of the first pattern that matches the end of a module's path, as PEFT does."""
    patterns = (settings.get(key) or {}).items()
    return next((value for end, value in patterns if re.fullmatch(rf"(.*\.)?({end})", module)), default)


def _stays_tied(adapters: Adapters, parts: _Parts) -> bool:
    """Share what PEFT shares between a tied embedding and head, and return whether they are still equal.

    They share the base's saved weight and the trained rows. `modules_to_save` and LoRA change only one.
    """
    sides = [kinds for name, kinds in parts.items() if name.endswith(_TOKEN_MATRICES)]
    for kinds in sides:
        for name in (EMBEDDING, HEAD) if "base" in kinds else ():
            adapters.wholes.setdefault(name, kinds["base"])
    if EMBEDDING in adapters.rows and "trained" not in parts.get(HEAD, {}):
        adapters.rows.setdefault(HEAD, adapters.rows[EMBEDDING])
    tables: list[dict[str, Any]] = [adapters.wholes, adapters.rows, adapters.other_pairs]
    if not all(_equal(table.get(EMBEDDING), table.get(HEAD)) for table in tables):
        return False
    for table in tables:
        table.pop(HEAD, None)
    return True


def _equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, LowRank | TunedRows):
        return all(map(_equal, one, other))
    return torch.equal(one, other) if isinstance(one, Tensor) else bool(one == other)
