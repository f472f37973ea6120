"""Prepares a run: opens its data, resolves its config, and finds its checkpoint if it resumes.

`init_from`, `branching` and `resuming` each supply one way to begin. Nothing here needs torch or
writes to the run folder.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from isotron.checkpoint import Checkpoint, Store
from isotron.checkpoint.manifest import count_rollbacks
from isotron.config import Architecture, Config, PortableConfig, either
from isotron.config.derive import is_timed, with_length, with_length_for_size, with_sizes
from isotron.config.learning_rates import with_tuning_optimizer
from isotron.config.loading import with_run_dir
from isotron.config.resolved import EVAL_EVERY, portable, sized
from isotron.config.resume import (
    ChangedRunError,
    refuse_changes,
    settings_hash,
)
from isotron.config.run_file import RUN_CONFIG, is_run_folder
from isotron.config.stages import flops_until, note_lost_stages, shape_starts
from isotron.config.unused import unused_settings
from isotron.data import Corpus, Cursor, Loader, open_corpus
from isotron.data.corpus import with_absolute_paths
from isotron.data.fingerprints import changed_fingerprints, data_fingerprints
from isotron.errors import InputError, collected_notices, naming_key, notice
from isotron.interop.finding import as_frozen_by, find_model
from isotron.interop.stored import StoredModel
from isotron.training.branching import branched, with_parent
from isotron.training.init_from import (
    check_lora,
    start_tokenizer,
    with_new_rows_tuned,
    with_rows_for,
    with_start,
)
from isotron.training.resuming import (
    changes_since,
    resumed_config,
    stored_tokenizer,
    with_earlier_timing,
    with_stored_model_names,
)
from isotron.training.teacher import (
    check_teacher,
    check_tokenizer,
    for_a_new_student,
    with_teacher,
)

ASSUMED_FLOPS = 5e10
"""Until `train.minutes` has timed some steps, the machine is assumed to reach a small laptop's FLOP/s."""
REFERENCE = "reference"
"""DPO and GRPO store the fingerprint of their reference, the starting weights, under this key."""
_VALIDATIONS_OF_A_SHORT_RUN = 4
# Which of the user's other keys have an effect depends on these.
_PARTS_KEYS = (
    "family",
    "attn_type",
    "num_experts",
    "num_shared_experts",
    "router_bias",
    "halting",
    "sliding_window",
)


