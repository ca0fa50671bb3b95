"""Users' own models, whatever they are written in, as defenses."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array

from jaxdef.adapters.outputs import logits_in
from jaxdef.core.defense import Classifier, Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.forks import check_not_forked
from jaxdef.core.pytree import static

T = TypeVar("T")
Model = Defense | Callable[[Array], Array]


class Function(Defense):
    logits: Callable[[Array], Array] = static()

    def __call__(self, key: Array, images: Array) -> Verdict:
        return Verdict.from_logits(logits_in(self.logits(images)))


def _is_module_of(library: str, model: object) -> bool:
    """A library that has not been imported cannot have made the model."""
    return library in sys.modules and isinstance(model, sys.modules[library].Module)


def _from_nnx(module: Any) -> Defense:
    from flax import nnx

    frozen = nnx.clone(module)
    frozen.eval()
    structure, state = nnx.split(frozen)
    # A copy at each call, since a layer that draws random numbers counts them in its state.
    return Classifier(lambda state, x: nnx.merge(structure, state, copy=True)(x), state)


def adopt_modules(tree: T) -> T:
    """A copy in which each `torch.nn.Module` can be called from JAX, or the tree if it has none."""
    if "torch.nn" not in sys.modules:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    if not any(_is_module_of("torch.nn", leaf) for leaf in leaves):
        return tree
    from jaxdef.adapters.pytorch import TorchModel

    adopted = [TorchModel.of(x) if _is_module_of("torch.nn", x) else x for x in leaves]
    return jax.tree.unflatten(structure, adopted)


def misplaced_module(error: BaseException) -> InputError | None:
    """The error to raise in place of this one, if a trace gave JAX's arrays to a bare module."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, arguments = frame.f_locals.get("self"), frame.f_locals.get("args")
        traced = isinstance(arguments, tuple) and any(isinstance(x, Array) for x in arguments)
        if traced and _is_module_of("torch.nn", module):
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
    if _is_module_of("torch.nn", model):
        from jaxdef.adapters.pytorch import TorchModel

        return TorchModel.of(model)
    if _is_module_of("flax.nnx", model):
        return _from_nnx(model)
    if _is_module_of("flax.linen", model) and model.scope is None:  # type: ignore[attr-defined]
        raise InputError(
            "a linen module holds no weights; pass jaxdef.Classifier(module.apply, variables)"
        )
    if not callable(model):
        raise InputError(
            f"the model is a {type(model).__name__}; pass a Defense, a Flax or PyTorch module, or "
            "a JAX function from a batch of images to logits"
        )
    # A new lambda is traced anew. Otherwise a model that has changed since its last use would be
    # answered with the weights that were compiled in then.
    return Function(lambda images: model(images))
