"""Sends a run's metrics to the metrics file, the terminal, the trackers and plugins' callbacks."""

from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from isotron import plugins
from isotron.checkpoint import Manifest
from isotron.config import ResolvedConfig
from isotron.report.console import RunConsole
from isotron.report.metrics import MetricsFile
from isotron.report.trackers import Trackers

_OF_AN_EVALUATION = ("eval", "test", "answers", "task", "sample")


class _Outputs(NamedTuple):
    metrics: MetricsFile
    console: RunConsole
    trackers: Trackers


def _is_kept(resumed: Manifest | None, line: dict[str, Any]) -> bool:
    """Say whether a line from before a restart is kept, because the resumed run will not write it again."""
    if not resumed or line["step"] > resumed.step:
        return False
    if line["kind"] == "rollback":
        return line["number"] <= resumed.rollbacks
    return resumed.assessed or line["step"] < resumed.step or line["kind"] not in _OF_AN_EVALUATION


class MetricsLogger:
    """The logger that passes each line of metrics to all of the run's outputs."""

    def __init__(self, config: ResolvedConfig, resumed: Manifest | None, run_id: str, is_main: bool) -> None:
        """Open the outputs. Only the main rank's logger writes anything."""
        self._stack = ExitStack()
        self._outputs: _Outputs | None = None
        self._config = config.written
        self._callbacks = [plugins.get("callback", name) for name in config.log.callbacks if is_main]
        if not is_main:
            return
        metrics = MetricsFile(Path(config.run.dir), partial(_is_kept, resumed))
        self._stack.callback(metrics.close)
        trackers = Trackers(config.written, run_id, resumed.step if resumed else None)
        self._stack.callback(trackers.close)
        console = self._stack.enter_context(RunConsole(config.train.steps))
        self._outputs = _Outputs(metrics, console, trackers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._stack.close()

    def write(self, line: dict[str, Any]) -> None:
        for output in self._outputs or ():
            output.write(line)
        for callback in self._callbacks:
            callback(deepcopy(line), self._config)

    def reached(self, step: int) -> None:
        """Move the progress bar to this step."""
        if self._outputs:
            self._outputs.console.reached(step)

    def sync(self) -> None:
        """Flush the metrics file to disk. Call it before a checkpoint, so that the file is never behind."""
        if self._outputs:
            self._outputs.metrics.sync()

    def rewind(self, step: int) -> None:
        """Discard what was logged after this step, when the run rolls back to it."""
        if self._outputs:
            self._outputs.metrics.keep(lambda line: line["step"] <= step)
            self._outputs.trackers.rewind(step)
