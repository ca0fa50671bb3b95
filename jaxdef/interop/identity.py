"""For the stage cache: values that change whenever a model or an attack from a user's file does."""

import contextlib
import hashlib
import sys
import sysconfig
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdef.adapters.hosted import hosted_parts
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.pytree import digest_of_leaves
from jaxdef.engine.access import NO_GRADIENT, counts_queries, gradient_of
from jaxdef.engine.predict import predict

_PLAIN = str, int, float, tuple
_SCORED_IMAGES = 8


def _is_users(name: str, file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    standard = file.is_relative_to(sysconfig.get_path("stdlib"))
    ours = name.partition(".")[0] in ("jaxdef", "__main__", "__mp_main__")
    return not (installed or standard or ours) and file.is_file()


def _imported_code() -> list[str]:
    """Digests of the user's own modules, wherever they lie."""
    files = {name: getattr(x, "__dict__", {}).get("__file__") for name, x in [*sys.modules.items()]}
    own = {Path(x) for name, x in files.items() if x and _is_users(name, Path(x))}
    return sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in own)


def _behaviour(defense: Defense, images: np.ndarray) -> list[Any]:
    """A lowered program holds the weights that a function has read; scores see behind callbacks."""
    arguments = defense, jax.random.key(0), np.zeros((1, *images.shape[1:]), np.float32)
    found = [digest_of_leaves(defense), jax.jit(type(defense).__call__).lower(*arguments).as_text()]
    with contextlib.suppress(*NO_GRADIENT):
        found.append(jax.jit(gradient_of).lower(*arguments).as_text())
    if not counts_queries(defense):  # A BlackBox's answers may vary; its version names it.
        found.append(digest_of_leaves(predict(defense, images[:_SCORED_IMAGES]).scores))
    return [*found, *(part._identity() for part in hosted_parts(defense))]


def model_identity(defense: Defense, source: np.ndarray, images: np.ndarray) -> Any:
    return source, _behaviour(defense, images), _imported_code()


def attack_identity(attack: Attack, source: np.ndarray, images: np.ndarray) -> Any:
    settings = {name: repr(x) for name, x in vars(attack).items() if isinstance(x, _PLAIN)}
    parts = jax.tree.leaves(attack, is_leaf=lambda node: isinstance(node, Defense))
    surrogates = [_behaviour(x, images) for x in parts if isinstance(x, Defense)]
    weights = digest_of_leaves(attack)
    return source, type(attack).__name__, settings, weights, surrogates, _imported_code()
