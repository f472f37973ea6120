"""Evaluates a model on held-out loss, answers and tasks, and draws samples. None of it changes the model."""

import math
from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from isotron import atomic
from isotron.config import SizedConfig
from isotron.data import Corpus, Loader, Tokenizer
from isotron.data.chat.template import Chat
from isotron.data.groups import Groups
from isotron.data.spelling import check_unknown, note_unknown
from isotron.data.tokens import IGNORED
from isotron.data.windows import HeldOut
from isotron.errors import InputError, naming_key, notice
from isotron.eval.answers import answer, held_out_prompts
from isotron.eval.likelihood import EvalModel, Splitter
from isotron.eval.tasks import open_tasks
from isotron.infer.generation import Sampling, evaluating
from isotron.infer.text import Completion, generate_texts, prompt_ids
from isotron.model import Decoder
from isotron.model.build import packed_if_possible
from isotron.objectives import DeviceBatch, Objective
from isotron.objectives.base import Means, divided
from isotron.objectives.rewards import Rewards
from isotron.parallel.groups import ProcessGroups
from isotron.report.metrics import as_json
from isotron.seeds import derive_seed

Line = tuple[str, dict[str, Any]]
"""The kind of a line of `metrics.jsonl`, and its figures."""
_LARGEST_LOG = 709  # math.exp overflows above this.
_RECORDS_A_REPLICA = 64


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
        rewards = Rewards(config) if config.objective.name == "grpo" else None
        held = (one.examples for one in loader.validation + loader.test)
        for source in (*(dataset.examples for dataset in loader.datasets), *held):
            if rewards and isinstance(source, Groups):
                rewards.check(source)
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

    def at(self, step: int) -> "Evaluator":
        """Return the evaluator for the sequence length of a step's stage."""
        other = copy(self)
        other.loader = self.loader.at(step)
        other.context = max(self.context, other.loader.length)
        return other

    def held_out(
        self, model: Decoder, objective: Objective, groups: ProcessGroups, rows: int, test: bool = False
    ) -> dict[str, Any]:
        """Compute the loss on the validation or the test set, in micro-batches of `rows` sequences."""

        def score(split: str, tokenizer: Tokenizer | None) -> dict[str, Any]:
            if self.config.objective.records:
                return validate_records(objective, self.loader, groups, split)
            return validate(
                model, objective, self.loader, tokenizer, rows, groups, split, self._byte_scales(split)
            )

        figures = score("test" if test else "val", self.tokenizer)
        if self.config.eval.train and not test and self.loader.trained_on:
            figures["train_loss"] = score("train", None)["train_loss"]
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
            with naming_key("sample.prompts"):
                if chat:
                    ids = chat.prompt_ids([{"role": "user", "content": prompt}])
                else:
                    ids = prompt_ids(self.tokenizer, prompt)
            self._prompts[self.tokenizer.decode(ids) if chat else prompt] = ids
        self._stops = self.tokenizer.stop_ids if chat else []

    def __bool__(self) -> bool:
        return bool(self._prompts)

    def __call__(self, model: Decoder, step: int, is_whole: bool) -> list[Line]:
        """Generate a step's samples. `is_whole` says that this rank holds the whole model."""
        settings, tokenizer = self.config.sample, self.tokenizer
        assert tokenizer
        seed = derive_seed(settings.seed, "sample", step)
        sampling = Sampling(
            settings.tokens, settings.temperature, settings.top_k, settings.top_p, seed, stop=settings.stop
        )
        prompts = [prompt for prompt in self._prompts for _ in range(settings.count)]
        samples = [Completion(prompt, index) for index, prompt in enumerate(prompts)]
        with evaluating(model), packed_if_possible(model, is_whole):
            list(generate_texts(model, tokenizer, samples, sampling, self.length, self._stops, self._prompts))
        return [("sample", {"prompt": sample.prompt, "text": sample.text}) for sample in samples]


