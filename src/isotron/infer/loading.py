"""Loads a trained model with its tokenizer, and generates text and logits from it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from isotron import hardware
from isotron.config import Architecture, cost
from isotron.data import Tokenizer
from isotron.data.chat.template import Chat
from isotron.data.spelling import note_unknown
from isotron.errors import InputError, notice
from isotron.infer.generation import Sampling
from isotron.infer.text import Completion, generate_texts, prompt_ids
from isotron.interop.finding import find_model
from isotron.interop.reading import check_weights, load_weights
from isotron.interop.stored import StoredModel
from isotron.kernels import build
from isotron.kernels.packed import Packed
from isotron.model import Decoder
from isotron.model.build import IN_INTEGERS, decoder_to_generate, drop_gemvs
from isotron.model.decoder import DTYPES

Prompt = str | Sequence[dict[str, Any]]
"""A prompt is a text to continue, or the messages of a chat to answer."""
Tools = Sequence[dict[str, Any]] | None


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

    def encode(self, text: Prompt, *, tools: Tools = None) -> list[int]:
        """Return the token ids that the model gets for a text, or for messages that it is to answer."""
        if isinstance(text, str):
            if tools:
                raise InputError('Tools need a chat. Give the prompt as [{"role": "user", "content": ...}].')
            return prompt_ids(self.own_tokenizer(), text)
        messages: list[Any] = list(text) if isinstance(text, Sequence) else []
        if not (messages and all(isinstance(turn, dict) for turn in messages)):
            raise InputError('A prompt is a text, or a list of messages: [{"role": "user", "content": ...}].')
        if not all(isinstance(tool, dict) for tool in tools or ()):
            raise InputError("The tools must be a list of dictionaries, each with a function's JSON schema.")
        ids = self.chat.prompt_ids(messages, list(tools or ()))
        if tools and ids == self.chat.prompt_ids(messages):
            notice(f"The chat template of {self.stored.name} leaves out the tools, so the model sees none.")
        return ids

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
        head = self.decoder.head_gemv  # int8 changes the model enough to be what is scored.
        with torch.inference_mode(isinstance(head, Packed) and bool(head.fields.is_int8)), torch.no_grad():
            hidden = self.decoder(
                torch.atleast_2d(ids).to(self.decoder.device, torch.int64), loops=loops
            ).hidden
            logits = self.decoder.logits(hidden).view(*ids.shape, -1)
        return logits.clone() if logits.is_inference() else logits

    def own_tokenizer(self) -> Tokenizer:
        """Return the tokenizer, or raise an error if the model has none."""
        if self.tokenizer is None:
            raise InputError(
                f"{self.stored.name} has no tokenizer. Name the one that made its tokens with --tokenizer."
            )
        return self.tokenizer

    @cached_property
    def chat(self) -> Chat:
        """Return the tokenizer with its chat template, or raise an error if it has none."""
        if not (tokenizer := self.own_tokenizer()).chat_template:
            raise InputError(
                f"{self.stored.name} has no chat template, so it has not learned to chat. "
                "Give it a text to continue, or tune it on chats first."
            )
        return Chat(tokenizer)

    def pieces(
        self, prompts: Prompt | Sequence[Prompt], sampling: Sampling, tools: Tools = None
    ) -> Iterator[tuple[Completion, str]]:
        """Yield each piece of text as it is generated, with the completion that it was added to."""
        return self._start_generating(prompts, sampling, tools)[1]

    def stream(self, prompt: Prompt = "", *, tools: Tools = None, **sampling: Any) -> Iterator[str]:
        """Yield the continuation of one prompt in pieces. The keywords are `Sampling`'s fields."""
        if sampling.get("samples", 1) != 1:
            raise InputError("A stream is one text. For several samples, use complete or pieces.")
        return (piece for _, piece in self.pieces([prompt], Sampling(**sampling), tools) if piece)

    def complete(
        self, prompts: Prompt | Sequence[Prompt], *, tools: Tools = None, **sampling: Any
    ) -> list[Completion]:
        """Generate all completions, and return the first prompt's samples, then the second's, and so on."""
        completions, pieces = self._start_generating(prompts, Sampling(**sampling), tools)
        for _ in pieces:
            pass
        return completions

    def _start_generating(
        self, given: Any, sampling: Sampling, tools: Tools
    ) -> tuple[list[Completion], Iterator[tuple[Completion, str]]]:
        """Return the empty completions, and the iterator that fills them in."""
        tokenizer, context = self.own_tokenizer(), self.stored.context
        check_loops(self.decoder.arch, sampling.loops)
        prompts = [given] if _is_one_prompt(given) else list(given)
        encoded = [self.encode(prompt, tools=tools) for prompt in prompts]
        stops = self.stop_ids
        if not all(isinstance(prompt, str) for prompt in prompts):
            if any(isinstance(prompt, str) for prompt in prompts):
                raise InputError("The prompts are both texts and chats. Give each kind in a call of its own.")
            prompts, stops = list(map(tokenizer.decode, encoded)), [*stops, *self.chat.stop_ids]
        known = dict(zip(prompts, encoded, strict=True))
        note_unknown("The prompts", tokenizer.tally(list(known), list(chain.from_iterable(known.values()))))
        if (count := max(map(len, encoded), default=0)) > context:
            notice(f"A prompt has {count:,} tokens, and the model sees only the last {context:,}.")
        elif count + sampling.tokens - 1 > context:
            notice(f"The model sees {context:,} tokens at once. A longer text continues from its newer half.")
        if sampling.samples > 1 and (sampling.temperature == 0 or sampling.top_k == 1):
            notice("The choice is greedy, so a prompt's samples are all the same.")
        completions = [Completion(prompt, sample) for prompt in prompts for sample in range(sampling.samples)]
        pieces = generate_texts(self.decoder, tokenizer, completions, sampling, context, stops, known)
        return completions, pieces


