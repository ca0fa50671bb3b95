"""The progress inside a stage, so that a killed run loses seconds and not the whole stage."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdef.core.errors import InputError
from jaxdef.core.files import replacing
from jaxdef.core.pytree import digest_of_leaves

Arrays = list[np.ndarray]

# Seconds of work that are worth a save: at any step, and at a natural end such as an epoch's.
BETWEEN_SAVES, BETWEEN_ENDS = 20.0, 1.0

_stage: ContextVar[tuple[Path, Iterator[int]] | None] = ContextVar("stage", default=None)


@contextlib.contextmanager
def journals_in(folder: Path | None) -> Iterator[None]:
    token = _stage.set((folder, itertools.count()) if folder else None)
    try:
        yield
    finally:
        _stage.reset(token)


def _write(path: Path, arrays: Sequence[Any]) -> None:
    with replacing(path) as draft:
        # A search's state may hold a defense's memory, which is made with its secrets.
        draft.touch(mode=0o600)
        np.savez(draft, *arrays, allow_pickle=False)


def _read(path: Path) -> Arrays:
    try:
        with np.load(path) as arrays:
            return list(arrays.values())
    except Exception as error:
        raise InputError(
            f"{path} is damaged ({type(error).__name__}); delete its folder to redo that part"
        ) from error


class Journal:
    """One loop's latest state, and the records that it has finished. Outside a stage it is off."""

    def __init__(self, inputs: Any) -> None:
        self._folder, self._batches, self._saved_at = None, 0, time.monotonic()
        self._unsaved: list[Sequence[Any]] = []
        if stage := _stage.get():
            # A stage calls its loops in a fixed order; the digest guards against any other.
            self._folder = stage[0] / f"{next(stage[1])}-{digest_of_leaves(inputs)[:16]}"

    def state(self) -> Arrays:
        """What was last saved; empty at a fresh start."""
        if not self._folder or not (path := self._folder / "state.npz").exists():
            return []
        batches, *state = _read(path)
        self._batches = int(batches)
        return state

    def records(self) -> Iterator[Arrays]:
        """The rows that were finished before `state`, in batches."""
        for number in range(self._batches):
            assert self._folder
            yield _read(self._folder / f"{number}.npz")

    def add(self, rows: Sequence[Any]) -> None:
        if self._folder:
            self._unsaved.append(rows)

    def offer(self, state: Any, *, at_end: bool = False) -> None:
        """Save the leaves of `state`, if enough work has been done since the last save."""
        worth = BETWEEN_ENDS if at_end else BETWEEN_SAVES
        if not self._folder or time.monotonic() - self._saved_at < worth:
            return
        if self._unsaved:
            columns = zip(*self._unsaved, strict=True)
            _write(self._folder / f"{self._batches}.npz", [np.concatenate(x) for x in columns])
            self._batches, self._unsaved = self._batches + 1, []
        _write(self._folder / "state.npz", [self._batches, *jax.tree.leaves(state)])
        self._saved_at = time.monotonic()
