"""A transformed Haiku function as a defense, with its parameters and any state."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from jaxdef.adapters.jax_models.arguments import call_in_evaluation_mode, parameters_of
from jaxdef.adapters.jax_models.input_forms import ANY_FORMS
from jaxdef.adapters.jax_models.keyed import KeyedClassifier
from jaxdef.core.errors import InputError
from jaxdef.storage.fingerprints.contents import is_from


def is_transformed(item: object) -> bool:
    return any(is_from("haiku", x, item) for x in ("Transformed", "TransformedWithState"))


def is_haiku_apply(function: object) -> bool:
    """Whether it is a transformed function's `apply`, which Haiku marks with the original."""
    return hasattr(function, "_original_fn")


@dataclasses.dataclass(frozen=True)
class _HaikuCall:
    apply: Callable[..., Any]

    def __call__(self, weights: tuple[Any, ...], key: Array, images: Array) -> Any:
        """`weights` holds the parameters, and then the state if the function has one."""
        has_key = "rng" in parameters_of(self.apply)  # `hk.without_apply_rng` takes it away.
        output = call_in_evaluation_mode(self.apply, *weights, *([key] if has_key else []), images)
        return output[0] if len(weights) == 2 else output


def from_haiku(apply: Callable[..., Any], *weights: Any) -> KeyedClassifier:
    """`weights` are the parameters and any state, either apart or as the pair that `init` gave."""
    if len(weights) == 1 and isinstance(weights[0], tuple | list):
        weights = tuple(weights[0])
    has_state = [*parameters_of(apply)][1:2] == ["state"]
    if len(weights) != (2 if has_state else 1) or not all(isinstance(x, Mapping) for x in weights):
        needed = "(transformed, params, state)" if has_state else "(transformed, params)"
        raise InputError(f"a transformed Haiku function holds no weights; pass the tuple {needed}")
    return KeyedClassifier(_HaikuCall(apply), weights, ANY_FORMS)
