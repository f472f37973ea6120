"""Derives the unset settings that affect what is learned: model shape, batch size and run length.

It reads the config and the size of the data, never the hardware, so a config gives the same run everywhere.
Only `train.minutes` depends on the hardware, through one number: the FLOPs that fit into that time.
"""

import math
from functools import partial

from isotron.config import cost, size
from isotron.config.families import family_named
from isotron.config.fields import either
from isotron.config.learning_rates import is_muon_from_scratch, with_learning_rates, with_schedule
from isotron.config.objective import KEYS_OF
from isotron.config.resolved import schedule_of
from isotron.config.schema import LENGTH_KEYS, Config
from isotron.config.shape import with_shape
from isotron.config.stages import flops_until, steps_for
from isotron.errors import InputError

MOST_EPOCHS = 4
"""For up to this many epochs, repeated text is worth nearly as much as new text."""
_REPEAT_UP_TO_TOKENS = 8_000_000
_FEWEST_STEPS = 50
_FEWEST_STEPS_OF_A_RAISED_BATCH = 500
_LONGEST_FOR_EXAMPLES = 4096
_EPOCHS_OF_EXAMPLES = 2
_NEW_TOKENS = 256
_FEWEST_RECORDS, _MOST_RECORDS = 8, 128


def with_sizes(
    config: Config,
    corpus_tokens: int | None,
    example_length: int | None = None,
    flops: float | None = None,
    records: int | None = None,
) -> Config:
    """Resolve the model shape, sequence length, batch size and learning rates, as far as they are known.

    `example_length` is a length that few of the instructions or chats exceed, if the data has any.
    `flops` is the number of FLOPs that fit into `train.minutes`. `records` counts pairs or prompts.
    """
    config = _with_objective(config, records)
    model, budget = config.model, _token_budget(config, corpus_tokens)
    shaped = partial(_shaped, config, example_length)
    if (model.size_to_derive or config.train.flops) and not model.vocab_size:
        return config
    if model.size_to_derive:
        config = size.for_size(config, model.size_to_derive, shaped)
    elif model.hidden_size:
        config = size.for_width(model.hidden_size, shaped)
    elif config.train.flops:
        config = size.for_flops(config, shaped, config.train.flops, lambda option: None, fits_layout=False)
    elif config.train.minutes and flops:
        config = size.for_flops(config, shaped, flops, partial(_tokens_for, budget))
    elif budget and not config.train.minutes:
        config = size.for_tokens(budget, shaped)
    else:
        return config
    if flops and config.train.minutes and not config.train.has_length:
        budget = math.ceil(flops / cost.token_flops(config))
        config = config.updated({"train.tokens": budget})
    if config.train.flops:
        budget = math.ceil(config.train.flops / cost.token_flops(config))
    if budget is not None and not config.objective.records:
        config = config.updated({"train.batch_size": _batch(config, budget)})
    return with_learning_rates(config, _width_and_length(config)[0])


def _with_objective(config: Config, records: int | None) -> Config:
    """Resolve the objective's settings, and a batch of pairs or prompts, which grows with their number."""
    objective, given = config.objective, config.flat()
    values = {
        f"objective.{key}": value
        for key, value in objective.defaults().items()
        if key in KEYS_OF.get(objective.name, ())
    }
    if objective.name == "dpo" and records is None and objective.loss == "auto":
        return config  # The data says whether there are pairs.
    if objective.loss != "simpo":
        values.pop("objective.margin", None)
    if objective.records and records is not None:
        completions = objective.group_size if objective.name == "grpo" else 1
        usual = 1 << round(math.log2(math.sqrt(records / completions) / 2 + 1))
        values["train.batch_size"] = min(max(1, records), _MOST_RECORDS, max(_FEWEST_RECORDS, usual))
    return config.updated({key: either(given[key], value) for key, value in values.items()})


def _width_and_length(shaped: Config) -> tuple[int, int]:
    width, length = shaped.model.hidden_size, shaped.data.sequence_length
    assert width and length != "auto"
    return width, length


