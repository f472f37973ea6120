"""The registry of named parts, and the loading of plugins that add to it.

isotron's own parts are registered in the same way. A config names a part, and never a module to import.
"""

import hashlib
import importlib
import marshal
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

from isotron.errors import InputError, IsotronError, suggestion

T = TypeVar("T")

BUILT_IN = {
    "activation": ("silu", "gelu", "gelu_new", "relu"),
    "attention": ("gqa", "mla"),
    "mlp": ("gated", "plain"),
    "norm": ("rms_norm", "layer_norm"),
    "family": (
        *("qwen3", "qwen3_moe", "qwen2", "llama", "smollm3", "starcoder2", "gpt2", "recurrent"),
        *("gemma2", "gemma3", "gemma4", "qwen3_5", "qwen3_5_moe", "qwen3_next", "gpt_oss", "phi3", "lfm2"),
        *("granite", "olmo2", "olmo3", "olmoe", "ministral3", "gpt_neox", "mixtral", "deepseek_v3"),
    ),
    "optimizer": ("muon", "adamw", "sgd"),
    "objective": ("lm", "dpo", "distill", "grpo"),
    "reward": ("exact", "numeric", "regex", "json", "length"),
    "transform": (),
    "callback": (),
}
"""The names of isotron's own parts, by kind. They let a config be checked before torch is imported."""
ENTRY_POINT_GROUP = "isotron.plugins"


@dataclass(frozen=True)
class _Entry:
    part: Any
    module: str
    """The module that registered the part."""
    file: str
    """That module's file. In a notebook, it is the name that Python has given to the cell."""
    line: int
    code_hash: str


_registry: dict[str, dict[str, _Entry]] = {kind: {} for kind in BUILT_IN}
_loaded: dict[str, str] = {}
"""Each loaded plugin's module name, by the path or import name with which another process loads it."""


def register(kind: str, name: str) -> Callable[[T], T]:
    """Return a decorator that makes a function or a class available to configs under this name."""
    if kind not in BUILT_IN:
        raise InputError(f"{kind} is not a kind of part. The kinds are {', '.join(BUILT_IN)}.")
    if not isinstance(name, str) or not name or name in ("auto", "null"):
        raise InputError(f"A part needs a name of its own, and {name!r} cannot be one.")
    caller = sys._getframe(1)
    module = caller.f_globals.get("__name__", "__main__")
    file, line = caller.f_code.co_filename, caller.f_lineno
    is_ours = module.startswith("isotron.")
    if name in BUILT_IN[kind] and not is_ours:
        raise InputError(f"isotron has its own {kind} named {name}. Choose another name.")
    # Running a notebook's cell again replaces its parts.
    if (earlier := _registry[kind].get(name)) and earlier.module != module and earlier.file != file:
        raise InputError(f"The {kind} {name} is already registered, by {earlier.file}. Choose another name.")

    def add(part: T) -> T:
        if kind != "family" and not callable(part):
            raise InputError(f"The {kind} {name} must be a function or a class, not {type(part).__name__}.")
        if kind == "activation" and (isinstance(part, type) or any(True for _ in _parameters(part))):
            raise InputError(
                f"The activation {name} must be a function, or a module instance without parameters. "
                "One with parameters belongs in an mlp of your own."
            )
        _registry[kind][name] = _Entry(
            part, module, file, line, "" if is_ours else _hash_of(Path(file), part)
        )
        return part

    return add


def _parameters(part: Any) -> Iterable[Any]:
    return part.parameters() if hasattr(part, "parameters") else ()


def _hash_of(file: Path, part: Any) -> str:
    code = file.read_bytes() if file.is_file() else marshal.dumps(getattr(part, "__code__", repr(part)))
    return hashlib.sha256(code).hexdigest()[:16]


def get(kind: str, name: str) -> Any:
    """Return a registered part. If it is missing, the error says which plugin option would supply it."""
    check(kind, name)
    return _registry[kind][name].part


def check(kind: str, name: str, key: str = "") -> None:
    """Refuse a name that is neither built in nor registered. `key` is the config key that holds it."""
    if name in BUILT_IN[kind] or name in _registry[kind] or name in (known := names(kind)):
        return
    if kind == "objective" and name in ("ipo", "simpo", "orpo", "kto"):
        loss = "apo_zero" if name == "kto" else name
        raise InputError(f"objective.name: for {name}, use objective.name=dpo objective.loss={loss}")
    hint = suggestion(name, known) or (f" There are: {', '.join(known)}." if known else "")
    raise InputError(
        f"{key + ': ' if key else ''}no {kind} named {name} is registered.{hint} "
        "If it is a plugin's, load that with --plugin FILE."
    )


