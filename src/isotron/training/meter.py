"""Times and profiles steps without waiting for the device, and reads their outputs when asked."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from isotron import hardware
from isotron.checkpoint.manifest import folder_name
from isotron.config import ResolvedConfig
from isotron.config.cost import flops_per_token
from isotron.config.loading import user_path
from isotron.data import Cursor
from isotron.errors import log, notice
from isotron.training.state import TrainState
from isotron.training.step import StepInput, StepOutput

_STARVED_SHARE, _STARVED_SECONDS = 0.25, 30


class StepStatus(NamedTuple):
    """A step's results once the host has read them."""

    cursor: Cursor
    loss: float
    grad_norm: float
    skipped: str | None
    """This says why the update was skipped, if it was."""
    bad_in_a_row: int


@dataclass
class _Sums:
    """Totals over the steps since the last `train` line of the metrics."""

    steps: int = 0
    seconds: float = 0.0
    loops: int = 0
    tokens: int = 0
    supervised: int = 0
    waited: float = 0.0
    """These are the seconds spent waiting for data."""


class Meter:
    """Measures throughput. Its clock runs only during steps, so evaluation and saves do not count."""

    def __init__(self, state: TrainState, config: ResolvedConfig) -> None:
        self._state = state
        self._config = config
        self._pending: list[StepOutput] = []
        self._last: dict[str, Any] = {}
        self._sums = _Sums()
        self._starved_seconds = 0.0
        self._since = time.perf_counter()
        self.step_seconds = 0.0
        """This is the mean step time since the clock last started."""

    def waiting_for(self, step_inputs: Iterator[StepInput]) -> Iterator[StepInput]:
        """Yield the inputs, and record how long each one was waited for."""
        while True:
            started = time.perf_counter()
            if (step_input := next(step_inputs, None)) is None:
                return
            self._sums.waited += time.perf_counter() - started
            yield step_input

    def add(self, output: StepOutput) -> None:
        self._pending.append(output)
        self.step_seconds = (time.perf_counter() - self._since) / len(self._pending)

    def pause(self) -> list[StepStatus]:
        """Wait for the queued steps, stop the clock, and return each step's status."""
        pending, self._pending = self._pending, []
        if not pending:
            return []
        marks = torch.stack([output.status for output in pending]).tolist()
        statuses = [_status(output, *row) for output, row in zip(pending, marks, strict=True)]
        self._last = _step_figures(pending[-1], statuses[-1].grad_norm)
        self._sums.steps += len(pending)
        self._sums.seconds += time.perf_counter() - self._since
        self._sums.loops += sum(output.loops for output in pending)
        self._sums.tokens += sum(output.tokens for output in pending)
        self._sums.supervised += sum(output.normaliser for output in pending)
        return statuses

    def resume(self) -> None:
        self._since = time.perf_counter()

    def figures(self) -> dict[str, Any]:
        """Return the last step's metrics, with timings averaged since the previous call."""
        state, config = self._state, self._config
        sums, self._sums = self._sums, _Sums()
        length = config.data.sequence_length
        seconds = sums.seconds / sums.steps
        tokens_per_second = sums.tokens / sums.seconds
        peak = hardware.peak_flops(state.device, config.system.precision)
        flops = flops_per_token(config.model, length, config.lora, sums.loops / sums.steps) if peak else 0
        ranks = state.groups.all_gather((hardware.peak_memory_gib(state.device) or 0, sums.waited))
        memory, waited = map(max, zip(*ranks, strict=True))
        self._note_waiting(waited, sums.seconds)
        supervised = {"supervised_tokens_per_second": sums.supervised / sums.seconds}
        return {
            **self._last,
            **state.optimizer.learning_rates(config.schedule.lr_factor(state.step)),
            "tokens_seen": state.tokens_seen,
            "tokens_per_second": tokens_per_second,
            **(supervised if config.data.has_examples else {}),
            "step_seconds": seconds,
            "data_wait_seconds": waited / sums.steps,
            "memory_gib": memory or None,
            "mfu": peak and tokens_per_second * flops / (peak * state.groups.layout.size),
        }

    def _note_waiting(self, waited: float, seconds: float) -> None:
        before = self._starved_seconds
        if waited > _STARVED_SHARE * seconds:
            self._starved_seconds += waited
        if before <= _STARVED_SECONDS < self._starved_seconds:
            notice(f"Steps spend {waited / seconds:.0%} of their time waiting for data (data_wait_seconds).")


def _status(
    output: StepOutput, loss: float, grad_norm: float, spike: float, bad_in_a_row: float
) -> StepStatus:
    skipped = None
    if spike:
        skipped = "spike"
    elif not math.isfinite(grad_norm):
        skipped = "non-finite gradient"
    return StepStatus(output.cursor, loss, grad_norm, skipped, int(bad_in_a_row))


def _step_figures(output: StepOutput, grad_norm: float) -> dict[str, Any]:
    figures: dict[str, Any] = {name: mean.item() for name, mean in output.means.items()}
    figures |= output.figures | {"grad_norm": grad_norm}
    if output.loops:
        figures["loops"] = output.loops
    figures |= _expert_load(output.tokens_per_expert)
    if output.layer_norms:
        figures["grad_norms"] = {name: norm.item() for name, norm in output.layer_norms.items()}
    return figures


def _expert_load(counts: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Return each expert's tokens in the last step, as multiples of an even share."""
    loads = {layer: (row * len(row) / row.sum().clamp(min=1)).tolist() for layer, row in counts.items()}
    if not loads:
        return {}
    every = [share for load in loads.values() for share in load]
    return {"expert_load_max": max(every), "expert_load_min": min(every), "expert_load": loads}


class Profiler:
    """Runs torch's profiler on the main rank, from each step in `profile.start`, and writes Chrome traces."""

    def __init__(self, config: ResolvedConfig, state: TrainState) -> None:
        self._settings, self._is_main = config.profile, state.groups.is_main
        self._folder = Path(config.run.dir) / user_path(config.profile.dir)
        self._running: torch.profiler.profile | None = None
        self._first = 0
        past = [step for step in config.profile.start if step <= state.step and not self._path(step).exists()]
        if past:
            notice(
                f"profile.start: the run is already past step {past[0]:,}, which is therefore not profiled."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._finish()

    def _finish(self) -> None:
        if not self._running:
            return
        running, self._running = self._running, None
        running.stop()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            running.export_chrome_trace(str(self._path(self._first)))
            log.info("The profile is in %s", self._path(self._first))
        except (OSError, RuntimeError) as error:
            notice(f"The profile could not be written: {error}")

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        settings = self._settings
        if self._is_main and step in settings.start and not self._running:
            self._first = step
            self._running = torch.profiler.profile(
                record_shapes=settings.shapes, profile_memory=settings.memory, with_stack=settings.stack
            )
            self._running.start()
        if not self._running:
            yield
            return
        with torch.profiler.record_function(f"ProfilerStep#{step}"):
            yield
        if step + 1 >= self._first + settings.steps:
            self._finish()

    def _path(self, step: int) -> Path:
        return self._folder / f"{folder_name(step)}.pt.trace.json"
