"""Whole runs of models with experts and loops."""

import json

import pytest
import torch

from isotron.model.recurrence import loops_at
from tests.support import (
    LOOPED,
    architecture,
    assert_same_bits,
    cli,
    metrics,
    relative_error,
    settings,
    train,
    weights,
)

BOTH = "router_bias=true router_bias_step=0.01 router_aux_loss_coef=0.1 z_loss=0.001"
MODELS = {
    "experts": settings(f"family=qwen3_moe mlp_only_layers=[0] num_shared_experts=1 {BOTH}"),
    "recurrent": [*LOOPED, *settings(f"loop_counts=[1,2,4] ponder_cost=0.01 {BOTH}")],
}


@pytest.fixture(params=MODELS)
def model(request, tiny):
    return [*tiny, *MODELS[request.param], "schedule.warmup_steps=0", "schedule.decay=constant"]


def assert_same_run(first, second):
    for ours, theirs in zip(metrics(first), metrics(second), strict=True):
        assert ours["expert_load"] == theirs["expert_load"]
        for key in ("loss", "balance_loss", "z_loss", "grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4), key
    expected = weights(second)
    for name, tensor in weights(first).items():
        assert relative_error(tensor, expected[name]) < 1e-3, name


def test_the_micro_batch_and_recomputation_change_nothing_and_a_resume_not_a_bit(model):
    train(*model, "run.dir=plain")
    train(*model, "run.dir=split", "system.micro_batch_size=3", "system.recompute=block")
    assert_same_run("split", "plain")
    train(*model, "train.steps=4")
    train(*model)
    assert_same_bits("run", "plain")


def test_a_compiled_loop_is_the_same_run(tiny):
    model = [*tiny, *MODELS["recurrent"], *settings("prelude_layers=0 coda_layers=0"), "train.steps=4"]
    train(*model, "run.dir=plain")
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    train(*model, "system.compile=true")
    assert "compile: true" in cli("config", "run/config.yaml").out
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # The looped block and the final norm.
    assert_same_run("run", "plain")


def test_the_log_has_each_steps_loops_and_load_and_evaluation_takes_a_depth(tiny):
    result = cli("train", *tiny, *MODELS["recurrent"])
    assert "for isotron alone: it has recurrent depth" in result.out
    arch, lines = architecture(*MODELS["recurrent"]), metrics("run")
    assert [line["loops"] for line in lines] == [loops_at(arch, 42, step) for step in range(1, 11)]
    assert all(1 <= round(line["loops_used"], 4) <= line["loops"] for line in lines)
    assert all(sum(line["expert_load"]["1"]) == pytest.approx(6) for line in lines)
    assert lines[0]["balance_loss"] == pytest.approx(0.1)  # The load before step 1 is even.
    losses = [json.loads(cli("eval", "run", "--json", "--loops", n).out)["val_loss"] for n in (3, 1, 2)]
    assert losses[0] == metrics("run", "eval")[-1]["val_loss"]
    assert len(set(losses)) == 3


@pytest.mark.parametrize("keys", ["router_aux_loss_coef=0.1", "router_bias=true router_bias_step=0.02"])
def test_balancing_evens_the_load(keys, tiny):
    unevenness = []
    for name, chosen in (("off", "router_aux_loss_coef=0"), ("on", keys)):
        longer = ["train.steps=60", "train.batch_size=16", f"run.dir={name}"]
        train(*tiny, *settings(f"family=qwen3_moe num_hidden_layers=1 {chosen}"), *longer)
        unevenness.append(
            torch.tensor([line["expert_load"]["0"] for line in metrics(name)[-20:]]).mean(0).std()
        )
    assert unevenness[1] < unevenness[0] / 2
