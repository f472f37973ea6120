"""Any text with any tokenizer: the ids are transformers', a loss is counted, and bytes are the text's own."""

import math
import random
import re
from collections import Counter
from pathlib import Path

import pytest
import tokenizers
import transformers

import isotron
from isotron.data import store, texts, vocabulary
from isotron.data.readers import documents as pieces
from isotron.infer.text import IncrementalDecoder
from tests.data.scripts import KINDS, SCRIPTS, write_tokenizer
from tests.interop.stock import stock_model
from tests.support import all_ids, cli, metrics, plan, train, write_jsonl

OURS = ("bytes", "chars", "bpe")
LEARNED = list(SCRIPTS.values())[::2]
"""Other people's tokenizers have seen every other script."""
ANY_LOSS = "tokenizer.max_unknown=1"


def mixed_texts(count=60):
    draw, words = random.Random(0), " ".join(SCRIPTS.values()).split()
    gaps = [" ", " ", " ", "", "  ", "\n", ", ", "\t"]
    mixed = (
        "".join(word + draw.choice(gaps) for word in draw.choices(words, k=draw.randint(1, 8)))
        for _ in range(count)
    )
    return [*SCRIPTS.values(), *mixed]


def tally_of(planned):
    (opened,) = planned.corpus.train.values()
    return opened.tally


@pytest.mark.parametrize("kind", [*OURS, *KINDS])
def test_ids_are_transformers_and_a_text_survives_or_its_loss_is_counted(kind):
    source = write_jsonl("a.jsonl", every := mixed_texts())
    if kind in OURS:
        plan(source, f"tokenizer.name={kind}").corpus.tokenizer.save(Path("model"))
    else:
        write_tokenizer("model", kind, LEARNED * 3)
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    stock_model("llama", vocab_size=len(theirs), num_hidden_layers=1).save_pretrained("model")
    ours, expected = isotron.load_model("model").tokenizer, []
    for text in every:
        ids = theirs(text, add_special_tokens=False).input_ids
        expected += [*ids, theirs.eos_token_id]
        assert (ours.encode(text), ours.encode_prompt(text)) == (ids, theirs(text).input_ids)
        assert ours.decode(ids) == theirs.decode(ids)
        back, tally = theirs.decode(ids, skip_special_tokens=True), ours.tally([text], ids)
        lost, counted = Counter(text) - Counter(back), tally.get("unknown", 0) + tally.get("changed", 0)
        # A decoder puts spaces between words by rules of its own.
        assert lost.total() - lost[" "] <= counted <= lost.total() + text.count(" "), text
        if kind in (*OURS, "byte-level", "llama 2", "only byte fallback"):
            assert (back, counted) == (text, 0)
    assert all_ids(source, "tokenizer.name=model", ANY_LOSS) == expected

    figures = isotron.evaluate(
        "model", [f"data.val={source}", "data.sequence_length=32", "eval.sequences=all", ANY_LOSS]
    )
    bits = figures["val_loss"] * figures["val_tokens"] / math.log(2)
    # Each separator is a byte. The first token is not scored, and spells at most the first word.
    own = sum(len(text.encode()) + 1 for text in every)
    assert bits / figures["val_bits_per_byte"] == pytest.approx(own, abs=2 * len("The "))


@pytest.mark.parametrize("kind", ["metaspace", "metaspace with unk", "unigram", "wordpiece", "wordlevel"])
def test_characters_that_the_tokenizer_lacks_are_counted_and_many_are_refused(kind, caplog):
    write_tokenizer("tok", kind, ["the fox sold pears"] * 9)
    plan(write_jsonl("few.jsonl", ["the fox sold pears"] * 30 + ["the лиса sold"] * 2), "tokenizer.name=tok")
    assert "few.jsonl: characters that the tokenizer lacks, dropped or read as unknown: 8." in caplog.text
    write_jsonl("many.jsonl", ["the лиса sold"] * 30)
    for source in ("many.jsonl", {"path": "many.jsonl", "stream": True}):
        with pytest.raises(isotron.InputError, match="lacks 120 of 390 characters, such as 'а'"):
            plan(source, "tokenizer.name=tok")
    assert tally_of(plan("many.jsonl", "tokenizer.name=tok", ANY_LOSS))["unknown"] == 120


