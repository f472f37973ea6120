"""Builds and loads `guard.cc`, without which a CPU build of torch refuses any tensor on "cuda"."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

_ROOT = Path(__file__).parents[1]
_SOURCE = Path(__file__).with_name("guard.cc")
_COMPILER = os.environ.get("CXX", "g++")


def obstacle() -> str | None:
    """Why the stand-ins cannot run here, if they cannot. They lean on the internals of the pinned torch."""
    pins = dict(line.partition("==")[::2] for line in (_ROOT / "constraints.txt").read_text().splitlines())
    pinned, found = pins["torch"].partition("+")[0], version("torch")
    if found.partition("+")[0] != pinned:
        return f"the rehearsal is written for torch {pinned}, and this is {found}"
    if sys.platform != "linux" or any((_torch_folder() / "lib").glob("libc10_*.so")):
        return "the rehearsal needs a CPU build of torch on Linux"
    return None if shutil.which(_COMPILER) else f"the compiler {_COMPILER} is not installed"


def reason_to_skip() -> str | None:
    """Why a test should skip. In CI none does, so that a lost rehearsal fails instead of going unnoticed."""
    return None if os.environ.get("CI") else obstacle()


def build() -> Path:
    """Compile the library, unless this source has been compiled for this torch, and return its path."""
    torch = _torch_folder()
    digest = hashlib.sha256(_SOURCE.read_bytes() + f"{version('torch')} {torch}".encode()).hexdigest()
    library = _ROOT / "build" / "rehearsal" / f"guard-{digest[:16]}.so"
    if library.exists():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".tmp")
            command = [_COMPILER, "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", str(_SOURCE)]
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, *linking, "-o", str(unfinished)], check=True)
            unfinished.replace(library)
    return library


@cache
def load() -> None:
    """Register the device with torch's C++ core. It must be called before torch is imported."""
    if "torch" in sys.modules:
        raise RuntimeError("torch is imported and has looked for CUDA already. Call guard.load() earlier.")
    if reason := obstacle():
        raise RuntimeError(f"No device can be simulated: {reason}.")
    ctypes.CDLL(str(build()))


def _torch_folder() -> Path:
    spec = find_spec("torch")
    assert spec and spec.origin
    return Path(spec.origin).parent
