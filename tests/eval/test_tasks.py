"""Tasks, against lm-evaluation-harness's own back end for transformers."""

import json
import re
from pathlib import Path

import lm_eval
import pytest
import torch
import transformers
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import isotron
from isotron.data.readers.questions import read_questions
from isotron.eval.answers import _rouge
from tests.data.scripts import write_tokenizer
from tests.interop.stock import stock_model, write_base
from tests.support import cli, hub_model, instructions, questions, shared, train, write_jsonl

CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "{{query}}",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
    "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
}
KINDS = {
    "choice": CHOICE | {"num_fewshot": 2, "fewshot_split": "test"},
    "next": {"output_type": "loglikelihood", "doc_to_text": "{{query}} ", "doc_to_target": "{{choices[0]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{query * 20}}"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "{{query}}",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6, "do_sample": False},
    },
}


def task_file(name, data, settings):
    source = {"data_files": {"test": str(Path(data).absolute())}, "cache_dir": "cache"}
    values = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"} | settings
    Path(f"{name}.yaml").write_text(yaml.dump(values))
    return f"{name}.yaml"


def harness(model, files, limit=None, **options):
    manager = TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(
        model, tasks=files, task_manager=manager, limit=limit, **options, bootstrap_iters=10
    )


def responses(report, name):
    return [item for sample in report["samples"][name] for item in sample["filtered_resps"]]


def test_every_kind_of_request_gets_the_answers_of_the_harnesss_own_back_end():
    write_base("base", "qwen2")
    files = [task_file(name, write_jsonl("quiz.jsonl", questions()), kind) for name, kind in KINDS.items()]
    ours, theirs = (
        harness(isotron.load_for_harness("base"), files),
        harness(HFLM("base", device="cpu", prefix_token_id=256), files),
    )
    for name in ("choice", "next"):
        assert responses(ours, name) == [(pytest.approx(a, abs=1e-3), b) for a, b in responses(theirs, name)]
    assert responses(ours, "rolling") == pytest.approx(responses(theirs, "rolling"), rel=1e-5)
    assert responses(ours, "writing") == [text.rstrip("\ufffd") for text in responses(theirs, "writing")]
    found = json.loads(cli("eval", "base", f"eval.tasks={json.dumps(files)}", "--json").out)["tasks"]
    for name, metric in (("choice", "acc_norm"), ("choice", "acc_stderr"), ("rolling", "bits_per_byte")):
        assert found[name][metric] == pytest.approx(theirs["results"][name][f"{metric},none"], rel=1e-5)


def requests(*arguments):
    return [Instance("generate_until", {}, pair, index) for index, pair in enumerate(arguments)]


def test_generation_reads_its_settings_as_the_harnesss_own_back_end(caplog):
    write_base("base", "llama", tied=False)
    ours, theirs = isotron.load_for_harness("base"), HFLM("base", device="cpu")
    long = " ".join(one["query"] for one in questions() * 3)
    greedy = [
        (long, {"max_tokens": 9}),
        ("the owl", {"max_completion_tokens": 4, "until": "zz"}),
        ("the owl", {"max_new_tokens": 7, "temperature": 5.0, "do_sample": False}),
        ("the owl", {"max_gen_toks": 7, "temperature": 5.0, "top_k": 1}),
    ]
    expected = [text.rstrip("\ufffd") for text in theirs.generate_until(requests(*greedy))]
    assert ours.generate_until(requests(*greedy)) == expected
    assert "1 prompts of a harness task lose their start" in caplog.text
    sampled = requests(*[("the owl", {"max_tokens": 7, "temperature": 5.0})] * 3)
    assert [len(set(model.generate_until(sampled))) for model in (ours, theirs)] == [3, 3]
    ours.generate_until(requests(("a", {"max_tokens": 1, "min_p": 0.1})))
    assert "min_p of a harness task has no effect" in caplog.text
    for model, error in ((ours, isotron.InputError), (theirs, AssertionError)):
        with pytest.raises(error, match="256"):
            model.generate_until(requests(("the owl", {})))


def test_a_generation_task_with_no_room_for_its_prompt_stops_a_new_run_but_not_a_resumed_one(tiny, caplog):
    settings = KINDS["writing"] | {"generation_kwargs": {"until": ["e"]}}
    task = f"eval.tasks={task_file('writing', write_jsonl('quiz.jsonl', questions(2)), settings)}"
    with pytest.raises(isotron.InputError, match="writing: The task generates up to 256 tokens"):
        train(*tiny, task)
    train(*tiny, "train.steps=1")
    train(*tiny, "train.steps=2", task)
    assert "generates at most 8 tokens" in caplog.text


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_a_choice_is_scored_whole_when_a_token_spans_its_joint_with_the_question(kind):
    size = write_tokenizer("base", kind, ["天空是蓝色", "草地是绿色", "白 色"] * 9).get_vocab_size()
    (model := stock_model("llama", vocab_size=size)).save_pretrained("base")
    ours, theirs = isotron.load_for_harness("base"), transformers.AutoTokenizer.from_pretrained("base")
    question = theirs("天空是").input_ids
    assert len(theirs("天空是蓝色").input_ids) <= len(question)
    for choice in ("蓝色", "绿色"):
        tokens = ours.eval_model.pair("天空是", choice)[1]
        assert theirs.decode(question + tokens) == "天空是" + choice
        scores = model(torch.tensor([question + tokens])).logits[0, len(question) - 1 : -1].log_softmax(1)
        ((found, _),) = ours.loglikelihood(requests(("天空是", choice)))
        assert found == pytest.approx(scores[range(len(tokens)), tokens].sum().item(), abs=1e-3)
    with pytest.raises(isotron.InputError, match="has no tokens"):
        ours.loglikelihood(requests(("天空是", "")))


