"""Large runs on fake ranks, beside what `isotron plan` says of them. docs/scaling.md gives the method.

python -m benchmarks.cluster [rehearsed] [published]
"""

import resource
import sys
import time
from typing import NamedTuple

from rehearsal.worker import Worker

GIB = 2**30
LLAMA3 = (
    "model.family=llama model.vocab_size=128256 model.num_key_value_heads=8 model.tie_word_embeddings=false"
)
LLAMA_8B = (
    f"{LLAMA3} model.hidden_size=4096 model.num_hidden_layers=32 model.num_attention_heads=32 "
    "model.intermediate_size=14336"
)
LLAMA_405B = (
    f"{LLAMA3} model.hidden_size=16384 model.num_hidden_layers=126 model.num_attention_heads=128 "
    "model.intermediate_size=53248"
)


def run(model: str, length: int, batch: int, system: str) -> list[str]:
    sizes = [f"data.sequence_length={length}", f"train.batch_size={batch}", "system.micro_batch_size=1"]
    return [*model.split(), *sizes, *(f"system.{key}" for key in system.split())]


SEQUENCE = "sequence_parallel=true"
REHEARSED = {
    "Llama 3 8B, ZeRO 3": (64, run(LLAMA_8B, 8192, 64, "zero=3 recompute=selective")),
    "The same at 65,536 tokens, `cp=8`": (64, run(LLAMA_8B, 65536, 8, "cp=8 zero=3 recompute=block")),
    "Llama 2 70B, `tp=8`, ZeRO 3": (
        512,
        run("model.preset=llama2-70b", 4096, 64, f"tp=8 {SEQUENCE} zero=3 recompute=block"),
    ),
    "The same, `tp=8 pp=8`, interleaved": (
        512,
        run(
            "model.preset=llama2-70b", 4096, 64, f"tp=8 {SEQUENCE} pp=8 pipeline_schedule=interleaved zero=1"
        ),
    ),
    "Qwen3-30B-A3B, `ep=8`, ZeRO 3 over 128": (
        512,
        run("model.preset=qwen3-30b-a3b", 4096, 512, "ep=8 zero=3 shard_size=128 recompute=block"),
    ),
}
_PIPELINED = f"tp=8 {SEQUENCE} pp=8 zero=1 recompute=block"
PUBLISHED = {
    "Llama 3.1 8B, 8,192 tokens": (8, run(LLAMA_8B, 8192, 16, "zero=3 recompute=selective"), 6667),
    **{
        f"The same, {32768 * cp:,} tokens, `cp={cp}`": (
            8,
            run(LLAMA_8B, 32768 * cp, 8 // cp, f"cp={cp} zero=3 recompute=block"),
            rate,
        )
        for cp, rate in ((1, 3890), (2, 2540), (4, 1071), (8, 548))
    },
    "Llama 3.1 405B, 1F1B": (512, run(LLAMA_405B, 8192, 256, _PIPELINED), 100),
    "The same, interleaved": (
        512,
        run(LLAMA_405B, 8192, 256, f"{_PIPELINED} pipeline_schedule=interleaved"),
        128,
    ),
}
"""torchtitan's runs on H100s, with its tokens a second for each GPU."""


class Compared(NamedTuple):
    """The bytes of rank 0 in an uncompiled step, as estimated and as traced, and what that cost its host."""

    memory: float
    traced_memory: float
    sent: float
    traced_sent: float
    start_seconds: float
    drawn: int
    """The random numbers that initialisation has drawn."""
    held: int
    saving_seconds: float
    host_gib: float


def compared(overrides: list[str], ranks: int) -> Compared:
    """Call this through a `Worker`."""
    from isotron.config import load_config
    from isotron.config.derive import without_data
    from isotron.config.layout import choose_layout
    from isotron.config.resolved import sized
    from isotron.model import parameters
    from isotron.parallel.estimate import Estimator
    from isotron.parallel.traffic import transfers
    from isotron.training import state
    from isotron.training.system import choose_setup
    from rehearsal.steps import trace_isotron

    overrides = [*overrides, "system.compile=false"]
    config = without_data(load_config(None, [*overrides, "train.steps=1"]))
    estimator, layout = Estimator(sized(config), "cuda", "bf16"), choose_layout(config.system, ranks, 8)
    setup = choose_setup(config.system, estimator, layout, 79 * GIB)
    build, draw, costs, drawn = state.build_state, parameters._draw, [], []

    def counted(*arguments):
        drawn.append((values := draw(*arguments)).numel())
        return values

    def timed(*arguments):
        built = build(*arguments)
        ready = time.process_time()
        state.own_shards(built)
        held = sum(shard.tensor.numel() for shard in built.parallel_model.shards.values())
        costs.extend([ready - started, sum(drawn), held, time.process_time() - ready])
        return built

    state.build_state, parameters._draw, started = timed, counted, time.process_time()
    routed = estimator.tokens(setup) * estimator.model.arch.num_experts_per_tok // layout.ep
    # The host reads how many rows go to each rank's experts, or a pipeline's vote on its shapes.
    trace = trace_isotron(overrides, ranks=ranks, host_values=[routed or 1])
    needs = estimator.rank_memory(setup, 0)
    return Compared(
        sum(needs.values()) - needs["runtime"],
        trace.peak_bytes,
        sum(transfer.sent for transfer in transfers(estimator, setup, 0)),
        sum(op.sent for op in trace.ops),
        *costs,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    )


def rehearsed() -> None:
    from benchmarks.cluster import compared  # The worker cannot find a function of `__main__`.

    print("| Run | Ranks | GiB | GiB sent | Start, s | Drawn over held | A save's plan, s | Host GiB |")
    print("|---" * 8 + "|")
    with Worker() as worker:
        for name, (ranks, overrides) in REHEARSED.items():
            one = worker.call(compared, overrides, ranks)
            sizes = (one.memory, one.traced_memory), (one.sent, one.traced_sent)
            cells = [f"{planned / GIB:.1f} ({traced / GIB:.1f})" for planned, traced in sizes]
            costs = one.start_seconds, one.drawn / one.held, one.saving_seconds, one.host_gib
            cells += [f"{figure:.1f}" for figure in costs]
            print(f"| {name} | {ranks} | {' | '.join(cells)} |", flush=True)


def published() -> None:
    from isotron.config import load_config
    from isotron.tools.plan import forecast

    print("| Run | GPUs | Its tokens/s for each | Planned | Error |\n|---|---|---|---|---|")
    for name, (count, overrides, rate) in PUBLISHED.items():
        config = load_config(None, [*overrides, "optimizer.name=adamw", "train.steps=10"])
        plan = forecast(config, "H100", count)
        if seconds := plan["step_seconds"]:
            ours = plan["tokens_per_step"] / seconds / count
            print(f"| {name} | {count} | {rate:,} | {ours:,.0f} | {ours / rate - 1:+.0%} |", flush=True)
        else:
            print(f"| {name} | {count} | {rate:,} | It needs {plan['memory_gib']:.0f} GiB | |", flush=True)


if __name__ == "__main__":
    parts = {"rehearsed": rehearsed, "published": published}
    for part in sys.argv[1:] or parts:
        parts[part]()
