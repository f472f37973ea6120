"""Preference pairs, labelled answers and prompts, in each shape that people keep them in."""

import csv
import json

import pytest

import isotron
from isotron.data.groups import Groups
from tests.support import plan, write_jsonl

DPO = "objective.name=dpo", "data.sequence_length=200", "data.val=false"
CHATML = "tokenizer.chat_template=chatml"


def turn(role, content):
    return {"role": role, "content": content}


def rendered(asked, answer, system=""):
    start = f"<|im_start|>system\n{system}<|im_end|>\n" * bool(system)
    return f"{start}<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n", f"{answer}<|im_end|>"


def read(records, *keys, name="pairs.jsonl"):
    """Return each record's two sides, as (what comes before the loss, what the loss is on)."""
    planned = plan(str(write_jsonl(name, records)) if records else name, *DPO, *keys)
    source, decode = planned.loader.datasets[0].examples, planned.corpus.tokenizer.decode
    assert isinstance(source, Groups)

    def side(text):
        before = text.loss_mask.argmax() if text.loss_mask.any() else len(text.ids)
        return decode(text.ids[:before].tolist()), decode(text.ids[text.loss_mask].tolist())

    return [
        tuple(text and side(text) for text in source.group(number).texts) for number in sorted(source.numbers)
    ]


Q, YES, NO = turn("user", "Is it?"), turn("assistant", "It is."), turn("assistant", "It is not.")
TEXTS = {"chosen": "It is.", "rejected": "It is not."}
SHAPES = {
    "TRL, texts": {"prompt": "Is it?", **TEXTS},
    "TRL, turns": {"prompt": [Q], "chosen": [YES], "rejected": [NO]},
    "TRL, implicit": {"chosen": [Q, YES], "rejected": [Q, NO]},
    "UltraFeedback": {"prompt": "Is it?", "chosen": [Q, YES], "rejected": [Q, NO], "messages": [Q, YES]}
    | {"score_chosen": 8.0, "score_rejected": 3.0, "prompt_id": "7f"},
    "HH-RLHF": {key: f"\n\nHuman: Is it?\n\nAssistant: {text}" for key, text in TEXTS.items()},
    "LlamaFactory, Alpaca": {"instruction": "Is it?", "input": "", **TEXTS},
    "LlamaFactory, ShareGPT": {"conversations": [{"from": "human", "value": "Is it?"}]}
    | {key: {"from": "gpt", "value": text} for key, text in TEXTS.items()},
    "Orca": {"system": "", "question": "Is it?", **TEXTS},
    "OpenAI": {
        "input": {"messages": [Q], "tools": []},
        "preferred_output": [YES],
        "non_preferred_output": [NO],
    },
}
PAIR = rendered("Is it?", "It is."), rendered("Is it?", "It is not.")


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_a_pair_needs_no_key_and_is_refused_for_supervised_tuning(shape):
    assert read([SHAPES[shape]], CHATML) == [PAIR]
    with pytest.raises(isotron.InputError, match=r"objective\.name=dpo"):
        plan("pairs.jsonl", *DPO[1:])


