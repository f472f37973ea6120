"""Finds the spans of a rendered chat that the loss covers, and what of the chat its template leaves out.

The chat is rendered a second time with numbered marks in its texts, which show where each of them lands.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Literal, NamedTuple

from isotron.data.chat.formats import Conversation
from isotron.data.chat.probing import TurnFormat, any_of
from isotron.data.chat.rendering import Renderer
from isotron.data.chat.turns import THINK_BLOCK, THOUGHT, Message, RecordError, Span, as_json

# Digits pass unchanged through every filter that templates use.
_STAMP = "58203917466104"
_MARK = re.compile(rf"{_STAMP}(\d{{8}})")
# Templates look for tags and switches, such as <tool_response> and /nothink, so no mark goes into one.
_FIRST_WORD = re.compile(r"(?<![</|\w])\w")
_LEFT_OUT = {
    "system": "dropped:the system text",
    "user": "dropped:a user's turn",
    "tool": "dropped:a tool's result",
    "assistant": "dropped:an answer",
    "call": "dropped:a tool call",
    "thought": "thoughtless",
}


class Rendered(NamedTuple):
    """A chat as text, with the character spans that the loss covers."""

    text: str
    spans: list[Span]
    notes: set[str]
    """These are the keys of the source's tally for what the template has left out."""


@dataclass
class _Piece:
    """A text of a message, and where it is found in the rendering."""

    turn: int
    kind: Literal["system", "user", "tool", "assistant", "thought", "call"]
    text: str
    lead: str = ""
    """This is what the message has before the text, such as blanks or `<think>`."""
    holes: tuple[Span, ...] = ()
    """These are the ranges of the text that get no loss."""
    start: int | None = None
    end: int | None = None

    @property
    def is_written(self) -> bool:
        """Return whether the model writes this piece, as opposed to the user or a tool."""
        return self.kind in ("assistant", "thought", "call")

    @property
    def bounds(self) -> Span:
        places = [place for place in (self.start, self.end) if place is not None]
        return places[0], places[-1]


