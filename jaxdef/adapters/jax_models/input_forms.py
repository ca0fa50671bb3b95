"""Finds the form in which a JAX model takes images, and calls it on NHWC batches.

A model may take a batch or one image, with its channels last, first or absent, or flattened. Each
form is traced in turn, which runs nothing, and the first that gives a row of scores for each image
is the model's. So a model that takes several forms gets the one that its library uses by custom.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxdef.adapters.outputs import logits_in
from jaxdef.core.errors import InputError
from jaxdef.core.images import looks_channels_first

Shape = tuple[int, ...]


class InputForm(NamedTuple):
    """How images are given to a model."""

    unit: Literal["batch", "one image", "batch of one"]
    axes: Literal["HWC", "CHW", "HW"] = "HWC"
    flat: bool = False
    """Whether each image is then flattened to a vector."""

    def arranged(self, images: Any) -> Any:
        """An NHWC batch, with each image in this form."""
        if self.axes == "CHW":
            images = images.transpose(0, 3, 1, 2)
        elif self.axes == "HW":
            images = images[..., 0]
        return images.reshape(len(images), -1) if self.flat else images

    def logits(self, model: Callable[[Array], Any], images: Array) -> Any:
        """What a model of this form gives for an NHWC batch."""
        inputs = self.arranged(images)
        if self.unit == "batch":
            logits = logits_in(model(inputs))
            shape: Shape = getattr(logits, "shape", ())
            # A `squeeze` in the model takes away the axis of a batch of one.
            is_squeezed = len(images) == len(shape) == 1 and shape[0] > 1
            return logits[None] if is_squeezed else logits

        def of_one(image: Array) -> Array:
            return logits_in(model(image if self.unit == "one image" else image[None]))

        logits = jax.vmap(of_one)(inputs)
        has_own_batch_axis = getattr(logits, "ndim", 0) == 3 and logits.shape[1] == 1
        return logits[:, 0] if has_own_batch_axis else logits


NHWC_BATCH = InputForm("batch")
_ONE_IMAGE, _BATCH_OF_ONE = InputForm("one image"), InputForm("batch of one")
BATCH_FORMS = (
    NHWC_BATCH,
    InputForm("batch", "CHW"),
    InputForm("batch", "HW"),
    InputForm("batch", flat=True),
)
"""For Keras, whose models always take batches."""
ANY_FORMS = (
    NHWC_BATCH,
    _ONE_IMAGE,
    _BATCH_OF_ONE,
    *(x._replace(unit=unit) for x in BATCH_FORMS[1:] for unit in ("batch", "one image")),
)
"""For plain functions, Flax and Haiku."""
_USUAL_IN_EQUINOX = (
    InputForm("one image", "CHW"),
    _ONE_IMAGE,
    InputForm("one image", "CHW", flat=True),
    InputForm("batch", "CHW"),
)
EQUINOX_FORMS = tuple(dict.fromkeys([*_USUAL_IN_EQUINOX, *ANY_FORMS]))


def _fits(form: InputForm, model: Callable[..., Any], fixed: Sequence[Any], shape: Shape) -> bool:
    """Whether `model(*fixed, images)` can be traced in this form, and answers for each image."""
    if form.axes == "HW" and shape[-1] != 1:
        return False
    one = form.arranged(np.empty((1, *shape), bool)).shape[1:]
    # A batch's size is unlike any of the image's, so that its axis is not mistaken for another.
    size = next(x for x in itertools.count(2) if x not in shape)
    batch = {"batch": (size,), "batch of one": (1,), "one image": ()}[form.unit]
    try:
        inputs = jax.ShapeDtypeStruct((*batch, *one), np.float32)
        output = logits_in(jax.eval_shape(model, *fixed, inputs))
    except Exception:  # A user's model may object in any way.
        return False
    found = getattr(output, "shape", ())
    if form.unit == "batch":  # If the rest of the output is wrong, `Verdict` says how.
        return any(x.shape[:1] == batch for x in jax.tree.leaves(output))
    return len(found) > 0 and found[:-1] in (batch, (1,))


def _refuse_two_readings(model: Callable[[Array], Any], shape: Shape) -> None:
    """Refuse a model that takes both one image and a batch of one, if their scores differ."""
    image = np.random.default_rng(0).random(shape, np.float32)
    with jax.ensure_compile_time_eval():
        one, batch = (logits_in(model(jax.numpy.asarray(x))) for x in (image, image[None]))
    if isinstance(one, jax.core.Tracer):  # Its weights have no values yet.
        return
    one, batch = np.ravel(one), np.ravel(batch)
    if one.shape != batch.shape or np.abs(one - batch).max() > 1e-2 * np.abs(one).max():
        raise InputError(
            "the model takes either one image or a batch of one, and gives them different scores, "
            "so jaxdef cannot tell which is meant; make it take a batch of any size, with jax.vmap"
        )


def form_taken(
    model: Callable[..., Any], fixed: Sequence[Any], shape: Shape, forms: Sequence[InputForm]
) -> InputForm | None:
    """The first of `forms` in which `model(*fixed, images)` takes images of this HWC shape.

    JAX remembers these traces for as long as the `model` object lives.
    """
    form = next((x for x in forms if _fits(x, model, fixed, shape)), None)
    if form == _ONE_IMAGE and _fits(_BATCH_OF_ONE, model, fixed, shape):
        _refuse_two_readings(partial(model, *fixed), shape)
    return form


def logits_of(
    model: Callable[..., Any], fixed: Sequence[Any], images: Array, forms: Sequence[InputForm]
) -> Any:
    """`model(*fixed, images)` for an NHWC batch. If no form fits, the first one raises."""
    # Images that were given as NCHW could fit another form by accident, and hide that mistake.
    is_nhwc = images.ndim == 4 and not looks_channels_first(images.shape)
    form = form_taken(model, fixed, images.shape[1:], forms) if is_nhwc else None
    return (form or forms[0]).logits(partial(model, *fixed), images)