def names(kind: str) -> list[str]:
    """List the names of a kind, those of installed plugins included."""
    _load_entry_points()
    return list(dict.fromkeys([*BUILT_IN[kind], *_registry[kind]]))


def is_plugin(kind: str, name: str) -> bool:
    return name not in BUILT_IN[kind]


def place_of(kind: str, name: str) -> str:
    """Return the file and the line that registered a part."""
    return f"{_registry[kind][name].file}, line {_registry[kind][name].line}"


def code_hash(kind: str, name: str) -> str:
    """Return a hash of the file that registered a part, so that editing the file invalidates caches."""
    check(kind, name)
    return _registry[kind][name].code_hash


def load_plugin(source: str | PathLike[str]) -> None:
    """Run a Python file, or import a module by its name, so that it registers its parts. It runs once."""
    source = fspath(source)
    path = Path(source).expanduser()
    is_module = path.suffix != ".py" and all(word.isidentifier() for word in source.split("."))
    if not is_module and not path.is_file():
        raise InputError(f"--plugin: {source} is not a Python file, nor the name of a module.")
    if (key := source if is_module else str(path.resolve())) in _loaded:
        return
    # The plugin may import the files beside it. They come last, so that they hide no installed package.
    if (folder := str(Path.cwd() if is_module else path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        _loaded[key] = importlib.import_module(source).__name__ if is_module else _run_file(Path(key))
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and is_module and f"{source}.".startswith(f"{error.name}."):
            raise InputError(f"--plugin: there is no module {source}. A file's name ends in .py.") from None
        raise InputError(f"The plugin {source} failed to load.\n{users_traceback(error)}") from error


def _run_file(path: Path) -> str:
    """Run a file as a module, unless the program has imported it already, and return the module's name."""
    name = path.stem
    if (file := getattr(sys.modules.get(name), "__file__", None)) and Path(file).resolve() == path:
        return name
    found = None if name in sys.modules or not name.isidentifier() else importlib.util.find_spec(name)
    if not (found and found.origin and Path(found.origin).resolve() == path):  # The name is taken.
        name = f"isotron_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec
    sys.modules[name] = module = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return name


@cache
def _load_entry_points() -> None:
    """Import the installed plugins. This waits until a name is unknown, so they slow no other command."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            if callable(loaded := entry.load()) and entry.attr:
                loaded()
        except Exception as error:
            raise InputError(
                f"The installed plugin {entry.name} failed to load.\n{users_traceback(error)}"
            ) from error


def for_other_processes(used: Iterable[tuple[str, str]]) -> list[str]:
    """Return what another process must load to have these parts, each given by its kind and name."""
    sources = list(_loaded)
    for kind, name in used:
        if not is_plugin(kind, name) or (entry := _registry[kind][name]).module in _loaded.values():
            continue
        if entry.module == "__main__":
            raise InputError(
                f"The {kind} {name} is registered by your program itself, which this run's other processes "
                "do not run. Move it to a file that the program imports, or start the program with torchrun."
            )
        sources.append(entry.module if "." in entry.module or "__init__" in entry.file else entry.file)
    return list(dict.fromkeys(sources))


def explained(error: Exception) -> Exception:
    """If a plugin's code raised the error, return an IsotronError with its traceback, or else the error."""
    files = {entry.file for entries in _registry.values() for entry in entries.values() if entry.code_hash}
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, IsotronError) or not any(frame.filename in files for frame in frames):
        return error
    return IsotronError(f"A plugin failed.\n{users_traceback(error, files)}")


def users_traceback(error: BaseException, files: set[str] | None = None) -> str:
    """Format a traceback from the first frame in `files`, without the frames of isotron and torch."""
    frames = traceback.extract_tb(error.__traceback__)
    first = next((index for index, frame in enumerate(frames) if frame.filename in (files or ())), 0)
    packages = (sys.modules.get(name) for name in ("isotron", "torch", "importlib"))
    hidden = ("<frozen", *(f"{Path(one.__path__[0])}/" for one in packages if one))
    shown = [frame for frame in frames[first:] if not Path(frame.filename).as_posix().startswith(hidden)]
    return "".join([*traceback.format_list(shown), *traceback.format_exception_only(error)]).rstrip()
