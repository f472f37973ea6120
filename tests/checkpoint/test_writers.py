"""A remote has one writer and one history, and a command that is refused changes nothing."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import isotron
from isotron.checkpoint import lease
from isotron.checkpoint.remote import Remote
from isotron.training.folder import claimed
from tests.support import (
    assert_same_bits,
    cli,
    documents,
    events,
    snapshot,
    steps_saved,
    train,
    weights,
    write_stories,
)


@pytest.fixture
def saving(tiny, tmp_path):
    return [*tiny, "checkpoint.every=2", "checkpoint.keep_best=0", f"checkpoint.remote=file://{tmp_path}/far"]


@pytest.fixture
def only_there(saving):
    return [*saving, "checkpoint.remove_after_upload=true"]


def refused(*arguments):
    """Run a command that must be refused and change nothing, and return its message."""
    before, result = snapshot("."), cli("train", *arguments)
    assert result.code == 2, result.err
    assert snapshot(".") == before, result.err
    return result.err


def lease_file():
    (path,) = Path("far/writer").glob("*.json")
    return path


def as_on_another_machine(**changes):
    """Make the lease say what it would if its folder were out of this machine's reach."""
    values = json.loads(lease_file().read_text()) | {"host": "elsewhere", "folder": "/elsewhere/run"}
    lease_file().with_suffix(".new").write_text(json.dumps(values | changes))
    lease_file().with_suffix(".new").replace(lease_file())


@pytest.mark.parametrize("written_by", ["this release", "a release without leases"])
def test_a_copy_is_refused_and_can_branch_while_the_original_may_move(only_there, written_by, tmp_path):
    train(*only_there)
    if "without" in written_by:
        shutil.rmtree("far/writer")
        Path("run/.writer").unlink()
    shutil.copytree("run", "copy")
    assert "copy is another copy of that run" in refused(*only_there, "run.dir=copy", "train.steps=16")
    advice = refused("copy/config.yaml", "train.steps=16").split("branch: ")[1].split()
    assert cli("train", *advice, "train.steps=12").code == 0
    assert steps_saved("far") == [8, 10]
    Path("run").rename("moved")
    assert train(*only_there, "run.dir=moved", "train.steps=16").finished
    assert steps_saved("far") == ([8, 10] if "without" in written_by else []) + [14, 16]


@pytest.mark.parametrize("other", ["a copy on another machine", "a new folder beside it"])
def test_a_folder_that_takes_the_run_further_leaves_the_first_one_its_weights(only_there, other, caplog):
    train(*only_there)
    first = weights("far")
    if "copy" in other:
        shutil.copytree("run", "other")
        as_on_another_machine()
    assert train(*only_there, "run.dir=other", "train.steps=16").finished
    assert "stay until you remove them" in caplog.text
    assert train(*only_there, "run.dir=other", "train.steps=22").finished
    assert steps_saved("far") == [8, 10, 20, 22]
    torch.testing.assert_close(weights("far", step=10), first, rtol=0, atol=0)
    assert "run is another copy" in refused(*only_there)
    as_on_another_machine()
    assert "train.steps: was 22, is now 10" in refused(*only_there)
    assert [isotron.evaluate(name)["step"] for name in ("run", "other")] == [10, 22]
    shutil.rmtree("far/checkpoints")
    assert train(*only_there, "run.dir=anew").finished
    assert steps_saved("far") == [8, 10]


@pytest.mark.parametrize(
    "route", ["renamed", "stopped", "removed later", "removed without a lease", "cloned"]
)
def test_no_copy_takes_the_weights_that_its_original_has_only_on_the_remote(
    saving, only_there, stop_at, route, caplog
):
    if route == "stopped":
        stop_at(6)
    if "removed" in route:
        train(*saving)
    last = train(*only_there).step
    first, copy = weights("far"), "run" if route == "cloned" else "copy"
    shutil.copytree("run", "original")
    shutil.copytree("run", "copy")
    if route == "cloned":
        as_on_another_machine(folder=str(Path("run").resolve()))
    elif route == "renamed":
        Path("run").rename("renamed")
    elif route == "removed without a lease":
        shutil.rmtree("far/writer")
        shutil.rmtree("run")
    else:
        as_on_another_machine()
    if route == "removed later":  # Only the lease can tell a new folder what has happened.
        shutil.rmtree("copy")
    if route in ("renamed", "stopped"):
        assert train(*only_there, f"run.dir={copy}", "checkpoint.keep_last=1").finished
    assert train(*only_there, f"run.dir={copy}", "train.steps=16").finished
    assert caplog.text.count(f"up to step {last}, stay until you remove them") == 1
    assert steps_saved("far") == [last - 2, last, 14, 16]
    torch.testing.assert_close(weights("far", step=last), first, rtol=0, atol=0)
    assert isotron.evaluate("original")["step"] == last


