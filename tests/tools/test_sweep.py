"""`isotron sweep`: its points, its results, its restarts and the steps that it shares."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import isotron
from isotron import hardware
from isotron.config import learning_rates, load_config
from isotron.report.experiment import Experiment
from isotron.report.history import read_histories
from isotron.tools.sweep import run as sweeping
from isotron.tools.sweep.metric import _possible_metrics
from isotron.tools.sweep.points import Point
from isotron.tools.sweep.pool import Allocation
from isotron.training import loop
from tests.support import (
    assert_same_bits,
    cli,
    documents,
    events,
    history,
    questions,
    snapshot,
    steps_saved,
    train,
    write_jsonl,
    write_stories,
)

SEEDS = "run.seed=[1, 2]"


@pytest.fixture
def base(tiny):
    return [item for item in tiny if not item.startswith("run.dir")] + ["sample.every=0", "eval.sequences=4"]


@pytest.fixture
def here(monkeypatch):
    """The points run in this process, which spares each test the start of workers."""
    monkeypatch.setattr(sweeping, "_plugin_sources", lambda points: None)


def sweep(base, *grids, options=()):
    keys = {key for grid in grids for key in grid.partition("=")[0].split(",")}
    fixed = [item for item in base if item.partition("=")[0] not in keys]
    return cli("sweep", *fixed, *(f"--grid={grid}" for grid in grids), "--out", "out", *options)


def table():
    with Path("out/results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def alone(base, row, *more):
    swept = [f"{key}={value}" for key, value in row.items() if "." in key]
    shutil.rmtree("alone", ignore_errors=True)
    return train(*base, *swept, *more, f"system.threads={row['threads']}", "run.dir=alone")


def test_a_killed_sweep_goes_on_and_each_point_equals_its_run_alone(base):
    base += ["train.steps=30", "checkpoint.every=7", "guard.max_skipped_steps=3", "guard.max_rollbacks=1"]
    grids = ["optimizer.lr_scale=[1, 1e5]", SEEDS]
    command = [
        sys.executable,
        "-m",
        "isotron",
        "sweep",
        *base,
        *(f"--grid={one}" for one in grids),
        "--out=out",
    ]
    process = subprocess.Popen([*command, "--jobs=2"], stdout=subprocess.DEVNULL, start_new_session=True)
    while not list(Path("out").glob("*/checkpoints/step_*")):
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    ended = sweep(base, *grids, options=["--jobs=2"])
    assert ended.code == 0, ended.err
    rows = table()
    assert [row["status"] for row in rows] == ["finished"] * 2 + ["diverged"] * 2
    assert (
        rows[2]["reason"].endswith("rolled back 1 times (guard.max_rollbacks).") and not rows[2]["val_loss"]
    )
    assert re.search(r"100000 +0 +2 diverged", ended.out)
    for row in rows[:2]:
        assert alone(base, row).val_loss == float(row["val_loss"])
        assert_same_bits("alone", f"out/{row['run']}")
    assert len(list(Path(os.environ["ISOTRON_CACHE"]).glob("v1/tokens/*/state.json"))) == 1
    before = snapshot("out/lr_scale=100000,seed=1")
    assert "Every point of out has ended" in sweep(base, *grids).out
    assert snapshot("out/lr_scale=100000,seed=1") == before


def test_a_sweep_announces_a_stop_once_for_all_its_workers(base):
    command = [sys.executable, "-m", "isotron", "sweep", *base, "train.steps=100000", f"--grid={SEEDS}"]
    process = subprocess.Popen([*command, "--out=out", "--jobs=2"], stderr=subprocess.PIPE, text=True)
    while sum(path.stat().st_size > 0 for path in Path("out").glob("*/metrics.jsonl")) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    process.terminate()
    assert (process.communicate()[1].count("Saving after this step"), process.returncode) == (1, 75)
    assert steps_saved("out/seed=1") and steps_saved("out/seed=2")


def test_a_grid_that_gains_values_and_keys_runs_only_the_new_points(base, here):
    assert "may be noise" in sweep(base, "optimizer.lr_scale=[0.1, 1]").out
    before = snapshot("out/lr_scale=1")
    ended = sweep(base, "run.seed=[42, 7]", "optimizer.lr_scale=[0.03, 1e-1, 1.0]")
    assert "Training 4 of 6 points" in ended.out
    assert "optimizer.lr_scale=1 is the largest that was tried" in ended.out
    assert snapshot("out/lr_scale=1") == before
    assert [(row["optimizer.lr_scale"], row["run.seed"]) for row in table()[:2]] == [
        ("0.1", "42"),
        ("1.0", "42"),
    ]
    refused = sweep([*base, "optimizer.clip=0.5"], SEEDS)
    assert (refused.code, "optimizer.clip was 1, and it is now 0.5" in refused.err, len(table())) == (
        2,
        True,
        6,
    )


def test_points_of_other_lengths_share_their_constant_phase_and_equal_their_runs_alone(
    base, here, at_step, monkeypatch
):
    base += ["schedule.cooldown_steps=3", "schedule.warmup_steps=2", "optimizer.muon_momentum=0.9"]
    base += ["eval.every=2", "model.dropout=0.1", "train.steps=1"]
    taken, step = [], loop.train_step
    monkeypatch.setattr(loop, "train_step", lambda *given: taken.append(1) or step(*given))
    at_step([6], lambda: signal.raise_signal(signal.SIGTERM))
    assert sweep(base, "train.steps=[7, 11, 14]").code == 75
    assert sweep(base, "train.steps=[7, 11, 14]").code == 0
    assert len(taken) == 14 + 3 + 3
    for row in table():
        alone(base, row)
        assert_same_bits("alone", f"out/{row['run']}")
        assert history("alone") == history(f"out/{row['run']}")
    assert "already finished" in cli("train", "out/steps=7/config.yaml").out


def test_a_pause_is_no_rollback_target_and_displaces_no_checkpoint(base, here, poison):
    base += ["schedule.cooldown_steps=6", "schedule.warmup_steps=1", "optimizer.muon_momentum=0.9"]
    base += ["checkpoint.every=3", "checkpoint.keep_last=4", "guard.max_skipped_steps=1", "train.steps=1"]
    poison([6])  # The longer run comes to it first.
    assert sweep(base, "train.steps=[10, 12]").code == 0
    shorter, longer = table()
    alone(base, shorter)
    assert steps_saved("alone") == steps_saved("out/steps=10")
    poison([6])
    alone(base, longer)
    assert_same_bits("alone", "out/steps=12")
    assert longer["rollbacks"] == "1"


def test_a_folder_takes_no_other_data_and_two_sweeps_are_not_each_others_seeds(base, here):
    assert sweep(base, SEEDS).code == 0
    write_stories("other.txt", documents(seed=5))
    for change, words in (("data.train=other.txt", "on other data"), ("eval.sequences=2", "was 4")):
        assert words in sweep([*base, change], "run.seed=[3]").err
    shutil.rmtree("out/seed=1/checkpoints")
    assert "Every point" in sweep(base, SEEDS).out
    Path("out").rename("first")
    assert sweep([*base, "model.hidden_size=16"], "run.seed=[3, 4]").code == 0
    groups = Experiment(read_histories(["first", "out"])).groups
    assert [group.label for group in groups] == ["hidden_size=32", "hidden_size=16"]


def test_the_usual_betas_are_another_point_than_the_derived_ones(base, here):
    assert sweep(base, "optimizer.betas=[auto, [0.9, 0.95]]").code == 0
    stored = (isotron.load_config(path).optimizer.betas for path in Path("out").glob("*/config.yaml"))
    assert set(stored) == {(0.75, 0.995), (0.9, 0.95)}


def test_new_points_keep_the_defaults_that_the_sweep_began_with(base, here, monkeypatch):
    """At the first point's batch, today's rule gives the earlier learning rate too."""
    earlier = {"optimizer.muon_lr": 0.02, "optimizer.betas": (0.9, 0.95)}
    with monkeypatch.context() as patch:
        patch.setattr(learning_rates, "_for_the_batch", lambda config: earlier)
        assert sweep(base, "train.batch_size=[32]").code == 0
    shutil.rmtree("out/batch_size=32/checkpoints")
    assert "optimizer.betas stays [0.9, 0.95]" in sweep(base, "train.batch_size=[32, 4]").err
    assert earlier.items() <= load_config("out/batch_size=4/config.yaml").flat().items()


def test_lengths_that_derive_other_settings_share_nothing_and_say_why(base):
    listed = sweep(base, "train.steps=[100, 400]", options=["--dry-run"])
    assert "derived its own optimizer.betas, optimizer.muon_momentum, schedule.warmup_steps" in listed.err
    assert re.search(r"1 +steps=400 +400 steps", listed.out) and not Path("out").exists()


def test_one_point_runs_by_its_index_and_users_text_stays_text(base):
    grids = ['sample.prompts,log.every=[["=1+1", 2], ["../\\x1b[31m", 5]]']
    assert sweep(base, *grids, options=["--index=1"]).code == 0
    assert (table()[0]["sample.prompts"], table()[0]["status"]) == ("'=1+1", "waiting")
    assert "\x1b" not in sweep(base, *grids, options=["--index=0"]).out
    assert [row["status"] for row in table()] == ["finished"] * 2
    assert {path.parent.parent.name for path in Path().rglob("config.yaml")} == {"out"}


def test_a_point_that_fails_is_a_row_and_is_tried_again(base, here, at_step):
    at_step([2], lambda: 1 / 0)
    ended = sweep(base, SEEDS)
    assert (ended.code, [row["status"] for row in table()]) == (1, ["failed", "finished"])
    assert "ZeroDivisionError" in ended.out and "1 run failed: seed=1" in ended.err
    assert sweep(base, SEEDS).code == 0
    assert [event["kind"] for event in events("out/seed=2")].count("started") == 1


@pytest.mark.parametrize(
    ("grids", "more", "words"),
    [
        ([], [], "A sweep needs a grid"),
        (["optimizer.lr=0.1"], [], "needs a list of values"),
        (["optimizer.lrr=[1]"], [], "Did you mean optimizer.lr?"),
        (["optimizer.lr=[0.1, 1e-1]"], [], "is there twice"),
        (["optimizer.lr=[0.1, fast]"], [], "The point lr=fast cannot run"),
        (["model.num_attention_heads=[2, 5]"], [], "The point num_attention_heads=5 cannot run"),
        (["data.val=[false, absent.txt]"], [], "absent.txt"),
        (["system.tp=[1, 3]"], [], "The point tp=3 cannot run"),
        ([SEEDS, SEEDS], [], "has two grids"),
        (["run.seed,data.seed=[1, 2]"], [], "must be a list of 2"),
        ([SEEDS], ["run.seed=3"], "both an override and a grid"),
        ([SEEDS], ["--index=2"], "the points are 0 to 1"),
        ([SEEDS], ["--metric=val_los"], "no point reports val_los. Did you mean val_loss?"),
        ([SEEDS], ["--metric=test_loss", "--index=0"], "no point reports test_loss"),
        ([SEEDS], ["--metric=piqa/acc"], "no point reports piqa/acc"),
        ([SEEDS], ["eval.only=true"], "trains nothing"),
    ],
)
def test_a_bad_point_or_grid_stops_the_sweep_before_it_writes(base, grids, more, words):
    ended = sweep(base, *grids, options=more)
    assert (ended.code, words in ended.err, Path("out").exists()) == (2, True, False), ended.err


def test_the_metrics_that_a_run_reports_are_those_that_a_sweep_accepts(base, here):
    base += [f"eval.tasks={write_jsonl('quiz.jsonl', questions(2))}", "eval.train=true", "data.test_size=2"]
    assert "Did you mean quiz/acc?" in sweep(base, "run.seed=[1]", options=["--metric=quiz/ac"]).err
    assert sweep(base, "run.seed=[1]", options=["--metric=quiz/acc"]).code == 0
    (run,) = read_histories(["out"])
    assert set(run.final) == set(_possible_metrics(load_config(None, base)))


def test_a_folder_with_other_results_is_not_written_over(base):
    write_stories("out/results.csv")
    assert (sweep(base, SEEDS).code, os.listdir("out")) == (2, ["results.csv"])  # noqa: PTH208


def test_a_program_sweeps_its_own_part_and_other_tokenizers_compare_in_bits_per_byte(base, own_registry):
    program = "import isotron\nisotron.register('activation', 'squared')(lambda x: x * x)"
    exec(program, {"__name__": "__main__"})
    config = load_config(None, [*base, "model.hidden_act=squared"])
    result = isotron.sweep(config, {"train.steps": 20}, grid={"tokenizer.name": ("bytes", "bpe")}, out="out")
    by_loss, by_bits = (
        min(result.rows, key=lambda row: row[key]) for key in ("val_loss", "val_bits_per_byte")
    )
    assert by_loss is not by_bits and result.best == {"tokenizer.name": by_bits["tokenizer.name"]}
    titles = re.findall(r"<h3>(.*?) <small>", Path("out/report.html").read_text())
    assert titles[:2] == ["Final val_bits_per_byte by tokenizer.name", "Training loss, in bits per byte"]
    assert not {"Training loss", "Validation loss"} & set(titles)


@pytest.mark.parametrize(
    ("count", "keys", "jobs", "visible"),
    [
        (9, [], None, ["4", "5", "6", "7"]),
        (2, [], None, ["4,5", "6,7"]),
        (9, ["system.tp=2"], None, ["4,5", "6,7"]),
        (9, [], 5, ["4", "5", "6", "7", "4"]),
    ],
)
def test_workers_divide_the_gpus_that_the_sweep_sees(monkeypatch, count, keys, jobs, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(hardware, "pick_device", lambda name: torch.device("cuda"))
    monkeypatch.setattr(hardware, "device_count", lambda device: 4)
    allocation = Allocation.of(points := [Point({}, load_config(None, keys))] * count, jobs)
    assert [
        allocation.environment(slot)["CUDA_VISIBLE_DEVICES"] for slot in range(allocation.jobs)
    ] == visible
    assert allocation.layout(points[0]).size == len(visible[0].split(","))


def test_a_stored_sweep_is_continued(base, here):
    shutil.copytree(Path(__file__).parent.parent / "fixtures/sweep-1", "out")
    write_stories("stories.txt")
    stored = json.loads(Path("out/sweep.json").read_text())
    assert sweep([*base, "data.train=stories.txt"], "optimizer.lr_scale=[2, 0.5]").code == 0
    assert [row["run"] for row in table()] == [point["name"] for point in stored["points"]]
