"""Instructions and chats: their shapes, templates, masks, rows and splits."""

import csv
import json
import os
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import isotron
from isotron.data.chat.packing import best_fit
from tests.support import (
    all_ids,
    batches,
    byte_ids,
    cli,
    documents,
    hub_tokenizer,
    instructions,
    plan,
    rows,
    shared,
    unavailable,
    write_jsonl,
)

ROOMY = ["data.sequence_length=160", "data.val=false"]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "<b>",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


def examples(source, *overrides):
    """Each one's ids, and the texts that have loss."""
    planned = plan(source, "data.sequence_length=4096", "data.val=false", *overrides)
    (opened,), found, start = planned.corpus.train.values(), [], 0
    (shard,) = opened.content.shards
    for end in shard.ends().tolist():
        ids, flags = shard.ids()[start:end].tolist(), bytes(shard.loss_mask()[start:end])
        spans = [planned.corpus.tokenizer.decode(ids[slice(*m.span())]) for m in re.finditer(b"\1+", flags)]
        found.append((ids, spans))
        start = end
    return found, planned.corpus.tokenizer


def texts(records, *overrides):
    found, tokenizer = examples(write_jsonl("in.jsonl", records), *overrides)
    return [(tokenizer.decode(ids), spans) for ids, spans in found]


def stock_template(name):
    path = Path(os.environ.get("TRL", "none"), "trl", "chat_templates", f"{name}.jinja")
    return path if path.is_file() else unavailable("needs TRL's copies of chat templates, as `make test` has")


def test_the_instruction_template_is_dollys():
    records = [
        {"instruction": "Add", "context": "1 2", "response": "3"},
        {"instruction": "Hi", "response": "Ho"},
    ]
    assert texts(records, "tokenizer.chat_template=instruction") == [
        ("### Instruction\nAdd\n### Context\n1 2\n### Answer\n3<|endoftext|>", ["3<|endoftext|>"]),
        ("### Instruction\nHi\n### Answer\nHo<|endoftext|>", ["Ho<|endoftext|>"]),
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Add", "context": "1 2", "response": "3", "system": "Be brief"},
        {"Instruction": "Add", "Input": "1 2", "Output": 3, "System": "Be brief"},
        {"prompt": "Add\n\n1 2", "completion": "3", "system": "Be brief"},
        {
            "prompt": [{"role": "system", "content": "Be brief"}, *turns("Add\n\n1 2")],
            "completion": turns("", "3")[1:],
        },
        {"messages": turns([{"type": "text", "text": "Add\n\n1 2"}], "3"), "system": "Be brief", "id": "a"},
        {"conversation": turns("Add\n\n1 2", "3"), "system": "Be brief", "conversation_id": "a"},
        {
            "conversations": [
                {"from": who, "value": text}
                for who, text in (("system", "Be brief"), ("human", "Add\n\n1 2"), ("gpt", "3"))
            ]
        },
    ],
)
def test_every_shape_gives_the_same_chat(record):
    parts = "system\nBe brief", "user\nAdd\n\n1 2", "assistant\n3"
    assert texts([record]) == [
        ("".join(f"<|im_start|>{part}<|im_end|>\n" for part in parts), ["3<|im_end|>"])
    ]


def test_tables_and_named_columns_give_the_same_examples():
    records = instructions()
    expected = examples(write_jsonl("a.jsonl", records))[0]
    parquet.write_table(pa.Table.from_pylist(records), "a.parquet")
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        file.write("My export;;;\n")
        (writer := csv.DictWriter(file, list(records[0]), delimiter=";")).writeheader()
        writer.writerows(records)
    write_jsonl(
        "b.jsonl",
        [
            {"q": "\n\n".join(filter(None, (r["instruction"], r["context"]))), "a": r["response"]}
            for r in records
        ],
    )
    for source in ("a.parquet", "a.csv", {"path": "b.jsonl", "prompt_key": "q", "answer_key": "a"}):
        assert examples(source)[0] == expected
    assert examples({"path": "a.csv", "where": {"category": "open_qa"}})[0] == expected[1::2]


