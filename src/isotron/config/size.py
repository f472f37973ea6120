"""Chooses a model's width and depth from a parameter count, a FLOP budget or a number of tokens."""

import math
from collections.abc import Callable
from typing import NamedTuple

from isotron.config import cost
from isotron.config.architecture import Architecture
from isotron.config.fields import either
from isotron.config.layout import ParallelDims, obstacle
from isotron.config.schema import Config
from isotron.errors import InputError

TOKENS_PER_WEIGHT = 12
_LARGEST_VOCABULARY = 32_768
# (width, layers), from small to large. A shape has about 13 x width^2 x layers weights in its blocks.
_SHAPES = ((128, 4), (192, 6), (256, 8), (384, 8), (512, 10), (768, 12), (1024, 16), (1536, 20), (2048, 24))
_WIDTHS = (32, 48, 64, 96, *range(128, 1024, 64), *range(1024, 2048, 128), *range(2048, 16_385, 512))
_MOST_LAYERS = 128
_LARGEST_MISS = 1.5
_WIDTH_FOR_ANY_LAYOUT = 512  # It has eight heads.

Shaping = Callable[[int, int], Config]
"""This is a function from a width and a depth to the config that has them, where they were unset."""


class _Option(NamedTuple):
    """A candidate model shape, with its parameter count and its FLOPs per token."""

    config: Config
    arch: Architecture
    parameters: int
    token_flops: int

    @classmethod
    def of(cls, config: Config) -> "_Option":
        arch = Architecture.of(config.model)
        return cls(config, arch, cost.matrix_parameters(arch), cost.token_flops(config))


def max_vocab_size(config: Config) -> int:
    """Return the largest vocabulary that leaves most of `model.size` to the blocks, with an untied head."""
    if not (size := config.model.size_to_derive):
        return _LARGEST_VOCABULARY
    width = 128 * (size / 1.3e6) ** 0.38
    return min(_LARGEST_VOCABULARY, max(512, 1 << int(math.log2(size / (4 * width)))))


def expected_vocabulary(config: Config) -> int | None:
    """Estimate the vocabulary size from the config alone. A BPE that is yet to be trained gets its limit."""
    name, learned = config.tokenizer.name, either(config.tokenizer.vocab_size, max_vocab_size(config))
    return config.model.vocab_size or {"bytes": 257, "chars": 100, "bpe": learned, "auto": learned}.get(name)


def should_tie(config: Config) -> bool | None:
    """Decide whether to tie the head to the embedding, or return None if the vocabulary size is unknown.

    An untied head learns faster and costs no extra FLOPs, but a large one takes much memory.
    """
    rows = expected_vocabulary(config)
    return rows > max_vocab_size(config) if rows else None


def for_width(width: int, shaped: Shaping) -> Config:
    """Return the config with the depth of the standard shape whose width is nearest to `width`."""
    return shaped(*min(_SHAPES, key=lambda shape: abs(shape[0] - width)))


def for_tokens(tokens: int, shaped: Shaping) -> Config:
    """Return the config with the largest standard shape that this many tokens train well."""
    affordable = [
        (width, layers) for width, layers in _SHAPES if 13 * width**2 * layers * TOKENS_PER_WEIGHT <= tokens
    ]
    return shaped(*(affordable or _SHAPES[:1])[-1])


def for_size(config: Config, size: int, shaped: Shaping) -> Config:
    """Return the config whose parameter count is nearest to `size`, preferring a usual depth."""

    def distance(option: _Option) -> float:
        depth = option.arch.num_hidden_layers / _usual_depth(option.arch.hidden_size)
        return abs(math.log(option.parameters / size)) + abs(math.log(depth)) / 4

    best = min(_options(config, shaped, lambda option: option.parameters > 2 * size), key=distance)
    if not 1 / _LARGEST_MISS <= best.parameters / size <= _LARGEST_MISS:
        keys = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_experts", "vocab_size")
        fixed = " and ".join(f"model.{key}={value}" for key in keys if (value := getattr(config.model, key)))
        raise InputError(
            f"model.size: with {fixed}, the nearest shape to {size:,} parameters has about "
            f"{best.parameters:,}. Change model.size, those keys or the tokenizer."
        )
    return best.config


def for_flops(
    config: Config,
    shaped: Shaping,
    flops: float,
    tokens: Callable[[Config], int | None],
    fits_layout: bool = True,
) -> Config:
    """Return the config with the largest shape that can be trained within `flops`.

    `tokens` gives a candidate's token count. If it gives None, the count is `TOKENS_PER_WEIGHT` per weight.
    `fits_layout` prefers a shape that suits the parallel layout, and so is only for a budget of time.
    """

    def is_too_large(option: _Option) -> bool:
        needed = tokens(option.config) or TOKENS_PER_WEIGHT * cost.block_weights_per_token(option.arch)
        return option.token_flops * needed > flops

    options = sorted(_options(config, shaped, is_too_large), key=lambda option: option.token_flops)
    if fits_layout:
        system = config.system
        layout = ParallelDims(tp=system.tp, pp=system.pp, ep=system.ep, cp=system.cp)
        options = [option for option in options if not obstacle(layout, option.config)] or options
    return ([option for option in options if not is_too_large(option)] or options[:1])[-1].config


def _usual_depth(width: int) -> float:
    return float(4 * (width / 128) ** 0.65)


def _options(config: Config, shaped: Shaping, is_too_large: Callable[[_Option], bool]) -> list[_Option]:
    """List the shapes that the user's keys allow, up to the first width that is too large."""
    model, options, failures = config.model, list[_Option](), list[InputError]()
    for width in [model.hidden_size] if model.hidden_size else _WIDTHS:
        usual, before = _usual_depth(width), len(options)
        least, most = (1, _MOST_LAYERS) if model.hidden_size else (round(0.7 * usual), round(1.4 * usual))
        for layers in [model.num_hidden_layers] if model.num_hidden_layers else range(least, most + 1):
            try:
                option = shaped(width, layers)
            except InputError as error:  # For example, a key names a layer that this depth lacks.
                failures.append(error)
                continue
            options.append(_Option.of(option))
            if is_too_large(options[-1]):
                break
        if options[before:] and is_too_large(options[before]) and width >= _WIDTH_FOR_ANY_LAYOUT:
            break
    if not options:
        raise failures[-1]
    return options
