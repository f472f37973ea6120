"""The `isotron` command. A command imports what it needs when it runs, so that help and errors are quick."""

import logging
import sys
from collections.abc import Callable
from inspect import signature
from typing import Annotated

import typer

from isotron import __version__, plugins
from isotron.cli import inspecting, models, sweep, train
from isotron.cli.arguments import with_plugin_option
from isotron.errors import IsotronError, in_words, log
from isotron.report.console import Notices, say

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train_command,
    "sweep": sweep.sweep_command,
    "generate": models.generate_command,
    "chat": models.chat_command,
    "eval": models.evaluate_command,
    "export": models.export_command,
    "plan": inspecting.plan_command,
    "verify": inspecting.verify_command,
    "report": inspecting.report_command,
    "prepare": inspecting.prepare_command,
    "peek": inspecting.peek_command,
    "config": inspecting.config_command,
    "recipes": inspecting.recipes_command,
}
for name, command in _COMMANDS.items():
    takes_a_config = "arguments" in signature(command).parameters
    app.command(name, context_settings={"ignore_unknown_options": takes_a_config})(
        with_plugin_option(command)
    )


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
    except Exception as raised:
        if not isinstance(error := plugins.explained(raised), IsotronError | OSError):
            raise
        say(f"error: {in_words(error)}", stream=sys.stderr)
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
