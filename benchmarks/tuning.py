"""Supervised tokens a second beside TRL's SFTTrainer. docs/performance.md gives the method.

PYTHONPATH=.venv/trl python -m benchmarks.tuning [SETTING...] [--data FILE]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from isotron.process import tune_process

MODEL, LENGTH, BATCH, STEPS = "HuggingFaceTB/SmolLM2-135M", 512, 4, 2
_TRIED = 100
DOLLY = Path(__file__).parents[2] / "shared/data/instruct/dolly_2k.jsonl"
SETTINGS = [
    "packed",
    "packed,one-row",
    "packed,compiled",
    "packed,one-row,compiled",
    "alone",
    "by-length",
    "packed,defaults",
]


def overrides(data: Path) -> list[str]:
    shape = [f"data.sequence_length={LENGTH}", f"train.batch_size={BATCH}", "train.steps=100000"]
    return [
        f"model.init_from={MODEL}",
        f"data.train={data}",
        "data.val=false",
        f"run.dir={data.parent}/run",
        *shape,
    ]


def chosen_records(source: Path, data: Path) -> tuple[int, int]:
    """The file's first records that fit, so that the rows are as full as a large file's.

    Returns the count of tokens with loss, and of all.
    """
    from isotron.config import load_config
    from isotron.errors import collected_notices
    from isotron.training.prepare import prepare_run

    kept, counts = list[str](), (0, 0)
    for line in source.read_text("utf-8").splitlines()[:_TRIED]:
        data.write_text("\n".join([*kept, line]), "utf-8")
        with collected_notices():
            packed = prepare_run(load_config(None, overrides(data))).loader.datasets[0].examples
        if packed.rows <= BATCH * STEPS and not packed.cut + packed.dropped:
            kept = [*kept, line]
            counts = (sum(len(answer) for _, answer in packed.last_turns()), packed.tokens)
    data.write_text("\n".join(kept), "utf-8")
    return counts


def isotron_passes(data: Path, options: list[str]) -> Iterator[int]:
    from benchmarks.trainers import isotron_steps

    steps = isotron_steps([*overrides(data), "optimizer.name=adamw", *options])
    while True:
        yield sum(next(steps).normaliser for _ in range(STEPS))


def trl_passes(data: Path, options: list[str], between) -> None:
    import datasets
    import torch
    import transformers
    import trl

    from isotron import hardware
    from isotron.data.chat.template import built_in_template

    records = [json.loads(line) for line in data.read_text("utf-8").splitlines()]
    asked = ("\n\n".join(filter(None, (record["instruction"], record["context"]))) for record in records)
    chats = [
        {
            "prompt": [{"role": "user", "content": text}],
            "completion": [{"role": "assistant", "content": record["response"]}],
        }
        for text, record in zip(asked, records, strict=True)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = built_in_template("chatml")
    tokenizer.eos_token = "<|im_end|>"
    each = BATCH if "packed" in options else -(-len(chats) // STEPS)
    rows = 1 if {"one-row", "alone"} & set(options) else 2 if "by-length" in options else BATCH
    tuned = {"gradient_checkpointing": False, "optim": "adamw_torch_fused", "dataloader_pin_memory": False}
    settings = trl.SFTConfig(
        output_dir=str(data.parent / "trl"),
        use_cpu=True,
        bf16=hardware.fastest_precision(torch.device("cpu")) == "bf16",
        max_length=LENGTH,
        packing="packed" in options,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=-(-each // rows),
        train_sampling_strategy="group_by_length" if "by-length" in options else "random",
        torch_compile="compiled" in options,
        model_init_kwargs={"dtype": torch.float32},
        num_train_epochs=1000,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **({} if "defaults" in options else tuned),
    )
    counts = []

    class Counting(trl.SFTTrainer):
        def training_step(self, model, inputs, *rest, **more):
            counts.append(int((inputs["labels"][:, 1:] != -100).sum()))
            return super().training_step(model, inputs, *rest, **more)

    class Pausing(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            between(sum(counts))
            counts.clear()

    dataset = datasets.Dataset.from_list(chats)
    Counting(
        MODEL, settings, train_dataset=dataset, processing_class=tokenizer, callbacks=[Pausing()]
    ).train()


def serve(data: str, library: str, *options: str) -> None:
    """One trainer. After each pass it prints its figures, and waits for a line."""
    if library == "isotron" or "heap" in options:
        tune_process()
    import torch

    from isotron.hardware import peak_memory_gib

    answers = sys.stdout
    sys.stdout = sys.stderr
    started = time.perf_counter()

    def between(supervised: int) -> None:
        nonlocal started
        figures = supervised, time.perf_counter() - started, peak_memory_gib(torch.device("cpu"))
        print(json.dumps(figures), file=answers, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        started = time.perf_counter()

    if library == "trl":
        trl_passes(Path(data), [*options], between)
    for supervised in isotron_passes(Path(data), [*options]):
        between(supervised)


class Trainer:
    def __init__(self, data: Path, *name: str) -> None:
        command = [sys.executable, "-m", "benchmarks.tuning", "--serve", str(data), *name]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.process.stdout.readline()  # The first pass warms up and compiles.

    def turn(self) -> float:
        print(file=self.process.stdin, flush=True)
        self.supervised, seconds, self.memory_gib = json.loads(self.process.stdout.readline())
        return self.supervised / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "settings", nargs="*", default=SETTINGS, help="TRL's. Add `,heap` for isotron's allocator."
    )
    parser.add_argument("--data", type=Path, default=DOLLY, help="Dolly records, as JSON Lines")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["ISOTRON_CACHE"]:
        supervised, tokens = chosen_records(
            arguments.data, data := Path(os.environ["ISOTRON_CACHE"], "data.jsonl")
        )
        print(f"A pass has {tokens:,} tokens, {supervised:,} with loss.\n")
        print(
            "| TRL | Its tokens with loss | Its tokens/s | isotron's | Ratio | Its GiB "
            "|\n|---|---|---|---|---|---|"
        )
        ours = Trainer(data, "isotron")
        for setting in arguments.settings:
            peer = Trainer(data, "trl", *setting.split(","))
            pairs = [(ours.turn(), peer.turn()) for _ in range(arguments.turns)]
            peer.process.communicate()
            ratios = sorted(a / b for a, b in pairs)
            mine, theirs = map(median, zip(*pairs, strict=True))
            spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(
                f"| {setting} | {peer.supervised:,} | {theirs:.0f} "
                f"| {mine:.0f} | {spread} | {peer.memory_gib:.1f} |",
                flush=True,
            )
        ours.process.communicate()
        print(f"\nisotron's peak was {ours.memory_gib:.1f} GiB.")


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
