"""The `isotron train` command, and the advice that it prints when a run stops or finishes."""

import os
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from isotron import plugins
from isotron.cli.arguments import ConfigAndOverrides, read_config
from isotron.errors import InputError
from isotron.process import STOPPED_EARLY, exiting_on_signal, importing_torch, tune_process
from isotron.report.console import say

if TYPE_CHECKING:
    from isotron.config import Config
    from isotron.training.run import Result


def train_command(arguments: ConfigAndOverrides = None) -> None:
    """Train a model, or resume the run in run.dir or checkpoint.remote."""
    started = time.time()
    with exiting_on_signal():
        config = read_config(arguments)
        stored = config.checkpoint.remote or config.checkpoint.branch_from
        if not config.data.timeline() and config.run.dir == "auto" and not stored:
            raise InputError(
                "data.train is not set. Try `isotron train demo`, or `isotron train data.train=notes/`."
            )
        tune_process(frugal=config.system.zero > 0)
        with importing_torch():
            from isotron.parallel.world import find_world
            from isotron.training.run import train

        result = train(config, started)
    if world := find_world():  # A launcher signals the rest when one rank exits 75. Their code must stay 75.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    quiet = config.log.benchmark_csv or config.eval.only or config.log.level not in ("auto", "debug", "info")
    if not world or world.is_main:
        if not result.finished:
            _say_how_to_resume(result, config)
        elif not quiet:
            _say_what_to_try(result, config)
    raise typer.Exit(0 if result.finished else STOPPED_EARLY)


def _say_how_to_resume(result: "Result", config: "Config") -> None:
    from isotron.training.stopping import stop_file

    when = f" after step {result.step:,}" if result.step else ""
    is_blocked = os.path.lexists(stop_file(config.updated({"run.dir": str(result.run_dir)})))
    removal = " Once the stop file is removed, the" if is_blocked else " The"
    own = result.run_dir / "config.yaml"
    ending = (
        f", and so does:\n  {_program()} train {shlex.quote(str(own))}{_plugins()}" if own.exists() else "."
    )
    say(f"Stopped{when} by {result.stopped_by}.{removal} same command resumes{ending}")


def _say_what_to_try(result: "Result", config: "Config") -> None:
    from isotron.data import Tokenizer

    program, folder = _program(), shlex.quote(str(result.run_dir)) + _plugins()
    say(f"\nFinished at step {result.step:,}. Try next:")
    tokenizer = result.run_dir / "tokenizer"
    if tokenizer.is_dir():
        # A tokenizer may bring a template that a model from random weights has never seen.
        may_chat = config.model.init_from or (tokenizer / "chat_template.jinja").is_file()
        if may_chat and Tokenizer.load(tokenizer, None).chat_template:
            say(f"  {program} chat {folder}")
        prompt = next((text for text in config.sample.prompts if text.isprintable()), "The")
        say(f"  {program} generate {folder} --prompt {shlex.quote(prompt)}")
    say(f"  {program} eval {folder}{' data.val=PATH' if config.data.val == () else ''}")
    if not any(key.startswith("model.") and plugins.is_plugin(*part) for key, *part in config.named_parts()):
        say(f"  {program} export {folder} {shlex.quote(f'{result.run_dir}-export')}")
    say(f"  {program} peek {shlex.quote(str(result.run_dir / 'config.yaml'))}{_plugins()} --step 1")


def _plugins() -> str:
    return "".join(f" --plugin {shlex.quote(source)}" for source in plugins.for_other_processes(()))


def _program() -> str:
    """Return the command that starts isotron in the user's shell. Under `make demo`, it is not on PATH."""
    called = Path(sys.argv[0])
    if called.stem != "isotron":
        return f"{shlex.quote(sys.executable)} -m isotron"
    found = shutil.which("isotron")
    return "isotron" if found and Path(found).resolve() == called.resolve() else shlex.quote(sys.argv[0])
