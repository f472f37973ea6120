"""Tokenizers without a tokenizer.json, or with tokens that only added_tokens.json lists."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import sentencepiece
import transformers

import isotron
from isotron.config.schema import TokenizerConfig
from isotron.data.sentencepiece import converted
from isotron.data.vocabulary import fixed_tokenizer
from tests.interop.stock import stock_model, write_base
from tests.support import BATCH, cli, documents, train

TEXTS = ("the café  sees\n語 1234", " a fox<plan> and</s> <s>an owl<|end|>")


@pytest.fixture
def tuning(stories):
    converted.cache_clear()
    return [
        *BATCH,
        "tokenizer.name=auto",
        "model.init_from=in",
        f"data.train={stories}",
        "run.dir=run",
        "train.steps=1",
    ]


def write_sentencepiece_model(case, kind="bpe"):
    stock_model(case, vocab_size=330).save_pretrained("in")
    with Path("in/tokenizer.model").open("wb") as file:
        options = {"vocab_size": 320, "model_type": kind, "byte_fallback": True, "minloglevel": 2}
        options |= {
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
            "num_threads": 1,
        }
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(documents()), model_writer=file, **options
        )
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    Path("in/tokenizer_config.json").write_text(json.dumps(settings))
    return sentencepiece.SentencePieceProcessor("in/tokenizer.model")


@pytest.mark.parametrize("case", ["llama", "mistral"])
def test_a_sentencepiece_model_gives_transformers_ids_before_and_after_a_run(case, tuning):
    original = write_sentencepiece_model(case)
    Path("in/added_tokens.json").write_text('{"<plan>": 320}')
    expected = transformers.AutoTokenizer.from_pretrained("in")(list(TEXTS)).input_ids
    assert expected[0] == [1, *original.encode(TEXTS[0])]
    assert 320 in expected[1]
    train(*tuning)
    isotron.export("run", "out")
    for name in ("in", "run", "out"):
        assert list(map(isotron.load_model(name).encode, TEXTS)) == expected
    assert transformers.AutoTokenizer.from_pretrained("out")(list(TEXTS)).input_ids == expected
    shutil.copy("in/tokenizer.model", "alone.model")
    for name in ("in", "in/tokenizer.model", "alone.model"):
        assert fixed_tokenizer(TokenizerConfig(name=name)).encode(TEXTS[0]) == expected[0][1:]


@pytest.mark.parametrize("words", ["isotron[sentencepiece]", "cannot be read as a SentencePiece model"])
def test_an_unreadable_sentencepiece_model_is_refused_unless_another_is_named(words, tuning, monkeypatch):
    stock_model("llama").save_pretrained("in")
    Path("in/tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    if "[" in words:
        monkeypatch.setitem(sys.modules, "sentencepiece", None)
    result = cli("train", *tuning)
    assert (result.code, words in result.err) == (2, True), result.err
    assert train(*tuning, "tokenizer.name=bytes").finished
    assert isotron.load_model("in", tokenizer="bytes").encode("a") == [97]


def test_added_tokens_json_counts_as_in_transformers_but_not_for_a_run_that_began_without_it(tuning):
    write_base("in", "llama")
    train(*tuning, "tokenizer.name=in")
    Path("in/added_tokens.json").write_text('{"<|end|>": 258, "<plan>": 257}')
    Path("in/special_tokens_map.json").write_text('{"pad_token": "<|end|>"}')
    assert train(*tuning, "tokenizer.name=in", "train.steps=2").finished
    expected = transformers.AutoTokenizer.from_pretrained("in")(TEXTS[1]).input_ids
    assert (257 in expected, expected[-1]) == (True, 258)
    train(*tuning, "run.dir=new")
    isotron.export("new", "out")
    assert isotron.load_model("new").encode(TEXTS[1]) == expected
    assert transformers.AutoTokenizer.from_pretrained("out")(TEXTS[1]).input_ids == expected
    Path("in/added_tokens.json").write_text("[")
    assert "added_tokens.json of" in cli("generate", "in").err
