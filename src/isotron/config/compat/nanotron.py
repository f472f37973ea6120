"""Translates a nanotron config, of 2024 or 2025, into isotron's config values."""

import math
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from isotron.config.compat.lighteval import read_lighteval
from isotron.config.compat.nanotron_data import Data, check_tokenizers, read_stages
from isotron.config.compat.nanotron_model import Integer, decay_exclusions, model_keys
from isotron.config.compat.reader import REQUIRED, Keys
from isotron.config.fields import BelowOne, Count, NonNegative, Positive, Text, Whole
from isotron.config.learning_rates import MOST_ROUTER_LR
from isotron.errors import InputError, notice

Values = dict[str, dict[str, Any]]
_SECTIONS = (
    *("general", "parallelism", "model", "tokenizer", "checkpoints", "logging", "tokens", "optimizer"),
    *("data_stages", "profiler", "lighteval", "s3_upload", "metrics_logging"),
)
_OF_2025 = {
    *("metrics_logging", "context_parallel_size", "is_qwen2_config"),
    *("attention_bias", "_attn_implementation"),
    *("z_loss_enabled", "z_loss_coefficient", "scaling_method", "weight_decay_exclude_named_params"),
    *("dataset_read_path", "tokenizer_name", "token_size_in_bytes", "return_positions", "shuffle_files"),
    *("dataset_max_tokens", "skip_in_stream", "pad_samples_to_global_batch_size", "use_old_brrr_dataloader"),
    *("sft_dataloader", "skip_first", "eval_interval", "upload_to_wandb", "slurm"),
}
_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_LEVELS = ("debug", "info", "warning", "error", "critical", "passive")


def is_nanotron(values: dict[str, Any]) -> bool:
    model = values.get("model")
    marks = {"general", "parallelism", "data_stages"} & values.keys()
    return bool(marks) or (isinstance(model, dict) and "model_config" in model)


def from_nanotron(values: dict[str, Any], skip_unknown_sections: bool = False) -> Values:
    if "doremi" in values and not skip_unknown_sections:
        raise InputError("doremi: isotron does not have DoReMi, which learns a blend's weights as it trains.")
    root = Keys(values)
    root.ignore(*(key for key in values if skip_unknown_sections and key not in _SECTIONS))
    general, layout, model = (
        root.section(name, required=True) for name in ("general", "parallelism", "model")
    )
    tokens = root.section("tokens")
    config = model.section("model_config", required=True)
    shape, masks = model_keys(config)
    ours: Values = {"model": shape, "system": _layout(layout, shape)}
    data = read_stages(root, tokens("sequence_length", Count), bool(_OF_2025 & _all_keys(values)))
    parts = [
        {"data": data.keys | masks},
        _general(general),
        _model(model, shape, data, ours["system"]["tp"]),
        _tokenizer(root.section("tokenizer"), config, data),
        _tokens(tokens, shape, layout("dp", Count), data.sources),
        _optimizer(root.section("optimizer"), shape),
        _checkpoints(root.section("checkpoints"), root.section("s3_upload")),
        _logging(root.section("logging"), root.section("metrics_logging")),
        _profiler(root.section("profiler")),
    ]
    for part in parts:
        _merge(ours, part)
    _merge(ours, read_lighteval(root.section("lighteval"), ours["checkpoint"].get("every", 0)))
    root.check_unknown()
    if unused := list(dict.fromkeys(re.sub(r"\[\d+]", "[]", key) for key in root.unused)):
        notice(f"These keys of nanotron's have no effect here: {', '.join(unused)}.")
    return without_nulls(ours) | {"optimizer": ours["optimizer"]}  # A null `clip` turns clipping off.


def _merge(values: Values, more: Values) -> None:
    for name, section in more.items():
        values.setdefault(name, {}).update(section)


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _all_keys(value: Any) -> set[str]:
    if isinstance(value, dict):
        return set(value) | _all_keys(list(value.values()))
    return {key for item in value for key in _all_keys(item)} if isinstance(value, list) else set()


def _general(general: Keys) -> Values:
    general.ignore("step", "consumed_train_samples")
    project = general("project", Text, REQUIRED)
    name = general("run", Text, "%date_%jobid")
    log = {"benchmark_csv": general("benchmark_csv_path", Text)}
    if find_spec("wandb") and {"WANDB_API_KEY", "WANDB_MODE"} & os.environ.keys():
        log |= {"wandb": project, "wandb_name": None if "%" in name else name}
    else:
        general.ignore("project", "run")
    checks = {"sanity_checks": not general("ignore_sanity_checks", bool, True)}
    return {"run": {"seed": general("seed", Whole, 42)}, "log": log, "system": checks}


