import gzip
import json
import os
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from isotron import InputError, IsotronError
from isotron.data import Cursor, chunks, stream
from isotron.data.readers import parts
from isotron.data.tokens import Sequences
from tests.support import (
    assert_same_bits,
    batches,
    byte_ids,
    documents,
    metrics,
    plan,
    rows,
    steps_saved,
    train,
    write_jsonl,
    write_stories,
)

TEXTS = documents(600)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 700)
    monkeypatch.setattr(chunks, "KEPT_CHUNKS", 12)
    monkeypatch.setattr(parts, "PART_BYTES", 3000)
    monkeypatch.setattr(stream, "ROUND_TOKENS", 2000)


@pytest.fixture
def encoded(monkeypatch):
    """Every document that is tokenized."""
    seen, encode = [], chunks.encode_pieces
    monkeypatch.setattr(
        chunks, "encode_pieces", lambda batch, tokenizer: seen.extend(batch) or encode(batch, tokenizer)
    )
    return seen


def write_corpus(kind, files, texts=TEXTS):
    Path("www").mkdir(exist_ok=True)
    for index in range(files):
        path, share = Path(f"www/{index}.{kind}"), texts[index::files]
        if kind == "parquet":
            parquet.write_table(pa.table({"text": share}), path, row_group_size=25)
        elif kind == "txt":
            write_stories(path, share)
        else:
            content = write_jsonl(path, share).read_bytes()
            path.write_bytes(gzip.compress(content) if kind.endswith("gz") else content)
    return {"path": "www", "stream": True}


def text_in_order(planned, passes):
    """The rounds' tokens, before their sequences are shuffled."""
    dataset, state, ids = planned.loader.datasets[0].sequences, {}, []
    while (state := dataset.take(state, 1, None, 0))["pass"] < passes:
        if state["used"] == 1:
            ids = (
                ids[: len(ids) - len(state["round"]["ids"])] + dataset._round.tokens.shards[0].ids().tolist()
            )
    dataset.close()
    return [
        bytes(part[:-1].tolist()).decode()
        for part in np.split(ids, np.flatnonzero(np.equal(ids, 256)) + 1)[:-1]
    ]


