"""Maps a decoder's tensors to those of a Hugging Face model's files, for both reading and writing."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron.config.families import HuggingFace, find_form
from isotron.config.hugging_face import OWN_TYPE
from isotron.model import Decoder
from isotron.model.linear_attention import CausalConv
from isotron.shards import Shard, whole_region

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
BY_TOKEN = (EMBEDDING, HEAD, "per_layer_inputs.embedding.weight")
"""These have a row for each token."""
# Buffers that older versions of transformers saved, and that follow from the config.
DERIVED = re.compile(r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)")
WRAPPED_PREFIX = "model.language_model."
"""The modules of a vision-language model's text model have this prefix, once transformers has loaded it."""
_WRAPPED = re.compile(r"(?:model\.)?language_model\.(?:model\.)?(.*)|(lm_head\..*)")


@dataclass(frozen=True)
class Link:
    """One tensor of a Hugging Face file, as views of our tensors that are concatenated along their rows."""

    pieces: list[Tensor]
    places: list[tuple[str, int | None]]
    """Our parameter's name for each piece, and the expert's index if the piece is one expert's matrix."""
    transposed: bool
    groups: int = 1
    """The pieces are concatenated within each of so many groups of rows, such as heads."""
    rows_at: int = 0
    """This is the dimension of the rows, which is 1 in a stack of experts."""
    is_filter: bool = False
    """A depthwise convolution's weight is stored as (channels, 1, taps)."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.pieces[0].shape)
        shape[self.rows_at] = sum(piece.shape[self.rows_at] for piece in self.pieces)
        if self.transposed:
            shape[-2:] = shape[-1], shape[-2]
        return (shape[0], 1, shape[1]) if self.is_filter else tuple(shape)

    def concatenated(self, pieces: list[Tensor]) -> Tensor:
        """Join tensors that have the pieces' rows, in the order of the stored rows."""
        if len(pieces) == 1:
            return pieces[0]
        at = self.rows_at
        return torch.cat([piece.unflatten(at, (self.groups, -1)) for piece in pieces], at + 1).flatten(
            at, at + 1
        )

    def split(self, whole: Tensor) -> list[Tensor]:
        """Undo `concatenated`. One piece is not split, since a stored embedding may have more rows."""
        if len(self.pieces) == 1:
            return [whole]
        at = self.rows_at
        sizes = [piece.shape[at] // self.groups for piece in self.pieces]
        return [
            part.flatten(at, at + 1) for part in whole.unflatten(at, (self.groups, -1)).split(sizes, at + 1)
        ]

    def joined(self, pieces: list[Tensor] | None = None) -> Tensor:
        """Return the tensor as it is stored, of our pieces or of others in their place."""
        whole = self.concatenated(pieces or self.pieces)
        return whole.mT if self.transposed else whole[:, None] if self.is_filter else whole

    def parts(self, stored: Tensor) -> list[Tensor]:
        """Undo `joined`."""
        return self.split(stored.mT if self.transposed else stored[:, 0] if self.is_filter else stored)

    def fill(self, stored: Tensor, shards: dict[str, Shard]) -> None:
        """Copy the stored tensor into the shards. Only the parts that fall in them are read from disk."""
        for (name, expert), part in zip(self.places, self.parts(stored), strict=True):
            if name in shards and expert is None:
                shards[name].fill(part, whole_region(part.shape))
            elif name in shards and expert is not None:
                shards[name].fill(part[None], (range(expert, expert + 1), *whole_region(part.shape)))


def form_of(model_type: str) -> HuggingFace:
    """Return how a `model_type` names its tensors. A model that only isotron loads has Llama's names."""
    return HuggingFace(OWN_TYPE, "") if model_type == OWN_TYPE else find_form(model_type)[1]


def head_name(form: HuggingFace) -> str:
    return f"{form.weight_names.get('lm_head', 'lm_head')}.weight"


def unwrapped(name: str) -> str | None:
    """Return the name that a vision-language model's tensor has in its text model, or None for a tower's."""
    if not (found := _WRAPPED.fullmatch(name)):
        return None
    rest = found[1] or found[2]
    return rest if rest.startswith("lm_head.") else f"model.{rest}"


def _renamed(name: str, names: Mapping[str, str]) -> str:
    """Replace whole words, or runs of them. The longest run wins, and no replacement is renamed again."""
    runs = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(rf"(?<![^.])({runs})(?![^.])", lambda found: names[found[0]], name) if names else name


def links(model: Decoder, model_type: str, stacked: bool | None = None) -> dict[str, Link]:
    """Map each stored tensor's name to its link.

    Each expert has tensors of its own, unless they are `stacked` into one, as transformers 5 can store them.
    By default they are as the architecture's own checkpoints have them.
    """
    form, found = form_of(model_type), dict[str, Link]()
    stacked = form.experts != "separate" if stacked is None else stacked
    names = form.stacked_names if stacked and form.stacked_names else form.weight_names

    def add(name: str, piece: Tensor, expert: int | None = None, is_stack: bool = False) -> None:
        is_matrix = piece.ndim == 2 + is_stack and ours.startswith("layers.")
        key = next((form.interleaved[word] for word in name.split(".") if word in form.interleaved), None)
        empty = Link(
            [],
            [],
            transposed=is_matrix and (form.experts == "transposed" if is_stack else form.transposed),
            groups=getattr(model.arch, key) if key else 1,
            rows_at=int(is_stack),
            is_filter=is_matrix and isinstance(model.get_submodule(ours.rpartition(".")[0]), CausalConv),
        )
        link = found.setdefault(name if ours == HEAD else form.prefix + name, empty)
        link.pieces.append(piece)
        link.places.append((ours, expert))

    for ours, tensor in model.state_dict().items():
        name = _renamed(ours, names).replace("shared_expert.0", "shared_expert")
        if ours.endswith("router.load"):  # This buffer is training state, and not part of the model.
            continue
        if ".experts." not in ours:
            add(name, tensor)
        elif stacked:
            name = re.sub("(gate|up)_proj", "gate_up_proj", name)
            add(name.removesuffix(".weight").replace(".bias", "_bias"), tensor, is_stack=True)
        else:
            for index, matrix in enumerate(tensor):
                add(name.replace(".experts.", f".experts.{index}."), matrix, index)
    return found
