"""Evaluates a model on held-out loss, answers and tasks, and draws samples. None of it changes the model."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotron import atomic
from isotron.config import SizedConfig
from isotron.data import Corpus, Loader, Tokenizer
from isotron.data.chat.template import Chat
from isotron.data.loader import IGNORED
from isotron.data.spelling import check_unknown, note_unknown
from isotron.errors import InputError, notice
from isotron.eval.answers import answer, held_out_prompts
from isotron.eval.likelihood import EvalModel, Splitter
from isotron.eval.tasks import open_tasks
from isotron.infer.generation import Sampling, evaluating
from isotron.infer.text import Completion, generate_texts, prompt_ids
from isotron.model import Decoder
from isotron.objectives import DeviceBatch, Objective
from isotron.parallel.groups import ProcessGroups
from isotron.report.metrics import as_json
from isotron.seeds import derive_seed

Line = tuple[str, dict[str, Any]]
"""The kind of a line of `metrics.jsonl`, and its figures."""
_LARGEST_LOG = 709


class Evaluator:
    """The evaluations that a config asks for: held-out loss, answers, tasks and samples."""

    def __init__(
        self, config: SizedConfig, corpus: Corpus, loader: Loader, context: int, sampling: bool = False
    ) -> None:
        """Prepare the evaluations, and refuse any that would fail later. `context` is the context length."""
        self.config, self.loader, self.tokenizer, self.context = config, loader, corpus.tokenizer, context
        if config.eval.tasks and not self.tokenizer:
            raise InputError(
                "eval.tasks: tasks are text, and there is no tokenizer. tokenizer.name can name one."
            )
        self._prompts = held_out_prompts(loader, config, self.tokenizer)
        self._byte_scales, self._tasks = corpus.byte_scales, []
        if self.tokenizer:
            splitter = Splitter(self.tokenizer, context, corpus.resumed)
            self._tasks = open_tasks(config.eval, splitter)
            check_unknown("eval.tasks", splitter.tally, 1 if corpus.resumed else config.tokenizer.max_unknown)
            note_unknown("eval.tasks", splitter.tally)
        if long := sum(len(prompt.ids) >= context for prompt in self._prompts):
            notice(
                f"eval.answers: {long:,} prompts fill the model's {context:,} tokens, and lose their start."
            )
        examples = sum(prompt.is_last for prompt in self._prompts)
        if isinstance(config.eval.answers, int) and examples < config.eval.answers:
            notice(f"eval.answers: only {examples:,} prompts are held out.")
        self.samples = Sampler(config, corpus, loader) if sampling else None
        self.has_tasks = bool(self._prompts or self._tasks)

    def held_out(
        self, model: Decoder, objective: Objective, groups: ProcessGroups, rows: int, test: bool = False
    ) -> dict[str, Any]:
        """Compute the loss on the validation or the test set, in micro-batches of `rows` sequences."""
        score = partial(validate, model, objective, self.loader)
        split = "test" if test else "val"
        figures = score(self.tokenizer, rows, groups, split, self._byte_scales(split))
        if self.config.eval.train and not test and self.loader.trained_on:
            figures["train_loss"] = score(None, rows, groups, "train")["train_loss"]
        return figures

    def tasks(self, model: Decoder, groups: ProcessGroups, answers: Path) -> Iterator[Line]:
        """Yield the scores of the answers and of each task. The main rank saves the answers to `answers`."""
        assert self.tokenizer
        eval_model = EvalModel(model, self.tokenizer, self.context, groups)
        if self._prompts:
            figures, records = answer(eval_model, self._prompts, self.config)
            if groups.is_main:
                lines = (as_json(record, readable=True) + "\n" for record in records)
                atomic.write_text(answers, "".join(lines))
            yield "answers", figures | {"file": str(answers)}
        seen = Counter[str]()
        for task in self._tasks:
            for name, figures in task(eval_model).items():
                seen[name] += 1
                yield "task", {"name": f"{name}-{seen[name]}" if seen[name] > 1 else name, **figures}


class Sampler:
    """The generator of sample texts during training. It is false if no samples are to be drawn."""

    def __init__(self, config: SizedConfig, corpus: Corpus, loader: Loader) -> None:
        """Encode the prompts. In a run on instructions or chats, each one becomes a user's turn."""
        self.config, self.tokenizer, self.length = config, corpus.tokenizer, loader.length
        self._prompts: dict[str, list[int]] = {}
        self._stops: list[int] = []
        if config.sample.every and not self.tokenizer:
            notice(
                "There is no tokenizer, so there are no samples and no bits per byte. "
                "tokenizer.name can name one."
            )
        if not (config.sample.every and self.tokenizer):
            return
        chat = (
            Chat.of(config, self.tokenizer) if any(dataset.examples for dataset in loader.datasets) else None
        )
        for prompt in config.sample.prompts or ("Hello!" if chat else "",):
            try:
                if chat:
                    ids = chat.prompt_ids([{"role": "user", "content": prompt}])
                else:
                    ids = prompt_ids(self.tokenizer, prompt)
            except InputError as error:
                raise InputError(f"sample.prompts: {error}") from None
            self._prompts[self.tokenizer.decode(ids) if chat else prompt] = ids
        self._stops = self.tokenizer.stop_ids if chat else []

    def __bool__(self) -> bool:
        return bool(self._prompts)

    def __call__(self, model: Decoder, step: int) -> list[Line]:
        settings, tokenizer = self.config.sample, self.tokenizer
        assert tokenizer
        seed = derive_seed(settings.seed, "sample", step)
        sampling = Sampling(
            settings.tokens, settings.temperature, settings.top_k, settings.top_p, seed, stop=settings.stop
        )
        prompts = [prompt for prompt in self._prompts for _ in range(settings.count)]
        samples = [Completion(prompt, index) for index, prompt in enumerate(prompts)]
        with evaluating(model):
            list(generate_texts(model, tokenizer, samples, sampling, self.length, self._stops, self._prompts))
        return [("sample", {"prompt": sample.prompt, "text": sample.text}) for sample in samples]