def _layout(layout: Keys, model: dict[str, Any]) -> dict[str, Any]:
    layout.ignore("tp_linear_async_communication", "tp_recompute_allgather")
    dp, pp, tp = (layout(key, Count, REQUIRED) for key in ("dp", "pp", "tp"))
    cp = layout("context_parallel_size", Count, 1)
    ep = layout("expert_parallel_size", Count, 1)
    engine = layout("pp_engine", Literal["afab", "1f1b"], "afab")
    sequence_parallel = layout.choice("tp_mode", ("ALL_REDUCE", "REDUCE_SCATTER")) == "REDUCE_SCATTER"
    has_experts = bool(model.get("num_experts"))
    recomputes = layout("recompute_layer", bool, False) | (
        layout("moe_layer_recompute", bool, False) and has_experts
    )
    if ep > 1 and not has_experts:
        layout.ignore("expert_parallel_size")
        ep = 1
    if pp == 1:
        layout.ignore("pp_engine")
    if tp == 1:
        layout.ignore("tp_mode")
    return {
        "dp": dp * (ep if dp * cp % ep else 1),
        "cp": cp,
        "tp": tp,
        "pp": pp,
        "ep": ep,
        "pipeline_schedule": engine if pp > 1 else None,
        "sequence_parallel": sequence_parallel and tp > 1,
        "recompute": "block" if recomputes else "none",
    }


def _model(model: Keys, shape: dict[str, Any], data: Data, tp: int) -> Values:
    model.ignore("ddp_bucket_cap_mb")
    size = data.vocab_size if shape["vocab_size"] == -1 else shape["vocab_size"]
    if size is not None and size < (data.vocab_size or 1):
        model.refuse("model_config.vocab_size", f"{size:,} is too few for the data's ids")
    multiple = model("make_vocab_size_divisible_by", Count, 1) * tp
    if size is None and multiple > 1:
        notice(
            "model.model_config.vocab_size is -1 and the data does not state it, "
            "so it is the tokenizer's, unpadded."
        )
    keys: dict[str, Any] = {"vocab_size": size and math.ceil(size / multiple) * multiple}
    start = model.section("init_method", required=True)
    if sum(key in start for key in ("std", "path", "use_mup")) != 1:
        model.refuse("init_method", "it needs exactly one of std, path and use_mup")
    scaling = start.choice("scaling_method", ("NUM_LAYERS", "NONE"), "NUM_LAYERS")
    if "std" in start:
        keys |= {
            "initializer_range": start("std", Positive),
            "init_output": "scaled" if scaling == "NUM_LAYERS" else "plain",
        }
    if start("use_mup", bool) is False:
        start.refuse("use_mup", "it must be true. For plain initialisation, give std")
    start.accept("std")
    keys |= {"mup": start("use_mup", bool), "init_from": start("path", Text)}
    precision = _PRECISIONS[model.choice("dtype", tuple(_PRECISIONS), "bfloat16")]
    return {"model": keys, "system": {"precision": precision}}


def _tokenizer(tokenizer: Keys, config: Keys, data: Data) -> Values:
    tokenizer.ignore("tokenizer_max_length")
    name = tokenizer("tokenizer_name_or_path", Text)
    ending = config("eos_token_id", Whole)
    check_tokenizers(name, data.tokenizer, "tokenizer.tokenizer_name_or_path")
    keys = {"name": name or data.tokenizer, "revision": tokenizer("tokenizer_revision", Text)}
    if not keys["name"] and data.only_tokens and ending is not None:
        keys["separator"] = str(ending)
    else:
        config.ignore("eos_token_id")
    return {"tokenizer": keys | ({"chat_template": "plain"} if data.has_examples else {})}


