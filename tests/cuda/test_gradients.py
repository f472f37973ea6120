"""One step's loss and gradients on the GPU, against the CPU's in fp32."""

from pathlib import Path

import pytest
import torch
import yaml

from tests.cuda.device import CAPABILITY, DEVICE, MODELS, NEEDS_THE_DEVICE, ON_CPU, operators
from tests.support import metrics, relative_error, settings, train, weights

pytestmark = NEEDS_THE_DEVICE
# After one step of SGD without clipping, the checkpoint's momentum is the gradient.
ONE_STEP = [
    "optimizer.name=sgd",
    "optimizer.momentum=0.9",
    "optimizer.clip=0",
    "train.steps=1",
    "data.val=false",
]
# These bound the relative errors of the loss and of each parameter's gradient. TF32 would exceed fp32's.
LIMITS = {"fp32": (1e-5, 1e-4), "fp16": (2e-4, 0.01), "bf16": (1e-3, 0.05), "fp8": (3e-3, 0.25)}


def first_step(folder, *overrides):
    train(*overrides, *ONE_STEP, f"run.dir={folder}")
    state = weights(folder, "optimizer")
    gradients = {name: tensor for name, tensor in state.items() if name.endswith(".momentum")}
    return metrics(folder)[0], gradients


def assert_near_the_cpu(overrides, precision, compiled=False):
    """Return the relative error of the whole gradient, and the gradients."""
    chosen = {"device": DEVICE, "precision": precision, "compile": compiled}
    line, found = first_step(
        "device", *overrides, *(f"system.{key}={value}" for key, value in chosen.items())
    )
    assert chosen.items() <= yaml.safe_load(Path("device/config.yaml").read_text())["system"].items()
    exact, expected = first_step("cpu", *overrides, *ON_CPU)
    assert line["loss"] == pytest.approx(exact["loss"], rel=LIMITS[precision][0])
    assert found.keys() == expected.keys()
    whole, exact_whole = (
        torch.cat([each[name].flatten() for name in expected]) for each in (found, expected)
    )
    assert exact_whole.norm() == pytest.approx(exact["grad_norm"], rel=1e-3)
    for name in expected:
        # A gradient that nearly cancels is judged against a thousandth of the whole.
        size = max(expected[name].norm(), 1e-3 * exact_whole.norm())
        assert (found[name] - expected[name]).norm() < LIMITS[precision][1] * size, name
    return relative_error(whole, exact_whole), found


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        *(("qwen3", "bf16"), ("gpt2", "bf16"), ("documents", "bf16"), ("experts", "bf16")),
        *(("recurrent", "bf16"), ("qwen3", "fp32")),
        *(("soft caps", "bf16"), ("sinks", "bf16"), ("delta rule", "bf16")),
    ],
)
def test_a_compiled_step_gives_the_cpus_gradients(small, model, precision):
    assert_near_the_cpu([*small, *MODELS[model]], precision, compiled=True)


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        *((model, precision) for model in MODELS for precision in ("fp32", "bf16")),
        ("qwen3", "fp16"),
        ("gpt2", "fp16"),
    ],
)
def test_an_eager_step_gives_the_cpus_gradients(small, model, precision):
    error, _ = assert_near_the_cpu([*small, *MODELS[model], "system.micro_batch_size=2"], precision)
    assert precision == "fp32" or error > LIMITS["fp32"][1], "The step did not compute in 16 bits."


@pytest.mark.parametrize("recompute", ["selective", "block"])
def test_compiled_activation_checkpointing_keeps_the_gradients(small, recompute):
    assert_near_the_cpu([*small, *MODELS["qwen3"], f"system.recompute={recompute}"], "bf16", compiled=True)


@pytest.mark.parametrize(("precision", "compiled"), [("fp32", False), ("bf16", False), ("bf16", True)])
def test_lora_with_tuned_tokens_gives_the_cpus_gradients(small, precision, compiled):
    train(*small, *ON_CPU, "train.steps=1", "run.dir=base")
    lora = ["model.init_from=base", "lora.rank=8", f"lora.tokens={list(b'ae ')}"]
    _, gradients = assert_near_the_cpu([*small, *lora], precision, compiled)
    (tuned,) = (gradient for name, gradient in gradients.items() if "embed_tokens" in name)
    assert len(tuned) == 3 and tuned.any(1).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_an_expert_without_tokens_gets_a_zero_gradient(small, compiled):
    experts = settings("family=qwen3_moe num_experts=32 moe_intermediate_size=32 num_hidden_layers=1")
    batch = ["data.sequence_length=8", "train.batch_size=1", "system.precision=bf16"]
    # The allocator hands these blocks out again, so a gradient that no kernel writes is not zero by luck.
    garbage = [torch.full((2**size,), torch.nan, device=DEVICE) for size in range(10, 22) for _ in range(8)]
    del garbage
    line, gradients = first_step("run", *small, *experts, *batch, f"system.compile={compiled}")
    used = [load > 0 for load in line["expert_load"]["0"]]
    stacks = [gradient for gradient in gradients.values() if gradient.ndim == 3]
    assert stacks and any(used) and not all(used)
    for stack in stacks:
        assert stack.flatten(1).any(1).tolist() == used


@pytest.mark.skipif(CAPABILITY[0] not in (9, 10), reason="needs a Hopper or Blackwell GPU")
def test_experts_in_bf16_use_the_grouped_matmul(small):
    with operators() as names:
        first_step("run", *small, *MODELS["experts"], "system.precision=bf16")
    assert "aten::_grouped_mm" in names


@pytest.mark.skipif(CAPABILITY < (8, 9), reason="needs a GPU with fp8 matmuls")
@pytest.mark.parametrize("compiled", [False, True])
def test_an_fp8_step_is_near_the_cpus_and_uses_the_scaled_matmul(small, compiled):
    with operators() as names:
        assert_near_the_cpu([*small, *settings("hidden_size=256")], "fp8", compiled)
    assert any("scaled_mm" in name for name in names)
