"""Conversations and loss masks by `data.read_version=1`, which runs that were started with it resume on.

Nothing here may change what it returns.
"""

import json
from bisect import bisect_left
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any

from isotron.data.chat.formats import CHAT_AS_TEXT, Conversation
from isotron.data.chat.probing import any_of
from isotron.data.chat.rendering import ASKED, ASKED_AGAIN, SAID, Renderer, said
from isotron.data.chat.spans import Rendered, mark, tagged_spans, unmarked
from isotron.data.chat.turns import Message, RecordError, parsed
from isotron.errors import InputError

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_NO = ("0", "0.0", "false")
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")
_OPENING, _CLOSING, _CALL = range(3)


def conversation_version_1(record: dict[str, Any]) -> Conversation:
    """Convert a record, keyed by the column names in `DATASET_FORMATS`, to a conversation."""
    if "instruction" in record or "prompt" in record:
        prompt = _prompt(record)
        answer = next(record[key] for key in ("response", "output", "completion") if key in record)
        rest = _turns(answer, "assistant")
    else:
        prompt = []
        rest = _turns(parsed(record.get("messages", record.get("conversations")), "the chat") or [])
    system, messages = _text(record.get("system"), "system"), prompt + rest
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    answers = [
        number
        for number, message in enumerate(messages)
        if message.pop("learned", True) and number >= len(messages) - len(rest) and _is_answer(message)
    ]
    tools = parsed(record.get("tools"), "tools")
    options = parsed(record.get("chat_template_kwargs"), "options")
    if not isinstance(tools or [], list) or not isinstance(options or {}, dict):
        raise RecordError("tools must be a list, and chat_template_kwargs an object")
    return Conversation(messages, answers, tools or None, options or {})


def _prompt(record: dict[str, Any]) -> list[Message]:
    """Return the turns before an instruction's answer. The last of them gets the record's context."""
    turns = _history(record.get("history")) + _turns(record.get("instruction", record.get("prompt")), "user")
    texts = (_text(record.get(key), f"the {key}") for key in ("context", "input"))
    context = "\n\n".join(filter(str.strip, texts))
    if context and turns:
        turns[-1]["context" if turns[-1]["content"].strip() else "content"] = context
    return turns


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def _history(pairs: Any) -> list[Message]:
    pairs = parsed(pairs, "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RecordError("history is not a list of [question, answer] pairs")
    return [turn for asked, said in pairs for turn in _turns(asked, "user") + _turns(said, "assistant")]


def _turns(value: Any, role: str | None = None) -> list[Message]:
    """Parse a list of turns. If `role` is given, a plain text is accepted as one turn."""
    if isinstance(value, str) and CHAT_AS_TEXT.match(value):
        with suppress(RecordError):
            return _turns(parsed(value, "the turns"))
    if isinstance(value, list):
        return [_turn(item, number) for number, item in enumerate(value, 1)]
    if role is None:
        raise RecordError("the chat is not a list of turns")
    return [{"role": role, "content": _text(value, "the prompt" if role == "user" else "the answer")}]


def _turn(turn: Any, number: int) -> Message:
    if not isinstance(turn, dict):
        raise RecordError(f"turn {number} is not an object with a role and a content")
    turn = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise RecordError(
            f"the role of turn {number} is {speaker[:40]!r}, not system, user, assistant or tool"
        )
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        content, calls = "", content
    elif speaker in ("tool", "observation") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    elif content is None and not calls and not {"content", "value"} >= turn.keys() - {"role", "from"}:
        raise RecordError(f"turn {number} has no content")
    message: Message = {"role": _ROLES[speaker], "content": _text(content, f"turn {number}")}
    message |= {key: _text(turn[key], f"{key} of turn {number}") for key in _PASSED_ON if key in turn}
    if calls := parsed(calls, f"the tool call of turn {number}"):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, number) for call in listed]
    return message | {"learned": not any(str(turn.get(key)).lower() in _NO for key in ("weight", "train"))}


