"""The device that these tests run on. With ISOTRON_TEST_DEVICE=cpu, the same bodies run without a GPU."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from tests.support import LOOPED, family, metrics, relative_error, settings, weights

DEVICE = os.environ.get("ISOTRON_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
NEEDS_THE_DEVICE = [pytest.mark.cuda] if ON_GPU else []
CAPABILITY = torch.cuda.get_device_capability() if ON_GPU and torch.cuda.is_available() else (0, 0)

# A run would otherwise use every GPU, and a CPU's would first build its kernels.
ON_DEVICE = [f"system.device={DEVICE}", "system.dp=1", *["system.kernels=false"] * (not ON_GPU)]
ON_CPU = ["system.device=cpu", "system.precision=fp32", "system.kernels=false", "system.compile=false"]
# The heads are wide enough for flash attention and Flex, and a row spans two of Flex's blocks.
SIZE = [*settings("hidden_size=128 num_attention_heads=4"), "data.sequence_length=160"]
MODELS = {
    "qwen3": settings("num_key_value_heads=2 z_loss=0.001"),
    "gpt2": settings("family=gpt2"),
    "documents": [*settings("num_key_value_heads=2"), "data.mask_documents=true"],
    "window": settings("family=starcoder2 sliding_window=50"),
    # Every token takes every expert, since rounding would otherwise change some tokens' choices.
    "experts": settings("family=qwen3_moe num_experts=4 num_experts_per_tok=4 moe_intermediate_size=32"),
    "recurrent": [*LOOPED, *settings("num_experts=4 num_experts_per_tok=4 moe_intermediate_size=32")],
    "soft caps": settings("family=gemma2 sliding_window=50 attn_logit_softcapping=0.5"),
    "shared KV": [*family("gemma4"), "model.sliding_window=50"],
    "sinks": settings(
        "family=gpt_oss sliding_window=50 num_experts=4 num_experts_per_tok=4 moe_intermediate_size=32"
    ),
    "delta rule": [*settings("family=qwen3_5"), "data.mask_documents=true"],
    "short convolution": settings("family=lfm2"),
}


def command(*arguments):
    return [sys.executable, "-m", "isotron", *map(str, arguments)]


def in_a_process(*arguments, **environment):
    """Run an isotron command in a new process, and return what it printed."""
    done = subprocess.run(command(*arguments), env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def operators():
    """Yield a set that afterwards holds the names of the torch operators that ran."""
    names = set()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        yield names
    names.update(event.name for event in profiler.events())


def assert_same_run(found, expected, loss=1e-4, grad_norm=1e-3, weight=1e-3):
    """The default limits are those that are promised for another layout in fp32."""
    for kind, key, limit in (
        ("train", "loss", loss),
        ("train", "grad_norm", grad_norm),
        ("eval", "val_loss", loss),
    ):
        ours, theirs = ([line[key] for line in metrics(run, kind)] for run in (found, expected))
        assert theirs and ours == pytest.approx(theirs, rel=limit), key
    ours, theirs = weights(found), weights(expected)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert torch.equal(ours[name], theirs[name]) or relative_error(ours[name], theirs[name]) < weight, (
            name
        )
