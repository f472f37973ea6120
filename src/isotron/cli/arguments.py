"""The arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from isotron.config import Config

ConfigAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [section.key=value]...",
        help="A YAML file or a recipe's name, and settings that override it. `isotron config` "
        "lists the keys.",
    ),
]
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A run folder, one of its checkpoints, a Hugging Face folder or a hub id."
    ),
]
Loops = Annotated[int | None, typer.Option(help="How often a recurrent model runs its looped block.")]
TokenizerName = Annotated[str | None, typer.Option("--tokenizer", help="For a model that has none.")]
Best = Annotated[
    bool, typer.Option("--best", help="Use the run's checkpoint with the lowest validation loss.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def read_config(arguments: list[str] | None) -> "Config":
    from isotron.config import load_config

    first, *rest = arguments or ["="]
    if "=" not in first or (len(first) < 255 and Path(first).is_file()):
        return load_config(first, rest)
    return load_config(None, arguments or ())
