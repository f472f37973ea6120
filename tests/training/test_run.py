import math
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import isotron
from isotron import InputError, IsotronError
from isotron.training.folder import claimed
from tests.support import (
    assert_same_bits,
    batches,
    documents,
    metrics,
    plan,
    relative_error,
    steps_saved,
    train,
    weights,
    write_stories,
)


def assert_same_run(first, second):
    """The promise for another layout: loss to 1e-4, and gradient norm and weights to 1e-3."""
    for ours, theirs in zip(metrics(first), metrics(second), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
    for name, weight in weights(first).items():
        assert relative_error(weight, weights(second)[name]) < 1e-3, name


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_the_loss_falls_and_the_micro_batch_changes_nothing(tiny, optimizer):
    for size in (4, 3, 1):
        train(*tiny, f"optimizer.name={optimizer}", f"system.micro_batch_size={size}", f"run.dir=by{size}")
    assert metrics("by4")[-1]["loss"] < metrics("by4")[0]["loss"] - 0.1
    assert_same_run("by3", "by4")
    assert_same_run("by1", "by4")


@pytest.mark.slow
def test_a_compiled_run_is_the_same_run(tiny):
    masked = [*tiny, "data.mask_documents=true"]
    train(*masked, "run.dir=eager")
    train(*masked, "system.compile=true", "system.recompute=selective")
    assert "compile: true" in Path("run/config.yaml").read_text()
    assert_same_run("run", "eager")


def test_a_missing_compiler_falls_back_and_says_so(tiny, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert train(*tiny, "system.compile=true").finished
    assert "no-such-compiler is not installed" in caplog.text
    assert "compile: false" in Path("run/config.yaml").read_text()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_runs_follow_fp32_and_keep_fp32_weights(tiny, precision):
    exact = train(*tiny, "optimizer.name=adamw", "run.dir=exact")
    rounded = train(*tiny, "optimizer.name=adamw", f"system.precision={precision}")
    assert 0 < abs(rounded.val_loss - exact.val_loss) < 0.02
    assert metrics("run")[0]["grad_norm"] == pytest.approx(metrics("exact")[0]["grad_norm"], rel=0.02)
    assert {weight.dtype for weight in weights("run").values()} == {torch.float32}


def test_metrics_hold_the_true_loss_and_the_rate_that_the_step_used(tiny, stories):
    train(*tiny, "optimizer.lr=0", "optimizer.muon_lr=0", "run.dir=frozen")
    model, planned = isotron.load_model("frozen", device="cpu").decoder, plan(stories)

    def loss(batch, reduction):
        logits = model.logits(model(torch.from_numpy(batch.ids)).hidden)
        return F.cross_entropy(
            logits.flatten(0, 1), torch.from_numpy(batch.targets).flatten(), reduction=reduction
        ).item()

    expected = [loss(batch, "mean") for batch in batches(planned, 10)]
    assert [line["loss"] for line in metrics("frozen")] == pytest.approx(expected, rel=1e-6)
    (held,) = planned.loader.held_out_batches(planned.loader.validation[0], 10_000)
    (scores,) = metrics("frozen", "eval")
    assert scores["val_loss"] == pytest.approx(loss(held, "mean"), rel=1e-6)
    assert scores["val_bits_per_byte"] == pytest.approx(scores["val_loss"] / math.log(2))

    train(*tiny, "optimizer.lr=0.03", "optimizer.muon_lr=0.02", "schedule.warmup_steps=2")
    lines = metrics("run")
    assert [line["lr"] for line in lines[:3]] == pytest.approx([0.01, 0.02, 0.03])
    assert [line["tokens_seen"] for line in lines] == [64 * (index + 1) for index in range(10)]
    assert (lines[2]["muon_lr"], lines[0]["mfu"]) == (0.02, None)


def test_validation_and_samples_leave_the_training_unchanged(tiny):
    state = torch.get_rng_state()
    train(*tiny, "model.dropout=0.2", "eval.every=0", "sample.every=0", "run.dir=quiet")
    train(
        *tiny,
        "model.dropout=0.2",
        "eval.every=3",
        "sample.every=5",
        "sample.prompts=[a, b]",
        "sample.tokens=5",
    )
    assert_same_bits("run", "quiet")
    assert [line["step"] for line in metrics("run", "eval")] == [3, 6, 9, 10]
    assert [(line["step"], line["prompt"]) for line in metrics("run", "sample")] == [
        (5, "a"),
        (5, "b"),
        (10, "a"),
        (10, "b"),
    ]
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_best_step_is_kept_beside_the_last_ones(tiny):
    write_stories("other.txt", ["ZZZZ QQQQ XXXX " * 20])
    train(*tiny, "data.val=other.txt", "train.steps=12", "eval.every=1", "checkpoint.every=4")
    best = min(metrics("run", "eval"), key=lambda line: line["val_loss"])
    assert best["step"] < 8
    assert steps_saved("run") == [best["step"], 8, 12]
    assert isotron.evaluate("run", best=True)["val_loss"] == best["val_loss"]


def test_each_source_is_validated_and_a_stage_is_announced(tiny, stories):
    write_stories("later.txt", documents(seed=5))
    train(*tiny, "data.stages=[{name: late, start_step: 6, train: later.txt}]")
    (scores,) = metrics("run", "eval")
    parts = scores["sources"].values()
    assert list(scores["sources"]) == ["stories.txt", "later.txt"]
    assert scores["val_loss"] == pytest.approx(
        sum(p["val_loss"] * p["val_tokens"] for p in parts) / scores["val_tokens"]
    )
    assert [(line["step"], line["name"]) for line in metrics("run", "stage")] == [(6, "late")]


def test_a_non_finite_step_is_skipped_and_reported_between_log_lines(tiny, poison, caplog):
    poison([3])
    assert train(*tiny, "log.every=5").finished
    assert [line["step"] for line in metrics("run", "skipped")] == [3]
    assert "not finite: step 3" in caplog.text


def test_lasting_divergence_ends_the_run_and_keeps_the_good_checkpoint(tiny, poison):
    poison(range(3, 11))
    with pytest.raises(IsotronError, match="The last 5 steps"):
        train(
            *tiny,
            "guard.max_skipped_steps=5",
            "guard.max_rollbacks=0",
            "checkpoint.every=2",
            "checkpoint.keep_last=1",
        )
    assert 2 in steps_saved("run")
    assert metrics("run")[-1]["grad_norm"] is None


def test_a_folder_in_use_or_with_the_users_files_is_refused(tiny):
    with claimed(Path("run")), pytest.raises(InputError, match="another process"):
        train(*tiny)
    Path("run/config.yaml").write_text("mine: true")
    with pytest.raises(InputError, match="would be written over"):
        train(*tiny)
    assert Path("run/config.yaml").read_text() == "mine: true"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.vocab_size=100"], "less than the tokenizer's 257"),
        (["tokenizer.name=chars", "sample.prompts=Ω"], "sample.prompts: The character 'Ω'"),
        (["data.train=missing.txt"], "data.train: .*missing.txt does not exist"),
        (["model.hidden_size=65536", "model.num_hidden_layers=100"], "Choose a smaller model"),
    ],
)
def test_bad_input_leaves_no_run_folder(tiny, overrides, message):
    with pytest.raises(InputError, match=message):
        train(*tiny, *overrides)
    assert not Path("run").exists()


def test_dropout_draws_new_masks_at_each_step(tiny):
    Path("same.txt").write_text("a" * 3000)
    still = [
        "data.train=same.txt",
        "optimizer.name=sgd",
        "optimizer.lr=1e-30",
        "train.steps=3",
        "log.every=1",
    ]
    for folder, dropout, distinct in (("plain", 0, 1), ("run", 0.5, 3)):
        train(*tiny, *still, f"model.dropout={dropout}", f"run.dir={folder}")
        assert len({line["loss"] for line in metrics(folder)}) == distinct


def test_the_weights_move_by_the_learning_rate_that_is_logged(tiny):
    plain = ["optimizer.name=sgd", "optimizer.momentum=0", "optimizer.weight_decay=0", "optimizer.clip=0"]
    saved = ["checkpoint.every=1", "checkpoint.keep_last=all", "log.every=1"]
    train(*tiny, *plain, *saved, "train.steps=4", "schedule.warmup_steps=3", "system.precision=fp32")
    before, after = (weights("run", step=step) for step in (1, 2))
    moved = torch.cat([(after[name] - before[name]).flatten() for name in after]).norm().item()
    line = metrics("run")[1]
    assert moved == pytest.approx(line["lr"] * line["grad_norm"], rel=1e-3)
