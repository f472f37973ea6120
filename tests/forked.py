"""Runs the `isotron` command in forks of a process that has imported torch, so that it starts quickly."""

import gc
import importlib
import json
import os
import resource
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path
from types import GenericAlias, SimpleNamespace
from typing import ClassVar

_IMPORTS = (
    "isotron.cli",
    "isotron.training.run",
    "s3fs",
    "tenacity",
    "torch.distributed.fsdp",
    "torch._dynamo",
)


class Command:
    """A running command. `output` grows with what it and its ranks print."""

    def __init__(self, server, request):
        (output, its_output), (status, its_status) = os.pipe(), os.pipe()
        socket.send_fds(server, [json.dumps(request).encode()], [its_output, its_status])
        os.close(its_output), os.close(its_status)
        self.output, self._status = "", os.fdopen(status)
        self.pid = int(self._status.readline())
        self._reader = threading.Thread(target=self._read, args=[output], daemon=True)
        self._reader.start()

    def _read(self, output):
        with os.fdopen(output, errors="replace") as lines:
            for line in lines:
                self.output += line

    @property
    def is_running(self):
        return self._reader.is_alive()

    def ranks(self):
        with suppress(OSError):
            return list(map(int, Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()))
        return []

    def wait(self, seconds=300):
        """Return the exit code, once the ranks have ended too."""
        self._reader.join(seconds)
        assert not self.is_running, f"It hangs:\n{self.output[-3000:]}"
        with self._status:
            return int(self._status.readline())


@contextmanager
def fork_server():
    """Yield a function that starts `isotron ARGUMENTS`, with the environment as it is now."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs), ours, theirs:
        yield lambda *arguments, **options: Command(ours, {"arguments": arguments, **options})


def _fork(work):
    if pid := os.fork():
        return pid
    code = 1
    try:
        code = work() or 0
    except SystemExit as end:
        code = end.code
    except KeyboardInterrupt:
        code = 130
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


class _Rank:
    """Stands for `subprocess.Popen` in isotron's launcher, and runs the same module."""

    __class_getitem__ = classmethod(GenericAlias)
    pipes: ClassVar[list[int]] = []

    def __init__(self, command, stdin, env):
        def work():
            os.dup2(reading, 0)
            for pipe in self.pipes:
                os.close(pipe)
            os.environ.update(env)
            for number in sys.modules["isotron.process"].STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            sys.modules["isotron.errors"].log.handlers.clear()
            runpy.run_module(command[-1], run_name="__main__")

        reading, writing = os.pipe()
        self.pipes.append(writing)
        self.pid, self.code = _fork(work), None

    def poll(self, flags=os.WNOHANG):
        if self.code is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.code = os.waitstatus_to_exitcode(ended[1])
        return self.code

    def send_signal(self, number):
        if self.code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self):
        self.poll(0)


def _run(arguments, slow_after=None, file_size=None):
    """Run the command. Steps after `slow_after` take longer and longer, and `file_size` fills the disk."""
    from isotron.cli import main
    from isotron.parallel import launch
    from isotron.training import loop

    def slowed(state, step_input, config, step=loop.train_step):
        time.sleep(0.02 * max(0, state.step - slow_after))
        return step(state, step_input, config)

    sys.dont_write_bytecode = True  # Under a limit on the size of files, Python 3.11 stores half of a .pyc.
    if slow_after is not None:
        loop.train_step = slowed
    if file_size is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
    launch.subprocess = SimpleNamespace(Popen=_Rank, PIPE=subprocess.PIPE)
    main(arguments)


def _supervise(request, output, status):
    def work():
        os.dup2(output, 1), os.dup2(output, 2)
        _run(**json.loads(request))

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.write(status, b"%d\n" % (pid := _fork(work)))
    os.close(output)
    os.write(status, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _serve():
    importlib.import_module("isotron.process").tune_process()
    for name in _IMPORTS:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    requests = socket.socket(fileno=0)
    while (message := socket.recv_fds(requests, 2**16, 2))[0]:
        _fork(lambda: _supervise(message[0], *message[1]))
        for descriptor in message[1]:
            os.close(descriptor)


if __name__ == "__main__":
    _serve()
