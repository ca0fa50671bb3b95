"""Wraps a JAX function, a Flax module or a PyTorch module as a `Defense`."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxdef.adapters.outputs import logits_in
from jaxdef.adapters.pytorch import wrap_module
from jaxdef.core.defense import Classifier, Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import static
from jaxdef.core.runtime.forks import check_not_forked
from jaxdef.storage.fingerprints.contents import is_from

T = TypeVar("T")
Model = Defense | Callable[[Array], Array]


class Function(Defense):
    """A plain JAX function from images to logits. Any weights are captured inside it."""

    logits: Callable[[Array], Array] = static()

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(logits_in(self.logits(images)))


def _is_torch_module(item: object) -> bool:
    return is_from("torch.nn", "Module", item)


def _from_nnx(module: Any) -> Defense:
    """A copy of an NNX module in evaluation mode, with its state as the classifier's weights."""
    from flax import nnx

    frozen = nnx.clone(module)
    frozen.eval()
    structure, state = nnx.split(frozen)
    # Copy the state at each call, since a random layer updates a counter in it.
    return Classifier(lambda state, x: nnx.merge(structure, state, copy=True)(x), state)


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


def as_defense(model: Model) -> Defense:
    """Accept a JAX function, or a Flax or PyTorch module, wherever a defense is wanted."""
    check_not_forked()
    if isinstance(model, Defense):
        return adopt_modules(model)
    if _is_torch_module(model):
        return wrap_module(model)
    if is_from("flax.nnx", "Module", model):
        return _from_nnx(model)
    if is_from("flax.linen", "Module", model) and model.scope is None:  # type: ignore[attr-defined]
        raise InputError(
            "a linen module holds no weights; pass jaxdef.Classifier(module.apply, variables)"
        )
    if not callable(model):
        raise InputError(
            f"the model is a {type(model).__name__}; pass a Defense, a Flax or PyTorch module, or "
            "a JAX function from a batch of images to logits"
        )
    # Wrap it in a new lambda, so that JAX traces it again. A cached program would still hold the
    # weights that the function had captured when it was last used.
    return Function(lambda images: model(images))
