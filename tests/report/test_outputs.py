"""Trackers with their real clients, the formats of other tools, and the HTML report."""

import csv
import html
import json
import math
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from isotron.config import Config
from isotron.report import trackers
from isotron.report.experiment import Experiment
from isotron.report.history import History
from isotron.report.plots import plots
from tests.support import cli, metrics, settings, train

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\">**b**"


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 * (-at % 2**15 < 7)
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_weights_and_biases_gets_metrics_config_and_samples_as_one_run(tiny, stop_at):
    import wandb

    given = [*tiny, "log.wandb=tests", "sample.every=5", "sample.tokens=3", "sample.prompts=[Once]"]
    stop_at(6)
    train(*given), train(*given)
    wandb.teardown()
    files = sorted(Path("run/wandb").glob("offline-run-*/run-*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    assert {record.run.run_id for record in records if record.HasField("run")} == {
        Path("run/.id").read_text()
    }
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == [
        (line["step"], line["loss"]) for line in metrics("run")
    ]
    assert any('"hidden_size":32' in item.value_json for record in records for item in record.config.update)
    tables = [json.loads(path.read_text())["data"] for path in Path("run/wandb").rglob("*.table.json")]
    assert max(tables, key=len) == [[line["step"], "Once", line["text"]] for line in metrics("run", "sample")]


def test_weights_and_biases_cannot_keep_a_stopped_run_from_exiting(tiny, stop_at, monkeypatch):
    import wandb

    limits, released, ended, finish = [], threading.Event(), threading.Event(), wandb.Run.finish

    def hanging(run):
        limits.append(run.settings.finish_timeout)
        released.wait(120)
        finish(run)
        wandb.teardown()  # Its service can hang if this overlaps the finish.
        ended.set()

    monkeypatch.setattr(wandb.Run, "finish", hanging)
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0.2)
    stop_at(2)
    result = cli("train", *tiny, "log.wandb=tests")
    released.set()
    ended.wait(30)
    assert (result.code, limits, "Weights & Biases has not finished" in result.err) == (75, [0.2], True)


def test_tensorboard_shows_each_step_once_after_steps_ran_again(tiny):
    given = [
        *tiny,
        "log.tensorboard=true",
        "checkpoint.every=4",
        "sample.every=10",
        f"sample.prompts={json.dumps([HOSTILE[:15]])}",
    ]
    train(*given)
    shutil.rmtree("run/checkpoints/step_000000010")
    train(*given)
    board = EventAccumulator("run/tensorboard").Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == [
        (line["step"], pytest.approx(line["loss"])) for line in metrics("run")
    ]
    (tag,) = board.Tags()["tensors"]
    assert board.Tensors(tag)[-1].tensor_proto.string_val[0].startswith(b"    </script>")


@pytest.mark.parametrize("method", ["__init__", "write", "close"])
def test_a_trackers_failure_never_ends_training(tiny, monkeypatch, caplog, method):
    monkeypatch.setattr(trackers._TensorBoard, method, lambda *_: 1 / 0)
    assert train(*tiny, "log.tensorboard=true").finished
    assert caplog.text.count("TensorBoard has failed (ZeroDivisionError") == 1


def test_results_merge_into_neuronxs_file_with_a_moving_average(tiny, stop_at):
    Path("run").mkdir()
    Path("run/results.json").write_text(
        '{"theirs": {"parameters": {"Kept": 1}, "metrics": [{"MetricName": "Old"}]}}'
    )
    stop_at(8)
    for _ in range(3):
        train(*tiny, "train.steps=40", "log.every=4")
    results, lines = json.loads(Path("run/results.json").read_text())["theirs"], metrics("run")
    assert {"Kept": 1, "Model": "qwen3", "World size": 1, "Total steps": 40, "Seed": 42}.items() <= results[
        "parameters"
    ].items()
    seconds = [line["step_seconds"] for line in lines]
    rates = [4 * len(part := seconds[max(0, end - 3) : end]) / sum(part) for end in range(1, 11)]
    assert {metric["MetricName"]: metric.get("MeasuredValue") for metric in results["metrics"]} == {
        "Old": None,
        "Final loss": lines[-1]["loss"],
        "Time to train": pytest.approx(4 * sum(seconds) / 60, abs=1e-4),
        "Average throughput": pytest.approx(sum(rates[3:]) / 7, abs=1e-4),
        "Peak throughput": pytest.approx(max(rates)),
    }
    assert len(results["metrics"]) == 5


