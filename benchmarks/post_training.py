"""A step of DPO, distillation or GRPO beside TRL's. docs/performance.md gives the method.

PYTHONPATH=.venv/trl python -m benchmarks.post_training dpo|distill|on-policy|grpo [SETTING...] [--steps N]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from isotron.process import tune_process

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = Path(__file__).parents[2] / "shared/data"
PAIRS = DATA / "instruct/preference_pairs.json"
BATCH, GROUP, NEW_TOKENS, LENGTH = 8, 8, 64, 512
STUDENT = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
SETTINGS = {
    "dpo": ["rows=1", "rows=1,precomputed,heap", "defaults"],
    "distill": ["rows=1", "rows=1,heap"],
    "on-policy": ["rows=8", "rows=8,heap"],
    "grpo": ["rows=8", "rows=8,heap"],
}
"""`rows` is TRL's micro-batch, without recomputation and with fused AdamW."""


def preference_pairs() -> list[dict]:
    roles = {"human": "user", "gpt": "assistant", "system": "system"}

    def turns(given: list[dict]) -> list[dict]:
        return [{"role": roles[turn["from"]], "content": turn["value"]} for turn in given]

    return [
        {"prompt": turns(one["conversations"]), **{key: turns([one[key]]) for key in ("chosen", "rejected")}}
        for one in json.loads(PAIRS.read_text("utf-8"))
    ]


