"""Whole steps at full size on a fake H100, and proof that each check on them can fail."""

from itertools import count

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from benchmarks.cluster import LLAMA_8B, compared, run
from benchmarks.counts import overlaps, total
from benchmarks.shapes import SHAPES, flops_per_token
from isotron.config import load_config
from isotron.config.derive import without_data
from isotron.config.layout import ParallelDims
from isotron.config.resolved import sized
from isotron.parallel.estimate import USABLE_MEMORY, Estimator, Setup
from rehearsal import guard
from rehearsal.checks import faults
from rehearsal.steps import trace_isotron, trace_steps
from rehearsal.worker import RehearsalError, Worker
from tests.support import LOOPED

GPT2, QWEN3, EXPERTS = (SHAPES[f"gpu-{name}"] for name in ("gpt2-124m", "qwen3-0.6b", "experts"))
GPT2_PARAMETERS, QWEN3_PARAMETERS = 124_439_808, 596_049_920
RANKS = 8


@pytest.fixture(scope="module")
def worker():
    if reason := guard.reason_to_skip():
        pytest.skip(reason)
    with Worker() as worker:
        yield worker


def step_of(worker, shape, *overrides, ranks=1, **options):
    settings = [*shape._replace(batch=shape.batch * ranks).overrides(), *overrides]
    return worker.call(trace_isotron, settings, ranks=ranks, **options)


def assert_sound(trace):
    assert faults(trace.ops) == []
    assert trace.graphs and trace.graph_breaks == [] and trace.late_graphs == 0


def collectives(ops, name):
    """Those that carry weights or gradients, and not a few figures."""
    return {
        i: op for i, op in enumerate(ops) if op.kind == "collective" and name in op.name and op.bytes > 1e5
    }


def assert_gradients_are_summed_once(trace, name, parameters):
    """The matrices' sums overlap the backward pass. The few small tensors share one all-reduce after it."""
    sums, (small,) = (
        collectives(trace.forward_backward, name),
        collectives(trace.optimizer, "allreduce").values(),
    )
    assert sum(op.bytes for op in sums.values()) + small.bytes == 4 * parameters > 100 * small.bytes
    assert all(overlaps(trace.forward_backward, index) for index in sums)


@pytest.mark.parametrize("shape", [GPT2, QWEN3, EXPERTS], ids=["gpt2", "qwen3", "experts"])
def test_a_default_step_suits_an_h100(worker, shape):
    trace = step_of(worker, shape)
    assert_sound(trace)
    assert total(trace.optimizer, "matmul", "flops"), "Muon has not run"
    # The formula counts four matmuls in attention's backward pass, and a fused kernel makes five.
    ops = trace.forward_backward
    flops = total(ops, "matmul", "flops") + total(ops, "attention", "flops") * 6 / 7
    assert flops == pytest.approx(flops_per_token(shape) * shape.batch * shape.length, rel=0.01)


def test_fp8_takes_every_matmul_of_the_blocks(worker):
    trace = step_of(worker, GPT2, "system.precision=fp8", "optimizer.name=adamw")
    assert_sound(trace)
    weights = GPT2.num_hidden_layers * 12 * GPT2.hidden_size**2
    scaled = [op for op in trace.ops if "scaled_mm" in op.name]
    assert total(scaled, "matmul", "flops") == 6 * weights * GPT2.batch * GPT2.length


def test_data_parallelism_sums_each_gradient_once(worker):
    trace = step_of(worker, GPT2, "system.zero=0", ranks=RANKS)
    assert_sound(trace)
    assert_gradients_are_summed_once(trace, "allreduce", GPT2_PARAMETERS)


def test_zero_3_gathers_16_bits_and_sums_32(worker):
    trace = step_of(worker, QWEN3, "system.zero=3", ranks=RANKS)
    assert_sound(trace)
    assert_gradients_are_summed_once(trace, "reduce_scatter", QWEN3_PARAMETERS)
    gathers = collectives(trace.forward_backward, "allgather")
    assert gathers and all(overlaps(trace.forward_backward, index) for index in gathers)
    # The layers are gathered for each pass, and the embedding for both.
    assert sum(op.bytes for op in gathers.values()) <= 2 * 2 * QWEN3_PARAMETERS
    exchanges = collectives(trace.optimizer, "alltoall")
    assert {op.operands[0].dtype for op in exchanges.values()} == {torch.bfloat16}
    assert any(overlaps(trace.optimizer, index) for index in exchanges)


