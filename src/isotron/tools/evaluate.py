"""Measures a stored model: on its run's held-out data, on other data and on tasks, and beside its base."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from isotron import atomic, hardware
from isotron.checkpoint.tensors import read_whole
from isotron.config import Config, SizedConfig, either
from isotron.config.derive import with_new_tokens
from isotron.config.layout import ParallelDims, choose_layout
from isotron.config.loading import apply_overrides, user_path, with_template_text
from isotron.config.objective import KEYS_OF, ObjectiveConfig
from isotron.config.resolved import System, sized, system_of
from isotron.config.schema import SystemConfig
from isotron.config.shape import check_shape
from isotron.config.stages import micro_batch_at, shape_starts, staged
from isotron.config.syntax import Overrides, as_arguments, parse_override
from isotron.config.validation import validate as validate_config
from isotron.data import Corpus, Loader, Tokenizer, cache, open_corpus
from isotron.data.fingerprints import changed_fingerprints, data_fingerprints
from isotron.data.general import general_text as built_in_text
from isotron.data.groups import Packing
from isotron.data.readers.record_columns import OtherDataError
from isotron.errors import InputError, IsotronError, collected_notices, notice
from isotron.eval.evaluator import Evaluator
from isotron.infer.loading import check_loops
from isotron.infer.policy import Policy
from isotron.interop.finding import find_model
from isotron.interop.reading import check_weights, load_weights, start_spare_rows
from isotron.interop.stored import StoredModel
from isotron.model import Decoder
from isotron.model.parameters import whole_shards
from isotron.objectives import Objective, objective_of
from isotron.objectives.distill import Distillation
from isotron.objectives.dpo import DPO
from isotron.parallel.groups import ProcessGroups
from isotron.training.prepare import REFERENCE
from isotron.training.reference import unscored
from isotron.training.state import SCORES
from isotron.training.system import choose_kernels, configured, machine
from isotron.training.teacher import check_teacher, load_teacher, with_teacher

_SYSTEM_KEYS = ("device", "precision", "kernels", "micro_batch_size", "threads")
_KEYS = (
    *(f"tokenizer.{key}" for key in ("name", "chat_template", "max_unknown")),
    "run.seed",
    *(f"system.{key}" for key in _SYSTEM_KEYS),
)
_ONLY_FOR_TRAINING = ("eval.every", "eval.at_start", "eval.only", "eval.tasks_every")
_FROM_THE_REFERENCE = re.compile("(val_|test_)(loss|reward_|sources)|sources")
_SPLIT_KEYS = {"data.sequence_length", "data.val_fraction", "data.val_from", "data.test_size", "run.seed"}
_USUAL_LENGTH = 1024
_GENERAL_LENGTH = 256


def evaluate(
    path: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    best: bool = False,
    loops: int | None = None,
    answers: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | bool = False,
    general_text: str | os.PathLike[str] | None = None,
    average: int = 1,
) -> dict[str, Any]:
    """Evaluate a stored model, and return `step` and the metrics. `answers` is a new file for its answers.

    Validation gives `val_loss`, `val_perplexity`, `val_bits_per_byte` and `val_tokens`, also for each of
    `sources`. A test gives these with `test_` in front. The others are `answers`, and `tasks` by name.

    `base` is a model to compare with, or True for the one that a run started from. Its metrics are under
    `base`, and `forgetting` is the rise in `general_loss` over the base, measured on `general_text`.
    `average=N` scores the mean of a run's last N checkpoints, whose steps are under `averaged`.
    """
    overrides = as_arguments(overrides)
    given = dict(map(parse_override, overrides))
    stored = find_model(path, best, average)
    check_loops(stored.arch, loops)
    config = _config(stored, overrides, given)
    answers_file = _answers_file(answers, config)
    tokenizer = stored.tokenizer(given.get("tokenizer.name"))
    check_weights(stored)
    try:
        corpus = open_corpus(config, tokenizer, resumed=bool(stored.checkpoint) and not overrides)
    except OtherDataError:  # A post-trained model can be scored on text and chats too.
        if any(key.startswith("objective.") for key in given):
            raise
        corpus = open_corpus(_as_next_token(config), tokenizer)
    if corpus.tokenizer and not tokenizer:
        raise InputError(
            f"{path} has no tokenizer. To score text, name the one that made its tokens with tokenizer.name."
        )
    if corpus.train and not _holds_out_as_the_run(stored, corpus, given):
        notice("The held-out part is not the run's, so the model may have been trained on it.")
    settings, system = sized(corpus.config), _system(corpus.config, stored)
    evaluator = Evaluator(settings, corpus, Loader(corpus, settings), stored.context)
    if stored.checkpoint and "data.sequence_length" not in given:
        evaluator = evaluator.at(step := stored.checkpoint.manifest.step)
        size = micro_batch_at(corpus.config, step, system.micro_batch_size)
        system = system.model_copy(update={"micro_batch_size": size})
    start = _base(stored, base, corpus)
    general = _on_general_text(stored, general_text, corpus, overrides) if start or general_text else None
    answers_file = answers_file or _free_file("answers")
    with configured(system):
        groups = ProcessGroups(ParallelDims(), hardware.pick_device(system.device))

        objective = _objective(settings, corpus, system.precision, groups, "objective.teacher" in given)
        packing = Packing.of(
            settings, groups.layout, system.micro_batch_size, hardware.backend(groups.device).is_host
        )

        @contextmanager
        def loaded(which: StoredModel) -> Iterator[Decoder]:
            rows = max(which.arch.vocab_size, settings.model.vocab_size)
            arch = settings.model if which is stored else replace(which.arch, vocab_size=rows)
            model = Decoder(arch, system.precision).to_empty(device=groups.device).train(False)
            _load(model, which, tokenizer if which is stored else _own_tokenizer(which), corpus.tokenizer)
            model.loops, size = loops or model.loops, 1 if packing.ragged_tokens else system.micro_batch_size
            shares = packing.shares_prompts and replace(settings, model=arch).shares_prompts
            objective.policy = Policy(
                model, groups, settings, corpus.tokenizer, replace(packing, shares_prompts=shares), size
            )
            yield model
            del objective.policy  # Only one model is in memory at a time.

        def measured(which: StoredModel, file: Path) -> dict[str, Any]:
            with loaded(which) as model:
                return _figures(model, objective, evaluator, general, groups, system.micro_batch_size, file)

        if isinstance(objective, DPO) and settings.objective.has_reference:
            named = None if isinstance(base, bool) else start
            if (
                not named
                and stored.checkpoint
                and stored.checkpoint.config.system.precision == system.precision
            ):
                objective.scores = read_whole(stored.checkpoint.folder / SCORES)
            if blocks := unscored(objective, evaluator.loader.held_out_records()):
                with loaded(named or _reference(stored, corpus)):
                    for source, numbers in blocks:
                        objective.reference_of(source)[numbers] = objective.scored(
                            list(map(source.group, numbers))
                        )
        figures: dict[str, Any] = {"step": stored.checkpoint and stored.checkpoint.manifest.step}
        if stored.averaged:
            figures["averaged"] = [one.checkpoint.manifest.step for one in stored.averaged if one.checkpoint]
        figures |= measured(stored, answers_file)
        if start:
            file = _free_file(f"{answers_file.with_suffix('')}-base")
            figures["base"] = {"name": start.name} | measured(start, file)
            if isinstance(objective, DPO) and settings.objective.has_reference:
                # These measure a change from the reference, so they say nothing of the base.
                kept = (key for key in figures["base"] if not _FROM_THE_REFERENCE.match(key))
                figures["base"] = {key: figures["base"][key] for key in kept}
            if general:
                figures["forgetting"] = figures["general_loss"] - figures["base"]["general_loss"]
    return figures


def _as_next_token(config: Config) -> Config:
    return config.model_copy(update={"objective": ObjectiveConfig()})


def _objective(
    config: SizedConfig, corpus: Corpus, precision: str, groups: ProcessGroups, needs_teacher: bool
) -> Objective:
    """Build the objective that scores held-out data. If a teacher is missing, it may be cross-entropy."""
    has_data = corpus.train or corpus.val or corpus.test
    if config.objective.name not in KEYS_OF or not has_data:
        return Objective(config.model)
    if isinstance(objective := objective_of(config), Distillation):
        try:
            _, teacher = with_teacher(config.written)
            assert teacher
            check_teacher(config, teacher, corpus)
            load_teacher(objective, teacher, corpus.tokenizer, precision, groups.device)
        except InputError as error:
            if needs_teacher or config.objective.records:
                raise
            notice(f"The divergence from the teacher is not measured. {error}")
            return Objective(config.model)
    return objective


def _reference(stored: StoredModel, corpus: Corpus) -> StoredModel:
    """Find the model that DPO compares with, which is the one that the stored model was tuned from."""
    run = stored.checkpoint.config if stored.checkpoint else None
    if run and run.lora.quantize and run.lora.init == "new":  # It is the run's quantised base.
        return replace(stored, is_continued=True, averaged=())
    advice = "DPO's metrics need the model that it was tuned from, which --base can name."
    try:
        start = find_model(run.model.init_from) if run and run.model.init_from else stored.base
    except InputError as error:
        raise InputError(f"{error} {advice}") from None
    if not start:
        raise InputError(f"{stored.name} names no reference. {advice}")
    return _comparable(_unchanged(start, stored), corpus)


def _unchanged(start: StoredModel, stored: StoredModel) -> StoredModel:
    known = stored.checkpoint.manifest.fingerprints.get(REFERENCE) if stored.checkpoint else None
    if known and known != start.fingerprint():
        raise InputError(f"The weights in {start.name} have changed since the run started from them.")
    return start


def _load(model: Decoder, stored: StoredModel, own: Tokenizer | None, tokenizer: Tokenizer | None) -> None:
    """Load the weights. Tokens that the stored model's `own` tokenizer lacks start as they would in a run."""
    load_weights(model, stored, stops=tokenizer.stop_ids if tokenizer else ())
    if own and tokenizer and tokenizer.size > own.size:
        start_spare_rows(stored, whole_shards(model), tokenizer, own.size)


