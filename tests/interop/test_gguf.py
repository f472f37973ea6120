"""GGUF files in real llama.cpp, where it is installed."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import tokenizers
import torch

import isotron
from isotron.data.general import general_text
from isotron.data.vocabulary import QWEN_PATTERN
from tests.data.scripts import SCRIPTS, edit_json, write_tokenizer
from tests.interop.stock import rope, stock_model, write_base
from tests.support import LOOPED, cli, documents, hub_tokenizer, settings, train, write_jsonl

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")
TEXT = 'Story 12-345: the naïve owl, "said" a fox;\tand so on.\nThe end.'
HARDER = f"{TEXT}\n\n    def f(x):  # It's 語 😀 I'LL\r\n\treturn x**2   \n"


def llama_cpp(program, path, text, *options):
    Path("prompt").write_bytes(text.encode())
    command = [f"llama-{program}", "--model", path, "--no-escape", *map(str, options)]
    command += ["--binary-file" if program == "completion" else "--file", "prompt"]
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode(errors="replace")


def their_ids(path, text):
    return json.loads(llama_cpp("tokenize", path, text, "--ids", "--log-disable"))


def assert_same_greedy_text(path, model, prompt):
    """With keys and values in fp32, as ours are."""
    (ours,) = model.complete([prompt], tokens=40, temperature=0)
    expected = ours.text + " [end of text]" * (ours.finish_reason == "stop")
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1]
    plain = ["--no-display-prompt", "--no-conversation", "--no-warmup"]
    # llama.cpp prints from a thread that it does not wait for, so a busy machine loses the end of its text.
    texts = (
        llama_cpp("completion", path, prompt, "--temp", 0, "--predict", 150, *exact, *plain)
        for _ in range(20)
    )
    assert next(text for text in texts if len(text) >= len(expected))[: len(expected)] == expected
    return expected


@needs_llama_cpp
def test_the_demos_model_gives_the_same_ids_and_greedy_text():
    """The demo's recipe, on a part of its data and for fewer steps."""
    shorter = ["train.steps=60", "schedule.plateau_steps=20", "sample.every=0", "eval.sequences=8"]
    part = "data.train={path: python-stdlib, fraction: 0.1}"
    run = isotron.train(isotron.load_config("demo", [*shorter, part, "run.dir=run"])).run_dir
    assert cli("export", run, "demo.gguf", "--format", "gguf").code == 0
    model, source = isotron.load_model(run, device="cpu"), Path(json.__file__).read_text() + HARDER
    assert their_ids("demo.gguf", source) == model.tokenizer.encode(source)
    for prompt in ("    def __init__(self,", "import os\n", "class A"):
        assert_same_greedy_text("demo.gguf", model, prompt)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("keys", "scaling", "tokenizer"),
    [
        ("family=llama bias=true head_dim=24 tie_word_embeddings=false", "llama3", "bpe"),
        ("family=llama rope_interleaved=true", "linear", "chars"),
        ("family=smollm3 num_hidden_layers=4", None, "bpe"),
        ("family=qwen2", "yarn", "bpe"),
        ("family=qwen3 head_dim=24 rope_interleaved=true vocab_size=301", None, "bytes"),
        ("family=qwen3_moe", None, "bpe"),
        ("family=qwen2 num_experts=4 num_shared_experts=1 norm_topk_prob=false", None, "bpe"),
        (
            "family=gemma3 num_hidden_layers=7 sliding_window=9 head_dim=24 tie_word_embeddings=false",
            "linear",
            "bpe",
        ),
        ("family=gemma3 tie_word_embeddings=false", None, "bpe"),
        ("family=phi3 partial_rotary_factor=0.5", None, "bpe"),
        ("family=granite tie_word_embeddings=false", None, "bpe"),
        ("family=qwen3_5 head_dim=32 linear_num_key_heads=2 linear_num_value_heads=6", None, "bpe"),
        ("family=qwen3_5_moe head_dim=32 num_hidden_layers=5", None, "bpe"),
    ],
)
def test_each_family_and_tokenizer_gives_the_same_ids_and_greedy_text(keys, scaling, tokenizer, tiny):
    # Large weights make the text depend on every part of the model.
    keys = settings(f"{keys} num_key_value_heads=1 initializer_range=0.3 init_output=plain")
    original = ", original_max_position_embeddings: 32" * (scaling != "linear")
    keys += [f"model.rope_scaling={{rope_type: {scaling}, factor: 4{original}}}"] * bool(scaling)
    train(*tiny, *keys, f"tokenizer.name={tokenizer}", "data.sequence_length=128", "train.steps=25")
    isotron.export("run", "model.gguf")
    model, text = isotron.load_model("run", device="cpu"), TEXT if tokenizer == "chars" else HARDER
    assert their_ids("model.gguf", text) == model.tokenizer.encode(text)
    assert len(set(assert_same_greedy_text("model.gguf", model, TEXT[:40]))) > 5


