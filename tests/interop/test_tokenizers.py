"""A model's tokenizer through import, training and export: its added tokens, their rows and its settings."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import isotron
from isotron.data import Tokenizer
from tests.data.scripts import edit_json, write_tokenizer
from tests.interop.stock import stock_model
from tests.support import documents, instructions, train, weights, write_jsonl

TUNE = ["model.init_from=base", "data.sequence_length=64", "train.batch_size=2", "train.steps=1"]
TUNE += ["run.dir=run", "data.val=false", "sample.every=0", "system.kernels=false"]
MATRICES = ("embed_tokens.weight", "lm_head.weight")


def write_model(spare, added=(), kind="byte-level", zeros=True):
    """Write an untied model with spare rows. Return it, and how many tokens it has learned."""
    size = (backend := write_tokenizer("base", kind, documents(20))).get_vocab_size()
    backend.add_tokens(list(added))
    backend.save("base/tokenizer.json")
    model = stock_model("llama", tied=False, vocab_size=size + spare, num_hidden_layers=1)
    for matrix in (model.lm_head, model.model.embed_tokens) if zeros else ():
        matrix.weight.data[size:] = 0
    model.save_pretrained("base")
    return model, size


def chats():
    return f"data.train={write_jsonl('chats.jsonl', instructions(8))}"


def list_only_in_settings(size):
    flags = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False, "special": False}
    listed = {size + 1: {"content": "</plan>"} | flags, size: {"content": "<plan>"} | flags}
    more = {"added_tokens_decoder": listed, "pad_token": "<pad>", "additional_special_tokens": ["<tool>"]}
    edit_json("base/tokenizer_config.json", lambda settings: settings.update(more))


def test_tokens_that_only_the_settings_list_have_transformers_ids_before_and_after_a_run():
    list_only_in_settings(size := write_model(4)[1])
    train(*TUNE, chats())
    isotron.export("run", "out")
    for name, folder in (("base", "base"), ("run", "out"), ("out", "out")):
        theirs, text = transformers.AutoTokenizer.from_pretrained(folder), "<plan></plan><pad><tool>"
        assert isotron.load_model(name).encode(text) == theirs(text).input_ids == list(range(size, size + 4))
    assert theirs("<|im_start|><|im_end|>").input_ids == [size + 4, size + 5]


def test_a_run_that_began_without_those_tokens_resumes_and_exports_with_its_own_ids(monkeypatch):
    list_only_in_settings(size := write_model(4)[1])
    run = [*TUNE, chats(), "tokenizer.name=./base"]
    with monkeypatch.context() as earlier:
        earlier.setattr(Tokenizer, "tokens_only_in_settings", lambda *_: [])
        train(*run)
    assert train(*run, "train.steps=2").step == 2
    isotron.export("run", "out")
    assert transformers.AutoTokenizer.from_pretrained("out")("<|im_start|>").input_ids == [size]


@pytest.mark.parametrize(
    ("spare", "added", "zeros"),
    [(0, ["河水"], True), (2, ["河水"], True), (9, ["河水"], True), (9, [], False)],
)
def test_new_tokens_start_alike_whether_or_not_the_vocabulary_has_room(spare, added, zeros):
    model, size = write_model(spare, added, zeros=zeros)
    train(*TUNE, chats(), "checkpoint.initial=true")
    found = weights("run", step=0)
    for name, matrix in zip(MATRICES, (model.model.embed_tokens, model.lm_head), strict=True):
        old = matrix.weight.data[:size]
        new = [*[old.mean(0)] * (len(added) + 1), old[model.config.eos_token_id]]
        assert len(found[name]) == size + max(spare, len(new))
        torch.testing.assert_close(found[name][: size + len(new)], torch.cat([old, torch.stack(new)]))


@pytest.mark.parametrize("lora", [0, 2])
def test_a_tokenizer_beyond_the_embedding_is_learned_resumed_and_exported(lora, caplog):
    _, size = write_model(0, ["河水", "山路"])
    assert max(isotron.load_model("base").encode("河水")) < size
    assert "has no embedding for 山路, 河水, read as plain text" in caplog.text
    run = [*TUNE, f"data.train={write_jsonl('a.jsonl', ['河水 the 山路'] * 60)}", f"lora.rank={lora}"]
    train(*run, f"model.vocab_size={size}")
    train(*run, f"model.vocab_size={size}", "train.steps=2")
    assert isotron.train(isotron.load_config("run/config.yaml", ["run.dir=again"])).step == 2
    isotron.export("run", "out")
    assert transformers.AutoTokenizer.from_pretrained("out")("河水山路").input_ids == [size, size + 1]
    rows = transformers.AutoModelForCausalLM.from_pretrained("out").lm_head.weight[size:]
    assert len(rows) == 2
    assert not torch.equal(*rows)


def test_a_larger_tokenizer_must_extend_the_models():
    write_model(0)
    backend = write_tokenizer("other", "llama 2", documents(20))
    shutil.copytree("base", "extended")
    (extended := tokenizers.Tokenizer.from_file("base/tokenizer.json")).add_tokens(["河水"])
    extended.save("extended/tokenizer.json")
    assert backend.get_vocab_size() > extended.get_vocab_size()
    with pytest.raises(isotron.InputError, match="do not begin with the model's"):
        train(*TUNE, chats(), "tokenizer.name=other")
    assert train(*TUNE, chats(), "tokenizer.name=extended").step == 1


@pytest.mark.parametrize(
    ("kind", "adds_space"),
    [("llama 2", True), ("metaspace", True), ("byte-level with a prefix", True), ("byte-level", False)],
)
def test_an_export_states_the_true_prefix_space_and_the_models_length(kind, adds_space):
    write_model(0, kind=kind)
    edit_json("base/tokenizer_config.json", lambda settings: settings.update(model_max_length=64))
    edit_json("base/generation_config.json", lambda settings: settings.update(max_length=64))
    isotron.export("base", "out")
    settings = json.loads(Path("out/tokenizer_config.json").read_text())
    assert (settings["add_prefix_space"], settings["model_max_length"]) == (adds_space, 256)
    assert transformers.GenerationConfig.from_pretrained("out").max_length == 256
    expected = tokenizers.Tokenizer.from_file("base/tokenizer.json").encode("the fox").ids
    assert transformers.AutoTokenizer.from_pretrained("out")("the fox").input_ids == expected


def test_equal_weights_give_equal_files(tmp_path, monkeypatch):
    write_model(0)
    data, found = f"data.train={write_jsonl('a.jsonl', documents(20)).absolute()}", []
    for copy in "abc":
        (tmp_path / copy).mkdir()
        monkeypatch.chdir(tmp_path / copy)
        train(*TUNE, data, f"model.init_from={tmp_path / 'base'}", "lora.rank=2")
        for name, kind in (("out", "hf"), ("adapters", "peft"), ("out.gguf", "gguf")):
            isotron.export("run", name, format=kind)
        files = [*Path().rglob("*.safetensors"), *Path().glob("[oa]*/*"), Path("out.gguf")]
        found.append({path: path.read_bytes() for path in files})
    assert found[0] == found[1] == found[2]
