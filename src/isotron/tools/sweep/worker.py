"""A process that trains a sweep's points one after another, so that torch is imported once for many."""

import json
import logging
import os
import signal
import sys
import time
import traceback
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

from isotron import plugins
from isotron.config import Config
from isotron.config.validation import validate
from isotron.errors import DivergedError, IsotronError, UnavailableError, collected_notices, in_words, log
from isotron.process import (
    STOPPED_EARLY,
    exiting_on_signal,
    importing_torch,
    tune_process,
    wait_for_parent,
    watch_launcher,
)

_SECONDS_THAT_REPAY_A_START = 60


class AttemptResult(NamedTuple):
    """How an attempt to train one point has ended."""

    kind: str
    """This is finished, stopped, diverged or failed."""
    reason: str = ""
    notes: tuple[str, ...] = ()


def attempt(config: Config, started: float, pause_after: int | None = None) -> AttemptResult:
    """Train a point. Whatever goes wrong ends only that point."""
    from isotron.training.run import train_until

    try:
        result = train_until(config, started, pause_after)
    except Exception as raised:
        error = plugins.explained(raised)
        if isinstance(error, DivergedError):
            return AttemptResult("diverged", error.cause)
        if isinstance(error, UnavailableError):
            return AttemptResult("stopped", str(error))
        is_explained = isinstance(error, IsotronError | OSError)
        return AttemptResult("failed", in_words(error) if is_explained else traceback.format_exc())
    return AttemptResult("finished" if result.finished else "stopped", result.stopped_by or "")


def quiet_attempt(config: Config, started: float, pause_after: int | None) -> AttemptResult:
    """Train a point without printing, and return its notes with the outcome."""
    with (
        Path(os.devnull).open("w") as nowhere,
        redirect_stdout(nowhere),
        collected_notices(logging.WARNING) as notes,
    ):
        outcome = attempt(config, started, pause_after)
    return outcome._replace(notes=tuple(notes))


def _serve() -> None:
    """Answer each line of standard input with a line of standard output. Both are JSON."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # A plugin may print, and so do the ranks of a point.
    log.setLevel(logging.WARNING)
    for line in sys.stdin:
        job: dict[str, Any] = json.loads(line)
        with collected_notices():
            for source in job["plugins"]:
                plugins.load_plugin(source)
        config, began = validate(job["config"]), time.monotonic()
        tune_process(frugal=config.system.zero > 0)
        outcome = quiet_attempt(config, job["started"], job["pause_after"])
        # Restarting frees compiled graphs, resets the peak memory, and drops any state left by a failure.
        is_long = time.monotonic() - began > _SECONDS_THAT_REPAY_A_START
        retires = is_long or outcome.kind == "failed" or config.system.compile is True
        print(json.dumps([*outcome, retires]), file=answers, flush=True)
        if retires:
            return


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Outside a run there is nothing to save.
    watch_launcher(wait_for_parent)
    tune_process()
    with importing_torch():
        import isotron.training.run  # noqa: F401

    try:
        with exiting_on_signal(), suppress(BrokenPipeError):  # The sweep may have been killed.
            _serve()
    except KeyboardInterrupt:  # A second Ctrl-C stops a run without saving.
        os._exit(STOPPED_EARLY)
    os._exit(0)  # An orderly exit of torch takes a second.
