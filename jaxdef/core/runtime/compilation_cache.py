"""Turns on JAX's on-disk cache of compiled programs for the commands, and repairs it."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax._src import compilation_cache

_read_entry = compilation_cache.get_executable_and_time


def _read_or_delete_entry(cache_key: str, *arguments: Any, **options: Any) -> Any:
    """Read a cache entry as JAX does, but delete it and report a miss if it is damaged.

    JAX never overwrites an entry, so one that a full disk or a kill cut short would stay for good.
    """
    try:
        return _read_entry(cache_key, *arguments, **options)
    except Exception:
        entry = Path(jax.config.values["jax_compilation_cache_dir"], f"{cache_key}-cache")
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)
        return None, None  # A miss, after which JAX compiles the program and writes it.


def cache_compilations() -> None:
    """Cache in the folder that JAX was given, or else in the user's, if that can be written.

    A run over several processes gets no default folder, since its hosts' caches would differ.
    """
    # Patch JAX's reader, since there is no public way to learn which entry it failed to read.
    compilation_cache.get_executable_and_time = _read_or_delete_entry
    if jax.config.values["jax_compilation_cache_dir"] or jax.distributed.is_initialized():
        return
    folder = platformdirs.user_cache_path("jaxdef")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if folder.is_dir() and os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
