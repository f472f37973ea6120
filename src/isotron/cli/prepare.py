"""`isotron prepare`."""

from isotron.cli.arguments import ConfigAndOverrides, read_config
from isotron.report.console import say, say_table


def command(arguments: ConfigAndOverrides = None) -> None:
    """Tokenize the data ahead of time. `train` does the same when it needs to."""
    config = read_config(arguments)
    from isotron.data.cache import cache_root
    from isotron.training.plan import preview_run
    from isotron.training.summary import data_rows

    say_table(data_rows(preview_run(config)))
    say(f"The data is ready. Its cache is {cache_root()}")