class Spans:
    """A callable that renders a chat, and finds the character spans that the model writes."""

    def __init__(self, render: Renderer, tokens: Collection[str]) -> None:
        """`tokens` are the special tokens, which the tokenizer never splits."""
        self._render, self._format = render, TurnFormat(render, tokens)
        self.stops = self._format.stops
        """These are the tokens that end a turn."""
        self._call_ending = any_of([self._format.call_ending])
        self._ending = any_of(self._format.endings)
        if not self._format.is_open_ended:  # DeepSeek-R1 closes the turn only after two calls or more.
            call, unit = self._call_ending.pattern, self._format.unit.pattern
            closed = f"(?:{call})(?:{unit})?{re.escape(self._format.ending)}"
            self._ending = re.compile(f"{closed}|{self._ending.pattern}")

    def __call__(self, chat: Conversation) -> Rendered:
        text = self._render(chat)
        pieces = self._located(chat, text, True) or self._located(chat, text, False)
        if not pieces:
            raise RecordError("its answers cannot be found in what the chat template makes of it")
        calls = [piece for piece in pieces if piece.kind == "call"]
        if {call.turn for call in calls} - {call.turn for call in calls if call.start is not None}:
            raise RecordError("the chat template leaves out its tool calls (the template chatml has them)")
        notes = self._left_out(chat, text, pieces)
        tags = tagged_spans(self._render, chat, text)
        if self._format.is_open_ended and (last := chat.messages[-1])["role"] == "assistant":
            text += (last.get("tool_calls") and self._format.call_ending) or self._format.ending
        shown = sorted((p for p in pieces if (p.start, p.end) != (None, None)), key=lambda p: p.bounds)
        spans, end, answers = list[Span](), 0, set(chat.answers)
        for low, high in self._stretches(text, shown):
            before, first = shown[low - 1] if low else None, shown[low]
            start = self._start(chat, text, end, before, first, tags)
            end = self._end(text, shown[high - 1], shown[high] if high < len(shown) else None)
            if first.turn in answers:
                spans += _without_holes(start, end, shown[low:high])
        return Rendered(text, spans, notes)

    def _located(self, chat: Conversation, text: str, with_prompts: bool) -> list[_Piece]:
        """Return the chat's pieces with their places, or none if the marks change what the template does."""
        pieces: list[_Piece] = []
        messages = [
            _marked_answer(message, turn, chat.unlearned.get(turn, {}), pieces)
            if message["role"] == "assistant"
            else _marked_prompt(message, turn, pieces if with_prompts else None)
            for turn, message in enumerate(chat.messages)
        ]
        try:
            plain, marks = unmarked(self._render(replace(chat, messages=messages)))
        except RecordError:
            return []
        # Only a mark's first occurrence counts: a tool's result may repeat the tool's name.
        places = dict(reversed(marks))
        for number, piece in enumerate(pieces):
            piece.start, piece.end = places.get(2 * number), places.get(2 * number + 1)
        return pieces if plain == text else []

    def _stretches(self, text: str, shown: list[_Piece]) -> Iterator[Span]:
        """Yield the ranges of pieces that the model writes in one go. Gemma 4 has results inside a turn."""
        low = 0
        for high, (piece, following) in enumerate(zip(shown, [*shown[1:], None], strict=False), 1):
            goes_on = following and following.turn == piece.turn
            if following and goes_on and piece.kind == "call" and following.kind != "call":
                goes_on = not self._call_ending.search(text, piece.bounds[1], following.bounds[0])
            if not goes_on:
                if piece.is_written:
                    yield low, high
                low = high

    def _start(
        self,
        chat: Conversation,
        text: str,
        earliest: int,
        before: _Piece | None,
        first: _Piece,
        tags: list[Span],
    ) -> int:
        """Return where the model starts to write: after as much of the generation prompt as is there."""
        anchor = first.bounds[0]
        # After a prompt whose end is known, the first cue opens the turn. Otherwise, one may be quoted.
        is_adjacent = False
        if before and before.kind in ("user", "tool"):
            is_adjacent = before.turn == first.turn - 1 and text.startswith(before.text, before.bounds[0])
            earliest = max(earliest, before.bounds[0] + is_adjacent * len(before.text))
        opened = [low for low, _ in tags[bisect_left(tags, (earliest,)) : bisect_left(tags, (anchor + 1,))]]
        previous = chat.messages[first.turn - 1]["role"] if first.turn else None
        after_tool = previous == "tool" or bool(before and before.kind in ("tool", "call"))
        for cue in self._format.cues(chat.options, after_tool):
            if found := list(self._matches(text, cue, earliest, anchor)):
                longest = max(high - low for low, high in found)
                ends = [high for low, high in found if high - low == longest]
                end = ends[0 if is_adjacent else -1]
                # Tags decide, unless they enclose special tokens of the prompt, or only leave out a blank.
                if opened and not (
                    self._format.unit.search(text, opened[0], end) or text[end : opened[0]].isspace()
                ):
                    return opened[0]
                return end
        if opened:
            return opened[0]
        if first.start is None:
            return earliest
        if first.kind == "call":
            return earliest if is_adjacent or (before and before.is_written) else anchor
        return anchor - len(first.lead) if text.endswith(first.lead, earliest, anchor) else anchor

    def _matches(self, text: str, cue: str, low: int, high: int) -> Iterator[Span]:
        """Yield each place where the cue starts, with the end of as much of it as follows there."""
        cue = cue.lstrip()
        head = (self._format.unit.match(cue) or cue.split())[0]
        while (at := text.find(head, low, high)) >= 0:
            shared = len(commonprefix([cue, text[at : min(high, at + len(cue))]]))
            yield at, self._format.in_whole_units(text, at, at + shared)
            low = at + len(head)

    def _end(self, text: str, last: _Piece, following: _Piece | None) -> int:
        """Return the end of the token that ends a turn, or of the turn's text if none does."""
        end, limit = last.bounds[1], following.bounds[0] if following else len(text)
        is_closed = self._format.earlier_ending or last.kind == "call" or not following
        stop = self._ending.search(text, end, limit) if is_closed else None
        return stop.end() if stop else end

    def _left_out(self, chat: Conversation, text: str, pieces: list[_Piece]) -> set[str]:
        notes = {_LEFT_OUT[piece.kind] for piece in pieces if piece.start is None}
        for piece in pieces:
            if piece.start is not None and not text.startswith(piece.text, piece.start):
                escaped = (as_json(piece.text)[1:-1], json.dumps(piece.text)[1:-1])
                notes |= set() if text.startswith(escaped, piece.start) else {"rewritten"}
        if chat.tools and self._render.unless_refused(replace(chat, tools=None)) == text:
            notes.add("toolless")
        notes |= {f"dropped:the option {key}" for key in chat.options if key not in self._render.source}
        for what, without in (("a turn's name", _without_name), ("the ids of tool calls", _without_ids)):
            bare = list(map(without, chat.messages))
            if bare != chat.messages and self._render.unless_refused(replace(chat, messages=bare)) == text:
                notes.add(f"dropped:{what}")
        return notes


