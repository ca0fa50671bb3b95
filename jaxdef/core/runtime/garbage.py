"""Runs Python's garbage collector less often while jaxdef imports, traces and compiles."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextlib.contextmanager
def collecting_less_often() -> Iterator[None]:
    """Raise the collector's threshold in the block.

    That work makes millions of long-lived objects, and each full collection walks all of PyTorch's
    and JAX's too. At Python's usual threshold it would take a fifth of a first call.
    """
    usual = gc.get_threshold()
    if not 0 < usual[0] < _OBJECTS_BETWEEN_COLLECTIONS:  # Raised already, or turned off.
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