@pytest.mark.parametrize(
    ("kind", "files"), [("jsonl", 1), ("jsonl.gz", 6), ("parquet", 3), ("txt", 1), ("jsonl", 9)]
)
def test_each_document_comes_once_a_pass_in_a_new_order(kind, files, server):
    planned = plan(write_corpus(kind, files) | {"path": f"{server.url}/"})
    held = planned.loader.validation[0].tokens.shards[0].ids().tolist()
    found = text_in_order(planned, passes=2)
    first, second = found[: len(found) // 2], found[len(found) // 2 :]
    assert sorted(first) == sorted(second) == sorted(set(first))
    assert set(first) < set(TEXTS)
    assert Counter(byte_ids(first) + held) == Counter(byte_ids(TEXTS))
    assert first != second
    assert len(list(Path(os.environ["ISOTRON_CACHE"]).rglob("*.npz"))) <= 12 + 2


def test_the_batches_of_a_pass_hold_every_token_once():
    ids = byte_ids(TEXTS)
    planned = plan(
        write_corpus("jsonl", 2), "data.val=false", "train.batch_size=1", "data.mask_documents=true"
    )
    every = batches(planned, (len(ids) - 1) // 16)
    missing = Counter(ids)
    missing.subtract(token for batch in every for token in batch.ids[0].tolist())
    assert min(missing.values()) >= 0
    assert missing.total() <= 16
    assert all(np.array_equal(batch.positions[:, 1:] == 0, batch.ids[:, :-1] == 256) for batch in every)


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz", "parquet"])
def test_a_stream_resumes_anywhere_and_tokenizes_only_its_current_chunks_again(kind, monkeypatch, encoded):
    source = write_corpus(kind, 2)
    steps = list(plan(source).loader.batches(Cursor(), 1200))
    assert rows(plan(source, "train.batch_size=8"), 30) == rows(plan(source), 60)
    for step in (1, 333, 700, 1100):
        monkeypatch.setenv("ISOTRON_CACHE", str(Path(f"empty-{step}").absolute()))
        planned, stored = plan(source), json.dumps(asdict(steps[step - 1][1]))
        encoded.clear()
        found = rows(planned, step + 50, Cursor(**json.loads(stored)))
        assert found == [row for batch, _ in steps[step : step + 50] for row in batch.ids.tolist()]
        assert len(encoded) < len(TEXTS) / 2
        assert len(stored) < 1000


def test_training_starts_after_the_first_pieces_and_outlasts_faults(server, caplog):
    source = write_corpus("parquet", 40, documents(20_000)) | {"path": f"{server.url}/*.parquet"}
    server.faults = [None, 503, "cut", None, 502]
    expected = rows(plan(source | {"path": "www"}, "data.val=false"), 5)
    assert rows(plan(source, "data.val=false"), 5) == expected
    assert "Trying again" in caplog.text
    assert 0 < server.sent < sum(path.stat().st_size for path in Path("www").iterdir()) / 2


def test_readers_that_share_a_cache_tokenize_each_chunk_once(monkeypatch, encoded):
    monkeypatch.setattr(chunks, "KEPT_CHUNKS", 1000)
    source = write_corpus("jsonl", 2)
    with ThreadPoolExecutor(3) as pool:
        seen = list(pool.map(lambda planned: rows(planned, 400), [plan(source) for _ in range(3)]))
    assert seen[0] == seen[1] == seen[2]
    assert len(encoded) == len(set(encoded)) > 200


def test_repeats_and_broken_records_are_reported_during_the_run(tiny, caplog):
    with write_jsonl("a.jsonl", TEXTS[:20]).open("a") as file:
        file.write("{broken\n")
    train(
        *tiny,
        "data.train={path: a.jsonl, stream: true, skip_broken: true}",
        "train.steps=40",
        "tokenizer.name=bpe",
    )
    assert caplog.text.count("broken records, skipped: 1") == 1
    assert "has been read to its end, and repeats" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.steps=null", "train.epochs=1"], "train.steps or train.tokens"),
        (["tokenizer.name=chars"], "chars must see all the text"),
        (["data.sequence_length=100000"], "tokens for training, but one sequence needs 100,001"),
        (["data.stages=[{start_step: 2, train: [{path: www, stream: true}, random]}]"], "needs a weight"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        rows(plan(write_corpus("jsonl", 1), *overrides), 1)


def test_a_broken_record_saves_the_run_and_skipping_it_carries_the_stream_on(tiny):
    write_corpus("jsonl.gz", 1)
    lines = gzip.decompress(Path("www/0.jsonl.gz").read_bytes()).splitlines(keepends=True)
    Path("www/0.jsonl.gz").write_bytes(gzip.compress(b"".join([*lines[:200], b"{broken\n", *lines[200:]])))
    settings, skipping = (
        [*tiny, "train.batch_size=64", "train.steps=25"],
        "data.train={path: www, stream: true, skip_broken: true}",
    )
    with pytest.raises(IsotronError, match=r"line 201: .* saved at step") as failure:
        train(*settings, "data.train={path: www, stream: true}")
    assert failure.value.exit_code == 1
    assert steps_saved("run") == [metrics("run")[-1]["step"]]
    train(*settings, skipping)
    train(*settings, skipping, "run.dir=calm")
    assert_same_bits("run", "calm")


def test_a_signal_saves_the_run_while_a_download_stalls(tiny, monkeypatch):
    write_corpus("jsonl", 1)
    turn, released = stream.Stream._turn, threading.Event()

    def stalling(self, state):
        if state["number"] == 2 and not released.is_set():
            while not (Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGTERM)
            released.wait(60)
        return turn(self, state)

    monkeypatch.setattr(stream.Stream, "_turn", stalling)
    result = train(*tiny, "data.train={path: www, stream: true}", "train.batch_size=100")
    released.set()
    assert (result.finished, steps_saved("run")) == (False, [1])


def test_each_round_is_shuffled_and_in_an_order_of_its_own():
    dataset = plan(write_corpus("jsonl", 2), "data.val=false").loader.datasets[0].sequences
    state, orders = {}, {0: [], 1: []}
    while (state := dataset.take(state, 1, row := Sequences.blank(1, 16, False), 0))["round"]["number"] < 2:
        ids = dataset._round.tokens.shards[0].ids()[:].astype(np.int64).tobytes()
        orders[state["round"]["number"]].append(ids.index(row.ids[0].astype(np.int64).tobytes()) // (8 * 16))
    dataset.close()
    first, second = (order[:20] for order in orders.values())
    assert first != sorted(first)
    assert sum(a == b for a, b in zip(first, second, strict=True)) < 5
