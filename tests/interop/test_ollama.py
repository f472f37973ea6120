"""Tuned exports in real Ollama and llama.cpp, on loopback. `make test-ollama` runs these."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
import transformers

import isotron
from isotron.data.chat.template import built_in_template
from tests.data.scripts import SCRIPTS
from tests.interop.stock import stock_model, write_base
from tests.support import TINY, documents, settings, train, write_jsonl

pytestmark = pytest.mark.skipif(not os.environ.get("OLLAMA"), reason="`make test-ollama` runs it")
HINDI = next(text for text in SCRIPTS.values() if text.startswith("किसान"))[:20].strip()
TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": 'Say "a,b": é',
        "parameters": {"type": "object", "required": ["x"], "properties": {"x": {"type": "string"}}},
    },
}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "oak"}}}


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


CHATS = [
    chat("A tree?", "An oak, an oak, an oak."),
    chat("A tree?", "Elm.", system="Be brief."),
    chat("A bird?", "An owl.", "Another?", HINDI),
]


def ask(address, route, body=None):
    request = urllib.request.Request(f"http://{address}{route}", body and json.dumps(body).encode())
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as answer:
        return json.load(answer)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


@contextmanager
def serving(command, address, route, log, environment=None):
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server,
    ):
        try:
            for _ in range(600):
                assert server.poll() is None, log.read_text()[-2000:]
                try:
                    ask(address, route)
                    break
                except urllib.error.URLError:
                    time.sleep(0.2)
            yield
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Returns a function that creates a model from a Modelfile, and returns a function that chats with it."""
    home, address = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": address}
    environment, program = own | {"OLLAMA_NO_CLOUD": "1", "PATH": os.defpath}, os.environ["OLLAMA"]

    def create(modelfile):
        name = f"model-{time.monotonic_ns()}"
        made = subprocess.run(
            [program, "create", name, "-f", modelfile], env=environment, capture_output=True
        )
        assert made.returncode == 0, made.stderr[-500:]
        options = {"temperature": 0, "num_predict": 100, "num_thread": 1}
        usual = {"model": name, "stream": False, "options": options}
        return lambda messages, **more: ask(address, "/api/chat", usual | {"messages": messages} | more)

    with serving([program, "serve"], address, "/api/version", home / "log", environment):
        yield create


@contextmanager
def llama_server(path):
    address = f"127.0.0.1:{(port := free_port())}"
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "--offline"]

    def complete(messages, **more):
        body = {"messages": messages, "temperature": 0, "max_tokens": 100} | more
        return ask(address, "/v1/chat/completions", body)

    with serving(command, address, "/health", Path("log")):
        yield complete


def tune(family, template, records, text=None):
    source = write_jsonl("text.jsonl", text or documents(40))
    shape = settings(f"family={family} hidden_size=64 max_position_embeddings=512")
    quiet = ["data.val=false", "sample.every=0", "system.threads=1"]
    train(
        *TINY, *shape, *quiet, f"data.train={source}", "tokenizer.name=bpe", "run.dir=base", "train.steps=1"
    )
    rates = ["optimizer.name=adamw", "optimizer.lr=0.01", "train.steps=150", "train.batch_size=2"]
    data = [f"data.train={write_jsonl('chats.jsonl', records)}", "data.sequence_length=384"]
    train("model.init_from=base", *quiet, *rates, *data, f"tokenizer.chat_template={template}", "run.dir=run")
    return isotron.load_model("run")


def assert_same_answers(model, chats, result, ollama):
    in_ollama = ollama(result.modelfile)
    with llama_server(result.path) as in_llama_cpp:
        for *asked, said in chats:
            (ours,) = model.complete(asked, temperature=0)
            assert (ours.text, ours.finish_reason) == (said["content"], "stop")
            expected = ours.text, "stop", len(model.encode(asked))
            found = in_ollama(asked)
            assert (found["message"]["content"], found["done_reason"], found["prompt_eval_count"]) == expected
            found = in_llama_cpp(asked)
            (choice,), count = found["choices"], found["usage"]["prompt_tokens"]
            assert (choice["message"]["content"], choice["finish_reason"], count) == expected


