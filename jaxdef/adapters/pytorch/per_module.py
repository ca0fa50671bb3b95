"""A cache with one entry for each PyTorch module, which lasts as long as the module does."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerModule(Generic[T]):
    """Like a `defaultdict` with weak keys. An entry must not refer to its module.

    It is keyed by `id`, since a user's module may define equality or be unhashable.
    """

    def __init__(self, make_entry: Callable[[], T]) -> None:
        self._make_entry = make_entry
        self._entries: dict[int, T] = {}

    def __getitem__(self, module: object) -> T:
        if id(module) not in self._entries:
            self._entries[id(module)] = self._make_entry()
            weakref.finalize(module, self._entries.pop, id(module), None)
        return self._entries[id(module)]
