import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from isotron import InputError
from isotron.config.schema import TokenizerConfig
from isotron.data import store, texts
from isotron.data.readers import documents as pieces
from isotron.data.vocabulary import fixed_tokenizer
from tests.support import (
    BATCH,
    all_ids,
    byte_ids,
    documents,
    hub_tokenizer,
    plan,
    shared,
    write_jsonl,
    write_stories,
)

TEXTS = documents()


def entries():
    return [path.parent for path in Path(os.environ["ISOTRON_CACHE"]).rglob("state.json")]


@pytest.mark.parametrize("name", ["bpe", "bytes", "chars"])
def test_our_tokenizers_lose_nothing_and_transformers_reads_them(name):
    source = write_stories("a.txt", [*TEXTS, "語 🙂 <|endoftext|>  x"])
    tokenizer, text = plan(source, f"tokenizer.name={name}").corpus.tokenizer, TEXTS[0] + " 語🙂"
    tokenizer.save(Path("saved"))
    theirs = transformers.AutoTokenizer.from_pretrained("saved")
    assert tokenizer.encode(text) == theirs(text).input_ids
    assert theirs.eos_token_id == tokenizer.separator_id
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.spelling.byte_count(tokenizer.encode(text)) == len(text.encode())
    assert all_ids(source, f"tokenizer.name={name}").count(tokenizer.separator_id) == len(TEXTS) + 1


def test_bpe_has_the_size_asked_for_and_is_the_same_each_time(monkeypatch):
    found = []
    for cache in ("one", "two"):
        monkeypatch.setenv("ISOTRON_CACHE", str(Path(cache).absolute()))
        found.append(
            plan(
                shared("text/c4_sample.jsonl"), "tokenizer.name=bpe", "tokenizer.vocab_size=3000"
            ).corpus.tokenizer
        )
    assert found[0].size == 3000
    assert found[0].files == found[1].files


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_long_file_gets_a_hub_tokenizers_own_ids_and_its_document_separator(name):
    theirs, path = tokenizers.Tokenizer.from_file(hub_tokenizer(name)), shared("text/wikitext2_valid.txt")
    expected = [*theirs.encode(path.read_text("utf-8")).ids, theirs.token_to_id("<|endoftext|>")]
    assert all_ids(path, f"tokenizer.name={name}") == expected


def test_cutting_a_document_changes_no_token_where_the_tokenizer_adds_a_prefix(monkeypatch):
    theirs, text = tokenizers.Tokenizer(models.BPE()), " ".join(TEXTS)
    theirs.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    theirs.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    theirs.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=200, special_tokens=["</s>"], show_progress=False)
    )
    theirs.save("spm.json")
    monkeypatch.setattr(pieces, "PIECE_CHARACTERS", 500)
    assert all_ids(write_jsonl("a.jsonl", [text]), "tokenizer.name=spm.json") == [*theirs.encode(text).ids, 0]


def test_ids_past_16_bits_are_stored_whole():
    wide = tokenizers.Tokenizer(models.WordLevel({f"w{index}": index for index in range(70_000)}, "w0"))
    wide.pre_tokenizer = pre_tokenizers.Whitespace()
    wide.save("wide.json")
    write_jsonl("a.jsonl", ["w69999 w65536 w3"])
    with pytest.raises(InputError, match="has no end-of-text token"):
        all_ids("a.jsonl", "tokenizer.name=wide.json")
    assert all_ids("a.jsonl", "tokenizer.name=wide.json", "tokenizer.separator=w1") == [69_999, 65_536, 3, 1]
    assert (entries()[0] / "ids").stat().st_size == 16


def test_the_separator_can_be_a_character_or_none():
    write_jsonl("a.jsonl", ["ab", "c"])
    assert all_ids("a.jsonl", 'tokenizer.separator="\\n"') == list(b"ab\nc\n")
    assert all_ids("a.jsonl", "tokenizer.name=chars", "tokenizer.separator=null") == [0, 1, 2]
    assert all_ids("a.jsonl", "tokenizer.separator=2") == [97, 98, 2, 99, 2]


@pytest.mark.parametrize("content", ["{", "[]"])
def test_a_damaged_generation_config_is_refused_by_name(content):
    tokenizer = fixed_tokenizer(TokenizerConfig(name="bytes")).with_files({"generation_config.json": content})
    with pytest.raises(InputError, match=r"generation_config\.json is not a JSON object"):
        _ = tokenizer.stop_ids


def test_the_cache_is_keyed_by_content_and_a_damaged_entry_is_made_again(caplog):
    all_ids(write_stories("a.txt", ["same size one"]))
    all_ids(write_stories("elsewhere/b.txt", ["same size one"]), "run.seed=5")
    assert caplog.text.count("Tokenizing") == 1
    os.truncate(entries()[0] / "ids", 4)
    assert all_ids("a.txt") == byte_ids(["same size one"])
    times = Path("a.txt").stat()
    os.utime(write_stories("a.txt", ["same size two"]), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert all_ids("a.txt") == byte_ids(["same size two"])


def test_interrupted_preparation_goes_on_where_it_was(monkeypatch):
    monkeypatch.setattr(texts, "BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(store, "SECONDS_BETWEEN_COMMITS", -1)
    encode, encoded = texts.encode_pieces, []

    def failing_once(batch, tokenizer):
        encoded.extend(piece.text for piece in batch)
        if encoded.count(TEXTS[100]) == 1 and any(piece.text == TEXTS[100] for piece in batch):
            raise KeyboardInterrupt
        return encode(batch, tokenizer)

    monkeypatch.setattr(texts, "encode_pieces", failing_once)
    with pytest.raises(KeyboardInterrupt):
        all_ids(write_stories("a.txt"))
    with (entries()[0] / "ids").open("ab") as file:
        file.write(b"a torn write")
    assert all_ids("a.txt") == byte_ids(TEXTS)
    assert {encoded.count(text) for text in TEXTS[:80]} == {1}


def test_processes_that_prepare_at_once_do_the_work_once():
    many = documents(30_000)
    command = [
        sys.executable,
        "-m",
        "isotron",
        "prepare",
        *BATCH,
        "tokenizer.name=bpe",
        f"data.train={write_stories('a.txt', many)}",
    ]
    started = [
        subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
        for _ in range(3)
    ]
    said = "".join(process.communicate()[1] for process in started)
    assert [process.returncode for process in started] == [0, 0, 0]
    assert (said.count("Training a BPE"), said.count("Tokenizing")) == (1, 1)
    tokenizer = plan("a.txt", "tokenizer.name=bpe").corpus.tokenizer
    assert tokenizer.decode(all_ids("a.txt", "tokenizer.name=bpe")) == "".join(
        f"{text}<|endoftext|>" for text in many
    )


def test_chars_spells_a_fraction_of_long_documents():
    path = write_jsonl("a.jsonl", [f"{letter}{letter} " * 50_000 for letter in "abcdefgh"])
    assert 0 < len(all_ids({"path": str(path), "fraction": 0.2}, "tokenizer.name=chars")) < 400_000
