"""Generation speed beside transformers' `generate` and llama.cpp. docs/performance.md gives the method.

python -m benchmarks.generation [MODEL] [--turns N] [--llama-bench PROGRAM]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

TOKENS, COUNTS = 64, (1, 8, 32)
_STARTS = [
    "The history of the steam engine begins",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "def fibonacci(n):",
    "Photosynthesis is",
    "The three most important things to know about learning a language are",
    "In 1969,",
    "Dear neighbour, I am writing because",
    "A good recipe for bread starts with",
]
PROMPTS = [f"{lead}{start}" for lead in ("", "Chapter 1. ", "Notes\n", "Q: ") for start in _STARTS]
SIDES = ("transformers", "fp32", "auto", "int8")
"""The first is in fp32, and gives the texts to compare with. The others are isotron's precisions."""


def with_isotron(name: str, precision: str) -> Callable[[list[str]], list[str]]:
    """As the command runs it."""
    from isotron.process import tune_process

    tune_process()
    import isotron

    model = isotron.load_model(name, precision=precision)
    return lambda prompts: isotron.generate(model, prompts, tokens=TOKENS, temperature=0, ignore_eos=True)


def with_transformers(name: str) -> Callable[[list[str]], list[str]]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model.generation_config.update(eos_token_id=None, pad_token_id=tokenizer.pad_token_id)

    def generate(prompts: list[str]) -> list[str]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
        return tokenizer.batch_decode(ids[:, -TOKENS:])

    return generate


def serve(name: str, side: str) -> None:
    """Reads a number of prompts, continues them, and prints the seconds and the texts."""
    generate = with_transformers(name) if side == "transformers" else with_isotron(name, side)
    for line in sys.stdin:
        started = time.perf_counter()
        texts = generate(PROMPTS[: int(line)])
        print(json.dumps([time.perf_counter() - started, texts]), flush=True)


def ask(process: subprocess.Popen, count: int) -> tuple[float, list[str]]:
    print(count, file=process.stdin, flush=True)
    seconds, texts = json.loads(process.stdout.readline())
    return count * TOKENS / seconds, texts


def in_llama_cpp(program: str, file: str) -> float:
    """Return the tokens a second of its better attention. It reads no prompt and samples nothing."""
    options = ["-p", "0", "-n", str(TOKENS), "-fa", "0,1", "-r", "2", "-t", str(os.cpu_count()), "-o", "json"]
    done = subprocess.run([program, "-m", file, *options], capture_output=True, check=True)
    return max(result["avg_ts"] for result in json.loads(done.stdout))


def spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--llama-bench", metavar="PROGRAM", help="from a build of llama.cpp for this CPU")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.model, arguments.serve)
    command = [sys.executable, "-m", "benchmarks.generation", arguments.model, "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    sides = {side: subprocess.Popen([*command, side], env=quiet, **pipes) for side in SIDES}
    for process in sides.values():
        ask(process, 1)
    print("| Texts | Side | Tokens/s | Times transformers | Same text |\n|---|---|---|---|---|")
    for count in COUNTS:
        turns = [
            {side: ask(process, count) for side, process in sides.items()} for _ in range(arguments.turns)
        ]
        for side in SIDES:
            ratios = spread([turn[side][0] / turn["transformers"][0] for turn in turns])
            same = sum(a == b for a, b in zip(turns[0][side][1], turns[0]["transformers"][1], strict=True))
            rate = median(turn[side][0] for turn in turns)
            print(f"| {count} | {side} | {rate:.0f} | {ratios} | {same} of {count} |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if program := arguments.llama_bench:
            export = [
                "-m",
                "isotron",
                "export",
                arguments.model,
                file := f"{folder}/model.gguf",
                "--dtype=q8_0",
            ]
            subprocess.run([sys.executable, *export], capture_output=True, check=True)
            pairs = [(ask(sides["int8"], 1)[0], in_llama_cpp(program, file)) for _ in range(arguments.turns)]
            our_rate, their_rate = map(median, zip(*pairs, strict=True))
            print(f"\nFor one text, llama.cpp has {their_rate:.0f} tokens/s, and isotron {our_rate:.0f}.")
            print(f"isotron in int8 is {spread([ours / theirs for ours, theirs in pairs])} times that.")
    for process in sides.values():
        process.communicate()
    return None


if __name__ == "__main__":
    main()
