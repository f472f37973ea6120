"""Loss masks under every chat template that TRL ships."""

import os
import re
from pathlib import Path

from isotron.data.chat.formats import conversation
from isotron.data.chat.rendering import Renderer
from isotron.data.chat.spans import Spans
from isotron.data.chat.turns import RecordError
from tests.support import unavailable

FOLDER = Path(os.environ.get("TRL", "none"), "trl", "chat_templates")
NAMED = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
# The tokens that end generation, by the start of a template's name.
STOPS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek_r1 deepseekv3_v3": "<\uff5cend▁of▁sentence\uff5c> <\uff5ctool▁call▁end\uff5c>",
    "deepseek": "<\uff5cend▁of▁sentence\uff5c>",
    "gemma4 diffusion": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics smolvlm": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "llava": "</s>",
    "mistral": "<EOS>",
    "muse": "<|eot|>",
    "olmo3_instruct_training olmo3_instruct_v2_t olmo3_instruct_v3_t": "<|im_end|>",
    "olmo": "<EOS> <|im_end|>",
    "phi3 phi4_mini": "<|end|>",
    "lfm nemotron phi4 qwen smollm": "<|im_end|>",
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "tide", "arguments": {"port": "SAID_ARG"}},
}
TOOL = {"name": "tide", "description": "GIVEN", "parameters": {"type": "object", "properties": {}}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED, RESULT = turn("user", "GIVEN_1"), turn("tool", "GIVEN_2", name="tide", tool_call_id="abcdefghi")
CHATS = {
    "plain": [ASKED, turn("assistant", "SAID_1"), turn("user", "GIVEN_2"), turn("assistant", "SAID_2")],
    "thought": [ASKED, turn("assistant", "SAID_2", reasoning_content="SAID_1")],
    "inline": [ASKED, turn("assistant", "<think>\nSAID_1\n</think>\n\nSAID_2")],
    "call": [ASKED, turn("assistant", "", tool_calls=[CALL])],
    "result": [ASKED, turn("assistant", "", tool_calls=[CALL]), RESULT, turn("assistant", "SAID_3")],
    "calls": [
        ASKED,
        turn("assistant", "", tool_calls=[CALL, CALL]),
        RESULT,
        RESULT,
        turn("assistant", "SAID_3"),
    ],
    "chatty": [ASKED, turn("assistant", "SAID_1", tool_calls=[CALL]), RESULT, turn("assistant", "SAID_3")],
}


def finder(name):
    path = FOLDER / f"{name}.jinja"
    source = path.read_text("utf-8") if path.is_file() else unavailable("needs TRL's chat templates")
    tokens = {*re.findall(r"<[^\s<>'{}]+>|\[/?[A-Z_]+]", source), *NAMED.values()}
    render = Renderer(source, NAMED)
    return source, render, Spans(render, tokens)


def faults(name):
    source, render, spans_of = finder(name)
    stops = next(STOPS[starts] for starts in STOPS if name.startswith(tuple(starts.split()))).split()
    if not {stops[0]} <= set(spans_of.stops) <= set(stops):
        yield f"it stops at {spans_of.stops}"
    for kind, messages in CHATS.items():
        record = {"messages": messages, "tools": [TOOL] if "tool_calls" in messages[1] else None}
        try:
            text, spans, _ = spans_of(conversation(record))
        except RecordError as error:
            if not record["tools"] or (
                kind != "chatty" and "tool_calls" in source and "leaves out" in str(error)
            ):
                yield f"{kind}: {error}"
            continue
        learned = [text[low:high] for low, high in spans]
        if re.findall(r"(?:SAID|GIVEN)_?.", " ".join(learned)) != re.findall(r"SAID_.", text):
            yield f"{kind}: the wrong texts are learned: {learned}"
        if not learned[-1].endswith(tuple(stops)) or (
            kind == "result" and not learned[0].endswith(tuple(stops))
        ):
            yield f"{kind}: no stop token ends {learned}"
        # Where the prompt starts the rendering, all that follows it is the model's to write.
        prompt = render(conversation(record | {"messages": messages[:-1]}), True)
        if text.startswith(prompt) and spans[-1][0] != len(prompt):
            yield f"{kind}: the prompt ends with {prompt[-30:]!r}, but {learned[-1]!r} is learned"


def test_the_loss_covers_what_the_model_writes_through_its_stop_token_and_nothing_else():
    names = [path.stem for path in sorted(FOLDER.glob("*.jinja"))] or unavailable("needs TRL's templates")
    # TRL's edited copies with generation tags differ little between the versions of a family.
    names = [name for name in names if not re.search(r"(\d_\w+|_v\d+)_training", name)]
    assert [f"{name} {fault}" for name in names for fault in faults(name)] == []
