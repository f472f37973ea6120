"""Held-out loss after tuning, with isotron and with TRL. docs/defaults.md gives the method.

PYTHONPATH=.venv/trl python -m benchmarks.tuning_defaults [TRIAL...] [--log FILE]

A trial is TASK,METHOD,LIBRARY and then settings: `dolly,lora,trl,learning_rate=1e-3` has one of SFTConfig,
and `tasks,full,isotron,optimizer.name=muon` an override. The method `none` scores the model as it is.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

DATA = Path(__file__).parents[2] / "shared/data/instruct"
TASKS = {
    "dolly": ("HuggingFaceTB/SmolLM2-135M", "dolly_2k.jsonl", ("instruction", "context", "response")),
    "tasks": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "alpaca_shape_seed_tasks.json",
        ("instruction", "input", "output"),
    ),
}
TRAINED, HELD_OUT, MOST_CHARACTERS, LENGTH, RANK, EPOCHS = 80, 48, 700, 256, 16, 2
GENERAL_TOKENS = 1024
TRL_RATES = {
    "dolly": {"full": (1e-4, 3e-4, 1e-3), "lora": (1e-3, 3e-3, 1e-2)},
    "tasks": {"full": (3e-5, 1e-4, 3e-4), "lora": (3e-4, 1e-3, 3e-3)},
}
TRIALS = [
    trial
    for task in TASKS
    for trial in (
        f"{task},none,trl",
        *(f"{task},{method},isotron" for method in TRL_RATES[task]),
        *(
            f"{task},{method},trl,learning_rate={lr}"
            for method, rates in TRL_RATES[task].items()
            for lr in rates
        ),
    )
]


def chats(task: str) -> tuple[list, list]:
    """Return the chats to train on and the held-out ones, drawn alike from the short records."""
    import random

    _, name, (question, context, answer) = TASKS[task]
    text = (DATA / name).read_text("utf-8")
    records = json.loads(text) if name.endswith(".json") else map(json.loads, text.splitlines())
    pairs = [("\n\n".join(filter(None, (one[question], one[context]))), one[answer]) for one in records]
    short = [pair for pair in pairs if len("".join(pair)) <= MOST_CHARACTERS]
    chosen = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        for asked, answered in random.Random(0).sample(short, TRAINED + HELD_OUT)
    ]
    return chosen[:TRAINED], chosen[TRAINED:]


def tokenizer_of(task: str):
    """Both libraries and the judge use plain ChatML, which has no system prompt to spend tokens on."""
    import transformers

    from isotron.data.chat.template import built_in_template

    tokenizer = transformers.AutoTokenizer.from_pretrained(TASKS[task][0])
    tokenizer.chat_template, tokenizer.eos_token = built_in_template("chatml"), "<|im_end|>"
    return tokenizer


def with_isotron(task: str, method: str, settings: list[str], folder: Path):
    import transformers

    import isotron

    data = folder / "chats.jsonl"
    data.write_text("\n".join(json.dumps({"messages": chat}) for chat in chats(task)[0]), "utf-8")
    overrides = [
        *(f"model.init_from={TASKS[task][0]}", f"data.train={data}", f"run.dir={folder}/run"),
        *("data.val=false", f"data.sequence_length={LENGTH}", "tokenizer.chat_template=chatml"),
        *("sample.every=0", "system.threads=1", f"lora.rank={RANK if method == 'lora' else 0}"),
    ]
    isotron.train(isotron.load_config(None, [*overrides, *settings]))
    isotron.export(folder / "run", folder / "export")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "export")


def with_trl(task: str, method: str, settings: list[str], folder: Path):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    model = transformers.AutoModelForCausalLM.from_pretrained(TASKS[task][0], dtype=torch.float32)
    if method == "none":
        return model
    given = {key: json.loads(value) for key, value in (setting.split("=") for setting in settings)}
    # Its default batch of 8 examples, in micro-batches that need little padding.
    fixed = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_train_epochs": EPOCHS}
    quiet = {"logging_strategy": "no", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    on_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    records = [{"prompt": chat[:1], "completion": chat[1:]} for chat in chats(task)[0]]
    adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), max_length=LENGTH, **(fixed | quiet | on_cpu | given)),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tokenizer_of(task),
        peft_config=adapters if method == "lora" else None,
    )
    trainer.train()
    return trainer.model


def judged(task: str, model) -> tuple[float, float]:
    """Return transformers' loss on the held-out answers, their stop tokens included, and on general text."""
    from types import SimpleNamespace

    import torch

    from isotron.data.general import general_text

    tokenizer, total, count = tokenizer_of(task), 0.0, 0
    model.eval()
    with torch.no_grad():
        for question, answer in chats(task)[1]:
            text = tokenizer.apply_chat_template([question], add_generation_prompt=True, tokenize=False)
            asked, answered = tokenizer([text, answer["content"] + tokenizer.eos_token]).input_ids
            logits = model(torch.tensor([asked + answered[:-1]]), logits_to_keep=len(answered)).logits[0]
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(answered), reduction="sum").item()
            count += len(answered)
        prose = general_text(SimpleNamespace(can_spell=bool))
        general = torch.tensor(tokenizer(prose).input_ids[:GENERAL_TOKENS]).view(-1, LENGTH)
        return total / count, model(general, labels=general).loss.item()


def run(trial: str) -> dict:
    import torch

    os.dup2(2, 1)  # The trainers' own output stays out of the table.
    torch.set_num_threads(1)
    task, method, library, *settings = trial.split(",")
    with tempfile.TemporaryDirectory() as os.environ["ISOTRON_CACHE"]:
        tune = {"isotron": with_isotron, "trl": with_trl}[library]
        answers, general = judged(task, tune(task, method, settings, Path(os.environ["ISOTRON_CACHE"])))
    return {"trial": trial, "answers": round(answers, 4), "general": round(general, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=TRIALS)
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="Results are appended to it.")
    parser.add_argument("--processes", type=int, default=1, help="Each has one thread.")
    arguments = parser.parse_args()
    print("| Trial | Held-out answers | General text |\n|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.processes, spawn, max_tasks_per_child=1) as pool:
        for result in pool.map(run, arguments.trials):
            with arguments.log.open("a") as log:
                print(json.dumps(result), file=log)
            print("| {trial} | {answers:.3f} | {general:.3f} |".format(**result), flush=True)


if __name__ == "__main__":
    main()
