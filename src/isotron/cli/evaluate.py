"""`isotron eval`."""

from typing import Annotated

import typer

from isotron.cli.arguments import Best, Json, Loops, Model
from isotron.process import tune_process
from isotron.report.console import say, scores, task_scores
from isotron.report.metrics import as_json as dump


def command(
    model: Model,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[section.key=value]...", help="Such as data.val=PATH or eval.tasks=FILE."),
    ] = None,
    loops: Loops = None,
    best: Best = False,
    answers: Annotated[
        str | None,
        typer.Option(help="A new file for eval.answers. By default answers.jsonl, or the next free name."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure held-out loss, answers to held-out prompts, and tasks."""
    tune_process()
    from isotron.tools.evaluate import evaluate

    figures = evaluate(model, overrides or (), best=best, loops=loops, answers=answers)
    if as_json:
        say(dump(figures))
        return
    step = f"step {figures['step']:,}, " if figures["step"] else ""
    if "val_loss" in figures:
        say(f"{step}{figures['val_tokens']:,} tokens: {scores(figures)}")
    if "test_loss" in figures:
        tested = scores(figures | {"sources": figures["test_sources"]}, test=True)
        say(f"{step}{figures['test_tokens']:,} tokens: {tested}")
    if "answers" in figures:
        say(task_scores(figures["answers"]))
    for name, task in figures.get("tasks", {}).items():
        say(task_scores(task | {"name": name}))
