"""The cache that lets a run resume: each stage is stored under a digest of its inputs and code.

No run deletes a stage that was made from other inputs, so going back to earlier settings is free.
"""

import contextlib
import json
import secrets
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import platformdirs

from jaxdef.core import hosts
from jaxdef.core.errors import EvaluationWarning, cause_of, collecting_warnings
from jaxdef.core.files import DRAFT_PREFIX, refuse_links
from jaxdef.core.programs import make_room_for_programs
from jaxdef.core.progress import say
from jaxdef.core.pytree import Pytree
from jaxdef.storage.behaviour import uncached
from jaxdef.storage.checkpoint import Encoded, naming_damage, read_encoded, write_encoded
from jaxdef.storage.codec import decode, format_of, is_key
from jaxdef.storage.digests import digest_of_text
from jaxdef.storage.identity import Identity
from jaxdef.storage.journal import journals_in
from jaxdef.storage.paths import require_inside
from jaxdef.storage.placeholders import HoleError, Holes
from jaxdef.storage.sources import Sources

T = TypeVar("T")

_CONTAINERS = dict, list, tuple, Pytree


class _Key(NamedTuple):
    """What is known of a stage between naming and running it."""

    parts: Any
    digest: str
    walk: Identity
    is_common: bool = True
    """Whether every process has the same inputs and code."""


def _read(locate: Callable[[], Path]) -> Encoded | None:
    """Only the first process reads, so the others need no shared disk."""
    if not hosts.are_several():
        return read_encoded(path) if (path := locate()).exists() else None

    def read() -> list[Any]:
        if not (path := locate()).exists():
            return ["null"]
        structure, arrays, notes = read_encoded(path)
        return [json.dumps([structure, list(arrays), notes]), *arrays.values()]

    text, *arrays = hosts.from_first(read)
    found = json.loads(str(text))
    return found and Encoded(found[0], dict(zip(found[1], arrays, strict=True)), found[2])


def _first_text(make: Callable[[], str]) -> str:
    return str(hosts.from_first(lambda: [make()])[0])


def _is_users_function(item: Any) -> bool:
    module = getattr(getattr(item, "func", item), "__module__", None)
    return callable(item) and not isinstance(item, Pytree) and not str(module).startswith("jaxdef.")


def _on_host(result: T) -> T:
    def fetch(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.generic) and not is_key(leaf)
        return jax.device_get(leaf) if is_array else leaf

    try:
        leaves, structure = jax.tree.flatten(result, lambda x: not isinstance(x, _CONTAINERS))
    except (TypeError, ValueError):  # A user's dict whose keys cannot be sorted.
        return result
    return jax.tree.unflatten(structure, [fetch(leaf) for leaf in leaves])


