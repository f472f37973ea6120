"""Logs to Weights & Biases and TensorBoard. If either one fails, training continues without it."""

import re
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from isotron.config import Config
from isotron.config.loading import user_path
from isotron.config.schema import LogConfig
from isotron.errors import InputError, notice, printable, reason_of, without_secrets
from isotron.report.metrics import METRICS, SAMPLE_KINDS, read_lines

_SECONDS_TO_CONNECT = 45
_SECONDS_TO_FINISH = 15.0


def check_trackers(config: LogConfig) -> None:
    for package, wanted in (("wandb", config.wandb), ("tensorboard", config.tensorboard)):
        if wanted and not find_spec(package):
            raise InputError(
                f"log.{package} needs the package {package}. Run: pip install 'isotron[{package}]'"
            )


def scalars(line: dict[str, Any]) -> dict[str, float]:
    """Return a line's numbers, under names such as `train/loss` or `eval/sources/notes/val_loss`."""

    def walk(name: str, value: Any) -> Iterator[tuple[str, float]]:
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from walk(f"{name}/{key}", inner)
        elif isinstance(value, int | float):
            yield name, value

    if (kind := line["kind"]) in SAMPLE_KINDS:
        return {}
    figures = {key: value for key, value in line.items() if key != "step"}
    if kind == "skipped":
        figures["count"] = 1
    if len(line.get("sources", ())) < 2:  # One source's figures are the total's.
        figures.pop("sources", None)
    return dict(walk(f"task/{line['name']}" if kind == "task" else kind, figures))


def _shareable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shareable(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_shareable, value))
    return without_secrets(value) if isinstance(value, str) and re.match(r"[\w+:]+://", value) else value


class _Wandb:
    def __init__(self, config: Config, run_id: str, resumed: int | None) -> None:
        import wandb

        self._table, settings = wandb.Table, config.log
        self._run = wandb.init(
            project=settings.wandb,
            entity=settings.wandb_entity,
            name=settings.wandb_name or Path(config.run.dir).absolute().name,
            id=run_id,
            resume="allow",
            dir=config.run.dir,
            reinit="create_new",
            settings=wandb.Settings(
                console="off",
                quiet=True,
                init_timeout=_SECONDS_TO_CONNECT,
                login_timeout=1,
                finish_timeout=_SECONDS_TO_FINISH,
                finish_timeout_raises=True,
            ),
        )
        self._run.config.update(_shareable(config.model_dump(mode="json")), allow_val_change=True)
        # wandb's own step can only increase, so it would drop the steps that run again after a kill.
        self._run.define_metric("*", step_metric="step")
        lines = read_lines(Path(config.run.dir, METRICS))
        self._samples = [_sample_row(line) for line in lines if line["kind"] in SAMPLE_KINDS]

    def write(self, line: dict[str, Any]) -> None:
        values: dict[str, Any] = scalars(line)
        if line["kind"] in SAMPLE_KINDS:
            self._samples.append(_sample_row(line))
            values["samples"] = self._table(["step", "prompt", "text"], self._samples[-200:])
        if values:
            self._run.log(values | {"step": line["step"]})

    def rewind(self, step: int) -> None:
        self._samples = [row for row in self._samples if row[0] <= step]

    def close(self) -> None:
        self._run.finish()


def _sample_row(line: dict[str, Any]) -> list[Any]:
    return [line["step"], line["prompt"], line["text"]]


class _TensorBoard:
    def __init__(self, config: Config, run_id: str, resumed: int | None) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        place = config.log.tensorboard
        folder = Path(config.run.dir) / user_path("tensorboard" if place is True else str(place))
        self._events, is_new = event_pb2, not any(folder.glob("events.out.*"))
        self._writer = EventFileWriter(str(folder), flush_secs=10)
        self.rewind(-1 if resumed is None else resumed)
        if is_new:
            for line in read_lines(Path(config.run.dir, METRICS)):
                self.write(line)

    def write(self, line: dict[str, Any]) -> None:
        event = self._events.Event(wall_time=time.time(), step=line["step"])
        for tag, number in scalars(line).items():
            event.summary.value.add(tag=printable(tag), simple_value=number)
        if line["kind"] in SAMPLE_KINDS:
            value = event.summary.value.add(tag=f"samples/{printable(line['prompt'][:40])}".rstrip("/"))
            value.metadata.plugin_data.plugin_name, value.tensor.dtype = "text", "DT_STRING"
            # TensorBoard renders text as Markdown, which leaves only a code block as it is.
            code = textwrap.indent(printable(line["prompt"] + line["text"]), "    ", lambda _: True)
            value.tensor.string_val.append(code.encode())
        self._writer.add_event(event)

    def rewind(self, step: int) -> None:
        """Log a session start, which makes TensorBoard hide what it has of the steps after this one."""
        start = self._events.SessionLog(status=self._events.SessionLog.START)
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step + 1, session_log=start))

    def close(self) -> None:
        self._writer.close()


class Trackers:
    """The trackers that the config enables. One that fails is dropped, with a notice."""

    def __init__(self, config: Config, run_id: str, resumed: int | None) -> None:
        """Open the trackers. `resumed` is the step after which the run resumes, or None for a new run."""
        self._open: dict[str, Any] = {}
        for name, wanted, kind in (
            ("Weights & Biases", config.log.wandb, _Wandb),
            ("TensorBoard", config.log.tensorboard, _TensorBoard),
        ):
            try:
                if wanted:
                    self._open[name] = kind(config, run_id, resumed)
            except Exception as error:
                _gave_up(name, error)

    def write(self, line: dict[str, Any]) -> None:
        self._each(lambda tracker: tracker.write(line))

    def rewind(self, step: int) -> None:
        self._each(lambda tracker: tracker.rewind(step))

    def close(self) -> None:
        """Close the trackers. One that hangs must not keep a stopped run from exiting."""
        thread = threading.Thread(target=self._each, args=[lambda tracker: tracker.close()], daemon=True)
        thread.start()
        thread.join(seconds := 1.2 * _SECONDS_TO_FINISH)
        if thread.is_alive():
            notice(f"{' or '.join(self._open)} has not finished in {seconds:.0f} s. {METRICS} has it all.")

    def _each(self, action: Callable[[Any], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                action(tracker)
            except Exception as error:
                del self._open[name]
                _gave_up(name, error)


def _gave_up(name: str, error: Exception) -> None:
    reason = reason_of(error)
    notice(f"{name} has failed ({reason}), and gets nothing more until the next start. {METRICS} has it all.")
