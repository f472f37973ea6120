"""Calls functions in processes that pose as machines with H100s. Each call gets a fresh fork of one server.

The stand-ins change torch for good and must be loaded before it, so they cannot share the caller's process.
The server saves each call the seconds that importing torch and its compiler takes.
"""

import gc
import os
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from rehearsal import guard

T = TypeVar("T")
_ROOT = Path(__file__).parents[1]
_GPUS = 8


class RehearsalError(Exception):
    """A call failed in the worker. The message has its traceback."""


def triton_folder() -> Path:
    """Triton is installed apart, since torch behaves differently wherever it can import it."""
    return Path(os.environ.get("TRITON") or _ROOT / ".venv" / "triton")


class Worker:
    """A context manager. Functions, arguments and results must be picklable."""

    def __init__(self, with_triton: bool = False) -> None:
        self._connection, theirs = Pipe()
        paths = [os.environ.get("PYTHONPATH"), _ROOT, with_triton and triton_folder()]
        self._server = subprocess.Popen(
            [sys.executable, "-m", "rehearsal.worker", str(theirs.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))},
            pass_fds=[theirs.fileno()],
        )
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        self._server.wait()

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        self._connection.send((function, args, kwargs))
        result, failure = self._connection.recv()
        if failure:
            raise RehearsalError(failure)
        return result


def _serve(connection: Connection) -> None:
    guard.load()
    from rehearsal import h100

    h100.pose(_GPUS)
    import torch._dynamo
    import torch._inductor.compile_fx
    import torch.distributed.fsdp  # noqa: F401

    gc.freeze()  # Or each fork's collections would visit, and so copy, all that has been imported.
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            os._exit(0)
        if not (child := os.fork()):
            _answer(connection, request)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            connection.send((None, f"The process ended with status {status}."))


def _answer(connection: Connection, request: bytes) -> NoReturn:
    status = 1
    try:
        try:
            function, args, kwargs = pickle.loads(request)
            connection.send((function(*args, **kwargs), None))
        except Exception:
            connection.send((None, traceback.format_exc()))
        status = 0
    finally:
        os._exit(status)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
