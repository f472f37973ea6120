"""The failures that isotron explains itself, and the notices that keep anything from being silent."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

log = logging.getLogger("isotron")

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class IsotronError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(IsotronError):
    """A config, file or argument that cannot work."""

    exit_code = 2


def with_exit_code(code: int, message: str) -> IsotronError:
    """The failure that another process has reported."""
    return InputError(message) if code == InputError.exit_code else IsotronError(message)


def notice(message: str) -> None:
    """Tell the user of something that they did not ask for."""
    log.warning("%s", message)


@contextmanager
def collected_notices(level: int = 0) -> Iterator[list[str]]:
    """Yield a list that takes the messages instead of the log. Those below `level` are dropped."""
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
    """Around the import of an optional package."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{what} needs the package {error.name}. Run: pip install 'isotron[{extra}]'"
        ) from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest valid spelling, or nothing if none is near."""
    near = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def counted(count: int, noun: str) -> str:
    """As in `1 step` or `2,000 steps`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[object], most: int = 3) -> str:
    """The first few of a list, for a message."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def without_secrets(text: str) -> str:
    """Without the password or the signature of any URL in it."""
    return re.sub(r"(?<=://)[^/@\s]*@|\?[^/\s]*=\S*", "", text)


def reason_of(error: BaseException) -> str:
    """Another library's failure, as a clause for one of our messages."""
    return without_secrets(f"{type(error).__name__}: {error}".splitlines()[0].rstrip("."))


def printable(text: str) -> str:
    """Text that a terminal shows and does not obey: control characters become escapes."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
