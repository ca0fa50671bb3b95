"""Runs Python's garbage collector less often while jaxdef imports, traces, compiles and exits."""

import contextlib
import gc
import io
import sys
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# Importing JAX and PyTorch makes about half as many objects.
_OBJECTS_AT_START = 1_000_000
_BUFFERED_FILES = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom


@contextlib.contextmanager
def collecting_less_often(objects: int = _OBJECTS_BETWEEN_COLLECTIONS) -> Iterator[None]:
    """Raise the collector's threshold in the block.

    That work makes millions of long-lived objects, and each full collection walks all of PyTorch's
    and JAX's too. At Python's usual threshold it would take a fifth of a first call.
    """
    usual = gc.get_threshold()
    if not 0 < usual[0] < objects:  # Raised already, or turned off.
        yield
        return
    gc.set_threshold(objects, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@contextlib.contextmanager
def starting_up() -> Iterator[None]:
    """For a command's imports and the opening of its models, whose objects nearly all live on.

    They go straight to the collector's oldest generation, so only a full collection walks them.
    """
    with collecting_less_often(_OBJECTS_AT_START):
        yield
        gc.freeze()
        gc.unfreeze()


def skip_last_collections() -> None:
    """Call this at exit. Freeing all of PyTorch's and JAX's objects would take most of a second."""
    if "triton" in sys.modules:  # It would print a list of its objects that were not freed.
        return
    # A file that a user's code has left open would otherwise lose its last writes.
    for file in [x for x in gc.get_objects() if issubclass(type(x), _BUFFERED_FILES)]:
        with contextlib.suppress(OSError, ValueError):  # It is closed, or its disk is full.
            file.flush()
    gc.freeze()
