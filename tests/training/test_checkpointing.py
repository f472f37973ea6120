"""When a run saves and stops, and what a branch takes over."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
import torch

import isotron
from isotron.checkpoint import Checkpoint
from isotron.config import load_config
from isotron.data import Loader
from isotron.process import STOP_SIGNALS
from isotron.training import checkpointing
from tests.support import (
    assert_same_bits,
    cli,
    documents,
    events,
    history,
    metrics,
    steps_saved,
    train,
    weights,
    write_stories,
)


def test_training_goes_on_while_a_save_is_written_and_does_not_reach_it(tiny, monkeypatch, at_step):
    given = [*tiny, "checkpoint.every=4", "checkpoint.keep_last=all"]
    train(*given, "checkpoint.background=false", "run.dir=calm")
    further, write = threading.Event(), checkpointing.write_tensors

    def slow(*arguments):
        assert further.wait(60)
        return write(*arguments)

    monkeypatch.setattr(checkpointing, "write_tensors", slow)
    at_step([7], further.set)
    train(*given)
    assert steps_saved("run") == [4, 8, 10]
    for part in ("model", "optimizer"):
        torch.testing.assert_close(weights("run", part, 4), weights("calm", part, 4), rtol=0, atol=0)


def test_a_full_disk_ends_the_run_and_leaves_the_earlier_checkpoints(tiny, monkeypatch, at_step):
    def full(folder, *_):
        (folder.parent / "half").write_text("x")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write = checkpointing.write_tensors
    monkeypatch.setattr(
        checkpointing,
        "write_tensors",
        lambda folder, *rest: (full if "0006" in str(folder) else write)(folder, *rest),
    )
    result = cli("train", *tiny, "checkpoint.every=2", "train.steps=1000")
    assert (result.code, "step_000000006 could not be saved: No space left" in result.err) == (1, True)
    assert [Checkpoint.read(path).manifest.step for path in sorted(Path("run/checkpoints").iterdir())] == [
        2,
        4,
    ]


def test_the_clock_calls_for_saves_and_they_change_nothing(tiny):
    train(*tiny, "run.dir=calm")
    train(*tiny, "checkpoint.every_minutes=1e-9", "checkpoint.keep_last=3", "log.every=5")
    assert steps_saved("run") == [8, 9, 10]
    assert_same_bits("run", "calm")


@pytest.mark.parametrize("name", ["model/*", "optimizer/*", "tokenizer/tokenizer.json", "manifest.json"])
def test_an_altered_file_is_reported_and_the_checkpoint_before_is_used(tiny, name, caplog, stop_at):
    train(*tiny, "checkpoint.every=4", "checkpoint.keep_best=0")
    shutil.copytree("run", "calm")
    path = next(Path("run/checkpoints/step_000000010").glob(name))
    content = path.read_bytes()
    path.write_bytes(
        content.replace(b'"tokens_seen": 640', b'"tokens_seen": 641')
        if "manifest" in name
        else content[:-1] + bytes([content[-1] ^ 1])
    )
    stop_at(9)
    train(*tiny, "checkpoint.every=4")
    assert "does not match its checksum. Using step_000000008" in caplog.text
    assert any("is damaged" in event.get("text", "") for event in events("run"))
    assert steps_saved("run") == [8, 9]
    train(*tiny)
    assert_same_bits("run", "calm")


def test_a_checkpoint_of_format_1_still_resumes(tiny, stop_at):
    train(*tiny, "run.dir=calm")
    stop_at(4)
    train(*tiny)
    path = Path("run/checkpoints/step_000000004/manifest.json")
    keys = (
        "step",
        "tokens_seen",
        "config",
        "hardware",
        "cursor",
        "fingerprints",
        "val_loss",
        "only_as_best",
        "files",
    )
    path.write_text(
        json.dumps({"format_version": 1} | {key: json.loads(path.read_text())[key] for key in keys})
    )
    train(*tiny)
    torch.testing.assert_close(weights("run"), weights("calm"), rtol=0, atol=0)


@pytest.mark.parametrize("step", [0, 5, 10])
def test_a_stop_during_validation_saves_at_once_and_the_resume_makes_it_up(tiny, monkeypatch, step):
    given = [
        *tiny,
        "eval.every=5",
        "eval.at_start=true",
        "sample.every=5",
        "sample.tokens=3",
        "checkpoint.initial=true",
    ]
    train(*given, "run.dir=calm")
    batches, calls, scored = Loader.held_out_batches, [], []

    def signalled(*arguments):
        calls.append(None)
        for index, batch in enumerate(batches(*arguments)):
            if index == 2 and len(calls) == 1 + step // 5:
                signal.raise_signal(signal.SIGUSR1)
                scored.clear()
            scored.append(index)
            yield batch

    monkeypatch.setattr(Loader, "held_out_batches", signalled)
    result = train(*given)
    assert (result.finished, result.step, result.stopped_by, scored) == (False, step, "SIGUSR1", [2])
    assert steps_saved("run")[-1] == step
    assert train(*given).finished
    assert history("run") == history("calm")
    assert isotron.evaluate("run", best=True)["step"] == 10


def test_a_stop_file_stops_the_run_for_as_long_as_it_is_there(tiny, at_step):
    at_step([3], lambda: Path("run/STOP").touch())
    for words in ("Stopped after step 3 by the file run/STOP", "before it had begun"):
        result = cli("train", *tiny)
        assert (result.code, words in result.out, steps_saved("run")) == (75, True, [3])
    Path("run/STOP").unlink()
    assert cli("train", *tiny).code == 0


def test_a_time_limit_stops_the_run_but_lets_each_start_make_a_step(tiny):
    assert [train(*tiny, "system.time_limit=0.001s").step for _ in range(2)] == [1, 2]
    assert train(*tiny, "system.time_limit=1h").finished
    limits = ("90m", "1h30m", "1:30:00", "5400", "0-01:30:00")
    assert {load_config(None, [f"system.time_limit={text}"]).system.time_limit for text in limits} == {5400}
    assert "a time such as 90m" in cli("config", "system.time_limit=1:30").err


def test_a_changed_tokenizer_file_is_noticed_at_a_resume(tiny, stop_at):
    train(*tiny, "tokenizer.name=bpe", "run.dir=source")
    stop_at(3)
    train(*tiny, "tokenizer.name=source/tokenizer")
    definition = json.loads((path := Path("source/tokenizer/tokenizer.json")).read_text())
    definition["model"]["merges"].pop()
    path.write_text(json.dumps(definition))
    assert "\n  tokenizer.name: " in cli("train", *tiny, "tokenizer.name=source/tokenizer").err


FLAT = ["schedule.decay=constant", "schedule.warmup_steps=2", "checkpoint.permanent_every=4"]
FOURTH = "checkpoint.branch_from=parent/checkpoints/step_000000004"


def test_a_branch_that_anneals_is_the_run_that_would_have_annealed(tiny, stop_at):
    anneal = ["schedule.decay=linear", "schedule.plateau_steps=2", "train.steps=9"]
    train(*tiny, *FLAT, "run.dir=parent")
    train(*tiny, *FLAT, *anneal, "run.dir=calm")
    branch = [FOURTH, *anneal, "system.precision=fp32", "run.dir=run"]  # A branch inherits no system.* key.
    stop_at(6)
    assert cli("train", *branch).code == 75
    shutil.rmtree("parent")
    assert cli("train", *branch).code == 0
    assert_same_bits("run", "calm")
    assert history("run")[0] == history("calm")[0][4:]
    peeks = (cli("peek", f"{run}/config.yaml", "--step", 5, "--json").out for run in ("run", "calm"))
    assert len(set(peeks)) == 1


@pytest.mark.parametrize(("optimizer", "schedule"), [(True, False), (False, True), (False, False)])
def test_a_branch_takes_over_only_what_it_is_told_to(tiny, optimizer, schedule):
    train(*tiny, *FLAT, "run.dir=parent")
    write_stories("more.txt", documents(seed=3))
    train(
        *tiny,
        FOURTH,
        "data.train=more.txt",
        f"checkpoint.load_optimizer={optimizer}",
        f"checkpoint.load_schedule={schedule}",
        "checkpoint.initial=true",
    )
    first = 4 * schedule
    assert metrics("run")[0]["step"] == first + 1
    torch.testing.assert_close(weights("run", step=first), weights("parent", step=4), rtol=0, atol=0)
    assert weights("run", "optimizer", first)["norm.weight.step"] == 4 * optimizer


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.steps=4", "must end later than that"),
        ("model.hidden_size=64", "does not fit the weights"),
        ("tokenizer.name=chars", "a branch must keep its parent's"),
        ("run.dir=parent", "a branch needs a run.dir"),
        ("checkpoint.branch_from=absent", "checkpoint.branch_from: absent does not exist"),
    ],
)
def test_a_branch_that_cannot_be_is_refused(tiny, override, words):
    train(*tiny, *FLAT, "run.dir=parent")
    result = cli("train", *tiny, *FLAT, FOURTH, override)
    assert (result.code, words in result.err, Path("run").exists()) == (2, True, False), result.err


@pytest.mark.parametrize(("schedule", "jumps"), [("train.steps=10", False), ("train.steps=100", True)])
def test_a_branch_whose_learning_rate_jumps_gets_a_note_at_any_log_level(tiny, schedule, jumps):
    train(*tiny, "checkpoint.permanent_every=8", "log.level=warning")
    result = cli("train", "checkpoint.branch_from=run/checkpoints/step_000000008", "run.dir=branch", schedule)
    before, after = metrics("run")[7]["lr"], metrics("branch")[0]["lr"]
    words = f"The learning rate starts at {after:.3g}, where it was {before:.3g}"
    assert (after != metrics("run")[8]["lr"], words in result.err, words in str(events("branch"))) == (
        jumps,
    ) * 3


@pytest.mark.skipif(getattr(signal, "SIGHUP", None) not in STOP_SIGNALS, reason="SIGHUP is ignored")
def test_a_closed_terminal_saves_the_run(tiny, at_step):
    at_step([3], lambda: signal.raise_signal(signal.SIGHUP))
    assert (train(*tiny).stopped_by, steps_saved("run")) == ("SIGHUP", [3])
