"""Makes a `TrainedModule` of a Flax model that the user has trained, so that it can be saved."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import flax.linen as nn

from jaxdef.adapters.conversion import as_defense, is_model_with_weights
from jaxdef.adapters.jax_models.arguments import mode_flags
from jaxdef.adapters.jax_models.flax_modules import (
    FlaxModule,
    Linen,
    Nnx,
    Variables,
    plain_variables,
)
from jaxdef.adapters.jax_models.from_flax import LinenCall
from jaxdef.adapters.jax_models.input_forms import ANY_FORMS, Shape, form_taken
from jaxdef.core.defense import Classifier
from jaxdef.core.errors import InputError
from jaxdef.models.custom import TrainedModule
from jaxdef.storage.fingerprints.contents import is_from

_USUAL_SIDES = 32, 28, 224, 64, 8, 16, 96, 128, 160, 192, 256, 299, 384, 512


def _linen_module_of(apply: Any) -> FlaxModule | None:
    """The module whose plain `apply` this is. A `partial` may have chosen evaluation mode."""
    if isinstance(apply, LinenCall):
        return apply.linen
    if isinstance(apply, functools.partial) and not apply.args:
        evaluating = mode_flags(apply.keywords, train=False) | {"mutable": False}
        apply = apply.func if apply.keywords.items() <= evaluating.items() else None
    is_apply = getattr(apply, "__func__", None) is nn.Module.apply
    return Linen(apply.__self__) if is_apply else None


def _module_and_variables(model: Any) -> tuple[FlaxModule, Variables] | None:
    if is_from("flax.nnx", "Module", model):
        copy = Nnx.of_copy(model)
        return copy, copy.variables_of(copy.module)
    if isinstance(model, nn.Module) or is_model_with_weights(model):
        model = as_defense(model)
    if isinstance(model, Classifier) and (module := _linen_module_of(model.apply)):
        return module, plain_variables(model.params)
    return None


def _likely_shapes() -> Iterator[Shape]:
    for side in dict.fromkeys([*_USUAL_SIDES, *range(2, 64)]):
        yield from ((side, side, channels) for channels in (3, 1))


def as_trained_module(model: Any, image_shape: Sequence[int] | None) -> TrainedModule | None:
    """None if the model is not a Flax module with its weights.

    A checkpoint records the model's scores on a test image, to recognise its class later. Any shape
    that the model takes will do for that, so the usual ones are tried if none is given.
    """
    found = _module_and_variables(model)
    if found is None:
        return None
    module, variables = found
    for shape in _likely_shapes() if image_shape is None else [tuple(map(int, image_shape))]:
        if len(shape) == 3 and form_taken(module, [variables], shape, ANY_FORMS):
            return TrainedModule(module, variables, shape)
    tried = "any usual shape" if image_shape is None else f"shape {tuple(image_shape)}"
    raise InputError(
        f"{module.name} gives no logits for images of {tried}; pass the shape that it takes, as in "
        "jaxdef.save(folder, model, image_shape=(height, width, channels))"
    )
