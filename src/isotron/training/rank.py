"""The entry point of each process that `train` launches for a multi-rank run."""

import logging
import signal
from dataclasses import asdict
from typing import Any

from isotron.process import exiting_on_signal, importing_torch, tune_process


def _train(request: dict[str, Any]) -> dict[str, Any]:
    from isotron.config.validation import validate
    from isotron.errors import log
    from isotron.plugins import load_plugin
    from isotron.report.console import Notices
    from isotron.training.run import train_until

    log.addHandler(Notices())
    log.setLevel(request["log_level"] or logging.WARNING)
    for source in request["plugins"]:
        load_plugin(source)
    config = validate(request["config"])
    tune_process(frugal=config.system.zero > 0)
    result = train_until(config, request["started"], request["pause_after"])
    return asdict(result) | {"run_dir": str(result.run_dir)}


if __name__ == "__main__":
    # Until training begins, Ctrl-C just ends this process, and the launcher says what has happened.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    tune_process()
    with importing_torch():
        from isotron.parallel.launch import serve

    with exiting_on_signal():
        serve(_train)
