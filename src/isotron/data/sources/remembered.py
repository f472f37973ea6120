"""Remembers what servers have listed, for the other ranks of a run and for a start without a network."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from isotron import atomic
from isotron.cache_folder import cache_root
from isotron.data import cache
from isotron.errors import InputError, UnavailableError, notice, without_secrets
from isotron.outside import retry_seconds

_SECONDS_WITH_A_COPY = 8.0
_shared: ContextVar[dict[str, Any] | None] = ContextVar("shared", default=None)


@contextmanager
def shared_listings(listings: dict[str, Any]) -> Iterator[None]:
    """Take listings from this dictionary of JSON values, and add to it those that it lacks."""
    token = _shared.set(listings)
    try:
        yield
    finally:
        _shared.reset(token)


def remembered(place: str, question: object, ask: Callable[[float], Any], offline: bool = False) -> Any:
    """Return `ask(seconds to retry for)`, a JSON value about `place`. In an outage, use the cached one."""
    shared, key = _shared.get(), cache.digest(place, question)
    if shared is None:
        shared = {}
    if key not in shared:
        shared[key] = _answer(place, key, ask, offline)
    return shared[key]


def _answer(place: str, key: str, ask: Callable[[float], Any], offline: bool) -> Any:
    if place != without_secrets(place):  # The answer would repeat the secret.
        return ask(retry_seconds())
    path, before = cache.entry("listings", key), None
    with suppress(OSError, ValueError):
        before = json.loads(path.read_bytes())
    if offline:
        if before is None:
            raise InputError(
                f"HF_HUB_OFFLINE is set, and {place} has not been prepared in {cache_root()}. "
                "Run `isotron prepare` once with a network."
            )
        return before
    try:
        answer = ask(retry_seconds() if before is None else min(retry_seconds(), _SECONDS_WITH_A_COPY))
    except UnavailableError:
        if before is None:
            raise
        notice(f"{place} is unavailable, so its files are taken as they were when it was last listed.")
        return before
    if answer != before:
        with suppress(OSError):  # A run can do without the copy.
            atomic.write_text(path, json.dumps(answer))
    return answer