def test_a_conversation_column_is_a_chat_in_any_table_but_not_if_it_holds_prose():
    chat = turns("Add", "3")
    expected = examples(write_jsonl("a.jsonl", [{"messages": chat}]))[0]
    parquet.write_table(pa.Table.from_pylist([{"model": "m", "conversation": chat}]), "a.parquet")
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["conversation"], [json.dumps(chat)]])
    for source in ("a.parquet", {"path": "a.csv", "shape": "messages"}):
        assert examples(source)[0] == expected
    prose = "Anna: Hello. Ben: Good morning."
    assert all_ids(write_jsonl("b.jsonl", [{"conversation": prose}])) == byte_ids([prose])


def test_a_context_that_first_occurs_late_in_a_file_is_read():
    records = [{"instruction": "a", "response": "b"}] * 150 + [
        {"instruction": "a", "context": "LATE", "response": "b"}
    ]
    assert "LATE" in texts(records)[-1][0]


def test_a_text_column_is_still_read_as_text_unless_a_shape_is_named(caplog):
    path = write_jsonl("a.jsonl", [record | {"text": "x" * 50} for record in instructions()])
    assert set(rows(plan(path), 1)[0]) <= {ord("x"), 256}
    assert "shape: dolly would read it as examples" in caplog.text
    assert len(examples({"path": path, "shape": "dolly"})[0]) == 40


def test_only_the_completion_and_turns_with_weight_are_learned():
    asked = {"prompt": turns("a", "b", "c"), "completion": turns("", "d")[1:]}
    assert texts([asked])[0][1] == ["d<|im_end|>"]
    weighted = turns("a", "b", "c", "d")
    weighted[3]["weight"] = 0
    assert texts([{"messages": weighted}])[0][1] == ["b<|im_end|>"]


def test_tool_calls_are_the_same_in_both_shapes_and_their_results_have_no_loss():
    openai = CALL | {"function": {"name": "weather", "arguments": json.dumps({"city": "Köln"})}}
    messages = [*turns("Rain?"), {"role": "assistant", "content": None, "tool_calls": [openai]}]
    messages += [{"role": "tool", "content": "wet"}, *turns("", "Yes")[1:]]
    said = (
        ("human", "Rain?"),
        ("function_call", json.dumps(CALL["function"])),
        ("observation", "wet"),
        ("gpt", "Yes"),
    )
    first = texts([{"messages": messages, "tools": TOOLS}])
    assert first == texts(
        [{"conversations": [{"from": a, "value": b} for a, b in said], "tools": json.dumps(TOOLS)}]
    )
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call><|im_end|>'
    assert first[0][1] == [call, "Yes<|im_end|>"]
    assert '"description": "<b>"' in first[0][0]


THINKING = turns(
    "Why?", "<think>\nHm.\n</think>\n\nBecause.", "And? assistant\n", "<think>\nAh.\n</think>\n\nSo."
)
CALLING = [
    *turns("Rain?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "wet"},
    *turns("", "Yes")[1:],
]
PLAIN = [{"role": "system", "content": "Yes"}, *turns("Yes", " Yes ", "Yes", "Yes")]
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("qwen3", THINKING, ["Because.<|im_end|>", "<think>\nAh.\n</think>\n\nSo.<|im_end|>"]),
        ("qwen3", PLAIN, [" Yes <|im_end|>", "<think>\n\n</think>\n\nYes<|im_end|>"]),
        ("qwen3", CALLING, [QWEN_CALL, "<think>\n\n</think>\n\nYes<|im_end|>"]),
        ("qwen2_5", CALLING, [QWEN_CALL, "Yes<|im_end|>"]),
        ("llama3_2", PLAIN, ["Yes<|eot_id|>"] * 2),
        (
            "llama3_1",
            CALLING,
            ['{"name": "weather", "parameters": {"city": "Köln"}}<|eot_id|>', "Yes<|eot_id|>"],
        ),
        ("gemma3", PLAIN, ["Yes<end_of_turn>"] * 2),
        ("phi3", PLAIN, [" Yes <|end|>", "Yes<|end|>"]),
        ("mistral", turns("a", "b", "c", "d"), [" b<|endoftext|>", " d<|endoftext|>"]),
        (
            "gptoss",
            turns("a", "b", "c", "d"),
            [f"<|channel|>final<|message|>{end}" for end in ("b<|end|>", "d<|return|>")],
        ),
        ("qwen3_training", turns("a", "b"), ["<think>\n\n</think>\n\nb<|im_end|>"]),
    ],
)
def test_a_stock_template_gives_transformers_ids_and_loss_on_the_answers(name, messages, expected):
    record = {"messages": messages, "tools": TOOLS if messages is CALLING else None}
    added = ["tokenizer.add_tokens=['<start_of_turn>','<end_of_turn>']"] * (name == "gemma3")
    base = f"tokenizer.name={hub_tokenizer('HuggingFaceTB/SmolLM2-135M')}"
    [(ids, spans)], tokenizer = examples(
        write_jsonl("a.jsonl", [record]), base, f"tokenizer.chat_template={stock_template(name)}", *added
    )
    tokenizer.save(Path("saved"))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained("saved")
    assert ids == theirs.apply_chat_template(messages, tools=record["tools"])["input_ids"]
    # A line end that opens the turn and a blank that begins the answer may be one token.
    assert [span.removeprefix("\n") for span in spans] == expected


