"""Full-size models on a fake process group, and what `isotron plan` says of them."""

import json
import shlex
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from isotron.config import load_config
from isotron.config.cost import layer_flops
from isotron.config.derive import without_data
from isotron.config.layout import choose_layout
from isotron.config.resolved import resolved, sized
from isotron.model import Decoder
from isotron.parallel.estimate import Estimator
from isotron.parallel.groups import ProcessGroups
from isotron.parallel.model import ParallelModel
from isotron.parallel.placement import balanced_cuts, holders, stage_layers
from isotron.shards import volume
from isotron.training.system import choose_setup
from tests.support import architecture, cli, settings

SIZES = ["data.sequence_length=2048", "train.batch_size=256", "train.steps=1000"]


@pytest.mark.parametrize(
    ("preset", "count", "keys"),
    [
        ("qwen3-0.6b", 8, "zero=3"),
        ("qwen3-0.6b", 8, "tp=2 pp=2 zero=1"),
        ("recurrent-3b", 64, "zero=3"),
        ("recurrent-3b", 64, "tp=2 pp=2 ep=8 zero=1 sequence_parallel=true"),
    ],
)
def test_full_size_models_build_and_shard(preset, count, keys):
    config = without_data(
        load_config(None, [f"model.preset={preset}", *SIZES, *(f"system.{k}" for k in keys.split())])
    )
    layout, estimator = choose_layout(config.system, count, 8), Estimator(sized(config), "cuda", "bf16")
    setup = choose_setup(config.system, estimator, layout, 80 * 2**30)
    system = {
        "device": "cpu",
        "precision": "bf16",
        "compile": False,
        "threads": 1,
        "dp": layout.dp,
        "micro_batch_size": 1,
        "pipeline_cuts": setup.cuts,
        "pipeline_schedule": "1f1b",
    }
    config, held = config.updated({f"system.{key}": value for key, value in system.items()}), []
    for rank in (0, count - 1):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=count)
        try:
            parallel_model = ParallelModel(resolved(config), ProcessGroups(layout, torch.device("cpu"), rank))
            parallel_model.allocate(torch.device("meta"))
        finally:
            dist.destroy_process_group()
        held.append(sum(shard.tensor.numel() for shard in parallel_model.shards.values()))
    whole = sum(parameter.numel() for parameter in estimator.model.parameters())
    assert whole == {"qwen3-0.6b": 596_049_920, "recurrent-3b": 3_041_725_186}[preset]
    assert max(held) <= 1.01 * layout.pp * whole / count
    for placement in parallel_model.placements.values():
        assert sum(map(volume, holders(placement, layout))) == torch.Size(placement.shape).numel()


@pytest.mark.parametrize("stages", [2, 3, 5, 9])
def test_no_other_cuts_have_a_cheaper_costliest_stage(stages):
    model = Decoder(
        architecture(
            *settings(
                "num_hidden_layers=7 vocab_size=900 num_experts=4 mlp_only_layers=[1,2] intermediate_size=400"
            )
        )
    )
    flops = layer_flops(model.arch, 16)

    def costliest(cuts):
        costs = [sum(flops[layer] for layer in layers) for layers in stage_layers(cuts, 7)]
        return max(*costs, costs[-1] + 6 * 900 * 32)

    assert costliest(balanced_cuts(flops, 6 * model.head.numel(), stages)) == min(
        map(costliest, combinations(range(8), stages - 1))
    )


def planned(*arguments):
    result = cli("plan", *arguments, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_a_plan_needs_no_data_and_sharding_divides_the_state():
    base = ["model.preset=qwen3-0.6b", *SIZES, "data.train=absent/", "optimizer.name=adamw", "--device=H100"]
    one, eight = planned(*base), planned(*base, "--count=8", "system.zero=3")
    assert (one["parameters"], one["steps"], one["tokens_per_step"]) == (596_049_920, 1000, 256 * 2048)
    assert one["checkpoint_gib"] == 12 * 596_049_920 / 2**30
    assert one["memory_gib"] == pytest.approx(sum(one["memory_gib_by_kind"].values()))
    norm_weights = 28 * 2 * (1024 + 128) + 1024  # Every rank holds these whole.
    assert one["memory_gib_by_kind"]["optimizer"] == 8 * 596_049_920 / 2**30
    held = (596_049_920 - norm_weights) / 8 + norm_weights
    assert eight["memory_gib_by_kind"]["optimizer"] == 8 * held / 2**30
    assert one["sent_gib_per_step"] == {}
    assert planned(*base, "--count=8")["sent_gib_per_step"] == {"dp": 2 * 7 / 8 * 4 * 596_049_920 / 2**30}


def test_a_named_cluster_gets_layouts_that_fit_and_times_that_say_they_are_assumed():
    base = ["model.preset=qwen3-30b-a3b", *SIZES, "system.tp=4", "--device=h100", "--count=64"]
    plan = planned(*base)
    assert any("does not fit" in note for note in plan["notes"])
    assert any("assume an MFU of 40%" in note for note in plan["notes"])
    times = [layout["step_seconds"] for layout in plan["layouts"]]
    assert len(times) > 3
    assert times == sorted(times)
    best = planned(*base, *plan["layouts"][0]["overrides"].split())
    assert best["memory_gib"] == plan["layouts"][0]["memory_gib"] < 79
    assert "the fastest first" in cli("plan", *base).out
    assert "h100" in cli("plan", *base, "--device=h10").err


def test_another_count_of_gpus_gets_the_fastest_layout_whose_overrides_give_the_same_plan():
    base = "llama-70b-pretrain", "--device=H100", "--count=64"
    plan = planned(*base)
    assert plan["fits"] and plan["overrides"] == plan["layouts"][0]["overrides"]
    assert any("not for 64 processes" in note for note in plan["notes"])
    for row in plan["layouts"][:2]:
        again = planned(*base, *shlex.split(row["overrides"]))
        assert (again["step_seconds"], again["memory_gib"]) == (row["step_seconds"], row["memory_gib"])


def test_the_time_counts_the_bubble_and_the_network_and_a_layout_that_does_not_fit_has_none():
    base = "model.preset=llama2-7b", *SIZES, "optimizer.name=adamw", "--device=H100", "--count=8"
    piped = *base, "system.pp=8", "system.micro_batch_size=1"
    plain, interleaved = (
        planned(*piped, f"system.pipeline_schedule={name}")["step_seconds_by_kind"]
        for name in ("1f1b", "interleaved")
    )
    assert plain["bubble"] / plain["compute"] == pytest.approx(7 / 256)
    assert interleaved["bubble"] / interleaved["compute"] == pytest.approx(7 / 512)
    inside, across = (
        planned(*base, "system.tp=8", f"--per-node={n}")["step_seconds_by_kind"] for n in (8, 1)
    )
    assert across["tp"] > 5 * inside["tp"] > 0
    whole = planned(*base)
    assert not whole["fits"] and whole["step_seconds"] is None and whole["hours"] is None


def test_a_later_stage_of_long_sequences_gets_context_parallelism():
    base = (
        "model.preset=qwen3-1.7b",
        *SIZES,
        "--device=H100",
        "--count=16",
        "system.zero=3",
        "data.train=absent",
    )
    assert planned(*base)["layouts"][0]["layout"]["cp"] == 1
    long = planned(*base, "data.stages=[{start_step: 900, sequence_length: 524288}]")
    assert not long["fits"] and long["layouts"][0]["layout"]["cp"] > 1
