"""Compiles and caches the C++ kernels for this CPU. It takes seconds, as they include no torch headers."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from isotron.errors import log

_SOURCES = Path(__file__).parent
_FLAGS = ("-O2", "-std=c++17", "-fopenmp", "-fPIC", "-fno-math-errno", "-fno-strict-aliasing")
_FOR_THIS_CPU = ("-march=native",)


class BuildError(Exception):
    pass


@cache
def cpu_flags() -> frozenset[str]:
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())
    return frozenset()


def suits_this_cpu() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64" and {"avx2", "fma"} <= cpu_flags()


def integers_are_faster() -> bool:
    """Say whether int16 matmuls beat fp32 here. With AVX-512 but no VNNI, fp32 is just as fast."""
    return "avx512f" not in cpu_flags() or "avx512_vnni" in cpu_flags()


@cache
def obstacle() -> str | None:
    """Return why the CPU kernels are unavailable, or None if they work. It builds them to find out."""
    if not suits_this_cpu():
        return "they need Linux and an x86 CPU with AVX2"
    try:
        library()
    except (BuildError, OSError) as error:
        return str(error)
    return None


@cache
def library() -> ctypes.CDLL:
    return load(_FOR_THIS_CPU)


def load(target: tuple[str, ...]) -> ctypes.CDLL:
    """Load the kernels from the cache, or build them. `target` has the instruction set's compiler flags."""
    sources = sorted([*_SOURCES.glob("*.cc"), *_SOURCES.glob("*.h")])
    facts = [*_FLAGS, *target, *sorted(cpu_flags()), *platform.libc_ver()]
    digest = hashlib.sha256(b"\0".join([*map(str.encode, facts), *map(Path.read_bytes, sources)]))
    try:
        path = _cache_folder() / f"{digest.hexdigest()[:24]}.so"
        if _is_whole(path):
            return ctypes.CDLL(str(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # Another rank may have built it meanwhile.
            return ctypes.CDLL(str(path)) if _is_whole(path) else _build(path, target)
    except (OSError, RuntimeError):  # No home folder, or one that is read-only or mounted noexec.
        with tempfile.TemporaryDirectory() as folder:
            return _build(Path(folder) / "kernels.so", target)


def _is_whole(path: Path) -> bool:
    """Check the checksum at the end of a cached library, since loading a truncated one kills the process."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _cache_folder() -> Path:
    """Return the folder for built kernels, which lies beside torch's other compiled extensions."""
    if named := os.environ.get("TORCH_EXTENSIONS_DIR"):
        return Path(named).absolute() / "isotron"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_extensions" / "isotron"


def _build(path: Path, target: tuple[str, ...]) -> ctypes.CDLL:
    name, *options = os.environ.get("CXX", "").split() or ["g++"]
    if not (compiler := shutil.which(name)):
        raise BuildError(f"the compiler {name} is not installed")

    def run(*arguments: str | Path) -> None:
        done = subprocess.run(
            [compiler, *options, *_FLAGS, *target, *arguments], capture_output=True, check=False
        )
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines() or ["it gave no reason"]
            raise BuildError(f"{name} failed: {next((line for line in lines if 'error' in line), lines[0])}")

    log.info("Building the CPU kernels")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, ThreadPoolExecutor() as pool:
        objects = {source: Path(folder) / f"{source.stem}.o" for source in _SOURCES.glob("*.cc")}
        list(pool.map(lambda source: run("-c", source, "-o", objects[source]), objects))
        run("-shared", *objects.values(), "-o", built := Path(folder) / path.name)
        built.write_bytes((content := built.read_bytes()) + hashlib.sha256(content).digest())
        built.replace(path)
    return ctypes.CDLL(str(path))