def test_a_run_that_keeps_moving_leaves_few_checkpoints_and_no_folder_gets_another_s(
    only_there, stop_at, caplog
):
    stop_at(2, 4, 6, 8, 10)
    for number in range(6):
        train(*only_there, f"run.dir=run{number}", "train.steps=14", "checkpoint.keep_last=1")
        as_on_another_machine()
    assert steps_saved("far") == [2, 8, 10, 14]
    assert "last step there, 10, stays until" in caplog.text
    assert "Step 6, an earlier folder's, is no longer kept" in caplog.text
    assert [isotron.evaluate(name)["step"] for name in ("run0", "run4")] == [2, 10]
    result = cli("eval", "run2")
    assert (result.code, "the last checkpoint of this folder, is gone" in result.err) == (2, True)


def test_a_folder_from_before_leases_does_not_take_over_from_itself(only_there, caplog):
    train(*only_there)
    shutil.rmtree("far/writer")
    Path("run/.writer").unlink()
    assert train(*only_there, "train.steps=14").finished
    assert (steps_saved("far"), "takes over" in caplog.text) == ([12, 14], False)


@pytest.mark.parametrize("bad_transfers", [1, 2])
def test_bad_downloads_cost_the_first_folder_nothing(only_there, bad_transfers, monkeypatch, caplog):
    train(*only_there)
    first, left, get_file = (
        snapshot("far/checkpoints/step_000000010"),
        [bad_transfers],
        LocalFileSystem.get_file,
    )

    def cut(system, there, here):
        get_file(system, there, here)
        if "/model/" in there and left[0]:
            left[0] -= 1
            os.truncate(here, 100)

    monkeypatch.setattr(LocalFileSystem, "get_file", cut)
    changes = ["train.steps=16", "optimizer.eps=0.001", "checkpoint.allow_changes=optimizer"]
    assert train(*only_there, *changes, "run.dir=other", "checkpoint.keep_last=all").finished
    assert ("is damaged" in caplog.text, left) == (bad_transfers == 2, [0])
    assert ("Step 10 is not uploaded" in caplog.text) == (bad_transfers == 2)
    assert snapshot("far/checkpoints/step_000000010") == first
    assert isotron.evaluate("run")["step"] == 10


def test_a_kept_checkpoint_that_is_damaged_is_repaired_with_the_same_bytes(only_there):
    train(*only_there)
    first = weights("far")
    next(Path("far/checkpoints/step_000000010/model").iterdir()).write_bytes(b"")
    assert train(*only_there, "run.dir=other").finished
    torch.testing.assert_close(weights("far", step=10), first, rtol=0, atol=0)


def test_a_rollback_in_another_folder_spares_the_first_one_s_weights(only_there, poison):
    train(*only_there, "guard.max_skipped_steps=2")
    first = snapshot("far/checkpoints/step_000000010")
    poison([11, 12])
    assert train(*only_there, "guard.max_skipped_steps=2", "run.dir=other", "train.steps=14").finished
    assert "goes back to step 8" in str(events("other"))
    assert snapshot("far/checkpoints/step_000000010") == first
    assert [isotron.evaluate(name)["step"] for name in ("run", "other")] == [10, 14]


def test_a_folder_that_has_gone_its_own_way_does_not_replace_the_remote_s_history(saving, stop_at):
    stop_at(2)
    train(*saving)
    shutil.copytree("run", "other")
    as_on_another_machine()
    stop_at(4)
    train(*saving, "run.dir=other", "optimizer.eps=0.001", "checkpoint.allow_changes=optimizer")
    as_on_another_machine()
    stop_at(6)
    train(*saving, "checkpoint.remote=null")
    assert "has continued this run" in refused(*saving)


