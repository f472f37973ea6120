"""What earlier releases stored, in tests/fixtures, opens whole. Those files are never changed."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import isotron
from scripts import fixtures
from scripts.fixtures import KEPT_STEP, LAST_STEP, figures, probe, versions
from tests.support import cli

FOLDERS = sorted(path.parent for path in (Path(__file__).parent / "fixtures").glob("*/expected.json"))
EXPECTED = {folder: json.loads((folder / "expected.json").read_text()) for folder in FOLDERS}
# A run records absolute paths, and its files have moved since.
MOVED = {"lora": ["data.train=chats.jsonl", "model.init_from=muon-export"]}


def each(names=fixtures.RUNS):
    cases = [(folder, name) for folder in FOLDERS for name in EXPECTED[folder] if name in names]
    return pytest.mark.parametrize(
        ("folder", "name"), cases, ids=[f"{folder.name}/{name}" for folder, name in cases]
    )


@pytest.fixture
def expected(folder, name, tmp_path, monkeypatch):
    """What the release that wrote them computed. The current folder is a copy of its files."""
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("ISOTRON_CACHE", str(tmp_path / "cache"))
    return EXPECTED[folder][name]


def arguments(name):
    return [f"{name}/config.yaml", *MOVED.get(name, ["data.train=stories.txt"])]


def assert_logits(model, expected):
    torch.testing.assert_close(probe(Path(model)), torch.tensor(expected), rtol=0, atol=1e-4)


def cached():
    files = (
        path for path in Path("cache").rglob("*") if path.is_file() and path.suffix not in (".lock", ".sums")
    )
    return {path: path.stat().st_mtime_ns for path in files}


@each()
def test_a_stored_run_resumes_to_the_end_that_it_would_have_had(name, expected):
    before = cached()
    ended = cli("train", *arguments(name), "system.dp=1", "system.tp=1", "system.zero=0")
    assert ended.code == 0, ended.err
    assert f"Resuming after step {KEPT_STEP}." in ended.out
    assert f"Finished at step {LAST_STEP}." in ended.out
    torch.testing.assert_close(figures(Path(name)), expected["figures"], rtol=1e-4, atol=0)
    assert_logits(name, expected["last_logits"])
    assert cached() == before


@each(("muon", "sharded", "recurrent"))
def test_a_stored_checkpoint_gives_its_logits(name, expected):
    assert_logits(name, expected["logits"])


@each(fixtures.EXPORTED)
def test_a_stored_export_gives_its_logits_and_its_run_s_text(name, expected):
    assert_logits(f"{name}-export", expected["logits"])
    texts = [
        isotron.generate(isotron.load_model(model, device="cpu"), "The café", tokens=8, temperature=0)
        for model in (name, f"{name}-export")
    ]
    assert texts[0] == texts[1] != ""


@each(("muon", "lora"))
def test_a_new_run_takes_tokenizer_and_tokens_from_a_stored_cache(name, expected):
    before = cached()
    ended = cli("prepare", *arguments(name), "run.dir=new")
    assert ended.code == 0, ended.err
    assert cached() == before


def test_every_version_of_every_format_has_a_fixture():
    fixtures.write(Path("now"), ["muon"])
    current = dict(versions(Path("now")))
    assert current.keys() == {"cache", "checkpoint", "config", "export"}
    needed = {(kind, version) for kind, newest in current.items() for version in range(1, newest + 1)}
    missing = needed.difference(*map(versions, FOLDERS))
    assert not missing, "Add one with `python -m scripts.fixtures tests/fixtures/NAME`."
