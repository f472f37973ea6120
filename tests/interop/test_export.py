import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import isotron
from isotron.interop import export, writing
from isotron.interop.layout import form_of
from tests.interop.stock import CASES, in_transformers, stock_model
from tests.support import LOOPED, cli, hub_tokenizer, logits, settings, train, unavailable

IDS = torch.randint(257, (2, 16), generator=torch.Generator().manual_seed(0))
TEXT = "Story 12-345: the naïve owl.\n\n  It's   here"
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def trained(tiny, *overrides):
    train(*tiny, "train.steps=3", "optimizer.lr=0.05", "sample.every=0", *overrides)
    return isotron.load_model("run", device="cpu")


@pytest.mark.parametrize(
    ("keys", "architecture"),
    [
        ("family=qwen3 rope_interleaved=true mup=true", "qwen3"),
        ("family=llama rope_interleaved=true mup=true attention_bias=true num_key_value_heads=1", "llama"),
        ("family=llama sliding_window=5", "mistral"),
        ("family=qwen2", "qwen2"),
        ("family=qwen2 attention_bias=false no_rope_layer_interval=2", "smollm3"),
        ("family=qwen2 num_experts=3 num_shared_experts=1 norm_topk_prob=false", "qwen2_moe"),
        ("family=llama num_experts=3", "qwen2_moe"),
        ("family=qwen3 num_experts=3 z_loss=0.1", "qwen3_moe"),
        ("family=starcoder2 bias=false mlp_bias=true", "starcoder2"),
        ("family=gpt2 bias=false hidden_act=gelu", "gpt2"),
    ],
)
def test_a_run_gives_transformers_its_logits_ids_and_stop_token(keys, architecture, tiny):
    ours = trained(tiny, "tokenizer.name=bpe", *settings(keys))
    result = isotron.export("run", "out")
    assert result.architecture == architecture
    assert list(result.differences) == ["isotron", f"transformers {transformers.__version__}"]
    theirs, tokenizer = in_transformers("out"), transformers.AutoTokenizer.from_pretrained("out")
    torch.testing.assert_close(theirs(IDS).logits, logits(ours.decoder, IDS), **CLOSE)
    assert tokenizer(TEXT).input_ids == ours.tokenizer.encode(TEXT)
    assert theirs.generation_config.eos_token_id == tokenizer.eos_token_id == ours.tokenizer.separator_id


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (LOOPED, "recurrent depth"),
        (settings("attn_type=mla"), "latent attention"),
        (
            settings("family=qwen3_moe router_bias=true"),
            "Qwen3MoeForCausalLM, cannot have its model.router_bias",
        ),
        (settings("family=gpt2 num_key_value_heads=1"), "model.num_key_value_heads"),
    ],
)
def test_a_model_with_no_stock_architecture_exports_for_isotron_and_says_so(overrides, reason, tiny):
    ours = trained(tiny, *overrides)
    result = cli("export", "run", "out")
    assert result.code == 0
    assert "Only isotron loads" in result.err
    assert reason in result.err
    assert reason in Path("out/README.md").read_text()
    again = isotron.load_model("out", device="cpu")
    assert torch.equal(logits(again.decoder, IDS), logits(ours.decoder, IDS))
    assert isotron.generate(again, "the", tokens=30) == isotron.generate(ours, "the", tokens=30)
    assert all(tensor.ndim < 3 for tensor in load_file("out/model.safetensors").values())