def test_a_models_own_template_is_used_unedited():
    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", shared("instruct/messages_fastchat.jsonl")
    hub_tokenizer(name)
    (found, tokenizer), theirs = (
        examples(path, f"tokenizer.name={name}"),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    assert tokenizer.chat_template == theirs.chat_template
    for (ids, spans), line in zip(found, path.read_text().splitlines(), strict=True):
        messages = json.loads(line)["messages"]
        assert ids == theirs.apply_chat_template(messages)["input_ids"]
        assert spans == [f"{message['content']}<|im_end|>" for message in messages[1::2]]


def test_the_two_fastchat_files_give_identical_batches():
    files = shared("instruct/messages_fastchat.jsonl"), shared("instruct/sharegpt_fastchat.json")
    first, second = (
        batches(plan(path, "data.sequence_length=512", "tokenizer.name=bpe"), 30) for path in files
    )
    for part in ("ids", "targets", "positions"):
        assert [getattr(batch, part).tolist() for batch in first] == [
            getattr(batch, part).tolist() for batch in second
        ]


def test_generation_tags_say_where_an_answer_starts():
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }} {% else %}"
        "{% generation %}A: {{ m.content }}{% endgeneration %}{{ eos_token }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}A: {% endif %}"
    )
    assert texts([{"messages": turns("a", "b")}], f"tokenizer.chat_template={template}")[0][1] == [
        "A: b<|endoftext|>"
    ]


def test_a_template_that_writes_the_date_keeps_the_day_of_the_start():
    template = "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    overrides = f"tokenizer.chat_template={template}", "tokenizer.chat_date=1999-02-03"
    assert texts([{"messages": turns("a", "b")}], *overrides)[0][0].startswith("1999a")
    assert plan("in.jsonl", *ROOMY, overrides[0]).config.tokenizer.chat_date.year > 2025


def pieces(planned, steps):
    """The examples of each row, as (ids, targets), without the padding."""
    found = []
    for batch in batches(planned, steps):
        for ids, targets, positions in zip(
            batch.ids.tolist(), batch.targets.tolist(), batch.positions.tolist(), strict=True
        ):
            starts = [index for index, position in enumerate(positions) if position == 0]
            found += [
                (ids[a:b], targets[a:b])
                for a, b in zip(starts, [*starts[1:], None], strict=True)
                if ids[a] != 256
            ]
    return found


