"""Generates a model's answers to held-out prompts, and scores them against the references with ROUGE."""

import re
from collections.abc import Callable
from functools import cache
from itertools import chain, islice, repeat, zip_longest
from types import SimpleNamespace
from typing import Any

from isotron.config import SizedConfig
from isotron.data import Loader
from isotron.errors import InputError, needing_extra
from isotron.eval.likelihood import EvalModel, Pair
from isotron.eval.tasks import with_errors
from isotron.infer.generation import Sampling, evaluating
from isotron.infer.text import Completion, generate_texts
from isotron.progress import progress
from isotron.seeds import derive_seed

METRICS = ("rouge1", "rouge2", "rougeL")
_THOUGHT = re.compile(r"\A.*</think>", re.DOTALL)
_ANY_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


def held_out_prompts(loader: Loader, count: int | str) -> list[tuple[str, Pair]]:
    """Return (source name, (prompt ids, reference ids)) for held-out prompts, taking the sources in turn."""
    if not count:
        return []
    _rouge()
    for group in (loader.test, loader.validation):
        if sources := [(held.name, held.examples.last_turns()) for held in group if held.examples]:
            named = (zip(repeat(name), turns, strict=False) for name, turns in sources)
            every = filter(None, chain.from_iterable(zip_longest(*named)))
            return list(islice(every, count if isinstance(count, int) else None))
    raise InputError("eval.answers: no instructions or chats are held out, so there is no prompt to answer.")


def answer(
    eval_model: EvalModel, prompts: list[tuple[str, Pair]], config: SizedConfig
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Answer the prompts, and return the mean scores and a record of each. A <think> block is not scored."""
    settings, tokenizer, stops = config.eval, eval_model.tokenizer, eval_model.tokenizer.stop_ids
    seed = derive_seed(config.run.seed, "answers")
    sampling = Sampling(
        settings.answer_tokens, settings.temperature, settings.top_k, settings.top_p, seed, batch_size=16
    )
    completions = [Completion(tokenizer.decode(ids), index) for index, (_, (ids, _)) in enumerate(prompts)]
    known = {one.prompt: ids for one, (_, (ids, _)) in zip(completions, prompts, strict=True)}
    by_length = sorted(completions, key=lambda one: len(known[one.prompt]))
    pieces = generate_texts(
        eval_model.model, tokenizer, by_length, sampling, eval_model.context, stops, known
    )
    done = 0
    with evaluating(eval_model.model), progress("Answering held-out prompts", len(prompts)) as report:
        for one, _ in pieces:
            eval_model.groups.pulse()
            if one.finish_reason:
                done += 1
            report(done)
    records = []
    for one, (source, (_, wanted)) in zip(completions, prompts, strict=True):
        reference = tokenizer.decode(wanted[:-1] if wanted[-1] in stops else wanted)
        texts = {"prompt": one.prompt, "reference": reference, "answer": one.text}
        scores = _rouge()(_THOUGHT.sub("", reference), _THOUGHT.sub("", one.text))
        records.append({"source": source, **texts, "finish_reason": one.finish_reason, **scores})
    figures = with_errors({metric: [record[metric] for record in records] for metric in METRICS})
    stopped = sum(one.finish_reason == "stop" for one in completions) / len(completions)
    return {"items": len(records), **figures, "stopped": stopped}, records


@cache
def _rouge() -> Callable[[str, str], dict[str, float]]:
    """Return a function that scores an answer against its reference.

    rouge_score keeps only a to z and digits, so text that is mostly in another script is split here.
    """
    with needing_extra("eval", "eval.answers: ROUGE"):
        from rouge_score.rouge_scorer import RougeScorer
        from rouge_score.tokenizers import DefaultTokenizer
    usual = RougeScorer(METRICS, tokenizer=DefaultTokenizer())  # The default sets up the root logger.
    general = RougeScorer(
        METRICS, tokenizer=SimpleNamespace(tokenize=lambda text: _ANY_WORD.findall(text.lower()))
    )

    def scores(reference: str, found: str) -> dict[str, float]:
        letters = [character.isascii() for character in reference if character.isalnum()]
        scorer = usual if 2 * sum(letters) >= len(letters) else general
        return {metric: float(score.fmeasure) for metric, score in scorer.score(reference, found).items()}

    return scores
