"""The spellings of other trainers' records: each field is used or reported, and no bad answer is learned."""

import json
import re
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import transformers

import isotron
from isotron.config.validation import unknown_key
from isotron.data.chat.formats import conversation
from isotron.data.readers.questions import Question, read_questions
from isotron.data.vocabulary import fixed_tokenizer
from isotron.training.prepare import prepare_run
from tests.data.test_examples import examples, stock_template, texts, turns
from tests.support import BATCH, all_ids, batches, plan, write_jsonl

ARGUMENTS = {"port": "Quay"}
CALL = {"name": "tide", "arguments": ARGUMENTS}
BARE = {"name": "tide", "parameters": {"type": "object"}}
ASKED, RESULT = {"role": "user", "content": "Q"}, {"role": "tool", "content": "3 m"}


def answer(content="", **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                ASKED,
                answer(reasoning="R", tool_calls=[{"name": "tide", "args": ARGUMENTS}]),
                RESULT,
            ],
            "functions": [BARE],
        },
        {
            "messages": [
                ASKED | {"tools": json.dumps([BARE])},
                answer(thinking="R", function_call={"name": "tide", "parameters": ARGUMENTS}),
                RESULT,
            ]
        },
        {
            "conversations": [
                {"from": "human", "value": [{"type": "text", "value": "Q"}]},
                {"from": "function_call", "value": f"<think>\nR\n</think>\n{json.dumps(CALL)}"},
                {"from": "observation", "value": "3 m"},
            ],
            "tools": json.dumps([BARE]),
        },
        {
            "messages": [
                ASKED,
                answer([{"type": "reasoning", "value": "R"}]),
                {
                    "role": "tool_call",
                    "content": json.dumps(CALL | {"arguments": json.dumps(json.dumps(ARGUMENTS))}),
                },
                {"role": "tool_response", "content": "3 m"},
            ],
            "tools": [{"type": "function"} | BARE],
        },
        {
            "messages": [
                ASKED,
                answer(
                    [
                        {"type": "thinking", "thinking": "R"},
                        {"type": "tool_use", "name": "tide", "input": ARGUMENTS},
                    ]
                ),
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "content": [{"type": "text", "text": "3 m"}]}],
                },
            ],
            "tools": [{"name": "tide", "input_schema": {"type": "object"}}],
        },
    ],
)
def test_every_spelling_of_an_agents_turns_gives_openais_messages(record):
    chat = conversation(record)
    call = answer(reasoning_content="R", tool_calls=[{"type": "function", "function": CALL}])
    assert (chat.messages, chat.answers, chat.notes) == ([ASKED, call, RESULT], [1], set())
    assert chat.tools == [{"type": "function", "function": BARE}]


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ({"functionCall": {"name": "f", "args": {"a": 1}}}, {"functionResponse": {"response": {"r": 2}}}),
        ({"toolUse": {"name": "f", "input": {"a": 1}}}, {"toolResult": {"content": [{"text": '{"r": 2}'}]}}),
    ],
)
def test_geminis_and_bedrocks_parts_and_a_refusal_are_read(call, result):
    refusal = answer([{"type": "refusal", "refusal": "No."}])
    chat = conversation({"messages": [ASKED, answer([call]), {"role": "user", "parts": [result]}, refusal]})
    called = answer(tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}])
    assert chat.messages == [ASKED, called, {"role": "tool", "content": '{"r": 2}'}, answer("No.")]


