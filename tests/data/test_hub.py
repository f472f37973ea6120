import json
import re
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
import yaml

from isotron import InputError, UnavailableError, outside
from isotron.config.sources import Source
from isotron.data import fingerprints
from isotron.data.sources.blocks import BlockCache
from isotron.data.sources.hub import list_dataset
from tests.support import (
    all_ids,
    assert_same_bits,
    byte_ids,
    cli,
    documents,
    plan,
    train,
    write_jsonl,
    write_parquet,
    write_stories,
)

TEXTS = documents(90)
MAIN = Path("www/lab/web/main")
SPLIT_FILES = [
    {"split": "train", "path": ["en/a-*", "more/**"]},
    {"split": "validation", "path": "en/held.*"},
]
LAYOUTS = {
    "shards beside other versions": (
        "data/train-00000-of-00002-2d5a.parquet data/train-00001-of-00002-5852.parquet S-train.txt "
        "data/validation-00000-of-00001-869c.parquet V2-valid.txt all.tar.gz"
    ),
    "splits with suffixes": " ".join(
        f"data/{split}-00000-of-00001.parquet" for split in ("train_sft", "train_gen", "test_sft")
    ),
    "folders before names": "train/a.jsonl train/test.jsonl data/my_dev/b.jsonl test-2/c.jsonl train.jsonl",
    "words in names": "a.train.json train2.json.gz pretrain.json x/val_0.json evaluation.json Test.json",
    "no split": "b.jsonl a/x.jsonl notes.txt config.json dataset_info.json contest.jsonl.zst",
    "the commonest format": "a.csv b.csv c.parquet",
    "equally common formats": "train.csv train.jsonl train.parquet train.txt",
    "a model's file beside the data": "corpus.jsonl embeddings.bin",
    "metadata beside the data": "corpus.txt metadata.csv",
    "an archive among the data": "a.jsonl b.jsonl c.zip",
    "hidden files": ".ipynb_checkpoints/train.txt __MACOSX/train.txt .train.txt a.txt __b.txt",
    "save_to_disk": "dataset_dict.json "
    + " ".join(
        f"{s}/{name}" for s in ("train", "test") for name in ("data-00000-of-00001.arrow", "state.json")
    ),
    "a card's splits": (
        "en/a-0.jsonl en/a-1.jsonl en/b.jsonl en/held.jsonl more/x/c.jsonl more/.d.jsonl more/README.md",
        [{"config_name": "en", "data_files": SPLIT_FILES}],
    ),
    "a card's folders": (
        "en/train.csv en/test.csv fr/x/a.csv fr/b.csv de/a.csv",
        [
            {"config_name": "en", "data_dir": "en"},
            {"config_name": "fr", "data_dir": "fr", "data_files": "x/*.csv", "default": True},
            {"config_name": "all", "data_files": ["de/*", "**/b.csv"]},
        ],
    ),
}


def write_card(configs, folder=MAIN):
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_files_of_each_split_are_those_that_datasets_takes(server, name):
    paths, configs = LAYOUTS[name] if isinstance(LAYOUTS[name], tuple) else (LAYOUTS[name], [])
    for path in paths.split():
        write_stories(MAIN / path, ["text"])
    if configs:
        write_card(configs)
    for subset in (None, *(config["config_name"] for config in configs)):
        theirs = datasets.load_dataset_builder(str(MAIN), subset, cache_dir="datasets").config.data_files
        expected = {str(s): sorted({path.split("/main/")[1] for path in theirs[s]}) for s in theirs}
        found = list_dataset("lab/web", Source(path="lab/web", subset=subset), BlockCache(False)).splits
        assert {
            s: [f.location.removeprefix("hf://datasets/lab/web/") for f in found[s]] for s in found
        } == expected


