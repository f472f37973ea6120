"""Damage to the cache, and files that change under a run."""

import errno
import os
import re
import shutil
from pathlib import Path

import pytest

from isotron import InputError, IsotronError, UnavailableError
from isotron.data import checksums, corpus, store, stream, texts, tokens
from isotron.data.readers import parts
from isotron.data.sources import file, versions
from tests.data.test_token_formats import IDS, NO_TOKENIZER, WRITERS, bare
from tests.support import (
    all_ids,
    assert_same_bits,
    byte_ids,
    cli,
    documents,
    instructions,
    plan,
    rows,
    steps_saved,
    train,
    write_jsonl,
    write_stories,
)

TEXTS = documents(600)


def cached(name):
    (path,) = Path(os.environ["ISOTRON_CACHE"]).glob(f"v1/tokens/*/{name}")
    return path


def zero_half(path):
    """In place, and with the time of the last write kept, as a failing disk or a restored backup does."""
    stat = path.stat()
    with path.open("r+b") as handle:
        handle.seek(stat.st_size // 2)
        handle.write(bytes(stat.st_size - stat.st_size // 2))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.fixture
def large(monkeypatch):
    """Makes every cached file count as too large to read at a start."""
    monkeypatch.setattr(checksums, "ALWAYS_CHECKED_BYTES", 0)
    monkeypatch.setattr(corpus, "IN_MEMORY_TOKENS", 0)
    monkeypatch.setattr(tokens, "_SCANNED_CHUNKS", 1)
    monkeypatch.setattr(tokens, "_SCAN_CHUNK", 100)


@pytest.mark.parametrize("name", ["ids", "ends", "counted", "ids.sums", "state.json"])
@pytest.mark.parametrize("damage", [zero_half, lambda path: os.truncate(path, 9)])
def test_any_damaged_file_of_an_entry_is_rebuilt(name, damage, large, caplog):
    source, settings = write_jsonl("a.jsonl", instructions()), "data.sequence_length=256"
    expected = plan(source, settings).fingerprints
    damage(cached(name))
    assert plan(source, settings).fingerprints == expected
    assert "is damaged, and will be rebuilt" in caplog.text


def test_a_start_reads_an_entry_whole_only_after_it_was_copied(large, monkeypatch, caplog):
    plan(source := write_stories("a.txt", TEXTS))
    read, of_file = [], checksums._of_file
    monkeypatch.setattr(checksums, "_of_file", lambda path: read.append(path.name) or of_file(path))
    plan(source)
    assert not read
    monkeypatch.setenv(
        "ISOTRON_CACHE", str(shutil.copytree(os.environ["ISOTRON_CACHE"], Path("copy").absolute()))
    )
    assert all_ids(source) == all_ids(source) == byte_ids(TEXTS)
    assert read == ["ids", "ends"]
    assert "damaged" not in caplog.text


def test_damage_that_no_timestamp_shows_saves_the_run_and_is_mended_by_the_same_command(tiny, large):
    settings = *tiny, f"data.train={write_stories('a.txt', TEXTS)}", "data.val=false", "train.steps=60"
    train(*settings, "run.dir=calm")
    path = cached("ids")
    with path.open("r+b") as handle:
        handle.seek(-1, os.SEEK_END)
        handle.write(b"\0")
    sums = checksums.beside(path)
    sums.write_bytes(checksums._header(path) + sums.read_bytes()[checksums.HEADER.size :])
    with pytest.raises(UnavailableError, match=r"ids is damaged"):
        train(*settings)
    train(*settings)
    assert_same_bits("run", "calm")


def test_an_entry_without_checksums_is_kept_unless_it_was_written_to_later(caplog):
    all_ids(source := write_stories("a.txt", TEXTS))
    for damaged in (False, True):
        for name in ("ids.sums", "ends.sums"):
            cached(name).unlink()
        if damaged:
            zero_half(cached("ids"))
            os.utime(cached("state.json"), (1e9, 1e9))
        assert all_ids(source) == byte_ids(TEXTS)
        assert ("is damaged" in caplog.text) == damaged


def test_a_full_disk_is_named_and_the_part_that_was_written_is_checked(monkeypatch, caplog):
    monkeypatch.setattr(texts, "BATCH_CHARACTERS", 5000)
    monkeypatch.setattr(store, "SECONDS_BETWEEN_COMMITS", -1)
    source, fsync = write_stories("a.txt", TEXTS), os.fsync

    def filling(descriptor):
        if os.fstat(descriptor).st_size > 30_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", filling)
        ended = cli("prepare", f"data.train={source}", "tokenizer.name=bytes")
    assert re.search(rf"{os.environ['ISOTRON_CACHE']}", ended.err) and "No space" in ended.err
    zero_half(cached("ids"))
    assert all_ids(source) == byte_ids(TEXTS)
    assert "is damaged" in caplog.text


@pytest.mark.parametrize("name", ["nanoGPT", "Megatron", "datatrove", "save_to_disk"])
@pytest.mark.parametrize("change", [lambda content: content[::-1], lambda content: b""])
def test_a_token_file_that_changes_is_an_error_that_names_it(name, change):
    planned = plan(WRITERS[name](), *NO_TOKENIZER, "data.mask_documents=true", "tokenizer.separator=256")
    path = Path(next(iter(planned.corpus.train.values())).listed.files[0].location)
    rows(planned, 1)
    path.write_bytes(change(path.read_bytes()))
    os.utime(path, (2e9, 2e9))
    with pytest.raises(InputError, match=f"{path} has changed"):
        rows(planned, 100)


def test_a_run_whose_token_file_is_truncated_is_saved_and_resumes(tiny, at_step):
    settings = *tiny, f"data.train={bare()}", "train.steps=20"
    at_step([3], lambda: os.truncate("gpt/train.bin", 10))
    with pytest.raises(IsotronError, match=r"train\.bin has changed"):
        train(*settings)
    assert steps_saved("run")[-1] >= 3
    bare(ids=IDS)
    train(*settings)
    train(*settings, "run.dir=calm")
    assert_same_bits("run", "calm")


@pytest.mark.parametrize("hashed_whole", [True, False])
def test_a_streams_edit_of_the_same_size_is_refused_and_its_copy_is_not(
    tiny, stop_at, monkeypatch, hashed_whole, caplog
):
    monkeypatch.setattr(versions, "HASHED_WHOLE_BYTES", 2**30 * hashed_whole)
    original = write_jsonl("a.jsonl", TEXTS).read_bytes()
    settings = *tiny, "data.train={path: a.jsonl, stream: true}"
    stop_at(3, 6)
    train(*settings)
    Path("a.jsonl").write_bytes(original.replace(b"0-555", b"0-666"))
    with pytest.raises(InputError, match=r"the files of the stream a\.jsonl have changed"):
        train(*settings)
    Path("a.jsonl").write_bytes(original)
    assert train(*settings).step == 6
    assert ("moved or rewritten" in caplog.text) != hashed_whole
    Path("a.jsonl").write_bytes(original.replace(b"0-555", b"0-666"))
    assert train(*settings, "checkpoint.allow_changes=[data.train]").finished


def test_a_stream_that_is_edited_under_a_run_is_an_error(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 3000)
    monkeypatch.setattr(stream, "ROUND_TOKENS", 2000)
    planned = plan({"path": str(path := write_jsonl("a.jsonl", TEXTS)), "stream": True})
    path.write_bytes(path.read_bytes().replace(b"fox", b"cat"))
    os.utime(path, (2e9, 2e9))
    with pytest.raises(InputError, match=r"a\.jsonl has changed"):
        rows(planned, 100)


def test_a_start_parses_each_files_path_once(monkeypatch):
    for index in range(50):
        write_stories(f"notes/{index % 5}/{index}.txt", TEXTS[index : index + 1])
    parsed, parse = [], file.PurePosixPath
    monkeypatch.setattr(file, "PurePosixPath", lambda text: parsed.append(text) or parse(text))
    plan("notes")
    assert sum(text.endswith("notes/3/8.txt") for text in parsed) == 1
