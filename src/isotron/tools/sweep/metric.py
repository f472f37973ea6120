"""Checks before any training that a sweep's runs can report the metric that is to rank them."""

from pathlib import Path

from isotron.config import Config
from isotron.config.loading import user_path
from isotron.config.validation import validate
from isotron.errors import InputError, suggestion
from isotron.eval import answers
from isotron.objectives import DPO
from isotron.report.history import read_sweep
from isotron.report.sweep_folder import SweepRecord

_OF_TOKENS = ("loss", "perplexity", "bits_per_byte")
_HELD_OUT = {
    "lm": _OF_TOKENS,
    "distill": (*_OF_TOKENS, "kl", "completion_length"),
    "dpo": (*DPO.metrics, "cross_entropy"),
    "grpo": ("loss", "reward", "completion_length", "truncated_share"),
}
"""Each built-in objective may report these on a held-out split, with the split's name in front."""


def check_metric(metric: str, record: SweepRecord, folder: Path) -> None:
    """Refuse a metric that no point of the sweep can report. One that only a run can tell is accepted."""
    known = set[str]()
    for config in (validate(point.given) for point in record.points):
        if _is_known_only_later(metric, config):
            return
        known.update(_possible_metrics(config))
        if metric in known:
            return
    known.update(key for run in read_sweep(folder) for key in run.final)  # A run may have been edited.
    if metric not in known:
        listed = ", ".join(sorted(name for name in known if not name.endswith("_stderr")))
        raise InputError(
            f"--metric: no point reports {metric}.{suggestion(metric, known)} These can rank them: {listed}."
        )


def _is_known_only_later(metric: str, config: Config) -> bool:
    """Say whether the metric may be a harness task's, a plugin's, or one that a stored run's config adds."""
    is_inherited = bool(config.checkpoint.branch_from or config.checkpoint.remote)
    if "/" in metric:
        return is_inherited or not all(map(_task_file, config.eval.tasks))
    split, _, name = metric.partition("_")
    is_built_in = any(name in names for names in _HELD_OUT.values())
    return split in ("val", "test", "train") and (
        config.objective.name not in _HELD_OUT or (is_inherited and is_built_in)
    )


def _possible_metrics(config: Config) -> list[str]:
    data = config.data
    splits = ["val"] * (data.val != ()) + ["test"] * bool(data.test or data.test_size)
    names = ["loss", *["train_loss"] * config.eval.train]
    names += [f"{split}_{name}" for split in splits for name in _HELD_OUT.get(config.objective.name, ())]
    scores = [f"answers/{name}" for name in (*answers.METRICS, "stopped") if config.eval.answers]
    paths = list(filter(None, map(_task_file, config.eval.tasks)))
    stems = [Path(path).name.partition(".")[0] for path in paths]
    for path, stem in zip(paths, stems, strict=True):
        scores += [f"{stem if stems.count(stem) == 1 else path}/{name}" for name in ("acc", "acc_norm")]
    return [*names, *scores, *(f"{score}_stderr" for score in scores)]


def _task_file(task: str) -> str | None:
    """Return the path of a multiple-choice file in `eval.tasks`, or None if it may be a harness task."""
    path, _, shots = task.rpartition("@")
    path = path if shots.isdecimal() else task
    return path if Path(path).suffix not in ("", ".yaml", ".yml") and user_path(path).is_file() else None