def _figures(
    model: Decoder,
    objective: Objective,
    evaluator: Evaluator,
    general: Evaluator | None,
    groups: ProcessGroups,
    rows: int,
    answers: Path,
) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    if evaluator.loader.validation:
        figures |= evaluator.held_out(model, objective, groups, rows)
    if evaluator.loader.test:
        tested = evaluator.held_out(model, objective, groups, rows, test=True)
        figures |= {"test_sources": tested.pop("sources")} | tested
    if evaluator.has_tasks:
        for kind, line in evaluator.tasks(model, groups, answers):
            if kind == "task":
                figures.setdefault("tasks", {})[line.pop("name")] = line
            else:
                figures[kind] = line
    if general:
        scores = general.held_out(model, Objective(model.arch), groups, rows)
        figures |= {"general_loss": scores["val_loss"], "general_tokens": scores["val_tokens"]}
    return figures


def _base(stored: StoredModel, base: str | os.PathLike[str] | bool, corpus: Corpus) -> StoredModel | None:
    """Find the model to compare with. If a run's or an adapter's own base cannot be used, say so."""
    if not isinstance(base, bool):
        return _comparable(find_model(base), corpus)
    name = stored.checkpoint.config.model.init_from if stored.checkpoint else None
    try:
        start = base and (find_model(name) if name else stored.base)
        return _comparable(_unchanged(start, stored), corpus) if start else None
    except IsotronError as error:
        notice(f"The model is not compared with its base. {error} --base names a model to compare with.")
        return None


