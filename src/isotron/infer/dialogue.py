"""A chat with a model, turn by turn, in the template that it was trained with."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from isotron.config import Config
from isotron.config.loading import with_template_text
from isotron.data.chat.template import Chat, for_chats
from isotron.errors import InputError, notice
from isotron.infer.generation import Sampling
from isotron.infer.loading import TrainedModel, check_loops
from isotron.infer.text import Completion, generate_texts


class Dialogue:
    """A chat with a model, which keeps the turns so far."""

    def __init__(
        self,
        model: TrainedModel,
        system: str | None = None,
        template: str | None = None,
        **sampling: Any,
    ) -> None:
        """Start a chat. `template` is as `tokenizer.chat_template`, and keywords are `Sampling`'s fields."""
        self._model = model
        self._sampling = replace(Sampling(tokens=512), **sampling)
        tokenizer = model.own_tokenizer()
        check_loops(model.decoder.arch, self._sampling.loops)
        if template:
            keys = {"tokenizer.chat_template": template, "tokenizer.add_tokens": ()}
            tokenizer = for_chats(with_template_text(Config().updated(keys)), tokenizer)[1]
        elif not tokenizer.chat_template:
            raise InputError(
                f"{model.stored.name} has no chat template, so it has not learned to chat. "
                "Use `isotron generate`, or try --template instruction."
            )
        self._chat = Chat(tokenizer)
        self._lead = [{"role": "system", "content": system}] if system else []
        self._chat.prompt_ids([*self._lead, {"role": "user", "content": "a"}])  # Some refuse a system turn.
        self.messages: list[dict] = []
        """The turns so far, without the system prompt."""

    def reset(self) -> None:
        self.messages = []

    def ask(self, text: str) -> str:
        return "".join(self.stream(text))

    def stream(self, text: str) -> Iterator[str]:
        """Yield the answer in pieces. If it is interrupted, the part so far stays in the chat."""
        model = self._model
        turns = [*self.messages, {"role": "user", "content": text}]
        sampling = replace(self._sampling, samples=1)
        context = model.stored.context
        room, skipped = max(context // 2, context - sampling.tokens), 0
        while len(ids := self._chat.prompt_ids(self._lead + turns[skipped:])) > room and turns[skipped + 1 :]:
            skipped += 2
        if skipped or len(ids) > context:
            lost = "the start of this turn" if len(ids) > context else f"the first {skipped} turns"
            notice(f"The model sees {context:,} tokens at once, and so not {lost}.")
        completion = Completion("", len(turns) // 2)
        stops = [*model.stop_ids, *self._chat.stop_ids]
        pieces = generate_texts(
            model.decoder, self._chat.tokenizer, [completion], sampling, context, stops, {"": ids}
        )
        try:
            yield from (piece for _, piece in pieces if piece)
        finally:
            self.messages = [*turns, {"role": "assistant", "content": completion.text}]
        if completion.finish_reason == "length":
            notice(f"The answer is cut at {sampling.tokens:,} tokens.")
