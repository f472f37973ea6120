"""Converts records of instructions or chats, in the common dataset formats, to conversations."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from isotron.data.chat.turns import (
    THOUGHT,
    TOOL_LISTS,
    Message,
    RecordError,
    Span,
    Turn,
    TurnReader,
    as_text,
    parsed,
    roles_of,
)


class DatasetFormat(NamedTuple):
    """The required and optional columns of a dataset format."""

    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()


AROUND_A_QUESTION = ("context", "input", "history")
# The first format that matches is used.
DATASET_FORMATS = {
    "messages": DatasetFormat(("messages",)),
    "sharegpt": DatasetFormat(("conversations",)),
    "dolly": DatasetFormat(("instruction", "response"), AROUND_A_QUESTION),
    "alpaca": DatasetFormat(("instruction", "output"), AROUND_A_QUESTION),
    "completion": DatasetFormat(("prompt", "completion"), AROUND_A_QUESTION),
}
OTHER_CHAT_COLUMN = "conversation"
"""LMSYS and WildChat give their list of turns this name. A turn may use role/content or from/value."""
_SYSTEMS = ("system", "system_prompt", "system_message")
IN_ANY_FORMAT = (*_SYSTEMS, *TOOL_LISTS, "chat_template_kwargs")
CHAT_AS_TEXT = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"\s*:')
_TURN_AS_TEXT = re.compile(r'\s*\[?\s*\{\s*"(role|content|from|value)"\s*:')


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
    unlearned: dict[int, dict[str, list[Span]]] = field(default_factory=dict)
    """These are the ranges of answers that get no loss, by the message's index and key."""
    notes: set[str] = field(default_factory=set)
    """These are the keys of the source's tally under which this record counts."""


def conversation(record: dict[str, Any]) -> Conversation:
    """Convert a record, keyed by the column names in `DATASET_FORMATS`, to a conversation."""
    reader = TurnReader()
    for key in TOOL_LISTS:
        reader.add_tools(record.get(key))
    if "instruction" in record or "prompt" in record:
        turns = _asked_and_answered(record, reader)
    else:
        chat = parsed(record.get("messages", record.get("conversations")), "the chat") or []
        if not isinstance(chat, list):
            raise RecordError("the chat is not a list of turns")
        turns = reader.turns(chat)
    for key in _SYSTEMS:
        if (system := as_text(record.get(key), key)) and turns:
            if turns[0].message["role"] != "system":
                turns.insert(0, Turn({"role": "system", "content": system}))
            elif turns[0].message["content"] != system:
                reader.notes.add(f"unused:{key}")
    options = parsed(record.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise RecordError("chat_template_kwargs must be an object")
    answers = [number for number, turn in enumerate(turns) if _is_learned(turn)]
    unlearned = {number: turns[number].unlearned for number in answers if turns[number].unlearned}
    messages = [turn.message for turn in turns]
    return Conversation(messages, answers, reader.tools or None, options, unlearned, reader.notes)


def _asked_and_answered(record: dict[str, Any], reader: TurnReader) -> list[Turn]:
    """Return the turns of a record that has a prompt and an answer. Only the answer's are learned."""
    asked = unpacked(record.get("instruction", record.get("prompt")), CHAT_AS_TEXT)
    if isinstance(asked, dict) and isinstance(asked.get("messages"), list):  # As OpenAI's pairs have it.
        reader.add_tools(asked.get("tools"))
        reader.notes |= {f"unused:the prompt's {key}" for key in asked.keys() - {"messages", "tools"}}
        asked = asked["messages"]
    is_chat = isinstance(asked, list) and any(roles_of(asked))
    prompt = reader.turns(asked) if is_chat else reader.turn("user", asked, "the prompt")
    key = next(key for key in ("response", "output", "completion") if key in record)
    # After a question in plain text, an answer that is JSON text is what the model is to write.
    answer = unpacked(record[key], _TURN_AS_TEXT) if is_chat else record[key]
    listed = answer if isinstance(answer, list) else [answer]
    roles = roles_of(listed)
    is_turns = "assistant" in roles and (key == "completion" or is_chat or roles[0] == "assistant")
    rest = reader.turns(listed) if is_turns else reader.turn("assistant", answer, "the answer")
    prompt, rest = _without_repeat(prompt, rest)
    texts = (as_text(record.get(key), f"the {key}") for key in ("context", "input"))
    if (context := "\n\n".join(filter(str.strip, texts))) and prompt:
        last = prompt[-1].message
        last["context" if last["content"].strip() else "content"] = context
    prompt = _history(record.get("history"), reader) + prompt
    return [Turn(turn.message, learned=False) for turn in prompt] + rest


def unpacked(value: Any, pattern: re.Pattern[str]) -> Any:
    """Parse turns that a table holds as JSON text, and return any other value as it is."""
    if isinstance(value, str) and pattern.match(value):
        with suppress(RecordError):
            turns = parsed(value, "the turns")
            return turns if all(roles_of(turns if isinstance(turns, list) else [turns])) else value
    return value


def _without_repeat(prompt: list[Turn], rest: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """Divide an answer that is a whole chat, and so repeats its prompt, where that prompt ends."""
    asked = [turn.message for turn in prompt]
    for end in range(len(prompt), len(rest)):
        if [turn.message for turn in rest[end - len(prompt) : end]] == asked:
            return rest[:end], rest[end:]
    return prompt, rest


def _is_learned(turn: Turn) -> bool:
    """Return whether a turn is an answer of which something gets a loss."""
    message = turn.message
    if message["role"] != "assistant" or not turn.learned:
        return False
    for key in ("content", THOUGHT) if turn.unlearned else ("content",):
        text, start = message.get(key, ""), 0
        for low, high in [*sorted(turn.unlearned.get(key, [])), (len(text), len(text))]:
            if text[start:low].strip():
                return True
            start = max(start, high)
    return bool(message.get("tool_calls"))


def _history(pairs: Any, reader: TurnReader) -> list[Turn]:
    pairs = parsed(pairs, "history") or []
    if isinstance(pairs, list) and all(roles_of(pairs)):
        return reader.turns(pairs)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RecordError("history is not a list of turns, or of [question, answer] pairs")
    return [
        turn
        for asked, said in pairs
        for turn in reader.turn("user", asked, "history") + reader.turn("assistant", said, "history")
    ]
