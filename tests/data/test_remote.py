from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from isotron import InputError, IsotronError
from tests.support import all_ids, byte_ids, documents, plan, rows, write_jsonl

TEXTS = documents(90)


def write_parquet(path, texts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({"text": texts}), path, row_group_size=20)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("path", ["corpus/", "corpus", "corpus/part*"])
def test_a_folder_or_a_glob_is_read_over_http(server, path, ranges):
    server.ranges = ranges
    write_jsonl("www/corpus/part 1 é.jsonl", TEXTS[:30])
    write_parquet("www/corpus/part 2.parquet", TEXTS[30:])
    assert all_ids(f"{server.url}/{path}") == byte_ids(TEXTS)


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


def test_passing_faults_are_tried_again_and_lasting_ones_name_the_file(server, caplog):
    write_jsonl("www/a.jsonl", TEXTS)
    server.faults = [503, None, "cut", 429, None, 500, "cut"]
    assert all_ids(f"{server.url}/a.jsonl") == byte_ids(TEXTS)
    assert "Trying again" in caplog.text
    server.faults = [503] * 50
    with pytest.raises(IsotronError, match=r"a\.jsonl cannot be read \(HTTP status 503\)"):
        plan(f"{server.url}/a.jsonl")
    with pytest.raises(InputError, match=r"//127.0.0.1:\d+/b\.jsonl cannot be read \(HTTP status 404\)"):
        plan(f"{server.url}/b.jsonl?token=secret")


def test_a_hub_data_set_is_found_by_subset_split_and_revision(server):
    for index, name in enumerate(
        ["main/en/train-0", "main/en/held-0", "main/fr/deep/train-0", "old/en/train-0"]
    ):
        write_parquet(f"www/lab/web/{name}.parquet", documents(30, seed=index))
    english = [{"split": "train", "path": "en/train-*"}, {"split": "validation", "path": ["en/held-*"]}]
    server.card = {
        "configs": [
            {"config_name": "en", "data_files": english, "default": True},
            {"config_name": "fr", "data_files": "fr/**"},
        ]
    }
    for index, options in enumerate([{}, {"split": "validation"}, {"subset": "fr"}, {"revision": "old"}]):
        assert all_ids({"path": "lab/web", **options}) == byte_ids(documents(30, seed=index))
    assert plan("lab/web", "data.val=lab/web").corpus.val[0].count == len(byte_ids(documents(30, seed=1)))
    assert len(rows(plan({"path": "hf://datasets/lab/web", "stream": True}), 3)) == 12
    errors = {
        "no subset de": {"subset": "de"},
        "It has: train, validation": {"split": "test"},
        "404": {"revision": "new"},
    }
    for message, options in errors.items():
        with pytest.raises(InputError, match=message):
            plan({"path": "lab/web", **options})


def test_a_hub_data_set_without_a_card_is_split_by_its_file_names(server):
    write_jsonl("www/lab/plain/main/stories-train.jsonl", TEXTS)
    write_jsonl("www/lab/plain/main/stories-valid.jsonl", ["held out"])
    Path("www/lab/plain/main/plain.py").write_text("raise SystemExit")
    assert all_ids("lab/plain") == byte_ids(TEXTS)
