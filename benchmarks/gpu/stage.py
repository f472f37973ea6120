"""A stage runs child processes under a time limit, and writes each result as soon as it is known."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
STAGE_SECONDS = 450
_SECONDS_TO_EXIT = 5
_LINES_OF_A_FAILURE = 12


@dataclass(frozen=True)
class Options:
    out: Path
    device: str = "cuda"
    tiny: bool = False
    time_scale: float = 1.0


@dataclass(frozen=True)
class Exit:
    """How a child process ended."""

    code: int | None
    """The exit code, which is None if the process ran out of time."""
    seconds: float
    output: str

    @property
    def ending(self) -> str:
        how = "out of time" if self.code is None else f"exit code {self.code}"
        return f"{how} after {self.seconds:.0f} s"


class Stage:
    """It appends to `report.md`, `results.jsonl` and its own log, so a rerun loses no earlier result."""

    def __init__(self, name: str, options: Options, scratch: Path) -> None:
        options.out.mkdir(parents=True, exist_ok=True)
        self.name, self.options = name, options
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=scratch))
        """The children's working directory, which is temporary."""
        self.failures: list[str] = []
        self._log = options.out / f"{name}.log"
        self._started = time.monotonic()

    def perform(self, work: Callable[["Stage"], None], machine: str) -> str:
        """Do the stage's work, and return the sentence that says how it went."""
        tiny = ", tiny shapes" if self.options.tiny else ""
        self.say(f"\n## {self.name}\n\n{machine}{tiny}, {time.strftime('%Y-%m-%d %H:%M')}\n")
        try:
            work(self)
        except Exception:
            self.check("the stage runs to its end", False, traceback.format_exc())
        verdict = f"FAILED ({'; '.join(self.failures)})" if self.failures else "passed"
        self.say(f"\n{(ending := f'{self.name}: {verdict}, in {time.monotonic() - self._started:.0f} s.')}")
        return ending

    def say(self, text: str) -> None:
        print(text, flush=True)
        with (self.options.out / "report.md").open("a", encoding="utf-8") as report:
            print(text, file=report)

    def record(self, name: str, **figures: Any) -> None:
        line = {"stage": self.name, "name": name, "device": self.options.device, "tiny": self.options.tiny}
        with (self.options.out / "results.jsonl").open("a", encoding="utf-8") as results:
            print(json.dumps(line | figures), file=results)

    def check(self, name: str, passed: bool, detail: str = "") -> bool:
        self.say(f"- {'ok' if passed else 'FAILED'}: {name}{f' ({detail})' if detail else ''}")
        self.record(name, passed=passed, detail=detail)
        if not passed:
            self.failures.append(name)
        return passed

    def check_exit(self, name: str, ended: Exit, expected: int = 0) -> bool:
        """Check a child's exit code, and show the end of its output if that is wrong."""
        if passed := self.check(name, ended.code == expected, ended.ending):
            return passed
        lines = [line[:200] for line in ended.output.splitlines()[-_LINES_OF_A_FAILURE:]]
        self.say("\n".join(["```", *lines, f"```\nThe whole output is in {self._log.name}."]))
        return passed

    def run(
        self,
        *arguments: str | Path,
        seconds: float = STAGE_SECONDS,
        env: Mapping[str, str] | None = None,
        kill_when: Callable[[], bool] = lambda: False,
    ) -> Exit:
        """Run Python for so many seconds, or for what is left of the stage. `kill_when` sends SIGKILL."""
        started, scale = time.monotonic(), self.options.time_scale
        deadline = min(started + seconds * scale, self._started + STAGE_SECONDS * scale)
        if deadline <= started:
            return Exit(None, 0.0, "")
        command = [sys.executable, *map(str, arguments)]
        with self._log.open("a+b", buffering=0) as log:
            log.write(f"\n$ {shlex.join(command)}\n".encode())
            start = log.tell()
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={**self._environment(), **(env or {})},
                start_new_session=True,
            )
            in_time = _wait(process, deadline, kill_when)
            log.seek(start)
            output = log.read().decode(errors="replace")
        return Exit(process.returncode if in_time else None, time.monotonic() - started, output)

    def _environment(self) -> dict[str, str]:
        """A child sees only the first GPU, since a run would otherwise use them all."""
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        return os.environ | {
            "CUDA_VISIBLE_DEVICES": first if self.options.device == "cuda" else "",
            "HF_HUB_OFFLINE": "1",
            "ISOTRON_CACHE": str(self.folder / "cache"),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
        }


def _wait(process: subprocess.Popen[bytes], deadline: float, kill_when: Callable[[], bool]) -> bool:
    """Return whether the process ended in time. Its process group is gone afterwards in any case."""
    try:
        while process.poll() is None and not kill_when():
            if time.monotonic() > deadline:
                os.killpg(process.pid, signal.SIGINT)  # Python then prints where it was stuck.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_EXIT)
                return False
            time.sleep(0.02)
        return True
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
