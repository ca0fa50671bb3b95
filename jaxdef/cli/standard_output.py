"""Keeps standard output for the result of `--json`, whatever a user's model prints."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator

_STDOUT, _STDERR = 1, 2


def _flush() -> None:
    """Empty Python's buffer and C's, so that their text goes where standard output leads now."""
    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        stream.flush()
    with contextlib.suppress(OSError, TypeError, AttributeError):
        (ctypes.cdll.ucrtbase if sys.platform == "win32" else ctypes.CDLL(None)).fflush(None)


@contextlib.contextmanager
def reserving_standard_output() -> Iterator[Callable[[str], None]]:
    """Send all that is printed to standard error, and yield a function that prints the result.

    The file descriptor is redirected too, for C libraries and child processes. If this process is
    the command's own, that lasts until it exits, since threads and exit handlers may still print.
    """
    _flush()
    stream, kept = sys.stdout, os.dup(_STDOUT)
    is_captured = stream is not sys.__stdout__  # As in a notebook, or a test.
    is_commands_process = sys.argv[1:2] == ["evaluate"] and not is_captured
    os.dup2(_STDERR, _STDOUT)

    def print_result(text: str) -> None:
        if is_captured:
            print(text, file=stream, flush=True)
        else:
            with open(kept, "w", encoding="utf-8", closefd=False) as file:
                print(text, file=file)

    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield print_result
    finally:
        _flush()
        if not is_commands_process:
            os.dup2(kept, _STDOUT)
        os.close(kept)
