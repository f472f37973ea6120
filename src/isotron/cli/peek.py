"""`isotron peek`."""

import json
import textwrap
from contextlib import closing
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from isotron.cli.arguments import ConfigAndOverrides, Json, read_config
from isotron.errors import notice, printable
from isotron.report.console import say

if TYPE_CHECKING:
    from isotron.data import Tokenizer


def command(
    arguments: ConfigAndOverrides = None,
    step: Annotated[int, typer.Option(min=1, max=10**15, help="Steps count from 1.")] = 1,
    as_json: Json = False,
) -> None:
    """Show the batch that a step trains on.

    ⟦Brackets⟧ hold tokens with no loss, and ‖ starts a document under data.mask_documents.
    """
    config = read_config(arguments)
    from isotron.training.plan import preview_run

    plan = preview_run(config)
    if step > (plan.config.train.steps or 0):
        notice(f"The run ends at step {plan.config.train.steps:,}. This is what a longer one would train on.")
    with closing(plan.loader.batches(plan.loader.seek(plan.cursor_before(step), step - 1), step)) as batches:
        batch, _ = next(batches)
    for row, source in enumerate(batch.sources):
        ids, targets = batch.ids[row].tolist(), batch.targets[row].tolist()
        positions = list(range(len(ids))) if batch.positions is None else batch.positions[row].tolist()
        if as_json:
            say(json.dumps({"input_ids": ids, "targets": targets, "positions": positions, "source": source}))
            continue
        say(
            f"step {step:,}, row {row + 1} of {len(batch.sources)}, from {source}: loss on "
            f"{sum(t >= 0 for t in targets):,} of {len(ids):,} tokens"
        )
        say(
            textwrap.indent(
                printable(_marked(ids, targets, positions, plan.corpus.tokenizer)), "    | ", lambda _: True
            )
        )


def _marked(ids: list[int], targets: list[int], positions: list[int], tokenizer: "Tokenizer | None") -> str:
    """A token has loss if it is the target of the position before it."""

    def stretch(index: int) -> tuple[int, bool]:
        return index - positions[index], targets[max(0, index - 1)] >= 0

    parts = []
    for (_, counted), group in groupby(range(len(ids)), stretch):
        indices = list(group)
        tokens = ids[indices[0] : indices[-1] + 1]
        text = tokenizer.decode(tokens) if tokenizer else "".join(f"{token} " for token in tokens)
        parts.append("‖" * (indices[0] > 0 == positions[indices[0]]) + (text if counted else f"⟦{text}⟧"))
    return "".join(parts)
