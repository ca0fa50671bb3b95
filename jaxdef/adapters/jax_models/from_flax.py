"""An NNX module, or a linen module with its variables, as a defense."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters.jax_models.arguments import call_in_evaluation_mode
from jaxdef.adapters.jax_models.input_forms import ANY_FORMS
from jaxdef.adapters.jax_models.keyed import KeyedClassifier
from jaxdef.core.errors import InputError


def _mixed_with(key: Array, leaf: Any) -> Any:
    """Mix `key` into a leaf that is a stream's key, so that the module draws anew for each call.

    The zero key changes nothing, and checkpoints recognise a module by its scores under that key.
    """
    if not jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key):
        return leaf
    own = jax.random.key_data(leaf)
    mixed = own ^ jnp.resize(jax.random.key_data(key), own.shape[-1:])
    return jax.random.wrap_key_data(mixed, impl=jax.random.key_impl(leaf))


def from_nnx(module: Any) -> KeyedClassifier:
    """A copy of an NNX module in evaluation mode, with its state as the classifier's weights."""
    from flax import nnx

    frozen = nnx.clone(module)
    frozen.eval()
    structure, state = nnx.split(frozen)

    def apply(state: Any, key: Array, images: Array) -> Any:
        state = jax.tree.map(lambda leaf: _mixed_with(key, leaf), state)
        # Copy the state at each call, since a random layer updates a counter in it.
        return call_in_evaluation_mode(nnx.merge(structure, state, copy=True), images)

    return KeyedClassifier(apply, state, ANY_FORMS)


@dataclasses.dataclass(frozen=True)
class LinenCall:
    linen: Any
    """The user's module, as a `flax_modules.Linen`."""

    def __call__(self, variables: Any, key: Array, images: Array) -> Array:
        return self.linen.run(variables, key, images, train=False)[0]


def from_linen(module: Any, variables: Any = None) -> KeyedClassifier:
    """A linen module in evaluation mode. `variables` may also be its parameters alone."""
    from jaxdef.adapters.jax_models.flax_modules import Linen, plain_variables

    if not isinstance(variables, Mapping):
        raise InputError(
            "a linen module holds no weights; pass the pair (module, variables), or "
            "jaxdef.Classifier(module.apply, variables)"
        )
    variables = variables if "params" in variables else {"params": variables}
    return KeyedClassifier(LinenCall(Linen(module)), plain_variables(variables), ANY_FORMS)
