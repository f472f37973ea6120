"""Tuning a model on examples, in full or through adapters, and shipping the result."""

import io
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import isotron
from isotron.config import load_config
from isotron.config.layout import ParallelDims
from isotron.parallel.groups import ProcessGroups
from isotron.training.prepare import prepare_run
from isotron.training.state import build_state
from isotron.training.system import with_system
from tests.interop.stock import in_transformers, write_base
from tests.support import (
    BATCH,
    assert_same_bits,
    batches,
    cli,
    instructions,
    logits,
    metrics,
    questions,
    train,
    weights,
    write_jsonl,
)

TUNING = [
    *("model.init_from=base", "data.train=dolly.jsonl", "data.sequence_length=128", "train.batch_size=2"),
    *("train.steps=4", "run.dir=run", "system.device=cpu", "system.precision=fp32", "log.every=1"),
    *("optimizer.name=adamw", "optimizer.lr=0.01", "schedule.warmup_steps=0", "schedule.decay=constant"),
]
LORA = [*TUNING, "lora.rank=2"]
IDS = torch.tensor([[257, 5, 6, 258, 7, 256, 8]])


@pytest.fixture(autouse=True)
def _files():
    write_base("base", "llama")
    write_jsonl("dolly.jsonl", instructions())


def test_packed_and_unpacked_losses_agree_with_transformers():
    train(*TUNING, "train.steps=1")
    isotron.export("run", "out")
    theirs, tokenizer, nats, count = (
        in_transformers("out"),
        transformers.AutoTokenizer.from_pretrained("out"),
        0,
        0,
    )
    for record in instructions():
        asked = [
            {"role": "user", "content": "\n\n".join(filter(None, (record["instruction"], record["context"])))}
        ]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": record["response"]}])[
            "input_ids"
        ][:-1]
        labels, size = [-100] * len(prompt) + ids[len(prompt) :], len(ids) - len(prompt)
        nats += theirs(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * size
        count += size
    for packing in ("whole", "none"):
        found = isotron.evaluate("run", ["data.val=dolly.jsonl", f"data.packing={packing}"])
        assert (found["val_loss"], found["val_tokens"]) == (pytest.approx(nats / count, rel=1e-5), count)


def test_a_step_over_all_examples_is_the_same_packed_or_not():
    for packing in ("whole", "none"):
        given = [*TUNING, "data.val=false", f"data.packing={packing}", f"run.dir={packing}", "train.steps=2"]
        size = prepare_run(load_config(None, given)).loader.datasets[0].size
        train(*given, f"train.batch_size={size}")
    for key in ("loss", "grad_norm"):
        packed, apart = ([line[key] for line in metrics(run)] for run in ("whole", "none"))
        assert packed == pytest.approx(apart, rel=1e-4)


def test_a_micro_batch_or_a_step_with_no_supervised_token_is_harmless():
    given = [*TUNING, "data.packing=concatenate", "data.sequence_length=8", "train.steps=12"]
    counts = [
        (batch.targets >= 0).sum(1).tolist() for batch in batches(prepare_run(load_config(None, given)), 12)
    ]
    assert [0, 0] in counts
    assert any(min(pair) == 0 < max(pair) for pair in counts)
    train(*given, "system.micro_batch_size=1")
    train(*given, "run.dir=whole")
    assert not metrics("run", "skipped")
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_a_templates_tokens_get_rows_and_the_rest_stay(tied, caplog):
    base = write_base("other", "llama", tied)
    train(*TUNING, "model.init_from=other", "optimizer.lr=0", "train.steps=1")
    assert "The embeddings grow from 257 rows to 259" in caplog.text
    for name in ("embed_tokens.weight", "lm_head.weight")[: 2 - tied]:
        old = base.get_parameter(name if "head" in name else f"model.{name}").detach()
        torch.testing.assert_close(weights("run")[name], torch.cat([old, old.mean(0)[None], old[256:]]))


@pytest.mark.parametrize("settings", [TUNING, LORA], ids=["full", "lora"])
def test_a_resume_changes_no_bit_and_needs_no_template_file(settings):
    Path("mine.jinja").write_text(
        "{% for m in messages %}<|{{ 'me' if m.role == 'user' else 'you' }}|>{{ m.content }}<|over|>{% "
        "endfor %}"
    )
    given = [*settings, "tokenizer.chat_template=mine.jinja"]
    train(*given, "run.dir=whole")
    train(*given, "train.steps=1")
    train(*given, "train.steps=2")
    Path("mine.jinja").unlink()
    isotron.train(load_config("run/config.yaml", ["train.steps=4"]))
    assert_same_bits("run", "whole")
    assert cli("train", "run/config.yaml", "train.steps=5", "tokenizer.chat_template=chatml").code == 2
    assert isotron.train(load_config("run/config.yaml", ["run.dir=again"])).finished


def test_evaluation_leaves_the_training_unchanged_and_eval_repeats_it():
    given = [*TUNING, "model.dropout=0.1", "data.test_size=4"]
    write_jsonl("quiz.jsonl", questions())
    train(*given, "run.dir=plain")
    measured = ["eval.answers=3", "eval.answer_tokens=5", "eval.temperature=1", "eval.tasks=quiz.jsonl"]
    train(*given, *measured, "eval.every=1", "eval.tasks_every=2", "eval.at_start=true", "sample.every=1")
    assert_same_bits("run", "plain")
    kinds = {"eval": [0, 1, 2, 3, 4], "test": [0, 4], "answers": [0, 2, 4], "task": [0, 2, 4]}
    assert {kind: [line["step"] for line in metrics("run", kind)] for kind in kinds} == kinds
    found = json.loads(cli("eval", "run", "--json").out)
    assert found["test_loss"] == metrics("run", "test")[-1]["test_loss"]
    assert found["tasks"]["quiz"]["acc"] == metrics("run", "task")[-1]["acc"]
    assert Path("answers.jsonl").read_text() == Path("run/answers/step_000000004.jsonl").read_text()
    assert "answers-2.jsonl" in cli("eval", "run").out
    Path("dolly.jsonl").unlink()
    assert isotron.evaluate("run", ["eval.tasks=quiz.jsonl"]) == {"step": 4, "tasks": found["tasks"]}


def test_held_out_chats_leave_a_run_on_plain_text_as_it_is():
    Path("a.txt").write_text("Once upon a time. " * 40)
    given = [*TUNING, "data.train=a.txt", "train.steps=null"]
    with pytest.raises(isotron.InputError, match="chat_template=instruction needs none"):
        train(*given, "data.test=dolly.jsonl")
    train(*given, "run.dir=plain")
    train(*given, "data.test=dolly.jsonl", "tokenizer.chat_template=instruction")
    assert_same_bits("run", "plain")
    assert metrics("run", "test")[0]["test_loss"] > 0


def test_a_spare_row_that_becomes_a_stop_token_is_no_longer_suppressed():
    Path("base/generation_config.json").write_text('{"eos_token_id": 256, "suppress_tokens": [3, 257, 258]}')
    train(*TUNING)
    isotron.export("run", "out")
    assert json.loads(Path("out/generation_config.json").read_text())["suppress_tokens"] == [3]


def test_a_tuned_model_answers_and_stops_in_transformers_and_in_the_chat(monkeypatch):
    write_jsonl(
        "dolly.jsonl", [{"prompt": f"Say {word}", "completion": f"{word} is it"} for word in ("a", "b")] * 8
    )
    small = [
        "data.sequence_length=64",
        "train.batch_size=4",
        "eval.answers=all",
        "data.val_fraction=0.2",
        "sample.every=0",
    ]
    train(*TUNING, *small, "train.steps=120", "eval.at_start=true", "log.every=100")
    before, after = metrics("run", "answers")
    assert (before["rougeL"], after["rougeL"], after["stopped"]) == (0, 1, 1)
    saved = json.loads(Path(after["file"]).read_text().splitlines()[0])
    assert saved["prompt"].endswith("<|im_start|>assistant\n")
    assert saved["answer"] == saved["reference"]
    isotron.export("run", "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    asked = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Say b"}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = in_transformers("out").generate(**asked, max_new_tokens=40)[0, asked["input_ids"].shape[1] :]
    assert tokenizer.decode(ids) == "b is it<|im_end|>"
    monkeypatch.setattr("sys.stdin", io.StringIO("Say a\n\n/reset\nSay b\r\n/exit\nSay a\n"))
    assert cli("chat", "out", "--temperature", "0").out == "a is it\nb is it\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("Say a\n"))
    monkeypatch.setattr("isotron.report.console._write", lambda text, end, _: terminal.append(text + end))
    terminal = []
    cli("chat", "out", "--temperature", "0", "--tokens", "1")
    assert "".join(terminal) == "a\nnote: The answer is cut at 1 tokens.\n"


def test_a_dialogue_forgets_its_oldest_turns_when_the_context_is_full(caplog):
    with pytest.raises(isotron.InputError, match="has no chat template"):
        isotron.Dialogue(model := isotron.load_model("base"))
    dialogue = isotron.Dialogue(model, "Be kind", "instruction", tokens=4)
    for _ in range(3):
        dialogue.ask("x" * 90)
    assert len(dialogue.messages) == 6
    assert "and so not the first 2 turns" in caplog.text


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_weights_have_no_master_copy_no_gradient_and_no_optimizer_state(precision):
    plan = prepare_run(load_config(None, [*LORA, f"system.precision={precision}", "lora.targets=output"]))
    state = build_state(
        plan,
        with_system(plan.config, torch.device("cpu")),
        ProcessGroups(ParallelDims(), torch.device("cpu")),
    )
    trained = {name for name, weight in state.model.named_parameters() if weight.requires_grad}
    pairs = (
        f"layers.{n}.{part}.lora_{side}"
        for n in range(3)
        for part in ("self_attn.o_proj", "mlp.down_proj")
        for side in "ab"
    )
    assert trained == {f"{name}.weight" for name in (*pairs, "embed_tokens.tuned_rows")}
    assert {key.rpartition(".")[0] for key in state.optimizer.state} == {"", *trained}
    frozen = [weight for weight in state.model.parameters() if weight.ndim == 2 and not weight.requires_grad]
    assert {weight.dtype for weight in frozen} == {state.model.compute_dtype}
    train(*LORA, f"system.precision={precision}", "lora.targets=output")
    assert weights("run").keys() == trained


@pytest.mark.parametrize(
    ("case", "tied"), [("llama", True), ("qwen2", False), ("gpt2", True), ("qwen2_moe", False)]
)
def test_adapters_give_the_trained_model_merged_and_in_peft(case, tied):
    write_base("other", case, tied)
    result = train(*LORA, "model.init_from=other", "lora.alpha=5", "eval.at_start=true")
    assert result.val_loss < metrics("run", "eval")[0]["val_loss"] - 0.05
    assert isotron.evaluate("run")["val_loss"] == pytest.approx(result.val_loss, rel=1e-5)
    expected = logits(isotron.load_model("run").decoder, IDS)
    isotron.export("run", "merged")
    torch.testing.assert_close(in_transformers("merged")(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    isotron.export("run", "adapter", format="peft")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", experts_implementation="eager").eval()
    torch.testing.assert_close(theirs(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    assert 258 in transformers.GenerationConfig.from_pretrained("adapter").eos_token_id


def test_adapters_train_as_pefts_do():
    given = [*LORA, "tokenizer.chat_template=instruction", "data.packing=none", "optimizer.weight_decay=0"]
    train(*given, "run.dir=start", "optimizer.lr=0")
    isotron.export("start", "adapter", format="peft")
    theirs = peft.PeftModel.from_pretrained(in_transformers("base"), "adapter", is_trainable=True)
    trained = [weight for weight in theirs.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, (0.9, 0.95), weight_decay=0)
    train(*given)
    for batch, line in zip(batches(prepare_run(load_config(None, given)), 4), metrics("run"), strict=True):
        found = theirs(torch.from_numpy(batch.ids)).logits
        (loss := torch.nn.functional.cross_entropy(found.mT, torch.from_numpy(batch.targets))).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        optimizer.step()
        optimizer.zero_grad()


def test_adapters_follow_their_base_when_it_moves_and_refuse_another():
    train(*LORA, "train.steps=2")
    shutil.move("base", "moved")
    assert "holds only adapters" in cli("generate", "run").err
    assert train(*LORA, "model.init_from=moved").finished
    write_base("moved", "llama", seed=1)
    assert "Its weights have changed" in cli("export", "run", "out").err
    assert "model.init_from: " in cli("train", *LORA, "model.init_from=moved", "train.steps=6").err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", *LORA, "model.init_from=null"], "adapters need trained weights"),
        (["train", *LORA, "lora.targets=[v_proj,qproj]"], "no projection qproj. Did you mean q_proj?"),
        (["train", *LORA, "lora.targets=lm_head"], "list their ids in lora.tokens"),
        (["train", *TUNING, "lora.quantize=nf4"], "Add lora.rank=16"),
        (["train", *LORA, "lora.tokens=999"], "the model has no id 999"),
        (["train", *TUNING, "data.val=false", "eval.answers=2"], "there is no prompt to answer"),
        (["train", *TUNING, "eval.tasks=dolly.jsonl"], "is not a multiple-choice file"),
        (["export", "base", "out", "--format", "peft"], "has no adapters"),
        (
            ["eval", "base", "data.val=dolly.jsonl", "eval.answers=1", "--answers", "dolly.jsonl"],
            "is not written over",
        ),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, message):
    result = cli(*arguments)
    assert (result.code, message in result.err) == (2, True), result.err
    assert not Path("run").exists()


def test_a_short_run_validates_from_step_0_and_one_key_scales_every_learning_rate(caplog):
    muon = [one for one in TUNING if not one.startswith("optimizer.")] + [
        "train.steps=8",
        "optimizer.name=muon",
    ]
    train(*muon, "optimizer.lr=0.002", "optimizer.muon_lr=0.008")
    assert [line["step"] for line in metrics("run", "eval")] == [0, 2, 4, 6, 8]
    assert "lr_scale" not in caplog.text
    train(*muon, "run.dir=scaled", "optimizer.lr=0.0005", "optimizer.lr_scale=4")
    assert_same_bits("run", "scaled")
    assert "Muon trains the blocks' matrices at optimizer.muon_lr" in caplog.text
    train(*muon, "run.dir=asked", "eval.every=5", "eval.at_start=false")
    assert [line["step"] for line in metrics("asked", "eval")] == [5, 8]


def test_tuning_takes_adamw_unless_muon_is_asked_for_and_a_stored_run_keeps_its_own(stories, caplog):
    write_base("base", "llama")
    given = [*BATCH, f"data.train={stories}", "tokenizer.name=auto", "model.init_from=base", "run.dir=run"]
    keys = [], ["optimizer.name=muon"], ["optimizer.muon_lr=0.001"]
    chosen = [prepare_run(load_config(None, [*given, *more])).config.optimizer.name for more in keys]
    assert chosen == ["adamw", "muon", "muon"]
    train(*given, "optimizer.name=muon", "train.steps=2")
    assert prepare_run(load_config(None, given)).config.optimizer.name == "muon"
    assert 'A new run would have "adamw"' in caplog.text
