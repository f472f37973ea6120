"""isotron's exceptions, its notices to the user, and the helpers that word their messages."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger("isotron")

_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\r?\n(?:ext-.*\n)*oid \w+:\w+\r?\nsize \d+\s*\Z")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class IsotronError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(IsotronError):
    """A config, file or argument that cannot work."""

    exit_code = 2


class AbsentError(InputError):
    """A server or store has answered that something does not exist."""


class DeniedError(InputError):
    """A server or store has refused access."""


class ChangedFileError(InputError):
    """A file has changed while it was being read."""

    @classmethod
    def of(cls, file: object) -> "ChangedFileError":
        return cls(
            f"{file} has changed, or been touched, while it was being read. The next start checks it anew."
        )


class UnavailableError(IsotronError):
    """A server or store has been unavailable for too long. The same command may work later."""

    exit_code = 75  # Schedulers requeue on EX_TEMPFAIL.


class DivergedError(IsotronError):
    """A run has diverged, and no rollback is left. The message is the `cause`, and then any advice."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}" if advice else cause)
        self.cause = cause


def with_exit_code(code: int, message: str) -> IsotronError:
    """Rebuild the error that another process reported, from its exit code and its message."""
    kinds = {kind.exit_code: kind for kind in (InputError, UnavailableError)}
    return kinds.get(code, IsotronError)(message)


def in_words(error: BaseException) -> str:
    """Return an error's message. An OSError's starts with the file that it is about."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename2 or error.filename}: {error.strerror}."
    return str(error)


def notice(message: str) -> None:
    """Tell the user of something that they did not ask for."""
    log.warning("%s", message)


@contextmanager
def collected_notices(level: int = 0) -> Iterator[list[str]]:
    """Yield a list that collects log messages in place of the log. Those below `level` are dropped."""
    notes: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno >= level:
            notes.append(record.getMessage())
        return False

    log.addFilter(keep)
    try:
        yield notes
    finally:
        log.removeFilter(keep)


@contextmanager
def needing_extra(extra: str, what: str) -> Iterator[None]:
    """Turn a failed import of an optional package into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{what} needs the package {error.name}. Run: pip install 'isotron[{extra}]'"
        ) from None


def refuse_lfs_pointer(data: bytes, origin: object) -> None:
    """Refuse the small text that a clone without Git LFS has in place of a file."""
    if _LFS_POINTER.match(data):
        raise InputError(
            f"{origin} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
        )


def refuse_lfs_file(path: Path) -> None:
    """Refuse a local file that is a Git LFS pointer. One that cannot be read is left to its reader."""
    with suppress(OSError), path.open("rb") as file:
        refuse_lfs_pointer(file.read(1024), path)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest known spelling, or "" if none is near."""
    near = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in `1 step` or `2,000 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[object], most: int = 3) -> str:
    """Join the first few names for a message, and say how many more there are."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def without_secrets(text: str) -> str:
    """Remove the credentials and the query string, which may hold a signature, from each URL in the text."""
    return re.sub(r"(?<=://)[^/@\s]*@|\?[^/\s]*=\S*", "", text)


def reason_of(error: BaseException) -> str:
    """Describe another library's exception in one line, for use inside one of our messages."""
    return without_secrets(f"{type(error).__name__}: {error}".splitlines()[0].rstrip("."))


def printable(text: str) -> str:
    """Replace control characters with escapes, so that a terminal shows them and does not act on them."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


@contextmanager
def naming_key(key: str) -> Iterator[None]:
    """Prefix any InputError with the config key or the name that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
