"""SHA-256 digests of text, arrays, files and installed packages."""

import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np

# A file that changed this recently is always read again. File systems record times coarsely, so it
# could change once more without getting a new timestamp.
_RECENT_NANOSECONDS = 3 * 10**9
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# These libraries are left out of fingerprints, since an upgrade changes only rounding.
_FRAMEWORKS = frozenset(
    ("chex", "flax", "jax", "jaxlib", "ml_dtypes", "numpy", "optax", "scipy", "sklearn", "torch")
)


def digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def digest_of_array(array: np.ndarray) -> str:
    """Hash the dtype, shape and bytes. It is never cached, since an array may be written to."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{array.dtype}{array.shape}{hashlib.sha256(content.data).hexdigest()}"


def sha256_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _cached_sha256(path: Path, inode: int, size: int, changed_at: int) -> str:
    """The arguments after `path` serve only as the cache's key."""
    return sha256_of_file(path)


def digest_of_file(name: str | os.PathLike[str]) -> str:
    """Hash a file's contents, or return "" if `name` names no readable file."""
    try:
        path = Path(name)
        if not path.is_file():
            return ""
        status = path.stat()
        changed_at = max(status.st_ctime_ns, status.st_mtime_ns)
        if time.time_ns() - changed_at < _RECENT_NANOSECONDS:
            return sha256_of_file(path)
        return _cached_sha256(path.absolute(), status.st_ino, status.st_size, changed_at)
    except (OSError, ValueError):
        return ""


@functools.cache
def is_library_file(file: str) -> bool:
    """Whether a source file is in the standard library or in an installed package."""
    path = Path(file)
    is_in_site = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_frozen = file == "frozen" or file.startswith("<frozen")
    return is_in_site or is_frozen or path.is_relative_to(_STANDARD_LIBRARY)


def _locations(package: str) -> list[str]:
    """The folders of a top-level package, or a module's file, found without importing it."""
    if package in sys.modules:
        names = vars(sys.modules[package])
        return list(names.get("__path__") or filter(None, [names.get("__file__")]))
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None:
        return []
    return list(spec.submodule_search_locations or filter(None, [spec.origin]))


def is_installed(package: str) -> bool:
    """Whether a top-level package is an installed library, as opposed to a user's own code."""
    if package in _FRAMEWORKS or package in sys.builtin_module_names:
        return True
    if package in ("__main__", "__mp_main__"):
        return False
    return any(map(is_library_file, _locations(package)))


@functools.cache
def digest_of_package(package: str) -> str:
    """Hash an installed package's Python files, once in a process.

    Its version would not do: a user's package may be edited and installed under the same version.
    """
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return ""
    files: list[Path] = []
    for root in map(Path, _locations(package)):
        files += [root] if root.is_file() else root.rglob("*.py")
    return digest_of_text("".join(map(digest_of_file, sorted(files))))