@pytest.mark.parametrize(
    ("shape", "written"),
    [("TRL, texts", str), ("TRL, turns", json.dumps), ("OpenAI", json.dumps), ("TRL, implicit", repr)],
)
def test_a_spreadsheet_of_pairs_reads_like_json(shape, written):
    with open("pairs.csv", "w", encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        cells = [cell if isinstance(cell, str) else written(cell) for cell in SHAPES[shape].values()]
        csv.writer(file, delimiter=";").writerows([[name.title() for name in SHAPES[shape]], cells])
    assert read(None, CHATML, name="pairs.csv") == [PAIR]


def test_a_system_prompt_is_kept_and_earlier_answers_take_no_loss():
    (found,) = read([SHAPES["Orca"] | {"system": "Be brief."}], CHATML)
    assert found[0] == rendered("Is it?", "It is.", "Be brief.")
    (found,) = read([{"chosen": [Q, NO, Q, YES], "rejected": [Q, NO, Q, NO]}], CHATML, name="long.jsonl")
    assert [side[1] for side in found] == ["It is.<|im_end|>", "It is not.<|im_end|>"]
    assert found[0][0] == found[1][0] == "".join(PAIR[1]) + "\n" + PAIR[0][0]


def test_a_model_without_a_template_reads_texts_as_they_are():
    end, asked = "<|endoftext|>", "\n\nHuman: Is it?\n\nAssistant:"
    assert read([SHAPES["TRL, texts"]]) == [(("Is it?", f"It is.{end}"), ("Is it?", f"It is not.{end}"))]
    found = read([SHAPES["HH-RLHF"]], name="hh.jsonl")
    assert found == [((asked, f" It is.{end}"), (asked, f" It is not.{end}"))]


@pytest.mark.parametrize(
    "records",
    [
        [{"prompt": "Is it?", "completion": text, "label": text == "It is."} for text in TEXTS.values()],
        [{"prompt": [Q], "completion": [YES], "label": 1}, {"prompt": [Q], "completion": [NO], "label": 0}],
        [{"messages": [Q, YES], "kto_tag": True}, {"messages": [Q, NO], "kto_tag": False}],
    ],
)
def test_a_labelled_answer_takes_one_side(records):
    assert read(records, CHATML) == [(PAIR[0], None), (None, PAIR[1])]
    with pytest.raises(isotron.InputError, match="apo_zero"):
        read(records, "objective.loss=sigmoid")


def test_labelled_answers_in_a_later_file_and_a_source_with_no_record_are_refused():
    write_jsonl("both/a.jsonl", [SHAPES["TRL, texts"]])
    write_jsonl("both/b.jsonl", [{"prompt": "Is it?", "completion": "No.", "label": False}])
    with pytest.raises(isotron.InputError, match="also has 1 single ones with a label"):
        read(None, name="both")
    with pytest.raises(isotron.InputError, match="nothing to learn"):
        plan({"path": "both/a.jsonl", "where": {"prompt": "other"}}, *DPO, "train.batch_size=auto")


def test_pairs_that_are_equal_after_the_cut_are_counted_and_dropped(caplog):
    same = {"prompt": "a", "chosen": "b" * 30 + "c", "rejected": "b" * 30 + "d"}
    records = [same, same | {"rejected": same["chosen"]}, same | {"prompt": "a" * 20}, same | {"chosen": "c"}]
    assert read(records, "data.sequence_length=20") == [(("a", "c<|endoftext|>"), ("a", "b" * 19))]
    assert "1 dropped for no answer within 20 tokens; 2 dropped for equal answers" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": None}, "line 2.*lacks an answer"),
        ({"prompt": None, "chosen": [Q, YES], "rejected": [turn("user", "No?"), NO]}, "different prompts"),
        ({"prompt": None, "chosen": "b", "rejected": "c"}, "line 2.*has no prompt"),
    ],
)
def test_a_bad_pair_is_named(record, message):
    with pytest.raises(isotron.InputError, match=message):
        read([SHAPES["TRL, texts"], record])


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Is it?", "answer": "It is."},
        {"problem": "Is it?", "input": "", "answer": "It is."},
        SHAPES["HH-RLHF"],
        {"prompt": [Q], "answer": "It is."},
        {"messages": [Q, YES]},
    ],
)
def test_a_prompt_ends_where_the_answer_starts_and_keeps_its_columns(record):
    keys = "objective.name=grpo", "objective.rewards=exact", CHATML
    assert read([record], *keys) == [((PAIR[0][0], ""), None)]
    place, kept = plan("pairs.jsonl", *DPO, *keys).loader.datasets[0].examples.record(0)
    assert place.endswith("pairs.jsonl, line 1") and kept["columns"]["answer"] == "It is."
