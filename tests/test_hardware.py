"""The one door to the hardware: its answers for devices that are not here, and that none goes round it."""

import ast
from pathlib import Path
from typing import get_args

import pytest
import torch

import isotron
from isotron import hardware
from isotron.config.schema import SystemConfig
from tests.support import cli

SOURCE = Path(isotron.__file__).parent
ACCELERATORS = set(hardware.BACKENDS) - {"cpu"}


def names_a_device(node):
    """A comparison with a device's name, a table keyed by one, `torch.cuda` or `x.is_cuda`."""
    match node:
        case ast.Attribute(attr=name):
            return name.removeprefix("is_") in ACCELERATORS
        case ast.Compare() | ast.Dict():
            operands = node.keys if isinstance(node, ast.Dict) else [node.left, *node.comparators]
            parts = (part for operand in operands if operand for part in getattr(operand, "elts", [operand]))
            return any(isinstance(part, ast.Constant) and part.value in hardware.BACKENDS for part in parts)
    return False


def test_only_the_door_tests_a_devices_name():
    found = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        if any(map(names_a_device, ast.walk(ast.parse(path.read_text("utf-8")))))
    }
    assert found == {"hardware.py"}


def test_the_config_takes_every_device_that_the_door_knows():
    assert set(get_args(SystemConfig.model_fields["device"].annotation)) == {"auto", *hardware.BACKENDS}


@pytest.mark.skipif(torch.accelerator.is_available(), reason="one of them is here")
@pytest.mark.parametrize(
    ("device", "advice"),
    [
        ("cuda", "driver"),
        ("mps", "macOS"),
        ("xpu", "XPU build"),
        ("neuron", "torch-neuronx"),
        ("tpu", "torch_tpu"),
    ],
)
def test_an_absent_device_exits_2_and_says_what_to_install(tiny, device, advice):
    chosen = f"system.device={device}"
    for command in (["train", *tiny, chosen], ["plan", *tiny, chosen], ["generate", "x", "--device", device]):
        ended = cli(*command)
        assert (ended.code, f"no {device} device" in ended.err, advice in ended.err) == (2, True, True)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("generation", "rocm", "precision", "grouped", "e4m3"),
    [
        ((6, 1), None, "fp32", False, None),
        ((7, 5), None, "fp16", False, None),
        ((8, 0), None, "bf16", False, None),
        ((8, 9), None, "bf16", False, torch.float8_e4m3fn),
        ((9, 0), None, "bf16", True, torch.float8_e4m3fn),
        ((12, 0), None, "bf16", False, torch.float8_e4m3fn),
        ((9, 0), "7.0", "bf16", False, None),  # An MI250 has a Hopper's numbers, and none of its kernels.
        ((9, 4), "7.0", "bf16", False, torch.float8_e4m3fnuz),
    ],
)
def test_a_gpus_generation_decides_what_it_can_do(monkeypatch, generation, rocm, precision, grouped, e4m3):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: generation)
    monkeypatch.setattr(torch.version, "hip", rocm)
    monkeypatch.setattr(hardware, "_try_fp32_output", lambda _: False)
    monkeypatch.setattr(hardware, "_capabilities", {})
    has = hardware.capabilities(gpu := torch.device("cuda"))
    found = hardware.fastest_precision(gpu), has.grouped_matmul, has.fp8_dtypes and has.fp8_dtypes[0]
    assert found == (precision, grouped, e4m3)


def test_operations_are_tried_and_one_that_ignores_an_argument_does_not_count(monkeypatch):
    assert hardware._find_capabilities(hardware.HOST).fused_adamw
    fused = torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *tensors, found_inf, **rest: fused(*tensors, **rest))
    assert not hardware._find_capabilities(hardware.HOST).fused_adamw


def test_fp8_is_refused_before_any_work_on_a_device_without_it(tiny):
    asked = *tiny, "system.device=cpu", "system.precision=fp8"
    for command in (["train"], ["verify"], ["plan"], ["plan", "--device", "A100"]):
        ended = cli(*command, *asked)
        assert (ended.code, "has no FP8 matmul" in ended.err, "8.9" in ended.err) == (2, True, True)
    assert not list(Path().iterdir())
    assert "H100, fp8" in cli("plan", "--device", "H100", *asked).out
