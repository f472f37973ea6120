"""Inductor's Triton kernels for whole steps build for an H100, and their bytes are counted rightly."""

import os
from itertools import count, takewhile

import pytest
import torch

from benchmarks.counts import total
from benchmarks.shapes import SHAPES
from rehearsal import guard
from rehearsal.checks import faults
from rehearsal.h100 import H100
from rehearsal.steps import trace_isotron, trace_steps
from rehearsal.worker import RehearsalError, Worker
from tests.support import family

ROWS, WIDTH = 4096, 1024
ELEMENTS = ROWS * WIDTH


@pytest.fixture(scope="module")
def worker():
    if reason := guard.reason_to_skip():
        pytest.skip(reason)
    if not os.environ.get("TRITON"):
        pytest.skip("needs TRITON to name a folder with Triton, as `make gpu-triton` does")
    with Worker(with_triton=True) as worker:
        yield worker


def repeated(function, backend):
    def steps():
        x = torch.empty(ROWS, WIDTH, device="cuda")
        y = torch.empty(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
        return (torch.compile(function)(x, y) for _ in count())

    return trace_steps(steps, backend)


def normalise(x, y):
    z = x + y
    return (z / z.square().mean(1, keepdim=True).sqrt()).bfloat16()


def update_in_place(x, y):
    x.mul_(0.9).add_(y)


def add_halves(x, y):
    return x[: ROWS // 2] + y[ROWS // 2 :]


def multiply(x, y):
    return x.bfloat16() @ y.T


@pytest.mark.parametrize(
    ("function", "bytes_an_element"),
    [(normalise, 4 + 2 + 2), (update_in_place, 4 + 2 + 4), (add_halves, (4 + 2 + 4) / 2), (multiply, 4 + 2)],
)
def test_a_fused_kernel_counts_what_it_loads_and_stores(worker, function, bytes_an_element):
    ops = worker.call(repeated, function, "inductor").ops
    assert [op.bytes for op in ops if op.kind == "other"] == [bytes_an_element * ELEMENTS]
    assert total(ops, "matmul", "flops") == (2 * ROWS * ELEMENTS if function is multiply else 0)


def with_unknown_instruction():
    from torch._inductor.codegen.triton import TritonOverrides

    assembly = 'tl.inline_asm_elementwise("unknown.f32 $0, $1;", "=f,f", [{}], tl.float32, True, 1)'
    TritonOverrides.sqrt = staticmethod(assembly.format)
    return repeated(normalise, "triton")


def test_a_kernel_that_ptxas_refuses_fails(worker):
    with pytest.raises(RehearsalError, match="ptxas"):
        worker.call(with_unknown_instruction)


CASES = {
    "gpt2": ("gpu-gpt2-124m", []),
    "qwen3": ("gpu-qwen3-0.6b", []),
    "experts": ("gpu-experts", []),
    "fp8": ("gpu-gpt2-124m", ["system.precision=fp8", "optimizer.name=adamw"]),
    "recomputed": ("gpu-gpt2-124m", ["system.recompute=block", "model.dropout=0.1", "optimizer.name=adamw"]),
    "packed documents": (
        "gpu-qwen3-0.6b",
        ["data.mask_documents=true", "optimizer.name=adamw", "system.deterministic=true"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_of_a_step_compile_for_an_h100(worker, case):
    shape, overrides = CASES[case]
    trace = worker.call(trace_isotron, [*SHAPES[shape].overrides(), *overrides], "triton")
    assert faults(trace.ops) == []  # Now with the strides that Inductor chose.
    assert trace.peak_bytes < H100.total_memory
    launched = {op.name for op in trace.ops if op.name.startswith("triton_")}
    fitting = [
        binary for binary in trace.binaries if binary.shared_bytes <= H100.shared_memory_per_block_optin
    ]
    assert launched and launched <= {binary.name for binary in fitting}
    assert {binary.target for binary in trace.binaries} <= {"sm_90", "sm_90a"}
    flex = [op for op in trace.ops if op.kind == "attention" and op.name in launched]
    assert len(flex) == (2 * SHAPES[shape].num_hidden_layers if "documents" in case else 0)


@pytest.mark.parametrize("case", ["gemma2", "gemma4", "gpt_oss", "qwen3_5", "lfm2", "deepseek_v3"])
def test_the_parts_of_other_families_compile_for_an_h100(worker, case):
    shape = SHAPES["gpu-qwen3-0.6b"]._replace(num_hidden_layers=2, vocab_size=8192)
    overrides = [*shape.overrides(), *family(case), "data.mask_documents=true", "optimizer.name=adamw"]
    trace = worker.call(trace_isotron, overrides, "triton")
    assert faults(trace.ops) == [] and trace.graph_breaks == []
    assert any(op.kind == "attention" and op.name.startswith("triton_") for op in trace.ops)


def test_tensor_parallelism_overlaps_an_all_reduce_with_each_layers_weight_gradients(worker):
    shape = SHAPES["gpu-qwen3-0.6b"]._replace(num_hidden_layers=2)
    settings = [*shape.overrides(), "system.tp=8", "system.compile=true", "optimizer.name=adamw"]
    trace = worker.call(trace_isotron, settings, "inductor", 8)
    assert trace.graph_breaks == [] and trace.late_graphs == 0
    ops = trace.forward_backward
    followers = [
        takewhile(lambda op: op.kind != "wait", ops[index:])
        for index, op in enumerate(ops)
        if op.kind == "collective"
    ]
    assert sum(any(op.kind == "matmul" for op in each) for each in followers) >= shape.num_hidden_layers
