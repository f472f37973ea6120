"""Writes what this isotron stores to a new folder in tests/fixtures, for all later releases to open.

    python -m scripts.fixtures tests/fixtures/NAME [RUN ...]

Each run is trained to its end, and then loses its last checkpoint, as if it had been killed during that save.
`expected.json` has what the lost steps gave. Settings are left at their defaults wherever they can be, so
that a new default which changes an old run is noticed.
"""

import itertools
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import chdir
from pathlib import Path

import torch

import isotron

KEPT_STEP, LAST_STEP = 4, 8
_COMMON = f"""
    train.steps={LAST_STEP} train.batch_size=4 checkpoint.every={KEPT_STEP} checkpoint.keep_best=0
    system.device=cpu system.precision=fp32 system.compile=false system.threads=1 log.every=1 sample.every=0
"""
_TEXT = "data.train=stories.txt data.sequence_length=16 model.hidden_size=16 model.num_attention_heads=2"
RUNS = {
    "muon": f"{_TEXT} model.num_hidden_layers=1 model.initializer_range=0.2 tokenizer.vocab_size=272",
    "sharded": f"""{_TEXT} model.num_hidden_layers=1 model.family=gpt2 model.initializer_range=0.2
        tokenizer.name=chars optimizer.name=adamw optimizer.lr=0.01 system.dp=2 system.zero=3 system.tp=2""",
    "recurrent": f"""{_TEXT} model.family=recurrent model.prelude_layers=0 model.coda_layers=0
        model.max_loop_iters=2 model.loop_lora_rank=2 model.num_experts=3 model.num_experts_per_tok=2
        model.num_shared_experts=1 model.initializer_range=0.2 tokenizer.name=chars""",
    "lora": """data.train=chats.jsonl data.sequence_length=64 model.init_from=muon-export
        model.max_position_embeddings=64 lora.rank=2 optimizer.lr=0.02""",
}
EXPORTED = ("muon", "recurrent")  # One has a stock architecture, and one has isotron's own.


def probe(model: Path) -> torch.Tensor:
    """The first 24 logits after each of six tokens."""
    return isotron.load_model(model, device="cpu").logits([3, 14, 15, 9, 2, 6])[:, :24]


def figures(run: Path) -> dict[str, list[float]]:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return {key: [line[key] for line in lines if key in line] for key in ("loss", "grad_norm", "val_loss")}


def versions(folder: Path) -> set[tuple[str, int]]:
    """Each format in the folder with its version, as the files themselves record it."""
    found = {("cache", int(path.name[1:])) for path in folder.glob("cache/v*")}
    for path in folder.glob("*/checkpoints/*/manifest.json"):
        found.add(("checkpoint", json.loads(path.read_text())["format_version"]))
    for path in folder.glob("*/config.yaml"):
        found.add(("config", int(re.findall(r"format(?:_version:)? (\d+)", path.read_text())[0])))
    for path in folder.glob("*-export/config.json"):
        found.add(("export", json.loads(path.read_text())["isotron"]["format_version"]))
    return found


def _write_data() -> None:
    scenes = list(
        itertools.product(("fox", "owl", "hare", "newt"), ("finds", "hides"), ("a key", "a café", "the moon"))
    )
    stories = [f"The {who} {does} {what}, and then the {who} goes home." for who, does, what in scenes]
    Path("stories.txt").write_text("".join(f"{story}\n<|endoftext|>\n" for story in stories), "utf-8")
    chats = [{"prompt": f"Who {does} {what}?", "completion": f"The {who}."} for who, does, what in scenes]
    Path("chats.jsonl").write_text("".join(f"{json.dumps(chat)}\n" for chat in chats))


def _write_run(name: str) -> dict[str, object]:
    run = Path(name)
    isotron.train(isotron.load_config(None, [*_COMMON.split(), *RUNS[name].split(), f"run.dir={name}"]))
    expected = {"figures": figures(run), "last_logits": probe(run).tolist()}
    shutil.rmtree(run / "checkpoints" / f"step_{LAST_STEP:09d}")
    (run / "results.json").unlink(missing_ok=True)
    if name in EXPORTED:
        isotron.export(run, f"{name}-export")
    return expected | {"logits": probe(run).tolist()}


def write(out: Path, names: Iterable[str]) -> None:
    """It works in a temporary folder, since a run records its data's absolute paths."""
    with tempfile.TemporaryDirectory() as work:
        os.environ["ISOTRON_CACHE"] = f"{work}/cache"
        with chdir(work):
            _write_data()
            expected = {name: _write_run(name) for name in names}
            rounded = json.loads(json.dumps(expected), parse_float=lambda text: round(float(text), 6))
            Path("expected.json").write_text(f"{json.dumps(rounded)}\n")
        shutil.copytree(work, out, ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    if len(sys.argv) < 2 or Path(sys.argv[1]).exists() or set(sys.argv[2:]) - set(RUNS):
        sys.exit(f"Name a new folder, and perhaps some of the runs {', '.join(RUNS)}.")
    write(Path(sys.argv[1]), sys.argv[2:] or RUNS)
