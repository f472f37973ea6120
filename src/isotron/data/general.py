"""General text that every installation has, on which forgetting and the cost of quantising are measured."""

import re
from pydoc_data.topics import topics

from isotron.data.tokenizer import Tokenizer

_PARAGRAPHS = 64
_SHORTEST = 200


def general_text(tokenizer: Tokenizer) -> str:
    """Return evenly spaced paragraphs of prose from Python's built-in help, which no recipe trains on.

    Characters that a character tokenizer lacks are left out.
    """
    every = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = [
        " ".join(part.split())
        for part in dict.fromkeys(every)
        if len(part) >= _SHORTEST and re.match("[A-Z]", part) and part.endswith(".") and "\n " not in part
    ]
    chosen = [prose[index * len(prose) // _PARAGRAPHS] for index in range(_PARAGRAPHS)]
    return "".join(filter(tokenizer.can_spell, "\n".join(chosen)))
