"""Translates nanotron's `lighteval` section: the tasks that isotron has too, and the generation settings."""

from pathlib import Path
from typing import Any

from isotron.charsets import decode
from isotron.config.compat.reader import Keys
from isotron.config.fields import Count, NonNegative, Share, Text, Whole
from isotron.errors import notice, some

# This maps lighteval's task names to lm-evaluation-harness's.
_TASKS = {
    **{name: name for name in ("hellaswag", "winogrande", "piqa", "openbookqa", "commonsense_qa", "boolq")},
    **{name: name for name in ("sciq", "mmlu", "gsm8k", "triviaqa", "wikitext", "logiqa", "race", "drop")},
    "arc:easy": "arc_easy",
    "arc:challenge": "arc_challenge",
    "siqa": "social_iqa",
    "commonsenseqa": "commonsense_qa",
    "lambada:openai": "lambada_openai",
    "lambada:standard": "lambada_standard",
    "truthfulqa:mc": "truthfulqa_mc2",
}
_OF_ITS_JOB = (
    *("slurm_script_dir", "slurm_template", "slurm", "parallelism", "batch_size", "logging", "wandb"),
    *("checkpoints_path", "logs_path", "local_checkpoint_dir", "nanotron_path", "s3_save_path", "output_dir"),
    *("eval_config_override", "upload_to_wandb", "wandb_project", "wandb_entity", "eval_interval_file"),
)
_OF_ITS_LOADER = (
    *("custom_tasks", "num_fewshot_seeds", "dataset_loading_processes"),
    *("multichoice_continuations_start_space", "no_multichoice_continuations_start_space"),
)


def read_lighteval(lighteval: Keys, checkpoint_interval: int) -> dict[str, dict[str, Any]]:
    lighteval.ignore(*_OF_ITS_JOB)
    (tasks := lighteval.section("tasks")).ignore(*_OF_ITS_LOADER)
    every = lighteval("eval_interval", Count, checkpoint_interval)
    limit = tasks("max_samples", Count)
    shots = _tasks(tasks)
    keys = {
        "tasks": [f"{name}@{count}" for name, count in shots],
        "tasks_every": every,
        "task_items": limit,
    }
    if not shots:
        lighteval.ignore("eval_interval")
        tasks.ignore("max_samples")
    return {"eval": keys if shots else {}, "sample": _generation(lighteval, every)}


def _tasks(tasks: Keys) -> list[tuple[str, int]]:
    """Return tasks with few-shot counts, from a list or a file of `suite|task|few-shot|truncation`."""
    text, found, lost = tasks("tasks", Text, ""), [], []
    if text.endswith(".txt") and Path(text).is_file():
        text = decode(Path(text).read_bytes(), text)
    specs = (spec.strip() for line in text.splitlines() for spec in line.partition("#")[0].split(","))
    for spec in filter(None, specs):
        fields = spec.split("|")
        name, *numbers = fields[1:] if fields[1:] and not fields[1].isdecimal() else fields
        if ours := _our_name(name):
            found.append((ours, int(numbers[0]) if numbers and numbers[0].isdecimal() else 0))
        else:
            lost.append(spec)
    if lost:
        notice(
            f"lighteval.tasks.tasks: {some(lost, 12)} cannot be mapped to a task here, and will not run. "
            "eval.tasks names tasks."
        )
    return list(dict.fromkeys(found))


def _our_name(name: str) -> str | None:
    if name in _TASKS:
        return _TASKS[name]
    if name.startswith("mmlu:"):
        return name.replace(":", "_", 1)
    return name if name.endswith((".jsonl", ".json", ".yaml")) else None


def _generation(lighteval: Keys, every: int) -> dict[str, Any]:
    block = lighteval.section("generation")
    if not block.values:
        return {"every": 0}
    if all(isinstance(value, dict) for value in block.values.values()):
        first, *others = block.values
        block.ignore(*others)
        block = block.section(first)
    block.ignore("use_cache")
    sampler = block.choice("sampler", ("greedy", "top_k", "top_p", "basic"), "greedy")
    temperature = block("temperature", NonNegative, 1.0)
    top_k = block("top_k", Whole, 50)
    top_p = block("top_p", Share, 0.9)
    block.ignore(*({"top_k", "top_p"} - {sampler}))
    if sampler == "greedy":
        block.ignore("temperature")
    return {
        "every": every,
        "temperature": 0 if sampler == "greedy" else temperature,
        "top_k": top_k if sampler == "top_k" else 0,
        "top_p": top_p if sampler == "top_p" else 1,
        "count": block("n_samples", Count),
        "stop": block("eos", Text),
        "seed": block("seed", Whole, 42),
    }
