"""SHA-256 digests of what is large: arrays, files and installed packages."""

import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np

# File systems record times coarsely, so a file this recent may change again at the same time.
_RECENT_NANOSECONDS = 3 * 10**9
_STANDARD = sysconfig.get_path("stdlib")
# An upgrade of one of these changes only rounding, so it redoes nothing.
_FRAMEWORKS = frozenset(
    ("chex", "flax", "jax", "jaxlib", "ml_dtypes", "numpy", "optax", "scipy", "sklearn", "torch")
)


def digest_of_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def digest_of_array(array: np.ndarray) -> str:
    """It reads every byte each time, since nothing cheaper shows that an array was written to."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return f"{array.dtype}{array.shape}{hashlib.sha256(content.data).hexdigest()}"


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _remembered_digest(path: Path, inode: int, size: int, changed_at: int) -> str:
    return _read_digest(path)


def digest_of_file(name: str | os.PathLike[str]) -> str:
    """Empty if `name` is not that of a file."""
    try:
        if not (path := Path(name)).is_file():
            return ""
        status = path.stat()
        changed_at = max(status.st_ctime_ns, status.st_mtime_ns)
        if time.time_ns() - changed_at < _RECENT_NANOSECONDS:
            return _read_digest(path)
        return _remembered_digest(path.absolute(), status.st_ino, status.st_size, changed_at)
    except (OSError, ValueError):
        return ""


@functools.cache
def is_library_file(file: str) -> bool:
    """Whether it belongs to Python itself, or lies where installers put packages."""
    path = Path(file)
    is_in_site = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_frozen = file == "frozen" or file.startswith("<frozen")
    return is_in_site or is_frozen or path.is_relative_to(_STANDARD)


def _locations(package: str) -> list[str]:
    if package in sys.modules:
        names = vars(sys.modules[package])
        return list(names.get("__path__") or filter(None, [names.get("__file__")]))
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    return list(spec.submodule_search_locations or filter(None, [spec.origin])) if spec else []


def is_installed(package: str) -> bool:
    """Whether a top-level package is a library, which nobody edits while it is in use."""
    if package in _FRAMEWORKS or package in sys.builtin_module_names:
        return True
    if package in ("__main__", "__mp_main__"):
        return False
    return any(map(is_library_file, _locations(package)))


@functools.cache
def digest_of_package(package: str) -> str:
    """A version would not do: a user's own package may be installed again under the same one."""
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return ""
    roots = map(Path, _locations(package))
    files = (x for root in roots for x in ([root] if root.is_file() else root.rglob("*.py")))
    return digest_of_text("".join(map(digest_of_file, sorted(files))))
