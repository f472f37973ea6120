"""Loads a trained model with its tokenizer, and generates text and logits from it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from isotron import hardware
from isotron.config import Architecture
from isotron.data import Tokenizer
from isotron.data.spelling import note_unknown
from isotron.errors import InputError, notice
from isotron.infer.generation import Sampling
from isotron.infer.text import Completion, generate_texts, prompt_ids
from isotron.interop.reading import check_weights, load_weights
from isotron.interop.stored import StoredModel, find_model
from isotron.model import Decoder
from isotron.model.build import decoder_to_generate, drop_gemvs
from isotron.model.decoder import DTYPES


@dataclass(frozen=True)
class TrainedModel:
    """A loaded model with its tokenizer, ready to generate."""

    decoder: Decoder
    tokenizer: Tokenizer | None
    """This is None if the model was trained on token files alone."""
    stored: StoredModel
    stop_ids: list[int]

    def __repr__(self) -> str:
        return f"<TrainedModel {self.stored.name} on {self.decoder.device}>"

    @property
    def module(self) -> Decoder:
        """Return the `torch.nn.Module`. From then on generation is slower, but sees its hooks and edits."""
        drop_gemvs(self.decoder)
        return self.decoder

    def encode(self, text: str) -> list[int]:
        """Return the token ids that the model gets for this text as a prompt."""
        return prompt_ids(self.own_tokenizer(), text)

    def decode(self, ids: Sequence[int] | Tensor) -> str:
        return self.own_tokenizer().decode(torch.as_tensor(ids, dtype=torch.int64).flatten().tolist())

    def logits(self, inputs: str | Sequence[int] | Tensor, loops: int | None = None) -> Tensor:
        """Return the fp32 logits after each token of a text, of a list of ids, or of a batch of ids."""
        arch = self.decoder.arch
        check_loops(arch, loops)
        try:
            ids = torch.as_tensor(self.encode(inputs) if isinstance(inputs, str) else inputs)
        except (ValueError, TypeError):  # The rows are texts, or differ in length.
            ids = torch.empty(0)
        if not ids.numel() or ids.ndim not in (1, 2) or ids.is_floating_point():
            raise InputError("Logits need a text, or whole-number ids of (length,) or (batch, length).")
        if ids.min() < 0 or ids.max() >= arch.vocab_size:
            raise InputError(f"The model's ids are from 0 to {arch.vocab_size - 1:,}, and these are not.")
        if ids.shape[-1] > arch.max_position_embeddings and not arch.rotary:
            raise InputError(f"The model has {arch.max_position_embeddings:,} positions, and these are more.")
        with torch.no_grad():
            hidden = self.decoder(
                torch.atleast_2d(ids).to(self.decoder.device, torch.int64), loops=loops
            ).hidden
            return self.decoder.logits(hidden).view(*ids.shape, -1)

    def own_tokenizer(self) -> Tokenizer:
        """Return the tokenizer, or raise an error if the model has none."""
        if self.tokenizer is None:
            raise InputError(
                f"{self.stored.name} has no tokenizer. Name the one that made its tokens with --tokenizer."
            )
        return self.tokenizer

    def pieces(self, prompts: Sequence[str], sampling: Sampling) -> Iterator[tuple[Completion, str]]:
        """Yield each piece of text as it is generated, with the completion that it was added to."""
        return self._filling(_blank(prompts, sampling), sampling)

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """Yield the continuation of one prompt in pieces. The keywords are `Sampling`'s fields."""
        if sampling.get("samples", 1) != 1:
            raise InputError("A stream is one text. For several samples, use complete or pieces.")
        return (piece for _, piece in self.pieces([prompt], Sampling(**sampling)) if piece)

    def complete(self, prompts: Sequence[str], **sampling: Any) -> list[Completion]:
        """Generate all completions, and return the first prompt's samples, then the second's, and so on."""
        settings = Sampling(**sampling)
        completions = _blank(prompts, settings)
        for _ in self._filling(completions, settings):
            pass
        return completions

    def _filling(self, completions: list[Completion], sampling: Sampling) -> Iterator[tuple[Completion, str]]:
        tokenizer = self.own_tokenizer()
        check_loops(self.decoder.arch, sampling.loops)
        context = self.stored.context
        prompts = {completion.prompt for completion in completions}
        encoded = [prompt_ids(tokenizer, text) for text in prompts]
        note_unknown("The prompts", tokenizer.tally(list(prompts), list(chain.from_iterable(encoded))))
        if (count := max(map(len, encoded), default=0)) > context:
            notice(f"A prompt has {count:,} tokens, and the model sees only the last {context:,}.")
        elif count + sampling.tokens - 1 > context:
            notice(f"The model sees {context:,} tokens at once. A longer text continues from its newer half.")
        if sampling.samples > 1 and (sampling.temperature == 0 or sampling.top_k == 1):
            notice("The choice is greedy, so a prompt's samples are all the same.")
        return generate_texts(self.decoder, tokenizer, completions, sampling, context, self.stop_ids)


def _blank(prompts: Sequence[str], sampling: Sampling) -> list[Completion]:
    prompts = [prompts] if isinstance(prompts, str) else prompts
    return [Completion(prompt, sample) for prompt in prompts for sample in range(sampling.samples)]


def check_loops(arch: Architecture, loops: int | None) -> None:
    if loops and not arch.looped:
        raise InputError(f"Only a recurrent model has loops to count, and this one is a {arch.family}.")
    if loops and loops < 0:
        raise InputError("The number of loops cannot be negative.")


def load_model(
    path: str | os.PathLike[str],
    *,
    best: bool = False,
    device: str = "auto",
    precision: str = "auto",
    tokenizer: str | None = None,
) -> TrainedModel:
    """Load a run's newest or best checkpoint, a Hugging Face folder or a hub model, for inference.

    The precision auto is fp32 on a CPU, and the fastest one elsewhere. `tokenizer` names a tokenizer for a
    model that has none.
    """
    place = hardware.pick_device(device)
    if precision == "auto":
        precision = "fp32" if hardware.backend(place).is_host else hardware.fastest_precision(place)
    if precision not in DTYPES:
        raise InputError(f"The precision {precision} is not auto or one of {', '.join(DTYPES)}.")
    stored = find_model(path, best)
    vocabulary = stored.tokenizer(tokenizer)
    check_weights(stored)
    decoder = decoder_to_generate(stored.arch, precision, place)
    load_weights(decoder, stored)
    return TrainedModel(decoder, vocabulary, stored, stored.stop_ids(vocabulary))


def generate(
    model: TrainedModel | str | os.PathLike[str], prompt: str | Sequence[str] = "", **sampling: Any
) -> Any:
    """Return the text that follows the prompt, or a list of texts for a list of prompts or several samples.

    The keywords are `Sampling`'s fields.
    """
    model = model if isinstance(model, TrainedModel) else load_model(model)
    texts = [completion.text for completion in model.complete(prompt, **sampling)]
    return texts[0] if isinstance(prompt, str) and len(texts) == 1 else texts
