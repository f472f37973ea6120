"""Counts what a training step asks of an H100, for isotron and for compiled transformers. It needs no GPU.

python -m benchmarks.counts [SHAPE ...] [--only RUN ...] [--top N] [--set KEY=VALUE ...]

Each step runs on the fake H100 of `rehearsal/`, through Inductor, which needs Triton (`make gpu-triton`
installs it). A kernel is taken to read each input once and write each output once, with no help from a cache.
An eager operator counts as one launch, though a foreach operator or a reduction may make several.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

from benchmarks.shapes import SHAPES, Shape
from rehearsal import guard
from rehearsal.steps import Steps, trace_isotron, trace_steps
from rehearsal.trace import Op, Trace
from rehearsal.worker import Worker, triton_folder

MODELS = ("gpu-gpt2-124m", "gpu-qwen3-0.6b", "gpu-experts")
RANKS = 8
PEAK_FLOPS, PEAK_BYTES = 989e12, 3.35e12  # Each second, from the data sheet. fp8 is twice as fast.
NOT_MUON = ("_fused_adamw_", "_foreach_norm")


class Run(NamedTuple):
    label: str
    overrides: tuple[str, ...] = ()
    ranks: int = 1


RUNS = {
    "muon": Run("isotron, Muon"),
    "adamw": Run("isotron, AdamW", ("optimizer.name=adamw",)),
    "transformers": Run("transformers, AdamW"),
    "dp": Run("data parallel", ("system.zero=0",), RANKS),
    "zero3": Run("ZeRO-3", ("system.zero=3",), RANKS),
}


def trace_transformers(shape: Shape) -> Trace:
    """The peer of `make gpu-check`: compiled blocks and loss, bf16 autocast, SDPA and fused AdamW."""

    def steps() -> Steps:
        from transformers.utils import import_utils

        from benchmarks.trainers import peer_step

        # On real tensors it finds that no row is packed, and so builds no mask. Let it find that here too.
        import_utils.is_fake_tensor = lambda tensor: False
        step = peer_step(shape, "transformers", ["autocast", "blocks"])
        return (step() for _ in count())

    return trace_steps(steps, "inductor", host_values=[True])


def total(ops: Iterable[Op], kind: str, figure: str) -> int:
    return sum(getattr(op, figure) for op in ops if op.kind == kind)


def projected_ms(ops: Iterable[Op]) -> float:
    """The time if each kernel in turn ran at the peak rate of whatever bounds it. No GPU is so fast."""
    return 1e3 * sum(
        max(op.flops / PEAK_FLOPS / (2 if "scaled_mm" in op.name else 1), op.bytes / PEAK_BYTES)
        for op in ops
        if op.is_kernel
    )


def muon_bytes(trace: Trace) -> float:
    """For each of its parameters: all that the optimizer moves outside matmuls, AdamW and the norm."""
    ops = (op for op in trace.optimizer if op.name not in NOT_MUON)
    return total(ops, "other", "bytes") / trace.muon_parameters


def overlaps(ops: Sequence[Op], index: int) -> bool:
    """Whether a collective has a stream of its own, or a matmul is launched before it is waited for."""
    collective = ops[index]
    if collective.stream or collective.work is None:
        return bool(collective.stream)
    for op in ops[index + 1 :]:
        if op.kind == "matmul" or (op.kind == "wait" and op.work == collective.work):
            return op.kind == "matmul"
    return False


def phases(trace: Trace) -> dict[str, list[Op]]:
    return {"forward and backward": trace.forward_backward, "optimizer": trace.optimizer}


def kernel_rows(trace: Trace) -> Iterable[list[str]]:
    for phase, ops in (phases(trace) | {"whole step": trace.ops}).items():
        yield [
            phase,
            f"{sum(op.is_kernel for op in ops):,}",
            f"{total(ops, 'matmul', 'flops') / 1e12:.2f}",
            f"{total(ops, 'attention', 'flops') / 1e12:.2f}",
            f"{total(ops, 'other', 'bytes') / 1e9:.2f}",
            f"{projected_ms(ops):.1f}",
        ]


def memory_rows(trace: Trace) -> Iterable[list[str]]:
    sizes = (f"{size / 1e9:.2f}" for size in (trace.peak_bytes, trace.optimizer_scratch_bytes))
    yield [*sizes, f"{muon_bytes(trace):.1f}" if trace.muon_parameters and trace.ranks == 1 else ""]


def collective_rows(trace: Trace) -> Iterable[list[str]]:
    for phase, ops in phases(trace).items():
        groups = defaultdict(list)
        for index, op in enumerate(ops):
            if op.kind == "collective":
                dtype = str(op.operands[0].dtype).removeprefix("torch.")
                groups[op.name.strip("_").removesuffix("_base"), dtype].append(index)
        for (name, dtype), indices in groups.items():
            sent = sum(ops[index].bytes for index in indices)
            overlapped = sum(overlaps(ops, index) for index in indices)
            yield [phase, name, dtype, str(len(indices)), f"{sent / 1e6:,.1f}", str(overlapped)]


def mover_rows(trace: Trace, most: int) -> Iterable[list[str]]:
    for phase, ops in phases(trace).items():
        groups = defaultdict(list)
        for op in ops:
            if op.kind == "other":
                groups[op.name, op.source].append(op.bytes)
        for (name, source), sizes in sorted(groups.items(), key=lambda item: -sum(item[1]))[:most]:
            yield [phase, name, source, str(len(sizes)), f"{sum(sizes) / 1e9:.2f}"]


def print_table(
    traces: dict[Run, Trace], headings: str, rows: Callable[[Trace], Iterable[list[str]]]
) -> None:
    lines = [
        [run.label + (f", rank 0 of {run.ranks}" if run.ranks > 1 else ""), *row]
        for run, trace in traces.items()
        for row in rows(trace)
    ]
    if lines:
        print(f"| Run | {headings} |\n{'|---' * len(lines[0])}|")
        print("".join(f"| {' | '.join(line)} |\n" for line in lines), flush=True)


def report(worker: Worker, name: str, runs: list[str], overrides: list[str], top: int) -> None:
    shape, traces = SHAPES[name], {}
    print(f"## {name}, {shape.batch} x {shape.length:,} tokens on each GPU\n", flush=True)
    for key in runs:
        if key == "transformers" and shape.num_experts:
            print("transformers is left out: compiled, it hides its experts' matmuls in one operator.\n")
            continue
        run = RUNS[key]
        settings = [*shape._replace(batch=shape.batch * run.ranks).overrides(), *run.overrides, *overrides]
        traces[run] = (
            worker.call(trace_transformers, shape)
            if key == "transformers"
            else worker.call(trace_isotron, settings, "inductor", run.ranks)
        )
    work = "Launches | Matmul TFLOP | Attention TFLOP | Other GB moved | Projection: ms at peak rates"
    print_table(traces, f"Phase | {work}", kernel_rows)
    print_table(traces, "Peak GB in tensors | Optimizer's scratch GB | Muon's bytes a parameter", memory_rows)
    print_table(traces, "Phase | Collective | Dtype | Calls | MB | Calls that overlap", collective_rows)
    print_table(traces, "Phase | Kernel | Called from | Launches | GB", lambda trace: mover_rows(trace, top))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"by default {', '.join(MODELS)}")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), help="the runs to count")
    parser.add_argument("--top", type=int, default=0, metavar="N", help="list the N largest movers of bytes")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for isotron")
    given = parser.parse_args()
    if unknown := [name for name in given.shapes if name not in SHAPES]:
        parser.error(f"{unknown[0]} is not a shape. The shapes are: {', '.join(SHAPES)}.")
    if reason := guard.obstacle():
        sys.exit(f"Nothing can be counted here: {reason}.")
    if not triton_folder().is_dir():
        sys.exit(f"Triton is not in {triton_folder()}. Run `make gpu-triton`, or set TRITON to its folder.")
    with Worker(with_triton=True) as worker:
        for name in given.shapes or MODELS:
            report(worker, name, given.only, given.set, given.top)


if __name__ == "__main__":
    from benchmarks import counts  # The worker finds functions by their module's name.

    counts.main()
