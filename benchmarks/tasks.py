"""Multiple-choice scores and their time, beside lm-evaluation-harness's back end for transformers.

python -m benchmarks.tasks [FILE...] [--items N]
"""

import argparse
import tempfile
import time
from pathlib import Path

from isotron.process import tune_process

tune_process()

import lm_eval  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

import isotron  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M"
FILES = [
    Path(__file__).parents[2] / f"shared/data/eval/{name}.jsonl" for name in ("arc_easy", "hellaswag_1000")
]


def in_the_harness(path: Path, items: int | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        task = {
            "task": "task",
            "dataset_path": "json",
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "{{query}}",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
            "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": cache},
            "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
        }
        model = HFLM(MODEL, device="cpu", dtype="float32", batch_size=16)
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, limit=items)["results"][
            "task"
        ]
    return {key.removesuffix(",none"): value for key, value in found.items()}


def in_isotron(path: Path, items: int | None) -> dict[str, float]:
    return next(
        iter(
            isotron.evaluate(MODEL, [f"eval.tasks={path}", f"eval.task_items={items or 'all'}"])[
                "tasks"
            ].values()
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=FILES)
    parser.add_argument("--items", type=int)
    arguments = parser.parse_args()
    print("| File | Scored by | acc | acc_norm | Seconds |\n|---|---|---|---|---|")
    for path in arguments.files:
        for name, score in (("isotron", in_isotron), ("the harness", in_the_harness)):
            started = time.perf_counter()
            found = score(path, arguments.items)
            cells = " | ".join(
                f"{found[key]:.4f} ± {found[key + '_stderr']:.4f}" for key in ("acc", "acc_norm")
            )
            print(f"| {path.stem} | {name} | {cells} | {time.perf_counter() - started:.0f} |", flush=True)


if __name__ == "__main__":
    main()