def _call(call: Any, number: int) -> dict[str, Any]:
    """Normalize a tool call. Templates expect its arguments as an object, and OpenAI gives JSON text."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError(f"a tool call of turn {number} has no name")
    arguments = parsed(function.get("arguments"), f"the arguments in turn {number}") or {}
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _text(value: Any, what: str) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in value):
        return "".join(part["text"] for part in value)
    if isinstance(value, list | dict | bytes):
        raise RecordError(f"{what} is not text")
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None or value != value else str(value)  # NaN is a table's empty cell.


class SpansVersion1:
    """A finder of the assistant's answers in rendered chats, which probes the template with test chats."""

    def __init__(self, render: Renderer, tokens: Collection[str]) -> None:
        """`tokens` are the special tokens, which the tokenizer never splits."""
        self._render, self._token = render, any_of(tokens)
        question, answer = said("user", ASKED), said("assistant", SAID)
        asked, prompt = (render(Conversation([question]), prompting) for prompting in (False, True))
        before, _, after = render(Conversation([question, answer])).partition(SAID)
        opened = self._in_whole_tokens(prompt, len(commonprefix([prompt, before]))).partition(ASKED)[2]
        heading = opened[len(commonprefix([opened, asked.partition(ASKED)[2]])) :] or opened
        self._headings = [heading]
        """These are the texts that the template writes before an answer."""
        self._closes_each = True
        """This is true if answers before the last also end with a special token."""
        self.stops = self._token.findall(after)[:1]
        """These are the tokens that end a turn."""
        if not self.stops:
            raise InputError("data.read_version: version 1 finds no end of an answer in this chat template.")
        with suppress(RecordError):
            self._learn_earlier_answers(question, answer)
        with suppress(RecordError):
            self._learn_tool_calls(question)
        self.stops = list(dict.fromkeys(self.stops))
        self._stop = any_of(self.stops)

    def _learn_earlier_answers(self, question: Message, answer: Message) -> None:
        """Probe an answer that is not the last, which may have a shorter heading and another end token."""
        turns = [question, answer, said("user", ASKED_AGAIN), said("assistant", "a")]
        before, _, after = self._render(Conversation(turns)).partition(ASKED)[2].partition(SAID)
        heading = self._headings[0]
        shared = next(size for size in range(len(heading), -1, -1) if heading[:size] in before)
        self._headings.append(self._in_whole_tokens(heading, shared))
        endings = self._token.findall(after.partition(ASKED_AGAIN)[0])
        self.stops += endings[:1]
        self._closes_each = bool(endings)

    def _learn_tool_calls(self, question: Message) -> None:
        """Probe a turn that calls a tool, which may end with a token of its own."""
        call = {"id": "123456789", "type": "function", "function": {"name": SAID, "arguments": {"a": 1}}}
        text = self._render(Conversation([question, said("assistant", "") | {"tool_calls": [call]}]))
        following = self._token.findall(text.partition(SAID)[2])
        if not set(following) & set(self.stops):
            self.stops += following[-1:]

    def __call__(self, chat: Conversation) -> Rendered:
        """Return the rendered chat, and the character span of each answer that is trained on."""
        turns = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
        text = self._render(chat)
        marked = list(map(_marked, chat.messages, range(len(chat.messages))))
        plain, marks = unmarked(self._render(replace(chat, messages=marked)))
        if plain != text:
            raise RecordError("its answers cannot be found in what the chat template makes of it")
        # Only a mark's first occurrence counts: a tool's result may repeat the tool's name.
        places = {divmod(number, 3): place for number, place in reversed(marks)}
        if any(chat.messages[turn].get("tool_calls") and (turn, _CALL) not in places for turn in turns):
            raise RecordError("the chat template leaves out its tool calls (the template chatml has them)")
        anchors = {
            turn: sorted(places[turn, kind] for kind in range(3) if (turn, kind) in places) for turn in turns
        }
        shown = [turn for turn in turns if anchors[turn]]
        tagged = tagged_spans(self._render, chat, text)
        tag_ends = [high for _, high in tagged]
        spans, end, answers = [], 0, set(chat.answers)
        for turn, following in zip(shown, [*shown[1:], None], strict=False):
            first = anchors[turn][0]
            last = anchors[turn][-1]
            message = chat.messages[turn]
            at = bisect_left(tag_ends, first)
            is_tagged = at < len(tagged) and tagged[at][0] <= first
            start = tagged[at][0] if is_tagged else self._start(text, end, first, message)
            limit = len(text) if following is None else anchors[following][0]
            stop = self._stop.search(text, last, limit) if following is None or self._closes_each else None
            end = stop.end() if stop else last
            if turn in answers:
                spans.append((start, end))
        return Rendered(text, spans, set())

    def _in_whole_tokens(self, text: str, length: int) -> str:
        """Return `text[:length]`, shortened if it would end inside a special token."""
        cut = (token.start() for token in self._token.finditer(text) if token.start() < length < token.end())
        return text[: next(cut, length)]

    def _start(self, text: str, earliest: int, anchor: int, message: Message) -> int:
        found = [(text.rfind(heading, earliest, anchor), heading) for heading in self._headings if heading]
        if ends := [place + len(heading) for place, heading in found if place >= 0]:
            return max(ends)
        if content := message["content"].strip():
            blank = message["content"].partition(content)[0]
            return anchor - len(blank) if text.endswith(blank, earliest, anchor) else anchor
        return max((token.start() for token in self._token.finditer(text, earliest, anchor)), default=anchor)


def _marked(message: Message, turn: int) -> Message:
    """Mark an answer's start, end and tool call. Marks go inside outer whitespace, which templates trim."""
    if message["role"] != "assistant":
        return message
    marked = dict(message)
    if core := message["content"].strip():
        marked["content"] = message["content"].replace(
            core, mark(3 * turn + _OPENING) + core + mark(3 * turn + _CLOSING), 1
        )
    if calls := message.get("tool_calls"):
        function = calls[0]["function"] | {"name": mark(3 * turn + _CALL) + calls[0]["function"]["name"]}
        marked["tool_calls"] = [calls[0] | {"function": function}, *calls[1:]]
    return marked
