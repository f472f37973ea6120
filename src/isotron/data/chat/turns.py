"""Converts the turns of a chat, in the common spellings, to the messages that chat templates take."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Span = tuple[int, int]

THOUGHT = "reasoning_content"
"""This is the key of a message's reasoning, whatever its record calls it."""
THINK_BLOCK = re.compile(r"\s*(?:<think>)?(.*?)</think>", re.DOTALL)
LOSS_FLAGS = (
    *("weight", "loss_weight", "loss_scale", "loss", "train", "training", "trainable", "label"),
    *("loss_mask", "step_loss_mask", "kto_tag", "correct", "is_correct"),
)
"""A turn or a part of it is not learned if one of these is false or zero."""
TOOL_LISTS = ("tools", "functions", "available_tools")

_CALLERS = ("function_call", "tool_call", "tool_calls", "tool_use", "function_calls")
_RESULTS = ("tool_result", "tool_response", "function_response", "function_result", "function_call_output")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(_CALLERS, "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "environment", *_RESULTS), "tool"),
}
_THOUGHTS = (THOUGHT, "reasoning", "thinking", "thought", "thoughts", "think", "reasoning_text", "analysis")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# Gemini and Bedrock give a part no type, and wrap it in one of these keys.
_WRAPPED_PARTS = {
    **dict.fromkeys(("functioncall", "function_call", "tooluse"), "tool_call"),
    **dict.fromkeys(("functionresponse", "function_response", "toolresult"), "tool_result"),
}
_MEDIA = re.compile(r"(input_|output_)?(image|audio|video|file|document)(_url)?")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params", "kwargs")
_CALL_IDS = ("tool_call_id", "tool_use_id", "tooluseid", "call_id")
_CALL_TAGS = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_NO = ("false", "no", "bad", "rejected", "undesirable", "negative", "incorrect", "wrong")


class RecordError(Exception):
    """A record does not fit its dataset format or the chat template. The message says why."""


@dataclass
class Turn:
    """A message, and which parts of it get a loss if it is an answer."""

    message: Message
    learned: bool = True
    unlearned: dict[str, list[Span]] = field(default_factory=dict)
    """These are the ranges of the content and of the reasoning that get no loss, by their keys."""

    def add(self, key: str, text: str, learned: bool = True) -> None:
        before = self.message.get(key, "")
        if text:
            self.message[key] = before + text
            if not learned:
                self.unlearned.setdefault(key, []).append((len(before), len(before) + len(text)))