def test_the_card_has_the_runs_facts_and_none_of_its_folders(tiny, stories):
    Path("a|b`.txt").write_bytes(stories.read_bytes())
    trained(tiny, "data.train=a|b`.txt")
    isotron.export("run", "out")
    card = Path("out/README.md").read_text()
    for fact in ("192 tokens; step 3 of 3", "Validation loss", "Qwen3ForCausalLM", "| `` a\\|b`.txt `` |"):
        assert fact in card
    assert not any(str(Path.cwd()).encode() in path.read_bytes() for path in Path("out").iterdir())


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_large_model_is_written_in_shards_of_the_chosen_dtype(name, dtype, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 20_000)
    (theirs := stock_model("qwen3_moe", tied=False)).save_pretrained("in")
    assert isotron.export("in", "out", dtype=name).rounding > 0
    assert len(list(Path("out").glob("*.safetensors"))) > 2
    torch.testing.assert_close(
        in_transformers("out").state_dict(), theirs.to(dtype).state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(("family", "part"), [("qwen3", "mlp"), ("qwen3_moe", "mlp.experts.5")])
def test_an_export_that_fails_its_check_leaves_nothing(family, part, tiny, monkeypatch):
    def spoiling(folder, *rest):
        writing.write_folder(folder, *rest)
        tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        tensors[f"model.layers.1.{part}.down_proj.weight"] *= -1
        save_file(tensors, folder / "model.safetensors")

    trained(tiny, f"model.family={family}")
    monkeypatch.setattr(export, "write_folder", spoiling)
    result = cli("export", "run", "out")
    assert (result.code, "failed its check" in result.err) == (1, True)
    assert [path.name for path in Path().iterdir()] == ["run"]


def test_an_export_writes_over_nothing_and_refuses_unknown_options(tiny):
    trained(tiny)
    for arguments, words in (
        (["run"], "exists"),
        (["run/config.yaml/out"], "cannot be made"),
        (["out", "--dtype", "bfloat16"], "fp32, bf16, fp16"),
        (["out", "--format", "onnx"], "hf, gguf"),
    ):
        result = cli("export", "run", *arguments)
        assert (result.code, words in result.err) == (2, True)


def test_a_start_token_is_added_exactly_if_the_model_learned_with_it(tiny):
    trained(tiny, "run.dir=run", "tokenizer.name=bpe")
    backend = tokenizers.Tokenizer.from_file("run/tokenizer/tokenizer.json")
    start = backend.token_to_id("<|endoftext|>")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", None, [("<|endoftext|>", start)]
    )
    isotron.export("run", "stock")
    backend.save("stock/tokenizer.json")
    train(*tiny, "run.dir=scratch", "tokenizer.name=stock")
    train(*tiny, "run.dir=tuned", "tokenizer.name=auto", "model.init_from=stock")
    for name, starts in (("scratch", False), ("tuned", True)):
        isotron.export(name, f"{name}-out")
        ids = transformers.AutoTokenizer.from_pretrained(f"{name}-out")(TEXT).input_ids
        assert ids == isotron.load_model(name).tokenizer.encode_prompt(TEXT)
        assert (ids[0] == start) == starts


def test_a_tuned_model_keeps_its_stop_tokens_and_resumes_without_its_source(tiny):
    trained(tiny, "model.vocab_size=260")
    isotron.export("run", "stock")
    assert json.loads(Path("stock/generation_config.json").read_text())["suppress_tokens"] == [257, 258, 259]
    Path("stock/generation_config.json").write_text('{"eos_token_id": [10, 11], "top_k": 7}')
    tuning = [
        *tiny,
        "run.dir=tuned",
        "tokenizer.name=auto",
        "tokenizer.separator=256",
        "model.init_from=stock",
    ]
    tuning += ["model.rope_scaling={rope_type: yarn, factor: 2}", "model.max_position_embeddings=32"]
    train(*tuning, "train.steps=2")
    Path("stock").rename("gone")
    train(*tuning, "train.steps=4")
    isotron.export("tuned", "out")
    theirs = in_transformers("out")
    assert (theirs.generation_config.eos_token_id, theirs.generation_config.top_k) == ([256, 10, 11], 7)
    assert theirs.config.rope_parameters["original_max_position_embeddings"] == 16


def test_a_tokenizer_that_transformers_would_replace_is_reported(tiny):
    trained(
        tiny,
        "model.family=qwen2",
        "model.hidden_size=8",
        f"tokenizer.name={hub_tokenizer('openai-community/gpt2')}",
    )
    assert "PreTrainedTokenizerFast" in cli("export", "run", "out").err


def test_nothing_needs_transformers(tiny):
    trained(tiny)
    program = (
        "import sys; sys.modules['transformers'] = None; import isotron;"
        "print(list(isotron.export('run', 'out').differences), len(isotron.load_model('out').stop_ids))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['isotron'] 1\n"


IN_VERSION_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4."), transformers.__version__
ids, text, *folders = json.loads(sys.argv[1])
for folder in folders:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1)
    torch.save((model(torch.tensor(ids)).logits.detach(), inputs.input_ids[0].tolist()), f"{folder}.pt")
"""


def test_every_architecture_loads_in_transformers_4():
    if not Path(packages := os.environ.get("TRANSFORMERS_4", "/nonexistent")).is_dir():
        unavailable("needs transformers 4 in the folder that TRANSFORMERS_4 names; `make test` installs it")
    ids, expected = torch.arange(90)[None], {}
    cases = [case for case in CASES if form_of(case.split()[0]).transformers_4]
    for index, case in enumerate(cases):
        (theirs := stock_model(case, tied=bool(index % 2))).save_pretrained(f"in-{case}")
        isotron.export(f"in-{case}", case, tokenizer="bytes")
        expected[case] = theirs(ids).logits
    command = [sys.executable, "-c", IN_VERSION_4, json.dumps([ids.tolist(), TEXT, *cases])]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": packages}, check=True)
    for case in cases:
        found, text_ids = torch.load(f"{case}.pt")
        torch.testing.assert_close(found, expected[case], **CLOSE, msg=case)
        assert text_ids == list(TEXT.encode())
