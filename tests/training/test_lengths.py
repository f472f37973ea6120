"""A run's length in FLOPs, cooldowns, and the mean of its last checkpoints."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import isotron
from isotron.config import load_config
from tests.support import assert_same_bits, cli, metrics, steps_saved, train, weights


def lrs(run):
    return [line["lr"] for line in metrics(run)]


def test_flops_set_the_steps_and_the_same_command_resumes(tiny, stop_at):
    given = [item for item in tiny if "train.steps" not in item] + ["train.flops=1e8"]
    stop_at(3)
    assert not train(*given).finished
    steps = train(*given).step
    matrices = sum(one.numel() for one in weights("run").values() if one.ndim == 2)  # The head is tied.
    step_flops = 4 * 16 * (6 * matrices + 6 * 2 * 32 * 16)
    assert (steps - 1) * step_flops < 1e8 <= steps * step_flops


def test_flops_alone_give_a_shape_that_grows_with_them():
    plans = [json.loads(cli("plan", f"train.flops={flops}", "--json").out) for flops in (1e14, 1e16)]
    assert 4 < plans[1]["parameters"] / plans[0]["parameters"] < 15


@pytest.mark.parametrize(("decay", "step"), [("constant", 6), ("cosine", 6), ("cosine", 2)])
def test_a_cooldown_starts_where_its_parent_was_and_ends_the_branch(tiny, stop_at, decay, step):
    given = [*tiny, f"schedule.decay={decay}", "schedule.warmup_steps=3", "checkpoint.permanent_every=2"]
    train(*given, "run.dir=parent")
    branch = [f"checkpoint.branch_from=parent/checkpoints/step_{step:09d}", "schedule.cooldown_steps=8"]
    ended = cli("train", *branch, "system.precision=fp32", "run.dir=cooled")
    first, floor = lrs("parent")[step], 0.1 * max(lrs("parent"))
    assert (lrs("cooled")[0], steps_saved("cooled")[-1]) == (pytest.approx(first), step + 8)
    assert lrs("cooled")[4] == pytest.approx((first + floor) / 2)
    assert "note" not in ended.err
    stop_at(step + 3)  # The parent's own command, with its length, serves as well.
    assert [train(*given, *branch).finished for _ in range(2)] == [False, True]
    assert_same_bits("run", "cooled")
    again = ["checkpoint.branch_from=cooled/checkpoints/step_000000008", "schedule.cooldown_steps=2"]
    train(*again, "run.dir=again")
    assert lrs("again") == pytest.approx([start := lrs("cooled")[8 - step], (start + floor) / 2])


@pytest.mark.parametrize(
    ("config", "override", "flat", "last"),
    [
        (["parent/config.yaml"], "schedule.cooldown_steps=3", 1, 7),
        ([], "schedule.cooldown_steps=2", 1, 6),
        ([], "train.steps=14", 9, 14),
        (["parent/config.yaml"], "train.steps=14", 9, 14),
        (["parent/config.yaml"], "run.seed=7", 5, 10),
    ],
)
def test_a_branch_starts_a_new_cooldown_at_once_and_keeps_its_parents_at_its_end(
    tiny, config, override, flat, last
):
    train(*tiny, "schedule.cooldown_steps=2", "checkpoint.permanent_every=4", "run.dir=parent")
    branch = [*config, "checkpoint.branch_from=parent/checkpoints/step_000000004", override, "run.dir=run"]
    assert cli("train", *branch).code == 0
    assert (lrs("run").count(lrs("parent")[3]), metrics("run")[-1]["step"]) == (flat, last)


def test_a_jump_of_muons_learning_rate_on_a_resume_is_announced(tiny, stop_at):
    stop_at(4)
    train(*tiny, "schedule.decay=constant", "optimizer.muon_lr=0.02")
    changed = ["optimizer.muon_lr=0.04", "checkpoint.allow_changes=[optimizer]"]
    assert f"(Muon's 0.02) to {lrs('run')[-1]:.3g} (Muon's 0.04)" in cli("train", *tiny, *changed).err


def test_an_average_is_the_mean_of_the_last_checkpoints_in_export_and_in_eval(tiny):
    train(*tiny, "checkpoint.every=2", "checkpoint.keep_last=4")
    assert cli("export", "run", "mean", "--average", 3).code == 0
    name = "layers.1.mlp.up_proj.weight"
    expected = torch.stack([weights("run", step=step)[name] for step in (6, 8, 10)]).mean(0)
    torch.testing.assert_close(load_file("mean/model.safetensors")[f"model.{name}"], expected)
    assert "| Mean of the steps | 6; 8; 10 |" in Path("mean/README.md").read_text()
    held = {"data.val": load_config("run/config.yaml").data.train[0].path, "eval.sequences": 8}
    scored = isotron.evaluate("run", held, average=3)
    assert scored["val_loss"] == pytest.approx(isotron.evaluate("mean", held)["val_loss"], abs=1e-6)
    assert abs(scored["val_loss"] - isotron.evaluate("run", held)["val_loss"]) > 1e-3
    for model, words in (("run", "has 4 checkpoints to average"), ("mean", "not a run")):
        assert words in cli("eval", model, "--average", 5).err

    tuning = ["model.init_from=mean", "lora.rank=2", "optimizer.lr=0.1", "checkpoint.every=5", "run.dir=lora"]
    train(*(item for item in tiny if not item.startswith(("model.", "tokenizer."))), *tuning)
    merged = [isotron.export(f"lora/checkpoints/step_{step:09d}", f"at-{step}").path for step in (5, 10)]
    *ends, mean = (
        load_file(path / "model.safetensors")
        for path in (*merged, isotron.export("lora", "both", average=2).path)
    )
    torch.testing.assert_close(mean, {key: (ends[0][key] + ends[1][key]) / 2 for key in mean})