class _Fields:
    """An object's fields, in any letter case. Those that are never taken are the unused ones."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.left = {str(key).strip().lower(): value for key, value in values.items() if value is not None}

    def take(self, *keys: str) -> Any:
        """Remove and return the first of these fields that is not empty, and remove its duplicates."""
        present = [key for key in dict.fromkeys(keys) if key in self.left]
        value = next((self.left[key] for key in present if self.left[key] != ""), "" if present else None)
        for key in present:
            if self.left[key] in (value, ""):
                del self.left[key]
        return value


class TurnReader:
    """A reader of one record's turns, which collects their tool definitions and warnings."""

    def __init__(self) -> None:
        self.tools: list[Any] = []
        self.notes: set[str] = set()
        """These are keys of the source's tally."""

    def turn(self, role: str, content: Any, what: str) -> list[Turn]:
        """Return the turn that a column such as `prompt` or `output` holds."""
        turn = Turn({"role": role, "content": "[]" if content == [] else ""})
        return [*self._add_content(turn, content, what), turn]

    def turns(self, values: list[Any]) -> list[Turn]:
        turns: list[Turn] = []
        for number, value in enumerate(values, 1):
            self._read(value, f"turn {number}", turns)
        return turns

    def add_tools(self, listed: Any) -> None:
        """Add tool definitions in OpenAI's form, in which each is wrapped as a `function`."""
        listed = parsed(listed, "tools") or []
        if not isinstance(listed, list | dict):
            raise RecordError("tools must be a list")
        for tool in listed if isinstance(listed, list) else [listed]:
            tool = parsed(tool, "a tool") if str(tool).lstrip().startswith("{") else tool
            if isinstance(tool, dict) and "name" in tool and "function" not in tool:
                bare = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
                names = {"input_schema": "parameters", "inputSchema": "parameters"}
                tool = {"type": "function", "function": {names.get(key, key): bare[key] for key in bare}}
            if tool not in self.tools:
                self.tools.append(tool)
                self._note_nulls(tool)

    def _read(self, value: Any, where: str, turns: list[Turn]) -> None:
        if not isinstance(value, dict):
            raise RecordError(f"{where} is not an object with a role and a content")
        fields = _Fields(value)
        speaker = str(fields.take("role", "from", "speaker") or fields.take("type")).strip().lower()
        if speaker not in _ROLES:
            raise RecordError(f"the role of {where} is {speaker[:40]!r}, not system, user, assistant or tool")
        role = _ROLES[speaker]
        turn = Turn({"role": role, "content": ""}, self._is_learned(fields, role))
        content = fields.take("content", "value", "parts", "output")
        calls = fields.take("tool_calls", "function_call", "function_calls", "tool_call")
        for key in TOOL_LISTS:
            self.add_tools(fields.take(key))
        if role == "assistant":
            turn.add(THOUGHT, as_text(fields.take(*_THOUGHTS), f"the reasoning of {where}"))
        if speaker in _CALLERS:
            if content is None and not calls:  # The turn itself is the call.
                content, fields.left = fields.left, {}
            self._add_calls(turn, self._after_thought(turn, content) or calls, where)
        else:
            if content is None and not calls and THOUGHT not in turn.message and fields.left:
                raise RecordError(f"{where} has no content")
            results = self._add_content(turn, content, where)
            self._add_calls(turn, calls, where)
            turns += results
            if results and not turn.message["content"]:
                self._note_unused(fields, "a turn's")
                return
        for key, spellings in (("name", ["name"]), ("tool_call_id", _CALL_IDS)):
            turn.add(key, as_text(fields.take(*spellings), f"{key} of {where}"))
        self._add_ranges(turn, fields.take("train_detail", "training_detail"), where)
        self._note_unused(fields, "a turn's")
        last = turns[-1] if turns and speaker in _CALLERS and THOUGHT not in turn.message else None
        if last and last.message["role"] == "assistant" and last.learned == turn.learned:
            last.message.setdefault("tool_calls", []).extend(turn.message.get("tool_calls", []))
        else:
            turns.append(turn)

    def _is_learned(self, fields: _Fields, role: str) -> bool:
        flags = {key: fields.take(key) for key in LOSS_FLAGS if key in fields.left}
        masked = str(fields.take("masked", "mask") or False)
        if masked.lower() in ("true", "yes", "1", "1.0") or any(map(says_no, flags.values())):
            return False
        if not says_no(masked):
            self.notes.add("unused:a turn's mask")
        for key, value in flags.items():
            if role != "assistant" or str(value).lower() not in ("1", "1.0", "true"):
                self.notes.add(f"unused:a turn's {key}")
        return True

    def _after_thought(self, turn: Turn, calls: Any) -> Any:
        """Return the tool calls in a turn's text. Any reasoning before them is moved into the turn."""
        if not isinstance(calls, str) or calls.lstrip().startswith(("{", "[")):
            return calls
        if thought := THINK_BLOCK.match(calls):
            turn.add(THOUGHT, thought[1].strip())
            calls = calls[thought.end() :]
        return calls if _CALL_TAGS.sub("", calls).strip() else _CALL_TAGS.findall(calls)

    def _add_content(self, turn: Turn, content: Any, where: str) -> list[Turn]:
        """Add a text or a list of parts to a turn. Parts that are tools' results are returned as turns."""
        results: list[Turn] = []
        if not _are_parts(content):
            is_blank = content == [] and turn.message["role"] != "tool"
            turn.add("content", "" if is_blank else as_text(content, where))
            return results
        role = turn.message["role"]
        for part in content:
            fields = _Fields({"text": part} if isinstance(part, str) else _with_type(part))
            kind = str(fields.take("type") or ("thinking" if "thinking" in fields.left else "text")).lower()
            learned = self._is_learned(fields, role)
            if kind in _CALLERS:
                self._add_calls(turn, fields.take("value", "content", "tool_call") or fields.left, where)
                turn.learned &= learned
            elif kind in _RESULTS:
                self._read(
                    fields.left | {"role": "tool", "content": fields.left.get("content", "")}, where, results
                )
            elif kind in _TEXT_PARTS or (kind in _THOUGHTS and role == "assistant"):
                text = as_text(fields.take("text", "value", "content", kind), where)
                turn.add("content" if kind in _TEXT_PARTS else THOUGHT, text, learned)
                self._note_unused(fields, "a content part's")
            elif _MEDIA.fullmatch(kind):
                raise RecordError(f"{where} is not text, since it has a part of the type {kind}")
            else:
                self.notes.add(f"unused:a content part of the type {kind[:40]}")
        return results

    def _add_ranges(self, turn: Turn, ranges: Any, where: str) -> None:
        """Take the loss off the ranges that axolotl's format flags. Their ends are inclusive."""
        try:
            for one in parsed(ranges, f"the ranges of {where}") or ():
                if not self._is_learned(_Fields(one), turn.message["role"]):
                    span = int(one["begin_offset"]), int(one["end_offset"]) + 1
                    turn.unlearned.setdefault("content", []).append(span)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise RecordError(f"a range of {where} has no begin_offset or end_offset") from None

    def _add_calls(self, turn: Turn, calls: Any, where: str) -> None:
        calls = parsed(calls, f"the tool call of {where}") or []
        for call in calls if isinstance(calls, list) else [calls]:
            call = parsed(call, f"a tool call of {where}")
            outer = _Fields(call if isinstance(call, dict) else {})
            wrapped = parsed(outer.take("function"), f"a tool call of {where}")
            function = _Fields(wrapped) if isinstance(wrapped, dict) else outer
            if not isinstance(name := function.take("name", "tool_name", "tool"), str):
                raise RecordError(f"a tool call of {where} has no name")
            # Templates expect an object. OpenAI gives JSON text, which some exports encode once more.
            arguments = parsed(function.take(*_ARGUMENTS), f"the arguments in {where}")
            with suppress(RecordError):
                while isinstance(arguments, str):
                    arguments = parsed(arguments, "")
            named = {"id": given} if (given := outer.take(*_CALL_IDS) or outer.take("id")) else {}
            turn.message.setdefault("tool_calls", []).append(
                named | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
            )
            turn.learned &= self._is_learned(outer, "assistant")
            outer.take("type")
            self._note_nulls(arguments)
            self._note_unused(outer, "a tool call's")
            self._note_unused(function, "a tool call's")

    def _note_unused(self, fields: _Fields, owner: str) -> None:
        self.notes |= {
            f"unused:{owner} {key}" for key, value in fields.left.items() if value not in ("", [], {})
        }

    def _note_nulls(self, value: Any) -> None:
        if isinstance(value, dict) and None in value.values():
            self.notes.add("nulls")
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._note_nulls(item)