class Stages:
    """Runs named computations once, and records how long each took.

    Of several processes, the first names each stage and alone sees the folder. All reuse a stage,
    or all compute it.
    """

    def __init__(
        self, folder: Path | None, behaviours: Callable[[Any], Any] = lambda inputs: None
    ) -> None:
        """With no `folder`, nothing is kept. `behaviours` identifies the models among inputs."""
        if folder is not None:
            hosts.on_first(lambda: refuse_links(folder))
        self.folder: Any = folder
        self._behaviours = behaviours
        self.times: dict[str, dict[str, Any]] = {}
        self.notes: list[str] = []
        """Why some stages were not kept."""
        self._used: set[str] = set()
        self._keys: dict[str, _Key] = {}
        self._sources = Sources()
        self._causes: set[str] = set()

    def _path(self, *names: str) -> Path:
        require_inside(self.folder.parent, path := self.folder.joinpath(*names))
        return path

    def _journals(self, stage: str) -> Path:
        """Where this process keeps its progress inside a stage."""
        if hosts.is_first():
            return self._path(".unfinished", stage)
        run = digest_of_text(str(self.folder.resolve()))[:16]
        cache = platformdirs.user_cache_path("jaxdef")
        return cache / f"process-{jax.process_index()}" / run / stage

    def run(self, name: str, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Return `function(*arguments, **options)`, which may depend on nothing else."""
        stage = self._name(name, (arguments, options), function)

        def compute() -> T:
            # The key is of a user's code as it is now, so JAX must not run an older trace of it.
            is_users = any(map(_is_users_function, (function, *arguments)))
            with uncached() if is_users else contextlib.nullcontext():
                return function(*arguments, **options)

        return self._result(stage, "", compute)

    def cached(self, name: str, inputs: Any, compute: Callable[[], T]) -> T:
        """Return `compute()`, or its stored result if `inputs` and its code are as they were."""
        return self._result(self._name(name, inputs, compute=compute), "", compute)

    def name_of(self, name: str, inputs: Any) -> str:
        return self._name(name, inputs)

    def named(
        self, stage: str, compute: Callable[[], T], usable: Callable[[Any], bool] = lambda _: True
    ) -> T:
        """As `cached`. A stored result that is not `usable` is computed anew."""
        code = ""
        if self.folder is not None:  # The name was made without this code, so the notes hold it.
            code = (walk := Identity()).of_code(compute) + self._sources.digest(walk.modules)
            own = secrets.token_hex() if walk.unidentified else digest_of_text(code)
            code = _first_text(lambda: own)
        return self._result(stage, code, compute, usable)

    def _name(self, name: str, inputs: Any, function: Any = None, compute: Any = None) -> str:
        if self.folder is None:
            return f"{name}-{secrets.token_hex(8)}"
        # Tracing runs a user's code, which may fill its own caches, so it comes before the walk.
        behaviours, walk = self._behaviours(inputs), Identity()
        digest = walk.of(parts := (inputs, function))
        rest = walk.of(behaviours) + walk.of_code(compute) + self._sources.digest(walk.modules)
        own = f"{name}-{digest_of_text(digest + rest)[:16]}"
        is_common = hosts.agree(lambda: "unidentified" if walk.unidentified else own, about=name)
        stage = _first_text(lambda: f"{name}-{secrets.token_hex(8)}" if walk.unidentified else own)
        self._keys[stage] = _Key(parts, digest, walk, is_common)
        return stage

    def _result(
        self, stage: str, code: str, compute: Callable[[], T], usable: Callable = lambda _: True
    ) -> T:
        name = stage.rpartition("-")[0]
        if self.folder is None:
            result, notes = self._compute(compute, shared=True)
            self._record(stage, notes, reused=False)
            return result
        key = self._keys.pop(stage, None) or _Key(None, "None", Identity())
        holes, journals = Holes(key.walk), self._journals(stage)
        own = self._stored(stage, code, holes, usable)
        reused = hosts.in_all(own is not None)
        if own and reused:
            result, notes = own
        else:
            if resumed := (journals / code).exists():
                say(f"{name}: resuming")
            if not key.is_common:
                say(f"{name}: the processes' inputs or code differ, so they do not share the work")
            has_own_name = not key.walk.unidentified and (key.is_common or hosts.is_first())
            with journals_in(journals / code if has_own_name else None):
                result, notes = self._compute(compute, shared=key.is_common)
            # A resumed stage's time covers only its last part.
            notes |= {"resumed": True} if resumed else {}

            def keep() -> None:
                if not own:  # If only another process could not use the stored result, it stays.
                    self._keep(stage, key, holes, result, notes, code)

            hosts.on_first(keep)
            # All go on from the first's result, as they would in a resumed run.
            if not hosts.agree(lambda: Identity().of(result)):
                firsts = self._stored(stage, code, holes, lambda _: True)
                if hosts.in_all(firsts is not None) and firsts:
                    result = firsts[0]
        shutil.rmtree(journals, ignore_errors=True)
        self._record(stage, notes, reused=reused)
        return result

    def _compute(self, compute: Callable[[], T], shared: bool) -> tuple[T, dict[str, Any]]:
        make_room_for_programs()
        started = time.perf_counter()
        with collecting_warnings() as texts, hosts.sharing(shared):
            result = _on_host(compute())
        notes: dict[str, Any] = {"seconds": round(time.perf_counter() - started, 2)}
        return result, notes | ({"warnings": texts} if texts else {})

    def _stored(
        self, stage: str, code: str, holes: Holes, usable: Callable[[Any], bool]
    ) -> tuple[Any, dict[str, Any]] | None:
        """The result and its notes, if this process can use them. All processes must call it."""
        if not (stored := _read(lambda: self._path(stage))):
            return None
        with naming_damage(self.folder / stage):
            try:
                is_current = stored.notes.pop("code", None) == code
                result = is_current and decode(stored.structure, stored.arrays, holes.fill)
            except HoleError:
                is_current = False
        # `usable` may itself ask the other processes, so all call it or none does.
        if hosts.in_all(is_current):
            is_current = usable(result)
        return (result, stored.notes) if is_current else None

    def _keep(
        self, stage: str, key: _Key, holes: Holes, result: Any, notes: dict, code: str
    ) -> None:
        if key.walk.unidentified:
            return self._note(stage, f"it depends on {key.walk.unidentified[0]}")
        try:
            structure, arrays = holes.encode(result)
            if format_of(structure) > 1 and Identity().of(key.parts) != key.digest:
                raise HoleError("an input that it has changed")
        except HoleError as error:
            return self._note(stage, f"its result holds {error}")
        except Exception as error:  # The work is done, and must not be lost to the cache.
            return self._note(stage, f"its result cannot be stored ({cause_of(error)})")
        self._write(stage, Encoded(structure, arrays, notes | {"code": code}))

    def _write(self, stage: str, encoded: Encoded) -> None:
        """An earlier result under this name stays until the new one is whole."""
        if not (path := self._path(stage)).exists():
            return write_encoded(path, encoded)
        new, old = (self._path(f"{DRAFT_PREFIX}{secrets.token_hex(8)}") for _ in range(2))
        write_encoded(new, encoded)
        path.rename(old)
        new.rename(path)
        return shutil.rmtree(old)

    def _note(self, stage: str, cause: str) -> None:
        if cause not in self._causes:
            self._causes.add(cause)
            name = stage.rpartition("-")[0]
            self.notes.append(f"The stage {name} is not kept for a later run, since {cause}.")
            say(self.notes[-1])

    def _record(self, stage: str, notes: dict[str, Any], reused: bool) -> None:
        name = stage.rpartition("-")[0]
        for text in notes.pop("warnings", ()):  # A reused figure needs its caveats as much.
            warnings.warn(text, EvaluationWarning, stacklevel=4)
        if stage not in self._used:
            self._used.add(stage)
            total = self.times.get(name, {"seconds": 0, "reused": True})
            seconds = round(total["seconds"] + notes["seconds"], 2)
            self.times[name] = total | notes | {"seconds": seconds}
            self.times[name]["reused"] &= reused
        say(f"{name}: " + ("reused" if reused else f"{notes['seconds']:.1f} s"))
