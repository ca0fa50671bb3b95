"""Saves progress inside a stage, so that a killed run loses seconds and not the whole stage.

A long loop, such as a training or a search, makes a `Journal`. It resumes from `state` and
`records`, and calls `add` and `offer` as it goes. `Stages` supplies the folder, through
`journals_in`, and deletes it once the stage has finished.
"""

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
from jaxdef.core.output.files import replacing
from jaxdef.core.pytree import digest_of_leaves

Arrays = list[np.ndarray]

# The least number of seconds between two saves.
BETWEEN_SAVES = 20.0
# The same, at a natural boundary such as the end of an epoch.
BETWEEN_ENDS = 1.0

# The running stage's folder, and a counter of the journals that it has made.
_stage: ContextVar[tuple[Path, Iterator[int]] | None] = ContextVar("stage", default=None)


@contextlib.contextmanager
def journals_in(folder: Path | None) -> Iterator[None]:
    """Journals that are made in this block save to `folder`. With None, they save nothing."""
    token = _stage.set((folder, itertools.count()) if folder else None)
    try:
        yield
    finally:
        _stage.reset(token)


def _write(path: Path, arrays: Sequence[Any]) -> None:
    with replacing(path) as draft:
        # Keep it private: a search's state may hold a stateful defense's secrets.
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
    """One loop's latest state, and the rows of results that it has finished.

    Outside a stage it saves nothing. `inputs` is a tree of arrays that identifies the loop.
    """

    def __init__(self, inputs: Any) -> None:
        self._folder: Path | None = None
        self._batches = 0
        self._saved_at = time.monotonic()
        self._unsaved: list[Sequence[Any]] = []
        stage = _stage.get()
        if stage:
            # Loops are numbered in the order that they start. If that order ever changes, the
            # digest keeps one loop from resuming another's progress.
            folder, counter = stage
            self._folder = folder / f"{next(counter)}-{digest_of_leaves(inputs)[:16]}"

    def state(self) -> Arrays:
        """The leaves of the state that was last saved, or an empty list at a fresh start."""
        if not self._folder or not (self._folder / "state.npz").exists():
            return []
        batches, *state = _read(self._folder / "state.npz")
        self._batches = int(batches)
        return state

    def records(self) -> Iterator[Arrays]:
        """The rows that were saved with the state, a batch at a time. Call `state` first."""
        for number in range(self._batches):
            assert self._folder
            yield _read(self._folder / f"{number}.npz")

    def add(self, rows: Sequence[Any]) -> None:
        """Queue finished rows, given as one array for each column, for the next save."""
        if self._folder:
            self._unsaved.append(rows)

    def offer(self, state: Any, *, at_end: bool = False) -> None:
        """Save the queued rows and the leaves of `state`, unless the last save is recent."""
        interval = BETWEEN_ENDS if at_end else BETWEEN_SAVES
        if not self._folder or time.monotonic() - self._saved_at < interval:
            return
        if self._unsaved:
            columns = zip(*self._unsaved, strict=True)
            _write(self._folder / f"{self._batches}.npz", [np.concatenate(x) for x in columns])
            self._batches, self._unsaved = self._batches + 1, []
        _write(self._folder / "state.npz", [self._batches, *jax.tree.leaves(state)])
        self._saved_at = time.monotonic()
