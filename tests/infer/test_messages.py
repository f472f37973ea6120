"""Generation from messages and tools, and the repetition penalty, against transformers."""

import io
import json
from pathlib import Path

import pytest
import torch
import transformers

import isotron
from isotron.data.chat.template import built_in_template
from isotron.report.console import say
from tests.interop.stock import write_base
from tests.support import cli

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "The time?"}]
TOOLS = [{"type": "function", "function": {"name": "now"}}]


def with_template(source):
    model = write_base("base", "llama", tied=False)
    Path("base/chat_template.jinja").write_text(source.replace("<|im_end|>", "<|endoftext|>"))
    return model, transformers.PreTrainedTokenizerFast.from_pretrained("base")


@pytest.mark.parametrize("penalty", [0.7, 1.6])
def test_messages_tools_and_the_repetition_penalty_give_the_tokens_of_transformers(penalty, monkeypatch):
    theirs, tokenizer = with_template(built_in_template("chatml"))
    model, options = isotron.load_model("base"), {"temperature": 0, "tokens": 20}

    def expected(messages, tools=None):
        ids = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
        found = theirs.generate(torch.tensor([ids]), max_new_tokens=20, repetition_penalty=penalty)
        return [token for token in found[0, len(ids) :].tolist() if token != 256]

    unpenalised = model.complete(ASKED, tools=TOOLS, **options)[0].ids
    options["repetition_penalty"] = penalty
    both = model.complete([ASKED, ASKED[1:]], tools=TOOLS, **options)
    assert [one.ids for one in both] == [expected(ASKED, TOOLS), expected(ASKED[1:], TOOLS)]
    assert both[0].ids != unpenalised
    assert isotron.generate(model, ASKED, tools=TOOLS, **options) == both[0].text
    assert isotron.generate(model, [ASKED], tools=TOOLS, **options) == [both[0].text]
    assert "".join(model.stream(ASKED, tools=TOOLS, **options)) == both[0].text
    flags = ["--temperature", 0, "--tokens", 20, "--repetition-penalty", penalty]
    assert (
        json.loads(cli("generate", "base", "--prompt", both[0].prompt, "--json", *flags).out)["ids"]
        == both[0].ids
    )
    say(isotron.generate(model, ASKED[1:], **options), stream=(printed := io.StringIO()))
    monkeypatch.setattr("sys.stdin", io.StringIO("The time?\n"))
    assert cli("chat", "base", *flags).out == printed.getvalue()


def test_prompts_that_cannot_work_are_refused_and_unused_tools_are_noted(caplog):
    write_base("plain", "llama")
    with pytest.raises(isotron.InputError, match="has no chat template"):
        isotron.generate("plain", ASKED)
    with_template(built_in_template("instruction"))
    model = isotron.load_model("base")
    for prompt, options, words in [
        ("a", {"tools": TOOLS}, "Tools need a chat"),
        (ASKED, {"tools": [print]}, "JSON schema"),
        (ASKED[1], {}, "a list of messages"),
        (["a", ASKED], {}, "both texts and chats"),
        ([{"role": "bird", "content": "a"}], {}, "bird"),
        ("a", {"repetition_penalty": 0}, "must be above 0"),
    ]:
        with pytest.raises(isotron.InputError, match=words):
            isotron.generate(model, prompt, **options)
    isotron.generate(model, ASKED, tools=TOOLS, tokens=1)
    assert "leaves out the tools" in caplog.text
