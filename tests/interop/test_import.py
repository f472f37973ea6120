import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import isotron
from isotron.config import Architecture, load_config
from isotron.config.derive import without_data
from isotron.infer.generation import Row, Sampling, generate_ids
from isotron.model import Decoder
from isotron.model.parameters import parameter_counts
from tests.interop.stock import CASES, in_transformers, rope, stock_model, write_base
from tests.support import (
    BATCH,
    assert_same_bits,
    cli,
    hub_model,
    logits,
    metrics,
    shared,
    train,
    training_loss,
    weights,
)

IDS = torch.randint(263, (2, 91), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def loaded(folder):
    return isotron.load_model(folder, device="cpu").decoder


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_a_stock_model_comes_in_and_goes_out_unchanged(case, tied):
    theirs = stock_model(case, tied)
    if case.startswith(("gemma4", "qwen3_5", "qwen3_next")):
        # At full size, these layers magnify rounding until transformers is barely CLOSE to itself in fp64.
        for weight in theirs.model.layers.parameters():
            weight.data *= 0.5
    theirs.save_pretrained("in")
    ours, expected = loaded("in"), theirs(IDS, labels=IDS)
    torch.testing.assert_close(logits(ours, IDS), expected.logits, **CLOSE)

    expected.loss.backward()
    training_loss(ours, IDS[:, :-1], IDS[:, 1:], None, 1 / 180).backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained("gradients")
    grads = dict(loaded("gradients").named_parameters())
    whole = torch.cat([grad.flatten() for grad in grads.values()]).norm()
    for name, parameter in ours.named_parameters():
        # A gradient that nearly cancels is judged against a thousandth of the whole.
        assert (parameter.grad - grads[name]).norm() < 1e-4 * max(grads[name].norm(), 1e-3 * whole), name

    assert isotron.export("in", "out").architecture == case.split()[0]
    again = in_transformers("out")
    for parameter in again.parameters():  # Some CPUs round by alignment, and a mapped file has its own.
        parameter.data = parameter.data.clone()
    torch.testing.assert_close(again(IDS).logits, expected.logits, rtol=0, atol=0)
    torch.testing.assert_close(
        *(load_file(f"{name}/model.safetensors") for name in ("out", "in")), rtol=0, atol=0
    )


def test_shards_16_bits_stacked_experts_and_a_model_without_its_head_all_load():
    theirs = stock_model("qwen3_moe").bfloat16()
    theirs.save_pretrained("sharded", max_shard_size="8KB")
    theirs.save_pretrained("stacked", save_original_format=False)
    theirs.model.save_pretrained("headless")
    assert len(list(Path("sharded").glob("*.safetensors"))) > 3
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file("stacked/model.safetensors")
    expected = in_transformers("sharded", dtype=torch.float32)(IDS).logits
    for folder in ("sharded", "stacked", "headless"):
        torch.testing.assert_close(logits(loaded(folder), IDS), expected, **CLOSE)
    next(Path("sharded").glob("*00002-of*")).unlink()
    with pytest.raises(isotron.InputError, match=r"lacks model-00002-of"):
        loaded("sharded")


@pytest.mark.parametrize("form", ["one file", "shards", "before torch 1.6"])
def test_pickled_weights_give_the_same_model(form, monkeypatch):
    monkeypatch.setattr("isotron.interop.tensor_files._MOST_MAPPED", 20_000)
    theirs = stock_model("gpt2")
    theirs.config.save_pretrained("in")
    tensors = theirs.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)}
    files = {
        name: f"part-{i % 2}.bin" if form == "shards" else "pytorch_model.bin"
        for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(part, f"in/{file}", _use_new_zipfile_serialization=form != "before torch 1.6")
    if form == "shards":
        Path("in/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    torch.testing.assert_close(logits(loaded("in"), IDS), theirs(IDS).logits, **CLOSE)


def test_dynamic_rope_follows_each_texts_length_as_in_transformers(tuning):
    write_base("in", "llama", max_position_embeddings=32, **rope("dynamic", factor=12.0))
    ours, ids = isotron.load_model("in", device="cpu"), IDS % 256
    for length in (20, 32, 33, 91):
        expected = in_transformers("in")(ids[:, :length]).logits
        torch.testing.assert_close(ours.logits(ids[:, :length]), expected, **CLOSE)

    prompts = [ids[0, :40].tolist(), ids[1, :9].tolist()]
    rows = [Row(prompt, 0) for prompt in prompts]
    list(generate_ids(ours.decoder, rows, Sampling(tokens=290, temperature=0), ours.stored.context, 257))
    for prompt, row, count in zip(prompts, rows, (290, 40), strict=True):
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        expected = in_transformers("in").generate(torch.tensor([prompt]), **options)[0].tolist()
        assert row.ids[: len(prompt) + count] == expected

    train(*tuning, "tokenizer.name=auto", "data.sequence_length=48", "train.steps=2")
    assert isotron.export("run", "out").architecture == "llama"
    expected = in_transformers("out")(ids).logits
    torch.testing.assert_close(logits(loaded("run"), ids), expected, **CLOSE)
    assert loaded("out").arch == loaded("in").arch
    with pytest.raises(isotron.InputError, match="rope_scaling"):
        isotron.export("run", "out.gguf")


def test_the_spelling_of_transformers_4_gives_the_same_model():
    stock_model("qwen2").save_pretrained("in")
    expected = loaded("in").arch
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit_config("in", rope_parameters=None, layer_types=None, rope_theta=500, rope_scaling=scaling)
    assert loaded("in").arch == expected


@pytest.mark.parametrize(
    ("name", "count"),
    [("Qwen3-0.6B", 596_049_920), ("Qwen3-30B-A3B", 30_532_122_624), ("SmolLM2-135M.v5", 134_515_008)],
)
def test_published_configs_give_published_sizes_as_their_presets_do(name, count):
    for preset in (shared(f"hf_configs/{name}.config.json"), name.lower().removesuffix(".v5")):
        arch = Architecture.of(without_data(load_config(None, [f"model.preset={preset}"])).model)
        assert parameter_counts(Decoder(arch)).total() == count
        assert arch.rope_theta == (1e6 if "Qwen" in name else 1e5)


def change_tensors(**changes):
    def change():
        tensors = load_file("in/model.safetensors") | changes
        save_file(
            {name: value for name, value in tensors.items() if value is not None}, "in/model.safetensors"
        )

    return change


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("run",)


def pickled(content):
    def change():
        Path("in/model.safetensors").unlink()
        torch.save(content, "in/pytorch_model.bin")

    return change


FAULTS = {
    "lacks model.norm.weight": change_tensors(**{"model.norm.weight": None}),
    "holds model.extra.weight": change_tensors(**{"model.extra.weight": torch.ones(1)}),
    "lm_head.weight that differs": change_tensors(**{"lm_head.weight": torch.ones(263, 24)}),
    "as I8": change_tensors(**{"model.norm.weight": torch.ones(24, dtype=torch.int8)}),
    "in the shape (37, 24)": lambda: edit_config("in", intermediate_size=38),
    "model_type is mamba": lambda: edit_config("in", model_type="mamba"),
    "RoPE type is mrope": lambda: edit_config("in", rope_parameters={"rope_type": "mrope"}),
    "each need 5 numbers": lambda: edit_config("in", rope_parameters={"rope_type": "longrope"}),
    "two different values of rope_theta": lambda: edit_config("in", rope_theta=10_000),
    "partial_rotary_factor": lambda: edit_config("in", partial_rotary_factor=0.5),
    "has no vocab_size": lambda: edit_config("in", vocab_size=None),
    "model.hidden_act": lambda: edit_config("in", hidden_act="mish"),
    "quantised (awq)": lambda: edit_config("in", quantization_config={"quant_method": "awq"}),
    "not valid JSON": lambda: Path("in/config.json").write_text("{"),
    "not a whole safetensors file": lambda: Path("in/model.safetensors").write_bytes(
        b"version https://git-lfs"
    ),
    "is damaged": lambda: Path("in/model.safetensors").rename("in/pytorch_model.bin"),
    "is never run": pickled({"model.norm.weight": MakesAFolder()}),
    "epoch is not a dense tensor": pickled({"epoch": 3}),
    "has no weights": lambda: Path("in/model.safetensors").unlink(),
    "does not exist": lambda: shutil.rmtree("in"),
}


@pytest.fixture
def tuning(stories):
    return [
        *BATCH,
        "model.init_from=in",
        f"data.train={stories}",
        "run.dir=run",
        "system.precision=fp32",
        "log.every=1",
    ]


@pytest.mark.parametrize("words", FAULTS)
def test_a_faulty_model_is_refused_before_any_work(words, tuning):
    stock_model("llama").save_pretrained("in")
    FAULTS[words]()
    result = cli("train", *tuning)
    assert result.code == 2
    assert "model.init_from" in result.err
    assert words in result.err
    assert "Tokenizing" not in result.err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.hidden_size=48", "model.hidden_size: 48 does not fit"),
        ("model.max_position_embeddings=512", "cannot grow"),
        ("data.sequence_length=512", "more than model.max_position_embeddings (256)"),
        ("model.preset=gpt2", "Keep one"),
        ("tokenizer.name=bpe", "would not match its ids"),
        ("tokenizer.name=auto", "has no tokenizer.json"),
    ],
)
def test_keys_that_do_not_fit_the_weights_are_refused(override, words, tuning):
    stock_model("gpt2").save_pretrained("in")
    result = cli("train", *tuning, override)
    assert (result.code, words in result.err) == (2, True), result.err


