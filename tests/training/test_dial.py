"""Runs that `model.size` and `train.minutes` shape. The clock is a made-up machine's."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from isotron import InputError, load_config
from isotron.config.cost import flops_per_token
from isotron.config.resolved import sized
from isotron.training import pacing, run
from tests.parallel.ranks import train_all
from tests.support import assert_same_bits, cli, documents, metrics, train, weights, write_stories

SECONDS = 1.2
TIMED = [f"train.minutes={SECONDS / 60}", "model.size=50k"]


@pytest.fixture
def base(stories):
    plain = ["system.device=cpu", "system.precision=fp32", "sample.every=0", "data.val=false", "run.dir=run"]
    return [
        f"data.train={stories}",
        "tokenizer.name=bytes",
        "data.sequence_length=16",
        "train.batch_size=4",
        *plain,
    ]


@pytest.fixture
def machine(monkeypatch):
    """Only a timed step moves its clock, by the step's arithmetic over `flops`."""
    made, step = SimpleNamespace(now=1.0, flops=5e8), pacing.train_step

    def timed(state, step_input, config):
        made.now += step_flops(config) / made.flops
        return step(state, step_input, config)

    clock = SimpleNamespace(time=lambda: made.now, perf_counter=lambda: made.now)
    monkeypatch.setattr(pacing, "train_step", timed)
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(run, "time", clock)
    return made


def step_flops(config):
    length = config.data.sequence_length
    return (
        config.train.batch_size
        * length
        * flops_per_token(sized(getattr(config, "written", config)).model, length)
    )


def stored(folder="run"):
    return load_config(Path(folder, "config.yaml"))


def test_a_size_is_printed_and_stored_and_resumes_exactly(base, stop_at):
    given = [*base, "model.size=100k", "train.steps=8"]
    train(*given, "run.dir=calm")
    stop_at(4)
    first = cli("train", *given)
    assert first.code == 75 and "about 100,000 parameters" in first.out
    with pytest.raises(InputError, match=r"model\.size: was 100000, is now 200000"):
        train(*given, "model.size=200k")
    assert "note" not in cli("train", *given).err
    assert_same_bits("run", "calm")
    assert sum(weight.numel() for weight in weights("run").values()) == pytest.approx(1e5, rel=0.2)
    assert cli("train", "calm/config.yaml", "run.dir=again").code == 0
    assert_same_bits("again", "calm")


def test_a_small_size_gets_a_small_vocabulary(base):
    write_stories("long.txt", [f"{text} {hash((index,)):x}" for index, text in enumerate(documents(4000))])
    given = [*base, "data.train=long.txt", "tokenizer.name=bpe"]
    assert "bpe, 1,024 tokens" in cli("prepare", *given).out
    assert "bpe, 512 tokens" in cli("prepare", *given, "model.size=50k").out


@pytest.mark.parametrize("source", ["{path: %s, stream: true}", "%s"])
def test_a_size_gives_the_length(base, stories, source):
    given = [*base, f"data.train={source % stories}", "model.size=50k"]
    tokens = sum(len(text.encode()) + 1 for text in documents())
    trained = cli("prepare", *given).out.partition("trains on ")[2].split()[0]
    assert int(trained.replace(",", "")) == pytest.approx(
        600_000 if "stream" in source else 4 * tokens, rel=0.01
    )


@pytest.mark.parametrize(
    ("keys", "warns"),
    [
        ("model.size=300k", True),
        ("model.size=30k", False),
        ("model.size=30k train.epochs=8", True),
        ("model.size=300k train.epochs=1", False),
    ],
)
def test_it_warns_before_it_would_overfit(base, stop_at, keys, warns):
    stop_at(1)
    assert ("model.size: the model may overfit" in cli("train", *base, *keys.split()).err) is warns


@pytest.mark.parametrize("flops", [5e8, 1e9])
def test_the_steps_fill_the_minutes_that_the_timing_leaves(base, machine, flops):
    machine.flops = flops
    result = train(*base, *TIMED)
    step = step_flops(stored()) / flops
    assert SECONDS - step < machine.now - 1 + result.step * step <= SECONDS


def test_validation_takes_its_share_of_the_minutes(base, machine):
    given = [*base, *TIMED, "data.val=null"]
    assert train(*given, "eval.every=2").step < 0.7 * train(*given, "eval.every=0", "run.dir=other").step


