"""Progress reports for slow work: a bar on a terminal, and an occasional log line elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from isotron.errors import log, printable

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show progress during the block. Yield a function to call with how much of `total` is done."""
    log.info("%s", label)
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        with Progress(*columns, TimeRemainingColumn(), console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(printable(label), total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    said = time.monotonic()

    def now_and_then(done: int) -> None:
        nonlocal said
        if total and time.monotonic() - said > _SECONDS_BETWEEN_LINES:
            said = time.monotonic()
            log.info("%s: %.0f%%", label, min(100, 100 * done / total))

    yield now_and_then
