import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml

import isotron
from isotron import InputError
from isotron.config import Config
from isotron.config.presets import PRESETS
from tests.support import (
    assert_same_bits,
    documents,
    history,
    metrics,
    steps_saved,
    train,
    weights,
    write_stories,
)


def start(*overrides):
    command = [sys.executable, "-m", "isotron", "train", *overrides]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.0005)


def test_a_run_killed_at_random_moments_and_during_saves_ends_with_the_same_bits(tiny):
    settings = [
        *tiny,
        "tokenizer.name=bpe",
        "model.dropout=0.2",
        "system.micro_batch_size=3",
        "train.steps=150",
    ]
    settings += ["checkpoint.every=3", "eval.every=20", "sample.every=50", "sample.tokens=4"]
    draw, torn_saves = random.Random(0), 0
    for attempt in range(4):
        before = max(steps_saved("run"), default=0)
        with start(*settings) as process:
            wait_for(lambda before=before: max(steps_saved("run"), default=0) > before, process)
            if attempt % 2:
                time.sleep(draw.uniform(0, 0.1))
            else:
                wait_for(lambda: any(Path("run/checkpoints").glob(".step_*")), process)
            process.kill()
        torn_saves += any(Path("run/checkpoints").glob(".step_*"))
    assert torn_saves
    assert train(*settings).finished
    train(*settings, "run.dir=calm")
    assert_same_bits("run", "calm")
    assert history("run") == history("calm")
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == sorted(
        path.name for path in Path("calm/checkpoints").iterdir()
    )


def test_ctrl_c_saves_and_exits_75(tiny):
    with start(*tiny, "train.steps=100000", "checkpoint.every=0", "eval.every=0") as process:
        wait_for(
            lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size, process
        )
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    assert process.returncode == 75
    assert steps_saved("run") == [metrics("run")[-1]["step"]]
    assert "The same command resumes" in output


@pytest.mark.parametrize(
    "variant",
    [
        ["optimizer.name=adamw", "model.family=gpt2", "system.precision=fp16"],
        ["optimizer.name=sgd", "optimizer.momentum=0.9", "tokenizer.name=chars"],
        ["system.compile=true", "system.recompute=block"],
        ["data.stages=[{start_step: 5, train: [{path: b, weight: 2, stream: true}, {path: c, weight: 1}]}]"],
    ],
    ids=["fp16", "sgd", "compiled", "stages and a stream"],
)
def test_a_stopped_run_resumes_to_the_same_bits(tiny, stop_at, variant):
    write_stories("b", documents(seed=1))
    write_stories("c", documents(seed=2))
    settings = [*tiny, "model.dropout=0.1", *variant]
    train(*settings, "run.dir=calm")
    stop_at(3, 4, 7)
    assert [train(*settings).step for _ in range(4)] == [3, 4, 7, 10]
    assert_same_bits("run", "calm")
    assert history("run") == history("calm")


def test_a_run_resumes_after_it_and_its_data_have_moved_and_the_cache_is_gone(
    tiny, stories, stop_at, monkeypatch
):
    train(*tiny, "tokenizer.name=bpe", "run.dir=calm")
    stop_at(4)
    train(*tiny, "tokenizer.name=bpe")
    shutil.move("run", "moved")
    monkeypatch.setenv("ISOTRON_CACHE", str(Path("new cache").absolute()))
    assert isotron.train(
        isotron.load_config("moved/config.yaml", [f"data.train={shutil.copy(stories, 'copy.md')}"])
    ).finished
    assert_same_bits("moved", "calm")


def test_auto_values_are_reused_and_the_way_a_run_executes_may_change(tiny, stop_at):
    stop_at(3, 6)
    train(*tiny, "system.threads=1", "system.micro_batch_size=2")
    train(*tiny)
    assert "threads=1" in yaml.safe_load(Path("run/config.yaml").read_text())["isotron_run"]["auto_gave"]
    assert train(*tiny, "system.micro_batch_size=4", "system.recompute=block", "log.every=2").finished


@pytest.mark.parametrize(
    "change",
    [
        "optimizer.lr=0.5",
        "run.seed=1",
        "train.steps=8",
        "train.batch_size=2",
        "data.train=b.txt",
        "tokenizer.name=chars",
        "data.val=false",
    ],
)
def test_a_change_to_what_is_learned_is_refused_until_it_is_allowed(tiny, stop_at, change, caplog):
    write_stories("b.txt", documents(seed=1))
    stop_at(3)
    train(*tiny)
    key, before = change.partition("=")[0], {path: path.read_bytes() for path in Path("run").rglob("*.*l")}
    with pytest.raises(InputError, match=f"\n  {key}: "):
        train(*tiny, change)
    assert before == {path: path.read_bytes() for path in before}
    assert train(*tiny, change, f"checkpoint.allow_changes=[{key}, data.train]").finished
    assert f"{key} changes, as allowed" in caplog.text


