"""LoRA on quantised weights, on chosen projections, and with dropout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import isotron
from isotron.kernels import build, native
from isotron.kernels.quantized import QuantizedWeight
from isotron.parallel.estimate import Estimator
from isotron.training import loop
from tests.interop.stock import in_transformers, write_base
from tests.support import (
    assert_same_bits,
    cli,
    instructions,
    logits,
    metrics,
    train,
    unavailable,
    weights,
    write_jsonl,
)
from tests.training.test_tuning import IDS, LORA

BITSANDBYTES = """
import sys, torch
from bitsandbytes import functional as F

def both(matrix):
    codes, state = F.quantize_4bit(matrix, blocksize=64, quant_type="nf4")
    rows, peaks, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(matrix.clone())
    int8 = rows, F.int8_vectorwise_dequant(rows, peaks)
    return {"nf4": (codes, F.dequantize_4bit(codes, state)), "int8": int8}

torch.save([both(matrix) for matrix in torch.load(sys.argv[1])], sys.argv[1])
"""


@pytest.fixture(autouse=True)
def _files():
    write_base("base", "llama")
    write_jsonl("dolly.jsonl", instructions())


def test_codes_and_values_are_those_of_bitsandbytes():
    if not (folder := os.environ.get("BITSANDBYTES")):
        unavailable("needs bitsandbytes, which `make test` installs")
    draw = torch.Generator().manual_seed(0)
    matrices = [torch.randn(shape, generator=draw) ** 3 for shape in ((48, 192), (9, 96), (7, 13))]
    matrices[0][3, :64] = 0
    torch.save(matrices, "matrices.pt")
    variables = os.environ | {"PYTHONPATH": folder, "TORCHDYNAMO_DISABLE": "1"}
    subprocess.run([sys.executable, "-c", BITSANDBYTES, "matrices.pt"], env=variables, check=True)
    for matrix, theirs in zip(matrices, torch.load("matrices.pt"), strict=True):
        for kind, (codes, values) in theirs.items():
            ours = QuantizedWeight.of(matrix, kind)
            whole = matrix.numel() // 2 if kind == "nf4" else matrix.numel()  # An odd last half is padding.
            assert torch.equal(ours.codes[:whole], codes.flatten()[:whole])
            torch.testing.assert_close(ours.expanded(), values, rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("shape", [(24, 192), (6, 21), (3, 10, 96)])
def test_a_region_has_the_whole_matrixs_values_with_or_without_the_kernel(kind, shape):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected, third = QuantizedWeight.of(whole, kind).expanded(), shape[-1] // 3
    region = *map(range, shape[:-2]), range(1, 4), range(third, 2 * third)
    assert 0 < (expected - whole).norm() < 0.11 * whole.norm()
    for kernels in {False, not build.obstacle()}:
        for dtype in (torch.float32, torch.bfloat16):
            with native.using(kernels):
                assert torch.equal(QuantizedWeight.of(whole, kind).expanded(dtype), expected.to(dtype))
                found = QuantizedWeight.of(whole, kind, region).expanded(dtype)
            assert torch.equal(found, expected[..., 1:4, third : 2 * third].to(dtype))


@pytest.mark.parametrize(
    ("case", "kind", "extra"),
    [("qwen2", "nf4", "lora.targets=v_proj"), ("qwen2_moe", "int8", "system.recompute=selective")],
)
def test_qlora_is_lora_on_the_rounded_base(case, kind, extra, stop_at, caplog):
    for folder in ("exact", "rounded"):
        write_base(folder, case)
    tensors = load_file("rounded/model.safetensors")
    for name in (name for name in tensors if name.endswith("_proj.weight")):
        tensors[name] = QuantizedWeight.of(tensors[name], kind).expanded().clone()
    save_file(tensors, "rounded/model.safetensors", {"format": "pt"})
    train(*LORA, extra, "model.init_from=rounded", "run.dir=plain")
    stop_at(2)
    for _ in range(2):
        result = train(*LORA, extra, "model.init_from=exact", f"lora.quantize={kind}")
    torch.testing.assert_close(weights("run"), weights("plain"), rtol=1e-3, atol=1e-5)
    for ours, theirs in zip(metrics("run"), metrics("plain"), strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), 1e-4)
    assert isotron.evaluate("run")["val_loss"] == pytest.approx(result.val_loss, rel=1e-5)
    isotron.export("run", "merged")
    expected = logits(isotron.load_model("plain").decoder, IDS)
    torch.testing.assert_close(in_transformers("merged")(IDS).logits, expected, rtol=1e-3, atol=1e-3)
    isotron.export("run", "adapter", format="peft")
    assert "BitsAndBytesConfig" in caplog.text


def test_no_expanded_matrix_is_held_or_saved(monkeypatch):
    step, shapes = loop.train_step, set()

    def watched(state, *arguments):
        shapes.update(tuple(weight.shape) for weight in state.model.layers.parameters())
        with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.add(tuple(x.shape)) or x, lambda x: x):
            return step(state, *arguments)

    monkeypatch.setattr(loop, "train_step", watched)
    stored = load_file("base/model.safetensors")
    matrices = {side for name, x in stored.items() if "_proj.w" in name for side in (x.shape, x.T.shape)}
    train(*LORA, "train.steps=1", "lora.quantize=nf4")
    assert not shapes & matrices
    train(*LORA, "train.steps=1", "run.dir=plain")
    assert shapes & matrices


@pytest.mark.parametrize(
    ("case", "targets", "expected"),
    [
        ("llama", "[q_proj,down_proj]", {"q_proj", "down_proj"}),
        ("gpt2", "[v_proj,c_proj]", {"v_proj", "o_proj", "down_proj"}),
    ],
)
def test_targets_are_named_as_in_peft(case, targets, expected):
    write_base("other", case)
    train(*LORA, "model.init_from=other", f"lora.targets={targets}", "lora.tokens=auto")
    assert {name.split(".")[-3] for name in weights("run") if ".lora_" in name} == expected
    isotron.export("run", "adapter", format="peft")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").eval()
    torch.testing.assert_close(
        theirs(IDS).logits, logits(isotron.load_model("run").decoder, IDS), rtol=1e-4, atol=1e-4
    )


def test_dropout_reaches_only_the_adapters_in_training_and_resumes_exactly(stop_at):
    train(*LORA, "run.dir=without")
    result = train(*LORA, "lora.dropout=0.5", "run.dir=calm")
    (first, second, *_), (first_without, second_without, *_) = metrics("calm"), metrics("without")
    assert first["loss"] == first_without["loss"]  # The adapters start at zero.
    assert second["loss"] != second_without["loss"]
    assert isotron.evaluate("calm")["val_loss"] == pytest.approx(result.val_loss, rel=1e-5)
    stop_at(2)
    for _ in range(2):
        train(*LORA, "lora.dropout=0.5")
    assert_same_bits("run", "calm")


def test_plan_counts_the_quantised_weights_of_a_7b_model_and_a_misfit_suggests_them(monkeypatch):
    settings = json.loads(Path("base/config.json").read_text())
    shape = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    heads = {
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "tie_word_embeddings": False,
    }
    Path("base/config.json").write_text(json.dumps(settings | shape | heads))
    given = (
        *LORA,
        "lora.rank=16",
        "data.sequence_length=512",
        "train.batch_size=1",
        "model.max_position_embeddings=512",
    )
    plain, nf4 = (
        json.loads(cli("plan", *given, *more, "--json").out) for more in ([], ["lora.quantize=nf4"])
    )
    blocks = 32 * 4096 * (4 * 4096 + 3 * 11008)
    saved = plain["memory_gib_by_kind"]["weights"] - nf4["memory_gib_by_kind"]["weights"]
    assert saved == pytest.approx(blocks * (32 - 4.5) / 8 / 2**30, rel=0.03)
    assert "recompute=block" in nf4["overrides"] and nf4["memory_gib"] < 8
    monkeypatch.setattr("isotron.hardware.total_memory", lambda _: 2**29)
    monkeypatch.setattr(Estimator, "moments", lambda *_: [{"weights": 2**30, "runtime": 0, "activations": 0}])
    write_base("base", "llama")
    assert "lora.rank=16 lora.quantize=nf4" in cli("train", *LORA, "lora.rank=0").err
