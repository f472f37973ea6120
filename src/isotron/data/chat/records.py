"""Renders preference pairs, labelled answers and prompts, and reads them into the token cache."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from isotron.data.chat.examples import each_record, rendered_example, stored_records, unusable_text
from isotron.data.chat.formats import CHAT_AS_TEXT, Conversation, conversation, unpacked
from isotron.data.chat.template import Chat, built_in_template
from isotron.data.chat.turns import RecordError, Span, as_text, parsed, roles_of, says_no
from isotron.data.encoding import TokenBlock
from isotron.data.readers.reading import Reading
from isotron.data.sources.listed import ListedSource
from isotron.data.tokens import TokenArray

_RECORDS_PER_BLOCK = 256
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_WRAPPED_CHAT = re.compile(r'\s*\{\s*"messages"\s*:')
_CHAT_IN_PYTHON = re.compile(r"\s*\[?\s*\{\s*'(role|content|from|value)'\s*:")
_YES = ("true", "1", "1.0", "yes", "good", "chosen", "desirable", "positive", "correct")
_OWN_FIELDS = ("prompt", "chosen", "rejected", "label", "completion", "columns")

Document = tuple[str, list[Span]]
"""This is a rendered text, with the character spans of its answer."""
_NOTHING: Document = "", []


class _Record(NamedTuple):
    """The two documents of a record, as `data.groups` describes them, and a prompt's line of notes."""

    documents: tuple[Document, Document]
    note: str = ""


def tokenized_records(listed: ListedSource, chat: Chat) -> tuple[TokenArray, dict[str, int]]:
    """Return a source's cached pairs or prompts, and its tally."""
    reading = Reading(listed.source)
    reader = _Reader(chat, reading)

    def encoded(records: list[_Record]) -> TokenBlock:
        block = chat.encode([document for record in records for document in record.documents])
        return block._replace(notes="".join(record.note for record in records).encode())

    read = reader.pair if listed.source.records == "pairs" else reader.prompt
    return stored_records(listed, chat, reading, read, encoded, _RECORDS_PER_BLOCK)


def record_texts(listed: ListedSource) -> Iterator[str]:
    """Yield the records' text without a template, to train a tokenizer on."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from texts(item)
        elif isinstance(value, str):
            yield value

    return each_record(listed, Reading(listed.source), lambda record, _: "\n".join(texts(record)))


class _Reader:
    """Renders one source's records."""

    def __init__(self, chat: Chat, reading: Reading) -> None:
        self.chat, self.reading, self.tokenizer = chat, reading, chat.tokenizer
        self.is_plain = (self.tokenizer.chat_template or "").endswith(built_in_template("plain"))

    def pair(self, record: dict[str, Any], place: str) -> _Record | None:
        """Render a pair, or return None if an answer is empty. A single answer's label decides its side."""
        asked, extras = _asked(record), _prompt_extras(record)
        answers = [_unpacked(record[key]) for key in ("chosen", "rejected") if key in record]
        if any(answer is None for answer in answers):
            raise RecordError("it lacks an answer")
        are_texts = all(isinstance(answer, str) for answer in answers)
        if are_texts and not self.is_plain and all(_SPEAKER.match(f"{asked or ''}{a}") for a in answers):
            asked, answers = None, [_as_turns(f"{asked or ''}{answer}") for answer in answers]
        if asked is None and all(isinstance(answer, str) for answer in answers):
            asked, answers = _split_shared_prompt(answers)
        if are_texts and self._is_bare(asked, extras):
            documents = [self._bare(asked, answer) for answer in answers if answer.strip()]
        else:
            chats = _chats(asked, answers, extras)
            documents = [rendered_example(self.chat, self.reading, chat) for chat in chats if chat.answers]
        if len(documents) < len(answers):
            return None
        if "label" not in record:
            return _Record((documents[0], documents[1]))
        return _Record((documents[0], _NOTHING) if _is_good(record["label"]) else (_NOTHING, documents[0]))

    def prompt(self, record: dict[str, Any], place: str) -> _Record:
        """Render a prompt. The last answer of a chat counts as the column `answer`."""
        asked, extras, columns = _asked(record), _prompt_extras(record), record["columns"]
        if not asked or (isinstance(asked, str) and not asked.strip()):
            raise RecordError("its prompt is empty")
        if isinstance(asked, str) and _SPEAKER.match(asked) and not self.is_plain:
            turns = _as_turns(asked)
            asked = turns if turns[-1]["content"] else turns[:-1]
        keeps_answer = self.reading.source.records == "answered prompts"
        answer, answered = record.get("completion") if keeps_answer else None, _NOTHING
        if self._is_bare(asked, extras):
            text, given = self._bare(asked, None)[0], asked
            answered = self._bare(asked, answer) if isinstance(answer, str) and answer.strip() else _NOTHING
        else:
            chat = conversation({"prompt": asked, "completion": answer or ""} | extras)
            messages = chat.messages[:-1]
            if messages and messages[-1]["role"] == "assistant" and not chat.answers:
                columns = {"answer": messages[-1]["content"]} | columns
                chat, messages = replace(chat, messages=messages, answers=[len(messages) - 1]), messages[:-1]
            if not messages:
                raise RecordError("its chat has no question")
            text = self.chat.prompting(replace(chat, messages=messages, answers=[]))
            given = messages if isinstance(asked, list | dict) and roles_of(messages) else asked
            self.reading.count(chat.notes)
            if keeps_answer and chat.answers and chat.messages[-1]["content"].strip():
                answered = rendered_example(self.chat, self.reading, chat)
        if why := unusable_text(self.tokenizer, text):
            raise RecordError(why)
        if named := self.reading.source.answer_key:
            columns = columns | {"answer": record["completion"], named: record["completion"]}
        note = json.dumps({"prompt": given, "columns": columns}, default=str, sort_keys=True)
        return _Record(((text, []), answered), f"{place}\t{note}\n")

    def _is_bare(self, asked: Any, extras: dict[str, Any]) -> bool:
        """Say whether a prompt gets no template, because there is none or because it has had one."""
        if not isinstance(asked, str):
            return False
        return bool(self.tokenizer.controls.match(asked)) or (self.is_plain and not any(extras.values()))

    def _bare(self, asked: str, answer: str | None) -> Document:
        """Join texts as they are. An answer ends with the end-of-turn token."""
        bos = self.tokenizer.named_tokens.get("bos_token", "") if self.tokenizer.start_ids else ""
        asked, stops = bos + asked.removeprefix(bos), tuple(self.chat.spans.stops)
        if not asked:
            raise RecordError("its prompt is empty")
        if answer is None:
            return asked, []
        text = asked + (answer.rstrip() if answer.rstrip().endswith(stops) else answer + stops[0])
        if why := unusable_text(self.tokenizer, text):
            raise RecordError(why)
        return text, [(len(asked), len(text))]


