"""Whole runs on one GPU: the optimizers, host syncs, resumes and memory."""

import json
import subprocess
import time

import pytest
import torch

from isotron.training import cuda_graph
from tests.cuda.device import (
    CAPABILITY,
    MODELS,
    NEEDS_THE_DEVICE,
    ON_CPU,
    ON_DEVICE,
    ON_GPU,
    assert_same_run,
    command,
    in_a_process,
)
from tests.plugins import parts  # noqa: F401  It registers them.
from tests.support import (
    assert_same_bits,
    events,
    history,
    metrics,
    relative_error,
    settings,
    steps_saved,
    train,
    weights,
)

pytestmark = NEEDS_THE_DEVICE


def update(run):
    """Return how far the run moved all its weights. It needs `checkpoint.initial`."""
    start, end = weights(run, step=0), weights(run)
    return torch.cat([(end[name] - start[name]).flatten() for name in sorted(end)])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_killed_run_ends_with_the_bits_of_an_unbroken_one(small, compiled):
    run = [*small, "system.precision=bf16", "system.deterministic=true", f"system.compile={compiled}"]
    run += ["data.sequence_length=32", "model.dropout=0.1", "train.steps=100", "checkpoint.every=10"]
    with subprocess.Popen(command("train", *run), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not steps_saved("run"):
            time.sleep(0.002)
        process.kill()
    in_a_process("train", *run)
    assert "resumed" in [event["kind"] for event in events("run")]
    in_a_process("train", *run, "run.dir=unbroken")
    assert history("run") == history("unbroken")
    assert_same_bits("run", "unbroken")


@pytest.mark.parametrize(("optimizer", "compiled"), [("muon", True), ("muon", False), ("adamw", False)])
def test_an_fp32_run_is_the_cpus_run(small, optimizer, compiled):
    run = [*small, *MODELS["qwen3"], f"optimizer.name={optimizer}"]
    train(*run, f"system.compile={compiled}")
    train(*run, *ON_CPU, "run.dir=cpu")
    assert_same_run("run", "cpu")


@pytest.mark.parametrize(
    ("precision", "optimizer", "compiled"),
    [("bf16", "muon", True), ("bf16", "muon", False), ("bf16", "adamw", False), ("fp16", "muon", False)],
)
def test_a_16_bit_run_follows_the_cpus_and_keeps_fp32_weights(small, precision, optimizer, compiled):
    run = [*small, *MODELS["qwen3"], f"optimizer.name={optimizer}", "checkpoint.initial=true"]
    rounded = train(*run, f"system.precision={precision}", f"system.compile={compiled}")
    exact = train(*run, *ON_CPU, "run.dir=cpu")
    assert 0 < abs(rounded.val_loss - exact.val_loss) < 0.05
    assert relative_error(update("run"), update("cpu")) < 0.15
    assert {weight.dtype for weight in weights("run").values()} == {torch.float32}


@pytest.mark.skipif(CAPABILITY < (8, 9), reason="needs a GPU with fp8 matmuls")
def test_an_fp8_run_learns_as_much_as_a_bf16_run(small):
    run = [*small, "model.hidden_size=256", "train.steps=40", "system.compile=true"]
    fp8, bf16 = (
        train(*run, f"system.precision={name}", f"run.dir={name}").val_loss for name in ("fp8", "bf16")
    )
    assert 0 < abs(fp8 - bf16) < 0.03 * (metrics("bf16")[0]["loss"] - bf16)


@pytest.mark.skipif(not ON_GPU, reason="a CPU has no graphs")
@pytest.mark.parametrize(
    ("model", "extra"),
    [
        ("qwen3", "system.micro_batch_size=3 log.grad_norms=true log.every=4 eval.every=3 sample.every=5"),
        ("qwen3", "system.precision=fp16 system.recompute=block optimizer.name=adamw"),
        ("qwen3", "system.kernels=true system.compile=true"),
        ("documents", ""),
        ("experts", "model.router_bias=true"),
        ("recurrent", ""),
    ],
)
def test_replayed_steps_give_the_bits_of_eager_ones(small, model, extra, monkeypatch):
    run = [*small, *MODELS[model], "system.precision=bf16", "system.deterministic=true", *extra.split()]
    run.append("system.cuda_graph=true")
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    train(*run)
    monkeypatch.setattr(cuda_graph, "_MOST_MEMORY", 0)
    train(*run, "run.dir=eager")
    assert len(replays) == (5 if "grad_norms" in extra else 8)
    assert history("run") == history("eager")
    assert_same_bits("run", "eager")


@pytest.mark.skipif(not ON_GPU, reason="a CPU has no graphs")
def test_a_step_that_cannot_be_recorded_runs_eagerly_with_a_note(small, at_step, caplog):
    run = [*small, "system.deterministic=true", "system.cuda_graph=true"]
    train(*run, "run.dir=replayed")
    at_step([1], lambda state: state.model.norm.weight.register_hook(lambda g: g.sum().item() and g), True)
    train(*run)
    assert caplog.text.count("not replayed as a CUDA graph") == 1
    assert_same_bits("run", "replayed")


@pytest.fixture
def forbid_syncs(at_step):
    """Makes a host sync an error from before one step until before another."""
    set_mode = torch.cuda.set_sync_debug_mode if ON_GPU else lambda _: None

    def arrange(first, last):
        at_step([first], lambda: set_mode("error"))
        at_step([last], lambda: set_mode("default"))

    yield arrange
    set_mode("default")


@pytest.mark.parametrize(
    ("model", "extra"),
    [
        ("qwen3", "system.compile=true"),
        ("qwen3", "guard.skip_spikes=true log.grad_norms=true system.micro_batch_size=2"),
        ("qwen3", "system.precision=fp16 system.recompute=block optimizer.name=adamw"),
        ("qwen3", "model.init_from=base lora.rank=8 lora.tokens=[97,101]"),
        ("qwen3", "model.init_from=base lora.rank=8 lora.quantize=nf4"),
        ("gpt2", "model.dropout=0.1"),
        ("documents", ""),
        ("experts", ""),
        ("recurrent", ""),
    ],
)
def test_the_host_never_waits_for_the_gpu_between_log_lines(small, model, extra, forbid_syncs):
    if ON_GPU and model in ("experts", "recurrent") and CAPABILITY[0] not in (9, 10):
        pytest.skip("without the grouped matmul, a loop reads the experts' sizes")
    train(*small, *MODELS[model], *ON_CPU, "train.steps=1", "run.dir=base")
    forbid_syncs(3, 6)  # The first steps may compile and tune kernels, and the last one is logged.
    run = [*small, *MODELS[model], "system.precision=bf16", "train.steps=6", "log.every=6"]
    assert train(*run, *extra.split()).finished


@pytest.mark.skipif(not ON_GPU, reason="a CPU never syncs")
def test_a_host_sync_between_log_lines_would_be_noticed(small, at_step, forbid_syncs):
    at_step([4], lambda: torch.ones((), device="cuda").item())
    forbid_syncs(3, 6)
    with pytest.raises(RuntimeError, match="synchroniz"):
        train(*small, "train.steps=6", "log.every=6")


def test_a_gpus_checkpoint_resumes_on_a_machine_without_one(small, stop_at):
    stop_at(5)
    assert not train(*small).finished
    in_a_process("train", *small, *ON_CPU, CUDA_VISIBLE_DEVICES="")
    assert [event["step"] for event in events("run") if event["kind"] == "resumed"] == [5]
    train(*small, *ON_CPU, "run.dir=cpu")
    assert_same_run("run", "cpu")


@pytest.mark.parametrize("extra", ["system.compile=false", "system.compile=true", "system.recompute=block"])
def test_the_planned_memory_is_near_the_peak(extra):
    """A micro-batch is sized to fill 85% of the memory, so the peak may not exceed the plan by more."""
    width, vocabulary, length = (768, 32_000, 1024) if ON_GPU else (64, 512, 32)
    run = settings(f"hidden_size={width} num_hidden_layers=6 vocab_size={vocabulary}")
    run += [*ON_DEVICE, "data.train=random", "data.val=false", f"data.sequence_length={length}", extra]
    run += ["train.batch_size=16", "train.steps=3", "sample.every=0", "run.dir=run"]
    plan = json.loads(in_a_process("plan", *run, "--json"))
    in_a_process("train", *run)
    # torch's count leaves out the CUDA context.
    planned = plan["memory_gib"] - plan["memory_gib_by_kind"]["runtime"] * ON_GPU
    peak = metrics("run")[-1]["memory_gib"]
    assert 0.5 * planned < peak
    if ON_GPU:  # At the CPU's size, the peak is mostly Python and the compiler.
        assert peak < plan["memory_gib"] / 0.85


def test_plugins_train_and_resume_on_the_device(small, stop_at):
    run = [*small, "model.attn_type=plain_subclass", "model.norm_type=stock", "objective.name=smoothed"]
    run += [
        "optimizer.name=torch_adamw",
        "system.precision=bf16",
        "system.deterministic=true",
        "sample.every=5",
    ]
    train(*run, "run.dir=unbroken")
    stop_at(4)
    assert [train(*run).finished for _ in range(2)] == [False, True]
    assert_same_bits("run", "unbroken")
