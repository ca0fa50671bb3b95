"""Wraps a JAX function, or a model of PyTorch or of a JAX library, as a `Defense`."""

import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
from jax import Array

from jaxdef.adapters.jax_models.from_equinox import from_equinox, without_transforms
from jaxdef.adapters.jax_models.from_flax import from_linen, from_nnx
from jaxdef.adapters.jax_models.from_haiku import from_haiku, is_haiku_apply, is_transformed
from jaxdef.adapters.jax_models.from_keras import from_keras, is_keras_model
from jaxdef.adapters.jax_models.input_forms import ANY_FORMS, logits_of
from jaxdef.adapters.pytorch import wrap_module
from jaxdef.core.defense import Classifier, Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static
from jaxdef.core.runtime.forks import check_not_forked
from jaxdef.storage.fingerprints.contents import is_from

T = TypeVar("T")
Model = Defense | Callable[[Array], Array] | tuple[Any, ...]


class Function(Defense):
    """A plain JAX function from a batch, or from one image, to logits. It captures its weights."""

    logits: Callable[[Array], Array] = static()

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(logits_of(self.logits, (), images, ANY_FORMS))


def _is_torch_module(item: object) -> bool:
    return is_from("torch.nn", "Module", item)


def adopt_modules(tree: T) -> T:
    """Wrap each `torch.nn.Module` among the tree's leaves, so that JAX can call it."""
    if "torch.nn" not in sys.modules:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    if not any(_is_torch_module(leaf) for leaf in leaves):
        return tree
    adopted = [wrap_module(x) if _is_torch_module(x) else x for x in leaves]
    return jax.tree.unflatten(structure, adopted)


def misplaced_module(error: BaseException) -> InputError | None:
    """A clearer error, if `error` came from calling an unwrapped PyTorch module on JAX arrays."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, arguments = frame.f_locals.get("self"), frame.f_locals.get("args")
        traced = isinstance(arguments, tuple) and any(isinstance(x, Array) for x in arguments)
        if traced and _is_torch_module(module):
            return InputError(
                f"the PyTorch module {type(module).__name__} was called with JAX arrays; pass the "
                "torch.nn.Module itself, or keep it in a field that is not static()"
            )
    return None


def is_model_with_weights(item: object) -> bool:
    """Whether it is a tuple that stands for one model, such as (module, variables).

    A transformed Haiku function is a tuple too, though it lacks its weights.
    """
    if is_transformed(item):
        return True
    if not isinstance(item, tuple | list) or len(item) < 2:
        return False
    model, weights, *_ = item
    if is_transformed(model):
        return not is_transformed(weights)
    is_state = is_from("equinox.nn", "State", weights)
    return callable(model) and (is_state or isinstance(weights, Mapping))


def _with_weights(model: Any, *weights: Any) -> Defense:
    """The defense for a tuple of a model and its weights."""
    if is_transformed(model):
        return from_haiku(model.apply, *weights)
    if is_haiku_apply(model):
        return from_haiku(model, *weights)
    if len(weights) > 1:
        raise InputError(f"the model is a tuple of {len(weights) + 1}; pass (model, weights)")
    if is_from("equinox", "Module", model):
        return from_equinox(model, *weights)
    if is_from("flax.linen", "Module", model):
        return from_linen(model, *weights)
    return Classifier(model, *weights)


def as_defense(model: Any) -> Defense:
    """Accept a JAX function, or any known library's model, wherever a defense is wanted."""
    check_not_forked()
    if type(model) is Classifier and is_haiku_apply(model.apply):
        return from_haiku(model.apply, model.params)
    if isinstance(model, Defense):
        return adopt_modules(model)
    if is_keras_model(model):  # Before PyTorch, since on that backend it is a module too.
        return from_keras(model)
    if _is_torch_module(model):
        return wrap_module(model)
    if is_from("flax.nnx", "Module", model):
        return from_nnx(model)
    if is_from("flax.linen", "Module", model):
        return from_linen(model) if model.scope is None else from_linen(*model.unbind())
    if is_from("equinox", "Module", without_transforms(model)):
        return from_equinox(model)
    if is_transformed(model) or is_haiku_apply(model):
        return _with_weights(model)
    if is_model_with_weights(model):
        return _with_weights(*model)
    if not callable(model):
        raise InputError(
            f"the model is a {type(model).__name__}; pass a Defense, a JAX function from images to "
            "logits, a PyTorch, NNX, Equinox or Keras model, or a tuple (model, weights) for "
            "linen, Haiku or an Equinox model with a state"
        )
    # Wrap it in a new lambda, so that JAX traces it again. A cached program would still hold the
    # weights that the function had captured when it was last used.
    return Function(lambda images: model(images))
