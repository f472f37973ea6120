"""`isotron config`."""

import json
from typing import Annotated

import typer

from isotron.cli.arguments import ConfigAndOverrides, read_config
from isotron.errors import notice
from isotron.report.console import say


def command(
    arguments: ConfigAndOverrides = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema, with each key's meaning.")
    ] = False,
) -> None:
    """Print the config with its defaults, and with all that can be derived without data or hardware."""
    from isotron.config import Config, to_yaml
    from isotron.config.derive import is_timed, without_data
    from isotron.config.idle import idle_settings
    from isotron.config.loading import with_run_dir

    if schema:
        say(json.dumps(Config.model_json_schema(), indent=2))
        return
    config = with_run_dir(read_config(arguments))
    for sentence in idle_settings(config):
        notice(sentence)
    if not config.model.hidden_size and (
        config.model.init_from or config.checkpoint.branch_from or config.checkpoint.allow_changes
    ):
        from isotron.training.start import with_shape_of_start

        config = with_shape_of_start(config)
    config = without_data(config)
    if is_timed(config):
        notice("train.minutes is resolved when the run starts. `isotron plan` gives an estimate.")
    elif config.model.open_size:
        notice("model.size is resolved once the vocabulary is known. `isotron plan` gives an estimate.")
    say(to_yaml(config), end="")