def test_what_is_marked_as_bad_gets_no_loss(caplog):
    flags = {"loss": False}, {"loss_weight": 0.0}, {"training": "false"}, {"masked": True}, {"weight": -1}
    flags += {"masked": 1}, {"mask": "true"}, {"loss_mask": 0}, {"label": "incorrect"}
    records = [{"messages": [ASKED, answer("BAD", **flag), ASKED, answer("ok", loss=True)]} for flag in flags]
    parts = [{"type": "text", "text": "BAD", "train": False}, {"type": "text", "text": "ok"}]
    ranges = [{"begin_offset": 0, "end_offset": 2, "train": False}]
    records += [{"messages": [ASKED, said]} for said in (answer(parts), answer("BADok", train_detail=ranges))]
    records += [{"messages": turns("Q", "ok"), "label": True}] * 100
    records += [{"messages": turns("Q", "BAD"), key: False} for key in ("label", "kto_tag")]
    found = texts(records)
    assert [spans for _, spans in found] == [["ok<|im_end|>"]] * 111
    assert all("BAD" in text for text, _ in found[:11])
    assert "objective.name=dpo can use, skipped for their label: 1." in caplog.text
    Path("a.csv").write_text("prompt,completion,label\nQ,BAD,False\nQ,ok,True\n")
    assert [spans for _, spans in examples("a.csv")[0]] == [["ok<|im_end|>"]]
    classes = write_jsonl("c.jsonl", [{"text": "Q", "label": n, "topic": "A"} for n in (0, 1, False)])
    assert len(examples({"path": classes, "prompt_key": "text", "answer_key": "topic"})[0]) == 2
    assert len(all_ids(write_jsonl("b.jsonl", [{"text": "abc", "label": 0}]))) == 4


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "ok", "rejected": "BAD"},
        {"Question": "Q", "good_answer": "ok", "bad_answer": "BAD"},
        {"prompt": "Q", "chosen": turns("Q", "ok"), "rejected": turns("Q", "BAD")},
        {"chosen": turns("Q", "ok"), "rejected": turns("Q", "BAD")},
        {"conversations": turns("Q"), "chosen": {"from": "gpt", "value": "ok"}, "rejected": answer("BAD")},
        {"messages": turns("Q", "ok"), "rejected_response": "BAD"},
        {
            "input": {"messages": [ASKED]},
            "preferred_output": [answer("ok")],
            "non_preferred_output": [answer("BAD")],
        },
    ],
)
def test_pairs_are_refused_with_advice_that_learns_only_the_chosen(record):
    with pytest.raises(isotron.InputError, match=r"preference data.*DPO") as caught:
        plan(write_jsonl("a.jsonl", [record]))
    advice = dict(re.findall(r"(\w+): ([^,}]+)", str(caught.value).rpartition("{")[2]))
    [(ids, spans)], tokenizer = examples(advice)
    assert tokenizer.decode(ids) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nok<|im_end|>\n"
    assert spans == ["ok<|im_end|>"]
    with pytest.raises(isotron.InputError, match="preference data"):
        plan({"path": "a.jsonl", "text_key": list(record)[-1]})


def test_each_unused_field_and_all_that_a_template_drops_is_counted_once(caplog):
    template = (
        "{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}"
        "{{ eos_token }}{% endfor %}"
    )
    system = {"role": "system", "content": "Q"}  # The user says the same, which must not hide its loss.
    records = [
        {"messages": [system, ASKED | {"name": "Ann"}, answer("<think>A</think>A", mood="x")], "id": 1}
    ] * 120
    records.append({"messages": turns("Q", "A"), "late": 1, "tools": [BARE | {"default": None}]})
    texts(records, f"tokenizer.chat_template={template}")
    for sentence in (
        "not used, with their number of records: a turn's mood (120), id (120), late (1).",
        "leaves out the system text: 120.",
        "whose reasoning the chat template leaves out: 120.",
        "leaves out a turn's name: 120.",
        "tools the chat template leaves out: 1.",
        "a table may have added them: 1.",
    ):
        assert caplog.text.count(sentence) == 1


def test_an_answer_in_json_is_learned_as_json_and_named_columns_keep_their_input():
    said = [json.dumps(turns("a", "b")), ["oak", "ash"], {"tree": "é"}, []]
    found = texts([{"instruction": "Q", "output": output} for output in said])
    expected = said[0], '["oak", "ash"]', '{"tree": "é"}', "[]"
    assert [spans for _, spans in found] == [[f"{text}<|im_end|>"] for text in expected]
    path = write_jsonl("a.jsonl", [{"instruction": "Q", "input": "I", "answer": "A"}])
    for key, asked in (("instruction", "Q\n\nI"), ("input", "I")):
        [(ids, _)], tokenizer = examples({"path": path, "prompt_key": key, "answer_key": "answer"})
        assert f"user\n{asked}<|im_end|>" in tokenizer.decode(ids)


