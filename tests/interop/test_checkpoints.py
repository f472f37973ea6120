"""The forms in which today's models are released: inside vision-language models, in MXFP4, and for real."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import isotron
from isotron.config import Architecture
from isotron.config.hugging_face import from_hugging_face
from isotron.config.schema import TokenizerConfig
from isotron.config.shape import whole_model
from isotron.data.vocabulary import fixed_tokenizer
from tests.data.scripts import edit_json
from tests.interop.stock import (
    CASES,
    EAGER,
    in_transformers,
    randomised,
    stock_config,
    stock_model,
    write_base,
)
from tests.support import BATCH, cli, hub_model, logits, plan, rows, shared, train, write_stories

IDS = torch.randint(250, (2, 45), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": ("gemma3_text", TOWER | {"image_size": 32, "patch_size": 2}),
    "gemma4": (
        "gemma4_text",
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral", "image_size": 32}),
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    ),
}


def loaded(folder):
    return isotron.load_model(folder, device="cpu").decoder


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_vision_language_checkpoint_gives_its_text_model_and_takes_its_adapters(wrapper, stories):
    case, tower = WRAPPERS[wrapper]
    tied = wrapper.startswith("gemma")
    text = stock_config(case, tied, pad_token_id=0).to_dict()
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text, vision_config=tower, tie_word_embeddings=tied
    )
    theirs = randomised(transformers.AutoModelForImageTextToText.from_config(config, **EAGER))
    theirs.save_pretrained("in")
    fixed_tokenizer(TokenizerConfig(name="bytes")).save(Path("in"))
    expected = theirs(input_ids=IDS).logits
    torch.testing.assert_close(logits(loaded("in"), IDS), expected, **CLOSE)
    assert "Only the text model of" in cli("export", "in", "out").err
    torch.testing.assert_close(in_transformers("out")(IDS).logits, expected, **CLOSE)

    train(
        *BATCH,
        f"data.train={stories}",
        "model.init_from=in",
        "lora.rank=2",
        "train.steps=2",
        "data.val=false",
        "run.dir=run",
    )
    assert any(
        reader.startswith("PEFT") for reader in isotron.export("run", "peft", format="peft").differences
    )
    torch.testing.assert_close(logits(loaded("peft"), IDS), logits(loaded("run"), IDS), **CLOSE)
    loading = Path("peft/README.md").read_text().split("```python")[1].partition("inputs =")[0]
    exec(loading.replace('"."', '"peft"'), names := {})
    names["model"].set_experts_implementation("eager")
    torch.testing.assert_close(
        names["model"](input_ids=IDS).logits, logits(loaded("run"), IDS), rtol=1e-3, atol=1e-3
    )


def test_mxfp4_experts_are_read_as_transformers_expands_them():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    theirs = stock_model("gpt_oss", hidden_size=64, intermediate_size=32)
    theirs.save_pretrained("in")
    tensors = load_file("in/model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        theirs.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, "in/model.safetensors")
    edit_json("in/config.json", lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    torch.testing.assert_close(logits(loaded("in"), IDS), theirs(IDS).logits, rtol=1e-4, atol=1e-4)
    save_file(tensors | {f"{name}_scales": scales[:, 1:].clone()}, "in/model.safetensors")
    with pytest.raises(isotron.InputError, match="not MXFP4"):
        loaded("in")


@pytest.mark.parametrize(
    ("case", "spare"),
    [
        ("qwen3_next", "mtp.fc.weight"),
        ("deepseek_v3", "model.layers.3.eh_proj.weight"),
        ("gemma4_text", "model.layers.4.self_attn.k_proj.weight"),
    ],
)
def test_tensors_that_transformers_does_not_read_are_left_out_with_a_note(case, spare):
    stock_model(case).save_pretrained("in")
    save_file(load_file("in/model.safetensors") | {spare: torch.ones(2, 2)}, "in/model.safetensors")
    ended = cli("export", "in", "out")
    assert ended.code == 0 and "which an export will lack" in " ".join(ended.err.split())


@pytest.mark.parametrize("case", ["mixtral", "qwen3_5_moe_text", "olmoe", "deepseek_v3", "gpt_neox"])
def test_a_model_saved_under_transformers_own_names_loads_too(case):
    (theirs := stock_model(case, tied=False)).save_pretrained("in", save_original_format=False)
    torch.testing.assert_close(logits(loaded("in"), IDS), theirs(IDS).logits, **CLOSE)


@pytest.mark.parametrize(
    ("case", "keys"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"vocab_size_per_layer_input": 7}),
        ("gemma4_text", {"per_layer_config": {"0": {"sliding_window": 3}}}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "attention"]}),
        ("granitemoehybrid", {"num_local_experts": 4}),
        ("mixtral", {"router_jitter_noise": 0.1}),
        ("deepseek_v3", {"attention_bias": True}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("llama", {"is_causal": False}),
        ("olmo2", {"partial_rotary_factor": 0.5}),
    ],
)
def test_a_key_that_is_not_implemented_is_refused_by_name(case, keys):
    stock_config(case).save_pretrained("in")
    edit_json("in/config.json", lambda config: config.update(keys))
    ended = cli("generate", "in")
    assert ended.code == 2 and next(iter(keys)) in ended.err


def test_an_unknown_model_type_gets_the_list_and_the_way_to_add_one():
    Path("in").mkdir()
    Path("in/config.json").write_text('{"model_type": "mamba2"}')
    ended = cli("generate", "in")
    assert ended.code == 2 and "docs/extending.md" in ended.err
    assert all(case.split()[0] in ended.err for case in CASES)


@pytest.mark.parametrize("kind", sorted({case.split()[0] for case in CASES} - {"granitemoehybrid"}))
def test_a_key_that_a_config_omits_has_transformers_default(kind):
    shape = {"hidden_size": 1024, "num_hidden_layers": 13, "num_attention_heads": 32}
    transformers.AutoConfig.for_model(kind, **shape).save_pretrained("in")
    stated = json.loads(Path("in/config.json").read_text())
    found, expected = (whole_model(from_hugging_face(one)) for one in (shape | {"model_type": kind}, stated))
    assert Architecture.of(found) == Architecture.of(expected)


def test_gpt_oss_is_tuned_with_a_usual_list_of_targets_and_without_its_large_balance_loss(stories):
    write_base("in", "gpt_oss", router_aux_loss_coef=0.9)
    given = "tokenizer.name=auto", "model.init_from=in", "lora.rank=2"
    assert plan(stories, *given, "lora.targets=[q_proj,gate_proj]").config.model.router_aux_loss_coef == 0.001
    with pytest.raises(isotron.InputError, match="Routed experts get no adapters"):
        plan(stories, *given, "lora.targets=[gate_proj]")


def test_peft_loads_the_trained_rows_of_a_head_that_transformers_renames(stories):
    write_base("in", "gpt_neox", tied=False)
    train(
        *BATCH,
        f"data.train={stories}",
        "tokenizer.name=auto",
        "model.init_from=in",
        "lora.rank=2",
        "lora.tokens=[97]",
        "run.dir=run",
    )
    assert any(
        reader.startswith("PEFT") for reader in isotron.export("run", "peft", format="peft").differences
    )
    torch.testing.assert_close(logits(loaded("peft"), IDS), logits(loaded("run"), IDS), **CLOSE)


def test_a_gemma_gets_its_bos_although_its_tokenizer_adds_none_and_no_row_for_its_image_token():
    stock_model("gemma4_text", vocab_size=5).save_pretrained("in")
    vocabulary = {"<pad>": 0, "<bos>": 1, "<eos>": 2, "fox": 3, "owl": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens={"image_token": "<image_soft_token>"},
    )
    fast.save_pretrained("in")
    assert isotron.load_model("in", device="cpu").tokenizer.encode_prompt("owl") == [1, 4]
    source = write_stories("a.txt", ["fox owl"] * 40)
    planned = plan(source, "tokenizer.name=auto", "model.init_from=in", "data.val=false")
    assert set(np.concatenate(rows(planned, 1)).tolist()) == {1, 2, 3, 4}
    assert len(fast) == 6 and planned.config.model.vocab_size == 5


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "ibm-granite/granite-4.0-350m"])
def test_real_weights_have_transformers_loss_on_real_text(name):
    text = shared("text/wikitext2_valid.txt").read_text("utf-8")[:1500]
    ours = hub_model(name)
    ids = torch.tensor([ours.tokenizer.encode_prompt(text)])
    assert ids[0].tolist() == transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(ids, labels=ids).loss.item()
    found = torch.nn.functional.cross_entropy(ours.logits(ids)[0, :-1], ids[0, 1:]).item()
    assert found == pytest.approx(expected, rel=1e-4) and found < 5