@dataclass(frozen=True)
class PreparedRun:
    """A run's resolved config, its open data, and the checkpoint or model that it starts from."""

    config: PortableConfig
    corpus: Corpus
    loader: Loader
    checkpoint: Checkpoint | None
    fingerprints: dict[str, Any]
    start: StoredModel | None
    """This is the model that `model.init_from` names. A resumed run has it only for frozen weights."""
    parent: Checkpoint | None = None
    """This is the checkpoint that `checkpoint.branch_from` names, unless the run resumes."""
    has_new_losses: bool = False
    """This is true if the run continues with other data or another objective than it had."""
    teacher: StoredModel | None = None

    @property
    def teacher_arch(self) -> Architecture | None:
        return self.teacher.arch if self.teacher else None

    @property
    def awaits_timing(self) -> bool:
        """Return whether the model size or step count is still a guess, which `training.pacing` replaces."""
        return is_timed(self.corpus.config)

    def sized_for(self, flops: float, steps: int | None = None) -> "PreparedRun":
        """Return the run with its model, batch and step count sized for `flops`. `steps` sets that count."""
        config, loader = _resolved(self.corpus, flops, steps)
        return replace(self, config=config, loader=loader)

    @property
    def context(self) -> int:
        """Return the longest context, in tokens, that the model has been trained on."""
        return self.config.model.max_position_embeddings if self.config.init_from else self.loader.length

    @property
    def is_finished(self) -> bool:
        manifest = self.checkpoint and self.checkpoint.manifest
        if self.config.eval.only or self.config.log.benchmark_csv:
            return False
        return bool(manifest and manifest.assessed and manifest.step >= self.config.train.steps)

    @property
    def cursor(self) -> Cursor:
        source = self.checkpoint or (self.parent if self.config.checkpoint.load_schedule else None)
        return Cursor(**source.manifest.cursor) if source else self.first_cursor

    @cached_property
    def first_cursor(self) -> Cursor:
        return self.loader.seek(Cursor(), self.config.train.first_step - 1)

    @property
    def detours(self) -> list[dict[str, Any]]:
        """Return the data cursors at which the run has branched or rolled back, as a manifest lists them."""
        if self.checkpoint:
            return self.checkpoint.manifest.detours
        return [{"cursor": asdict(self.cursor)}] * bool(self.cursor.step)

    def cursor_before(self, step: int, rollback: int | None = None) -> Cursor:
        """Return the latest stored cursor before `step`, from which a stream has the least to read.

        With `rollback`, return one from before the rollback of that number.
        """
        made = count_rollbacks(self.detours)
        if rollback and rollback > made:
            raise InputError(f"--before-rollback: {self.config.run.dir} has had {made} rollbacks.")
        most = rollback - 1 if rollback else made
        stored = [found.manifest for found in Store(Path(self.config.run.dir)).whole() if self.checkpoint]
        cursors = [manifest.cursor for manifest in stored if manifest.rollbacks <= most]
        taken: list[dict[str, Any]] = []
        for detour in (detour for detour in self.detours if detour.get("number", 0) <= most):
            taken = [
                *(cursor for cursor in taken if cursor["step"] < detour["cursor"]["step"]),
                detour["cursor"],
            ]
        cursors += taken
        earlier = sorted(
            (cursor for cursor in cursors if cursor["step"] < step), key=lambda cursor: cursor["step"]
        )
        return Cursor(**earlier[-1]) if earlier else Cursor()


def preview_run(config: Config) -> PreparedRun:
    """Prepare a run for a read-only command. Where `train` would refuse to resume, prepare a new run."""
    config = with_run_dir(config)
    try:
        checkpoint = Store(Path(config.run.dir)).latest(verify=False)
        if not checkpoint and config.checkpoint.remove_after_upload and is_run_folder(Path(config.run.dir)):
            checkpoint = find_model(config.run.dir).checkpoint
        prepared = prepare_from(config, checkpoint)
    except ChangedRunError:
        notice(f"{config.run.dir} holds a run with other settings, so this is for a new run.")
        prepared = prepare_from(config, None)
    if prepared.awaits_timing:
        notice(
            "train.minutes: the run has not timed this machine yet, "
            "so its shape, batch and length are a guess."
        )
    return prepared


def prepare_run(
    config: Config,
    hardware: str | None = None,
    resume: bool = True,
    check_start: Callable[[StoredModel], None] | None = None,
) -> PreparedRun:
    """Prepare a run from the newest checkpoint in its folder, if there is one."""
    config = with_run_dir(config)
    return prepare_from(
        config, Store(Path(config.run.dir)).latest() if resume else None, hardware, check_start
    )


