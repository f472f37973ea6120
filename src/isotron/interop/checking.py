"""Checks an export by comparing the weights and logits of the written model with those of the original."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from isotron.config import Architecture
from isotron.data import Tokenizer
from isotron.data.general import general_text
from isotron.errors import IsotronError, notice, reason_of, some
from isotron.model import Decoder

_TOKENS = 96
_TEXT_TOKENS, _WINDOW = 2048, 256
_TOLERANCE = 1e-3
"""The allowed difference, relative to the largest logit. Reordered fp32 sums stay 100 times below it."""
_FLIPPED_SHARE = 0.04
"""This share of positions may exceed the tolerance, in a model with routing or halting."""
_TEXTS = ("Hello, world! It's 2048.\n\n    def f(x):\n\treturn x  # café 語", "the end of the story")


class Probe:
    """A fixed sequence of random tokens, on which two models' logits are compared."""

    def __init__(self, arch: Architecture, context: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(arch.vocab_size, (1, min(context, _TOKENS)), generator=generator)
        self.may_flip = arch.num_experts > 0 or arch.halting

    @torch.no_grad()
    def logits(self, model: Decoder) -> Tensor:
        return model.logits(model(self.ids).hidden)[0]

    def compare(self, found: Tensor, expected: Tensor, what: str) -> float:
        """Return the largest difference between the logits, or fail if it is above the tolerance.

        A few positions may exceed it, where a near tie changes the choice of expert or of when to halt.
        """
        gaps = (found - expected).abs().amax(1)
        apart = ~(gaps <= _TOLERANCE * expected.abs().max())
        allowed = _FLIPPED_SHARE * len(gaps) if self.may_flip else 0
        if apart.sum() > allowed or not gaps.isfinite().all():
            raise failure(f"{what} gives logits that differ from the model's by up to {gaps.max():.3g}")
        return float(gaps.max())


@torch.no_grad()
def text_scores(model: Decoder, tokenizer: Tokenizer, context: int) -> tuple[float, Tensor]:
    """Return the mean loss on general text, and the likeliest token at each of its positions."""
    ids = torch.tensor(tokenizer.encode(general_text(tokenizer))[:_TEXT_TOKENS] or [0, 0])
    start = torch.tensor(tokenizer.start_ids, dtype=torch.int64)
    losses, choices = [], []
    for window in ids.split(max(1, min(context, _WINDOW) - len(start))):
        row = torch.cat([start, window])
        logits = model.logits(model(row[None]).hidden)[0, :-1]
        losses.append(F.cross_entropy(logits, row[1:], reduction="none"))
        choices.append(logits.argmax(1))
    return float(torch.cat(losses).mean()), torch.cat(choices)


def checksums(model: Decoder) -> dict[str, int]:
    return {name: zlib.crc32(weight.detach().numpy().data) for name, weight in model.named_parameters()}


def check_weights_are(model: Decoder, expected: dict[str, int]) -> None:
    """Fail unless every weight has its checksum. The probe reaches only a few experts and embedding rows."""
    if changed := [name for name, checksum in checksums(model).items() if checksum != expected[name]]:
        raise failure(f"{some(changed)} came back changed")


def failure(reason: str) -> IsotronError:
    return IsotronError(f"The export failed its check, and nothing is written: {reason}.")


def check_in_transformers(
    folder: Path, probe: Probe, expected: Tensor, tokenizer: Tokenizer | None
) -> dict[str, float]:
    """Load the export with transformers, and return the largest logit difference, keyed by its version.

    The result is empty if transformers is not installed or fails to load the export.
    """
    if not find_spec("transformers"):
        return {}
    try:
        with quiet_transformers() as transformers, torch.no_grad():
            name = f"transformers {transformers.__version__}"
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=torch.float32,
                attn_implementation="eager",  # Its SDPA ignores a soft cap.
            )
            if probe.may_flip and hasattr(model, "set_experts_implementation"):
                model.set_experts_implementation("eager")  # Its default takes only aligned sizes.
            found = model(probe.ids).logits[0]
            theirs = transformers.AutoTokenizer.from_pretrained(folder) if tokenizer else None
    except Exception as error:  # Any version may be installed, and each fails in its own way.
        notice(f"The installed transformers could not check the export: {reason_of(error)}.")
        return {}
    if tokenizer and theirs is not None:
        texts = ["".join(filter(tokenizer.can_spell, text)) for text in _TEXTS]
        if any(theirs(text).input_ids != tokenizer.encode_prompt(text) for text in texts):
            notice(
                f"AutoTokenizer of {name} replaces this model's tokenizer with its architecture's own, "
                "and gives other ids. Load it with PreTrainedTokenizerFast.from_pretrained."
            )
    return {name: probe.compare(found, expected, name)}


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yield the transformers module, with its warnings and progress bars turned off for the block."""
    import transformers

    logging: Any = transformers.utils.logging
    level = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
