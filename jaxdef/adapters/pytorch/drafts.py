"""Lets a caller see a module's compiled form before its verification has ended."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

draft_listener: ContextVar[Callable[[Any], None] | None] = ContextVar("drafts", default=None)


@contextlib.contextmanager
def showing_drafts(listener: Callable[[Any], None]) -> Iterator[None]:
    """In the block, `listener` gets each compiled module while it is still being verified.

    It may use such a draft only to compile programs ahead, since the draft may prove to be wrong.
    """
    token = draft_listener.set(listener)
    try:
        yield
    finally:
        draft_listener.reset(token)
