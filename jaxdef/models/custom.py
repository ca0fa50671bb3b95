"""A user's Flax module: a `ModuleBlueprint` before training, and a `TrainedModule` after it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters.conversion import is_model_with_weights
from jaxdef.adapters.jax_models.flax_modules import FlaxModule, Nnx, as_flax_module
from jaxdef.adapters.jax_models.input_forms import ANY_FORMS, NHWC_BATCH, form_taken
from jaxdef.adapters.refresh import refresh_function
from jaxdef.core.defense import Classifier, Verdict
from jaxdef.core.errors import InputError, cause_of
from jaxdef.core.pytree import static
from jaxdef.models.layers import Variables
from jaxdef.models.network import Blueprint
from jaxdef.models.pretrained import Pretrained

Architecture = str | nn.Module | Callable[..., Any] | Pretrained
"""A built-in's name, a linen or NNX module, or a function from an `nnx.Rngs` to an NNX module."""


class TrainedModule(Classifier, saved_as="jaxdef.trained-module"):
    """A user's Flax module in evaluation mode. `params` holds all of its variables."""

    apply: FlaxModule = static()
    _image_shape: tuple[int, ...] = static()

    @property
    def module(self) -> Any:
        """The user's module with the trained weights: a bound linen module, or a new NNX one."""
        return self.apply.with_variables(self.params)

    @classmethod
    def _of(cls, arch: Any, variables: Variables, image_shape: tuple[int, ...]) -> Self:
        """Put a checkpoint's variables into the user's module, after checking that they fit."""
        if is_model_with_weights(arch):
            arch = arch[0]
        if isinstance(arch, nn.Module) and arch.scope is not None:
            arch = arch.unbind()[0]
        module = arch.apply if isinstance(arch, cls) else as_flax_module(arch)
        try:
            fits = module.has_room_for(variables)
        except TypeError as error:
            raise InputError(
                f"{module.name} needs more arguments than `rngs` ({error}); pass an instance of it"
            ) from error
        if not (fits and form_taken(module, [variables], image_shape, ANY_FORMS)):
            raise InputError("its variables have other names or shapes")
        return cls(module, variables, image_shape)

    def __call__(self, key: Array, images: Array) -> Verdict:
        def logits(inputs: Array) -> Array:
            return self.apply.run(self.params, key, inputs, train=False)[0]

        form = form_taken(self.apply, [self.params], images.shape[1:], ANY_FORMS) or NHWC_BATCH
        return Verdict.from_logits(form.logits(logits, images))


def _module_variables(variables: Variables) -> Variables:
    """Convert the training loop's `params` and `batch_stats` to the module's own collections."""
    return {"params": variables["params"], **variables["batch_stats"]}


class ModuleBlueprint(Blueprint, saved_as="jaxdef.module-blueprint"):
    """A blueprint whose `arch` is a `FlaxModule`. The module gets pixels in [0, 1], unnormalised.

    The training loop knows only `params` and `batch_stats`, so all the module's other collections
    are nested inside `batch_stats`.
    """

    arch: Any = static()

    def __post_init__(self) -> None:
        """Skip the check of the name. `blueprint_of` has checked the module instead."""

    def init(self, seed: int) -> Variables:
        variables = dict(self.arch.init(seed, jnp.zeros((2, *self.image_shape))))
        return {"params": variables.pop("params"), "batch_stats": variables}

    def train_logits(self, variables: Variables, key: Array, images: Array) -> tuple[Array, Any]:
        logits, state = self.arch.run(_module_variables(variables), key, images, train=True)
        return logits.astype(jnp.float32), state

    def fold(self, variables: Variables) -> Any:
        return TrainedModule(self.arch, _module_variables(variables), self.image_shape)


def _in_both_modes(module: FlaxModule, key: Array, images: Array) -> Any:
    """Everything that training does with a module, for `refresh_function` to trace."""
    variables = module.variables(key, images)
    return variables, [module.run(variables, key, images, train) for train in (True, False)]


def _count_outputs(module: FlaxModule, image_shape: tuple[int, ...]) -> int:
    """The module's number of logits. It is traced in both modes, so faults show before training."""
    key, images = jax.random.key(0), jax.ShapeDtypeStruct((2, *image_shape), jnp.float32)
    refresh_function(_in_both_modes, module, key, images)
    advice = f"it must take float32 NHWC images of shape {image_shape}, and need no other argument"
    try:
        variables = jax.eval_shape(module.variables, key, images)
        for train in (True, False):
            logits, _ = jax.eval_shape(partial(module.run, train=train), variables, key, images)
            scores = jax.eval_shape(Verdict.from_logits, logits).scores
            # Training mode works. If evaluation mode now fails, BatchNorm is the usual cause.
            advice = "give it an argument `train`, which switches BatchNorm to its running average"
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{module.name} fails ({cause_of(error)}); {advice}") from error
    if not jax.tree.leaves(variables.get("params")):
        raise InputError(f"{module.name} has no parameters to train")
    if len(scores) != 2:
        raise InputError(f"{module.name} returned shape {scores.shape} for 2 images")
    return scores.shape[-1]


def blueprint_of(
    arch: Architecture, image_shape: tuple[int, ...], num_classes: int, *, exact: bool = True
) -> Blueprint:
    """The blueprint for any kind of architecture that `train` takes.

    If `exact` is false, a user's module may have more outputs than `num_classes`.
    """
    if isinstance(arch, str):
        return Blueprint(arch, image_shape, num_classes)
    if isinstance(arch, Pretrained):
        return arch.replace(image_shape=image_shape, num_classes=num_classes)
    module = as_flax_module(arch)
    outputs = _count_outputs(module, image_shape)
    if outputs < num_classes or (exact and outputs > num_classes):
        raise InputError(
            f"{module.name} gives {outputs} logits an image, and there are {num_classes} classes; "
            "give its last layer one output for each class"
        )
    return ModuleBlueprint(module, image_shape, outputs)


def ignores_seed(blueprint: Blueprint) -> bool:
    """Whether every seed gives the same initial weights, as with an NNX instance."""
    return isinstance(blueprint.arch, Nnx) and blueprint.arch.has_weights