def test_a_faster_machine_gets_a_larger_model(base, machine, stop_at):
    for name, machine.flops in (("slow", 1e9), ("fast", 1e11)):
        stop_at(1)
        train(*base, "train.minutes=0.1", "train.batch_size=256", f"run.dir={name}")
    assert step_flops(stored("fast")) > 2 * step_flops(stored("slow"))


def test_the_timed_steps_leave_no_trace_and_a_resume_elsewhere_times_nothing(base, machine, stop_at):
    given = [*base, TIMED[0], "model.dropout=0.1"]
    stop_at(3)
    assert not train(*given).finished
    shutil.copytree("run", "killed", ignore=shutil.ignore_patterns("checkpoints"))
    machine.flops, before = 1e10, machine.now
    train(*given), train(*given, "run.dir=killed")
    assert cli("train", "run/config.yaml", "run.dir=calm").code == 0
    assert machine.now == before
    assert_same_bits("run", "calm"), assert_same_bits("killed", "calm")


def test_other_minutes_are_refused_and_more_steps_are_not(base, machine):
    steps = train(*base, *TIMED).step
    with pytest.raises(
        InputError, match=rf"train\.minutes was 0\.02, is now 1\.0.* {steps} steps\. Raise train\.steps"
    ):
        train(*base, *TIMED, "train.minutes=1", "checkpoint.allow_changes=train")
    with pytest.raises(InputError, match=r"train\.minutes: a branch"):
        train("checkpoint.branch_from=run", "train.minutes=1")
    assert train(*base, *TIMED, f"train.steps={steps + 2}").step == steps + 2
    assert train("checkpoint.branch_from=run", f"train.steps={steps + 4}").step == steps + 4


def test_minutes_that_cannot_be_kept_are_reported(base, machine, caplog):
    machine.flops = 1e6
    assert train(*base, *TIMED).step == 1
    assert "train.minutes: the nearest that the other keys allow" in caplog.text


def test_a_slow_start_leaves_the_steps_half_of_the_minutes(base, machine, caplog):
    result = run.train(load_config(None, [*base, *TIMED]), started=machine.now - 10 * SECONDS)
    assert result.step == int(SECONDS / 2 / (step_flops(stored()) / machine.flops))
    assert "train.minutes: starting has taken over half of the time" in caplog.text


def test_a_look_ahead_says_that_it_guesses(base):
    result = cli("peek", *base, *TIMED, "--step", 1, "--json")
    assert "are a guess" in result.err and len(list(map(json.loads, result.out.splitlines()))) == 4


def test_ranks_agree_on_the_minutes_and_one_process_repeats_their_run(base):
    given = [
        *base,
        "train.minutes=0.002",
        "system.dp=2",
        "system.zero=3",
        "system.sanity_checks=true",
        "log.every=1",
    ]
    assert train_all(2, {"timed": (given, None)}) == {"timed": None}
    assert cli("train", "run/config.yaml", "run.dir=alone", "system.dp=1", "system.zero=0").code == 0
    ours, alone = ([line["loss"] for line in metrics(name)] for name in ("run", "alone"))
    assert len(ours) == len(alone) and ours[:10] == pytest.approx(alone[:10], rel=1e-4)


def test_a_branch_of_another_length_gets_a_tuned_decay_of_its_own(tiny):
    train(*tiny, "train.steps=20", "run.dir=parent")
    train("checkpoint.branch_from=parent", "checkpoint.load_schedule=false", "train.steps=5", "run.dir=run")
    assert (stored("parent").schedule.plateau_steps, stored().schedule.plateau_steps) == (7, 2)


def test_a_key_that_is_left_out_after_an_early_kill_does_not_come_back(base, machine):
    train(*base, *TIMED, "optimizer.muon_lr=0.03")
    shutil.rmtree("run/checkpoints")
    train(*base, *TIMED)
    assert stored().optimizer.muon_lr == 0.0071  # It is derived for this batch.


def test_a_schedule_that_does_not_fit_the_timed_length_is_reported(base, machine, caplog):
    train(*base, *TIMED, "schedule.warmup_steps=2000")
    assert caplog.text.count("schedule.warmup_steps is past the last step") == 1