def test_arrows_json_columns_give_the_examples_of_json_lines():
    records = [
        {"messages": [ASKED, answer("One\nTwo", reasoning_content="R")], "tools": [BARE]},
        {"messages": [ASKED, answer(4)], "tools": [{"name": "wind", "default": None}]},
    ]
    listed = datasets.List(datasets.Json())
    dataset = datasets.Dataset.from_list(records, datasets.Features(messages=listed, tools=listed))
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    expected = examples(write_jsonl("a.jsonl", records))[0]
    assert examples("a.parquet")[0] == examples("saved")[0] == expected


@pytest.mark.parametrize("column", ["completion_mask", "assistant_masks"])
def test_a_mask_beside_token_ids_chooses_the_loss(column):
    records = [{"input_ids": list(b"ask?yes!"), column: [0] * 4 + [1] * 4}] * 5
    datasets.Dataset.from_list(records).save_to_disk("saved")
    for path in (write_jsonl("a.jsonl", records), "saved"):
        (batch,) = batches(plan(path, "data.val=false", "data.sequence_length=8"), 1)
        assert [bytes(row[row >= 0].tolist()) for row in batch.targets] == [b"yes!"] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_documents_get_bos_once_and_special_tokens_where_asked(stream, caplog):
    tokenizer = fixed_tokenizer(isotron.load_config(None, ["tokenizer.name=bytes"]).tokenizer).with_tokens(
        ["<s>", "<|x|>"]
    )
    tokenizer.with_files({"tokenizer_config.json": json.dumps({"bos_token": "<s>"})}).save(Path("tok"))
    path = write_jsonl("a.jsonl", [{"text": "a<|x|>"}, {"text": "<s>b<|endoftext|>"}, {"text": "c" * 70_000}])

    def opened(**keys):
        source = {"path": path, "stream": stream, **keys}
        corpus = plan(
            source, "tokenizer.name=tok", "tokenizer.add_bos=true", "data.val=false", "train.steps=1"
        ).corpus
        (content,) = (one.content for one in corpus.train.values())
        corpus.tokenizer.save(Path("saved"))
        return (content.get([(0, 0, 0)])[0].block.ids if stream else content.shards[0].ids()[:]).tolist()

    assert opened(parse_special=True) == [257, 97, 258, 256, 257, 98, 256, 257, *b"c" * 70_000, 256]
    assert "parse_special" not in caplog.text
    assert opened()[:9] == [257, *b"a<|x|>", 256, 257]
    assert stream or "unless the source has parse_special: true: 3." in caplog.text
    assert transformers.PreTrainedTokenizerFast.from_pretrained("saved").encode("a") == [257, 97]


def test_a_model_keeps_its_bos_and_lora_tunes_the_tokens_of_a_template_that_it_never_learned():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=260, bos_token_id=257, eos_token_id=256, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("base")
    tokenizer = fixed_tokenizer(isotron.load_config(None, ["tokenizer.name=bytes"]).tokenizer)
    template = "{% for m in messages %}<|go|>{{ m.content }}<|stop|>{% endfor %}"
    files = {"tokenizer_config.json": json.dumps({"bos_token": "<s>"}), "chat_template.jinja": template}
    tokenizer.with_tokens(["<s>", "<|go|>", "<|stop|>"]).with_files(files).with_bos().save(Path("base"))

    def corpus(records, *overrides):
        given = ["model.init_from=./base", "data.val=false", "data.sequence_length=8", *overrides]
        return prepare_run(
            isotron.load_config(None, [f"data.train={write_jsonl('a.jsonl', records)}", *given])
        ).corpus

    for overrides, start in (
        ([], [257, 97]),
        (["tokenizer.add_bos=false"], [97]),
        (["data.read_version=1"], [97]),
    ):
        (opened,) = corpus([{"text": "a"}] * 9, *overrides).train.values()
        assert opened.content.shards[0].ids()[:].tolist() == [*start, 256] * 9
    assert corpus([{"messages": turns("a", "b")}], "lora.rank=2").config.lora.tokens == (258, 259)


def test_a_template_without_an_end_of_turn_learns_the_token_that_follows():
    (text, spans), *_ = texts(
        [{"messages": turns("a", "b")}], f"tokenizer.chat_template={stock_template('glm5')}"
    )
    assert text.endswith("b<|user|>")
    assert spans == ["</think>b<|user|>"]


