"""One long sequence beside transformers, and a rank's memory under `system.cp`. See docs/long-context.md.

python -m benchmarks.long_context [lengths] [ranks]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.scaling import trained
from isotron.process import tune_process

SHAPE = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 384,
    "vocab_size": 1024,
}
OURS = ["model.family=qwen3", *(f"model.{key}={value}" for key, value in SHAPE.items()), "train.batch_size=1"]
SPAN = 512
"""The tokens in a document, or in a window."""


def isotron_step(length: int, kind: str, folder: str):
    from benchmarks.trainers import isotron_steps

    ids = np.random.default_rng(0).integers(1, SHAPE["vocab_size"], 2 * length + 1, np.uint16)
    ids[SPAN - 1 :: SPAN] = 0
    ids.tofile(path := Path(folder, "tokens.bin"))
    own = (
        ["data.mask_documents=true", "tokenizer.separator=0"]
        if kind == "documents"
        else [f"model.sliding_window={SPAN}"]
    )
    sizes = [f"data.train={path}", "data.val=false", f"data.sequence_length={length}", "train.steps=2"]
    return isotron_steps([*OURS, *own, *sizes, "optimizer.name=adamw", f"run.dir={folder}/run"]).__next__


def transformers_step(length: int, kind: str, folder: str):
    import torch
    import transformers

    window = {"use_sliding_window": True, "sliding_window": SPAN, "max_window_layers": 0}
    config = transformers.Qwen3Config(**SHAPE, **(window if kind == "window" else {}), use_cache=False)
    model = transformers.Qwen3ForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(SHAPE["vocab_size"], (1, length))
    positions = torch.arange(length)[None] % (SPAN if kind == "documents" else length)

    def step() -> None:
        model(input_ids=ids, position_ids=positions, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def serve(library: str, length: str, kind: str) -> None:
    """Print the second step's seconds, and the peak memory. A very slow first step is the only one."""
    if library == "isotron":
        tune_process()
    import torch

    from isotron.hardware import peak_memory_gib

    with tempfile.TemporaryDirectory() as folder:
        step = (isotron_step if library == "isotron" else transformers_step)(int(length), kind, folder)
        for _ in range(2):
            started = time.perf_counter()
            step()
            if (seconds := time.perf_counter() - started) > 20:
                break
    print(json.dumps([seconds, peak_memory_gib(torch.device("cpu"))]))


def lengths() -> None:
    print(
        "| Attention within | Tokens | isotron, s | GiB | transformers, s | GiB |\n|---|---|---|---|---|---|"
    )
    for kind in ("documents", "window"):
        for length in (2048, 8192, 32768):
            cells = []
            for library in ("isotron", "transformers"):
                command = [
                    sys.executable,
                    "-m",
                    "benchmarks.long_context",
                    "--serve",
                    library,
                    str(length),
                    kind,
                ]
                cells += [f"{figure:.2f}" for figure in json.loads(subprocess.check_output(command))]
            print(f"| {kind} | {length:,} | {' | '.join(cells)} |", flush=True)


def ranks() -> None:
    """A short sequence on the same layout shows what is not activations."""
    print("| `system.cp` | Peak GiB of a process | Above a short sequence's |\n|---|---|---|")
    sizes = [*OURS, "model.num_hidden_layers=8", f"model.sliding_window={SPAN}", "train.steps=2"]
    for cp in (1, 2, 4):
        long, short = (
            trained(*sizes, f"system.cp={cp}", f"data.sequence_length={length}")[-1]["memory_gib"]
            for length in (32768, 64)
        )
        print(f"| {cp} | {long:.2f} | {long - short:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        for part in sys.argv[1:] or ("lengths", "ranks"):
            {"lengths": lengths, "ranks": ranks}[part]()
