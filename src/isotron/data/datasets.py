"""Splits an open source into training, validation and test data."""

from dataclasses import dataclass

from isotron.config import SizedConfig, either
from isotron.data.chat.packing import Numbers, Packed, permutation
from isotron.data.chunks import Chunks
from isotron.data.corpus import OpenSource
from isotron.data.groups import Groups
from isotron.data.stream import Stream
from isotron.data.tokens import Tokens
from isotron.data.windows import (
    AUTO_MOST_TOKENS,
    AUTO_SHARE,
    Epochs,
    HeldOut,
    Spliced,
    held_out,
    window_count,
)
from isotron.errors import InputError, notice
from isotron.seeds import derive_seed

_RANDOM_HELD_OUT = 8
_USES = {"data.val": "validation", "data.test": "test"}


@dataclass(frozen=True)
class Dataset:
    """One source's training sequences, with its validation and test splits."""

    name: str
    key: str
    """This is the key of the dataset's read position in `Cursor.sources`."""
    sequences: Epochs | Stream
    size: int | None
    """This is the number of sequences in an epoch, or None if that is unknown."""
    validation: HeldOut | None = None
    test: HeldOut | None = None

    @property
    def examples(self) -> Packed | Groups | None:
        if isinstance(self.sequences, Epochs) and isinstance(self.sequences.tokens, Packed | Groups):
            return self.sequences.tokens
        return None


def training_dataset(opened: OpenSource, key: str, config: SizedConfig) -> Dataset:
    """Build a training source's dataset, and hold out the splits that the config asks for.

    The splits are those of the run's first sequence length, so no later stage trains on held-out tokens.
    """
    data = config.data
    name = opened.listed.name
    seed = derive_seed(config.data.seed, "data", key)
    holds_out = data.val is None and not opened.validation
    length = data.sequence_length
    own = whole_held_out(opened.validation, config, name) if opened.validation else None
    if own and (data.val_fraction != "auto" or data.val_from != "spread"):
        notice(f"data.val_fraction and data.val_from have no effect on {name}, which has a validation split.")
    if isinstance(opened.content, Chunks):
        stream = Stream(
            name, opened.content, length, seed, data if holds_out else None, _first_length(config)
        )
        return _streamed(stream, key, config, own)
    divide = _split_examples if opened.listed.kind == "examples" else _split_text
    epochs, validation, test = divide(opened, opened.content, config, holds_out, seed)
    if length != _first_length(config):  # Each sequence length has a read position of its own.
        key += f"@{length}"
    return Dataset(name, key, epochs, opened.count and epochs.size, validation or own, test)


def _first_length(config: SizedConfig) -> int:
    return either(config.written.data.sequence_length, config.data.sequence_length)


def whole_held_out(opened: OpenSource, config: SizedConfig, name: str | None = None) -> HeldOut:
    """Return all of a validation or test source for evaluation. Its last sequence is padded."""
    tokens = opened.content
    # A split that came with the source is padded however short it is, since the user did not choose it.
    fewest = 2 if name else _first_length(config) + 1
    name = name or opened.listed.name
    length = config.data.sequence_length
    assert isinstance(tokens, Tokens)
    if opened.listed.kind == "examples":
        order = permutation(opened.examples, 0)
        return _held(name, _packed(opened, tokens, order, config, _USES[opened.listed.key]))
    _check_held(opened.listed.key, name, tokens.count, fewest, length)
    if opened.count is None:
        return HeldOut(name, tokens, [range(_RANDOM_HELD_OUT)])
    return HeldOut.whole(name, tokens, length)


def _check_held(key: str, name: str, count: int, fewest: int, length: int) -> None:
    if count < fewest:
        raise InputError(
            f"{key}: {name} holds {count:,} tokens for {'a test' if key == 'data.test' else 'validation'}, "
            f"but one sequence needs {length + 1:,}. Add text or lower data.sequence_length."
        )


def _streamed(stream: Stream, key: str, config: SizedConfig, own: HeldOut | None) -> Dataset:
    data, name, held = config.data, stream.name, stream.held_out
    if data.test_size:
        notice(f"data.test_size has no effect on {name}, which is a stream.")
    if not held:
        return Dataset(name, key, stream, None, own)
    if data.val_fraction != "auto" or data.val_from != "spread":
        notice(
            f"{name} is a stream, which can hold out only the starts of a few parts, "
            f"whatever data.val_fraction and data.val_from ask: {held.count:,} tokens."
        )
    _check_held("data.val", name, held.count, 2, stream.length)
    return Dataset(name, key, stream, None, HeldOut.whole(name, held, stream.length))


def _test_count(opened: OpenSource, config: SizedConfig, available: int, needed: int, unit: str) -> int:
    size = config.data.test_size
    if isinstance(size, int):
        count = size
    else:
        count = max(1, round(size * available)) if opened.count else _RANDOM_HELD_OUT
    if count and available - count < needed:
        raise InputError(
            f"data.test_size: {opened.listed.name} has {available:,} {unit}, "
            f"so a test of {count:,} leaves too few to train on."
        )
    return count


_Splits = tuple[Epochs, HeldOut | None, HeldOut | None]
"""These are the training, validation and test splits."""


