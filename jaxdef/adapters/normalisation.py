"""Puts a normalisation in front of a network that was trained on other pixels than [0, 1].

This is `jaxdef.normalised`, and the `--normalise` flag.
"""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxdef.adapters.conversion import Function, Model, as_defense
from jaxdef.adapters.hosted import Hosted
from jaxdef.adapters.jax_models.keyed import KeyedClassifier
from jaxdef.adapters.pytorch import is_wrapped_module, prepend_normalisation
from jaxdef.core.defense import Classifier, Defense, Verdict
from jaxdef.core.errors import InputError
from jaxdef.core.pytree import Pytree, static

Layout = Literal["bgr", "inverted", "transposed", "channels-first", "channels-last"]
LAYOUTS = get_args(Layout)
# Each name's mean, deviation and layout. Caffe's means are in its own order of channels.
NAMED: dict[str, tuple[Any, Any, Layout | None]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), None),
    "caffe": ((103.939 / 255, 116.779 / 255, 123.68 / 255), 1 / 255, "bgr"),
}
# A normalisation whose deviations are below this already makes pixels as large as bytes.
_DEVIATION_OF_BYTES = 0.02


def _per_channel(values: Any, name: str) -> np.ndarray:
    """A mean or a deviation as a flat array. `name` is for the error message."""
    try:
        array = np.array(values, np.float32).ravel()
    except (TypeError, ValueError):
        array = np.zeros(0, np.float32)
    if not (array.size and np.isfinite(array).all()):
        raise InputError(f"the {name} is {values!r}; pass a number, or one for each channel")
    return array


class Normalisation(Pytree):
    """Rearranges NHWC images as `layout` says, and then computes (x − mean) / deviation."""

    mean: np.ndarray
    deviation: np.ndarray
    layout: Layout | None = static(default=None)

    @classmethod
    def of(
        cls, mean: ArrayLike | str, deviation: Any = None, layout: Layout | None = None
    ) -> "Normalisation":
        """Check the arguments of `normalised`, and look up a named normalisation."""
        if layout is not None and layout not in LAYOUTS:
            raise InputError(f"the layout is {layout!r}; choose from {', '.join(LAYOUTS)}")
        if isinstance(mean, str):
            if mean not in NAMED or deviation is not None:
                raise InputError(f"pass one of {', '.join(NAMED)} alone, or a mean and a deviation")
            mean, deviation, own_layout = NAMED[mean]
            layout = layout or own_layout
        means, deviations = _per_channel(mean, "mean"), _per_channel(deviation, "deviation")
        if deviations.min() <= 0:
            raise InputError(f"the deviation is {deviations.min():g}; it must be above 0")
        if len({means.size, deviations.size} - {1}) > 1:
            raise InputError(f"there are {means.size} means and {deviations.size} deviations")
        if means.max() > 1:
            raise InputError(
                f"the mean is {means.max():g}, but pixels are in [0, 1]; divide the mean and the "
                "deviation by 255"
            )
        return cls(means, deviations, layout)

    def __str__(self) -> str:
        """The arguments of `--normalise` that give this normalisation."""
        numbers = np.concatenate(np.broadcast_arrays(self.mean, self.deviation))
        return " ".join([self.layout or "", *map(str, numbers)]).strip()

    def check_channels(self, channels: int) -> None:
        """Refuse a mismatch, since one gray channel would silently broadcast to three."""
        for count in (self.mean.size, self.deviation.size):
            if count not in (1, channels):
                raise InputError(
                    f"the normalisation is for {count} channels and the images have {channels}; "
                    "give one mean and one deviation, or one for each channel"
                )

    def __call__(self, images: Any) -> Any:
        """Normalise a NumPy or JAX array, and return the same kind."""
        self.check_channels(images.shape[-1])
        if self.layout == "bgr":
            images = images[..., ::-1]
        elif self.layout == "inverted":
            images = 1 - images
        elif self.layout == "transposed":
            images = images.swapaxes(1, 2)
        images = (images - self.mean) / self.deviation
        # The last two are for a model that flattens its input, and are each other's inverse.
        if self.layout == "channels-first":
            return images.transpose(0, 3, 1, 2).reshape(images.shape)
        if self.layout == "channels-last":
            count, height, width, channels = images.shape
            return images.reshape(count, channels, height, width).transpose(0, 2, 3, 1)
        return images

    def undo(self, inputs: np.ndarray) -> np.ndarray:
        """The images that this turns into `inputs`."""
        if self.layout in ("channels-first", "channels-last"):
            other: Layout = "channels-last" if self.layout == "channels-first" else "channels-first"
            return Normalisation.of(0, 1, other)(inputs) * self.deviation + self.mean
        # Each other layout is its own inverse.
        return Normalisation.of(0, 1, self.layout)(inputs * self.deviation + self.mean)


