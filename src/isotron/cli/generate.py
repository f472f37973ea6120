"""`isotron generate`."""

import json
from typing import Annotated

from typer import Option

from isotron.cli.arguments import Best, Json, Model
from isotron.report.console import say


def command(
    model: Model,
    prompt: Annotated[str, Option(help="The text to continue. With none, the model starts a document.")] = "",
    tokens: Annotated[int, Option("--tokens", "--max-new-tokens", help="The most to generate.")] = 200,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.8,
    top_k: Annotated[int, Option(help="Draw from the k likeliest tokens. 0 is off.")] = 40,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens that together reach p.")] = 1.0,
    seed: Annotated[int, Option(help="The same seed gives the same text.")] = 0,
    stop: Annotated[bool, Option(help="Whether the end of a document ends the text.")] = True,
    device: Annotated[str, Option(help="auto, cpu, cuda or mps.")] = "auto",
    tokenizer: Annotated[str | None, Option(help="For a run that was trained without one.")] = None,
    best: Best = False,
    as_json: Json = False,
) -> None:
    """Continue a prompt."""
    from isotron.infer.generation import Sampling
    from isotron.infer.loading import load_model

    sampling = Sampling(tokens, temperature, top_k, top_p, seed, stop)
    pieces = load_model(model, best=best, device=device, tokenizer=tokenizer).stream(prompt, sampling)
    if as_json:
        say(json.dumps({"prompt": prompt, "text": "".join(pieces)}))
        return
    say(prompt, end="")
    for piece in pieces:
        say(piece, end="")
    say()
