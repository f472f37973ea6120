"""The stages that measure throughput, MFU and peak memory, and set them beside the targets."""

import json
import math
from dataclasses import asdict, dataclass

from benchmarks.gpu.measure import OUT_OF_MEMORY, REFUSED, Measurement
from benchmarks.gpu.stage import STAGE_SECONDS, Exit, Stage
from benchmarks.shapes import SHAPES

GPT2, QWEN3, EXPERTS = "gpu-gpt2-124m", "gpu-qwen3-0.6b", "gpu-experts"
GPT2_TOKENS_PER_SECOND = 468_000
"""This is llm.c's rate on one H100, with AdamW."""
QWEN3_MFU = 0.5
_KERNELS_IN_THE_REPORT, _KERNELS_IN_THE_RESULTS = 10, 40


@dataclass(frozen=True)
class Trainer:
    label: str
    arguments: tuple[str, ...]
    """The library, and then isotron's overrides or the peer's options."""
    seconds: float
    optional: bool = False
    """Whether the stage passes although this trainer runs out of time."""


MUON = Trainer("isotron, Muon (default)", ("isotron",), 170)
ADAMW = Trainer("isotron, AdamW", ("isotron", "optimizer.name=adamw"), 110)
FP8 = Trainer("isotron, Muon, fp8", ("isotron", "system.precision=fp8"), 170)
OPT_IN = Trainer(
    "isotron, Muon, CUDA graph and Hopper kernels",
    ("isotron", "system.cuda_graph=true", "system.kernels=true"),
    170,
)
# Compiled whole, transformers builds a dense attention mask, which rules flash attention out. Both are tried.
PEERS = (
    Trainer("transformers, blocks compiled", ("transformers", "autocast", "blocks"), 170),
    Trainer("transformers, compiled whole", ("transformers", "autocast", "compiled"), STAGE_SECONDS, True),
)
Results = dict[Trainer, Measurement]


def gpt2(stage: Stage) -> None:
    results = compare(stage, GPT2, MUON, ADAMW, *PEERS)
    for ours in (trainer for trainer in (MUON, ADAMW) if trainer in results):
        rate = results[ours].tokens_per_second
        target = f"{GPT2_TOKENS_PER_SECOND:,} tokens/s on an H100, {ours.label}"
        _say_target(stage, target, rate >= GPT2_TOKENS_PER_SECOND, f"{rate:,.0f}")
    say_lead(stage, results)


def qwen3(stage: Stage) -> None:
    results = compare(stage, QWEN3, MUON, ADAMW, *PEERS)
    if MUON in results and (found := mfu(results[MUON])):  # An unknown device has no peak rate, and no MFU.
        _say_target(
            stage, f"{QWEN3_MFU:.0%} MFU on an H100, {MUON.label}", found >= QWEN3_MFU, f"{found:.1%}"
        )
    say_lead(stage, results)


def fp8_and_experts(stage: Stage) -> None:
    compare(stage, EXPERTS, MUON)
    results = compare(stage, QWEN3, FP8, MUON)
    if len(results) == 2:
        ratio = results[FP8].tokens_per_second / results[MUON].tokens_per_second
        stage.say(f"- fp8 runs at {ratio:.2f} times the default's rate. Both MFUs are of the bf16 peak.")


def opt_in(stage: Stage) -> None:
    for shape in (QWEN3, GPT2):
        compare(stage, shape, OPT_IN)


def compare(stage: Stage, shape: str, *trainers: Trainer) -> Results:
    """Measure each trainer with the device to itself, and report the profiles and then the table."""
    results = {trainer: found for trainer in trainers if (found := _measure(stage, shape, trainer))}
    for trainer, found in results.items():
        _say_profile(stage, f"{shape}, {trainer.label}", found)
    size = SHAPES[shape].shrunk() if stage.options.tiny else SHAPES[shape]
    columns = "Tokens/s | Spread | MFU | With attention counted twice | Peak GiB | First step, s"
    stage.say(f"\n| {shape}, {size.batch} x {size.length:,} | {columns} |\n{'|---' * 7}|")
    for trainer, found in results.items():
        stage.say(
            f"| {trainer.label} | {found.tokens_per_second:,.0f} | {found.spread:.1%} "
            f"| {_percent(mfu(found))} | {_percent(mfu(found, attention_twice=True))} "
            f"| {found.memory_gib:.1f} | {found.first_step_seconds:.0f} |"
        )
    stage.say("")
    return results


