"""PyTorch profiler traces of chosen steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import torch

from isotron.checkpoint.manifest import folder_name
from isotron.config import Config
from isotron.config.loading import user_path
from isotron.errors import log, notice
from isotron.training.state import TrainState


class Profiler:
    def __init__(self, config: Config, state: TrainState) -> None:
        self._settings, self._leads = config.profile, state.groups.is_main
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
        if self._leads and step in settings.start and not self._running:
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