def test_a_recomputed_loop_with_experts_compiles_on_several_gpus_with_a_short_micro_batch(worker):
    looped = [
        *LOOPED,
        "model.moe_intermediate_size=64",
        "model.intermediate_size=256",
        "model.hidden_size=256",
        "model.vocab_size=512",
        "data.sequence_length=128",
    ]
    sizes = [f"train.batch_size={3 * RANKS}", "system.micro_batch_size=2", "optimizer.name=adamw"]
    system = ["system.compile=true", "system.recompute=block"]
    assert_sound(worker.call(trace_isotron, [*looped, *sizes, *system], ranks=RANKS))


def estimated_and_traced_bytes(settings):
    config = without_data(load_config(None, [*settings, "train.steps=1"]))
    needs = Estimator(sized(config), "cuda", "bf16").memory(
        Setup(ParallelDims(), config.train.batch_size, "none", (), "1f1b")
    )
    return sum(needs.values()) - needs["runtime"], trace_isotron(
        [*settings, "system.compile=false"]
    ).peak_bytes


@pytest.mark.parametrize(
    "extra", ["", "data.mask_documents=true model.dropout=0.1"], ids=["flash", "fallback"]
)
def test_the_memory_estimate_is_within_its_margin_of_an_uncompiled_steps_tensors(worker, extra):
    settings = [*GPT2._replace(num_hidden_layers=6).overrides(), "optimizer.name=adamw", *extra.split()]
    estimate, peak = worker.call(estimated_and_traced_bytes, settings)
    assert USABLE_MEMORY < estimate / peak < 1 / USABLE_MEMORY


_TWO_LAYERS_OF_EXPERTS = "model.preset=qwen3-30b-a3b model.num_hidden_layers=2 optimizer.name=adamw"
_SHALLOW = LLAMA_8B.replace("layers=32", "layers=4").replace("128256", "32000") + " optimizer.name=adamw"


@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (512, run(_SHALLOW, 8192, 1024, "zero=3 shard_size=64 recompute=block")),
        (64, run(_SHALLOW, 65536, 2, "cp=16 tp=2 sequence_parallel=true zero=2")),
        (256, run(_SHALLOW, 8192, 256, "pp=2 tp=4 zero=1 pipeline_schedule=interleaved")),
        (512, run(_TWO_LAYERS_OF_EXPERTS, 4096, 512, "ep=8 zero=3 shard_size=128")),
    ],
    ids=["hybrid sharding", "cp x tp", "interleaved", "experts"],
)
def test_a_plans_memory_and_bytes_are_those_of_a_step_and_a_rank_draws_little_more_than_it_holds(
    worker, ranks, overrides
):
    found = worker.call(compared, overrides, ranks)
    assert found.memory == pytest.approx(found.traced_memory, rel=0.1)
    assert found.sent == pytest.approx(found.traced_sent, rel=0.01)
    assert 0.9 * found.held < found.drawn < 8 * found.held


def test_context_parallelism_compiles_whole(worker):
    trace = step_of(worker, QWEN3._replace(num_hidden_layers=2), "system.cp=4", "system.zero=3", ranks=RANKS)
    assert_sound(trace)
    assert collectives(trace.forward_backward, "all_to_all")


def test_sharded_experts_compile_whole_and_never_wait_for_the_host(worker):
    assert_sound(step_of(worker, EXPERTS, "system.zero=3", ranks=RANKS))


def test_expert_parallelism_waits_only_for_the_sizes_of_its_exchanges(worker):
    # Each layer reads how many rows it sends to each rank, and then how many it gets: never the same twice.
    even = EXPERTS.batch * EXPERTS.length * EXPERTS.num_experts_per_tok // RANKS
    sizes = [size for extra in range(1, 100) for size in [even] * (2 * RANKS - 1) + [even + extra]]
    trace = step_of(worker, EXPERTS, f"system.ep={RANKS}", ranks=RANKS, host_values=sizes)
    reads = [op for op in trace.ops if op.kind == "host read"]
    assert {op.source.partition(":")[0] for op in reads} == {"parallel/expert.py"}
    assert faults(op for op in trace.ops if op.kind != "host read") == []
    assert trace.graphs and trace.late_graphs == 0
    assert len(collectives(trace.forward_backward, "alltoall")) == 4 * EXPERTS.num_hidden_layers


def on_gpu(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def attend(size=64, dtype=torch.bfloat16, mask=None):
    return F.scaled_dot_product_attention(*[on_gpu(2, 4, 256, size, dtype=dtype)] * 3, mask)


def scaled_mm(left, right):
    one = torch.ones((), device="cuda")
    return torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16)


def grouped_mm(left, right):
    return F.grouped_mm(left, right, offs=on_gpu(4, dtype=torch.int32))


