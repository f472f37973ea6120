"""How a run executes: the `system` section resolved for the hardware at hand, and torch set up to match."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from isotron import hardware
from isotron.config import Architecture, Config, either, settled
from isotron.errors import InputError, IsotronError, notice
from isotron.model import Decoder
from isotron.model.cost import activation_bytes_per_token, flops_per_token, parameter_counts
from isotron.model.flex import flex_obstacle
from isotron.model.loss import chunk_tokens

# Larger micro-batches gain nothing: on a CPU they leave its cache, and a GPU is full by then.
_MOST_MICRO_TOKENS = {"cpu": 2048, "mps": 16_384, "cuda": 65_536}
_USABLE_MEMORY = 0.7
_STATE_BYTES_A_WEIGHT = {"muon": 12, "adamw": 16, "sgd": 8}
_BYTES_A_LOGIT = 12
# Compiling takes up to a minute and saves about a fifth of each step.
_SECONDS_THAT_REPAY_COMPILING = 300
_FLOPS_A_THREAD = {"fp32": 5e10, "bf16": 1.5e11, "fp16": 5e10}
_FLOPS_A_GPU = 1e14


def with_system(config: Config, device: torch.device) -> Config:
    """Every choice here follows from the config and the kind of hardware, never from a timing."""
    system, model = config.system, Decoder(Architecture.of(config.model))
    length, batch_size = settled(config.data.sequence_length), settled(config.train.batch_size)
    fastest = hardware.fastest_precision(device)
    precision = either(system.precision, fastest)
    if device.type == "cpu" and precision not in ("fp32", fastest):
        notice(
            f"system.precision: this CPU has no fast {precision}, so it will be much slower than {fastest}."
        )
    threads = either(system.threads, hardware.default_threads())

    weights, memory = parameter_counts(model).total(), hardware.total_memory(device)
    state = weights * _STATE_BYTES_A_WEIGHT[config.optimizer.name]
    if state > memory:
        raise InputError(
            f"model: {weights:,} parameters need {state / 2**30:,.1f} GiB with their gradients and "
            "optimizer state, "
            f"and this {device.type} device has {memory / 2**30:,.1f} GiB. Choose a smaller model."
        )
    room = _USABLE_MEMORY * memory - state - 4 * weights
    activations, vocab_size = (
        activation_bytes_per_token(model.arch, precision, system.recompute),
        model.arch.vocab_size,
    )
    logits, chunk = _BYTES_A_LOGIT * vocab_size, chunk_tokens(device, vocab_size)
    # The loss's memory grows with the tokens only up to one chunk of them.
    tokens = min(
        _MOST_MICRO_TOKENS[device.type],
        max(room / (activations + logits), (room - logits * chunk) / activations),
    )
    passes = -(-batch_size // max(1, int(tokens) // length))
    micro_batch_size = either(system.micro_batch_size, -(-batch_size // passes))
    if micro_batch_size > batch_size:
        notice(f"system.micro_batch_size is cut to train.batch_size, {batch_size}.")

    rate = threads * _FLOPS_A_THREAD[precision] if device.type == "cpu" else _FLOPS_A_GPU
    seconds = settled(config.train.steps) * batch_size * length * flops_per_token(model, length) / rate
    compiled = either(system.compile, seconds > _SECONDS_THAT_REPAY_COMPILING)
    if compiled and (obstacle := hardware.missing_compiler(device)):
        notice(f"The model is not compiled, which is somewhat slower: {obstacle}.")
        compiled = False
    if (
        config.data.mask_documents
        and device.type != "cpu"
        and (obstacle := flex_obstacle(model.arch, device))
    ):
        notice(f"data.mask_documents takes a slower path, of plain matrix products: {obstacle}.")
    return config.updated(
        {
            "system.device": device.type,
            "system.precision": precision,
            "system.threads": threads,
            "system.micro_batch_size": min(micro_batch_size, batch_size),
            "system.compile": compiled,
            "system.dp": 1,
        }
    )


@contextmanager
def explaining_memory(config: Config) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise IsotronError(
            "The device ran out of memory. Lower system.micro_batch_size (now "
            f"{config.system.micro_batch_size}) "
            "or set system.recompute=block, and the run resumes from its last checkpoint."
        ) from None


@contextmanager
def configured(config: Config) -> Iterator[None]:
    """torch's process-wide settings and random state, put back afterwards for a program that calls us."""
    system, backend = config.system, torch.backends.cuda.matmul
    # Not use_deterministic_algorithms, which imports the compiler.
    mode, filling = torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    threads, products = torch.get_num_threads(), backend.allow_tf32
    if system.device == "cuda" and system.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.set_num_threads(settled(system.threads))
    torch.set_deterministic_debug_mode(
        "error" if system.device == "cpu" or system.deterministic else "default"
    )
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # TF32 keeps 10 bits, as 16-bit products do. Whoever asks for fp32 is owed all 23.
    backend.allow_tf32 = system.device == "cuda" and system.precision != "fp32"
    try:
        with torch.random.fork_rng(
            [torch.cuda.current_device()] if system.device == "cuda" else [], device_type="cuda"
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)
        torch.utils.deterministic.fill_uninitialized_memory = filling  # type: ignore[attr-defined]
        backend.allow_tf32 = products
