"""Renders a chat template as transformers does, in Jinja's sandbox."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from isotron.data.chat.formats import Conversation, Message, ShapeError
from isotron.errors import InputError

_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%})")
_READS_CONTEXT = re.compile(r"""message(\.context\b|\[['"]context['"]])""")


class Renderer:
    def __init__(self, source: str, tokens: dict[str, str], date: datetime | None = None) -> None:
        """`tokens` are the variables such as `eos_token`. `date` stands for today."""
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters |= {"tojson": _to_json, "generation": _between_tags}
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": (date or datetime.now()).strftime}
        self.has_tags, self._tokens = bool(_TAG.search(source)), tokens
        self._reads_context = bool(_READS_CONTEXT.search(source))
        as_filters = _TAG.sub(
            lambda tag: tag[1] + ("endfilter" if tag[2] else "filter generation") + tag[3], source
        )
        try:
            self._template = jinja.from_string(as_filters)
        except TemplateSyntaxError as error:
            raise InputError(
                f"tokenizer.chat_template: line {error.lineno} is not valid Jinja: {error.message}"
            ) from None

    def __call__(self, chat: Conversation, prompting: bool = False, tags: tuple[str, str] = ("", "")) -> str:
        """`prompting` opens the assistant's turn. `tags` go around what the template marks as generated."""
        messages = chat.messages if self._reads_context else list(map(_with_context, chat.messages))
        given = {
            "messages": messages,
            "tools": chat.tools,
            "documents": None,
            "add_generation_prompt": prompting,
        }
        try:
            return self._template.render(self._tokens | chat.options | given | {"isotron_tags": tags})
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise ShapeError(f"the chat template fails on it ({str(error).rstrip('.')})") from None


def _with_context(message: Message) -> Message:
    if "context" not in message:
        return message
    return {"role": message["role"], "content": f"{message['content']}\n\n{message['context']}"}


@pass_context
def _between_tags(context: Any, text: str) -> str:
    opening, closing = context["isotron_tags"]
    return f"{opening}{text}{closing}"


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
