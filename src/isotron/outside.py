"""Retries calls to servers and stores, and tells what is absent or refused from what is only unavailable.

Every call that leaves this machine goes through `retried`.
"""

import errno
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, TypeVar

from isotron.errors import (
    AbsentError,
    DeniedError,
    InputError,
    IsotronError,
    UnavailableError,
    notice,
    reason_of,
)

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

RETRY_SECONDS = "ISOTRON_RETRY_SECONDS"
"""This variable sets how long an outage is waited out."""
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0
_DEFAULT_SECONDS = 360.0  # The hub's rate limits last 300 seconds.
_SILENT_ADDRESS_SECONDS = 8.0
_TRANSIENT_STATUSES = (408, 425, 429)
_LOCAL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
# These are matched by name, since their libraries are optional.
_NO_CREDENTIALS = {"NoCredentialsError", "PartialCredentialsError"}
_BAD_REQUEST = {"OfflineModeIsEnabled", "ParamValidationError", "SSLCertVerificationError"}


@dataclass(frozen=True)
class Failure:
    """What a failed call means."""

    kind: type[IsotronError]
    reason: str
    status: int | None = None
    """The HTTP status, if a server answered."""
    retry_after: float = 0.0
    """The seconds that the server asked us to wait."""


def retried(
    action: Callable[[], T],
    place: str,
    *,
    first_contact: bool = False,
    seconds: float | None = None,
    on_failure: Callable[[Failure], None] | None = None,
    sleep: Callable[[float], object] = time.sleep,
) -> T:
    """Call `action` until it succeeds, fails for good, or has been failing for `seconds`.

    It raises AbsentError, DeniedError or InputError where a retry would not help, and UnavailableError after
    a lasting outage. isotron's own errors and those of the local disk pass through. At the `first_contact`,
    an address that does not answer at all may be mistyped, and gets only a few seconds. `on_failure` is
    called before each pause, in place of the one note that is otherwise given.
    """
    import tenacity

    patience = retry_seconds() if seconds is None else seconds
    backoff = tenacity.wait_exponential(FIRST_PAUSE, LONGEST_PAUSE) + tenacity.wait_random(0, FIRST_PAUSE)
    failures: list[Failure] = []
    began = 0.0

    def is_transient(error: BaseException) -> bool:
        nonlocal began
        if not (failure := diagnose(error)):
            return False
        began = began or time.monotonic()  # A long transfer that fails late has not used up the patience.
        failures[:] = [failure]
        return failure.kind is UnavailableError

    def has_lasted(state: "RetryCallState") -> bool:
        silent = first_contact and failures[0].status is None
        limit = min(patience, _SILENT_ADDRESS_SECONDS) if silent else patience
        return time.monotonic() - began + state.upcoming_sleep > limit

    def report(state: "RetryCallState") -> None:
        if on_failure:
            on_failure(failures[0])
        elif state.attempt_number == 1:
            when = f" in {failures[0].retry_after:.0f} s, as the server asks" * (failures[0].retry_after >= 1)
            notice(f"{place} is unavailable ({failures[0].reason}). Trying again{when}.")

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_transient),
            wait=lambda state: max(backoff(state), failures[0].retry_after),
            stop=has_lasted,
            before_sleep=report,
            sleep=sleep,  # type: ignore[arg-type]
            reraise=True,
        )(action)
    except Exception as error:
        if not (failure := diagnose(error)):
            raise
        raise failure.kind(_message(place, failure)) from error


def retry_seconds() -> float:
    given = os.environ.get(RETRY_SECONDS, "")
    with suppress(ValueError):
        if (seconds := float(given or _DEFAULT_SECONDS)) >= 0:
            return seconds
    raise InputError(f"{RETRY_SECONDS} must be a number of seconds, not {given}.")


def diagnose(error: BaseException) -> Failure | None:
    """Classify a client library's exception. Return None if it is not about a server or a store."""
    if isinstance(error, IsotronError) or not isinstance(error, Exception):
        return None
    chain = list(_causes(error))
    if any(isinstance(link, OSError) and link.errno in _LOCAL_DISK for link in chain):
        return None
    # fsspec and huggingface_hub raise FileNotFoundError for any failed request, with the fault as its cause.
    if answer := next(filter(None, map(_http_answer, chain)), None):
        status, headers = answer
        reason = f"HTTP status {status}"
        if status >= 500 or status in _TRANSIENT_STATUSES:
            return Failure(UnavailableError, reason, status, _asked_pause(headers))
        kinds = {401: DeniedError, 403: DeniedError, 404: AbsentError, 410: AbsentError}
        return Failure(kinds.get(status, InputError), reason, status)
    cause = chain[1] if isinstance(error, FileNotFoundError) and len(chain) > 1 else error
    names, reason = {type(link).__name__ for link in chain}, reason_of(cause)
    if isinstance(cause, PermissionError) or names & _NO_CREDENTIALS:
        return Failure(DeniedError, reason)
    if isinstance(cause, FileNotFoundError):
        return Failure(AbsentError, reason)
    if isinstance(cause, json.JSONDecodeError):  # A proxy or a maintenance page has answered.
        return Failure(UnavailableError, "its answer is not JSON", 200)
    wrong_path = NotADirectoryError | IsADirectoryError | FileExistsError
    if isinstance(cause, wrong_path | TypeError | ValueError | LookupError) or names & _BAD_REQUEST:
        return Failure(InputError, reason)
    return Failure(UnavailableError, reason)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _http_answer(error: BaseException) -> tuple[int, dict[str, str]] | None:
    """Return the failing status and the headers in an exception of botocore, httpx, requests or aiohttp."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        found = response.get("ResponseMetadata", {})
        status, headers = found.get("HTTPStatusCode"), found.get("HTTPHeaders")
    elif response is not None:
        status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
    else:
        status, headers = getattr(error, "status", None), getattr(error, "headers", None)
    if not isinstance(status, int) or status < 400:
        return None
    return status, {name.lower(): value for name, value in (headers or {}).items()}


def _asked_pause(headers: dict[str, str]) -> float:
    """Read `Retry-After`, which holds seconds or a date, and the hub's `RateLimit` once it is used up."""
    pauses = [float(reset) for reset in re.findall(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))]
    after = headers.get("retry-after", "").strip()
    with suppress(ValueError):
        pauses.append(
            int(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time.time()
        )
    return max([0.0, *pauses])


def _message(place: str, failure: Failure) -> str:
    if failure.kind is UnavailableError:
        if failure.status is None:
            return f"{place} cannot be reached ({failure.reason}). Check the address, or try again later."
        when = f"in {failure.retry_after:,.0f} s" if failure.retry_after >= 1 else "later"
        return f"{place} is still unavailable ({failure.reason}). Run the same command again {when}."
    if failure.kind is AbsentError:
        return f"{place} does not exist ({failure.reason})."
    if failure.kind is DeniedError:
        return f"Access to {place} is denied ({failure.reason}). Check the credentials."
    return f"{place} cannot be used ({failure.reason})."
