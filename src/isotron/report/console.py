"""Terminal output: safe printing, log levels, formatted scores and a run's progress.

Progress is one live line on a terminal, and plain lines when the output is piped.
"""

import logging
import os
import sys
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TextIO

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from isotron.errors import log, printable

_OBJECTIVE_METRICS = {
    "reward_accuracy": "accuracy {:.3f}",
    "reward_margin": "margin {:.3f}",
    "reward": "reward {:.3f}",
    "completion_length": "length {:.1f}",
    "no_signal_share": "no signal {:.0%}",
    "kl": "kl {:.4f}",
}
_SHOWN_CHARACTERS = 200


def say(text: str = "", end: str = "\n", stream: TextIO | None = None) -> None:
    """Print text with control characters escaped. An unencodable character or a closed pipe is no error."""
    _write(printable(text), end, stream or sys.stdout)


def say_styled(text: Text, color: bool | None = None) -> None:
    """Print styled text, which must have been through `printable`. By default only a terminal gets styles."""
    console = Console(force_terminal=color, color_system="standard" if color else "auto")
    with console.capture() as styled:
        console.print(text, soft_wrap=True, end="")
    _write(styled.get() if console.is_terminal else text.plain, "\n", sys.stdout)


def _write(text: str, end: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + end)
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Notices(logging.Handler):
    """A log handler that prints to stderr, with `note: ` before each warning."""

    def emit(self, record: logging.LogRecord) -> None:
        say(("note: " if record.levelno >= logging.WARNING else "") + record.getMessage(), stream=sys.stderr)


@contextmanager
def at_level(level: str, rank: int) -> Iterator[None]:
    """Apply `log.level` for the block. Only rank 0 keeps its stdout, and only at auto, debug or info."""
    before = log.level

    def numbered(record: logging.LogRecord) -> bool:
        record.msg, record.args = f"[rank {rank}] {record.getMessage()}", ()
        return True

    with ExitStack() as stack:
        if rank or level not in ("auto", "debug", "info"):
            stack.enter_context(redirect_stdout(stack.enter_context(Path(os.devnull).open("w"))))
        if rank:
            log.addFilter(numbered)
            stack.callback(log.removeFilter, numbered)
        if level != "auto":
            # The notes that are not printed still reach the run's events.
            least = logging.getLevelNamesMapping()[level.upper()]
            log.setLevel(min(least, logging.WARNING))
            log.addFilter(loud := lambda record: record.levelno >= least)
            stack.callback(log.removeFilter, loud)
            stack.callback(log.setLevel, before)
        yield


def say_table(rows: list[tuple[str, str]], stream: TextIO | None = None) -> None:
    width = max(len(label) for label, _ in rows)
    for label, text in rows:
        say(f"{label:<{width}}  {text}", stream=stream)


def say_columns(rows: list[list[str]]) -> None:
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def scores(figures: dict[str, Any], test: bool = False) -> str:
    """Format the validation or test loss, with a line for each source if there are several."""
    prefix, label = ("test", "test") if test else ("val", "validation")

    def one(part: dict[str, Any]) -> str:
        loss, perplexity, bits = (
            part.get(f"{prefix}_{key}") for key in ("loss", "perplexity", "bits_per_byte")
        )
        texts = (
            [] if f"{prefix}_reward" in part else ["loss no tokens" if loss is None else f"loss {loss:.4f}"]
        )
        texts += [f"perplexity {perplexity:.4g}"] if perplexity else []
        texts += [f"{bits:.3f} bits per byte"] if bits else []
        return ", ".join(texts + _objective_metrics(part, f"{prefix}_"))

    trained = f"; training loss {figures['train_loss']:.4f}" if figures.get("train_loss") is not None else ""
    sources = figures["sources"] if len(figures["sources"]) > 1 else {}
    by_source = [f"    {name}: {one(part).removeprefix('loss ')}" for name, part in sources.items()]
    if by_position := figures.get(f"{prefix}_loss_by_position"):
        by_source += ["    by position: " + ", ".join(f"{at} {loss:.3f}" for at, loss in by_position.items())]
    return "\n".join([f"{label} {one(figures)}{trained}", *by_source])


