"""Converts records of instructions or chats, in the common dataset formats, to conversations."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Message = dict[str, Any]


class DatasetFormat(NamedTuple):
    """The required and optional columns of a dataset format."""

    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()


_AROUND_A_QUESTION = ("context", "input", "history")
# The first format that matches is used.
DATASET_FORMATS = {
    "messages": DatasetFormat(("messages",)),
    "sharegpt": DatasetFormat(("conversations",)),
    "dolly": DatasetFormat(("instruction", "response"), _AROUND_A_QUESTION),
    "alpaca": DatasetFormat(("instruction", "output"), _AROUND_A_QUESTION),
    "completion": DatasetFormat(("prompt", "completion"), _AROUND_A_QUESTION),
}
OTHER_CHAT_COLUMN = "conversation"
"""LMSYS and WildChat give their list of turns this name. A turn may use role/content or from/value."""
IN_ANY_FORMAT = ("system", "tools", "chat_template_kwargs")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_NO = ("0", "0.0", "false")
CHAT_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:')
_PASSED_ON = ("name", "tool_call_id", "reasoning_content", "thinking")


class RecordError(Exception):
    """A record does not fit its dataset format or the chat template. The message says why."""


@dataclass(frozen=True)
class Conversation:
    """One chat, with the answers to train on and the template's other inputs."""

    messages: list[Message]
    """These are in the form that chat templates take. A user's message may also have a `context`."""
    answers: list[int] = field(default_factory=list)
    """These are the indices of the messages that the loss covers."""
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """These are further variables for the template."""


def conversation(record: dict[str, Any]) -> Conversation:
    """Convert a record, keyed by the column names in `DATASET_FORMATS`, to a conversation."""
    if "instruction" in record or "prompt" in record:
        prompt = _prompt(record)
        answer = next(record[key] for key in ("response", "output", "completion") if key in record)
        rest = _turns(answer, "assistant")
    else:
        prompt = []
        rest = _turns(_parsed(record.get("messages", record.get("conversations")), "the chat") or [])
    system, messages = _text(record.get("system"), "system"), prompt + rest
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    answers = [
        number
        for number, message in enumerate(messages)
        if message.pop("learned", True) and number >= len(messages) - len(rest) and _is_answer(message)
    ]
    tools = _parsed(record.get("tools"), "tools")
    options = _parsed(record.get("chat_template_kwargs"), "options")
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
    pairs = _parsed(pairs, "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RecordError("history is not a list of [question, answer] pairs")
    return [turn for asked, said in pairs for turn in _turns(asked, "user") + _turns(said, "assistant")]


def _turns(value: Any, role: str | None = None) -> list[Message]:
    """Parse a list of turns. If `role` is given, a plain text is accepted as one turn."""
    if isinstance(value, str) and CHAT_AS_TEXT.match(value):
        with suppress(RecordError):
            return _turns(_parsed(value, "the turns"))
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
    if calls := _parsed(calls, f"the tool call of turn {number}"):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, number) for call in listed]
    return message | {"learned": not any(str(turn.get(key)).lower() in _NO for key in ("weight", "train"))}


def _call(call: Any, number: int) -> dict[str, Any]:
    """Normalize a tool call. Templates expect its arguments as an object, and OpenAI gives JSON text."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError(f"a tool call of turn {number} has no name")
    arguments = _parsed(function.get("arguments"), f"the arguments in turn {number}") or {}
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


def _parsed(value: Any, what: str) -> Any:
    """Parse a string as JSON, since tabular files hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise RecordError(f"{what} cannot be read as JSON") from None
