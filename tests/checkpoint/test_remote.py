"""Checkpoints on a real S3 server, and on a plain file system."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import s3fs

import isotron
from isotron import outside
from isotron.report.history import read_histories
from tests.store import s3_store
from tests.support import assert_same_bits, cli, events, history, metrics, steps_saved, train


@pytest.fixture(scope="module")
def server():
    with s3_store() as store:
        yield store


@pytest.fixture
def store(server, monkeypatch):
    monkeypatch.setenv("ISOTRON_RETRY_SECONDS", "0.2")
    monkeypatch.setattr(outside, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(outside, "LONGEST_PAUSE", 0.01)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    server.down, server.refused, server.puts, server.limited = False, 0, [], 0
    server.files.invalidate_cache()
    for name in server.files.find("bucket"):
        server.files.rm_file(name)
    return server


@pytest.fixture
def saving(tiny):
    return [*tiny, "checkpoint.every=2", "checkpoint.keep_best=0", "checkpoint.remote=s3://bucket/a"]


@pytest.mark.parametrize("url", ["s3://bucket/a", "file://{}/elsewhere"])
def test_a_fresh_machine_resumes_from_the_url_alone(saving, store, stop_at, url, tmp_path):
    url = url.format(tmp_path)
    train(*saving, "checkpoint.remote=null", "run.dir=calm")
    stop_at(5)
    train(*saving, f"checkpoint.remote={url}")
    shutil.rmtree("run")
    assert cli("train", f"checkpoint.remote={url}").code == 0
    assert_same_bits("run", "calm")
    assert history("run") == history("calm")
    assert [event["kind"] for event in events("run")][-2:] == ["resumed", "finished"]


def test_a_remote_and_the_datas_new_place_resume_with_the_stored_settings(saving, stories, stop_at, tmp_path):
    remote, own = (
        f"checkpoint.remote=file://{tmp_path}/elsewhere",
        ["checkpoint.keep_last=all", "optimizer.eps=1e-6"],
    )
    train(*saving, *own, "checkpoint.remote=null", "run.dir=calm")
    stop_at(3, 7)
    train(*saving, *own, remote)
    shutil.rmtree("run")
    moved = [remote, f"data.train={shutil.copy(stories, 'moved.txt')}", "run.dir=new"]
    assert [cli("train", *moved).code for _ in range(2)] == [75, 0]
    assert_same_bits("new", "calm")
    assert set(steps_saved("elsewhere")) >= {2, 4, 6, 8, 10}
    assert (
        cli("train", f"{remote}-empty", *moved[1:-1], "system.time_limit=0.001", "eval.sequences=1").code
        == 75
    )


def test_an_outage_in_the_middle_of_an_upload_is_outlasted_and_the_marker_goes_last(saving, store, caplog):
    def mend():
        while store.refused < 6:
            time.sleep(0.01)
        store.down = False

    store.fail_at = "optimizer/"
    threading.Thread(target=mend, daemon=True).start()
    assert train(*saving, "checkpoint.remove_after_upload=true", "checkpoint.upload_concurrency=1").finished
    assert "An upload to s3://bucket/a failed" in caplog.text
    assert "work again" in caplog.text
    assert (store.steps("a"), steps_saved("run")) == ([8, 10], [])
    assert {name.split("/")[3] for name in store.files.find("bucket/a/checkpoints")} == {
        "step_000000008",
        "step_000000010",
    }
    assert [path for path in store.puts if "step_000000010" in path][-1].endswith("/manifest.json")
    for model in ("run", "s3://bucket/a", "s3://bucket/a/checkpoints/step_000000008"):
        assert isotron.evaluate(model)["step"] == (8 if model.endswith("8") else 10)


def test_nothing_local_is_removed_while_the_store_is_down_and_the_same_command_catches_up(saving, store):
    given = [*saving, "checkpoint.remove_after_upload=true", "checkpoint.upload_retry_minutes=0"]
    store.fail_at = "step_"
    result = cli("train", *given)
    assert (result.code, "upload keeps failing" in result.err) == (75, True), result.err
    assert steps_saved("run")[-2:] == [8, 10]
    store.down = False
    assert store.steps("a") == []
    assert train(*given, "checkpoint.upload_retry_minutes=1").finished
    assert (store.steps("a"), steps_saved("run")) == ([8, 10], [])


@pytest.mark.parametrize("damage", ["altered", "missing", "unmarked"])
def test_a_damaged_or_unfinished_upload_is_passed_over_and_made_again(saving, store, damage, caplog):
    train(*saving)
    shutil.move("run", "calm")
    folder = "bucket/a/checkpoints/step_000000010"
    (name,) = store.files.find(f"{folder}/model")
    if damage == "altered":
        store.files.pipe_file(name, store.files.cat_file(name)[:-4] + b"else")
    else:
        store.files.rm_file(name if damage == "missing" else f"{folder}/manifest.json")
    train(*saving)
    assert ("step_000000010 is damaged" in caplog.text) == (damage != "unmarked")
    assert_same_bits("run", "calm")
    assert (
        store.files.cat_file(name)
        == next(Path("run/checkpoints/step_000000010/model").iterdir()).read_bytes()
    )


def test_the_best_and_the_permanent_stay_in_both_places(saving, store):
    rising = [
        "optimizer.name=sgd",
        "optimizer.lr=30",
        "guard.divergence_loss=0",
        "schedule.warmup_steps=10",
        "schedule.warmup_start=0",
        "eval.every=1",
    ]
    train(
        *saving,
        *rising,
        "checkpoint.keep_best=1",
        "checkpoint.keep_last=1",
        "checkpoint.permanent_every=7",
        "checkpoint.initial=true",
    )
    best = min(history("run")[1], key=lambda line: line["val_loss"])["step"]
    assert best < 7
    assert store.steps("a") == steps_saved("run") == [0, best, 7, 10]


def test_a_remote_that_cannot_be_this_runs_is_refused_and_left_alone(saving, store):
    train(*saving)
    train(*saving, "run.dir=other", "checkpoint.remote=null", "train.steps=2")
    puts = len(store.puts)
    for overrides, words in (
        (["run.dir=other"], "holds another run"),
        (["run.dir=new", "optimizer.lr=0.5"], "started with other settings"),
        (["run.dir=new", "checkpoint.branch_from=run"], "a branch needs"),
        (["run.dir=new", "checkpoint.remote=nonsense://a"], "cannot be opened"),
        (["run.dir=new", "checkpoint.remote=s3://absent/a"], "cannot be used"),
    ):
        result = cli("train", *saving, *overrides)
        assert (result.code, words in result.err, Path("new").exists()) == (2, True, False), result.err
    assert not [path for path in store.puts[puts:] if path.startswith("/bucket")]


def test_without_the_store_a_run_goes_on_only_from_a_checkpoint_of_its_own(saving, store, stop_at, caplog):
    stop_at(3, 6)
    train(*saving)
    store.down = True
    assert cli("train", *saving, "run.dir=new").code == 75
    assert train(*saving, "checkpoint.upload_retry_minutes=0").step == 6
    assert "The run resumes from its own folder" in caplog.text


def test_every_reader_of_a_remote_waits_as_the_store_asks_and_exits_75_if_it_stays_out(
    saving, store, monkeypatch, caplog
):
    train(*saving, "checkpoint.remove_after_upload=true", "train.steps=2")
    store.down = True
    for command in (
        ["train", *saving],
        ["eval", "run"],
        ["eval", "s3://bucket/a"],
        ["report", "s3://bucket/a"],
    ):
        result = cli(*command)
        assert (result.code, "s3://bucket/a cannot be reached" in result.err) == (75, True), result.err
    store.down, store.limited = False, 1
    monkeypatch.setenv("ISOTRON_RETRY_SECONDS", "30")
    assert isotron.evaluate("run")["step"] == 2
    assert "Trying again in 1 s, as the server asks" in caplog.text
    next(Path(os.environ["ISOTRON_CACHE"]).glob("v1/checkpoints/*/step_*/model/*")).write_bytes(b"")
    assert isotron.evaluate("run")["step"] == 2
    assert "It is downloaded again" in caplog.text


def test_a_rollback_fetches_the_checkpoint_that_only_the_remote_has(saving, store, poison):
    poison(range(7, 9))
    given = [*saving, "guard.max_skipped_steps=2", "checkpoint.every=4"]
    train(*given, "checkpoint.remote=null", "run.dir=calm")
    poison(range(7, 9), wait=lambda: steps_saved("run") == [] and store.steps("a") == [4])
    train(*given, "checkpoint.remove_after_upload=true")
    assert history("run") == history("calm")


def test_a_checkpoint_of_a_skipped_step_is_uploaded_before_it_is_removed(saving, store, poison):
    poison([4])
    train(*saving, "checkpoint.remove_after_upload=true", "checkpoint.permanent_every=4")
    assert (store.steps("a"), steps_saved("run")) == ([4, 8, 10], [])


def test_a_folder_whose_checkpoints_are_elsewhere_never_starts_anew_or_takes_another_run(
    saving, store, stop_at
):
    train(*saving, "run.dir=other", "checkpoint.remote=s3://bucket/b")
    stop_at(3)
    train(*saving, "checkpoint.remove_after_upload=true")
    lines, here = Path("run/metrics.jsonl").read_text(), Path("run").absolute()
    store.files.pipe_file("bucket/theirs/latest.txt", b"7")
    for url, words in (
        ("null", "lies only in s3://bucket/a"),
        ("s3://bucket/mistyped", "lies only in s3://bucket/a"),
        ("s3://bucket/b", "holds another run"),
        ("s3://bucket/theirs", "holds nanotron's checkpoints"),
        (f"file://{here}", "is run.dir itself"),
    ):
        result = cli("train", *saving, f"checkpoint.remote={url}")
        assert (result.code, words in result.err) == (2, True), result.err
    assert Path("run/metrics.jsonl").read_text() == lines
    assert train(*saving).finished


def test_a_rollback_takes_what_it_undoes_off_the_remote(saving, store, poison):
    poison([6, 7, 8], wait=lambda: bool(store.steps("a")))
    assert train(*saving, "guard.max_skipped_steps=3", "checkpoint.keep_last=all").finished
    shutil.rmtree("run")
    assert [
        isotron.load_model(f"s3://bucket/a/checkpoints/step_{step:09d}").stored.checkpoint.manifest.rollbacks
        for step in store.steps("a")
    ] == [0, 1, 1, 1, 1]


def test_report_and_peek_read_a_run_from_its_remote_alone(saving, store, poison):
    poison([5, 6])
    train(*saving, "guard.max_skipped_steps=2")
    assert metrics("run", "rollback")
    local = cli("peek", "run/config.yaml", "--step", 7, "--json").out
    Path("run").rename("moved")
    assert cli("peek", "checkpoint.remote=s3://bucket/a", "--step", 7, "--json").out == local != ""
    assert cli("report", "s3://bucket/a", "moved").code == 0
    there, here = read_histories(["s3://bucket/a", "moved"])
    assert (there.name, there.status, there.lines) == ("a", "finished", here.lines)
    assert not Path("run").exists()
    for arguments, words in (
        (["peek", "s3://bucket/a"], "as checkpoint.remote=s3://bucket/a"),
        (["peek", "checkpoint.remote=s3://bucket/b"], "s3://bucket/b holds no run"),
        (["report", "s3://bucket/b"], "s3://bucket/b holds no run"),
    ):
        result = cli(*arguments)
        assert (result.code, words in result.err) == (2, True), result.err


def test_a_second_signal_ends_the_wait_for_an_upload_that_hangs(saving, store):
    # A place of its own, since the server ends the hanging requests after this test.
    endless = [*saving, "train.steps=100000", "checkpoint.remote=s3://bucket/hanging"]
    command = [sys.executable, "-m", "isotron", "train", *endless]
    store.flowing.clear()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert store.stalled.wait(120)
            process.send_signal(signal.SIGTERM)
            assert any("Waiting for the upload" in line for line in process.stderr)
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 75
            assert "ended by a second signal" in process.stderr.read()
            assert (bool(steps_saved("run")), store.steps("hanging")) == (True, [])
        finally:
            process.kill()
            store.flowing.set()
