"""Converts a tokenizer to GGUF metadata. llama.cpp has its own pre-tokenizers, so only known kinds fit."""

import re
from contextlib import suppress
from typing import Any

import tokenizers
from gguf import TokenType

from isotron.data import Tokenizer
from isotron.data.chat.template import Chat, built_in_template
from isotron.data.spelling import BYTE_TOKEN, only_splits, steps
from isotron.data.vocabulary import MARKS_PATTERN, QWEN_PATTERN
from isotron.errors import InputError, notice, some

_LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K_PATTERN = "|".join(
    [
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
# The steps of each supported pre-tokenizer, and llama.cpp's name for it.
_SPLITTERS = {
    ("ByteLevel with its pattern",): "gpt-2",
    ("Digits", "ByteLevel with its pattern"): "smollm",
    (QWEN_PATTERN, "ByteLevel"): "qwen2",
    (MARKS_PATTERN, "ByteLevel"): "qwen35",
    (_LLAMA3_PATTERN, "ByteLevel"): "llama-bpe",
    (_O200K_PATTERN, "ByteLevel"): "gpt-4o",
}
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_SHORT_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>' + '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def describe(tokenizer: Tokenizer, size: int, stop_ids: list[int]) -> dict[str, Any]:
    """Return the values for the GGUF writer's `add_` methods, with the vocabulary padded to `size` ids."""
    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [TokenType.UNUSED] * size
    for token, index in tokenizer.vocabulary.items():
        tokens[index], kinds[index] = token, TokenType.NORMAL
    for added in tokenizer.definition.get("added_tokens", []):
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        kinds[tokenizer.vocabulary[added["content"]]] = kind
    if tokenizer.is_characters:
        values = _characters(tokens, kinds)
    elif tokenizer.spelling.is_byte_level:
        values = _byte_level(tokenizer)
    else:
        values = _sentencepiece(tokenizer, tokens, kinds)
    start = tokenizer.encode_prompt("")
    first = tokenizer.special_id("bos_token")
    # llama.cpp gives a template the first stop token as its eos_token.
    ending = tokenizer.vocabulary.get(tokenizer.named_tokens.get("eos_token", ""))
    stop_ids = sorted(stop_ids, key=lambda token: token != ending)
    special = {
        "bos_token_id": next(i for i in (*start, first, tokenizer.separator_id, 0) if i is not None),
        "pad_token_id": tokenizer.special_id("pad_token"),
        "chat_template": _templates(tokenizer.chat_template),
        "eos_token_ids": stop_ids or None,
        **dict(zip(_STOP_KEYS, stop_ids, strict=False)),
    }
    if not stop_ids and values["tokenizer_model"] != "rwkv":
        notice("The model has no stop token, so llama.cpp picks one. Run it with --ignore-eos.")
    if more := [tokens[index] for index in stop_ids[len(_STOP_KEYS) :]]:
        notice(
            f"GGUF holds three stop tokens, so llama.cpp may not stop at {some(more, 8)}. "
            "Give the rest as stop strings, with --special so that they are seen."
        )
    added = tokenizer.definition.get("added_tokens", [])
    odd = [one["content"] for one in added if one["lstrip"] or one["rstrip"] or one["single_word"]]
    if odd and not _strips_as_phi3(tokenizer):
        notice(
            f"GGUF has no lstrip, rstrip or single_word, so llama.cpp may give other ids beside {some(odd)}."
        )
    if start and tokenizer.chat_template:  # A chat has a start token only if its template writes one.
        with suppress(InputError):  # The Modelfile's note reports a template that cannot be rendered.
            asked = Chat(tokenizer).prompt_ids([{"role": "user", "content": "a"}])
            start = start if asked[: len(start)] == start else []
    lists = {"token_list": tokens, "token_types": kinds, "add_bos_token": bool(start), "add_eos_token": False}
    return values | lists | {key: value for key, value in special.items() if value is not None}


def model_name(title: str, tokenizer: Tokenizer) -> str:
    """Return the file's `general.name`. llama.cpp changes its tokenizer for a name with certain words."""
    plain = re.sub(
        r"(?i)(phi)-?(3)|(modern)-(bert)", lambda found: " ".join(filter(None, found.groups())), title
    )
    return f"{plain} (phi3)" if _strips_as_phi3(tokenizer) else plain


def _strips_as_phi3(tokenizer: Tokenizer) -> bool:
    """Say whether all added tokens but three take the spaces after them, as llama.cpp assumes for Phi-3."""
    added, plain = tokenizer.definition.get("added_tokens", []), {"<unk>", "<s>", "<|endoftext|>"}
    has_all = plain | {"</s>"} <= {one["content"] for one in added}
    return has_all and all(
        one["rstrip"] == (one["content"] not in plain) and not one["lstrip"] for one in added
    )


def _templates(source: str | None) -> str | list[dict[str, str]] | None:
    """Return the file's chat templates. Our ChatML is kept for chats with tools, beside its short form.

    Without a Modelfile's TEMPLATE, Ollama recognises only a template that is spelled much like a known one.
    """
    if not source or not source.endswith(ours := built_in_template("chatml")):
        return source
    short = source.removesuffix(ours) + _SHORT_CHATML
    return [{"name": "default", "template": short}, {"name": "tool_use", "template": source}]


def _refusal(reason: str = "does not split text as this model's tokenizer does") -> InputError:
    return InputError(
        f"llama.cpp {reason}, and would give other ids. GGUF is written for isotron's own tokenizers "
        "and those of GPT-2, SmolLM, Qwen, Llama, Gemma, Phi and Granite. Use --format hf."
    )


def _byte_level(tokenizer: Tokenizer) -> dict[str, Any]:
    definition, model = tokenizer.definition, tokenizer.definition["model"]
    name = _SPLITTERS.get(tuple(map(_step, steps(definition.get("pre_tokenizer")))))
    normalizers = {step["type"] for step in steps(definition.get("normalizer"))}
    if not name or normalizers - {"NFC"} or not _is_plain_bpe(model):
        raise _refusal()
    # Of these kinds, only llama-bpe takes a word that is a token whole. smaug-bpe is its twin that does not.
    if name == "llama-bpe" and not model.get("ignore_merges"):
        name = "smaug-bpe"
    elif name != "llama-bpe":
        _check_merges_suffice(tokenizer)
    # llama.cpp wants at least one merge. This one cannot occur, since neither half is a byte.
    lines = [" ".join(pair) for pair in tokenizer.spelling.merges] or ["<no> <merges>"]
    return {"tokenizer_model": "gpt2", "tokenizer_pre": name, "token_merges": lines}


def _is_plain_bpe(model: dict[str, Any]) -> bool:
    return "merges" in model and not (
        model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    )


def _check_merges_suffice(tokenizer: Tokenizer) -> None:
    """Refuse a tokenizer whose `ignore_merges` gives a token that its merges alone would not."""
    if not (model := tokenizer.definition["model"]).get("ignore_merges"):
        return
    merging = tokenizers.models.BPE(
        model["vocab"], [(left, right) for left, right in tokenizer.spelling.merges]
    )
    words = (token for token in model["vocab"] if token not in tokenizer.special_tokens)
    if whole := [
        w for w in words if not BYTE_TOKEN.fullmatch(w) and [t.value for t in merging.tokenize(w)] != [w]
    ]:
        raise _refusal(f"has no ignore_merges for this kind of tokenizer, which needs it for {some(whole)}")


def _step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel with its pattern" if step.get("use_regex", True) else "ByteLevel"
        case {"type": "Digits", "individual_digits": True}:
            return "Digits"
        # The known patterns match all of any text, so keeping only the matches is the same as isolating them.
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}:
            if (behavior, invert) in (("Isolated", False), ("Removed", True)):
                return pattern
    return "unknown"


def _characters(tokens: list[str], kinds: list[TokenType]) -> dict[str, Any]:
    """Describe a character tokenizer as RWKV's, which matches the longest token and wants them escaped."""
    for index in (index for index, kind in enumerate(kinds) if kind == TokenType.NORMAL):
        tokens[index] = "".join(f"\\x{byte:02x}" for byte in tokens[index].encode())
    return {"tokenizer_model": "rwkv"}


def _sentencepiece(tokenizer: Tokenizer, tokens: list[str], kinds: list[TokenType]) -> dict[str, Any]:
    """Describe a SentencePiece tokenizer, such as Llama 2's or Mistral's.

    llama.cpp merges the pair that makes the token with the highest score, so scores are negated merge ranks.
    """
    spelling, vocabulary = tokenizer.spelling, tokenizer.vocabulary
    marks_spaces = spelling.space == "▁" and all(map(_only_marks_spaces, spelling.steps))
    if not (marks_spaces and spelling.has_every_byte and _is_plain_bpe(tokenizer.definition["model"])):
        raise _refusal()
    _check_merges_suffice(tokenizer)
    merges = spelling.merges
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for token in sorted(vocabulary.keys() - ranks.keys() - tokenizer.special_tokens):
        if any(token[:cut] in vocabulary and token[cut:] in vocabulary for cut in range(1, len(token))):
            raise _refusal(f"would make the token {token}, for which this tokenizer has no merge")
    for index, token in enumerate(tokens):
        if BYTE_TOKEN.fullmatch(token):
            kinds[index] = TokenType.BYTE
        elif kinds[index] == TokenType.USER_DEFINED and "▁" in token and token in ranks:
            # Otherwise llama.cpp would print Gemma's added runs of spaces as they are spelled, with ▁.
            kinds[index] = TokenType.NORMAL
    return {
        "tokenizer_model": "llama",
        "token_scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": spelling.adds_space,
    }


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    """Return whether a step changes no more of a text than llama.cpp does, which writes a space as ▁."""
    marks = step.get("prepend") == "▁" or (step.get("pattern"), step.get("content")) == ({"String": " "}, "▁")
    return marks or step["type"] in ("Metaspace", "NFC") or only_splits(step)
