"""Runs each stage of a run once, and reuses its stored result while its inputs and code stay equal.

No run deletes a stage that was made from other inputs, so going back to earlier settings is free.
A reused stage repeats the warnings that it gave when it was computed.

A stage is computed but not stored, with a note that says why, if one of its inputs cannot be
fingerprinted, or if its result holds code that its inputs do not, such as a new PyTorch module.
"""

import contextlib
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from jaxdef.core.errors import EvaluationWarning
from jaxdef.core.output.progress import say
from jaxdef.core.pytree import Pytree
from jaxdef.core.runtime import hosts
from jaxdef.storage.cache.entry import Entry, timed
from jaxdef.storage.cache.keys import KeyMaker, StageKey, random_name, short_name
from jaxdef.storage.cache.store import StageStore
from jaxdef.storage.fingerprints.contents import ChoosesFingerprint
from jaxdef.storage.fingerprints.objects import Identity
from jaxdef.storage.fingerprints.traces import uncached

T = TypeVar("T")


def _is_users_function(item: Any) -> bool:
    function = getattr(item, "func", item)  # Look inside a `functools.partial`.
    module = str(getattr(function, "__module__", None))
    return callable(item) and not isinstance(item, Pytree) and not module.startswith("jaxdef.")


class Stages(ChoosesFingerprint):
    """Runs named computations once, and records how long each took.

    With several JAX processes, all must make the same calls. Either all reuse a stage, or all
    compute it.

    The two hooks handle users' models, of which this layer knows nothing.
    `jaxdef.adapters.behaviour.stage_cache` makes a `Stages` with both.

    Args:
        folder: where the stages are stored. With None, nothing is stored.
        behaviours_in: returns what else should be hashed for the models among a stage's inputs.
        as_defense: wraps a user's model as a defense, so that a stored result may hold that.

    Attributes:
        times: for each stage's short name, its `seconds` and whether it was `reused`.
        notes: a sentence for each reason why a stage was not stored.
    """

    def __init__(
        self,
        folder: Path | None,
        behaviours_in: Callable[[Any], Any] = lambda inputs: None,
        as_defense: Callable[[Any], Any] = lambda model: model,
    ) -> None:
        self.folder: Any = folder
        self.times: dict[str, dict[str, Any]] = {}
        self.notes: list[str] = []
        self._store = None if folder is None else StageStore(folder)
        self._key_maker = KeyMaker(behaviours_in)
        self._as_defense = as_defense
        self._pending_keys: dict[str, StageKey] = {}
        self._timed_stages: set[str] = set()
        self._noted_reasons: set[str] = set()

    def run(self, name: str, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Return `function(*arguments, **options)`, which must depend on nothing else."""
        stage = self._name(name, (arguments, options), function)

        def compute() -> T:
            # The key describes a user's code as it is now, so JAX must not run an older trace.
            has_users_code = any(map(_is_users_function, (function, *arguments)))
            with uncached() if has_users_code else contextlib.nullcontext():
                return function(*arguments, **options)

        return self._result(stage, "", compute)

    def cached(self, name: str, inputs: Any, compute: Callable[[], T]) -> T:
        """Return `compute()`, or its stored result if `inputs` and its code are as they were.

        The values that `compute` has captured are not hashed, so `inputs` must list all that
        affect the result.
        """
        return self._result(self._name(name, inputs, closure=compute), "", compute)

    def name_of(self, name: str, inputs: Any) -> str:
        """A stage's full name, for a caller that needs it before calling `named`."""
        return self._name(name, inputs)

    def named(
        self,
        stage: str,
        compute: Callable[..., T],
        usable: Callable[[Any], bool] = lambda _: True,
        **listeners: Any,
    ) -> T:
        """As `cached`, for a name from `name_of`. A stored result must also be `usable`.

        `listeners` are passed to `compute`. They change no result, so their code is not hashed.
        """
        code_version = "" if self._store is None else self._key_maker.code_version(compute)
        return self._result(stage, code_version, partial(compute, **listeners), usable)

    def _fingerprinted(self) -> dict[str, Any]:
        """Nothing: an object that holds a cache computes the same whatever is in that cache."""
        return {}

    def _name(self, name: str, inputs: Any, function: Any = None, closure: Any = None) -> str:
        """Return the stage's full name, and keep its key for `_result`."""
        if self._store is None:
            return random_name(name)
        stage, key = self._key_maker.key(name, inputs, function, closure)
        self._pending_keys[stage] = key
        return stage

    def _result(
        self,
        stage: str,
        code_version: str,
        compute: Callable[[], T],
        usable: Callable[[Any], bool] = lambda _: True,
    ) -> T:
        """Reuse the stage if every process can. Otherwise compute and store it."""
        if self._store is None:
            finished = timed(compute, shares_work=True)
            self._record(stage, finished.notes, reused=False)
            return finished.result
        key = self._pending_keys.pop(stage, None) or StageKey(None, "None", Identity())
        entry = Entry(self._store, stage, key, code_version, self._as_defense)
        stored = entry.load(usable)
        reused = hosts.in_all(stored is not None)
        if stored and reused:
            finished = stored
        else:
            finished = entry.compute(compute)

            def save() -> None:
                if stored is None:  # If only another process could not use it, it stays.
                    self._note_not_stored(stage, entry.save(finished))

            hosts.on_first(save)
            finished = finished._replace(result=entry.agreed_result(finished.result))
        entry.delete_journals()
        self._record(stage, finished.notes, reused=reused)
        return finished.result

    def _note_not_stored(self, stage: str, reason: str | None) -> None:
        """Tell the user why a stage was not stored, once for each reason."""
        if reason is not None and reason not in self._noted_reasons:
            self._noted_reasons.add(reason)
            name = short_name(stage)
            self.notes.append(f"The stage {name} is not kept for a later run, since {reason}.")
            say(self.notes[-1])

    def _record(self, stage: str, notes: dict[str, Any], reused: bool) -> None:
        """Raise the stage's warnings, add its time to `times`, and print a line of progress."""
        name = short_name(stage)
        for text in notes.pop("warnings", ()):
            warnings.warn(text, EvaluationWarning, stacklevel=4)
        if stage not in self._timed_stages:
            self._timed_stages.add(stage)
            total = self.times.get(name, {"seconds": 0, "reused": True})
            seconds = round(total["seconds"] + notes["seconds"], 2)
            all_reused = total["reused"] and reused
            self.times[name] = total | notes | {"seconds": seconds, "reused": all_reused}
        say(f"{name}: " + ("reused" if reused else f"{notes['seconds']:.1f} s"))
