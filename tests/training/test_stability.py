"""Spikes, divergence and rollbacks."""

import json
import math
import re

import pytest
import torch

import isotron
from isotron.config.schema import GuardConfig
from isotron.optim.spikes import SpikeDetector
from tests.support import (
    assert_same_bits,
    cli,
    events,
    metrics,
    steps_saved,
    train,
    weights,
    write_stories,
)


def peeked(step, *options):
    return cli("peek", "run/config.yaml", "--step", step, "--json", *options).out


def judged(losses, norms, **settings):
    detector = SpikeDetector(GuardConfig(skip_spikes=True, **settings), torch.device("cpu"))
    statuses = [
        detector(torch.tensor(loss), torch.tensor(norm)) for loss, norm in zip(losses, norms, strict=True)
    ]
    return [[step for step, pair in enumerate(statuses) if pair[kind]] for kind in (0, 1)]


def test_noise_is_no_spike_and_the_threshold_follows_a_lasting_change():
    noise = torch.randn(2, 400, generator=torch.Generator().manual_seed(0))
    losses, norms = (3 + 0.1 * noise[0]).tolist(), (0.2 * noise[1]).exp().tolist()
    assert judged(losses, norms) == [[], []]
    losses[100], norms[150], losses[151] = 4.0, 10.0, float("nan")
    spikes, diverged = judged(losses, norms[:300] + [20 * norm for norm in norms[300:]])
    assert (spikes[:3], diverged) == ([100, 150, 300], [])
    assert spikes[-1] < 315
    assert judged([3.0] * 30 + [9.0] * 300, [1.0] * 330)[1] == list(range(30, 330))


def test_a_huge_spike_does_not_hide_the_next_one():
    losses = [3.0] * 60
    losses[40], losses[45] = 1000.0, 4.0
    assert judged(losses, [1.0] * 60)[0] == [40, 45]


def test_a_spike_is_skipped_and_the_threshold_survives_a_resume(tiny, poison, stop_at):
    given = [
        *tiny,
        "guard.skip_spikes=true",
        "train.steps=30",
        "log.every=7",
        "checkpoint.every=1",
        "checkpoint.keep_last=all",
    ]
    poison([25], factor=1000)
    train(*given, "run.dir=calm")
    assert [(line["step"], line["reason"]) for line in metrics("calm", "skipped")] == [(25, "spike")]
    before, after = (weights("calm", step=step) for step in (24, 25))
    torch.testing.assert_close(before, after, rtol=0, atol=0)
    poison([25], factor=1000)
    stop_at(23)
    train(*given), train(*given)
    assert_same_bits("run", "calm")


@pytest.mark.parametrize(("every", "back_to"), [(2, 4), (0, 0)])
def test_lasting_divergence_goes_back_and_skips_the_data_since(tiny, poison, stop_at, every, back_to, caplog):
    given = [
        *tiny,
        "guard.max_skipped_steps=3",
        f"checkpoint.every={every}",
        "checkpoint.keep_last=1",
        "train.steps=12",
    ]
    train(*given, "run.dir=clean", "train.steps=30")
    poison(range(6, 9))
    assert train(*given, "run.dir=calm", "log.every=5").finished
    poison(range(6, 9))
    stop_at(7)
    while not train(*given).finished:
        pass
    assert_same_bits("run", "calm")
    (line,) = metrics("run", "rollback")
    assert (line["step"], line["first_step"], line["last_step"]) == (back_to, 6, 8)
    assert [line["step"] for line in metrics("run")] == list(range(1, 13))
    assert any("--step 6 --before-rollback 1" in event.get("text", "") for event in events("run"))
    clean = [cli("peek", "clean/config.yaml", "--step", step, "--json").out for step in (6, 9)]
    assert [peeked(6, "--before-rollback", 1), peeked(back_to + 1)] == clean


def test_a_loss_that_stays_high_is_rolled_back_a_bounded_number_of_times(tiny):
    wild = [
        "optimizer.name=sgd",
        "optimizer.lr=300",
        "optimizer.weight_decay=0",
        "optimizer.clip=1",
        "schedule.warmup_steps=0",
    ]
    result = cli(
        "train",
        *tiny,
        *wild,
        "guard.max_skipped_steps=3",
        "guard.max_rollbacks=2",
        "checkpoint.every=1",
        "checkpoint.keep_last=1",
    )
    assert (result.code, "had a loss that diverged" in result.err, "rolled back 2 times" in result.err) == (
        1,
        True,
        True,
    )
    # The cosine has brought 300 down to 293 at step 2.
    jumped, usual = map(float, re.search(r"a loss of (\S+) .* had been about (\S+)\.", result.err).groups())
    assert jumped > usual == pytest.approx(math.log(257), abs=0.1)
    assert (
        "were lr 293: resume with optimizer.lr_scale=0.25 'checkpoint.allow_changes=[optimizer.lr_scale]'"
        in result.err
    )
    assert [line["number"] for line in metrics("run", "rollback")] == [1, 2]
    assert steps_saved("run")[0] == 1
    assert events("run")[-1]["kind"] == "failed"


def test_harder_data_in_a_new_stage_is_no_divergence(tiny):
    write_stories("easy.txt", ["a" * 3000])
    stages = json.dumps([{"start_step": 41, "train": str(write_stories("hard.txt"))}])
    given = [
        "data.train=easy.txt",
        f"data.stages={stages}",
        "train.steps=50",
        "guard.window=5",
        "guard.max_skipped_steps=2",
    ]
    train(*tiny, *given)
    assert metrics("run")[40]["loss"] > metrics("run")[39]["loss"] + 3
    assert not metrics("run", "rollback")


def test_running_out_of_memory_names_the_settings(tiny, monkeypatch):
    monkeypatch.setattr("isotron.training.loop.train_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(isotron.IsotronError, match=r"system.micro_batch_size=2, system.recompute=block"):
        train(*tiny)


def test_a_checkpoint_of_wrecked_weights_neither_replaces_the_good_one_nor_is_gone_back_to(tiny, at_step):
    at_step([10], lambda state: state.optimizer.state["norm.weight.exp_avg"].fill_(1e4), with_state=True)
    assert train(
        *tiny, "train.steps=20", "checkpoint.every=5", "checkpoint.keep_last=1", "guard.max_skipped_steps=3"
    ).finished
    assert [(line["step"], line["first_step"]) for line in metrics("run", "rollback")] == [(5, 11)]
    assert steps_saved("run") == [20]


def test_a_divergence_that_is_too_short_for_a_rollback_is_still_reported(tiny, caplog):
    train(
        *tiny, "optimizer.name=sgd", "optimizer.lr=300", "optimizer.weight_decay=0", "schedule.warmup_steps=0"
    )
    assert [line["step"] for line in metrics("run", "diverged")] == list(range(2, 11))
    assert "The run ends after 9 steps in a row" in caplog.text