def test_a_longer_run_keeps_the_schedules_bounds_and_a_finished_one_does_nothing(tiny, caplog, capsys):
    train(*tiny, "optimizer.lr=0.01")
    lines = Path("run/metrics.jsonl").read_text()
    assert train(*tiny, "optimizer.lr=0.01").finished
    assert "already finished" in capsys.readouterr().out
    assert Path("run/metrics.jsonl").read_text() == lines
    train(*tiny, "optimizer.lr=0.01", "train.steps=13")
    assert [line["lr"] for line in metrics("run")[10:]] == pytest.approx([0.001] * 3)
    assert "the learning rate continues at 0.001" in caplog.text


def test_a_learned_position_table_can_be_cropped_and_not_grown(tiny):
    frozen = [*tiny, "model.family=gpt2", "optimizer.lr=0", "checkpoint.allow_changes=[model, data]"]
    train(*frozen)
    table = weights("run")["embed_positions.weight"]
    with pytest.raises(InputError, match="cannot grow"):
        train(*frozen, "train.steps=12", "model.max_position_embeddings=32")
    train(*frozen, "train.steps=12", "model.max_position_embeddings=8", "data.sequence_length=8")
    assert torch.equal(weights("run")["embed_positions.weight"], table[:8])


def test_a_runs_own_config_derives_again_what_auto_gave_on_other_hardware(tiny, stop_at, monkeypatch):
    stop_at(3)
    train(*tiny)
    monkeypatch.setattr("isotron.hardware.describe", lambda device: "another machine")
    monkeypatch.setattr("isotron.hardware.default_threads", lambda: 3)
    path = Path("run/config.yaml")
    path.write_text(path.read_text().replace("micro_batch_size: 4", "micro_batch_size: 2"))
    assert isotron.train(isotron.load_config(path)).finished
    system = isotron.load_config(path, ["run.dir=other"]).system
    assert (system.threads, system.micro_batch_size, system.precision) == (3, 2, "fp32")


def with_other_defaults(monkeypatch, **defaults):
    """Change the schema and a preset, as a later release might."""
    for key, value in defaults.items():
        name, field = key.split("__")
        section = type(getattr(Config(), name))
        monkeypatch.setattr(section.model_fields[field], "default", value)
        section.model_rebuild(force=True)
        monkeypatch.setattr(Config.model_fields[name], "default", section())
    Config.model_rebuild(force=True)
    monkeypatch.setitem(PRESETS["recurrent-tiny"], "rope_theta", 50.0)


@pytest.fixture
def upgrade():
    with pytest.MonkeyPatch.context() as patch:
        yield partial(with_other_defaults, patch)
    for section in [*(type(section) for _, section in Config()), Config]:
        section.model_rebuild(force=True)


@pytest.mark.parametrize("folder", ["kept", "lost"])
def test_after_an_upgrade_the_same_command_keeps_the_stored_run_s_defaults(
    tiny, stop_at, upgrade, folder, tmp_path, caplog
):
    command = [*(word for word in tiny if "num_hidden_layers" not in word), "model.preset=recurrent-tiny"]
    command += ["checkpoint.every=2", "checkpoint.allow_changes=optimizer"]
    train(*command, "run.dir=calm")
    command += [f"checkpoint.remote=file://{tmp_path}/far"]
    stop_at(3, 6)
    train(*command, "sample.tokens=5")
    upgrade(
        run__seed=1,
        optimizer__weight_decay=0.5,
        optimizer__clip=None,
        schedule__min_lr_ratio=0.0,
        data__val_from="end",
        model__dropout=0.1,
        checkpoint__keep_last=1,
        eval__every=1,
    )
    assert isotron.load_config(None, command).optimizer.weight_decay == 0.5
    for _ in range(2):
        if folder == "lost":
            shutil.rmtree("run")
        train(*command)
    assert_same_bits("run", "calm")
    assert (history("run"), steps_saved("run")[-2:]) == (history("calm"), [8, 10])
    assert "optimizer.weight_decay stays 0.1, as in the stored run. A new run would have 0.5." in caplog.text
    assert isotron.load_config("run/config.yaml").sample.tokens == 64
    with pytest.raises(InputError, match=r"run\.seed: was 42, is now 1"):
        train(*command, "run.seed=1")
