import pytest
import torch

from isotron import hardware
from isotron.config import load_config
from isotron.config.derive import without_data
from isotron.config.resolved import portable
from isotron.training.system import with_system


def derived(monkeypatch, device, gib, *overrides):
    monkeypatch.setattr(hardware, "total_memory", lambda _: gib * 2**30)
    monkeypatch.setattr(hardware, "fastest_precision", lambda _: "bf16")
    monkeypatch.setattr(hardware, "missing_compiler", lambda _: None)
    monkeypatch.setattr(hardware, "capabilities", lambda _: hardware.Capabilities(True, True, True))
    settings = ["model.preset=gpt2", "data.sequence_length=1024", "train.batch_size=512", *overrides]
    return with_system(portable(without_data(load_config(None, settings))), torch.device(device)).system


def test_the_micro_batch_grows_with_a_gpus_memory_and_with_recomputation(monkeypatch):
    sizes = [derived(monkeypatch, "cuda", gib, "train.steps=10").micro_batch_size for gib in (12, 24, 80)]
    assert 1 < sizes[0] < sizes[1] < sizes[2]
    assert (
        derived(monkeypatch, "cuda", 12, "train.steps=10", "system.recompute=block").micro_batch_size
        > sizes[0]
    )


@pytest.mark.parametrize(("steps", "compiled"), [(10, False), (10_000, True)])
def test_only_a_run_that_repays_it_is_compiled(monkeypatch, steps, compiled):
    assert derived(monkeypatch, "cuda", 80, f"train.steps={steps}").compile is compiled
