"""The stages that check results: the demo as a user runs it, and the tests in tests/cuda."""

import json
import os
import signal
from pathlib import Path
from typing import Any

from benchmarks.gpu.stage import ROOT, Stage

_ISOTRON = "-m", "isotron"
_TINY_DEMO = (
    *("data.train={path: python-stdlib, fraction: 0.02}", "train.steps=60", "train.batch_size=4"),
    *("checkpoint.every=10", "eval.every=30", "eval.sequences=2", "log.every=5"),
)
_TESTS = ROOT / "tests" / "cuda"
_MULTI_GPU_TESTS = _TESTS / "test_multi_gpu.py"


def demo(stage: Stage) -> None:
    """Train the demo with no flag and use the model, kill and resume a run, and run `isotron verify`."""
    recipe = "demo", *(_TINY_DEMO if stage.options.tiny else ())
    _train_and_use(stage, recipe)
    _kill_and_resume(stage, recipe)
    _verify(stage, recipe)


def _train_and_use(stage: Stage, recipe: tuple[str, ...]) -> None:
    import yaml

    if not stage.check_exit("isotron train demo", stage.run(*_ISOTRON, "train", *recipe, seconds=120)):
        return
    run = stage.folder / "runs" / "demo"
    system = yaml.safe_load((run / "config.yaml").read_text("utf-8"))["system"]
    chosen = f"{system['device']}, {system['precision']}"
    stage.check("the demo chooses the device", system["device"] == stage.options.device, chosen)
    first, *_, last = _losses(run)
    stage.check("the loss falls", last < 0.95 * first, f"{first:.2f} to {last:.2f}")
    for command in (("generate", run, "--prompt", "def "), ("eval", run), ("export", run, "exported")):
        stage.check_exit(f"isotron {command[0]}", stage.run(*_ISOTRON, *command, seconds=45))


def _kill_and_resume(stage: Stage, recipe: tuple[str, ...]) -> None:
    train = *_ISOTRON, "train", *recipe, "system.deterministic=true"
    unbroken, killed = stage.folder / "unbroken", stage.folder / "killed"
    if not stage.check_exit("a deterministic run", stage.run(*train, "run.dir=unbroken", seconds=90)):
        return
    ended = stage.run(*train, "run.dir=killed", seconds=60, kill_when=lambda: bool(_checkpoints(killed)))
    if not stage.check_exit("SIGKILL after the first checkpoint", ended, -signal.SIGKILL):
        return
    if not stage.check_exit("the same command again", stage.run(*train, "run.dir=killed", seconds=90)):
        return
    resumed = [event["step"] for event in _lines(killed / "events.jsonl") if event["kind"] == "resumed"]
    stage.check("it resumes", len(resumed) == 1, f"after step {', '.join(map(str, resumed)) or 'none'}")
    stage.check("every logged loss is the unbroken run's", _losses(killed) == _losses(unbroken))
    found, expected = _last_state(killed), _last_state(unbroken)
    differing = [name for name in found | expected if found.get(name) != expected.get(name)]
    detail = f"{len(differing)} of {len(expected)} tensors differ"
    stage.check("weights and optimizer state have the same bits", bool(expected) and not differing, detail)


def _verify(stage: Stage, recipe: tuple[str, ...]) -> None:
    ended = stage.run(*_ISOTRON, "verify", *recipe, "--json", seconds=180)
    if stage.check_exit("isotron verify", ended):
        answer, _ = json.JSONDecoder().raw_decode(ended.output[("\n" + ended.output).rindex("\n{") :])
        tried = f"{answer['device']}, {answer['precision']}"
        stage.check("verify tries the device", answer["device"] == stage.options.device, tried)


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def _losses(run: Path) -> list[float]:
    return [line["loss"] for line in _lines(run / "metrics.jsonl") if line["kind"] == "train"]


def _checkpoints(run: Path) -> list[Path]:
    return sorted(run.glob("checkpoints/step_?????????"))


def _last_state(run: Path) -> dict[str, bytes]:
    """Return the bytes of each weight and of each tensor of the optimizer's, in the last checkpoint."""
    from safetensors import deserialize

    return {
        f"{path.parent.name}/{name}": bytes(tensor["data"])
        for path in _checkpoints(run)[-1].glob("*/*.safetensors")
        for name, tensor in deserialize(path.read_bytes())
    }


def one_gpu_tests(stage: Stage) -> None:
    """Run the CUDA tests that need one GPU. Compiling takes most of their time, so many run at once."""
    _pytest(stage, [_TESTS, f"--ignore={_MULTI_GPU_TESTS}"], most_workers=8, env={})


def multi_gpu_tests(stage: Stage) -> None:
    """Run each parallel layout on NCCL against one GPU. The tests skip where GPUs are too few."""
    visible = ""
    if stage.options.device == "cuda":
        import torch

        every = ",".join(map(str, range(torch.cuda.device_count())))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", every)
    _pytest(stage, [_MULTI_GPU_TESTS], most_workers=4, env={"CUDA_VISIBLE_DEVICES": visible})


def _pytest(stage: Stage, arguments: list[str | Path], most_workers: int, env: dict[str, str]) -> None:
    workers = max(1, min(most_workers, (os.cpu_count() or 1) // 2))
    ended = stage.run(
        *("-m", "pytest", *arguments, "--verbose", "--tb=short", "--durations=10"),
        *("-p", "xdist.plugin", f"--numprocesses={workers}", "--dist=worksteal", "-p", "no:cacheprovider"),
        *(f"--basetemp={stage.folder / 'tests'}", "-o", "faulthandler_timeout=240"),
        env={
            "ISOTRON_TEST_DEVICE": stage.options.device,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # A GPU image comes with plugins of its own.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "2"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Each worker would start a pool as large as the machine.
            **env,
        },
    )
    if stage.check_exit("pytest", ended):
        stage.say(f"  {ended.output.splitlines()[-1].strip('= ')}")
