"""Loads a decoder's weights from a checkpoint, from LoRA adapters or from Hugging Face's files.

Loading is strict about names and shapes, and reads one tensor at a time.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from isotron.checkpoint import Checkpoint
from isotron.checkpoint.tensors import read_tensors
from isotron.config.hugging_face import WRAPPER
from isotron.data import Tokenizer
from isotron.errors import InputError, notice, some
from isotron.interop.foreign import Foreign, check_foreign
from isotron.interop.layout import (
    BY_TOKEN,
    DERIVED,
    EMBEDDING,
    HEAD,
    Link,
    form_of,
    head_name,
    links,
    unwrapped,
)
from isotron.interop.stored import StoredModel
from isotron.interop.tensor_files import StoredTensor, stored_tensors, with_mxfp4_expanded
from isotron.kernels.quantized import QuantizedWeight
from isotron.model import Decoder, parameter_roles
from isotron.model.build import quantizable
from isotron.model.parameters import whole_shards
from isotron.roles import Role
from isotron.shards import Shard, whole_region

_WEIGHTS_AT_ONCE = 2**27


def load_weights(
    model: Decoder,
    stored: StoredModel,
    shards: dict[str, Shard] | None = None,
    stops: Collection[int] = (),
    rounds_base: bool = True,
) -> None:
    """Load weights into the model, or into `shards` if given. Adapters are merged in.

    The model may have fewer learned positions than the stored one, and a larger vocabulary. `stops` are the
    token ids that end a turn, which `embedding_rows` initialises differently if they are new. Without
    `rounds_base`, QLoRA's adapters are merged into the base as it is stored, as PEFT would.
    """
    if stored.averaged:
        _load_mean(model, stored, whole_shards(model) if shards is None else shards, stops, rounds_base)
        return
    size, is_tied = stored.arch.vocab_size, stored.arch.tie_word_embeddings
    plain = Decoder(replace(model.arch, vocab_size=size, tie_word_embeddings=is_tied))
    names = plain.state_dict().keys()
    shards = whole_shards(model) if shards is None else shards
    if is_tied and not model.arch.tie_word_embeddings and HEAD in shards:  # An adapter has untied them.
        load_weights(model, stored, {EMBEDDING: shards[HEAD]}, stops)
    shards = {name: shard for name, shard in shards.items() if name in names}
    if new := range(size, model.arch.vocab_size):
        for name in shards.keys() & BY_TOKEN:
            shard = shards[name]
            shard.fill(embedding_rows(stored, name, new, stops), (new, range(shard.shape[1])))
            old = shard.overlap((range(size), shard.region[1]))  # What is left to load.
            shards[name] = Shard(shard.tensor[: len(old[0])], old, (size, shard.shape[1]))
    if stored.foreign:
        _load_foreign(plain, stored.foreign, shards)
        _check_finite(stored, shards)
    elif base := stored.adapted:
        _load_adapted(plain, stored, base, shards, rounds_base)
    elif stored.checkpoint:
        load_checkpoint(plain, stored.checkpoint, shards)
    else:
        _load_files(plain, stored, shards)


def _load_mean(
    model: Decoder, stored: StoredModel, shards: dict[str, Shard], stops: Collection[int], rounds_base: bool
) -> None:
    """Load a running mean. Adapters are merged first, since the mean of B @ A is not mean(B) @ mean(A)."""
    first, *others = stored.averaged
    load_weights(model, first, shards, stops, rounds_base)
    buffer = {name: replace(shard, tensor=shard.tensor.clone()) for name, shard in shards.items()}
    for count, other in enumerate(others, 2):
        load_weights(model, other, buffer, stops, rounds_base)
        for name, shard in shards.items():
            shard.tensor.lerp_(buffer[name].tensor, 1 / count)


def _load_adapted(
    model: Decoder, stored: StoredModel, base: StoredModel, shards: dict[str, Shard], rounds_base: bool
) -> None:
    adapters = stored.merged_adapters()
    tokenizer = stored.tokenizer() if stored.checkpoint else None
    kind = stored.checkpoint.config.lora.quantize if stored.checkpoint and rounds_base else None
    # QLoRA's adapters were trained on the rounded weights, so only those give the trained model.
    rounded = [name for name in quantizable(model) if name in shards] if kind else []
    exact = {name: shards[name] for name in shards if name not in rounded and name not in adapters.wholes}
    load_weights(model, base, exact, tokenizer.stop_ids if tokenizer else (), rounds_base)
    for name, matrix in whole_matrices(model, base, rounded):
        shards[name].fill(QuantizedWeight.of(matrix, str(kind)).expanded(), whole_region(matrix.shape))
    adapters.merge_into(shards)


def whole_matrices(model: Decoder, stored: StoredModel, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield stored weights in fp32, each valid until the next. Only a few are in memory at a time."""
    shapes = {name: model.get_parameter(name).shape for name in names}
    sizes = [shape.numel() for shape in shapes.values()]
    buffer = torch.empty(min(sum(sizes), max([_WEIGHTS_AT_ONCE, *sizes])))
    while shapes:
        batch, used = {}, 0
        while shapes and used + (shape := shapes[name := next(iter(shapes))]).numel() <= len(buffer):
            batch[name] = buffer[used : used + shapes.pop(name).numel()].view(shape)
            used += shape.numel()
        load_weights(model, stored, {name: Shard.whole(matrix) for name, matrix in batch.items()})
        yield from batch.items()