def adamw_with_a_transposed_gradient():
    weight = torch.nn.Parameter(on_gpu(8, 16, dtype=torch.float32))
    weight.grad = on_gpu(16, 8, dtype=torch.float32).T
    torch.optim.AdamW([weight], fused=True).step()


E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MISTAKES = {
    "in more than 16 bits": lambda: on_gpu(256, 256).float() @ on_gpu(256, 256).float(),
    "dtypes differ": lambda: on_gpu(256, 256) @ on_gpu(256, 256).half(),
    "side that is not a multiple": lambda: on_gpu(256, 768) @ on_gpu(50_257, 768).T,
    "unaligned rows": lambda: on_gpu(256, 260)[:, :256] @ on_gpu(256, 256),
    "two e5m2": lambda: scaled_mm(on_gpu(64, 64, dtype=E5M2), on_gpu(64, 64, dtype=E5M2).T),
    "groups along a contiguous side": lambda: grouped_mm(on_gpu(64, 128), on_gpu(128, 64)),
    "one 16-bit dtype": lambda: attend(dtype=torch.float32),
    "multiple of 8 up to 256": lambda: attend(size=320),
    "dense mask": lambda: attend(mask=on_gpu(256, 256, dtype=torch.bool)),
    "fewer than 32 bits": lambda: dist.all_reduce(on_gpu(8)),
    "makes the host wait": lambda: on_gpu(8).sum().item(),
    "host wait for the device": lambda: on_gpu(8).cpu(),
    "one dtype and layout": adamw_with_a_transposed_gradient,
}
REFUSALS = {
    "same reduction dim": lambda: on_gpu(8, 16) @ on_gpu(8, 16),
    "two different devices": lambda: on_gpu(8) + torch.ones(8),
    "16 bytes": lambda: grouped_mm(on_gpu(64, 36), on_gpu(4, 36, 64)),
    "col_major": lambda: scaled_mm(on_gpu(64, 64, dtype=E4M3), on_gpu(64, 64, dtype=E4M3)),
}


def trace_of(action, ranks=1):
    return trace_steps(lambda: (action(step) for step in count()), ranks=ranks)


def trace_mistake(words):
    return trace_of(lambda _: (MISTAKES | REFUSALS)[words](), RANKS)


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_is_found_and_placed(worker, words):
    found = faults(worker.call(trace_mistake, words).ops)
    assert any(words in fault and "test_fake_h100.py:" in fault for fault in found), found


@pytest.mark.parametrize("words", REFUSALS)
def test_what_a_gpu_refuses_fails(worker, words):
    with pytest.raises(RehearsalError, match=words):
        worker.call(trace_mistake, words)


def trace_badly_compiled():
    @torch.compile(dynamic=False)
    def broken(x):
        y = x.sin()
        print(end="")
        return y.cos()

    return trace_of(lambda step: broken(on_gpu(8 + step)))


def test_a_graph_break_and_a_recompilation_are_found(worker):
    trace = worker.call(trace_badly_compiled)
    assert trace.graph_breaks and trace.late_graphs


def trace_eager_operators():
    def act(_):
        x, y = on_gpu(64, 32, dtype=torch.float32), on_gpu(64, 32)
        x.T[:8].add_(y.T[:8])
        y.copy_(x)
        torch.mul(x, x[:1].expand(64, 32), out=y)
        x.index_select(0, on_gpu(4, dtype=torch.int64))
        torch.addmm(y, on_gpu(64, 16), on_gpu(16, 32))

    return trace_of(act)


def test_an_eager_operator_counts_what_it_reads_and_writes(worker):
    ops, size = worker.call(trace_eager_operators).ops, 64 * 32
    assert [op.bytes for op in ops if op.kind == "other"] == [
        (4 + 2 + 4) * size // 4,
        (4 + 2) * size,
        (4 + 2) * size + 4 * 32,
        (4 + 4) * 4 * 32 + 8 * 4,
        (2 + 2) * size,
    ]
    assert total(ops, "matmul", "flops") == 2 * 16 * size


def trace_exchanges():
    def act(_):
        dist.all_reduce(on_gpu(8))
        on_gpu(8, 8) @ on_gpu(8, 8)
        dist.all_reduce(on_gpu(8), async_op=True).wait()
        work = dist.all_reduce(on_gpu(8), async_op=True)
        on_gpu(8, 8) @ on_gpu(8, 8)
        work.wait()

    return trace_of(act, RANKS)


def test_a_collective_overlaps_only_if_work_comes_before_the_wait(worker):
    ops = worker.call(trace_exchanges).ops
    assert [overlaps(ops, i) for i, op in enumerate(ops) if op.kind == "collective"] == [False, False, True]
