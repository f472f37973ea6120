"""Finds the teacher of a distillation run, checks that it fits the student, and loads it."""

from dataclasses import replace
from typing import TYPE_CHECKING

from isotron.config import Architecture, Config, SizedConfig
from isotron.config.presets import ON_THE_HUB, PRESETS
from isotron.config.shape import whole_model
from isotron.data import Corpus, Tokenizer
from isotron.data.vocabulary import LEARNED
from isotron.errors import InputError, collected_notices, naming_key, notice, some
from isotron.interop.finding import canonical_name, find_model
from isotron.interop.stored import StoredModel
from isotron.training.init_from import pinned_name

if TYPE_CHECKING:
    import torch

    from isotron.objectives.distill import Distillation


def with_teacher(config: Config) -> tuple[Config, StoredModel | None]:
    """Find the teacher. The config then names a run's checkpoint, since the run may train on."""
    if config.objective.name != "distill" or not (given := config.objective.teacher):
        return config, None
    with naming_key("objective.teacher"):
        teacher = find_model(given)
    return config.updated({"objective.teacher": pinned_name(given, teacher)}), teacher


def teacher_shape(config: Config) -> Architecture | None:
    """Return the teacher's architecture, for planning. One that has a preset needs no network."""
    if config.objective.name == "distill" and (
        preset := ON_THE_HUB.get(canonical_name(config.objective.teacher or "."))
    ):
        return Architecture.of(whole_model(PRESETS[preset]))
    teacher = with_teacher(config)[1]
    return teacher.arch if teacher else None


def for_a_new_student(config: Config, teacher: StoredModel) -> tuple[Config, Tokenizer | None]:
    """Give a student from random weights the teacher's tokenizer, or else the size of its vocabulary."""
    if config.tokenizer.name != "auto":
        return config, None
    with naming_key("objective.teacher"):
        tokenizer = teacher.tokenizer(None, config.tokenizer.separator)
    size = config.model.vocab_size or (None if tokenizer else teacher.arch.vocab_size)
    return config.updated({"model.vocab_size": size}), tokenizer


def check_tokenizer(config: Config, teacher: StoredModel, ours: Tokenizer | None) -> None:
    """Refuse a student whose ids mean other tokens than the teacher's, which may have more added ones."""
    with collected_notices():
        theirs = teacher.learned_tokenizer()
    if theirs and not ours and config.tokenizer.name in LEARNED:
        raise InputError(
            f"tokenizer.name: a new {config.tokenizer.name} tokenizer would not match the ids "
            "of the teacher, "
            f"{teacher.name}. Leave the key out, and the student gets the teacher's."
        )
    if not (theirs and ours):
        return
    unknown = [token for token, _ in ours.vocabulary.items() - theirs.vocabulary.items()]
    if (
        unknown
        and set(unknown) <= ours.special_tokens
        and theirs.vocabulary.items() <= ours.vocabulary.items()
    ):
        raise InputError(
            f"objective.teacher: {teacher.name} lacks the student's tokens "
            f"{some(sorted(unknown))}. If the chat "
            "template has added them, tokenizer.chat_template=instruction needs none."
        )
    if unknown or theirs.vocabulary.keys() - ours.vocabulary.keys() - theirs.special_tokens:
        raise InputError(
            f"objective.teacher: {teacher.name} has another tokenizer than the student, with {theirs.size:,} "
            f"tokens against {ours.size:,}, and distillation compares them id by id. Choose "
            "models that share a "
            "tokenizer, or leave out model.init_from and tokenizer.name for a new student with the teacher's."
        )


def check_teacher(config: SizedConfig, teacher: StoredModel, corpus: Corpus) -> None:
    """Refuse a teacher that cannot read the run's tokens or sequences."""
    check_tokenizer(config.written, teacher, corpus.tokenizer)
    arch = teacher.arch
    length = max([config.data.sequence_length, *(one.sequence_length or 0 for one in config.data.stages)])
    if not corpus.tokenizer and config.model.vocab_size > arch.vocab_size:
        raise InputError(
            f"objective.teacher: {teacher.name} has {arch.vocab_size:,} ids, and the student has "
            f"{config.model.vocab_size:,}. Name the tokenizer that made the tokens, or lower "
            "model.vocab_size."
        )
    if corpus.tokenizer and corpus.tokenizer.size_without_added > arch.vocab_size:
        raise InputError(
            f"objective.teacher: {teacher.name} has fewer ids than the student's tokenizer has tokens."
        )
    if length > arch.max_position_embeddings and not arch.rotary:
        raise InputError(
            f"objective.teacher: {teacher.name} has {arch.max_position_embeddings:,} positions. "
            f"Lower data.sequence_length to that, from {length:,}."
        )
    if length > teacher.context and not corpus.resumed:
        notice(f"The teacher was trained on {teacher.context:,} tokens at a time, and gets {length:,}.")


def load_teacher(
    objective: "Distillation",
    teacher: StoredModel,
    tokenizer: Tokenizer | None,
    precision: str,
    device: "torch.device",
) -> None:
    from isotron.interop.reading import check_weights, load_weights
    from isotron.model.build import frozen_decoder

    rows = teacher.arch.vocab_size
    objective.shared_ids = min(rows, tokenizer.size if tokenizer else objective.arch.vocab_size)
    arch = replace(teacher.arch, vocab_size=max(rows, tokenizer.size if tokenizer else 0))
    with naming_key("objective.teacher"):
        check_weights(teacher)
        objective.teacher = frozen_decoder(arch, precision, device)
        load_weights(objective.teacher, teacher)
