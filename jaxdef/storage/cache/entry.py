"""One stage's entry in the cache: loading its result, computing it, and saving it."""

import contextlib
import shutil
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxdef.core.errors import cause_of, collecting_warnings
from jaxdef.core.output.progress import say
from jaxdef.core.pytree import Pytree
from jaxdef.core.runtime import hosts
from jaxdef.core.runtime.programs import make_room_for_programs
from jaxdef.storage.cache.journal import journals_in
from jaxdef.storage.cache.keys import StageKey, short_name
from jaxdef.storage.cache.placeholders import PlaceholderError, Placeholders
from jaxdef.storage.cache.store import StageStore
from jaxdef.storage.checkpoints.codec import format_of, is_key
from jaxdef.storage.checkpoints.folder import Encoded, naming_damage
from jaxdef.storage.fingerprints.objects import Identity

T = TypeVar("T")

_CONTAINERS = dict, list, tuple, Pytree


class Finished(NamedTuple):
    result: Any
    notes: dict[str, Any]
    """`seconds`, and where they apply, `warnings` and `resumed`."""


def _on_host(result: T) -> T:
    """The result with NumPy arrays in place of JAX's, as it will be when it is read back."""

    def fetch(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.generic) and not is_key(leaf)
        return jax.device_get(leaf) if is_array else leaf

    try:
        leaves, structure = jax.tree.flatten(result, lambda x: not isinstance(x, _CONTAINERS))
    except (TypeError, ValueError):  # A user's dict whose keys cannot be sorted.
        return result
    return jax.tree.unflatten(structure, [fetch(leaf) for leaf in leaves])


def timed(compute: Callable[[], Any], shares_work: bool) -> Finished:
    """Call `compute`, and note its time and its warnings."""
    make_room_for_programs()
    started = time.perf_counter()
    with collecting_warnings() as texts, hosts.sharing(shares_work):
        result = _on_host(compute())
    notes: dict[str, Any] = {"seconds": round(time.perf_counter() - started, 2)}
    if texts:
        notes["warnings"] = texts
    return Finished(result, notes)


class Entry:
    """One stage's place in the store. `code_version` is stored in its notes, and must match."""

    def __init__(
        self,
        store: StageStore,
        stage: str,
        key: StageKey,
        code_version: str,
        as_defense: Callable[[Any], Any],
    ) -> None:
        self._store, self._stage, self._key, self._code_version = store, stage, key, code_version
        self._placeholders = Placeholders(key.identity, as_defense)
        self._journals = store.journal_folder(stage)

    def load(self, usable: Callable[[Any], bool] = lambda result: True) -> Finished | None:
        """The stored result, if this process can use it. Every process must call it."""
        stored = self._store.read(self._stage)
        if stored is None:
            return None
        found = None
        with naming_damage(self._store.folder / self._stage), contextlib.suppress(PlaceholderError):
            if stored.notes.pop("code", None) == self._code_version:
                result = self._placeholders.decode(stored.structure, stored.arrays)
                found = Finished(result, stored.notes)
        # `usable` may communicate with the other processes, so either all call it or none does.
        if hosts.in_all(found is not None) and found and not usable(found.result):
            return None
        return found

    def compute(self, compute: Callable[[], Any]) -> Finished:
        """Compute the result, resuming from any journals that a stopped run has left."""
        name, key = short_name(self._stage), self._key
        journals = self._journals / self._code_version
        is_resumed = journals.exists()
        if is_resumed:
            say(f"{name}: resuming")
        if not key.is_common:
            say(f"{name}: the processes' inputs or code differ, so they do not share the work")
        # Progress is saved only if the stage's name is the digest of this process's own inputs.
        can_resume = not key.identity.unidentified and (key.is_common or hosts.is_first())
        with journals_in(journals if can_resume else None):
            finished = timed(compute, shares_work=key.is_common)
        if is_resumed:  # Then its time covers only the last part of the work.
            finished.notes["resumed"] = True
        return finished

    def save(self, finished: Finished) -> str | None:
        """Store the result. If it cannot be stored, return the reason."""
        if self._key.identity.unidentified:
            return f"it depends on {self._key.identity.unidentified[0]}"
        try:
            structure, arrays = self._placeholders.encode(finished.result)
            # A later run would replace a placeholder with the input as it was before the change.
            if format_of(structure) > 1 and self._key.inputs_have_changed():
                return "its result holds an input that it has changed"
        except PlaceholderError as error:
            return f"its result holds {error}"
        except Exception as error:  # The work is done, and a fault in the cache must not lose it.
            return f"its result cannot be stored ({cause_of(error)})"
        notes = finished.notes | {"code": self._code_version}
        self._store.write(self._stage, Encoded(structure, arrays, notes))
        return None

    def agreed_result(self, own_result: T) -> T:
        """If the processes' results differ, all take the stored one, as a resumed run would."""
        if hosts.agree(lambda: Identity().of(own_result)):
            return own_result
        stored = self.load()
        if hosts.in_all(stored is not None) and stored:
            return stored.result
        return own_result

    def delete_journals(self) -> None:
        shutil.rmtree(self._journals, ignore_errors=True)
