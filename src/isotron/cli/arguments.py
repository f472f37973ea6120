"""The arguments and options that several commands share, and the reading of a config from them."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

from isotron.errors import InputError, collected_notices, without_secrets
from isotron.plugins import load_plugin
from isotron.process import importing_torch, tune_process

if TYPE_CHECKING:
    from isotron.config import Config

_FILE = "--config-file"
_LOADER_FLAGS = ("--skip-unused-config-keys", "--skip-null-keys")
ConfigAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [section.key=value]...",
        help="A recipe's name or a file of isotron, nanotron or nanoGPT, and settings that override it. "
        "`isotron config` lists the keys. --config-file FILE and nanoGPT's --key=value work too. "
        "--skip-unused-config-keys and --skip-null-keys pass over a file's unknown sections and its nulls.",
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
Average = Annotated[int, typer.Option(metavar="N", help="Use the mean of the run's last N checkpoints.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
TopK = Annotated[int, typer.Option(help="Draw from the k likeliest tokens. 0 is off.")]
TopP = Annotated[float, typer.Option(help="Draw from the likeliest tokens that together reach p.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, mps, xpu, neuron or tpu.")]
Precision = Annotated[
    str, typer.Option(help="fp32, bf16 or fp16; on a CPU also int16, which auto picks, or int8.")
]
Metric = Annotated[
    str | None,
    typer.Option(help="The final metric to rank runs by, as results.csv names it. By default val_loss."),
]
Advise = Annotated[
    float | None,
    typer.Option(metavar="FLOPS", help="The budget that a scaling law advises a size and tokens for."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
_Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin", metavar="FILE_OR_MODULE", help="Python code that registers parts of your own. Repeatable."
    ),
]


def with_plugin_option(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the option --plugin, and load those plugins before it runs."""

    @wraps(command)
    def loading(*, plugin: list[str] | None = None, **arguments: Any) -> None:
        if plugin:
            tune_process()  # This must come before a plugin imports torch.
        for source in plugin or ():
            with importing_torch():
                load_plugin(source)
        command(**arguments)

    own = signature(command)
    added = Parameter("plugin", Parameter.KEYWORD_ONLY, default=None, annotation=_Plugins)
    loading.__signature__ = own.replace(parameters=[*own.parameters.values(), added])  # type: ignore[attr-defined]
    loading.__annotations__ = command.__annotations__ | {"plugin": _Plugins}
    return loading


def read_config(arguments: list[str] | None) -> "Config":
    """Load the config that the arguments give. They include the loader's flags and nanoGPT's --key=value."""
    from isotron.config import load_config

    words: list[str] = []
    for word in arguments or ():
        words += word.split("=", 1) if word.startswith(_FILE) else [word]
    options = {flag[2:].replace("-", "_"): flag in words for flag in _LOADER_FLAGS}
    source, overrides = _source_and_overrides([word for word in words if word not in _LOADER_FLAGS])
    if source and "://" in source:
        url = without_secrets(source)
        raise InputError(
            f"{url} is a URL, and a config must be a file on this machine. "
            f"`train` and `peek` take a run on a remote as checkpoint.remote={url}"
        )
    # Under a launcher, each rank reads the config, and only rank 0 prints the notices.
    is_first = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0"
    with nullcontext() if is_first else collected_notices():
        return load_config(source, overrides, **options)


def _source_and_overrides(words: list[str]) -> tuple[str | None, list[str]]:
    if _FILE in words:
        at = words.index(_FILE)
        if at + 1 == len(words):
            raise InputError(f"{_FILE} needs the path of a config.")
        return words[at + 1], words[:at] + words[at + 2 :]
    if words and not words[0].startswith("--") and ("=" not in words[0] or os.path.isfile(words[0])):  # noqa: PTH113
        return words[0], words[1:]
    return None, words