@needs_llama_cpp
@pytest.mark.parametrize(("name", "strips"), [("my-Phi-3.gguf", False), ("assistant.gguf", True)])
def test_the_tokenizer_and_not_the_files_name_decides_whether_spaces_are_stripped_as_for_phi_3(
    name, strips, tiny
):
    backend = tokenizers.Tokenizer.from_file(llama_2_style())
    if strips:
        marks = [tokenizers.AddedToken(text, rstrip=True, normalized=False) for text in ("</s>", "<|user|>")]
        backend.add_special_tokens([*marks, "<|endoftext|>"])
    backend.save("tokenizer.json")
    train(*tiny, "tokenizer.name=tokenizer.json", "train.steps=1", "data.val=false")
    isotron.export("run", name)
    assert their_ids(name, text := "<|user|>\nthe fox") == backend.encode(text).ids


@needs_llama_cpp
def test_long_rope_gives_the_same_greedy_text_past_its_original_length(tiny):
    factors = {"short_factor": [1] * 8, "long_factor": [1, 2, 3, 4, 6, 8, 10, 12]}
    scaling = {"rope_type": "longrope", "factor": 4, "original_max_position_embeddings": 32} | factors
    keys = [*settings("family=phi3 initializer_range=0.3 init_output=plain"), f"model.rope_scaling={scaling}"]
    train(*tiny, *keys, "data.sequence_length=128", "train.steps=25")
    assert "by its context size" in cli("export", "run", "model.gguf").err
    assert (
        len(set(assert_same_greedy_text("model.gguf", isotron.load_model("run", device="cpu"), TEXT[:40])))
        > 5
    )


def llama_2_style():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.train_from_iterator(
        documents(), tokenizers.trainers.BpeTrainer(vocab_size=150, show_progress=False)
    )
    trained = json.loads(backend.to_str())["model"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
    vocabulary, merges = {token: i for i, token in enumerate(tokens)}, list(map(tuple, trained["merges"]))
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    )
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    backend.add_special_tokens(tokens[:3])
    backend.save("tokenizer.json")
    return "tokenizer.json"


def gemma_style():
    """No space is added, and runs of spaces and of line ends are added tokens."""
    definition = json.loads(Path(llama_2_style()).read_text())
    model = definition["model"]
    model["vocab"]["▁▁"] = len(model["vocab"])
    model["merges"].insert(0, ["▁", "▁"])
    backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("▁▁", "\n\n")])
    backend.save("tokenizer.json")
    return "tokenizer.json"


def phi_4_mini_style():
    """Its pattern is tiktoken's o200k_base, of which it keeps the matches, as converted tokenizers do."""
    word = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
    word += "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rest = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    pattern = tokenizers.Regex("|".join([word % ("*", "+"), word % ("+", "*"), rest]))
    backend, splitters = tokenizers.Tokenizer.from_file(llama_3_style()), tokenizers.pre_tokenizers
    words = splitters.Split(pattern, "removed", invert=True)
    backend.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(False, use_regex=False)])
    backend.save("tokenizer.json")
    return "tokenizer.json"


def llama_3_style():
    backend, splitters = (
        tokenizers.Tokenizer.from_file(hub_tokenizer("openai-community/gpt2")),
        tokenizers.pre_tokenizers,
    )
    words = splitters.Split(tokenizers.Regex(QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), "isolated")
    backend.pre_tokenizer = splitters.Sequence([words, splitters.ByteLevel(False, use_regex=False)])
    backend.save("tokenizer.json")
    return "tokenizer.json"