@pytest.mark.parametrize(
    ("family", "template", "dtypes"),
    [
        ("llama", "chatml", ["fp16", "q8_0", "q4_0", "q4_k_m"]),
        ("llama", "instruction", ["fp32"]),
        ("qwen3", "chatml", ["bf16"]),
        ("qwen3", "instruction", ["q8_0"]),
        *((family, "chatml", ["q8_0"]) for family in ("gemma3", "phi3", "granite", "qwen3_5")),
    ],
)
def test_a_tuned_base_gives_the_trainers_answers_and_stops(family, template, dtypes, ollama):
    model = tune(family, template, [{"messages": one} for one in CHATS])
    for dtype in dtypes:
        assert_same_answers(model, CHATS, isotron.export("run", f"my {dtype}.gguf", dtype=dtype), ollama)
    if template == "chatml":  # Ollama recognises this template without ours.
        shutil.copy(f"my {dtypes[0]}.gguf", "bare.gguf")
        Path("Modelfile").write_text("FROM ./bare.gguf\n")
        assert ollama("Modelfile")(CHATS[1][:-1])["message"]["content"] == "Elm."


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_ollama_writes_combining_marks_but_splits_them_otherwise_as_the_note_says(family, ollama, caplog):
    chats = [chat("tree", HINDI), chat(HINDI, "oak")]
    model = tune(family, "chatml", [{"messages": one} for one in chats], [HINDI] * 40)
    result = isotron.export("run", "model.gguf")
    assert "words with combining marks" in caplog.text
    assert_same_answers(model, chats[:1], result, ollama)
    asked = chats[1][:-1]
    assert ollama(result.modelfile)(asked)["prompt_eval_count"] > len(model.encode(asked))
    with llama_server(result.path) as in_llama_cpp:
        found = in_llama_cpp(asked)
    assert found["usage"]["prompt_tokens"] == len(model.encode(asked))
    assert found["choices"][0]["message"]["content"] == "oak"


def test_both_servers_return_a_tool_call(ollama):
    asked = chat("A tree?")
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    model = tune("llama", "chatml", [{"messages": [*asked, calling], "tools": [TOOL]}])
    result = isotron.export("run", "model.gguf")
    found = ollama(result.modelfile)(asked, tools=[TOOL])
    assert found["prompt_eval_count"] == len(model.encode(asked, tools=[TOOL]))
    (call,) = found["message"]["tool_calls"]
    assert call["function"].items() >= CALL["function"].items()
    with llama_server(result.path) as in_llama_cpp:
        (call,) = in_llama_cpp(asked, tools=[TOOL])["choices"][0]["message"]["tool_calls"]
    assert call["function"] | {"arguments": json.loads(call["function"]["arguments"])} == CALL["function"]


@pytest.mark.parametrize("name", ["chatml", "qwen2_5", "qwen3", "smollm2", "llama3", "phi3", "gemma3"])
def test_ollama_renders_a_chat_as_transformers_does(name, ollama):
    stock = Path(os.environ["TRL"], "trl", "chat_templates", f"{name}.jinja")
    write_base("base", "llama with biases", hidden_size=32, head_dim=8)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained("base", bos_token="<|endoftext|>")
    theirs.add_special_tokens(
        {"extra_special_tokens": ["<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>"]}
    )
    theirs.chat_template = built_in_template(name) if name == "chatml" else stock.read_text()
    theirs.save_pretrained("base")
    stock_model("llama with biases", hidden_size=32, head_dim=8).save_pretrained("base")
    in_ollama = ollama(isotron.export("base", "model.gguf").modelfile)
    cases = [(one[:-1], None) for one in CHATS] + [(chat('"""', "{{ b }}", "c", "d", "e", system="f"), None)]
    if name in ("chatml", "qwen2_5", "qwen3"):
        calling, result = {"role": "assistant", "content": "", "tool_calls": [CALL] * 2}, {"role": "tool"}
        called = [*chat("a", system="b"), calling, result | {"content": "c"}, result | {"content": "d"}]
        cases += [(chat("a"), [TOOL]), (called, [TOOL] * 2), (called, None)]
    for messages, tools in cases:
        found = in_ollama(messages, tools=tools, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert found == theirs.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False
        )
