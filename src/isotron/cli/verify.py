"""`isotron verify`."""

from dataclasses import asdict
from typing import Annotated

import typer

from isotron.cli.arguments import ConfigAndOverrides, Json, read_config
from isotron.report.console import say, say_table
from isotron.report.metrics import as_json as dump


def command(
    arguments: ConfigAndOverrides = None,
    shrink: Annotated[
        bool, typer.Option(help="Make a large model and batch small, keeping their parts.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Check that this config is the same run on its layout as on one process, and after a kill."""
    config = read_config(arguments)
    from isotron.training.verification import verify

    checks = verify(config, shrink)
    holds = all(check.holds for check in checks)
    if as_json:
        say(dump({"holds": holds, "checks": [asdict(check) | {"holds": check.holds} for check in checks]}))
    else:
        rows = []
        for check in checks:
            verdict = "ok" if check.holds else "FAILS"
            rows.append((check.name, f"{check.found:<8.2g} limit {check.limit:<7g} {verdict}  {check.where}"))
        say_table(rows)
        say("Verified: it is the same run." if holds else "Not verified: the runs differ.")
    raise typer.Exit(0 if holds else 1)