@needs_llama_cpp
@pytest.mark.parametrize(
    "make",
    [
        llama_2_style,
        llama_3_style,
        gemma_style,
        phi_4_mini_style,
        lambda: hub_tokenizer("HuggingFaceTB/SmolLM2-135M"),
        lambda: hub_tokenizer("ibm-granite/granite-4.0-350m"),
    ],
)
def test_other_peoples_tokenizers_give_the_same_ids(make, tiny):
    train(*tiny, f"tokenizer.name={make()}", "train.steps=1", "data.val=false")
    isotron.export("run", "model.gguf", dtype="fp16")
    assert their_ids("model.gguf", HARDER) == isotron.load_model("run").tokenizer.encode_prompt(HARDER)


@needs_llama_cpp
def test_a_bpe_tokenizer_that_keeps_marks_in_words_gives_the_same_ids_in_every_script(tiny):
    source = write_jsonl("a.jsonl", [*SCRIPTS.values(), HARDER] * 3)
    train(*tiny, f"data.train={source}", "tokenizer.name=bpe", "tokenizer.vocab_size=1500", "train.steps=1")
    isotron.export("run", "model.gguf")
    text = "\n".join([*SCRIPTS.values(), HARDER])
    assert their_ids("model.gguf", text) == isotron.load_model("run").tokenizer.encode(text)


def write_model(kind, edit=lambda definition: None):
    write_tokenizer("base", kind, documents(20))
    edit_json("base/tokenizer.json", edit)
    stock_model("llama", vocab_size=800).save_pretrained("base")


def whole_word(ignore_merges, pattern=None):
    """Return an edit that adds a word which no merge makes."""

    def edit(definition):
        definition["model"]["vocab"]["Ġlantern"] = len(definition["model"]["vocab"])
        definition["model"]["ignore_merges"] = ignore_merges
        if pattern:
            words = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            steps = [words, definition["pre_tokenizer"] | {"use_regex": False}]
            definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}

    return edit


