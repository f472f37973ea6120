"""PEFT adapters as models and as the start of a run, against PEFT itself."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import isotron
from isotron.config import load_config
from isotron.kernels.quantized import QuantizedWeight
from isotron.training.prepare import prepare_run
from tests.interop.stock import in_transformers, write_base
from tests.support import BATCH, assert_same_bits, batches, cli, metrics, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(256).view(4, 64)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
BOTH = ["embed_tokens", "lm_head"]
PATTERNS = {"rank_pattern": {"v_proj": 5, "1.self_attn.q_proj": 2}, "alpha_pattern": {r"layers\.0\..*": 11}}
CASES = {
    "patterns and rsLoRA": ("llama", True, PATTERNS | {"use_rslora": True}),
    "some layers": ("qwen3", False, {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]}),
    "fused Conv1D": ("gpt2", True, {"target_modules": "all-linear", "fan_in_fan_out": True}),
    "saved Conv1D and biases": (
        "gpt2",
        True,
        {"target_modules": ["c_fc"], "modules_to_save": ["c_attn", "ln_f"], "bias": "all"},
    ),
    "biases": ("qwen2", False, {"bias": "lora_only"}),
    "a saved head unties": ("llama", True, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved and kept tied": ("llama", True, {"modules_to_save": BOTH, "ensure_weight_tying": True}),
    "saved and grown": ("llama", True, {"modules_to_save": BOTH, "rows": 264}),
    "grown": ("llama", True, {"rows": 264}),
    "shrunk": ("llama", False, {"rows": 256}),
    "LoRA on both embeddings": ("llama", True, {"target_modules": ["q_proj", *BOTH]}),
    "LoRA on the embedding": ("llama", True, {"target_modules": ["q_proj", "embed_tokens"]}),
    "tied LoRA": ("llama", True, {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}),
    "tokens, tied and grown": ("llama", True, {"trainable_token_indices": [259, 7], "rows": 260}),
    "tokens, untied": ("llama", False, {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [4]}}),
    "shared experts": ("qwen2_moe", False, {"target_modules": r".*(q_proj|shared_expert_gate)"}),
}


def write_adapter(case="llama", tied=True, folder="adapter", rows=None, **keys):
    """Return PEFT's model, after saving its adapter with every trained tensor moved from its start."""
    write_base("base", case, tied)
    model = in_transformers("base")
    model.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.LoraConfig(
        **{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]} | keys
    )
    model = peft.get_peft_model(model, config).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.1 * torch.randn(weight.shape)
    model.save_pretrained(folder)
    return model


def in_peft(folder, rows=None, **options):
    (model := in_transformers("base")).resize_token_embeddings(rows, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder, **options)


def logits_of(name):
    return isotron.load_model(name, device="cpu").logits(IDS)


def loss_on(model, batch):
    found = model(torch.from_numpy(batch.ids)).logits
    return torch.nn.functional.cross_entropy(found.mT, torch.from_numpy(batch.targets))