def _own_tokenizer(base: StoredModel) -> Tokenizer | None:
    with collected_notices():  # They would be about a tokenizer that no text is encoded with.
        return base.learned_tokenizer()


def _comparable(base: StoredModel, corpus: Corpus) -> StoredModel:
    theirs = _own_tokenizer(base)
    if theirs and corpus.tokenizer and not theirs.vocabulary.items() <= corpus.tokenizer.vocabulary.items():
        raise InputError(f"{base.name} has another tokenizer, so the losses would not be comparable.")
    length = sized(corpus.config).data.sequence_length
    if not base.arch.rotary and base.arch.max_position_embeddings < length:
        raise InputError(f"{base.name} has fewer positions than data.sequence_length, {length:,}.")
    check_weights(base)
    return base


def _on_general_text(
    stored: StoredModel, path: str | os.PathLike[str] | None, corpus: Corpus, overrides: list[str]
) -> Evaluator | None:
    """Return an evaluator whose validation data is the user's general text, or else the built-in one."""
    if not (tokenizer := corpus.tokenizer):
        if path:
            raise InputError(f"{stored.name} has no tokenizer, so it cannot read {path}.")
        notice(f"{stored.name} has no tokenizer, so forgetting is not measured.")
        return None
    length = min(sized(corpus.config).data.sequence_length, _GENERAL_LENGTH)
    source = os.fspath(path) if path else _built_in_file(tokenizer)
    arguments = [one for one in overrides if one.startswith(("tokenizer.", "eval.sequences"))]
    arguments += as_arguments({"data.val": [{"path": source}], "data.sequence_length": length})
    try:
        with nullcontext() if path else collected_notices():
            config = _config(stored, arguments, dict(map(parse_override, arguments)))
            config = _as_next_token(config).updated({"eval.tasks": (), "eval.train": False})
            text = open_corpus(config, tokenizer, resumed=not path)
            settings = sized(text.config)
            return Evaluator(settings, text, Loader(text, settings), stored.context)
    except InputError as error:
        reason = str(error).removeprefix("data.val: ")
        if path:
            raise InputError(f"--general-text: {reason}") from None
        notice(f"Forgetting is not measured: {reason} --general-text can name a text.")
        return None


