"""Finds the settings that the rest of a config leaves without effect."""

from isotron.config.families import family_named, unused_keys, with_defaults
from isotron.config.fields import either
from isotron.config.objective import KEYS_OF
from isotron.config.resolved import USUAL
from isotron.config.schema import Config

_EXAMPLE_KEYS = (
    *("tokenizer.chat_template", "tokenizer.add_tokens", "tokenizer.chat_date"),
    *("data.loss_on", "data.packing", "data.long_examples"),
)
_NOT_FOR_RECORDS = ["data.loss_on", "data.mask_documents", "data.mask_first_tokens"]


def unused_settings(config: Config, examples: bool | None = None, steps: int | None = None) -> list[str]:
    """Return a sentence for each setting that the rest of the config leaves without effect.

    `examples` is whether a source holds instructions or chats, and `steps` is the run's length.
    Each is None until it is known.
    """
    sentences = _unused_keys(config, examples)
    depth, counts = config.model.max_loop_iters, config.model.loop_counts
    if depth and counts and not min(counts) <= depth <= max(counts):
        sentences.append(
            f"Validation and generation use model.max_loop_iters, {depth}, a depth that "
            "model.loop_counts never trains."
        )
    optimizer = config.optimizer
    if optimizer.name == "muon" and not config.lora.is_on and optimizer.muon_lr == "auto" != optimizer.lr:
        sentences.append(
            "optimizer.lr is only AdamW's, for embeddings and norms. Muon trains the blocks' matrices at "
            "optimizer.muon_lr, which keeps its default. optimizer.lr_scale scales them all."
        )
    steps = steps or config.train.steps
    return sentences + (past_the_end(config, steps) if steps else [])


def _unused_keys(config: Config, examples: bool | None) -> list[str]:
    optimizer, data, schedule, system = config.optimizer.name, config.data, config.schedule, config.system
    muon_keys = [f"optimizer.{key}" for key, _ in config.optimizer if key.startswith("muon_")]
    sample_keys = [f"sample.{key}" for key, _ in config.sample if key != "every"]
    decay_keys = ["schedule.min_lr_ratio"] * (not schedule.cooldown_steps)
    decay_keys += ["schedule.plateau_steps", "schedule.decay_steps"]
    answer_keys = ["eval.answer_tokens", "eval.top_k", "eval.top_p"] + ["eval.temperature"] * (
        config.objective.name != "grpo"
    )
    upload_keys = [
        f"checkpoint.{key}" for key in ("upload_concurrency", "upload_retry_minutes", "remove_after_upload")
    ]
    has_tasks = config.eval.answers or config.eval.tasks
    trains_bpe = config.tokenizer.name in (
        "bpe",
        None if config.model.init_from or config.objective.teacher else "auto",
    )
    init_keys = ["model.init", "model.initializer_range", "model.init_output", "model.halting_bias"]
    shape_is_unset = config.model.init_from and not config.model.family
    unused = {} if shape_is_unset else unused_keys(config.model)
    family = family_named(config.model.family)
    has_shape = config.model.hidden_size or config.model.size or config.model.init_from or config.train.flops
    objective = config.objective
    own_keys = ("name", *KEYS_OF.get(objective.name, ()))
    rules = [
        (
            True,
            f"the objective is {objective.name}",
            [f"objective.{key}" for key, _ in objective if key not in own_keys],
        ),
        (
            objective.name == "dpo" and objective.loss != "simpo",
            "the loss is not simpo",
            ["objective.margin"],
        ),
        (
            objective.name == "distill" and not objective.on_policy,
            "objective.on_policy is 0",
            ["objective.max_new_tokens"],
        ),
        (
            objective.name == "distill" and objective.on_policy == 1 and objective.cross_entropy != 0,
            "no answer of the data's is trained on",
            ["objective.cross_entropy"],
        ),
        (bool(objective.records), f"the batch is made of {objective.records}", _NOT_FOR_RECORDS),
        (not config.model.size_to_derive, "the width and the depth are given", ["model.size"]),
        (
            bool(has_shape and config.train.has_length),
            "the shape and the length are given",
            ["train.minutes"],
        ),
        (optimizer != "muon", f"the optimizer is {optimizer}", muon_keys),
        (optimizer != "sgd", f"the optimizer is {optimizer}", ["optimizer.momentum"]),
        (
            optimizer not in ("muon", "adamw"),
            f"the optimizer is {optimizer}",
            ["optimizer.betas", "optimizer.eps"],
        ),
        (config.objective.name != "lm", f"the objective is {config.objective.name}", ["model.z_loss"]),
        (
            bool(config.model.family and with_defaults(config.model)["num_experts"])
            and not (config.model.mlp_only_layers or family.looped or family.experts_beside_mlp),
            "every layer has experts",
            ["model.mlp_type"],
        ),
        (not trains_bpe, "only bpe is trained to a size", ["tokenizer.vocab_size"]),
        (
            config.tokenizer.name in ("auto", "bpe", "bytes", "chars"),
            "the tokenizer is not the hub's",
            ["tokenizer.revision"],
        ),
        (not data.mask_documents, "data.mask_documents is off", ["data.mask_first_tokens"]),
        (schedule.decay == "constant", "the learning rate does not decay", decay_keys),
        (
            not schedule.cooldown_steps,
            "there is no cooldown",
            ["schedule.cooldown_after", "schedule.cooldown_start"],
        ),
        (schedule.warmup_steps == 0, "there is no warm-up", ["schedule.warmup_start"]),
        (data.val is not None, "data.val is set", ["data.val_fraction", "data.val_from"]),
        (data.val == (), "validation is off", ["eval.sequences", "eval.train", "checkpoint.keep_best"]),
        (bool(config.objective.records), "pairs and prompts are scored whole", ["eval.by_position"]),
        (data.val == () and config.eval.every != 0 and not has_tasks, "validation is off", ["eval.every"]),
        (not config.eval.answers, "eval.answers is 0", answer_keys),
        (not config.eval.tasks, "eval.tasks is empty", ["eval.task_items", "eval.fewshot"]),
        (not has_tasks, "there are no answers or tasks", ["eval.tasks_every"]),
        (
            not config.lora.is_on,
            "lora.rank is 0",
            ["lora.alpha", "lora.targets", "lora.tokens", "lora.dropout"],
        ),
        (config.lora.is_on, "AdamW trains the adapters", muon_keys * (optimizer == "muon")),
        (data.packing == "concatenate", "data.packing is concatenate", ["data.long_examples"]),
        (examples is False, "no source holds instructions or chats", list(_EXAMPLE_KEYS)),
        (config.sample.every == 0, "sample.every is 0", sample_keys),
        (
            bool(config.model.init_from and not config.model.hidden_size),
            "the weights come from model.init_from",
            init_keys,
        ),
        (
            {"num_experts_per_tok", "ponder_cost"} <= unused.keys(),
            "there is no router",
            ["optimizer.router_lr"],
        ),
        (not config.guard.skip_spikes, "guard.skip_spikes is off", ["guard.spike_sigmas"]),
        (not config.checkpoint.remote, "there is no checkpoint.remote", upload_keys),
        (
            not config.checkpoint.branch_from,
            "the run is not a branch",
            ["checkpoint.load_optimizer", "checkpoint.load_schedule"],
        ),
        (not config.log.wandb, "log.wandb names no project", ["log.wandb_entity", "log.wandb_name"]),
        (not config.log.benchmark_csv, "there is no log.benchmark_csv", ["log.benchmark_steps"]),
        (not config.profile.start, "profile.start is empty", [f"profile.{key}" for key, _ in config.profile]),
        (system.tp == 1, "system.tp is 1", ["system.sequence_parallel"]),
        (system.pp == 1, "system.pp is 1", ["system.pipeline_schedule", "system.pipeline_cuts"]),
        (system.zero == 0, "system.zero is 0", ["system.shard_size"]),
        *((True, reason, [f"model.{key}"]) for key, reason in unused.items()),
    ]
    values, defaults = config.flat(), Config().flat()
    return [
        f"{key} has no effect, since {reason}."
        for applies, reason, keys in rules
        for key in keys
        if applies and values[key] not in (defaults[key], USUAL.get(key, defaults[key]))
    ]