def test_a_data_set_is_found_by_subset_split_and_revision(server):
    for index, name in enumerate(["main/en/a-0", "main/en/held", "main/fr/deep/train-0", "old/en/train-0"]):
        write_parquet(f"www/lab/web/{name}.parquet", documents(30, seed=index))
    write_card(
        [
            {"config_name": "en", "data_files": SPLIT_FILES, "default": True},
            {"config_name": "fr", "data_files": "fr/**"},
        ]
    )
    for index, options in enumerate([{}, {"split": "validation"}, {"subset": "fr"}, {"revision": "old"}]):
        assert all_ids({"path": "lab/web", **options}) == byte_ids(documents(30, seed=index))
    for stream in (False, True):
        (held,) = plan({"path": "hf://datasets/lab/web", "stream": stream}).loader.validation
        assert held.tokens.shards[0].ids()[:].tolist() == byte_ids(documents(30, seed=1))
    server.aliases = {"web": "lab/web"}
    assert all_ids({"path": "web", "subset": "fr"}) == byte_ids(documents(30, seed=2))
    assert all_ids("hf://datasets/web") == byte_ids(documents(30, seed=0))
    errors = {
        "no subset de": {"subset": "de"},
        "It has: train, validation": {"split": "test"},
        "404": {"revision": "new"},
        "write OWNER/wikitext or hf://datasets/wikitext": {"path": "wikitext"},
    }
    for message, options in errors.items():
        with pytest.raises(InputError, match=message):
            plan({"path": "lab/web", **options})
    write_jsonl("www/lab/gated/main/a.jsonl", TEXTS)
    for part in ("/resolve/", "/api/"):
        server.broken = {part: 401}
        with pytest.raises(InputError, match="hf auth login"):
            plan("lab/gated")


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("part1.zip notes.txt", "holds archives"),
        ("shard-0.tar shard-1.tar requirements.txt", "holds archives"),
        ("a.png b.png metadata.csv", "holds pictures"),
        ("web.py constraints.txt", "made by the script"),
        ("README.md a.jsonl", "lists b.jsonl, which it lacks"),
    ],
)
def test_what_lies_beside_unread_data_is_not_trained_on(server, paths, message):
    for path in paths.split():
        write_stories(MAIN / path)
    if "README" in paths:
        write_card([{"config_name": "default", "data_files": ["a.jsonl", "b.jsonl"]}])
    with pytest.raises(InputError, match=message):
        plan("lab/web")


def test_a_page_that_is_not_json_is_an_outage(server, monkeypatch):
    monkeypatch.setenv(outside.RETRY_SECONDS, "0")
    write_jsonl(MAIN / "a.jsonl", TEXTS)
    for route in ("/api/", "/tree/"):
        server.broken = {route: 200}
        with pytest.raises(UnavailableError, match="not JSON"):
            plan("lab/web")


def test_named_files_are_downloaded_once(server):
    size = write_jsonl(MAIN / "x/a.jsonl", TEXTS).stat().st_size
    write_jsonl(MAIN / "x/.b.jsonl", ["hidden"])
    write_jsonl("www/lab/web/old/x/a.jsonl", TEXTS[:9])
    for path in ("x/a.jsonl", "x", "x/", "*/*.jsonl"):
        assert all_ids(f"hf://datasets/lab/web/{path}") == byte_ids(TEXTS)
    assert server.sent == size
    assert all_ids("hf://datasets/lab/web@old/x/a.jsonl") == byte_ids(TEXTS[:9])
    with pytest.raises(InputError, match=r"y/a\.jsonl does not exist"):
        plan("hf://datasets/lab/web/y/a.jsonl")


def test_token_files_keep_what_lies_beside_them(server):
    MAIN.mkdir(parents=True)
    np.arange(200, dtype="<u2").tofile(MAIN / "000.ds")
    (MAIN / "000.ds.loss").write_bytes(bytes(100) + b"\1" * 100)
    (MAIN / "000.ds.metadata").write_text("gpt2|2\n200\n")
    write_stories(MAIN / "notes.txt")
    for path in ("lab/web", "hf://datasets/lab/web/000.ds"):
        (opened,) = plan(path).corpus.train.values()
        assert (opened.count, opened.content.shards[0].loss_mask()[:].sum()) == (200, 100)


