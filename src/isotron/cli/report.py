"""`isotron report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from isotron.errors import needing_extra
from isotron.report.console import say


def command(
    runs: Annotated[
        list[str],
        Argument(metavar="RUN...", help="A run's folder or the URL of its remote, or several to compare."),
    ],
    out: Annotated[Path, Option(help="The page. It replaces an earlier report, and nothing else.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one HTML page of plots, events, samples and settings, which needs no network."""
    with needing_extra("report", "A report"):
        from isotron.report.page import write_report

    write_report(runs, out)
    say(f"Wrote {out}")
