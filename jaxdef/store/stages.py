"""The cache that lets a run resume: each stage is stored under a digest of its inputs."""

import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxdef.core import hosts
from jaxdef.core.backend import make_room_for_programs
from jaxdef.core.progress import say
from jaxdef.store.checkpoint import read_checkpoint, write_checkpoint
from jaxdef.store.codec import decode, encode, fingerprint
from jaxdef.store.journal import journals_in

T = TypeVar("T")

# Raise this when a change alters what a stage computes from the same inputs.
_REVISION = 1


def _stored(path: Path) -> tuple[Any, dict[str, Any]] | None:
    """Only the first process reads, so the others need no shared disk."""
    if jax.process_count() == 1:
        return read_checkpoint(path) if path.exists() else None

    def read() -> list[Any]:
        structure, arrays = encode(read_checkpoint(path) if path.exists() else None)
        return [json.dumps([structure, list(arrays)]), *arrays.values()]

    text, *arrays = hosts.from_first(read)
    structure, names = json.loads(str(text))
    return decode(structure, dict(zip(names, arrays, strict=True)))


class Stages:
    """Runs named computations once, and records how long each took."""

    def __init__(self, folder: Path, unfinished: Path | None = None) -> None:
        """`unfinished` is where this process keeps its progress inside a stage."""
        self.folder, self._unfinished = folder, unfinished or folder / ".unfinished"
        self.times: dict[str, dict[str, Any]] = {}

    def run(self, name: str, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Return `function(*arguments, **options)`, which may depend on nothing else."""
        return self.cached(name, (arguments, options), lambda: function(*arguments, **options))

    def cached(self, name: str, inputs: Any, compute: Callable[[], T]) -> T:
        """Return `compute()`, or its stored result if `inputs` are the same as they were."""
        path = self.folder / f"{name}-{fingerprint((_REVISION, inputs))[:16]}"
        journals = self._unfinished / path.name
        if stored := _stored(path):
            result, notes = stored
        else:
            make_room_for_programs()
            started, resumed = time.perf_counter(), journals.exists()
            if resumed:
                say(f"{name}: resuming")
            with journals_in(journals):
                result = jax.device_get(compute())
            # A resumed stage's time covers only its last part.
            notes = {"seconds": round(time.perf_counter() - started, 2)}
            notes |= {"resumed": True} if resumed else {}
            hosts.on_first(lambda: write_checkpoint(path, result, notes))
        shutil.rmtree(journals, ignore_errors=True)
        self.times.setdefault(name, notes | {"reused": bool(stored)})
        say(f"{name}: " + ("reused" if stored else f"{notes['seconds']:.1f} s"))
        return result
