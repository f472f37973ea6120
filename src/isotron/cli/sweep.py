"""The `isotron sweep` command."""

from typing import Annotated

import typer
from typer import Option

from isotron.cli.arguments import Advise, ConfigAndOverrides, Metric, read_config
from isotron.errors import IsotronError, counted, some
from isotron.process import STOPPED_EARLY, exiting_on_signal, importing_torch, tune_process
from isotron.report.console import say


def sweep_command(
    out: Annotated[str, Option(metavar="DIR", help="The folder for the runs, results.csv and report.html.")],
    arguments: ConfigAndOverrides = None,
    grid: Annotated[
        list[str] | None,
        Option(
            metavar="'KEY=[A, B]'",
            help="The values of a key. Repeat it for more keys. 'KEY,KEY=[[A, B], [C, D]]' changes "
            "two together.",
        ),
    ] = None,
    jobs: Annotated[
        int | None, Option(help="How many points run at once. By default, one for each core or GPU.")
    ] = None,
    index: Annotated[
        int | None, Option(help="Run only this point, counted from 0, as in a Slurm array.")
    ] = None,
    metric: Metric = None,
    advise: Advise = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Validate the points, tokenize their data and list them.")
    ] = False,
) -> None:
    """Train a run for each point of a grid, and compare them. The same command continues."""
    words = arguments or []
    with exiting_on_signal():
        from isotron.config.grid import grid_points

        grid_points(grid or [])  # A mistake here need not wait for torch.
        tune_process()
        with importing_torch():
            from isotron.tools.sweep.run import Options, run_sweep

        options = Options(out, jobs, index, metric, advise, dry_run)
        result = run_sweep(lambda more: read_config(words + more), words, grid or [], options)
    if result.failed:
        raise IsotronError(
            f"{counted(len(result.failed), 'run')} failed: {some(result.failed)}. The same command "
            "tries again."
        )
    if not result.finished:
        say("The sweep is not finished. The same command continues it.")
        raise typer.Exit(STOPPED_EARLY)