def _built_in_file(tokenizer: Tokenizer) -> str:
    text = built_in_text(tokenizer)
    if not (path := cache.entry("general", text).with_suffix(".txt")).exists():
        atomic.write_text(path, text)
    return str(path)


def _answers_file(given: str | os.PathLike[str] | None, config: Config) -> Path | None:
    if not given:
        return None
    path = user_path(given)
    if not config.eval.answers:
        raise InputError(f"The file for answers, {path}, needs eval.answers=N.")
    if os.path.lexists(path):
        raise InputError(f"The file for answers, {path}, exists, and is not written over.")
    return path


def _free_file(stem: str) -> Path:
    names = (f"{stem}.jsonl" if number == 1 else f"{stem}-{number}.jsonl" for number in count(1))
    return Path(next(name for name in names if not os.path.lexists(name)))


def _config(stored: StoredModel, overrides: list[str], given: dict[str, Any]) -> Config:
    """Return the evaluation's config. Data or tasks in the overrides replace all of the run's data."""
    own: dict[str, Any] = _own_config(stored) | {"system": {}}
    before = own.get("objective", {}).get("name")
    implied = (
        "grpo" if "objective.rewards" in given else "distill" if "objective.teacher" in given else before
    )
    if given.get("objective.name", implied) != before:
        own["objective"] = {}
    config = with_template_text(validate_config(apply_overrides(own, overrides)))
    if missing := config.objective.missing():
        raise InputError(missing)
    config = with_new_tokens(config, either(config.data.sequence_length, _USUAL_LENGTH))
    for key in given:
        if key in _ONLY_FOR_TRAINING or (
            key not in _KEYS and not key.startswith(("data.", "eval.", "objective."))
        ):
            raise InputError(
                f"{key} has no effect on an evaluation. These do: data.*, eval.*, objective.*, "
                f"{', '.join(_KEYS)}."
            )
    length = either(config.data.sequence_length, 0)
    if (
        stored.arch.rotary
        and "data.sequence_length" in given
        and length > stored.arch.max_position_embeddings
    ):
        notice(
            f"{length:,} tokens are more than the model's context, {stored.arch.max_position_embeddings:,}."
        )
        config = config.updated({"model.max_position_embeddings": length})
    check_shape(config)
    data, values = config.data, dict[str, Any]()
    asks_more = any(key.startswith(("data.", "eval.answer", "eval.sequences", "eval.train")) for key in given)
    if given.get("data.train"):
        values = {"data.val": None, "data.test": None, "data.stages": ()}
    elif given.get("data.val") or given.get("data.test") or (given.get("eval.tasks") and not asks_more):
        values = {"data.val": (), "data.test": None, "data.train": None, "data.stages": (), "eval.answers": 0}
    elif data.val is not None and not data.test_size:
        values = {"data.train": None, "data.stages": ()}
    if stored.checkpoint and "data.stages" in values:  # The length stays that of the checkpoint's stage.
        values["data.sequence_length"] = staged(config, stored.checkpoint.manifest.step).data.sequence_length
    config = config.updated({key: value for key, value in values.items() if key not in given})
    data = config.data
    if not (data.timeline() or data.val or data.test or config.eval.tasks):
        raise InputError(
            f"{stored.name} has no validation data of its own. "
            "Name some text with data.val=PATH, or tasks with eval.tasks=NAME."
        )
    return config