def _shaped(config: Config, example_length: int | None, width: int, layers: int) -> Config:
    """Fill in the model for this width and depth, and the sequence length that goes with it."""
    given, config = config.model, with_shape(config, width, layers)
    model = config.model
    usual = min(2048, max(128, 2 ** int(math.log2(model.hidden_size or width))))
    objective = config.objective
    if example_length and objective.samples:  # A prompt needs room for its completion.
        usual = 2 ** math.ceil(math.log2(example_length + either(objective.max_new_tokens, _NEW_TOKENS)))
    elif example_length:
        usual = min(_LONGEST_FOR_EXAMPLES, max(usual, 2 ** math.ceil(math.log2(example_length))))
    length = either(config.data.sequence_length, min(usual, model.max_position_embeddings or usual))
    if example_length or config.data.sequence_length != "auto":
        config = with_new_tokens(config, length)
    # RoPE's context grows with a stage, but learned positions must all be there from the start.
    later = () if family_named(model.family).rotary else (s.sequence_length or 0 for s in config.data.stages)
    longest, tied = either(model.max_position_embeddings, max([length, *later])), model.tie_word_embeddings
    if given.hidden_size is None and given.tie_word_embeddings is None and tied:
        tied = size.should_tie(config.model_copy(update={"model": given}))
    return config.updated(
        {
            "data.sequence_length": length,
            "model.max_position_embeddings": longest,
            "model.rope_scaling": model.rope_scaling and model.rope_scaling.extending(longest),
            "model.tie_word_embeddings": tied,
        }
    )


