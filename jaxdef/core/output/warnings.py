"""Telling the user about diagnostics: as Python warnings, or as lines beside the progress.

A long search also `announce`s what it finds as it goes, so that a command can show it early.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import EvaluationWarning
from jaxdef.core.output.progress import say_once

Listener = Callable[[Iterable[Diagnostic]], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def _callers_level() -> int:
    """The `stacklevel` at which `warn` names the user's own line."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith("jaxdef."):
        frame, level = frame.f_back, level + 1
    return level


def warn(notes: Iterable[Diagnostic | str]) -> None:
    """Issue each as an `EvaluationWarning`, attributed to the user's line of code."""
    for note in notes:
        warnings.warn(str(note), EvaluationWarning, stacklevel=_callers_level())


def show(notes: Iterable[Diagnostic | str]) -> None:
    """Print each warning that is new, where progress is shown."""
    for note in notes:
        say_once(f"Warning: {note}")


class WarnOnce:
    """`warn`, except for what this instance has said before."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, notes: Iterable[Diagnostic | str]) -> None:
        for text in map(str, notes):
            if text not in self._said:
                self._said.add(text)
                warn([text])


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Give `listener` what a search announces meanwhile."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(diagnostics: Iterable[Diagnostic]) -> None:
    """Pass on what a long search has found so far. Its outcome must list the same."""
    listener = _listener.get()
    if listener:
        listener(diagnostics)
