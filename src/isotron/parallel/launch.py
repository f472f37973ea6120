"""Starts a run's processes on this machine, passes signals on, and ends them all when one fails."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from torch.distributed import DistStoreError

from isotron import atomic, plugins
from isotron.errors import IsotronError, in_words, printable, with_exit_code
from isotron.parallel.world import STORE_FILE
from isotron.process import STOP_SIGNALS, STOPPED_EARLY, handling, watch_launcher

_POLL_SECONDS = 0.05
_STOPPED_CODES = {STOPPED_EARLY, *(-number for number in STOP_SIGNALS if number != signal.SIGINT)}
_IF_KILLED = " If the machine ran out of memory, lower system.micro_batch_size or set system.recompute=block."


def launch(command: list[str], count: int, request: Any) -> Any:
    """Run `command`, which calls `serve`, as each rank. Returns the main rank's answer. Both are JSON.

    Returns None if a stop signal has ended a rank before it had begun to train.
    """
    with tempfile.TemporaryDirectory(prefix="isotron-") as name:
        folder, processes = Path(name), list[subprocess.Popen[bytes]]()
        atomic.write_text(folder / "request", json.dumps(request))
        common = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), STORE_FILE: str(folder / "store")}
        if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
            common["GLOO_SOCKET_IFNAME"] = loopback

        def pass_on(number: int, frame: object) -> None:
            for process in processes:
                process.send_signal(number)

        with handling(STOP_SIGNALS, pass_on):
            try:
                for rank in map(str, range(count)):
                    env = os.environ | common | {"RANK": rank, "LOCAL_RANK": rank}
                    processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=env))
                while None in (codes := [process.poll() for process in processes]) and not any(codes):
                    time.sleep(_POLL_SECONDS)
                if (folder / "answer").exists():
                    return json.loads((folder / "answer").read_text())
                silent = {
                    code for rank, code in enumerate(codes) if not (folder / f"failure-{rank}").exists()
                }
                if silent & _STOPPED_CODES:
                    return None
                time.sleep(_POLL_SECONDS)  # A rank that was killed may be seen after one that noticed.
                _raise_first_failure(folder, [process.poll() for process in processes])
            finally:
                for process in processes:
                    process.kill()
                for process in processes:
                    process.communicate()


def _raise_first_failure(folder: Path, codes: list[int | None]) -> NoReturn:
    """Raise the error of the rank that failed first. The others fail only because that rank has gone."""
    for rank, code in enumerate(codes):
        if code in (-signal.SIGINT, 128 + signal.SIGINT):
            raise KeyboardInterrupt
        if code and not (folder / f"failure-{rank}").exists():
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = _IF_KILLED if code == -signal.SIGKILL else ""
            raise IsotronError(f"Rank {rank} {how}.{hint} The same command resumes from the last checkpoint.")
    _, message, code = min(json.loads(path.read_text()) for path in folder.glob("failure-*"))
    raise with_exit_code(code, message)


def serve(work: Callable[[Any], Any]) -> NoReturn:
    """Run `work` on the launcher's request in this rank, write the answer or the failure, and exit."""
    folder = Path(os.environ[STORE_FILE]).parent
    rank = os.environ["RANK"]
    code = 0
    watch_launcher(lambda: os.read(0, 1))  # It never writes to this pipe, which closes however it ends.
    try:
        answer = work(json.loads((folder / "request").read_text()))
        if rank == "0":
            atomic.write_text(folder / "answer", json.dumps(answer))
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except Exception as raised:
        error = plugins.explained(raised)
        if isinstance(error, DistStoreError):
            error = IsotronError(f"{os.environ[STORE_FILE]}, the file in which the ranks meet: {error}.")
        code = getattr(error, "exit_code", 1)
        explained = isinstance(error, IsotronError | OSError)
        message = in_words(error) if explained else f"Rank {rank} failed:\n{traceback.format_exc()}"
        try:
            atomic.write_text(folder / f"failure-{rank}", json.dumps([time.time(), message, code]))
        except OSError:  # The disk is full, which may be the failure itself.
            print(f"error: {printable(message)}", file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)  # An orderly exit could wait for ranks that are gone.
