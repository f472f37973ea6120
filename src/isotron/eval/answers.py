"""Generates a model's answers to held-out prompts, and scores their text and their tool calls."""

import re
from collections.abc import Callable
from functools import cache
from itertools import chain, islice, repeat, zip_longest
from types import SimpleNamespace
from typing import Any, NamedTuple

from isotron.config import SizedConfig
from isotron.data import Loader, Tokenizer
from isotron.data.chat.template import Chat
from isotron.errors import InputError, needing_extra
from isotron.eval.calls import CallReader, call_scores
from isotron.eval.likelihood import EvalModel
from isotron.eval.tasks import with_errors
from isotron.infer.generation import Sampling, evaluating
from isotron.infer.text import Completion, generate_texts
from isotron.model.build import packed_if_possible
from isotron.objectives.rewards import without_reasoning
from isotron.progress import progress
from isotron.seeds import derive_seed

_ROUGES = ("rouge1", "rouge2", "rougeL")
METRICS = (*_ROUGES, "tool_name", "tool_arguments")
_ANY_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


class HeldOutPrompt(NamedTuple):
    """A held-out example up to one of its answers, and that answer."""

    source: str
    ids: list[int]
    reference: list[int]
    is_last: bool
    """An answer before the example's last is asked for only because it calls a tool."""


def held_out_prompts(loader: Loader, config: SizedConfig, tokenizer: Tokenizer | None) -> list[HeldOutPrompt]:
    """Return the prompts of `eval.answers` examples, taking the sources in turn."""
    if not (count := config.eval.answers):
        return []
    _rouge()
    for group in (loader.test, loader.validation):
        if sources := [(held.name, held.examples.answers()) for held in group if held.examples]:
            assert tokenizer
            calls = CallReader(Chat.of(config, tokenizer))
            named = (zip(repeat(name), examples, strict=False) for name, examples in sources)
            every = filter(None, chain.from_iterable(zip_longest(*named)))
            return [
                HeldOutPrompt(name, ids, wanted, number == len(answers))
                for name, answers in islice(every, count if isinstance(count, int) else None)
                for number, (ids, wanted) in enumerate(answers, 1)
                if number == len(answers) or calls(without_reasoning(tokenizer.decode(wanted)))
            ]
    raise InputError("eval.answers: no instructions or chats are held out, so there is no prompt to answer.")


def answer(
    eval_model: EvalModel, prompts: list[HeldOutPrompt], config: SizedConfig
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Answer the prompts, and return the mean scores and a record of each. A <think> block is not scored."""
    settings, tokenizer, stops = config.eval, eval_model.tokenizer, eval_model.tokenizer.stop_ids
    seed = derive_seed(config.run.seed, "answers")
    sampling = Sampling(
        settings.answer_tokens, settings.temperature, settings.top_k, settings.top_p, seed, batch_size=16
    )
    completions = [Completion(tokenizer.decode(one.ids), index) for index, one in enumerate(prompts)]
    known = {one.prompt: prompt.ids for one, prompt in zip(completions, prompts, strict=True)}
    by_length = sorted(completions, key=lambda one: len(known[one.prompt]))
    pieces = generate_texts(
        eval_model.model, tokenizer, by_length, sampling, eval_model.context, stops, known
    )
    done = 0
    with (
        evaluating(eval_model.model),
        packed_if_possible(eval_model.model, eval_model.groups.alone),
        progress("Answering held-out prompts", len(prompts)) as report,
    ):
        for one, _ in pieces:
            eval_model.groups.pulse()
            if one.finish_reason:
                done += 1
            report(done)
    records: list[dict[str, Any]] = []
    calls = CallReader(Chat.of(config, tokenizer))
    for one, (source, _, wanted, is_last) in zip(completions, prompts, strict=True):
        reference = tokenizer.decode(wanted[:-1] if wanted[-1] in stops else wanted)
        texts = {"prompt": one.prompt, "reference": reference, "answer": one.text}
        expected, found = without_reasoning(reference), without_reasoning(one.text)
        scores = _rouge()(expected, found) if is_last else {}
        if called := calls(expected):
            scores |= call_scores(called, calls(found))
        records.append({"source": source, **texts, "finish_reason": one.finish_reason, **scores})
    values = {metric: [record[metric] for record in records if metric in record] for metric in METRICS}
    figures = with_errors({metric: each for metric, each in values.items() if each})
    if values["tool_name"]:
        figures["tool_items"] = len(values["tool_name"])
    stopped = sum(one.finish_reason == "stop" for one in completions) / len(completions)
    return {"items": len(values["rougeL"]), **figures, "stopped": stopped}, records


@cache
def _rouge() -> Callable[[str, str], dict[str, float]]:
    """Return a function that scores an answer against its reference.

    rouge_score keeps only a to z and digits, so text that is mostly in another script is split here.
    """
    with needing_extra("eval", "eval.answers: ROUGE"):
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenizers import DefaultTokenizer
    usual = RougeScorer(_ROUGES, tokenizer=DefaultTokenizer())  # The default sets up the root logger.
    general = RougeScorer(
        _ROUGES, tokenizer=SimpleNamespace(tokenize=lambda text: _ANY_WORD.findall(text.lower()))
    )

    def scores(reference: str, found: str) -> dict[str, float]:
        letters = [character.isascii() for character in reference if character.isalnum()]
        scorer = usual if 2 * sum(letters) >= len(letters) else general
        return {metric: float(score.fmeasure) for metric, score in scorer.score(reference, found).items()}

    return scores