def test_what_is_lost_is_counted_once_in_a_long_document_whose_preparation_was_interrupted(monkeypatch):
    write_tokenizer("tok", "wordpiece", ["the fox sold pears"] * 9)
    source = write_jsonl("a.jsonl", [" ".join(["The fox sold ж pears"] * 300)])
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 500)
    monkeypatch.setattr(texts, "BATCH_CHARACTERS", 500)
    monkeypatch.setattr(store, "SECONDS_BETWEEN_COMMITS", -1)
    encode, calls = texts.encode_pieces, []

    def failing_once(batch, tokenizer):
        calls.append(batch)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return encode(batch, tokenizer)

    monkeypatch.setattr(texts, "encode_pieces", failing_once)
    with pytest.raises(KeyboardInterrupt):
        plan(source, "tokenizer.name=tok")
    tally = tally_of(plan(source, "tokenizer.name=tok"))
    assert (tally["unknown"], tally["changed"]) == (300, 300)


def test_chats_tasks_and_prompts_count_what_they_lose_and_a_begun_run_is_not_refused(tiny, caplog):
    write_tokenizer("tok", "metaspace", ["the fox sold pears user assistant\n"] * 9)
    chats = write_jsonl("chats.jsonl", [{"instruction": "the fox", "output": "sold лиса"}] * 9)
    run = [*tiny, "tokenizer.name=tok", f"data.train={chats}", "data.sequence_length=64", "sample.every=0"]
    train(*run, "train.steps=1", ANY_LOSS)
    assert "chats.jsonl: characters that the tokenizer lacks, dropped or read as unknown: 36." in caplog.text
    assert train(*run, "train.steps=2", "tokenizer.max_unknown=0").step == 2
    isotron.generate("run", "the ж", tokens=1)
    assert "The prompts: characters that the tokenizer lacks, dropped or read as unknown: 1." in caplog.text
    quiz = write_jsonl("quiz.jsonl", [{"question": "the", "choices": ["лиса", "fox"], "answer": 0}])
    with pytest.raises(isotron.InputError, match=r"eval\.tasks: the tokenizer lacks 4 of 15"):
        isotron.evaluate("run", [f"eval.tasks={quiz}"])


@pytest.mark.parametrize(
    "script", ["hindi", "bengali", "tamil", "thai", "burmese", "khmer", "hebrew", "arabic"]
)
def test_bpe_merges_whole_words_in_a_script_with_combining_marks(script):
    sentence = SCRIPTS[script]
    tokenizer = plan(write_jsonl("a.jsonl", [sentence] * 40), "tokenizer.name=bpe").corpus.tokenizer
    assert [tokenizer.decode([token]) for token in tokenizer.encode(sentence)] == re.findall(
        r" ?\S+", sentence
    )


def test_a_run_keeps_a_bpe_that_splits_at_marks_and_a_new_run_is_not_served_it(tiny, monkeypatch):
    source = write_jsonl("a.jsonl", [SCRIPTS["hindi"]] * 40)
    run = [*tiny, f"data.train={source}", "tokenizer.name=auto", "sample.every=0"]
    with monkeypatch.context() as earlier:
        earlier.setattr(vocabulary, "has_marks", lambda tokenizer: False)
        train(*run, "train.steps=1")
    assert train(*run, "train.steps=2").step == 2
    assert len(isotron.load_model("run").encode(SCRIPTS["hindi"])) > 12
    assert len(all_ids(source, "tokenizer.name=bpe", "run.dir=new")) == 40 * 4


@pytest.mark.parametrize("kind", ["byte-level", "llama 2"])
def test_added_words_decode_whole_and_stream_whole(kind):
    backend, words = write_tokenizer("tok", kind, LEARNED), ["Müller", "đường", "ñandú", "河水"]
    backend.add_tokens([tokenizers.AddedToken(word, normalized=kind == "byte-level") for word in words])
    backend.save("tok/tokenizer.json")
    tokenizer = plan(write_jsonl("a.jsonl", LEARNED), "tokenizer.name=tok").corpus.tokenizer
    ids = [*tokenizer.encode("é語"), *map(backend.token_to_id, words)]
    writer = IncrementalDecoder(tokenizer, [], ())
    assert tokenizer.decode(ids) == "".join(map(writer.add, ids)) == "é語" + "".join(words)


def test_a_stop_string_is_read_as_a_delimiter_is(tiny):
    source = write_jsonl("a.jsonl", ["ab\tc\n" * 200])
    run = [*tiny, f"data.train={source}", "train.steps=40", "sample.prompts=ab", "sample.temperature=0"]
    train(*run, "sample.every=40", r"sample.stop=\n")
    assert metrics("run", "sample")[-1]["text"] == "\tc"
    for flag, stop, text in (
        ("--stop", r"\n", "ab\tc"),
        ("--stop", r"\tc", "ab"),
        ("--stop-token", r"\n", "ab\tc"),
    ):
        assert cli("generate", "run", "--prompt", "ab", "--temperature", 0, flag, stop).out == text + "\n"