def embedding_rows(
    stored: StoredModel, name: str, ids: Sequence[int], stops: Collection[int], first_new: int | None = None
) -> Tensor:
    """Return the rows for these token ids of the stored embedding or head that `name` names.

    An id is new if its row is missing or all zeros, or from `first_new` on. It starts as the mean of the rows
    in use, which disturbs the model least. One in `stops`, which ends a turn, starts as the end-of-text row.
    """
    embedding = _stored_rows(stored, name, range(stored.arch.vocab_size))
    tokenizer = stored.learned_tokenizer()
    used = embedding[: tokenizer.size if tokenizer else None]
    mean = (used.double().sum(0) / used.any(1).sum().clamp(min=1)).float()
    ending = embedding[ends[0]] if (ends := stored.stop_ids(tokenizer)) else mean

    def row(token: int) -> Tensor:
        if token < len(embedding[:first_new]) and embedding[token].any():
            return embedding[token]
        return ending if token in stops else mean

    return torch.stack([row(token) for token in ids])


def _stored_rows(stored: StoredModel, name: str, ids: range) -> Tensor:
    model = Decoder(stored.arch)
    size, width = model.state_dict().get(name, model.head).shape
    shard = Shard(torch.empty(len(ids), width), (ids, range(width)), (size, width))
    load_weights(model, stored, {name: shard})
    return shard.tensor


def start_spare_rows(
    stored: StoredModel, shards: dict[str, Shard], tokenizer: Tokenizer, first_new: int
) -> None:
    """Initialise the rows of new tokens that fit in a padded vocabulary, as those of a grown one are.

    They are the ids from `first_new` on, and added tokens whose rows are zeros, except the padding token.
    """
    ids = range(min(first_new, tokenizer.size_without_added), min(tokenizer.size, stored.arch.vocab_size))
    for name in sorted(shards.keys() & BY_TOKEN) if ids else ():
        trained = _stored_rows(stored, name, ids).any(1).tolist()
        padding = tokenizer.special_id("pad_token")
        blank = {token for token, known in zip(ids, trained, strict=True) if not known and token != padding}
        if new := [token for token in ids if token >= first_new or token in blank]:
            rows = embedding_rows(stored, name, new, tokenizer.stop_ids, first_new)
            for token, row in zip(new, rows, strict=True):
                shards[name].fill(row[None], (range(token, token + 1), range(len(row))))


def _load_foreign(model: Decoder, foreign: Foreign, shards: dict[str, Shard]) -> None:
    tensors = model.state_dict()
    for name, parts in foreign.joins.items():
        if any(part in shards for part in parts):
            link = Link([tensors[part] for part in parts], [(part, None) for part in parts], False)
            link.fill(foreign.tensors[name][1](), shards)


def load_foreign_adam(foreign: Foreign, shards: dict[str, Shard]) -> None:
    """Fill the shards of AdamW's state, which are keyed as in a checkpoint. New rows stay at zero."""
    assert foreign.optimizer
    for name, parts in foreign.joins.items():
        for key, tensor in foreign.optimizer.tensors[name].items():
            pieces = [torch.as_tensor(tensor)] * len(parts) if key == "step" else tensor.chunk(len(parts))
            for part, piece in zip(parts, pieces, strict=True):
                if shard := shards.get(f"{part}.{key}"):
                    shard.fill(piece, whole_region(piece.shape))


def _load_files(model: Decoder, stored: StoredModel, shards: dict[str, Shard]) -> None:
    entries = _matched(stored)
    for name, link in links(model, stored.settings["model_type"], _is_stacked(entries)).items():
        if any(ours in shards for ours, _ in link.places):
            link.fill(entries[name].read(), shards)
    for name, shard in shards.items():
        if name.endswith("router.load"):
            shard.tensor.fill_(1)
    _check_finite(stored, shards)