def mfu(found: Measurement, attention_twice: bool = False) -> float | None:
    flops = found.flops_per_token_unmasked if attention_twice else found.flops_per_token
    return found.peak_flops and found.tokens_per_second * flops / found.peak_flops


def say_lead(stage: Stage, results: Results) -> None:
    """Set our rates against the faster of the peers."""
    if not (peers := [results[peer].tokens_per_second for peer in PEERS if peer in results]):
        return
    for ours in (trainer for trainer in (MUON, ADAMW) if trainer in results):
        ratio = results[ours].tokens_per_second / max(peers)
        _say_target(stage, f"ahead of transformers, {ours.label}", ratio > 1, f"{ratio:.2f} times its rate")


def _measure(stage: Stage, shape: str, trainer: Trainer) -> Measurement | None:
    name, path = f"{shape}, {trainer.label}", stage.folder / "measurement.json"
    path.unlink(missing_ok=True)
    command = (
        "-m",
        "benchmarks.gpu.measure",
        path,
        shape,
        *trainer.arguments,
        *["--tiny"] * stage.options.tiny,
    )
    ended, rows = stage.run(*command, seconds=trainer.seconds), SHAPES[shape].batch
    while ended.code == OUT_OF_MEMORY and trainer in PEERS and (rows := rows // 2):  # isotron finds its own.
        stage.say(f"- {name} is out of memory, and tries micro-batches of {rows}.")
        ended = stage.run(*command, f"micro_batch={rows}", seconds=trainer.seconds)
    if excuse := _excuse(stage, trainer, ended):
        stage.say(f"- skipped: {name} ({excuse})")
    else:
        stage.check_exit(name, ended)
    if not path.exists():
        return None
    found = Measurement(**json.loads(path.read_text()))
    top = found.kernels[:_KERNELS_IN_THE_RESULTS]
    stage.record(name, **asdict(found) | {"mfu": mfu(found), "kernels": top})
    stage.say(
        "\n  ".join([f"  {found.tokens_per_second:,.0f} tokens/s, loss {found.loss:.2f}", *found.notes])
    )
    if not math.isfinite(found.loss):
        stage.check(f"{name} has a finite loss", False)
    return found


def _excuse(stage: Stage, trainer: Trainer, ended: Exit) -> str | None:
    """Return why a trainer that did not finish is no failure, if it is none."""
    if ended.code is None and trainer.optional:
        return ended.ending
    if ended.code == REFUSED and trainer == FP8:
        import torch

        if stage.options.device == "cpu" or torch.cuda.get_device_capability() < (8, 9):
            return ended.output.splitlines()[-1]
    return None


def _say_profile(stage: Stage, name: str, found: Measurement) -> None:
    if not (total := sum(milliseconds for _, milliseconds, _ in found.kernels)):
        stage.say(f"\n{name}: the profiler saw no kernel.")
        return
    launches = sum(count for *_, count in found.kernels)
    stage.say(f"\n{name}: {total:.1f} ms in {launches:,.0f} launches a step\n")
    stage.say(f"| ms | Share | Launches | Kernel |\n{'|---' * 4}|")
    for kernel, milliseconds, count in found.kernels[:_KERNELS_IN_THE_REPORT]:
        stage.say(f"| {milliseconds:.2f} | {milliseconds / total:.0%} | {count:.0f} | `{kernel[:90]}` |")


def _say_target(stage: Stage, target: str, met: bool, found: str) -> None:
    stage.say(f"- target {'met' if met else 'MISSED'}: {target} ({found})")
    stage.record(target, met=met, detail=found)


def _percent(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.1%}"