def prepare_from(
    config: Config,
    checkpoint: Checkpoint | None,
    hardware: str | None = None,
    check_start: Callable[[StoredModel], None] | None = None,
) -> PreparedRun:
    """Prepare a run from this checkpoint, or a new run, and tokenize the data that is not cached.

    It refuses to resume a run that was started with other settings. `check_start` gets the model that
    `init_from` names, before any data is read.
    """
    if not config.data.timeline():
        advice = f"To resume this run, give its config: {Path(config.run.dir, RUN_CONFIG)}"
        raise InputError(
            f"data.train is not set. {advice if checkpoint else 'Name some text, as in data.train=notes/'}"
        )
    given_hash, tokenizer, start = settings_hash(config), None, None
    given = config = with_tuning_optimizer(config)
    named = config.checkpoint.branch_from
    config, parent = with_parent(config, named) if named and not checkpoint else (config, None)
    given = given.updated({"optimizer.name": config.optimizer.name})
    if parent and config.train.minutes not in (None, parent.config.train.minutes):
        raise InputError(
            "train.minutes: a branch continues its parent's step count. Give its end as train.steps."
        )
    if source := checkpoint or parent:
        config = with_stored_model_names(config, source.config)
        config = branched(config, source) if parent else resumed_config(config, source, hardware)
        tokenizer = stored_tokenizer(with_absolute_paths(config), source)
        with naming_key("model.init_from"):
            base = config.model.init_from if config.lora.rank else None
            start = as_frozen_by(source, find_model(base)) if base else None
    else:
        config, start = with_start(config)
    if missing := config.objective.missing():
        raise InputError(missing)
    config, teacher = with_teacher(config)
    if teacher and not (start or source):
        config, tokenizer = for_a_new_student(config, teacher)
    if start and not source:
        tokenizer = start_tokenizer(config, start)
        config = with_rows_for(config, start, tokenizer)
        given = given.updated({f"model.{key}": getattr(config.model, key) for key in _PARTS_KEYS})
        if check_start:
            with naming_key("model.init_from"):
                check_start(start)
    if teacher:  # Before the data is tokenized.
        check_tokenizer(config, teacher, tokenizer)
    corpus = open_corpus(config, tokenizer, resumed=bool(checkpoint))
    if start and not source and config.lora.rank and config.lora.tokens == "auto":
        corpus = replace(corpus, config=with_new_rows_tuned(corpus.config, start, corpus.tokenizer))
    corpus = replace(corpus, config=with_earlier_timing(corpus.config, given_hash))
    return _prepared(given, corpus, checkpoint, parent, start, teacher)


def _prepared(
    given: Config,
    corpus: Corpus,
    checkpoint: Checkpoint | None,
    parent: Checkpoint | None,
    start: StoredModel | None,
    teacher: StoredModel | None,
) -> PreparedRun:
    """Resolve the config against its data, and check the result against the run that it continues."""
    source = checkpoint or parent
    with collected_notices() if is_timed(corpus.config) else nullcontext():
        config, loader = _resolved(corpus, 60 * (corpus.config.train.minutes or 0) * ASSUMED_FLOPS)
    fingerprints = data_fingerprints(corpus)
    if start and config.lora.rank:
        check_lora(config)
        if start.checkpoint and not source:
            notice(
                f"The adapters will need {start.folder}, which its run may delete if it trains on. "
                "An export is a base that stays."
            )
        fingerprints["model.init_from"] = start.fingerprint()
    if teacher:
        check_teacher(config, teacher, corpus)
        with naming_key("objective.teacher"):
            fingerprints["objective.teacher"] = teacher.fingerprint()
    if source and REFERENCE in source.manifest.fingerprints:
        fingerprints[REFERENCE] = source.manifest.fingerprints[REFERENCE]
    elif start and not source and config.objective.name in ("dpo", "grpo"):
        fingerprints[REFERENCE] = start.fingerprint()
    prepared = PreparedRun(config, corpus, loader, checkpoint, fingerprints, start, parent, teacher=teacher)
    if prepared.awaits_timing and len(shape_starts(given)) > 1:
        notice("train.minutes times the first stage's steps, and a later stage's may take longer.")
    if config.objective.records and (given.train.tokens or given.train.flops) and not checkpoint:
        key = "train.tokens" if given.train.tokens else "train.flops"
        notice(f"{key} counts each of the {config.objective.records} as data.sequence_length tokens.")
    if given.ends_with_cooldown and given.train.steps not in (None, config.train.steps):
        notice(f"The branch ends with its cooldown, at step {config.train.steps:,}, whatever length is set.")
    if given.ends_with_cooldown and parent and config.schedule.cooldown_start <= config.schedule.min_lr_ratio:
        notice("The learning rate is at its floor, so nothing decays. schedule.min_lr_ratio=0 lowers that.")
    flops = given.train.flops
    if flops and (used := flops_until(config.written, config.train.steps)) > 1.05 * flops:
        notice(
            f"train.flops: whole steps take {used:.3g} FLOPs, not {flops:.3g}. Smaller batches come nearer."
        )
    if config.objective.name in ("dpo", "grpo") and not (config.init_from or source):
        notice(f"model.init_from is not set, so {config.objective.name.upper()} starts from random weights.")
    if config.train.first_step > config.train.steps and not config.eval.only:
        raise InputError(
            f"train.steps: the run starts at step {config.train.first_step:,}, so it cannot end before that."
        )
    changes = _accepted_changes(prepared, source) if source else {}
    # A run's own config spells out every derived value, and its first start has given these notices.
    if not (checkpoint and given.schedule == checkpoint.config.schedule):
        inherited = unused_settings(parent.config, corpus.has_examples) if parent else []
        for sentence in unused_settings(
            given, corpus.has_examples, None if prepared.awaits_timing else config.train.steps
        ):
            if sentence not in inherited:
                notice(sentence)
    return replace(prepared, has_new_losses=any(key.startswith(("data.", "objective.")) for key in changes))


