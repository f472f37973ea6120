"""Maps a decoder's tensors to those of a Hugging Face model's files, for both reading and writing."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron.config.families import HuggingFace, find_form
from isotron.config.hugging_face import OWN_TYPE
from isotron.model import Decoder
from isotron.shards import Shard, whole_region

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
# Buffers that older versions of transformers saved, and that follow from the config.
DERIVED = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


@dataclass(frozen=True)
class Link:
    """One tensor of a Hugging Face file, as views of our tensors that are concatenated along their rows."""

    pieces: list[Tensor]
    places: list[tuple[str, int | None]]
    """Our parameter's name for each piece, and the expert's index if the piece is one expert's matrix."""
    transposed: bool

    @property
    def rows_at(self) -> int:
        return max(0, self.pieces[0].ndim - 2)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.pieces[0].shape)
        shape[self.rows_at] = sum(piece.shape[self.rows_at] for piece in self.pieces)
        return tuple(reversed(shape) if self.transposed else shape)

    def joined(self) -> Tensor:
        whole = torch.cat(self.pieces, self.rows_at) if len(self.pieces) > 1 else self.pieces[0]
        return whole.T if self.transposed else whole

    def fill(self, stored: Tensor, shards: dict[str, Shard]) -> None:
        """Copy the stored tensor into the shards. Only the parts that fall in them are read from disk."""
        sizes = [piece.shape[self.rows_at] for piece in self.pieces]
        stored = stored.T if self.transposed else stored
        # A single piece is not split, since a stored embedding may have more rows than ours.
        parts = stored.split(sizes, self.rows_at) if len(sizes) > 1 else [stored]
        for (name, expert), part in zip(self.places, parts, strict=True):
            if name in shards and expert is None:
                shards[name].fill(part, whole_region(part.shape))
            elif name in shards and expert is not None:
                shards[name].fill(part[None], (range(expert, expert + 1), *whole_region(part.shape)))


def form_of(model_type: str) -> HuggingFace:
    """Return how a `model_type` names its tensors. A model that only isotron loads has Llama's names."""
    return HuggingFace(OWN_TYPE, "") if model_type == OWN_TYPE else find_form(model_type)[1]


def links(model: Decoder, model_type: str, stacked: bool = False) -> dict[str, Link]:
    """Map each stored tensor's name to its link.

    Each expert has tensors of its own, unless they are `stacked` into one, as transformers 5 can store them.
    """
    form, found = form_of(model_type), dict[str, Link]()

    def add(name: str, piece: Tensor, expert: int | None = None) -> None:
        transposed = form.transposed and piece.ndim == 2 and ours.startswith("layers.")
        link = found.setdefault(name if name == HEAD else form.prefix + name, Link([], [], transposed))
        link.pieces.append(piece)
        link.places.append((ours, expert))

    for ours, tensor in model.state_dict().items():
        name = ".".join(form.weight_names.get(word, word) for word in ours.split("."))
        name = name.replace("shared_expert.0", "shared_expert")
        if ours.endswith("router.load"):  # This buffer is training state, and not part of the model.
            continue
        if ".experts." not in ours:
            add(name, tensor)
        elif stacked:
            add(re.sub("(gate|up)_proj", "gate_up_proj", name).removesuffix(".weight"), tensor)
        else:
            for index, matrix in enumerate(tensor):
                add(name.replace(".experts.", f".experts.{index}."), matrix, index)
    return found