def _check_finite(stored: StoredModel, shards: dict[str, Shard]) -> None:
    for name, shard in shards.items():
        if shard.tensor.numel() and not all(end.isfinite() for end in shard.tensor.aminmax()):
            raise InputError(f"{stored.name} holds numbers that are not finite, in {name}.")


def load_checkpoint(model: Decoder, checkpoint: Checkpoint, shards: dict[str, Shard]) -> None:
    """Fill the shards from an isotron checkpoint, and refuse one whose tensors are not the model's."""
    embeddings = [name for name, role in parameter_roles(model).items() if role == Role.POSITION]
    elsewhere = model.state_dict().keys() - shards.keys()
    if unmatched := read_tensors(checkpoint.folder / "model", shards, embeddings) - elsewhere:
        raise InputError(
            f"{checkpoint.folder} and this config's model do not both have {some(sorted(unmatched))}."
            + " Has a plugin's part changed since?" * bool(model.arch.plugin_parts)
        )


def load_decoder(
    stored: StoredModel, device: torch.device, precision: str = "fp32", rounds_base: bool = True
) -> Decoder:
    check_weights(stored)
    model = Decoder(stored.arch, precision).to_empty(device=device)
    load_weights(model, stored, rounds_base=rounds_base)
    return model.train(False)


def check_weights(stored: StoredModel) -> None:
    """Check by their headers that the files hold the tensors that the config needs. This downloads them."""
    if stored.foreign:
        tensors = Decoder(stored.arch).state_dict()
        check_foreign(stored.foreign, {name: tuple(tensor.shape) for name, tensor in tensors.items()})
    elif base := stored.adapted:
        check_weights(base)
    elif not stored.checkpoint:
        _matched(stored)


def _is_stacked(entries: dict[str, StoredTensor]) -> bool:
    return any(name.endswith("experts.gate_up_proj") for name in entries)


def _matched(stored: StoredModel) -> dict[str, StoredTensor]:
    """Return the files' tensors by name, after checking their names and shapes against the config."""
    model_type = stored.settings["model_type"]
    model, entries = Decoder(stored.arch), _entries(stored)
    head_key = head_name(form_of(model_type))
    expected = links(model, model_type, _is_stacked(entries))
    if model.lm_head is None and (head := entries.pop(head_key, None)):
        embedding = entries.setdefault(next(iter(expected)), head)
        if embedding is not head and not torch.equal(embedding.read().float(), head.read().float()):
            raise InputError(
                f"{stored.name} ties its embeddings, but holds an {head_key} that differs from them. "
                "If that is its head, set tie_word_embeddings to false in its config.json."
            )
    if missing := [name for name in expected if name not in entries]:
        raise InputError(f"{stored.name} lacks {some(missing)}, which its config.json calls for.")
    if spare := [entry.key for name, entry in entries.items() if name not in expected]:
        raise InputError(f"{stored.name} holds {some(spare)}, for which its config.json has no place.")
    for name, link in expected.items():
        if entries[name].shape != link.shape:
            raise InputError(
                f"{stored.name} holds {name} in the shape {entries[name].shape}, "
                f"and its config.json calls for {link.shape}."
            )
    return entries


def _entries(stored: StoredModel) -> dict[str, StoredTensor]:
    """Index the text model's tensors. Names get the prefix that a model saved without its head lacks."""
    form = form_of(stored.settings["model_type"])
    entries: dict[str, StoredTensor] = {}
    left_out = []
    for entry in with_mxfp4_expanded(stored_tensors(stored.weight_files())):
        name = unwrapped(entry.key) if WRAPPER in stored.settings else entry.key
        if name is None or name.startswith("mtp."):
            left_out.append(entry.key.removeprefix("model.").partition(".")[0])
        elif form.unread(stored.arch, name):
            left_out.append(entry.key.rpartition(".")[0])
        elif not DERIVED.fullmatch(name):
            entry.check_dtype()
            name = head_name(form) if name == HEAD else name
            name = name if name.startswith((form.prefix, head_name(form))) else form.prefix + name
            if (first := entries.setdefault(name, entry)) is not entry:
                raise InputError(f"{entry.path} holds {entry.key}, and so does {first.path.name}.")
    if left_out:
        notice(
            f"Only the text model of {stored.name} is read. It does not use {some(sorted(set(left_out)))}, "
            "which an export will lack."
        )
    return entries
