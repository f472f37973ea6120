"""`isotron chat`."""

import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

from typer import Option

from isotron.cli.arguments import Best, Device, Loops, Model, Precision, Temperature, TopK, TopP
from isotron.errors import InputError, collected_notices, notice
from isotron.process import tune_process
from isotron.report.console import say

_HELP = "/reset forgets the chat, and /exit or Ctrl-D ends it. Ctrl-C stops an answer. A \\ continues a line."


def command(
    model: Model,
    system: Annotated[str | None, Option(help="The system's turn, before all others.")] = None,
    template: Annotated[
        str | None, Option(help="chatml, instruction, plain or a Jinja file. By default the model's.")
    ] = None,
    tokens: Annotated[int, Option("--tokens", "--max-new-tokens", help="The longest answer.")] = 512,
    temperature: Temperature = 0.8,
    top_k: TopK = 40,
    top_p: TopP = 1.0,
    seed: Annotated[int, Option(help="The same seed gives the same chat.")] = 0,
    loops: Loops = None,
    device: Device = "auto",
    precision: Precision = "auto",
    best: Best = False,
) -> None:
    """Talk to a model. From a pipe, each line is one turn."""
    tune_process()
    from isotron.infer.dialogue import Dialogue
    from isotron.infer.generation import Sampling
    from isotron.infer.loading import load_model

    sampling = Sampling(tokens, temperature, top_k, top_p, seed, loops=loops)
    loaded = load_model(model, best=best, device=device, precision=precision)
    dialogue = Dialogue(loaded, system, template, **asdict(sampling))
    live = sys.stdin.isatty()
    if live:
        with suppress(ImportError):
            import readline  # noqa: F401 - It gives `input` editing and a history.
        say(_HELP, stream=sys.stderr)
    while (text := _next_turn(live)) is not None and text.strip() not in ("/exit", "/quit"):
        if text.strip() == "/reset":
            dialogue.reset()
        elif text.strip():
            try:
                with collected_notices() as notes:  # One would otherwise land in the answer's line.
                    for piece in dialogue.stream(text):
                        say(piece, end="")
                say("\n" if live else "")
                for note in notes:
                    notice(note)
            except (KeyboardInterrupt, InputError) as error:
                if not live:
                    raise
                say("\n")
                notice(str(error) or "The answer is stopped.")


def _next_turn(live: bool) -> str | None:
    lines: list[str] = []
    first, further = (">>> ", "... ") if live else ("", "")
    try:
        while (line := input(further if lines else first)).endswith("\\"):
            lines.append(line[:-1])
    except EOFError:
        return "\n".join(lines) if lines else None
    except UnicodeDecodeError:
        raise InputError("The input is not valid text in this terminal's encoding.") from None
    return "\n".join([*lines, line.removesuffix("\r")])
