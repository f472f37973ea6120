"""What lies past a limit in docs/limits.md is refused by name, and what is merely large is read rightly."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from isotron import InputError
from isotron.config import load_config
from isotron.data.chat import examples, template
from isotron.data.chat.formats import Conversation
from isotron.data.chat.rendering import Renderer
from isotron.data.readers import csv_records, documents
from isotron.data.readers.questions import read_questions
from isotron.data.tokenizer import Tokenizer
from tests import support
from tests.support import all_ids, byte_ids, plan, write_jsonl

PARTS = ("num_hidden_layers", "num_attention_heads", "num_experts", "max_loop_iters", "prelude_layers")
MOST = {f"model.{key}": 4096 for key in PARTS} | {
    "model.hidden_size": 2**20,
    "model.moe_intermediate_size": 2**20,
    "model.vocab_size": 2**24,
    "tokenizer.vocab_size": 2**24,
    "lora.rank": 2**16,
    "sample.count": 2**16,
    "sample.tokens": 2**20,
}


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


@pytest.mark.parametrize("key", MOST)
def test_a_number_past_its_limit_is_refused(key):
    with pytest.raises(InputError, match=f"{key}: found .* less than or equal to {MOST[key]}"):
        load_config(None, [f"{key}={MOST[key] + 1}"])
    assert f"{MOST[key]:,}" in (Path(__file__).parents[1] / "docs/limits.md").read_text()


def test_the_limits_hold_for_experts_in_all_and_for_the_configs_of_other_tools():
    assert load_config(None, ["model.num_hidden_layers=128", "model.num_experts=1024"])
    with pytest.raises(InputError, match="131,072 experts in all"):
        load_config(None, ["model.num_hidden_layers=129", "model.num_experts=1024"])
    shape = dict.fromkeys(("hidden_size", "num_attention_heads", "vocab_size", "intermediate_size"), 64)
    Path("config.json").write_text(json.dumps(shape | {"model_type": "qwen3", "num_hidden_layers": 10**7}))
    with pytest.raises(InputError, match="10,000,000 layers, and the limit is 4,096"):
        load_config(None, ["model.preset=config.json"])


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(100000) %}" * 3 + "{% endfor %}" * 3,
        "{% set x = [0] * 999 %}" + "{% for a in x %}" * 4 + "{% endfor %}" * 4,
        "{{ 'a' * 10**13 }}",
        "{{ 10**9 * ['a'] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(2000000000) }}",
        "{{ 'a'.ljust(2000000000) }}",
        "{{ [[1]] | tojson(indent=2000000000) }}",
        "{{ '%9999999999999999s' % 'a' }}",
        "{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(x=3) %}{% for a in range(99) %}{% set n.x = n.x * n.x %}{% endfor %}",
        "{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('a') }}",
        "{% for a in range(99999) %}" + "text " * 9999 + "{% endfor %}",
    ],
    ids=range(13),
)
def test_a_template_that_works_without_end_is_refused(source):
    with pytest.raises(InputError, match=r"chat_template: it works past the limit of 1,000,\d+ steps"):
        Renderer(source, {})(Conversation(turns("a", "b")))


def test_a_template_may_compare_all_turns_and_walk_all_characters_of_a_long_chat():
    pairs = "{% for a in messages %}{% for b in messages %}{% endfor %}{{ a.content }}{% endfor %}"
    assert Renderer(pairs, {})(Conversation(turns(*"a" * 1100))) == "a" * 1100
    letters = "{% for c in messages[0].content %}{% endfor %}{{ messages[0].content | length }}"
    assert Renderer(letters, {})(Conversation(turns("a" * 1_100_000))) == "1100000"


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe"])
def test_a_long_chat_is_tokenized_in_pieces_that_give_the_ids_and_the_mask_of_the_whole(
    tokenizer, monkeypatch
):
    texts = support.documents(90)
    write_jsonl("a.jsonl", [{"messages": turns(*texts[:60], texts[60], " ".join(texts))}] * 2)

    def tokenized():
        planned = plan("a.jsonl", f"tokenizer.name={tokenizer}", "data.val=false", "data.sequence_length=999")
        (shard,) = next(iter(planned.corpus.train.values())).content.shards
        return [np.array(array()[:]).tolist() for array in (shard.ids, shard.ends, shard.loss_mask)]

    whole, sizes, encode = tokenized(), [], Tokenizer.encode_rendered
    monkeypatch.setenv("ISOTRON_CACHE", "other")
    monkeypatch.setattr(template, "_BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 300)
    monkeypatch.setattr(
        Tokenizer,
        "encode_rendered",
        lambda self, texts: sizes.append(len("".join(texts))) or encode(self, texts),
    )
    assert tokenized() == whole
    assert max(sizes) < 1600 < len(" ".join(texts))


def test_a_row_of_many_cells_and_a_chat_of_many_turns_are_records_too(monkeypatch):
    for module in (csv_records, examples):
        monkeypatch.setattr(module, "RECORD_LIMIT", 2000)
    Path("a.csv").write_text("n,text\n1" + ',"a\n"' * 500)
    with pytest.raises(InputError, match="line 2: the record is longer than the limit"):
        plan("a.csv")
    with pytest.raises(InputError, match="line 1: it is longer than the limit of 2,000"):
        plan(write_jsonl("a.jsonl", [{"messages": turns(*"a" * 200)}]))


def test_a_table_s_dialect_is_found_from_a_sample_of_bounded_size(monkeypatch):
    monkeypatch.setattr(csv_records, "_SAMPLED_CHARACTERS", 100)
    texts, sizes, layout = [f"one, two\n{'three ' * n}" for n in range(40)], [], csv_records._layout
    monkeypatch.setattr(
        csv_records, "_layout", lambda lines, *rest: sizes.append(len(lines)) or layout(lines, *rest)
    )
    Path("a.csv").write_text("n;text\n" + "".join(f'1;"{text}"\n' for text in texts))
    assert all_ids("a.csv") == byte_ids(texts)
    assert max(sizes) < 20


DEEP = "[" * 100_000
ALIASES = "a0: &a0 [x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "read", "message"),
    [
        ("a.jsonl", f'{{"text": {DEEP}}}', plan, "too deep"),
        ("a.json", DEEP, plan, "too deep"),
        (
            "a.jsonl",
            json.dumps({"messages": DEEP, "n": 1}),
            lambda path: plan({"path": path, "shape": "messages"}),
            "as JSON",
        ),
        ("a.jsonl", json.dumps({"query": "a", "choices": DEEP, "gold": 0}), read_questions, "not a list"),
        ("a.yaml", ALIASES, load_config, "without end"),
        ("a.yaml", f"a: {DEEP[:2000]}", load_config, "without end"),
        (
            "a.jinja",
            "{{" + "(" * 9999,
            lambda path: Renderer(Path(path).read_text(), {}),
            "nested too deeply",
        ),
    ],
    ids=range(7),
)
def test_what_nests_without_end_is_refused(name, text, read, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        read(name)
