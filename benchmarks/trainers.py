"""One trainer in a process of its own. It reads a number of steps, runs them, and prints a step's seconds."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.shapes import RANK, SHAPES, Shape
from isotron import hardware
from isotron.config.families import family_named
from isotron.process import scheduled_gc, tune_process

DEVICE = hardware.pick_device("auto")


def isotron_step(shape: Shape, overrides: list[str]) -> Callable[[], object]:
    """For a run of 100,000 steps with default settings."""
    with tempfile.TemporaryDirectory() as folder:
        given = [*shape.overrides(), "data.train=random", "train.steps=100000", f"run.dir={folder}"]
        return isotron_steps([*given, *overrides]).__next__


def isotron_steps(overrides: list[str], ready: Callable[[], object] = lambda: None) -> Iterator:
    """The set-up and the steps of `isotron train`. `ready` is called once the model is loaded."""
    from isotron.config import load_config
    from isotron.config.layout import ParallelDims
    from isotron.parallel.groups import ProcessGroups
    from isotron.training.compiling import with_transforms
    from isotron.training.prepare import prepare_run
    from isotron.training.reference import prepare_reference
    from isotron.training.state import build_state
    from isotron.training.step import step_inputs, train_step
    from isotron.training.system import configured, with_system

    tune_process()
    prepared = prepare_run(load_config(None, overrides))
    config = with_system(prepared.config, DEVICE)

    def steps():
        with configured(config.system), scheduled_gc():
            state = build_state(prepared, config, ProcessGroups(ParallelDims(), DEVICE))
            final = with_transforms(state, config)
            ready()
            prepare_reference(state, prepared, final, config.train.steps)
            for step_input in step_inputs(prepared.loader, state, config.train.steps):
                yield train_step(state, step_input, final)

    return steps()


def transformers_model(shape: Shape, options: list[str]) -> tuple[torch.nn.Module, Callable]:
    """Experts are balanced by an auxiliary loss, as ours are. `loop` takes them one by one."""
    import transformers

    keys = shape.model_keys() | {"tie_word_embeddings": True, "use_cache": False}
    if shape.lora_on:
        import peft

        base = transformers.AutoModelForCausalLM.from_pretrained(
            shape.lora_on, dtype=torch.float32, use_cache=False
        )
        adapters = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        model = peft.get_peft_model(base, adapters).train()
    elif shape.family == "gpt2":
        sizes = {
            "n_embd": shape.hidden_size,
            "n_layer": shape.num_hidden_layers,
            "n_head": shape.num_attention_heads,
        }
        config = transformers.GPT2Config(
            **sizes,
            vocab_size=-(-shape.vocab_size // 64) * 64,  # As anyone would pad it for a GPU.
            n_positions=shape.length,
            **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
            use_cache=False,
        )
        model = transformers.GPT2LMHeadModel(config)
    elif shape.family:
        kind = family_named(keys.pop("family")).hugging_face[0].model_type
        keys |= (
            {"output_router_logits": True, "num_local_experts": shape.num_experts}
            if shape.num_experts
            else {}
        )
        chosen = {"experts_implementation": "eager"} if "loop" in options else {}
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **keys), **chosen
        )
    elif shape.num_experts:
        config = transformers.Qwen3MoeConfig(**keys, norm_topk_prob=True, output_router_logits=True)
        chosen = {"experts_implementation": "eager"} if "loop" in options else {}
        model = transformers.AutoModelForCausalLM.from_config(config, **chosen)
    else:
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**keys))
    return model, lambda ids: model(input_ids=ids[:, :-1], labels=ids[:, :-1]).loss


def compile_blocks(model: torch.nn.Module) -> None:
    """Compile a transformers model's blocks, final norm and loss, and leave its choice of mask eager."""
    for name, part in model.base_model.named_children():
        if name in ("layers", "h"):
            for block in part:
                block.compile()
        elif name in ("norm", "ln_f"):
            part.compile()
    model.loss_function = torch.compile(model.loss_function)