@needs_llama_cpp
@pytest.mark.parametrize("ignore_merges", [False, True])
def test_llama_3s_splitting_gives_the_same_ids_with_and_without_ignore_merges(ignore_merges):
    write_model("byte-level", whole_word(ignore_merges, QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")))
    isotron.export("base", "model.gguf")
    expected = tokenizers.Tokenizer.from_file("base/tokenizer.json").encode("The lantern").ids
    assert their_ids("model.gguf", "The lantern") == expected


@pytest.mark.parametrize(
    ("kind", "edit", "words"),
    [
        ("byte-level", whole_word(True), "has no ignore_merges"),
        ("byte-level", lambda d: d["model"].update(end_of_word_suffix="</w>"), "does not split"),
        ("llama 2", lambda d: d["normalizer"]["normalizers"].append({"type": "Lowercase"}), "does not split"),
        ("llama 2", lambda d: d["model"]["merges"].pop(), "has no merge"),
        ("metaspace", lambda d: d["model"].update(byte_fallback=True), "does not split"),
        ("unigram", lambda d: None, "does not split"),
    ],
)
def test_a_tokenizer_for_which_llama_cpp_would_give_other_ids_is_refused(kind, edit, words):
    write_model(kind, edit)
    with pytest.raises(isotron.InputError, match=words):
        isotron.export("base", "model.gguf")


def test_what_gguf_cannot_say_of_a_token_is_noted(caplog):
    write_base("base", "llama")
    edit_json("base/generation_config.json", lambda values: values.update(eos_token_id=[256, 65, 66, 67]))
    edit_json("base/tokenizer.json", lambda values: values["added_tokens"][0].update(rstrip=True))
    Path("base/chat_template.jinja").write_text("{{ raise_exception('no') }}")
    isotron.export("base", "model.gguf")
    assert "Ollama will get bare prompts" in caplog.text
    assert "llama.cpp may not stop at C." in caplog.text
    assert "other ids beside <|endoftext|>" in caplog.text


def test_matrices_take_the_dtype_and_vectors_stay_fp32(tiny):
    train(*tiny, "model.family=qwen3_moe", "train.steps=2")
    Path("out").mkdir()
    result = isotron.export("run", "out", format="gguf", dtype="bf16")
    written = {tensor.name: tensor for tensor in gguf.GGUFReader(result.path).tensors}
    kinds = [
        written[f"blk.1.{name}.weight"].tensor_type.name
        for name in ("ffn_up_exps", "ffn_gate_inp", "attn_norm")
    ]
    assert kinds == ["BF16", "F32", "F32"]
    found = gguf.dequantize(written["token_embd.weight"].data, gguf.GGMLQuantizationType.BF16)
    assert torch.equal(
        torch.tensor(found), isotron.load_model("run", device="cpu").decoder.head.bfloat16().float()
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.family=gpt2"], "it is a gpt2"),
        (LOOPED, "recurrent depth"),
        (["model.sliding_window=4"], "model.sliding_window"),
        (settings("family=qwen3_moe norm_topk_prob=false"), "model.norm_topk_prob"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(overrides, words, tiny):
    train(*tiny, *overrides, "train.steps=1")
    result = cli("export", "run", "model.gguf")
    assert (result.code, words in result.err) == (2, True)
    assert not Path("model.gguf").exists()


@pytest.mark.parametrize(
    ("dtype", "kinds"),
    [
        ("q8_0", ["Q8_0", "Q8_0", "F16"]),
        ("q4_0", ["Q8_0", "Q4_0", "F16"]),
        pytest.param("q4_k_m", ["Q6_K", "Q4_K", "F16"], marks=needs_llama_cpp),
    ],
)
def test_quantising_reports_the_loss_that_the_files_weights_have_in_transformers(dtype, kinds, caplog):
    theirs = write_base("base", "qwen3", hidden_size=256, num_hidden_layers=1, **rope("default"))
    tokenizer = isotron.load_model("base").tokenizer
    ids = torch.tensor(tokenizer.encode(general_text(tokenizer))[:2048]).view(-1, 256)
    result = isotron.export("base", "model.gguf", dtype=dtype)
    assert sorted(path.name for path in Path().iterdir()) == ["base", "model.Modelfile", "model.gguf"]
    assert "are stored with more bits" in caplog.text
    written = {tensor.name: tensor for tensor in gguf.GGUFReader("model.gguf").tensors}
    names = ("token_embd", "blk.0.ffn_up", "blk.0.ffn_down")
    assert [written[f"{name}.weight"].tensor_type.name for name in names] == kinds
    with torch.no_grad():
        before, renamed = theirs(ids, labels=ids), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
        for name, weight in theirs.named_parameters():
            stored = written[renamed.get_name(name, [".weight"])]
            weight.copy_(torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)))
        after = theirs(ids, labels=ids)
    same = (before.logits.argmax(2) == after.logits.argmax(2))[:, :-1].float().mean().item()
    assert result.quantization == {
        "loss_before": pytest.approx(before.loss.item(), rel=1e-5),
        "loss_after": pytest.approx(after.loss.item(), rel=1e-5),
        "same_choice": pytest.approx(same, abs=1e-3),
    }
    assert before.loss.item() != pytest.approx(after.loss.item(), rel=3e-5)


def test_a_quantised_export_that_cannot_work_is_refused_and_writes_nothing(monkeypatch):
    write_base("base", "llama")
    Path("mine.Modelfile").write_text("FROM mine")
    monkeypatch.setenv("PATH", "")
    for out, dtype, words in [
        ("a.gguf", "q4_k_m", "llama-quantize, which is not on the PATH"),
        ("folder", "q8_0", "only for GGUF"),
        ("mine.gguf", "q8_0", "mine.Modelfile exists"),
    ]:
        result = cli("export", "base", out, "--dtype", dtype)
        assert (result.code, words in result.err) == (2, True)
    assert sorted(path.name for path in Path().iterdir()) == ["base", "mine.Modelfile"]
    said = cli("export", "base", "a.gguf", "--dtype", "Q4_0").out
    assert "changes the loss on general text" in said and "ollama create NAME -f a.Modelfile" in said
    Path("a.gguf").unlink()
    assert cli("export", "base", "a.gguf").code == 0  # Its Modelfile is the same.