def _resolved(corpus: Corpus, flops: float, steps: int | None = None) -> tuple[PortableConfig, Loader]:
    """Derive the sizes and the run's length from the data. `flops` is the budget of `train.minutes`."""
    given = with_length_for_size(corpus.config, corpus.count)
    config = with_sizes(given, corpus.count, corpus.example_length, flops, corpus.records)
    loader = Loader(corpus, sized(config))
    if given.train.minutes and not given.train.has_length:
        steps = steps or max(1, (config.train.tokens or 0) // (loader.batch_size * loader.length))
        last = either(config.train.first_step, 1) - 1 + steps
        config = config.updated({"train.steps": last, "train.tokens": None})
    sequences = sum(dataset.size or 0 for dataset in loader.datasets)
    return portable(_with_validations(with_length(config, corpus.count, sequences), loader)), loader


def _with_validations(config: Config, loader: Loader) -> Config:
    """Validate a short tuning run several times, as far as that takes less time than its steps do."""
    steps, rows = config.train.steps or 0, sum(len(loader.starts(held)) for held in loader.validation)
    if config.eval.every != "auto" or not (config.model.init_from and rows and steps):
        return config
    # Training on a row costs as much as validating on three.
    times = min(_VALIDATIONS_OF_A_SHORT_RUN, 3 * steps * loader.batch_size // rows)
    every = min(EVAL_EVERY, -(-steps // max(1, times)))
    return config.updated(
        {"eval.every": every, "eval.tasks_every": either(config.eval.tasks_every, EVAL_EVERY)}
    )


def _accepted_changes(prepared: PreparedRun, source: Checkpoint) -> dict[str, str]:
    """Report and return what differs from the checkpoint, or refuse what may not change."""
    config, before, cursor = prepared.config, source.manifest.fingerprints, prepared.cursor
    differing = changed_fingerprints(prepared.fingerprints, before)
    changes = changes_since(config.written, source) | differing
    misfits = [key for key in differing if not key.startswith(("data.", "objective."))]
    misfits += ["model.vocab_size"] * ("model.vocab_size" in changes)
    if not prepared.parent:
        refuse_changes(config.written, changes)
    elif misfits:
        raise InputError(
            f"{misfits[0]}: a branch must keep its parent's. For new tokens, use model.init_from."
        )
    elif cursor.step >= config.train.steps and not config.eval.only:
        raise InputError(
            f"train.steps: the branch starts after step {cursor.step:,}, so it must end later than that. "
            "Or count from 0 again, with checkpoint.load_schedule=false."
        )
    note_lost_stages(config.written, cursor.step, source.config, source.manifest.step)
    for key, change in changes.items():
        if prepared.parent and key.startswith("schedule.cooldown_"):
            continue  # `summary.tell_learning_rate` reports the whole schedule.
        notice(f"{key} changes, {'in this branch' if prepared.parent else 'as allowed'}: {change}.")
    if cursor.step and changes.keys() & {"data.train", "data.stages"}:
        for dataset in prepared.loader.blend_at(cursor.step + 1).datasets:
            if dataset.key not in cursor.sources:
                notice(
                    f"{dataset.name} is new to the run, and starts from its beginning. "
                    "What it shares with the earlier data is seen again, and may now be held out."
                )
    return changes
