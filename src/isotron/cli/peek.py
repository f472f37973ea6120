"""`isotron peek`."""

import json
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from isotron.cli.arguments import ConfigAndOverrides, Json, read_config
from isotron.errors import notice, printable
from isotron.report.console import say, say_styled

if TYPE_CHECKING:
    from isotron.config import Config
    from isotron.data import Tokenizer
    from isotron.training.plan import Plan


def command(
    arguments: ConfigAndOverrides = None,
    step: Annotated[int, typer.Option(min=1, max=10**15, help="Steps count from 1.")] = 1,
    before_rollback: Annotated[
        int | None, typer.Option(min=1, help="The step as it was before the rollback with this number.")
    ] = None,
    color: Annotated[
        bool | None, typer.Option("--color/--no-color", help="By default, on a terminal.", show_default=False)
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the batch that a step trains on.

    ⟦Brackets⟧ hold tokens with no loss, and ‖ starts a document or an example that sees nothing before it.
    In colour, what is trained is green.
    """
    plan = _plan(read_config(arguments))
    if step > (plan.config.train.steps or 0):
        notice(f"The run ends at step {plan.config.train.steps:,}. This is what a longer one would train on.")
    cursor = plan.loader.seek(plan.cursor_before(step, before_rollback), step - 1)
    with closing(plan.loader.batches(cursor, step)) as batches:
        batch, _ = next(batches)
    for row, source in enumerate(batch.sources):
        ids, targets = batch.ids[row].tolist(), batch.targets[row].tolist()
        positions = list(range(len(ids))) if batch.positions is None else batch.positions[row].tolist()
        if as_json:
            say(json.dumps({"input_ids": ids, "targets": targets, "positions": positions, "source": source}))
            continue
        say(
            f"step {step:,}, row {row + 1} of {len(batch.sources)}, from {source}: "
            f"loss on {sum(t >= 0 for t in targets):,} of {len(ids):,} tokens"
        )
        text = Text("    | ")
        for part, counted in _marked(ids, targets, positions, plan.corpus.tokenizer):
            first, *others = printable(part).split("\n")
            text.append(first, "green" if counted else "dim")
            for line in others:
                text.append("\n    | ").append(line, "green" if counted else "dim")
        say_styled(text, color)


def _plan(config: "Config") -> "Plan":
    """As for `train`, a remote alone names a run. Its checkpoint has the tokenizer and any rollbacks."""
    from isotron.config.loading import with_run_dir
    from isotron.interop.fetching import fetched
    from isotron.training.agreement import with_stored_config
    from isotron.training.plan import plan_from, preview_run

    url = config.checkpoint.remote
    if url and not (config.data.timeline() or config.checkpoint.branch_from):
        return plan_from(with_run_dir(with_stored_config(config)), fetched(url))
    return preview_run(config)


def _marked(
    ids: list[int], targets: list[int], positions: list[int], tokenizer: "Tokenizer | None"
) -> Iterator[tuple[str, bool]]:
    """Stretches of text, and whether each has loss. A token has it if it is the target of the one before."""

    def stretch(index: int) -> tuple[int, bool]:
        return index - positions[index], targets[max(0, index - 1)] >= 0

    for (_, counted), group in groupby(range(len(ids)), stretch):
        indices = list(group)
        tokens = ids[indices[0] : indices[-1] + 1]
        if indices[0] > 0 and positions[indices[0]] == 0:
            yield "‖", False
        if not counted and indices[-1] == len(ids) - 1 and (filler := _run_at_end(tokens)) > 3:
            lead = _decoded(tokens[:-filler], tokenizer)
            gap = " " if lead else ""
            yield f"⟦{lead}{gap}{filler:,} x {_decoded(tokens[-1:], tokenizer)}⟧", False
        else:
            yield _decoded(tokens, tokenizer) if counted else f"⟦{_decoded(tokens, tokenizer)}⟧", counted


def _run_at_end(tokens: list[int]) -> int:
    return len(list(next(groupby(reversed(tokens)))[1]))


def _decoded(tokens: list[int], tokenizer: "Tokenizer | None") -> str:
    return tokenizer.decode(tokens) if tokenizer else "".join(f"{token} " for token in tokens)
