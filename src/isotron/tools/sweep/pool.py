"""Divides the machine among a sweep's workers, and hands each idle worker the next point to train."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from isotron import hardware
from isotron.config import either
from isotron.config.layout import ParallelDims, choose_layout
from isotron.config.stages import flops_until
from isotron.errors import InputError, counted
from isotron.process import QUIET_STOP, STOP_SIGNALS, STOPPED_EARLY, announce_save, handling
from isotron.tools.sweep import sharing
from isotron.tools.sweep.points import Point
from isotron.tools.sweep.worker import AttemptResult, quiet_attempt

_SECONDS_BETWEEN_REPORTS = 60
_USABLE_MEMORY = 0.8
_STOPPED_CODES = {STOPPED_EARLY, *(-number for number in STOP_SIGNALS)}


@dataclass(frozen=True)
class Allocation:
    """The number of points that run at once, and the devices and threads that each of them gets."""

    jobs: int
    device: torch.device
    devices: int
    """This is the number of accelerators that each point sees, which is 0 on a CPU."""

    @classmethod
    def of(cls, points: list[Point], jobs: int | None) -> "Allocation":
        """Give each point as little as it needs, since small runs make poor use of more."""
        systems = [point.config.system for point in points]
        kinds = {hardware.pick_device(name) for name in {system.device for system in systems}}
        device = min(kinds, key=lambda kind: hardware.backend(kind).is_host)
        processes = max(choose_layout(system, None, 0).size for system in systems)
        if (backend := hardware.backend(device)).is_host:
            threads = max(either(system.threads, 1) for system in systems)
            fitting = hardware.default_threads() // (processes * threads)
        else:
            fitting = hardware.device_count(device) // processes if backend.visible_devices else 1
        jobs = max(1, min(len(points), jobs or fitting))
        count = hardware.device_count(device)
        if count and processes > count:
            raise InputError(f"system: a point needs {processes} devices, and this machine has {count}.")
        return cls(jobs, device, count and max(processes, count // jobs))

    def within_memory(self, points: list[Point]) -> "Allocation":
        """Run fewer points at once on a CPU, if the largest would not fit together."""
        if not hardware.backend(self.device).is_host:
            return self
        needs = sorted((point.memory * self.layout(point).size for point in points), reverse=True)
        room = _USABLE_MEMORY * hardware.total_memory(self.device)
        jobs = max([1, *(count for count in range(1, self.jobs + 1) if sum(needs[:count]) <= room)])
        return Allocation(jobs, self.device, self.devices)

    def layout(self, point: Point) -> ParallelDims:
        is_host = hardware.backend(hardware.pick_device(point.config.system.device)).is_host
        return choose_layout(point.config.system, None, 0 if is_host else self.devices)

    def threads(self, point: Point) -> int:
        share = hardware.default_threads() // (self.jobs * self.layout(point).size)
        return either(point.config.system.threads, max(1, share))

    def environment(self, slot: int) -> dict[str, str]:
        """Return the variables that show a worker only its own accelerators."""
        if not (self.devices and (names := hardware.backend(self.device).visible_devices)):
            return {}
        name = next((name for name in names if os.environ.get(name)), names[-1])
        count = hardware.device_count(self.device)
        known = os.environ[name].split(",") if os.environ.get(name) else list(map(str, range(count)))
        first = slot % (count // self.devices) * self.devices
        return {name: ",".join(known[first : first + self.devices])}

    def __str__(self) -> str:
        each = f", each on {counted(self.devices, f'{self.device.type} device')}" * bool(self.devices)
        return f"{self.jobs} at a time{each}"


class _Worker:
    """A worker's process, which is started when it is first needed, and again after it has gone."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self.process: subprocess.Popen[str] | None = None

    def begin(self, job: dict[str, object], report: Callable[[AttemptResult], None]) -> None:
        process = self.process = self.process or subprocess.Popen(
            [sys.executable, "-P", "-m", "isotron.tools.sweep.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | self._environment | {QUIET_STOP: "1"},
            text=True,
        )
        threading.Thread(target=lambda: report(self._ask(process, job)), daemon=True).start()

    def _ask(self, process: "subprocess.Popen[str]", job: dict[str, object]) -> AttemptResult:
        assert process.stdin and process.stdout
        with suppress(OSError):
            print(json.dumps(job), file=process.stdin, flush=True)
        if (line := process.stdout.readline()).endswith("\n"):
            kind, reason, notes, retires = json.loads(line)
            if retires:
                self.close()
            return AttemptResult(kind, reason, tuple(notes))
        self.close()
        if (code := process.returncode) in _STOPPED_CODES:
            return AttemptResult("stopped", "a signal")
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        hint = " If the machine ran out of memory, lower --jobs." * (code == -signal.SIGKILL)
        return AttemptResult("failed", f"Its process {how}.{hint}")

    def close(self, kills: bool = False) -> None:
        if process := self.process:
            if kills:
                process.kill()
            with suppress(OSError, ValueError):
                process.communicate()
            self.process = None


class Pool:
    """Trains the points, the longest first. Without `plugins` for workers to load, it uses this process."""

    def __init__(
        self, points: list[Point], allocation: Allocation, plugins: list[str] | None, started: float
    ) -> None:
        self._plugins, self._started = plugins, started
        self.followers = sharing.followers(points)
        later = {one.name for family in self.followers.values() for one in family}
        self._ready = sorted((point for point in points if point.name not in later), key=_flops, reverse=True)
        self._workers = [_Worker(allocation.environment(slot)) for slot in range(allocation.jobs)]
        self.running: dict[_Worker, Point] = {}
        self._ended = queue.SimpleQueue[tuple[_Worker, int | None, AttemptResult]]()
        self._is_stopping = self._has_begun = False

    def outcomes(self) -> Iterator[tuple[Point, AttemptResult] | None]:
        """Yield each point with its result as it ends, and None after each minute in which none has."""
        with handling(STOP_SIGNALS, self._forward_signal):
            try:
                while self._assign_points():
                    try:
                        worker, pause, outcome = self._ended.get(timeout=_SECONDS_BETWEEN_REPORTS)
                    except queue.Empty:
                        yield None
                        continue
                    point = self.running.pop(worker)
                    if pause and outcome.kind == "stopped" and sharing.saved_step(point) == pause:
                        self._ready.insert(0, point)
                        continue
                    self._ready += self.followers.pop(point.name, []) if outcome.kind != "stopped" else []
                    is_signal = outcome.kind == "stopped" and outcome.reason.startswith("SIG")
                    self._is_stopping |= is_signal and self._plugins is None  # The run's handler took it.
                    if self._plugins is not None:  # The worker need not wait while the results are written.
                        self._assign_points()
                    yield point, outcome
            finally:
                for worker in self._workers:
                    worker.close(kills=worker in self.running)

    def _forward_signal(self, number: int, frame: object) -> None:
        if not self._is_stopping and any(worker.process for worker in self.running):
            announce_save(number)
        self._is_stopping = True
        for process in filter(None, [worker.process for worker in self._workers]):
            process.send_signal(number)

    def _assign_points(self) -> bool:
        """Give every idle worker a point, and return whether any is at work."""
        for worker in self._workers:
            if worker not in self.running and self._ready and not self._is_stopping:
                limit = self._ready[0].config.system.time_limit
                if not (limit and time.time() > self._started + limit and self._has_begun):
                    self._begin(worker, self._ready.pop(0))
        return bool(self.running)

    def _begin(self, worker: _Worker, point: Point) -> None:
        self.running[worker], self._has_begun = point, True
        family, step = self.followers.get(point.name, []), sharing.saved_step(point)
        while family and sharing.fork_step(family[0]) <= step:
            if sharing.fork_step(family[0]) == step and not family[0].folder.exists():
                sharing.fork(point, family[0])
            self._ready.append(family.pop(0))
        pause = sharing.fork_step(family[0]) if family else None
        if self._plugins is None:
            self._ended.put((worker, pause, quiet_attempt(point.config, self._started, pause)))
            return
        job: dict[str, object] = {
            "config": point.config.model_dump(mode="json", exclude_unset=True),
            "pause_after": pause,
        }
        job |= {"plugins": self._plugins, "started": self._started}
        worker.begin(job, lambda outcome: self._ended.put((worker, pause, outcome)))


def _flops(point: Point) -> int:
    assert point.resolved
    return flops_until(point.resolved.written, point.resolved.train.steps)