def test_a_run_starts_from_the_weights_with_a_cropped_table_and_resumes_without_them(tuning):
    theirs = stock_model("gpt2")
    theirs.save_pretrained("in")
    tuning += ["model.max_position_embeddings=16", "schedule.warmup_steps=0", "schedule.decay=constant"]
    train(*tuning, "run.dir=frozen", "optimizer.lr=0", "optimizer.muon_lr=0")
    assert torch.equal(weights("frozen")["embed_positions.weight"], theirs.transformer.wpe.weight[:16])
    torch.testing.assert_close(logits(loaded("frozen"), IDS[:, :16]), theirs(IDS[:, :16]).logits, **CLOSE)
    train(*tuning, "run.dir=whole")
    train(*tuning, "train.steps=5")
    shutil.rmtree("in")
    train(*tuning)
    assert_same_bits("run", "whole")
    assert "model.init_from: was" in cli("train", *tuning, "model.init_from=whole").err


def test_a_run_or_a_checkpoint_gives_its_shape_weights_and_tokenizer(tiny, stories):
    train(*tiny, "run.dir=first", "tokenizer.name=bpe", "model.family=qwen3_moe", "model.router_bias=true")
    again = [f"data.train={stories}", "data.sequence_length=16", "train.batch_size=4", "train.steps=1"]
    again += ["optimizer.lr=0", "optimizer.muon_lr=0", "model.router_bias_step=0", "system.precision=fp32"]
    for index, start in enumerate(["first", "first/checkpoints/step_000000010"]):
        train(*again, f"model.init_from={start}", f"run.dir={index}")
        assert metrics(str(index), "eval")[-1]["val_loss"] == pytest.approx(
            metrics("first", "eval")[-1]["val_loss"]
        )
    train(*again, "model.init_from=first", "run.dir=0", "train.steps=2")
    assert "first/checkpoints/step_000000010" in Path("0/config.yaml").read_text()
    assert "family: qwen3_moe" in cli("config", "model.init_from=first").out


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_give_transformers_loss_and_greedy_text(name):
    short, path = name.removeprefix("openai-community/"), Path("wiki.txt")
    ours, tokenizer = hub_model(short), transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    path.write_bytes(shared("text/wikitext2_valid.txt").read_bytes()[:3000])
    ids = torch.tensor([*tokenizer(path.read_text()).input_ids, tokenizer.eos_token_id])
    windows = [ids[None, start : start + 257] for start in range(0, len(ids) - 1, 256)]
    with torch.no_grad():
        expected = sum(theirs(window, labels=window).loss * (window.numel() - 1) for window in windows)
    found = isotron.evaluate(short, [f"data.val={path}", "data.sequence_length=256", "system.device=cpu"])
    assert found["val_tokens"] == len(ids) - 1
    assert found["val_loss"] == pytest.approx(expected.item() / (len(ids) - 1), abs=1e-3)

    prompts = ["The European lobster is", "<|endoftext|>In 1066, after a long and a hard winter,"]
    for prompt, text in zip(prompts, isotron.generate(ours, prompts, tokens=20, temperature=0), strict=True):
        ids = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20, do_sample=False)
        assert prompt + text == tokenizer.decode(ids[0])
