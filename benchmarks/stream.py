"""Final validation losses in bf16, with the residual stream in fp32 and in bf16, over several seeds.

python -m benchmarks.stream --text FILE [--seeds 4] [overrides]
"""

import argparse
import statistics
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import isotron
from isotron import hardware
from isotron.model import decoder
from isotron.process import tune_process

# Each addition to the stream rounds, so the model is deep for its width.
RUN = (
    *(
        "model.hidden_size=64",
        "model.num_hidden_layers=12",
        "data.sequence_length=128",
        "train.tokens=400000",
    ),
    *("system.device=cpu", "system.precision=bf16", "system.compile=false"),
    *("eval.every=0", "eval.sequences=all", "sample.every=0", "checkpoint.every=0", "log.level=error"),
)


class WidenedMatmuls(TorchDispatchMode):
    """A bf16 matmul adds exact products in fp32 and rounds once. A CPU without bf16 is faster this way."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), operator.overloadpacket.__name__
        if name.rstrip("_") not in ("mm", "bmm", "addmm", "baddbmm") or arguments[0].dtype != torch.bfloat16:
            return operator(*arguments, **keywords)
        out = keywords.pop("out", arguments[0] if name.endswith("_") else None)
        result = getattr(torch, name.rstrip("_"))(*(x.float() for x in arguments), **keywords)
        return result.bfloat16() if out is None else out.copy_(result)


def quick_bf16() -> AbstractContextManager:
    return nullcontext() if hardware.fastest_precision(hardware.HOST) == "bf16" else WidenedMatmuls()


def final_loss(stream: torch.dtype, overrides: list[str]) -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        quick_bf16(),
        mock.patch.object(decoder, "stream_dtype_of", lambda _: stream),
    ):
        return isotron.train(isotron.load_config(None, [*RUN, *overrides, f"run.dir={folder}"])).val_loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    tune_process()
    print("| Seed | fp32 stream | bf16 stream |\n|---|---|---|")
    rows = []
    for seed in range(arguments.seeds):
        overrides = [f"data.train={arguments.text}", f"run.seed={seed}", *arguments.overrides]
        rows.append([final_loss(stream, overrides) for stream in (torch.float32, torch.bfloat16)])
        print(f"| {seed} | {rows[-1][0]:.4f} | {rows[-1][1]:.4f} |", flush=True)
    for name, figure in (("Mean", statistics.mean), ("Standard deviation", statistics.stdev)):
        print(f"| {name} |", " | ".join(f"{figure(column):.4f}" for column in zip(*rows, strict=True)), "|")


if __name__ == "__main__":
    main()
