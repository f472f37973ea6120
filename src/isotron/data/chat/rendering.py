"""Renders a chat through its template, with the messages in the form that the template reads."""

import json
import re
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, pass_context

from isotron.data.chat import sandbox
from isotron.data.chat.formats import Conversation
from isotron.data.chat.turns import THOUGHT, Message, RecordError, as_json
from isotron.errors import InputError

_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%})")
_READS_CONTEXT = re.compile(r"""message(\.context\b|\[['"]context['"]])""")
# These are the texts of test chats. Digits pass unchanged through every filter that templates use.
ASKED, SAID, ASKED_AGAIN = (f"40166471930285{number}" for number in range(3))
CALL_ID = "123456789"
# Jinja's filters raise Python's own errors for a value of the wrong type, as `dictsort` does for a list.
_TEMPLATE_FAILURES = (
    TemplateError,
    TypeError,
    ValueError,
    AttributeError,
    LookupError,
    ArithmeticError,
    RecursionError,
)


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


@dataclass(frozen=True)
class _Form:
    """The ways in which a template wants a message to differ from the usual form."""

    parts: bool = False
    """Templates of multimodal models read the content only as a list of parts."""
    thought_key: str = THOUGHT
    arguments_as_text: bool = False
    no_content_as_none: bool = False

    def of(self, message: Message) -> Message:
        message = {self.thought_key if key == THOUGHT else key: value for key, value in message.items()}
        calls = message.get("tool_calls")
        if calls and self.arguments_as_text:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
                for call in calls
            ]
        if calls and self.no_content_as_none and not message["content"]:
            message["content"] = None
        elif self.parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


class Renderer:
    """A Jinja chat template, compiled in a sandbox, which renders a conversation as text."""

    def __init__(
        self, source: str, tokens: dict[str, str], date: datetime | None = None, adapts: bool = True
    ) -> None:
        """`tokens` holds template variables such as `eos_token`. `date` replaces today's date.

        With `adapts`, messages are converted to the form that test chats show the template to read.
        """
        jinja = sandbox.Sandbox(
            {"tojson": _to_json, "generation": _between_tags},
            {"raise_exception": _refuse, "strftime_now": (date or datetime.now()).strftime},
        )
        self.source, self.has_tags, self._tokens = source, bool(_TAG.search(source)), tokens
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
        self._form = _Form()
        if adapts:
            self._find_form()

    def _find_form(self) -> None:
        call = {"id": CALL_ID, "type": "function", "function": {"name": "f", "arguments": {"a": SAID}}}
        calling = said("assistant", "") | {"tool_calls": [call]}
        thinking = said("assistant", "a") | {THOUGHT: SAID}
        self._try_forms(said("assistant", SAID), [{"parts": True}])
        self._try_forms(thinking, [{"thought_key": key} for key in ("thinking", "reasoning")])
        as_text, as_none = {"arguments_as_text": True}, {"no_content_as_none": True}
        self._try_forms(calling, [as_text, as_none, as_text | as_none])

    def _try_forms(self, answer: Message, changes: list[dict[str, Any]]) -> None:
        """If the template leaves out this answer, adopt the first change of form with which it appears."""
        usual = self._form
        for change in ({}, *changes):
            self._form = replace(usual, **change)
            if SAID in self.unless_refused(Conversation([said("user", ASKED), answer])):
                return
        self._form = usual

    def unless_refused(self, chat: Conversation) -> str:
        """Render a test chat, or return "" if the template fails on it."""
        try:
            return self(chat)
        except RecordError:
            return ""

    def __call__(self, chat: Conversation, prompting: bool = False, tags: tuple[str, str] = ("", "")) -> str:
        """Render a chat. `prompting` adds the generation prompt. `tags` go around `generation` blocks."""
        messages = chat.messages if self._reads_context else list(map(_with_context, chat.messages))
        given = {
            "messages": list(map(self._form.of, messages)),
            "tools": chat.tools,
            "documents": None,
            "add_generation_prompt": prompting,
        }
        variables = self._tokens | chat.options | given | {"isotron_tags": tags}
        try:
            size = sum(len(str(value)) for message in messages for value in message.values())
            return sandbox.render(self._template, variables, len(messages), size + len(str(chat.tools)))
        except _TEMPLATE_FAILURES as error:
            raise RecordError(f"the chat template fails on it ({str(error).rstrip('.')})") from None


def _with_context(message: Message) -> Message:
    if "context" not in message:
        return message
    return said(message["role"], f"{message['content']}\n\n{message['context']}")


@pass_context
def _between_tags(context: Any, text: str) -> str:
    opening, closing = context["isotron_tags"]
    return f"{opening}{text}{closing}"


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replace Jinja's own `tojson` filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