def write_records(path: Path, records: list[dict]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")


def write_inputs(case: str, folder: Path, steps: int) -> None:
    import transformers

    count = BATCH * steps
    if case == "dpo":
        records = (every := preference_pairs())[:: len(every) // count][:count]
    elif case == "distill":  # Full rows, so that neither side has padding.
        lines = (DATA / "instruct/dolly_2k.jsonl").read_text("utf-8").split("\n")[: 10 * count]
        ids = transformers.AutoTokenizer.from_pretrained(BASE)("\n".join(lines))["input_ids"]
        records = [{"input_ids": ids[row * LENGTH : (row + 1) * LENGTH + 1]} for row in range(count)]
    else:
        lines = (DATA / "eval/gsm8k_400.jsonl").read_text("utf-8").splitlines()[:count]
        records = [{"prompt": [{"role": "user", "content": json.loads(line)["question"]}]} for line in lines]
    write_records(folder / "data.jsonl", records)
    if case == "distill":
        config = transformers.AutoConfig.from_pretrained(
            BASE, **STUDENT, intermediate_size=768, dtype="float32"
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "student")
        transformers.AutoTokenizer.from_pretrained(BASE).save_pretrained(folder / "student")


def varied(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Every group gets a signal from this reward, so isotron cannot skip any completion."""
    return [sum(ids) / 1e5 for ids in completion_ids]


def in_isotron(case: str, folder: Path, steps: int, options: list[str]) -> float:
    import isotron
    from benchmarks.trainers import isotron_steps

    isotron.register("reward", "varied")(varied)
    sampled = (
        f"model.init_from={INSTRUCT} objective.max_new_tokens={NEW_TOKENS} data.sequence_length={LENGTH}"
    )
    own = {
        "dpo": f"model.init_from={INSTRUCT} objective.name=dpo data.sequence_length=1024",
        "distill": f"model.init_from={folder}/student objective.teacher={BASE} data.sequence_length={LENGTH} "
        "objective.cross_entropy=0",
        "on-policy": f"{sampled} objective.teacher={BASE} objective.on_policy=1",
        "grpo": f"{sampled} objective.rewards=varied objective.group_size={GROUP}",
    }[case]
    common = [
        f"data.train={folder}/data.jsonl",
        "data.val=false",
        f"run.dir={folder}/run",
        "optimizer.lr=1e-6",
    ]
    shape = [f"train.batch_size={BATCH}", f"train.steps={steps}", "optimizer.name=adamw"]
    started = []
    for _ in isotron_steps(
        [*common, *shape, *own.split(), *options], lambda: started.append(time.perf_counter())
    ):
        pass
    return time.perf_counter() - started[0]


def trl_settings(folder: Path, each_step: int, options: list[str]) -> dict:
    import torch

    from isotron import hardware

    settings = {
        "output_dir": str(folder / "trl"),
        "use_cpu": True,
        "bf16": hardware.fastest_precision(torch.device("cpu")) == "bf16",
        "model_init_kwargs": {"dtype": torch.float32},
        "learning_rate": 1e-6,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "gradient_accumulation_steps": each_step // 8,
    }
    if rows := next((int(option[5:]) for option in options if option.startswith("rows=")), None):
        settings |= {"per_device_train_batch_size": rows, "gradient_accumulation_steps": each_step // rows}
        settings |= {
            "gradient_checkpointing": False,
            "optim": "adamw_torch_fused",
            "dataloader_pin_memory": False,
        }
    return settings


def in_trl(case: str, folder: Path, steps: int, options: list[str]) -> float:
    import datasets
    import torch
    import trl
    from trl.experimental import gkd

    lines = (folder / "data.jsonl").read_text("utf-8").splitlines()
    data = datasets.Dataset.from_list(list(map(json.loads, lines)))
    settings = trl_settings(folder, BATCH * (GROUP if case == "grpo" else 1), options) | {"max_steps": steps}
    teacher, scoring = {"teacher_model_init_kwargs": {"dtype": "float32"}}, []

    class Timed(trl.DPOTrainer):
        def _precompute_ref_logps(self, *arguments):
            began = time.perf_counter()
            scored = super()._precompute_ref_logps(*arguments)
            scoring.append(time.perf_counter() - began)
            return scored

    def collated(rows: list[dict]) -> dict:
        ids = torch.tensor([row["input_ids"] for row in rows])
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    if case == "dpo":
        config = trl.DPOConfig(**settings, precompute_ref_log_probs="precomputed" in options)
        trainer = Timed(INSTRUCT, args=config, train_dataset=data)
    elif case == "distill":
        as_given = {"dataset_kwargs": {"skip_prepare_dataset": True}}
        config = gkd.GKDConfig(**settings, **teacher, **as_given, beta=0, lmbda=0)
        trainer = gkd.GKDTrainer(str(folder / "student"), BASE, config, collated, data)
    elif case == "on-policy":
        config = trl.DistillationConfig(**settings, **teacher, max_completion_length=NEW_TOKENS, top_p=1.0)
        trainer = trl.DistillationTrainer(INSTRUCT, teacher_model=BASE, args=config, train_dataset=data)
    else:
        config = trl.GRPOConfig(**settings, num_generations=GROUP, max_completion_length=NEW_TOKENS)
        trainer = trl.GRPOTrainer(INSTRUCT, varied, config, data)
    started = time.perf_counter()
    trainer.train()
    return time.perf_counter() - started + sum(scoring)


def serve(case: str, folder: str, steps: str, library: str, *options: str) -> None:
    """One trainer in a process of its own, which prints a step's seconds and its peak memory."""
    if library == "isotron" or "heap" in options:
        tune_process()
    import torch

    from isotron.hardware import peak_memory_gib

    answers, sys.stdout = sys.stdout, sys.stderr
    seconds = (in_trl if library == "trl" else in_isotron)(case, Path(folder), int(steps), [*options])
    print(json.dumps([seconds / int(steps), peak_memory_gib(torch.device("cpu"))]), file=answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=SETTINGS)
    parser.add_argument("settings", nargs="*", help="TRL's. Add `,heap` for isotron's allocator.")
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(arguments.case, Path(folder), arguments.steps)

        def measured(*name: str) -> list[float]:
            given = "--serve", arguments.case, folder, str(arguments.steps), *name
            with tempfile.TemporaryDirectory() as cache:  # So that the reference is scored anew.
                own = os.environ | {"ISOTRON_CACHE": cache, "TRL_EXPERIMENTAL_SILENCE": "1"}
                command = [sys.executable, "-m", "benchmarks.post_training", *given]
                return json.loads(subprocess.check_output(command, env=own))

        ours, memory = measured("isotron")
        print("| Trainer | Seconds a step | Over isotron's | Peak GiB |\n|---|---|---|---|")
        print(f"| isotron | {ours:.1f} | | {memory:.1f} |", flush=True)
        for setting in arguments.settings or SETTINGS[arguments.case]:
            seconds, memory = measured("trl", *setting.split(","))
            print(f"| TRL, {setting} | {seconds:.1f} | {seconds / ours:.2f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
