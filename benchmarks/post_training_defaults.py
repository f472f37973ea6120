"""What DPO, distillation and GRPO reach on held-out data. docs/defaults.md gives the method.

PYTHONPATH=.venv/trl python -m benchmarks.post_training_defaults dpo|distill|smollm2|grpo [overrides]

Each case is a few sweeps in one folder. DPO's defaults are then repeated in TRL.
"""

import argparse
import contextlib
import json
import os
import random
import sys
import tempfile
from pathlib import Path

import isotron
from benchmarks.post_training import BASE, DATA, INSTRUCT, preference_pairs, trl_settings, write_records
from isotron.process import tune_process

STORIES = f"data.train={DATA / 'text/tinystories_2MiB.txt'} data.sequence_length=128 train.batch_size=8"
COMMON = {
    "dpo": f"model.init_from={INSTRUCT} objective.name=dpo data.train=pairs.jsonl data.val=held.jsonl "
    "data.sequence_length=128",
    "distill": f"{STORIES} model.size=500k train.steps=200",
    "smollm2": f"{STORIES} tokenizer.name={BASE} model.hidden_size=128 train.steps=100",
    "grpo": f"model.init_from={INSTRUCT} data.train=sums.jsonl data.val=held.jsonl objective.rewards=numeric "
    "objective.max_new_tokens=16 train.steps=20",
}
TEACHER = f"{STORIES} model.size=3M tokenizer.vocab_size=2048 train.steps=1000"
GRIDS = {
    "dpo": [["optimizer.lr=[auto, 2e-5]"], ["lora.rank=[16]"]],
    "distill": [
        ["objective.teacher,tokenizer.vocab_size=[[null, 2048]]"],
        ["objective.teacher=[teacher]", "objective.temperature=[1, 2]"],
        ["objective.teacher=[teacher]", "objective.cross_entropy=[0.5]"],
        ["objective.teacher=[teacher]", "objective.beta=[0.5]"],
    ],
    "smollm2": [[f"objective.teacher=[null, {BASE}]"]],
    "grpo": [["optimizer.lr=[3e-6, auto, 5e-5]"], ["lora.rank=[16]"]],
}
QUIET = ["eval.every=0", "eval.sequences=200", "sample.every=0", "log.every=1"]


def word_problems(count: int) -> list[dict]:
    draw, records = random.Random(0), []
    for first, second in draw.sample([(a, b) for a in range(20, 70) for b in range(2, 20)], count):
        verb, answer = draw.choice([("finds", first + second), ("loses", first - second)])
        name, things = draw.choice(["Ann", "Ben", "Mia", "Tom"]), draw.choice(["coins", "shells", "stamps"])
        question = f"{name} has {first} {things} and {verb} {second}. How many does {name} have now?"
        records.append({"question": question, "answer": f"#### {answer}"})
    return records


def dpo_in_trl(run: str) -> dict:
    """Give TRL a run's pairs in the same order, and its settings."""
    import datasets
    import trl

    from isotron.config import load_config
    from isotron.data import Cursor
    from isotron.training.prepare import prepare_run

    prepared = prepare_run(load_config(f"{run}/config.yaml", ["run.dir=unused"]))
    config, loader = prepared.config, prepared.loader

    def data(file: str, numbers: list[int]) -> datasets.Dataset:
        lines = Path(file).read_text("utf-8").splitlines()
        return datasets.Dataset.from_list([json.loads(lines[number]) for number in numbers])

    order = [one.number for batch, _ in loader.batches(Cursor(), config.train.steps) for one in batch.groups]
    same = {
        "learning_rate": config.optimizer.lr,
        "adam_beta2": config.optimizer.betas[1],
        "weight_decay": config.optimizer.weight_decay,
        "warmup_steps": config.schedule.warmup_steps,
        "lr_scheduler_type": "cosine_with_min_lr",
        "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
        "max_length": config.data.sequence_length,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
    }
    settings = trl.DPOConfig(**trl_settings(Path(), config.train.batch_size, ["rows=2"]) | same)
    trainer = trl.DPOTrainer(INSTRUCT, args=settings, train_dataset=data("pairs.jsonl", order))
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train()
        found = trainer.evaluate(data("held.jsonl", loader.held_out_records()[0][1]))
    return {"val_loss": found["eval_loss"], "val_reward_accuracy": found["eval_rewards/accuracies"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=GRIDS)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    case, given = arguments.case, [*QUIET, *arguments.overrides]
    tune_process()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["ISOTRON_CACHE"] = folder
        if case == "dpo":
            write_records(Path("pairs.jsonl"), (pairs := preference_pairs())[:200])
            write_records(Path("held.jsonl"), pairs[200:])
        elif case == "grpo":
            write_records(Path("sums.jsonl"), (problems := word_problems(900))[:700])
            write_records(Path("held.jsonl"), problems[700:])
        elif case == "distill":
            isotron.train(isotron.load_config(None, [*TEACHER.split(), *given, "run.dir=teacher"]))
        for grid in GRIDS[case]:
            swept = isotron.sweep(None, [*COMMON[case].split(), *given], grid=grid, out="runs")
            if not swept.finished:
                raise SystemExit(f"The sweep in {swept.folder} did not finish.")
        print((swept.folder / "results.csv").read_text())
        if case == "dpo":
            print("TRL:", dpo_in_trl(f"runs/{swept.rows[0]['run']}"))


if __name__ == "__main__":
    main()
