"""A stage that changes the sequence length and RoPE, in one run."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import isotron
from isotron.config import load_config
from isotron.data import Cursor
from isotron.data.tokens import IGNORED
from tests.interop.stock import in_transformers
from tests.support import (
    assert_same_bits,
    cli,
    documents,
    history,
    instructions,
    logits,
    metrics,
    plan,
    relative_error,
    train,
    weights,
    write_jsonl,
    write_stories,
)

STAGES = (
    "data.stages=[{start_step: 5, sequence_length: 32, rope_theta: 50000}, "
    "{start_step: 8, sequence_length: 64, batch_size: 3, rope_scaling: {rope_type: yarn, factor: 2}}]"
)
RUN = [STAGES, "eval.every=2", "eval.by_position=true", "sample.every=5", "sample.tokens=3"]


@pytest.mark.parametrize("stops", [(4, 7), (5, 8)])
def test_a_stop_on_either_side_of_a_boundary_resumes_bit_for_bit(tiny, stop_at, stops):
    train(*tiny, *RUN, "run.dir=whole")
    stop_at(*stops)
    assert [train(*tiny, *RUN).step for _ in range(3)] == [*stops, 10]
    assert_same_bits("run", "whole")
    assert history("run") == history("whole")
    assert np.diff([0, *(line["tokens_seen"] for line in metrics("run"))]).tolist() == [64] * 7 + [192] * 3
    results = json.loads(Path("run/results.json").read_text())["results"]
    measured = {metric["MetricName"]: metric["MeasuredValue"] for metric in results["metrics"]}
    seconds = np.cumsum([line["step_seconds"] for line in metrics("run")])
    rates = np.cumsum([4] * 4 + [2] * 3 + [3] * 3) / seconds
    assert measured["Average throughput"] == pytest.approx(rates.mean(), abs=1e-3)
    assert results["parameters"]["Batch size"] == 4


def test_a_rollback_across_a_boundary_takes_the_earlier_length_again(tiny, poison):
    poison([4, 5])
    train(*tiny, *RUN, "checkpoint.every=2", "guard.max_skipped_steps=2")
    assert metrics("run", "rollback") and metrics("run")[-1]["step"] == 10
    assert {line["step"]: line["tokens_seen"] for line in metrics("run")}[4] == 4 * 64


def test_a_stage_is_the_run_that_its_settings_would_give_alone(tiny):
    """With SGD, a run from the first stage's export has no other state to differ by."""
    write_stories("long.txt", documents(seed=1))
    flat = "optimizer.name=sgd", "schedule.decay=constant", "schedule.warmup_steps=0", "optimizer.lr=0.05"
    common = *tiny, *flat, "data.val=false", "model.initializer_range=0.3"
    train(*common, "train.steps=1", "run.dir=first")
    stage = "{start_step: 2, train: long.txt, rope_theta: 7, rope_scaling: {rope_type: linear, factor: 3}}"
    train(*common, f"data.stages=[{stage}]", "train.steps=3")
    rope = "model.rope_theta=7", "model.rope_scaling={rope_type: linear, factor: 3}"
    train(*common, *rope, "model.init_from=first", "data.train=long.txt", "train.steps=2", "run.dir=second")
    assert [line["loss"] for line in metrics("run")[1:]] == [line["loss"] for line in metrics("second")]


def test_each_checkpoint_and_the_export_have_their_stages_context_and_rope(tiny):
    train(*tiny, *RUN)
    assert cli("export", "run", "out", "--dtype", "fp32").code == 0
    stored = json.loads(Path("out/config.json").read_text())
    rope = stored.get("rope_parameters") or stored["rope_scaling"] | {"rope_theta": stored["rope_theta"]}
    assert stored["max_position_embeddings"] == 64
    assert [rope[key] for key in ("rope_type", "rope_theta", "original_max_position_embeddings")] == [
        "yarn",
        50000,
        32,
    ]
    ids = torch.randint(256, (2, 64))
    assert (
        relative_error(
            logits(isotron.load_model("run").decoder, ids), in_transformers("out")(ids).logits.detach()
        )
        < 1e-5
    )
    earlier = isotron.load_model("run/checkpoints/step_000000007").decoder.arch
    assert (earlier.max_position_embeddings, earlier.rope_theta, earlier.rope_scaling.factor) == (
        32,
        50000,
        1,
    )
    logged, found = metrics("run", "eval")[-1], json.loads(cli("eval", "run", "--json").out)
    assert found["val_loss"] == pytest.approx(logged["val_loss"], rel=1e-5)
    assert cli("peek", "run/config.yaml", "--step", 8).out.count("of 3") == 3
    assert json.loads(cli("plan", "run/config.yaml", "--json").out)["tokens"] == 7 * 64 + 3 * 192
    assert weights("run").keys() == weights("run", step=7).keys()


def test_the_loss_by_position_is_that_of_transformers(tiny):
    write_stories("held.txt", documents(9, seed=3))
    train(*tiny, *RUN, "data.val=held.txt")
    assert cli("export", "run", "out", "--dtype", "fp32").code == 0
    ids = torch.tensor([token for text in documents(9, seed=3) for token in [*text.encode(), 256]])
    rows = torch.nn.functional.pad(ids, (0, -(len(ids) - 1) % 64), value=IGNORED).unfold(0, 65, 64)
    found = in_transformers("out")(rows[:, :-1].clamp(min=0)).logits.detach()
    losses = torch.nn.functional.cross_entropy(found.mT, rows[:, 1:], reduction="none")
    expected = {
        f"{low}-{high - 1}": float(losses[:, low:high].sum() / (rows[:, 1:][:, low:high] != IGNORED).sum())
        for low, high in ((0, 16), (16, 32), (32, 64))
    }
    assert metrics("run", "eval")[-1]["val_loss_by_position"] == pytest.approx(expected, rel=1e-5)


