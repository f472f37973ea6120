"""Tests of one CUDA device."""

from pathlib import Path

import pytest
import torch

from isotron.infer.generation import Sampling
from isotron.training import step
from tests.infer.test_generation import FAMILIES, PROMPTS, continued
from tests.model.test_parts import positions_of
from tests.support import decoder, gradients, logits, metrics, relative_error, settings, train, weights
from tests.training.test_run import assert_same_run

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "starcoder2 model.sliding_window=50", "recurrent"])
def test_masked_documents_are_learned_as_if_each_stood_alone(family):
    model, lengths = decoder(*f"model.family={family}".split(), device="cuda"), [70, 1, 200, 29]
    ids, targets = torch.randint(97, (2, 1, 300), device="cuda")
    pairs = zip(ids.split(lengths, 1), targets.split(lengths, 1), strict=True)
    alone = sum(gradients(model, *pair, None) for pair in pairs)
    assert relative_error(gradients(model, ids, targets, positions_of(lengths).cuda()), alone) < 1e-4


def test_experts_in_bf16_are_near_the_exact_ones():
    keys = settings("family=qwen3_moe num_experts=5 moe_intermediate_size=24 num_experts_per_tok=5")
    batch = torch.randint(97, (2, 2, 40))
    found = gradients(decoder(*keys, precision="bf16", device="cuda"), *batch.cuda(), None)
    assert relative_error(found, gradients(decoder(*keys), *batch, None)) < 0.05


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cached_batch_gives_what_each_whole_text_gives_alone(family):
    model, expected = decoder(*settings(f"{family} initializer_range=0.5"), device="cuda"), []
    for prompt, count in zip(PROMPTS, (20, 20, 5), strict=True):
        ids = list(prompt)
        for _ in range(count):
            ids.append(int(logits(model, torch.tensor([ids], device="cuda"))[0, -1].argmax()))
        expected.append(ids[len(prompt) :])
    for cache in (True, False):
        assert continued(model, PROMPTS, Sampling(20, temperature=0, cache=cache)) == expected


def test_a_compiled_run_is_the_same_run(tiny):
    masked = [*tiny, "data.mask_documents=true"]
    train(*masked, "run.dir=eager")
    train(*masked, "system.compile=true", "system.recompute=selective", "system.device=cuda")
    assert "compile: true" in Path("run/config.yaml").read_text()
    assert_same_run("run", "eager")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_runs_follow_fp32_and_keep_fp32_weights(tiny, precision):
    exact = train(*tiny, "optimizer.name=adamw", "run.dir=exact")
    rounded = train(*tiny, "optimizer.name=adamw", f"system.precision={precision}", "system.device=cuda")
    assert 0 < abs(rounded.val_loss - exact.val_loss) < 0.02
    assert metrics("run")[0]["grad_norm"] == pytest.approx(metrics("exact")[0]["grad_norm"], rel=0.02)
    assert {weight.dtype for weight in weights("run").values()} == {torch.float32}


def test_a_step_never_waits_for_the_device(tiny, monkeypatch):
    def watched(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return step.train_step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr("isotron.training.loop.train_step", watched)
    assert train(*tiny, "system.device=cuda", "system.precision=auto").finished
