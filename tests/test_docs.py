"""The README and the manual say what the program does."""

import io
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

import isotron
from isotron.config.validation import KEYS
from scripts import config_page, models_page
from tests.support import cli, instructions, metrics, pairs, train, write_jsonl, write_stories

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
# What stands in for the things that are too large, or far away.
SMALLER = {
    "train demo": "train demo 'data.train={path: python-stdlib, fraction: 0.02}' eval.sequences=2",
    "train.minutes=10": "",
    "{preset: qwen3-0.6b}": "{preset: qwen3-0.6b, hidden_size: 16, num_hidden_layers: 1, vocab_size: 257}",
    "Qwen/Qwen3-0.6B": "bytes",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "base",
    "HuggingFaceTB/SmolLM2-135M": "base",
    "{size: 10M}": "{size: 50k}",
    "sequence_length: 2048": "sequence_length: 16",
    "sequence_length: 65536": "sequence_length: 64",
    "start_step: 19001": "start_step: 2",
    "s3://bucket": "file://bucket",
    "train: python-stdlib,": "train: notes,",
    "steps: 200,": "steps: 2,",
    "[32, 96, 256]": "[32]",
    "[0.125, 0.25, 0.5, 1, 2, 4]": "[1]",
    "--prompt": "--tokens 5 --prompt",
}
SHORTER = ["train.steps=2", "train.batch_size=2", "system.device=cpu", "system.compile=false"]


def blocks(page, language):
    return [text for kind, text in FENCED.findall(page.read_text("utf-8")) if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def links(page):
    """Each as a file and an anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / name).resolve() if name else page, anchor) for name, anchor in targets]


def smaller(text):
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    return text


def follow(page):
    """Does what the page says, and returns the commands that really ran. It installs nothing."""
    for text in [*blocks(page, "yaml"), *(text for text in blocks(page, "python") if text.startswith("# "))]:
        Path(text.partition("\n")[0].removeprefix("# ")).write_text(smaller(text))
    lines = [line for text in blocks(page, "sh") for line in text.splitlines() if line.strip()]
    return [command for line in lines for command in run(line)]


def run(line):
    match shlex.split(smaller(line), comments=True):
        case ["make", target]:
            recipe = subprocess.check_output(["make", "--dry-run", target], cwd=ROOT, text=True)
            for command in re.findall(r"^\.venv/bin/(isotron .*)", recipe, re.M):
                yield from run(command)
        case ["pip", "install", package]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\w+", package)) <= extras.keys()
        case ["isotron", "verify", *arguments] | ["srun", _, _, _, _, "isotron", "train", *arguments]:
            assert cli("config", *arguments).code == 0  # tests/parallel starts several processes.
        case ["isotron", command, *arguments]:
            ended = cli(command, *arguments, *SHORTER * (command == "train"))
            assert ended.code == 0, f"{line}\n{ended.err}"
            yield command
        case words:
            assert words[0] in ("source", "llama-completion", "ollama"), f"This test cannot follow: {line}"


def test_the_readmes_commands_run():
    write_stories("notes/stories.txt")
    assert {"train", "generate", "export"} <= set(follow(ROOT / "README.md"))
    assert metrics("runs/demo", "eval") and metrics("runs/notes", "eval")
    assert isotron.load_model("my-model").tokenizer


@pytest.mark.parametrize("page", sorted((ROOT / "docs" / "guides").glob("*.md")), ids=lambda page: page.stem)
def test_a_guides_commands_run(page, tiny, monkeypatch, own_registry):
    shutil.copytree(write_stories("notes/stories.txt").parent, "corpus")
    write_jsonl("chats.jsonl", instructions())
    write_jsonl("pairs.jsonl", pairs())
    write_jsonl("words.jsonl", [{"prompt": pair["prompt"], "word": "a"} for pair in pairs()])
    train(*tiny, "train.steps=1", "model.max_position_embeddings=128", "run.dir=base")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    assert {"train", "sweep"} & set(follow(page))
    for text in blocks(page, "python"):
        if not text.startswith("# "):  # That one is a file, which a command has loaded.
            exec(text, {})


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(file), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


def test_the_keys_that_the_pages_name_exist():
    sections = "|".join(isotron.Config.model_fields)
    named = re.compile(rf"(?<=[ '])(?:{sections})\.\w+(?==)|(?<=`)(?:{sections})\.\w+(?=[=`])")
    ours = [page for page in PAGES if page.name != "nanotron.md"]  # Its sections have our names.
    found = {key for page in ours for key in named.findall(page.read_text("utf-8"))}
    files = {"tokenizer.model", "model.gguf", "tokenizer.json", "train.bin"}
    assert found - files == set(KEYS)


@pytest.mark.parametrize("script", [config_page, models_page])
def test_a_generated_page_is_current(script):
    assert script.PAGE.read_text("utf-8") == script.page(), "Run `make docs`."