@pytest.mark.parametrize("loss_on", ["answers", "all"])
def test_an_epoch_of_packed_rows_holds_each_example_once_and_whole(loss_on):
    path = write_jsonl("a.jsonl", instructions(200))
    planned = plan(path, *ROOMY, "train.batch_size=1", f"data.loss_on={loss_on}")
    (dataset,), (every, tokenizer) = planned.loader.datasets, examples(path)
    found = pieces(planned, dataset.size)
    assert sorted(ids for ids, _ in found) == sorted(ids for ids, _ in every)
    assert dataset.examples.padding == pytest.approx(
        1 - sum(len(ids) for ids, _ in every) / (160 * dataset.size)
    )
    assert dataset.examples.padding < 0.06
    answers = {tuple(ids): spans[0] for ids, spans in every}
    for ids, targets in found:
        learned = tokenizer.decode([target for target in targets if target >= 0])
        assert learned == (answers[tuple(ids)] if loss_on == "answers" else tokenizer.decode(ids[1:]))
        assert all(
            target in (-100, following) for target, following in zip(targets, [*ids[1:], -100], strict=True)
        )


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_packing_never_overlaps_or_splits_an_example(sizes):
    places = best_fit(np.array(sizes), 20).tolist()
    taken = [place + offset for place, size in zip(places, sizes, strict=True) for offset in range(size)]
    assert len(set(taken)) == len(taken)
    assert all(place // 20 == (place + size - 1) // 20 for place, size in zip(places, sizes, strict=True))
    assert max(taken) // 20 + 1 <= 11 / 9 * sum(sizes) / 10 + 1


def test_concatenation_fills_rows_and_loses_no_target():
    path = write_jsonl("a.jsonl", instructions())
    planned = plan(
        path, "data.val=false", "data.packing=concatenate", "data.loss_on=all", "train.batch_size=1"
    )
    every = batches(planned, planned.loader.datasets[0].size)
    assert every[0].positions is None
    total = sum(len(ids) for ids, _ in examples(path)[0])
    assert sum(int((batch.targets >= 0).sum()) for batch in every) == total - 1 > 16 * (len(every) - 1)


def test_long_examples_are_cut_or_dropped_and_counted(caplog):
    records = [
        {"prompt": "a" * asked, "completion": "b" * said} for asked, said in ((1, 1), (1, 90), (90, 1))
    ]
    path, short = write_jsonl("a.jsonl", records), ["data.sequence_length=40", "data.val=false"]
    assert plan(path, *short).loader.datasets[0].examples.kept == 2
    assert (
        "2 of 3 training examples are longer than 40 tokens. Of them, 1 lose their end and 1 are dropped"
        in caplog.text
    )
    assert plan(path, *short, "data.long_examples=drop").loader.datasets[0].examples.kept == 1
    with pytest.raises(isotron.InputError, match="nothing is left to learn"):
        plan(path, "data.sequence_length=8", "data.val=false")


@pytest.mark.parametrize(("size", "count"), [(8, 8), (0.25, 10)])
def test_the_split_is_seeded_and_shares_no_example(size, count):
    path = write_jsonl("a.jsonl", instructions())

    def parts(*overrides):
        planned = plan(path, "data.sequence_length=160", f"data.test_size={size}", *overrides)
        (dataset,), decode = planned.loader.datasets, planned.corpus.tokenizer.decode
        held = dataset.examples, dataset.validation.examples, dataset.test.examples
        return [{int(re.search(r"\d+", decode(ids))[0]) for ids, _ in part.last_turns()} for part in held]

    train, validation, test = parts()
    assert (len(validation), len(test), len(train)) == (2, count, 38 - count)
    assert train | validation | test == set(range(40))
    assert parts("tokenizer.chat_template=instruction", "data.sequence_length=200")[2] == test
    assert parts("run.seed=1")[2] != test


def test_text_has_a_test_too_which_is_never_trained_on():
    planned = plan(write_jsonl("a.jsonl", documents(40)), "data.test_size=5", "train.batch_size=1")
    (test,) = next(zip(planned.loader.held_out_batches(planned.loader.test[0], 9)))
    assert len(test.ids) == 5
    assert len(trained := rows(planned, planned.loader.datasets[0].size)) > 100
    assert sum(row in trained for row in test.ids.tolist()) == 0


def test_examples_blend_with_text_which_keeps_its_loss_and_positions():
    sources = [
        {"path": write_jsonl(name, records), "weight": 1}
        for name, records in (("a.jsonl", instructions()), ("b.jsonl", documents()))
    ]
    (batch,) = batches(plan(sources, *ROOMY), 1)
    assert batch.sources == ["a.jsonl"] * 2 + ["b.jsonl"] * 2
    assert (batch.targets[2:] >= 0).all()
    assert batch.positions[2:].tolist() == [list(range(160))] * 2
    assert (batch.targets[:2] < 0).any(1).all()


def test_peek_shows_what_is_trained_in_colour_and_obeys_no_escape_of_the_data():
    write_jsonl("a.jsonl", [{"prompt": "[red]Q\x1b[31m", "completion": "A"}])
    arguments = ["peek", "data.train=a.jsonl", "tokenizer.name=bytes", *ROOMY, "train.batch_size=1"]
    coloured, plain = cli(*arguments, "--color").out, cli(*arguments).out
    assert "\x1b[32mA<|im_end|>\x1b[0m" in coloured
    assert "[red]Q\\x1b[31m" in coloured
    assert re.sub("\x1b\\[\\d+m", "", coloured) == plain
    assert re.search(r"‖⟦1\d\d x <\|endoftext\|>⟧", plain)


@pytest.mark.parametrize(
    ("record", "overrides", "message"),
    [
        (
            {"messages": [{"role": "narrator", "content": "a"}]},
            [],
            "line 2: the role of turn 1 is 'narrator'",
        ),
        ({"messages": ["a"]}, [], "line 2: turn 1 is not an object"),
        ({"messages": [{"role": "user", "text": "a"}]}, [], "line 2: turn 1 has no content"),
        ({"messages": turns("a", [{"type": "image"}])}, [], "line 2: turn 2 is not text"),
        ({"messages": CALLING}, ["tokenizer.chat_template=plain"], "leaves out its tool calls"),
        ({"messages": CALLING}, ["tokenizer.chat_template=instruction"], "no place for the role tool"),
        ({}, ["tokenizer.chat_template={{ messages[-1].content }}"], "cannot learn to stop"),
        (
            {},
            ["tokenizer.add_tokens=['<tool>']"],
            "ends an answer with <|im_end|>, which the tokenizer lacks",
        ),
        ({}, ["tokenizer.chat_template={% if %}"], "line 1 is not valid Jinja"),
        ({}, ["tokenizer.chat_template={{ messages.__class__.__mro__[0] }}"], "unsafe"),
        ({}, ["tokenizer.chat_template={{ messages | dictsort }}"], "the chat template fails on it"),
        ({}, ["tokenizer.chat_template=chatlm"], "Did you mean chatml"),
        ({}, ["data.test_size=1"], "leaves too few to train on"),
    ],
)
def test_bad_examples_and_templates_are_refused_by_name(record, overrides, message):
    write_jsonl("a.jsonl", [{"messages": turns("a", "b")}, record])
    with pytest.raises(isotron.InputError, match=re.escape(message)):
        plan("a.jsonl", *ROOMY, *overrides)


def test_what_is_skipped_or_reread_is_counted(caplog):
    chats = turns("a", "b"), turns("a"), turns("a", " "), turns("<|im_end|>", "b"), ["broken"]
    write_jsonl("a.jsonl", [{"messages": chat} for chat in chats])
    assert len(examples({"path": "a.jsonl", "skip_broken": True})[0]) == 2
    for sentence in ("with no answer, skipped: 2", "broken records, skipped: 1", "is read as that token: 1"):
        assert sentence in caplog.text
    with pytest.raises(isotron.InputError, match="nothing to learn"):
        plan(write_jsonl("b.jsonl", [{"messages": turns("a")}]), *ROOMY)


def test_calls_from_parquet_keep_their_own_arguments_and_json_keeps_its_nulls():
    def record(arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [*turns("a"), call]}

    records = [record({"city": "Rome"}), record({"a": 1})]
    parquet.write_table(pa.Table.from_pylist(records), "a.parquet")
    assert examples("a.parquet")[0] == examples(write_jsonl("a.jsonl", records))[0]
    assert '"default": null' in texts([records[0] | {"tools": [{"name": "f", "default": None}]}])[0][0]


def test_no_part_of_an_example_is_lost_unseen(caplog):
    around = {"context": "C", "input": "I", "history": [["H", "J"]]}
    whole = texts([{"messages": turns("H", "J", "Q\n\nC\n\nI", "A")}])[0][0]
    for names in (("prompt", "completion"), ("instruction", "response"), ("instruction", "output")):
        assert texts([dict(zip(names, "QA", strict=True)) | around])[0][0] == whole
    as_json = {"prompt": json.dumps(turns("Q")), "completion": json.dumps(turns("Q", "A")[1:])}
    assert texts([as_json]) == texts([{"messages": turns("Q", "A")}])
    chat = turns("", "b", "c", "d", "e", "f")
    chat[1]["weight"], chat[3]["train"], chat[5]["reasoning_content"] = "0", False, "hm"
    found = texts([{"messages": chat, "tools": [{"name": "f"}]}], "tokenizer.chat_template=plain")
    assert found[0][1] == ["f<|endoftext|>"]
    for sentence in (
        "empty question, kept: 1",
        "tools the chat template leaves out: 1",
        "reasoning the chat",
    ):
        assert sentence in caplog.text


def test_val_from_is_said_to_have_no_effect_on_examples(caplog):
    plan(write_jsonl("a.jsonl", instructions()), *ROOMY)
    assert "data.val_from" not in caplog.text
    plan("a.jsonl", *ROOMY, "data.val_from=end")
    assert "data.val_from has no effect" in caplog.text
