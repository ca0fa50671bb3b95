"""Measure how well an image classifier's defense holds against black-box attacks.

The names in `jaxdef._api`, with the modules named below, are the public interface.
Each loads on first use, so that the command line starts without JAX, and an attack without Flax.
"""

import ast
import functools
import importlib
import importlib.resources
import time
from typing import TYPE_CHECKING, Any

from jaxdef.core.runtime import forks as _forks
from jaxdef.core.runtime import garbage as _garbage
from jaxdef.report import registry as _registry

if TYPE_CHECKING:
    from jaxdef._api import *  # noqa: F403

_MODULES = ("attacks", "defenses", "detectors", "studies", "testing")
# A source file that is newer than this may not be the code that is running.
_imported_at = time.time_ns()


def _study_kinds() -> dict[str, Any]:
    """What the studies' reports hold. `report` lies below the studies, and cannot import them."""
    from jaxdef.studies.reports import KINDS

    return KINDS


_forks.watch_for_forks()
_registry.register_kinds(_study_kinds)


@functools.cache
def _homes() -> dict[str, str]:
    """The module of each public name. `_api` is only read, since running it would import Flax."""
    source = importlib.resources.files(__name__).joinpath("_api.py").read_bytes()
    imports = (x for x in ast.parse(source).body if isinstance(x, ast.ImportFrom))
    return {alias.name: str(x.module) for x in imports for alias in x.names}


@_garbage.collecting_less_often()
def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxdef.{name}")
    if name == "__all__" or name in _homes():
        return getattr(importlib.import_module(_homes().get(name, "jaxdef._api")), name)
    raise AttributeError(f"module 'jaxdef' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__getattr__("__all__"), *_MODULES])
