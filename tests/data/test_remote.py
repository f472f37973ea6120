import bz2
import csv
import gzip
import json
import lzma
import os
import re
import shutil
import time
from email.utils import formatdate
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from isotron import InputError, UnavailableError, outside
from isotron.data.readers import parts
from isotron.data.sources import blocks
from tests.data.test_token_formats import NO_TOKENIZER, WRITERS
from tests.store import s3_store
from tests.support import (
    all_ids,
    assert_same_bits,
    byte_ids,
    cli,
    documents,
    plan,
    rows,
    steps_saved,
    train,
    write_jsonl,
    write_parquet,
    write_stories,
)

TEXTS = documents(90)


@pytest.fixture(scope="module")
def s3():
    with s3_store() as store:
        yield store


@pytest.fixture(params=["http", "s3"])
def publish(request, server, s3, tmp_path):
    """Copies a local file or folder to a server, and returns its URL."""

    def copy(name):
        if request.param == "s3":
            for path in [Path(name), *Path(name).rglob("*")]:
                if path.is_file():
                    s3.files.pipe_file(f"bucket/{tmp_path.name}/{path}", path.read_bytes())
            return f"s3://bucket/{tmp_path.name}/{name}"
        if Path(name).is_dir():
            shutil.copytree(name, Path("www", name), dirs_exist_ok=True)
        else:
            shutil.copy2(name, Path("www", name))
        return f"{server.url}/{name}"

    return copy


