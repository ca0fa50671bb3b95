"""Finds out, by tracing and without running it, what a model takes and what it gives."""

import traceback
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdef.adapters.black_box import BlackBox
from jaxdef.adapters.conversion import Function, misplaced_module
from jaxdef.adapters.hosted import Hosted, ModelMemoryError, hosted_parts
from jaxdef.adapters.jax_models.input_forms import ANY_FORMS, NHWC_BATCH, form_taken
from jaxdef.adapters.jax_models.keyed import KeyedClassifier
from jaxdef.core.defense import Classifier, Defense, Verdict
from jaxdef.core.diagnostic import Diagnostic
from jaxdef.core.errors import InputError, cause_of
from jaxdef.core.images import looks_channels_first
from jaxdef.core.pytree import Pytree, is_built_in, nodes_of
from jaxdef.core.runtime.programs import make_room_for

# The exceptions that mean "no gradient", once the forward pass is known to trace. A user's backward
# pass may raise anything.
NO_GRADIENT = (Exception,)
# What to pass in place of a function that fails inside one of these libraries.
_MODELS_AS_THEY_COME = {
    "equinox": "the Equinox module itself, or the pair (model, state)",
    "haiku": "Haiku's (transformed, params), with the state as a third if there is one",
    "keras": "the Keras model itself",
    "flax": "the NNX module itself, or linen's pair (module, variables)",
}


def _black_boxes(model: Any) -> list[BlackBox]:
    return [part for part in hosted_parts(model) if isinstance(part, BlackBox)]


def users_parts(model: Any) -> list[Any]:
    """The outermost parts of a model that run a user's code."""

    def is_users(node: Any) -> bool:
        is_users_class = isinstance(node, Pytree) and not is_built_in(type(node))
        return is_users_class or isinstance(node, Classifier | Function | Hosted)

    return [x for x in jax.tree.leaves(model, is_leaf=is_users) if is_users(x)]


def counts_queries(model: Any) -> bool:
    """Whether it holds a `BlackBox`. Its queries may cost money, so it must see no padding."""
    return bool(_black_boxes(model))


def gives_scores(defense: Defense) -> bool:
    """Whether its scores are real, which they are not if a `BlackBox` returns only labels."""
    return all(box.returns != "labels" for box in _black_boxes(defense))


def known_faults(defense: Defense) -> list[Diagnostic]:
    """The diagnostics of handling "refused" that tracing its hosted parts has raised.

    An example is a PyTorch module that mixes the images of a batch.
    """
    found = (x for part in hosted_parts(defense) for x in part._diagnostics())
    return [x for x in found if x.handling == "refused"]


def refuse_known_faults(defense: Defense) -> None:
    """Raise the first of `known_faults`. The defense must have been traced.

    This is for callers that run no other checks, and have no `allow` argument.
    """
    faults = known_faults(defense)
    if faults:
        raise InputError(str(faults[0]))


def gradient_of(defense: Defense, key: Array, images: Array) -> Array:
    """The gradient of the sum of all scores and margins, with respect to the images."""

    def total(x: Array) -> Array:
        verdict = defense(key, x)
        return verdict.scores.sum() + verdict.margins.sum()

    return jax.grad(total)(images)


def why_no_gradient(defense: Defense, image_shape: tuple[int, ...]) -> str | None:
    """The cause of the error from differentiating the defense, or None if there is none."""
    images = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    try:
        jax.eval_shape(gradient_of, defense, jax.random.key(0), images)
    except ModelMemoryError:
        raise
    except NO_GRADIENT as error:
        return cause_of(error)
    return None


def _under_vmap(defense: Defense, key: Array, images: Array) -> Verdict:
    """Call the defense as a search does, with a vmapped axis of lanes."""
    return jax.vmap(defense, (None, 0))(key, images[None])


def _remedy(error: Exception, defense: Defense) -> str:
    """What to do about a model that fails on the images, going by the library that it failed in."""
    if any(isinstance(x, KeyedClassifier) and x.forms for x in nodes_of(defense)):
        return "it must take images of the data's size, and need no other argument"
    remedy = "it must take images of the data's size: NHWC in JAX, and NCHW in PyTorch"
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__") for frame, _ in frames]
    # Flax hides its own frames, so look at a classifier's function too.
    modules.append(isinstance(defense, Classifier) and getattr(defense.apply, "__module__", None))
    packages = {str(name).partition(".")[0] for name in modules}
    for package, model in _MODELS_AS_THEY_COME.items():
        if package in packages and users_parts(defense):
            return f"{remedy}. To have jaxdef choose the mode and the layout, pass {model}"
    return remedy


def _refuse_other_form(defense: Defense, image_shape: tuple[int, ...]) -> None:
    """Refuse a `Classifier` whose function takes images in another form than NHWC batches."""
    if type(defense) is not Classifier:
        return
    form = form_taken(defense.apply, [defense.params], image_shape, ANY_FORMS)
    if form is not None and form != NHWC_BATCH:
        raise InputError(
            "a Classifier's function must take a batch of NHWC images, and this one takes "
            f"{'a batch of' if form.unit == 'batch' else 'single'} "
            f"{'flattened' if form.flat else form.axes} images; pass "
            "functools.partial(apply, params), and jaxdef will call it in its own way"
        )


def _explain_failure(error: Exception, defense: Defense, shape: tuple[int, ...]) -> str:
    """The message for an error from tracing a model on a batch of this shape."""
    if isinstance(error, jax.errors.JAXTypeError):
        return (
            f"the model cannot be traced ({type(error).__name__}); it must be a JAX function, or "
            "be wrapped in jaxdef.BlackBox"
        )
    if isinstance(error, NotImplementedError):
        return f"the model cannot run under jax.vmap ({cause_of(error)})"
    if isinstance(error, TypeError) and "Tracer" in str(error):
        return (
            f"the model is no JAX function ({cause_of(error)}); pass a torch.nn.Module itself, "
            "or wrap the function in jaxdef.BlackBox"
        )
    remedy = _remedy(error, defense)
    return f"the model fails on a batch of shape {shape} ({cause_of(error)}); {remedy}"


def count_classes(defense: Defense, image_shape: tuple[int, ...]) -> int:
    """Trace the defense and return its number of classes, or raise a helpful `InputError`.

    All work on a model starts with this call, so it is also where old compiled programs are freed.
    """
    make_room_for(defense, image_shape)
    images = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    try:
        verdict = jax.eval_shape(_under_vmap, defense, jax.random.key(0), images)
    except Exception as error:
        if looks_channels_first(images.shape):
            raise InputError(
                f"the model fails on images of shape {image_shape}, which seem to have their "
                "channels first; pass them as NHWC, even for a PyTorch module"
            ) from error
        _refuse_other_form(defense, image_shape)
        if isinstance(error, InputError):
            raise
        raise misplaced_module(error) or InputError(
            _explain_failure(error, defense, images.shape)
        ) from error
    if not isinstance(verdict, Verdict):
        raise InputError(f"{type(defense).__name__} must return a Verdict; see Verdict.from_logits")
    if verdict.scores.shape[1] != 1:  # The axes are lanes, images and classes.
        _refuse_other_form(defense, image_shape)
        raise InputError(
            f"the model returned scores of shape {verdict.scores.shape[1:]} for one image of shape "
            f"{image_shape}; it must take NHWC images of the data's size, and give a row for each"
        )
    return verdict.scores.shape[-1]
