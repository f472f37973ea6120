"""Checks on this machine that a config's layout, device and precision, and a kill, keep its run the same."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from isotron import atomic, hardware, plugins
from isotron.checkpoint import Store
from isotron.checkpoint.tensors import read_whole
from isotron.config import Config, PortableConfig, to_yaml
from isotron.config.cost import flops_per_token, matrix_parameters
from isotron.config.layout import ParallelDims, check_layout, stage_count
from isotron.config.loading import used_parts
from isotron.config.objective import Reward
from isotron.config.resolved import portable
from isotron.config.schema import CheckpointConfig, EvalConfig, LogConfig, ProfileConfig, SampleConfig
from isotron.config.sources import Stage
from isotron.config.stages import staged
from isotron.errors import InputError, IsotronError, log, notice, with_exit_code
from isotron.kernels import fp8, matmul
from isotron.parallel.world import find_world
from isotron.report.metrics import METRICS, read_lines
from isotron.training.prepare import prepare_run
from isotron.training.system import choose_kernels, device_and_layout
from isotron.training.trials import check_plugins

STEPS = 10
_KILL_AFTER = 3
_SMALL_FLOPS, _SMALL_WEIGHTS = 2e10, 2e7  # Up to these, a step and a model are not shrunk.
_ONE_PROCESS: dict[str, Any] = {"dp": 1, "tp": 1, "pp": 1, "ep": 1, "zero": 0, "sequence_parallel": False}
_ONE_PROCESS |= {"cp": 1, "recompute": "none", "compile": False}
# These are the relative errors allowed against an fp32 run: of each loss, and of the first gradient norm.
_LIMITS = {
    "fp32": (1e-3, 1e-3),
    "int16": (1e-2, 1e-2),
    "fp16": (1e-2, 1e-2),
    "bf16": (2e-2, 3e-2),
    "fp8": (5e-2, 0.1),
}
_BY_CHANCE = Reward(name="regex", pattern=r"^[^a-z]*[a-m]")
INT16_LIMITS = (1e-3, 1e-2)
"""In int16, a layout's loss and gradient norm may be this far from one process's, at any of the steps."""


@dataclass(frozen=True)
class Check:
    """One measured difference between two runs, and the most that it may be."""

    name: str
    found: float
    limit: float
    where: str = ""

    @property
    def holds(self) -> bool:
        return self.found <= self.limit


@dataclass(frozen=True)
class Verification:
    """The checks of one `verify` call, with the hardware and the precision that they ran on."""

    device: str
    hardware: str
    precision: str
    checks: list[Check]


def verify(config: Config, shrink: bool = True) -> Verification:
    """Compare short runs of a config with an fp32 run on one process, and with a killed and resumed run.

    It works in a temporary folder, and leaves `run.dir` alone.
    """
    if find_world():
        raise InputError("verify starts and kills its own processes, so run it without torchrun or srun.")
    device, layout = device_and_layout(config, None)
    precision = choose_kernels(config.system, device).precision
    config = config.updated({"system.device": device.type, "system.precision": precision})
    with tempfile.TemporaryDirectory(prefix="isotron-verify-") as name:
        folder = Path(name)
        own = _trial_config(config.updated({"run.dir": name}), layout, shrink, folder)
        # Only in fp32 is rounding small enough not to hide a bug in a layout.
        exact = own.updated({"system.precision": "fp32"})
        alone = exact.updated({f"system.{key}": value for key, value in _ONE_PROCESS.items()})
        if layout.size == 1 and own.objective.records and hardware.backend(device).is_host:
            notice("The layout is one process, so it is compared with two, which pack the records otherwise.")
            alone = alone.updated({"system.dp": 2})
        elif layout.size == 1:
            notice("The layout is one process, so it is compared with one that has another micro-batch.")
            other = own.train.batch_size if own.system.micro_batch_size == 1 else 1
            alone = alone.updated({"system.micro_batch_size": other})
        if own.system.compile == "auto" and precision != "fp8":
            notice("So short a run is not compiled. system.compile=true tries that too.")

        def trained(config: Config, name: str, how: str) -> Path:
            log.info("Training %d steps %s", STEPS, how)
            _train(config, folder / name)
            return folder / name

        where = "on one process" if alone.system.dp == 1 else "on two processes"
        reference = trained(alone, "one", f"in fp32 {where}")
        unbroken = trained(exact, "layout", f"in fp32 with {layout.overrides()}")
        checks = compare_runs(unbroken, reference)
        if not hardware.backend(device).is_host and not _is_large(portable(own)):
            on_cpu = trained(alone.updated({"system.device": "cpu"}), "cpu", "in fp32 on the CPU")
            checks += _compare_loosely(reference, on_cpu, "against the CPU", *_LIMITS["fp32"])
        if precision != "fp32":
            unbroken = trained(own, "own", f"in {precision}")
            if own.objective.samples:
                notice(f"Rounding changes what is sampled, so in {precision} only the resume is checked.")
            else:
                checks += _compare_loosely(unbroken, reference, f"in {precision}", *_LIMITS[precision])
        if precision == "int16" and not own.objective.samples:
            alone = alone.updated({"system.precision": precision})
            checks += _compare_in_int16(unbroken, trained(alone, "own-one", f"in int16 {where}"), reference)
        log.info("Training %d steps in %s again, with a kill and a resume", STEPS, precision)
        where = f"killed after the checkpoint of step {_train_with_a_kill(own, folder / 'killed')}"
        checks.append(_same_bits(folder / "killed", unbroken, where))
    return Verification(device.type, hardware.describe(device), precision, checks)


def _is_large(config: PortableConfig) -> bool:
    length = config.data.sequence_length
    step_flops = config.batch_size * length * flops_per_token(config.model, length)
    return step_flops > _SMALL_FLOPS or matrix_parameters(config.model) > _SMALL_WEIGHTS


def _trial_config(config: Config, layout: ParallelDims, shrink: bool, folder: Path) -> Config:
    prepared = prepare_run(config, resume=False)
    config = prepared.config.written
    check_layout(layout, config)
    check_plugins(prepared.config, hardware.pick_device(config.system.device), "fp32", layout)
    if shrink and _is_large(prepared.config):
        smaller = _smaller(prepared.config, layout)
        notice("Shrunk to " + " ".join(f"{key}={json.dumps(value)}" for key, value in smaller.items()))
        config = config.updated(smaller)
        if config.objective.name == "grpo":
            notice("The small model has random weights, so it also gets a reward that it meets by chance.")
            config = config.updated({"objective.rewards": (*config.objective.rewards, _BY_CHANCE)})
    config = _with_an_early_stage(config)
    if prepared.config.model.drops:
        notice("Each layout draws its own dropout, so the runs are tried without it.")
    if prepared.corpus.tokenizer:  # The runs must not train one each.
        prepared.corpus.tokenizer.save(folder / "tokenizer")
        config = config.updated({"tokenizer.name": str(folder / "tokenizer"), "tokenizer.vocab_size": "auto"})
    trial: dict[str, Any] = {"train.steps": STEPS, "model.dropout": 0.0}
    trial |= {"model.attention_dropout": None, "model.embedding_dropout": None, "train.first_step": 1}
    # A long warm-up would leave the weights where they began, and any layout would pass.
    trial |= {"schedule.warmup_steps": min(2, prepared.config.schedule.warmup_steps)}
    trial |= {"system.deterministic": True, "system.sanity_checks": True, "system.time_limit": None}
    sections = {
        "checkpoint": CheckpointConfig(every=1),
        "eval": EvalConfig(sequences=7),
        "sample": SampleConfig(every=0),
        "log": LogConfig(every=1),
        "profile": ProfileConfig(),
    }
    return config.updated(trial).model_copy(update=sections)


def _with_an_early_stage(config: Config) -> Config:
    """Merge the stages into one that starts just after the kill, with at most twice the first length."""
    if not (changes := [stage for stage in config.data.stages if stage.shape]):
        return config
    last = staged(config, changes[-1].start_step)
    length = min(int(last.data.sequence_length), 2 * int(config.data.sequence_length))
    merged = {key: value for stage in changes for key, value in stage.shape.items() if key != "batch_size"}
    stage = Stage.model_validate(merged | {"start_step": _KILL_AFTER + 1, "sequence_length": length})
    notice(f"The stages are tried as one, of {length:,} tokens from step {stage.start_step}.")
    return config.updated(
        {"data.stages": (*(one for one in config.data.stages if one.start_step == 1), stage)}
    )


def _smaller(config: PortableConfig, layout: ParallelDims) -> dict[str, Any]:
    """Return overrides that shrink the run. They keep its family, its kinds of layers and its layout."""
    model, tp, slices = config.written.model, layout.tp, layout.tp * layout.cp
    heads = config.model.num_attention_heads
    group = min(2, heads // (model.num_key_value_heads or heads))
    depth = max(2, stage_count(config.written.system, layout.pp), model.no_rope_layer_interval or 0)
    inner_sizes = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    latent_sizes = ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    # A matmul with a shorter side, on any rank, would not run in the precision that is to be checked.
    precision = config.written.system.precision
    side = {"fp8": fp8.SHORTEST_SIDE, "int16": matmul.SHORTEST_SIDE}.get(precision, 0)
    head = side if precision == "int16" else 16
    most = {
        "hidden_size": max(64, side),
        "num_attention_heads": tp * math.lcm(group, layout.cp),
        "num_key_value_heads": tp,
        "head_dim": head,
        **dict.fromkeys(inner_sizes, side * tp or 48 + tp),
        **dict.fromkeys(latent_sizes, head),
        "num_experts": 8 * layout.ep,
        "num_experts_per_tok": 4,
        "max_loop_iters": 3,
        "sliding_window": 16,
        "prelude_layers": depth // 2,
        "coda_layers": depth // 2,
        "num_hidden_layers": depth,
    }
    keys: dict[str, Any] = {
        key: min(getattr(model, key), limit) for key, limit in most.items() if getattr(model, key)
    }
    if config.model.looped:
        keys["num_hidden_layers"] = keys.get("prelude_layers", 0) + 1 + keys.get("coda_layers", 0)
        keys["loop_counts"] = tuple(
            min(count, 1 + index % 3) for index, count in enumerate(model.loop_counts or ())
        )
    for key in ("layers_without_rope", "full_attention_layers", "mlp_only_layers"):
        keys[key] = (0,) if getattr(model, key) else getattr(model, key)
    wanted = {f"model.{key}": value for key, value in keys.items()} | {
        "model.preset": None,
        "model.size": None,
        "model.init_from": None,
        "lora.rank": 0,
        "lora.init": "new",
        "lora.quantize": None,
        "data.sequence_length": min(config.data.sequence_length, -(-max(32, head) // slices) * slices),
        "train.batch_size": min(config.train.batch_size, layout.dp * max(4, layout.pp)),
        "system.micro_batch_size": 1 if layout.size > 1 else 2,
        "system.pipeline_cuts": "auto",
    }
    if config.objective.records:  # A shorter sequence would drop the pairs and prompts.
        del wanted["data.sequence_length"]
    if config.objective.samples:
        wanted["objective.max_new_tokens"] = min(config.objective.max_new_tokens, 8)
    before = config.written.flat()
    return {key: value for key, value in wanted.items() if value != before[key]}


def _train(config: Config, folder: Path, kill_after: int | None = None) -> bool:
    """Run `isotron train` in a subprocess, and return whether it was killed after saving `kill_after`."""
    path = folder.with_suffix(".yaml")
    atomic.write_text(path, to_yaml(config.updated({"run.dir": str(folder)})))
    command = [sys.executable, "-P", "-m", "isotron", "train", str(path), "log.level=error"]
    command += [f"--plugin={source}" for source in plugins.for_other_processes(used_parts(config))]
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, start_new_session=True)
        try:
            while process.poll() is None and not (kill_after and _last_saved(folder) >= kill_after):
                time.sleep(0.002 if kill_after else 0.1)
        finally:
            if killed := process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode and not killed:
            errors.seek(0)
            message = errors.read().decode(errors="replace").strip().removeprefix("error: ")
            raise with_exit_code(process.returncode, message)
    return killed


def _train_with_a_kill(config: Config, folder: Path) -> int:
    """Train, kill the run and resume it. Return the step that it resumed from."""
    killed = _train(config, folder, _KILL_AFTER)
    saved = _last_saved(folder)
    if not killed or saved == STEPS:
        raise IsotronError("The run ended before it could be killed, so its resume was not tried. Try again.")
    _train(config, folder)
    return saved


def _last_saved(folder: Path) -> int:
    return max((int(path.name.removeprefix("step_")) for path in Store(folder).folders()), default=0)


def compare_runs(found: Path, expected: Path) -> list[Check]:
    """Return checks of two runs' largest relative differences, over all steps and all weights."""
    pairs, checks = list(zip(_metrics(found), _metrics(expected), strict=True)), []
    for name, key, limit in (
        ("loss", "loss", 1e-4),
        ("gradient norm", "grad_norm", 1e-3),
        ("validation loss", "val_loss", 1e-4),
    ):
        if gaps := [
            (_metric_error(ours, theirs, key), ours["step"]) for ours, theirs in pairs if key in ours
        ]:
            checks.append(Check(name, max(gaps)[0], limit, f"at step {max(gaps)[1]}"))
    for key, what, differ in (
        ("expert_load", "its experts", lambda ours, theirs: ours != theirs),
        ("completion_length", "its successor", lambda ours, theirs: ours != theirs),
        ("loops_used", "when to halt", lambda ours, theirs: _relative_error(ours, theirs) > 1e-5),
    ):
        flips = (ours["step"] for ours, theirs in pairs if key in ours and differ(ours[key], theirs[key]))
        if step := next(flips, None):
            notice(
                f"In step {step}, a token first chose {what} differently. A near tie can do that, "
                "and the runs then drift apart without a fault. If a check fails, try another run.seed."
            )
    ours, theirs = (read_whole(Store(run).folders()[-1] / "model") for run in (found, expected))
    gap, name = max((_relative_error(ours[name], theirs[name]), name) for name in theirs)
    return [*checks, Check("weights", gap, 1e-3, f"in {name}")]


