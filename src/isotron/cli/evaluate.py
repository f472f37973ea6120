"""`isotron eval`."""

from typing import Annotated

import typer

from isotron.cli.arguments import Best, Json, Loops, Model
from isotron.process import tune_process
from isotron.report.console import say, scores
from isotron.report.metrics import as_json as dump


def command(
    model: Model,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[section.key=value]...", help="Such as data.val=PATH.")
    ] = None,
    loops: Loops = None,
    best: Best = False,
    as_json: Json = False,
) -> None:
    """Measure loss and bits per byte on held-out text."""
    tune_process()
    from isotron.training.evaluation import evaluate

    figures = evaluate(model, overrides or (), best=best, loops=loops)
    step = f"step {figures['step']:,}, " if figures["step"] else ""
    say(dump(figures) if as_json else f"{step}{figures['val_tokens']:,} tokens: {scores(figures)}")
