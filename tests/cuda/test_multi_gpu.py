"""Each parallel layout on NCCL, against the same run on one GPU."""

import pytest
import torch

from tests.cuda.device import MODELS, NEEDS_THE_DEVICE, ON_GPU, assert_same_run
from tests.support import events, train

pytestmark = NEEDS_THE_DEVICE
LAYOUTS = [
    (2, "qwen3", "dp=2"),
    (2, "qwen3", "dp=2 zero=1"),
    (2, "qwen3", "dp=2 zero=2 micro_batch_size=1"),
    (2, "qwen3", "dp=2 zero=3 micro_batch_size=1 recompute=block"),
    (2, "qwen3", "tp=2"),
    (2, "qwen3", "pp=2 micro_batch_size=1"),
    (2, "experts", "dp=2 ep=2"),
]
COMBINED = [
    (2, "gpt2", "tp=2 sequence_parallel=true"),
    (4, "qwen3", "dp=2 tp=2 zero=3 sequence_parallel=true"),
    (4, "experts", "dp=2 ep=2 pp=2 micro_batch_size=1"),
    (8, "qwen3", "dp=2 tp=2 pp=2 zero=1 micro_batch_size=1"),
]


def on_layout(count, layout):
    """Return a layout's overrides, or skip the test if the machine has too few GPUs."""
    if ON_GPU and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    return [f"system.{setting}" for setting in f"{layout} sanity_checks=true timeout_minutes=3".split()]


@pytest.mark.parametrize(
    ("count", "model", "layout", "optimizer"),
    [
        *((*case, name) for case in LAYOUTS for name in ("adamw", "muon")),
        *((*case, "muon") for case in COMBINED),
    ],
)
def test_a_layout_is_the_run_of_one_gpu(small, count, model, layout, optimizer):
    run = [*small, *MODELS[model], f"optimizer.name={optimizer}"]
    train(*run, *on_layout(count, layout))
    train(*run, "run.dir=alone")
    assert_same_run("run", "alone")


@pytest.mark.parametrize(
    ("model", "layout"), [("qwen3", "dp=2 zero=3"), ("qwen3", "tp=2"), ("experts", "dp=2 ep=2")]
)
def test_a_compiled_layout_in_bf16_follows_the_run_of_one_gpu(small, model, layout):
    run = [*small, *MODELS[model], "system.precision=bf16"]
    train(*run, *on_layout(2, layout), "system.compile=true")
    train(*run, "run.dir=alone")
    assert_same_run("run", "alone", loss=0.01, grad_norm=0.1, weight=0.3)


def test_one_gpus_checkpoint_resumes_on_two(small, stop_at):
    sharded = on_layout(2, "dp=2 zero=3")
    stop_at(5)
    assert not train(*small).finished
    train(*small, *sharded)
    assert [event["step"] for event in events("run") if event["kind"] == "resumed"] == [5]
    train(*small, "run.dir=alone")
    assert_same_run("run", "alone")