def test_no_length_trains_on_a_held_out_token_and_an_epoch_sees_each_other_once():
    np.arange(4000, dtype="<u2").tofile("tokens.bin")
    keys = "tokenizer.name=auto", "model.vocab_size=4000", "data.val_fraction=0.2", "data.test_size=5"
    loader = plan("tokens.bin", *keys, "data.stages=[{start_step: 2, sequence_length: 50}]").loader

    def targets(batches):
        return [token for batch in batches for token in batch.targets[batch.targets != IGNORED].tolist()]

    first, later = (
        {*targets(view.held_out_batches(view.validation[0], 3))} for view in (loader, loader.at(2))
    )
    trained = targets(
        batch for batch, _ in loader.batches(loader.seek(Cursor(), 1), 1 + loader.at(2).datasets[0].size)
    )
    assert later <= first and len(later) > 0.97 * len(first) and not {*trained} & first
    assert len(trained) == len({*trained}) > 3000


def test_a_stream_goes_on_at_the_new_length_and_chats_are_packed_anew(tiny, stop_at):
    write_jsonl("texts.jsonl", documents(400))
    write_jsonl("chats.jsonl", instructions(90))
    blend = "data.train=[{path: texts.jsonl, stream: true, weight: 1}, {path: chats.jsonl, weight: 1}]"
    keys = *tiny, blend, "data.sequence_length=64", "data.stages=[{start_step: 4, sequence_length: 128}]"
    train(*keys, "run.dir=whole")
    stop_at(3, 6)
    assert [train(*keys).step for _ in range(3)] == [3, 6, 10]
    assert_same_bits("run", "whole")


def test_a_branch_can_extend_a_finished_run_and_a_later_one_keeps_that_context(tiny, caplog):
    train(*tiny, "train.steps=3", "run.dir=plain")
    longer = "data.stages=[{start_step: 4, sequence_length: 32, rope_theta: 50000}]"
    train("checkpoint.branch_from=plain", longer, "train.steps=5", "run.dir=extended")
    write_stories("other.txt", documents(seed=1))
    train("checkpoint.branch_from=extended", "data.train=other.txt", "train.steps=6", "run.dir=on")
    arch = isotron.load_model("on").decoder.arch
    assert (arch.max_position_embeddings, arch.rope_theta) == (
        32,
        50000,
    ) and "goes on with other" not in caplog.text
    train(
        "checkpoint.branch_from=extended", "checkpoint.load_schedule=false", "train.steps=1", "run.dir=anew"
    )
    assert "goes on with other settings, at 16" in caplog.text
    ended = cli("eval", "plain", "data.sequence_length=64", "eval.by_position=true")
    assert "32-63" in ended.out and "more than the model's context" in ended.err


def test_a_stage_may_bring_chats_that_only_fit_its_length_and_epochs_count_its_batch(tiny):
    write_jsonl("long.jsonl", [{"prompt": "a" * 70, "completion": str(number)} for number in range(40)])
    assert train(*tiny, "data.stages=[{start_step: 6, sequence_length: 128, train: long.jsonl}]").finished
    assert "long.jsonl" in metrics("run", "eval")[-1]["sources"]
    lengths = "train.steps=null", "train.epochs=0.1", "data.stages=[{start_step: 6, batch_size: 32}]"
    assert train(*tiny, *lengths, "run.dir=epochs").step == 8


def test_the_best_checkpoint_is_one_of_the_last_length(tiny):
    worse = "data.stages=[{start_step: 30, sequence_length: 256, rope_theta: 2}]"
    train(*tiny, worse, "train.steps=30", "eval.every=29", "checkpoint.keep_best=1", "optimizer.name=adamw")
    before, after = (line["val_loss"] for line in metrics("run", "eval"))
    assert before < after and isotron.load_model("run", best=True).decoder.arch.rope_theta == 2


def test_tokens_set_the_length_across_stages_and_a_changed_stage_is_noticed(tiny):
    assert train(*tiny, STAGES, "train.steps=null", f"train.tokens={7 * 64 + 193}").step == 9
    with pytest.raises(isotron.InputError, match=r"data\.stages"):
        train(*tiny, STAGES.replace("50000", "60000"))


@pytest.mark.parametrize(
    ("stage", "keys", "message"),
    [
        ("start_step: 3", "", "a stage needs train, or one of sequence_length"),
        (
            "start_step: 3, sequence_length: 99999",
            "",
            "too few tokens to train on for one sequence of 99,999",
        ),
        ("start_step: 3, rope_scaling: {rope_type: longrope, factor: 2}", "", "each need 8 numbers"),
        ("start_step: 3, rope_theta: 9", "model.family=gpt2", "has learned positions"),
        (
            "start_step: 3, sequence_length: 32",
            "model.family=gpt2 model.max_position_embeddings=16",
            "16 learned",
        ),
        ("start_step: 3, sequence_length: 33", "system.cp=2", "cannot be cut into 2 equal slices"),
        ("start_step: 3, sequence_length: 32", "objective.name=dpo", "only for text and chats"),
    ],
)
def test_a_stage_that_cannot_work_is_refused_before_any_work(tiny, stage, keys, message):
    ended = cli("train", *tiny, f"data.stages=[{{{stage}}}]", *keys.split())
    assert ended.code == 2 and message in " ".join(ended.err.split()) and not Path("run").exists()


def test_a_stored_config_of_plain_stages_has_no_new_keys(tiny):
    config = load_config(None, [*tiny, "data.stages=[{start_step: 3, train: other.txt}]"])
    assert config.model_dump(mode="json")["data"]["stages"][0].keys() == {"name", "start_step", "train"}
