"""Times generation, for a row of nanotron's benchmark CSV."""

import time
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

from isotron import hardware
from isotron.infer.generation import Sampling
from isotron.infer.loading import TrainedModel
from isotron.infer.text import prompt_ids
from isotron.report.benchmark import append_row, check_csv, forward_flops


def time_generation(model: TrainedModel, prompts: list[str], sampling: Sampling, path: Path) -> None:
    """Time generation and append a row to the CSV. No text stops early, and the time includes the prefill."""
    check_csv(path)
    options: dict[str, Any] = asdict(sampling) | {"ignore_eos": True, "stop": (), "stop_tokens": ()}
    model.complete(prompts, tools=None, **options | {"tokens": 2})
    started = time.perf_counter()
    texts = model.complete(prompts, **options)
    rate = sum(len(text.ids) for text in texts) / (time.perf_counter() - started)
    length = sampling.tokens + max(len(prompt_ids(model.own_tokenizer(), prompt)) for prompt in prompts)
    teraflops = forward_flops(model.decoder.arch, length) * rate / 1e12
    allocated, reserved = hardware.peak_memories_gib(model.decoder.device)
    row = {
        "name": PurePath(model.stored.name).name,
        "nodes": 1,
        "seq_len": length,
        "mbs": min(len(texts), sampling.batch_size),
        "batch_accum": -(-len(texts) // sampling.batch_size),
        "gbs": len(texts),
        "mTFLOPs": teraflops,
        "hTFLOPs": teraflops,
        "tok/s/gpu": rate,
        "Bandwidth (GB/s)": sum(weight.nbytes for weight in model.decoder.parameters()) * rate / 1e9,
        "Mem Alloc (GB)": allocated,
        "Mem Res (GB)": reserved,
    }
    append_row(path, row)