def _own_config(stored: StoredModel) -> dict[str, Any]:
    if stored.checkpoint:
        own = stored.checkpoint.manifest.config
        has_stages = len(shape_starts(stored.checkpoint.config)) > 1
        return own | {"model": stored.model.model_dump(mode="json")} if has_stages else own
    return {
        "model": stored.model.model_dump(mode="json"),
        "data": {"val": False, "sequence_length": min(stored.context, _USUAL_LENGTH)},
        "train": {"steps": 1, "batch_size": 1},
    }


def _holds_out_as_the_run(stored: StoredModel, corpus: Corpus, given: dict[str, Any]) -> bool:
    if not stored.checkpoint or given.keys() & _SPLIT_KEYS:
        return False
    changed = changed_fingerprints(data_fingerprints(corpus), stored.checkpoint.manifest.fingerprints)
    return not changed.keys() & {"data.train", "data.stages"}


def _system(config: Config, stored: StoredModel) -> System:
    """Resolve the system settings. On the run's own hardware they are the run's, to reproduce its metrics.

    On a CPU, a model that is not an isotron checkpoint defaults to fp32.
    """
    device = hardware.pick_device(config.system.device)
    checkpoint = stored.checkpoint
    usual = SystemConfig(
        precision="auto" if checkpoint or not hardware.backend(device).is_host else "fp32",
        threads=hardware.default_threads(),
        micro_batch_size=1,
    )
    if checkpoint:
        theirs = checkpoint.config.system
        layout = choose_layout(theirs, None, hardware.device_count(device))
        if machine(device, layout) == checkpoint.manifest.hardware:
            # Of several processes, each had only a share of the threads.
            usual = theirs.model_copy(update={"threads": usual.threads} if layout.size > 1 else {})
    system = {
        f"system.{key}": either(getattr(config.system, key), getattr(usual, key)) for key in _SYSTEM_KEYS
    }
    config = config.updated(system | {"system.device": device.type, "system.compile": False, "system.dp": 1})
    return system_of(config.updated(choose_kernels(config.system, device).settings()).system)