def _compare_in_int16(found: Path, alone: Path, in_fp32: Path) -> list[Check]:
    """Compare a layout with one process, both in int16, at every step. Each rank scales its own shard."""
    ours, theirs, exact = (
        [line for line in _metrics(run) if "grad_norm" in line] for run in (found, alone, in_fp32)
    )
    if all(theirs[0][key] == exact[0][key] for key in ("loss", "grad_norm")):
        notice(f"The model's matmuls each have a side below {matmul.SHORTEST_SIDE}, so they ran in fp32.")
    checks = []
    for name, key, limit in zip(("loss", "gradient norm"), ("loss", "grad_norm"), INT16_LIMITS, strict=True):
        gap, step = max(
            (_relative_error(a[key], b[key]), a["step"]) for a, b in zip(ours, theirs, strict=True)
        )
        checks.append(Check(f"{name} across layouts in int16", gap, limit, f"at step {step}"))
    return checks


def _compare_loosely(
    found: Path, expected: Path, label: str, loss_limit: float, norm_limit: float
) -> list[Check]:
    """Compare runs that round differently, and so drift apart: all losses, but only the first gradient norm.

    After a skipped step, which is usual at the start in fp16, their weights are expected to differ.
    """
    steps = ([line for line in _metrics(run) if line["kind"] == "train"] for run in (found, expected))
    pairs, gaps = list(zip(*steps, strict=True)), []
    for ours, theirs in pairs:
        gaps.append((_metric_error(ours, theirs, "loss"), ours["step"]))
        if ours["grad_norm"] is None:
            break
    checks = [Check(f"loss {label}", max(gaps)[0], loss_limit, f"at step {max(gaps)[1]}")]
    if (norm := pairs[0][0]["grad_norm"]) is not None or all(ours["grad_norm"] is None for ours, _ in pairs):
        checks.append(
            Check(
                f"gradient norm {label}",
                _relative_error(norm, pairs[0][1]["grad_norm"]),
                norm_limit,
                "at step 1",
            )
        )
    return checks


def _metrics(run: Path) -> list[dict[str, Any]]:
    return [line for line in read_lines(run / METRICS) if line["kind"] != "completion"]


def _metric_error(ours: dict[str, Any], theirs: dict[str, Any], key: str) -> float:
    """Return a metric's relative error. GRPO's loss is near 0, so its error is absolute."""
    if key == "loss" and "reward" in ours and None not in (ours[key], theirs[key]):
        return abs(ours[key] - theirs[key])
    return _relative_error(ours[key], theirs[key])


def _relative_error(found: Any, expected: Any) -> float:
    if found is None or expected is None:
        return math.inf
    found, expected = (torch.as_tensor(value, dtype=torch.float64) for value in (found, expected))
    return float(((found - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(math.inf))


def _same_bits(found: Path, expected: Path, where: str) -> Check:
    differing = 0
    for part in ("model", "optimizer"):
        ours, theirs = (read_whole(Store(run).folders()[-1] / part) for run in (found, expected))
        differing += sum(int((ours[name] != theirs[name]).sum()) for name in theirs)
    return Check("numbers changed by a kill", differing, 0, where)
