"""What a GPU's speed needs and a CPU can show: whole graphs, compiled once, and no waiting for values."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from isotron.config import load_config
from isotron.config.layout import ParallelDims
from isotron.parallel.groups import ProcessGroups
from isotron.training import loop, state
from isotron.training.meter import Meter
from isotron.training.prepare import prepare_run
from isotron.training.step import step_inputs, train_step
from isotron.training.system import with_system
from tests.support import LOOPED, train

MODELS = {
    "qwen3": [],
    "gpt2": ["model.family=gpt2", "model.dropout=0.1", "system.recompute=block"],
    "experts": ["model.family=qwen3_moe", "model.moe_intermediate_size=16"],
    "looped": [*LOOPED, "model.loop_counts=[1,2,3]", "model.moe_intermediate_size=16"],
}
READS = "item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"


@pytest.mark.parametrize("model", MODELS)
def test_blocks_are_whole_graphs_and_none_is_compiled_after_the_start(
    tiny, model, monkeypatch, at_step, caplog
):
    torch._dynamo.reset()
    compiler, before_the_steps = CompileCounterWithBackend("eager"), []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler))
    at_step([1], lambda: before_the_steps.append(compiler.frame_count))
    others = "eval.every=2", "sample.every=3", "sample.tokens=2", "data.mask_documents=true", "train.steps=6"
    system = (
        "system.compile=true",
        "system.kernels=false",
        "system.precision=bf16",
        "system.micro_batch_size=3",
    )
    train(*tiny, *MODELS[model], *others, *system)
    assert "not compiled" not in caplog.text  # A break in a block's graph would end in this note.
    kinds_of_block, norm_and_loss, sizes_of_micro_batch = 1 + (model == "looped"), 2, 2
    assert (
        before_the_steps
        == [compiler.frame_count]
        == [(kinds_of_block + norm_and_loss) * sizes_of_micro_batch]
    )


@pytest.mark.parametrize(
    ("model", "extra"),
    [
        ("qwen3", "system.precision=bf16 guard.skip_spikes=true log.grad_norms=true"),
        ("qwen3", "system.precision=fp16 system.recompute=block optimizer.name=sgd"),
        ("gpt2", "system.precision=bf16 optimizer.name=adamw model.z_loss=0.001"),
        ("experts", "system.precision=bf16"),
        ("looped", "system.precision=bf16"),
    ],
)
def test_a_step_reads_no_value_from_its_device(tiny, model, extra, monkeypatch):
    """A meta tensor has no values, so any read fails. Here it passes for a GPU's."""
    plan = prepare_run(
        load_config(None, [*tiny, *MODELS[model], *extra.split(), "system.micro_batch_size=2"])
    )
    config = with_system(plan.config, torch.device("cpu"))
    monkeypatch.setattr(state, "load_state", lambda *_: None)
    built = state.build_state(plan, config, ProcessGroups(ParallelDims(), torch.device("meta")))
    meter = Meter(built, config)
    for step_input in step_inputs(plan.loader, built, 2):
        meter.add(train_step(built, step_input, config))
    assert built.step == 2
    with pytest.raises(NotImplementedError, match="meta tensor"):
        meter.pause()


def test_the_loop_reads_its_steps_only_for_a_log_line(tiny, monkeypatch):
    last, read_after = [0], set()

    def unwatched(built, step_input, config):
        last[0] = 0
        output = train_step(built, step_input, config)
        last[0] = step_input.cursor.step
        return output

    def noting(read):
        return lambda *arguments, **keywords: read_after.add(last[0]) or read(*arguments, **keywords)

    monkeypatch.setattr(loop, "train_step", unwatched)
    for name in READS:
        monkeypatch.setattr(torch.Tensor, name, noting(getattr(torch.Tensor, name)), raising=False)
    train(*tiny, "log.every=4")
    assert read_after - {0} == {4, 8, 10}