def test_a_running_writer_is_refused_and_a_dead_one_s_lease_blocks_nobody(saving, stop_at, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    train(*saving, "run.dir=calm", "checkpoint.remote=null")
    stop_at(3, 5, 7)
    train(*saving)
    lease_file().write_text(json.dumps(json.loads(lease_file().read_text()) | {"renewed": time.time()}))
    with claimed(Path("run")):
        assert "is in use by the run in" in refused(*saving, "run.dir=second")
    shutil.rmtree("run")
    assert train(*saving).step == 5
    as_on_another_machine(renewed=time.time())

    def renewing(seconds):
        as_on_another_machine(renewed=time.time())

    with monkeypatch.context() as patch:
        patch.setattr(lease.time, "sleep", renewing)
        clone = cli("train", *saving)  # It has the writer's token and inode.
        assert (clone.code, "on elsewhere" in clone.err) == (2, True)
        shutil.rmtree("run")
        result = cli("train", *saving)
    assert (result.code, "on elsewhere" in result.err, Path("run").exists()) == (2, True, False)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.5)
    as_on_another_machine(renewed=time.time() + 1e6)  # Its clock is wrong.
    assert train(*saving).step == 7
    lease_file().write_text("{")
    assert train(*saving).finished
    assert_same_bits("run", "calm")
    assert steps_saved("far") == [8, 10]


def test_a_writer_that_was_taken_for_dead_stops_before_it_changes_anything(saving, at_step, tmp_path):
    taken = []

    def take_over():
        while steps_saved("far") != [2] or not Path("far/checkpoints/step_000000002/manifest.json").exists():
            time.sleep(0.01)
        as_on_another_machine(renewed=0)
        Path("second").mkdir()
        second = lease.Lease(Remote(f"file://{tmp_path}/far"), Path("second"))
        second.inspect(None, has_checkpoints=False)
        second.take(set(), print)
        second.release()
        taken.append(snapshot("far"))

    at_step([3], take_over)
    result = cli("train", *saving, "train.steps=100000")
    assert (result.code, "has taken over" in result.err) == (1, True), result.err
    assert snapshot("far") == taken[0]
    assert steps_saved("run")[-1] == events("run")[-1]["step"] >= 4


def test_a_restart_waits_for_a_run_that_is_saving_and_is_refused_by_one_that_is_not(tiny, caplog):
    results = []
    with claimed(Path("run")):
        assert "another process is training" in refused(*tiny)
        Path("run/.stopping").touch()
        (restart := threading.Thread(target=lambda: results.append(train(*tiny)))).start()
        while restart.is_alive() and "Waiting for the last run" not in caplog.text:
            time.sleep(0.01)
    restart.join()
    assert results[0].finished


REFUSALS = (
    ("optimizer.lr=0.5", "started with other settings"),
    ("data.train=other.txt", "its tokens or weights differ"),
    ("data.train=absent.txt", "absent.txt"),
    ("tokenizer.name=chars", "tokenizer.name"),
    ("train.steps=4", "train.steps: was 10"),
    ("checkpoint.branch_from=far", "a branch needs"),
    ("system.sequence_parallel=true system.tp=4", "does not divide"),
    ("eval.tasks=absent.jsonl", "absent.jsonl"),
    ("log.benchmark_csv=other.txt", "not a benchmark"),
    ("eval.only=true data.val=false checkpoint.allow_changes=data", "there is no validation data"),
    ("model.intermediate_size=8 checkpoint.allow_changes=model", "in another shape"),
)


@pytest.mark.parametrize("folder", ["current", "behind its remote", "damaged", "lost"])
def test_a_command_that_is_refused_changes_nothing_here_or_there(saving, stop_at, folder):
    write_stories("other.txt", documents(seed=1))
    saving = [*saving, "run.dir=runs/deep/run"]
    stop_at(3, 7)
    train(*saving)
    shutil.copytree("runs", "earlier")
    train(*saving)
    if folder == "damaged":
        next(Path("runs/deep/run/checkpoints/step_000000007/model").iterdir()).write_bytes(b"")
    elif folder != "current":
        shutil.rmtree("runs")
    if folder == "behind its remote":
        Path("earlier").rename("runs")
    for overrides, words in REFUSALS:
        assert words in refused(*saving, *overrides.split())
    before = snapshot(".")
    assert cli("train", *saving, "eval.only=true").code == 0
    assert snapshot(".") == before
    assert train(*saving).finished


def test_a_new_run_that_is_refused_leaves_no_folder_here_or_there(saving):
    for overrides in ("data.train=absent.txt", "eval.tasks=absent.jsonl", "data.sequence_length=1000000"):
        refused(*saving, "run.dir=runs/deep/run", overrides)
