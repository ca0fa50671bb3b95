"""An Equinox module as a defense, with the `State` of its stateful layers if it has any."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxdef.adapters.jax_models.arguments import KEY_NAMES, call_in_evaluation_mode, parameters_of
from jaxdef.adapters.jax_models.input_forms import EQUINOX_FORMS
from jaxdef.adapters.jax_models.keyed import KeyedClassifier
from jaxdef.core.errors import InputError, cause_of
from jaxdef.storage.fingerprints.contents import is_from

_TRANSFORMS = "_JitWrapper", "_VmapWrapper"


@dataclasses.dataclass(frozen=True)
class _EquinoxCall:
    """All of a (module, state) pair but its arrays. Equal ones share their compiled programs."""

    structure: Any
    settings: tuple[Any, ...]
    """The leaves that are not arrays, with None in each array's place."""

    def __call__(self, arrays: list[Array | None], key: Array, images: Array) -> Any:
        leaves = (y if x is None else x for x, y in zip(arrays, self.settings, strict=True))
        module, state = jax.tree.unflatten(self.structure, leaves)
        offered = dict.fromkeys(KEY_NAMES, key)
        if state is None:
            return call_in_evaluation_mode(module, images, **offered)
        unnamed = () if "state" in parameters_of(module) else (state,)
        output = call_in_evaluation_mode(module, images, *unnamed, **offered, state=state)
        if not isinstance(output, tuple):
            return output
        results = [x for x in output if not is_from("equinox.nn", "State", x)]
        return results[0] if len(results) == 1 else output


def _has_stateful_layers(module: Any) -> bool:
    def is_index(node: Any) -> bool:
        return is_from("equinox.nn", "StateIndex", node)

    return any(map(is_index, jax.tree.leaves(module, is_leaf=is_index)))


def without_transforms(model: Any) -> Any:
    """What `eqx.filter_jit` or `filter_vmap` wraps. A jitted module's mode cannot be changed."""
    while type(model).__module__.startswith("equinox.") and type(model).__name__ in _TRANSFORMS:
        model = model.__wrapped__
    return model


def from_equinox(module: Any, state: Any = None) -> KeyedClassifier:
    """A copy of the module in inference mode, with its arrays as the classifier's weights."""
    import equinox as eqx

    module = without_transforms(module)
    name = type(module).__name__
    if state is None and _has_stateful_layers(module):
        raise InputError(
            f"the Equinox module {name} has stateful layers, such as BatchNorm; pass the pair "
            "(model, state), with the state that its training ended with"
        )
    if state is not None and not isinstance(state, eqx.nn.State):
        raise InputError(
            f"the Equinox module {name} came with a {type(state).__name__}; pass the module alone, "
            "or with its eqx.nn.State"
        )
    try:
        module = eqx.nn.inference_mode(module)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"eqx.nn.inference_mode fails on {name} ({cause_of(error)}); make each field that is "
            "named `inference` an ordinary one, and not static"
        ) from error
    leaves, structure = jax.tree.flatten((module, state))
    settings = tuple(None if eqx.is_array(x) else x for x in leaves)
    arrays = [x if eqx.is_array(x) else None for x in leaves]
    return KeyedClassifier(_EquinoxCall(structure, settings), arrays, EQUINOX_FORMS)
