"""Asks a `BlackBox`'s function again when it fails in a way that may pass, as services do.

Errors are recognised by their attributes and class names, so no HTTP library is imported.
"""

import errno
import logging
import re
import socket
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from typing import TYPE_CHECKING, Any, TypeVar

from jaxdef.core.errors import InputError, cause_of
from jaxdef.core.output.text import printable_lines

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")

# In seconds. The wait doubles from the first to the longest, unless the service asks for more.
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 60
# A service that asks for a longer wait than this has a spent quota, and the run stops at once.
_LONGEST_ASKED_WAIT = 600
_REQUEST_TIMEOUT, _TOO_MANY_REQUESTS, _SERVER_ERRORS = 408, 429, range(500, 600)
_HTTPX_ERRORS = "TimeoutException", "NetworkError", "RemoteProtocolError"
# The base classes of timeouts and dropped connections, by the package that defines them.
_PASSING_ERRORS = {
    "builtins": ("ConnectionError", "TimeoutError"),
    "http": ("IncompleteRead",),
    "ssl": ("SSLEOFError",),
    "requests": ("ConnectionError", "Timeout", "ChunkedEncodingError", "RetryError"),
    "urllib3": ("ProtocolError", "TimeoutError"),
    "httpx": _HTTPX_ERRORS,
    "httpx2": _HTTPX_ERRORS,
}
_NETWORK_IS_DOWN = errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, socket.EAI_AGAIN
_MOST_CAUSES = 8

_log = logging.getLogger("jaxdef")


class ServiceError(InputError, ConnectionError):
    """A `BlackBox`'s function went on failing. The message says how to resume."""


def _causes(error: Any) -> Iterator[BaseException]:
    """The error and those that it was raised from. urllib keeps such an error as `reason`."""
    for _ in range(_MOST_CAUSES):
        if not isinstance(error, BaseException):
            return
        yield error
        error = error.__cause__ or getattr(error, "reason", None)


def _response(error: BaseException) -> tuple[int, Any] | None:
    """The HTTP status and the headers that came with an error, if any did."""
    for cause in _causes(error):
        for holder in (getattr(cause, "response", None), cause):
            status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
            if isinstance(status, int):
                return status, getattr(holder, "headers", None) or {}
    return None


def _is_network_failure(error: BaseException) -> bool:
    bases = ((x.__module__.partition(".")[0], x.__name__) for x in type(error).__mro__)
    if any(name in _PASSING_ERRORS.get(package, ()) for package, name in bases):
        return True
    return isinstance(error, OSError) and error.errno in _NETWORK_IS_DOWN


def may_pass(error: BaseException) -> bool:
    """Whether the same request may well succeed later."""
    if not isinstance(error, Exception):
        return False
    if response := _response(error):
        return response[0] in (_REQUEST_TIMEOUT, _TOO_MANY_REQUESTS, *_SERVER_ERRORS)
    # requests and httpx report a rejected certificate as a failure to connect.
    is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
    return not is_untrusted and any(map(_is_network_failure, _causes(error)))


def _asked_wait(error: BaseException) -> float:
    """The seconds that a `Retry-After` header asks for, as a number or as a date. Otherwise 0."""
    _, headers = _response(error) or (0, {})
    text = str(headers.get("Retry-After", "")).strip()
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    date = parsedate_tz(text)
    return max(mktime_tz(date) - time.time(), 0) if date else 0


def _describe(error: BaseException) -> str:
    """The error in a few words, without the query of any address, which may hold a key."""
    if response := _response(error):
        return f"HTTP {response[0]}"
    return re.sub(r"\?\S+", "", cause_of(error)).removesuffix(": ")


def _error_of(state: "RetryCallState") -> BaseException:
    error = state.outcome.exception() if state.outcome else None
    assert error is not None
    return error


def with_retries(ask: Callable[[], T], retries: int, how_to_resume: str) -> T:
    """`ask()`, repeated up to `retries` times while it fails in a way that may pass."""
    import tenacity

    backoff = tenacity.wait_exponential(_FIRST_WAIT, _LONGEST_WAIT)

    def wait(state: "RetryCallState") -> float:
        return max(backoff(state), _asked_wait(_error_of(state)))

    def should_stop(state: "RetryCallState") -> bool:
        return state.attempt_number > retries or wait(state) > _LONGEST_ASKED_WAIT

    def announce(state: "RetryCallState") -> None:
        cause = printable_lines(_describe(_error_of(state)))
        _log.warning("The BlackBox failed (%s); asking again in %.3g s", cause, wait(state))

    def give_up(state: "RetryCallState") -> None:
        error, count = _error_of(state), state.attempt_number
        times = "once" if count == 1 else f"{count} times in a row"
        asked = _asked_wait(error)
        pause = f", and asks for a wait of {asked:,.0f} s" if asked else ""
        raise ServiceError(
            f"the BlackBox failed {times} ({_describe(error)}){pause}. {how_to_resume}"
        ) from error

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=wait,
        stop=should_stop,
        before_sleep=announce,
        retry_error_callback=give_up,
    )(ask)