def _split_text(
    opened: OpenSource, tokens: Tokens, config: SizedConfig, holds_out: bool, seed: int
) -> _Splits:
    listed, length = opened.listed, _first_length(config)
    windows = window_count(tokens.count, length)
    fewest = 2 if holds_out else 1
    if windows < fewest:
        needs = "one sequence for training and one for validation need" if holds_out else "one sequence needs"
        raise InputError(
            f"{listed.key}: {listed.source.path} holds {tokens.count:,} tokens, "
            f"but {needs} {fewest * length + 1:,}. Add text or lower data.sequence_length."
        )
    rest = windows - _test_count(opened, config, windows, fewest, "sequences")
    test = [range(rest, windows)] if rest < windows else []
    held = []
    if holds_out:
        held = held_out(rest, length, config.data) if opened.count else [range(rest - _RANDOM_HELD_OUT, rest)]
    validation, tested = (HeldOut(listed.name, tokens, part) if part else None for part in (held, test))
    epochs = Epochs(tokens, length, held + test, seed)
    if (now := config.data.sequence_length) == length:
        return epochs, validation, tested

    def at_new_length(part: list[range]) -> HeldOut | None:
        return HeldOut.whole(listed.name, Spliced(tokens, part, length), now) if part else None

    return (
        Epochs(Spliced(tokens, epochs.windows, length), now, [], seed),
        at_new_length(held),
        at_new_length(test),
    )


def _split_examples(
    opened: OpenSource, tokens: Tokens, config: SizedConfig, holds_out: bool, seed: int
) -> _Splits:
    """Split examples by the seed and their count alone, so that all models and templates share a split."""
    listed = opened.listed
    count = opened.examples
    fewest = 2 if holds_out else 1
    if count < fewest:
        raise InputError(
            f"{listed.key}: {listed.name} has {count} "
            f"{listed.source.records or 'examples with an answer'}, so there is nothing to "
            + ("learn." if not count else "validate on. Add more, or set data.val=false.")
        )
    if holds_out and config.data.val_from == "end":
        notice(
            f"data.val_from has no effect on {listed.name}, whose held-out examples are drawn by the seed."
        )
    order = permutation(count, derive_seed(config.data.seed, "split"))
    tested = _test_count(opened, config, count, fewest, "examples")
    share = either(config.data.val_fraction, min(AUTO_SHARE, AUTO_MOST_TOKENS / tokens.count))
    validated = min(max(1, round(share * count)), count - tested - 1) if holds_out else 0
    held = tested + validated
    training = _packed(opened, tokens, order[held:], config, "training")
    validation, test = (
        _held(listed.name, _packed(opened, tokens, part, config, use)) if len(part) else None
        for part, use in ((order[tested:held], "validation"), (order[:tested], "test"))
    )
    return Epochs(training, config.data.sequence_length, [], seed), validation, test


def _held(name: str, packed: Packed | Groups) -> HeldOut:
    return HeldOut(name, packed, [range(packed.rows)])


def _packed(
    opened: OpenSource, tokens: Tokens, chosen: Numbers, config: SizedConfig, use: str
) -> Packed | Groups:
    listed = opened.listed
    data = config.data
    length = config.data.sequence_length
    if not len(chosen):
        raise InputError(f"{listed.key}: {listed.name} has no example with an answer.")
    if listed.source.records:
        return _groups(opened, tokens, chosen, config, use)
    packed = Packed(tokens, chosen, length, data)
    why = "are dropped" if data.long_examples == "drop" else "are dropped, since no answer starts within that"
    if not packed.rows:
        raise InputError(
            f"{listed.key}: all {len(chosen):,} {use} examples of {listed.name} are longer than {length:,} "
            f"tokens and {why}, so nothing is left to {'learn' if use == 'training' else 'score'}. "
            "Raise data.sequence_length."
        )
    counts = {"lose their end": packed.cut, why: packed.dropped}
    if fates := [f"{count:,} {fate}" for fate, count in counts.items() if count]:
        notice(
            f"{listed.name}: {packed.cut + packed.dropped:,} of {len(chosen):,} {use} "
            f"examples are longer than {length:,} tokens. Of them, {' and '.join(fates)}."
        )
    return packed


def _groups(opened: OpenSource, tokens: Tokens, chosen: Numbers, config: SizedConfig, use: str) -> Groups:
    listed, length = opened.listed, config.data.sequence_length
    groups = Groups(listed, tokens, opened.summary.fingerprint, chosen, config)
    if groups.labelled and config.objective.loss != "apo_zero":
        raise InputError(
            f"objective.loss: {config.objective.loss} compares two answers, and {listed.name} also has "
            f"{groups.labelled:,} single ones with a label. Those need objective.loss=apo_zero."
        )
    is_dropping = config.data.long_examples == "drop"
    too_long = f"{'more than' if is_dropping else 'no answer within'} {length:,} tokens"
    if groups.unit == "prompts":
        too_long = f"no room for {config.objective.max_new_tokens:,} new tokens in {length:,}"
    counts = {
        f"dropped for {too_long}": groups.too_long.sum(),
        f"dropped for equal answers within {length:,} tokens": groups.equal.sum(),
        f"cut to {length:,} tokens": groups.cut,
    }
    fates = "; ".join(f"{count:,} {fate}" for fate, count in counts.items() if count)
    sentence = f"{listed.name}: of {len(chosen):,} {use} {groups.unit}, {fates}."
    if not groups.kept:
        advice = " Raise data.sequence_length." * bool(groups.too_long.any())
        raise InputError(f"{listed.key}: {sentence} None is left.{advice}")
    if fates:
        notice(sentence)
    return groups