def litgpt_model(shape: Shape, options: list[str]) -> tuple[torch.nn.Module, Callable]:
    import litgpt
    from litgpt.utils import chunked_cross_entropy

    config = litgpt.Config.from_name(
        "Qwen3-0.6B",
        block_size=shape.length,
        vocab_size=shape.vocab_size,
        padded_vocab_size=shape.vocab_size,
        n_embd=shape.hidden_size,
        n_layer=shape.num_hidden_layers,
        n_head=shape.num_attention_heads,
        n_query_groups=shape.num_key_value_heads,
        head_size=shape.head_dim,
        intermediate_size=shape.intermediate_size,
    )
    model = litgpt.GPT(config)
    model.apply(model._init_weights)
    model.lm_head.weight = model.transformer.wte.weight
    return model, lambda ids: chunked_cross_entropy(model(ids[:, :-1]), ids[:, 1:], chunk_size=0)


def peer_step(shape: Shape, library: str, options: list[str]) -> Callable[[], object]:
    """Return one step of a plain loop, which returns its last micro-batch's loss.

    The options are `bf16` or `autocast`, `compiled` or `blocks`, `loop`, `heap` and `micro_batch=N`.
    """
    if "heap" in options:
        tune_process()
    torch.set_float32_matmul_precision("high" if DEVICE.type == "cuda" else "highest")
    model, loss_of = {"transformers": transformers_model, "litgpt": litgpt_model}[library](shape, options)
    model.to(DEVICE, torch.bfloat16 if "bf16" in options else torch.float32)
    optimizer = torch.optim.AdamW(
        trained := [one for one in model.parameters() if one.requires_grad], 1e-3, fused=True
    )
    loss_of = torch.compile(loss_of) if "compiled" in options else loss_of
    if "blocks" in options:
        compile_blocks(model)
    sizes = (int(option.partition("=")[2]) for option in options if option.startswith("micro_batch="))
    micro_batch = next(sizes, shape.batch)

    def step() -> torch.Tensor:
        ids = torch.randint(shape.vocab_size, (shape.batch, shape.length + 1), device=DEVICE)
        for rows in ids.split(micro_batch):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled="autocast" in options):
                loss = loss_of(rows)
            (loss * (len(rows) / len(ids))).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def timed(step: Callable[[], object], count: int = 1) -> float:
    """The mean seconds of so many in a row. A GPU is waited for only after the last, as in a real run."""
    started = time.perf_counter()
    for _ in range(count):
        step()
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return (time.perf_counter() - started) / count


def turns() -> Iterator[None]:
    """Yield before each step. Between turns, print a step's mean seconds and wait for the next count."""
    for line in sys.stdin:
        started = time.perf_counter()
        yield from [None] * int(line)
        if DEVICE.type != "cpu":
            torch.accelerator.synchronize()
        figures = {
            "seconds": (time.perf_counter() - started) / int(line),
            "memory_gib": hardware.peak_memory_gib(DEVICE),
        }
        print(json.dumps(figures), file=sys.__stdout__, flush=True)


def the_command(shape: Shape, overrides: list[str]) -> None:
    """Run `isotron train` itself, with its data thread, checks and log lines, and hold it between turns."""
    from isotron import cli
    from isotron.training import loop

    pace, step = turns(), loop.train_step

    def paced(*arguments):
        if next(pace, "ended"):
            shutil.rmtree(folder)
            os._exit(0)
        return step(*arguments)

    folder = tempfile.mkdtemp()
    given = [*shape.overrides(), "data.train=random", "train.steps=100000", f"run.dir={folder}"]
    given += [
        "eval.every=0",
        "eval.at_start=false",
        "sample.every=0",
        "checkpoint.every=0",
    ]  # A peer has none.
    with patch.object(loop, "train_step", paced), Path(folder, "out").open("w") as out, redirect_stdout(out):
        cli.main(["train", *given, *overrides])


def main(shape: str, library: str, *options: str) -> None:
    if library == "isotron":
        return the_command(SHAPES[shape], [*options])
    step = peer_step(SHAPES[shape], library, [*options])
    for _ in turns():
        step()
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
