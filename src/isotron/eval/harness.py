"""Makes isotron's models a back end of lm-evaluation-harness, and runs the harness's tasks."""

import io
import logging
import os
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import numpy as np
from lm_eval import evaluator, utils
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager

from isotron.config.layout import ParallelDims
from isotron.config.loading import user_path
from isotron.data.chat.formats import Conversation
from isotron.data.chat.rendering import Renderer
from isotron.errors import InputError, collected_notices, notice, reason_of, some, suggestion
from isotron.eval.likelihood import EvalModel, Splitter, Task
from isotron.infer.generation import Sampling, evaluating
from isotron.infer.loading import load_model
from isotron.infer.text import Completion, generate_texts, prompt_ids
from isotron.model.build import packed_if_possible
from isotron.parallel.groups import ProcessGroups

_SEED = 1234  # This is the harness's default seed, so that it picks the same few-shot examples.
_USUAL_TOP_K = 50  # This is the default of transformers, which the harness generates with.
_GENERATION_KEYS = {
    "until",
    "max_gen_toks",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
}


class IsotronLM(LM):
    """An isotron model behind the `LM` interface of lm-evaluation-harness."""

    def __init__(self, eval_model: EvalModel) -> None:
        super().__init__()
        self.eval_model = eval_model

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "IsotronLM":
        """Load a model for `lm_eval.simple_evaluate`. The options are those of `isotron.load_model`."""
        loaded = load_model(path, **options)
        groups = ProcessGroups(ParallelDims(), loaded.decoder.device)
        return cls(EvalModel(loaded.decoder, loaded.own_tokenizer(), loaded.stored.context, groups))

    @property
    def tokenizer_name(self) -> str:
        return self.eval_model.tokenizer.fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.eval_model.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Render a chat. With no generation prompt, the last message is left for the model to continue."""
        tokenizer = self.eval_model.tokenizer
        last = chat_history[-1]["content"].strip()
        if not tokenizer.chat_template:
            raise InputError("apply_chat_template: the model has no chat template.")
        text = Renderer(tokenizer.chat_template, tokenizer.named_tokens)(
            Conversation(chat_history), add_generation_prompt
        )
        return text if add_generation_prompt else text[: text.rindex(last) + len(last)]

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return self.eval_model.likelihoods([self.eval_model.pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        tokenizer, owners, pairs = self.eval_model.tokenizer, [], []
        for index, request in enumerate(requests):
            ids = tokenizer.encode_prompt(request.args[0])
            first = prompt_ids(tokenizer, "")[-1]
            rolling = utils.get_rolling_token_windows(ids, first, self.eval_model.context, 1)
            windows = [utils.make_disjoint_window(window) for window in rolling]
            pairs += windows
            owners += [index] * len(windows)
        totals = [total for total, _ in self.eval_model.likelihoods(pairs)]
        return np.bincount(owners, totals, len(requests)).tolist()

    def generate_until(self, requests: list[Any]) -> list[str]:
        model, tokenizer, context = self.eval_model.model, self.eval_model.tokenizer, self.eval_model.context
        by_sampling = defaultdict(list)
        completions = [Completion(request.args[0], index) for index, request in enumerate(requests)]
        for completion, request in zip(completions, requests, strict=True):
            by_sampling[_sampling(request.args[1])].append(completion)
        options = (normalize_gen_kwargs(request.args[1]) for request in requests)
        keys = {key for one in options for key, value in one.items() if (key, value) != ("num_beams", 1)}
        if unused := sorted(keys - _GENERATION_KEYS):
            notice(f"generation_kwargs: {some(unused)} of a harness task has no effect in isotron.")
        for sampling, group in by_sampling.items():
            room = _room_for_prompts(sampling, context)
            prompts = {one.prompt: prompt_ids(tokenizer, one.prompt) for one in group}
            if cut := sum(len(ids) > room for ids in prompts.values()):
                notice(
                    f"{cut:,} prompts of a harness task lose their start, since {sampling.tokens:,} "
                    f"of the model's {context:,} tokens are kept for the answer."
                )
            prompts = {text: ids[-room:] for text, ids in prompts.items()}
            group.sort(key=lambda one: len(one.prompt))
            pieces = generate_texts(model, tokenizer, group, sampling, context, tokenizer.stop_ids, prompts)
            with evaluating(model), packed_if_possible(model, self.eval_model.groups.alone):
                for _ in pieces:
                    self.eval_model.groups.pulse()
            for one in group:  # The harness decodes an answer by itself, and without special tokens.
                text = tokenizer.decode([token for token in one.ids if token not in tokenizer.control_ids])
                one.text = postprocess_generated_text(text, list(sampling.stop), None).rstrip("\ufffd")
        return [completion.text for completion in completions]


def _sampling(given: dict[str, Any]) -> Sampling:
    options = normalize_gen_kwargs(given)
    return Sampling(
        tokens=options["max_gen_toks"],
        temperature=float(options.get("temperature", 1.0)) if options["do_sample"] else 0.0,
        top_k=given.get("top_k", _USUAL_TOP_K) or 0,
        top_p=given.get("top_p") or 1.0,
        repetition_penalty=given.get("repetition_penalty") or 1.0,
        seed=_SEED,
        stop=tuple(filter(None, options["until"])),
    )


def _room_for_prompts(sampling: Sampling, context: int) -> int:
    if sampling.tokens >= context:
        raise InputError(
            f"The task generates up to {sampling.tokens:,} tokens, and the model sees {context:,}, which "
            "leaves no room for a prompt. Set a lower max_gen_toks under generation_kwargs in its YAML file."
        )
    return context - sampling.tokens


def open_harness_tasks(names: list[str], limit: int | None, shots: int | None, split: Splitter) -> Task:
    """Load and check tasks of the harness, which downloads their data. Return a function that runs them."""
    files = {name: user_path(name) for name in names if name.endswith((".yaml", ".yml"))}
    if missing := [name for name, path in files.items() if not path.is_file()]:
        raise InputError(f"{missing[0]} does not exist.")
    with _quiet():
        folders = [path.parent for path in files.values() if "group" in path.read_text("utf-8", "replace")]
        manager = TaskManager(include_path=folders, include_defaults=len(files) < len(names) or bool(folders))
        if unknown := [name for name in names if name not in files and name not in manager.all_tasks]:
            hint = suggestion(unknown[0], manager.all_tasks)
            raise InputError(f"{unknown[0]} is neither a file nor a task of lm-evaluation-harness.{hint}")
        try:
            loaded = manager.load([str(files.get(name, name)) for name in names])
        except Exception as error:  # A task may fail in any way: in its YAML, its code or its download.
            reason = reason_of(error)
            raise InputError(f"lm-evaluation-harness cannot load {', '.join(names)} ({reason}).") from None
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            raise InputError(
                f"{name} runs what the model writes, or needs pictures, and isotron does neither."
            )
        own = task.get_config("num_fewshot")
        task.set_config(key="num_fewshot", value=(own or 0) if shots is None or own == 0 else shots)
        if shots and own == 0:
            notice(f"eval.fewshot: {name} is defined with no solved items, and gets none.")
        generation = task.get_config("generation_kwargs")
        if split.resumed and generation and _sampling(generation).tokens >= split.context:
            notice(
                f"eval.tasks: {name} generates at most {split.context // 2:,} tokens, half of the context."
            )
            task.set_config("generation_kwargs", generation | {"max_gen_toks": split.context // 2})
        _check_requests(name, task, limit, split)
    return partial(_scores, loaded, limit)


def _check_requests(name: str, task: Any, limit: int | None, split: Splitter) -> None:
    """Build a task's requests ahead of time, and refuse the task if they cannot be built or tokenized."""
    try:
        with _quiet():
            task.build_all_requests(limit=limit)
        for request in task.instances:
            if request.request_type == "loglikelihood":
                split(*request.args)
            else:
                split.prompt(request.args[0])
            if request.request_type == "generate_until":
                _room_for_prompts(_sampling(request.args[1]), split.context)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except Exception as error:  # A task's own code may fail in any way.
        reason = reason_of(error)
        raise InputError(f"lm-evaluation-harness cannot make the requests of {name} ({reason}).") from None


def _scores(loaded: Any, limit: int | None, eval_model: EvalModel) -> dict[str, dict[str, Any]]:
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(seed=_SEED)
    with _quiet():
        report = evaluator.evaluate(
            IsotronLM(eval_model), loaded, limit=limit, bootstrap_iters=1000, log_samples=False
        )
    return {name: _figures(results) for name, results in report["results"].items()}


def _figures(results: dict[str, Any]) -> dict[str, Any]:
    """Extract a task's scores. The harness names them `metric,filter`, and has text for a missing number."""
    figures = {}
    for key, value in results.items():
        if "," in key or key == "sample_len":
            name = key.removesuffix(",none").replace("sample_len", "items")
            figures[name] = value if isinstance(value, int | float) else None
    return figures


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the harness's output, and seed and then restore the global random generators that it uses."""
    logger = logging.getLogger("lm_eval")
    states = (random.getstate(), np.random.get_state())
    level = logger.level
    logger.setLevel(logging.ERROR)
    random.seed(0)
    np.random.seed(_SEED)
    try:
        with (
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            collected_notices(logging.WARNING) as notes,
        ):
            yield
    finally:
        logger.setLevel(level)
        random.setstate(states[0])
        np.random.set_state(states[1])
    for note in notes:
        notice(note)