@dataclass
class _Sums:
    nats: float = 0.0
    tokens: int = 0
    bytes: float = 0

    def figures(self, prefix: str) -> dict[str, Any]:
        loss = self.nats / self.tokens if self.tokens else None
        perplexity = None
        if loss is not None:
            perplexity = math.exp(loss) if loss < _LARGEST_LOG else math.inf
        return {
            f"{prefix}_loss": loss,
            f"{prefix}_perplexity": perplexity,
            f"{prefix}_bits_per_byte": self.nats / math.log(2) / self.bytes if self.bytes else None,
            f"{prefix}_tokens": self.tokens,
        }


def validate(
    model: Decoder,
    objective: Objective,
    loader: Loader,
    tokenizer: Tokenizer | None,
    micro_batch_size: int,
    groups: ProcessGroups,
    prefix: str = "val",
    byte_scales: dict[str, float] | None = None,
) -> dict[str, Any]:
    """Compute the loss, perplexity and bits per byte of a split, in total and for each source.

    `prefix` is val, test or train. All tokens weigh the same, and bits per byte needs a tokenizer.
    `byte_scales` turns the bytes that a source's tokens spell into those of its text.
    """
    device, total, by_source = groups.device, _Sums(), {}
    replicas = groups.layout.dp
    with evaluating(model):
        for held in {"val": loader.validation, "test": loader.test, "train": loader.trained_on}[prefix]:
            sums, losses, before = _Sums(), [], np.empty(0, np.int64)
            for batch in loader.held_out_batches(held, micro_batch_size * replicas):
                groups.pulse()
                ours = batch.part(groups.place.dp_rank, replicas, groups.layout.rows(len(batch.ids)))
                losses.append(objective.validation_loss(model, DeviceBatch.pinned(ours, device).on(device)))
                targets = batch.targets[batch.targets != IGNORED]
                sums.tokens += len(targets)
                if tokenizer:  # A space may be spelled by three byte tokens, which a batch may cut.
                    count, targets = tokenizer.spelling.byte_count, np.concatenate([before, targets])
                    sums.bytes += count(targets) - count(before)
                    before = targets[-2:]
            sums.bytes *= (byte_scales or {}).get(held.name, 1)
            sums.nats = math.fsum(groups.all_reduce(torch.stack(losses)).tolist())
            by_source[held.name] = sums.figures(prefix)
            total = _Sums(total.nats + sums.nats, total.tokens + sums.tokens, total.bytes + sums.bytes)
    return total.figures(prefix) | {"sources": by_source}