class _Normalised(Defense):
    """A defense behind a normalisation."""

    normalisation: Normalisation
    defense: Defense

    def __call__(self, key: Array, images: Array) -> Verdict:
        return self.defense(key, self.normalisation(images))


def _logits(model: _Normalised, key: Array, images: Array) -> Array:
    """The `apply` of a classifier whose weights are a whole normalised classifier."""
    return model(key, images).scores


def with_normalisation(model: Model, normalisation: Normalisation) -> Defense:
    """Put `normalisation` in front of a model.

    A plain classifier stays a `Classifier`, so that detectors can still read its hidden layers.
    """
    defense = as_defense(model)
    if is_wrapped_module(defense):
        return prepend_normalisation(defense, normalisation)
    if isinstance(defense, KeyedClassifier) and normalisation.deviation.max() < _DEVIATION_OF_BYTES:
        defense = defense.replace(white=1)  # Do not multiply by 255 twice.
    if isinstance(defense, Classifier | Function):
        return KeyedClassifier(_logits, _Normalised(normalisation, defense))
    return _Normalised(normalisation, defense)


def normalisations_in(defense: Defense) -> Sequence[Normalisation]:
    """The normalisations that `normalised` has put anywhere inside a defense."""
    parts = jax.tree.leaves(defense, is_leaf=lambda x: isinstance(x, Normalisation | Hosted))
    held = [x._normalisation() if isinstance(x, Hosted) else x for x in parts]
    return [x for x in held if isinstance(x, Normalisation)]


def normalised(
    model: Model,
    mean: ArrayLike | str,
    deviation: ArrayLike | None = None,
    *,
    layout: Layout | None = None,
) -> Defense:
    """Put a network's normalisation in front of it, as `--normalise` does.

    The result takes pixels in [0, 1], in which radii are measured, and gives the model
    (pixels − mean) / deviation. For a model that takes −1 to 1, pass 0.5 and 0.5. A checkpoint of
    jaxdef's, or a timm or Hugging Face model that was opened by name, already normalises itself.

    Args:
        model: a `Defense`, a JAX function, or a PyTorch, Flax, Equinox, Haiku or Keras model.
        mean: a number, or one for each channel. Or, alone, `imagenet` for torchvision's mean and
            deviation, or `caffe` for BGR pixels from 0 to 255 less Caffe's mean.
        deviation: a number, or one for each channel. A model that takes 0 to 255 needs 1 / 255.
        layout: a change that comes first: `bgr` reverses the channels, `inverted` swaps black and
            white, and `transposed` swaps rows and columns. `channels-first` is for a model that
            flattens its input, and learnt it in that order. `channels-last` is for an Equinox or
            PyTorch model that flattens its input, and learnt it in NHWC order.

    Returns:
        A `Defense`. If `model` was a plain classifier, detectors can still read its hidden layers.

    Raises:
        InputError: A mean is above 1, a deviation is not above 0, or their counts differ.

    Example:
        >>> def takes_bytes(x):
        ...     return model(jax.random.key(0), x / 255).scores
        >>> whole = jaxdef.normalised(takes_bytes, 0, 1 / 255)
        >>> np.array_equal(jaxdef.predict(whole, images).label, jaxdef.predict(model, images).label)
        True
    """
    return with_normalisation(model, Normalisation.of(mean, deviation, layout))
