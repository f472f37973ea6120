"""Whole processes on Shakespeare's characters, beside a plain loop. docs/performance.md gives the method.

python -m benchmarks.shakespeare [--text FILE] [--turns 2] [--seeds 3] [--no-flags]
"""

import argparse
import compileall
import importlib.util
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

TEXT = Path(__file__).parents[2] / "shared/data/text/tinyshakespeare.txt"
FLAGS = (
    "--dataset=shakespeare_char --device=cpu --compile=False --block_size=64 --batch_size=12 "
    "--n_layer=4 --n_head=4 --n_embd=128 --gradient_accumulation_steps=1 --max_iters=2000 "
    "--lr_decay_iters=2000 --warmup_iters=100 --learning_rate=1e-3 --min_lr=1e-4 --beta2=0.99 "
    "--dropout=0.0 --eval_interval=250 --eval_iters=20 --log_interval=1 --always_save_checkpoint=False"
)
RECIPES = ("shakespeare-fast", "shakespeare-hybrid")
DATA = "data/shakespeare_char"
TARGET = 1.898  # What nanoGPT's CPU recipe scores on the whole validation split.


def write_data_set(text: str, folder: Path) -> None:
    folder.mkdir(parents=True)
    symbols, ids = np.unique(np.array(list(text)), return_inverse=True)
    for name, part in zip(
        ("train", "val"), np.split(ids.astype(np.uint16), [int(0.9 * len(ids))]), strict=True
    ):
        part.tofile(folder / f"{name}.bin")
    (folder / "meta.pkl").write_bytes(
        pickle.dumps({"vocab_size": len(symbols), "itos": dict(enumerate(symbols.tolist()))})
    )


def timed(folder: Path, *arguments: str) -> tuple[float, str]:
    """The process's seconds, and its last line."""
    env = os.environ | {"ISOTRON_CACHE": str(folder / "out/cache")}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started, done.stdout.splitlines()[-1]


def isotron(folder: Path, *arguments: str) -> tuple[float, float]:
    shutil.rmtree(folder / "out", ignore_errors=True)
    seconds, _ = timed(folder, "-m", "isotron", "train", *arguments, "run.dir=out")
    _, line = timed(
        folder, "-m", "isotron", "eval", "out", "eval.sequences=all", "eval.train=false", "--json"
    )
    return seconds, json.loads(line)["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=3, help="of each recipe, in each turn")
    parser.add_argument("--no-flags", action="store_true", help="leave out isotron with nanoGPT's flags")
    arguments = parser.parse_args()
    # pip compiles a package as it installs it. Under PYTHONDONTWRITEBYTECODE, a checkout never is.
    compileall.compile_dir(Path(importlib.util.find_spec("isotron").origin).parent, quiet=1)
    print("| Trainer | Seconds | Validation loss | Times sooner |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        write_data_set(arguments.text.read_text("utf-8"), (folder := Path(scratch)) / DATA)
        for turn in range(arguments.turns):
            seconds, line = timed(folder, str(Path(__file__).with_name("plain_gpt.py")), DATA, "ckpt.pt")
            plain = json.loads(line)
            print(f"| a plain loop | {seconds:.1f} | {plain['val_loss']:.3f} | |", flush=True)
            if not arguments.no_flags:
                # These flags score only a part of the split, so the plain loop's scoring is left out.
                report(
                    "nanoGPT's flags", *isotron(folder, *FLAGS.split()), seconds - plain["scoring_seconds"]
                )
            for name, seed in product(RECIPES, range(turn * arguments.seeds, (turn + 1) * arguments.seeds)):
                recipe = name, f"data.train={arguments.text.resolve()}", f"run.seed={seed}"
                ours, loss = isotron(folder, *recipe)
                report(f"{name}, seed {seed}", ours, loss, seconds if loss <= TARGET else None)


def report(name: str, seconds: float, loss: float, plain_seconds: float | None) -> None:
    ratio = f"{plain_seconds / seconds:.2f}" if plain_seconds else f"misses {TARGET}"
    print(f"| {name} | {seconds:.1f} | {loss:.3f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