def edit(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def tuning(stories):
    settings = [
        "tokenizer.name=auto",
        "train.steps=2",
        "system.precision=fp32",
        "log.every=1",
        "data.val=false",
    ]
    return [
        *BATCH,
        *settings,
        "model.init_from=adapter",
        f"data.train={stories}",
        "run.dir=run",
        "sample.every=0",
    ]


@pytest.mark.parametrize("name", CASES)
def test_an_adapter_gives_pefts_logits_and_goes_out_again(name, caplog):
    case, tied, keys = CASES[name]
    expected = write_adapter(case, tied, **keys)(IDS).logits
    if name == "shrunk":
        Path("base/tokenizer.json").unlink()
    torch.testing.assert_close(logits_of("adapter"), expected, **CLOSE)
    assert "does not know" not in caplog.text
    assert isotron.export("adapter", "again", format="peft").differences  # PEFT has checked it.
    torch.testing.assert_close(logits_of("again"), expected, **CLOSE)
    assert ("vLLM will refuse" in caplog.text) == (name not in ("patterns and rsLoRA", "some layers"))


def test_every_command_takes_an_adapter_with_its_own_tokenizer(stories, tuning):
    theirs = write_adapter(modules_to_save=BOTH, rows=258)
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    tokenizer.save_pretrained("adapter")
    torch.save(load_file(path := Path("adapter/adapter_model.safetensors")), path.with_suffix(".bin"))
    path.unlink()
    ours = isotron.load_model("adapter")
    assert (ours.encode("a<|end|>"), ours.stop_ids) == ([97, 257], [256, 257])
    train(*tuning)
    assert isotron.load_model("run").stop_ids == [256, 257]
    isotron.export("adapter", "merged")
    torch.testing.assert_close(in_transformers("merged")(IDS).logits, theirs(IDS).logits, **CLOSE)
    texts = [cli("generate", name, "--prompt=a", "--tokens=8").out for name in ("adapter", "merged", "base")]
    assert texts[0] == texts[1] != texts[2]
    losses = [isotron.evaluate(name, [f"data.val={stories}"])["val_loss"] for name in ("adapter", "merged")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_continued_adapter_trains_as_in_peft_and_resumes(tuning, stop_at, caplog):
    write_adapter(use_rslora=True, trainable_token_indices=[101, 32])
    given = [*tuning, "lora.init=adapter", "train.steps=4", "optimizer.lr=0.01", "optimizer.weight_decay=0"]
    train(*given, "optimizer.betas=[0.9,0.95]", "run.dir=compared")
    assert "no effect" not in caplog.text
    theirs = in_peft("adapter", is_trainable=True)
    trained = [weight for weight in theirs.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, (0.9, 0.95), weight_decay=0)
    for batch, line in zip(
        batches(prepare_run(load_config(None, given)), 4), metrics("compared"), strict=True
    ):
        (loss := loss_on(theirs, batch)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(logits_of("compared"), theirs(IDS).logits, rtol=1e-3, atol=1e-3)
    stop_at(2)
    for _ in range(2):
        cli("train", *given, "optimizer.betas=[0.9,0.95]")
    assert_same_bits("run", "compared")
    edit(lora_alpha=6)
    assert "Its weights have changed" in cli("generate", "run").err


@pytest.mark.parametrize("name", ["patterns and rsLoRA", "fused Conv1D", "a saved head unties"])
def test_a_continued_adapter_starts_as_the_same_function(name, tuning):
    case, tied, keys = CASES[name]
    expected = write_adapter(case, tied, **keys)(IDS).logits
    train(*tuning, "lora.init=adapter", "optimizer.lr=0", "train.steps=1")
    isotron.export("run", "out", format="peft")
    torch.testing.assert_close(in_peft("out")(IDS).logits, expected, **CLOSE)


def test_further_rounds_export_as_one_adapter_for_the_first_base(tuning, caplog):
    first = write_adapter(**PATTERNS)(IDS).logits
    lora = [*tuning, "optimizer.lr=0.02", "lora.rank=8"]
    train(*lora, "lora.targets=[v_proj,o_proj]")
    assert "is merged into its base" in caplog.text
    train(*lora, "model.init_from=run", "run.dir=third", "lora.alpha=3")
    train(*lora, "model.init_from=third", "run.dir=continued", "lora.init=adapter", "lora.tokens=101")
    for name, words in [("third", "--max-lora-rank 32"), ("continued", "no trained token rows")]:
        caplog.clear()
        isotron.export(name, f"{name}-out", format="peft")
        assert words in caplog.text
        assert json.loads(Path(f"{name}-out/adapter_config.json").read_text())["r"] == 5 + 8 + 8
        found = peft.AutoPeftModelForCausalLM.from_pretrained(f"{name}-out")(IDS).logits
        torch.testing.assert_close(found, logits_of(name), **CLOSE)
        assert (found - first).abs().max() > 0.1


def test_full_tuning_starts_from_the_merged_adapter_and_resumes_without_it(tuning):
    expected = write_adapter(modules_to_save=["lm_head"])(IDS).logits
    given = [*tuning, "model.init_from=base+adapter", "optimizer.name=adamw", "optimizer.lr=0"]
    train(*given)
    for folder in ("base", "adapter"):
        shutil.rmtree(folder)
    assert train(*given, "train.steps=3").finished
    torch.testing.assert_close(logits_of("run"), expected, **CLOSE)


@pytest.mark.parametrize("init", ["adapter", "new"])
def test_qlora_quantises_the_base_under_a_continued_adapter_and_the_merged_one_under_a_new(init, tuning):
    theirs = write_adapter()
    train(*tuning, f"lora.init={init}", "lora.rank=4", "lora.quantize=nf4", "optimizer.lr=0")
    theirs = theirs.merge_and_unload() if init == "new" else theirs
    for name, weight in theirs.named_parameters():
        if "_proj" in name and "lora" not in name:
            weight.data = QuantizedWeight.of(weight.data, "nf4").expanded()
    torch.testing.assert_close(logits_of("run"), theirs(IDS).logits, **CLOSE)
    (batch,) = batches(prepare_run(load_config(None, [*tuning, "run.dir=other"])), 1)
    assert metrics("run")[0]["loss"] == pytest.approx(loss_on(theirs, batch).item(), rel=1e-4)


def test_an_adapter_beside_full_weights_is_applied_except_for_a_run_that_began_without(tuning, caplog):
    write_adapter()
    train(*(given := [*tuning, "model.init_from=base", "lora.rank=2"]))
    before = logits_of("run")
    edit(base_model_name_or_path="elsewhere")
    shutil.copytree("adapter", "base", dirs_exist_ok=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained("base")(IDS).logits
    torch.testing.assert_close(logits_of("base"), expected, **CLOSE)
    assert "full weights and an adapter, which is applied" in caplog.text
    torch.testing.assert_close(logits_of("run"), before, rtol=0, atol=0)
    assert train(*given, "train.steps=3").finished
    Path("base/adapter_config.json").unlink()
    logits_of("base")
    assert "adapter_model.safetensors is not applied" in caplog.text


def test_a_base_can_be_given_and_both_can_be_on_the_hub(tuning, monkeypatch):
    expected = write_adapter(folder="a+b")(IDS).logits
    shutil.move("base", "c+d")
    assert "give BASE+" in cli("generate", "a+b").err
    torch.testing.assert_close(logits_of("c+d+a+b"), expected, **CLOSE)

    shutil.move("a+b", "adapter")
    edit(base_model_name_or_path="someone/base", revision="old")
    for name, folder, branch, commit in [
        ("base", "c+d", "old", "1" * 40),
        ("lora", "adapter", "main", "2" * 40),
    ]:
        shutil.copytree(folder, (cached := Path(f"hub/models--someone--{name}")) / "snapshots" / commit)
        (cached / "refs").mkdir()
        (cached / "refs" / branch).write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in ("someone/lora", "c+d+someone/lora"):
        torch.testing.assert_close(logits_of(name), expected, **CLOSE)


def change_tensors(change):
    path = "adapter/adapter_model.safetensors"
    return lambda: save_file(change(load_file(path)), path)


FAULTS = {
    "is DoRA": lambda: write_adapter(use_dora=True),
    "B matrices a bias": lambda: write_adapter("qwen2", lora_bias=True),
    "changed weights of its base": lambda: edit(init_lora_weights="pissa_niter_4"),
    "peft_type IA3": lambda: edit(peft_type="IA3"),
    "task_type SEQ_CLS": lambda: edit(task_type="SEQ_CLS"),
    "as in unsloth/Qwen3-4B+": lambda: edit(base_model_name_or_path="unsloth/Qwen3-4B-unsloth-bnb-4bit"),
    "lora.quantize=nf4": lambda: write_base("base", "llama", quantization_config={"load_in_4bit": True}),
    "names no base": lambda: edit(base_model_name_or_path=None),
    "the adapter itself": lambda: edit(base_model_name_or_path="adapter"),
    "call for (4, 24)": lambda: edit(r=4),
    "is unusable": lambda: edit(rank_pattern={"(": 2}),
    "which its base lacks": lambda: write_base("base", "llama", num_hidden_layers=2),
    "holds no tensors": change_tensors(lambda tensors: {}),
    "only one of": change_tensors(lambda tensors: dict(list(tensors.items())[1:])),
    "not finite": change_tensors(lambda tensors: {name: t / 0 for name, t in tensors.items()}),
    "but no adapter_model.safetensors": lambda: Path("adapter/adapter_model.safetensors").unlink(),
    "rank 3, which cannot shrink": lambda: ["lora.rank=2"],
    "adapts v_proj too": lambda: ["lora.targets=q_proj"],
    "is not an adapter": lambda: ["model.init_from=base"],
    "only a PEFT adapter can follow": lambda: ["model.init_from=adapter+base"],
}


@pytest.mark.parametrize("words", FAULTS)
def test_what_is_not_plain_lora_on_this_base_is_refused_before_any_work(words, tuning):
    write_adapter()
    overrides = FAULTS[words]()
    result = cli("train", *tuning, "lora.init=adapter", *overrides if isinstance(overrides, list) else ())
    assert (result.code, words in result.err) == (2, True), result.err
    assert not Path("run").exists()
