"""Saves progress inside a stage, so that a killed run loses seconds and not the whole stage.

A long loop, such as a training or a search, makes a `Journal`. It resumes from `state` and
`records`, and calls `add` and `offer` as it goes. `Stages` supplies the folder, through
`journals_in`, and deletes it once the stage has finished.

Saves are some seconds apart. A loop whose steps may cost money also holds its latest state in
memory, and that is saved if the stage fails.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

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


class _Stage(NamedTuple):
    folder: Path
    numbers: Iterator[int]
    """Counts the journals that the stage has made."""
    held: dict["Journal", tuple[Arrays, int]]
    """Each journal's unsaved state, with the length of its queue of rows at that time."""


_stage: ContextVar[_Stage | None] = ContextVar("stage", default=None)


@contextlib.contextmanager
def journals_in(folder: Path | None) -> Iterator[None]:
    """Journals that are made in this block save to `folder`. With None, they save nothing."""
    held: dict[Journal, tuple[Arrays, int]] = {}
    token = _stage.set(_Stage(folder, itertools.count(), held) if folder else None)
    try:
        yield
    except BaseException:
        for journal, (leaves, rows) in held.items():
            with contextlib.suppress(OSError, InputError):  # The first error is the one to report.
                journal._save(leaves, rows)
        raise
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

    Outside a stage it saves nothing. `inputs` is a tree of arrays that identifies the loop. With
    `holds_latest`, an error in the stage loses no state that was offered.
    """

    def __init__(self, inputs: Any, *, holds_latest: bool = False) -> None:
        self._folder: Path | None = None
        self._batches = 0
        self._saved_at = time.monotonic()
        self._unsaved: list[Sequence[Any]] = []
        stage = _stage.get()
        self._held = stage.held if stage and holds_latest else None
        if stage:
            # Loops are numbered in the order that they start. If that order ever changes, the
            # digest keeps one loop from resuming another's progress.
            self._folder = stage.folder / f"{next(stage.numbers)}-{digest_of_leaves(inputs)[:16]}"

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
        if self._folder and time.monotonic() - self._saved_at >= interval:
            if self._held:
                self._held.pop(self, None)
            self._save(jax.tree.leaves(state), len(self._unsaved))
        elif self._held is not None:
            # Copy the state, since the loop's next step consumes its buffers.
            self._held[self] = [np.array(x) for x in jax.tree.leaves(state)], len(self._unsaved)

    def _save(self, leaves: Sequence[Any], rows: int) -> None:
        """Save a state, with the first `rows` entries of the queue, which were finished by then."""
        assert self._folder
        if rows:
            columns = zip(*self._unsaved[:rows], strict=True)
            _write(self._folder / f"{self._batches}.npz", [np.concatenate(x) for x in columns])
            self._batches, self._unsaved = self._batches + 1, self._unsaved[rows:]
        _write(self._folder / "state.npz", [self._batches, *leaves])
        self._saved_at = time.monotonic()
