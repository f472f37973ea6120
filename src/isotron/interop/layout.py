"""Where a decoder's tensors lie in a Hugging Face model's files. One map serves reading and writing."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from isotron.model import Decoder

# Words of our names, and what an architecture has in their place. Ours are Llama's.
_WORDS = {
    "gpt2": {
        "embed_tokens": "wte",
        "embed_positions": "wpe",
        "layers": "h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "norm": "ln_f",
        "self_attn": "attn",
        **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "c_attn"),
        "o_proj": "c_proj",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
    },
    "starcoder2": {"up_proj": "c_fc", "down_proj": "c_proj"},
    "qwen2_moe": {"router": "gate", "shared_experts": "shared_expert"},
    "qwen3_moe": {"router": "gate"},
}
HEAD = "lm_head.weight"
# Buffers that older versions of transformers saved, and that follow from the config.
DERIVED = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")


@dataclass(frozen=True)
class Link:
    """One stored tensor, as views of ours that are joined along their rows."""

    pieces: list[Tensor]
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

    def fill(self, stored: Tensor) -> None:
        sizes = [piece.shape[self.rows_at] for piece in self.pieces]
        parts = (stored.T if self.transposed else stored).split(sizes, self.rows_at)
        for piece, part in zip(self.pieces, parts, strict=True):
            piece.copy_(part)


def prefix(model_type: str) -> str:
    return "transformer." if model_type == "gpt2" else "model."


def links(model: Decoder, model_type: str, stacked: bool = False) -> dict[str, Link]:
    """By stored name. Each expert has tensors of its own, unless they are `stacked` as transformers 5 can."""
    words, found = _WORDS.get(model_type, {}), dict[str, Link]()

    def add(name: str, piece: Tensor) -> None:
        transposed = model_type == "gpt2" and piece.ndim == 2 and ".c_" in name
        found.setdefault(
            name if name == HEAD else prefix(model_type) + name, Link([], transposed)
        ).pieces.append(piece)

    for ours, tensor in model.state_dict().items():
        name = ".".join(words.get(word, word) for word in ours.split(".")).replace(
            "shared_expert.0", "shared_expert"
        )
        if ours.endswith("router.load"):  # It belongs to a run, and not to the model.
            continue
        if tensor.ndim < 3:
            add(name, tensor)
        elif stacked:
            add(re.sub("(gate|up)_proj", "gate_up_proj", name).removesuffix(".weight"), tensor)
        else:
            for index, matrix in enumerate(tensor):
                add(name.replace(".experts.", f".experts.{index}."), matrix)
    return found