def _without_name(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "name"}


def _without_ids(message: Message) -> Message:
    bare = {key: value for key, value in message.items() if key != "tool_call_id"}
    if calls := message.get("tool_calls"):
        bare["tool_calls"] = [{key: value for key, value in call.items() if key != "id"} for call in calls]
    return bare


def _marked_prompt(message: Message, turn: int, pieces: list[_Piece] | None) -> Message:
    marked = dict(message)
    for key in ("content", "context"):
        if pieces is not None and (word := _FIRST_WORD.search(text := message.get(key, ""))):
            marked[key] = text[: word.start()] + mark(2 * len(pieces)) + text[word.start() :]
            pieces.append(_Piece(turn, message["role"], text[word.start() :].rstrip()))
    return marked


def _marked_answer(
    message: Message, turn: int, unlearned: dict[str, list[Span]], pieces: list[_Piece]
) -> Message:
    """Mark an answer's reasoning, text and calls. Marks go inside outer whitespace, which templates trim."""

    def marked(key: str, ranges: list[tuple[Literal["thought", "assistant"], Span]]) -> str:
        text, parts, done = message[key], [], 0
        for kind, (low, high) in ranges:
            if core := text[low:high].strip():
                at, number = text.index(core, low), 2 * len(pieces)
                holes = tuple((a - at, b - at) for a, b in sorted(unlearned.get(key, ())))
                pieces.append(_Piece(turn, kind, core, text[done:at], holes))
                parts += [text[done:at], mark(number), core, mark(number + 1)]
                done = at + len(core)
        return "".join([*parts, text[done:]])

    result, content = dict(message), message["content"]
    if THOUGHT in message:
        result[THOUGHT] = marked(THOUGHT, [("thought", (0, len(message[THOUGHT])))])
    if block := THINK_BLOCK.match(content):
        result["content"] = marked(
            "content", [("thought", block.span(1)), ("assistant", (block.end(), len(content)))]
        )
    else:
        result["content"] = marked("content", [("assistant", (0, len(content)))])
    if calls := message.get("tool_calls"):
        result["tool_calls"] = []
        for call in calls:
            name = call["function"]["name"]
            result["tool_calls"].append(
                call | {"function": call["function"] | {"name": mark(2 * len(pieces)) + name}}
            )
            pieces.append(_Piece(turn, "call", name))
    return result


def _without_holes(start: int, end: int, pieces: list[_Piece]) -> Iterator[Span]:
    for piece in (piece for piece in pieces if piece.holes):
        low, high = piece.bounds
        if high - low != len(piece.text):
            raise RecordError("the chat template rewrites an answer of which only a part is to be learned")
        for a, b in piece.holes:
            if (a := max(0, a)) < (b := min(b, len(piece.text))):
                if start < low + a:
                    yield start, low + a
                start = max(start, low + b)
    if start < end:
        yield start, end


def tagged_spans(render: Renderer, chat: Conversation, text: str) -> list[Span]:
    """Return the spans that the template's `generation` tags enclose."""
    if not render.has_tags:
        return []
    plain, marks = unmarked(render(chat, tags=(mark(0), mark(1))))
    places = [place for _, place in marks] if plain == text else []
    return list(zip(places[::2], places[1::2], strict=False))


def mark(number: int) -> str:
    return f"{_STAMP}{number:08d}"


def unmarked(text: str) -> tuple[str, list[tuple[int, int]]]:
    """Return the text without its marks, and each mark's number and offset in that text."""
    marks = enumerate(_MARK.finditer(text))
    return _MARK.sub("", text), [(int(m[1]), m.start() - n * len(m[0])) for n, m in marks]
