"""Opens the models, attacks and threats that the command line names.

Such a spec is a built-in's name, a checkpoint's folder, a model's file or `file.py:function`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxdef.adapters import as_defense
from jaxdef.core.attack import Attack
from jaxdef.core.errors import InputError
from jaxdef.core.sparse_threats import L0, Patch
from jaxdef.core.threats import THREATS, Threat
from jaxdef.loading.model_files import names_a_model_file
from jaxdef.loading.opened import Opened
from jaxdef.loading.user_files import call_factory


def names_a_function(spec: str) -> bool:
    """Whether the spec has the form `file.py:function`."""
    return spec.rpartition(":")[0].endswith(".py")


def names_a_users_model(spec: str) -> bool:
    """Whether the spec is a `file.py:function`, or a model's file from another library."""
    return names_a_function(spec) or names_a_model_file(spec)


def name_of_function(spec: str) -> str:
    """The name that tables show for `file.py:function`, which is `file-function`."""
    file, _, function = spec.rpartition(":")
    return f"{Path(file).stem}-{function}"


def is_meant_for(spec: str, specs: Sequence[str]) -> bool:
    """Whether --normalise applies to `spec`, given all the models that a command names.

    It applies to each of the user's own models, since checkpoints and models by name normalise
    themselves. If there is none, it applies to every model.
    """
    own = [x for x in specs if names_a_users_model(x)]
    return spec in own or not own


def open_attack(spec: str) -> tuple[str, Attack]:
    """The attack that `file.py:function` returns, with its name for tables."""
    attack = call_factory(spec)
    if not isinstance(attack, Attack):
        raise InputError(f"{spec} returned a {type(attack).__name__}; return an attack")
    return name_of_function(spec), attack


def open_threat(spec: str) -> Threat:
    """The threat for a norm's name or for `file.py:function`. The caller sets its radius."""
    known = THREATS | {kind.name: kind for kind in (L0, Patch)}
    if spec in known:
        return known[spec]()
    if not names_a_function(spec):
        raise InputError(
            f"no norm is named {spec!r}; pass file.py:function, or choose from {', '.join(known)}"
        )
    threat = call_factory(spec)
    if not isinstance(threat, Threat):
        raise InputError(f"{spec} returned a {type(threat).__name__}; return a Threat")
    return threat


def open_defense(spec: str) -> Opened:
    """The defense from `file.py:function`, a model's file or a checkpoint."""
    if names_a_function(spec):
        return Opened(as_defense(call_factory(spec)))
    if spec.endswith(".py"):
        raise InputError(f"name the function that returns the model, as in {spec}:build")
    if not (Path(spec).is_dir() or names_a_users_model(spec)):
        raise InputError(
            f"{spec} is not a folder; pass a jaxdef checkpoint, FILE.onnx, FILE.keras, timm:NAME, "
            "hf:NAME, or a file.py:function that loads your model"
        )
    from jaxdef.loading.saved import open_saved  # It imports every defense.

    return open_saved(spec)


def open_own_model(spec: str) -> Any:
    """A model to pass to `jaxdef.load`. A function's result is not wrapped: it may lack weights."""
    return call_factory(spec) if names_a_function(spec) else open_defense(spec).defense
