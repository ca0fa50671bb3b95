"""The cache that lets a run resume: each stage is stored under a digest of its inputs."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxdef.core.progress import say
from jaxdef.store.checkpoint import read_checkpoint, write_checkpoint
from jaxdef.store.codec import fingerprint

T = TypeVar("T")

# Raise this when a change alters what a stage computes from the same inputs.
_REVISION = 1


class Stages:
    """Runs named computations once, and records how long each took."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.times: dict[str, dict[str, Any]] = {}

    def run(self, name: str, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Return `function(*arguments, **options)`, which may depend on nothing else."""
        return self.cached(name, (arguments, options), lambda: function(*arguments, **options))

    def cached(self, name: str, inputs: Any, compute: Callable[[], T]) -> T:
        """Return `compute()`, or its stored result if `inputs` are the same as they were."""
        path = self.folder / f"{name}-{fingerprint((_REVISION, inputs))[:16]}"
        reused = path.exists()
        if reused:
            result, notes = read_checkpoint(path)
        else:
            started = time.perf_counter()
            result = jax.device_get(compute())
            notes = {"seconds": round(time.perf_counter() - started, 2)}
            write_checkpoint(path, result, notes)
        self.times.setdefault(name, {"seconds": notes["seconds"], "reused": reused})
        say(f"{name}: " + ("reused" if reused else f"{notes['seconds']:.1f} s"))
        return result
