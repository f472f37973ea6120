"""The `isotron` command. A command imports what it needs when it runs, so that help and errors are quick."""

import logging
import sys
from typing import Annotated

import typer

from isotron import __version__
from isotron.cli import (
    chat,
    config,
    evaluate,
    export,
    generate,
    peek,
    plan,
    prepare,
    recipes,
    report,
    train,
    verify,
)
from isotron.errors import IsotronError, log
from isotron.report.console import Notices, say

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for name, module in {
    "train": train,
    "generate": generate,
    "chat": chat,
    "eval": evaluate,
    "export": export,
    "plan": plan,
    "verify": verify,
    "report": report,
    "prepare": prepare,
    "peek": peek,
    "config": config,
    "recipes": recipes,
}.items():
    takes_a_config = "arguments" in module.command.__annotations__
    app.command(name, context_settings={"ignore_unknown_options": takes_a_config})(module.command)


def _say_version(asked: bool) -> None:
    if asked:
        say(f"isotron {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_say_version, help="Print the version.")] = False,
) -> None:
    """Train language models with one command, and resume them exactly.

    Start with `isotron train demo`, or with `isotron train data.train=notes/`.
    """


def main(arguments: list[str] | None = None) -> None:
    handler, level = Notices(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        app(arguments, prog_name="isotron")
    except (IsotronError, OSError) as error:
        say(f"error: {error}", stream=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