def test_version_1_keeps_the_tokens_and_the_loss_that_its_runs_started_with():
    record = {
        "messages": [ASKED, answer("A", loss=False, reasoning="R")],
        "functions": [BARE],
        "label": False,
    }
    assert texts([record], "data.read_version=1") == [
        ("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n", ["A<|im_end|>"])
    ]


def test_data_in_memory_gives_the_batches_of_its_file_and_resumes(monkeypatch):
    records = [{"instruction": f"Q{n}", "input": "I" if n % 2 else None, "output": f"A{n}"} for n in range(8)]
    settings = dict(item.split("=") for item in BATCH) | {"data.val": False, "data.sequence_length": 64}

    def first_batch(data):
        (batch,) = batches(prepare_run(isotron.load_config(None, settings | {"data.train": data})), 1)
        return batch.ids.tolist(), batch.targets.tolist()

    reversed_twice = datasets.Dataset.from_list(records[::-1]).select(np.arange(8)[::-1])
    expected = first_batch(write_jsonl("a.jsonl", records))
    for data in (records, reversed_twice, pd.DataFrame(records), [{"path": records, "name": "mine"}]):
        assert first_batch(data) == expected
    settings |= {"data.train": records, "train.steps": 1, "log.level": "warning"}
    first = isotron.train(isotron.load_config(None, settings))
    monkeypatch.setenv("ISOTRON_CACHE", "another-cache")
    assert prepare_run(isotron.load_config(None, settings | {"run.dir": first.run_dir})).checkpoint
    with pytest.raises(isotron.InputError, match="its tokens or weights differ"):
        isotron.train(isotron.load_config(None, settings | {"data.train": records[1:]}))
    for data, message in ((iter(records), "make it a list"), ({"train": reversed_twice}, "Pass one of them")):
        with pytest.raises(isotron.InputError, match=message):
            isotron.load_config(None, {"data.train": data})


def test_a_file_in_another_format_is_not_advised_to_skip_all_its_records():
    Path("a.jsonl").write_text("prompt,completion\nQ,A\n")
    broken = {"messages": [{"who": "Ann", "said": "a"}]}
    lists = write_jsonl("d.jsonl", [{"text": ["a", "b"]}] * 3), write_jsonl("e.jsonl", [[1], [2]])
    for path in ("a.jsonl", *lists, write_jsonl("b.jsonl", [broken] * 3)):
        with pytest.raises(isotron.InputError, match="format") as caught:
            plan(path)
        assert "skip_broken" not in str(caught.value)
    with pytest.raises(isotron.InputError, match=r"line 1.*skip_broken"):
        plan(write_jsonl("c.jsonl", [broken, {"messages": turns("a", "b")}]))


def test_a_suggested_key_never_has_another_meaning():
    meant = {
        "lora.droput": "lora.dropout",
        "lora.lora_alpha": "lora.alpha",
        "train.lr": "optimizer.lr",
        "optimiser.lr": "optimizer.lr",
        **dict.fromkeys(
            ["tokenizer.dropout", "lora.seed", "optimizer.min_lr", "data.val_size", "lora.vocab_size"]
        ),
    }
    assert {
        key: (re.findall(r"Did you mean (.*)\?", unknown_key(key)) or [None])[0] for key in meant
    } == meant


@pytest.mark.parametrize(
    ("record", "labels"),
    [
        ({"goal": "Q", "sol1": "a", "sol2": "b", "label": 1}, None),
        ({"goal": "Q", "sol1": "a", "sol2": "b"}, "1\n"),
        ({"question": "Q", "answerA": "a", "answerB": "b"}, "2\n"),
        ({"Question": "Q", "A": "a", "B": "b", "C": None, "Answer": "B"}, None),
        ({"sentence": "Q _", "option1": "a", "option2": "b", "answer": "2"}, None),
    ],
)
def test_choices_may_have_a_column_each_and_their_labels_a_file(record, labels):
    if labels:
        Path("dev-labels.lst").write_text(labels)
    assert read_questions(str(write_jsonl("dev.jsonl", [record]))) == [Question("Q", ["a", "b"], 1)]