def _tokens(tokens: Keys, model: dict[str, Any], dp: int, sources: int) -> Values:
    if not tokens.values:
        return {}
    names = ("sequence_length", "train_steps", "micro_batch_size", "batch_accumulation_per_replica")
    length, steps, micro, passes = (tokens(name, Count, REQUIRED) for name in names)
    every = tokens("val_check_interval", Integer, -1)
    batch = micro * passes * dp
    # isotron counts validation and test sequences per source.
    validated, tested = (
        -(-batch * tokens(f"limit_{use}_batches", Whole, 0) // sources) for use in ("val", "test")
    )
    if length > (longest := model["max_position_embeddings"]):
        notice(
            "model.model_config.max_position_embeddings rises from "
            f"{longest:,} to tokens.sequence_length, {length:,}."
        )
    if every > 0 and not validated:
        tokens.ignore("val_check_interval")
    return {
        "model": {"max_position_embeddings": max(length, longest)},
        "data": {"sequence_length": length, "test_size": tested} | ({} if validated else {"val": False}),
        "train": {"steps": steps, "batch_size": batch},
        "system": {"micro_batch_size": micro},
        "eval": {"every": max(0, every), "sequences": validated} if validated else {},
    }


def _optimizer(optimizer: Keys, model: dict[str, Any]) -> Values:
    if not optimizer.values:
        notice("There is no optimizer section, so isotron's defaults apply.")
        return {"optimizer": {}}
    factory = optimizer.section("optimizer_factory") if "optimizer_factory" in optimizer else optimizer
    optimizer.accept("optimizer_factory")
    name = factory.choice("name", ("adamW", "sgd"), REQUIRED) if factory is not optimizer else "adamW"
    keys: dict[str, Any] = {"name": name.lower(), "clip": optimizer("clip_grad", NonNegative)}
    if name == "adamW":
        keys["betas"] = [factory("adam_beta1", BelowOne, 0.9), factory("adam_beta2", BelowOne, 0.95)]
        keys["eps"] = factory("adam_eps", Positive, 1e-8)
        factory.ignore("torch_adam_is_fused")
    if not optimizer("accumulate_grad_in_fp32", bool, REQUIRED):
        notice(
            "optimizer.accumulate_grad_in_fp32 is false, "
            "but isotron always keeps weights and gradient sums in fp32."
        )
    scheduler = optimizer.section("learning_rate_scheduler", required=True)
    keys["lr"] = lr = scheduler("learning_rate", NonNegative, REQUIRED)
    if model.get("num_experts") and lr > MOST_ROUTER_LR:
        keys["router_lr"] = lr
    keys["weight_decay"] = optimizer("weight_decay", NonNegative, REQUIRED)
    keys |= decay_exclusions(optimizer, model)
    sharded = optimizer("zero_stage", Annotated[Whole, Field(le=3)], REQUIRED) > 0
    return {
        "optimizer": keys,
        "schedule": _schedule(scheduler, lr),
        "system": {"zero": int(sharded)},
    }


def _schedule(scheduler: Keys, lr: float) -> dict[str, Any]:
    warmup = scheduler("lr_warmup_steps", Whole, 0)
    floor = scheduler("min_decay_lr", NonNegative, lr)
    start = scheduler("lr_decay_starting_step", Whole, warmup)
    length = scheduler("lr_decay_steps", Whole)
    rises = scheduler("lr_warmup_style", Literal["linear", "constant"], "linear") == "linear"
    style = scheduler("lr_decay_style", Literal["linear", "cosine", "1-sqrt"], "linear")
    if floor > lr:
        scheduler.refuse("min_decay_lr", f"{floor:g} is above learning_rate, {lr:g}")
    if start < warmup:
        scheduler.refuse("lr_decay_starting_step", f"{start:,} lies inside the warm-up of {warmup:,} steps")
    keys = {"warmup_steps": warmup, "warmup_start": float(not rises) if warmup else None}
    if "lr_decay_style" in scheduler and "min_decay_lr" not in scheduler:
        notice(f"{scheduler.path}lr_decay_style has no effect: without min_decay_lr, there is no decay.")
    if floor == lr or warmup == length == 0:
        return keys | {"decay": "constant"}
    plateau = start - warmup
    if plateau == length == 0:  # The warm-up must still end at the peak learning rate.
        plateau = 1
    return keys | {
        "decay": style,
        "plateau_steps": plateau,
        "decay_steps": length,
        "min_lr_ratio": floor / lr,
    }


def _checkpoints(checkpoints: Keys, upload: Keys) -> Values:
    keys: dict[str, Any] = {}
    if upload.values:
        upload.ignore("s5cmd_path", "s5cmd_numworkers")
        keys["remote"] = upload("upload_s3_path", Text, REQUIRED)
        keys["remove_after_upload"] = upload("remove_after_upload", bool, REQUIRED)
        keys["upload_concurrency"] = upload("s5cmd_concurrency", Count)
    if not checkpoints.values:
        return {"checkpoint": keys}
    checkpoints.ignore("checkpoints_path_is_shared_file_system")
    if not checkpoints("save_final_state", bool, True):
        notice("checkpoints.save_final_state is false, but isotron always saves the last step.")
    folder = checkpoints("checkpoints_path", Text, REQUIRED)
    origin = checkpoints("resume_checkpoint_path", Text, "")
    keys |= {"every": checkpoints("checkpoint_interval", Count, REQUIRED), "keep_last": "all"}
    keys["initial"] = checkpoints("save_initial_state", bool, False)
    loading = {
        "load_optimizer": checkpoints("load_optimizer", bool, True),
        "load_schedule": checkpoints("load_lr_scheduler", bool, True),
    }
    if origin and (parent := _parent(origin, folder, keys.get("remote", ""))):
        keys |= {"branch_from": parent, **loading}
    elif origin and not all(loading.values()) and _is_same(origin, folder):
        checkpoints.refuse(
            "resume_checkpoint_path",
            "a run that drops its optimizer or its schedule needs a checkpoints_path of its own",
        )
    return {"run": {"dir": folder}, "checkpoint": keys}


def _is_same(first: str, second: str) -> bool:
    if "://" in first:
        return first.rstrip("/") == second.rstrip("/")
    return os.path.realpath(first) == os.path.realpath(second)


def _parent(origin: str, folder: str, remote: str) -> str | None:
    """Return the `branch_from` for `resume_checkpoint_path`.

    It is None if the path holds no checkpoint, or names this run, which resumes anyway.
    """
    run, _, last = origin.rstrip("/").rpartition("/")
    run, step = (run or ".", f"/checkpoints/step_{int(last):09d}") if last.isdecimal() else (origin, "")
    if any(os.path.exists(Path(origin, name)) for name in ("latest.txt", "model_config.json")):  # noqa: PTH110
        return origin
    if _is_same(run, folder) or _is_same(run, remote or folder):
        if step:
            notice(
                "checkpoints.resume_checkpoint_path: a run resumes from its newest checkpoint. "
                f"To go back to {origin}, use another checkpoints_path."
            )
        return None
    if "://" in origin:
        return run + step
    for path in (origin, run + step):
        if any(os.path.exists(Path(path, name)) for name in ("manifest.json", "checkpoints")):  # noqa: PTH110
            return path
    if not os.path.isdir(Path(folder, "checkpoints")):  # noqa: PTH112
        notice(
            "checkpoints.resume_checkpoint_path: "
            f"{origin} holds no checkpoint, so the run starts from scratch."
        )
    return None


def _logging(logging: Keys, metrics: Keys) -> Values:
    first, others = (logging.choice(key, _LEVELS, "info") for key in ("log_level", "log_level_replica"))
    metrics.ignore("log_detail_interval")
    if detailed := metrics("log_level", Annotated[Whole, Field(le=1)], 0) == 1:
        notice(
            "metrics_logging.log_level: of the statistics for each tensor, "
            "isotron logs each layer's gradient norm."
        )
    keys = {
        "level": None if first == "passive" else first,
        "other_ranks": None if others == "passive" else others,
    }
    return {
        "log": keys | {"every": logging("iteration_step_info_interval", Count, 1), "grad_norms": detailed}
    }


def _profiler(profiler: Keys) -> Values:
    if not profiler.values:
        return {}
    profiler.ignore("export_chrome_trace")
    folder = profiler("profiler_export_path", Text)
    skipped = profiler("skip_first", Whole, 3)
    unused = profiler("wait", Whole, 1) + profiler("warmup", Whole, 1)
    active = profiler("active", Count, 1)
    starts = [
        skipped + unused + 1 + turn * (unused + active)
        for turn in range(profiler("repeat", Annotated[Count, Field(le=1000)], 1))
    ]
    options = {
        "shapes": ("record_shapes", False),
        "memory": ("profile_memory", False),
        "stack": ("with_stack", True),
    }
    keys = {ours: profiler(theirs, bool, default) for ours, (theirs, default) in options.items()}
    return {
        "profile": keys | {"start": starts, "steps": active, "dir": folder and str(Path(folder).absolute())}
    }
