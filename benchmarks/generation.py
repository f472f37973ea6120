"""Generation speed beside transformers' `generate`. docs/performance.md gives the method.

python -m benchmarks.generation [MODEL] [--turns N]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median

TOKENS = 64
PROMPTS = [
    "The history of the steam engine begins",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "def fibonacci(n):",
    "Photosynthesis is",
    "The three most important things to know about learning a language are",
    "In 1969,",
    "Dear neighbour, I am writing because",
    "A good recipe for bread starts with",
]


def with_isotron(name: str) -> Callable[[list[str]], list[str]]:
    """As the command runs it."""
    from isotron.process import tune_process

    tune_process()
    import isotron

    model = isotron.load_model(name)
    return lambda prompts: isotron.generate(model, prompts, tokens=TOKENS, temperature=0, ignore_eos=True)


def with_transformers(name: str, dtype: str) -> Callable[[list[str]], list[str]]:
    import transformers

    from isotron.hardware import pick_device

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(pick_device("auto"))
    model.generation_config.update(eos_token_id=None, pad_token_id=tokenizer.pad_token_id)

    def generate(prompts: list[str]) -> list[str]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
        ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        return tokenizer.batch_decode(ids[:, -TOKENS:])

    return generate


def serve(name: str, side: str) -> None:
    """Reads a number of prompts, continues them, and prints the seconds and the texts."""
    generate = with_isotron(name) if side == "isotron" else with_transformers(name, side)
    for line in sys.stdin:
        started = time.perf_counter()
        texts = generate(PROMPTS[: int(line)])
        print(json.dumps([time.perf_counter() - started, texts]), flush=True)


def ask(process: subprocess.Popen, count: int) -> tuple[float, list[str]]:
    print(count, file=process.stdin, flush=True)
    seconds, texts = json.loads(process.stdout.readline())
    return count * TOKENS / seconds, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.model, arguments.serve)
    command = [sys.executable, "-m", "benchmarks.generation", arguments.model, "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    sides = {
        side: subprocess.Popen([*command, side], env=quiet, **pipes)
        for side in ("isotron", "float32", "bfloat16")
    }
    for process in sides.values():
        ask(process, 1)
    print("| Prompts | transformers in | Its tokens/s | isotron's | Ratio (lowest to highest) | Same text |")
    print("|---|---|---|---|---|---|")
    for count in (1, len(PROMPTS)):
        turns = [
            {side: ask(process, count) for side, process in sides.items()} for _ in range(arguments.turns)
        ]
        rates = {side: median(turn[side][0] for turn in turns) for side in sides}
        for side in list(sides)[1:]:
            ratios = sorted(turn["isotron"][0] / turn[side][0] for turn in turns)
            same = sum(a == b for a, b in zip(turns[0]["isotron"][1], turns[0][side][1], strict=True))
            spread = f"{median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            speeds = f"{rates[side]:.1f} | {rates['isotron']:.1f}"
            print(f"| {count} | {side} | {speeds} | {spread} | {same} of {count} |")
    for process in sides.values():
        process.communicate()
    return None


if __name__ == "__main__":
    main()