def with_new_tokens(config: Config, length: int) -> Config:
    """Resolve `objective.max_new_tokens` for this sequence length, if the objective samples."""
    if not config.objective.samples:
        return config
    if (new := either(config.objective.max_new_tokens, max(1, min(_NEW_TOKENS, length // 2)))) >= length:
        raise InputError(
            f"objective.max_new_tokens: {new:,} leave no room for a prompt in a sequence of {length:,} "
            "tokens. Lower it, or raise data.sequence_length if the model's context allows."
        )
    return config.updated({"objective.max_new_tokens": new})


def _tokens_for(budget: int | None, shaped: Config) -> int | None:
    """Return the number of tokens that a run with this shape trains on, if its length is given."""
    if budget and shaped.train.steps:
        return shaped.train.steps * _batch(shaped, budget) * _width_and_length(shaped)[1]
    return budget


def _batch(config: Config, budget: int) -> int:
    width, length = _width_and_length(config)
    usual = _step_tokens(config, width, budget) // length
    return either(config.train.batch_size, max(1, usual))


def _step_tokens(config: Config, width: int, budget: int) -> int:
    """Return the batch size in tokens. The best one grows about as the square root of the run's length."""
    tokens = 2048 * math.sqrt(budget / 2e6)
    if not is_muon_from_scratch(config):
        # Fine-tuning on few examples needs many small steps. With Muon, each step would cost too much.
        is_small = config.model.init_from and (config.lora.rank or config.optimizer.name != "muon")
        return 1 << round(math.log2(max(512 if is_small else 2048, tokens)))
    # Per weight, Muon's FLOPs grow with the width and the model's with the batch, so big batches hide Muon.
    hides_muon = 1 << round(math.log2(32 * width))
    while hides_muon and (config.train.steps or budget / hides_muon) < _FEWEST_STEPS_OF_A_RAISED_BATCH:
        hides_muon //= 2
    return max(1 << round(math.log2(max(1024, tokens))), hides_muon)


def with_length(config: Config, corpus_tokens: int | None, epoch_sequences: int | None) -> Config:
    """Convert the run's length into steps, and resolve the learning rate schedule."""
    train = config.train
    steps, batch, length = train.steps, train.batch_size, config.data.sequence_length
    if steps is None and batch != "auto" and length != "auto":
        if train.tokens:
            steps = steps_for(config, train.tokens)
        elif train.flops:
            steps = steps_for(config, train.flops, flops_until) if config.model.vocab_size else None
        elif epoch_sequences and corpus_tokens and (budget := _token_budget(config, corpus_tokens)):
            epochs = train.epochs or budget / corpus_tokens
            steps = steps_for(config, math.ceil(round(epochs * epoch_sequences / batch, 6) * batch * length))
            may_be_short = train.epochs or config.objective.records or _tunes_on_examples(config)
            steps = max(steps, 1 if may_be_short else _FEWEST_STEPS)
    if steps is None:
        return config
    lengths = dict.fromkeys(f"train.{key}" for key in LENGTH_KEYS) | {"train.steps": steps}
    config = with_schedule(config.updated(lengths), steps)
    awaits_parent = config.ends_with_cooldown and epoch_sequences is None
    return config if awaits_parent else _with_cooldown(config, steps)


def _with_cooldown(config: Config, steps: int) -> Config:
    """Place the cooldown at the run's end. A branch starts with it, and ends when it does."""
    if not (length := (schedule := config.schedule).cooldown_steps):
        return config
    if (after := either(schedule.cooldown_after, steps - length)) < 0:
        raise InputError(f"schedule.cooldown_steps: {length:,} steps do not fit into a run of {steps:,}.")
    without = schedule_of(schedule.model_copy(update={"cooldown_steps": None}))
    start = either(schedule.cooldown_start, without.lr_factor(after + 1))
    last = after + length if config.ends_with_cooldown else steps
    return config.updated(
        {"schedule.cooldown_after": after, "schedule.cooldown_start": start, "train.steps": last}
    )


def with_vocabulary(config: Config, tokenizer_size: int) -> Config:
    """Set `model.vocab_size` from the tokenizer, or check that the given one is large enough."""
    rows = either(config.model.vocab_size, tokenizer_size)
    if rows < tokenizer_size:
        raise InputError(
            f"model.vocab_size: {rows:,} is less than the tokenizer's {tokenizer_size:,} tokens. "
            "Raise it, or use a smaller tokenizer."
        )
    return config.updated({"model.vocab_size": rows})


def is_timed(config: Config) -> bool:
    """Return whether `train.minutes` still has to decide the model shape or the run's length."""
    has_shape = config.model.hidden_size or config.model.size or config.train.flops
    return bool(config.train.minutes) and not (has_shape and config.train.has_length)


def with_length_for_size(config: Config, corpus_tokens: int | None) -> Config:
    """Set `train.tokens` to what `model.size` needs, up to `MOST_EPOCHS` passes over the corpus.

    `corpus_tokens` is None for an endless corpus.
    """
    if not (parameters := config.model.size_to_derive) or config.train.has_length or config.train.minutes:
        return config
    most = MOST_EPOCHS * corpus_tokens if corpus_tokens else math.inf
    return config.updated({"train.tokens": min(size.TOKENS_PER_WEIGHT * parameters, most)})


def without_data(config: Config, flops: float | None = None) -> Config:
    """Derive everything that can be known before the data is read."""
    if config.tokenizer.name == "auto" and not (config.model.init_from or config.objective.teacher):
        config = config.updated({"tokenizer.name": "bpe"})
    return with_length(with_sizes(config, None, None, flops), None, None)


def _token_budget(config: Config, corpus_tokens: int | None) -> int | None:
    """Estimate how many tokens the run trains on, or return None if that depends on time or unread data."""
    train, length = config.train, config.data.sequence_length
    if train.tokens:
        return train.tokens
    if train.steps:
        if isinstance(train.batch_size, int):
            return train.steps * train.batch_size * either(length, 256)
        return train.steps * 2048 * max(1, train.steps // 1000)
    if corpus_tokens is None or train.flops or (train.minutes and not train.epochs):
        return None
    if train.epochs:
        return math.ceil(train.epochs * corpus_tokens)
    if config.objective.records:
        return corpus_tokens
    epochs = _EPOCHS_OF_EXAMPLES if _tunes_on_examples(config) else MOST_EPOCHS
    return max(corpus_tokens, min(epochs * corpus_tokens, _REPEAT_UP_TO_TOKENS))


def _tunes_on_examples(config: Config) -> bool:
    return bool(config.model.init_from) and config.data.has_examples
