"""Each recipe plans at full size, and trains when it is shrunk."""

import json
import math

import pytest

from isotron.config.loading import recipes
from tests.interop.stock import write_base
from tests.support import cli, documents, instructions, metrics, settings, write_jsonl

TEXT = ["data.train=text.jsonl", "tokenizer.name=bytes", "data.sequence_length=16"]
SHRUNK = [*TEXT, *settings("hidden_size=32 num_attention_heads=2 intermediate_size=48 vocab_size=257")]
DENSE = [*SHRUNK, *settings("num_hidden_layers=2 num_key_value_heads=2")]
TUNED = ["model.init_from=base", "data.sequence_length=128", "data.test_size=2", "eval.answer_tokens=3"]
# Parameters, tokens a step, steps, and what shrinks it.
RECIPES = {
    "qwen3-0.6b-fineweb": (596_049_920, 1_048_576, 2500, DENSE),
    "recurrent-3b-fineweb": (
        3_557_879_554,
        524_288,
        57_220,
        [
            *SHRUNK,
            *settings("num_experts=4 moe_intermediate_size=8 max_loop_iters=2 num_key_value_heads=null"),
        ],
    ),
    "gpt2-124m-openwebtext": (124_373_760, 491_520, 600_000, [*DENSE, "eval.sequences=8"]),
    "llama-70b-pretrain": (
        68_976_648_192,
        1024 * 4096,
        30_000,
        [*DENSE, "system.dp=1", "system.tp=1", "system.pp=1"],
    ),
    "llama-dolly": (
        6_738_415_616,
        8 * 2048,
        100,
        [*TUNED, "data.train={path: dolly.jsonl, where: {category: open_qa}}"],
    ),
    "smollm2-dolly": (134_515_008, 2048, 40, [*TUNED, "data.train=dolly.jsonl"]),
    "shakespeare-char": (
        None,
        64 * 256,
        5000,
        ["data.train=text.jsonl", "data.sequence_length=16", *settings("hidden_size=24")],
    ),
    "shakespeare-fast": (None, 2048, 160, ["data.train=text.jsonl", "data.sequence_length=16"]),
    "shakespeare-hybrid": (None, 2048, 90, ["data.train=text.jsonl", "data.sequence_length=16"]),
    "demo": (None, 2048, 600, ["data.train=text.jsonl", "data.sequence_length=16"]),
}


def test_the_command_lists_them_all_and_prints_one():
    assert [line.split()[0] for line in cli("recipes").out.splitlines()] == list(recipes())
    assert recipes().keys() == RECIPES.keys()
    assert cli("recipes", "demo").out == recipes()["demo"].read_text()
    assert "Did you mean llama-dolly?" in cli("recipes", "lama-dolly").err


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_plans_at_full_size_and_trains_shrunk(name):
    parameters, tokens, steps, shrinking = RECIPES[name]
    plan = json.loads(cli("plan", name, "--json").out)
    assert (parameters and plan["parameters"], plan["tokens_per_step"], plan["steps"]) == (
        parameters,
        tokens,
        steps,
    )
    (
        write_jsonl("text.jsonl", documents()),
        write_jsonl("dolly.jsonl", instructions()),
        write_base("base", "llama"),
    )
    short = [
        "train.steps=4",
        "train.batch_size=4",
        "schedule.warmup_steps=0",
        "log.every=1",
        "run.dir=run",
        "system.device=cpu",
    ]
    result = cli("train", name, *shrinking, *short)
    assert result.code == 0, result.err
    assert [math.isfinite(line["loss"]) and line["grad_norm"] > 0 for line in metrics("run")] == [True] * 4