@pytest.mark.parametrize(("name", "items"), [("arc_easy", 8), ("hellaswag_1000", 3)])
def test_smollm2_scores_as_in_the_harness(name, items):
    model, path = "HuggingFaceTB/SmolLM2-135M", shared(f"eval/{name}.jsonl")
    hub_model(model)
    theirs = harness(
        HFLM(model, device="cpu", dtype="float32", batch_size=8), [task_file("t", path, CHOICE)], items
    )
    found = isotron.evaluate(model, [f"eval.tasks={path}", f"eval.task_items={items}"])["tasks"][name]
    for metric in ("acc", "acc_stderr", "acc_norm", "acc_norm_stderr"):
        assert found[metric] == pytest.approx(theirs["results"]["t"][f"{metric},none"])


def test_published_forms_of_a_question_score_alike():
    write_base("base", "gpt2")
    letters = [
        {
            "question": one["query"],
            "choices": {"text": one["choices"], "label": list("WXYZ")},
            "answerKey": "WXYZ"[one["gold"]],
        }
        for one in questions()
    ]
    endings = [
        {"ctx": one["query"], "endings": one["choices"], "label": str(one["gold"])} for one in questions()
    ]
    names = [
        str(write_jsonl(f"{n}.jsonl", records)) for n, records in enumerate((questions(), letters, endings))
    ]
    names.append("2.jsonl@0")
    found = isotron.evaluate("base", [f"eval.tasks={json.dumps(names)}", "eval.fewshot=1"])["tasks"]
    assert list(found) == ["0", "1", "2@1", "2@0"]
    assert found["0"] == found["1"] == found["2@1"]
    assert 0 < found["0"]["acc"] < 1


def test_a_files_answers_are_read_in_one_way_and_its_passages_are_kept():
    records = [{"context": "P", "question": "Q", "choices": list("1234"), "answer": gold} for gold in "24"]
    found = read_questions(str(write_jsonl("a.jsonl", records)))
    assert [(one.query, one.gold) for one in found] == [("P\nQ", 1), ("P\nQ", 3)]


def test_the_harness_can_ask_in_a_models_chat_template():
    write_base("base", "llama")
    tuning = ["model.init_from=base", "data.sequence_length=128", "train.steps=1", "run.dir=run"]
    train(*tuning, f"data.train={write_jsonl('a.jsonl', instructions())}")
    isotron.export("run", "out")
    files = [task_file("choice", write_jsonl("quiz.jsonl", questions()), CHOICE)]
    ours, theirs = (
        responses(harness(model, files, apply_chat_template=True), "choice")
        for model in (isotron.load_for_harness("run"), HFLM("out", device="cpu"))
    )
    assert ours == [(pytest.approx(a, abs=1e-3), b) for a, b in theirs]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("bad.jsonl", "bad.jsonl, line 2: its answer '7' is not a number from 0 to 2"),
        ("two.jsonl", "two.jsonl, line 1: its answer could be a choice's place or a choice's text"),
        ("long.jsonl", "long.jsonl, question 1: A continuation has 901 tokens"),
        ("few.yaml", "cannot make the requests of few"),
        ("gone.jsonl", "gone.jsonl does not exist"),
        ("gone.yaml", "gone.yaml does not exist"),
        ("broken.yaml", "lm-evaluation-harness cannot load broken.yaml"),
    ],
)
def test_a_bad_task_is_named(task, message):
    write_base("base", "gpt2")
    write_jsonl("bad.jsonl", [questions()[0], questions()[1] | {"gold": 7}])
    write_jsonl("two.jsonl", [{"question": "1+1?", "choices": list("1234"), "answer": "2"}])
    write_jsonl("long.jsonl", [{"question": "a", "choices": ["b", "c" * 900], "answer": 0}])
    task_file("few", write_jsonl("quiz.jsonl", questions()), CHOICE | {"num_fewshot": 500})
    task_file("broken", "gone.jsonl", CHOICE)
    with pytest.raises(isotron.InputError, match=re.escape(message)):
        isotron.evaluate("base", [f"eval.tasks={task}"])


def test_rouge_is_the_overlap_of_words_in_any_script():
    expected = {"rouge1": 0.75, "rouge2": 1 / 3, "rougeL": 0.75}
    assert _rouge()("The cat sat down.", "the cat lay down") == pytest.approx(expected)
    assert _rouge()("Кот сидел там долго.", "кот сидел тут долго") == pytest.approx(expected)
    assert _rouge()("猫が座る", "猫が寝る") == pytest.approx(expected)