@dataclass
class _Sums:
    nats: float = 0.0
    tokens: int = 0
    bytes: float = 0
    others: Counter[str] = field(default_factory=Counter)
    """These are the sums of the objective's own metrics."""

    def add(self, other: "_Sums") -> None:
        self.nats += other.nats
        self.tokens += other.tokens
        self.bytes += other.bytes
        self.others.update(other.others)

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
            **{f"{prefix}_{name}": total / max(1, self.tokens) for name, total in self.others.items()},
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
    replicas, counts = groups.layout.dp, np.zeros(loader.length)
    by_position = torch.zeros(loader.length, device=device) if loader.config.eval.by_position else None
    with evaluating(model):
        for held in _split(loader, prefix):
            sums, losses, before = _Sums(), [], np.empty(0, np.int64)
            for batch in loader.held_out_batches(held, micro_batch_size * replicas):
                groups.pulse()
                ours = batch.part(groups.place.dp_rank, replicas, groups.layout.rows(len(batch.ids)))
                rows = DeviceBatch.pinned(ours, device).on(device)
                losses.append(objective.validation_loss(model, rows, by_position))
                if by_position is not None:
                    places = np.indices(batch.ids.shape)[1] if batch.positions is None else batch.positions
                    counts += np.bincount(places[batch.targets != IGNORED], minlength=loader.length)
                targets = batch.targets[batch.targets != IGNORED]
                sums.tokens += len(targets)
                if tokenizer:  # A space may be spelled by three byte tokens, which a batch may cut.
                    count, targets = tokenizer.spelling.byte_count, np.concatenate([before, targets])
                    sums.bytes += count(targets) - count(before)
                    before = targets[-2:]
            sums.bytes *= (byte_scales or {}).get(held.name, 1)
            by_batch = groups.all_reduce(torch.stack(losses)).view(len(losses), -1).tolist()
            sums.nats, *others = map(math.fsum, zip(*by_batch, strict=True))
            sums.others.update(dict(zip(objective.validation_metrics, others, strict=True)))
            by_source[held.name] = sums.figures(prefix)
            total.add(sums)
    figures = total.figures(prefix)
    if by_position is not None:
        figures[f"{prefix}_loss_by_position"] = _in_ranges(groups.all_reduce(by_position).tolist(), counts)
    return figures | {"sources": by_source}


def _in_ranges(sums: list[float], counts: NDArray[Any]) -> dict[str, float]:
    """Return the mean loss in ranges of positions that double, by names such as 64-127."""
    edges = [0, *(2**power for power in range(4, (len(sums) - 1).bit_length())), len(sums)]
    return {
        f"{low}-{high - 1}": math.fsum(sums[low:high]) / float(count)
        for low, high in pairwise(edges)
        if (count := counts[low:high].sum())
    }


def validate_records(
    objective: Objective, loader: Loader, groups: ProcessGroups, prefix: str
) -> dict[str, Any]:
    """Compute the objective's own metrics on a split of pairs or prompts, in total and for each source."""

    def figures(parts: list[Means], count: int) -> dict[str, Any]:
        means = {
            name: (math.fsum(p[name][0] for p in parts), sum(p[name][1] for p in parts)) for name in parts[0]
        }
        unit = "pairs" if loader.config.objective.records == "pairs" else "prompts"
        own = objective.held_out_figures(divided(means)) | {unit: count}
        return {f"{prefix}_{name}": value for name, value in own.items()}

    every, total, by_source = list[Means](), 0, {}
    for held in _split(loader, prefix):
        parts = []
        for batch in loader.held_out_batches(held, _RECORDS_A_REPLICA * groups.layout.dp):
            groups.pulse()
            parts.append(objective.held_out(batch.groups))
        by_source[held.name] = figures(parts, count := len(loader.starts(held)))
        every, total = every + parts, total + count
    return figures(every, total) | {"sources": by_source}


def _split(loader: Loader, prefix: str) -> list[HeldOut]:
    return {"val": loader.validation, "test": loader.test, "train": loader.trained_on}[prefix]
