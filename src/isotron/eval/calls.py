"""Finds the tool calls in an answer's text, in the form that the model's chat template gives them."""

import json
import re
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from isotron.data.chat.template import Chat
from isotron.errors import InputError

# These placeholders are rendered through the template, and then looked for in its text.
_NAME, _SAID, _ARGUMENTS = "name7351", "said7351", {"key": "7351"}
_TAGGED_ARGUMENT = re.compile(r"<parameter[= ].*?</parameter>|<arg_key>.*?</arg_value>")
_JSON = json.JSONDecoder()


class Call(NamedTuple):
    """A tool call. Its arguments are text if the template does not write them as JSON."""

    name: str
    arguments: Any


class CallReader:
    """A parser of tool calls, which learns how a call opens by rendering one."""

    def __init__(self, chat: Chat) -> None:
        self._opening, self._has_json_arguments = "", False
        call = {"id": "123456789", "name": _NAME, "arguments": _ARGUMENTS}
        asked, said = {"role": "user", "content": "a"}, {"role": "assistant", "content": _SAID}
        result = {"role": "tool", "content": "a", "tool_call_id": call["id"]}
        for count in (1, 2):  # The first of several calls may have more before it than the others do.
            with suppress(InputError):
                plain = chat.prompt_text([asked, said, asked]).partition(_SAID)[0]
                calling = {"role": "assistant", "content": "", "tool_calls": [call] * count}
                before, *after = chat.prompt_text([asked, calling, result, said, asked]).split(_NAME)
                if len(after) >= count:
                    leads = [before[len(commonprefix([plain, before])) :], *after[: count - 1]]
                    self._opening = commonprefix([lead[::-1] for lead in leads])[::-1].lstrip()
                    self._has_json_arguments = _ARGUMENTS in _objects(after[0])

    def __call__(self, text: str) -> list[Call]:
        if not self._opening:
            return []
        tag, brace, _ = self._opening.partition("{")
        if brace:  # The whole call is JSON, whose spacing and order do not matter.
            start = text.find(tag.rstrip("[ \n"))
            return [
                Call(found["name"], found[key])
                for found in _objects(text[start:] if start >= 0 else "")
                for key in ("arguments", "parameters")
                if key in found and isinstance(found.get("name"), str)
            ]
        bodies = (re.match(r"([\w.-]+)(.*)", body, re.DOTALL) for body in text.split(self._opening)[1:])
        return [Call(body[1], self._arguments(body[2])) for body in bodies if body]

    def _arguments(self, text: str) -> Any:
        """Return the arguments in a form that does not depend on their order."""
        if self._has_json_arguments:
            return _objects(text)[:1]
        text = " ".join(text.split())
        if text.startswith("{") and "}" in text:  # Gemma writes {a:1,b:2}.
            return sorted(re.split(r",(?=[\w-]+:)", text[1 : text.rindex("}")]))
        return sorted(_TAGGED_ARGUMENT.findall(text)) or text


def _objects(text: str) -> list[dict[str, Any]]:
    """Return the outermost JSON objects in a text."""
    found, at = [], 0
    while (at := text.find("{", at)) >= 0:
        try:
            value, at = _JSON.raw_decode(text, at)
            found.append(value)
        except (ValueError, RecursionError):
            at += 1
    return found


def call_scores(expected: list[Call], found: list[Call]) -> dict[str, float]:
    """Score whether the same tools are called, and whether with the same arguments too, in any order."""
    names = sorted(call.name for call in expected) == sorted(call.name for call in found)
    whole = names and all(expected.count(call) == found.count(call) for call in expected)
    return {"tool_name": float(names), "tool_arguments": float(whole)}
