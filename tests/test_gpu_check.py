"""`make gpu-check` measures, reports and keeps its time limits, as far as a CPU can show."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.gpu import speed
from benchmarks.gpu.measure import OUT_OF_MEMORY, Measurement
from benchmarks.gpu.stage import ROOT, Exit, Options, Stage


@pytest.fixture
def stage(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    return Stage("trial", Options(tmp_path / "out", "cpu", tiny=True), tmp_path)


def report():
    return Path("out/report.md").read_text()


def test_a_trainer_is_measured_profiled_and_reported(stage):
    plain = "isotron", "system.kernels=false", "system.compile=false", "system.threads=1"
    (found,) = speed.compare(stage, speed.QWEN3, speed.Trainer("ours", plain, 300)).values()
    assert not stage.failures
    attention, mlp, head, scores = 64 * (64 + 32 + 32 + 64), 3 * 64 * 256, 257 * 64, 2 * 64 * 32 // 2
    assert found.flops_per_token == 6 * (2 * (attention + mlp + scores) + head)
    assert found.flops_per_token_unmasked == 6 * (2 * (attention + mlp + 2 * scores) + head)
    assert speed.mfu(
        replace(found, peak_flops=4 * found.tokens_per_second * found.flops_per_token)
    ) == pytest.approx(0.25)
    assert f"| ours | {found.tokens_per_second:,.0f} |" in report()
    assert f"`{found.kernels[0][0][:20]}" in report()
    recorded = json.loads(Path("out/results.jsonl").read_text().splitlines()[-1])
    assert recorded["tokens_per_second"] == found.tokens_per_second


def test_our_rate_is_set_against_the_faster_peer(stage):
    rates = zip((speed.MUON, speed.ADAMW, *speed.PEERS), (90, 120, 50, 100), strict=True)
    speed.say_lead(stage, {trainer: Measurement(rate, 0, 1, 1, None, 0, 0, 0, []) for trainer, rate in rates})
    muon, adamw = report().splitlines()
    assert "MISSED" in muon and "0.90 times" in muon
    assert "met" in adamw and "1.20 times" in adamw


def test_a_peer_that_does_not_fit_halves_its_micro_batch_and_ours_fails(stage, monkeypatch):
    tried = []

    def run(*arguments, seconds):
        tried.append(arguments[-1])
        return Exit(0 if arguments[-1] == "micro_batch=2" else OUT_OF_MEMORY, 1.0, "")

    monkeypatch.setattr(stage, "run", run)
    stage.options = replace(stage.options, tiny=False)
    speed.compare(stage, speed.QWEN3, speed.MUON, speed.PEERS[0])
    assert tried == ["isotron", "blocks", "micro_batch=4", "micro_batch=2"]
    assert stage.failures == [f"{speed.QWEN3}, {speed.MUON.label}"]


def test_a_stuck_part_and_a_failed_one_are_reported_and_the_rest_go_on(stage):
    def work(stage):
        stage.check_exit("stuck", stage.run("-c", "import signal; signal.pause()", seconds=0.2))
        stage.check_exit("broken", stage.run("-c", "raise SystemExit('the reason')"))
        stage.check_exit("sound", stage.run("-c", "pass"))

    assert "FAILED (stuck; broken)" in stage.perform(work, "a machine")
    assert all(words in report() for words in ("stuck (out of time", "the reason", "ok: sound"))


def test_without_a_gpu_it_exits_2_and_says_so():
    command, env = [sys.executable, "-m", "benchmarks.gpu"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 2
    assert "finds no CUDA device" in done.stderr
