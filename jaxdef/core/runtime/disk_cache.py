"""The files in which compiled code is kept between runs. `compiler.saving` says what goes in them.

An entry holds machine code, so it is read only from a file that the user owns and that nobody else
may write. Whatever goes wrong with an entry is a miss.
"""

import contextlib
import copyreg
import functools
import hashlib
import importlib.metadata
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.layout import Layout

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = "jax", "jaxlib", "numpy", "llvmlite", "flax", "optax"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Beyond this size, the entries that were used least recently are deleted.
_MOST_BYTES = 512 << 20
# The size is checked at a process's first write, and then after each such share of the limit.
_SHARE_BETWEEN_CHECKS = 1 / 16

_bytes_until_check = 0.0

# From JAX 0.12 on, an array's type holds this object, which is compared by identity. Unpickle it as
# itself, or a loaded executable's results would differ in type from all other arrays.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


def jax_setting(name: str) -> Any:
    return getattr(jax.config, f"jax_{name}")


@functools.cache
def _default_folder(*_environment: str | None) -> Path:
    """Cached by the variables that decide it, since each call of a program asks."""
    return platformdirs.user_cache_path("jaxdef") / "programs"


def folder() -> Path | None:
    """Where the entries lie, or None if they are turned off."""
    if not jax_setting("enable_compilation_cache"):
        return None
    if chosen := jax_setting("compilation_cache_dir"):
        return None if "://" in str(chosen) else Path(chosen, "jaxdef-programs")
    return _default_folder(os.environ.get("XDG_CACHE_HOME"), os.environ.get("HOME"))


@functools.cache
def _source_files() -> list[Path]:
    return sorted(_PACKAGE.rglob("*.py"))


def has_edited_source() -> bool:
    """Whether a file of jaxdef has changed since the import, so that other code may be running.

    Every program's lookup asks, and looking at the files takes milliseconds. So an answer stands
    for up to a second, unless one of jaxdef's modules is imported or reloaded.
    """
    modules = (x for name, x in list(sys.modules.items()) if name.startswith("jaxdef."))
    # Each import and each reload gives a module a new spec.
    specs = (id(getattr(x, "__spec__", None)) for x in modules)
    return _is_edited_since(sys.modules["jaxdef"]._imported_at, int(time.monotonic()), *specs)


@functools.lru_cache(1)
def _is_edited_since(imported_at: int, *_moment: int) -> bool:
    """`_moment` serves only as the cache's key."""
    now = time.time_ns()
    try:
        return any(imported_at < x.stat().st_mtime_ns <= now for x in _source_files())
    except OSError:
        return True


@functools.cache
def _software() -> str:
    """A digest of jaxdef's code, and of the versions of all that it compiles with."""
    versions = sys.version, *map(importlib.metadata.version, _LIBRARIES)
    digest = hashlib.sha256(repr(versions).encode())
    if not _source_files():
        raise FileNotFoundError("jaxdef's source is not installed")
    for path in _source_files():
        digest.update(f"{path.relative_to(_PACKAGE).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _name(key: str) -> str:
    return hashlib.sha256(f"{_software()} {key}".encode()).hexdigest()[:40]


def _checksum(name: str, data: bytes) -> bytes:
    """It covers the name too, so that a file under another entry's name counts as damaged."""
    return hashlib.sha256(name.encode() + data).digest()


def _is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "getuid") or (status.st_uid == os.getuid() and not status.st_mode & 0o22)


def read(key: str) -> Any:
    """The value that was written under this key, or None."""
    place = folder()
    if place is None:
        return None
    try:
        path = place / _name(key)
        with path.open("rb") as file:
            is_private = _is_private(os.fstat(file.fileno()))
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        if not is_private or checksum != _checksum(path.name, data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # Marks it as recently used.
        return pickle.loads(data)
    except Exception:  # Unpickling may raise anything.
        return None


def write(key: str, value: Any) -> None:
    """Save a value, unless the cache is off, cannot be written, or cannot pickle it."""
    global _bytes_until_check
    place = folder()
    if place is None:
        return
    with contextlib.suppress(Exception):
        name, data = _name(key), pickle.dumps(value)
        place.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=place)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(name, data) + data)
            Path(draft).replace(place / name)
        finally:
            Path(draft).unlink(missing_ok=True)
        _bytes_until_check -= len(data)
        if _bytes_until_check < 0:
            _bytes_until_check = _SHARE_BETWEEN_CHECKS * _MOST_BYTES
            _delete_least_used(place)


def _delete_least_used(place: Path) -> None:
    """Delete entries until the rest leave room for what may be written before the next check."""
    files = [(x.stat(), x.path) for x in os.scandir(place) if x.is_file(follow_symlinks=False)]
    room = (1 - _SHARE_BETWEEN_CHECKS) * _MOST_BYTES
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            Path(path).unlink(missing_ok=True)