def _objective_metrics(figures: dict[str, Any], prefix: str = "") -> list[str]:
    found = {key: figures.get(prefix + key) for key in _OBJECTIVE_METRICS}
    return [_OBJECTIVE_METRICS[key].format(value) for key, value in found.items() if value is not None]


def task_scores(figures: dict[str, Any]) -> str:
    """Format the scores of an evaluation task, or of the generated answers, as one line."""
    parts = []
    for key, value in figures.items():
        if isinstance(value, float) and "_stderr" not in key and key not in ("stopped", "items"):
            metric, comma, rest = key.partition(",")
            error = figures.get(f"{metric}_stderr{comma}{rest}")
            parts.append(f"{key} {value:.4f}" + (f" ± {error:.4f}" if error is not None else ""))
    items = f" ({figures['items']:,} items)" if figures.get("items") else ""
    ending = f"; {figures['stopped']:.0%} stopped; saved in {figures['file']}" if "file" in figures else ""
    return f"{figures.get('name', 'answers')}{items}: {', '.join(parts)}{ending}"


def _routing(line: dict[str, Any]) -> str:
    text = f"loops {line.get('loops_used', line['loops']):.3g}  " if "loops" in line else ""
    if "expert_load" in line:
        text += f"load {line['expert_load_min']:.2f}-{line['expert_load_max']:.2f}  "
    return text


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


class RunConsole:
    """The display of a training run's progress and evaluation results."""

    def __init__(self, steps: int) -> None:
        self._steps, self._step, self._status = steps, 0, ""
        console = Console()
        self._live: Live | None = None
        if sys.stdout.isatty() and not console.is_dumb_terminal:
            self._live = Live(
                console=console,
                get_renderable=self._render,
                transient=True,
                refresh_per_second=2,
                redirect_stderr=sys.stderr.isatty(),
            )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *failure: object) -> None:
        if self._live:
            self._live.stop()

    def reached(self, step: int) -> None:
        self._step = step

    def write(self, line: dict[str, Any]) -> None:
        """Show a line of `metrics.jsonl`."""
        label = self._label(line["step"])
        if line["kind"] == "train":
            left = timedelta(seconds=round((self._steps - line["step"]) * line["step_seconds"]))
            speed = f"{line['tokens_per_second']:,.0f} tokens/s  {left} left"
            if "completion_length" in line:  # Most of the time goes into sampling.
                speed = f"{line['step_seconds']:.1f} s/step  {left} left"
            # GRPO's loss is near 0 by construction.
            loss = [] if "reward" in line else [f"loss {line['loss']:.4f}"]
            self._status = "  ".join(
                [*loss, *_objective_metrics(line), f"lr {line['lr']:.2e}", _routing(line) + speed]
            )
            if not self._live:
                say(f"{label}  {self._status}")
        elif line["kind"] in ("eval", "test"):
            say(f"{label}  {scores(line, test=line['kind'] == 'test')}")
        elif line["kind"] in ("answers", "task"):
            say(f"{label}  {task_scores(line)}")
        elif line["kind"] == "stage":
            shape = (
                f", {line['batch_size']:,} x {line['sequence_length']:,} tokens a step"
                if "batch_size" in line
                else ""
            )
            sources = ", ".join(line["sources"])
            say(f"{label}  stage {line['name'] or 'change'}: now training on {sources}{shape}")
        elif line["kind"] == "completion":
            score = "no reward" if line["reward"] is None else f"reward {line['reward']:.3g}"
            say(f"    | {score}: {_shortened(line['prompt'])!r} -> {_shortened(line['text'])!r}")
        elif line["kind"] == "sample":
            text = textwrap.indent(printable(line["prompt"] + line["text"]), "    | ", lambda _: True)
            say(f"{label}  sample\n{text}")

    def _label(self, step: int) -> str:
        return f"step {step:>{len(str(self._steps))}}/{self._steps}"

    def _render(self) -> Table:
        row = Table.grid(padding=(0, 2))
        row.add_row(
            Text(self._label(self._step), no_wrap=True),
            ProgressBar(self._steps, self._step, width=10),
            Text(self._status, no_wrap=True),
        )
        return row
