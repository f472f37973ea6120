"""Renders a chat through its template, and finds the spans of the text that the loss covers."""

import json
import re
from bisect import bisect_left
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from os.path import commonprefix
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, pass_context

from isotron.data.chat import sandbox
from isotron.data.chat.formats import Conversation, Message, RecordError
from isotron.errors import InputError

_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%})")
_READS_CONTEXT = re.compile(r"""message(\.context\b|\[['"]context['"]])""")
Span = tuple[int, int]
# Digits pass unchanged through every filter that templates use.
_STAMP = "58203917466104"
_MARK = re.compile(rf"{_STAMP}(\d{{6}})([0-2])")
_OPENING, _CLOSING, _CALL = range(3)
_ASKED, _SAID, _ASKED_AGAIN = (f"{_STAMP[::-1]}{number}" for number in range(3))


class Renderer:
    """A Jinja chat template, compiled in a sandbox, which renders a conversation as text."""

    def __init__(self, source: str, tokens: dict[str, str], date: datetime | None = None) -> None:
        """`tokens` holds template variables such as `eos_token`. `date` replaces today's date."""
        jinja = sandbox.Sandbox(
            {"tojson": _to_json, "generation": _between_tags},
            {"raise_exception": _refuse, "strftime_now": (date or datetime.now()).strftime},
        )
        self.has_tags, self._tokens = bool(_TAG.search(source)), tokens
        self._reads_context = bool(_READS_CONTEXT.search(source))
        as_filters = _TAG.sub(
            lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generation") + tag[3], source
        )
        try:
            self._template = jinja.compile_counted(as_filters)
        except TemplateSyntaxError as error:
            raise InputError(
                f"tokenizer.chat_template: line {error.lineno} is not valid Jinja: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):  # Python itself compiles only 20 nested loops.
            raise InputError("tokenizer.chat_template: it is nested too deeply to be compiled.") from None

    def __call__(self, chat: Conversation, prompting: bool = False, tags: tuple[str, str] = ("", "")) -> str:
        """Render a chat. `prompting` adds the generation prompt. `tags` go around `generation` blocks."""
        messages = chat.messages if self._reads_context else list(map(_with_context, chat.messages))
        given = {
            "messages": messages,
            "tools": chat.tools,
            "documents": None,
            "add_generation_prompt": prompting,
        }
        variables = self._tokens | chat.options | given | {"isotron_tags": tags}
        try:
            size = sum(len(str(value)) for message in messages for value in message.values())
            return sandbox.render(self._template, variables, len(messages), size + len(str(chat.tools)))
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise RecordError(f"the chat template fails on it ({str(error).rstrip('.')})") from None


def _with_context(message: Message) -> Message:
    if "context" not in message:
        return message
    return {"role": message["role"], "content": f"{message['content']}\n\n{message['context']}"}


@pass_context
def _between_tags(context: Any, text: str) -> str:
    opening, closing = context["isotron_tags"]
    return f"{opening}{text}{closing}"


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replace Jinja's own `tojson` filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _mark(turn: int, kind: int) -> str:
    return f"{_STAMP}{turn:06d}{kind}"


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class Spans:
    """A finder of the assistant's answers in rendered chats, which probes the template with test chats."""

    def __init__(self, render: Renderer, tokens: Collection[str]) -> None:
        """`tokens` are the special tokens, which the tokenizer never splits."""
        self._render, self._token = render, _any_of(tokens)
        question, answer = _turn("user", _ASKED), _turn("assistant", _SAID)
        try:
            asked, prompt = (render(Conversation([question]), prompting) for prompting in (False, True))
            before, shown, after = render(Conversation([question, answer])).partition(_SAID)
        except RecordError as error:
            raise InputError(f"tokenizer.chat_template: with one question and one answer, {error}.") from None
        if not (shown and (ending := self._token.search(after))):
            if missing := re.search(r"<[^\s<>]+>", after):
                raise InputError(
                    f"tokenizer.chat_template: it ends an answer with {missing[0]}, which the tokenizer "
                    "lacks. To train with it, list all its special tokens in tokenizer.add_tokens."
                )
            raise InputError(
                "tokenizer.chat_template: it must write each answer and then a special token, or the model "
                "cannot learn to stop. Add {{ eos_token }}, or use tokenizer.chat_template=chatml"
            )
        opened = self._in_whole_tokens(prompt, len(commonprefix([prompt, before]))).partition(_ASKED)[2]
        heading = opened[len(commonprefix([opened, asked.partition(_ASKED)[2]])) :] or opened
        self._headings = [heading]
        """These are the texts that the template writes before an answer."""
        self._closes_each = True
        """This is true if answers before the last also end with a special token."""
        self.stops = [ending[0]]
        """These are the tokens that end a turn."""
        with suppress(RecordError):
            self._learn_earlier_answers(question, answer)
        with suppress(RecordError):
            self._learn_tool_calls(question)
        self.stops = list(dict.fromkeys(self.stops))
        self._stop = _any_of(self.stops)

    def _learn_earlier_answers(self, question: Message, answer: Message) -> None:
        """Probe an answer that is not the last, which may have a shorter heading and another end token."""
        turns = [question, answer, _turn("user", _ASKED_AGAIN), _turn("assistant", "a")]
        before, _, after = self._render(Conversation(turns)).partition(_ASKED)[2].partition(_SAID)
        heading = self._headings[0]
        shared = next(size for size in range(len(heading), -1, -1) if heading[:size] in before)
        self._headings.append(self._in_whole_tokens(heading, shared))
        endings = self._token.findall(after.partition(_ASKED_AGAIN)[0])
        self.stops += endings[:1]
        self._closes_each = bool(endings)

    def _learn_tool_calls(self, question: Message) -> None:
        """Probe a turn that calls a tool, which may end with a token of its own."""
        call = {"id": "123456789", "type": "function", "function": {"name": _SAID, "arguments": {"a": 1}}}
        text = self._render(Conversation([question, _turn("assistant", "") | {"tool_calls": [call]}]))
        following = self._token.findall(text.partition(_SAID)[2])
        if not set(following) & set(self.stops):
            self.stops += following[-1:]

    def __call__(self, chat: Conversation) -> tuple[str, list[Span]]:
        """Return the rendered chat, and the character span of each answer that is trained on."""
        turns = [number for number, message in enumerate(chat.messages) if message["role"] == "assistant"]
        text = self._render(chat)
        marked = list(map(_marked, chat.messages, range(len(chat.messages))))
        plain, marks = _unmarked(self._render(replace(chat, messages=marked)))
        if plain != text:
            raise RecordError("its answers cannot be found in what the chat template makes of it")
        # Only a mark's first occurrence counts: a tool's result may repeat the tool's name.
        places = {(turn, kind): place for turn, kind, place in reversed(marks)}
        if any(chat.messages[turn].get("tool_calls") and (turn, _CALL) not in places for turn in turns):
            raise RecordError("the chat template leaves out its tool calls (the template chatml has them)")
        anchors = {
            turn: sorted(places[turn, kind] for kind in range(3) if (turn, kind) in places) for turn in turns
        }
        shown = [turn for turn in turns if anchors[turn]]
        tagged = self._tagged(chat, text)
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
        return text, spans

    def _in_whole_tokens(self, text: str, length: int) -> str:
        """Return `text[:length]`, shortened if it would end inside a special token."""
        cut = (token.start() for token in self._token.finditer(text) if token.start() < length < token.end())
        return text[: next(cut, length)]

    def _tagged(self, chat: Conversation, text: str) -> list[Span]:
        """Return the spans that the template's `generation` tags enclose."""
        if not self._render.has_tags:
            return []
        plain, marks = _unmarked(self._render(chat, tags=(_mark(0, _OPENING), _mark(0, _CLOSING))))
        places = [place for *_, place in marks] if plain == text else []
        return list(zip(places[::2], places[1::2], strict=False))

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
            core, _mark(turn, _OPENING) + core + _mark(turn, _CLOSING), 1
        )
    if calls := message.get("tool_calls"):
        function = calls[0]["function"] | {"name": _mark(turn, _CALL) + calls[0]["function"]["name"]}
        marked["tool_calls"] = [calls[0] | {"function": function}, *calls[1:]]
    return marked


def _unmarked(text: str) -> tuple[str, list[tuple[int, int, int]]]:
    """Return the text without its marks, and each mark's turn, kind and offset in that text."""
    marks = enumerate(_MARK.finditer(text))
    return _MARK.sub("", text), [(int(m[1]), int(m[2]), m.start() - n * len(m[0])) for n, m in marks]


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    words = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, words)) or "(?!)")
