"""Opens the models, attacks and threats that the command line names.

Such a spec is a built-in's name, a checkpoint's folder, `FILE.onnx` or `file.py:function`.
"""

from collections.abc import Sequence
from pathlib import Path

from jaxdef.adapters import as_defense
from jaxdef.adapters.onnx import names_onnx_file, open_onnx
from jaxdef.core.attack import Attack
from jaxdef.core.defense import Defense
from jaxdef.core.errors import InputError
from jaxdef.core.threats import THREATS, Threat
from jaxdef.loading.saved import load_with_class_names
from jaxdef.loading.user_files import call_factory


def names_a_function(spec: str) -> bool:
    """Whether the spec has the form `file.py:function`."""
    return spec.rpartition(":")[0].endswith(".py")


def name_of_function(spec: str) -> str:
    """The name that tables show for `file.py:function`, which is `file-function`."""
    file, _, function = spec.rpartition(":")
    return f"{Path(file).stem}-{function}"


def is_meant_for(spec: str, specs: Sequence[str]) -> bool:
    """Whether --normalise applies to `spec`, given all the models that a command names.

    It applies to each `file.py:function` and ONNX file, since checkpoints and models by name
    normalise themselves. If there are none of those, it applies to every model.
    """
    bare = [x for x in specs if names_a_function(x) or names_onnx_file(x)]
    return spec in bare or not bare


def open_attack(spec: str) -> tuple[str, Attack]:
    """The attack that `file.py:function` returns, with its name for tables."""
    attack = call_factory(spec)
    if not isinstance(attack, Attack):
        raise InputError(f"{spec} returned a {type(attack).__name__}; return an attack")
    return name_of_function(spec), attack


def open_threat(spec: str) -> Threat:
    """The threat for a norm's name or for `file.py:function`. The caller sets its radius."""
    if spec in THREATS:
        return THREATS[spec]()
    if not names_a_function(spec):
        raise InputError(
            f"no norm is named {spec!r}; pass file.py:function, or choose from {', '.join(THREATS)}"
        )
    threat = call_factory(spec)
    if not isinstance(threat, Threat):
        raise InputError(f"{spec} returned a {type(threat).__name__}; return a Threat")
    return threat


def open_defense(spec: str) -> tuple[Defense, Sequence[str]]:
    """The defense from `file.py:function`, an ONNX file or a checkpoint, with any class names."""
    if names_a_function(spec):
        return as_defense(call_factory(spec)), ()
    if names_onnx_file(spec):
        return open_onnx(spec), ()
    if spec.endswith(".py"):
        raise InputError(f"name the function that returns the model, as in {spec}:build")
    if not Path(spec).is_dir():
        raise InputError(
            f"{spec} is not a folder; pass a jaxdef checkpoint, FILE.onnx, timm:NAME, hf:NAME, "
            "or a file.py:function that loads your model"
        )
    return load_with_class_names(spec)
