"""Benchmark mode, which times a few steps for a row of nanotron's CSV and saves no checkpoint."""

import time
from contextlib import closing
from math import prod
from pathlib import Path

from isotron import hardware
from isotron.config import ResolvedConfig
from isotron.config.loading import user_path
from isotron.parallel.world import World
from isotron.report.benchmark import append_row, forward_flops
from isotron.training.prepare import PreparedRun
from isotron.training.reference import prepare_reference
from isotron.training.state import TrainState
from isotron.training.step import step_inputs, train_step

_WARM_UP_STEPS = 2


def run_benchmark(state: TrainState, prepared: PreparedRun, config: ResolvedConfig, world: World) -> None:
    """Time `log.benchmark_steps` steps after a warm-up, and append the result to `log.benchmark_csv`."""
    steps, ends, tokens = config.log.benchmark_steps, [], []
    warm_up = _WARM_UP_STEPS + bool(state.graph)  # One more records the CUDA graph.
    prepare_reference(state, prepared, config, state.step + warm_up + steps)
    with closing(step_inputs(prepared.loader, state, state.step + warm_up + steps)) as coming:
        for step_input in coming:
            (output := train_step(state, step_input, config)).status.tolist()  # It waits for the device.
            tokens.append(output.tokens)
            ends.append(time.perf_counter())
    arch, layout, system = state.model.arch, state.groups.layout, config.system
    parallel_model = state.parallel_model
    length, batch = prepared.loader.length, prepared.loader.batch_size
    tokens_per_second = sum(tokens[warm_up:]) / (ends[-1] - ends[warm_up - 1]) / layout.size
    teraflops = 3 * forward_flops(arch, length) * tokens_per_second / 1e12
    allocated, reserved = map(
        max, zip(*state.groups.all_gather(hardware.peak_memories_gib(state.device)), strict=True)
    )
    row = {
        "name": Path(config.run.dir).name,
        "nodes": world.size // world.local_size,
        "seq_len": length,
        "mbs": parallel_model.micro_batch_size,
        "batch_accum": -(-parallel_model.rows // parallel_model.micro_batch_size),
        "gbs": batch,
        "mTFLOPs": teraflops,
        "hTFLOPs": teraflops,
        "tok/s/gpu": tokens_per_second,
        "Mem Alloc (GB)": allocated,
        "Mem Res (GB)": reserved,
        "dp": layout.dp,
        "pp": layout.pp,
        "tp": layout.tp,
        "cp": layout.cp,
        "ep": layout.ep,
        "pp_engine": system.pipeline_schedule if layout.pp > 1 else "1f1b",
        "tp_mode": "REDUCE_SCATTER" if layout.sequence_parallel else "ALL_REDUCE",
        "tp_async_comm": False,
        "recompute_layer": system.recompute != "none",
        "hidden_size": arch.hidden_size,
        "hidden_act": arch.hidden_act,
        "num_layers": arch.num_hidden_layers,
        "num_heads": arch.num_attention_heads,
        "num_kv_heads": arch.num_key_value_heads,
        "max_pos": arch.max_position_embeddings,
        "vocab_size": arch.vocab_size,
        "tie_word_embeddings": arch.tie_word_embeddings,
        "dtype": str(state.model.compute_dtype),
        "zero_stage": layout.zero,
        "ddp_bucket_cap_mb": "N/A",
        "accumulate_grad_in_fp32": True,
        "Total Params": sum(
            prod(placement.shape) for placement in parallel_model.placements.values() if placement.trained
        ),
        "Local Params": sum(
            shard.tensor.numel()
            for name, shard in parallel_model.shards.items()
            if parallel_model.placements[name].trained
        ),
    }
    if state.groups.is_main and config.log.benchmark_csv:
        append_row(user_path(config.log.benchmark_csv), row)