def test_the_benchmark_csv_has_nanotrons_columns_and_no_formula(tiny):
    for _ in range(2):
        assert cli("train", *tiny, "run.dir==cmd()", "log.benchmark_csv=b.csv").code == 0
    rows = list(csv.DictReader(Path("b.csv").read_text().splitlines()))
    assert list(rows[0])[:12] == [
        "job_id",
        "name",
        "nodes",
        "seq_len",
        "mbs",
        "batch_accum",
        "gbs",
        "mTFLOPs",
        "hTFLOPs",
        "tok/s/gpu",
        "Mem Alloc (GB)",
        "Mem Res (GB)",
    ]
    assert [(row["name"], row["gbs"], row["seq_len"]) for row in rows] == [("'=cmd()", "4", "16")] * 2
    assert not Path("=cmd()/checkpoints").exists()
    train(*tiny)
    assert cli("generate", "run", "--tokens", 5, "--benchmark-csv", "g.csv").code == 0
    (row,) = csv.DictReader(Path("g.csv").read_text().splitlines())
    assert float(row["Bandwidth (GB/s)"]) == pytest.approx(
        4 * int(rows[0]["Total Params"]) * float(row["tok/s/gpu"]) / 1e9, abs=0.01
    )
    assert cli("generate", "run", "--benchmark-csv", "run/config.yaml").code == 2


def test_a_window_is_profiled_and_layers_norms_add_up(tiny):
    train(*tiny, "profile.start=[3,8]", "profile.steps=2", "log.grad_norms=true")
    for first in (3, 8):
        trace = Path(f"run/profile/step_{first:09d}.pt.trace.json").read_text()
        assert sorted(set(re.findall(r"ProfilerStep#(\d+)", trace))) == [str(first), str(first + 1)]
        assert "aten::mm" in trace
    for line in metrics("run"):
        assert list(line["grad_norms"]) == ["embed_tokens", "layers.0", "layers.1", "norm"]
        assert math.hypot(*line["grad_norms"].values()) == pytest.approx(line["grad_norm"], rel=1e-5)
        assert 0 < line["data_wait_seconds"] < line["step_seconds"]


def test_the_log_level_decides_what_is_printed(tiny):
    found = {
        level: cli(
            "train",
            *(item for item in tiny if "run.dir" not in item),
            "optimizer.momentum=0.5",
            f"run.dir={level}",
            f"log.level={level}",
        )
        for level in ("debug", "warning", "error")
    }
    assert "Saved debug/checkpoints" in found["debug"].err
    assert (found["warning"].out, found["warning"].err.startswith("note: ")) == ("", True)
    assert found["error"].out + found["error"].err == ""
    assert "optimizer.momentum has no effect" in Path("error/events.jsonl").read_text()


@pytest.fixture
def page(tiny, stories, stop_at, poison):
    stage = json.dumps([{"name": HOSTILE, "start_step": 6, "train": str(stories)}])
    given = [
        *tiny,
        *settings("family=qwen3_moe"),
        f"data.stages={stage}",
        "sample.every=5",
        "sample.tokens=2",
        f"sample.prompts={json.dumps([HOSTILE])}",
    ]
    poison([2])
    stop_at(4)
    train(*given, "run.dir=<i>a"), train(*given, "run.dir=<i>a"), train(*tiny, "optimizer.lr=0.0123")
    assert cli("report", "<i>a", "run", "--out", "page.html").code == 0
    return Path("page.html")


def test_a_report_has_everything_as_text_and_writes_over_nothing_else(page):
    text = page.read_text()
    for words in (
        "Validation loss",
        "Gradient norm",
        "Learning rate",
        "Tokens a second",
        "Load by expert of &lt;i&gt;a",
    ):
        assert f"<h3>{words} " in text
    assert re.search(r"optimizer.lr</td>.*0.0123", text)
    assert '"hovertemplate": "restart' in text
    assert '"hovertemplate": "skipped' in text
    assert HOSTILE in html.unescape(text)
    assert "<img src=x" not in text
    assert cli("report", "run", "--out", page).code == 0
    assert cli("report", "run", "--out", "run/config.yaml").code == cli("report", ".").code == 2


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_every_plot_and_runs_nothing_of_the_users(page, tmp_path):
    options = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
    ]
    options += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path}/browser"]
    options += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.run(
        ["chromium", *options, "--dump-dom", page.absolute().as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    ).stdout
    assert shown.count('class="plot js-plotly-plot"') == page.read_text().count('<div class="plot">') > 8
    assert "<title>&lt;i&gt;a, run" in shown
    assert re.search(r'class="legendtext"[^>]*>&lt;i&gt;a: family=qwen3_moe<', shown)


def test_a_layers_gradient_norm_of_one_is_drawn_and_only_zero_is_a_gap():
    lines = [
        {"kind": "train", "step": step, "grad_norms": {"norm": norm}}
        for step, norm in enumerate([10.0, 1.0, 0.0, None], 1)
    ]
    (plot,) = plots(Experiment([History("run", Config(), lines, [])]))
    assert plot.traces[0]["z"] == [[1, 0, None, None]]