def write_text_formats():
    lines = write_jsonl("a.jsonl", TEXTS).read_bytes()
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    for suffix, pack in (packers | {"zst": lambda data: pa.compress(data, "zstd", asbytes=True)}).items():
        Path(f"a.jsonl.{suffix}").write_bytes(pack(lines))
    write_stories("a.txt", TEXTS)
    Path("a.json").write_text(json.dumps([{"text": text} for text in TEXTS]))
    with Path("a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(TEXTS)])
    write_parquet("a.parquet", TEXTS)
    table = pa.table({"text": TEXTS})
    for name, writer in (("a.arrow", pa.ipc.new_stream), ("a.file.arrow", pa.ipc.new_file)):
        with writer(name, table.schema) as file:
            file.write_table(table, 20)
    return sorted(path.name for path in Path().glob("a.*"))


def test_every_text_format_gives_the_local_files_batches(publish, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 3000)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(blocks, "KEPT_BYTES_OF_A_STREAM", 2000)
    names = write_text_formats()
    assert len(names) == 11
    for name in names:
        url = publish(name)
        assert all_ids(url) == byte_ids(TEXTS), name
        remote, local = (rows(plan({"path": path, "stream": True}), 150) for path in (url, name))
        assert remote == local, name


@pytest.mark.parametrize("name", WRITERS)
def test_every_token_format_gives_the_local_files_batches(publish, name):
    source = WRITERS[name]()
    source = source if isinstance(source, dict) else {"path": source}
    top, _, below = source["path"].partition("/")
    url = f"{publish(top)}/{below}".rstrip("/")
    settings = *NO_TOKENIZER, "data.mask_documents=true", "tokenizer.separator=256"
    assert rows(plan(source | {"path": url}, *settings), 60) == rows(plan(source, *settings), 60)


def test_a_remote_folder_has_the_files_and_the_order_of_a_local_one(publish):
    for index, name in enumerate(["z.txt", "é.txt", "a b.txt", "a/b.txt", "a-b.txt"]):
        write_stories(f"notes/{name}", documents(5, index))
    for name in (
        ".git/HEAD",
        ".ipynb_checkpoints/a.txt",
        "a/__pycache__/a.txt",
        "env/pyvenv.cfg",
        "env/a.py",
    ):
        write_stories(f"notes/{name}", ["not data"])
    expected = byte_ids([text for index in (3, 2, 4, 0, 1) for text in documents(5, index)])
    url = publish("notes")
    assert all_ids("notes") == all_ids(url) == all_ids(f"{url}/**/*.txt") == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_that_is_replaced_between_two_reads_is_an_error(publish, stream):
    write_stories("a.txt", TEXTS)
    opened = plan({"path": publish("a.txt"), "stream": stream}).corpus.train
    (file,) = next(iter(opened.values())).listed.files
    Path("a.txt").write_bytes(Path("a.txt").read_bytes().swapcase())
    publish("a.txt")
    with pytest.raises(InputError, match=r"a\.txt has changed"):
        file.fetch(10, 20)


@pytest.mark.parametrize(
    ("tag", "honoured"), [("ETag", False), ("Last-Modified", False), ("Last-Modified", True)]
)
def test_a_replaced_file_is_noticed_whatever_the_server_supports(server, tag, honoured):
    server.tag, server.conditions = tag, honoured
    path = write_stories("www/a.txt", TEXTS)
    (file,) = next(iter(plan(f"{server.url}/a.txt").corpus.train.values())).listed.files
    assert file.fetch(0, 5) == b"Story"
    path.write_bytes(path.read_bytes().swapcase())
    os.utime(path, (2e9, 2e9))
    with pytest.raises(InputError, match="has changed"):
        file.fetch(0, 5)


def test_a_stream_with_a_new_etag_is_refused_and_a_moved_one_resumes(publish, tiny, stop_at, caplog):
    original = write_stories("a.txt", TEXTS).read_bytes()
    settings = *tiny, f"data.train={{path: '{publish('a.txt')}', stream: true}}"
    stop_at(3)
    train(*settings)
    Path("a.txt").write_bytes(original[:-30] + original[-30:].swapcase())
    publish("a.txt")
    with pytest.raises(InputError, match=r"data\.train: the files of the stream a\.txt have changed"):
        train(*settings)
    Path("a.txt").write_bytes(original)
    assert train(*tiny, "data.train={path: a.txt, stream: true}").finished
    assert "has been moved or rewritten" in caplog.text


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("path", ["corpus/", "corpus", "corpus/part*"])
def test_a_folder_or_a_glob_is_read_over_http(server, path, ranges):
    server.ranges = ranges
    write_jsonl("www/corpus/part 1 é.jsonl", TEXTS[:30])
    write_parquet("www/corpus/part 2.parquet", TEXTS[30:])
    assert all_ids(f"{server.url}/{path}") == byte_ids(TEXTS)


@pytest.mark.parametrize(("habit", "value"), [("slashless", True), ("gzips", True), ("most", 1000)])
def test_a_web_servers_habits_change_no_token(server, habit, value):
    setattr(server, habit, value)
    write_jsonl("www/d/a.jsonl", TEXTS[:30])
    write_jsonl("www/d/sub/b.jsonl", TEXTS[30:])
    assert all_ids(f"{server.url}/d/") == byte_ids(TEXTS)


def test_a_query_tells_files_apart_and_a_signature_does_not(server):
    server.tag = "Last-Modified"
    for name, texts in (("a", TEXTS), ("b", TEXTS[::-1])):
        os.utime(write_jsonl(f"www/{name}", texts), (1e9, 1e9))
        assert all_ids(f"{server.url}/get?name={name}&Signature=1") == byte_ids(texts)
    server.sent = 0
    assert all_ids(f"{server.url}/get?name=a&Signature=2") == byte_ids(TEXTS)
    assert not server.sent


def test_s3_names_are_literal_and_a_marker_hides_no_folder(s3):
    s3.files.pipe_file("bucket/marked", b"")
    for name in ("%2Ex", "a b", "a%20b"):
        s3.files.pipe_file(f"bucket/marked/{name}.txt", name.encode())
    assert all_ids("s3://bucket/marked") == byte_ids(["%2Ex", "a b", "a%20b"])


def test_any_fsspec_url_is_read(tmp_path):
    with fsspec.open(f"memory://{tmp_path.name}/a.jsonl.gz", "wb", compression="gzip") as file:
        file.write(write_jsonl("a.jsonl", TEXTS).read_bytes())
    assert all_ids(f"memory://{tmp_path.name}") == byte_ids(TEXTS)
    with pytest.raises(InputError, match="nosuch"):
        plan("nosuch://bucket/a.jsonl")


def test_remote_token_files_are_downloaded_once(server):
    np.tile(np.arange(250, dtype="<u2"), 4000).tofile("www/train.bin")
    assert all_ids(f"{server.url}/train.bin") == list(range(250)) * 4000
    server.sent = 0
    all_ids(f"{server.url}/train.bin", "run.seed=1")
    assert server.sent < 100_000


def test_a_damaged_download_is_fetched_again(server, caplog):
    write_stories("www/a.txt", TEXTS)
    np.arange(250, dtype="<u2").tofile("www/train.bin")
    for _ in range(2):
        assert all_ids(f"{server.url}/train.bin") == list(range(250))
        assert all_ids(f"{server.url}/a.txt") == byte_ids(TEXTS)
        cache = Path(os.environ["ISOTRON_CACHE"], "v1")
        shutil.rmtree(cache / "tokens")
        for path in (*cache.glob("blocks/*"), *cache.glob("downloads/" + "?" * 32)):
            path.write_bytes(path.read_bytes()[:-50] + bytes(50))
    assert "is damaged, and is downloaded again" in caplog.text


def test_a_large_file_is_downloaded_once_in_a_few_requests(server):
    size = write_jsonl("www/a.jsonl", [text * 3000 for text in TEXTS]).stat().st_size
    assert size > 16 * 2**20
    assert all_ids({"path": f"{server.url}/a.jsonl", "fraction": 0.002}, "tokenizer.name=bpe")
    assert server.sent == size
    assert len(server.requests) < 10


def test_passing_faults_are_tried_again_and_lasting_ones_exit_75(server, caplog, monkeypatch):
    write_jsonl("www/a.jsonl", TEXTS)
    server.faults = [503, "cut", 429, 500, "cut"]
    assert all_ids(f"{server.url}/a.jsonl") == byte_ids(TEXTS)
    assert "Trying again" in caplog.text
    with pytest.raises(InputError, match=r"//127.0.0.1:\d+/b\.jsonl does not exist \(HTTP status 404\)"):
        plan(f"{server.url}/b.jsonl?token=secret")
    monkeypatch.setenv(outside.RETRY_SECONDS, "0.1")
    write_jsonl("www/folder/deep/a.jsonl", TEXTS)
    write_jsonl("www/folder/b.jsonl", TEXTS)
    server.broken = {"/deep": 503}
    ended = cli("prepare", f"data.train={server.url}/folder/")
    assert (ended.code, "HTTP status 503" in ended.err) == (75, True)
    # An index that cannot be fetched must not be taken for one that does not exist.
    np.arange(250, dtype="<u2").tofile("www/train.bin")
    server.broken = {".idx": 503}
    with pytest.raises(UnavailableError, match=r"train\.idx"):
        plan(f"{server.url}/train.bin")


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        (lambda: {"Retry-After": "120"}, 120),
        (lambda: {"Retry-After": formatdate(time.time() + 90, usegmt=True)}, 90),
        (
            lambda: {"RateLimit": '"api";r=0;t=280', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'},
            280,
        ),
        (lambda: {"RateLimit": '"api";r=7;t=280', "Retry-After": "soon"}, 0),
    ],
)
def test_the_pause_is_what_the_server_asks_for(server, headers, seconds):
    import huggingface_hub as hub

    write_stories("www/a.txt")
    url, pauses = f"{server.url}/a.txt", []
    server.broken, server.fault_headers = {"a.txt": 429}, headers()

    def sleep(pause):
        pauses.append(pause)
        server.broken = {}

    outside.retried(lambda: hub.get_session().get(url).raise_for_status(), url, sleep=sleep)
    server.broken = {"a.txt": 503}
    outside.retried(lambda: fsspec.filesystem("http").info(url), url, sleep=sleep)
    assert pauses == pytest.approx([seconds] * 2, abs=5)


