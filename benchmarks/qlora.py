"""Peak memory and speed of `isotron train` with LoRA and QLoRA, on random Llama-shaped weights in bf16.

python -m benchmarks.qlora 1b none nf4 int8 none nf4 int8
python -m benchmarks.qlora 7b nf4 --steps 2
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

SHAPES = {"1b": (2048, 5632, 22, 32, 4), "7b": (4096, 11008, 32, 32, 32)}
"""TinyLlama's and Llama 2's width, MLP width, layers, heads and KV heads."""
VOCABULARY, LENGTH = 32_000, 512


def write_model(folder: Path, shape: str) -> None:
    """Write one file for each layer, so that the model is never in memory."""
    import torch
    from safetensors.torch import save_file

    width, inner, layers, heads, kv_heads = SHAPES[shape]
    keys = width // heads * kv_heads
    matrices = {
        **{f"self_attn.{name}_proj": (width, width) for name in "qo"},
        **{f"self_attn.{name}_proj": (keys, width) for name in "kv"},
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    }
    files = [
        {f"model.layers.{layer}.{name}": size for name, size in matrices.items()} for layer in range(layers)
    ]
    embedding = VOCABULARY, width
    files.append({"model.embed_tokens": embedding, "lm_head": embedding, "model.norm": (width,)})
    pool = (0.02 * torch.randn(VOCABULARY * width + len(files))).bfloat16()
    index = {}
    for number, sizes in enumerate(files):
        tensors = {
            f"{name}.weight": pool[number:][: size[0] * size[1]].view(size).clone()
            if size[1:]
            else pool.new_ones(size)
            for name, size in sizes.items()
        }
        save_file(tensors, folder / f"{number}.safetensors", {"format": "pt"})
        index |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": inner,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))


def measure(model: Path, kind: str, steps: int, overrides: list[str]) -> str:
    with tempfile.TemporaryDirectory() as run:
        command = [
            *(sys.executable, "-m", "isotron", "train", f"model.init_from={model}", f"run.dir={run}"),
            *("data.train=random", "data.val=false", f"data.sequence_length={LENGTH}", "train.batch_size=1"),
            *(f"train.steps={steps}", "log.every=1", "lora.rank=16", *overrides),
            *([] if kind == "none" else [f"lora.quantize={kind}"]),
        ]
        started = time.monotonic()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed.")
        lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    rates = [line["tokens_per_second"] for line in lines if line["kind"] == "train"]
    rest = time.monotonic() - started - sum(LENGTH / rate for rate in rates)
    return f"| {kind} | {median(rates[1:]):.1f} | {usage.ru_maxrss / 2**20:.2f} | {rest:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("kinds", nargs="+", choices=("none", "nf4", "int8"))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an override")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        # In a process of its own, since a child's peak memory starts at its parent's.
        code = f"from benchmarks.qlora import *; write_model(Path({model!r}), {arguments.shape!r})"
        subprocess.run([sys.executable, "-c", code], check=True)
        print("| lora.quantize | Tokens/s | Peak GiB | Seconds outside the steps |\n|---|---|---|---|")
        for kind in arguments.kinds:
            print(measure(Path(model), kind, arguments.steps, arguments.set), flush=True)


if __name__ == "__main__":
    main()