def _is_one_prompt(given: Any) -> bool:
    """Say whether this is a text or a list of messages, as opposed to several of either."""
    return isinstance(given, str | dict) or (
        isinstance(given, Sequence) and any(isinstance(item, dict) for item in given)
    )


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

    The precision auto is the fastest that keeps 16 bits, which on a CPU is int16 or else fp32. `tokenizer`
    names a tokenizer for a model that has none.
    """
    place, known = hardware.pick_device(device), ("auto", *DTYPES, *IN_INTEGERS)
    if precision not in known:
        raise InputError(f"The precision {precision} is not one of {', '.join(known)}.")
    stored = find_model(path, best)
    vocabulary = stored.tokenizer(tokenizer)
    check_weights(stored)
    precision = _resolved_precision(precision, place, stored.arch)
    decoder = decoder_to_generate(stored.arch, precision, place, lambda model: load_weights(model, stored))
    return TrainedModel(decoder, vocabulary, stored, stored.stop_ids(vocabulary))


def _resolved_precision(precision: str, device: torch.device, arch: Architecture) -> str:
    """Resolve auto, and fall back to fp32 where integers cannot be used."""
    if not hardware.backend(device).is_host:
        if precision in IN_INTEGERS:
            raise InputError(f"The precision {precision} is for CPUs. Use auto, or the device cpu.")
        return hardware.fastest_precision(device) if precision == "auto" else precision
    if precision == "auto":  # The packed copy adds 2 bytes to each weight's 4.
        has_room = 6 * cost.matrix_parameters(arch) < hardware.total_memory(device) / 2
        return "int16" if has_room and not build.obstacle() else "fp32"
    if precision in IN_INTEGERS and (obstacle := build.obstacle()):
        notice(f"{precision} needs isotron's CPU kernels, so the model runs in fp32: {obstacle}.")
        return "fp32"
    return precision


def generate(
    model: TrainedModel | str | os.PathLike[str],
    prompt: Prompt | Sequence[Prompt] = "",
    *,
    tools: Tools = None,
    **sampling: Any,
) -> Any:
    """Return the text that follows the prompt, or a list of texts for a list of prompts or several samples.

    A list of messages is one prompt, which is answered in the model's chat template, with `tools` on offer.
    The other keywords are `Sampling`'s fields.
    """
    model = model if isinstance(model, TrainedModel) else load_model(model)
    texts = [completion.text for completion in model.complete(prompt, tools=tools, **sampling)]
    return texts[0] if _is_one_prompt(prompt) and len(texts) == 1 else texts