def test_a_pause_longer_than_the_patience_ends_at_once(server):
    server.broken, server.fault_headers = {"": 429}, {"Retry-After": "3600"}
    with pytest.raises(UnavailableError, match="again in 3,600 s"):
        plan("lab/web")
    assert len(server.requests) == 1


def test_s3_tells_absent_from_unavailable_and_a_prepared_source_outlasts_an_outage(s3, monkeypatch, caplog):
    s3.files.pipe_file("bucket/out/a.jsonl", write_jsonl("a.jsonl", TEXTS).read_bytes())
    expected = rows(plan("s3://bucket/out"), 5)
    with pytest.raises(InputError, match="does not exist"):
        plan("s3://bucket/nothing")
    monkeypatch.setenv(outside.RETRY_SECONDS, "0")
    monkeypatch.setattr(fsspec.get_filesystem_class("s3"), "retries", 1)
    monkeypatch.setattr(s3, "down", True)
    assert rows(plan("s3://bucket/out"), 5) == expected
    assert "as they were when it was last listed" in caplog.text
    with pytest.raises(UnavailableError):
        plan("s3://bucket/out/a.jsonl")


def test_an_outage_in_mid_run_saves_and_exits_75(server, tiny, at_step, monkeypatch):
    monkeypatch.setattr("isotron.data.stream.ROUND_TOKENS", 500)
    monkeypatch.setattr(parts, "PART_BYTES", 500)
    monkeypatch.setattr(blocks, "KEPT_BYTES_OF_A_STREAM", 0)
    monkeypatch.setenv(outside.RETRY_SECONDS, "0")
    write_jsonl("www/a.jsonl", documents(600))
    settings = *tiny, f"data.train={{path: '{server.url}/a.jsonl', stream: true}}", "train.batch_size=100"
    at_step([1], lambda: server.broken.update({"": 503}))
    ended = cli("train", *settings, "train.steps=20")
    assert ended.code == 75
    assert steps_saved("run") == [int(re.search(r"saved at step (\d+)", ended.err)[1])]
    server.broken = {}
    train(*settings, "train.steps=20")
    train(*settings, "train.steps=20", "run.dir=calm")
    assert_same_bits("run", "calm")
