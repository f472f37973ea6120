"""A tuned model beside its base, what it has forgotten, and its tool calls."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import isotron
from isotron.config.schema import TokenizerConfig
from isotron.data.chat.template import Chat, built_in_template
from isotron.data.tokenizer import TEMPLATE
from isotron.data.vocabulary import fixed_tokenizer
from isotron.eval.calls import CallReader, call_scores
from tests.interop.stock import in_transformers, stock_model, write_base
from tests.support import cli, instructions, metrics, train, unavailable, write_jsonl

TUNING = [
    *("model.init_from=base", "data.train=a.jsonl", "data.sequence_length=128", "train.batch_size=2"),
    *(
        "run.dir=run",
        "system.device=cpu",
        "system.precision=fp32",
        "optimizer.name=adamw",
        "optimizer.lr=0.02",
    ),
    "sample.every=0",
]


def calling(*calls):
    functions = [
        {"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": functions}


@pytest.mark.parametrize("rank", [0, 2])
def test_the_base_is_the_runs_step_0_and_forgetting_is_the_change_that_transformers_finds(rank):
    base = write_base("base", "llama")
    write_jsonl("a.jsonl", instructions())
    train(
        *TUNING,
        "train.steps=3",
        "eval.at_start=true",
        f"lora.rank={rank}",
        "tokenizer.chat_template=instruction",
    )
    Path("mine.txt").write_text(text := ("Far out at sea the water is blue. " * 8)[:256])
    found = json.loads(cli("eval", "run", "--json", "--general-text", "mine.txt").out)
    start, *_, end = (pytest.approx(line["val_loss"], rel=1e-5) for line in metrics("run", "eval"))
    assert (found["base"]["val_loss"], found["val_loss"]) == (start, end)
    isotron.export("run", "out")
    ids = torch.tensor([*text.encode(), 256])
    before, after = (
        torch.nn.functional.cross_entropy(model(ids[:-1].view(2, -1)).logits.flatten(0, 1), ids[1:]).item()
        for model in (base, in_transformers("out"))
    )
    assert (found["general_loss"], found["forgetting"]) == pytest.approx((after, after - before), abs=1e-4)
    if rank:
        isotron.export("run", "adapter", format="peft")
        given = ["data.val=mine.txt", "data.sequence_length=128"]
        adapted = isotron.evaluate("adapter", given, base=True, general_text="mine.txt")
        assert adapted["forgetting"] == pytest.approx(after - before, abs=1e-4)
    named = isotron.evaluate("out", ["data.val=mine.txt", "data.sequence_length=128"], base="base")
    assert named["val_loss"] - named["base"]["val_loss"] == pytest.approx(after - before, abs=1e-4)


def test_eval_compares_with_no_flag_and_goes_on_without_a_base_that_is_gone():
    write_base("base", "llama")
    write_jsonl("a.jsonl", instructions())
    train(*TUNING, "train.steps=1", "eval.at_start=true", "eval.answers=1", "eval.answer_tokens=3")
    shown = cli("eval", "run", "eval.sequences=4")
    assert "Forgetting: the loss on 512 tokens" in shown.out and "answers rougeL" in shown.out
    assert Path("answers-base.jsonl").read_text() == Path("run/answers/step_000000000.jsonl").read_text()
    assert "base" not in json.loads(cli("eval", "run", "--no-base", "--json").out)
    stock_model("llama").save_pretrained("other")
    fixed_tokenizer(TokenizerConfig(name="bytes")).with_tokens(["<a>"]).save(Path("other"))
    for flag, value, words in [
        ("--base", "other", "another tokenizer"),
        ("--general-text", "no.txt", "no.txt"),
    ]:
        refused = cli("eval", "run", flag, value)
        assert (refused.code, words in refused.err) == (2, True), refused.err
    shutil.rmtree("base")
    alone = cli("eval", "run")
    assert (alone.code, "not compared with its base" in alone.err, "validation loss" in alone.out) == (
        0,
        True,
        True,
    )


def test_calls_are_asked_for_before_they_are_in_the_prompt_and_scored_by_name_and_arguments():
    def example(name, arguments):
        turns = [
            {"role": "user", "content": "Go."},
            calling((name, arguments)),
            {"role": "tool", "content": "1"},
        ]
        return {"messages": [*turns, {"role": "assistant", "content": "Done."}]}

    write_base("base", "llama", hidden_size=48, num_hidden_layers=2)
    write_jsonl("a.jsonl", [example("f", {"a": 1, "b": 2})] * 2)
    held = [example("f", {"b": 2, "a": 1}), example("f", {"a": 1, "b": 3}), example("g", {"a": 1, "b": 2})]
    train(*TUNING, "train.steps=50", "train.batch_size=1", "data.val=false", "data.sequence_length=160")
    found = isotron.evaluate("run", [f"data.test={write_jsonl('b.jsonl', held)}", "eval.answers=all"])[
        "answers"
    ]
    figures = [found[key] for key in ("items", "tool_items", "tool_name", "tool_arguments")]
    assert figures == pytest.approx([3, 3, 2 / 3, 1 / 3])
    records = map(json.loads, Path("answers.jsonl").read_text().splitlines())
    assert {one["prompt"] for one in records if "tool_name" in one} == {
        "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"
    }


@pytest.mark.parametrize("name", ["chatml", "qwen3", "qwen3_coder", "llama3_1", "gptoss"])
def test_calls_are_read_in_a_templates_own_form(name):
    path = Path(os.environ.get("TRL", "none"), "trl", "chat_templates", f"{name}.jinja")
    if name != "chatml" and not path.is_file():
        unavailable("needs TRL's copies of chat templates, as `make test` has")
    source = built_in_template(name) if name == "chatml" else path.read_text()
    endings = [
        "<|im_end|>",
        "<|eot_id|>",
        "<|return|>",
        "<|end|>",
        "<|call|>",
    ]
    tokenizer = fixed_tokenizer(TokenizerConfig(name="bytes")).with_tokens(endings)
    chat, asked = Chat(tokenizer.with_files({TEMPLATE: source})), {"role": "user", "content": "a"}

    def read(turn):
        return CallReader(chat)(chat.prompt_text([asked, turn]))

    swapped = [read(calling(("f", arguments))) for arguments in ({"a": 1, "b": "x"}, {"b": "x", "a": 1})]
    assert call_scores(*swapped) == {"tool_name": 1, "tool_arguments": 1}
    right = read(calling(("get_time", {"city": "Oslo"})))
    assert [call.name for call in right] == ["get_time"]
    for turn, scores in [
        (calling(("get_time", {"city": "Oslo"})), [1, 1]),
        (calling(("get_time", {"city": "Rome"})), [1, 0]),
        (calling(("get_date", {"city": "Oslo"})), [0, 0]),
        ({"role": "assistant", "content": 'get_time {"city": "Oslo"}'}, [0, 0]),
    ]:
        assert list(call_scores(right, read(turn)).values()) == scores
