"""Converts a tokenizer to GGUF metadata. llama.cpp has its own pre-tokenizers, so only known kinds fit."""

import re
from typing import Any

from gguf import TokenType

from isotron.data import Tokenizer
from isotron.data.vocabulary import QWEN_PATTERN
from isotron.errors import InputError, notice

_LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# The steps of each supported pre-tokenizer, and llama.cpp's name for it.
_SPLITTERS = {
    ("ByteLevel with its pattern",): "gpt-2",
    ("Digits", "ByteLevel with its pattern"): "smollm",
    (QWEN_PATTERN, "ByteLevel"): "qwen2",
    (_LLAMA3_PATTERN, "ByteLevel"): "llama-bpe",
}


def describe(tokenizer: Tokenizer, size: int, stop_ids: list[int]) -> dict[str, Any]:
    """Return the values for the GGUF writer's `add_` methods, with the vocabulary padded to `size` ids."""
    tokens = [f"[PAD{index}]" for index in range(size)]
    kinds = [TokenType.UNUSED] * size
    for token, index in tokenizer.vocabulary.items():
        tokens[index], kinds[index] = token, TokenType.NORMAL
    for added in tokenizer.definition.get("added_tokens", []):
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        kinds[tokenizer.vocabulary[added["content"]]] = kind
    model = tokenizer.definition["model"]
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", [])]
    if tokenizer.is_characters:
        values = _characters(tokens, kinds)
    elif model.get("byte_fallback") and model["type"] == "BPE":
        values = _sentencepiece(tokenizer, tokens, kinds, merges)
    else:
        values = _byte_level(tokenizer, merges)
    start = tokenizer.encode_prompt("")
    first = tokenizer.special_id("bos_token")
    special = {
        "bos_token_id": next(i for i in (*start, first, tokenizer.separator_id, 0) if i is not None),
        "pad_token_id": tokenizer.special_id("pad_token"),
        "chat_template": tokenizer.chat_template,
        **dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), stop_ids, strict=False)),
    }
    if not stop_ids and values["tokenizer_model"] != "rwkv":
        notice("The model has no stop token, so llama.cpp picks one. Run it with --ignore-eos.")
    lists = {"token_list": tokens, "token_types": kinds, "add_bos_token": bool(start), "add_eos_token": False}
    return values | lists | {key: value for key, value in special.items() if value is not None}


def _byte_level(tokenizer: Tokenizer, merges: list[list[str]]) -> dict[str, Any]:
    definition = tokenizer.definition
    splitter = definition.get("pre_tokenizer") or {}
    steps = tuple(map(_step, splitter.get("pretokenizers", [splitter])))
    normalizer = (definition.get("normalizer") or {}).get("type")
    if (
        definition["model"].get("type", "BPE") != "BPE"
        or steps not in _SPLITTERS
        or normalizer not in (None, "NFC")
    ):
        raise InputError(
            "llama.cpp does not split text as this model's tokenizer does, and would give other ids. "
            "GGUF is written for isotron's own tokenizers and those of GPT-2, "
            "SmolLM, Qwen and Llama. Use --format hf."
        )
    # llama.cpp wants at least one merge. This one cannot occur, since neither half is a byte.
    lines = [" ".join(pair) for pair in merges] or ["<no> <merges>"]
    return {"tokenizer_model": "gpt2", "tokenizer_pre": _SPLITTERS[steps], "token_merges": lines}


def _step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel with its pattern" if step.get("use_regex", True) else "ByteLevel"
        case {"type": "Digits", "individual_digits": True}:
            return "Digits"
        case {
            "type": "Split",
            "pattern": {"Regex": pattern},
            "behavior": "Isolated",
            "invert": False,
        }:
            return pattern
    return "unknown"


def _characters(tokens: list[str], kinds: list[TokenType]) -> dict[str, Any]:
    """Describe a character tokenizer as RWKV's, which matches the longest token and wants them escaped."""
    for index in (index for index, kind in enumerate(kinds) if kind == TokenType.NORMAL):
        tokens[index] = "".join(f"\\x{byte:02x}" for byte in tokens[index].encode())
    return {"tokenizer_model": "rwkv"}


def _sentencepiece(
    tokenizer: Tokenizer, tokens: list[str], kinds: list[TokenType], merges: list[list[str]]
) -> dict[str, Any]:
    """Describe a SentencePiece tokenizer, such as Llama 2's or Mistral's.

    llama.cpp merges the pair that makes the token with the highest score, so scores are negated merge ranks.
    """
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for index, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            kinds[index] = TokenType.BYTE
    return {
        "tokenizer_model": "llama",
        "token_scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": tokens[tokenizer.encode("a")[0]].startswith("▁"),
    }