def _unpacked(value: Any) -> Any:
    """Parse turns that a table holds as text: JSON, or Python's notation, in which pandas writes a list."""
    if not (isinstance(value, str) and _CHAT_IN_PYTHON.match(value)):
        return unpacked(value, CHAT_AS_TEXT)
    try:
        return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise RecordError(
            "its turns are in Python's notation, and cannot be read. Save them as JSON"
        ) from None


def _asked(record: dict[str, Any]) -> Any:
    asked = _unpacked(record.get("prompt"))
    return parsed(asked, "the prompt") if isinstance(asked, str) and _WRAPPED_CHAT.match(asked) else asked


def _prompt_extras(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that accompany a prompt, such as its system text, history and tools."""
    return {key: value for key, value in record.items() if key not in _OWN_FIELDS}


def _is_good(label: Any) -> bool:
    if not says_no(label) and str(label).strip().lower() not in _YES:
        raise RecordError(
            f"its label is {as_text(label, 'the label')[:40] or 'missing'}, and not true or false"
        )
    return not says_no(label)


def _as_turns(text: str) -> list[dict[str, str]]:
    """Read a dialogue in the form of Anthropic's HH-RLHF."""
    _, *parts = _SPEAKER.split(text)
    return [
        {"role": role, "content": said.strip()} for role, said in zip(parts[::2], parts[1::2], strict=True)
    ]


def _split_shared_prompt(texts: list[str]) -> tuple[str, list[str]]:
    """Split whole texts into answers and their shared prompt, which ends with `Assistant:` or a word."""
    common = commonprefix(texts) if len(texts) > 1 or _SPEAKER.match(texts[0]) else ""
    cues = [match.end(1) + 1 for match in _SPEAKER.finditer(common) if match[1] == "Assistant"]
    ends = cues or [match.start() for match in re.finditer(r"(?<=\S)\s", common)]
    if not ends:
        raise RecordError("it has no prompt, and its answers do not start with one")
    return common[: ends[-1]], [text[ends[-1] :] for text in texts]


def _chats(asked: Any, answers: list[Any], extras: dict[str, Any]) -> list[Conversation]:
    """Return a chat for each answer. Whole chats share their leading turns as the prompt."""
    are_whole = all(
        isinstance(answer, list) and roles_of(answer[:1]) in (["user"], ["system"]) for answer in answers
    )
    if not are_whole:
        if not asked:
            raise RecordError("it has no prompt, and its answers do not start with one")
        return [conversation({"prompt": asked, "completion": answer} | extras) for answer in answers]
    chats = [conversation({"messages": answer} | extras) for answer in answers]
    first, second = chats[0].messages, chats[-1].messages
    differing = (turn for turn, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    shared = next(differing, min(len(first), len(second)) - (len(first) == len(second)))
    if any(
        chat.messages[shared]["role"] in ("user", "system")
        for chat in chats
        if shared < min(len(first), len(second)) - 1
    ):
        raise RecordError("its two chats have different prompts")
    return [replace(chat, answers=[turn for turn in chat.answers if turn >= shared]) for chat in chats]
