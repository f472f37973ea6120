"""A trained model, with its tokenizer and config, from a run folder or a checkpoint."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from isotron.checkpoint import Checkpoint, find_checkpoint
from isotron.checkpoint.tensors import read_tensors
from isotron.config import Architecture, Config, settled
from isotron.config.derive import with_vocabulary
from isotron.config.loading import user_path
from isotron.config.schema import TokenizerConfig
from isotron.data import Tokenizer
from isotron.data.vocabulary import LEARNED, fixed_tokenizer
from isotron.errors import InputError, notice, some
from isotron.hardware import pick_device
from isotron.infer.generation import Sampling, generate_text, prompt_ids
from isotron.model import Decoder, parameter_roles
from isotron.roles import Role


@dataclass(frozen=True)
class TrainedModel:
    decoder: Decoder
    tokenizer: Tokenizer | None
    """None if it was trained on token files alone."""
    checkpoint: Checkpoint

    @property
    def config(self) -> Config:
        return self.checkpoint.config

    def stream(self, prompt: str, sampling: Sampling) -> Iterator[str]:
        if self.tokenizer is None:
            raise InputError(
                f"{self.checkpoint.folder} was trained without a tokenizer. Name its tokens' one with "
                "--tokenizer."
            )
        context: int = settled(self.config.data.sequence_length)
        if (count := len(prompt_ids(self.tokenizer, prompt))) > context:
            notice(f"The prompt has {count:,} tokens, and the model sees only the last {context:,}.")
        return generate_text(self.decoder, self.tokenizer, prompt, sampling, context)


def load_model(
    path: str | os.PathLike[str], *, best: bool = False, device: str = "auto", tokenizer: str | None = None
) -> TrainedModel:
    """A run's newest checkpoint, or its best. `tokenizer` serves a run that had none."""
    checkpoint = find_checkpoint(user_path(path), best)
    decoder = load_decoder(checkpoint, checkpoint.config, pick_device(device), "fp32")
    return TrainedModel(decoder.train(False), load_tokenizer(checkpoint, tokenizer), checkpoint)


def load_tokenizer(checkpoint: Checkpoint, name: str | None) -> Tokenizer | None:
    folder = checkpoint.folder / "tokenizer"
    if folder.is_dir():
        if name:
            raise InputError(f"{checkpoint.folder} has a tokenizer of its own, which {name} cannot replace.")
        return Tokenizer.load(folder, checkpoint.config.tokenizer.separator)
    if name in LEARNED:
        raise InputError(
            f"A new {name} tokenizer would not match the model's ids. Name the one that made them."
        )
    tokenizer = fixed_tokenizer(TokenizerConfig(name=name)) if name else None
    if tokenizer:
        with_vocabulary(checkpoint.config, tokenizer.size)
    return tokenizer


def load_decoder(checkpoint: Checkpoint, config: Config, device: torch.device, precision: str) -> Decoder:
    decoder = Decoder(Architecture.of(config.model), precision).to_empty(device=device)
    tables = [name for name, role in parameter_roles(decoder).items() if role == Role.POSITION]
    if unmatched := read_tensors(checkpoint.folder / "model", dict(decoder.named_parameters()), tables):
        raise InputError(
            f"{checkpoint.folder} and this config's model do not both have {some(sorted(unmatched))}."
        )
    return decoder


def generate(model: TrainedModel, prompt: str = "", **sampling: Any) -> str:
    """The text that follows the prompt. The keywords are `Sampling`'s fields."""
    return "".join(model.stream(prompt, Sampling(**sampling)))