def says_no(flag: Any) -> bool:
    """Return whether a flag, a label or a weight is false, zero or negative, also as a table's text."""
    try:
        return float(flag) <= 0
    except (TypeError, ValueError, OverflowError):
        return str(flag).strip().lower() in _NO


def roles_of(values: Iterable[Any]) -> list[str | None]:
    """Return the role of each value, or None for one that is no turn."""
    fields = (_Fields(value if isinstance(value, dict) else {}) for value in values)
    return [_ROLES.get(str(one.take("role", "from", "speaker")).strip().lower()) for one in fields]


def _with_type(part: dict[str, Any]) -> dict[str, Any]:
    """Return a content part that one of `_WRAPPED_PARTS` wraps in the usual form, and any other as it is."""
    fields = _Fields(part)
    key = next((key for key in _WRAPPED_PARTS if isinstance(fields.left.get(key), dict)), None)
    if key is None or "type" in fields.left:
        return part
    inner = _Fields(fields.take(key))
    result = {"content": inner.take("response", "content")} if _WRAPPED_PARTS[key] == "tool_result" else {}
    return fields.left | inner.left | result | {"type": _WRAPPED_PARTS[key]}


def _are_parts(content: Any) -> bool:
    """Return whether a list holds content parts. Any other list is an answer or a result in JSON."""

    def is_part(part: Any) -> bool:
        fields = _Fields(_with_type(part) if isinstance(part, dict) else {}).left
        kind = str(fields.get("type")).lower()
        if kind in (*_TEXT_PARTS, *_THOUGHTS, *_CALLERS, *_RESULTS) or _MEDIA.fullmatch(kind):
            return True
        return fields.keys() - set(LOSS_FLAGS) in ({"text"}, {"thinking"})

    return (
        isinstance(content, list)
        and any(map(is_part, content))
        and all(isinstance(p, dict | str) for p in content)
    )


def as_text(value: Any, what: str) -> str:
    """Return a value as text. An object or a list becomes JSON, unless it is a list of text parts."""
    if _are_parts(value) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in value
    ):
        return "".join(part["text"] for part in value)
    if isinstance(value, bytes):
        raise RecordError(f"{what} is not text")
    if isinstance(value, bool | list | dict):
        return as_json(value)
    return "" if value is None or value != value else str(value)  # NaN is a table's empty cell.


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def parsed(value: Any, what: str) -> Any:
    """Parse a string as JSON, since tabular files hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise RecordError(f"{what} cannot be read as JSON") from None