def past_the_end(config: Config, steps: int) -> list[str]:
    """Return a sentence for each schedule, profiler or stage setting that does not fit the run's length."""
    schedule, sentences = config.schedule, []
    warmup, plateau = schedule.warmup_steps, either(schedule.plateau_steps, 0)
    if (cooldown := schedule.cooldown_steps) and not config.ends_with_cooldown:
        if (after := either(schedule.cooldown_after, steps - cooldown)) >= steps:
            sentences.append(
                f"schedule.cooldown_after is not before the last step ({steps:,}), so there is none."
            )
        elif either(warmup, 0) > after:
            sentences.append(
                "The cooldown starts within schedule.warmup_steps, so the peak is never reached."
            )
    elif isinstance(warmup, int) and not cooldown:
        if warmup > steps:
            sentences.append(
                f"schedule.warmup_steps is past the last step ({steps:,}), so the peak is never reached."
            )
        elif plateau and warmup + plateau >= steps:
            sentences.append(
                f"schedule.plateau_steps lasts to the last step ({steps:,}), "
                "so the learning rate never decays."
            )
        elif (
            schedule.decay != "constant"
            and (end := warmup + plateau + either(schedule.decay_steps, steps)) < steps
        ):
            sentences.append(
                f"schedule.decay_steps ends at step {end:,}. The learning rate then stays at its floor."
            )
    sentences += [
        f"profile.start: step {step:,} has no effect, since the run ends at {steps:,}."
        for step in config.profile.start
        if step > steps
    ]
    return sentences + [
        f"The stage that starts at step {stage.start_step:,} has no effect, since the run ends at {steps:,}."
        for stage in config.data.stages
        if stage.start_step > steps
    ]
