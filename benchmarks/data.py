"""Preparation's speed and memory, the loader's speed, and the cost of a far step.

python -m benchmarks.data [--text FILE.jsonl]
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from huggingface_hub import hf_hub_download

from benchmarks.preparers import PREPARERS
from isotron.config import load_config
from isotron.config.sources import Source
from isotron.data import Cursor
from isotron.data.readers.documents import pieces
from isotron.data.readers.reading import Part, Reading
from isotron.data.sources.listing import STDLIB, list_files
from isotron.training.prepare import prepare_run

CLOSE = ("isotron", "tokenizers")
"""These take several turns. The others are far enough behind for one."""


def write_corpus(path: Path, source: Source, megabytes: int) -> Path:
    """The source's documents, over and over."""
    parts = [Part(file) for file in list_files(source, "train").files]
    lines = [
        json.dumps({"text": piece.text}).encode() + b"\n" for piece in pieces(parts, Reading(source), None)
    ]
    with path.open("wb") as file:
        file.writelines(
            itertools.takewhile(lambda _: file.tell() < megabytes * 10**6, itertools.cycle(lines))
        )
    return path


def prepare(name: str, corpus: Path, tokenizer: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "benchmarks.preparers", name, str(corpus), tokenizer, out]
        seconds, peak = json.loads(
            subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1]
        )
    return corpus.stat().st_size / 1e6 / seconds, peak


def preparation(small: Path, large: Path, tokenizer: str, turns: int) -> None:
    print(
        "| Preparer | MB/s | Share of the library's rate (lowest to highest) | Peak MiB, 20 MB | Peak MiB, "
        "200 MB |\n|---|---|---|---|---|"
    )
    runs = [
        {name: prepare(name, large, tokenizer) for name in PREPARERS if turn == 0 or name in CLOSE}
        for turn in range(turns)
    ]
    for name in PREPARERS:
        shares = sorted(run[name][0] / run["tokenizers"][0] for run in runs if name in run)
        rate, peak = (median(run[name][index] for run in runs if name in run) for index in (0, 1))
        spread = f"{median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
        print(
            f"| {name} | {rate:.2f} | {spread} | {prepare(name, small, tokenizer)[1]:,.0f} | {peak:,.0f} |",
            flush=True,
        )


def loading(corpus: Path, tokenizer: str) -> None:
    print("\n| Batch | Million tokens/s | Step 1, ms | Step 1,000,000, ms |\n|---|---|---|---|")
    seeds = itertools.count()
    for rows, length, masked in [(8, 256, False), (64, 2048, False), (64, 2048, True)]:
        settings = [
            f"data.train=[{corpus}, {{path: {corpus}, fraction: 0.5}}]",
            f"tokenizer.name={tokenizer}",
            "train.steps=1000000",
        ]
        settings += [
            f"train.batch_size={rows}",
            f"data.sequence_length={length}",
            f"data.mask_documents={masked}",
        ]
        loaders = [
            prepare_run(load_config(None, [*settings, f"run.seed={next(seeds)}"])).loader for _ in range(9)
        ]

        def seconds(loader, first: int, steps: int) -> float:
            started = time.perf_counter()
            for _ in loader.batches(loader.seek(Cursor(), first - 1), first + steps - 1):
                pass
            return time.perf_counter() - started

        # Each seed has a shuffle of its own, so no timing profits from an earlier one.
        pairs = [(seconds(loader, 1, 1), seconds(loader, 1_000_000, 1)) for loader in loaders]
        near, far = (1000 * median(times) for times in zip(*pairs, strict=True))
        steps = 40_000_000 // (rows * length)
        rate = steps * rows * length / seconds(loaders[0], 1, steps) / 1e6
        print(
            f"| {rows} x {length:,}{', masked' * masked} | {rate:.0f} | {near:.1f} | {far:.1f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", default=STDLIB, help="any text source")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ISOTRON_CACHE"] = folder
        small, large = (
            write_corpus(Path(folder, f"{size}.jsonl"), Source(path=arguments.text), size)
            for size in (20, 200)
        )
        preparation(small, large, tokenizer, arguments.turns)
        loading(small, tokenizer)


if __name__ == "__main__":
    main()
