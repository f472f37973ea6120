"""Learns from test chats how a template prompts an answer, and with which tokens it ends one."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from isotron.data.chat.formats import Conversation
from isotron.data.chat.rendering import ASKED, ASKED_AGAIN, CALL_ID, SAID, Renderer, said
from isotron.data.chat.turns import THOUGHT, Message, RecordError
from isotron.errors import InputError

_TAG = r"<[^\s<>]+>|\[/?[A-Z_]+]"
_MOST_CUES = 256
_QUESTION, _ANSWER = said("user", ASKED), said("assistant", SAID)
_CALL = {"id": CALL_ID, "type": "function", "function": {"name": SAID, "arguments": {"a": 1}}}
_CALLING = said("assistant", "") | {"tool_calls": [_CALL]}
_RESULT = said("tool", ASKED_AGAIN) | {"name": "f", "tool_call_id": CALL_ID}


class TurnFormat:
    """The text with which a template prompts an answer, and the tokens with which it ends one."""

    def __init__(self, render: Renderer, tokens: Collection[str]) -> None:
        """`tokens` are the special tokens, which the tokenizer never splits."""
        self._render, self._token = render, any_of(tokens)
        self.unit = re.compile(f"{self._token.pattern}|{_TAG}")
        """This finds the special tokens, and tags that the template's own tokenizer would have as such."""
        self._cues: dict[tuple[str, bool], list[str]] = {}
        try:
            _, shown, closing = render(Conversation([_QUESTION, _ANSWER])).partition(SAID)
        except RecordError as error:
            raise InputError(f"tokenizer.chat_template: with one question and one answer, {error}.") from None
        between = self._after_answer(_ANSWER, said("user", ASKED_AGAIN), said("assistant", "a"))
        self.is_open_ended = bool(shown and not closing.strip() and self._token.match(between.lstrip()))
        """This is true if an answer ends only with the token that opens the next turn, as in GLM."""
        if not (shown and (self.is_open_ended or self._token.search(closing))):
            raise _no_stop_token(closing)
        self.ending = self._first(between) if self.is_open_ended else self._ending(closing, between)
        self.earlier_ending = self.ending if self.ending in between else self._first(between)
        """This ends an answer before the last. It is empty if no special token does."""
        self.call_ending = self._call_ending()
        """This ends a turn that calls a tool. It is empty if that ends as any other does."""
        self.endings = list(filter(None, dict.fromkeys([self.ending, self.earlier_ending, self.call_ending])))
        inside = self._after_answer(said("assistant", ASKED_AGAIN) | {THOUGHT: SAID})
        self.stops = [token for token in self.endings if token == self.ending or token not in inside]
        """These end generation. One that also ends the reasoning inside a turn, as in gpt-oss, does not."""

    def _after_answer(self, *messages: Message) -> str:
        """Return what the template writes between SAID and ASKED_AGAIN or the end, or "" if it fails."""
        text = self._render.unless_refused(Conversation([_QUESTION, *messages]))
        return text.partition(SAID)[2].partition(ASKED_AGAIN)[0]

    def _first(self, text: str) -> str:
        return next(iter(self._token.findall(text)), "")

    def _ending(self, closing: str, between: str) -> str:
        """Return an answer's last token. Tokens that close only a whole chat are no part of the answer."""
        first = self._token.search(closing)
        assert first
        last = first
        while between.startswith(closing.rstrip()) and (following := self._token.match(closing, last.end())):
            last = following
        return last[0]

    def _call_ending(self) -> str:
        closing = self._after_answer(_CALLING)
        if self.is_open_ended:
            between = self._after_answer(_CALLING, _RESULT)
            return self._first(between[len(commonprefix([closing, between])) :])
        tokens = self._token.findall(closing)
        return tokens[-1] if tokens and not {self.ending, self.earlier_ending} & set(tokens) else ""

    def cues(self, options: dict[str, Any], after_tool: bool) -> list[str]:
        """Return the texts after which the model may have to write, the likeliest first.

        They are the generation prompt, and that with the end of the turn before it.
        """
        key = json.dumps(options, default=str) if options else "", after_tool
        if key not in self._cues:
            if len(self._cues) == _MOST_CUES:
                self._cues.clear()
            cues = self._probed_cues([_QUESTION, _CALLING, _RESULT], options) if after_tool else []
            cues += self._probed_cues([said("user", ASKED_AGAIN)], options)
            self._cues[key] = [cue for cue in dict.fromkeys(cues) if cue.strip()]
        return self._cues[key]

    def _probed_cues(self, messages: list[Message], options: dict[str, Any]) -> list[str]:
        with suppress(RecordError):
            chat = Conversation(messages, options=options)
            closed, prompt = (self._render(chat, both).partition(ASKED_AGAIN)[2] for both in (False, True))
            shared = self.in_whole_units(prompt, 0, len(commonprefix([closed, prompt])))
            last = max((unit.start() for unit in self.unit.finditer(prompt, 0, shared)), default=0)
            return [prompt[shared:], prompt[last:]]
        return []

    def in_whole_units(self, text: str, start: int, end: int) -> int:
        """Return `end`, moved back if it lies inside a special token or a tag that starts from `start` on."""
        units = self.unit.finditer(text, start, end + 128)
        return next((unit.start() for unit in units if unit.start() < end < unit.end()), end)


def _no_stop_token(closing: str) -> InputError:
    if missing := re.search(r"<[^\s<>]+>", closing):
        return InputError(
            f"tokenizer.chat_template: it ends an answer with {missing[0]}, which the tokenizer "
            "lacks. To train with it, list all its special tokens in tokenizer.add_tokens."
        )
    return InputError(
        "tokenizer.chat_template: it must write each answer and then a special token, or the model "
        "cannot learn to stop. Add {{ eos_token }}, or use tokenizer.chat_template=chatml"
    )


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    words = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, words)) or "(?!)")
