"""Peak memory of `isotron train` as the micro-batch and the vocabulary grow, beside the size of their
logits.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

LENGTH = 256


def peak_gib(rows: int, vocab_size: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            f"run.dir={folder}",
            "data.train=random",
            "data.val=false",
            "sample.every=0",
            "train.steps=2",
        ]
        settings += ["model.hidden_size=32", "model.num_hidden_layers=1", f"model.vocab_size={vocab_size}"]
        settings += [
            f"data.sequence_length={LENGTH}",
            f"train.batch_size={rows}",
            f"system.micro_batch_size={rows}",
        ]
        subprocess.run(
            [sys.executable, "-m", "isotron", "train", *settings], check=True, stdout=subprocess.DEVNULL
        )
        return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["memory_gib"]


def main() -> None:
    print("| Tokens in a micro-batch | Vocabulary | Peak GiB | Full fp32 logits, GiB |\n|---|---|---|---|")
    for vocab_size in (8192, 151_936):
        for rows in (8, 32, 128):
            logits = 4 * rows * LENGTH * vocab_size / 2**30
            print(
                f"| {rows * LENGTH:,} | {vocab_size:,} | {peak_gib(rows, vocab_size):.2f} | {logits:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