def test_a_scripts_data_comes_from_its_parquet_conversion_or_is_refused(server, caplog, monkeypatch):
    write_stories(MAIN / "process.txt")
    (MAIN / "web.py").write_text("raise SystemExit")
    with pytest.raises(InputError, match=r"made by the script web\.py"):
        plan("lab/web")
    write_jsonl(MAIN / "stories-train.jsonl", TEXTS[:50])
    assert all_ids("lab/web") == byte_ids(TEXTS[:50])
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert all_ids("lab/web") == byte_ids(TEXTS[:50])
    write_parquet("www/lab/web/refs-convert-parquet/plain_text/partial-train/0000.parquet", TEXTS)
    assert all_ids("lab/web") == byte_ids(TEXTS)
    assert "only the first few gigabytes" in caplog.text


def test_a_prepared_data_set_trains_offline_and_through_an_outage(server, tiny, monkeypatch):
    write_parquet(MAIN / "data/train-00000-of-00001.parquet", TEXTS)
    write_parquet(MAIN / "data/validation-00000-of-00001.parquet", documents(9, 1))
    settings = *tiny, "data.train=lab/web", "tokenizer.name=bpe"
    assert cli("prepare", *settings).code == 0
    server.broken = {"": 503}
    monkeypatch.setenv(outside.RETRY_SECONDS, "0")
    train(*settings, "run.dir=outage")
    server.requests.clear()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    train(*settings)
    assert_same_bits("run", "outage")
    with pytest.raises(InputError, match="has not been prepared"):
        plan("lab/other")
    assert not server.requests


def test_only_the_main_rank_lists(server, tiny):
    write_jsonl(MAIN / "train.jsonl", TEXTS)
    assert train(*tiny, "data.train={path: lab/web, stream: true}", "system.dp=2", "train.steps=1").finished
    assert [path.split("/")[-2] for path in server.requests] == ["lab", "tree", server.requests[1][-40:]]


def test_a_push_is_refused_with_the_commit_that_resumes_the_run(server, tiny, stop_at):
    original = write_jsonl(MAIN / "train.jsonl", TEXTS).read_bytes()
    stop_at(3)
    train(*tiny, "data.train={path: lab/web, stream: true}")
    shutil.copytree(MAIN, "www/lab/web/old")
    (MAIN / "train.jsonl").write_bytes(original.replace(b"0-89", b"0-98"))
    with pytest.raises(InputError, match="have changed") as refusal:
        train(*tiny, "data.train={path: lab/web, stream: true}")
    commit = re.search(r"revision: (\w+)", str(refusal.value))[1]
    assert train(*tiny, f"data.train={{path: lab/web, stream: true, revision: '{commit}'}}").finished


def test_a_run_of_read_version_1_keeps_its_files_and_its_validation(
    server, tiny, stop_at, monkeypatch, caplog
):
    for seed, name in enumerate(
        ["data/train-00000-of-00001", "more-train", "data/validation-00000-of-00001"]
    ):
        write_jsonl(MAIN / f"{name}.jsonl", documents(40, seed))
    settings, first = (*tiny, "data.train=lab/web"), "data.read_version=1"
    with monkeypatch.context() as released:
        released.setattr(fingerprints, "_SOURCES", "unknown to that release")
        assert all_ids("lab/web", first) == byte_ids(documents(40, 0) + documents(40, 1))
        calm = train(*settings, first, "run.dir=calm")
        stop_at(3, 6)
        train(*settings, first)
    caplog.clear()
    assert not train(*settings).finished
    assert "A new run would take others" in caplog.text
    assert train(*settings).val_loss == calm.val_loss
    assert_same_bits("run", "calm")
    assert json.loads(cli("eval", "run", "--json").out)["val_loss"] == pytest.approx(calm.val_loss)


def test_only_a_404_means_that_a_tokenizers_file_is_absent(server, monkeypatch):
    monkeypatch.setenv(outside.RETRY_SECONDS, "0")
    plan(write_stories("a.txt")).corpus.tokenizer.save(MAIN)
    (MAIN / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ 'its own' }}"}))
    for status in (429, 500):
        server.broken = {"tokenizer_config.json": status}
        with pytest.raises(UnavailableError, match=r"tokenizer_config\.json"):
            plan("a.txt", "tokenizer.name=lab/web")
    assert sum(path.endswith("tokenizer_config.json") for path in server.requests) == 2
    server.broken = {}
    assert plan("a.txt", "tokenizer.name=lab/web").corpus.tokenizer.chat_template == "{{ 'its own' }}"
