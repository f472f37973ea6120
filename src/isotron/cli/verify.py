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
    """Check that this config is the same run on its layout, device and precision, and after a kill."""
    config = read_config(arguments)
    from isotron.tools.verify import verify

    result = verify(config, shrink)
    checks = result.checks
    holds = all(check.holds for check in checks)
    if as_json:
        listed = [asdict(check) | {"holds": check.holds} for check in checks]
        say(dump({"holds": holds} | asdict(result) | {"checks": listed}))
    else:
        rows = []
        for check in checks:
            verdict = "ok" if check.holds else "FAILS"
            rows.append((check.name, f"{check.found:<8.2g} limit {check.limit:<7g} {verdict}  {check.where}"))
        say_table(rows)
        where = f"on {result.device} ({result.hardware}) in {result.precision}"
        say(f"Verified {where}: it is the same run." if holds else f"Not verified {where}: the runs differ.")
    raise typer.Exit(0 if holds else 1)
